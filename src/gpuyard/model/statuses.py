"""The status of a pending pod, and of a queue."""

from collections.abc import Callable

from msgspec import Struct

from gpuyard.model.advance_reservations import KEPT_BY, AdvanceReservation
from gpuyard.model.queues import GPUS, Quota
from gpuyard.model.readings import Problem
from gpuyard.model.reasons import Reason
from gpuyard.model.resources import describe_gpus
from gpuyard.model.units import format_milli

IDLE_BUT_KEPT = "Work that came before it will get"
HAS_RESERVATION = "It has a backfill reservation, and gets its nodes as they come free."
"""`gpuyard why` learns of a backfill reservation only from these two in a pod's message."""


class QueueStatus(Struct, frozen=True, kw_only=True):
    """A queue's use against its quota, in milli-GPU. A parent includes its children."""

    queue: str
    parent: str | None
    is_declared: bool
    """False for the queue of a namespace that no GpuQueue lists."""
    used: Quota
    """What its bound pods hold, those that are stopping included."""
    stopping: int
    nominated: int
    """What is kept for its waiting pods, also on nodes on order. It is no part of `used`."""
    spare: int
    """What is kept for its services' spare replicas. It is no part of `used`."""
    promised: Quota
    guarantee: Quota
    """As much of what was promised as the cluster or the parent can back."""
    limit: Quota
    borrowed: int
    share: int
    recent: int
    waiting_pods: int
    waiting_gpu: int
    waiting_since: float | None
    """Since when its own work has waited, its children's aside."""
    parent_fault: str | None
    blockers: tuple[Problem, ...]
    """What keeps it from its guarantee."""
    beyond_limit: Quota
    """Its use of each resource of which it runs more than its limit."""
    out_of_service: int
    """The cluster's milli-GPU that back no guarantee, since their nodes take no work."""


class NotProvisioned(Struct, frozen=True):
    """Why a pool adds no node for a pending pod."""

    pool: str
    why: str

    def __str__(self) -> str:
        return f"Pool {self.pool} {self.why}."


class BlockedByPdb(Struct, frozen=True):
    """PodDisruptionBudgets that keep a queue from its guarantee until `overridden_at`."""

    names: tuple[str, ...]
    overridden_at: float
    shown: str
    """What the waiting pod's own namespace is told of them."""


class StartEstimate(Struct, frozen=True):
    """When a pending pod should fit, going by the expected runtimes of running pods."""

    start: float
    pod: str
    """The last pod that must end first."""
    node: str
    is_in_own_namespace: bool = True
    """False if that pod's name is another team's business."""


class PendingStatus(Struct, frozen=True):
    """Why a pod is pending, with all else that its message tells."""

    reason: Reason
    queue: QueueStatus | None = None
    is_reserved: bool = False
    kept_for_others: int = 0
    """Idle milli-GPU that it may not use."""
    blocked_by_pdb: BlockedByPdb | None = None
    estimate: StartEstimate | None = None
    not_provisioned: NotProvisioned | None = None
    not_evicted: str | None = None
    """Why nothing is evicted for it."""
    not_granted: str | None = None
    """Which field of its queue would let it take other queues' borrowed GPUs."""
    kept_out_by: AdvanceReservation | None = None
    """The advance reservation without which it would start now."""

    def describe(self, clock: Callable[[float], str]) -> str:
        """Return the pod's message. `clock` formats a time, as in `14:05 UTC`."""
        sentences = [str(self.reason)]
        if by := self.kept_out_by:
            purpose = "other queues" if by.queues else "maintenance"
            sentences.append(
                f"{KEPT_BY} {by.name} keeps those GPUs for {purpose} from {clock(by.start)} "
                f"to {clock(by.end)}. Before that they take only work that is preemptible, or "
                "whose time limit ends it in time."
            )
        if self.kept_for_others:
            kept = describe_gpus(self.kept_for_others)
            sentences.append(f"{IDLE_BUT_KEPT} the {kept} now idle.")
        if self.is_reserved:
            sentences.append(HAS_RESERVATION)
        if blocked_by_pdb := self.blocked_by_pdb:
            budgets, until = blocked_by_pdb.shown, clock(blocked_by_pdb.overridden_at)
            sentences.append(
                f"The disruption budget {budgets} keeps it from its guarantee until {until}."
            )
        if self.not_granted:
            sentences.append(self.not_granted)
        if self.not_evicted:
            sentences.append(self.not_evicted)
        if self.not_provisioned:
            sentences.append(str(self.not_provisioned))
        if estimate := self.estimate:
            last = estimate.pod if estimate.is_in_own_namespace else "another namespace's pod"
            sentences.append(
                f"It should fit at about {clock(estimate.start)}, "
                f"when {last} ends on {estimate.node}."
            )
        if queue := self.queue:
            figures = {
                "guarantee": queue.guarantee.get(GPUS),
                "fair share": round(queue.share, -1),
                "limit": queue.limit.get(GPUS),
            }
            listed = (f"{name} {format_milli(n)}" for name, n in figures.items() if n is not None)
            held = describe_gpus(queue.used.get(GPUS, 0))
            sentences.append(f"Queue {queue.queue} holds {held}: {', '.join(listed)}.")
        return " ".join(sentences)
