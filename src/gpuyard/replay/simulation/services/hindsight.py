"""Tuning the `keda` and `fixed` baselines on the very traffic that they are then judged on."""

import math
from collections.abc import Callable
from enum import Enum
from itertools import product

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from gpuyard.replay.model.baselines import SCALE_DOWN, FixedSettings, KedaSettings
from gpuyard.replay.model.trace import ServiceTrace
from gpuyard.replay.model.traffic import TICK
from gpuyard.replay.simulation.services.backend import Backend
from gpuyard.replay.simulation.services.keda import Keda
from gpuyard.replay.simulation.services.load_test import load_test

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


class _Verdict(Enum):
    MISSES, TOO_DEAR, BETTER = range(3)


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
        self._moments = traffic.begin + TICK * np.arange(service.ticks + 1)
        self._arrived = np.cumsum([len(stream(each)[0]) for each in self._moments]).tolist()
        self._counted = service.after_warm_up if counted is None else counted
        self._cost = math.inf
        """The fewest replica-ticks with which the target has been met."""
        self._allowed = math.inf
        _, unavoidable = self._simulate(lambda *_: service.scaler.max_replicas)
        requests = np.diff(self._arrived)[self._counted].sum()
        self._allowed = service.scaler.slo.budget * float(requests)
        if unavoidable > self._allowed:
            self._allowed += unavoidable

    def fixed(self) -> FixedSettings:
        """Return the fewest replicas that meet the target."""
        too_few, enough = self._service.scaler.min_replicas - 1, self._service.scaler.max_replicas
        too_few, self._cost = max(too_few, 0), math.inf
        while enough > too_few + 1:
            replicas = min((too_few + enough) // 2, 2 * too_few + 1)
            if self._simulate(lambda *_, it=replicas: it)[1] <= self._allowed:
                enough = replicas
            else:
                too_few = replicas
        return FixedSettings(enough)

    def keda(self) -> KedaSettings:
        """Return the cheapest metric, windows and threshold that meet the target."""
        sustained, self._cost = load_test(self._service, self._gpu_model), math.inf
        best = replace(_CANDIDATES[0], threshold=_LOWEST_SHARE * sustained.rate)
        for candidate in _CANDIDATES:
            most = sustained.rate if candidate.metric == "requestRate" else sustained.in_flight
            best = self._improved(candidate, _LOWEST_SHARE * most, _HIGHEST_SHARE * most) or best
        return best

    def _improved(self, candidate: KedaSettings, low: float, high: float) -> KedaSettings | None:
        """Return the candidate at its best threshold, if that is cheaper than any so far."""
        best, precision = None, _PRECISION[candidate.metric]
        if candidate.metric == "requestRate" and self._cost < math.inf:
            low = self._break_even(candidate, low, high)
            if self._try(best := replace(candidate, threshold=low)) is not _Verdict.BETTER:
                return None
        step = precision**2 if best else math.inf
        while high > low * precision:
            threshold, step = min(math.sqrt(low * high), low * step), step**2
            verdict = self._try(tried := replace(candidate, threshold=threshold))
            best = tried if verdict is _Verdict.BETTER else best
            low, high = (low, threshold) if verdict is _Verdict.MISSES else (threshold, high)
        return best

    def _break_even(self, candidate: KedaSettings, low: float, high: float) -> float:
        """Return the lowest threshold that beats the best cost.

        The request rate does not depend on the replicas, so this needs no simulated servers.
        """
        while high > low * math.sqrt(_PRECISION[candidate.metric]):
            threshold = math.sqrt(low * high)
            sizer, replicas, cost = self._keda(candidate, threshold), self._service.first_size, 0
            for now, arrived in zip(self._moments.tolist(), self._arrived, strict=True):
                cost += (replicas := sizer(now, replicas, arrived, 0))
            low, high = (low, threshold) if cost < self._cost else (threshold, high)
        return high

    def _try(self, settings: KedaSettings) -> _Verdict:
        cost, missed = self._simulate(self._keda(settings, settings.threshold or 0.0))
        if missed > self._allowed:
            return _Verdict.MISSES
        if cost >= self._cost:
            return _Verdict.TOO_DEAR
        self._cost = cost
        return _Verdict.BETTER

    def _keda(self, settings: KedaSettings, threshold: float) -> Sizer:
        return Keda(settings, threshold, self._service.scaler).replicas

    def _simulate(self, sizer: Sizer) -> tuple[int, int]:
        """Return the replica-ticks and the misses. It stops as soon as either is too high."""
        service, cost, missed = self._service, 0, 0
        stream, begin = service.traffic.stream(), service.traffic.begin
        backend = Backend(service, begin, begin, service.ticks)
        ready = [backend.open(self._gpu_model) for _ in range(service.first_size)]
        starting: list[float] = []
        draining: list[int] = []
        for tick, now in enumerate(self._moments.tolist()):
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
            cost += replicas
            if tick % 60 == 0:
                busy = in_flight + sum(map(backend.in_flight, draining))
                missed = int(backend.missed_by_tick[self._counted].sum()) - busy
                if missed > self._allowed or cost >= self._cost:
                    return cost, missed
        backend.run(stream(math.inf), math.inf)
        return cost, int(backend.missed_by_tick[self._counted].sum())
