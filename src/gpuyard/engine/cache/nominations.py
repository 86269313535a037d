"""Capacity that belongs to a workload before it starts.

Copies of its pods occupy that capacity in the snapshot, so every filter and quota counts them.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from msgspec.structs import replace

from gpuyard.engine.cache.events import ANY_CHANGE, Event, Events, Topics
from gpuyard.engine.cache.snapshot.snapshot import Snapshot
from gpuyard.engine.cache.workloads.store import WorkloadStore
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.statuses import StartEstimate

_COPY_PREFIX = "copy/"
_WHEN_FREED: Topics = frozenset([Event.ANY_BUT_STOPPING])
_WHEN_PEERS_CHANGE = ANY_CHANGE | {Event.POD_ASSIGNED}


@dataclass(eq=False)
class Nomination:
    """Nodes on which a workload will start once victims have gone, or the nodes have come.

    No other pod may use that capacity. It is given up at `deadline`.
    """

    workload: Workload
    pods: list[Pod]
    deadline: float
    awaited: list[str] = field(default_factory=list)
    """The uids of the pods that must go first."""
    awaits_creation: bool = False
    """Its own pods have yet to be created, as a new replica's or a moved workload's have."""
    is_partial: bool = False
    """It is too little to start in, and ends when its workload can preempt for the rest."""
    tried_at: int | None = None
    """The latest event under `retry_on` when its workload last could not start, as it is now."""

    @cached_property
    def retry_on(self) -> Topics:
        has_peers = any(pod.constraints.needs_peers or pod.has_claims for pod in self.pods)
        return _WHEN_PEERS_CHANGE if has_peers else _WHEN_FREED

    @cached_property
    def matching_pods(self) -> list[Pod] | None:
        """Return a waiting pod for each nominated one, its own or a like one, if there are all.

        It holds until `NominationStore.review` is told that the workload has changed.
        """
        if self.is_partial:
            return None
        ready = {pod.uid: pod for pod in self.workload.ready}
        own = [ready.pop(original_uid(nominated), None) for nominated in self.pods]
        found = []
        for nominated, pod in zip(self.pods, own, strict=True):
            request = nominated.requirements.request
            alike = (each for each in ready.values() if request.is_like(each.requirements.request))
            if (pod := pod or next(alike, None)) is None:
                return None
            found.append(ready.pop(pod.uid, pod))
        return found if len(found) >= self.workload.missing else None


class Purpose(Enum):
    """What a backfill reservation is for, which decides who may backfill it."""

    STARVING = auto()
    """It is for large work that has waited long, and is open to work that can be preempted."""
    USERS_TURN = auto()
    """It is for large work that colleagues would pass, and is open to work that ends in time."""
    SPARE = auto()
    """It is a service's spare capacity, which lasts, and is open to work that leaves at once."""
    LOST_RANKS = auto()
    """It is for a running gang's lost pods while their owner replaces them, and is closed."""


@dataclass(slots=True, eq=False)
class BackfillReservation:
    """Capacity that a workload gets as it comes free. Other work may backfill it meanwhile."""

    workload: Workload
    pods: list[Pod]
    estimate: StartEstimate | None = None
    purpose: Purpose = Purpose.STARVING

    @property
    def is_wanted(self) -> bool:
        if self.purpose is Purpose.LOST_RANKS:
            return self.workload.incomplete_since is not None
        return self.purpose is Purpose.SPARE or self.workload.can_start


class NominationStore:
    """Each workload has at most one nomination or one backfill reservation, under its key."""

    def __init__(self, snapshot: Snapshot, workloads: WorkloadStore, events: Events) -> None:
        self._snapshot, self._workloads, self._events = snapshot, workloads, events
        self.nominated: dict[str, Nomination] = {}
        self.reservations: dict[str, BackfillReservation] = {}
        self._lowest_priority: float | None = None

    def add(self, new: Nomination | BackfillReservation) -> None:
        """Give a workload this in place of whatever it had."""
        workload = new.workload
        self.release(workload)
        for pod in new.pods:
            self._snapshot.add_pod(pod)
        if isinstance(new, Nomination):
            self.nominated[workload.key] = new
        else:
            self.reservations[workload.key], self._lowest_priority = new, None
        self._workloads.touch(workload)

    def extend(self, more: BackfillReservation) -> None:
        if not (reservation := self.reservations.get(more.workload.key)):
            self.add(more)
            return
        reservation.pods += more.pods
        for pod in more.pods:
            self._snapshot.add_pod(pod)

    def release(self, workload: Workload) -> None:
        key = workload.key
        if old := self.nominated.pop(key, None) or self.reservations.pop(key, None):
            for pod in old.pods:
                self._snapshot.remove_pod(pod)
            self._workloads.touch(workload)
            self._events.emit(Event.NOMINATION_RELEASED)

    def release_on(self, node: str) -> None:
        for each in self.on_node(node):
            self.release(each.workload)

    def move(self, kept: Nomination | BackfillReservation, old: str, new: str) -> None:
        """Move its pods from one node to another. Their volumes are chosen anew at the start."""
        self.release(kept.workload)
        kept.pods = [
            replace(pod, assignment=replace(pod.assignment, node=new, volumes=()))
            if pod.assignment and pod.node == old
            else pod
            for pod in kept.pods
        ]
        self.add(kept)

    def set_deadline(self, nomination: Nomination, deadline: float) -> None:
        nomination.deadline = deadline

    def set_estimate(self, reservation: BackfillReservation, new: StartEstimate | None) -> None:
        reservation.estimate = new

    def worth_trying(self, now: float) -> Iterator[Nomination]:
        """Yield those that may have become able to start, or void, since they were last tried."""
        latest = self._events.latest
        for each in list(self.nominated.values()):
            if each.tried_at != latest[each.retry_on] or each.deadline <= now:
                yield each

    def note_tried(self, nomination: Nomination) -> None:
        nomination.tried_at = self._events.latest[nomination.retry_on]

    def review(self, workload: Workload) -> None:
        """Call it when a workload has changed."""
        if nomination := self.nominated.get(workload.key):
            vars(nomination).pop("matching_pods", None)
            nomination.tried_at = None
        elif reservation := self.reservations.get(workload.key):
            self._lowest_priority = None
            if not reservation.is_wanted:
                self.release(workload)

    def forget_lowest_priority(self) -> None:
        self._lowest_priority = None

    @property
    def lowest_reserved_priority(self) -> float:
        """Return a bound below the capped priority of each workload that has a reservation."""
        if self._lowest_priority is None:
            leaf, holders = self._snapshot.quota.leaf, self.reservations.values()
            capped = (
                leaf(it.workload.queue).capped_priority(it.workload.priority) for it in holders
            )
            self._lowest_priority = min(capped, default=math.inf)
        return self._lowest_priority

    def on_node(self, node: str) -> list[Nomination | BackfillReservation]:
        everything: list[Nomination | BackfillReservation] = [*self.nominated.values()]
        everything += self.reservations.values()
        return [each for each in everything if any(pod.node == node for pod in each.pods)]

    def nominated_pods(self) -> list[Pod]:
        return [pod for each in self.nominated.values() for pod in each.pods]

    def reserved_pods(self) -> list[Pod]:
        return [pod for each in self.reservations.values() for pod in each.pods]

    def reserved_for(self, key: str) -> list[Pod]:
        """Return the pods of the backfill reservation under a key, if there is one."""
        return self.reservations[key].pods if key in self.reservations else []


def spare_key(service: str | None) -> str:
    """Return the key of the backfill reservation that is a service's spare capacity."""
    return f"spare/{service}"


def as_nominated(placed: Iterable[Pod]) -> list[Pod]:
    return [replace(pod, uid=f"{_COPY_PREFIX}{pod.uid}", phase=Phase.NOMINATED) for pod in placed]


def as_reserved(placed: Iterable[Pod]) -> list[Pod]:
    return [replace(pod, uid=f"{_COPY_PREFIX}{pod.uid}", phase=Phase.RESERVED) for pod in placed]


def original_uid(copy: Pod) -> str:
    return copy.uid.removeprefix(_COPY_PREFIX)
