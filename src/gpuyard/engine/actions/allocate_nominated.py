"""Starting a workload on the nodes to which it was nominated."""

from collections.abc import Iterable

from gpuyard.engine.actions import commit
from gpuyard.engine.autoscaling.replica import ReplicaState
from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.nominations import Nomination
from gpuyard.engine.cache.snapshot.queue_usage import total_request
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.profile import Action
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.solvers.placement import place
from gpuyard.model.gpus import GPU_MODEL
from gpuyard.model.pods import Pod

_SHORT_BELOW = 0.9
"""With less than this share of its need, a service takes any GPU model that is free."""


class AllocateNominated(Action):
    """Starts nominated workloads that now fit, and ends the nominations that are of no more use."""

    def run(self, cycle: Cycle) -> bool:
        nominations, has_ended_any = cycle.cache.nominations, False
        for nomination in nominations.worth_trying(cycle.now):
            pods = nomination.matching_pods
            must_wait = bool(pods) and _waits_for_its_node(cycle.cache, nomination.pods[0])
            if pods and not must_wait and (placed := place_nominated(cycle, nomination, pods)):
                commit.start(cycle, nomination.workload, placed)
                has_ended_any = True
            elif _is_void(cycle, nomination, has_pods=bool(pods)):
                nominations.release(nomination.workload)
                has_ended_any = True
            elif not must_wait:  # No event tells when that wait is over.
                nominations.note_tried(nomination)
        return has_ended_any

    def wake_times(self, cycle: Cycle) -> Iterable[float]:
        return (each.deadline for each in cycle.cache.nominations.nominated.values())


def place_nominated(cycle: Cycle, nomination: Nomination, pods: list[Pod]) -> list[Pod]:
    """Return the pods on their nominated nodes if those are clear, or else on any that fit."""
    cache, workload = cycle.cache, nomination.workload
    # A quick test, since every nomination is tried again whenever any pod has gone.
    if cache.snapshot.gpu_still_in_use(nomination.pods) > cache.snapshot.free_gpu_bound():
        return []
    with Statement(cycle, [*nomination.pods, *cache.nominations.reserved_pods()]) as statement:
        if cache.quota.limits_of(pods[0]).over_limit(total_request(pods)):
            return []
        for pod, nominated in zip(pods, nomination.pods, strict=True):
            row = cache.node_table.rows.get(nominated.node)
            if row is None or not statement.is_feasible_on(pod, row):
                break
            statement.allocate(pod, row)
        else:
            return statement.placed
    if workload.disruption.protected:
        return []  # Its cap was checked for the GPU models of the nominated nodes alone.
    with Statement(cycle, nomination.pods) as statement:
        return statement.placed if place(statement, pods) else []


def _waits_for_its_node(cache: Cache, nominated: Pod) -> bool:
    """Return whether a replica was added for a move, and so must not start on another model."""
    service = cache.services.by_key.get(nominated.service or "")
    if not (service and (move := service.mix.move)):
        return False
    node = cache.node_table.node(nominated.node)
    if not (node and node.is_in_flight and node.label(GPU_MODEL) == move.model):
        return False
    placed = (it for it in service.replicas if it.state <= ReplicaState.STARTING)
    capacities = filter(None, (service.capacity(it.model, it.leader.revision) for it in placed))
    return sum(it.expected for it in capacities) >= _SHORT_BELOW * service.recommender.need.work


def _is_void(cycle: Cycle, nomination: Nomination, has_pods: bool) -> bool:
    pods = cycle.cache.pods.by_uid
    return (
        nomination.deadline <= cycle.now
        or not (has_pods or nomination.awaits_creation)
        or (nomination.is_partial and nomination.workload.can_start)
        # A victim runs again if its eviction was refused.
        or any(uid in pods and pods[uid].is_running for uid in nomination.awaited)
    )
