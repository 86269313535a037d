"""How high a service's load is likely to go before a replica that is asked for now is ready.

A burst that is shorter than a start cannot be met by reacting, so its capacity must be there
already. Four predictors are scored on the service's own past, from one that follows the present
load to one that ignores it. Each gets the factor with which it would have covered all but the error
budget's share of the work. The one that would have needed the least capacity is used.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from gpuyard.engine.autoscaling.bursts import Bursts
from gpuyard.model.arrays import Floats

# The first predictor is the trend, and the last a constant. Those between mix the present load, at
# this weight, with its mean over this many seconds.
_WEIGHTS, _PERIODS = np.array([0.5, 0.2]), np.array([480.0, 960.0])
_PREDICTORS, _CONSTANT = np.arange(4), -1
_HANDICAPS = np.array([1.0, 1.01, 1.02, 1.1])
"""The slower a predictor is to follow a lasting change, the cheaper it must be."""

_BIN_WIDTH, _BINS = 0.02, 2000
"""A ratio is counted by its logarithm, with 1 in the middle bin."""
_SHORTEST_HALF_LIFE, _HALF_LIFE_IN_HORIZONS = 3600.0, 30
_MOST_ABOVE_ANY_SEEN = 1.25
_FALLEN_BELOW, _FOR_GOOD = 0.7, 1500.0


class Outlook(NamedTuple):
    """What else is known of the load at the end of the horizon, in work a second."""

    horizon: float
    trend: float
    provided_for: float
    """The service will be ready for this much anyway, as for a daily rise."""


class Peaks:
    """The load to be ready for, in work a second. It is learned from samples of the load."""

    def __init__(self, budget: float) -> None:
        self._budget = budget
        self.expected = 0.0
        self.bursts = Bursts()
        self._predicted: deque[tuple[float, Floats, float]] = deque()
        self._means, self._seconds_in_means = np.zeros(len(_PERIODS)), np.zeros(len(_PERIODS))
        self._work = np.zeros((len(_PREDICTORS), _BINS))
        """For each predictor, the work that arrived at each ratio of load to prediction."""
        self._costs = np.zeros(len(_PREDICTORS))
        self._highest = self._highest_before = np.zeros(len(_PREDICTORS))
        self._period, self._constant_unused_for = 0, 0.0

    @property
    def mean(self) -> float:
        """Return the mean load of the last minutes."""
        return float(self._means[0])

    def add(self, at: float, seconds: float, load: float, outlook: Outlook) -> None:
        """Take in the load of the last `seconds`, and update `expected`."""
        horizon, predicted = outlook.horizon, self._predicted
        half_life = max(_SHORTEST_HALF_LIFE, _HALF_LIFE_IN_HORIZONS * horizon)
        kept = 0.5 ** ((at - predicted[-1][0]) / half_life) if predicted else 1.0
        predictions = self._predict(seconds, load, outlook.trend)
        predicted.append((at, predictions, outlook.provided_for))
        while len(predicted) > 1 and predicted[1][0] <= at - horizon:
            predicted.popleft()
        self._costs = kept * self._costs + seconds * self._held(at, predictions, horizon)
        self._work *= kept
        self._work[_PREDICTORS, _bins_of(load, *predicted[0][1:])] += load * seconds
        self._constant_unused_for += seconds
        peak, mean = self._cheapest(predictions, load), self.mean
        self.bursts.observe(at, load, mean, peak, kept)
        self.expected = self.bursts.likely_peak(at, max(mean, outlook.trend), peak, horizon)

    def _predict(self, seconds: float, load: float, trend: float) -> Floats:
        self._seconds_in_means = np.exp(-seconds / _PERIODS) * self._seconds_in_means + seconds
        self._means += (load - self._means) * seconds / self._seconds_in_means
        return np.array([trend, *(_WEIGHTS * load + (1 - _WEIGHTS) * self._means), 1.0])

    def _held(self, at: float, predictions: Floats, horizon: float) -> Floats:
        """Return the highest predictions of about a horizon, since replicas stay for that long."""
        if (period := int(at // (horizon / 1.5))) != self._period:
            self._period, self._highest_before, self._highest = period, self._highest, predictions
        self._highest = np.maximum(self._highest, predictions)
        return np.maximum(self._highest, self._highest_before)

    def _cheapest(self, predictions: Floats, load: float) -> float:
        covered = self._work.cumsum(axis=1)
        bins = (covered >= (1 - self._budget) * covered[:, -1:]).argmax(axis=1)
        if not bins[_CONSTANT]:
            return 0.0
        factors = np.exp((bins - _BINS // 2) * _BIN_WIDTH)
        # No factor helps a prediction of zero, which is counted in the last bin.
        costs = np.where(bins < _BINS - 1, _HANDICAPS * factors * self._costs, math.inf)
        peaks, best, following = factors * predictions, costs.argmin(), costs[:_CONSTANT].argmin()
        # Where the load has fallen for good, the constant is cheap only by the scores of the past.
        if load > _FALLEN_BELOW * factors[_CONSTANT]:
            self._constant_unused_for = 0.0
        if self._constant_unused_for > _FOR_GOOD and peaks[following] < _FALLEN_BELOW * peaks[best]:
            best = following
        most = _MOST_ABOVE_ANY_SEEN * max(factors[_CONSTANT], load, predictions[0])
        return float(min(peaks[best], most))


def _bins_of(load: float, predictions: Floats, provided_for: float) -> list[int]:
    if load <= provided_for:
        return [0] * len(predictions)
    logs = (math.log(load / max(each, 1e-200)) for each in predictions.tolist())
    return [min(max(round(each / _BIN_WIDTH) + _BINS // 2, 0), _BINS - 1) for each in logs]
