"""Running a reconciler for each node group of each GpuPool, and updating the pools' statuses."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection, Coroutine, Iterator
from contextlib import suppress
from typing import NamedTuple, NoReturn

from gpuyard.kube.api.events import Events
from gpuyard.kube.api.resources import pool_status
from gpuyard.kube.api.resources.gpu_pool import POOLS, GroupSpec, PoolObject, to_pool
from gpuyard.kube.api.resources.statuses import Failure, new_failures, write_status
from gpuyard.kube.api.specs import Fault, in_words
from gpuyard.kube.api.well_known import CORDONED
from gpuyard.kube.client.rest import Api, RequestFailed
from gpuyard.kube.client.tasks import wait_at_most
from gpuyard.kube.executors.audit.audit import Audit
from gpuyard.kube.executors.node_groups.ledger import Entry, PoolLedger, RecordedProvider
from gpuyard.kube.executors.node_groups.orphans import Orphans
from gpuyard.kube.executors.node_groups.reconciler import NodeGroupReconciler
from gpuyard.kube.executors.node_groups.removals import OrderedProvider, Removals
from gpuyard.kube.executors.providers.sources import provider_of, source_of
from gpuyard.kube.informers.informers import Informers
from gpuyard.model import updates
from gpuyard.model.actions import Cordon, DeleteNode, NodeAction, Resize
from gpuyard.model.nodes import Node
from gpuyard.model.pools import ORPHANS, NodeGroup, Pool, group_key
from gpuyard.model.reports import NodeGroupReport

_TIME_TO_SWEEP = 3.0


class _Wanted(NamedTuple):
    given: PoolObject
    pool: Pool
    group: NodeGroup
    spec: GroupSpec

    @property
    def identity(self) -> object:
        """Return a value that stays the same for as long as the group's reconciler can be kept."""
        spec = self.spec
        return (
            self.given.metadata.uid,
            source_of(self.pool.name, spec),
            spec.karpenter and (spec.karpenter, spec.node, spec.spot),
            spec.provisioning_request and (spec.provisioning_request, spec.node),
        )

    @property
    def entry(self) -> Entry:
        pool, uid = self.pool, self.given.metadata.uid
        return Entry(
            pool=pool.name, pool_uid=uid, group=self.spec.without_node(), since=pool.created
        )


class _Running(NamedTuple):
    """A reconciler that is running."""

    wanted: _Wanted
    reconciler: NodeGroupReconciler
    task: asyncio.Task[NoReturn]


class Pools:
    """Starts and stops node group reconcilers as GpuPools change, and executes node actions."""

    def __init__(
        self, api: Api, informers: Informers, events: Events, audit: Audit, tasks: asyncio.TaskGroup
    ) -> None:
        self._api, self._informers, self._events, self._tasks = api, informers, events, tasks
        self._audit, self._engine = audit, informers.engine
        self._running: dict[str, _Running] = {}
        self._faults: dict[str, list[Failure]] = {}
        self._cordoning = asyncio.Lock()
        self._ledger = PoolLedger(api)
        self._removals = defaultdict[str, Removals](Removals)
        self._orphans = Orphans(api, informers, events, audit, self._ledger, self._removals)
        self._calling_off: asyncio.Task[NoReturn] | None = None

    def catch_up(self) -> None:
        """Apply changes to the pools' specs, and wake the groups whose nodes may have changed."""
        if self._informers.pools_have_changed():
            self._apply_specs()
        unidentified = self._engine.status.unidentified_nodes
        for key in {key for groups in unidentified.values() for key in groups}:
            (self._orphans if key == ORPHANS else self._running[key].reconciler).due.set()
        for each in self._running.values():
            each.reconciler.wake_if_a_node_is_gone()

    async def wait_for_first_reads(self) -> None:
        """Wait for each provider's first answer, without which its nodes look like any other."""
        self.catch_up()
        self._calling_off = self._calling_off or self._tasks.create_task(
            self._orphans.call_off_forever()
        )
        for _, reconciler, _ in list(self._running.values()):
            await reconciler.first_read.wait()
        await wait_at_most(_TIME_TO_SWEEP, self._orphans.first_sweep)

    def execute(self, action: NodeAction) -> Coroutine[object, object, None] | None:
        """Queue an action for its group, or return the work to run for a cordon or an uncordon."""
        if isinstance(action, Resize | DeleteNode):
            self._running[action.group].reconciler.ask(action)
            return None
        return self._cordon(action.node, isinstance(action, Cordon))

    def stop(self) -> None:
        for *_, task in self._running.values():
            task.cancel()
        if self._calling_off:
            self._calling_off.cancel()

    async def update_statuses(self) -> bool:
        """Update the statuses and the cordons. Return False if it is worth trying again soon."""
        results = [await self._write_status(each) for each in list(self._informers.pools.values())]
        return all([*results, await self._reconcile_cordons()])

    def _apply_specs(self) -> None:
        wanted, now = dict(self._wanted()), time.time()
        for key, (before, reconciler, task) in list(self._running.items()):
            if key not in wanted or wanted[key].identity != before.identity:
                task.cancel()
                del self._running[key]
                if status := reconciler.group().known_status:
                    self._orphans.add(before.entry, status)
                self._engine.apply(updates.RemoveNodeGroup(key), now)
        for key, each in wanted.items():
            self._engine.apply(updates.SetNodeGroup(each.pool, each.group), now)
            if key not in self._running:
                self._running[key] = self._start(key, each)
        self._orphans.note_pools_changed()

    def _start(self, key: str, wanted: _Wanted) -> _Running:
        def on_recorded(since: float) -> None:
            self._engine.apply(updates.BackdateNodeGroup(key, since), time.time())

        checkpoint = pool_status.checkpoint_in(wanted.given, wanted.group.name)
        self._engine.apply(updates.RestoreNodeGroup(key, checkpoint), time.time())
        for name in checkpoint.empty_since.keys() - self._informers.nodes.keys():
            self._informers.nodes.deleted.add(name)  # It went while no process was watching.
        about, spec, entry = wanted.given.metadata, wanted.spec, wanted.entry
        provider = provider_of(self._api, wanted.pool, spec)
        provider = OrderedProvider(provider, self._removals[entry.id], self._informers.nodes)
        provider = RecordedProvider(provider, self._ledger, entry, on_recorded)
        reconciler = NodeGroupReconciler(
            self._api, self._informers, self._events, self._audit, about, spec.name, provider
        )
        return _Running(wanted, reconciler, self._tasks.create_task(reconciler.reconcile_forever()))

    def _wanted(self) -> Iterator[tuple[str, _Wanted]]:
        """Yield each valid group with its key. One that is named twice is left out."""
        by_source: dict[object, list[_Wanted]] = defaultdict(list)
        self._faults = defaultdict(list)
        for name, given in self._informers.pools.items():
            faults: list[Fault] = []
            pool = to_pool(name, given.spec, given.metadata.created or 0.0, faults)
            if faults:
                self._faults[name].append(("Ready", "BadField", in_words(faults)))
            specs = {each.name: each for each in reversed(given.spec.groups)}
            for group in pool.groups:
                spec = specs[group.name]
                by_source[source_of(name, spec)].append(_Wanted(given, pool, group, spec))
        every = [each for same in by_source.values() for each in same]
        for same in by_source.values():
            namings = same + [
                it for it in every if it not in same and it.spec.overlaps(same[0].spec)
            ]
            keys = [group_key(each.pool.name, each.group.name) for each in namings]
            if len(namings) == 1:
                yield keys[0], namings[0]
                continue
            message = f"{' and '.join(keys)} name the same group, so it is not touched."
            for name in {each.pool.name for each in same}:
                self._faults[name].append(("Ready", "NamedTwice", message))

    async def _write_status(self, pool: PoolObject) -> bool:
        name = pool.metadata.name
        reconcilers = [it for each, it, _ in self._running.values() if each.pool.name == name]
        if not all(each.first_read.is_set() for each in reconcilers):
            return False
        groups, faults = [each.group() for each in reconcilers], [*self._faults.get(name, ())]
        faults += [
            pool_status.failure_of(group, "Ready", reconciler.fault)
            for group, reconciler in zip(groups, reconcilers, strict=True)
            if reconciler.fault
        ]
        status = pool_status.status_of(pool, groups, faults)
        if status == pool.status:
            return True
        if not await write_status(self._api, f"{POOLS}/{name}", status):
            return False
        for reason, message in new_failures(pool.status, status):
            self._events.warn("GpuPool", pool.metadata, reason, message)
        return True

    async def _reconcile_cordons(self) -> bool:
        """Correct cordons whose call was lost, or whose node's pool has been deleted."""
        status, is_done = self._engine.status, True
        groups = status.node_groups().values()
        for name, node in list(status.nodes.items()):
            if _has_wrong_cordon(node, groups):
                # A node that no pool names may be one whose machine is being deleted.
                if self._orphans.have_settled or any(name in each.nodes for each in groups):
                    await self._cordon(name, not node.is_closed)
                groups, is_done = status.node_groups().values(), False
        return is_done

    async def _cordon(self, node: str, is_cordoned: bool) -> None:
        patch = {
            "metadata": {"annotations": {CORDONED: "true" if is_cordoned else None}},
            "spec": {"unschedulable": is_cordoned},
        }
        async with self._cordoning:
            with suppress(RequestFailed):
                await self._api.patch(f"/api/v1/nodes/{node}", patch)


def _has_wrong_cordon(node: Node, groups: Collection[NodeGroupReport]) -> bool:
    if group := next((each for each in groups if node.name in each.nodes), None):
        member = group.members.get(node.name)
        return member is not None and node.is_closed != member.is_cordoned
    # Until every provider has answered, the node may yet turn out to be in a group.
    return node.is_closed and node.managed and all(each.status for each in groups)
