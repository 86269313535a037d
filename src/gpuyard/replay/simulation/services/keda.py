"""A model of KEDA with a Prometheus trigger, and of the HPA that it drives with a `behavior`."""

import math
from collections import deque

from gpuyard.model.services import Scaler
from gpuyard.replay.model.baselines import KedaSettings
from gpuyard.replay.model.traffic import TICK
from gpuyard.replay.simulation.services.hpa import SYNC_EVERY, TOLERANCE

_POLL_EVERY = 30.0


class Keda:
    """KEDA goes from zero to one replica and back. The HPA does the rest, on an average value."""

    def __init__(self, settings: KedaSettings, threshold: float, scaler: Scaler) -> None:
        self._settings, self._threshold, self._scaler = settings, threshold, scaler
        self._samples: deque[tuple[float, int, int]] = deque()
        self._lowest = _Extreme(settings.scale_up.stabilization_window, sign=-1)
        self._highest = _Extreme(settings.scale_down.stabilization_window, sign=1)
        self._changes: deque[tuple[float, int]] = deque()
        self._synced_at = self._polled_at = -math.inf
        self._active_at = math.nan

    def replicas(self, now: float, current: int, arrived: int, in_flight: int) -> int:
        """Take in a scrape, and return the replicas. `arrived` counts all requests so far."""
        samples = self._samples
        if not samples:
            self._active_at = now
            self._highest.add(now, current)
        samples.append((now, arrived, in_flight))
        while len(samples) > 2 and samples[0][0] < now - self._settings.window + 1e-6:
            samples.popleft()
        current = current or self._scaler.min_replicas
        if not self._scaler.min_replicas and now - self._polled_at >= _POLL_EVERY - 1e-6:
            self._polled_at = now
            if self._metric():
                self._active_at, current = now, max(current, 1)
            elif now - self._active_at >= self._scaler.zero_after:
                return 0
        if not current or len(samples) < 2 or now - self._synced_at < SYNC_EVERY - 1e-6:
            return current
        self._synced_at = now
        return self._sync(now, current)

    def _metric(self) -> float:
        samples = self._samples
        if self._settings.metric == "inFlight":
            return sum(in_flight for _, _, in_flight in samples) / len(samples)
        (since, before, _), (until, after, _) = samples[0], samples[-1]
        # Prometheus stretches what it saw by one scrape, and no further into an empty window.
        covered = min((until - since + TICK) / self._settings.window, 1.0)
        return covered * (after - before) / (until - since) if until > since else 0.0

    def _sync(self, now: float, current: int) -> int:
        exact = self._metric() / self._threshold
        recommended = current if abs(exact / current - 1) <= TOLERANCE else math.ceil(exact)
        lowest, highest = self._lowest.add(now, recommended), self._highest.add(now, recommended)
        stabilized = min(max(current, lowest), highest)
        while self._changes and self._changes[0][0] <= now - self._longest_period:
            self._changes.popleft()
        if stabilized > current:
            stabilized = min(stabilized, max(current, self._limit(now, current, 1)))
        elif stabilized < current:
            stabilized = max(stabilized, min(current, self._limit(now, current, -1)))
        replicas = min(max(stabilized, self._scaler.min_replicas, 1), self._scaler.max_replicas)
        if replicas != current:
            self._changes.append((now, replicas - current))
        return replicas

    @property
    def _longest_period(self) -> float:
        return max(self._settings.scale_up.period, self._settings.scale_down.period)

    def _limit(self, now: float, current: int, direction: int) -> int:
        """Return the furthest that a rule lets the replicas go from where its period began."""
        rule = self._settings.scale_up if direction > 0 else self._settings.scale_down
        before = current - sum(it for at, it in self._changes if at > now - rule.period + 1e-6)
        by_percent = math.ceil(before * (rule.percent or 0) / 100)
        return before + direction * max(rule.pods or 0, by_percent)


class _Extreme:
    """The highest recommendation of a stabilisation window, or with a sign of -1, the lowest."""

    def __init__(self, window: float, sign: int) -> None:
        self._window, self._sign = window, sign
        self._contenders: deque[tuple[float, int]] = deque()

    def add(self, now: float, replicas: int) -> int:
        contenders = self._contenders
        while contenders and self._sign * contenders[-1][1] <= self._sign * replicas:
            contenders.pop()
        while contenders and contenders[0][0] <= now - self._window:
            contenders.popleft()
        contenders.append((now, replicas))
        return contenders[0][1]
