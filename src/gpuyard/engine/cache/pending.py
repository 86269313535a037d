"""The equivalence classes that wait, by queue and as a table."""

import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np

from gpuyard.engine.cache.equivalence_class import EquivalenceClass, class_of, rights_of
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.workloads.runtimes import RuntimeStore
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.util import tuning
from gpuyard.engine.util.arrays import add_count
from gpuyard.engine.util.records import Columns, Records
from gpuyard.model.arrays import Floats, Mask
from gpuyard.model.pods import Pod

Signature = Callable[[Pod], Hashable]
"""It is equal for pods that fit on just the same nodes, and rule out the same for others."""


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
        self._of_workload: dict[str, list[tuple[EquivalenceClass, SchedulingUnit]]] = {}
        self.additions = 0
        """How many units have been added so far."""
        self._of_queue: dict[str, _OfQueue] = {}
        self._vacant_numbers: list[int] = []
        self._records = Records(_COLUMNS, self._record_of)
        """A class is touched when its units or its queue's predictions change."""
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
        for eq_class, unit in self._of_workload.pop(workload.key, ()):
            del eq_class.units[bisect_left(eq_class.units, unit.arrival, key=_arrival)]
            if eq_class.units:
                self._records.touch(eq_class)
            else:
                self._drop(self._classes.pop(eq_class.key))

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
        self._records.set(eq_class, "review_at", time)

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
        key = rights_of(unit), unit.count, signatures, workload.key if is_unique else None
        if (found := self._classes.get(key)) is None:
            found = self._classes[key] = class_of(key, unit, pods, len(signatures), has_reservation)
            self._list(found)
        insort(found.units, unit, key=_arrival)
        self._records.touch(found)
        self._of_workload.setdefault(workload.key, []).append((found, unit))
        self.additions += 1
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
