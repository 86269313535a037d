"""What a pod asks for. Every amount is an integer: millicores, bytes, cards or milli-GPU."""

from functools import cached_property

from msgspec import Struct

from gpuyard.model.units import counted, format_bytes, format_milli, parse_quantity

CPU = "cpu"
MEMORY = "memory"
PODS = "pods"
GPU = "nvidia.com/gpu"

CARD = 1000
"""Milli-GPU in one card."""


class Request(Struct, frozen=True, cache_hash=True, dict=True, kw_only=True):
    cpu: int = 0
    memory: int = 0
    gpus: int = 0
    """Whole cards."""
    fraction: int = 0
    """Milli-GPU of one shared card, below `CARD`. Never together with `gpus`."""
    other: tuple[tuple[str, int], ...] = ()
    """Any further resource, sorted by name."""

    @classmethod
    def of(cls, amounts: dict[str, int], fraction: int = 0) -> "Request":
        other = {name: amount for name, amount in amounts.items() if amount}
        return cls(
            cpu=other.pop(CPU, 0),
            memory=other.pop(MEMORY, 0),
            gpus=other.pop(GPU, 0),
            fraction=fraction,
            other=tuple(sorted(other.items())),
        )

    @cached_property
    def amounts(self) -> tuple[tuple[str, int], ...]:
        """All that it takes from a node's allocatable. A fraction is accounted by card instead."""
        named = (GPU, self.gpus), (CPU, self.cpu), (MEMORY, self.memory), *self.other, (PODS, 1)
        return tuple((name, amount) for name, amount in named if amount)

    @cached_property
    def milli_gpu(self) -> int:
        return self.gpus * CARD + self.fraction

    def __str__(self) -> str:
        parts = [describe(name, amount) for name, amount in self.amounts if name != PODS]
        if self.fraction:
            parts.insert(0, describe_gpus(self.fraction))
        return ", ".join(parts) or "no resources"


def parse_amount(resource: str, text: str) -> int:
    return parse_quantity(text, 1000 if resource == CPU else 1)


def describe_gpus(milli_gpu: int) -> str:
    return f"{format_milli(milli_gpu)} GPU{'' if 0 < milli_gpu <= CARD else 's'}"


def describe(resource: str, amount: int) -> str:
    if resource == GPU:
        return describe_gpus(amount * CARD)
    if resource == CPU:
        return f"{format_milli(amount)} CPU"
    if resource == PODS:
        return counted(amount, "pod slot")
    if resource in (MEMORY, "ephemeral-storage") or resource.startswith("hugepages-"):
        return f"{format_bytes(amount)} {resource}"
    return f"{amount} {resource}"
