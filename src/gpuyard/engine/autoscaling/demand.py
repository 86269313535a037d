"""A service's load: now, at its likely peaks, and at this time on earlier days."""

import math
from collections import deque
from typing import NamedTuple

from gpuyard.engine.autoscaling.forecast import Forecast
from gpuyard.engine.autoscaling.peaks import Outlook, Peaks
from gpuyard.engine.autoscaling.seasonality import Seasonality

_REQUESTS_A_SAMPLE, _LONGEST_SAMPLE = 200, 30.0
"""Bursts that are shorter than such a sample are in the capacity model already."""
_ANSWERS_A_SAMPLE = 4
"""A server spreads a request's work over its answer, and so evens out bursts about as long."""
_QUICK, _SLOW = 70.0, 610.0
"""The horizons at which none, and all, of the usual rise in ten minutes is provided for."""
_SOME_REQUESTS, _MANY_REQUESTS = 30, 800
_WITHIN_A_RISE = 1.1
_IMPLAUSIBLE_JUMP = 50


class Round(NamedTuple):
    """The work a second that arrived in the `seconds` before a time, and its usual request."""

    at: float
    seconds: float
    load: float
    request: float
    """The work in one request."""
    answer_time: float


class Demand:
    """Everything that is learned from the work a second that arrives at one service."""

    def __init__(self, budget: float) -> None:
        self.forecast, self.peaks, self.seasonality = Forecast(), Peaks(budget), Seasonality()
        self.load = 0.0
        """The present load, over as few rounds as hold enough requests to show it."""
        self.sampled_at = -math.inf
        self.inherited, self.inherited_until = 0.0, -math.inf
        """The peak that an earlier process expected. It stands while that is learned anew."""
        self._slowness = self._chance = 0.0
        self._budget, self._was_jump = budget, False
        self._rounds: deque[tuple[float, float]] = deque()

    @property
    def burst(self) -> float:
        """Return the load that the service's recent bursts make likely within the horizon."""
        is_in_force = self.peaks.bursts.is_patient and self.sampled_at < self.inherited_until
        return max(self.peaks.expected - self._chance, self.inherited if is_in_force else 0.0)

    @property
    def peak(self) -> float:
        """Return the load to be ready for.

        A few hours hold too few slow starts to show rare rises, so those of the week count too.
        """
        level, rise = self.forecast.level, self._slowness * self.seasonality.usual_rise
        return (
            level + math.hypot(max(self.burst - level, 0.0), rise * level) if rise else self.burst
        )

    def add(self, seen: Round, horizon: float, lead: float) -> None:
        """Take in a round.

        A new replica serves after `horizon` seconds, or after `lead` if it waits for a new node.
        """
        self.forecast.add(seen.at, seen.load, seen.request / seen.seconds, horizon)
        self._was_jump = seen.load > _IMPLAUSIBLE_JUMP * self.load
        self.sampled_at, self.load = seen.at, self._smoothed(seen)
        self._slowness = min(max(horizon - _QUICK, 0.0) / (_SLOW - _QUICK), 1.5) ** 0.6
        provided_for = _WITHIN_A_RISE * self.seasonality.expected
        # A burst shows only as its answers are written, which makes it look easier to follow.
        unseen_for = min(_ANSWERS_A_SAMPLE * seen.answer_time, _LONGEST_SAMPLE)
        outlook = Outlook(horizon + unseen_for, self.forecast.ahead(horizon), provided_for)
        self._chance = self._deviation_by_chance(seen.request)
        self.peaks.add(seen.at, seen.seconds, self.load, outlook)
        self.seasonality.add(seen.at, self.load, lead)

    def note_counter_reset(self) -> None:
        """A counter that leaps and then falls back was wrong, and showed no burst."""
        if self._was_jump:
            self.peaks, self._was_jump = Peaks(self._budget), False
            self.seasonality.peaks[-1] = math.nan
            self._rounds.clear()

    def _deviation_by_chance(self, request: float) -> float:
        """Return two deviations of a sample that has few requests, and none for one with many.

        The capacity model has learned from such samples, and so allows for it already. It
        learns nothing of the kind from a handful.
        """
        length, mean = sum(seconds for _, seconds in self._rounds), self.peaks.mean
        if not (request and mean):
            return 0.0
        requests = max(mean * length / request, 1.0)
        share = min(requests / _SOME_REQUESTS, max(1 - requests / _MANY_REQUESTS, 0.0))
        return 2 * share * mean / math.sqrt(requests)

    def _smoothed(self, seen: Round) -> float:
        rounds, work, length = self._rounds, 0.0, 0.0
        shortest = _ANSWERS_A_SAMPLE * seen.answer_time
        rounds.appendleft((seen.load * seen.seconds, seen.seconds))
        for taken, (its_work, its_length) in enumerate(rounds, start=1):
            work, length = work + its_work, length + its_length
            is_full = work >= _REQUESTS_A_SAMPLE * seen.request and length >= shortest
            if is_full or length >= _LONGEST_SAMPLE:
                for _ in range(len(rounds) - taken):
                    rounds.pop()
                break
        return work / length
