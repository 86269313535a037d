"""How far priority and serving count against other queues.

A tenant writes both itself. So unless an administrator grants more, with `maxPriority` or
`servingLimit`, they count only while the tenant's queue stays within its guarantee or fair share.
With no GpuQueue there is nobody to grant anything, and they count in full.
"""

from collections.abc import Iterable

import numpy as np

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.cache.snapshot.stranding import cross_namespace_terms
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.plugins.fair_share import ByQueue, shares
from gpuyard.model.arrays import Mask
from gpuyard.model.nodes import CARD_MODEL
from gpuyard.model.queues import GPUS, model_key, model_of
from gpuyard.model.resources import CARD
from gpuyard.model.selectors import HOSTNAME


def could_be_guaranteed(cycle: Cycle) -> Mask:
    """Return every class in the pending table that a guarantee could cover, and perhaps more."""
    pending, quota = cycle.cache.pending, cycle.cache.quota
    covered = pending.by_class(lambda queue: quota.leaf(queue).most_covered())
    could_be: Mask = pending.table["least_gpu"] <= covered
    return could_be


def share_left(cycle: Cycle, queue: QueueUsage) -> float:
    """Return how many more milli-GPU would keep a queue within its guarantee or fair share."""
    divided = shares(cycle)
    share = max(divided.floors.get(queue, 0), queue.guarantee.get(GPUS, 0))
    # Its fair share is no more than the GPUs it asks for, so it cannot pay for stranded ones.
    less_blocked = max(share, divided.even.get(queue, 0)) - queue.blocked
    return min(share, less_blocked) - queue.charged


def fits_share(
    cycle: Cycle, unit: SchedulingUnit, levels: Iterable[QueueUsage] | None = None
) -> bool:
    """Return whether a unit with GPUs keeps its queue and all above it within their shares."""
    if not unit.milli_gpu:
        return False
    if levels is None:
        levels = cycle.cache.quota.leaf(unit.workload.queue).path
    # A queue's spare capacity must not keep its real work from its share.
    return all(
        unit.milli_gpu <= share_left(cycle, each) + (0 if unit.is_spare else each.spare[GPUS])
        for each in levels
    )


def is_above_share(cycle: Cycle, queue: QueueUsage) -> bool:
    """Return whether other queues' priority and serving may take from a queue."""
    return queue.borrowed > 0 and queue.used[GPUS] > shares(cycle).floors.get(queue, 0)


def priority_among_queues(cycle: Cycle, unit: SchedulingUnit) -> int:
    """Return what a unit's priority counts for in the order of the queues."""
    quota, priority = cycle.cache.quota, unit.workload.priority
    queue = quota.leaf(unit.workload.queue)
    if queue.has_max_priority or not quota.has_queues:
        return queue.capped_priority(priority)
    return priority if priority > 0 and fits_share(cycle, unit) else 0


def completes_gang(cycle: Cycle, unit: SchedulingUnit) -> bool:
    """Return whether a unit goes first for completing a gang. To grow a gang does not count."""
    if not unit.completes_gang:
        return False
    gang = unit.workload
    is_growth = gang.whole_gpu is not None and gang.milli_gpu + unit.milli_gpu > gang.whole_gpu
    return not (is_growth and cycle.cache.quota.has_queues) or fits_share(cycle, unit)


def counts_as_serving(cycle: Cycle, unit: SchedulingUnit) -> bool:
    """Return whether a unit goes before other queues' batch work."""
    if not (unit.workload.disruption.serving and cycle.cache.quota.has_queues):
        return unit.workload.disruption.serving
    return bool(fits_serving_limit(cycle.cache, unit, None)) or fits_share(cycle, unit)


def fits_serving_limit(cache: Cache, unit: SchedulingUnit, model: str | None) -> bool | None:
    """Return whether a unit on this GPU model fits its `servingLimit`, or None if there is none."""
    queue = cache.quota.leaf(unit.workload.queue)
    left = serving_limit_left(cache, queue, model, with_spares=unit.is_spare)
    return None if left is None else unit.milli_gpu <= left


def serving_limit_left(
    cache: Cache, queue: QueueUsage, model: str | None, with_spares: bool
) -> int | None:
    """Return the milli-GPU left under the tightest `servingLimit`, or None if there is none."""
    return min(
        (
            limit - _serving_gpu(cache, each, key) - (each.spare[key] if with_spares else 0)
            for each in queue.path
            for key, limit in each.spec.serving_limit.items()
            if key in (GPUS, model_key(model))
        ),
        default=None,
    )


def excess_serving(cycle: Cycle) -> ByQueue:
    """Return the milli-GPU by which each queue's serving passes both its share and its limit."""
    cache, running = cycle.cache, cycle.cache.running.table
    if not running["is_serving"].any():
        return {}
    # Protected work uses up the share first, or a queue could have its share twice over.
    staying = running.where(running["is_serving"] | running["is_protected"])
    by_number = dict(enumerate(np.bincount(staying["queue"], staying["gpu"]).tolist()))
    excess = {}
    for queue in list(cache.quota.leaves.values()):
        if (own := by_number.get(queue.number, 0)) > queue.guarantee.get(GPUS, 0):
            above_share = own - shares(cycle).floors.get(queue, 0)
            limited = (each for each in queue.path if each.spec.serving_limit)
            above_limits = (_above_serving_limit(cache, each) for each in limited)
            excess[queue] = min(above_share, max(above_limits, default=above_share))
    return {queue: amount for queue, amount in excess.items() if amount > 0}


def nodes_it_may_clear(cycle: Cycle, unit: SchedulingUnit) -> Mask | None:
    """Return the nodes where a unit's anti-affinity would evict no more than its queue is due."""
    cache = cycle.cache
    pods, queue = cache.pod_index, cache.quota.leaf(unit.workload.queue)
    terms = {term for pod in unit.minimum for term in cross_namespace_terms(pod)}
    if not (terms and cache.quota.has_queues) or queue.has_max_priority:
        return None
    due = max(queue.most_covered() - queue.stranded, share_left(cycle, queue))
    nodes = np.ones(len(cache.node_table), np.bool_)
    for term in terms:
        is_clear = pods.by_domain(term.topology, pods.count(term.peers)) == 0
        domains = unit.count if term.topology == HOSTNAME else 1
        cleared = CARD * pods.by_domain(term.topology, cache.node_table.cards) * domains
        nodes &= is_clear | (cleared <= due)
    return nodes


def others_below_share(cycle: Cycle, queue: QueueUsage) -> list[QueueUsage]:
    """Return the other queues that wait for GPUs which their fair share covers."""
    fair, leaves = shares(cycle).fair, cycle.cache.quota.leaves.values()
    return [it for it in leaves if it is not queue and it.charged < fair.get(it, 0)]


def has_borrowed_most(cycle: Cycle, queue: QueueUsage) -> bool:
    """Return whether a queue has lately borrowed more than each queue that is below its share.

    Its work that is larger than its share must then wait for theirs. Else one such workload after
    another would keep the surplus for ever.
    """
    if not (cycle.cache.quota.has_queues and queue.recent):
        return False
    others, recent = others_below_share(cycle, queue), queue.recent / queue.weight
    return bool(others) and all(each.recent / each.weight < recent for each in others)


def must_give_way(cycle: Cycle, unit: SchedulingUnit) -> bool:
    """Return whether a unit goes after other queues' work, though its own queue has the least."""
    queue = cycle.cache.quota.leaf(unit.workload.queue)
    if unit.milli_gpu <= CARD or not has_borrowed_most(cycle, queue):
        return False
    return queue.charged + unit.milli_gpu > shares(cycle).floors.get(queue, 0)


def _above_serving_limit(cache: Cache, queue: QueueUsage) -> int:
    """Return the milli-GPU of a queue's serving that its `servingLimit` does not cover."""
    limits = queue.spec.serving_limit
    if GPUS in limits:
        return max(_serving_gpu(cache, queue, key) - limit for key, limit in limits.items())
    covered = sum(min(_serving_gpu(cache, queue, key), limit) for key, limit in limits.items())
    return _serving_gpu(cache, queue, GPUS) - covered


def _serving_gpu(cache: Cache, queue: QueueUsage, key: str) -> int:
    """Return the milli-GPU of the running and nominated serving pods in and under a queue."""
    table, running = cache.node_table, cache.running.table
    nodes = np.ones(len(table), np.bool_)
    if model := model_of(key):
        nodes = cache.node_index.label(CARD_MODEL).among([model])
    below = {name: it.number for name, it in cache.quota.leaves.items() if queue in it.path}
    serving = running.where(running["is_serving"])
    is_counted = np.isin(serving["queue"], list(below.values())) & nodes[serving["row"]]
    nominated = (
        pod.milli_gpu
        for each in cache.nominations.nominated.values()
        if each.workload.disruption.serving and each.workload.queue in below
        for pod in each.pods
        if nodes[table.rows[pod.node]]
    )
    return int(serving["gpu"][is_counted].sum()) + sum(nominated)
