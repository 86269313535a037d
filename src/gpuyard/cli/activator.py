"""The command `gpuyard activator`."""

import asyncio
import logging
import resource
from typing import Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.signals import on_stop_signal


def activator(
    listen: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            help="Where it reports to `gpuyard run`. Each Service gets other ports on this host.",
        ),
    ] = "127.0.0.1:8421",
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Hold the requests of services that are at zero, and forward them once a replica is ready."""
    from gpuyard.activator.server import Activator
    from gpuyard.http_server import listening
    from gpuyard.kube.client.credentials import load_credentials
    from gpuyard.kube.client.rest import Api

    host, port = options.address_from("--listen", listen)
    credentials = load_credentials(kubeconfig, context)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("gpuyard").setLevel(logging.INFO)
    # Each request takes two sockets, and the usual soft limit is 1,024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_files != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async def serve() -> None:
        on_stop_signal((stop := asyncio.Event()).set)
        async with Api(credentials) as api:
            process = Activator(api, host)
            async with listening(process.application(), "--listen", host, port):
                await process.run(stop)

    asyncio.run(serve())
