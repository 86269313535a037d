"""Serving an HTTP application for as long as a block lasts."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from ssl import SSLContext

from aiohttp import web

from gpuyard.errors import InputError


@asynccontextmanager
async def listening(
    application: web.Application, flag: str, host: str, port: int, tls: SSLContext | None = None
) -> AsyncIterator[web.AppRunner]:
    """Serve until the block ends. `flag` names the option that gave the address, for errors."""
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await add_port(runner, flag, host, port, tls)
        yield runner
    finally:
        await runner.cleanup()


async def add_port(
    runner: web.AppRunner, flag: str, host: str, port: int, tls: SSLContext | None
) -> None:
    try:
        await web.TCPSite(runner, host or None, port, ssl_context=tls).start()
    except OSError as error:
        raise InputError(f"{flag}: cannot listen on {host}:{port}: {error}") from None
