"""The life of a service that every real language-model server goes through."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp

from gpuyard.kube.client.tasks import in_background
from gpuyard.sandbox.manifests import container, deployment, pod, scaler
from tests.support.live import FAST, eventually, nodes

_TOKENS = 200
_QUESTION = {"model": "tiny", "prompt": "a b c", "max_tokens": _TOKENS, "ignore_eos": True}


async def grows_sleeps_and_wakes(live, program, server, slo, patience=60):
    """Run a server that answers one request at a time, and misses `slo` while callers queue."""
    live.sandbox.kubelet.images["real"] = program
    _, activator = await live.start_activator()
    await live.start(*nodes(1), flags=[*FAST, activator])
    await live.create(
        deployment(pod("chat", containers=[container(gpus=1) | {"image": "real"}]), 1)
    )
    url = await live.sandbox.expose("chat", live.namespace)

    async def ready():
        return (await live.scaler_status("chat")).get("readyReplicas")

    stated = {"slo": slo, "service": "chat", "scaleDownDelay": "1s", "zeroAfter": "1s"}
    await live.create(scaler("chat", minReplicas=1, maxReplicas=2, **stated))
    await eventually(ready, 1, patience)
    await live.until_scaler("chat", "server", server)
    async with _callers(url, 4):
        await eventually(ready, 2, patience)
        await live.api.patch(f"{live.scalers}/chat", {"spec": {"minReplicas": 0}})

    await eventually(live.pods, [], patience)
    async with asyncio.timeout(patience):
        await asyncio.gather(*(_ask(url) for _ in range(3)))
    grown = " ".join(await live.events("ScaledUp"))
    assert "from 1 to 2" in grown and "are waiting" in grown and "from 0 to" in grown


@asynccontextmanager
async def _callers(url, count):
    """Each asks again once it is answered, so the queue is the same on a machine of any speed."""

    async def keep_asking():
        while True:
            await _ask(url)

    async with in_background(tasks := asyncio.TaskGroup()):
        for _ in range(count):
            tasks.create_task(keep_asking())
        yield


async def _ask(url):
    async with (
        aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=None)) as session,
        session.post("/v1/completions", json=_QUESTION) as response,
    ):
        assert response.status == 200, await response.text()
        assert (await response.json())["usage"]["completion_tokens"] == _TOKENS
