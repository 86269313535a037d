"""A model of Kubernetes' HorizontalPodAutoscaler, on a pod metric and with no `behavior`."""

import math
from collections import deque
from collections.abc import Sequence

SYNC_EVERY = 15.0
TARGET_UTILIZATION = 0.7
"""The share of a replica's sustained load at which an operator sets the threshold."""
TOLERANCE = 0.1

_DOWNSCALE_WINDOW = 300.0


class Hpa:
    """Kubernetes' replica calculation, with its default tolerance and stabilisation window."""

    def __init__(self, target: float, min_replicas: int, max_replicas: int) -> None:
        self._target, self._least, self._most = target, max(min_replicas, 1), max_replicas
        self._recommendations: deque[tuple[float, int]] = deque()

    def replicas(
        self, now: float, current: int, samples: Sequence[float], missing: int, pending: int
    ) -> int:
        """Return the desired replicas. `missing` pods run, but have no sample yet."""
        if not self._least <= current <= self._most:
            return min(max(current, self._least), self._most)
        recommendations = self._recommendations
        if not recommendations:
            recommendations.append((now, current))
        if not samples:
            return current
        recommendations.append((now, self._recommend(current, samples, missing, pending)))
        while recommendations[0][0] < now - _DOWNSCALE_WINDOW:
            recommendations.popleft()
        highest = max(replicas for _, replicas in recommendations)
        return min(max(highest, self._least), self._most, max(2 * current, 4))

    def _recommend(self, current: int, samples: Sequence[float], missing: int, pending: int) -> int:
        ratio = sum(samples) / len(samples) / self._target
        if not missing and not (pending and ratio > 1):
            return current if abs(1 - ratio) <= TOLERANCE else math.ceil(ratio * len(samples))
        # Pods without a sample are given whatever value damps the change.
        filled = [*samples, *([self._target] * missing if ratio < 1 else [])]
        filled += [0.0] * (missing + pending) if ratio > 1 else []
        damped = sum(filled) / len(filled) / self._target
        if abs(1 - damped) <= TOLERANCE or (ratio - 1) * (damped - 1) < 0:
            return current
        replicas = math.ceil(damped * len(filled))
        is_against_the_metric = (damped - 1) * (replicas - current) < 0
        return current if is_against_the_metric else replicas
