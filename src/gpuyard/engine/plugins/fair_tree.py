"""The order of Slurm's fair share, for the baseline that models it."""

from collections import defaultdict

from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.scheduling_queue import Key, QueueOrder
from gpuyard.model.queues import GPUS
from gpuyard.model.resources import CARD


class FairTreeOrder(QueueOrder):
    """Orders work by these keys, each of which only breaks the ties of those before it.

    1. Work inside its guarantee, and then the higher priority.
    2. At each level of the tree, the queue that has used the least for its shares.
    3. The user who has taken the least, and the earlier submission.
    """

    def within_user(self, cycle: Cycle, eq_class: EquivalenceClass) -> Key:
        unit, queue = eq_class.head, cycle.cache.quota.leaf(eq_class.queue)
        return (not queue.is_guaranteed(unit.request), -unit.workload.priority), unit.arrival

    def among_users(self, within: Key, load: float, oldest: Key) -> Key:
        return within[0], load, oldest

    def among_queues(self, cycle: Cycle, first: EquivalenceClass, within: Key) -> Key:
        queue = cycle.cache.quota.leaf(first.queue)
        return within[0][0], -queue.capped_priority(first.head.workload.priority)

    def load(self, cycle: Cycle, queue: QueueUsage) -> float:
        return cycle.once(_recent_use)[queue] / _shares(queue)


def _recent_use(cycle: Cycle) -> dict[QueueUsage, float]:
    quota, used = cycle.cache.quota, defaultdict[QueueUsage, float](float)
    for leaf in quota.leaves.values():
        recent = sum(each.recent for each in quota.users.in_queue(leaf).values())
        for each in leaf.path:
            used[each] += recent
    return used


def _shares(queue: QueueUsage) -> float:
    """An account has a share for each GPU of its guarantee, and at least one."""
    return max(queue.guarantee.get(GPUS, 0) / CARD, 1) * queue.weight
