"""Preemption by priority and for serving, both of which a tenant states for itself."""

import math
from functools import cached_property

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.plugins import entitlements
from gpuyard.engine.plugins.preemption.base import QuotaAwarePolicy
from gpuyard.engine.util import tuning
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Mask
from gpuyard.model.disruption import DisruptionPolicy
from gpuyard.model.nodes import CARD_MODEL
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS


class _TenantStatedPolicy(QuotaAwarePolicy):
    """It rests on what a tenant wrote, and so reaches only as far as the fair shares."""

    @cached_property
    def _levels_in_share(self) -> set[QueueUsage]:
        # It is first read before the search charges the preemptor to its queue.
        return {
            it for it in self.queue.path if entitlements.fits_share(self.cycle, self.unit, [it])
        }

    def _within_reach(self, running: Table, candidates: Mask, is_granted: bool) -> Mask:
        """Return the candidates of its own queue, and those of others that it may be allowed."""
        is_own = self.is_own(running)
        others = candidates & ~is_own & self.may_be_borrowed(running)
        if self.cache.quota.has_queues and others.any():
            is_in_share = self.queue in self._levels_in_share
            if not (is_granted or is_in_share):
                return candidates & is_own
            if not is_granted:
                others &= self.of_queues(running, self.is_above_share)
        return (candidates & is_own) | others

    def _evens_shares(self, victim: Pod) -> bool:
        """Return whether, below their common ancestor, we are within our share and they above."""
        theirs = self.queue_of(victim).path
        ours = {each for each in self.queue.path if each not in theirs}
        return ours <= self._levels_in_share and all(
            map(self.is_above_share, self.levels_apart(victim))
        )


class Priority(_TenantStatedPolicy):
    """Work evicts batch work of a lower priority."""

    code = "Preempted"
    explanation = "which has a higher priority"

    @classmethod
    def applies(cls, cycle: Cycle, unit: SchedulingUnit) -> bool:
        quota, priority = cycle.cache.quota, unit.workload.priority
        if priority > cycle.cache.running.lowest_priority:
            return True
        # A priority that is granted also outranks higher ones that are not.
        is_granted = priority > 0 and quota.leaf(unit.workload.queue).has_max_priority
        return is_granted and not all(each.has_max_priority for each in quota.leaves.values())

    @staticmethod
    def highest_powerless(cycle: Cycle) -> float:
        """Return a priority up to which `applies` is false for every unit."""
        return min(cycle.cache.running.lowest_priority, 0)

    def candidates(self, running: Table) -> Mask:
        is_batch = running["is_evictable"] & ~running["is_serving"]
        lower = is_batch & self.outranked(running, or_equal=False)
        return self._within_reach(running, lower, self.queue.has_max_priority)

    def allows(self, victims: list[Pod]) -> bool:
        counts_in_full = self.queue.has_max_priority or not self.cache.quota.has_queues
        return super().allows(victims) and (counts_in_full or self._evens_shares(victims[0]))


class _ServingPolicy(_TenantStatedPolicy):
    @cached_property
    def _fits_limit(self) -> dict[str | None, bool | None]:
        """By GPU model, whether it fits its queue's `servingLimit`, or None if there is none."""
        models = None, *self.cache.node_index.label(CARD_MODEL).values
        return {it: entitlements.fits_serving_limit(self.cache, self.unit, it) for it in models}

    def _may_serve_in_place_of(self, victim: Pod) -> bool:
        fits = self._fits_limit[self.model_of(victim)]
        return self._evens_shares(victim) if fits is None else fits


class Serving(_ServingPolicy):
    """Live inference evicts work that has opted in to preemption, without waiting."""

    code = "YieldedToServing"
    explanation = "which is live inference, while this pod checkpoints or is preemptible"

    @classmethod
    def applies(cls, cycle: Cycle, unit: SchedulingUnit) -> bool:
        return unit.workload.disruption.serving

    def candidates(self, running: Table) -> Mask:
        opted_in = running["is_evictable"] & running["opts_in"]
        opted_in &= self.outranked(running, or_equal=True)
        return self._within_reach(running, opted_in, any(self._fits_limit.values()))

    def allows(self, victims: list[Pod]) -> bool:
        if self.queue_of(victims[0]) is self.queue or not self.cache.quota.has_queues:
            return super().allows(victims)
        return super().allows(victims) and self._may_serve_in_place_of(victims[0])


class ServingOverQuickToLeave(Serving):
    """Selects, of those, the pods that may stay in spare capacity, by their short grace period."""

    def candidates(self, running: Table) -> Mask:
        return super().candidates(running) & (running["grace"] <= DisruptionPolicy.SHORT_GRACE)


class ExcessServing(_ServingPolicy):
    """Serving or a higher priority evicts serving that is beyond its queue's share and limit.

    Serving never ends by itself, so what it has borrowed would otherwise be kept for ever.
    """

    code = "FairShare"
    explanation = "while this pod's queue serves beyond both its fair share and its servingLimit"

    def __init__(self, cycle: Cycle, unit: SchedulingUnit) -> None:
        super().__init__(cycle, unit)
        excess = entitlements.excess_serving(cycle)
        self._floors = {queue: queue.used[GPUS] - amount for queue, amount in excess.items()}

    @classmethod
    def applies(cls, cycle: Cycle, unit: SchedulingUnit) -> bool:
        if not cycle.cache.quota.has_queues:
            return False
        return Serving.applies(cycle, unit) or Priority.applies(cycle, unit)

    @staticmethod
    def may_have_victims(cache: Cache) -> bool:
        return bool(cache.running.table["is_serving"].any())

    def scope(self) -> Table:
        running = self.cache.running
        return (
            running.table.where(running.table["is_serving"]) if self._floors else running.nothing()
        )

    def candidates(self, running: Table) -> Mask:
        due = running["is_evictable"] & running["is_serving"] & ~self.is_own(running)
        due &= self.of_queues(running, self._is_in_excess)
        due &= self.outranked(running, or_equal=True)
        if self.unit.workload.disruption.serving:
            return self._within_reach(running, due, any(self._fits_limit.values()))
        may_go = running["capped_priority"] < self.capped_priority
        if has_waited_for_share(self.cycle, self.unit):
            may_go |= running["min_runtime_ends"] <= self.now
        return self._within_reach(running, due & may_go, is_granted=False)

    def allows(self, victims: list[Pod]) -> bool:
        pod, is_serving = victims[0], self.unit.workload.disruption.serving
        is_entitled = self._may_serve_in_place_of(pod) if is_serving else self._evens_shares(pod)
        return is_entitled and self._is_in_excess(self.queue_of(pod)) and self.is_borrowed(pod)

    def _is_in_excess(self, queue: QueueUsage) -> bool:
        return queue.used[GPUS] > self._floors.get(queue, math.inf)


class ExcessServingAfterWait(ExcessServing):
    """Any work that has waited for its fair share evicts such serving too."""

    needs_candidates = True

    @classmethod
    def applies(cls, cycle: Cycle, unit: SchedulingUnit) -> bool:
        return has_waited_for_share(cycle, unit)


def has_waited_for_share(cycle: Cycle, unit: SchedulingUnit) -> bool:
    return cycle.now - unit.workload.waiting_since >= tuning.FAIR_SHARE_WAIT
