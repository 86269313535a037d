"""Which pods may use the nodes of an advance reservation, before its start and during it."""

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gpuyard.engine.cache.advance_reservations import Booking
from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.events import Event, Topic
from gpuyard.engine.cache.nominations import original_uid
from gpuyard.engine.cache.services.service import ScaledService
from gpuyard.engine.cache.snapshot.node_index import Check
from gpuyard.engine.cache.snapshot.queue_usage import total_request
from gpuyard.engine.framework.hooks import Filter, Reads, Score, no_other_events
from gpuyard.engine.util import tuning
from gpuyard.model.arrays import Ints, Rows
from gpuyard.model.disruption import DisruptionPolicy
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.resources import CARD


class _Stay(NamedTuple):
    """All that the rules read of a pod. Times are seconds from its start, or from now if later."""

    time_left: float
    disruption: DisruptionPolicy
    is_guarded: bool
    """A PodDisruptionBudget could refuse its eviction."""
    service: str | None


class ReservedNodes(Filter):
    """Keeps a reservation's whole nodes from other work, unless that will be gone at the start."""

    reads = Reads.NODE_STATE

    def checks(self, pod: Pod) -> Iterable[Check]:
        if not (store := self.cache.advance_reservations).bookings:
            return ()
        return [(_cause(it), ~store.whole_nodes(it)) for it in closed_to(self.cache, pod)]

    def signature(self, pod: Pod) -> Hashable:
        return _stay(self.cache, pod) if self.cache.advance_reservations.bookings else None

    def retry_on(self, pod: Pod) -> Iterable[Topic]:
        return (Event.PDB_CHANGED,) if self.cache.advance_reservations.bookings else ()


class ReservedGpus(Filter):
    """Does the same on the nodes of which a reservation keeps only some cards."""

    retry_on = no_other_events

    def checks(self, pod: Pod) -> Iterable[Check]:
        if not (self.cache.advance_reservations.bookings and pod.milli_gpu):
            return ()
        cache, checks = self.cache, list[Check]()
        is_any_shared = any(
            map(cache.advance_reservations.shared_nodes, cache.advance_reservations)
        )
        for booking in closed_to(cache, pod) if is_any_shared else ():
            if full := _shared_and_full(cache, booking, pod):
                passing = np.ones(len(cache.node_table), np.bool_)
                passing[[cache.node_table.rows[name] for name in full]] = False
                checks.append((f"whose other GPUs are {_cause(booking)}", passing))
        return checks


class ReservedFirst(Score):
    """Puts work on reserved nodes if it need not leave them, and elsewhere if it would have to."""

    def costs(self, pod: Pod, rows: Rows) -> Ints | None:
        cache, store = self.cache, self.cache.advance_reservations
        if not store.bookings:
            return None
        costs = np.zeros(len(rows), np.int64)
        for booking in store:
            held = store.whole_nodes(booking)[rows]
            if shared := store.shared_nodes(booking):
                held = held | np.isin(rows, [cache.node_table.rows[name] for name in shared])
            if is_for(cache, booking, pod):
                costs[held & (costs == 0) & booking.is_active] = -1
            elif ends_in_time(cache, booking, pod):
                costs[held & (costs == 0)] = -1
            else:
                costs[held] = 1
        return costs


def closed_to(cache: Cache, pod: Pod) -> list[Booking]:
    """Return the reservations whose GPUs a pod may not take."""
    if cache.advance_reservations.assumed_start == math.inf:
        return []
    others = (it for it in cache.advance_reservations if cache.synced_at < it.spec.end)
    return [it for it in others if not (is_for(cache, it, pod) or _will_be_gone(cache, it, pod))]


def holding_node_of(cache: Cache, placed: Pod) -> Booking | None:
    """Return a reservation that keeps a pod from the node on which it has been placed."""
    store, row = cache.advance_reservations, cache.node_table.rows.get(placed.node)
    for each in closed_to(cache, placed) if row is not None else ():
        if store.whole_nodes(each)[row] or placed.node in _shared_and_full(cache, each, placed):
            return each
    return None


def is_kept_from_any_node(cache: Cache, pod: Pod) -> bool:
    """Return whether a reservation would keep a pod off a new node too, whatever its labels."""
    return any(not (it.spec.gpus or it.spec.node_selector) for it in closed_to(cache, pod))


def is_for(cache: Cache, booking: Booking, pod: Pod) -> bool:
    return booking.spec.is_for(cache.quota.names_of(pod.leaf_queue) if booking.spec.queues else ())


def ends_in_time(cache: Cache, booking: Booking, pod: Pod) -> bool:
    """Return whether a pod's time limit, and then its grace period, end before the start."""
    stay = _stay(cache, pod)
    return _start_time(cache) + stay.time_left + stay.disruption.grace <= booking.spec.start


def eviction_time(cache: Cache, booking: Booking, queue: str, grace: float) -> float:
    """Return when to evict a pod so that it is gone at the start."""
    return booking.spec.start - min(grace, cache.quota.leaf(queue).max_grace) - tuning.TIME_TO_EVICT


def move_time(booking: Booking, service: ScaledService | None) -> float:
    """Return when replicas begin to leave, so that new ones serve before the old are evicted."""
    lead = tuning.LEAST_TIME_TO_MOVE
    if service:
        lead = max(lead, 3 * service.recommender.start_time + service.recommender.scale_down_delay)
    return booking.spec.start - lead


def surging_service(cache: Cache, key: str | None) -> ScaledService | None:
    """Return a service if we may add a replica to it, and then choose the one that goes."""
    service = cache.services.by_key.get(key or "")
    is_ours = service and service.acts and service.target and service.target.lets_us_choose
    return service if is_ours else None


def most_surge(cache: Cache, service: ScaledService) -> int:
    """Return how many replicas `maxReplicas` and its queue's limits let a service add."""
    assert service.target is not None
    template, below_max = (
        service.target.template,
        service.scaler.max_replicas - service.target.replicas,
    )
    limits = cache.quota.limits_of(template[0])
    return limits.times_within_limit(total_request(template), max(below_max, 0))


def overfills(cache: Cache, booking: Booking, node: str, pods: Iterable[Pod]) -> bool:
    """Return whether these pods would leave too few of a node's cards, once a reservation is on."""
    then = max(booking.spec.start, cache.synced_at)
    along = (it for it in cache.advance_reservations if it.spec.start <= then < it.spec.end)
    unused = {each: CARD * each.nodes[node] for each in along if node in each.nodes}
    left = CARD * int(cache.node_table.cards[cache.node_table.rows[node]]) - sum(unused.values())
    shared_cards = set[object]()
    for pod in pods:
        size = pod.milli_gpu
        if pod.request.fraction:  # Its whole card is lost to the reservation.
            card = pod.assignment.card if pod.assignment else pod.uid
            size = 0 if card in shared_cards else CARD
            shared_cards.add(card)
        for each in (it for it in unused if is_for(cache, it, pod)):
            inside = min(size, unused[each])
            unused[each], size = unused[each] - inside, size - inside
        left -= size
    return left < 0


def _shared_and_full(cache: Cache, booking: Booking, pod: Pod) -> list[str]:
    def staying(node: str) -> Iterator[Pod]:
        for each in cache.nodes.work_on(node):
            if each.phase in (Phase.ACTIVE, Phase.NOMINATED) and each.uid != pod.uid:
                is_going = each.managed and _will_be_gone(cache, booking, each)
                yield from () if is_going else (each,)

    shared = cache.advance_reservations.shared_nodes(booking) if pod.milli_gpu else ()
    return [it for it in shared if overfills(cache, booking, it, [*staying(it), pod])]


def _will_be_gone(cache: Cache, booking: Booking, pod: Pod) -> bool:
    """Return whether a pod ends before the start, or can be taken off then at little cost."""
    now, start = _start_time(cache), booking.spec.start
    time_left, disruption, is_guarded, key = _stay(cache, pod)
    if now + time_left + disruption.grace <= start:
        return True
    if now >= eviction_time(cache, booking, pod.leaf_queue, disruption.grace):
        return False
    if service := surging_service(cache, key):
        return now < move_time(booking, service)
    if disruption.protected:
        return False
    should_end = now + (disruption.expected_runtime or math.inf) + disruption.grace <= start
    may_be_evicted = disruption.preemptible or disruption.retries != 0
    is_cheap = may_be_evicted and (disruption.opts_in or should_end)
    if is_cheap and not (is_guarded or disruption.serving):
        return True
    # Else a reservation for next month would idle its nodes wherever nobody states a limit.
    is_length_unknown = time_left == math.inf and not disruption.expected_runtime
    return is_length_unknown and now < start - tuning.CLOSED_TO_UNKNOWN_LENGTH


def _stay(cache: Cache, pod: Pod) -> _Stay:
    is_guarded = bool(cache.pdbs) and cache.pdbs.covers(pod)
    if (workload := cache.workloads.of_pod.get(original_uid(pod))) is None:
        limit = pod.time_limit.seconds if pod.time_limit else math.inf
        return _Stay(limit, pod.disruption, is_guarded, pod.service)
    return _Stay(workload.time_left(cache.synced_at), workload.disruption, is_guarded, pod.service)


def _start_time(cache: Cache) -> float:
    assumed = cache.advance_reservations.assumed_start
    return cache.synced_at if assumed is None else assumed


def _cause(booking: Booking) -> str:
    return f"kept by GpuReservation {booking.spec.name}"
