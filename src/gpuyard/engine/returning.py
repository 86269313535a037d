"""A victim comes back, and may then evict in its turn. Nothing is started only to be its victim."""

from collections import defaultdict

from msgspec.structs import replace

from gpuyard.engine import tuning
from gpuyard.engine.cycle import Cycle
from gpuyard.engine.demands.holds import Hold, stand_ins
from gpuyard.engine.demands.hopes import rights_of
from gpuyard.engine.demands.lines import Demand
from gpuyard.engine.demands.starting import find_seats
from gpuyard.engine.demands.workloads import Workload
from gpuyard.engine.evicting.takeovers import find_takeover
from gpuyard.engine.evicting.tenancies import overdue_at
from gpuyard.model.pods import Phase, Pod


def make_way_for_victims(cycle: Cycle) -> bool:
    """Take back the starts of this plan that its victims would preempt, and hold that room."""
    cluster, evicted = cycle.cluster, defaultdict[Workload, list[Pod]](list)
    for pod in cycle.victims if cycle.started else ():
        evicted[cluster.workloads.of_pod[pod.uid]].append(pod)
    cycle.victims, changed = [], False
    for workload, pods in evicted.items():
        comes_back = workload.owner is not None and workload.terms.retries != 0
        if comes_back and not (workload.running or workload.key in cluster.holds):
            changed |= _make_way(cycle, workload, pods)
            cluster.catch_up()
    return changed


def _make_way(cycle: Cycle, workload: Workload, evicted: list[Pod]) -> bool:
    cluster, now = cycle.cluster, cycle.now
    pods = [cluster.sized(replace(pod, seat=None, started=None)) for pod in evicted]
    demand, stopping = Demand.of(workload, pods, len(pods)), [cluster.pods[it.uid] for it in pods]
    rights = [right(cluster, demand, now) for right in rights_of(cluster, demand, now)]
    if not rights or find_seats(cluster, demand, now, stopping):
        return False
    takeover = find_takeover(cluster, demand, rights, now, stopping, only=cycle.started)
    if not takeover or not (unstarted := [each for each in takeover.victims if each.ground]):
        return False
    cycle.evict_for(takeover, unstarted)
    deadline = max(map(overdue_at, stopping)) + tuning.TIME_TO_RECREATE
    awaited = [pod.uid for pod in stopping]
    held = stand_ins(takeover.seated, Phase.HELD)
    cluster.keep_room(Hold(workload, held, deadline, awaited, awaits_pods=True))
    return True
