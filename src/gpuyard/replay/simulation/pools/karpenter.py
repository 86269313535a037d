"""A model of Karpenter. It sees Pending pods, and no queue, limit or gang."""

import math
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from gpuyard.engine import ClusterStatus, Engine
from gpuyard.model.actions import DeleteNode, Evict
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD, GPU
from gpuyard.model.updates import (
    PutNode,
)
from gpuyard.replay.model.trace import Scenario
from gpuyard.replay.simulation.devices import Devices
from gpuyard.replay.simulation.pools.cloud import Cloud
from gpuyard.replay.simulation.pools.provisioners import Provisioner
from gpuyard.replay.simulation.pools.underutilized import VALIDATES_AFTER, Underutilized

_BATCH_AFTER = 1.0
_UNAVAILABLE_FOR = 180.0


class _Bin:
    """A node that is on its way, or that may be asked for."""

    def __init__(self, cloud: Cloud, status: ClusterStatus) -> None:
        self._status = status
        self.cloud, self._node = cloud, cloud.node("new")
        self._free = Counter(self._node.allocatable)
        self._free[GPU] *= CARD

    def holds(self, pod: Pod) -> bool:
        is_spot_for_it = pod.disruption.takes_spot or not self.cloud.group.is_spot
        fits = all(self._free[key] >= amount for key, amount in _amounts(pod).items())
        return is_spot_for_it and fits and self._status.copies_on(self._node, pod) > 0

    def add(self, pod: Pod) -> None:
        self._free.subtract(_amounts(pod))


def _amounts(pod: Pod) -> dict[str, int]:
    return dict(pod.requirements.request.amounts) | {GPU: pod.requirements.request.milli_gpu}


class Karpenter(Provisioner):
    """Launches nodes for the pods that do not fit, in batches, and consolidates nodes."""

    def __init__(self, engine: Engine, devices: Devices, scenario: Scenario) -> None:
        super().__init__(engine, devices, scenario)
        self._empty_since: dict[str, float] = {}
        self._unavailable_until = dict.fromkeys(self._clouds, -math.inf)
        self._batch_at = math.inf
        self._underutilized = Underutilized(engine)

    def evictions(self, now: float) -> list[Evict]:
        return self._underutilized.evictions(self._clouds.values(), now)

    def after_plan(self, now: float) -> float:
        if not self._clouds:
            return math.inf
        for cloud in self._clouds.values():
            if len(cloud.live) < cloud.group.min_nodes and self._can_launch(cloud, now):
                self._launch(cloud, cloud.group.min_nodes - len(cloud.live), now)
        if self._batch_at <= now:
            self._batch_at = math.inf
            self._provision(now)
        elif any(self._open_to(queue, now) for queue in self._engine.status.pending_queues()):
            self._batch_at = min(self._batch_at, now + _BATCH_AFTER)
        times = [self._batch_at, *self._unavailable_until.values(), *self._consolidate(now)]
        return min((each for each in times if each > now), default=math.inf)

    def _take_in(self, cloud: Cloud, node: Node, now: float) -> None:
        """A pool is kept for its queues, and spot for preemptible work, as taints would do it."""
        marks = {"reserved_for": cloud.pool.queues, "is_spot": cloud.group.is_spot}
        self._engine.apply(PutNode(replace(node, group=cloud.key, **marks)), now)

    def _can_launch(self, cloud: Cloud, now: float) -> bool:
        return len(cloud.live) < cloud.group.max_nodes and self._unavailable_until[cloud.key] <= now

    def _open_to(self, queue: str, now: float) -> list[Cloud]:
        possible = (each for each in self._clouds.values() if self._can_launch(each, now))
        return [each for each in possible if self._admits(each, queue)]

    def _admits(self, cloud: Cloud, queue: str) -> bool:
        return not cloud.pool.queues or not {*cloud.pool.queues}.isdisjoint(
            self._engine.status.pool_names_of(queue)
        )

    def _provision(self, now: float) -> None:
        """Pack first fit, the largest first: on present nodes, on those coming, and on new ones."""
        clouds = self._clouds.values()
        coming = [
            self._bin(it) for it in clouds for each in it.live.values() if each.joined is None
        ]
        left = []
        for pod in self._unplaceable(now):
            fitting = (
                it for it in coming if self._admits(it.cloud, pod.leaf_queue) and it.holds(pod)
            )
            if found := next(fitting, None):
                found.add(pod)
            else:
                left.append(pod)
        while left := [pod for pod in left if self._bins_for(pod, now)]:
            left = self._claim(left, now)

    def _unplaceable(self, now: float) -> list[Pod]:
        status = self._engine.status
        queues = {queue for queue in status.pending_queues() if self._open_to(queue, now)}
        pods = [pod for pod in status.pending_pods() if pod.leaf_queue in queues]
        return self._engine.simulate_each(sorted(pods, key=lambda pod: pod.size, reverse=True), now)

    def _bin(self, cloud: Cloud) -> _Bin:
        return _Bin(cloud, self._engine.status)

    def _bins_for(self, pod: Pod, now: float) -> list[_Bin]:
        return [it for it in map(self._bin, self._open_to(pod.leaf_queue, now)) if it.holds(pod)]

    def _claim(self, pods: list[Pod], now: float) -> list[Pod]:
        """Pack one node as full as any type allows, launch the cheapest, and return the rest."""
        types, left = self._bins_for(pods[0], now), []
        for pod in pods:
            holding = [
                it for it in types if self._admits(it.cloud, pod.leaf_queue) and it.holds(pod)
            ]
            for each in holding:
                each.add(pod)
            types = holding or types
            if not holding:
                left.append(pod)
        cloud = min((each.cloud for each in types), key=lambda it: it.group.price)
        return left if self._launch(cloud, 1, now) else pods

    def _launch(self, cloud: Cloud, count: int, now: float) -> bool:
        cloud.resize(wanted := len(cloud.live) + count, now)
        if len(cloud.live) < wanted:
            cloud.resize(len(cloud.live), now)
            self._unavailable_until[cloud.key] = now + _UNAVAILABLE_FOR
        return len(cloud.live) == wanted

    def _consolidate(self, now: float) -> Iterator[float]:
        """Remove the nodes that have been empty for long enough, and yield when each is due."""
        for cloud in self._clouds.values():
            for name, rental in list(cloud.live.items()):
                if rental.joined is None or not self._engine.status.is_empty(name):
                    self._empty_since.pop(name, None)
                    continue
                since = self._empty_since.setdefault(name, now)
                is_drained = name == self._underutilized.draining
                due = (
                    since if is_drained else since + cloud.pool.consolidate_after + VALIDATES_AFTER
                )
                yield due
                if due <= now and len(cloud.live) > cloud.group.min_nodes:
                    self.carry_out(DeleteNode(cloud.key, name, name, ""), now)
