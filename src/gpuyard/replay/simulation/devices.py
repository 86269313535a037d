"""The simulated kubelet's part: choosing the devices, and refusing what does not fit."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gpuyard.model.mig import Geometry
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD, GPU, Request
from gpuyard.simulation.devices import mig_devices, spread_devices


class Overcommitted(Exception):
    """A policy put more on a node than it has. Nothing that it reports could be trusted."""


class _Machine:
    def __init__(self, node: Node, geometries: Sequence[Geometry]) -> None:
        self.free = Counter(node.offered)
        partitioned = node.cards - node.offered.get(GPU, 0)
        self.loads = dict.fromkeys(range(partitioned, node.cards), 0)
        """The milli-GPU in use on each whole card."""
        self.partitions: dict[str, list[int]] = {}
        """The card of each free partition, by resource."""
        for each in node.hardware.partitions:
            devices = [it for it in mig_devices(geometries) if it.profile == each.profile]
            devices = devices or spread_devices(node.offered[each.resource], partitioned)
            self.partitions[each.resource] = sorted(device.card for device in devices)
        self.tagged: dict[int | None, int] = {}
        self.failed: set[int] = set()
        self.users = 0


class Devices:
    """Tracks each node's GPUs apart from the engine, to check it. A device is a card's index."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._machines: dict[str, _Machine] = {}
        for node in nodes:
            self.add(node)

    def add(self, node: Node, geometries: Sequence[Geometry] = ()) -> None:
        self._machines[node.name] = _Machine(node, geometries)

    def remove(self, node: str) -> None:
        if node in self._machines and self._machines.pop(node).users:
            raise Overcommitted(f"{node} was deleted with work on it")

    def repartition(self, node: Node, geometries: Sequence[Geometry]) -> None:
        old, new = self._machines[node.name], _Machine(node, geometries)
        if old.users:
            raise Overcommitted(f"{node.name} was repartitioned with work on its GPUs")
        for resource in (it for it in old.free if it != GPU and it not in old.partitions):
            new.free[resource] = old.free[resource]
        self._machines[node.name] = new

    @staticmethod
    def are_laid_out_alike(before: Node, node: Node) -> bool:
        """Return whether work can go on running through a change to its node."""

        def partitions(each: Node) -> dict[str, int]:
            return {it.resource: each.offered[it.resource] for it in each.hardware.partitions}

        return partitions(before) == partitions(node)

    def resize(self, before: Node, node: Node) -> None:
        """Change what a node offers. What runs on it stays, even if that is now too much."""
        machine = self._machines[node.name]
        machine.free.update(node.offered)
        machine.free.subtract(before.offered)
        for card in range(node.cards - node.offered.get(GPU, 0), node.cards):
            machine.loads.setdefault(card, 0)

    def set_failed(self, node: str, cards: Iterable[int]) -> Counter[str]:
        """Mark these cards as failed, and return the devices that the node then lacks."""
        machine = self._machines[node]
        machine.failed = set(cards)
        on_cards = {GPU: list(machine.loads), **machine.partitions}
        return Counter(it for it, own in on_cards.items() for card in own if card in machine.failed)

    def allocate(self, pod: Pod) -> tuple[int, ...]:
        """Return the cards that a pod gets, or raise Overcommitted if it does not fit."""
        assert pod.assignment is not None
        machine, request = self._machines[pod.node], pod.request
        idle = [it for it, load in machine.loads.items() if not (load or it in machine.failed)]
        if request.fraction and idle:
            machine.tagged.setdefault(pod.assignment.card, idle[0])
        shared = (
            [machine.tagged[pod.assignment.card]] if pod.assignment.card in machine.tagged else []
        )
        devices = shared if request.fraction else idle[: request.gpus]
        wanted = _whole_cards_used(request)
        for resource, count in request.partitions:
            healthy = [
                it for it in machine.partitions.get(resource, ()) if it not in machine.failed
            ]
            devices, wanted = devices + healthy[:count], wanted + count
        if len(devices) == wanted:
            _charge(machine, pod, devices, 1)
        fullest = max(machine.loads.values(), default=0)
        lacks = any(machine.free[resource] < 0 for resource, amount in request.amounts if amount)
        if len(devices) < wanted or fullest > CARD or lacks:
            raise Overcommitted(f"{pod.name} does not fit on {pod.node}")
        return tuple(devices)

    def release(self, pod: Pod, devices: tuple[int, ...]) -> None:
        assert pod.assignment is not None
        _charge(machine := self._machines[pod.node], pod, devices, -1)
        if pod.request.fraction and not machine.loads[devices[0]]:
            del machine.tagged[pod.assignment.card]


def _whole_cards_used(request: Request) -> int:
    return 1 if request.fraction else request.gpus


def _charge(machine: _Machine, pod: Pod, devices: Sequence[int], sign: int) -> None:
    request, cards = pod.request, iter(devices)
    if devices:
        machine.users += sign
    for resource, amount in request.amounts:
        machine.free[resource] -= sign * amount
    for _ in range(_whole_cards_used(request)):
        machine.loads[next(cards)] += sign * (request.fraction or CARD)
    for resource, count in request.partitions:
        free = machine.partitions[resource]
        for _ in range(count):
            (free.remove if sign > 0 else free.append)(next(cards))
