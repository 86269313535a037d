"""A guarantee's last resort, against work that blocks more GPUs than its own guarantee covers."""

import math
from collections.abc import Iterator

import numpy as np

from gpuyard.engine import tuning
from gpuyard.engine.arrays import Mask
from gpuyard.engine.evicting.grounds import Guarantee
from gpuyard.engine.evicting.table import Table
from gpuyard.engine.sharing.accounts import Account
from gpuyard.engine.sharing.appetite import locked_gpus
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS
from gpuyard.model.resources import CARD, CPU, GPU, MEMORY, is_slice


class Obstruction(Guarantee):
    """It takes work that is inside its guarantee by the count of its GPUs alone.

    Such work strands GPUs by taking the rest of their node, repels the claimant by anti-affinity,
    or lies scattered over more nodes than its guarantee fills. A claimant that does the like has
    no such right, so no two workloads can use it on each other in turn.
    """

    words = (
        "which is inside its guarantee, while this pod's queue keeps others from more GPUs than "
        "its own guarantee covers"
    )

    def __init__(self, guarantee: Guarantee) -> None:
        super().__init__(guarantee.cluster, guarantee.demand, guarantee.now)
        self._fleet, pods = self.cluster.room.fleet, self.demand.first
        self._samples = list({pod.shape: pod for pod in pods}.values())
        self._is_modest = bool(self.demand.ask[GPUS]) and not any(map(_is_demanding, self._samples))
        has_waited = self.now - self.demand.workload.waiting_since >= tuning.LARGE_PATIENCE
        self._scattered = set(self._scattered_queues()) if has_waited and self._is_modest else set()

    def _scope(self) -> Table:
        tenants = self.cluster.tenancies.table
        return tenants if self._is_modest else tenants.at(np.arange(0))

    def candidates(self, tenants: Table) -> Mask:
        rows, gpu = tenants["row"], tenants["gpu"]
        suspects = locked_gpus(self._fleet, rows, gpu, tenants[CPU], tenants[MEMORY]) > gpu
        suspects |= self._suspect_nodes()[rows]
        suspects |= self._of_queues(tenants, self._scattered.__contains__)
        mask: Mask = tenants["is_evictable"] & ~self._is_own(tenants) & suspects
        return mask

    def _is_borrowed(self, pod: Pod) -> bool:
        node = self._fleet.node(pod.node)
        if node is None or any(_stranded_by(each, node) for each in self._samples):
            return False
        account = self._account_of(pod)
        stranded = _stranded_by(pod, node, excused=account)
        is_lesser = stranded or pod.milli_gpu < self._samples[0].milli_gpu or pod.request.sliced
        if is_lesser and account in self._scattered:
            return True
        repelled = self._repelled_gpus(pod)
        return bool(stranded or repelled) and all(
            each.used[GPUS] + max(stranded, repelled, each.stranded if stranded else 0)
            >= each.guarantee.get(GPUS, 0) + CARD
            for each in self._apart(pod)
        )

    def _suspect_nodes(self) -> Mask:
        """Return those with a pod that repels the claimant, or that lack a rarer resource."""
        nodes = np.zeros(len(self._fleet), np.bool_)
        for pod in self._samples:
            for *_, holders in self.cluster.room.census.terms_against(pod):
                nodes |= holders > 0
            for resource, amount in pod.request.amounts:
                if resource not in (GPU, CPU, MEMORY) and not is_slice(resource):
                    nodes |= self._fleet.free[resource] < amount
        return nodes

    def _repelled_gpus(self, pod: Pod) -> int:
        """Return the milli-GPU, beyond its own, from which its anti-affinity keeps the claimant."""
        census, fleet = self.cluster.room.census, self._fleet
        cards = (
            census.near(term.topology, fleet.cards)[fleet.rows[pod.node]]
            for term in pod.shape.rules.anti_affinity
            if any(census.includes(term.peers, each) for each in self._samples)
        )
        return max(0, CARD * int(max(cards, default=0)) - pod.milli_gpu)

    def _scattered_queues(self) -> Iterator[Account]:
        for account in self.cluster.room.accounts.leaves.values():
            own = self.cluster.tenancies.of_account(account)
            cards = self._fleet.cards[np.unique(own["row"][own["gpu"] > 0])]
            guarantee = max(each.guarantee.get(GPUS, 0) for each in account.path)
            if len(cards) and len(cards) > math.ceil(guarantee / CARD / max(cards.min(), 1)):
                yield account


def _is_demanding(pod: Pod) -> bool:
    """Whether it picks its nodes by name, or keeps other namespaces' pods away."""
    rules = pod.shape.rules
    peers = (term.peers for term in rules.anti_affinity)
    repels = any(
        it.namespace_selector is not None or it.namespaces - {pod.namespace} for it in peers
    )
    return repels or any(clause.names_nodes for clause in rules.nodes)


def _stranded_by(pod: Pod, node: Node, excused: Account | None = None) -> int:
    """Return the milli-GPU that a pod strands there, by resources not guaranteed to `excused`."""
    parts = (
        amount / node.offered[resource]
        for resource, amount in pod.request.amounts
        if node.offered.get(resource) and resource != GPU and not is_slice(resource)
        if not (excused and resource in excused.guarantee)
    )
    stranded = int(min(max(parts, default=0), 1) * node.cards * CARD) - pod.milli_gpu
    is_greedy = stranded >= CARD and stranded > (tuning.APPETITE - 1) * pod.milli_gpu
    return stranded if is_greedy else 0
