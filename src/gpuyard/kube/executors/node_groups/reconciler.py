"""The loop for one node group: it reads the provider's status, and scales up and down."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from msgspec.structs import replace

from gpuyard.backoff import exponential_delay
from gpuyard.kube.api.events import Events
from gpuyard.kube.api.objects import Metadata, PodObject
from gpuyard.kube.api.scope import is_daemon
from gpuyard.kube.client.listing import list_objects
from gpuyard.kube.client.rest import Api, RequestFailed
from gpuyard.kube.client.tasks import wait_at_most
from gpuyard.kube.executors.audit.audit import Audit
from gpuyard.kube.executors.providers.provider import (
    Busy,
    Provider,
    ProviderError,
    Throttled,
    Unreachable,
)
from gpuyard.kube.informers.informers import Informers
from gpuyard.model import updates
from gpuyard.model.actions import DeleteNode, Resize
from gpuyard.model.pause import Pause
from gpuyard.model.pools import Machine, NodeGroupStatus, group_key
from gpuyard.model.readings import Problem
from gpuyard.model.reports import NodeGroupReport
from gpuyard.model.units import counted

log = logging.getLogger(__name__)

_WHILE_CHANGING, _AT_REST, _AT_LEAST = 2.0, 30.0, 0.2
_BUSY_TRIES = 8
TIME_TO_ANSWER = 60.0
"""A provider that fails keeps work off new nodes, which could be its own, for no longer."""


class NodeGroupReconciler:
    """Sends one group's actions to its provider in order, and polls its status.

    `reconcile_forever` needs the group to be in the engine, and must be cancelled before the group
    is removed. `call_off_orders` is for a group that no pool names.
    """

    def __init__(
        self,
        api: Api,
        informers: Informers,
        events: Events,
        audit: Audit,
        pool: Metadata,
        name: str,
        provider: Provider,
        is_in_charge: Callable[[], bool] = lambda: True,
    ) -> None:
        self._api, self._informers, self._events, self._pool = api, informers, events, pool
        self._engine, self._provider, self._audit = informers.engine, provider, audit
        self._name, self.key = name, group_key(pool.name, name)
        self._is_in_charge = is_in_charge
        self.fault: Problem | None = None
        """Why the provider's status cannot be read, if it cannot."""
        self.first_read, self.due = asyncio.Event(), asyncio.Event()
        self._backlog: deque[Resize | DeleteNode] = deque()
        self._failures, self._failing_since = 0, math.inf
        self._nodes: set[str] = set()
        """The group's nodes, as of the latest status."""

    def group(self) -> NodeGroupReport:
        """Return the group as the engine has it now."""
        return self._engine.status.node_group(self.key)

    def ask(self, action: Resize | DeleteNode) -> None:
        """Queue an action."""
        self._backlog.append(action)
        self.due.set()

    def wake_if_a_node_is_gone(self) -> None:
        if not self._informers.nodes.keys() >= self._nodes:
            self._nodes.clear()
            self.due.set()

    async def reconcile_forever(self) -> NoReturn:
        while True:
            self.due.clear()
            await self._execute_backlog()
            await self._read_status()
            self.first_read.set()
            self._informers.notify_listeners()
            group = self.group()
            is_changing = not group.status or len(group.status.machines) != len(group.members)
            pause = _WHILE_CHANGING if is_changing or group.orders else _AT_REST
            await self._back_off()
            await wait_at_most(pause, self.due)

    async def fetch_status(self) -> NodeGroupStatus:
        """Return the provider's status, in which each machine has its node's name."""
        status = await self._provider.get_status()
        return replace(status, machines=tuple(map(self._with_node_name, status.machines)))

    async def call_off_orders(self, status: NodeGroupStatus, since: float) -> list[str] | None:
        """Call off the orders of a group that no pool names, and leave its nodes running.

        Return those nodes if it had no order and no machine that is leaving, and otherwise None.
        A machine from before `since`, when a pool first named the group, is not our order.
        """
        why = "no pool names it any more"
        unlaunched = max(0, status.wanted - len(status.staying))
        unjoined = [
            it
            for it in status.staying
            if not it.node and (it.created is None or it.created >= since)
        ]
        if unlaunched:
            await self._execute(Resize(self.key, len(status.staying), -unlaunched, why), None)
        for machine in unjoined:
            await self._execute(DeleteNode(self.key, machine.name, None, why), None)
        has_leaving = any(it.is_leaving and not it.deleted_node for it in status.machines)
        if unlaunched or unjoined or has_leaving:
            return None
        return sorted(each.node for each in status.staying if each.node)

    async def _read_status(self) -> None:
        seen, status = list(self._engine.status.unidentified_nodes), None
        try:
            status, self.fault = await self.fetch_status(), None
            self._failures, self._failing_since = 0, math.inf
            self._nodes = {it.node for it in status.machines if it.node}
        except ProviderError as error:
            self.fault, self._failures = error.problem, self._failures + 1
            self._failing_since = min(self._failing_since, time.monotonic())
            if time.monotonic() < self._failing_since + TIME_TO_ANSWER:
                seen.clear()
            if not isinstance(error, Throttled | Unreachable):
                self._backlog.clear()
        if not self._backlog:  # Else the status is older than the engine's decisions.
            self._engine.apply(updates.ObserveNodeGroup(self.key, status, seen), time.time())

    async def _back_off(self) -> None:
        await asyncio.sleep(exponential_delay(_AT_LEAST, self._failures, _AT_REST))

    def _with_node_name(self, machine: Machine) -> Machine:
        if name := self._informers.nodes.name_of(machine.node):
            return replace(machine, node=name)
        deleted = self._informers.nodes.deleted.name_for(machine)
        return replace(machine, node=None, deleted_node=deleted)

    async def _execute_backlog(self) -> None:
        """Execute the queued actions.

        Each rests on those before it, so a failure voids the rest.
        """
        try:
            while self._backlog and await self._execute(self._backlog[0], self.group()):
                self._backlog.popleft()
        except ProviderError as error:
            self._engine.apply(updates.FailNodeGroup(self.key, error.problem), time.time())
            self._failures += 3
            log.warning("%s: %s", self.key, error)
        except RequestFailed as error:
            log.debug("%s: %s", self.key, error)
        if self._backlog:
            self._backlog.clear()
            await self._back_off()

    async def _execute(self, action: Resize | DeleteNode, group: NodeGroupReport | None) -> bool:
        for tries_left in reversed(range(_BUSY_TRIES)):
            try:
                return await self._try(action, group)
            except Busy:
                if not tries_left:
                    raise
                await asyncio.sleep(0.5)
        return False

    async def _try(self, action: Resize | DeleteNode, group: NodeGroupReport | None) -> bool:
        name = self._name
        if not self._may_act():
            return False
        if isinstance(action, Resize):
            await self._provider.resize(action.nodes - await self._gone_unseen(action, group))
            reason, verb = (
                ("Ordered", "Ordered") if action.change > 0 else ("CalledOff", "Called off")
            )
            what = f"{verb} {counted(abs(action.change), 'node')} of group {name}"
        elif await self._has_work(action) or not self._may_act():
            return False
        else:
            await self._provider.remove(action.machine)
            reason, what = "GaveBack", f"Deleted {action.node or action.machine} of group {name}"
        self._events.note("GpuPool", self._pool, reason, message := f"{what}: {action.why}")
        if isinstance(action, Resize):
            self._audit.ordered(self.key, group, action.change, reason, message)
        else:
            self._audit.released(self.key, group, action.node, reason, message)
        log.info("%s: %s", self.key, message)
        return True

    async def _gone_unseen(self, action: Resize, group: NodeGroupReport | None) -> int:
        """Return how many nodes an order counts on that were deleted since the status was read.

        Their pods are often what it is for, and each would be replaced twice.
        """
        if action.change < 0 or not (group and group.status):
            return 0
        counted_on = {
            it.name for it in group.status.staying if it.node or it.name in group.without_node
        }
        staying = (await self._provider.get_status()).staying if counted_on else []
        return len(counted_on.difference(each.name for each in staying))

    def _may_act(self) -> bool:
        """Return whether nodes may be changed. A pause can come while an action is queued."""
        self._api.check_may_write()  # Not every provider is reached through it.
        return self._is_in_charge() and Pause.NODES not in self._engine.status.paused

    async def _has_work(self, action: DeleteNode) -> bool:
        """Return whether the node runs pods, by asking the API server, since a watch can lag."""
        node = action.node
        if node is None:  # It may have joined, and been given work, since this was decided.
            machines = (await self._provider.get_status()).machines
            stated = next((each.node for each in machines if each.name == action.machine), None)
            node = self._informers.nodes.name_of(stated) or stated
        if node is None or "/" in node:  # That is a provider id.
            return False
        there = {"fieldSelector": f"spec.nodeName={node}"}
        pods = await list_objects(self._api, "/api/v1/pods", PodObject, there)
        return any(not (pod.has_ended or is_daemon(pod)) for pod in pods)
