"""What keeps a queue from its guarantee, by name."""

from collections.abc import Iterator

import numpy as np

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.solvers.allocation import find_placement
from gpuyard.model.pause import Pause
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.readings import Problem
from gpuyard.model.units import some

_CLASSES_EXAMINED = 4
"""How many of a queue's classes are examined. One cause mostly holds up all of them."""
_MORE_NODES_TRIED = 8


def blockers(cycle: Cycle) -> dict[QueueUsage, list[Problem]]:
    """Return, for each queue that has work waiting inside its guarantee, what stands in the way."""
    guaranteed: dict[QueueUsage, list[EquivalenceClass]] = {}
    for eq_class in cycle.cache.pending:
        queue, unit = cycle.cache.quota.leaf(eq_class.queue), eq_class.head
        is_wanted = len(guaranteed.get(queue, ())) < _CLASSES_EXAMINED
        if is_wanted and unit.workload.disruption.may_evict and queue.is_guaranteed(unit.request):
            guaranteed.setdefault(queue, []).append(eq_class)
    found: dict[QueueUsage, list[Problem]] = {}
    for queue, classes in guaranteed.items():
        problems = [problem for each in classes for problem in _problems_of(cycle, each)]
        for each in queue.path:
            found[each] = list(dict.fromkeys([*found.get(each, ()), *problems]))
    return found


def _problems_of(cycle: Cycle, eq_class: EquivalenceClass) -> Iterator[Problem]:
    unit, is_rate_limited = eq_class.head, eq_class.rate_limited_as is not None
    if blocked := unit.workload.history.blocked_by_pdb:
        message = f"The disruption budget {some(blocked.names)} keeps it from its guarantee."
        yield Problem("BlockedByBudget", message)
    elif is_rate_limited and Pause.EVICTIONS in cycle.cache.rate_limiter.paused:
        yield Problem("Paused", "Evictions are paused. `gpuyard resume evictions` ends that.")
    elif is_rate_limited:
        yield Problem("EvictionLimit", "Its reclaims have used up --max-evictions-per-hour.")
    elif not cycle.framework.refusal(unit.workload, unit.minimum):
        yield from _by_kind(cycle.cache, _in_the_way(cycle, unit))


def _by_kind(cache: Cache, pods: list[Pod]) -> Iterator[Problem]:
    foreign = [pod for pod in pods if not pod.managed]
    protected = [
        pod for pod in pods if pod.managed and cache.workloads.of_pod[pod.uid].is_protected
    ]
    if protected:
        yield Problem("ProtectedWork", f"Protected work is in its way: {_names(protected)}.")
    if foreign:
        message = f"Another scheduler's pods are in its way: {_names(foreign)}."
        yield Problem("OtherScheduler", message)
    if not (protected or foreign) and (staying := [it for it in pods if not _borrows(cache, it)]):
        message = f"Guaranteed work that cannot move is in its way: {_names(staying)}."
        yield Problem("GuaranteedWork", message)


def _in_the_way(cycle: Cycle, unit: SchedulingUnit) -> list[Pod]:
    """Return other queues' pods without which a unit would fit, on the most nearly free nodes."""
    cache, lead = cycle.cache, unit.largest_pod
    table, running = cache.node_table, cache.running.table
    could_go = running["is_evictable"] | (running["awaited_until"] > -np.inf)
    staying = table.allocated_gpu - np.bincount(
        running["row"], running["gpu"] * could_go, len(table)
    )
    rows = np.flatnonzero(
        table.fit_if_empty(lead.requirements)[0] & Statement(cycle).eligible(lead)
    )
    rows = rows[
        np.lexsort((table.index.name_order[rows], table.allocated_gpu[rows], staying[rows]))
    ]
    nearest = rows[: unit.count + _MORE_NODES_TRIED].tolist()
    of_peers = np.flatnonzero(cache.pod_index.hosts_of_peers(lead))[:_MORE_NODES_TRIED].tolist()
    there = [pod for row in {*nearest, *of_peers} for pod in table.pods[row].values()]
    others = [it for it in there if not it.is_daemon and it.leaf_queue != unit.workload.queue]
    if not (nodes := {pod.node for pod in find_placement(cycle, unit, others)}):
        return []
    active = (pod for pod in others if pod.phase is Phase.ACTIVE)
    return [pod for pod in active if pod.node in nodes or cache.pod_index.repels(pod, lead)]


def _borrows(cache: Cache, pod: Pod) -> bool:
    return not pod.milli_gpu or all(it.borrowed for it in cache.quota.leaf(pod.leaf_queue).path)


def _names(pods: list[Pod]) -> str:
    ordered = sorted(pods, key=lambda pod: (-pod.milli_gpu, pod.namespace, pod.name))
    return some(f"{pod.namespace}/{pod.name}" for pod in ordered)
