"""The HTTP endpoints of `gpuyard run`."""

from collections.abc import Callable
from http import HTTPStatus

from aiohttp import web


def application(
    is_ready: Callable[[], bool], shadow_report: Callable[[], object] | None = None
) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(_: web.Request) -> web.Response:
        if is_ready():
            return web.Response(text="ok\n")
        text = "the view of the cluster is not complete\n"
        return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE, text=text)

    async def shadow(_: web.Request) -> web.Response:
        if shadow_report is None:
            raise web.HTTPNotFound(text="gpuyard is not running with --shadow\n")
        return web.json_response(shadow_report())

    app = web.Application()
    app.add_routes(
        [web.get("/healthz", health), web.get("/readyz", readiness), web.get("/shadow", shadow)]
    )
    return app
