"""Why each pod waits, worked out by the same tests that kept it waiting."""

from collections.abc import Iterator

import numpy as np

from gpuyard.engine.arrays import Mask
from gpuyard.engine.cluster import Cluster
from gpuyard.engine.lines import Demand
from gpuyard.engine.placement import place_greedily
from gpuyard.engine.room import Room
from gpuyard.engine.trial import Trial
from gpuyard.engine.workloads import Workload
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.reasons import (
    GangDoesNotFit,
    GangIncomplete,
    GangRestarting,
    NoRoom,
    Reason,
    Refusal,
    Shortage,
)
from gpuyard.model.resources import CARD, GPU, Request


def waits(cluster: Cluster, now: float) -> dict[str, Reason]:
    """The reason for every pod, by uid, that the latest plan left waiting."""
    reasons: dict[str, Reason] = {}
    for line in cluster.lines:
        shared = _refusal(cluster.room, line.head, now)
        for demand in line.demands:
            reason = _named_for(demand.workload, shared)
            reasons.update((pod.uid, reason) for pod in demand.pods)
    for workload in cluster.waiting.values():
        reasons.update(_own_reasons(cluster.room, workload, reasons))
    return reasons


def no_room(room: Room, pod: Pod) -> NoRoom:
    """Account for every node by the first test that it fails."""
    left = room.fleet.directory.present
    refusals: list[Refusal | Shortage] = []
    for cause, passing in room.checks(pod):
        if refused := int(np.count_nonzero(left & ~passing)):
            refusals.append(Refusal(refused, cause))
        left = left & passing
    # Nodes that lack only resources are the nearest misses, so they are told of first.
    refusals[:0] = _shortages(room, pod.shape.request, left)
    clauses = [*pod.shape.rules.nodes, *room.storage.bound_to(pod)]
    return NoRoom(pod.shape.request, tuple(refusals), any(each.names_nodes for each in clauses))


def _shortages(room: Room, request: Request, left: Mask) -> Iterator[Shortage]:
    fleet = room.fleet
    wanted = [(name, amount, fleet.free[name]) for name, amount in request.amounts if name != GPU]
    if request.milli_gpu:
        free = fleet.largest_share() if request.fraction else fleet.free[GPU] * CARD
        wanted.insert(0, (GPU, request.milli_gpu, free))
    for resource, amount, free in wanted:
        if len(short := np.maximum(free[left & (free < amount)], 0)):
            yield Shortage(len(short), resource, int(short.max()), sum(short.tolist()))
        left = left & (free >= amount)


def _refusal(room: Room, demand: Demand, now: float) -> Reason:
    if demand.count == 1:
        return no_room(room, demand.pods[0])
    with Trial(room, now) as trial:
        left_over = place_greedily(trial, demand.pods[: demand.count]) or demand.pods[0]
        return GangDoesNotFit("", demand.count, len(trial), no_room(room, left_over))


def _named_for(workload: Workload, reason: Reason) -> Reason:
    if isinstance(reason, GangDoesNotFit) and workload.gang:
        return GangDoesNotFit(workload.gang.name, reason.needed, reason.fitting, reason.next_pod)
    return reason


def _own_reasons(room: Room, workload: Workload, known: dict[str, Reason]) -> dict[str, Reason]:
    """The reasons that lie in a workload's pods, which no amount of room would end."""
    own = {
        pod.uid: obstacle
        for pod in workload.waiting
        if (obstacle := pod.obstacle or room.storage.obstacle(pod))
    }
    others = [pod for pod in workload.waiting if pod.uid not in own]
    is_short_of_pods = len(others) < workload.missing or any(p.uid not in known for p in others)
    if workload.gang is None or not is_short_of_pods:
        return own
    name, size = workload.gang.name, workload.gang.size
    held_up = next((f"{p.name}: {own[p.uid]}" for p in workload.waiting if p.uid in own), None)
    stopping = sum(pod.phase is Phase.TERMINATING for pod in workload.pods.values())
    reason: Reason = GangIncomplete(name, size, size - workload.missing + len(others), held_up)
    if stopping and not held_up and not workload.running:
        reason = GangRestarting(name, stopping)
    return own | {pod.uid: reason for pod in others}
