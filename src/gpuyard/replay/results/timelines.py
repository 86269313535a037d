"""A history as series over time, each point the mean over its interval."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from gpuyard.model.arrays import Floats
from gpuyard.model.resources import CARD
from gpuyard.replay.model.history import JobRecord, Rental, ServiceRecord

Span = tuple[float, float | None, float]
"""A start, an end or None for no end, and an amount that holds in between."""


def gpus_held(records: Iterable[JobRecord]) -> Floats:
    """Return the spans in which jobs held GPUs, for `means`."""
    return _table((run.start, run.end, it.milli_gpu / CARD) for it in records for run in it.runs)


def jobs_waiting(records: Iterable[JobRecord]) -> Floats:
    """Return the spans in which jobs waited, for `means`."""
    counted = (it for it in records if not it.dropped or it.job.cancelled is not None)
    return _table(span for record in counted for span in _waits(record))


def replicas(record: ServiceRecord, edges: Floats) -> Floats:
    return means([_table((run.start, run.end, 1) for run in record.runs)], edges)


def pool_nodes(rentals: Iterable[Rental], edges: Floats) -> Floats:
    return means([_table((each.launched, each.released, 1) for each in rentals)], edges)


def means(tables: Iterable[Floats], edges: Floats) -> Floats:
    """Return the mean of the spans' sum in each interval between `edges`."""
    starts, ends, amounts = np.concatenate([_table([]), *tables]).T
    has_ended = np.isfinite(ends)
    times = np.concatenate([edges[[0, -1]], starts, ends[has_ended]])
    changes = np.concatenate([[0, 0], amounts, -amounts[has_ended]])
    order = np.lexsort((changes, times))
    times, changes = times[order], changes[order]
    areas = np.concatenate([[0], np.cumsum(np.cumsum(changes)[:-1] * np.diff(times))])
    found: Floats = np.diff(np.interp(edges, times, areas)) / np.diff(edges)
    return np.maximum(found, 0)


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
