"""The node autoscaler of a replay, and gpuyard's engine in that part."""

import math
from abc import ABC, abstractmethod
from itertools import chain

from msgspec.structs import replace

from gpuyard.engine import Engine
from gpuyard.model.actions import Cordon, DeleteNode, Evict, NodeAction, Resize
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.pools import group_key
from gpuyard.model.updates import (
    ObserveNodeGroup,
    PutNode,
    RemoveNode,
    SetNodeGroup,
)
from gpuyard.replay.model.history import Rental
from gpuyard.replay.model.trace import Scenario
from gpuyard.replay.simulation.devices import Devices
from gpuyard.replay.simulation.pools.cloud import Cloud

_TIME_TO_ORDER = 30.0
"""More than any node autoscaler takes to order a node and to take it into service."""


class Provisioner(ABC):
    """Launches and removes the nodes of a scenario's pools, in a simulated cloud for each group."""

    def __init__(self, engine: Engine, devices: Devices, scenario: Scenario) -> None:
        self._engine, self._devices = engine, devices
        self._clouds = {
            (key := group_key(pool.name, group.name)): Cloud(pool, group, scenario.supplies[key])
            for pool in scenario.pools
            for group in pool.groups
        }
        self._has_begun = False

    @property
    def has_pools(self) -> bool:
        return bool(self._clouds)

    @property
    def rentals(self) -> list[Rental]:
        return [rental for cloud in self._clouds.values() for rental in cloud.rentals]

    @property
    def next_arrival(self) -> float:
        return min((each.next_moment for each in self._clouds.values()), default=math.inf)

    @property
    def has_nodes_to_remove(self) -> bool:
        is_empty = self._engine.status.is_empty
        return any(
            len(cloud.live) > cloud.group.min_nodes and any(map(is_empty, cloud.live))
            for cloud in self._clouds.values()
        )

    def time_to_provide(self, pod: Pod, count: int) -> float:
        """Return the longest that it may take until the cluster, when empty, holds such pods."""
        status, clouds = self._engine.status, self._clouds.values()
        kept = (it.node("kept") for it in clouds for _ in range(it.group.min_nodes))
        nodes = chain(status.nodes.values(), kept)
        if not clouds or sum(status.copies_on(node, pod) for node in nodes) >= count:
            return 0.0
        return max(each.supply.start_time for each in clouds) + _TIME_TO_ORDER

    def advance(self, now: float) -> None:
        for cloud in self._clouds.values():
            for node in cloud.join(now) if self._has_begun else cloud.fill(now):
                self._devices.add(node)
                self._take_in(cloud, node, now)
        self._has_begun = True

    def carry_out(self, action: NodeAction, now: float) -> None:
        match action:
            case Resize(group=key, nodes=nodes):
                self._clouds[key].resize(nodes, now)
            case DeleteNode(group=key, machine=machine):
                self._devices.remove(machine)
                self._clouds[key].remove(machine, now)
                self._engine.apply(RemoveNode(machine), now)
            case _:
                node, is_closed = self._engine.status.nodes[action.node], isinstance(action, Cordon)
                self._engine.apply(
                    PutNode(replace(node, cordoned=is_closed, is_closed=is_closed)), now
                )

    def evictions(self, now: float) -> list[Evict]:
        """Return those that it makes by itself, outside the engine's plan."""
        return []

    @abstractmethod
    def after_plan(self, now: float) -> float:
        """Return when it must be called again even if nothing changes."""

    @abstractmethod
    def _take_in(self, cloud: Cloud, node: Node, now: float) -> None: ...


class ByGpuyard(Provisioner):
    """Carries out the engine's own orders, and tells it what each cloud then says."""

    def __init__(self, engine: Engine, devices: Devices, scenario: Scenario) -> None:
        super().__init__(engine, devices, scenario)
        for cloud in self._clouds.values():
            engine.apply(SetNodeGroup(cloud.pool, cloud.group), 0.0)
            engine.apply(ObserveNodeGroup(cloud.key, cloud.status()), 0.0)
        self._has_changed = False

    def carry_out(self, action: NodeAction, now: float) -> None:
        super().carry_out(action, now)
        self._has_changed = True

    def after_plan(self, now: float) -> float:
        for cloud in self._clouds.values() if self._has_changed else ():
            self._engine.apply(ObserveNodeGroup(cloud.key, cloud.status()), now)
        self._has_changed = False
        return math.inf

    def _take_in(self, cloud: Cloud, node: Node, now: float) -> None:
        self._engine.apply(ObserveNodeGroup(cloud.key, cloud.status()), now)
        self._engine.apply(PutNode(node), now)
