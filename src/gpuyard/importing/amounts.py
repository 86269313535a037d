"""Kubernetes' resource names and amounts, as a queue's quota."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from gpuyard.importing.sources import Field
from gpuyard.model import mig
from gpuyard.model.gpus import base_model
from gpuyard.model.queues import GPUS
from gpuyard.model.resources import CARD, CPU, GPU, MEMORY, MIG
from gpuyard.model.units import format_milli

ONLY_THESE = "A queue counts only NVIDIA's cards and MIG slices, CPU and memory."


class Unit(NamedTuple):
    key: str
    scale: int
    """What one of the resource comes to under that key."""
    profile: str | None = None

    def read(self, field: Field) -> int:
        amount = field.quantity(self.scale)
        if self.profile:
            field.approximate(
                f"A {self.profile} slice counts as {format_milli(self.scale)} of a card, in one "
                "quota with whole cards and other slices."
            )
        return amount


_UNITS = {GPU: Unit(GPUS, CARD), CPU: Unit(CPU, 1000), MEMORY: Unit(MEMORY, 1)}


def unit_of(resource: str, product: str = "") -> Unit | None:
    """With MIG's single strategy the resource is that of a card, and the product names a slice."""
    if resource.startswith(MIG):
        profile = resource.removeprefix(MIG)
    elif resource == GPU and "-MIG-" in product:
        profile = product.partition("-MIG-")[2].removesuffix("-SHARED")
    else:
        return _UNITS.get(resource)
    if not mig.PROFILE.fullmatch(profile):
        return None
    return Unit(GPUS, mig.share_of(profile, mig.mig_model(base_model(product))), profile)


def quota_of(resources: Mapping[str, Field]) -> dict[str, int]:
    quota: Counter[str] = Counter()
    for resource, field in resources.items():
        if unit := unit_of(resource):
            quota[unit.key] += unit.read(field)
        else:
            field.leave_out(ONLY_THESE)
    return dict(quota)


def limit_of(resources: Mapping[str, Field]) -> dict[str, int]:
    """Where a resource that is not named has no bound."""
    slices = [] if GPU in resources else [it for it in resources if it.startswith(MIG)]
    for each in slices:
        resources[each].leave_out(f"A limit of slices would cap {GPU} too, which has no limit.")
    return quota_of({name: field for name, field in resources.items() if name not in slices})
