"""Voluntary preemption, which is for fairness and takes only work that loses little by it."""

import math
from bisect import bisect_right

import numpy as np

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.eviction_loss import unsaved_seconds
from gpuyard.engine.cache.running_columns import have_run_for
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.plugins import backfill, entitlements, runtimes
from gpuyard.engine.plugins.fair_share import shares
from gpuyard.engine.plugins.preemption.base import QuotaAwarePolicy
from gpuyard.engine.util import tuning
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Mask
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS
from gpuyard.model.resources import CARD


class VoluntaryPolicy(QuotaAwarePolicy):
    """Takes borrowed work that checkpoints or is preemptible, once it has had its `minRuntime`."""

    @staticmethod
    def may_have_victims(cache: Cache) -> bool:
        return cache.running.has_opted_in

    def scope(self) -> Table:
        running = self.cache.running
        return running.table if running.has_opted_in else running.nothing()

    def volunteers(self, running: Table) -> Mask:
        has_run_enough = running["voluntary_from"] <= self.now
        return running["is_evictable"] & has_run_enough & self.outranked(running, or_equal=True)

    def just_saved(self, running: Table) -> Mask:
        return unsaved_seconds(running, self.now) <= tuning.JUST_SAVED

    def worth_interrupting(self, running: Table) -> Mask:
        """Return volunteers that will be restarted, less larger gangs, which would idle nodes."""
        is_larger_gang = running["spans_nodes"] & (running["workload_gpu"] > self.unit.milli_gpu)
        return self.volunteers(running) & ~running["is_last_choice"] & ~is_larger_gang

    def allows(self, victims: list[Pod]) -> bool:
        return self.is_borrowed(victims[0])


class FairShare(VoluntaryPolicy):
    """A queue that has stayed below its fair share takes from those that are above theirs."""

    code = "FairShare"
    explanation = "whose queue has stayed below its fair share, while this pod's is above its own"

    def __init__(self, cycle: Cycle, unit: SchedulingUnit) -> None:
        super().__init__(cycle, unit)
        self._fair = shares(cycle).fair

    @classmethod
    def applies(cls, cycle: Cycle, unit: SchedulingUnit) -> bool:
        waited = cycle.now - unit.workload.waiting_since
        if waited < tuning.FAIR_SHARE_WAIT or not cycle.cache.running.has_opted_in:
            return False
        queue = cycle.cache.quota.leaf(unit.workload.queue)
        share, used = shares(cycle).fair.get(queue, 0), queue.used[GPUS]
        is_due = used < tuning.FAR_BELOW_SHARE * share or waited >= tuning.FULL_FAIR_SHARE_WAIT
        return is_due and used + unit.milli_gpu <= share

    def candidates(self, running: Table) -> Mask:
        above = self.of_queues(running, lambda it: it.used[GPUS] > self._fair.get(it, 0))
        return self.volunteers(running) & above & ~self.is_own(running)

    def allows(self, victims: list[Pod]) -> bool:
        # In the end even work too large to divide goes, or it could keep its surplus for ever.
        has_waited = self.now - self.unit.workload.waiting_since >= tuning.FULL_FAIR_SHARE_WAIT
        taken = 1 if has_waited else sum(pod.milli_gpu for pod in victims)
        levels = self.levels_apart(victims[0])
        stays_above = all(each.used[GPUS] - taken >= self._fair.get(each, 0) for each in levels)
        return stays_above and super().allows(victims)


class LeastAttainedService(VoluntaryPolicy):
    """In a queue that borrows, work takes from its own queue's work of a higher runtime tier."""

    code = "YieldedToNewerWork"
    explanation = "which is likely to run far less than this pod has, in the same queue"

    def __init__(self, cycle: Cycle, unit: SchedulingUnit) -> None:
        super().__init__(cycle, unit)
        tier = bisect_right(tuning.RUNTIME_TIERS, runtimes.likely_runtime(cycle, unit))
        self._least_run = (*tuning.RUNTIME_TIERS, math.inf)[tier]

    @classmethod
    def applies(cls, cycle: Cycle, unit: SchedulingUnit) -> bool:
        cache = cycle.cache
        return cache.running.has_opted_in and cache.quota.leaf(unit.workload.queue).borrowed > 0

    def scope(self) -> Table:
        running = self.cache.running
        is_any_old = running.longest_run(self.now) >= self._least_run
        return running.of_queue(self.queue) if is_any_old else running.nothing()

    def candidates(self, running: Table) -> Mask:
        has_run_longer = have_run_for(running, self._least_run, self.now)
        # Large work goes after its next checkpoint, if it has any.
        is_cheap = running["workload_gpu"] <= CARD
        is_cheap |= self.just_saved(running) | np.isinf(running["checkpoint_interval"])
        return self.worth_interrupting(running) & self.is_own(running) & has_run_longer & is_cheap


class OldBorrowers(VoluntaryPolicy):
    """Work takes from any queue's borrowed work that checkpoints, and has run far longer."""

    code = "YieldedToNewerWork"
    explanation = "which is likely to run far less than this pod has, on borrowed GPUs"
    needs_candidates = True

    def __init__(self, cycle: Cycle, unit: SchedulingUnit) -> None:
        super().__init__(cycle, unit)
        runtime = runtimes.likely_runtime(cycle, unit)
        self._least_run = max(tuning.OLD_RUNTIME, tuning.OLD_RATIO * runtime)
        self._shares = shares(cycle)

    @classmethod
    def applies(cls, cycle: Cycle, unit: SchedulingUnit) -> bool:
        disruption, queue = unit.workload.disruption, cycle.cache.quota.leaf(unit.workload.queue)
        may_stay = disruption.endless or disruption.serving or disruption.protected
        running = cycle.cache.running
        if (
            may_stay
            or not running.has_opted_in
            or running.longest_run(cycle.now) < tuning.OLD_RUNTIME
        ):
            return False
        # Beyond its share, a queue may take only what fair sharing could take back from it.
        if not (disruption.opts_in or entitlements.fits_share(cycle, unit)):
            return False
        is_new = runtimes.likely_runtime(cycle, unit) < tuning.RUNTIME_TIERS[-1]
        return is_new and not runtimes.runs_too_long(cycle, queue)

    def scope(self) -> Table:
        running = self.cache.running.table
        return running.where(have_run_for(running, self._least_run, self.now))

    def candidates(self, running: Table) -> Mask:
        is_old = have_run_for(running, self._least_run, self.now)
        is_old &= np.isfinite(running["checkpoint_interval"]) & self.may_be_borrowed(running)
        return is_old & self.just_saved(running) & self.worth_interrupting(running)

    def allows(self, victims: list[Pod]) -> bool:
        taken, levels = sum(pod.milli_gpu for pod in victims), self.levels_apart(victims[0])
        floors = self._shares.floors
        keeps_half = all(
            each.used[GPUS] - taken >= tuning.FAR_BELOW_SHARE * floors.get(each, 0)
            for each in levels
        )
        return keeps_half and super().allows(victims)


class Starvation(VoluntaryPolicy):
    """Large work that is starving takes from smaller work."""

    code = "YieldedToLargeWork"
    explanation = "which is large and has waited long, while this pod is smaller and borrows"
    is_for_starving = True

    @classmethod
    def applies(cls, cycle: Cycle, unit: SchedulingUnit) -> bool:
        return backfill.is_starving(cycle, unit)

    def candidates(self, running: Table) -> Mask:
        # Two workloads of one size would otherwise preempt each other in turn.
        is_smaller = running["workload_gpu"] < self.unit.milli_gpu
        return self.volunteers(running) & is_smaller & self.may_be_borrowed(running)


class CheapRestarts(QuotaAwarePolicy):
    """Starving work also takes smaller work that has not opted in, if all of it loses little."""

    code = "YieldedToLargeWork"
    explanation = "which is large and has waited long, while this pod borrows and has run little"
    needs_candidates = True

    def __init__(self, cycle: Cycle, unit: SchedulingUnit) -> None:
        super().__init__(cycle, unit)
        spans_nodes = self.cache.quota.spans_nodes(unit.milli_gpu)
        seconds = tuning.CHEAP_FOR_GANG if spans_nodes else tuning.CHEAP_FOR_POD
        self.most_lost = seconds * unit.milli_gpu / CARD

    def candidates(self, running: Table) -> Mask:
        is_cheap = self.cache.running.losses(self.now)[running.slots] <= self.most_lost
        is_smaller = running["workload_gpu"] < self.unit.milli_gpu
        is_others = self.may_be_borrowed(running) & ~self.is_own(running)
        may_go = running["is_evictable"] & (running["restartable_from"] <= self.now)
        return is_cheap & is_smaller & is_others & may_go & self.outranked(running, or_equal=True)
