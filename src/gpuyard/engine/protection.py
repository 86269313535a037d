"""The cap on protected work, which keeps it from standing in the way of another's guarantee."""

from collections import defaultdict

import numpy as np

from gpuyard.engine.accounts import Account
from gpuyard.engine.arrays import Mask
from gpuyard.engine.cluster import Cluster
from gpuyard.engine.workloads import Workload
from gpuyard.model.nodes import GPU_MODEL
from gpuyard.model.queues import GPUS, model_key
from gpuyard.model.reasons import ProtectedCap


def refusal(cluster: Cluster, workload: Workload, milli_gpu: int) -> ProtectedCap | None:
    """Why the workload's queue may not protect so much more."""
    accounts = cluster.room.accounts
    if not (milli_gpu and accounts.tree):
        return None
    account, held = accounts.leaf(workload.queue), _protected(cluster, None)
    top = account.path[-1]
    # Namespaces in no queue come and go, so the weighted parts alone could add up to too much.
    caps = (account, _cap(cluster, account)), (top, _left_by_others(cluster, top, GPUS, held))
    for level, cap in caps:
        if held[level] + milli_gpu > cap:
            return ProtectedCap(level.name, cap, held[level], milli_gpu)
    return None


def open_nodes(cluster: Cluster, workload: Workload, milli_gpu: int) -> Mask | None:
    """Those of a model that would not be locked away from the queues that are promised it."""
    accounts = cluster.room.accounts
    if not (promised := {model for each in accounts.top for model in each.models}):
        return None
    top = accounts.leaf(workload.queue).path[-1]

    def is_open(model: str | None) -> bool:
        if model not in promised:
            return True
        held = _protected(cluster, model)
        return held[top] + milli_gpu <= _left_by_others(cluster, top, model_key(model), held)

    return cluster.room.fleet.directory.label(GPU_MODEL).where(is_open)


def grant_where_due(cluster: Cluster) -> None:
    """Work that asks for protection when it is already running gets it only within the cap."""
    for workload in list(cluster.unprotected.values()):
        # Work that is found running at the start was admitted by an earlier process.
        is_inherited = not (cluster.has_planned or workload.was_denied_protection)
        workload.was_denied_protection = not is_inherited and bool(
            refusal(cluster, workload, workload.milli_gpu)
        )
        if not workload.was_denied_protection:
            workload.is_protected = True
            cluster.workloads.touch(workload)
            cluster.catch_up()


def _cap(cluster: Cluster, account: Account) -> int:
    """Its guarantee, and its weighted part of what is guaranteed to nobody."""
    accounts, parent = cluster.room.accounts, account.parent
    pool = _cap(cluster, parent) if parent else accounts.capacity.get(GPUS, 0)
    waiting = {line.queue for line in cluster.lines if line.head.ask[GPUS]}
    siblings = [
        each
        for each in (parent.children if parent else accounts.top)
        if each is account or each.used[GPUS] or each.name in waiting or each.is_declared
    ]
    unguaranteed = pool - sum(each.guarantee.get(GPUS, 0) for each in siblings)
    part = account.weight / sum(each.weight for each in siblings)
    return account.guarantee.get(GPUS, 0) + round(unguaranteed * part)


def _left_by_others(cluster: Cluster, top: Account, key: str, held: dict[Account, int]) -> int:
    accounts = cluster.room.accounts
    others = (each for each in accounts.top if each is not top)
    taken = sum(max(each.guarantee.get(key, 0), held[each]) for each in others)
    return max(top.guarantee.get(key, 0), accounts.capacity.get(key, 0) - taken)


def _protected(cluster: Cluster, model: str | None) -> dict[Account, int]:
    """Milli-GPU, of one model or of all."""
    room, table = cluster.room, cluster.tenancies.table
    tenants = table[table["is_protected"]]
    if model:
        tenants = tenants[room.fleet.directory.label(GPU_MODEL).among([model])[tenants["row"]]]
    by_number = dict(enumerate(np.bincount(tenants["account"], tenants["gpu"]).tolist()))
    by_leaf = {leaf: int(by_number.get(leaf.number, 0)) for leaf in room.accounts.leaves.values()}
    for hold in cluster.holds.values():
        for pod in hold.stand_ins if hold.workload.terms.protected else ():
            if model in (None, room.model_under(pod)):
                by_leaf[room.accounts.leaf(pod.account)] += pod.shape.request.milli_gpu
    held: dict[Account, int] = defaultdict(int)
    for leaf, amount in by_leaf.items():
        for account in leaf.path:
            held[account] += amount
    return held
