"""Counting binds at the least cost to the API server, whose time the schedulers need."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing

import aiohttp

from benchmarks.plane import PODS
from gpuyard.documents import Manifest
from gpuyard.kube.client.credentials import load_credentials
from gpuyard.sandbox.cluster import Sandbox

_ONLY_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"


class Binds:
    """Counts binds from a watch, in an encoding that no scheduler shares."""

    def __init__(self, watch_from: Callable[[str], Awaitable[aiohttp.ClientResponse]]) -> None:
        self._watch_from = watch_from

    async def resume(self, latest: Manifest) -> None:
        self._latest = latest
        self._response = await self._watch_from(latest["metadata"]["resourceVersion"])

    async def until(self, how_many: int) -> None:
        last = b""
        async with asyncio.timeout(300):
            while how_many:
                if line := await self._response.content.readline():
                    last = line
                    if line.startswith(b'{"type":"DELETED"'):
                        how_many -= 1
                else:  # The API server drops a watch that falls behind in a burst.
                    await self.resume(json.loads(last)["object"] if last else self._latest)
        self._latest = json.loads(last)["object"]

    def close(self) -> None:
        self._response.close()


@asynccontextmanager
async def watching(sandbox: Sandbox) -> AsyncIterator[Binds]:
    identity = await load_credentials(sandbox.kubeconfig).identity()
    unbound = {"watch": "true", "fieldSelector": "spec.nodeName="}
    async with aiohttp.ClientSession(
        sandbox.api.server, headers={"Accept": _ONLY_METADATA}, raise_for_status=True
    ) as session:
        binds = Binds(
            lambda version: session.get(
                PODS, params=unbound | {"resourceVersion": version}, ssl=identity.tls
            )
        )
        await binds.resume(await sandbox.api.get(PODS, dict, {"limit": 1}))
        with closing(binds):
            yield binds
