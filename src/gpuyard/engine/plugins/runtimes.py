"""How long waiting work is likely to run, and how far that may move it in the order.

A prediction rests on what a tenant has run, and so can be wrong or be steered. It therefore never
touches a guarantee, and delays work only for a bounded time.
"""

import math
from collections import Counter
from collections.abc import Collection

import numpy as np

from gpuyard.engine.cache.running_columns import have_run_for
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.plugins.advance_reservations import closed_to
from gpuyard.engine.plugins.fair_share import shares
from gpuyard.engine.util import tuning
from gpuyard.model.queues import GPUS
from gpuyard.model.resources import CARD


def predicted(cycle: Cycle, unit: SchedulingUnit) -> float | None:
    """Return the seconds for which its user's like work has run, or None if none has ended."""
    return cycle.cache.runtimes.predict(unit.workload.queue, unit.kinds)


def likely_runtime(cycle: Cycle, unit: SchedulingUnit) -> float:
    """Return the prediction or, if that is more, the time already run. A time limit caps it."""
    workload = unit.workload
    return min(max(predicted(cycle, unit) or 0.0, workload.ran_before), workload.allowance.seconds)


def size_band(cycle: Cycle, unit: SchedulingUnit) -> int:
    """Return 0 for under one likely GPU-hour, 1 for under 4, 2 for under 16, and so on.

    Work that has waited for too long is in the first band.
    """
    if cycle.cache.advance_reservations and _is_reservation_near(cycle):
        # Short work is kept for the nodes that are about to be reserved, which take no other.
        return 0 if closed_to(cycle.cache, unit.pods[0]) else 1
    gpu_hours = likely_runtime(cycle, unit) / tuning.HOUR * max(unit.milli_gpu / CARD, 1)
    if gpu_hours < 1 or _has_waited(cycle, unit, tuning.LONGEST_BACKLOG):
        return 0
    return 1 + int(math.log2(gpu_hours) / 2)


def lets_short_work_pass(cycle: Cycle, unit: SchedulingUnit) -> bool:
    """Return whether a unit that would borrow goes after other queues' short work."""
    if unit.workload.disruption.serving:
        return False
    if all(each == unit.workload.queue for each in cycle.once(_queues_with_short_work)):
        return False
    runtime, queue = likely_runtime(cycle, unit), cycle.cache.quota.leaf(unit.workload.queue)
    if runtime < tuning.LONG_RUNTIME:
        return runs_too_long(cycle, queue)
    longest = min(tuning.YIELDS_FOR_RUNTIMES * runtime, tuning.YIELDS_AT_MOST)
    # Work that spans nodes can start only when much is free at once, so it takes that chance.
    if cycle.cache.quota.spans_nodes(unit.milli_gpu) or _has_waited(cycle, unit, longest):
        return False
    return queue.used[GPUS] >= tuning.FAR_BELOW_SHARE * shares(cycle).fair.get(queue, 0)


def runs_too_long(cycle: Cycle, queue: QueueUsage) -> bool:
    """Return whether a queue's share is full of work that has proved long, whatever was predicted.

    Its other work then gains nothing by seeming short.
    """
    long_running = cycle.once(_long_running)[queue.number]
    if long_running <= queue.guarantee.get(GPUS, 0):
        return False
    return long_running > shares(cycle).floors.get(queue, 0)


def _is_reservation_near(cycle: Cycle) -> bool:
    starts_in = (each.spec.start - cycle.now for each in cycle.cache.advance_reservations)
    return any(0 < seconds <= tuning.SHORT_WORK_KEPT_FOR for seconds in starts_in)


def _has_waited(cycle: Cycle, unit: SchedulingUnit, seconds: float) -> bool:
    """A victim has had its wait once, so it waits again only for a part of its run."""
    workload = unit.workload
    if workload.history.was_evicted and workload.disruption.checkpoint_interval:
        seconds = min(seconds, max(tuning.VICTIMS_WAIT * workload.ran_before, tuning.HOUR))
    return cycle.now - workload.waiting_since >= seconds


def _long_running(cycle: Cycle) -> Counter[int]:
    """Return, by the number of each queue, the milli-GPU of its work that has run for long."""
    running = cycle.cache.running.table
    is_long = have_run_for(running, tuning.LONG_RUNTIME, cycle.now)
    totals = np.bincount(running["queue"][is_long], running["gpu"][is_long])
    return Counter(dict(enumerate(totals.tolist())))


def _queues_with_short_work(cycle: Cycle) -> Collection[str]:
    """Return the queues in which work waits that is known to be short."""
    pending = cycle.cache.pending
    return pending.by_queue(pending.table["predicted_runtime"] < tuning.LONG_RUNTIME)
