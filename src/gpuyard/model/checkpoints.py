"""State that no pod or node shows, and that must therefore outlive the process.

The structs with camel-case names are stored as they are here. A field may be added to one with a
default, but never changed.
"""

from collections.abc import Mapping

from msgspec import Struct

from gpuyard.model.nodes import Node
from gpuyard.model.pools import NodeGroupFailure, QueueBackoff


class WorkloadCheckpoint(Struct, rename="camel", omit_defaults=True):
    """One workload's scheduling history. Times are seconds."""

    submitted: float
    ran_before: float = 0.0
    was_evicted: bool = False
    shielded_until: float = 0.0
    backfills: tuple[str, ...] = ()
    protected_gpu: int | None = None
    """It is set for work that is protected though its pods no longer ask for that."""
    was_denied_protection: bool = False
    blocked_since: float | None = None
    may_claim_from: float | None = None
    """The workload may preempt nothing before this time."""
    whole_with: int | None = None
    """How many pods a gang had when it last ran whole, if it now runs with pods missing."""
    time_limit: float | None = None
    """The limit with which it started. Zero stands for none."""
    held_for: float = 0.0
    held_since: float | None = None


class Checkpoint(Struct, rename="camel", omit_defaults=True):
    """The engine's state as the GpuLedger stores it. The lists hold the times of the last hour."""

    as_of: float | None = None
    recent_use: dict[str, float] = {}
    """The milli-GPU that each queue has borrowed, as a decaying mean."""
    recent_use_by_user: dict[str, dict[str, float]] = {}
    """The same by queue and user, of all that the user has taken."""
    workloads: dict[str, WorkloadCheckpoint] = {}
    evictions: list[float] = []
    """These evictions name no queue, and so count against the rate limit of every queue."""
    node_removals: list[float] = []
    evictions_by_queue: dict[str, list[float]] = {}
    runtimes: dict[str, dict[str, tuple[float, int]]] = {}
    """By queue and kind of work, the mean square root of its runtimes, and how many it rests on."""


class CurveCheckpoint(Struct, rename="camel", omit_defaults=True):
    """The capacity model of one revision of a service on one GPU model."""

    revision: str
    model: str
    points: list[tuple[float, float, float]]
    """Each has a load, the latency target divided by the latency at that load, and a weight."""
    ease_alone: float | None = None


class BurstCheckpoint(Struct, rename="camel"):
    """The work a second that a service's bursts reach, and until when another is waited for."""

    peak: float
    until: float
    longest_gap: float = 0.0


class WeekCheckpoint(Struct, rename="camel"):
    """A service's peak load in each five minutes, up to the one numbered `slot` since 1970."""

    slot: int
    highest: float
    peaks: bytes
    """0 is unseen and 1 is idle. 255 is `highest`, and each step below it is 3% less."""
    records: list[float] = []
    """How well yesterday, most days and last week have foretold rises."""


class ServiceCheckpoint(Struct, rename="camel"):
    """What has been learned of a service, as the status of its InferenceScaler stores it."""

    basis: str = ""
    """The role and targets for which the curves hold."""
    headroom: float = 0.0
    start_times: list[float] = []
    curves: list[CurveCheckpoint] = []
    bursts: BurstCheckpoint | None = None
    week: WeekCheckpoint | None = None


class NodeGroupCheckpoint(Struct, frozen=True, kw_only=True):
    """What an earlier process knew of a node group, as read from the status of its GpuPool."""

    order_times: tuple[float, ...] = ()
    empty_since: Mapping[str, float | None] = {}
    """It has every node that was in service, with None for one that had work."""
    start_time: float | None = None
    learned: Node | None = None
    failure: NodeGroupFailure | None = None
    queue_backoffs: Mapping[str, QueueBackoff] = {}
