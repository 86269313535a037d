"""`report.html`: one page that needs nothing from the network."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.resources import files

import jinja2
import numpy as np
import pygal
from markupsafe import Markup

from gpuyard.model.arrays import Floats
from gpuyard.replay.model.history import History, JobRecord, ServiceRecord
from gpuyard.replay.results import comparison, service_figures, timelines
from gpuyard.replay.results.summary import Summary, grouped

_POINTS = 240
_QUEUES_CHARTED = 16
_TARGETS_CHARTED = 3
"""A latency above this many times its target is drawn at the top."""
_TIME_UNITS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"

Measure = Callable[[Iterable[JobRecord], Floats], Floats]


def render(summary: Summary, histories: dict[str, History]) -> str:
    start = min(history.start for history in histories.values())
    end = max(start + 1, *(history.end for history in histories.values()))
    edges = np.linspace(start, end, _POINTS + 1)

    def chart(name: str, measure: Measure, top: int | None = None) -> Markup:
        series = {policy: measure(each.records, edges) for policy, each in histories.items()}
        return _chart(name, edges, series, top)

    teams = {name: grouped(each.records, lambda job: job.queue) for name, each in histories.items()}
    use = next(iter(summary.policies.values())).by_queue
    busiest = sorted(use, key=lambda queue: -use[queue].gpu_hours)[:_QUEUES_CHARTED]

    def queue_chart(number: int, queue: str) -> Markup:
        series = {name: timelines.gpus_in_use(each[queue], edges) for name, each in teams.items()}
        return _chart(f"queue-{number}", edges, series, None, size=(470, 200))

    replayed = {name: each for name, each in histories.items() if not each.is_actual}
    rented = {name: timelines.pool_nodes(each.rentals, edges) for name, each in replayed.items()}
    rented = rented if any(each.rentals for each in histories.values()) else {}
    pool_charts = (
        {"Nodes paid for in pools": _chart("pools", edges, rented, None)} if rented else {}
    )
    job_charts = {
        "GPUs in use by jobs": chart(
            "gpus", timelines.gpus_in_use, None if rented else summary.gpus
        ),
        "Jobs waiting": chart("waiting", timelines.jobs_waiting),
    }
    breakdowns = [comparison.by_size(summary), comparison.by_queue(summary)]
    source = files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    page = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    return page.render(
        colours=dict(zip(histories, _COLOURS, strict=False)),
        overview=comparison.overview(summary),
        remarks=comparison.remarks(summary),
        has_jobs=bool(summary.jobs),
        has_actual=len(replayed) < len(histories),
        charts=dict(_service_charts(replayed)) | pool_charts | (job_charts if summary.jobs else {}),
        breakdowns=breakdowns if summary.jobs else [],
        details=comparison.by_queue_and_size(summary),
        queue_charts={name: queue_chart(n, name) for n, name in enumerate(busiest) if len(use) > 1},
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
    style = pygal.style.Style(
        background="transparent",
        colors=_COLOURS[: len(series)][::-1],
        stroke_opacity=1,  # Or lines that overlap blend into a colour that is not in the legend.
        guide_stroke_color="#dde2e8",
        major_guide_stroke_color="#dde2e8",
        font_family="system-ui, sans-serif",
        label_font_size=12,
        major_label_font_size=12,
        title_font_size=13,
    )
    chart = pygal.XY(
        width=size[0],
        height=size[1],
        style=style,
        js=[],
        range=(0, top or max(highest, 1)),
        xrange=(0, span / _TIME_UNITS[unit]),
        x_title=f"{unit} since the start",
        show_dots=False,
        show_legend=False,
        stroke_style={"width": 2},
        max_scale=size[1] // 36,
        disable_xml_declaration=True,
    )
    chart.uuid = name  # Random by default, and the same replay should give the same page.
    for label, values in reversed(series.items()):  # So that the first lies on top.
        points = np.stack([times, values.clip(max=top or np.inf)], axis=1)[~np.isnan(values)]
        chart.add(label, list(map(tuple, points.round(4).tolist())))
    drawing = chart.render_tree()
    for parent in drawing.iter():
        # Its settings for a tooltip script that the page does not load, and a dated comment.
        parent[:] = [each for each in parent if isinstance(each.tag, str) and each.tag != "script"]
    return Markup(pygal.etree.etree.tostring(drawing, encoding="unicode"))
