"""Keeping a group's status and the watch of nodes in step with the removal of its machines."""

import asyncio
from dataclasses import dataclass, field

from gpuyard.kube.client.rest import TIME_TO_LAND
from gpuyard.kube.executors.providers.provider import Provider, Unreachable
from gpuyard.kube.informers.nodes import NodeStore
from gpuyard.model.pools import NodeGroupStatus


@dataclass
class Removals:
    """What all who control the same machines share, since a pool can be replaced."""

    under_way: asyncio.Lock = field(default_factory=asyncio.Lock)
    nodes: dict[str, str] = field(default_factory=dict)
    """The name or provider id of each machine's node, as of the latest status."""


class OrderedProvider:
    """Wraps a provider, and holds its status back while a removal may still take effect.

    An earlier status would show the machine as staying, and its node would be given work.
    """

    def __init__(self, provider: Provider, removals: Removals, nodes: NodeStore) -> None:
        self._provider, self._removals, self._nodes = provider, removals, nodes

    async def get_status(self) -> NodeGroupStatus:
        async with self._removals.under_way:
            pass
        status, before = await self._provider.get_status(), self._removals.nodes
        self._removals.nodes = {each.name: each.node for each in status.machines if each.node}
        for machine in sorted(before.keys() - {each.name for each in status.machines}):
            self._nodes.note_machine_gone(before[machine])
        return status

    async def resize(self, nodes: int) -> None:
        await self._provider.resize(nodes)

    async def remove(self, machine: str) -> None:
        await self._removals.under_way.acquire()
        may_land_for = 0.0
        try:
            await self._provider.remove(machine)
        except (Unreachable, asyncio.CancelledError):
            may_land_for = TIME_TO_LAND
            raise
        finally:
            asyncio.get_running_loop().call_later(may_land_for, self._removals.under_way.release)
