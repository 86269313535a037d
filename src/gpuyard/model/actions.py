"""What the engine decides. The live cluster and replay each carry it out in their own way."""

from msgspec import Struct

from gpuyard.model.pods import Pod


class Start(Struct, frozen=True):
    """Bind these pods, all or none, each to its `seat`."""

    pods: tuple[Pod, ...]


class Evict(Struct, frozen=True):
    pods: tuple[Pod, ...]
    code: str
    message: str
    claimant: str | None = None
    """The key of the workload that gets the room."""
    overrides_budgets: bool = False


class Scale(Struct, frozen=True):
    service: str
    before: int
    replicas: int
    leaving: tuple[Pod, ...]
    """Those that should go, where the target lets us choose."""
    why: str


Action = Start | Evict | Scale


class Plan(Struct, frozen=True):
    actions: list[Action]
    wake_at: float | None = None
    """When to plan again even if nothing changes."""
