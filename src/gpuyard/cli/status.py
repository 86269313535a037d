"""The command `gpuyard status`."""

import asyncio
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from gpuyard.cli import options
from gpuyard.cli.pause import describe_paused
from gpuyard.model.resources import CARD, describe_gpus
from gpuyard.model.units import counted, format_duration

if TYPE_CHECKING:
    from gpuyard.kube.informers.overview import Overview, PendingWorkload

_COLUMNS = {
    "In use": "inUse",
    "Guarantee": "guaranteed",
    "Borrowed": "borrowed",
    "Fair share": "fairShare",
    "Limit": "limit",
    "Wanted": "waitingGpus",
}
_SERVICE_COLUMNS = {
    "Replicas": "currentReplicas",
    "Ready": "readyReplicas",
    "Desired": "desiredReplicas",
    "Spare": "spareReplicas",
    "Requests/s": "requestsPerSecond",
}
_POOL_COLUMNS = {
    "Pool": "name",
    "Nodes": "nodes",
    "Arriving": "arriving",
    "Leaving": "leaving",
    "Cost/h": "hourlyCost",
}
_WAITERS_SHOWN = 20


def status(
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace",
            "-n",
            metavar="NS",
            help="Only this namespace and its queues. Default: all, if you may read the cluster.",
        ),
    ] = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    node_selector: options.NodeSelector = "",
    scheduler_name: options.SchedulerNames = None,
    usage_half_life: options.UsageHalfLife = options.DEFAULT_HALF_LIFE,
    as_json: Annotated[bool, typer.Option("--json", help="Print all of it as JSON.")] = False,
) -> None:
    """Show each queue's use against its guarantee, each service and pool, and who waits and why."""
    from gpuyard.kube.api.scope import Scope
    from gpuyard.kube.client.credentials import load_credentials
    from gpuyard.kube.client.rest import Api
    from gpuyard.kube.informers.overview_reader import read_overview

    scope = Scope(
        options.selector_from(node_selector), options.scheduler_names_from(scheduler_name)
    )
    namespace = options.namespace_from(namespace)
    settings = options.settings_from(usage_half_life)
    credentials = load_credentials(kubeconfig, context)

    async def look() -> "Overview":
        async with Api(credentials, logs_outages=False) as api:
            return await read_overview(api, scope, settings, namespace, credentials.namespace)

    seen = asyncio.run(look())
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(seen)).decode())
    else:
        _show(seen)


def _show(seen: "Overview") -> None:
    from gpuyard.cli.console import output, printable, show_table

    if seen.paused:
        output.print(describe_paused(seen.paused), style="bold yellow")
    title = "{inUse:.12g} of {total:.12g} GPUs in use, on ".format(**seen.gpus) + counted(
        seen.nodes, "node"
    )
    show_table(title, ["Queue", *_COLUMNS], _tree_rows(seen.queues, None, ""))
    if planned := _describe_planned(seen):
        output.print(planned)
    for queue in seen.queues:
        for problem in queue["problems"]:
            output.print(printable(f"Queue {queue['name']}: {problem}"), style="yellow")
    if seen.services:
        show_table("Services", ["Scaler", *_SERVICE_COLUMNS, "Latency"], map(_row, seen.services))
    for service in seen.services:
        for problem in service["problems"]:
            name = "{namespace}/{name}".format(**service)
            output.print(printable(f"Scaler {name}: {problem}"), style="yellow")
    if seen.pools:
        rows = (
            ["-" if it[key] is None else str(it[key]) for key in _POOL_COLUMNS.values()]
            for it in seen.pools
        )
        show_table("Pools", list(_POOL_COLUMNS), rows)
    for pool in seen.pools:
        for problem in pool["problems"]:
            output.print(printable(f"Pool {pool['name']}: {problem}"), style="yellow")
    if seen.reservations:
        headings = ["Reservation", "Phase", "Start", "End", "GPUs", "For"]
        show_table("Advance reservations", headings, map(_reservation_row, seen.reservations))
    for reservation in seen.reservations:
        for problem in reservation["problems"]:
            output.print(printable(f"Reservation {reservation['name']}: {problem}"), style="yellow")
    for node in seen.hardware:
        output.print(printable(f"Node {node.name}: {node.message}"), style="yellow")
    for job in seen.delayed[:_WAITERS_SHOWN]:
        output.print(printable(f"Job {job.namespace}/{job.name}: {job.message}"))
    if more_jobs := len(seen.delayed[_WAITERS_SHOWN:]):
        output.print(f"{more_jobs:,} more Jobs lack pods. --json lists them all.")
    if seen.delayed:
        output.print("`gpuyard why` tells whether anything else keeps a Job from making pods.")
    if not (seen.waiting or seen.delayed):
        output.print("Nothing waits.")
    _show_waiting(seen.waiting)


def _describe_planned(seen: "Overview") -> str:
    if (planned := seen.planned) is None:
        return "These figures are not the controller's, so they leave out what it has planned."
    ordered = f"{counted(planned.ordered_nodes, 'node')} with {_gpus(planned.ordered_gpus)}"
    stopping = seen.stopping_gpus or 0
    sentences = {
        f"In use by pods that are stopping: {_gpus(stopping)}.": stopping,
        f"On order: {ordered}.": planned.ordered_nodes,
        f"Kept for waiting pods: {_gpus(planned.nominated_gpus)}.": planned.nominated_gpus,
        f"Kept for spare replicas: {_gpus(planned.spare_gpus)}.": planned.spare_gpus,
    }
    return " ".join(sentence for sentence, amount in sentences.items() if amount)


def _show_waiting(waiting: "list[PendingWorkload]") -> None:
    """Show each on a line of its own, but for the pods of one owner that were told the same."""
    from gpuyard.cli.console import output, printable

    alike: dict[object, list[PendingWorkload]] = {}
    for each in waiting:
        key = (each.namespace, each.owner, each.message) if each.owner else id(each)
        alike.setdefault(key, []).append(each)
    groups = list(alike.values())
    for first, *others in groups[:_WAITERS_SHOWN]:
        size = f"{counted(first.pods, 'pod')}, {_gpus(first.gpus)}"
        waited = format_duration(first.waited_seconds)
        more = f", and {len(others):,} more of {first.owner}" if others else ""
        line = f"{first.namespace}/{first.name} ({size}) has waited {waited}{more}"
        output.print(printable(line), style="bold")
        output.print(f"  {printable(first.message)}")
    if rest := sum(map(len, groups[_WAITERS_SHOWN:])):
        output.print(f"{rest:,} more wait. --json and `gpuyard jobs` list them all.")


def _gpus(amount: float) -> str:
    return describe_gpus(round(amount * CARD))


def _reservation_row(reservation: dict[str, Any]) -> list[str]:
    cells = (reservation[key] for key in ("name", "phase", "start", "end", "gpus"))
    whom = ", ".join(reservation["queues"]) or "maintenance"
    return [*("-" if each is None else str(each) for each in cells), whom]


def _row(service: dict[str, Any]) -> list[str]:
    figures = (
        "-" if service[key] is None else f"{service[key]:.12g}" for key in _SERVICE_COLUMNS.values()
    )
    latency = ", ".join(f"{name} {time}" for name, time in (service["latency"] or {}).items())
    return ["{namespace}/{name}".format(**service), *figures, latency or "-"]


def _tree_rows(queues: list[dict[str, Any]], parent: str | None, stem: str) -> Iterator[list[str]]:
    """A queue whose parent is not among them stands at the top."""
    names = {each["name"] for each in queues}
    children = [it for it in queues if (it["parent"] if it["parent"] in names else None) == parent]
    for queue in children:
        twig, below = ("└─ ", "   ") if queue is children[-1] else ("├─ ", "│  ")
        if not parent:
            twig = below = ""
        figures = ("-" if queue[key] is None else f"{queue[key]:.12g}" for key in _COLUMNS.values())
        yield [stem + twig + queue["name"], *figures]
        yield from _tree_rows(queues, queue["name"], stem + below)
