"""The last resorts of a guarantee and of a fair share, against work that blocks idle GPUs."""

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.plugins import entitlements
from gpuyard.engine.plugins.fair_share import shares
from gpuyard.engine.plugins.preemption.base import QuotaAwarePolicy
from gpuyard.engine.plugins.preemption.footprints import Footprints
from gpuyard.engine.plugins.preemption.priority import has_waited_for_share
from gpuyard.engine.plugins.preemption.reclaim import Reclaim
from gpuyard.engine.util import tuning
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Mask
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS


class ReclaimObstructed(Reclaim):
    """A guarantee evicts work that is inside its own guarantee only by the count of its GPUs.

    That is work that obstructs, and after a wait, small work that is scattered over more nodes
    than its guarantee would fill.
    """

    explanation = (
        "which is inside its guarantee, while this pod's queue keeps others from more GPUs than "
        "its own guarantee covers"
    )

    def __init__(self, cycle: Cycle, unit: SchedulingUnit) -> None:
        super().__init__(cycle, unit)
        self._footprints = Footprints(cycle.cache, unit)
        self._has_waited = self.now - unit.workload.waiting_since >= tuning.STARVATION_WAIT
        self._largest = max(pod.milli_gpu for pod in unit.minimum)

    def scope(self) -> Table:
        running = self.cache.running
        return running.table if self._footprints.can_be_obstructed else running.nothing()

    def candidates(self, running: Table) -> Mask:
        suspects = self._footprints.suspects(running)
        if self._has_waited:
            suspects |= self.of_queues(running, self._is_scattered)
        return running["is_evictable"] & ~self.is_own(running) & suspects

    def is_borrowed(self, pod: Pod) -> bool:
        footprints, levels = self._footprints, self.levels_apart(pod)
        if all(footprints.exceeds(pod, each, each.guarantee.get(GPUS, 0)) for each in levels):
            return True
        is_smaller = pod.milli_gpu < self._largest
        node = self.cache.node_table.node(pod.node)
        # A part of a DRA node's card fixes no layout, and two such would evict each other in turn.
        fixes_layout = pod.request.partition_gpu and not (node and node.has_device_gpus)
        is_lesser = is_smaller or fixes_layout or footprints.stranded_by(pod)
        return bool(self._has_waited and is_lesser) and self._is_scattered(self.queue_of(pod))

    def _is_scattered(self, queue: QueueUsage) -> bool:
        levels = (each for each in queue.path if each not in self.queue.path)
        guarantee = max((each.guarantee.get(GPUS, 0) for each in levels), default=0)
        return self._footprints.is_scattered(queue, guarantee)


class FairShareObstructed(QuotaAwarePolicy):
    """A fair share evicts obstructing work that serves, has opted in, or repels others.

    Plain work that only takes much CPU or memory is left to end, and is charged in the order.
    """

    code = "FairShare"
    explanation = (
        "whose queue has stayed below its fair share, while this pod's queue keeps others from "
        "more GPUs than its own"
    )
    needs_candidates = True

    def __init__(self, cycle: Cycle, unit: SchedulingUnit) -> None:
        super().__init__(cycle, unit)
        self._footprints, self._shares = Footprints(cycle.cache, unit), shares(cycle)
        self._is_owed = self._footprints.can_be_obstructed and entitlements.fits_share(cycle, unit)

    @classmethod
    def applies(cls, cycle: Cycle, unit: SchedulingUnit) -> bool:
        # Only idle GPUs can be gained from what obstructs.
        return has_waited_for_share(cycle, unit) and cycle.cache.node_table.free_gpu > 0

    @staticmethod
    def may_have_victims(cache: Cache) -> bool:
        if cache.running.has_opted_in or cache.pod_index.has_anti_affinities:
            return True
        return bool(cache.running.table["is_serving"].any())

    def scope(self) -> Table:
        return self.cache.running.table if self._is_owed else self.cache.running.nothing()

    def candidates(self, running: Table) -> Mask:
        has_run_enough = running["is_evictable"] & (running["min_runtime_ends"] <= self.now)
        return has_run_enough & ~self.is_own(running) & self._footprints.suspects(running)

    def allows(self, victims: list[Pod]) -> bool:
        pod, footprints, theirs = victims[0], self._footprints, self.queue_of(victims[0])
        disruption = self.cache.workloads.of_pod[pod.uid].disruption
        if not (disruption.opts_in or disruption.serving or footprints.repels(pod)):
            return False
        if theirs.has_max_priority and theirs.capped_priority(pod.priority) > self.capped_priority:
            return False
        levels = self.levels_apart(pod)
        return all(footprints.exceeds(pod, it, self._due(it, disruption.serving)) for it in levels)

    def could_reclaim_back(self, victims: list[Pod], placed: list[Pod]) -> bool:
        # Work that repels may seem guaranteed, yet may not clear those nodes again.
        if self._footprints.repels(victims[0]):
            return False
        return super().could_reclaim_back(victims, placed)

    def _due(self, queue: QueueUsage, is_serving: bool) -> float:
        granted = queue.spec.serving_limit.get(GPUS, 0) if is_serving else 0
        by_share = self._shares.floors.get(queue, 0), self._shares.even.get(queue, 0)
        return max(queue.guarantee.get(GPUS, 0), *by_share, granted)
