"""The baseline of one line for all, in which nobody passes."""

from gpuyard.engine import explain
from gpuyard.engine.cluster import Cluster
from gpuyard.engine.lines import Line
from gpuyard.engine.plan import start
from gpuyard.engine.room import Room
from gpuyard.model.actions import Action, Plan
from gpuyard.model.pods import Shape
from gpuyard.model.reasons import Behind, Reason
from gpuyard.replay.trace import Scenario


class Fifo:
    """It packs as gpuyard does, so that a comparison shows what the order alone is worth."""

    def __init__(self, cluster: Cluster, scenario: Scenario) -> None:
        self._cluster = cluster
        self._empty = Room()
        for node in scenario.nodes:
            self._empty.fleet.set_node(node.name, node)
        self._capacity: dict[Shape, int] = {}

    def plan(self, now: float) -> Plan:
        cluster = self._cluster
        actions: list[Action] = []
        cluster.catch_up(now)
        while (line := self._first()) and line.failed_at != cluster.outlook(line):
            if started := start(cluster, line.head, now):
                actions.append(started)
                cluster.catch_up(now)
            else:
                line.failed_at = cluster.outlook(line)
        return Plan(actions)

    def waits(self, now: float) -> dict[str, Reason]:
        reasons = explain.waits(self._cluster, now)
        if first := self._first():
            behind = Behind(first.head.pods[0].name)
            demands = (each for line in self._open_lines() for each in line.demands)
            reasons |= {p.uid: behind for d in demands if d is not first.head for p in d.pods}
        return reasons

    def _first(self) -> Line | None:
        return min(self._open_lines(), key=lambda line: line.head.turn, default=None)

    def _open_lines(self) -> list[Line]:
        """A job that even the empty cluster cannot hold would stop the line for ever."""
        return [line for line in self._cluster.lines if self._could_ever_fit(line)]

    def _could_ever_fit(self, line: Line) -> bool:
        pod = line.head.pods[0]
        if pod.shape not in self._capacity:
            copies = self._empty.fleet.copies(pod.shape.request) * self._empty.permitted(pod)
            self._capacity[pod.shape] = sum(copies.tolist())
        return self._capacity[pod.shape] >= line.head.count
