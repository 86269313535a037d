"""`gpuyard run`"""

import asyncio
import logging
from typing import Annotated

import typer

from gpuyard.cli.options import Context, Kubeconfig
from gpuyard.cli.signals import on_stop_signal
from gpuyard.errors import InputError


def run(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to serve /healthz and /readyz.")
    ] = "127.0.0.1:8420",
    node_selector: Annotated[
        str, typer.Option(metavar="S", help="Use only the nodes with these labels, as in pool=gpu.")
    ] = "",
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log every bind.")] = False,
) -> None:
    """Manage a cluster: place the pods that say `schedulerName: gpuyard`."""
    from gpuyard.kube.api import Api
    from gpuyard.kube.controller import Controller
    from gpuyard.kube.credentials import load_credentials
    from gpuyard.kube.label_selector import parse_selector
    from gpuyard.web.server import parse_address, serve

    try:
        selector = parse_selector(node_selector)
    except ValueError as error:
        raise InputError(f"--node-selector: {error}") from None
    host, port = parse_address(listen)
    credentials = load_credentials(kubeconfig, context)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("gpuyard").setLevel(logging.DEBUG if verbose else logging.INFO)

    async def manage() -> None:
        stop = asyncio.Event()
        on_stop_signal(stop.set)
        async with Api(credentials) as api:
            controller = Controller(api, selector)
            async with serve(host, port, lambda: controller.is_ready):
                await controller.run(stop)

    asyncio.run(manage())
