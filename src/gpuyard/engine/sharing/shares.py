"""How the GPUs would be divided among the queues if work could be cut to any size."""

from collections import defaultdict

import numpy as np

from gpuyard.engine import tuning
from gpuyard.engine.cluster import Cluster
from gpuyard.engine.sharing.accounts import Account
from gpuyard.model.queues import GPUS
from gpuyard.model.resources import CARD, GPU

Shares = dict[Account, float]
"""Milli-GPU, guarantee included."""


def fair_shares(cluster: Cluster) -> Shares:
    """Work that could never run claims no share, and GPUs that no work could use are not shared."""
    fleet, accounts = cluster.room.fleet, cluster.room.accounts
    wanted: dict[Account, float] = defaultdict(float)
    usable = np.zeros(len(fleet), np.bool_)
    for line in cluster.lines:
        demand, account = line.head, accounts.leaf(line.queue)
        pod, size = demand.pods[0], demand.ask[GPUS]
        if not size or size > _limit(account.limited):
            continue
        homes, most = fleet.homes(pod.shape)
        if fleet.directory.has_reshapable and not most:
            homes, most = fleet.directory.reshapable, len(line.demands) * len(demand.pods)
        if most >= sum(each.shape == pod.shape for each in demand.first):
            pods = len(demand.pods) if demand.is_extra else len(line.demands)
            wanted[account] += size * min(pods, most)
            usable |= homes

    def want(account: Account) -> float:
        below = sum(map(want, account.children))
        wanted[account] += below if account.children else account.used[GPUS]
        wanted[account] = min(wanted[account], _limit([account]))
        return wanted[account]

    for account in accounts.top:
        want(account)
    idle = int((CARD * np.maximum(fleet.free[GPU], 0) + fleet.free_slices)[usable].sum())
    pool = min(idle + sum(each.used[GPUS] for each in accounts.top), accounts.capacity.get(GPUS, 0))
    return _divide(pool, accounts.top, wanted)


def _limit(accounts: list[Account]) -> float:
    return min((each.queue.limit.get(GPUS, np.inf) for each in accounts), default=np.inf)


def _divide(pool: float, siblings: list[Account], wanted: dict[Account, float]) -> Shares:
    """Guarantees first. The rest is poured in like water, and recent use is a raised floor."""
    shares: Shares = dict.fromkeys(siblings, 0.0)
    if wanting := [each for each in siblings if wanted[each]]:
        wants = np.array([wanted[each] for each in wanting])
        assured = np.minimum(wants, [each.guarantee.get(GPUS, 0) for each in wanting])
        weights = np.array([each.weight for each in wanting])
        floors = tuning.RECENT_USE_WEIGHT * np.array([each.recent for each in wanting])
        levels = np.sort(np.concatenate([floors / weights, (floors + wants - assured) / weights]))
        poured = np.clip(levels[:, None] * weights - floors, 0, wants - assured).sum(axis=1)
        level = np.interp(pool - assured.sum(), poured, levels)
        lent = np.clip(level * weights - floors, 0, wants - assured)
        shares.update(zip(wanting, (assured + lent).round().tolist(), strict=True))
    for account in siblings:
        if account.children:
            shares |= _divide(shares[account], account.children, wanted)
    return shares
