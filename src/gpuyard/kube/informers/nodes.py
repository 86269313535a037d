"""The Nodes, which reach the engine at once with their volume limits and their devices."""

import time
from collections.abc import Iterator

from gpuyard.engine import Engine
from gpuyard.kube.api.events import Events
from gpuyard.kube.api.objects import NodeObject, Object
from gpuyard.kube.api.scope import Scope
from gpuyard.kube.api.store import Store
from gpuyard.kube.informers.deleted_nodes import DeletedNodes
from gpuyard.kube.translate.devices.catalog import DeviceCatalog
from gpuyard.kube.translate.node_faults import oddity_of
from gpuyard.kube.translate.nodes import to_node
from gpuyard.kube.translate.volumes import CsiNodeObject
from gpuyard.model import updates
from gpuyard.model.nodes import PRICE, Node


class NodeStore(Store[NodeObject]):
    """Holds the Nodes by name, passes each change to the engine, and warns of a node's faults."""

    def __init__(
        self, events: Events, scope: Scope, engine: Engine, catalog: DeviceCatalog
    ) -> None:
        super().__init__()
        self._events, self._scope, self._engine, self._catalog = events, scope, engine, catalog
        self.csi_nodes = Store[CsiNodeObject]()
        self.deleted = DeletedNodes()
        self._by_provider_id: dict[str, str] = {}
        self._warnings: dict[str, list[tuple[str, str]]] = {}

    def name_of(self, name_or_provider_id: str | None) -> str | None:
        """Return the name of the node with this name or provider id, or None if there is none."""
        given = name_or_provider_id or ""
        return given if given in self else self._by_provider_id.get(given)

    def read_again(self, name: str) -> None:
        """Pass a node to the engine anew, if it exists."""
        if node := self.get(name):
            self.note(node)

    def note(self, changed: Object) -> None:
        """Pass a node to the engine after a change to it or to its CSINode has been stored."""
        name = changed.metadata.name
        warned = self._warnings.pop(name, [])
        if (node := self.get(name)) is None:
            self._by_provider_id = {k: it for k, it in self._by_provider_id.items() if it != name}
            if isinstance(changed, NodeObject):
                self.deleted.add(name, changed.spec.provider_id)
            self._engine.apply(updates.RemoveNode(name), time.time())
            return
        if node.spec.provider_id:
            self._by_provider_id[node.spec.provider_id] = name
        limits = self.csi_nodes[name].limits if name in self.csi_nodes else {}
        faults: list[str] = []
        found = to_node(node, self._scope.nodes, limits, faults, self._catalog.pools_on(name))
        self._engine.apply(updates.PutNode(found), time.time())
        self._warnings[name] = list(_warnings_about(found, faults))
        for reason, message in (each for each in self._warnings[name] if each not in warned):
            self._events.warn("Node", node.metadata, reason, message)


def _warnings_about(node: Node, faults: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the reason and the message of each Event that the node deserves."""
    if faults:
        yield "InvalidNode", f"{'; '.join(faults)}. It is taken as unlimited."
    if (price := node.labels.get(PRICE)) and node.stated_price is None:
        yield "InvalidNode", f"{PRICE}: {price!r} is not a price such as 55.04. It is ignored."
    if node.managed and (odd := oddity_of(node)):
        yield "UnknownHardware", odd
