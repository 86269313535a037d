"""The commands `gpuyard why` and `gpuyard doctor`."""

import asyncio
import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from gpuyard.cli import options
from gpuyard.diagnose.findings import Finding, Report, Severity
from gpuyard.errors import InputError
from gpuyard.kube.api.scope import Scope
from gpuyard.model.units import some

if TYPE_CHECKING:
    from gpuyard.diagnose.cluster_index import ClusterIndex, Owner

_Saved = Annotated[
    list[Path] | None,
    typer.Option(
        "--from", metavar="FILE", help="Saved `kubectl get` output or DCGM metrics, for no cluster."
    ),
]
_Logs = Annotated[list[str] | None, typer.Option(metavar="[POD=]FILE", help="A pod's saved log.")]
_Prometheus = Annotated[
    str | None, typer.Option(metavar="URL", help="Read the last half hour of DCGM's metrics there.")
]
_Token = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="A bearer token for that Prometheus."),
]
_Json = Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")]
_COLOURS = {Severity.FAULT: "red", Severity.WARNING: "yellow", Severity.NOTE: "blue"}


def why(
    name: Annotated[
        str, typer.Argument(metavar="POD", help="A pod, or an owner such as job/train.")
    ],
    namespace: options.Namespace = None,
    saved: _Saved = None,
    logs: _Logs = None,
    prometheus: _Prometheus = None,
    prometheus_token_file: _Token = None,
    scheduler_name: options.SchedulerNames = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    as_json: _Json = False,
) -> None:
    """Say why a pod is waiting, failing or slow, and what to do. Any scheduler's will do."""
    from gpuyard.diagnose import diagnosis
    from gpuyard.diagnose.past import from_events
    from gpuyard.diagnose.subjects import NotFound

    scope = Scope(scheduler_names=options.scheduler_names_from(scheduler_name))
    cluster = kubeconfig, context, prometheus, prometheus_token_file
    try:
        index, subject = _gather(name, namespace, saved, logs, *cluster)
    except NotFound as error:
        past = None if saved else asyncio.run(_from_history(name, namespace, kubeconfig, context))
        if not (past := past or from_events(error.cluster, error.namespace, name)):
            raise
        _show(past, "", as_json)
        return
    assert subject is not None
    _show(diagnosis.why(index, subject, scope), f"No cause found for {subject.title}.", as_json)


def doctor(
    saved: _Saved = None,
    logs: _Logs = None,
    prometheus: _Prometheus = None,
    prometheus_token_file: _Token = None,
    scheduler_name: options.SchedulerNames = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    as_json: _Json = False,
) -> None:
    """Look for faults, waste and risky settings in a whole cluster. Exit 1 if there is a fault."""
    from gpuyard.diagnose import diagnosis

    scope = Scope(scheduler_names=options.scheduler_names_from(scheduler_name))
    index, _ = _gather(
        None, None, saved, logs, kubeconfig, context, prometheus, prometheus_token_file
    )
    if not (index.pods or index.nodes or index.snapshot.kinds):
        raise InputError(
            f"nothing could be read: {'; '.join(index.snapshot.unread) or 'no objects'}"
        )
    _show(report := diagnosis.doctor(index, scope), "Nothing is amiss.", as_json)
    if any(each.severity is Severity.FAULT for each in report.findings):
        raise typer.Exit(1)


def _gather(
    name: str | None,
    namespace: str | None,
    saved: list[Path] | None,
    logs: list[str] | None,
    kubeconfig: Path | None,
    context: str | None,
    prometheus: str | None,
    token_file: Path | None,
) -> tuple["ClusterIndex", "Owner | None"]:
    from gpuyard.diagnose import collect
    from gpuyard.diagnose.subjects import find_subject
    from gpuyard.kube.client.credentials import load_credentials
    from gpuyard.kube.client.rest import Api
    from gpuyard.signals.fetching import Fetcher
    from gpuyard.signals.prometheus import Prometheus

    gc.disable()  # All that is read is kept to the end, so collection would only waste time.
    url = options.url_from("--prometheus", prometheus)
    namespace = options.namespace_from(namespace)
    if saved and url:
        raise InputError("--prometheus: its figures are of now, and those of --from are not")

    def find(index: "ClusterIndex") -> "Owner | None":
        return None if name is None else find_subject(index, name, namespace)

    async def ask() -> tuple["ClusterIndex", "Owner | None"]:
        async with Api(credentials, logs_outages=False) as api, Fetcher() as fetcher:
            history = Prometheus(fetcher, url, token_file) if url else None
            return await collect.from_cluster(api, history, namespace, find)

    if saved:
        index, subject = collect.from_files(saved, find)
    else:
        credentials = load_credentials(kubeconfig, context)
        namespace = namespace or (credentials.namespace if name else None)
        index, subject = asyncio.run(ask())
    collect.add_logs(index, subject, logs or ())
    return index, subject


async def _from_history(
    name: str, namespace: str | None, kubeconfig: Path | None, context: str | None
) -> Report | None:
    from gpuyard.diagnose.past import from_history
    from gpuyard.kube.client.credentials import load_credentials
    from gpuyard.kube.client.rest import Api

    credentials = load_credentials(kubeconfig, context)
    async with Api(credentials, logs_outages=False) as api:
        return await from_history(api, namespace or credentials.namespace, name)


def _show(report: Report, if_none: str, as_json: bool) -> None:
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
        return
    from gpuyard.cli.console import output, printable

    for finding in report.findings:
        _show_finding(finding)
    if not report.findings:
        output.print(printable(if_none), style="bold")
        output.print(printable(f"Checked: {'; '.join(report.checked)}."))
    if report.unread:
        output.print(printable(f"Not read: {'; '.join(report.unread)}."), style="dim")


def _show_finding(finding: Finding) -> None:
    from gpuyard.cli.console import output, printable

    output.print(f"{finding.severity} {finding.code}", style=_COLOURS[finding.severity], end=" ")
    output.print(printable(finding.object))
    output.print(f"  {printable(finding.message)}", style="bold")
    others = [f"Likewise: {some(finding.objects[1:])}."] if len(finding.objects) > 1 else []
    for line in *finding.evidence, *others:
        output.print(f"  - {printable(line)}")
    output.print(f"  Fix: {printable(finding.fix)}\n")
