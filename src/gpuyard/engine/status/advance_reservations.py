"""What each advance reservation will cost, and which one keeps a pod waiting."""

import math
from collections import Counter
from collections.abc import Iterator

from gpuyard.engine.cache.advance_reservations import Booking
from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.hooks import EvictionRequest
from gpuyard.engine.plugins import advance_reservations as rules
from gpuyard.engine.plugins.reserved_work import by_workload, pods_to_leave
from gpuyard.engine.solvers.allocation import find_placement
from gpuyard.model.advance_reservations import (
    AdvanceReservation,
    GuaranteeCut,
    Hindrance,
    ReservationReport,
    WorkInTheWay,
)
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.queues import is_gpu_key, own_queue


def reservation_reports(cycle: Cycle) -> dict[str, ReservationReport] | None:
    """Return a report for each that has not ended, by name, or None if nodes are to be chosen."""
    if (store := cycle.cache.advance_reservations) and store.needs_choice:
        return None
    cycle.sync()
    return {each.spec.name: _report(cycle, each) for each in store}


def keeping_out(cycle: Cycle, unit: SchedulingUnit) -> AdvanceReservation | None:
    """Return the reservation without which a unit would start now."""
    cache, store = cycle.cache, cycle.cache.advance_reservations
    if not (store and (closed := rules.closed_to(cache, unit.largest_pod))):
        return None
    with store.starting_at(math.inf):
        placed = find_placement(cycle, unit, cache.nominations.reserved_for(unit.workload.key))
    return next((it.spec for it in closed if any(pod.node in it.nodes for pod in placed)), None)


class _Evictions:
    """Evictions that come at one moment, and so must fit into the budgets and limits together."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle, self._pdbs = cycle, cycle.cache.pdbs
        self._guarded: list[Pod] = []
        self._of_queue = Counter[str]()

    def add(self, workload: Workload, going: list[Pod]) -> Hindrance | None:
        """Count a workload's pods in, or return what would refuse them."""
        guarded = list(filter(self._pdbs.covers, going))
        if guarded and self._pdbs.violated_by([*self._guarded, *guarded]):
            return Hindrance.DISRUPTION_BUDGET
        request = EvictionRequest((), workload.queue, self._of_queue[workload.queue] + 1)
        if not self._cycle.may_evict(request):
            return Hindrance.EVICTIONS_LIMITED
        self._of_queue[workload.queue] += len(going)
        if not workload.disruption.serving:  # Replicas go one after another.
            self._guarded += guarded
        return None


def _report(cycle: Cycle, booking: Booking) -> ReservationReport:
    cache, found, to_evict = cycle.cache, list[WorkInTheWay](), 0
    evictions = _Evictions(cycle)
    leaving = by_workload(cache, pods_to_leave(cache, booking))
    surging = _surging(cache, booking, [pod for pods in leaving.values() for pod in pods])
    for workload, pods in leaving.items():
        if workload is None:
            found += (_of_pod(pod, Hindrance.OTHER_SCHEDULER) for pod in pods)
        elif pods[0].service in surging:
            continue
        elif why := _hindrance(workload, pods, evictions):
            ends = workload.deadline if workload.deadline < math.inf else None
            nodes, milli_gpu = sorted({it.node for it in pods}), sum(it.milli_gpu for it in pods)
            who = pods[0].namespace, workload.name, workload.queue
            found.append(WorkInTheWay(*who, tuple(nodes), milli_gpu, why, ends))
        else:
            to_evict += 1
    found += (_of_pod(pod, Hindrance.STILL_STOPPING) for pod in _stopping_late(cache, booking))
    known = {*cache.quota.tree.queues, *cache.pod_index.namespaces}
    known.update(name.removeprefix(own_queue("")) for name in cache.quota.leaves)
    return ReservationReport(
        nodes=booking.nodes,
        overlapping=booking.overlapping,
        available=booking.available,
        unknown_queues=tuple(name for name in booking.spec.queues if name not in known),
        in_the_way=tuple(sorted(found, key=lambda it: (-it.milli_gpu, it.namespace, it.name))),
        to_evict=to_evict,
        cuts=tuple(_cuts(cache, booking)),
    )


def _surging(cache: Cache, booking: Booking, pods: list[Pod]) -> set[str]:
    """Return the services that should have made up for all of these replicas by the start."""
    found = set()
    for key, count in Counter(pod.service for pod in pods).items() if not booking.is_active else ():
        if service := rules.surging_service(cache, key):
            at_once = len(service.displaced) or rules.most_surge(cache, service)
            lacks_capacity = service.displaced and (service.backlog or service.waiting_pods())
            # `move_time` leaves the time for two batches.
            if count <= 2 * at_once and not lacks_capacity:
                found.add(service.key)
    return found


def _hindrance(workload: Workload, pods: list[Pod], evictions: _Evictions) -> Hindrance | None:
    if workload.is_protected:
        return Hindrance.PROTECTED
    if workload.is_unevictable:
        return Hindrance.EVICTION_REFUSED
    if refusal := evictions.add(workload, workload.going_with({pod.uid for pod in pods})):
        return refusal
    return Hindrance.CANNOT_SURGE if workload.disruption.serving else None


def _stopping_late(cache: Cache, booking: Booking) -> Iterator[Pod]:
    whole = cache.advance_reservations.whole_nodes(booking)
    for pod in cache.running.terminating_pods():
        is_late = booking.is_active or (pod.leaves_by or 0) > booking.spec.start
        is_others = pod.managed and not rules.is_for(cache, booking, pod)
        if is_late and is_others and whole[cache.node_table.rows[pod.node]]:
            yield pod


def _of_pod(pod: Pod, why: Hindrance) -> WorkInTheWay:
    ends = pod.leaves_by if pod.phase is Phase.TERMINATING else None
    return WorkInTheWay(
        pod.namespace, pod.name, pod.leaf_queue, (pod.node,), pod.milli_gpu, why, ends
    )


def _cuts(cache: Cache, booking: Booking) -> Iterator[GuaranteeCut]:
    """Compare the guarantees with and without it, at the worst moment of its period."""
    spec, worst = booking.spec, dict[tuple[str, str], GuaranteeCut]()
    others = [
        it for it in cache.advance_reservations if it is not booking and it.spec.overlaps(spec)
    ]
    for moment in sorted({max(it.spec.start, spec.start) for it in (booking, *others)}):
        along = [
            (it.spec.queues, it.nodes) for it in others if it.spec.start <= moment < it.spec.end
        ]
        before = cache.snapshot.guarantees_with(along)
        during = cache.snapshot.guarantees_with([*along, (spec.queues, booking.nodes)])
        for queue, quota in before.items():
            for key in filter(is_gpu_key, quota):
                cut = GuaranteeCut(queue, key, quota[key], during[queue][key])
                if cut.during < min(cut.before, worst.get((queue, key), cut).during + 1):
                    worst[queue, key] = cut
    yield from (cut for _, cut in sorted(worst.items()))
