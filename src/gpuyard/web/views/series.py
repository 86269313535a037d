"""Figures over time, in a fixed amount of memory."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

Span = tuple[float, float, float]
"""A start, an end, and the value in between. What no span covers is unknown."""


class Period(NamedTuple):
    """How far back a chart looks and how long each of its steps is, in seconds."""

    length: int
    step: int


class _Ring:
    def __init__(self, period: Period, columns: int) -> None:
        self.step, size = period.step, period.length // period.step + 1
        self.spans = np.full((size, 2), -math.inf)
        """The times of each step's first and last samples."""
        self.totals = np.zeros((size, columns), np.float32)
        self.counts = np.zeros((size, columns), np.uint16)


class Series:
    """Keeps the mean or the highest of the samples in each step, for each of some periods."""

    def __init__(self, periods: Mapping[str, Period], columns: int, keeps_highest: bool) -> None:
        self._rings = {name: _Ring(each, columns) for name, each in periods.items()}
        self._keeps_highest = keeps_highest
        self.sampled_at = -math.inf

    def add(self, now: float, values: Sequence[float | None]) -> None:
        given = np.array(values, np.float32)  # None becomes NaN.
        is_known, known = np.isfinite(given), np.nan_to_num(given, posinf=0)
        for ring in self._rings.values():
            at = int(now // ring.step) % len(ring.spans)
            if ring.spans[at, 0] < now // ring.step * ring.step:
                ring.spans[at], ring.totals[at], ring.counts[at] = now, 0, 0
            combine = np.maximum if self._keeps_highest else np.add
            ring.spans[at, 1], ring.totals[at] = now, combine(ring.totals[at], known)
            ring.counts[at] += is_known
        self.sampled_at = now

    def spans(self, period: str, column: int, since: float, lasts: float) -> list[Span]:
        """Return one figure's steps. A sample stands for up to `lasts` seconds, until the next."""
        ring = self._rings[period]
        totals, counts = ring.totals[:, column], ring.counts[:, column]
        rows = np.flatnonzero((counts > 0) & (ring.spans[:, 1] >= since))
        values = totals[rows] if self._keeps_highest else totals[rows] / counts[rows]
        found = sorted(zip(*ring.spans[rows].T.tolist(), values.tolist(), strict=True))
        following = [start for start, *_ in found[1:]]
        return [
            (max(start, since), later if later - end <= lasts else end, value)
            for (start, end, value), later in zip(found, [*following, math.inf], strict=False)
        ]
