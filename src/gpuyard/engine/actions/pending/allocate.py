"""The steps that start a unit without taking anything from running work."""

from gpuyard.engine.actions import commit
from gpuyard.engine.actions.pending.attempt import Attempt, Outcome, QueueingHint, Step
from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.plugins import backfill
from gpuyard.engine.solvers.allocation import find_placement
from gpuyard.engine.util.records import Columns
from gpuyard.model.arrays import Mask
from gpuyard.model.constraints import Constraints
from gpuyard.model.resources import CPU, GPU, MEMORY


class Allocate(Step):
    """Starts a unit in free capacity, or in that of a backfill reservation which it may ignore."""

    def run(self, attempt: Attempt) -> Outcome:
        if not _may_fit(attempt):
            return Outcome.NEXT
        placed = find_placement(attempt.cycle, attempt.unit)
        if not placed and attempt.ignorable:
            placed = find_placement(attempt.cycle, attempt.unit, attempt.ignorable)
        if not placed:
            return Outcome.NEXT
        commit.start(attempt.cycle, attempt.workload, placed)
        return Outcome.SCHEDULED

    def queueing_hint(self, cycle: Cycle) -> QueueingHint:
        """The hint covers `Backfill` too."""
        return _FreeCapacity(cycle).may_fit

    def could_help(self, cycle: Cycle, pending: Columns) -> Mask:
        cache, least_gpu = cycle.cache, pending["least_gpu"]
        may_fit: Mask = least_gpu <= cache.snapshot.free_gpu_bound()
        if cache.nominations.reservations and may_fit.any():
            is_free = least_gpu <= cache.snapshot.free_gpu_bound_beside(())
            may_fit &= is_free | pending["has_reservation"] | backfill.could_use_reserved(cycle)
        return may_fit


class Backfill(Step):
    """Starts a unit in other work's backfill reservations.

    It may later be evicted from them, unless its time limit ends it before they are due.
    """

    def run(self, attempt: Attempt) -> Outcome:
        cycle, unit = attempt.cycle, attempt.unit
        if not (attempt.cache.nominations.reservations and _may_fit(attempt)):
            return Outcome.NEXT
        in_time = backfill.ends_in_time(cycle, unit)
        lent = [each for each in backfill.open_for_backfill(cycle, unit) if each not in in_time]
        if not (usable := [*in_time, *lent]):
            return Outcome.NEXT
        ignored = {pod.uid: pod for each in usable for pod in (*each.pods, *attempt.ignorable)}
        if not (placed := find_placement(cycle, unit, list(ignored.values()))):
            return Outcome.NEXT
        commit.start(cycle, attempt.workload, placed, [each.workload.key for each in lent])
        return Outcome.SCHEDULED


class _FreeCapacity:
    """Bounds on what is free now, each worked out when a class first needs it."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle, self._cache, self._table = cycle, cycle.cache, cycle.cache.node_table
        self._free_or_reserved = cycle.cache.snapshot.free_gpu_bound()
        self._unreserved = cycle.cache.snapshot.free_gpu_bound_beside(())
        self._has_reservations = bool(cycle.cache.nominations.reservations)
        self._below_limit: dict[str, float] = {}
        self._on_one_node: dict[tuple[Constraints | None, int], tuple[int, int] | None] = {}

    def may_fit(self, eq_class: EquivalenceClass) -> bool:
        if eq_class.least_gpu > self._free_or_reserved:
            return False
        if eq_class.least_gpu <= self._unreserved and self._may_fit_unreserved(eq_class):
            return True
        is_holder = eq_class.has_reservation
        if is_holder and eq_class.least_gpu <= backfill.free_to(self._cache, eq_class):
            return True
        return self._has_reservations and backfill.may_use_reserved(self._cycle, eq_class.head)

    def _may_fit_unreserved(self, eq_class: EquivalenceClass) -> bool:
        if (nodes := (eq_class.constraints, eq_class.least_cards)) not in self._on_one_node:
            self._on_one_node[nodes] = self._most_cpu_and_memory(*nodes)
        most = self._on_one_node[nodes]
        if most is None or eq_class.least_cpu > most[0] or eq_class.least_memory > most[1]:
            return False
        if (queue := eq_class.queue) not in self._below_limit:
            self._below_limit[queue] = self._cache.quota.leaf(queue).gpu_below_limit()
        return eq_class.least_gpu <= self._below_limit[queue]

    def _most_cpu_and_memory(
        self, constraints: Constraints | None, cards: int
    ) -> tuple[int, int] | None:
        """Return the most free of each on the eligible nodes with so many free cards, if any."""
        index, free = self._table.index, self._table.free
        nodes = index.present if constraints is None else index.eligible(constraints)
        rows = (nodes & (free[GPU] >= cards) if cards else nodes).nonzero()[0]
        if not len(rows):
            return None
        return int(free[CPU][rows].max(initial=0)), int(free[MEMORY][rows].max(initial=0))


def _may_fit(attempt: Attempt) -> bool:
    return attempt.eq_class.least_gpu <= attempt.cache.snapshot.free_gpu_bound()
