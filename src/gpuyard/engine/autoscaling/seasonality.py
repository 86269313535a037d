"""Rises in load that come at the same time each day or each week."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuyard.model.arrays import Floats

_SLOT, _SLOTS_A_DAY = 300.0, 288
_BASE = range(-8, -2)
"""The slots that a rise is measured from. They end early enough for a rise that comes late."""
SLOTS_KEPT = 7 * _SLOTS_A_DAY - _BASE.start + 1

_LEAST_RISE, _MOST_RISE = math.log(1.2), math.log(10)
_MOST_GROWTH = 1.5
_FIRST_TRUST, _TRUST_HALF_LIFE = 0.5, 3 * _SLOTS_A_DAY
_MOST_SLOTS_AHEAD = 24
_ASSUMED_RISE, _MOST_USUAL_RISE = 0.25, 0.3


@dataclass(slots=True)
class Season:
    """The earlier days that may foretell this one, and how well they have."""

    name: str
    days_back: Sequence[int]
    record: float = 0.0
    """The squared logarithms of the rises that it foretold: added if they came, else taken off."""

    @property
    def is_trusted(self) -> bool:
        return self.record > -_FIRST_TRUST


class _Prediction(NamedTuple):
    """A rise that a season foretold, which came if the load got halfway in these slots."""

    season: Season
    slots: range
    halfway: float
    weight: float


class Seasonality:
    """The peak load of every five minutes of the last week, and the rise that it foretells."""

    def __init__(self) -> None:
        self.peaks = np.full(SLOTS_KEPT, np.nan)
        """By slot, and the last is the present one. NaN is a time that was not seen."""
        self.slot: int | None = None
        self.seasons = (
            Season("yesterday", [1]),
            Season("on most days", range(1, 8)),
            Season("a week ago", [7]),
        )
        self.expected, self.source = 0.0, ""
        """The load that a rise is about to bring, or 0, and the name of the season that says so."""
        self.usual_rise = _ASSUMED_RISE
        """The share by which the load rises in ten minutes, one time in twenty."""
        self._predictions: list[_Prediction] = []
        self._foretold_in: int | None = None

    def restore(self, slot: int, peaks: Floats, records: Sequence[float], now: float) -> None:
        """Take over the peaks up to `slot` from an earlier process, and each season's record."""
        if 0 <= now // _SLOT - slot + 1 < SLOTS_KEPT:
            self.slot, self.peaks[SLOTS_KEPT - len(peaks) :] = slot, peaks
            for season, record in zip(self.seasons, records, strict=False):
                season.record = record

    def add(self, at: float, load: float, lead: float) -> None:
        """Take in a sample. `lead` is the seconds that it takes to get more replicas ready."""
        slot = int(at // _SLOT)
        if self.slot is None or slot > self.slot:
            self._move_to(slot)
        if not load <= self.peaks[-1]:
            self.peaks[-1] = load
        if self._foretold_in != slot:
            self._foretold_in, self.expected, self.source = slot, 0.0, ""
            self.usual_rise = self._usual_rise()
            self._check_predictions(slot)
            for season in self.seasons:
                self._foretell(season, slot, min(math.ceil(lead / _SLOT) + 1, _MOST_SLOTS_AHEAD))

    def _move_to(self, slot: int) -> None:
        passed = 0 if self.slot is None else min(slot - self.slot, SLOTS_KEPT)
        self.slot, self.peaks = slot, np.concatenate([self.peaks[passed:], np.full(passed, np.nan)])
        for season in self.seasons:
            season.record *= 0.5 ** (passed / _TRUST_HALF_LIFE)

    def _usual_rise(self) -> float:
        """Return that of the week. What is assumed of any service counts as much as a day."""
        before, after = self.peaks[:-3], self.peaks[2:-1]
        is_known = (before > 0) & (after > 0)
        if not (count := int(is_known.sum())):
            return _ASSUMED_RISE
        rise = float(np.quantile(after[is_known] / before[is_known], 0.95)) - 1
        seen = count / (count + _SLOTS_A_DAY)
        return seen * min(max(rise, 0.0), _MOST_USUAL_RISE) + (1 - seen) * _ASSUMED_RISE

    def _foretell(self, season: Season, slot: int, ahead: int) -> None:
        coming = range(-1, ahead + 1)
        days = [(self._peak(_BASE, it), self._peak(coming, it)) for it in season.days_back]
        if not (seen := [day for day in days if not math.isnan(sum(day))]):
            return
        base, peak = np.median(seen, axis=0).tolist()
        if peak <= base * math.exp(_LEAST_RISE):
            return
        rise = min(math.log(peak / base), _MOST_RISE) if base else _MOST_RISE
        today = self._peak(_BASE)
        if season.is_trusted:
            growth = min(today / base, _MOST_GROWTH) if today > base > 0 else 1.0
            self.expected, self.source = max(
                (self.expected, self.source), (peak * growth, season.name)
            )
        halfway = (today if today > 0 else peak * math.exp(-rise)) * math.exp(rise / 2)
        slots = range(slot + coming.start, slot + coming.stop)
        self._predictions.append(_Prediction(season, slots, halfway, rise**2))

    def _check_predictions(self, slot: int) -> None:
        for season, slots, halfway, weight in self._predictions:
            if slots.stop == slot and not math.isnan(came := self._peak(range(-len(slots), 0))):
                season.record += weight if came >= halfway else -weight
        self._predictions = [each for each in self._predictions if each.slots.stop > slot]

    def _peak(self, slots: range, days_back: int = 0) -> float:
        """Return the highest load of some slots, counted from this time so many days ago."""
        now = SLOTS_KEPT - 1 - days_back * _SLOTS_A_DAY
        return float(np.fmax.reduce(self.peaks[now + slots.start : now + slots.stop]))
