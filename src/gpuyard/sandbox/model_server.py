"""A simulated model server: it takes HTTP requests at its pod's address, and shows real metrics."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from gpuyard.kube.api.objects import PodObject
from gpuyard.sandbox.batcher import Batcher
from gpuyard.sandbox.exposition import FORMATS, page_of
from gpuyard.simulation.profiles import Profile, shipped

SERVE = "sandbox.gpuyard.io/serve"
METRICS = "sandbox.gpuyard.io/metrics"
SPEED = "sandbox.gpuyard.io/speed"

_USUAL_PORT = 8000


class _Completion(Struct):
    prompt: str = ""
    max_tokens: Annotated[int, Meta(ge=1)] = 16
    stream: bool = False


@asynccontextmanager
async def model_server(pod: PodObject, address: str, gpu_model: str) -> AsyncIterator[None]:
    """Serve on each of the pod's ports. At the end, stop listening and finish the requests."""
    stated = pod.metadata.annotations
    if not (profile := shipped().get(stated[SERVE])):
        raise ValueError(f"{SERVE} is none of {', '.join(shipped())}")
    if (server := stated.get(METRICS, profile.server)) not in FORMATS:
        raise ValueError(f"{METRICS} is none of {', '.join(FORMATS)}")
    batcher = Batcher(profile, _speeds(stated.get(SPEED, "")).get(gpu_model, 1.0))
    runner = web.AppRunner(
        _app(batcher, profile, server), access_log=None, handler_cancellation=True
    )
    await runner.setup()
    work = asyncio.create_task(batcher.work_forever())
    try:
        ports = {port.container_port for each in pod.spec.containers for port in each.ports}
        for port in ports or [_USUAL_PORT]:
            await web.TCPSite(runner, address, port).start()
        yield
        await runner.cleanup()
    finally:
        work.cancel()
        for site in runner.sites:
            await site.stop()
        for connection in runner.server.connections if runner.server else ():
            connection.force_close()


def _speeds(listed: str) -> dict[str, float]:
    pairs = (each.partition("=") for each in listed.split(",") if each.strip())
    speeds = {model.strip(): float(speed) for model, _, speed in pairs}
    if not all(0 < speed < 1000 for speed in speeds.values()):
        raise ValueError(f"{SPEED} has a speed that is not between 0 and 1000")
    return speeds


async def _stream(
    batcher: Batcher, request: web.Request, prompt: int, output: int
) -> web.StreamResponse:
    """Send the first token and then all the others, since an event for each would be slow."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

    async def send(tokens: int = 1) -> None:
        event = msgspec.json.encode({"choices": [{"text": " token" * tokens}]})
        await response.write(b"data: %b\n\n" % event)

    await response.prepare(request)
    await batcher.answer(prompt, output, send)
    await send(output - 1)
    await response.write_eof(b"data: [DONE]\n\n")
    return response


def _app(batcher: Batcher, profile: Profile, server: str) -> web.Application:
    async def complete(request: web.Request) -> web.StreamResponse:
        try:
            asked = msgspec.json.decode(await request.read() or b"{}", type=_Completion)
        except msgspec.DecodeError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        prompt, output = max(len(asked.prompt.split()), 1), asked.max_tokens
        if prompt + output > profile.kv_tokens:
            raise web.HTTPBadRequest(text="It is longer than the KV cache.")
        if asked.stream:
            return await _stream(batcher, request, prompt, output)
        await batcher.answer(prompt, output)
        usage = {"prompt_tokens": prompt, "completion_tokens": output}
        return web.json_response({"choices": [{"text": " token" * output}], "usage": usage})

    async def infer(request: web.Request) -> web.Response:
        await batcher.answer(1, 1)
        return web.json_response({"model_name": request.match_info["model"], "outputs": []})

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=page_of(batcher.reading(), server), content_type="text/plain")

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    app = web.Application(client_max_size=2**24)
    if profile.server == "triton":
        app.add_routes([web.post("/v2/models/{model}/infer", infer)])
    else:
        app.add_routes([web.post("/v1/completions", complete)])
    app.add_routes([web.get(path, health) for path in ("/health", "/v2/health/ready")])
    app.add_routes([web.get("/metrics", metrics)])
    return app
