"""A model of how Karpenter empties a node whose pods fit on the others."""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from gpuyard.engine import Engine
from gpuyard.model.actions import Evict
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.resources import CARD, GPU
from gpuyard.model.updates import PutNode
from gpuyard.replay.simulation.pools.cloud import Cloud

VALIDATES_AFTER = 15.0


class Underutilized:
    """Drains one node at a time, as a careful operator has set things up.

    Jobs have `do-not-disrupt`, and each service has a budget of one unavailable replica.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._status = engine, engine.status
        self.draining: str | None = None
        self._candidates: dict[str, tuple[set[str], float]] = {}
        """The pods of each node that could go, and since when it has had just those."""

    def evictions(self, clouds: Iterable[Cloud], now: float) -> list[Evict]:
        if self.draining not in self._status.nodes:
            self.draining = self._choose(clouds, now)
        for pod in self._pods_on(self.draining) if self.draining else ():
            if pod.phase is Phase.ACTIVE and self._is_whole(pod.service):
                return [Evict((pod,), "Underutilized", "Its node is underutilized.")]
        return []

    def _choose(self, clouds: Iterable[Cloud], now: float) -> str | None:
        before, self._candidates, due = self._candidates, {}, []
        for cloud in clouds:
            may_shrink = cloud.pool.consolidates and len(cloud.live) > cloud.group.min_nodes
            for name in filter(self._fits_elsewhere, cloud.live if may_shrink else ()):
                uids = {pod.uid for pod in self._pods_on(name)}
                had, since = before.get(name, (None, math.inf))
                self._candidates[name] = uids, (since := since if had == uids else now)
                if now >= since + cloud.pool.consolidate_after + VALIDATES_AFTER:
                    due.append((len(uids), name))
        if not due:
            return None
        node = self._status.nodes[min(due)[1]]
        self._engine.apply(PutNode(replace(node, cordoned=True)), now)
        return node.name

    def _pods_on(self, node: str) -> list[Pod]:
        return [pod for pod in self._status.pods_on(node) if not pod.is_daemon]

    def _fits_elsewhere(self, node: str) -> bool:
        pods = self._pods_on(node) if node in self._status.nodes else []
        if not pods or not all(pod.service for pod in pods):
            return False
        free = self._status.free(GPU)
        for pod in sorted(pods, key=lambda each: each.size, reverse=True):
            cards = math.ceil(pod.milli_gpu / CARD)
            suitable = (each.name for each in self._status.nodes_large_enough(pod))
            roomy = [it for it in suitable if it != node and free.get(it, 0) >= cards]
            if not roomy:
                return False
            free[min(roomy, key=free.__getitem__)] -= cards
        return True

    def _is_whole(self, service: str | None) -> bool:
        replicas = (pod for pod in self._status.pods.values() if pod.service == service)
        return all(pod.ready_since is not None for pod in replicas)
