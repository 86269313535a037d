"""What waits, in classes of units so alike that if the first cannot be scheduled, none can."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np

from gpuyard.engine.cache.events import ANY_CHANGE, Events, Topics
from gpuyard.engine.cache.nominations import spare_key
from gpuyard.engine.cache.snapshot.queue_usage import total_request
from gpuyard.engine.cache.workloads.runtimes import RuntimeStore
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.util import tuning
from gpuyard.engine.util.arrays import add_count
from gpuyard.engine.util.records import Columns, Records
from gpuyard.model.arrays import Floats, Mask
from gpuyard.model.constraints import Constraints
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS, Quota

Signature = Callable[[Pod], Hashable]
"""It is equal for pods that fit on just the same nodes, and rule out the same for others."""


@dataclass(slots=True, eq=False)
class SchedulingUnit:
    """Waiting pods of one workload, `count` of which must start together."""

    workload: Workload
    pods: list[Pod]
    count: int
    is_elastic: bool
    """Its pods are above a gang's minimum, and start one by one."""
    minimum: list[Pod]
    """The first `count` of its pods."""
    request: Quota
    """What those request together."""
    milli_gpu: int
    runtime_tier: int
    """How many of `RUNTIME_TIERS` its workload has run for."""
    arrival: tuple[float, int, str]
    """Its place in the order of submission."""
    kinds: tuple[str, ...] = ()
    """What its runtime is predicted by."""

    @classmethod
    def of(
        cls, workload: Workload, pods: list[Pod], count: int, is_elastic: bool = False
    ) -> "SchedulingUnit":
        minimum = pods[:count]
        request, tier = (
            total_request(minimum),
            bisect_right(tuning.RUNTIME_TIERS, workload.ran_before),
        )
        arrival = workload.submitted + workload.held_for, workload.serial, pods[0].uid
        return cls(
            workload, pods, count, is_elastic, minimum, request, request[GPUS], tier, arrival
        )

    @property
    def completes_gang(self) -> bool:
        """Return whether its gang runs with pods missing, and so wastes all that it has."""
        return bool(self.workload.running) and not self.is_elastic

    @property
    def is_spare(self) -> bool:
        """Return whether it is for a service's spare capacity, so that no pod will start for it."""
        return self.workload.key == spare_key(self.pods[0].service)

    @property
    def largest_pod(self) -> Pod:
        return max(self.minimum, key=attrgetter("size"))


@dataclass(slots=True, eq=False)
class EquivalenceClass:
    """One user's units in one queue, with like pods and rights. Only the oldest is tried."""

    queue: str
    user: str
    least_gpu: int
    """The milli-GPU without which none of its units can start."""
    least_cards: int
    """The whole cards that must be free on one node."""
    least_cpu: int
    least_memory: int
    """What that node must have free as well."""
    constraints: Constraints | None
    """Those of all its pods, if they have the same."""
    is_uniform: bool
    """All the pods of a unit have one signature."""
    needs_peers: bool
    has_reservation: bool
    review_at: float
    """When it is tried again even if no event says that it could be helped."""
    units: list[SchedulingUnit] = field(default_factory=list)
    retry_on: Topics = ANY_CHANGE
    failed_at: int | None = None
    """The latest event under `retry_on` when its first unit last could not be scheduled."""
    rate_limited_as: str | None = None
    """The account that then had no evictions left for it, if one did or they were paused."""

    @property
    def head(self) -> SchedulingUnit:
        return self.units[0]

    def is_unchanged(self, events: Events) -> bool:
        """Return whether nothing that could help it has happened since it last failed."""
        return self.failed_at == events.latest[self.retry_on]

    def note_failure(self, events: Events, retry_on: Topics, rate_limited_as: str | None) -> None:
        self.retry_on = _shared(retry_on)
        self.failed_at = events.latest[self.retry_on]
        self.rate_limited_as = rate_limited_as


@lru_cache(1024)
def _shared(topics: Topics) -> Topics:
    """Return one object for equal sets, which a dictionary then finds without comparing them."""
    return topics


_arrival = attrgetter("arrival")


_COLUMNS = {
    "queue": np.intp,  # The number of its queue among those with pending work.
    "least_gpu": float,
    "review_at": float,
    "has_reservation": bool,
    "units": float,
    # The rest are those of its first unit.
    "milli_gpu": float,
    "is_elastic": bool,
    "completes_gang": bool,
    "priority": float,
    "is_serving": bool,  # It serves, or is a replica.
    "can_make_way": bool,  # It opts in to preemption, or states its runtime or a time limit.
    "predicted_runtime": float,  # It is inf if no such work has ended.
}


@dataclass(slots=True)
class _OfQueue:
    number: int
    classes: dict[EquivalenceClass, None] = field(default_factory=dict)
    users: dict[str, int] = field(default_factory=dict)
    """How many of those classes each user has."""


class PendingStore:
    """The equivalence classes of all workloads that wait and are not nominated."""

    def __init__(self, signature: Signature, runtimes: RuntimeStore) -> None:
        self._signature, self._runtimes = signature, runtimes
        self._classes: dict[Hashable, EquivalenceClass] = {}
        self._of_workload: dict[str, list[tuple[Hashable, SchedulingUnit]]] = {}
        self._of_queue: dict[str, _OfQueue] = {}
        self._vacant_numbers: list[int] = []
        self._records = Records(_COLUMNS, self._record_of)
        """A class is touched when its units, its review or its queue's predictions change."""
        self._next_review, self._reviews_then = 0.0, 0
        runtimes.subscribers.append(self._on_new_predictions)

    def __iter__(self) -> Iterator[EquivalenceClass]:
        return iter(self._classes.values())

    def __len__(self) -> int:
        return len(self._classes)

    @property
    def table(self) -> Columns:
        """Return a record for each class, so that no cycle need visit a large backlog."""
        return self._records.read()

    def where(self, mask: Mask) -> list[EquivalenceClass]:
        """Return the classes that a mask over `table` selects."""
        return self._records.where(mask)

    def by_class(self, of_queue: Callable[[str], float]) -> Floats:
        """Return a column for `table`, with what a function gives for each class's queue."""
        values = [0.0] * (len(self._of_queue) + len(self._vacant_numbers))
        for name, queue in self._of_queue.items():
            values[queue.number] = of_queue(name)
        by_class: Floats = np.array(values)[self.table["queue"]]
        return by_class

    def by_queue(self, column: Floats | Mask) -> dict[str, float]:
        """Return the sum of a column for each queue in which it is not zero."""
        sums = np.bincount(self.table["queue"], column).tolist()
        return {name: total for name, it in self._of_queue.items() if (total := sums[it.number])}

    def in_queue(self, queue: str) -> Iterable[EquivalenceClass]:
        return self._of_queue[queue].classes if queue in self._of_queue else ()

    def users_in(self, queue: str) -> Iterable[str]:
        return self._of_queue[queue].users if queue in self._of_queue else ()

    def add(self, workload: Workload, has_reservation: bool) -> list[EquivalenceClass]:
        """Return the classes that its units have joined."""
        return [self._add(unit, has_reservation) for unit in self._units_of(workload)]

    def remove(self, workload: Workload) -> None:
        for key, unit in self._of_workload.pop(workload.key, ()):
            eq_class = self._classes[key]
            del eq_class.units[bisect_left(eq_class.units, unit.arrival, key=_arrival)]
            if eq_class.units:
                self._records.touch(eq_class)
            else:
                self._drop(self._classes.pop(key))

    def take_review_time(self, now: float) -> float:
        """Return when to review one more class.

        The times lie on a common grid, so that one wake-up serves many classes. A large backlog
        follows in batches a second apart, so that no one plan keeps new pods waiting.
        """
        on_grid = (now // tuning.REVIEW_EVERY + 1) * tuning.REVIEW_EVERY
        if on_grid != self._next_review:
            self._next_review, self._reviews_then = on_grid, 0
        batch = self._reviews_then // tuning.REVIEWS_A_SECOND
        self._reviews_then += 1
        return on_grid + batch % tuning.REVIEW_EVERY

    def set_review(self, eq_class: EquivalenceClass, time: float) -> None:
        eq_class.review_at = time
        if eq_class.units:
            self._records.touch(eq_class)

    def review_by(self, eq_class: EquivalenceClass, time: float) -> None:
        self.set_review(eq_class, min(eq_class.review_at, time))

    def review_all(self) -> None:
        for each in self:
            self.set_review(each, -math.inf)

    def _add(self, unit: SchedulingUnit, has_reservation: bool) -> EquivalenceClass:
        workload = unit.workload
        pods = unit.minimum if unit.is_elastic else unit.pods
        signatures = self._signatures_of(pods)
        # A gang's running pods bear on where its others may go.
        is_unique = has_reservation or bool(workload.gang and workload.running)
        unit.kinds = self._runtimes.kinds_of(workload, pods[0], unit.milli_gpu)
        key = _rights(unit), unit.count, signatures, workload.key if is_unique else None
        if (found := self._classes.get(key)) is None:
            found = self._classes[key] = _class_of(unit, pods, len(signatures), has_reservation)
            self._list(found)
        insort(found.units, unit, key=_arrival)
        self._records.touch(found)
        self._of_workload.setdefault(workload.key, []).append((key, unit))
        return found

    def _list(self, new: EquivalenceClass) -> None:
        if (queue := self._of_queue.get(new.queue)) is None:
            number = self._vacant_numbers.pop() if self._vacant_numbers else len(self._of_queue)
            queue = self._of_queue[new.queue] = _OfQueue(number)
        queue.classes[new] = None
        add_count(queue.users, new.user, 1)

    def _drop(self, gone: EquivalenceClass) -> None:
        self._records.remove(gone)
        queue = self._of_queue[gone.queue]
        del queue.classes[gone]
        add_count(queue.users, gone.user, -1)
        if not queue.classes:
            self._vacant_numbers.append(self._of_queue.pop(gone.queue).number)

    def _on_new_predictions(self, queue: str) -> None:
        for each in self.in_queue(queue):
            self._records.touch(each)

    def _record_of(self, eq_class: EquivalenceClass) -> tuple[Any, ...]:
        unit = eq_class.units[0]
        workload, disruption = unit.workload, unit.workload.disruption
        predicted = self._runtimes.predict(eq_class.queue, unit.kinds)
        return (
            self._of_queue[eq_class.queue].number,
            eq_class.least_gpu,
            eq_class.review_at,
            eq_class.has_reservation,
            len(eq_class.units),
            unit.milli_gpu,
            unit.is_elastic,
            unit.completes_gang,
            workload.priority,
            disruption.serving or unit.pods[0].service is not None,
            disruption.opts_in or bool(disruption.expected_runtime) or workload.allowance.is_stated,
            math.inf if predicted is None else predicted,
        )

    def _signatures_of(self, pods: list[Pod]) -> tuple[tuple[Hashable, int], ...]:
        if len(pods) == 1:
            return ((self._signature(pods[0]), 1),)
        return tuple(Counter(map(self._signature, pods)).items())

    def _units_of(self, workload: Workload) -> Iterator[SchedulingUnit]:
        ready = workload.ready
        if workload.missing:
            if len(ready) >= workload.missing:
                yield SchedulingUnit.of(workload, ready, workload.missing)
            return
        alike: dict[Hashable, list[Pod]] = {}
        for pod in ready:
            alike.setdefault(self._signature(pod), []).append(pod)
        for pods in alike.values():
            yield SchedulingUnit.of(workload, pods, 1, is_elastic=True)


def _class_of(
    unit: SchedulingUnit, pods: list[Pod], signatures: int, has_reservation: bool
) -> EquivalenceClass:
    """Return an empty class for units like this one, whose pods have so many signatures."""
    kinds = list({pod.requirements for pod in pods})
    return EquivalenceClass(
        queue=unit.workload.queue,
        user=unit.workload.user,
        least_gpu=sum(sorted([pod.milli_gpu for pod in pods])[: unit.count]),
        least_cards=sorted([pod.requirements.request.whole_cards for pod in pods])[unit.count - 1],
        least_cpu=min([each.request.cpu for each in kinds]),
        least_memory=min([each.request.memory for each in kinds]),
        constraints=kinds[0].constraints if len(kinds) == 1 else None,
        is_uniform=signatures == 1,
        needs_peers=any(each.constraints.needs_peers for each in kinds),
        has_reservation=has_reservation,
        review_at=unit.workload.history.review_at,
    )


def _rights(unit: SchedulingUnit) -> Hashable:
    """Return all that bears on its order, on whom it may preempt, and on where it may backfill."""
    workload, disruption = unit.workload, unit.workload.disruption
    runtime = None if disruption.opts_in else disruption.expected_runtime
    return (
        workload.queue,
        workload.user,
        workload.topped_at,
        workload.priority,
        unit.is_elastic,
        unit.runtime_tier,
        unit.kinds,
        workload.history.was_evicted,
        bool(workload.running),
        disruption.serving,
        unit.pods[0].service,
        disruption.protected,
        disruption.opts_in,
        disruption.leaves_at_once,
        disruption.takes_spot,
        disruption.may_evict,
        workload.history.may_preempt_from,
        disruption.retries == 0,
        disruption.retries is None,
        _roughly(runtime),
        _roughly(workload.allowance.seconds - workload.ran_before),
    )


def _roughly(seconds: float | None) -> int | None:
    return round(math.log2(seconds) * 2) if seconds and seconds < math.inf else None
