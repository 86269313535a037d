"""The lines of a recording's `changes.jsonl`. They are stored, so a field may only be added."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from gpuyard.kube.api.resources.gpu_queue import QueueSpec
from gpuyard.kube.api.resources.gpu_reservation import ReservationSpec
from gpuyard.kube.translate.pdbs import PdbSpec
from gpuyard.model.units import LARGEST_QUANTITY
from gpuyard.replay.inputs.parsing import LONGEST

_Seconds = Annotated[float, Meta(ge=0, le=LONGEST)]
_Length = Annotated[float, Meta(gt=0, le=LONGEST)]


class _Line(
    Struct, tag_field="kind", rename="camel", omit_defaults=True, forbid_unknown_fields=True
):
    at: _Seconds
    name: str


class QueueLine(_Line, tag="GpuQueue"):
    """With no spec, the queue does not exist."""

    spec: QueueSpec | None = None


class ReservationLine(_Line, tag="GpuReservation"):
    """With no spec, the reservation does not exist."""

    spec: ReservationSpec | None = None


class BudgetLine(_Line, tag="PodDisruptionBudget"):
    """With no spec, the budget does not exist."""

    spec: PdbSpec | None = None


class NamespaceLine(_Line, tag="Namespace"):
    """A namespace's labels."""

    labels: dict[str, str] = {}


class NodeLine(_Line, tag="Node"):
    """How a node differs from its row in the nodes file."""

    absent: bool = False
    cordoned: bool = False
    ready: bool = True
    taints: str | UnsetType = UNSET
    labels: dict[str, str | None] = {}
    """None is for a label that it lacks."""
    allocatable: dict[str, Annotated[int, Meta(ge=0, le=LARGEST_QUANTITY)]] = {}
    """In millicores, bytes or devices."""


class DrainLine(_Line, tag="Drain"):
    """All that ran on a node was evicted."""


class JobLine(_Line, tag="Job"):
    """How a job differs from its row in the jobs file."""

    queue: str | UnsetType = UNSET
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | UnsetType = UNSET
    preemptible: bool | UnsetType | None = UNSET
    serving: bool | UnsetType = UNSET
    expected: _Length | UnsetType | None = UNSET
    checkpoint_interval: _Length | UnsetType | None = UNSET
    time_limit: _Length | UnsetType | None = UNSET
    held: bool = False
    topped_at: _Seconds = 0.0


Line = QueueLine | ReservationLine | BudgetLine | NamespaceLine | NodeLine | DrainLine | JobLine
