"""Why each pod waits, worked out by the same plugins that kept it waiting."""

from collections import Counter
from collections.abc import Collection, Iterator
from difflib import get_close_matches

from msgspec.structs import replace

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.cache.nominations import Nomination
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.limits import Limited
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.scheduling_queue import QueueOrder, SchedulingQueue
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.plugins.advance_reservations import is_kept_from_any_node
from gpuyard.engine.solvers.allocation import find_placement
from gpuyard.engine.solvers.backfill_reservation import estimate_start
from gpuyard.engine.solvers.placement import place_greedily
from gpuyard.engine.solvers.provisioning import suits_delegated_group
from gpuyard.engine.status import grants
from gpuyard.engine.status.advance_reservations import keeping_out
from gpuyard.engine.status.fit_errors import fit_error
from gpuyard.engine.status.node_groups import why_not_provisioned
from gpuyard.engine.status.queues import queue_statuses
from gpuyard.model import reasons
from gpuyard.model.mig import PROFILES
from gpuyard.model.pause import Pause
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.reasons import Reason
from gpuyard.model.resolved_requests import profile_in
from gpuyard.model.resources import Request
from gpuyard.model.statuses import PendingStatus, QueueStatus
from gpuyard.model.units import counted

Statuses = dict[str, PendingStatus]

_CLASSES_A_PART = 100


def pending_statuses(cycle: Cycle, order: QueueOrder) -> Iterator[Statuses]:
    """Yield the status of every waiting pod by its uid, in parts.

    The cache may change between two parts. A pod that fits after that is about to start, and is
    left out.
    """
    cache = cycle.cache
    cycle.sync()
    queues = queue_statuses(cycle, with_blockers=False) if cache.quota.has_queues else {}
    settled, planned_at = _without_search(cache), cache.revision
    part, limits, idle_gpu = dict(settled), _LimitsAhead(cache), _idle_gpu(cycle)
    for number, eq_class in enumerate(SchedulingQueue(cycle, order, cache.pending), start=1):
        if cache.revision == planned_at or not _fits(cycle, eq_class.head):
            first = _status_of_first(cycle, eq_class, queues.get(eq_class.queue), idle_gpu)
            for uid, status in _of_class(eq_class, first, limits):
                part[uid] = settled.get(uid, status)
        if number % _CLASSES_A_PART == 0:
            before = cache.revision
            yield part
            part = {}
            if cache.revision != before:
                cycle.sync()
                idle_gpu = _idle_gpu(cycle)
    yield part


class _LimitsAhead:
    """A new node would start only as much of a backlog as its queue's limit allows."""

    def __init__(self, cache: Cache) -> None:
        self._quota = cache.quota
        self._ahead: Counter[tuple[Limited, str]] = Counter()

    def take(self, unit: SchedulingUnit) -> reasons.BehindAtLimit | None:
        """Count a unit as ahead of those to come, unless the units ahead of it fill a limit."""
        limited = self._quota.limits_of(unit.pods[0]).limited
        for each in limited:
            for key, limit in each.limit.items():
                taken, ahead = each.taken(key), self._ahead[each, key]
                if unit.request.get(key) and taken + ahead + unit.request[key] > limit:
                    return reasons.BehindAtLimit(each.name, key, limit, taken, ahead, each.user)
        self._ahead.update({(it, key): n for it in limited for key, n in unit.request.items()})
        return None


def _of_class(
    eq_class: EquivalenceClass, first: PendingStatus, limits: _LimitsAhead
) -> Iterator[tuple[str, PendingStatus]]:
    behind = replace(first, is_reserved=False, blocked_by_pdb=None, estimate=None)
    for unit in eq_class.units:
        status = first if unit is eq_class.head else behind
        if isinstance(status.reason, reasons.GangDoesNotFit):
            status = replace(status, reason=replace(status.reason, gang=unit.workload.name))
        for pods in ([pod] for pod in unit.pods) if unit.is_elastic else [unit.pods]:
            at_limit = limits.take(unit) if status.reason.wants_node else None
            for pod in pods:
                yield pod.uid, PendingStatus(at_limit) if at_limit else status


def _status_of_first(
    cycle: Cycle, eq_class: EquivalenceClass, queue: QueueStatus | None, idle_gpu: int
) -> PendingStatus:
    cache, unit, workload = cycle.cache, eq_class.head, eq_class.head.workload
    unknown = (
        _unknown_profile(cache, it.requirements.request) for it in unit.minimum if it.resolved
    )
    if reason := next(filter(None, unknown), None) or cycle.framework.refusal(
        workload, unit.minimum
    ):
        return PendingStatus(reason)
    reservation = cache.nominations.reservations.get(workload.key)
    with Statement.for_unit(cycle, unit, reservation.pods if reservation else ()) as statement:
        kept_for_others = idle_gpu - cache.node_table.free_gpu if unit.milli_gpu else 0
        reason = _lack_of_capacity(statement, unit)
    not_evicted = _why_not_evicted(cache, eq_class.rate_limited_as)
    return PendingStatus(
        reason,
        queue,
        is_reserved=bool(reservation),
        kept_for_others=kept_for_others,
        blocked_by_pdb=workload.history.blocked_by_pdb,
        estimate=reservation.estimate if reservation else estimate_start(cycle, unit),
        not_provisioned=why_not_provisioned(cycle, unit),
        kept_out_by=keeping_out(cycle, unit),
        not_evicted=not_evicted,
        not_granted=None if not_evicted else grants.for_unit(cycle, unit),
    )


def _fits(cycle: Cycle, unit: SchedulingUnit) -> bool:
    return bool(
        find_placement(cycle, unit, cycle.cache.nominations.reserved_for(unit.workload.key))
    )


def _lack_of_capacity(statement: Statement, unit: SchedulingUnit) -> Reason:
    left_over = place_greedily(statement, unit.pods) if unit.count > 1 else None
    error = fit_error(statement, left_over or unit.pods[0])
    cache = statement.cache
    if suits_delegated_group(cache, unit.minimum) or is_kept_from_any_node(cache, unit.pods[0]):
        error = replace(error, pinned=True)
    if unit.count == 1:
        return error
    fitting = min(len(statement.placed), unit.count - 1)
    return reasons.GangDoesNotFit(unit.workload.name, unit.count, fitting, error)


def _idle_gpu(cycle: Cycle) -> int:
    """Return the milli-GPU that would be free if nothing were nominated or reserved."""
    nominations = cycle.cache.nominations
    with Statement(cycle, [*nominations.reserved_pods(), *nominations.nominated_pods()]):
        return cycle.cache.node_table.free_gpu


def _unknown_profile(cache: Cache, request: Request) -> reasons.NoSuchProfile | None:
    offered = {it.profile for hardware in cache.node_table.hardware for it in hardware.partitions}
    known = sorted(PROFILES.union(filter(None, offered)))
    named = [it for resource, _ in request.partitions if (it := profile_in(resource)) is not None]
    if not set(request.profiles).intersection(known):
        named += request.profiles
    if (unknown := next((profile for profile in named if profile not in known), None)) is None:
        return None
    return reasons.NoSuchProfile(unknown, tuple(get_close_matches(unknown, known, 2)))


def _why_not_evicted(cache: Cache, account: str | None) -> str | None:
    limiter = cache.rate_limiter
    if account is None:
        return None
    if Pause.EVICTIONS in limiter.paused:
        return "It could preempt other work, but evictions are paused."
    left, most = limiter.evictions_left(account), counted(int(limiter.limits.evictions), "eviction")
    return (
        f"It could preempt other work, but this hour has {left:,.0f} of {most} left "
        f"for queue {account}."
    )


def _without_search(cache: Cache) -> Statuses:
    """Return the statuses of the pods that are nominated, or that no capacity would start."""
    found: dict[str, Reason] = {}
    for nomination in cache.nominations.nominated.values():
        found |= _of_nominated(cache, nomination)
    schedulable = {pod.uid for each in cache.pending for unit in each.units for pod in unit.pods}
    schedulable |= found.keys()
    for workload in cache.workloads.waiting.values():
        found |= _own_reasons(cache, workload, schedulable)
    return {uid: PendingStatus(reason) for uid, reason in found.items()}


def _of_nominated(cache: Cache, nomination: Nomination) -> dict[str, Reason]:
    workload, found = nomination.workload, dict[str, Reason]()
    if len(workload.ready) >= workload.missing:
        behind = reasons.Behind(f"other pods of {workload.name}")
        found = {pod.uid: behind for pod in workload.ready}
    terminating = sum(uid in cache.running.slots for uid in nomination.awaited)
    coming = _on_order(cache, nomination) or _being_repartitioned(cache, nomination)
    for pod, nominated in zip(nomination.matching_pods or (), nomination.pods, strict=False):
        found[pod.uid] = coming or reasons.RoomHeld(nominated.node, terminating)
    return found


def _on_order(cache: Cache, nomination: Nomination) -> Reason | None:
    if not (nodes := cache.nodes.in_flight_under(nomination.pods)):
        return None
    group = cache.node_groups.by_key[nodes[0].group or ""]
    return reasons.NodeOrdered(group.key, len(nodes), group.start_time)


def _being_repartitioned(cache: Cache, nomination: Nomination) -> Reason | None:
    partitions = cache.partitions
    name = next((it.node for it in nomination.pods if it.node in partitions.under_way), None)
    return reasons.NodeRepartitioning(name, str(partitions.latest[name].layout)) if name else None


def _own_reasons(
    cache: Cache, workload: Workload, schedulable: Collection[str]
) -> dict[str, Reason]:
    """Return the reasons that lie in a workload's own pods."""
    own = {pod.uid: it for pod in workload.waiting if (it := _obstacle(cache, workload, pod))}
    if workload.gang is None:
        return own
    others = [pod for pod in workload.waiting if pod.uid not in own]
    if len(others) >= workload.missing and all(pod.uid in schedulable for pod in others):
        return own
    name, size = workload.gang.name, workload.gang.size
    held_up = next((f"{p.name}: {own[p.uid]}" for p in workload.waiting if p.uid in own), None)
    terminating = sum(pod.phase is Phase.TERMINATING for pod in workload.pods.values())
    if workload.gang.has_failed_rank:
        held_up = held_up or "A rank has failed for good, so delete its Job and submit it anew."
    present = min(size - workload.missing + len(others), size - 1)
    reason: Reason = reasons.GangIncomplete(name, size, present, held_up)
    if workload.conflicting_sizes:
        reason = reasons.GangSizesDiffer(name, workload.conflicting_sizes)
    elif terminating and not held_up and not workload.running:
        reason = reasons.GangRestarting(name, terminating)
    return own | {pod.uid: reason for pod in others}


def _obstacle(cache: Cache, workload: Workload, pod: Pod) -> Reason | None:
    if workload.is_out_of_time:
        return reasons.OutOfTime(workload.allowance.seconds)
    if obstacle := pod.obstacle or cache.volume_index.unusable_claim(pod):
        return obstacle
    is_divided = pod.leaf_queue != workload.queue
    return reasons.GangDivided(pod.leaf_queue, workload.queue) if is_divided else None
