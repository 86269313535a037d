"""The most that a replica sustains within the target, found as an operator would find it.

It sets the baselines' thresholds. The engine is not told.
"""

import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpuyard.replay.model.baselines import KedaSettings
from gpuyard.replay.model.trace import ServiceTrace
from gpuyard.replay.simulation.services.backend import Backend

_MOST_REPLICAS = 16
_REQUESTS, _LEAST_SECONDS, _SAMPLES = 20_000, 120.0, 120
_LOWEST_RATE, _HIGHEST_RATE, _PRECISION = 0.01, 100_000.0, 1.01
_LAXEST_TARGET = 3600.0


class SustainedLoad(NamedTuple):
    """The requests a second, and the requests in flight, that one replica sustains."""

    rate: float
    in_flight: float

    def of(self, settings: KedaSettings) -> float:
        """Return the figure that a KEDA trigger scales on."""
        return self.rate if settings.metric == "requestRate" else self.in_flight


def load_test(service: ServiceTrace, gpu_model: str | None) -> SustainedLoad:
    """Return what a replica sustains when there are as many as the service usually has.

    Replicas behind one balancer each bear more than one does alone.
    """
    traffic, alone = service.traffic, _highest(service, gpu_model, 1)
    usual = min(round(traffic.rate(traffic.begin, traffic.end) / alone.rate), _MOST_REPLICAS)
    return alone if usual < 2 else _highest(service, gpu_model, usual)


def _highest(service: ServiceTrace, gpu_model: str | None, replicas: int) -> SustainedLoad:
    slo, wanted = service.scaler.slo, 1 - service.scaler.slo.budget
    best, attained = _try(service, gpu_model, replicas, _LOWEST_RATE)
    if attained < wanted and min(slo.targets.values()) < _LAXEST_TARGET:
        # Even an idle replica misses, so the operator settles for twice the target.
        laxer = replace(slo, targets={measure: 2 * it for measure, it in slo.targets.items()})
        service = replace(service, scaler=replace(service.scaler, slo=laxer))
        return _highest(service, gpu_model, replicas)
    too_high = _HIGHEST_RATE
    while too_high > best.rate * _PRECISION:
        rate = min(4 * best.rate, math.sqrt(best.rate * too_high))
        tried, attained = _try(service, gpu_model, replicas, rate)
        if attained >= wanted:
            best = tried
        else:
            too_high = rate
    return best


def _try(
    service: ServiceTrace, gpu_model: str | None, replicas: int, rate: float
) -> tuple[SustainedLoad, float]:
    rng, backend = np.random.default_rng(0), Backend(service, 0.0)
    slots = [backend.open(gpu_model) for _ in range(replicas)]
    pause = max(_REQUESTS / (rate * replicas), _LEAST_SECONDS) / _SAMPLES
    seen = []
    for sample in range(_SAMPLES):
        times = (sample + np.sort(rng.random(rng.poisson(rate * replicas * pause)))) * pause
        backend.run((times, *service.traffic.sizes(len(times), rng)), (sample + 1) * pause)
        seen.append(sum(map(backend.in_flight, slots)) / replicas)
    backend.run((times[:0], *service.traffic.sizes(0, rng)), math.inf)
    return SustainedLoad(
        rate, float(np.mean(seen[_SAMPLES // 4 :]))
    ), backend.met / backend.requests
