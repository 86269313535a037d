"""Tuning the `keda` and `fixed` baselines on the very traffic that they are then judged on."""

import math
from collections.abc import Callable
from enum import Enum
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gpuyard.replay.model.baselines import SCALE_DOWN, FixedSettings, KedaSettings
from gpuyard.replay.model.trace import ServiceTrace
from gpuyard.replay.model.traffic import TICK
from gpuyard.replay.simulation.services.backend import Backend
from gpuyard.replay.simulation.services.hpa import TARGET_UTILIZATION
from gpuyard.replay.simulation.services.keda import Keda
from gpuyard.replay.simulation.services.load_test import SustainedLoad, load_test

Sizer = Callable[[float, int, int, int], int]
"""Returns the replicas, given the time, the replicas, all requests so far and those in flight."""

# The likely winners come first, since every later one need only be tried at the best cost so far.
_WINDOWS, _HOLDS = (30.0, 15.0, 120.0), (300.0, 60.0, 900.0, 1800.0, 3600.0)
_HELD = [replace(SCALE_DOWN, stabilization_window=each) for each in _HOLDS]
_CANDIDATES = [
    *(KedaSettings(window=window, scale_down=held) for window, held in product(_WINDOWS, _HELD)),
    *(KedaSettings(metric="inFlight", window=30.0, scale_down=held) for held in _HELD[::2]),
]
# Thresholds are tried between these shares of what a replica sustains, to within this factor.
_LOWEST_SHARE, _HIGHEST_SHARE = 0.03, 2.5
_PRECISION = {"requestRate": 1.01, "inFlight": 1.05}
_LONG_TRAFFIC = 2_000_000
"""With more requests than this, settings that fall behind by `_HOPELESS` are given up early."""
_HOPELESS = 1.3


class _Verdict(Enum):
    MISSES, TOO_DEAR, BETTER = range(3)


class _Trial(NamedTuple):
    """The replicas in each tick, as far as it was run, and the requests that missed."""

    sizes: list[int]
    missed: int


class Hindsight:
    """Finds the cheapest settings that meet a service's target, with the service on its own.

    `counted` says which ticks' requests count. Where even `maxReplicas` would miss the target, the
    goal is to miss no more than that does, plus what the percentile allows.
    """

    def __init__(
        self, service: ServiceTrace, gpu_model: str | None, counted: NDArray[np.bool_] | None = None
    ) -> None:
        self._service, self._gpu_model = service, gpu_model
        traffic, stream = service.traffic, service.traffic.stream()
        self._moments = (traffic.begin + TICK * np.arange(service.ticks + 1)).tolist()
        self._arrivals = np.array([len(stream(each)[0]) for each in self._moments])
        self._counted = service.after_warm_up if counted is None else counted
        self._is_long = self._arrivals.sum() > _LONG_TRAFFIC
        self._allowed = service.scaler.slo.budget * self._arrivals[1:][self._counted].sum()
        self._best: list[int] = []
        """The replicas in each tick under the cheapest settings so far."""
        self._is_target_lowered = False

    @cached_property
    def _sustained(self) -> SustainedLoad:
        return load_test(self._service, self._gpu_model)

    def fixed(self) -> FixedSettings:
        """Return the fewest replicas that meet the target."""
        scaler, self._best = self._service.scaler, []
        too_few, enough = max(scaler.min_replicas - 1, 0), scaler.max_replicas + 1
        while enough > too_few + 1:
            replicas = min((too_few + enough) // 2, too_few + 1 + too_few // 3)
            if self._simulate(_always(replicas)).missed <= self._allowed:
                enough = replicas
            else:
                too_few = replicas
        if enough > scaler.max_replicas and self._lower_target():
            return self.fixed()
        return FixedSettings(min(enough, scaler.max_replicas))

    def keda(self) -> KedaSettings:
        """Return the cheapest metric, windows and threshold that meet the target."""
        best, self._best = None, []
        for candidate in _CANDIDATES:
            best = self._improved(candidate) or best
            if best is None and self._lower_target():
                return self.keda()
        return best or replace(_CANDIDATES[0], threshold=_LOWEST_SHARE * self._sustained.rate)

    def _lower_target(self) -> bool:
        """Allow for the misses of `maxReplicas`, once. Return whether that has changed anything."""
        if self._is_target_lowered:
            return False
        allowed, self._allowed, self._is_target_lowered = self._allowed, math.inf, True
        unavoidable = self._simulate(_always(self._service.scaler.max_replicas)).missed
        self._allowed = allowed + unavoidable if unavoidable > allowed else allowed
        return bool(unavoidable > allowed)

    def _improved(self, candidate: KedaSettings) -> KedaSettings | None:
        """Return the candidate at its best threshold, if that is cheaper than any so far."""
        is_rate, precision = candidate.metric == "requestRate", _PRECISION[candidate.metric]
        most = self._sustained.of(candidate)
        low, high, best = _LOWEST_SHARE * most, _HIGHEST_SHARE * most, None
        threshold, step = TARGET_UTILIZATION * most, 1.1 if is_rate else 2.0
        if is_rate and self._best:
            if (threshold := self._break_even(candidate, low, high)) == 0:
                return None
            low, step = threshold / precision**1.01, precision**2
        while high > low * precision:
            verdict = self._try(tried := replace(candidate, threshold=threshold))
            best = tried if verdict is _Verdict.BETTER else best
            if verdict is _Verdict.MISSES:
                high, threshold = threshold, max(math.sqrt(low * threshold), threshold / step)
            else:
                low, threshold = threshold, min(math.sqrt(high * threshold), threshold * step)
            step *= step
        return best

    def _break_even(self, candidate: KedaSettings, low: float, high: float) -> float:
        """Return the lowest threshold that beats the best cost, or 0 if that has no chance.

        The request rate does not depend on the replicas, so this needs no simulated servers.
        """
        cheaper, arrived = self._best, self._arrivals.cumsum().tolist()
        while high > low * math.sqrt(_PRECISION[candidate.metric]):
            threshold, sizes = math.sqrt(low * high), [self._service.first_size]
            keda = Keda(candidate, threshold, self._service.scaler)
            for now, so_far in zip(self._moments, arrived, strict=True):
                sizes.append(keda.replicas(now, sizes[-1], so_far, 0))
            if sum(sizes[1:]) < sum(self._best):
                high, cheaper = threshold, sizes[1:]
            else:
                low = threshold
        if self._is_long and self._overflow(cheaper) > _HOPELESS * self._overflow(self._best):
            return 0.0
        return high

    def _overflow(self, sizes: list[int]) -> int:
        """Estimate the misses: the requests that would find a backlog, were they a fluid."""
        lag = math.ceil(self._service.start_time / TICK)
        ready = sliding_window_view(np.pad(sizes, (lag + 1, 0), "edge"), lag + 1).min(axis=1)[:-1]
        surplus = (self._arrivals - ready * self._sustained.rate * TICK)[1:] * self._counted
        backlog = surplus.cumsum() - np.minimum.accumulate(surplus.cumsum().clip(max=0))
        return int(self._arrivals[1:][backlog > ready[1:] * self._sustained.rate].sum()) + 1

    def _try(self, settings: KedaSettings) -> _Verdict:
        keda = Keda(settings, settings.threshold or 0.0, self._service.scaler)
        sizes, missed = self._simulate(keda.replicas)
        if missed > self._allowed:
            return _Verdict.MISSES
        if self._is_too_dear(sizes):
            return _Verdict.TOO_DEAR
        self._best = sizes
        return _Verdict.BETTER

    def _is_too_dear(self, sizes: list[int]) -> bool:
        cost, best = sum(sizes), self._best
        is_telling = self._is_long and len(sizes) > len(best) / 6
        is_hopeless = is_telling and cost > _HOPELESS * sum(best[: len(sizes)])
        return bool(best) and (cost >= sum(best) or is_hopeless)

    def _simulate(self, sizer: Sizer) -> _Trial:
        """Run the traffic, but no further than until it has missed or cost too much."""
        service, sizes = self._service, []
        stream, begin = service.traffic.stream(), service.traffic.begin
        backend = Backend(service, begin, begin, service.ticks)
        ready = [backend.open(self._gpu_model) for _ in range(service.first_size)]
        starting: list[float] = []
        draining: list[int] = []
        for tick, now in enumerate(self._moments):
            backend.run(stream(now), now)
            while starting and starting[0] <= now:
                del starting[0]
                ready.append(backend.open(self._gpu_model))
            for slot in [each for each in draining if not backend.is_busy(each)]:
                draining.remove(slot)
                backend.stop(slot)
            in_flight = sum(map(backend.in_flight, ready)) + len(backend.unrouted)
            replicas = sizer(now, len(ready) + len(starting), backend.requests, in_flight)
            starting += [now + service.start_time] * (replicas - len(ready) - len(starting))
            del starting[max(replicas - len(ready), 0) :]
            while len(ready) > replicas:
                draining.append(ready.pop())
                backend.drain(draining[-1])
            sizes.append(replicas)
            if tick % 120 == 0:
                undecided = in_flight + sum(map(backend.in_flight, draining))
                missed = int(backend.missed_by_tick[self._counted].sum()) - undecided
                if missed > self._allowed or self._is_too_dear(sizes):
                    return _Trial(sizes, missed)
        backend.run(stream(math.inf), math.inf)
        return _Trial(sizes, int(backend.missed_by_tick[self._counted].sum()))


def _always(replicas: int) -> Sizer:
    return lambda *_: replicas
