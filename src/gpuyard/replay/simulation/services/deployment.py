"""One service in virtual time: its Deployment, its pods, and what Prometheus would see of them."""

import math
from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from gpuyard.engine import Engine
from gpuyard.model.actions import Scale
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.readings import MetricsSnapshot
from gpuyard.model.selectors import Selector
from gpuyard.model.services import ScaleTarget
from gpuyard.model.updates import (
    PutPod,
    RemovePod,
)
from gpuyard.replay.model.runs import Outcome, Run
from gpuyard.replay.model.traffic import TICK
from gpuyard.replay.simulation.devices import Devices
from gpuyard.replay.simulation.services.autoscalers import Autoscaler
from gpuyard.replay.simulation.services.inlets import Inlet

_SAMPLES = 2000


@dataclass(slots=True, eq=False)
class _Replica:
    pod: Pod
    run: Run | None = None
    slot: int | None = None
    """Once it is ready."""


class Deployment:
    """Its first replicas start early enough to be ready for the first request."""

    def __init__(
        self,
        inlet: Inlet,
        template: Pod,
        autoscaler: type[Autoscaler],
        engine: Engine,
        devices: Devices,
        node_time: float = 0.0,
    ) -> None:
        """`node_time` is how long those replicas may have to wait for new nodes."""
        service = self._service = inlet.service
        self._inlet, self._backend, self._template = inlet, inlet.backend, template
        self._engine, self._devices = engine, devices
        traffic, self._in_time = service.traffic, service.traffic.begin - service.start_time
        self._autoscaler_kind = autoscaler
        self._autoscaler: Autoscaler | None = None
        self._live: dict[str, _Replica] = {}
        self._draining: list[_Replica] = []
        self._serials, self._scrapes, self._seen_requests = count(1), 0, 0
        self._sample_every = max(1, int((traffic.end - traffic.begin) / TICK / _SAMPLES))
        self.record = inlet.record
        self.next_moment = self._in_time - node_time

    @property
    def progress(self) -> float:
        traffic = self._service.traffic
        return min(self._scrapes * TICK / max(traffic.end - traffic.begin, 1), 1.0)

    def advance(self, now: float) -> None:
        if self._autoscaler is None:
            self._open(now)
        self._inlet.run(now)
        for replica in self._live.values():
            if self._ready_at(replica) <= now:
                replica.slot = self._backend.open(self._gpu_model_under(replica.pod))
                self._update(replica, replace(replica.pod, ready_since=now), now)
        for replica in list(self._draining):
            if not self._is_busy(replica) or (replica.pod.leaves_by or now) <= now:
                self._stop(replica, now)
        if now >= self._next_scrape:
            self._scrape(now)
        is_busy = len(self._backend.unrouted) or any(map(self._is_busy, self._all))
        if not (is_busy or self._inlet.has_more(now)):
            self._close(now)
        else:
            self.next_moment = min([self._next_scrape, *map(self._ready_at, self._live.values())])

    def start(self, pod: Pod, now: float) -> None:
        replica = self._live[pod.uid]
        replica.pod, replica.run = pod, Run(now, [(pod.node, self._devices.allocate(pod))])
        self.record.runs.append(replica.run)
        self.next_moment = min(self.next_moment, self._ready_at(replica))

    def evict(self, pod: Pod, most_grace: float | None, now: float) -> None:
        """Have a replica drain and replace it or, if it drains, cut its grace period short."""
        if pod.uid in self._live:
            self._delete(self._live[pod.uid], Outcome.EVICTED, now)
            self._create(now)
        for replica in (each for each in self._draining if each.pod.uid == pod.uid):
            leaves_by, disruption = replica.pod.leaves_by, replica.pod.disruption
            if most_grace is not None and leaves_by is not None and most_grace < disruption.grace:
                leaves_by = max(now, leaves_by - disruption.grace + most_grace)
                hurried = replace(disruption, grace=most_grace)
                self._update(
                    replica, replace(replica.pod, disruption=hurried, leaves_by=leaves_by), now
                )

    def kill(self, node: str, card: int | None, now: float) -> None:
        """The requests that a replica on a failed card has are dropped. None is every card."""
        for replica in self._all:
            run = replica.run
            if run and replica.pod.node == node and card in (None, *run.assignments[0][1]):
                if replica.pod.uid in self._live:
                    self._delete(replica, Outcome.FAILED, now)
                    self._create(now)
                if replica in self._draining:
                    self._stop(replica, now)

    def scale(self, change: Scale, now: float) -> None:
        if change.replicas != len(self._live):
            self.record.changes += 1
        for _ in range(change.replicas - len(self._live)):
            self._create(now)
        surplus, chosen = len(self._live) - change.replicas, {pod.uid for pod in change.leaving}

        def worth(replica: _Replica) -> tuple[bool, bool, bool, float]:
            """As a ReplicaSet ranks them."""
            pod = replica.pod
            return (
                bool(pod.assignment),
                replica.slot is not None,
                pod.uid not in chosen,
                -pod.created,
            )

        for replica in sorted(self._live.values(), key=worth)[:surplus]:
            self._delete(replica, Outcome.FINISHED, now)

    def round(self, now: float) -> MetricsSnapshot:
        backend = self._backend
        return MetricsSnapshot(
            at=now,
            server=self._service.profile.server,
            readings={uid: backend.read(slot) for uid, slot in self._slots.items()},
            wake=backend.requests - self._seen_requests + len(backend.unrouted),
        )

    def in_flight(self) -> list[int]:
        return list(map(self._backend.in_flight, self._slots.values()))

    def at_the_balancer(self) -> tuple[int, int]:
        return self._backend.requests, len(self._backend.unrouted)

    @property
    def _slots(self) -> dict[str, int]:
        return {uid: each.slot for uid, each in self._live.items() if each.slot is not None}

    @property
    def _all(self) -> list[_Replica]:
        return [*self._live.values(), *self._draining]

    @property
    def _next_scrape(self) -> float:
        return self._service.traffic.begin + self._scrapes * TICK

    def _ready_at(self, replica: _Replica) -> float:
        if replica.run is None or replica.slot is not None:
            return math.inf
        is_first = replica.run.start <= self._in_time  # A sum of floats could be a little late.
        return (
            self._service.traffic.begin
            if is_first
            else replica.run.start + self._service.start_time
        )

    def _is_busy(self, replica: _Replica) -> bool:
        return replica.slot is not None and self._backend.is_busy(replica.slot)

    def _open(self, now: float) -> None:
        service, replicas, model = self._service, self._service.first_size, self._usual_gpu_model()
        selector = Selector.of(self._template.labels)
        target = ScaleTarget(selector=selector, replicas=replicas, template=(self._template,))
        self._autoscaler = self._autoscaler_kind(self._engine, service, target, model)
        self.record.settings = self._autoscaler.settings
        for _ in range(replicas):
            self._create(now)

    def _gpu_model_under(self, pod: Pod) -> str | None:
        node = self._engine.status.nodes.get(pod.node)
        return node.gpu_model if node else None

    def _usual_gpu_model(self) -> str | None:
        models = [it.gpu_model for it in self._engine.status.nodes_large_enough(self._template)]
        return max(models, key=models.count, default=None)

    def _scrape(self, now: float) -> None:
        assert self._autoscaler is not None
        if self._scrapes % self._sample_every == 0:
            self._inlet.sample(now)
        change = self._autoscaler.observe(now, [each.pod for each in self._live.values()], self)
        self._scrapes, self._seen_requests = self._scrapes + 1, self._backend.requests
        if change:
            self.scale(change, now)

    def _create(self, now: float) -> None:
        assert self._autoscaler is not None
        name = f"{self._template.name}-{next(self._serials)}"
        pod = replace(self._template, uid=f"replica/{name}", name=name, created=now)
        replica = self._live[pod.uid] = _Replica(pod)
        self._update(replica, self._autoscaler.as_replica(pod), now)

    def _update(self, replica: _Replica, pod: Pod, now: float) -> None:
        replica.pod = pod
        self._engine.apply(PutPod(pod), now)

    def _delete(self, replica: _Replica, outcome: Outcome, now: float) -> None:
        pod = self._live.pop(replica.pod.uid).pod
        self._draining.append(replica)
        if replica.run:
            replica.run.outcome = outcome
        if replica.slot is not None:
            self._inlet.run(now)
            self._backend.drain(replica.slot)
        if self._is_busy(replica):
            leaving = replace(pod, phase=Phase.TERMINATING, leaves_by=now + pod.disruption.grace)
            self._update(replica, leaving, now)
        else:
            self._stop(replica, now)

    def _stop(self, replica: _Replica, now: float) -> None:
        self._draining.remove(replica)
        if replica.slot is not None:
            self._backend.stop(replica.slot)
        if replica.run:
            replica.run.end = now
            self._devices.release(replica.pod, replica.run.assignments[0][1])
        self._engine.apply(RemovePod(replica.pod.uid), now)

    def _close(self, now: float) -> None:
        assert self._autoscaler is not None
        self._inlet.sample(now)
        for replica in list(self._live.values()):
            self._delete(replica, Outcome.FINISHED, now)
        self._autoscaler.close(now)
        self.next_moment = math.inf
