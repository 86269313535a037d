"""The GPU Operator's part in a replay: GPUs come and go, are repartitioned, fail and recover."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count

from msgspec.structs import replace

from gpuyard.engine import Engine
from gpuyard.model.actions import HardwareAction, Repartition
from gpuyard.model.health import xid_fault
from gpuyard.model.layouts import Layout, Stage
from gpuyard.model.nodes import Node
from gpuyard.model.repartitioning import as_repartitioned
from gpuyard.model.resources import GPU, PART
from gpuyard.model.updates import (
    PutNode,
    RemoveNode,
    SetSharings,
)
from gpuyard.replay.model.changes import Drain, NodeChange
from gpuyard.replay.model.trace import NodeLifetime, Scenario
from gpuyard.replay.simulation.devices import Devices

_FALLEN_OFF_THE_BUS = 79


class Operator:
    """Shows the engine each node as its lifetime, its layout and its failed cards make it."""

    def __init__(
        self,
        engine: Engine,
        devices: Devices,
        scenario: Scenario,
        kill: Callable[[str, int | None, float], None],
        drain: Callable[[str, float], None],
    ) -> None:
        """`kill` ends whatever runs on one card of a node, or with None on all of it."""
        self._engine, self._devices, self._kill = engine, devices, kill
        self._repartition_time = scenario.reshape_time
        self._failed: dict[str, Counter[int]] = defaultdict(Counter)
        self._sound = {node.name: node for node in scenario.nodes}
        self._events: list[tuple[float, int, Callable[[float], None]]] = []
        self._serials, self._lifetimes = count(), scenario.lifetimes
        self._reshaped: set[str] = set()
        """The nodes that this replay has repartitioned, whose recorded layouts no longer apply."""
        self.repartitions = 0
        engine.apply(SetSharings(scenario.sharings), 0.0)
        for node in scenario.nodes:
            lifetime = scenario.lifetimes.get(node.name, NodeLifetime())
            if lifetime.joins == -math.inf:
                engine.apply(PutNode(node), 0.0)
            else:
                self._at(lifetime.joins, partial(self._join, node.name))
            self._at(lifetime.leaves, partial(self._leave, node.name))
        for each in scenario.failures:
            self._at(each.since, partial(self._set_health, each.node, each.gpu, 1))
            self._at(each.until, partial(self._set_health, each.node, each.gpu, -1))
        for change in scenario.changes:
            if isinstance(change, NodeChange) and change.name in self._sound:
                self._at(change.at, partial(self._change, change.name, change.node))
            elif isinstance(change, Drain):
                self._at(change.at, partial(drain, change.name))

    @property
    def next_moment(self) -> float:
        return self._events[0][0] if self._events else math.inf

    def advance(self, now: float) -> None:
        while self.next_moment <= now:
            heapq.heappop(self._events)[2](now)

    def carry_out(self, action: HardwareAction, now: float) -> None:
        if isinstance(action, Repartition) and action.repartition.stage is Stage.ASKED:
            self.repartitions += 1
            self._reshaped.add(action.node)
            finish = partial(self._repartition, action.node, action.repartition.layout)
            self._at(now + self._repartition_time, finish)

    def _at(self, moment: float, event: Callable[[float], None]) -> None:
        if moment < math.inf:
            heapq.heappush(self._events, (moment, next(self._serials), event))

    def _join(self, name: str, now: float) -> None:
        self._show(name, now)

    def _leave(self, name: str, now: float) -> None:
        self._kill(name, None, now)
        self._engine.apply(RemoveNode(name), now)

    def _change(self, name: str, node: Node | None, now: float) -> None:
        if node is None:
            self._leave(name, now)
            return
        before = self._sound[name]
        if name in self._reshaped:
            node = replace(node, labels=before.labels, allocatable=before.allocatable)
        if self._devices.are_laid_out_alike(before, node):
            self._devices.resize(before, node)
        else:
            self._kill(name, None, now)
            self._devices.add(node)
        self._sound[name] = node
        lifetime = self._lifetimes.get(name, NodeLifetime())
        if lifetime.joins <= now < lifetime.leaves:
            self._show(name, now)

    def _repartition(self, name: str, layout: Layout, now: float) -> None:
        if name in self._engine.status.nodes:
            before = self._sound.get(name, self._engine.status.nodes[name])
            self._sound[name] = as_repartitioned(before, layout)
            self._devices.repartition(self._sound[name], layout.geometries)
            self._show(name, now)

    def _set_health(self, name: str, card: int, change: int, now: float) -> None:
        self._failed[name][card] += change
        if name in self._engine.status.nodes:
            self._kill(name, card, now)
            self._show(name, now)

    def _show(self, name: str, now: float) -> None:
        """The device plugin withdraws a failed card, and a health checker reports it."""
        node, failed = self._sound[name], +self._failed[name]
        allocatable = dict(node.allocatable)
        for resource, lacking in self._devices.set_failed(name, failed).items():
            allocatable[GPU if resource == PART else resource] -= lacking
        faults = tuple(xid_fault(_FALLEN_OFF_THE_BUS, f"GPU {card}") for card in failed)
        self._engine.apply(PutNode(replace(node, allocatable=allocatable, faults=faults)), now)
