"""What the preemption policies share: the tests of priority and of borrowing."""

from collections.abc import Callable

import numpy as np

from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage, total_request
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.preemption import PreemptionPolicy
from gpuyard.engine.plugins import entitlements
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Mask
from gpuyard.model.pods import Pod


class QuotaAwarePolicy(PreemptionPolicy):
    """A policy that, unless it says otherwise, takes from other queues only what they borrow."""

    def __init__(self, cycle: Cycle, unit: SchedulingUnit) -> None:
        super().__init__(cycle, unit)
        self.priority = unit.workload.priority
        self.capped_priority = self.queue.capped_priority(self.priority)

    def allows(self, victims: list[Pod]) -> bool:
        return self.queue_of(victims[0]) is self.queue or self.is_borrowed(victims[0])

    def could_reclaim_back(self, victims: list[Pod], placed: list[Pod]) -> bool:
        workload = self.cache.workloads.of_pod[victims[0].uid]
        request = total_request(workload.running_minimum if len(victims) > 1 else victims)
        models = {self.model_of(victims[0]), *map(self.cache.node_table.gpu_model_under, placed)}
        levels = self.levels_apart(victims[0])
        return any(each.covers(request, model) for each in levels for model in models)

    def clearable_nodes(self) -> Mask | None:
        return entitlements.nodes_it_may_clear(self.cycle, self.unit)

    def is_own(self, running: Table) -> Mask:
        """Return the pods of the preemptor's own queue."""
        return running["queue"] == self.queue.number

    def of_queues(self, running: Table, test: Callable[[QueueUsage], bool]) -> Mask:
        leaves = list(self.cache.quota.leaves.values())  # A test may add a leaf.
        return np.isin(running["queue"], [each.number for each in leaves if test(each)])

    def outranked(self, running: Table, or_equal: bool) -> Mask:
        """Return the pods of a lower priority. Between queues, both priorities are capped."""
        if or_equal and self.cache.running.highest_priority <= self.capped_priority:
            return running["is_running"]
        is_below = np.less_equal if or_equal else np.less
        is_own, in_own_queue = self.is_own(running), is_below(running["priority"], self.priority)
        in_other = is_below(running["capped_priority"], self.capped_priority)
        # A priority that is void counts as the default, which still outranks a negative one.
        beats_default = self.capped_priority >= 0 if or_equal else self.capped_priority > 0
        may_override = beats_default and (or_equal or self.queue.has_max_priority)
        if may_override and (running["is_evictable"] & ~in_other & ~is_own).any():
            in_other |= self.of_queues(running, self._has_void_priority)
        return (in_own_queue & is_own) | (in_other & ~is_own)

    def is_above_share(self, queue: QueueUsage) -> bool:
        return entitlements.is_above_share(self.cycle, queue)

    def may_be_borrowed(self, running: Table) -> Mask:
        """Return every pod that `is_borrowed` could be true of, and perhaps more."""
        return self.cache.quota.borrowers()[running["queue"]] | (running["gpu"] == 0)

    def is_borrowed(self, pod: Pod) -> bool:
        """Return whether a pod is above the guarantee at every one of `levels_apart`."""
        request, model = total_request(self._judged_with(pod)), self.model_of(pod)
        return all(each.borrows(request, model) for each in self.levels_apart(pod) or [self.queue])

    def model_of(self, pod: Pod) -> str | None:
        largest = max(self._judged_with(pod), key=lambda each: each.size)
        return self.cache.node_table.gpu_model_under(largest)

    def levels_apart(self, pod: Pod) -> list[QueueUsage]:
        """Return a pod's queue and its ancestors, up to the first that the preemptor is also in."""
        return [each for each in self.queue_of(pod).path if each not in self.queue.path]

    def queue_of(self, pod: Pod) -> QueueUsage:
        return self.cache.quota.leaf(pod.leaf_queue)

    def _judged_with(self, pod: Pod) -> list[Pod]:
        # A launcher with no GPU is borrowed only if its gang is.
        return [pod] if pod.milli_gpu else self.cache.workloads.of_pod[pod.uid].running

    def _has_void_priority(self, queue: QueueUsage) -> bool:
        # A priority that no administrator has granted does not defend what is above a fair share.
        is_ungranted = self.cache.quota.has_queues and not queue.has_max_priority
        return is_ungranted and self.is_above_share(queue)
