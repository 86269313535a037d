"""A team's queue, and the keys of its quota."""

from collections.abc import Mapping
from functools import lru_cache

from msgspec import Struct

from gpuyard.model.resources import describe, describe_gpus
from gpuyard.model.selectors import Labels

GPUS = "gpu"
"""The quota key for all GPUs. The others are `gpu/<model>`, and the names of resources."""

Quota = Mapping[str, int]
"""Amounts by quota key. GPUs are in milli-GPU."""


@lru_cache(1024)
def model_key(model: str | None) -> str:
    return f"{GPUS}/{model or ''}"


def model_of(key: str) -> str | None:
    return key.removeprefix(model_key(None)) if key.startswith(model_key(None)) else None


def is_gpu_key(key: str) -> bool:
    return key == GPUS or model_of(key) is not None


def describe_quota(key: str, amount: int) -> str:
    if model := model_of(key):
        return describe_gpus(amount).replace(" ", f" {model} ")
    return describe_gpus(amount) if key == GPUS else describe(key, amount)


@lru_cache(4096)
def own_queue(namespace: str) -> str:
    """Return a namespace's implicit queue. No GpuQueue can have a slash in its name."""
    return f"namespace/{namespace}"


class Queue(Struct, frozen=True, kw_only=True):
    """A GpuQueue's spec, in the engine's units. Times are in seconds."""

    name: str
    parent: str | None = None
    namespaces: tuple[str, ...] = ()
    """Names, or patterns with `*` and `?`."""
    guarantee: Quota = {}
    limit: Quota = {}
    user_limit: Quota = {}
    weight: float = 1.0
    min_runtime: float | None = None
    max_priority: int | None = None
    serving_limit: Quota = {}
    share_cards_with: tuple[str, ...] = ()
    """Names of queues, or patterns."""
    max_grace_period: float | None = None
    max_budget_wait: float | None = None
    max_time_limit: float | None = None
    pod_defaults: Mapping[str, str] = {}
    node_selector: Labels = {}
    mig_profiles: tuple[str, ...] = ()
    idle_timeout: float | None = None
