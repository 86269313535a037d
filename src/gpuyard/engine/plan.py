"""One cycle of decisions."""

import heapq
from itertools import count

from msgspec.structs import replace

from gpuyard.engine import gangs
from gpuyard.engine.cluster import Cluster
from gpuyard.engine.lines import Demand, Line, Turn
from gpuyard.engine.placement import place, place_some
from gpuyard.engine.trial import Trial
from gpuyard.model.actions import Action, Evict, Plan, Start
from gpuyard.model.pods import Phase


def plan(cluster: Cluster, now: float) -> Plan:
    """Decide what to do now. The cluster is left as it will be once that is done."""
    cluster.catch_up(now)
    actions: list[Action] = []
    while more := _serve_lines(cluster, now) or _release_short_gangs(cluster, now):
        actions += more
    deadlines = map(gangs.release_time, cluster.short.values())
    return Plan(actions, wake_at=min(filter(None, deadlines), default=None))


def start(cluster: Cluster, demand: Demand, now: float) -> Start | None:
    """Meet a demand out of free room, if there is enough."""
    with Trial(cluster.room, now) as trial:
        if not place_some(trial, demand.pods[:1] if demand.is_extra else demand.pods, demand.count):
            return None
        for pod in demand.pods[1:] if demand.is_extra else ():
            if not place(trial, [pod]):
                break
        seated = trial.keep()
    cluster.adopt(seated, now)
    return Start(seated)


def _serve_lines(cluster: Cluster, now: float) -> list[Start]:
    """One pass over all that waits, in order. What does not fit is passed over."""
    order = count()
    heap: list[tuple[object, int, Line]] = []

    def enter(line: Line) -> None:
        if line.demands and line.failed_at != cluster.outlook(line):
            heapq.heappush(heap, (_precedence(line), next(order), line))

    for line in cluster.lines:
        enter(line)
    started = []
    while heap:
        precedence, _, line = heapq.heappop(heap)
        if not line.demands or precedence != _precedence(line):
            continue
        if action := start(cluster, line.head, now):
            started.append(action)
            for changed in dict.fromkeys([line, *cluster.catch_up(now)]):
                enter(changed)
        else:
            line.failed_at = cluster.outlook(line)
    return started


def _precedence(line: Line) -> tuple[bool, int, bool, Turn]:
    return not line.is_completion, -line.priority, line.is_extra, line.head.turn


def _release_short_gangs(cluster: Cluster, now: float) -> list[Evict]:
    evictions = [
        gangs.release(gang)
        for gang in cluster.short.values()
        if (deadline := gangs.release_time(gang)) is not None and deadline <= now
    ]
    for eviction in evictions:
        for pod in eviction.pods:
            cluster.put_pod(replace(pod, phase=Phase.TERMINATING), now)
    cluster.catch_up(now)
    return evictions
