"""Whatever sets a replayed service's replicas: gpuyard's engine, or a baseline."""

from collections.abc import Collection
from typing import Protocol

from msgspec.structs import replace

from gpuyard.engine import Engine
from gpuyard.model.actions import Scale
from gpuyard.model.pods import Pod
from gpuyard.model.readings import MetricsSnapshot
from gpuyard.model.services import ScaleTarget
from gpuyard.model.updates import (
    ObserveService,
    RemoveService,
    SetService,
)
from gpuyard.replay.model.baselines import FixedSettings, KedaSettings
from gpuyard.replay.model.trace import ServiceTrace
from gpuyard.replay.simulation.services import hpa
from gpuyard.replay.simulation.services.hindsight import Hindsight
from gpuyard.replay.simulation.services.keda import Keda
from gpuyard.replay.simulation.services.load_test import load_test


class Metrics(Protocol):
    """What an autoscaler can read of a simulated service."""

    def round(self, now: float) -> MetricsSnapshot: ...

    def in_flight(self) -> list[int]:
        """Return the requests that run or wait on each ready replica."""

    def at_the_balancer(self) -> tuple[int, int]:
        """Return how many requests have arrived in all, and how many wait for a first replica."""


class Autoscaler(Protocol):
    """Sizes one simulated service. `gpu_model` is that of most nodes that it fits."""

    settings: KedaSettings | FixedSettings | None

    def __init__(
        self, engine: Engine, service: ServiceTrace, target: ScaleTarget, gpu_model: str | None
    ) -> None: ...

    def as_replica(self, pod: Pod) -> Pod: ...

    def observe(self, now: float, pods: Collection[Pod], metrics: Metrics) -> Scale | None:
        """Return a change, unless that comes as a part of the plan."""

    def close(self, now: float) -> None: ...


class ByGpuyard:
    """Passes a service's metrics to the engine, whose plans scale it."""

    settings: KedaSettings | FixedSettings | None = None

    def __init__(
        self, engine: Engine, service: ServiceTrace, target: ScaleTarget, gpu_model: str | None
    ) -> None:
        engine.apply(SetService(service.scaler, target), service.traffic.begin)
        status = engine.status.service(service.scaler.key)
        assert status is not None
        self._engine, self._service = engine, status

    def as_replica(self, pod: Pod) -> Pod:
        return self._service.as_replica(pod)

    def observe(self, now: float, pods: Collection[Pod], metrics: Metrics) -> None:
        self._engine.apply(ObserveService(self._service.key, metrics.round(now)), now)

    def close(self, now: float) -> None:
        self._engine.apply(RemoveService(self._service.key), now)


class _Baseline:
    """An autoscaler that the engine knows nothing of."""

    settings: KedaSettings | FixedSettings | None = None
    _key: str

    def as_replica(self, pod: Pod) -> Pod:
        return replace(pod, service=self._key, disruption=replace(pod.disruption, serving=True))

    def close(self, now: float) -> None:
        pass


class ByHpa(_Baseline):
    """Scales a service as a HorizontalPodAutoscaler would, on its requests in flight."""

    def __init__(
        self, engine: Engine, service: ServiceTrace, target: ScaleTarget, gpu_model: str | None
    ) -> None:
        self._key, self._synced_at = service.scaler.key, -float("inf")
        threshold = service.hpa_target
        if threshold is None:
            threshold = hpa.TARGET_UTILIZATION * load_test(service, gpu_model).in_flight
        limits = service.scaler.min_replicas, service.scaler.max_replicas
        self._hpa = hpa.Hpa(max(threshold, 0.001), *limits)

    def observe(self, now: float, pods: Collection[Pod], metrics: Metrics) -> Scale | None:
        if now - self._synced_at < hpa.SYNC_EVERY - 1e-6:
            return None
        self._synced_at, pending = now, sum(pod.assignment is None for pod in pods)
        in_flight = metrics.in_flight()
        missing = len(pods) - pending - len(in_flight)
        replicas = self._hpa.replicas(now, len(pods), in_flight, missing, pending)
        return Scale(self._key, len(pods), replicas, (), "")


class ByKeda(_Baseline):
    """Scales a service as KEDA would: with the scenario's settings, or the best in hindsight."""

    def __init__(
        self, engine: Engine, service: ServiceTrace, target: ScaleTarget, gpu_model: str | None
    ) -> None:
        settings = service.keda or Hindsight(service, gpu_model).keda()
        if (threshold := settings.threshold) is None:
            most = load_test(service, gpu_model).of(settings)
            threshold = max(hpa.TARGET_UTILIZATION * most, 0.001)
        self._key, self.settings = service.scaler.key, replace(settings, threshold=threshold)
        self._keda = Keda(settings, threshold, service.scaler)

    def observe(self, now: float, pods: Collection[Pod], metrics: Metrics) -> Scale:
        arrived, held = metrics.at_the_balancer()
        replicas = self._keda.replicas(now, len(pods), arrived, held + sum(metrics.in_flight()))
        return Scale(self._key, len(pods), replicas, (), "")


class Fixed(_Baseline):
    """Gives a service one size from its first request: the scenario's, or the best in hindsight."""

    def __init__(
        self, engine: Engine, service: ServiceTrace, target: ScaleTarget, gpu_model: str | None
    ) -> None:
        self.settings = settings = service.fixed or Hindsight(service, gpu_model).fixed()
        self._key, self._replicas = service.scaler.key, settings.replicas

    def observe(self, now: float, pods: Collection[Pod], metrics: Metrics) -> Scale:
        return Scale(self._key, len(pods), self._replicas, (), "")


AUTOSCALERS: dict[str, type[Autoscaler]] = {
    "gpuyard": ByGpuyard,
    "hpa": ByHpa,
    "keda": ByKeda,
    "fixed": Fixed,
}
