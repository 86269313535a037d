"""An HTTP server on loopback that answers as a test tells it to."""

from contextlib import asynccontextmanager

from aiohttp import web

from gpuyard.sandbox.processes import free_ports


@asynccontextmanager
async def serving(handler, address="127.0.0.1", port=None):
    app, port = web.Application(), port or free_ports(1)[0]
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, address, port).start()
    yield port
    await runner.cleanup()


def answering(**reply):
    async def answer(request):
        return web.Response(**reply)

    return answer
