"""`report.html`: one page that needs nothing from the network."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
from markupsafe import Markup

from gpuyard.model.arrays import Floats
from gpuyard.replay.model.history import History, ServiceRecord
from gpuyard.replay.results import comparison, pages, service_figures, timelines
from gpuyard.replay.results.assumptions import foremost
from gpuyard.replay.results.digest import Digest
from gpuyard.replay.results.summary import Summary

_POINTS = 240
_QUEUES_CHARTED = 16
_TARGETS_CHARTED = 3
"""A latency above this many times its target is drawn at the top."""
_TIME_UNITS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}


def render(summary: Summary, digests: dict[str, Digest]) -> str:
    histories = {policy: digest.history for policy, digest in digests.items()}
    start = min(history.start for history in histories.values())
    end = max(start + 1, *(history.end for history in histories.values()))
    edges = np.linspace(start, end, _POINTS + 1)

    def series_of(spans: Callable[[Digest], Iterable[Floats]]) -> dict[str, Floats]:
        return {policy: timelines.means(spans(each), edges) for policy, each in digests.items()}

    use = next(iter(summary.policies.values())).by_queue
    busiest = sorted(use, key=lambda queue: -use[queue].gpu_hours)[:_QUEUES_CHARTED]

    def queue_chart(number: int, queue: str) -> Markup:
        series = series_of(lambda it: [it.held_by_queue[queue]])
        return _chart(f"queue-{number}", edges, series, None, size=(470, 200))

    replayed = {name: each for name, each in histories.items() if not each.is_actual}
    rented = {name: timelines.pool_nodes(each.rentals, edges) for name, each in replayed.items()}
    rented = rented if any(each.rentals for each in histories.values()) else {}
    pool_charts = (
        {"Nodes paid for in pools": _chart("pools", edges, rented, None)} if rented else {}
    )
    # What really happened may have had a larger cluster.
    gpus = max(summary.gpus, *(each.mean_gpus for each in summary.policies.values()))
    held = series_of(lambda it: it.held_by_queue.values())
    job_charts = {
        "GPUs held by jobs": _chart("gpus", edges, held, None if rented else gpus),
        "Jobs waiting": _chart("waiting", edges, series_of(lambda it: [it.waiting]), None),
    }
    breakdowns = [comparison.by_size(summary), comparison.by_queue(summary)]
    return pages.render(
        "report",
        list(histories),
        overview=comparison.overview(summary),
        input=summary.input,
        origin=summary.origin,
        remarks=foremost(summary.assumptions),
        warnings=[*summary.failure_messages, *summary.warnings],
        assumptions=[each.text for each in summary.assumptions.values()],
        has_jobs=bool(summary.jobs),
        charts=dict(_service_charts(replayed)) | pool_charts | (job_charts if summary.jobs else {}),
        breakdowns=breakdowns if summary.jobs else [],
        details=comparison.by_queue_and_size(summary),
        queue_charts={name: queue_chart(n, name) for n, name in enumerate(busiest) if len(use) > 1},
        queues=len(use),
        policies=summary.policies,
    )


def _service_charts(histories: dict[str, History]) -> Iterator[tuple[str, Markup]]:
    charted = {
        policy: [*(pair.whole for pair in each.pairs), *each.services]
        for policy, each in histories.items()
    }
    pairs = len(next(iter(histories.values())).pairs)
    for number, first in enumerate(next(iter(charted.values()))):
        records = {policy: each[number] for policy, each in charted.items()}
        scaler, traffic = first.service.scaler, first.service.traffic
        name, is_pair = scaler.name, number < pairs
        slo = scaler.slo if is_pair else scaler.slo.for_role(scaler.role)
        edges = np.linspace(traffic.begin, max(traffic.end, traffic.begin + 1), _POINTS + 1)
        plots: dict[str, Callable[[ServiceRecord, Floats], Floats]] = {
            "requests a second": service_figures.load,
            "replicas, starting and draining ones included": timelines.replicas,
        }
        plots = {} if is_pair else plots  # Each half has those two.
        tops: dict[str, float] = {}
        for measure, target in slo.targets.items():
            title = f"p{slo.percentile:g} {measure} in seconds, for a target of {target:g}"
            plots[title] = partial(service_figures.latency, measure)
            tops[title] = _TARGETS_CHARTED * target
        for index, (title, plot) in enumerate(plots.items()):
            series = {policy: plot(record, edges) for policy, record in records.items()}
            chart = _chart(f"service-{number}-{index}", edges, series, tops.get(title), (960, 220))
            yield f"{name}: {title}", chart


def _chart(
    name: str,
    edges: Floats,
    series: dict[str, Floats],
    top: float | None,
    size: tuple[int, int] = (960, 300),
) -> Markup:
    span = edges[-1] - edges[0]
    unit = next((unit for unit, long in _TIME_UNITS.items() if span >= 3 * long), "seconds")
    times = ((edges[:-1] + edges[1:]) / 2 - edges[0]) / _TIME_UNITS[unit]
    highest = max(float(np.nan_to_num(values).max()) for values in series.values())
    lines = {}
    for label, values in series.items():
        points = np.stack([times, values.clip(max=top or np.inf)], axis=1)[~np.isnan(values)]
        lines[label] = list(map(tuple, points.round(4).tolist()))
    return pages.chart(
        name,
        lines,
        size,
        range=(0, top or max(highest, 1)),
        xrange=(0, span / _TIME_UNITS[unit]),
        x_title=f"{unit} since the start",
        show_dots=False,
    )
