"""Finding the capacity that will come free soonest for a unit, as running work ends."""

from collections.abc import Sequence

import numpy as np

from gpuyard.engine.cache.nominations import BackfillReservation, as_reserved
from gpuyard.engine.cache.running_columns import known_ends
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.preemption import Policies, PreemptionPolicy, Victim
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.solvers.victims import VictimSearch
from gpuyard.engine.util import tuning
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Mask
from gpuyard.model.statuses import StartEstimate

# A node that has begun to drain is given up only for one that is this much better.
_DISCOUNT_FOR_STAYING = 0.5


class _Ending(PreemptionPolicy):
    """Selects the pods that will end by themselves."""

    evicts = False

    def candidates(self, running: Table) -> Mask:
        return running["is_running"] & ~running["is_endless"]


class _EndingAtKnownTime(_Ending):
    def candidates(self, running: Table) -> Mask:
        return super().candidates(running) & np.isfinite(known_ends(running, self.now))


def find_reservation(
    cycle: Cycle, unit: SchedulingUnit, will_preempt: Policies
) -> BackfillReservation | None:
    """Return the capacity that is likely to be clear soonest.

    The candidates of the policies `will_preempt` need not be waited for.
    """
    cache, now, running = cycle.cache, cycle.now, cycle.cache.running.table
    if cycle.framework.is_refused_despite_preemption(unit):
        return None
    # Work of unknown length is likely to go on for about as long as it has.
    guessed = now - running["since"] + tuning.HOUR
    ends = known_ends(running, now)
    time_left = np.where(np.isfinite(ends), ends - now, guessed)
    for policy in will_preempt:
        time_left[policy(cycle, unit).slots] = 0
    own = cache.nominations.reserved_for(unit.workload.key)
    is_on_own = np.isin(running["row"], [cache.node_table.rows[pod.node] for pod in own])
    costs = time_left * running["is_running"] * np.where(is_on_own, _DISCOUNT_FOR_STAYING, 1)

    def search_once() -> BackfillReservation | None:
        with Statement.for_unit(cycle, unit, own) as statement:
            search = VictimSearch(statement, [_Ending(cycle, unit)], costs)
            if not search.fit(unit.minimum):
                return None
            estimate = _last_to_end(cycle, unit, [each for each in search.victims if each.cost])
            return BackfillReservation(unit.workload, as_reserved(statement.placed), estimate)

    found = search_once()
    if not (found and found.estimate and cache.advance_reservations):
        return found
    # By the time that they are clear, an advance reservation may have closed those nodes to it.
    with cache.advance_reservations.starting_at(found.estimate.start):
        eligible, rows = Statement(cycle).eligible, cache.node_table.rows
        return found if all(eligible(it)[rows[it.node]] for it in found.pods) else search_once()


def estimate_start(cycle: Cycle, unit: SchedulingUnit) -> StartEstimate | None:
    """Return when enough work of known length will have ended, if nothing else takes its place."""
    ends = known_ends(cycle.cache.running.table, cycle.now)
    if not (known := np.isfinite(ends)).any():
        return None
    # The last to end is what counts, so one late pod must outweigh many early ones.
    costs = np.where(known, ends - cycle.now, 0) ** 4

    def search_once() -> StartEstimate | None:
        with Statement.for_unit(cycle, unit) as statement:
            search = VictimSearch(statement, [_EndingAtKnownTime(cycle, unit)], costs)
            if not search.fit(unit.minimum):
                return None
            return _last_to_end(cycle, unit, [each for each in search.victims if each.policy])

    found = search_once()
    if not (found and cycle.cache.advance_reservations):
        return found
    with cycle.cache.advance_reservations.starting_at(found.start):
        return search_once()


def _last_to_end(
    cycle: Cycle, unit: SchedulingUnit, awaited: Sequence[Victim]
) -> StartEstimate | None:
    running, pods = cycle.cache.running, [each.pods[0] for each in awaited]
    if not pods:
        return None
    ends = known_ends(running.table.at(np.array(running.slots_of(pods))), cycle.now)
    if not np.isfinite(ends).all():
        return None
    last = pods[int(ends.argmax())]
    is_own = last.namespace == unit.pods[0].namespace
    return StartEstimate(float(ends.max()), last.name, last.node, is_own)
