"""Which field of its queue an administrator could set, to let waiting work take more."""

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.plugins import entitlements
from gpuyard.model.arrays import Mask


def for_unit(cycle: Cycle, unit: SchedulingUnit) -> str | None:
    """Return a sentence if other queues have borrowed GPUs that a grant would give a unit."""
    cache, workload, running = cycle.cache, unit.workload, cycle.cache.running.table
    if not (cache.quota.has_queues and unit.milli_gpu and workload.disruption.may_evict):
        return None
    queue = cache.quota.leaf(workload.queue)
    if queue.strands_beyond_guarantee(unit.request):
        return (
            "It takes so much of a node's CPU or memory that its queue's guarantee does not cover "
            "it, unless an administrator adds cpu and memory to that guarantee."
        )
    if workload.disruption.serving:
        fits = entitlements.fits_serving_limit(cache, unit, None)
        if not fits and _others_borrow(cache, queue, running["opts_in"], unit):
            return _serving_limit(queue)
    if queue.has_max_priority or workload.priority <= cache.running.lowest_priority:
        return None
    lower = ~running["is_serving"] & (running["capped_priority"] < workload.priority)
    if not _others_borrow(cache, queue, lower, unit):
        return None
    return (
        f"Its priority takes from other queues only up to the guarantee or fair share of queue "
        f"{queue.name}, unless an administrator sets that queue's maxPriority."
    )


def for_spares(cycle: Cycle, name: str) -> str | None:
    """Return a sentence if a larger `servingLimit` could give a service more spare capacity."""
    cache = cycle.cache
    if not cache.quota.has_queues:
        return None
    queue, opts_in = cache.quota.leaf(name), cache.running.table["opts_in"]
    is_contested = entitlements.others_below_share(cycle, queue)
    return _serving_limit(queue) if is_contested or _others_borrow(cache, queue, opts_in) else None


def _serving_limit(queue: QueueUsage) -> str:
    if any(each.spec.serving_limit for each in queue.path):
        return f"The servingLimit of queue {queue.name} lets it take no more from other queues."
    return (
        f"Serving takes from other queues only up to the guarantee or fair share of queue "
        f"{queue.name}, unless an administrator sets that queue's servingLimit."
    )


def _others_borrow(
    cache: Cache, queue: QueueUsage, among: Mask, unit: SchedulingUnit | None = None
) -> bool:
    """Return whether any of these pods may be another queue's borrowed GPUs, of use to the unit."""
    running = cache.running.table
    others = running.where(among & running["is_evictable"] & (running["queue"] != queue.number))
    is_borrowed = cache.quota.borrowers()[others["queue"]] & (others["gpu"] > 0)
    if unit:
        is_borrowed &= cache.node_table.fit_if_empty(unit.pods[0].requirements)[0][others["row"]]
    return bool(is_borrowed.any())
