"""Emptying an underused node, where its pool asks for that."""

from collections import Counter

import numpy as np

from gpuyard.engine.actions import commit
from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.running_columns import awaited_until, known_ends
from gpuyard.engine.cache.snapshot.queue_usage import total_request
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.hooks import EvictionRequest
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.solvers.placement import place
from gpuyard.engine.util import tuning
from gpuyard.model.actions import Evict
from gpuyard.model.pods import Pod

_SAVING_COUNTED_FOR = tuning.HOUR

Moves = dict[Workload, list[Pod]]
"""The batch work on its new nodes. Replicas are replaced by their scalers, the new one first."""


def find_moves(cycle: Cycle, name: str) -> Moves | None:
    """Return where a node's work would go, or None if it cannot or should not be moved."""
    cache, pods = cycle.cache, cycle.cache.nodes.work_on(name)
    if not all(pod.is_running and pod.managed and not pod.is_pinned for pod in pods):
        return None
    workloads = list(dict.fromkeys(cache.workloads.of_pod[pod.uid] for pod in pods))
    batch = [each for each in workloads if not each.disruption.serving]
    evicted = [pod for each in batch for pod in each.running]
    of_queues = Counter(each.queue for each in batch)
    replicas = Counter(pod.service for pod in pods if pod.disruption.serving)
    if (
        any(each.is_protected or each.is_unevictable for each in workloads)
        or any(pod.is_pinned for pod in evicted)
        or not all(_can_surge(cache, *each) for each in replicas.items())
        or not all(cycle.may_evict(EvictionRequest(evicted, *each)) for each in of_queues.items())
        or not _is_worth_it(cycle, name, batch)
    ):
        return None
    with Statement(cycle, [pod for each in workloads for pod in each.running]) as statement:
        # To fill a node that would go as well saves nothing.
        nodes = cache.node_table.nodes
        staying = [not (it and it.group) or bool(cache.nodes.work_on(it.name)) for it in nodes]
        statement.restrict(np.array(staying))
        moves = {}
        for workload in workloads:
            before = len(statement.placed)
            if not place(statement, workload.running):
                return None
            moves[workload] = statement.placed[before:]
    return {each: moves[each] for each in batch}


def carry_out(cycle: Cycle, name: str, moves: Moves) -> None:
    message = (
        f"Node {name} is lightly used, and is being removed. This pod is nominated to another."
    )
    for workload, placed in moves.items():
        uids = [pod.uid for pod in workload.running]
        commit.evict(cycle, Evict(tuple(workload.running), "Consolidated", message, name))
        gone_by = max(cycle.now, *(awaited_until(cycle.cache.pods.by_uid[uid]) for uid in uids))
        commit.nominate_replacements(cycle, workload, placed, gone_by, uids)


def _can_surge(cache: Cache, key: str | None, replicas: int) -> bool:
    """Only a scaler can start the new one first, and only of a Deployment can it end the old."""
    service = cache.services.by_key.get(key or "")
    if not (service and service.acts and service.target and service.target.lets_us_choose):
        return False
    template = service.target.template
    limits = cache.quota.limits_of(template[0])
    is_allowed = limits.times_within_limit(total_request(template), replicas) == replicas
    return is_allowed and service.target.replicas + replicas <= service.scaler.max_replicas


def _is_worth_it(cycle: Cycle, name: str, batch: list[Workload]) -> bool:
    """Weigh GPU-seconds saved against those lost. Work that is about to end frees it anyway."""
    running, now = cycle.cache.running, cycle.now
    slots = running.slots_of([each.running[0] for each in batch])
    ends = known_ends(running.table, now)
    left = [ends[slot] - now for slot in slots]
    saved_for = min(max(left, default=_SAVING_COUNTED_FOR), _SAVING_COUNTED_FOR)
    loss = float(running.losses(now)[slots].sum())
    return bool(saved_for * cycle.cache.nodes.observed[name].cards > loss)
