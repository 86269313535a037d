"""What others changed on a recorded cluster. Each change holds from `at` until the next."""

from msgspec import Struct

from gpuyard.model.advance_reservations import AdvanceReservation
from gpuyard.model.nodes import Node
from gpuyard.model.queues import Queue
from gpuyard.model.selectors import Labels, Selector


class Change(Struct, frozen=True):
    """A change to the thing of this name, at a time on the replay's clock."""

    at: float
    name: str


class QueueChange(Change, frozen=True):
    """A queue has this spec, or does not exist."""

    queue: Queue | None


class NodeChange(Change, frozen=True):
    """A node is like this, or has left for a while."""

    node: Node | None


class Drain(Change, frozen=True):
    """All that runs on a node is evicted."""


class JobSettings(Struct, frozen=True, kw_only=True):
    """What can change of a job while it waits or runs. The fields are those of `Job`."""

    queue: str
    priority: int
    preemptible: bool | None
    expected: float | None
    time_limit: float | None
    keys: tuple[tuple[str, str], ...]
    is_held: bool
    topped_at: float


class JobChange(Change, frozen=True):
    """A job has these settings."""

    settings: JobSettings


class NamespaceChange(Change, frozen=True):
    """A namespace has these labels."""

    labels: Labels


class ReservationChange(Change, frozen=True):
    """An advance reservation is like this, or does not exist."""

    reservation: AdvanceReservation | None


class Budget(Struct, frozen=True):
    """A PodDisruptionBudget's spec. Either bound is a count, or a percentage such as `50%`."""

    selector: Selector
    min_available: int | str | None
    max_unavailable: int | str | None


class BudgetChange(Change, frozen=True):
    """A PodDisruptionBudget, named `namespace/name`, is like this, or does not exist."""

    budget: Budget | None
