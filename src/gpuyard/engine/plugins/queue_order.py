"""The default order of pending work."""

from collections.abc import Sequence
from enum import IntEnum

from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.scheduling_queue import Key, QueueOrder
from gpuyard.engine.plugins import backfill, entitlements, runtimes


class _Tier(IntEnum):
    GUARANTEED_INCOMPLETE_GANG = 0
    GUARANTEED = 1
    INCOMPLETE_GANG = 2
    RESERVED = 3
    BORROWING = 4


# The bands of a gang that has been passed for long. They come before those of all other work.
_PASSED, _PASSED_AND_PARTLY_GUARANTEED = -1, -2


class FairShareOrder(QueueOrder):
    """Orders work by these keys, each of which only breaks the ties of those before it.

    1. Work inside its guarantee, then incomplete gangs, then work with a backfill reservation.
    2. The higher priority, as far as that counts against other queues.
    3. Serving before batch work.
    4. Among queues, the one that is lowest in its share. Within a queue, minimum sizes before
       elastic pods, and then the user who has taken the least.
    5. What that user has put first, the lower runtime tier, and the earlier submission.
    """

    def within_user(self, cycle: Cycle, eq_class: EquivalenceClass) -> Key:
        unit = eq_class.units[0]
        workload, (tier, band) = unit.workload, self._tier_and_band(cycle, eq_class)
        is_batch = not workload.disruption.serving
        rank = tier, -workload.priority, is_batch, unit.is_elastic
        return rank, -workload.topped_at, band, unit.arrival

    def among_users(self, within: Key, load: float, oldest: Key) -> Key:
        return within[0], load, oldest

    def among_queues(self, cycle: Cycle, first: EquivalenceClass, within: Key) -> Key:
        unit, ((tier, *_), _, band, _) = first.units[0], within
        # A gang that is only partly inside its guarantee goes after all that are wholly inside.
        is_partly = band == _PASSED_AND_PARTLY_GUARANTEED
        priority = entitlements.priority_among_queues(cycle, unit)
        is_batch = not entitlements.counts_as_serving(cycle, unit)
        gives_way = self._gives_way(cycle, unit) if tier is _Tier.BORROWING else 0
        return tier, is_partly, -priority, is_batch, gives_way

    def least_among_queues(self, cycle: Cycle, classes: Sequence[EquivalenceClass]) -> Key | None:
        if cycle.cache.quota.leaf(classes[0].queue).most_covered():
            return None
        for each in classes:
            workload = each.units[0].workload
            may_go_first = each.has_reservation or workload.running or workload.disruption.serving
            if may_go_first or workload.priority > 0 or not each.least_gpu:
                return None
        return _Tier.BORROWING, False, 0, True, 0

    def load(self, cycle: Cycle, queue: QueueUsage) -> float:
        return queue.weighted_load()

    def _tier_and_band(self, cycle: Cycle, eq_class: EquivalenceClass) -> tuple[_Tier, int]:
        return _tier(cycle, eq_class), eq_class.head.runtime_tier

    def _gives_way(self, cycle: Cycle, unit: SchedulingUnit) -> int:
        """Return for how many reasons a unit goes after other queues' work."""
        return entitlements.must_give_way(cycle, unit)


class ShortWorkFirst(FairShareOrder):
    """Also goes by predicted runtimes, for a bounded time.

    Long work that would borrow goes after other queues' short work. Of one user's work, that which
    is likely to take the least GPU time goes first.
    """

    def _tier_and_band(self, cycle: Cycle, eq_class: EquivalenceClass) -> tuple[_Tier, int]:
        unit, tier = eq_class.head, _tier(cycle, eq_class)
        if not backfill.is_passed_gang(cycle, unit):
            return tier, runtimes.size_band(cycle, unit)
        # Or its queue's smaller work would split, in the name of the guarantee, what came free.
        if tier > _Tier.GUARANTEED and cycle.cache.quota.leaf(eq_class.queue).most_covered() > 0:
            return _Tier.GUARANTEED, _PASSED_AND_PARTLY_GUARANTEED
        return tier, _PASSED

    def _gives_way(self, cycle: Cycle, unit: SchedulingUnit) -> int:
        return super()._gives_way(cycle, unit) + runtimes.lets_short_work_pass(cycle, unit)


def _tier(cycle: Cycle, eq_class: EquivalenceClass) -> _Tier:
    unit = eq_class.units[0]
    if cycle.cache.quota.leaf(eq_class.queue).is_guaranteed(unit.request):
        return _Tier.GUARANTEED_INCOMPLETE_GANG if unit.completes_gang else _Tier.GUARANTEED
    if entitlements.completes_gang(cycle, unit):
        return _Tier.INCOMPLETE_GANG
    return _Tier.RESERVED if eq_class.has_reservation else _Tier.BORROWING
