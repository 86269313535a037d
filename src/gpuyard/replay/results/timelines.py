"""A history as series over time."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpuyard.model.arrays import Floats
from gpuyard.model.resources import CARD
from gpuyard.replay.model.history import JobRecord, Rental, ServiceRecord

Span = tuple[float, float | None, float]
"""A start, an end or None for no end, and an amount that holds in between."""


class Steps(NamedTuple):
    """A series in which each value holds from its time to the next. NaN is a gap."""

    times: Floats
    """It has one more entry than `values`, for the end."""
    values: Floats

    def corners(self) -> list[tuple[float, float | None]]:
        """Return the points of a line that has only level and upright parts."""
        points: list[tuple[float, float | None]] = []
        for (start, end), value in zip(pairwise(self.times.tolist()), self.values, strict=True):
            level = None if np.isnan(value) else float(value)
            if points and points[-1][1] == level:
                points[-1] = end, level
            else:
                points += (start, level), (end, level)
        return points


def gpus_held(records: Iterable[JobRecord]) -> Floats:
    """Return the spans in which jobs held GPUs."""
    return _table((run.start, run.end, it.milli_gpu / CARD) for it in records for run in it.runs)


def jobs_waiting(records: Iterable[JobRecord]) -> Floats:
    """Return the spans in which jobs waited."""
    counted = (it for it in records if not it.dropped or it.job.cancelled is not None)
    return _table(span for record in counted for span in _waits(record))


def replica_runs(record: ServiceRecord) -> Floats:
    return _table((run.start, run.end, 1) for run in record.runs)


def nodes_rented(rentals: Iterable[Rental]) -> Floats:
    return _table((each.launched, each.released, 1) for each in rentals)


def replicas(record: ServiceRecord, edges: Floats) -> Floats:
    return means([replica_runs(record)], edges)


def means(tables: Iterable[Floats], edges: Floats) -> Floats:
    """Return the mean of the spans' sum in each interval between `edges`."""
    times, values = steps(tables, edges[0], edges[-1])
    areas = np.concatenate([[0], np.cumsum(values * np.diff(times))])
    found: Floats = np.diff(np.interp(edges, times, areas)) / np.diff(edges)
    return found


def steps(tables: Iterable[Floats], begin: float, end: float) -> Steps:
    """Return the spans' sum between two moments, exactly."""
    starts, ends, amounts = np.concatenate([_table([]), *tables]).T
    moments = np.concatenate([[begin, end], starts, ends]).clip(begin, end)
    times, places = np.unique(moments, return_inverse=True)
    changes = np.bincount(places, np.concatenate([[0, 0], amounts, -amounts]))
    return Steps(times, np.cumsum(changes)[:-1].round(6).clip(min=0))


def thinned(series: Steps, edges: Floats) -> Steps:
    """Return fewer steps, each of a value that occurred, and starting when it did.

    Of those that start between two edges it keeps the first, lowest, highest and last, and a gap.
    """
    times, values = series
    kept, bounds = set(), [0, *np.searchsorted(times[:-1], edges[1:-1]), len(values)]
    for first, stop in pairwise(bounds):
        if len(own := values[first:stop]):
            gaps = np.isnan(own)
            extremes = (np.nanargmin(own), np.nanargmax(own)) if not gaps.all() else ()
            kept |= {first + it for it in (*extremes, 0, gaps.argmax(), len(own) - 1)}
    chosen = np.array(sorted(kept), np.int64)
    return Steps(np.append(times[chosen], times[-1]), values[chosen])


def _waits(record: JobRecord) -> Iterator[Span]:
    since: float | None = record.job.submit
    for run in record.runs:
        assert since is not None
        yield since, run.start, 1
        since = run.end
    if record.state in ("waiting", "dropped") and since is not None:
        yield since, record.left_at, 1


def _table(spans: Iterable[Span]) -> Floats:
    rows = ((start, math.inf if end is None else end, amount) for start, end, amount in spans)
    return np.fromiter(rows, np.dtype((np.float64, 3)))
