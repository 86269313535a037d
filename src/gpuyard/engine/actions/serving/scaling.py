"""Services in the plan. A replica is scheduled as any pod is, before its own pods exist."""

from typing import NamedTuple

from gpuyard.engine.actions.serving.nomination_transfer import transfer_nominations
from gpuyard.engine.autoscaling.replica import ReplicaState
from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.nominations import Nomination
from gpuyard.engine.cache.services.replicas import gpu_product_under
from gpuyard.engine.cache.services.service import ScaledService
from gpuyard.engine.cache.services.sizing_reasons import explain_size
from gpuyard.engine.cache.snapshot.queue_usage import total_request
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.profile import Action
from gpuyard.engine.solvers.provisioning import pods_per_node
from gpuyard.engine.solvers.replica_calculator import replicas_needed
from gpuyard.engine.util import tuning
from gpuyard.model.actions import Scale
from gpuyard.model.pods import Pod
from gpuyard.model.services import ScaleTarget

MOST_PENDING_PODS = 1000
"""No target is scaled so far that more of its pods than this would be unschedulable."""

_FIRST_VIRTUAL_PODS = 32
"""A service starts with so many, so that its cost grows with what is placed, not what it asks."""


class _Virtual(NamedTuple):
    """How many virtual replicas a service should have, and how many more it lacks."""

    nominated: int = 0
    pending: int = 0
    backlog: int = 0


class SizeServices(Action):
    """Works out each service's desired replicas, and makes those that it lacks pending."""

    def run(self, cycle: Cycle) -> bool:
        changed = False
        for service in cycle.cache.services.by_key.values():
            if service.is_stale or service.virtual:
                changed |= transfer_nominations(cycle.cache, service)
                changed |= _size(cycle, service)
        if changed:
            cycle.forget()
        return changed


class ScaleTargets(Action):
    """Scales each service's target to as many of the desired replicas as there is capacity for."""

    def run(self, cycle: Cycle) -> bool:
        services = cycle.cache.services.by_key.values()
        scaled = [_scale(cycle, each) for each in services if each.is_stale or each.virtual]
        return any(scaled)


def _size(cycle: Cycle, service: ScaledService) -> bool:
    cache, store, target, now = cycle.cache, cycle.cache.services, service.target, cycle.now
    nominated = [each for each in service.virtual if each.key in cache.nominations.nominated]
    pending = [each for each in service.virtual if each.pods]
    if pending and target and not _is_like(pending[0], service.as_replica(target.template[0])):
        for replica in pending:
            store.remove_virtual(replica, now)
        pending = []
    if target:
        wanted = _virtual_replicas(cycle, service, target, len(nominated))
    else:
        wanted = _Virtual()
        service.clear_desired()
    for replica in *nominated[wanted.nominated :], *pending[wanted.pending :]:
        store.remove_virtual(replica, now)
    added = [store.add_virtual(service, now) for _ in range(wanted.pending - len(pending))]
    kept = [*nominated[: wanted.nominated], *pending[: wanted.pending], *added]
    service.set_virtual(kept, wanted.backlog)
    return len(nominated) > wanted.nominated or len(pending) != wanted.pending


def _virtual_replicas(
    cycle: Cycle, service: ScaledService, target: ScaleTarget, nominated: int
) -> _Virtual:
    whole = _whole_nominations(cycle.cache, service, target)
    models = [gpu_product_under(each.pods, cycle.cache.node_table) for each in whole]
    service.follow_schedules(cycle.now, _wait_for_node(cycle.cache, target))
    needed, move = replicas_needed(service, target, models, cycle.now), service.mix.move
    for_the_move = min(move.replicas, service.scaler.max_replicas) if move else 0
    desired = service.set_needed(max(needed, for_the_move))
    if not (service.acts and target.template[0].managed):
        return _Virtual()
    lacking = max(0, desired - len(service.replicas))
    # A new pod cannot take its nomination over while, for one, its owner is still being read.
    unready = sum(bool(it.leader.obstacle) for it in service.in_state(ReplicaState.PENDING))
    unplaced = max(0, min(lacking - len(whole), desired - target.replicas))
    # Nothing is preempted for more replicas while the target does not create those it was given.
    is_stalled = cycle.now - service.scaled_at >= tuning.TIME_TO_CREATE
    if is_stalled and len(service.replicas) + len(whole) < target.replicas:
        unplaced = 0
    pending = min(unplaced, max(1, _FIRST_VIRTUAL_PODS // len(target.template), len(whole)))
    return _Virtual(lacking + unready + nominated - len(whole), pending, unplaced - pending)


def _wait_for_node(cache: Cache, target: ScaleTarget) -> float:
    """Return the seconds that the slowest node takes to come, of those a replica may need."""
    groups = pods_per_node(cache, cache.pods.resolved(target.template[0]))
    return max((each.start_time for each in groups), default=0.0)


def _scale(cycle: Cycle, service: ScaledService) -> bool:
    target, desired = service.target, service.desired
    if target is None or desired is None or not service.acts:
        service.set_granted(desired)
        return False
    service.set_granted(replicas := min(desired, _schedulable(cycle, service, target, desired)))
    if replicas == target.replicas:
        return False
    is_choice = target.lets_us_choose and replicas < target.replicas
    leaving = tuple(each.leader for each in service.replicas[replicas:]) if is_choice else ()
    why = explain_size(service)
    cycle.plan.append(Scale(service.key, target.replicas, replicas, leaving, why))
    service.assume_scaled(replicas, cycle.now)
    return True


def _schedulable(cycle: Cycle, service: ScaledService, target: ScaleTarget, desired: int) -> int:
    """Return the replicas that have capacity, plus the Pending ones an autoscaler could use."""
    cache, template = cycle.cache, target.template
    of_pod, nominated = cache.workloads.of_pod, cache.nominations.nominated
    leaders = (each.leader for each in service.in_state(ReplicaState.PENDING))
    stuck = sum(not (pod.managed and of_pod[pod.uid].key in nominated) for pod in leaders)
    service.note_unschedulable(stuck > 0)
    placed = len(service.replicas) - stuck + len(_whole_nominations(cache, service, target))
    most_pending, least = MOST_PENDING_PODS // len(template), service.min_replicas
    assured = max(target.replicas, min(placed, desired))
    if least - placed <= most_pending:
        assured = max(assured, least)
    if assured >= desired:
        return assured
    waiting = next((each for each in service.virtual if each.pods), None)
    if waiting and (not waiting.ready or cycle.framework.refusal(waiting, waiting.ready)):
        return assured
    may_find_nodes = cache.node_autoscaler is not None or not (template[0].managed or stuck)
    most = min(desired - placed, max(most_pending, 1)) if may_find_nodes else 1
    limits = cache.quota.limits_of(template[0])
    return max(assured, placed + limits.times_within_limit(total_request(template), most))


def _is_like(virtual: Workload, template: Pod) -> bool:
    pod = next(iter(virtual.pods.values()))
    traits = "requirements", "queue", "priority", "disruption", "volume_claims", "obstacle"
    return all(getattr(pod, name) == getattr(template, name) for name in traits)


def _whole_nominations(
    cache: Cache, service: ScaledService, target: ScaleTarget
) -> list[Nomination]:
    """Return those for whole replicas. The others are for workers whose leader has come."""
    found = (cache.nominations.nominated.get(each.key) for each in service.virtual)
    return [each for each in found if each and len(each.pods) == len(target.template)]
