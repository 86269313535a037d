"""Warm room for a burst: a reservation for replicas that are not wanted yet."""

from gpuyard.engine.cluster import Cluster
from gpuyard.engine.cycle import Cycle
from gpuyard.engine.demands.holds import Reservation, spare_key, stand_ins
from gpuyard.engine.demands.lines import Demand
from gpuyard.engine.demands.starting import find_seats
from gpuyard.engine.demands.workloads import Workload
from gpuyard.engine.evicting import grounds
from gpuyard.engine.evicting.takeovers import find_takeover
from gpuyard.engine.placing.trial import Trial
from gpuyard.engine.pools import orders
from gpuyard.engine.pools.buying import find_purchase
from gpuyard.engine.serving.service import Service
from gpuyard.model.actions import Evict
from gpuyard.model.pods import Phase, Pod


def keep_spares(cycle: Cycle) -> bool:
    cluster, changed = cycle.cluster, False
    for service in cluster.services.values():
        wanted, kept = service.spares_wanted, cluster.reservations.get(spare_key(service.key))
        # Room is looked for only when the replicas that are wanted now have had their turn.
        state = wanted, cluster.reliefs, cluster.arrivals, bool(service.wanted)
        if (wanted or kept) and service.spares_checked != state:
            changed |= _arrange(cycle, service, wanted, kept)
            service.spares_checked = wanted, cluster.reliefs, cluster.arrivals, state[-1]
    return changed


def _arrange(cycle: Cycle, service: Service, wanted: int, kept: Reservation | None) -> bool:
    cluster, size = cycle.cluster, len(service.target.template) if service.target else 1
    before = kept.stand_ins if kept else []
    spares = _still_warm(cluster, service, before, size, cycle.now)[: wanted * size]
    if kept and len(spares) < len(before):
        _reserve(cluster, kept.workload, spares)
    is_first_in_line = not any(each.pods for each in service.wanted)
    while is_first_in_line and len(spares) < wanted * size:
        pods = list(map(cluster.sized, service.next_pods(cycle.now)))
        workload = Workload(spare_key(service.key), 0, pods[0])
        for pod in pods:
            workload.put(pod, cycle.now)
        workload.refresh(cycle.now)
        lacking = wanted - len(spares) // size
        if not (workload.ready and (seated := _find_room(cycle, workload, pods, lacking))):
            break
        for pod in pods:
            workload.remove(pod.uid, cycle.now)
        spares += stand_ins(seated, Phase.RESERVED)
        _reserve(cluster, workload, spares)
    return spares != before


def _reserve(cluster: Cluster, workload: Workload, spares: list[Pod]) -> None:
    if spares:
        cluster.keep_room(Reservation(workload, list(spares), None, is_spare=True))
    else:
        cluster.release_room(workload)
    cluster.catch_up()


def _still_warm(
    cluster: Cluster, service: Service, spares: list[Pod], size: int, now: float
) -> list[Pod]:
    """Those that would fit where they are, with the lodgers gone."""
    room, key, warm = cluster.room, spare_key(service.key), []
    rows = {room.fleet.rows[each.node] for each in spares}
    going = [
        pod
        for row in sorted(rows)
        for pod in room.fleet.residents[row].values()
        if pod.phase is Phase.TERMINATING or _lodges(cluster, pod, key)
    ]
    requests = [pod.shape.request for pod in service.target.template] if service.target else []
    with room.admitting_orders(), Trial(room, now, [*spares, *going]) as trial:
        for start in range(0, len(spares), size):
            replica, mark = spares[start : start + size], len(trial)
            for pod in replica:
                if pod.shape.request in requests and room.feasible(pod)[room.fleet.rows[pod.node]]:
                    trial.restore(pod)
            if len(trial) - mark == size:
                warm += replica
            else:
                trial.undo(mark)
    return warm


def _lodges(cluster: Cluster, pod: Pod, key: str) -> bool:
    workload = cluster.workloads.of_pod.get(pod.uid)
    return bool(workload and key in workload.backfills and workload.terms.leaves_at_once)


def _find_room(cycle: Cycle, workload: Workload, pods: list[Pod], lacking: int) -> list[Pod]:
    cluster, now, demand = cycle.cluster, cycle.now, Demand.of(workload, pods, len(pods))
    if seated := find_seats(cluster, demand, now) or _take_from_batch(cycle, demand):
        return seated
    if purchase := find_purchase(cluster, demand, lacking, now):
        orders.place(cycle, purchase.nodes, f"{pods[0].service} needs spare room")
    return purchase.seated if purchase else []


def _take_from_batch(cycle: Cycle, demand: Demand) -> list[Pod]:
    """Work that would yield to a replica stays if it is quick to leave, and otherwise goes now."""
    cluster, now, workload = cycle.cluster, cycle.now, demand.workload
    is_over = cluster.room.accounts.leaf(workload.queue).over_limit(demand.ask)
    if is_over or not workload.may_claim(now):
        return []
    for ground in grounds.Lodgers, grounds.Serving:
        if takeover := find_takeover(cluster, demand, [ground(cluster, demand, now)], now):
            for victim in (each for each in takeover.victims if each.ground):
                tenant = cluster.workloads.of_pod[victim.pods[0].uid]
                if tenant.terms.leaves_at_once:
                    tenant.backfills |= {workload.key}
                    cluster.workloads.touch(tenant)
                else:
                    message = (
                        f"Its room is kept spare for {demand.pods[0].service}. Only pods with a "
                        f"grace period of at most {tenant.terms.SHORT_GRACE:g} s may borrow that."
                    )
                    cycle.evict(Evict(tuple(victim.pods), ground.code, message, workload.key))
            return takeover.seated
    return []
