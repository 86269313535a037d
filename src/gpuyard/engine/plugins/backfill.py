"""Who gets a backfill reservation, who may ignore one, and who may backfill its capacity."""

import math

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.cache.nominations import BackfillReservation, Purpose, spare_key
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.queue_usage import total_request
from gpuyard.engine.cache.snapshot.user_usage import UserUsage
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.hooks import EvictionRequest
from gpuyard.engine.plugins import entitlements, runtimes
from gpuyard.engine.plugins.fair_share import shares
from gpuyard.engine.util import tuning
from gpuyard.model.arrays import Mask
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS
from gpuyard.model.resources import CARD

_FOR_LARGE_WORK = Purpose.STARVING, Purpose.USERS_TURN


def is_large(unit: SchedulingUnit) -> bool:
    """Return whether smaller work could pass a unit for ever."""
    return unit.milli_gpu > CARD and not unit.is_elastic


def is_starving(cycle: Cycle, unit: SchedulingUnit) -> bool:
    """Return whether a large unit has waited long, and its queue runs too little of that size."""
    waited = cycle.now - unit.workload.waiting_since
    if waited < tuning.STARVATION_WAIT or not is_large(unit):
        return False
    user = cycle.cache.quota.user(unit.workload.queue, unit.workload.user)
    is_served = user.used[GPUS] >= unit.milli_gpu
    if is_served and any(each.load < user.load for each in _waiting_colleagues(cycle, unit)):
        return False  # It waits because its user has had more.
    queue = cycle.cache.quota.leaf(unit.workload.queue)
    own = cycle.cache.running.of_queue(queue)
    as_large = own["gpu"][own["workload_gpu"] >= unit.milli_gpu].sum() + queue.nominated_gpu
    if as_large and unit.count == 1 and waited < tuning.BACKLOG_STARVATION_WAITS[unit.runtime_tier]:
        return False
    if waited < tuning.LONGEST_BACKLOG and _is_in_plain_backlog(cycle, unit):
        return False
    if as_large + unit.milli_gpu <= shares(cycle).fair.get(queue, 0):
        return True
    return not (as_large or entitlements.has_borrowed_most(cycle, queue))


def is_passed_gang(cycle: Cycle, unit: SchedulingUnit) -> bool:
    """Return whether a unit has waited long, and is the only one in its queue that spans nodes."""
    workload, quota = unit.workload, cycle.cache.quota
    if not (is_large(unit) and quota.spans_nodes(unit.milli_gpu)):
        return False
    if cycle.now - workload.waiting_since < tuning.STARVATION_WAIT:
        return False
    if cycle.once(_large_units)[True].get(workload.queue) != 1:
        return False
    waiting = cycle.cache.pending.in_queue(workload.queue)
    is_outranked = any(each.head.workload.priority > workload.priority for each in waiting)
    return not (is_outranked or entitlements.must_give_way(cycle, unit))


def is_users_turn(cycle: Cycle, unit: SchedulingUnit) -> bool:
    """Return whether colleagues who have had more could pass a large unit for ever.

    They must run enough to make way for it, so that it costs other queues nothing.
    """
    if not (is_large(unit) and (colleagues := _waiting_colleagues(cycle, unit))):
        return False
    with_it = cycle.cache.quota.user(unit.workload.queue, unit.workload.user).load + unit.milli_gpu
    return sum(it.used[GPUS] for it in colleagues if it.load >= with_it) >= unit.milli_gpu


def ends_in_time(cycle: Cycle, unit: SchedulingUnit) -> list[BackfillReservation]:
    """Return the reservations before whose start a unit's time limit will have ended it."""
    workload = unit.workload
    gone_by = cycle.now + workload.time_left(cycle.now) + workload.disruption.grace
    reservations = cycle.cache.nominations.reservations.values() if gone_by < math.inf else ()
    return [each for each in reservations if each.estimate and gone_by <= each.estimate.start]


def may_reserve(cache: Cache, unit: SchedulingUnit) -> bool:
    """Return whether a reservation is allowed: one for each queue, and `MOST_RESERVED` in all."""
    reservations = cache.nominations.reservations
    others = [
        each
        for each in reservations.values()
        if each.workload is not unit.workload and each.purpose in _FOR_LARGE_WORK
    ]
    if any(each.workload.queue == unit.workload.queue for each in others):
        return False
    if unit.workload.key in reservations or not others:
        return True
    reserved = sum(pod.milli_gpu for each in others for pod in each.pods)
    return reserved + unit.milli_gpu <= cache.quota.usable.get(GPUS, 0) * tuning.MOST_RESERVED


def saved_for_own_queue(cycle: Cycle, unit: SchedulingUnit) -> list[Pod]:
    """Return the reserved pods of its queue's starving work, if the unit may delay that."""
    workload, disruption = unit.workload, unit.workload.disruption
    may_stay = disruption.endless or disruption.serving or disruption.protected
    if may_stay or runtimes.likely_runtime(cycle, unit) >= tuning.LONG_RUNTIME:
        return []
    for each in cycle.cache.nominations.reservations.values():
        holder = each.workload
        is_own = holder.queue == workload.queue and holder is not workload
        if is_own and each.purpose is Purpose.STARVING and holder.priority <= workload.priority:
            return each.pods if cycle.now - holder.waiting_since < tuning.LONGEST_BACKLOG else []
    return []


def may_use_reserved(cycle: Cycle, unit: SchedulingUnit) -> bool:
    """Return False only if no capacity that is reserved for others is open to a unit."""
    is_replica = unit.pods[0].service is not None
    may_backfill = _may_backfill(cycle, unit) or unit.workload.allowance.is_stated
    return may_backfill or is_replica or _may_outrank(cycle, unit)


def could_use_reserved(cycle: Cycle) -> Mask | bool:
    """Return every class in the pending table that `may_use_reserved` could be true of."""
    cache, table = cycle.cache, cycle.cache.pending.table
    if _has_spare_capacity(cache):
        return True
    could: Mask = table["can_make_way"] | (table["predicted_runtime"] < tuning.SHORT_RUNTIME)
    could |= table["is_serving"] | table["completes_gang"] | entitlements.could_be_guaranteed(cycle)
    could |= table["priority"] > cache.nominations.lowest_reserved_priority
    return could


def free_to(cache: Cache, holder: EquivalenceClass) -> int:
    """Return a bound on the milli-GPU that are free in a class's own reservation, or in none."""
    own = cache.nominations.reserved_for(holder.head.workload.key)
    return cache.snapshot.free_gpu_bound_beside(own)


def ignorable_pods(cycle: Cycle, unit: SchedulingUnit) -> list[Pod]:
    """Return the reserved pods that a unit may ignore: its own, and those that it outranks."""
    nominations = cycle.cache.nominations
    if not nominations.reservations:
        return []
    own = unit.workload.key, spare_key(unit.pods[0].service)
    if not _may_outrank(cycle, unit):
        return [pod for key in own for pod in nominations.reserved_for(key)]
    return [
        pod
        for each in nominations.reservations.values()
        if each.workload.key in own or _outranks(cycle, unit, each)
        for pod in each.pods
    ]


def open_for_backfill(cycle: Cycle, unit: SchedulingUnit) -> list[BackfillReservation]:
    """Return the reservations in which a unit may run, since it will be gone when they are due."""
    disruption = unit.workload.disruption
    if not (_may_backfill(cycle, unit) and cycle.may_evict(EvictionRequest(unit.minimum))):
        return []
    ends = cycle.now + (disruption.expected_runtime or math.inf)
    is_likely_short = _is_likely_short(cycle, unit)

    def is_open(each: BackfillReservation) -> bool:
        if each.purpose is not Purpose.STARVING:
            return each.purpose is Purpose.SPARE and disruption.leaves_at_once
        should_end = each.estimate is not None and ends <= each.estimate.start
        # One node that drains idles too little to be worth an eviction.
        is_worth_it = is_likely_short and len({pod.node for pod in each.pods}) > 1
        return cycle.cache.quota.has_queues and (disruption.opts_in or should_end or is_worth_it)

    reservations = cycle.cache.nominations.reservations.values()
    return [it for it in reservations if it.workload.disruption.may_evict and is_open(it)]


def _is_in_plain_backlog(cycle: Cycle, unit: SchedulingUnit) -> bool:
    """Return whether a unit with no checkpoints is one of several, in a queue that runs such work.

    To drain nodes for each in turn would idle them, and what it borrowed could well be lost.
    """
    quota, workload = cycle.cache.quota, unit.workload
    spans_nodes = quota.spans_nodes(unit.milli_gpu)
    if workload.disruption.opts_in:
        return False
    if cycle.once(_large_units)[spans_nodes].get(workload.queue, 0) < 2:
        return False
    own = cycle.cache.running.of_queue(quota.leaf(workload.queue))
    largest = own["workload_gpu"].max(initial=0)
    if spans_nodes:
        return quota.spans_nodes(largest)
    return bool(largest >= unit.milli_gpu) and not _waiting_colleagues(cycle, unit)


def _large_units(cycle: Cycle) -> dict[bool, dict[str, float]]:
    """Count the large units that wait, by whether they span nodes and by their queue."""
    pending = cycle.cache.pending
    table = pending.table
    large = table["units"] * ((table["milli_gpu"] > CARD) & ~table["is_elastic"])
    spans_nodes = table["milli_gpu"] > cycle.cache.quota.largest_node
    return {it: pending.by_queue(large * (spans_nodes == it)) for it in (False, True)}


def _waiting_colleagues(cycle: Cycle, unit: SchedulingUnit) -> list[UserUsage]:
    queue, own = unit.workload.queue, unit.workload.user
    users = cycle.cache.pending.users_in(queue)
    return [cycle.cache.quota.user(queue, each) for each in users if each != own]


def _may_backfill(cycle: Cycle, unit: SchedulingUnit) -> bool:
    disruption = unit.workload.disruption
    if disruption.protected or disruption.serving or disruption.retries == 0:
        return False
    return disruption.opts_in or bool(disruption.expected_runtime) or _is_likely_short(cycle, unit)


def _is_likely_short(cycle: Cycle, unit: SchedulingUnit) -> bool:
    """It has not asked to risk an eviction, so that must cost it no retry, and happen only once."""
    workload = unit.workload
    if workload.history.was_evicted or workload.disruption.retries is not None:
        return False
    if cycle.cache.quota.leaf(workload.queue).stated_min_runtime:
        return False
    runtime = runtimes.predicted(cycle, unit)
    return runtime is not None and runtime < tuning.SHORT_RUNTIME


def _may_outrank(cycle: Cycle, unit: SchedulingUnit) -> bool:
    """Return False, quickly, only if `_outranks` is false of every reservation."""
    cache, workload = cycle.cache, unit.workload
    return (
        unit.completes_gang
        or workload.disruption.serving
        or workload.priority > cache.nominations.lowest_reserved_priority
        or cache.quota.leaf(workload.queue).is_guaranteed(unit.request)
        or (_has_spare_capacity(cache) and entitlements.fits_share(cycle, unit))
    )


def _outranks(cycle: Cycle, unit: SchedulingUnit, reservation: BackfillReservation) -> bool:
    workload, holder, quota = unit.workload, reservation.workload, cycle.cache.quota
    ours, theirs = quota.leaf(workload.queue), quota.leaf(holder.queue)
    goes_before_batch = workload.disruption.serving and not holder.disruption.serving
    if theirs is ours:
        # Its guarantee alone is no reason for a queue's small work to pass its large work.
        is_owed, lead = False, workload.priority - holder.priority
    else:
        is_owed = ours.is_guaranteed(unit.request)
        lead = ours.capped_priority(workload.priority) - theirs.capped_priority(holder.priority)
        if lead > 0 and quota.has_queues and not ours.has_max_priority:
            lead = lead if entitlements.fits_share(cycle, unit) else 0
        goes_before_batch = goes_before_batch and entitlements.counts_as_serving(cycle, unit)
    if reservation.purpose is Purpose.LOST_RANKS:
        # Only what could preempt the whole gang may keep it incomplete.
        when_whole = theirs.used[GPUS] + total_request(reservation.pods)[GPUS]
        is_borrowed = when_whole > max(each.guarantee.get(GPUS, 0) for each in theirs.path)
        is_exposed = not holder.is_protected and (theirs is ours or is_borrowed)
        return is_exposed and (is_owed or (lead > 0 and not holder.disruption.serving))
    if reservation.purpose is Purpose.SPARE and theirs is not ours and quota.has_queues:
        # Spare capacity that no `servingLimit` covers must keep no queue from its share.
        left = entitlements.serving_limit_left(cycle.cache, theirs, None, with_spares=True)
        is_granted = left is not None and left >= 0
        is_owed = is_owed or (not is_granted and entitlements.fits_share(cycle, unit))
    is_ahead = lead > 0 or (lead == 0 and goes_before_batch)
    return is_owed or is_ahead or entitlements.completes_gang(cycle, unit)


def _has_spare_capacity(cache: Cache) -> bool:
    services = cache.services.by_key if cache.quota.has_queues else ()
    return any(spare_key(key) in cache.nominations.reservations for key in services)
