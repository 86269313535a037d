"""The nodes that have been in service, and from when to when."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CPU, MEMORY, PODS
from gpuyard.recording.as_resources import node_as_resources

_CONDITION_TAINT = "node.kubernetes.io/"


@dataclass(slots=True)
class NodeRecord:
    """A node, and the Unix times at which it joined and left."""

    node: Node
    joins: float
    leaves: float | None = None
    forms: list[tuple[float, Node | None]] = field(default_factory=list)
    """How it was from each time on. None is for a time in which it was gone."""
    drains: list[float] = field(default_factory=list)


class NodeHistory:
    """Keeps each node's changes, and one form for its row: the latest, with no passing taints."""

    def __init__(self) -> None:
        self.records: dict[str, NodeRecord] = {}

    def note(self, node: Node, daemons: Iterable[Pod], since: float) -> None:
        """Record a node. Its daemons' requests are taken off its allocatable."""
        node = _without_daemons(node_as_resources(node), daemons)
        form = Node(
            name=node.name,
            allocatable=node.allocatable,
            labels=node.labels,
            taints=node.taints,
            cordoned=node.cordoned or node.quarantine is not None,
            is_ready=node.is_ready,
        )
        taints = tuple(it for it in node.taints if not it.key.startswith(_CONDITION_TAINT))
        known = self.records.get(node.name)
        # The device plugin comes up some time after the kubelet.
        if known is None or (node.cards and not known.node.cards):
            row = replace(node, taints=taints)
            self.records[node.name] = NodeRecord(row, since, forms=[(since, form)])
            return
        lasting = tuple(taint for taint in known.node.taints if taint in taints)
        known.node = replace(node if node.cards >= known.node.cards else known.node, taints=lasting)
        known.leaves = None
        if form != known.forms[-1][1]:
            known.forms.append((since, form))

    def remove(self, name: str, now: float) -> None:
        if (known := self.records.get(name)) and known.leaves is None:
            known.leaves = max(now, known.joins)
            known.forms.append((known.leaves, None))


def _without_daemons(node: Node, daemons: Iterable[Pod]) -> Node:
    left = dict(node.allocatable)
    for resource, amount in (each for pod in daemons for each in pod.request.amounts):
        if resource in (CPU, MEMORY, PODS) and resource in left:
            left[resource] = max(0, left[resource] - amount)
    return replace(node, allocatable=left)
