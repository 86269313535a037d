"""A victim is recreated, and may then preempt too. Nothing should start only to be evicted."""

from collections import defaultdict

from msgspec.structs import replace

from gpuyard.engine.actions import commit
from gpuyard.engine.cache.running_columns import awaited_until
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.preemption import Policies, Victim, applicable
from gpuyard.engine.framework.profile import Action
from gpuyard.engine.solvers.allocation import find_placement
from gpuyard.engine.solvers.preemption import find_preemption
from gpuyard.model.pods import Pod


class NominateReturningVictims(Action):
    """Takes back the binds of this plan that its victims would preempt, and nominates those."""

    def __init__(self, policies: Policies) -> None:
        self._policies = policies

    def run(self, cycle: Cycle) -> bool:
        cache, evicted = cycle.cache, defaultdict[Workload, list[Pod]](list)
        for pod in cycle.victims if cycle.started else ():
            evicted[cache.workloads.of_pod[pod.uid]].append(pod)
        cycle.victims, changed = [], False
        for workload, pods in evicted.items():
            comes_back = workload.owner is not None and workload.disruption.retries != 0
            if comes_back and not (workload.running or workload.key in cache.nominations.nominated):
                changed |= self._make_way(cycle, workload, pods)
                cycle.sync()
        return changed

    def _make_way(self, cycle: Cycle, workload: Workload, evicted: list[Pod]) -> bool:
        store = cycle.cache.pods
        pods = [store.resolved(replace(pod, assignment=None, started=None)) for pod in evicted]
        unit, old = (
            SchedulingUnit.of(workload, pods, len(pods)),
            [store.by_uid[it.uid] for it in pods],
        )
        policies = [kind(cycle, unit) for kind in applicable(self._policies, cycle, unit)]
        if not policies or find_placement(cycle, unit, old):
            return False
        whole = find_preemption(cycle, unit, policies, old, only=cycle.started)
        if not (scenario := whole or find_preemption(cycle, unit, policies, old)):
            return False
        unbound = [it for it in scenario.victims if all(p.uid in cycle.started for p in it.pods)]
        if not unbound:
            return False
        commit.evict_victims(cycle, scenario, unbound)
        # Running work is left alone until the victim is back, so then the nomination is partial.
        placed = scenario.placed if whole else _charged_to(pods[0], unbound)
        gone_by, awaited = max(map(awaited_until, old)), [pod.uid for pod in old]
        commit.nominate_replacements(
            cycle, workload, placed, gone_by, awaited, is_partial=not whole
        )
        return True


def _charged_to(returning: Pod, unbound: list[Victim]) -> list[Pod]:
    """Return the pods whose binds were taken back, renamed and in the returning pod's queue."""
    pods = (pod for each in unbound for pod in each.pods)
    names = {"namespace": returning.namespace, "queue": returning.queue}
    return [replace(pod, uid=f"{returning.uid}/{pod.uid}", **names) for pod in pods]
