"""Turning each kind of replica's activity into points on its curve."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuyard.engine.serving.activity import Activity, pool_timings
from gpuyard.engine.serving.curves import Capacity, Curve
from gpuyard.engine.serving.tails import Tail
from gpuyard.model.readings import Measure, Timing
from gpuyard.model.services import Slo

_LONGEST_SAMPLE = 30.0
_BEYOND_THE_KNOWN = 1.25
_ECHOES = 3
_WAVE_FADES = 0.97
# For a target that the server does not time, all that is known is whether requests queue.
_UNTIMED_EASE, _UNTIMED_EASE_IF_QUEUED = 4.0, 0.5


class Kind(NamedTuple):
    """Replicas of one kind sustain the same load."""

    revision: str
    model: str


class Verdict(NamedTuple):
    ease: float
    missed: float
    """The share of requests."""
    latencies: dict[Measure, float]


def judge(
    slo: Slo, timings: dict[Measure, Timing], is_queued: bool, outside: float | None = None
) -> Verdict:
    """`outside` is a latency that was measured elsewhere, for the first of the targets."""
    ease, missed, latencies = _UNTIMED_EASE**2, 0.0, {}
    for measure, target in slo.targets.items():
        if tail := Tail.of(measure, timings, slo.budget):
            latencies[measure] = tail.percentile()
            missed += tail.share_above(target)
        if outside is not None:
            latencies[measure], outside = max(latencies.get(measure, 0.0), outside), None
        if measure in latencies:
            ease = min(ease, target / max(latencies[measure], 1e-9))
        else:
            ease = min(ease, _UNTIMED_EASE_IF_QUEUED if is_queued else _UNTIMED_EASE)
    if not slo.targets:
        ease = _UNTIMED_EASE_IF_QUEUED if is_queued else _UNTIMED_EASE
    return Verdict(ease, min(missed, 1.0), latencies)


@dataclass(slots=True)
class _Sample:
    """Rounds are pooled until they hold enough requests to show the percentile."""

    rounds: int = 0
    seconds: float = 0.0
    work: float = 0.0
    most_in_flight: float = 0.0
    timings: dict[Measure, Timing] = field(default_factory=dict)


@dataclass(slots=True)
class _State:
    """At the end of a sample."""

    load: float
    replicas: int
    in_flight: float
    echoes: int = 0
    """How many more samples that miss are put down to an overload that is over."""


class Learner:
    def __init__(self, slo: Slo) -> None:
        self._slo = slo
        self.curves: dict[Kind, Curve] = {}
        self.verdicts: dict[Kind, Verdict] = {}
        self.rounds_a_sample = 1.0
        """Bursts shorter than a sample are in the curves already."""
        self._samples: dict[Kind, _Sample] = {}
        self._before: dict[Kind, _State] = {}

    def capacity(self, kind: Kind) -> Capacity | None:
        """Until a kind has shown its own: an earlier revision's, or else the least of any."""
        if curve := self.curves.get(kind):
            return curve.capacity
        same_model = [it for other, it in self.curves.items() if other.model == kind.model]
        guess = min((it.capacity.expected for it in same_model or self.curves.values()), default=0)
        return Capacity(guess, 0.0) if guess else None

    def is_missing(self, kind: Kind) -> bool:
        verdict, curve = self.verdicts.get(kind), self.curves.get(kind)
        return verdict is not None and verdict.ease < (curve.goal if curve else 1)

    def observe(
        self, kind: Kind, activities: Sequence[Activity], loads: list[float], outside: float | None
    ) -> None:
        """`loads` is what each replica served."""
        sample = self._samples.setdefault(kind, _Sample())
        seconds, mean = max(each.seconds for each in activities), sum(loads) / len(loads)
        sample.rounds += 1
        sample.seconds += seconds
        sample.work += mean * seconds
        in_flight = max(each.waiting + each.running for each in activities)
        sample.most_in_flight = max(sample.most_in_flight, in_flight)
        pool_timings(sample.timings, activities)

        curve, is_queued = self.curves.get(kind), all(each.is_queued for each in activities)
        is_news = curve is None or mean > _BEYOND_THE_KNOWN * curve.points[-1].load
        timed = min((each.count for each in sample.timings.values()), default=0)
        is_full = sample.seconds >= _LONGEST_SAMPLE or timed * self._slo.budget >= 0.99
        if not (is_full or is_news or is_queued or outside is not None):
            return
        del self._samples[kind]
        self.rounds_a_sample += (sample.rounds - self.rounds_a_sample) / 4
        before, was_missing = self._before.get(kind), self.is_missing(kind)
        self.verdicts[kind] = judge(self._slo, sample.timings, is_queued, outside)
        load = mean if is_news else sample.work / sample.seconds
        state = self._before[kind] = _State(load, len(loads), in_flight)
        if self.is_missing(kind) and before:
            if was_missing and _is_recovering(before, activities):
                state.echoes = _ECHOES
            else:
                state.echoes = max(0, before.echoes - 1)
            # Latency shows late, and what a swamped replica serves comes in waves.
            load = max(load, before.load * was_missing)
            state.load = max(state.load, load * _WAVE_FADES * is_queued)
        if load > 0 and not state.echoes:
            most = max(sample.most_in_flight, before.in_flight if before else math.inf)
            curve = self.curves.setdefault(kind, Curve())
            curve.learn(load, self.verdicts[kind].ease, sample.seconds, bool(timed) and most <= 1)

    @property
    def is_sure(self) -> bool:
        """Whether a load within the target is known for every kind, and no overload lingers."""
        curves = [self.curves.get(kind) for kind in self.verdicts]
        is_known = all(it and it.capacity.proven and it.best_ease is None for it in curves)
        return is_known and not any(each.echoes for each in self._before.values())

    def keep_only(self, live: Collection[Kind]) -> None:
        """A revision that is gone still serves as a guess, until its successor has a curve."""
        revisions = {kind.revision for kind in live}
        self.verdicts = {kind: it for kind, it in self.verdicts.items() if kind in live}
        self._samples = {kind: it for kind, it in self._samples.items() if kind in live}
        self._before = {kind: it for kind, it in self._before.items() if kind in live}
        if any(kind.revision in revisions for kind in self.curves):
            self.curves = {
                kind: it for kind, it in self.curves.items() if kind.revision in revisions
            }


def _is_recovering(before: _State, activities: Sequence[Activity]) -> bool:
    """Requests that piled up in an overload miss for a while, however light the load is now."""
    growth = sum(each.waiting_growth + each.running_growth for each in activities)
    finished = sum(each.finished or 0.0 for each in activities)
    return len(activities) > before.replicas or growth < -0.05 * finished
