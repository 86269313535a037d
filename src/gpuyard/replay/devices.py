"""The simulated kubelet's part: choosing the devices, and refusing what does not fit."""

from collections import Counter
from collections.abc import Iterable

from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD, GPU


class Overcommitted(Exception):
    """A policy put more on a node than it has. Nothing that it reports could be trusted."""


class Devices:
    """It keeps its own books, so that they check the engine's."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._free: dict[str, Counter[str]] = {}
        self._loads: dict[str, list[int]] = {}
        self._device_of_card: dict[tuple[str, int | None], int] = {}
        for node in nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        self._free[node.name] = Counter(node.allocatable)
        self._loads[node.name] = [0] * node.allocatable[GPU]

    def remove(self, node: str) -> None:
        self._free.pop(node, None)
        if any(self._loads.pop(node, ())):
            raise Overcommitted(f"{node} was given back with work on it")

    def take(self, pod: Pod) -> tuple[int, ...]:
        assert pod.seat is not None
        request, card = pod.shape.request, (pod.seat.node, pod.seat.card)
        idle = [index for index, load in enumerate(self._loads[pod.seat.node]) if not load]
        if request.fraction and idle:
            self._device_of_card.setdefault(card, idle[0])
        shared = [self._device_of_card[card]] if card in self._device_of_card else []
        devices = tuple(shared if request.fraction else idle[: request.gpus])
        self._charge(pod, devices, 1)
        has_its_gpus = len(devices) == (request.gpus or bool(request.fraction))
        fullest = max(self._loads[pod.seat.node], default=0)
        if not has_its_gpus or fullest > CARD or min(self._free[pod.seat.node].values()) < 0:
            raise Overcommitted(f"{pod.name} does not fit on {pod.seat.node}")
        return devices

    def give_back(self, pod: Pod, devices: tuple[int, ...]) -> None:
        assert pod.seat is not None
        self._charge(pod, devices, -1)
        if pod.shape.request.fraction and not self._loads[pod.seat.node][devices[0]]:
            del self._device_of_card[pod.seat.node, pod.seat.card]

    def _charge(self, pod: Pod, devices: tuple[int, ...], sign: int) -> None:
        assert pod.seat is not None
        request = pod.shape.request
        for resource, amount in request.amounts:
            self._free[pod.seat.node][resource] -= sign * amount
        for device in devices:
            self._loads[pod.seat.node][device] += sign * (request.fraction or CARD)
