"""`gpuyard run`"""

import asyncio
import logging
from typing import Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.signals import on_stop_signal


def run(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to serve /healthz and /readyz.")
    ] = "127.0.0.1:8420",
    node_selector: options.NodeSelector = "",
    usage_half_life: options.UsageHalfLife = options.DEFAULT_HALF_LIFE,
    override_budgets_after: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="How long a disruption budget may block a guarantee. Default: for ever.",
        ),
    ] = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log every bind.")] = False,
) -> None:
    """Manage a cluster: place the pods that say `schedulerName: gpuyard`."""
    from gpuyard.kube.api import Api
    from gpuyard.kube.controller import Controller
    from gpuyard.kube.credentials import load_credentials
    from gpuyard.web.server import parse_address, serve

    selector = options.selector_from(node_selector)
    settings = options.settings_from(usage_half_life, override_budgets_after)
    host, port = parse_address(listen)
    credentials = load_credentials(kubeconfig, context)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("gpuyard").setLevel(logging.DEBUG if verbose else logging.INFO)

    async def manage() -> None:
        stop = asyncio.Event()
        on_stop_signal(stop.set)
        async with Api(credentials) as api:
            controller = Controller(api, selector, settings)
            async with serve(host, port, lambda: controller.is_ready):
                await controller.run(stop)

    asyncio.run(manage())
