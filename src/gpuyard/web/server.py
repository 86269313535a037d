"""The health endpoints."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus

from aiohttp import web

from gpuyard.errors import InputError


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if ":" not in text or not (port.isascii() and port.isdigit() and int(port) < 2**16):
        raise InputError(f"--listen: {text!r} is not an address such as 127.0.0.1:8420")
    return host.strip("[]"), int(port)


@asynccontextmanager
async def serve(host: str, port: int, is_ready: Callable[[], bool]) -> AsyncIterator[None]:
    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(_: web.Request) -> web.Response:
        if is_ready():
            return web.Response(text="ok\n")
        text = "the view of the cluster is not complete\n"
        return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE, text=text)

    app = web.Application()
    app.add_routes([web.get("/healthz", health), web.get("/readyz", readiness)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or None, port).start()
        except OSError as error:
            raise InputError(f"--listen: cannot listen on {host}:{port}: {error}") from None
        yield
    finally:
        await runner.cleanup()
