"""A whole proposal for taking room: who goes, who moves where, and where the claimant sits."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gpuyard.engine.arrays import Floats
from gpuyard.engine.cluster import Cluster
from gpuyard.engine.demands.lines import Demand
from gpuyard.engine.demands.starting import open_trial
from gpuyard.engine.demands.workloads import Workload
from gpuyard.engine.evicting.grounds import Ground, Guarantee, is_guaranteed
from gpuyard.engine.evicting.victims import Search, Victim
from gpuyard.engine.placing.placement import place, size_of
from gpuyard.engine.placing.trial import Trial
from gpuyard.engine.sharing import protection
from gpuyard.engine.sharing.accounts import ask_of
from gpuyard.model.layouts import Layout
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS

_ATTEMPTS = 4


@dataclass(slots=True)
class Takeover:
    seated: list[Pod]
    victims: list[Victim]
    moved: list[Pod] = field(default_factory=list)
    """Victims, on the seats that they are given in exchange."""
    layouts: dict[str, Layout] = field(default_factory=dict)
    """For the nodes that must first be reshaped."""

    @property
    def loss(self) -> float:
        return sum(victim.cost for victim in self.victims)


def find_takeover(
    cluster: Cluster,
    demand: Demand,
    grounds: Sequence[Ground],
    now: float,
    without: Sequence[Pod] = (),
    heeds_budgets: bool = True,
) -> Takeover | None:
    workload = demand.workload
    could_any_go = any(len(it.slots) for it in grounds) or _may_come_free(cluster, demand, without)
    if not could_any_go or protection.refusal(cluster, workload, demand.ask[GPUS]):
        return None
    guarantee = next((ground for ground in grounds if isinstance(ground, Guarantee)), None)
    confines = guarantee.nodes() if guarantee else None
    costs = eviction_costs(cluster, workload, now)
    for _ in range(_ATTEMPTS):
        with open_trial(cluster, demand, now, without) as trial:
            trial.confine(confines)
            search = Search(cluster, trial, grounds, costs, heeds_budgets)
            if not search.make_room(demand.first):
                return None
            takeover = Takeover(trial.seated, search.victims)
            cluster.room.confines = None
            if not guarantee and (owed := guaranteed_after_all(takeover)):
                costs[[cluster.tenancies.slots[pod.uid] for pod in owed]] = np.inf
            elif homeless := _rehouse(cluster, trial, takeover, costs, guarantee):
                costs[_as_hard_to_move(cluster, homeless)] = np.inf
            else:
                return takeover
    return None


def _may_come_free(cluster: Cluster, demand: Demand, without: Sequence[Pod]) -> bool:
    """A quick test of the pods that are shutting down. Their room is mostly held already."""
    if (stopping := cluster.tenancies.stopping()) is None:
        return False
    free = cluster.room.fleet.free_milli_gpu()
    most = (free + np.bincount(stopping["row"], stopping["gpu"], len(free))).max()
    return bool(without) or all(pod.milli_gpu <= max(most, 0) for pod in demand.first)


def eviction_costs(cluster: Cluster, claimant: Workload, now: float) -> Floats:
    costs = cluster.tenancies.losses(now).copy()
    costs[[cluster.tenancies.slots[pod.uid] for pod in claimant.running]] = np.inf
    # To evict a gang for which others have just been evicted would make that vain.
    costs[cluster.tenancies.table["has_hold"].nonzero()] = np.inf
    return costs


def guaranteed_after_all(takeover: Takeover) -> list[Pod]:
    """Each victim was borrowed when it was chosen. It must still be so once all have gone."""
    return [
        pod
        for pods, ground, _ in takeover.victims
        if ground and not ground.moves and ground.could_strike_back(pods, takeover.seated)
        for pod in pods
    ]


def _rehouse(
    cluster: Cluster, trial: Trial, takeover: Takeover, costs: Floats, guarantee: Guarantee | None
) -> Victim | None:
    """Seat the victims that are owed a place. Returns one for which there is none."""
    owed = [each for each in takeover.victims if each.ground and each.ground.moves]
    for victim in sorted(owed, key=lambda each: size_of(each.pods[0]), reverse=True):
        account = cluster.room.accounts.leaf(victim.pods[0].account)
        if account.over_limit(ask_of(victim.pods)):
            return victim
        if place(trial, victim.pods):
            continue
        workload = cluster.workloads.of_pod[victim.pods[0].uid]
        demand = Demand.of(workload, victim.pods, len(victim.pods))
        if not (guarantee and is_guaranteed(account, demand)):
            return victim
        onward = Guarantee(cluster, demand, trial.now, on_behalf_of=guarantee)
        search = Search(cluster, trial, [onward], costs)
        if not search.make_room(victim.pods):
            return victim
        takeover.victims += search.victims
    takeover.moved = trial.seated[len(takeover.seated) :]
    evicted = [pod for each in takeover.victims if each.ground for pod in each.pods]
    is_too_many = owed and (
        cluster.budgets.broken_by(evicted) or not cluster.brakes.may_evict(len(evicted))
    )
    return owed[0] if is_too_many else None


def _as_hard_to_move(cluster: Cluster, victim: Victim) -> list[int]:
    tenancies = cluster.tenancies
    shape, size = victim.pods[0].shape, ask_of(victim.pods)[GPUS]
    alike = np.flatnonzero(tenancies.table["size"] >= size).tolist()
    return [
        slot for slot in alike if slot in tenancies.pods and tenancies.pods[slot].shape == shape
    ]
