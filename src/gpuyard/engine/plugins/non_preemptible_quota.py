"""The cap on protected work, which keeps it from standing in the way of another's guarantee."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.events import ANY_CHANGE, Topic
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage, total_request
from gpuyard.engine.cache.snapshot.stranding import blocked_gpus, topologies_closed_by
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.framework.hooks import Admit
from gpuyard.engine.plugins.node_filters import label_topics
from gpuyard.model.arrays import Ints, Mask
from gpuyard.model.nodes import CARD_MODEL
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.queues import GPUS, Quota, model_key
from gpuyard.model.reasons import ProtectedCap
from gpuyard.model.resources import CARD, CPU, MEMORY
from gpuyard.model.selectors import AnyOf

Held = dict[QueueUsage, int]
"""The milli-GPU that each queue's protected work keeps from others."""


class NonPreemptibleQuota(Admit):
    """Admits protected work only within its queue's cap, and only where it blocks no guarantee."""

    restriction = "where protected work would block a guarantee"

    def refusal(
        self, workload: Workload, pods: Sequence[Pod], placed: Sequence[Pod]
    ) -> ProtectedCap | None:
        if not (workload.disruption.protected and self.cache.quota.has_queues):
            return None
        # The statement's pods are charged to the queue already, but not yet known as protected.
        if not (milli_gpu := total_request([*placed, *pods])[GPUS]):
            return None
        level, cap, held = _tightest_cap(self.cache, workload, _protected(self.cache))
        return ProtectedCap(level.name, cap, held, milli_gpu) if held + milli_gpu > cap else None

    def allowed_nodes(self, unit: SchedulingUnit) -> Mask | None:
        if not unit.workload.disruption.protected:
            return None
        return _open_nodes(self.cache, unit.workload, unit.request)

    def retry_on(self, workload: Workload) -> Iterable[Topic]:
        if not workload.disruption.protected:
            return ()
        topics = label_topics(clause for each in _pinned_queues(self.cache) for clause in each)
        repels = any(map(topologies_closed_by, workload.pods.values()))
        return ANY_CHANGE if repels else topics


def may_protect_running(cache: Cache, workload: Workload) -> bool:
    """Return whether work that asks for protection, or grows, while it runs is within the cap."""
    if not workload.history.backfills.isdisjoint(cache.nominations.reservations):
        return False
    nodes = _open_nodes(cache, workload, total_request(workload.running))
    rows = [cache.node_table.rows[pod.node] for pod in workload.running]
    return nodes is None or bool(nodes[rows].all())


def _open_nodes(cache: Cache, workload: Workload, request: Quota) -> Mask | None:
    """Return the nodes where so much more protected work would keep no queue from its guarantee."""
    if not cache.quota.has_queues:
        return None
    table, queue = cache.node_table, cache.quota.leaf(workload.queue)
    _, cap, held = _tightest_cap(cache, workload, _blocked(cache))
    blocked = blocked_gpus(
        table, np.arange(len(table)), request[GPUS], request[CPU], request[MEMORY]
    )
    if any(pod.requirements.request.varies for pod in workload.pods.values()):
        partitioned = cache.node_index.partitioned_gpu
        blocked = np.maximum(blocked, partitioned)
        paid_for = [row for row, holder in _protected_partitions(cache) if holder is queue]
        blocked[paid_for] -= partitioned[paid_for]
    blocked = blocked + _kept_by_claims(cache, workload)
    for key in {key for pod in workload.pods.values() for key in topologies_closed_by(pod)}:
        blocked = np.maximum(blocked, CARD * cache.pod_index.by_domain(key, table.cards))
    is_open: Mask = blocked <= max(cap - held, 0)
    for nodes, left in _guaranteed_regions(cache, queue):
        is_open &= ~nodes | (blocked <= max(left, 0))
    return is_open


def _kept_by_claims(cache: Cache, workload: Workload) -> Ints | int:
    """Return the milli-GPU beyond its size that a workload's claims could keep on each node.

    A claim may get more than its least. And another pod, which could be evicted, may be charged for
    one that they share.
    """
    with_claims = (pod for pod in workload.waiting if pod.has_claims)
    more: Ints | int = sum(map(cache.claims.beyond_least, with_claims))
    claims = (each for pod in workload.pods.values() for each in pod.requirements.request.claims)
    for key in {each.shared_as for each in claims if each.shared_as}:
        hold, uid = cache.node_table.devices.firm_hold(key), cache.claims.payer(key)
        if hold and uid and cache.pods.by_uid[uid].is_running:
            payer = cache.workloads.of_pod.get(uid)
            if not (payer and (payer is workload or payer.is_protected)):
                more += hold.allocation.milli_gpu
    return more


def _tightest_cap(cache: Cache, workload: Workload, held: Held) -> tuple[QueueUsage, int, int]:
    """Return the queue whose cap leaves the least, that cap, and what is held against it."""
    queue = cache.quota.leaf(workload.queue)
    top = queue.path[-1]
    # Namespaces in no queue come and go, so the weighted parts alone could add up to too much.
    caps = (queue, _cap(cache, queue)), (top, _left_by_others(cache, top, GPUS, held))
    return min(((level, cap, held[level]) for level, cap in caps), key=lambda it: it[1] - it[2])


def _guaranteed_regions(cache: Cache, queue: QueueUsage) -> Iterator[tuple[Mask, int]]:
    """Yield each set of nodes that guarantees rest on, and how much more may be blocked there."""
    index, quota, top = cache.node_index, cache.quota, queue.path[-1]
    for model in {model for each in quota.top for model in each.models}:
        nodes = index.label(CARD_MODEL).among([model])
        held = _blocked(cache, nodes)
        yield nodes, _left_by_others(cache, top, model_key(model), held) - held[top]
    for clauses, pinned in _pinned_queues(cache).items():
        if owners := [each for each in pinned if each not in queue.path]:
            nodes = index.matching(clauses) & index.managed
            held = _blocked(cache, nodes)
            unused = sum(max(0, each.guarantee.get(GPUS, 0) - held[each]) for each in owners)
            blocked = sum(held[each] for each in quota.top)
            yield nodes, CARD * int(cache.node_table.cards[nodes].sum()) - unused - blocked


def _pinned_queues(cache: Cache) -> dict[tuple[AnyOf, ...], list[QueueUsage]]:
    """Return the queues that have a guarantee and a `nodeSelector`, by the nodes that they use."""
    pinned = defaultdict(list)
    for queue in cache.quota.declared.values():
        if queue.spec.node_selector and queue.guarantee:
            pinned[cache.quota.tree.node_affinity(queue.name)].append(queue)
    return pinned


def _cap(cache: Cache, queue: QueueUsage) -> int:
    """Return a queue's guarantee plus its weighted part of what is guaranteed to nobody."""
    quota, parent = cache.quota, queue.parent
    pool = _cap(cache, parent) if parent else quota.usable.get(GPUS, 0)
    waiting = cache.pending.by_queue(cache.pending.table["milli_gpu"])
    siblings = [
        each
        for each in (parent.children if parent else quota.top)
        if each is queue or each.used[GPUS] or each.name in waiting or each.is_declared
    ]
    unguaranteed = pool - sum(each.guarantee.get(GPUS, 0) for each in siblings)
    part = queue.weight / sum(each.weight for each in siblings)
    return queue.guarantee.get(GPUS, 0) + round(unguaranteed * part)


def _left_by_others(cache: Cache, top: QueueUsage, key: str, held: Held) -> int:
    others = (each for each in cache.quota.top if each is not top)
    taken = sum(max(each.guarantee.get(key, 0), held[each]) for each in others)
    return max(top.guarantee.get(key, 0), cache.quota.usable.get(key, 0) - taken)


def _blocked(cache: Cache, nodes: Mask | None = None) -> Held:
    """Return `_protected`, plus the idle GPUs that protected partitions and fractions tie up."""
    held, partitioned = _protected(cache, nodes), cache.node_index.partitioned_gpu
    # One protected partition keeps its whole node from being repartitioned.
    for (row, queue), milli_gpu in _protected_partitions(cache).items():
        if nodes is None or nodes[row]:
            held[queue] += max(0, int(partitioned[row]) - milli_gpu)
    running = cache.running.table
    with_fractions = running["queue"][running["is_protected"] & (running["gpu"] % CARD > 0)]
    for leaf in cache.quota.leaves.values():
        if leaf.unshared and leaf.number in with_fractions:
            for queue in leaf.path:
                held[queue] += leaf.unshared + CARD - 1
    return held


def _protected_partitions(cache: Cache) -> Counter[tuple[int, QueueUsage]]:
    """Return their milli-GPU by row and queue, on the nodes that we may repartition."""
    of_pod, held = cache.workloads.of_pod, Counter[tuple[int, QueueUsage]]()
    for row in np.flatnonzero(cache.node_index.partitioned_gpu).tolist():
        for pod in (it for it in cache.node_table.pods[row].values() if it.request.partition_gpu):
            is_running = pod.is_running and pod.uid in of_pod and of_pod[pod.uid].is_protected
            if is_running or (pod.phase is Phase.NOMINATED and pod.disruption.protected):
                path = cache.quota.leaf(pod.leaf_queue).path
                held.update({(row, queue): pod.milli_gpu for queue in path})
    return held


def _protected(cache: Cache, nodes: Mask | None = None) -> Held:
    """Return what running and nominated protected pods take or strand on these nodes."""
    table, quota = cache.node_table, cache.quota
    running = cache.running.table.where(cache.running.table["is_protected"])
    columns = "queue", "row", "gpu", "cpu", "memory"
    nominated = [
        (quota.leaf(pod.leaf_queue).number, table.rows[pod.node], *pod.size)
        for each in cache.nominations.nominated.values()
        if each.workload.disruption.protected
        for pod in each.pods
    ]
    numbers, rows, *amounts = np.hstack(
        [[running[name] for name in columns], np.reshape(nominated, (-1, len(columns))).T]
    )
    blocked = blocked_gpus(table, rows.astype(np.intp), *amounts)
    repelling = np.flatnonzero(running["repels"])
    blocked[repelling] = CARD * table.cards[running["row"][repelling]]
    if nodes is not None:
        blocked *= nodes[rows.astype(np.intp)]
    by_number = dict(enumerate(np.bincount(numbers.astype(np.intp), blocked).tolist()))
    held: Held = defaultdict(int)
    for leaf in quota.leaves.values():
        for queue in leaf.path:
            held[queue] += round(by_number.get(leaf.number, 0))
    return held
