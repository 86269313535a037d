"""The command `gpuyard run`."""

import asyncio
import gc
import logging
import re
from contextlib import AsyncExitStack
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from gpuyard.cli import options
from gpuyard.cli.signals import on_stop_signal
from gpuyard.errors import InputError
from gpuyard.history.settings import DEFAULT_RETENTION, VARIABLE, HistorySettings
from gpuyard.kube.api.scope import Scope, WebhookOptions
from gpuyard.model.nodes import Autoscaler

if TYPE_CHECKING:
    from gpuyard.kube.controller.admission.registration import Address
    from gpuyard.kube.executors.activation.activators import ActivatorAddress, ActivatorPods


def run(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to serve HTTP.")
    ] = "127.0.0.1:8420",
    requires_token: Annotated[
        bool | None,
        typer.Option(
            "--require-token/--no-require-token",
            help="Callers from elsewhere need a Kubernetes token. "
            "Default: they do, unless --listen is a loopback address.",
        ),
    ] = None,
    tls_listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Serve HTTPS here too, where tenants can sign in with a token.",
        ),
    ] = None,
    tls_dir: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Where its tls.crt and tls.key are."),
    ] = None,
    audit_log: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Append the audit lines here, and not to stdout."),
    ] = None,
    history: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar=VARIABLE,
            show_envvar=False,
            help="Keep every run in sqlite:///FILE or postgresql://USER@HOST/DATABASE. "
            f"Default: ${VARIABLE}, which keeps a password out of the arguments.",
        ),
    ] = None,
    history_retention: Annotated[
        str, typer.Option(metavar="TIME", help="How long the history keeps what has ended.")
    ] = DEFAULT_RETENTION,
    node_selector: options.NodeSelector = "",
    scheduler_name: options.SchedulerNames = None,
    shadow: Annotated[
        bool,
        typer.Option("--shadow", help="Change nothing, and tell what gpuyard would have done."),
    ] = False,
    manifests: Annotated[
        list[Path] | None,
        typer.Option(
            "--filename", "-f", metavar="MANIFESTS", help="Queues and scalers for --shadow to try."
        ),
    ] = None,
    webhook: Annotated[
        str | None,
        typer.Option(
            metavar="NS/SERVICE|HOST:PORT",
            help="Serve the admission webhook, which the API server reaches here.",
        ),
    ] = None,
    webhook_listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Where the webhook listens. Default: :8443 behind a Service, else as --webhook.",
        ),
    ] = None,
    stand_in_for_kueue: Annotated[
        bool, typer.Option("--stand-in-for-kueue", help="The webhook lifts Kueue's suspend.")
    ] = False,
    tolerate_gpu_taint: Annotated[
        bool,
        typer.Option(
            "--tolerate-gpu-taint", help="The webhook lets GPU pods past the taint nvidia.com/gpu."
        ),
    ] = False,
    keep_gpu_nodes_clear: Annotated[
        bool,
        typer.Option("--keep-gpu-nodes-clear", help="The webhook keeps other pods off GPU nodes."),
    ] = False,
    admission_policy: Annotated[
        bool, typer.Option(help="With --webhook and no chart, apply `gpuyard policy` at the start.")
    ] = True,
    usage_half_life: options.UsageHalfLife = options.DEFAULT_HALF_LIFE,
    override_budgets_after: Annotated[
        str,
        typer.Option(
            metavar="TIME",
            help="How long a PodDisruptionBudget may block a guarantee, unless the borrower's "
            "GpuQueue sets maxBudgetWait.",
        ),
    ] = options.DEFAULT_BUDGET_WAIT,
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
    activator: Annotated[
        str | None,
        typer.Option(
            metavar="NS/NAME|IP:PORT",
            help="Where `gpuyard activator` runs, for scalers that name a `service`: in the pods "
            "of NS with the label gpuyard.io/activator=NAME, or at this address.",
        ),
    ] = None,
    node_autoscaler: Annotated[
        Autoscaler | None,
        typer.Option(
            help="The node autoscaler that runs beside gpuyard. Default: by the nodes' labels."
        ),
    ] = None,
    quarantine_budget: Annotated[
        str,
        typer.Option(metavar="N%", help="The most GPU nodes that may be in quarantine at once."),
    ] = "20%",
    mig_config: Annotated[
        str | None,
        typer.Option(metavar="NS/NAME", help="The MIG manager's ConfigMap, for mixed layouts."),
    ] = None,
    mig_config_delay: Annotated[
        str,
        typer.Option(
            metavar="TIME", help="How long a change to that ConfigMap takes to reach a node."
        ),
    ] = "90s",
    sharing_config: Annotated[
        str | None,
        typer.Option(metavar="NS/NAME", help="The device plugin's ConfigMap, for time-slicing."),
    ] = None,
    reshape_timeout: Annotated[
        str, typer.Option(metavar="TIME", help="How long a node may take to show a new layout.")
    ] = "10m",
    reservation_image: Annotated[
        str, typer.Option(metavar="IMAGE", help="The image of the GPU reservation pods.")
    ] = "ubuntu:24.04",
    max_evictions_per_hour: Annotated[
        str,
        typer.Option(
            metavar="PODS",
            help="The most pods evicted on behalf of any one queue in an hour, or `unlimited`.",
        ),
    ] = "200",
    max_node_removals_per_hour: Annotated[
        str,
        typer.Option(metavar="NODES", help="The most nodes deleted in an hour, or `unlimited`."),
    ] = "20",
    max_hourly_cost: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="PRICE", help="The most that all pools may cost. Default: no limit."
        ),
    ] = None,
    lease: Annotated[
        str | None,
        typer.Option(
            metavar="NS/NAME", help="The Lease whose holder leads. Default: kube-system/gpuyard."
        ),
    ] = None,
    leader_election: Annotated[
        bool, typer.Option(help="Elect a leader. Without that, run only one process.")
    ] = True,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log every bind.")] = False,
) -> None:
    """Manage a cluster: place the pods that say `schedulerName: gpuyard`, and scale services."""
    import uvloop

    from gpuyard.kube.api.resources.overrides import read_overrides
    from gpuyard.kube.api.reviews import Reviewer
    from gpuyard.kube.client.credentials import load_credentials
    from gpuyard.kube.client.rest import Api
    from gpuyard.kube.client.side_thread import SideThread
    from gpuyard.kube.client.tasks import in_background
    from gpuyard.kube.controller.admission.webhook import serve_webhook
    from gpuyard.kube.controller.leader_election.election import CALL_TIMEOUT, USUAL_LEASE, Election
    from gpuyard.kube.controller.leader_election.failover import Failover
    from gpuyard.kube.controller.leader_election.watchdog import Watchdog
    from gpuyard.kube.controller.loop import Controller
    from gpuyard.kube.controller.shadow import Shadow
    from gpuyard.kube.executors.audit.log_file import AuditLog
    from gpuyard.kube.executors.hardware.node_configurator import HardwareSettings
    from gpuyard.kube.translate.endpoints import SignalSettings
    from gpuyard.signals.process import CollectorProcess
    from gpuyard.web.listeners import TlsPort, serving
    from gpuyard.web.metrics import Metrics
    from gpuyard.web.relay import COMMAND, Relay
    from gpuyard.web.server import application
    from gpuyard.web.tokens import Gate, needs_token
    from gpuyard.web.views.routes import Views
    from gpuyard.web.views.why import Cluster

    webhook_options = WebhookOptions(stand_in_for_kueue, tolerate_gpu_taint, keep_gpu_nodes_clear)
    _check_modes(
        shadow,
        bool(manifests),
        bool(webhook),
        webhook_options != WebhookOptions() or bool(webhook_listen),
    )
    if audit_log and shadow:
        raise InputError("--audit-log: it tells of changes, and --shadow changes nothing")
    if activator and shadow:
        raise InputError("--activator: it gets Services' requests, and --shadow changes nothing")
    activators = _activators(activator) if activator else None
    kept = _history_settings(history, history_retention, shadow)
    scope = Scope(
        options.selector_from(node_selector),
        options.scheduler_names_from(scheduler_name),
        is_read_only=shadow,
        webhook=webhook_options if webhook else None,
    )
    overrides = read_overrides(manifests or ())
    addresses = _webhook_addresses(webhook, webhook_listen) if webhook else None
    settings = options.settings_from(usage_half_life, override_budgets_after)
    settings = replace(
        settings,
        node_autoscaler=node_autoscaler,
        quarantine_budget=options.share_from("--quarantine-budget", quarantine_budget),
        repartition_timeout=options.time_from("--reshape-timeout", reshape_timeout, least=1),
        mixes_layouts=mig_config is not None,
        rate_limits=options.rate_limits_from(
            max_evictions_per_hour, max_node_removals_per_hour, max_hourly_cost
        ),
    )
    lease_name = options.object_from("--lease", lease) or USUAL_LEASE
    hardware = HardwareSettings(
        reservation_image,
        options.object_from("--mig-config", mig_config),
        options.object_from("--sharing-config", sharing_config),
        options.time_from("--mig-config-delay", mig_config_delay, least=0),
    )
    url = options.url_from("--prometheus", prometheus)
    signal_settings = SignalSettings(options.scrape_interval_from(scrape_interval), dcgm_namespace)
    address = options.address_from("--listen", listen)
    if bool(tls_listen) != bool(tls_dir):
        raise InputError("--tls-listen and --tls-dir: each needs the other")
    tls = None
    if tls_listen and tls_dir:
        tls = TlsPort(options.address_from("--tls-listen", tls_listen), tls_dir)
    credentials = load_credentials(kubeconfig, context)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("gpuyard").setLevel(logging.DEBUG if verbose else logging.INFO)

    async def manage(audit: AuditLog) -> None:
        stop = asyncio.Event()
        on_stop_signal(stop.set)
        own_lease = lease_name if leader_election and not shadow else None
        side, watchdog = SideThread(), Watchdog()
        lease_api = Api(credentials, CALL_TIMEOUT, logs_outages=False)
        failover = Failover(Election(lease_api, own_lease, watchdog.is_stuck), side)
        async with (
            side,
            side.entered(lease_api),
            side.entered(failover.election),
            Api(credentials, may_write=failover.may_act) as api,
            Api(credentials, logs_outages=False) as serving_api,  # A standby serves too.
            CollectorProcess(url, prometheus_token_file) as collector,
            AsyncExitStack() as servers,
        ):
            parts = api, scope, settings, collector, signal_settings
            acting = hardware, failover, kept, activators
            loop = Shadow(*parts, overrides) if shadow else Controller(*parts, *acting)
            if addresses:
                admitting = serve_webhook(serving_api, loop.informers, *addresses, admission_policy)
                await servers.enter_async_context(admitting)
            report = loop.report if isinstance(loop, Shadow) else None
            metrics = Metrics(loop, audit, loop.history if isinstance(loop, Controller) else None)
            cluster = Cluster.of(kubeconfig, context, scope.scheduler_names)
            views = Views(loop, loop if isinstance(loop, Controller) else None, cluster)
            loop.audit.readers += audit.write, metrics.count, views.recorder.note_decision
            loop.after_cycle = metrics.note_cycle
            served = application(loop, metrics, address[0], report, watchdog.is_stuck, views)
            status, relay = loop.engine.status, Relay(serving_api, lambda: loop.another_leads)
            is_needed = needs_token(address[0], requires_token)
            gate = Gate(Reviewer(serving_api), status.namespaces, is_needed, relay.viewer_of)
            served.middlewares.extend([gate.admit, relay.ask_leader])
            if isinstance(loop, Controller):
                loop.answers[COMMAND] = relay.answer
            async with (
                side.entered(serving(served, address, tls, relay)),
                in_background(tasks := asyncio.TaskGroup()),
            ):
                if tls:
                    tasks.create_task(side.run(tls.reload_forever()))
                tasks.create_task(side.run(watchdog.watch_forever(lambda: status.progress)))
                tasks.create_task(views.recorder.record_forever())
                await loop.run(stop)

    with AuditLog(audit_log) as audit:
        collect_seldom()
        uvloop.run(manage(audit))


def collect_seldom() -> None:
    """Make garbage collection rare: a full one stops everything, and we make few cycles."""
    gc.freeze()
    gc.set_threshold(20_000)


def _check_modes(
    is_shadow: bool, has_overrides: bool, has_webhook: bool, has_webhook_options: bool
) -> None:
    if has_overrides and not is_shadow:
        raise InputError("-f: manifests are for --shadow. Otherwise apply them with kubectl")
    if has_webhook and is_shadow:
        raise InputError("--webhook: it changes pods, and --shadow changes nothing")
    if has_webhook_options and not has_webhook:
        raise InputError("--webhook: it must be given for its options to have any effect")


def _history_settings(url: str | None, retention: str, is_shadow: bool) -> HistorySettings | None:
    seconds = options.time_from("--history-retention", retention, least=1)
    if not url:
        return None
    if is_shadow:
        raise InputError(f"--history: --shadow keeps none. Leave it out, and unset ${VARIABLE}")
    from gpuyard.history.database import Database

    Database(url).close()  # So that a bad URL ends it before anything is begun.
    return HistorySettings(url, seconds)


def _activators(text: str) -> "ActivatorPods | ActivatorAddress":
    from gpuyard.kube.executors.activation.activators import ActivatorAddress, ActivatorPods

    if ":" not in text:
        return ActivatorPods(*(options.object_from("--activator", text) or "").split("/"))
    host, port = options.address_from("--activator", text)
    try:
        return ActivatorAddress(str(ip_address(host)), port)
    except ValueError:
        raise InputError(f"--activator: {host!r} is not an IP address") from None


def _webhook_addresses(webhook: str, listen: str | None) -> tuple["Address", tuple[str, int]]:
    """Return the address that the API server calls, and the one that we listen on."""
    from gpuyard.kube.controller.admission.registration import Address

    if ":" in webhook:
        called = Address(*options.address_from("--webhook", webhook))
        if not re.fullmatch(r"[\w.:-]+", called.host, re.ASCII):
            raise InputError(f"--webhook: {webhook!r} is neither HOST:PORT nor NAMESPACE/SERVICE")
    else:
        namespace, _, name = (options.object_from("--webhook", webhook) or "").partition("/")
        called = Address(f"{name}.{namespace}.svc", 443, (namespace, name))
    usual = ":8443" if called.service else webhook
    return called, options.address_from("--webhook-listen", listen or usual)
