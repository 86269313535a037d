"""The report's charts over time. Each is drawn in steps, from one origin, and is never clipped."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gpuyard.model.arrays import Floats
from gpuyard.replay.model.history import History
from gpuyard.replay.results import pages, service_figures, timelines
from gpuyard.replay.results.digest import Digest
from gpuyard.replay.results.pages import Chart
from gpuyard.replay.results.timelines import Steps

_TIME_UNITS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
_INTERVALS = 110
_HEIGHT, _SMALL_HEIGHT = 220, 160
# A service that lasts less than this share of the replay is charted over its own time only.
_BRIEF = 0.25
# A linear scale that reaches this many times the target would hide the target.
_FAR_ABOVE = 5
_LOGARITHMIC = "The scale is logarithmic."
_GAPS = "A gap is a time in which no request was answered."


class TimeAxis(NamedTuple):
    """The time that a replay covers, on its input's clock."""

    start: float
    end: float
    origin: str
    """What the start is called, such as its date."""

    def chart(
        self,
        caption: str,
        series: Mapping[str, Steps],
        height: int = _HEIGHT,
        within: tuple[float, float] | None = None,
        note: str = "",
        is_logarithmic: bool = False,
    ) -> Chart:
        span = self.end - self.start
        unit = next((unit for unit, long in _TIME_UNITS.items() if span >= 3 * long), "seconds")
        begin, end = within or (self.start, self.end)
        edges = np.linspace(begin, end, _INTERVALS + 1)

        def place(moment: float) -> float:
            return (moment - self.start) / _TIME_UNITS[unit]

        lines = {
            name: [(place(at), value) for at, value in timelines.thinned(steps, edges).corners()]
            for name, steps in series.items()
        }
        known = [y for line in lines.values() for _, y in line if y] or [1.0]
        if is_logarithmic:
            lines = {
                name: [(x, y and math.log10(y)) for x, y in line] for name, line in lines.items()
            }
            powers = range(
                math.floor(math.log10(min(known))), math.ceil(math.log10(max(known))) + 1
            )
            levels = {float(power): 10.0**power for power in powers}
        else:
            levels = {it: it for it in _ticks(0, max(known), 4, is_whole=max(known) >= 1)}
        drawing = pages.draw(
            lines,
            height,
            range=(min(levels), max(levels)),
            y_labels=[{"value": at, "label": _tick_label(it)} for at, it in levels.items()],
            xrange=(place(begin), place(end)),
            x_labels=[it for it in _ticks(place(begin), place(end), 6) if it <= place(end)],
            x_value_formatter=_tick_label,
            truncate_label=-1,
            x_title=f"{unit} since {self.origin}",
            show_dots=False,
        )
        return Chart(caption, drawing, list(series), note)


def span_of(histories: Iterable[History]) -> tuple[float, float]:
    """Return the first and the last moment of anything that is charted."""
    moments: list[float] = []
    for history in histories:
        moments += history.start, history.end
        moments += (it.samples[index].at for it in history.services for index in (0, -1))
    return min(moments), max(min(moments) + 1, *moments)


def of_jobs(axis: TimeAxis, digests: Mapping[str, Digest]) -> Iterator[Chart]:
    yield axis.chart(
        "GPUs held by jobs", _steps(axis, digests, lambda it: it.held_by_queue.values())
    )
    yield axis.chart("Jobs waiting", _steps(axis, digests, lambda it: [it.waiting]))


def of_queue(axis: TimeAxis, digests: Mapping[str, Digest], queue: str) -> Chart:
    series = _steps(axis, digests, lambda it: [it.held_by_queue[queue]])
    return axis.chart(queue, series, _SMALL_HEIGHT)


def of_pools(axis: TimeAxis, replayed: Mapping[str, Digest]) -> Iterator[Chart]:
    if any(each.history.rentals for each in replayed.values()):
        series = _steps(axis, replayed, lambda it: [timelines.nodes_rented(it.history.rentals)])
        yield axis.chart("Nodes paid for in pools", series)


def of_services(axis: TimeAxis, replayed: Mapping[str, Digest]) -> Iterator[Chart]:
    charted = {
        policy: [*(pair.whole for pair in each.history.pairs), *each.history.services]
        for policy, each in replayed.items()
    }
    pairs = len(next(iter(replayed.values())).history.pairs)
    for number, first in enumerate(next(iter(charted.values()))):
        records = {policy: each[number] for policy, each in charted.items()}
        scaler, begin = first.service.scaler, first.samples[0].at
        end = max(begin + 1, *(each.samples[-1].at for each in records.values()))
        within = (begin, end) if end - begin < _BRIEF * (axis.end - axis.start) else None
        if number >= pairs:  # Each half of a pair has these two.
            load = {name: service_figures.load(each) for name, each in records.items()}
            yield axis.chart(f"{scaler.name}: requests a second", load, within=within)
            replicas = {
                name: timelines.steps([timelines.replica_runs(it)], begin, it.samples[-1].at)
                for name, it in records.items()
            }
            note = "Starting and draining replicas are included."
            yield axis.chart(f"{scaler.name}: replicas", replicas, within=within, note=note)
        slo = scaler.slo if number < pairs else scaler.slo.for_role(scaler.role)
        for measure, target in slo.targets.items():
            series = {name: service_figures.latency(measure, it) for name, it in records.items()}
            has_gaps = any(np.isnan(each.values).any() for each in series.values())
            series[pages.TARGET] = Steps(np.array([begin, end]), np.array([target]))
            title = f"p{slo.percentile:g} {measure} in seconds, for a target of {target:g}"
            is_wide = any((each.values > _FAR_ABOVE * target).any() for each in series.values())
            note = " ".join([_LOGARITHMIC] * is_wide + [_GAPS] * has_gaps)
            yield axis.chart(f"{scaler.name}: {title}", series, _HEIGHT, within, note, is_wide)


def _steps(
    axis: TimeAxis, digests: Mapping[str, Digest], spans: Callable[[Digest], Iterable[Floats]]
) -> dict[str, Steps]:
    """Nothing is known of what really happened after its history ends."""
    return {
        name: timelines.steps(
            spans(each), axis.start, each.history.end if each.history.is_actual else axis.end
        )
        for name, each in digests.items()
    }


def _ticks(low: float, high: float, most: int, is_whole: bool = False) -> list[float]:
    """Return round numbers, from the first at or above `low` to the first at or above `high`."""
    power = 10 ** math.floor(math.log10((high - low) / most))
    step = next(it * power for it in (1, 2, 5, 10) if it * power * most >= high - low)
    step = max(step, 1) if is_whole else step
    first, last = (math.ceil(round(each / step, 6)) for each in (low, high))
    return [round(step * number, 9) for number in range(first, last + 1)]


def _tick_label(value: float) -> str:
    return f"{value:,.8g}"
