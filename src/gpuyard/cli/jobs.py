"""The command `gpuyard jobs`."""

import asyncio
import time
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from gpuyard.cli import options
from gpuyard.errors import InputError
from gpuyard.model.units import format_duration

if TYPE_CHECKING:
    from gpuyard.kube.api.job_rows import JobList, JobRow

_HEADER = "NAME", "QUEUE", "USER", "STATE", "GPUS", "PLACE", "START", "RUN", "LEFT", "REASON"


def jobs(
    namespace: options.Namespace = None,
    everywhere: options.AllNamespaces = False,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's.")] = None,
    queue: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this queue's and its children's.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Also those that have ended since a date, or in the last `7d`, from the history.",
        ),
    ] = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the rows as JSON.")] = False,
) -> None:
    """List the workloads that run, wait or are held, each with its place in line."""
    from gpuyard.kube.api.job_rows import JobList
    from gpuyard.kube.api.queries import ask
    from gpuyard.kube.client.credentials import load_credentials
    from gpuyard.kube.client.rest import Api

    if namespace and everywhere:
        raise InputError("--namespace and --all-namespaces exclude each other")
    start = None if since is None else str(options.moment_from("--since", since))
    credentials = load_credentials(kubeconfig, context)
    scope = None if everywhere else options.namespace_from(namespace) or credentials.namespace

    async def look() -> JobList:
        async with Api(credentials, logs_outages=False) as api:
            return await ask(api, scope, "jobs", JobList, user=user, queue=queue, since=start)

    found = asyncio.run(look())
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(found)).decode())
    else:
        _show(found, scope)


def _show(found: "JobList", namespace: str | None) -> None:
    from gpuyard.cli.console import errors, output, show_columns

    if not found.jobs:
        output.print(
            f"No workloads in the namespace {namespace}." if namespace else "No workloads."
        )
    elif namespace:
        show_columns(_HEADER, map(_cells, found.jobs))
    else:
        show_columns(["NAMESPACE", *_HEADER], ([it.namespace, *_cells(it)] for it in found.jobs))
    for note in found.notes:
        errors.print(note)


def _cells(job: "JobRow") -> list[str]:
    left = job.time_left_seconds
    return [
        *(job.name, job.queue, job.user, job.state, f"{job.gpus:.12g}"),
        str(job.position or "-"),
        _start_of(job),
        format_duration(job.ran_seconds) if job.ran_seconds or job.running_pods else "-",
        "-" if left is None else format_duration(left),
        job.reason or "-",
    ]


def _start_of(job: "JobRow") -> str:
    if not job.estimated_start:
        return "unknown" if job.position else "-"
    wait = datetime.fromisoformat(job.estimated_start).timestamp() - time.time()
    return f"in {format_duration(wait)}" if wait >= 1 else "now"
