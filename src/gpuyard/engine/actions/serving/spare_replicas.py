"""Spare capacity for a burst: a backfill reservation for replicas that are not needed yet."""

import math

from gpuyard.engine.actions import commit
from gpuyard.engine.actions.node_groups import node_claims
from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.nominations import BackfillReservation, Purpose, as_reserved, spare_key
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.services.service import ScaledService
from gpuyard.engine.cache.snapshot.stranding import stranded_gpu
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.profile import Action
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.plugins import entitlements
from gpuyard.engine.plugins.preemption.priority import Serving, ServingOverQuickToLeave
from gpuyard.engine.solvers.allocation import find_placement
from gpuyard.engine.solvers.preemption import find_preemption
from gpuyard.engine.solvers.provisioning import find_scale_up
from gpuyard.model.disruption import DisruptionPolicy
from gpuyard.model.pods import Phase, Pod


class ReserveSpares(Action):
    """Keeps each service's `spareReplicas` reserved, as far as its queue's share allows."""

    def run(self, cycle: Cycle) -> bool:
        cache, changed = cycle.cache, False
        for service in cache.services.by_key.values():
            is_concerned = service.spares_wanted or cache.nominations.reserved_for(
                spare_key(service.key)
            )
            if is_concerned and service.spares_checked_for != _state(cycle, service):
                changed |= _arrange(cycle, service)
                state = _state(cycle, service) if cycle.pods_left > 0 else None
                service.note_spares_arranged(
                    _basis(cache, service), cache.node_table.changes.clock, state
                )
        return changed


def _state(cycle: Cycle, service: ScaledService) -> object:
    """Return a value that stays the same for as long as its spares need not be arranged anew."""
    own = service.spares_wanted, bool(service.virtual), _allowance(cycle, service)
    return own, cycle.cache.events.count


def _basis(cache: Cache, service: ScaledService) -> object:
    """Return what the fit of all its spares rests on, besides what runs on their nodes."""
    return cache.node_index.version, cache.quota.tree, service.target and service.target.template


def _allowance(cycle: Cycle, service: ScaledService) -> float:
    """Return the milli-GPU by which its spare capacity may grow, or if negative, must shrink.

    There is no bound while no other queue waits for its share.
    """
    cache = cycle.cache
    if not (cache.quota.has_queues and service.target):
        return math.inf
    queue = cache.quota.leaf(service.target.template[0].leaf_queue)
    if not entitlements.others_below_share(cycle, queue):
        return math.inf
    of_share = min(entitlements.share_left(cycle, each) for each in queue.path)
    granted = entitlements.serving_limit_left(cache, queue, None, with_spares=True)
    return of_share if granted is None else max(of_share, granted)


def _arrange(cycle: Cycle, service: ScaledService) -> bool:
    size, wanted = len(service.target.template) if service.target else 1, service.spares_wanted
    old = cycle.cache.nominations.reservations.get(spare_key(service.key))
    before = list(old.pods) if old else []
    spares = _still_fitting(cycle, service, before, size)[: wanted * size]
    if old and len(spares) < len(before):
        _set_spares(cycle, old.workload, spares)
    if old and spares and (allowance := _allowance(cycle, service)) < 0:
        spares = _less(cycle.cache, spares, size, -allowance)
        if len(spares) < len(before):
            _set_spares(cycle, old.workload, spares)
    # The replicas that are needed now have their turn first.
    may_grow = not any(each.pods for each in service.virtual)
    while may_grow and len(spares) < wanted * size and cycle.pods_left > 0:
        if not (added := _add_spare(cycle, service, wanted - len(spares) // size)):
            break
        spares += added
    return spares != before


def _set_spares(cycle: Cycle, workload: Workload, spares: list[Pod]) -> None:
    if spares:
        cycle.cache.nominations.add(
            BackfillReservation(workload, list(spares), None, Purpose.SPARE)
        )
    else:
        cycle.cache.nominations.release(workload)
    cycle.sync()


def _add_spare(cycle: Cycle, service: ScaledService, lacking: int) -> list[Pod]:
    """Reserve capacity for one more replica, and return its reserved pods."""
    cache, now = cycle.cache, cycle.now
    pods = list(map(cache.pods.resolved, service.new_virtual_pods(now)))
    allowance = _allowance(cycle, service)
    if allowance < math.inf and not 0 < sum(pod.milli_gpu for pod in pods) <= allowance:
        return []
    workload = Workload.of(spare_key(service.key), pods, now)
    unit = SchedulingUnit.of(workload, pods, len(pods))
    if not (workload.ready and (placed := _find_capacity(cycle, unit, lacking))):
        return []
    for pod in pods:
        workload.remove(pod.uid, now)
    added = as_reserved(placed)
    cache.nominations.extend(BackfillReservation(workload, list(added), None, Purpose.SPARE))
    cycle.sync()
    cycle.pods_left -= len(added)
    return added


def _less(cache: Cache, spares: list[Pod], size: int, milli_gpu: float) -> list[Pod]:
    """Return the spares without the last replicas that take or strand so many milli-GPU."""
    left: list[Pod] = []
    for start in reversed(range(0, len(spares), size)):
        replica = spares[start : start + size]
        nodes = [(pod, cache.node_table.node(pod.node)) for pod in replica]
        taken = sum(pod.milli_gpu + stranded_gpu(pod, node) for pod, node in nodes if node)
        if milli_gpu > 0 and taken:
            milli_gpu -= taken
        else:
            left += reversed(replica)
    return left[::-1]


def _still_fitting(cycle: Cycle, service: ScaledService, spares: list[Pod], size: int) -> list[Pod]:
    """Return the spares that would fit where they are, without the pods that backfill them."""
    cache, table, key = cycle.cache, cycle.cache.node_table, spare_key(service.key)
    basis, clock = service.spares_fitted
    changed = set(table.changes.rows_since(clock if basis == _basis(cache, service) else -1))
    replicas = [spares[start : start + size] for start in range(0, len(spares), size)]
    doubtful = [it for it in replicas if any(table.rows[pod.node] in changed for pod in it)]
    reserved = [pod for replica in doubtful for pod in replica]
    going = [
        pod
        for row in sorted({table.rows[each.node] for each in reserved})
        for pod in table.pods[row].values()
        if pod.phase is Phase.TERMINATING or _backfills(cache, pod, key)
    ]
    requests = [it.requirements.request for it in service.target.template] if service.target else []
    unfit: set[str] = set()
    with Statement(cycle, [*reserved, *going], for_nomination=True) as statement:
        for replica in doubtful:
            start = statement.savepoint()
            is_current = all(pod.requirements.request in requests for pod in replica)
            if not (is_current and len(replica) == size and _put_back(statement, replica)):
                statement.rollback(start)
                unfit.update(pod.uid for pod in replica)
    return [pod for pod in spares if pod.uid not in unfit]


def _put_back(statement: Statement, pods: list[Pod]) -> bool:
    for pod in pods:
        if not statement.feasible(pod)[statement.cache.node_table.rows[pod.node]]:
            return False
        statement.unevict(pod)
    return True


def _backfills(cache: Cache, pod: Pod, key: str) -> bool:
    workload = cache.workloads.of_pod.get(pod.uid)
    return bool(
        workload and key in workload.history.backfills and workload.disruption.leaves_at_once
    )


def _find_capacity(cycle: Cycle, unit: SchedulingUnit, lacking: int) -> list[Pod]:
    if placed := find_placement(cycle, unit) or _take_from_batch(cycle, unit):
        return placed
    if option := find_scale_up(cycle, unit, lacking):
        node_claims.order(cycle, option.nodes, f"{unit.pods[0].service} needs spare capacity")
    return option.placed if option else []


def _take_from_batch(cycle: Cycle, unit: SchedulingUnit) -> list[Pod]:
    """Work that a replica could preempt stays if it is quick to leave, and otherwise goes now."""
    cache, workload = cycle.cache, unit.workload
    if cache.quota.limits_of(unit.pods[0]).over_limit(unit.request) or not workload.may_preempt(
        cycle.now
    ):
        return []
    for policy in ServingOverQuickToLeave, Serving:
        if scenario := find_preemption(cycle, unit, [policy(cycle, unit)]):
            slow = []
            for victim in scenario.victims:
                running = cache.workloads.of_pod.get(victim.pods[0].uid)
                if victim.policy and running and running.disruption.leaves_at_once:
                    running.history.note_backfill(workload.key)
                    cache.workloads.touch(running)
                else:
                    slow.append(victim)
            spare = unit.pods[0]
            is_own = all(each.pods[0].namespace == spare.namespace for each in slow)
            whom = spare.service if is_own else f"a service of queue {workload.queue}"
            message = (
                f"Its capacity is kept spare for {whom}. Only pods with a grace "
                f"period of at most {DisruptionPolicy.SHORT_GRACE:g} s may borrow that."
            )
            commit.evict_victims(cycle, scenario, slow, message)
            return scenario.placed
    return []
