"""Turning each kind of replica's activity into points on its curve."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuyard.engine.autoscaling.activity import Activity, pool_timings
from gpuyard.engine.autoscaling.capacity_model import (
    SATURATED,
    Capacity,
    CapacityModel,
    Observation,
    Point,
)
from gpuyard.engine.autoscaling.slo_ratio import SloResult, judge
from gpuyard.model.readings import Measure, Timing
from gpuyard.model.services import Slo

_MOST_ROUNDS, _LONGEST_SAMPLE = 6, 30.0
_NEW_LOAD_FACTOR = 1.25
_LEAST_BURST, _BURST_FACTOR = 30, 3.0
_CHANCE_MISSES, _LEAST_FOR_CHANCE, _EASE_OF_A_CHANCE_MISS = 2.01, 10, 0.9
_MOST_WEIGHT_OF_A_MISS = 4.0
_FAR_MISS = 0.25
_MISSES_AFTER_OVERLOAD = 3
_PEAK_LOAD_DECAY = 0.97


class ReplicaKind(NamedTuple):
    """A revision on a GPU model. Replicas of one kind sustain the same load."""

    revision: str
    model: str


@dataclass(slots=True)
class _Sample:
    """Rounds of metrics, pooled until they hold enough requests to show the percentile.

    Its sums are over time, for one replica.
    """

    rounds: int = 0
    seconds: float = 0.0
    work: float = 0.0
    in_flight: float = 0.0
    has_queued: bool = False
    is_onset: bool = False
    """The load rose during its last round, and so was higher in the end than its mean shows."""
    timings: dict[Measure, Timing] = field(default_factory=dict)

    def add(self, activities: Sequence[Activity], load: float, outside: float | None) -> None:
        seconds = max(each.seconds for each in activities)
        self.rounds, self.seconds = self.rounds + 1, self.seconds + seconds
        self.work += load * seconds
        in_flight = sum(max(it.in_flight, (it.finished or 0) * (outside or 0)) for it in activities)
        self.in_flight += in_flight / len(activities) * seconds
        self.has_queued |= any(each.waiting or each.waiting_growth for each in activities)
        pool_timings(self.timings, activities)

    def is_outdone_by(self, activities: Sequence[Activity], load: float) -> bool:
        """Return whether a round begins a burst, which the lull before it must not dilute."""
        requests = sum((each.finished or 0.0) * each.seconds + each.running for each in activities)
        return requests >= _LEAST_BURST and load * self.seconds > _BURST_FACTOR * self.work

    @property
    def requests(self) -> float:
        counts = (it.count for measure, it in self.timings.items() if measure != Measure.COMPUTE)
        return max(counts, default=0)

    def is_full(self, budget: float) -> bool:
        is_long = self.rounds >= _MOST_ROUNDS or self.seconds >= _LONGEST_SAMPLE
        return is_long or self.requests * budget >= 0.99


@dataclass(slots=True)
class _State:
    """The load and replicas of one kind at the end of a sample."""

    load: float
    replicas: int
    misses_to_ignore: int = 0
    """How many more missing samples are blamed on an overload that is over."""


class CapacityEstimator:
    """Learns a capacity model for each kind of replica of one service."""

    def __init__(self, slo: Slo) -> None:
        self._slo = slo
        self.curves: dict[ReplicaKind, CapacityModel] = {}
        self.slo_results: dict[ReplicaKind, SloResult] = {}
        self._samples: dict[ReplicaKind, _Sample] = {}
        self._before: dict[ReplicaKind, _State] = {}

    @property
    def is_sure(self) -> bool:
        """Return whether each kind has a load that meets the target."""
        curves = [self.curves.get(kind) for kind in self.slo_results]
        return all(it and it.capacity.proven and it.best_ease is None for it in curves)

    @property
    def knows_a_limit(self) -> bool:
        """Return whether any kind has been seen to miss the target at some load."""
        return any(each.has_missed for each in self.curves.values())

    def capacity(self, kind: ReplicaKind) -> Capacity | None:
        """Return a kind's capacity. Until it has a curve, guess from another kind's.

        The guess is the least of the revisions on the same GPU model, or else the least of any.
        """
        if curve := self.curves.get(kind):
            return curve.capacity
        same_model = [it for other, it in self.curves.items() if other.model == kind.model]
        guess = min((it.capacity.expected for it in same_model or self.curves.values()), default=0)
        return Capacity(guess, 0.0) if guess else None

    def misses_target(self, kind: ReplicaKind) -> bool:
        return kind in self.slo_results and self.slo_results[kind].ease < self._goal(kind)

    def observe(
        self, kind: ReplicaKind, activities: Sequence[Activity], load: float, outside: float | None
    ) -> float:
        """Take in one round of a kind's activity, and return the work now known to have missed.

        `load` is what the mean replica served, and `outside` a latency seen by a gateway.
        """
        sample, curve = self._samples.setdefault(kind, _Sample()), self.curves.get(kind)
        is_burst = sample.is_outdone_by(activities, load)
        sample.add(activities, load, outside)
        is_queued = all(each.is_queued for each in activities)
        is_new_load = curve is None or load > _NEW_LOAD_FACTOR * curve.points[-1].load
        is_urgent = is_new_load or is_burst or is_queued or outside is not None
        if not (is_urgent or sample.is_full(self._slo.budget)):
            return 0.0
        del self._samples[kind]
        missed_target = self.misses_target(kind)
        self.slo_results[kind] = judge(self._slo, sample.timings, is_queued, outside)
        load = load if is_new_load or is_burst else sample.work / sample.seconds
        sample.is_onset = is_burst or (is_new_load and curve is not None)
        self._learn(kind, sample, activities, load, missed_target)
        return self.slo_results[kind].missed * sample.work * len(activities)

    def keep_only(self, live: Collection[ReplicaKind]) -> None:
        """Forget other kinds. An old revision's curve stays until its successor has one."""
        revisions = {kind.revision for kind in live}
        for kind in self._before.keys() - live:
            del self.slo_results[kind], self._before[kind]
            self._samples.pop(kind, None)
        if current := {kind: it for kind, it in self.curves.items() if kind.revision in revisions}:
            self.curves = current

    def _learn(
        self,
        kind: ReplicaKind,
        sample: _Sample,
        activities: Sequence[Activity],
        load: float,
        missed_target: bool,
    ) -> None:
        before, ease = self._before.get(kind), self.slo_results[kind].ease
        state = self._before[kind] = _State(load, len(activities))
        in_flight = sample.in_flight / sample.seconds
        may_queue = all(each.is_queued or not each.shows_queue for each in activities)
        is_overloaded = (may_queue and in_flight > 1) or any(
            each.is_queued and each.waiting > max(each.running, 1) for each in activities
        )
        if is_overloaded and ease < _FAR_MISS * self._goal(kind):
            ease = SATURATED
        if before and missed_target and self.misses_target(kind):
            is_recovering = len(activities) > before.replicas or _is_draining(activities)
            state.misses_to_ignore = (
                _MISSES_AFTER_OVERLOAD if is_recovering else max(0, before.misses_to_ignore - 1)
            )
            # Latency shows late, and what an overloaded replica serves comes in waves.
            load = max(load, before.load)
            if ease == SATURATED:
                state.load = max(state.load, load * _PEAK_LOAD_DECAY)
        if load > 0 and not state.misses_to_ignore:
            ease, weight = _as_evidence(ease, self.slo_results[kind].missed, sample, self._slo)
            seen = Observation(
                Point(load, ease, weight),
                sample.seconds,
                in_flight,
                sample.has_queued,
                sample.is_onset,
            )
            self.curves.setdefault(kind, CapacityModel()).learn(seen)

    def _goal(self, kind: ReplicaKind) -> float:
        return self.curves[kind].goal if kind in self.curves else 1.0


def _as_evidence(ease: float, missed: float, sample: _Sample, slo: Slo) -> tuple[float, float]:
    """Return a sample's ease and weight. `missed` is the share of its requests that missed.

    One or two slow requests happen at any load, while many spend the budget of several samples.
    """
    overspent = missed * sample.requests / max(slo.budget * sample.requests, _CHANCE_MISSES)
    if 0 < overspent <= 1 and ease > SATURATED and sample.requests > _LEAST_FOR_CHANCE:
        return max(ease, _EASE_OF_A_CHANCE_MISS), 1.0
    return ease, min(max(math.sqrt(overspent), 1.0), _MOST_WEIGHT_OF_A_MISS)


def _is_draining(activities: Sequence[Activity]) -> bool:
    """Return whether a backlog is shrinking. Its requests miss however light the load is now."""
    growth = sum(each.waiting_growth + each.running_growth for each in activities)
    return growth < -0.05 * sum(each.finished or 0.0 for each in activities)
