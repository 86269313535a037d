"""How often a service's bursts come, and so whether to be ready for another."""

import math

_LEAST_BURST = 1 / 3
"""Load is a burst once it is this far on the way from its mean to the peak that is expected."""
_DISTINCT_AFTER = 70.0
_SHORTEST_WAIT, _WAIT_IN_HORIZONS, _WAIT_IN_GAPS = 1800.0, 25, 1.5
_MARGIN_AFTER_ONE = 0.4
"""How much higher than a first burst the second is allowed for. This falls with each one."""


class Bursts:
    """Counts a service's bursts, and the time between them."""

    def __init__(self) -> None:
        self.last_at: float | None = None
        self.longest_gap = 0.0
        self.is_patient = True
        """Whether another burst is waited for at all."""
        self._count = 0.0

    def observe(self, at: float, load: float, mean: float, peak: float, kept: float) -> None:
        """Take in a sample of the load. Earlier ones keep the share `kept` of their weight."""
        self._count *= kept
        self.longest_gap *= math.sqrt(kept)
        if self.last_at is None or load >= mean + _LEAST_BURST * (peak - mean):
            gap, self.last_at = 0.0 if self.last_at is None else at - self.last_at, at
            self.longest_gap = max(self.longest_gap, gap)
            self._count += min(gap / _DISTINCT_AFTER, 1.0)

    def expected_until(self, horizon: float) -> float:
        """Return until when another burst is waited for: somewhat longer than any took to come."""
        wait = max(_SHORTEST_WAIT, _WAIT_IN_HORIZONS * horizon, _WAIT_IN_GAPS * self.longest_gap)
        if self.last_at is None:
            return -math.inf
        return self.last_at + wait if self.is_patient else self.last_at

    def likely_peak(self, now: float, certain: float, peak: float, horizon: float) -> float:
        """Return the peak with a margin for how few bursts it rests on, or 0 if they have ended.

        The margin is on the part of it that is above the `certain` load.
        """
        if now > self.expected_until(horizon):
            return 0.0
        return peak + max(peak - certain, 0.0) * 2 * _MARGIN_AFTER_ONE / (self._count + 1)
