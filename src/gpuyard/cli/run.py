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
    quarantine_budget: Annotated[
        str, typer.Option(metavar="N%", help="The most GPU nodes that may be set aside as faulty.")
    ] = "20%",
    mig_config: Annotated[
        str | None,
        typer.Option(metavar="NS/NAME", help="The MIG manager's ConfigMap, for mixed layouts."),
    ] = None,
    mig_config_delay: Annotated[
        str, typer.Option(metavar="TIME", help="How long a change to it takes to reach a node.")
    ] = "90s",
    sharing_config: Annotated[
        str | None,
        typer.Option(metavar="NS/NAME", help="The device plugin's ConfigMap, for time-slicing."),
    ] = None,
    reshape_timeout: Annotated[
        str, typer.Option(metavar="TIME", help="How long a node may take to show a new layout.")
    ] = "10m",
    reservation_image: Annotated[
        str, typer.Option(metavar="IMAGE", help="For the pods that hold shared cards.")
    ] = "ubuntu:24.04",
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log every bind.")] = False,
) -> None:
    """Manage a cluster: place the pods that say `schedulerName: gpuyard`, and scale services."""
    from gpuyard.kube.api import Api
    from gpuyard.kube.controller import Controller
    from gpuyard.kube.credentials import load_credentials
    from gpuyard.kube.endpoints import SignalSettings
    from gpuyard.kube.outfitter import HardwareSettings
    from gpuyard.kube.remit import Remit
    from gpuyard.signals.collector import Collector
    from gpuyard.signals.fetching import Fetcher
    from gpuyard.signals.prometheus import Prometheus
    from gpuyard.web.server import parse_address, serve

    selector = options.selector_from(node_selector)
    settings = options.settings_from(usage_half_life, override_budgets_after)
    settings = replace(
        settings,
        node_autoscaler=node_autoscaler,
        quarantine_budget=options.share_from("--quarantine-budget", quarantine_budget),
        reshape_timeout=options.time_from("--reshape-timeout", reshape_timeout, least=1),
        mixes_layouts=mig_config is not None,
    )
    hardware = HardwareSettings(
        reservation_image,
        options.object_from("--mig-config", mig_config),
        options.object_from("--sharing-config", sharing_config),
        options.time_from("--mig-config-delay", mig_config_delay, least=0),
    )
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
            controller = Controller(
                api, Remit(selector), settings, collector, signal_settings, hardware
            )
            async with serve(host, port, lambda: controller.is_ready):
                await controller.run(stop)

    asyncio.run(manage())
