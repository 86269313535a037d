"""How the GPUs would be divided among the queues if work could be cut to any size."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce

import numpy as np

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.snapshot.limits import Limited
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage, total_request
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.util import tuning
from gpuyard.model.arrays import Mask
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS
from gpuyard.model.resources import CARD, GPU

ByQueue = dict[QueueUsage, float]
"""Some milli-GPU for each queue."""


class Shares:
    """Three divisions of the GPUs, each worked out when first read. All include the guarantees."""

    def __init__(self, cache: Cache) -> None:
        self._top = cache.quota.top
        self._pool, self._wanted = _pool_and_demands(cache)

    @cached_property
    def fair(self) -> ByQueue:
        """Return the one in which recent borrowing counts against a queue."""
        return _divide(self._pool, self._top, self._wanted, tuning.RECENT_USE_WEIGHT)

    @cached_property
    def floors(self) -> ByQueue:
        """Return the larger of that and the share with no regard to recent borrowing.

        A queue's priority and serving reach this far, and other queues' leave it this much.
        """
        afresh = _divide(self._pool, self._top, self._wanted, 0.0)
        return {queue: max(share, afresh.get(queue, 0)) for queue, share in self.fair.items()}

    @cached_property
    def even(self) -> ByQueue:
        """Return what each would have if all that want any GPUs wanted all of them."""
        everything = {queue: self._pool for queue, amount in self._wanted.items() if amount}
        return _divide(self._pool, self._top, defaultdict(float, everything), 0.0)


def shares(cycle: Cycle) -> Shares:
    """Return the shares as they were when this cycle first asked. Ask first outside a statement."""
    return cycle.once(_shares)


def _shares(cycle: Cycle) -> Shares:
    return Shares(cycle.cache)


def _pool_and_demands(cache: Cache) -> tuple[float, ByQueue]:
    """Return the milli-GPU to divide, and what each queue wants.

    Work that could never run counts toward no demand, and GPUs that no work could use are left out.
    """
    table, index, quota = cache.node_table, cache.node_index, cache.quota
    wanted: ByQueue = defaultdict(float)
    masks: dict[int, Mask] = {}  # Equal masks are mostly one object.
    for pods, milli_gpu, times in _pending_demands(cache):
        pod, queue = pods[0], quota.leaf(pods[0].leaf_queue)
        if not milli_gpu or milli_gpu > _limit(queue.limited):
            continue
        nodes, most = table.fit_if_empty(pod.requirements)
        if index.has_repartitionable and not most:
            nodes, most = index.repartitionable, times * len(pods)
        if most >= sum(each.requirements == pod.requirements for each in pods):
            wanted[queue] += milli_gpu * min(times, most)
            masks[id(nodes)] = nodes
    for queue in quota.top:
        _add_usage(queue, wanted)
    usable = reduce(np.logical_or, masks.values(), np.zeros(len(table), np.bool_))
    cache.snapshot.back_guarantees()
    free = CARD * np.maximum(table.free[GPU], 0) + table.free_partition_gpu
    idle = int(free[usable & index.in_service].sum())
    reserved = cache.snapshot.free_gpu_bound() - table.free_gpu
    taken = sum(each.used[GPUS] + each.terminating[GPUS] for each in quota.top)
    return min(idle + reserved + taken, quota.capacity.get(GPUS, 0)), wanted


def _add_usage(queue: QueueUsage, wanted: ByQueue) -> float:
    """Add what a queue has, or what its children want, to its demand, up to its limit."""
    below = sum(_add_usage(child, wanted) for child in queue.children)
    wanted[queue] = min(
        wanted[queue] + (below if queue.children else queue.charged), _limit([queue])
    )
    return wanted[queue]


def _pending_demands(cache: Cache) -> Iterator[tuple[Sequence[Pod], int, int]]:
    """Yield pods that start together, their milli-GPU, and how many such sets are wanted."""
    for eq_class in cache.pending:
        unit = eq_class.head
        times = len(unit.pods) if unit.is_elastic else len(eq_class.units)
        yield unit.minimum, unit.milli_gpu, times
    for service in cache.services.by_key.values():
        if service.target and (times := service.backlog + service.spares_wanted):
            template = [cache.pods.resolved(pod) for pod in service.target.template]
            times -= cache.services.spare_replicas(service)
            yield template, total_request(template)[GPUS], max(times, 0)


def _limit(queues: Iterable[Limited]) -> float:
    return min((each.limit.get(GPUS, np.inf) for each in queues), default=np.inf)


def _divide(
    pool: float, siblings: list[QueueUsage], wanted: ByQueue, recent_weight: float
) -> ByQueue:
    """Meet the guarantees, and divide the rest by water-filling. Recent use raises a floor."""
    divided: ByQueue = dict.fromkeys(siblings, 0.0)
    if wanting := [each for each in siblings if wanted[each]]:
        wants = np.array([wanted[each] for each in wanting])
        assured = np.minimum(wants, [each.guarantee.get(GPUS, 0) for each in wanting])
        weights = np.array([each.weight for each in wanting])
        floors = recent_weight * np.array([each.recent for each in wanting])
        levels = np.sort(np.concatenate([floors / weights, (floors + wants - assured) / weights]))
        poured = np.clip(levels[:, None] * weights - floors, 0, wants - assured).sum(axis=1)
        level = np.interp(pool - assured.sum(), poured, levels)
        lent = np.clip(level * weights - floors, 0, wants - assured)
        divided.update(zip(wanting, (assured + lent).round().tolist(), strict=True))
    for queue in siblings:
        if queue.children:
            divided |= _divide(divided[queue], queue.children, wanted, recent_weight)
    return divided
