"""The Nodes, which reach the engine at once with their volume limits and their devices."""

import asyncio
import time
from collections.abc import Callable, Iterator

from cachetools import TTLCache
from msgspec.structs import replace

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

# It outlasts a watch that lags, and a node that lives on without its provider waits no longer.
_GONE_FOR, _MOST_GONE = 60.0, 10_000


class NodeStore(Store[NodeObject]):
    """Holds the Nodes by name, passes each change to the engine, and warns of a node's faults."""

    def __init__(
        self,
        events: Events,
        scope: Scope,
        engine: Engine,
        catalog: DeviceCatalog,
        notify: Callable[[], object],
    ) -> None:
        """`notify` is called after a change that no watch has reported."""
        super().__init__()
        self._notify = notify
        self._events, self._scope, self._engine, self._catalog = events, scope, engine, catalog
        self.csi_nodes = Store[CsiNodeObject]()
        self.deleted = DeletedNodes()
        self._by_provider_id: dict[str, str] = {}
        self._machines_gone = TTLCache[str, float](_MOST_GONE, _GONE_FOR, time.monotonic)
        """When each was found gone, by the name or provider id of its node."""
        self._warnings: dict[str, list[tuple[str, str]]] = {}

    def name_of(self, name_or_provider_id: str | None) -> str | None:
        """Return the name of the node with this name or provider id, or None if there is none."""
        given = name_or_provider_id or ""
        return given if given in self else self._by_provider_id.get(given)

    def read_again(self, name: str) -> None:
        """Pass a node to the engine anew, if it exists."""
        if node := self.get(name):
            self.note(node)

    def note_machine_gone(self, name_or_provider_id: str) -> None:
        """Have a node count as cordoned, since the watch may have yet to show it come or go."""

        def read_again() -> None:
            self.read_again(self.name_of(name_or_provider_id) or "")
            self._notify()

        self._machines_gone[name_or_provider_id] = time.time()
        read_again()
        asyncio.get_running_loop().call_later(_GONE_FOR + 1, read_again)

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
        gone_at = self._machines_gone.get(name) or self._machines_gone.get(node.spec.provider_id)
        if gone_at and (node.metadata.created or 0.0) <= gone_at:  # A newer one reuses the name.
            found = replace(found, cordoned=True)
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
