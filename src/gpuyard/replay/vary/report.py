"""A curve as tables and charts, with a row for each value and policy."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from gpuyard.model.units import counted, format_duration
from gpuyard.replay.results import pages, terms, verdict
from gpuyard.replay.results.assumptions import foremost
from gpuyard.replay.results.comparison import (
    DELAYS,
    NONE,
    Comparison,
    if_known,
    title_of,
    workload_of,
)
from gpuyard.replay.results.report import date_of
from gpuyard.replay.vary.curve import Curve, Point

_HEIGHT = 230
_CHARACTERS_ACROSS, _LONGEST_LABEL = 40, 12
_DELAY_TICKS = {
    "0 s": 0,
    "1 min": 60,
    "10 min": 600,
    "1 h": 3600,
    "6 h": 21_600,
    "1 d": 86_400,
    "7 d": 604_800,
    "30 d": 2_592_000,
}
# Delays range from nothing to days, so their scale is logarithmic from about this many seconds.
_DELAY_KNEE = 30.0


class _Measure(NamedTuple):
    """A column of a table, and a chart if it has a caption."""

    heading: str
    of: Callable[[Any], float | None]
    form: str | None
    """How it is formatted. None is as a delay."""
    caption: str | None = None

    def cell(self, figures: object) -> str:
        figure = self.of(figures)
        if self.form:
            return if_known(figure, self.form)
        return NONE if figure is None else format_duration(figure)


class _Section(NamedTuple):
    title: str
    figures: Callable[[Point], Mapping[str, Any]]
    """The figures of one point, by policy."""
    measures: list[_Measure]


def _delay(name: str, caption: str) -> _Measure:
    return _Measure(DELAYS[name], lambda it: getattr(it.delay, name, None), None, caption)


_OF_JOBS = [
    _Measure("Finished", attrgetter("finished"), ","),
    _delay("mean", "Mean delay"),
    _delay("weighted", "Delay weighted by GPU time"),
    _delay("p95", "p95 delay"),
    _Measure("Lost", attrgetter("gpu_time_lost"), ".2%", "GPU time lost"),
]
_USE = _Measure("Use", attrgetter("gpu_use"), ".1%")
_OF_SERVICES = [
    _Measure("Within the target", attrgetter("attainment"), ".2%", "Requests within the target"),
    _Measure("Dropped", attrgetter("dropped"), ","),
    _Measure("GPU-hours", attrgetter("gpu_hours"), ",.1f", "GPU-hours"),
]
_OF_POOLS = [
    _Measure("Cost", attrgetter("cost"), ",.2f", "Cost"),
    _Measure("Node-hours", attrgetter("node_hours"), ",.1f", "Node-hours"),
]


def title(curve: Curve) -> str:
    summaries = [point.summary for point in curve.points if point.summary.policies]
    titles = set(map(title_of, summaries))
    subject = titles.pop() if len(titles) == 1 else workload_of(summaries[0])
    return f"{subject}, for {counted(len(curve.points), 'value')} of {curve.field}"


def remarks(curve: Curve) -> list[str]:
    """Return the foremost assumptions that hold for every value."""
    first, *others = (foremost(point.summary.assumptions) for point in curve.points)
    return [sentence for sentence in first if all(sentence in each for each in others)]


def tables(curve: Curve) -> list[Comparison]:
    return [_table(curve, section) for section in _sections(curve)]


def render(curve: Curve) -> str:
    summaries = [point.summary for point in curve.points]
    policies = list(dict.fromkeys(name for each in summaries for name in each.policies))
    figures = [each for summary in summaries for each in summary.policies.values()]
    sections = []
    for section in _sections(curve):
        charts = list(_charts(curve, section, policies))
        drawn = {None, *(each.caption for each in charts)}
        uncharted = [each.caption for each in section.measures if each.caption not in drawn]
        table = _table(curve, section)
        sections.append(
            (table._replace(header=[curve.field, *table.header[1:]]), charts, uncharted)
        )
    length = format_duration(max(each.makespan for each in figures))
    origin = date_of(summaries[0], 0.0)
    dates = f"on a clock that starts at {origin}" if origin else "and the input gives no dates"
    values = ", ".join(point.value for point in curve.points)
    return pages.render(
        "curve",
        policies,
        subject=f"{title(curve)}: {values}",
        input=summaries[0].input,
        period=f"The longest replay covers {length}, {dates}.",
        meanings=terms.POLICIES,
        remarks=remarks(curve),
        warnings=[*curve.failure_messages, *curve.warnings],
        verdicts=dict(_verdicts(curve, policies)),
        has_jobs=bool(summaries[0].jobs),
        sections=sections,
        terms=terms.terms_for(figures),
        assumptions=curve.told_once(
            [[a.text for a in it.assumptions.values()] for it in summaries]
        ),
    )


def _verdicts(curve: Curve, policies: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield for each policy a heading, and the sentences on its last value against its first."""
    for policy in policies:
        points = [each for each in curve.points if policy in each.summary.policies]
        first, last = points[0], points[-1]
        before, after = first.summary.policies[policy], last.summary.policies[policy]
        heading = f"Under {policy}, with {curve.field}={last.value}"
        if first is last:
            yield heading, verdict.alone(after)
            continue
        told: list[str] = []
        if curve.queue:
            own = first.queue[policy], last.queue[policy]
            rest = first.other_queues[policy], last.other_queues[policy]
            told += verdict.change_of_delay(f"queue {curve.queue}", *own)
            told += verdict.change_of_delay("the other queues", *rest)
        told += verdict.differences(before, after)
        delays = {
            it.value: delay.mean for it in points if (delay := it.summary.policies[policy].delay)
        }
        if len(delays) > 2 and len(set(delays.values())) > 1:
            best = min(delays, key=delays.__getitem__)
            least = format_duration(delays[best])
            told.append(f"Of all the values, {best} gives the least mean delay: {least}.")
        yield f"{heading}, compared with {first.value}", told


def _sections(curve: Curve) -> Iterator[_Section]:
    def named(kind: str, name: str, point: Point) -> dict[str, Any]:
        parts = {policy: getattr(it, kind) for policy, it in point.summary.policies.items()}
        return {policy: each[name] for policy, each in parts.items() if name in each}

    point = next(each for each in curve.points if each.summary.policies)
    if any(each.jobs for each in point.queue.values()):
        yield _Section(f"Queue {curve.queue}", attrgetter("queue"), _OF_JOBS)
        if any(each.jobs for each in point.other_queues.values()):
            yield _Section("The other queues", attrgetter("other_queues"), _OF_JOBS)
    if point.summary.jobs:
        yield _Section("All jobs", attrgetter("summary.policies"), [*_OF_JOBS, _USE])
    figures = next(iter(point.summary.policies.values()))
    for name, pair in figures.pairs.items():
        yield _Section(f"{pair.prefill}+{name}", partial(named, "pairs", name), _OF_SERVICES)
    for name in figures.services:
        yield _Section(f"Service {name}", partial(named, "services", name), _OF_SERVICES)
    for name in figures.pools:
        yield _Section(f"Pool {name}", partial(named, "pools", name), _OF_POOLS)


def _table(curve: Curve, section: _Section) -> Comparison:
    rows = [
        [point.value, policy, *(measure.cell(figures) for measure in section.measures)]
        for point in curve.points
        for policy, figures in section.figures(point).items()
    ]
    headings = (measure.heading for measure in section.measures)
    return Comparison(section.title, ["Value", "Policy", *headings], rows)


def _charts(curve: Curve, section: _Section, policies: list[str]) -> Iterator[pages.Chart]:
    """Yield the charts that have anything to show. No line joins the dots, each a replay."""
    values = [point.value for point in curve.points]
    every = math.ceil(
        len(values) * (min(max(map(len, values)), _LONGEST_LABEL) + 2) / _CHARACTERS_ACROSS
    )
    labels = [{"value": x, "label": value} for x, value in enumerate(values, 1)][::every]
    note = f"One value in {every} is labelled. The table has them all." if every > 1 else ""
    # Side by side, so that policies which agree do not hide each other.
    apart = min(0.5 / len(policies), 0.025 * len(values))
    shifts = {name: apart * (n - (len(policies) - 1) / 2) for n, name in enumerate(policies)}
    for measure in section.measures:
        lines: dict[str, list[tuple[float, float]]] = {policy: [] for policy in policies}
        for x, point in enumerate(curve.points, 1):
            for policy, figures in section.figures(point).items():
                if (figure := measure.of(figures)) is not None:
                    height = figure if measure.form else _height(figure)
                    lines[policy].append((x + shifts[policy], height))
        heights = [y for line in lines.values() for _, y in line]
        if measure.caption and heights:
            drawing = pages.draw(
                lines,
                _HEIGHT,
                x_title=curve.field,
                x_labels=labels,
                xrange=(0.5, len(values) + 0.5),
                truncate_label=_LONGEST_LABEL,
                stroke=False,
                dots_size=3.5,
                max_scale=6,
                **_y_axis(measure, min(heights), max(heights)),
            )
            yield pages.Chart(measure.caption, drawing, policies, note)


def _height(delay: float) -> float:
    return round(math.log1p(delay / _DELAY_KNEE), 4)


def _y_axis(measure: _Measure, lowest: float, highest: float) -> dict[str, Any]:
    """Return pygal's options. A delay's axis runs between the ticks on either side of its lines."""
    if form := measure.form:
        is_share = form.endswith("%")
        top = highest or (0.01 if is_share else 1)
        return {
            "range": (lowest if measure is _OF_SERVICES[0] and lowest < top else 0, top),
            "value_formatter": lambda y: f"{100 * y:.5g}%" if is_share else f"{y:,.8g}",
        }
    ticks = {_height(seconds): label for label, seconds in _DELAY_TICKS.items()}
    bottom = max(height for height in ticks if height <= lowest)
    top = min((it for it in ticks if it >= highest and it > bottom), default=highest + 0.1)
    shown = [{"value": it, "label": label} for it, label in ticks.items() if bottom <= it <= top]
    return {"range": (bottom, top), "y_labels": shown}
