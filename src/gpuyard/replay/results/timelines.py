"""A history as series over time, each point the mean over its interval."""

from collections.abc import Iterable

import numpy as np

from gpuyard.model.arrays import Floats
from gpuyard.model.resources import CARD
from gpuyard.replay.model.history import JobRecord, Rental, ServiceRecord

Span = tuple[float, float | None, float]
"""A start, an end or None for no end, and an amount that holds in between."""


def gpus_in_use(records: Iterable[JobRecord], edges: Floats) -> Floats:
    spans = [(run.start, run.end, s.milli_gpu / CARD) for s in records for run in s.runs]
    return _means(spans, edges)


def replicas(record: ServiceRecord, edges: Floats) -> Floats:
    return _means([(run.start, run.end, 1) for run in record.runs], edges)


def pool_nodes(rentals: Iterable[Rental], edges: Floats) -> Floats:
    return _means([(each.launched, each.released, 1) for each in rentals], edges)


def jobs_waiting(records: Iterable[JobRecord], edges: Floats) -> Floats:
    spans: list[Span] = []
    for record in (it for it in records if not it.dropped or it.job.cancelled is not None):
        since: float | None = record.job.submit
        for run in record.runs:
            assert since is not None
            spans.append((since, run.start, 1))
            since = run.end
        if record.state in ("waiting", "dropped") and since is not None:
            spans.append((since, record.left_at, 1))
    return _means(spans, edges)


def _means(spans: list[Span], edges: Floats) -> Floats:
    steps = [(edges[0], 0.0), (edges[-1], 0.0)]
    steps += [(start, amount) for start, _, amount in spans]
    steps += [(end, -amount) for _, end, amount in spans if end is not None]
    times, changes = np.array(sorted(steps)).T
    areas = np.concatenate([[0], np.cumsum(np.cumsum(changes)[:-1] * np.diff(times))])
    means: Floats = np.diff(np.interp(edges, times, areas)) / np.diff(edges)
    return np.maximum(means, 0)
