"""`gpuyard run`"""

import asyncio
import logging
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from gpuyard.cli import options
from gpuyard.cli.signals import on_stop_signal
from gpuyard.model.nodes import Autoscaler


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
    prometheus: Annotated[
        str | None, typer.Option(metavar="URL", help="Where scalers' queries are sent.")
    ] = None,
    prometheus_token_file: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A bearer token for that Prometheus."),
    ] = None,
    dcgm_namespace: Annotated[
        str | None,
        typer.Option(
            metavar="NS", help="Read the DCGM exporters there, and not through Prometheus."
        ),
    ] = None,
    scrape_interval: Annotated[
        str, typer.Option(metavar="TIME", help="How often each service's metrics are read.")
    ] = "5s",
    node_autoscaler: Annotated[
        Autoscaler | None,
        typer.Option(help="Somebody else's, that adds nodes. Default: by the nodes' labels."),
    ] = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log every bind.")] = False,
) -> None:
    """Manage a cluster: place the pods that say `schedulerName: gpuyard`, and scale services."""
    from gpuyard.kube.api import Api
    from gpuyard.kube.controller import Controller
    from gpuyard.kube.credentials import load_credentials
    from gpuyard.kube.endpoints import SignalSettings
    from gpuyard.signals.collector import Collector
    from gpuyard.signals.fetching import Fetcher
    from gpuyard.signals.prometheus import Prometheus
    from gpuyard.web.server import parse_address, serve

    selector = options.selector_from(node_selector)
    settings = options.settings_from(usage_half_life, override_budgets_after)
    settings = replace(settings, node_autoscaler=node_autoscaler)
    url = options.url_from("--prometheus", prometheus)
    signal_settings = SignalSettings(options.scrape_interval_from(scrape_interval), dcgm_namespace)
    host, port = parse_address(listen)
    credentials = load_credentials(kubeconfig, context)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("gpuyard").setLevel(logging.DEBUG if verbose else logging.INFO)

    async def manage() -> None:
        stop = asyncio.Event()
        on_stop_signal(stop.set)
        async with Api(credentials) as api, Fetcher() as fetcher:
            queried = Prometheus(fetcher, url, prometheus_token_file) if url else None
            collector = Collector(fetcher, queried)
            controller = Controller(api, selector, settings, collector, signal_settings)
            async with serve(host, port, lambda: controller.is_ready):
                await controller.run(stop)

    asyncio.run(manage())
