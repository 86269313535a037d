"""All that the engine knows, kept up to date one change at a time."""

from collections.abc import Hashable, Iterable

from gpuyard.engine.lines import Line, Lines
from gpuyard.engine.room import Room
from gpuyard.engine.workloads import Workload, Workloads
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.selectors import Labels
from gpuyard.model.volumes import Claim


class Cluster:
    def __init__(self) -> None:
        self.room = Room()
        self.pods: dict[str, Pod] = {}
        self.workloads = Workloads()
        self.lines = Lines(self.room.census)
        self.waiting: dict[str, Workload] = {}
        self.short: dict[str, Workload] = {}
        """The gangs that run with pods missing."""
        self._reliefs = 0
        self._arrivals = 0

    def put_node(self, node: Node) -> None:
        if self.room.fleet.node(node.name) != node:
            self.room.fleet.set_node(node.name, node)
            self._reliefs += 1

    def remove_node(self, name: str) -> None:
        self.room.fleet.set_node(name, None)
        self._reliefs += 1

    def set_namespace(self, name: str, labels: Labels | None) -> None:
        self.room.census.set_namespace(name, labels)
        self._reliefs += 1

    def set_claim(self, name: str, claim: Claim | None) -> None:
        if self.room.storage.claims.get(name) != claim:
            self.room.storage.set_claim(name, claim)
            self._reliefs += 1

    def put_pod(self, pod: Pod, now: float) -> None:
        old = self.pods.get(pod.uid)
        if old == pod:
            return
        if old is None and pod.managed:
            self.room.packer.observe(pod.shape)
        if old and old.holds_room:
            self.room.vacate(old)
            self._reliefs += _footprint(old) != _footprint(pod)
        if pod.holds_room:
            self.room.occupy(pod)
        self._register(pod, now)

    def remove_pod(self, uid: str, now: float) -> None:
        if (old := self.pods.pop(uid, None)) and old.holds_room:
            self.room.vacate(old)
            self._reliefs += 1
        self.workloads.remove(uid, now)

    def adopt(self, seated: Iterable[Pod], now: float) -> None:
        """Take note of the pods that a trial has left in the room."""
        for pod in seated:
            self._register(pod, now)

    def catch_up(self, now: float) -> list[Line]:
        """Work out what the changes so far mean for those who wait. Returns the lines joined."""
        joined = []
        for workload in self.workloads.refreshed(now):
            joined += self.lines.refile(workload)
            _list_if(self.waiting, workload, bool(workload.waiting))
            _list_if(self.short, workload, workload.short_since is not None)
        return joined

    def outlook(self, line: Line) -> Hashable:
        """A value that stays the same for as long as nothing could have helped the line."""
        return self._reliefs, self._arrivals if line.needs_peers else 0

    def _register(self, pod: Pod, now: float) -> None:
        self.pods[pod.uid] = pod
        self._arrivals += pod.holds_room
        if self.room.census.learn_keys(pod):
            for workload in self.waiting.values():
                self.workloads.touch(workload)
        if pod.managed:
            self.workloads.put(pod, now)


def _footprint(pod: Pod) -> object:
    return pod.seat, pod.shape, pod.labels, pod.claims, pod.phase


def _list_if(listed: dict[str, Workload], workload: Workload, belongs: bool) -> None:
    if belongs:
        listed[workload.key] = workload
    else:
        listed.pop(workload.key, None)
