"""The tables that the terminal and the report both show, with the policies side by side."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpuyard.model.units import counted, format_duration
from gpuyard.replay.results.service_figures import PairFigures, ServiceFigures
from gpuyard.replay.results.summary import Figures, PolicySummary, PoolFigures, Summary

_NONE = "-"
_DELAYS = {"mean": "Mean", "weighted": "Weighted", "median": "Median", "p95": "p95", "p99": "p99"}
_PAIR_MEASURES: dict[str, Callable[[ServiceFigures | PairFigures], str]] = {
    "requests": lambda service: f"{service.requests:,}",
    "within the target": lambda service: f"{service.attainment:.2%}",
    "the same after the warm-up": lambda service: f"{service.attainment_after_warm_up:.2%}",
    "dropped": lambda service: f"{service.dropped:,}",
    "GPU-hours": lambda service: f"{service.gpu_hours:,.1f}",
}
_SERVICE_MEASURES: dict[str, Callable[[ServiceFigures], str]] = {
    **_PAIR_MEASURES,
    "mean replicas": lambda service: f"{service.mean_replicas:,.1f}",
    "changes of size": lambda service: f"{service.changes:,}",
    "replicas evicted": lambda service: f"{service.evictions:,}",
    "settings": lambda service: service.settings or _NONE,
}
_POOL_MEASURES: dict[str, Callable[[PoolFigures], str]] = {
    "cost": lambda pool: f"{pool.cost:,.2f}",
    "nodes bought": lambda pool: f"{pool.nodes_bought:,}",
}
_MODELS = {
    "hpa": "Kubernetes' HPA",
    "keda": "KEDA",
    "stack": "a gang scheduler, the HPA and Karpenter",
}


class Comparison(NamedTuple):
    """A table of text, with the policies side by side."""

    title: str
    header: list[str]
    rows: list[list[str]]


def remarks(summary: Summary) -> list[str]:
    """Return a note for each baseline that models a peer, so that nobody takes it for that."""
    models = ((name, _MODELS[name]) for name in summary.policies if name in _MODELS)
    return [f"The policy {name} is our model of {peers}." for name, peers in models]


def overview(summary: Summary) -> Comparison:
    """Return the table of headline figures. Rows that are all zero are left out."""
    measures: dict[str, Callable[[PolicySummary], str]] = {
        "Jobs finished": lambda policy: f"{policy.finished:,}",
        "Still running": lambda policy: f"{policy.running:,}",
        "Left waiting": lambda policy: f"{policy.waiting:,}",
        "Dropped": lambda policy: f"{policy.dropped:,}",
        "Of those, at their time limit": lambda policy: f"{policy.timed_out:,}",
        "Mean delay": lambda policy: _delay(policy, "mean"),
        "Weighted by GPU time": lambda policy: _delay(policy, "weighted"),
        "Median delay": lambda policy: _delay(policy, "median"),
        "p95 delay": lambda policy: _delay(policy, "p95"),
        "p99 delay": lambda policy: _delay(policy, "p99"),
        "Evictions": lambda policy: f"{policy.evictions:,}",
        "GPU time lost": lambda policy: f"{policy.gpu_time_lost:.2%}",
        "GPU use": lambda policy: f"{policy.gpu_use:.1%}",
        "GPUs held at the end": lambda policy: f"{policy.gpus_held_at_end:,g}",
        "First to last event": lambda policy: format_duration(policy.makespan),
    }
    rows = [[name, *map(measure, summary.policies.values())] for name, measure in measures.items()]
    jobs, nodes = counted(summary.jobs, "job"), counted(summary.nodes, "node")
    where = f"{nodes} with {counted(summary.gpus, 'GPU')}"
    title = f"{jobs} on {where}"
    if services := next(iter(summary.policies.values())).services:
        work = counted(len(services), "service")
        title = f"{work} and {title}" if summary.jobs else f"{work} on {where}"
        rows = rows if summary.jobs else []
    for name, first in next(iter(summary.policies.values())).pairs.items():
        pairs = [each.pairs.get(name) for each in summary.policies.values()]
        for what, of_pair in _PAIR_MEASURES.items():
            cells = (of_pair(it) if it else _NONE for it in pairs)
            rows.append([f"{first.prefill}+{name}: {what}", *cells])
    for name in services:
        served = [each.services.get(name) for each in summary.policies.values()]
        for what, show in _SERVICE_MEASURES.items():
            rows.append([f"{name}: {what}", *(show(it) if it else _NONE for it in served)])
    for name in next(iter(summary.policies.values())).pools:
        pools = [each.pools.get(name) for each in summary.policies.values()]
        for what, tell in _POOL_MEASURES.items():
            rows.append([f"Pool {name}: {what}", *(tell(it) if it else _NONE for it in pools)])
    return Comparison(title, ["", *summary.policies], [r for r in rows if _says_something(r)])


def _says_something(row: list[str]) -> bool:
    cells = set(row[1:])
    return cells != {"0"} and not (row[0].endswith(": settings") and cells == {_NONE})


def by_size(summary: Summary) -> Comparison:
    groups = {name: policy.by_size for name, policy in summary.policies.items()}
    return _breakdown("Delay by job size", "GPUs", groups)


def by_queue(summary: Summary) -> Comparison:
    groups = {name: policy.by_queue for name, policy in summary.policies.items()}
    return _breakdown("Use and delay by queue", "Queue", groups)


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
            *(_delay(figures, measure) for measure in _DELAYS),
            f"{figures.gpu_time_lost:.1%}",
        ]
        for group in next(iter(groups.values()))
        for policy, figures in ((name, each[group]) for name, each in groups.items())
    ]
    header = [kind, "Policy", "Jobs", "Finished", "GPU-hours", *_DELAYS.values(), "Lost"]
    return Comparison(title, header, rows)


def _delay(figures: Figures, measure: str) -> str:
    seconds = getattr(figures.delay, measure, None)
    return _NONE if seconds is None else format_duration(seconds)
