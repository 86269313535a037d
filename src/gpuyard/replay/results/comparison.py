"""The tables that the terminal and the report both show, with the policies side by side."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpuyard.model.units import counted, format_duration
from gpuyard.replay.inputs.observed import ACTUAL
from gpuyard.replay.results.service_figures import PairFigures, ServiceFigures
from gpuyard.replay.results.summary import Figures, PolicySummary, PoolFigures, Summary

NONE, _UNKNOWN = "-", "unknown"
_GPUS = "Mean GPUs in the cluster"
DELAYS = {"mean": "Mean", "weighted": "Weighted", "median": "Median", "p95": "p95", "p99": "p99"}
_PAIR_MEASURES: dict[str, Callable[[ServiceFigures | PairFigures], str]] = {
    "requests": lambda service: f"{service.requests:,}",
    "within the target": lambda service: if_known(service.attainment, ".2%"),
    "the same after the warm-up": lambda service: if_known(service.attainment_after_warm_up, ".2%"),
    "dropped": lambda service: f"{service.dropped:,}",
    "GPU-hours": lambda service: f"{service.gpu_hours:,.1f}",
}
_SERVICE_MEASURES: dict[str, Callable[[ServiceFigures], str]] = {
    **_PAIR_MEASURES,
    "mean replicas": lambda service: f"{service.mean_replicas:,.1f}",
    "changes of size": lambda service: f"{service.changes:,}",
    "replicas evicted": lambda service: f"{service.evictions:,}",
    "settings": lambda service: service.settings or NONE,
}
_POOL_MEASURES: dict[str, Callable[[PoolFigures], str]] = {
    "cost": lambda pool: if_known(pool.cost, ",.2f"),
    "node-hours": lambda pool: f"{pool.node_hours:,.1f}",
    "nodes bought": lambda pool: f"{pool.nodes_bought:,}",
}


class Comparison(NamedTuple):
    """A table of text, with the policies side by side."""

    title: str
    header: list[str]
    rows: list[list[str]]


def if_known(figure: float | None, form: str) -> str:
    return _UNKNOWN if figure is None else format(figure, form)


def workload_of(summary: Summary) -> str:
    """Return what is replayed, as in `2 services and 975 jobs`."""
    services = max((len(each.services) for each in summary.policies.values()), default=0)
    work = [counted(services, "service")] if services else []
    return " and ".join(work + [counted(summary.jobs, "job")] * bool(summary.jobs or not work))


def title_of(summary: Summary) -> str:
    cluster = f"{counted(summary.nodes, 'node')} with {counted(summary.gpus, 'GPU')}"
    return f"{workload_of(summary)} on {cluster}"


def overview(summary: Summary) -> Comparison:
    """Return the table of headline figures. Rows that are all zero are left out."""
    measures: dict[str, Callable[[PolicySummary], str]] = {
        "Jobs finished": lambda policy: f"{policy.finished:,}",
        "Still running": lambda policy: f"{policy.running:,}",
        "Left waiting": lambda policy: f"{policy.waiting:,}",
        "Dropped": lambda policy: f"{policy.dropped:,}",
        "Of those, at their time limit": lambda policy: f"{policy.timed_out:,}",
        "Mean delay": lambda policy: delay_cell(policy, "mean"),
        "Weighted by GPU time": lambda policy: delay_cell(policy, "weighted"),
        "Median delay": lambda policy: delay_cell(policy, "median"),
        "p95 delay": lambda policy: delay_cell(policy, "p95"),
        "p99 delay": lambda policy: delay_cell(policy, "p99"),
        "Evictions": lambda policy: f"{policy.evictions:,}",
        "GPU time lost": lambda policy: f"{policy.gpu_time_lost:.2%}",
        "GPU use": lambda policy: if_known(policy.gpu_use, ".1%"),
        _GPUS: lambda policy: f"{policy.mean_gpus:,.1f}".removesuffix(".0"),
        "GPUs held at the end": lambda policy: f"{policy.gpus_held_at_end:,g}",
        "First to last event": lambda policy: format_duration(policy.makespan),
    }
    if ACTUAL in summary.policies:
        # A job that still ran when the history ended is replayed only so far, and then lets go.
        del measures["GPUs held at the end"]
    rows = [[name, *map(measure, summary.policies.values())] for name, measure in measures.items()]
    services = next(iter(summary.policies.values())).services
    rows = rows if summary.jobs or not services else []
    for name, first in next(iter(summary.policies.values())).pairs.items():
        pairs = [each.pairs.get(name) for each in summary.policies.values()]
        for what, of_pair in _PAIR_MEASURES.items():
            cells = (of_pair(it) if it else NONE for it in pairs)
            rows.append([f"{first.prefill}+{name}: {what}", *cells])
    for name in services:
        served = [each.services.get(name) for each in summary.policies.values()]
        for what, show in _SERVICE_MEASURES.items():
            rows.append([f"{name}: {what}", *(show(it) if it else NONE for it in served)])
    for name in next(iter(summary.policies.values())).pools:
        pools = [each.pools.get(name) for each in summary.policies.values()]
        for what, tell in _POOL_MEASURES.items():
            rows.append([f"Pool {name}: {what}", *(tell(it) if it else NONE for it in pools)])
    rows = [row for row in rows if _says_something(row)]
    return Comparison(title_of(summary), ["", *summary.policies], rows)


def _says_something(row: list[str]) -> bool:
    cells = set(row[1:])
    if row[0] == _GPUS:
        return len(cells) > 1
    return cells != {"0"} and not (row[0].endswith(": settings") and cells == {NONE})


def by_size(summary: Summary) -> Comparison:
    groups = {name: policy.by_size for name, policy in summary.policies.items()}
    return _breakdown("Delay by job size", "GPUs", groups)


def by_queue(summary: Summary) -> Comparison:
    groups = {name: policy.by_queue for name, policy in summary.policies.items()}
    return _breakdown("GPU time and delay by queue", "Queue", groups)


def by_queue_and_size(summary: Summary) -> Comparison:
    groups = {
        name: {
            f"{queue}, {size}": figures
            for queue, team in policy.by_queue.items()
            for size, figures in team.by_size.items()
        }
        for name, policy in summary.policies.items()
    }
    return _breakdown("Delay by queue and job size", "Queue, GPUs", groups)


def _breakdown(title: str, kind: str, groups: Mapping[str, Mapping[str, Figures]]) -> Comparison:
    rows = [
        [
            group,
            policy,
            f"{figures.jobs:,}",
            f"{figures.finished:,}",
            f"{figures.gpu_hours:,.0f}",
            *(delay_cell(figures, measure) for measure in DELAYS),
            f"{figures.gpu_time_lost:.1%}",
        ]
        for group in next(iter(groups.values()))
        for policy, figures in ((name, each[group]) for name, each in groups.items())
    ]
    header = [kind, "Policy", "Jobs", "Finished", "GPU-hours", *DELAYS.values(), "Lost"]
    return Comparison(title, header, rows)


def delay_cell(figures: Figures, measure: str) -> str:
    seconds = getattr(figures.delay, measure, None)
    return NONE if seconds is None else format_duration(seconds)
