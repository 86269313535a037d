"""The same cluster with more nodes, or fewer."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import count, cycle, islice

from msgspec.structs import replace

from gpuyard.model.nodes import Node
from gpuyard.model.selectors import HOSTNAME
from gpuyard.replay.model.trace import Scenario


def resized(scenario: Scenario, total: int, model: str | None) -> Scenario:
    """Return the scenario with this many nodes, in all or of one GPU model.

    Each kind of node keeps its share, and a larger cluster has all the nodes of a smaller one.
    """
    varied = _in_turn([it for it in scenario.nodes if model in (None, it.gpu_model)])
    removed = {node.name for node in varied[total:]}
    nodes = [node for node in scenario.nodes if node.name not in removed]
    lifetimes = {name: it for name, it in scenario.lifetimes.items() if name not in removed}
    originals = islice(cycle(varied), max(0, total - len(varied)))
    for original, name in zip(originals, _new_names(scenario.nodes), strict=False):
        nodes.append(replace(original, name=name, labels={**original.labels, HOSTNAME: name}))
        if original.name in lifetimes:
            lifetimes[name] = lifetimes[original.name]
    return replace(scenario, nodes=nodes, lifetimes=lifetimes)


def _in_turn(nodes: Sequence[Node]) -> list[Node]:
    """Order nodes so that the first few are like the whole: in hardware, and then in labels."""

    def labels(node: Node) -> Hashable:
        return frozenset(each for each in node.labels.items() if each[0] != HOSTNAME), node.taints

    kinds = _grouped(nodes, lambda node: (node.gpu_model, node.cards))
    return _interleaved([_interleaved(_grouped(kind, labels)) for kind in kinds])


def _grouped(nodes: Sequence[Node], key: Callable[[Node], Hashable]) -> list[list[Node]]:
    groups: dict[Hashable, list[Node]] = {}
    for node in nodes:
        groups.setdefault(key(node), []).append(node)
    return list(groups.values())


def _interleaved(groups: list[list[Node]]) -> list[Node]:
    """Every group has one node before any has two, so that no job loses its only kind early."""
    places = ((rank / len(group), node) for group in groups for rank, node in enumerate(group))
    return [node for _, node in sorted(places, key=lambda each: each[0])]


def _new_names(nodes: Sequence[Node]) -> Iterator[str]:
    taken = {node.name for node in nodes}
    return (name for number in count(1) if (name := f"added-{number:05}") not in taken)
