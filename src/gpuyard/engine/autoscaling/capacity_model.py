"""What one kind of replica sustains, learned from how it has fared at each load.

A sample's ease is the target over the latency seen: 1 just meets it. In a queue, and under
continuous batching, ease falls about in a straight line as load rises, to 0 at saturation.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

SATURATED = 1e-6
"""The ease of a replica whose queue grows without bound. It says nothing more than that."""

_BIN_WIDTH = 0.03
_MOST_WEIGHT = 30.0
_MOST_BINS = 80
_CONTRADICTED = 0.9
_FORGOTTEN_BELOW = 0.4
# A load that failed is not tried again, so its point must fade.
_FAILURE_HALF_LIFE = 3600.0
_GREATEST_EASE = 16.0
_CLIFF_BELOW = 0.05
_ALONE_BELOW = 0.25
_LONGEST_PROBE, _MOST_REACH = 1.15, 4.0
_SHARE_OF_OVERLOAD = 0.75
_LEAST_SPAN = 1.5
_NEAR_MISS, _LEAST_WEIGHT_OF_A_MISS = 0.25, 2.0
_UNQUEUED_KEPT = 120
_SHARE_OF_BEST_EASE = 0.5


@dataclass(slots=True)
class Point:
    """The mean ease seen at about one load, and how many samples that rests on."""

    load: float
    ease: float
    weight: float

    def absorb(self, other: "Point") -> None:
        self.weight += other.weight
        self.load += (other.load - self.load) * other.weight / self.weight
        self.ease += (other.ease - self.ease) * other.weight / self.weight


class Observation(NamedTuple):
    """How the mean replica fared in one sample."""

    point: Point
    seconds: float
    in_flight: float
    has_queued: bool
    is_onset: bool


class Capacity(NamedTuple):
    """The work a second that one replica sustains within the target."""

    expected: float
    proven: float
    """As much of `expected` as a replica has been seen to sustain."""


class CapacityModel:
    """The curve of ease against load for one kind of replica, and the capacity it implies."""

    def __init__(self, points: list[Point] | None = None, ease_alone: float | None = None) -> None:
        self._bins = {_bin_of(point.load): point for point in points or ()}
        self.ease_alone = ease_alone
        """The ease of requests that had a replica to themselves."""
        self.best_ease: float | None = None
        """The ease of an idle replica if even that misses the target, and otherwise None."""
        self.capacity = Capacity(0.0, 0.0)
        self._assured = 0.0
        self._onset: Point | None = None
        """A miss while the load was rising. If the next sample misses too, that replaces it."""
        self.has_missed = False
        """Whether the target has been missed at some load, even if that point has faded since."""
        self._unqueued: deque[tuple[float, float]] = deque(maxlen=_UNQUEUED_KEPT)
        """The load and ease of the latest samples in which no request waited."""
        if self._bins:
            self._update_capacity()

    @property
    def points(self) -> list[Point]:
        return [self._bins[index] for index in sorted(self._bins)]

    @property
    def goal(self) -> float:
        """Return the ease to aim for: 1, or if that is out of reach, half an idle replica's."""
        return 1.0 if self.best_ease is None else self.best_ease * _SHARE_OF_BEST_EASE

    def learn(self, seen: Observation) -> None:
        """Add a sample, let older points fade, and update `capacity`."""
        load, ease = seen.point.load, min(max(seen.point.ease, SATURATED), _GREATEST_EASE)
        in_flight, goal = seen.in_flight, self.goal
        self._assured += (load * _queueing_headroom(ease / goal, in_flight) - self._assured) / 2
        if in_flight < _ALONE_BELOW:
            self.ease_alone = ease if self.ease_alone is None else (3 * self.ease_alone + ease) / 4
        if not seen.has_queued and ease > SATURATED:
            self._unqueued.append((load, ease))
        onset, self._onset = self._onset, None
        if onset and ease >= goal:
            self._add(onset, 0.0)
        if seen.is_onset and ease < goal and onset is None:
            self._onset = Point(load, ease, 1.0)
        else:
            self._add(Point(load, ease, seen.point.weight if ease < goal else 1.0), seen.seconds)
        self._update_capacity()

    def _add(self, new: Point, seconds: float) -> None:
        ease, index, goal = new.ease, _bin_of(new.load), self.goal
        fading = 0.5 ** (seconds / _FAILURE_HALF_LIFE)
        sustained = max((it.load for it in self._bins.values() if it.ease >= goal), default=0.0)
        for other, point in list(self._bins.items()):
            # Far above any load that was sustained, a miss is all that is known of the capacity.
            if point.ease < goal and not 0 < _LEAST_SPAN * sustained < point.load:
                point.weight *= fading * (_CONTRADICTED if ease >= goal and other < index else 1)
            elif point.ease >= goal > ease and other > index:
                point.weight *= _CONTRADICTED
            if point.weight < _FORGOTTEN_BELOW:
                del self._bins[other]
        point = self._bins.setdefault(index, Point(new.load, ease, 0.0))
        point.absorb(new)
        point.weight = min(point.weight, _MOST_WEIGHT)
        if len(self._bins) > _MOST_BINS:
            del self._bins[min(self._bins.keys() - {index})]

    def _update_capacity(self) -> None:
        points = sorted([*self.points, *filter(None, [self._onset])], key=lambda each: each.load)
        self.has_missed |= any(each.ease < 1 for each in points)
        falling = _isotonic(points)
        self.best_ease = None if falling[0].ease >= 1 else self._out_of_reach()
        goal = self.goal
        good = [point for point in falling if point.ease >= goal]
        if not good:
            share = max(_SHARE_OF_OVERLOAD, (falling[0].ease / goal) ** 0.3)
            self.capacity = Capacity(falling[0].load * share, 0.0)
        elif len(good) == len(falling):
            top = points[-1].load
            # Coarse buckets make plateaus, which only a little more load can show the end of.
            probe = top * min(math.pow(good[-1].ease / goal, 0.35), _LONGEST_PROBE)
            self.capacity = Capacity(max(probe, self._assured, _extrapolated_load(good, goal)), top)
        else:
            last, first_bad = good[-1], falling[len(good)]
            part = (last.ease - goal) / (last.ease - first_bad.ease)
            load = last.load + part * (first_bad.load - last.load)
            if first_bad.ease < _CLIFF_BELOW * goal:  # Somewhere between them is a cliff.
                load = min(load, max(last.load, _SHARE_OF_OVERLOAD * first_bad.load))
            self.capacity = Capacity(load, load)

    def _out_of_reach(self) -> float | None:
        """Return an idle replica's ease, if it is below 1. An overload says nothing of that."""
        if self.ease_alone is not None and self.ease_alone < 1:
            return self.ease_alone
        if not self._unqueued:
            return None
        loads, eases = np.array(self._unqueued).T
        if loads.max() < _LEAST_SPAN * loads.min():
            return None
        best = max(float(np.polyfit(loads / loads.max(), eases, 1)[1]), float(eases.max()))
        return best if best < 1 else None


def _extrapolated_load(good: list[Point], goal: float) -> float:
    """Return a load above any seen that a replica is trusted with. A cliff may lie ahead."""
    first, last = good[0], good[-1]
    ease = last.ease / goal
    load = last.load * max(math.pow(ease, 0.25), min(ease / 2.5, _MOST_REACH))
    if last.load < _LEAST_SPAN * first.load or last.ease >= first.ease:
        return load
    fall = (first.ease - last.ease) / (last.load - first.load)
    return min(load, last.load + (last.ease - goal) / fall)


def _queueing_headroom(ease: float, in_flight: float) -> float:
    """Return how many times its load would meet the goal, as a single-server queue."""
    if ease <= 1:
        return 0.0
    busy = in_flight / (1 + in_flight)
    return min((1 - (1 - busy) / ease) / busy, _MOST_REACH) if busy else _MOST_REACH


def _bin_of(load: float) -> int:
    return math.floor(math.log(load) / _BIN_WIDTH)


def _isotonic(points: list[Point]) -> list[Point]:
    """Return the points with ease falling as load rises, by pooling neighbours that do not."""
    falling: list[Point] = []
    for point in points:
        falling.append(Point(point.load, point.ease, point.weight))
        while len(falling) > 1 and (
            falling[-2].ease < falling[-1].ease or _is_outlier(*falling[-2:])
        ):
            later = falling.pop()
            falling[-1].absorb(later)
    return falling


def _is_outlier(below: Point, point: Point) -> bool:
    """Return whether a point is a lone near miss, just above a load that is better known."""
    is_lone = point.weight < _LEAST_WEIGHT_OF_A_MISS <= below.weight
    return is_lone and _NEAR_MISS < point.ease < 1 and point.load < _LEAST_SPAN * below.load
