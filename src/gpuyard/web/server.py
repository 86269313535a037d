"""The HTTP endpoints of `gpuyard run`."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from http import HTTPStatus
from importlib.resources import files
from pathlib import PurePath

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import choose_encoder

from gpuyard.kube.client.side_thread import run_on
from gpuyard.web.gpu_map import gpu_map, node_in_full
from gpuyard.web.loop import Loop
from gpuyard.web.metrics import Metrics
from gpuyard.web.response_cache import CachedResponse
from gpuyard.web.security import guard, is_static
from gpuyard.web.summary import summary
from gpuyard.web.viewer import SEES_ALL, VIEWER
from gpuyard.web.views.routes import Views

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def application(
    loop: Loop,
    metrics: Metrics,
    host: str,
    shadow_report: Callable[[], object] | None = None,
    is_stuck: Callable[[], bool] = lambda: False,
    views: Views | None = None,
) -> web.Application:
    """Return the routes. `host` is the address that they will be served on.

    Any thread may serve them. All that read the cluster are answered on the caller's event loop,
    since only that may. Every caller sees all, unless a `Gate` is added.
    """
    home = asyncio.get_running_loop()

    @web.middleware
    async def hand_over(request: web.Request, handler: Handler) -> web.StreamResponse:
        async def answer() -> web.StreamResponse:
            return await handler(request)

        request[VIEWER] = SEES_ALL
        reads_nothing = request.path == "/healthz" or is_static(request)
        return await (answer() if reads_nothing else run_on(home, answer()))

    async def health(_: web.Request) -> web.Response:
        if is_stuck():
            text = "the main thread is stuck\n"
            return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE, text=text)
        return web.Response(text="ok\n")

    async def readiness(_: web.Request) -> web.Response:
        if loop.is_ready:
            return web.Response(text="ok\n")
        text = "the informers have not synced, or the Lease cannot be had\n"
        return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE, text=text)

    async def shadow(_: web.Request) -> web.Response:
        if shadow_report is None:
            raise web.HTTPNotFound(text="gpuyard is not running with --shadow\n")
        return web.json_response(shadow_report())

    async def scrape(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get(hdrs.ACCEPT, ""))
        body = await metrics.exposition(encode)
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def node(request: web.Request) -> web.Response:
        if not loop.is_known:
            raise web.HTTPServiceUnavailable(text="the cluster has not been read yet\n")
        if (found := node_in_full(loop, request.match_info["name"], request[VIEWER])) is None:
            raise web.HTTPNotFound(text="gpuyard manages no node of that name\n")
        return web.json_response(found)

    app = web.Application(middlewares=[hand_over])
    guard(app, host)
    app.add_routes(
        [
            web.get("/healthz", health),
            web.get("/readyz", readiness),
            web.get("/shadow", shadow),
            web.get("/metrics", scrape),
            web.get("/api/summary", CachedResponse(partial(summary, loop), tells_time=True).serve),
            web.get("/api/map", CachedResponse(partial(gpu_map, loop)).serve),
            web.get("/api/nodes/{name}", node),
            *(views or Views(loop)).routes(),
            *_page_routes(),
        ]
    )
    return app


def _page_routes() -> Iterator[web.RouteDef]:
    async def serve(body: bytes, content_type: str, _: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    for file in files("gpuyard.web").joinpath("page").iterdir():
        if content_type := _TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            yield web.get(path, partial(serve, file.read_bytes(), content_type))
