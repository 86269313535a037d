"""Groups that no pool names any more: calling off their orders, and naming the nodes that stay."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NoReturn

from gpuyard.backoff import exponential_delay
from gpuyard.kube.api.events import Events
from gpuyard.kube.api.objects import Metadata
from gpuyard.kube.api.resources.gpu_pool import POOLS, PoolObject
from gpuyard.kube.client.listing import list_objects
from gpuyard.kube.client.rest import TIME_TO_LAND, Api, RequestFailed
from gpuyard.kube.client.tasks import wait_at_most
from gpuyard.kube.executors.audit.audit import Audit
from gpuyard.kube.executors.node_groups.ledger import Entry, PoolLedger
from gpuyard.kube.executors.node_groups.reconciler import TIME_TO_ANSWER, NodeGroupReconciler
from gpuyard.kube.executors.node_groups.removals import OrderedProvider, Removals
from gpuyard.kube.executors.providers.provider import GroupNotFound, ManagedElsewhere, ProviderError
from gpuyard.kube.executors.providers.sources import provider_of, source_of
from gpuyard.kube.informers.informers import Informers
from gpuyard.model import updates
from gpuyard.model.pools import ORPHANS, NodeGroupStatus, Pool

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE, _AT_REST = 1.0, 30.0, 300.0
# One group whose provider never answers must not keep the nodes of all others cordoned.
_TIME_TO_SETTLE = 900.0


def is_named(entry: Entry, pools: Iterable[PoolObject]) -> bool:
    """Return whether any pool names the entry's machines, even in a group that has a fault."""
    named = (source_of(it.metadata.name, group) for it in pools for group in it.spec.groups)
    return entry.source in named


class Orphans:
    """Calls off the orders of groups that are in the ledger but in no pool.

    Their nodes are left running, with a warning.
    """

    def __init__(
        self,
        api: Api,
        informers: Informers,
        events: Events,
        audit: Audit,
        ledger: PoolLedger,
        removals: defaultdict[str, Removals],
    ) -> None:
        self._api, self._informers, self._events = api, informers, events
        self._audit, self._ledger, self._removals = audit, ledger, removals
        self.due, self.first_sweep = asyncio.Event(), asyncio.Event()
        self._statuses: dict[str, NodeGroupStatus] = {}
        """The latest of each group that has yet to settle. The engine has them too."""
        self._settled_since: dict[str, float] = {}
        self._settled_by = math.inf
        self._warnings: dict[str, str] = {}

    @property
    def have_settled(self) -> bool:
        """Return whether such groups' orders and removals are over, or have had their time."""
        return time.monotonic() >= self._settled_by

    def add(self, entry: Entry, status: NodeGroupStatus) -> None:
        """Keep a group in the engine, so that its leaving machines get no work until they go."""
        self._statuses[entry.id] = status
        self._tell_engine()

    def note_pools_changed(self) -> None:
        self._settled_by = time.monotonic() + _TIME_TO_SETTLE
        self.due.set()

    async def call_off_forever(self) -> NoReturn:
        retries, failing_since = 0, math.inf
        self.note_pools_changed()
        while True:
            self.due.clear()
            new_nodes = self._informers.engine.status.unidentified_nodes
            seen = [name for name, awaited in new_nodes.items() if ORPHANS in awaited]
            old = self._statuses.copy()  # A look that succeeds replaces its group's status.
            try:
                is_done = await self._sweep()
            except RequestFailed as error:
                log.debug("Cannot look for groups that have left their pools: %s", error)
                is_done = not error.may_pass
            has_failed = any(self._statuses.get(key) is status for key, status in old.items())
            failing_since = min(failing_since, time.monotonic()) if has_failed else math.inf
            is_awaited = has_failed and time.monotonic() < failing_since + TIME_TO_ANSWER
            self._tell_engine(() if is_awaited else seen)
            self.first_sweep.set()
            if is_done and not self.due.is_set():
                self._settled_by = -math.inf
            pause = exponential_delay(_FIRST_PAUSE, retries, _LONGEST_PAUSE)
            await asyncio.sleep(_FIRST_PAUSE if is_awaited else 0)  # A new node keeps it due.
            await wait_at_most(_AT_REST if is_done else pause, self.due)
            retries = 0 if is_done or self.due.is_set() else retries + 1

    def _tell_engine(self, joined_before: Collection[str] = ()) -> None:
        update = updates.ObserveOrphans(list(self._statuses.values()), joined_before)
        self._informers.engine.apply(update, time.time())
        self._informers.notify_listeners()

    async def _sweep(self) -> bool:
        """Return whether no group has orders left to call off, or machines that are leaving."""
        entries = await self._ledger.entries()
        self._statuses = {key: it for key, it in self._statuses.items() if key in entries}
        if orphans := list(filter(self._is_orphan, entries.values())):
            # The informers have no pools if those may not be read, which must call off no order.
            pools = await list_objects(self._api, POOLS, PoolObject)
            orphans = [each for each in orphans if not is_named(each, pools)]
        named = [it for key, it in entries.items() if key in self._statuses and it not in orphans]
        are_done = [await self._hand_back(each) for each in named]
        return all([*are_done, *[await self._settle(each) for each in orphans]])

    async def _hand_back(self, entry: Entry) -> bool:
        """Drop a group that a pool names again, and return whether that was done.

        It is kept while a machine is leaving, since that pool may have yet to read its provider.
        """
        self._settled_since.pop(entry.id, None)
        try:
            self.add(entry, status := await self._reconciler_of(entry).fetch_status())
        except ProviderError:
            return False
        if is_done := not any(each.is_leaving for each in status.machines):
            del self._statuses[entry.id]
        return is_done

    def _is_orphan(self, entry: Entry) -> bool:
        return not is_named(entry, self._informers.pools.values())

    async def _settle(self, entry: Entry) -> bool:
        # Once its orders are settled the group is its administrator's, and is not touched again.
        nodes = entry.nodes_left or await self._call_off(entry)
        if nodes is None:
            return False
        self._statuses.pop(entry.id, None)
        if nodes := [name for name in nodes if name in self._informers.nodes]:
            self._warn(entry, "NodesLeft", f"its nodes are left running: {', '.join(nodes)}")
        if not nodes or nodes != entry.nodes_left:
            await self._ledger.keep_only(entry, nodes, if_still=lambda: self._is_orphan(entry))
        return True

    async def _call_off(self, entry: Entry) -> list[str] | None:
        """Return the group's nodes once it has no orders, and None until then."""
        settled_since = self._settled_since.pop(entry.id, now := time.monotonic())
        try:
            reconciler = self._reconciler_of(entry)
            self.add(entry, status := await reconciler.fetch_status())
            nodes = await reconciler.call_off_orders(status, entry.since)
        except GroupNotFound:
            return []
        except ManagedElsewhere as error:
            self._warn(entry, "NodesLeft", f"its machines are left to another autoscaler. {error}")
            return []
        except ProviderError as error:
            self._warn(entry, "OrdersLeft", f"its orders have yet to be called off. {error}")
            return None
        # An order that was on its way when the group left may show only at a later look.
        if nodes is not None and now < settled_since + TIME_TO_LAND:
            self._settled_since[entry.id] = settled_since
            return None
        return nodes

    def _reconciler_of(self, entry: Entry) -> NodeGroupReconciler:
        pool = Pool(name=entry.pool, created=entry.since)
        provider = provider_of(self._api, pool, entry.group)
        return NodeGroupReconciler(
            self._api,
            self._informers,
            self._events,
            self._audit,
            _about(entry),
            entry.group.name,
            OrderedProvider(provider, self._removals[entry.id], self._informers.nodes),
            is_in_charge=lambda: self._is_orphan(entry),
        )

    def _warn(self, entry: Entry, reason: str, what: str) -> None:
        message = f"Group {entry.key} is gone, and {what}"
        if self._warnings.get(entry.id) != message:
            self._warnings[entry.id] = message
            self._events.warn("GpuPool", _about(entry), reason, message)
            log.warning("%s", message)


def _about(entry: Entry) -> Metadata:
    return Metadata(name=entry.pool, uid=entry.pool_uid)
