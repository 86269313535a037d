"""Reading a group's status only once it shows every removal that was sent."""

import asyncio

from gpuyard.kube.client.rest import TIME_TO_LAND
from gpuyard.kube.executors.providers.provider import Provider, Unreachable
from gpuyard.model.pools import NodeGroupStatus


class OrderedProvider:
    """Wraps a provider, and holds its status back while a removal may still take effect.

    An earlier status would show the machine as staying, and its node would be given work.
    """

    def __init__(self, provider: Provider, removing: asyncio.Lock) -> None:
        """All who control the same machines share `removing`, since a pool can be replaced."""
        self._provider, self._removing = provider, removing

    async def get_status(self) -> NodeGroupStatus:
        async with self._removing:
            pass
        return await self._provider.get_status()

    async def resize(self, nodes: int) -> None:
        await self._provider.resize(nodes)

    async def remove(self, machine: str) -> None:
        await self._removing.acquire()
        may_land_for = 0.0
        try:
            await self._provider.remove(machine)
        except (Unreachable, asyncio.CancelledError):
            may_land_for = TIME_TO_LAND
            raise
        finally:
            asyncio.get_running_loop().call_later(may_land_for, self._removing.release)
