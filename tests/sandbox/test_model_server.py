"""The simulated model server, with no cluster around it."""

import aiohttp
import msgspec
import pytest

from gpuyard.kube.api.objects import PodObject
from gpuyard.sandbox.manifests import pod
from gpuyard.sandbox.model_server import SERVE, model_server
from tests.support.live import eventually
from tests.support.real_servers import loopback_address


@pytest.fixture
async def server():
    replica = msgspec.convert(pod("chat", annotations={SERVE: "llama-3.1-8b-h200"}), PodObject)
    async with (
        model_server(replica, address := loopback_address(), ""),
        aiohttp.ClientSession(f"http://{address}:8000") as session,
    ):
        yield session


def streamed(server, tokens):
    return server.post("/v1/completions", json={"max_tokens": tokens, "stream": True})


async def running(server):
    page = await (await server.get("/metrics")).text()
    (line,) = (it for it in page.splitlines() if it.startswith("vllm:num_requests_running"))
    return float(line.split()[-1])


async def test_stream_has_every_token(server):
    async with streamed(server, 5) as response:
        events = await response.text()
    assert events.count(" token") == 5 and events.endswith("data: [DONE]\n\n")


async def test_first_token_comes_before_the_rest_and_a_caller_that_leaves_is_dropped(server):
    async with streamed(server, 100_000) as response:
        assert b"token" in await response.content.readline()
        assert await running(server) == 1
    await eventually(lambda: running(server), 0)
