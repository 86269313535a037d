"""How each queue stands, for its status and for people."""

from collections import Counter, defaultdict

from gpuyard.engine.cluster import Cluster
from gpuyard.engine.sharing.accounts import Account, promised
from gpuyard.engine.sharing.shares import fair_shares
from gpuyard.model.queues import GPUS, model_key
from gpuyard.model.waits import Standing


def standings(cluster: Cluster) -> dict[str, Standing]:
    """Each parent before its children. A namespace in no queue shows if it has or wants GPUs."""
    accounts = cluster.room.accounts
    pods: Counter[Account] = Counter()
    gpus: Counter[Account] = Counter()
    budgets: dict[Account, set[str]] = defaultdict(set)
    for workload in cluster.waiting.values():
        wanted = sum(pod.milli_gpu for pod in workload.waiting)
        for account in accounts.leaf(workload.queue).path:
            pods[account] += len(workload.waiting)
            gpus[account] += wanted
            budgets[account].update(workload.blockage.budgets if workload.blockage else ())
    shares = fair_shares(cluster)
    return {
        account.name: Standing(
            queue=account.name,
            parent=account.parent.name if account.parent else None,
            is_declared=account.is_declared,
            used={key: n for key, n in account.used.items() if n and key != model_key(None)},
            promised=promised(account),
            guarantee=account.guarantee,
            limit=account.queue.limit,
            borrowed=account.borrowed,
            share=int(shares.get(account, 0)),
            recent=round(account.recent),
            waiting_pods=pods[account],
            waiting_gpu=gpus[account],
            parent_fault=accounts.tree.faults.get(account.name),
            blocking_budgets=tuple(sorted(budgets[account])),
        )
        for account in accounts
        if account.is_declared or (not account.parent and (account.used[GPUS] or pods[account]))
    }
