"""One group's machines, from launch to release."""

import math

from msgspec.structs import replace

from gpuyard.model.nodes import Node
from gpuyard.model.pools import Machine, NodeGroup, NodeGroupStatus, Pool, group_key
from gpuyard.model.readings import Problem
from gpuyard.model.selectors import HOSTNAME
from gpuyard.replay.model.history import Rental
from gpuyard.replay.model.trace import Supply


class Cloud:
    """A simulated provider of one node group, which launches machines unless out of stock."""

    def __init__(self, pool: Pool, group: NodeGroup, supply: Supply) -> None:
        self.pool, self.group, self.key = pool, group, group_key(pool.name, group.name)
        self.supply = supply
        self.rentals: list[Rental] = []
        self.live: dict[str, Rental] = {}
        self._wanted = 0

    @property
    def next_moment(self) -> float:
        booting = (each.launched for each in self.live.values() if each.joined is None)
        return min(booting, default=math.inf) + self.supply.start_time

    def resize(self, nodes: int, now: float) -> None:
        self._wanted = nodes
        limits = (it.nodes for it in self.supply.stock_outs if it.since <= now < it.until)
        for _ in range(min([nodes, *limits]) - len(self.live)):
            name = f"{self.pool.name}-{self.group.name}-{len(self.rentals) + 1}"
            self.live[name] = Rental(name, self.pool.name, self.group, now)
            self.rentals.append(self.live[name])

    def fill(self, now: float) -> list[Node]:
        """Return the group's `minNodes`, which a cluster has before any work comes."""
        self.resize(self.group.min_nodes, now)
        for rental in self.live.values():
            rental.joined = now
        return list(map(self.node, self.live))

    def remove(self, machine: str, now: float) -> None:
        self.live.pop(machine).released = now
        self._wanted -= 1

    def join(self, now: float) -> list[Node]:
        """Return the nodes that have just become ready."""
        start_time, booting = self.supply.start_time, self.live.values()
        due = [it for it in booting if it.joined is None and it.launched + start_time <= now]
        for rental in due:
            rental.joined = now
        return [self.node(each.node) for each in due]

    def node(self, name: str) -> Node:
        template = self.group.template
        assert template is not None
        return replace(template, name=name, labels={**template.labels, HOSTNAME: name})

    def status(self) -> NodeGroupStatus:
        machines = tuple(
            Machine(name=name, created=it.launched, node=None if it.joined is None else name)
            for name, it in self.live.items()
        )
        is_short = self._wanted > len(machines)
        failure = Problem("OutOfStock", "The scenario has a stock-out.") if is_short else None
        return NodeGroupStatus(wanted=self._wanted, machines=machines, failure=failure)
