"""The loop for one InferenceScaler: it reads the target and the metrics, and writes the status."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from msgspec import to_builtins
from msgspec.structs import replace

from gpuyard.engine import ServiceStatus
from gpuyard.kube.api.events import Events, moment_in_words, timestamp
from gpuyard.kube.api.resources import scaler_status
from gpuyard.kube.api.resources.inference_scaler import (
    API_VERSIONS,
    ScalerObject,
    TargetReference,
    to_scaler,
)
from gpuyard.kube.api.resources.statuses import Status, new_failures, write_status
from gpuyard.kube.api.scope import OPT_IN, Scope
from gpuyard.kube.api.specs import Fault, in_words
from gpuyard.kube.client.rest import Api, Params, RequestFailed
from gpuyard.kube.client.tasks import wait_at_most
from gpuyard.kube.executors.activation.steering import Steering
from gpuyard.kube.executors.audit.audit import Audit
from gpuyard.kube.executors.scaling.conflicts import conflict_of
from gpuyard.kube.executors.scaling.other_writers import OtherWriters, manager_of_replicas
from gpuyard.kube.executors.scaling.target_reader import next_replica, read_target
from gpuyard.kube.informers.informers import Informers
from gpuyard.kube.translate.endpoints import (
    SignalSettings,
    endpoint_of,
    exporters_among,
    scrape_config_of,
)
from gpuyard.kube.translate.targets import TargetObject, path_of
from gpuyard.model import updates
from gpuyard.model.actions import Scale
from gpuyard.model.readings import Measure, Problem
from gpuyard.model.services import Scaler, ScaleTarget, ServiceReport
from gpuyard.model.statuses import PendingStatus
from gpuyard.signals.collector import Collector

log = logging.getLogger(__name__)

_DELETION_COST, _CHEAPEST = "controller.kubernetes.io/pod-deletion-cost", "-2000000000"
_ROUNDS_A_REFRESH = 3
# A latency that has changed by this factor is written at once.
_LEAP = 2
_KIND = "InferenceScaler"


@dataclass(frozen=True)
class Dependencies:
    """What all the scaler reconcilers share."""

    api: Api
    informers: Informers
    events: Events
    audit: Audit
    collector: Collector
    settings: SignalSettings
    plan: Callable[[ServiceStatus], Awaitable[Mapping[str, PendingStatus]]]
    """Plans at once, and returns the pending status of the service's pods, by uid."""
    steering: Steering | None = None
    """None in a shadow, which steers no requests."""


class ScalerReconciler:
    """Keeps one scaler's service up to date in the engine, and executes its scaling."""

    def __init__(self, dependencies: Dependencies, given: ScalerObject) -> None:
        self._dependencies = dependencies
        self._api, self._informers = dependencies.api, dependencies.informers
        self._engine, self.given = dependencies.informers.engine, given
        self.first_read, self.due = asyncio.Event(), asyncio.Event()
        self._steering, self._woken = dependencies.steering, asyncio.Event()
        self._service = self._informers.set_service(self._scaler([]), None, None)
        learned = scaler_status.learned_in(given.status)
        self._engine.apply(updates.RestoreService(self._service.key, learned), time.time())
        self.status, self._written_at = given.status, 0.0
        self.report: ServiceReport | None = None
        self.latest = given.status
        """The status that tells of `report`. It is written only when it is news, or old."""
        self._written_latencies: Mapping[Measure, float] = {}
        self._last_scale = given.status.get("lastScale")
        self._fault: Problem | None = None
        self._refused: tuple[int, Problem] | None = None
        self._found: TargetObject | None = None
        self._others = OtherWriters(given.status)
        self._writing = asyncio.Lock()
        self._asked = self._answered = 0
        self.is_taking_over = not self._engine.status.has_planned
        """Whether replicas may be running that it has yet to identify."""
        self._read_for, self._read_at = given.spec.scale_target_ref, -math.inf
        self._is_awaited, self._is_current = False, True

    async def reconcile_forever(self) -> NoReturn:
        interval = self._dependencies.settings.scrape_interval
        while True:
            began = time.monotonic()
            self.due.clear()
            self._woken.clear()
            is_current = self._is_current = await self._read_target()
            self.first_read.set()
            await self._read_metrics(is_current)
            await self._write_status()
            # Rounds that come too close together would show only noise.
            if self._service.target or not is_current:
                await wait_at_most(began + interval / 2 - time.monotonic(), self._woken)
            await wait_at_most(began + interval - time.monotonic(), self.due)

    @property
    def is_reading(self) -> bool:
        """Return whether pods wait for its target to be read, and the API server is answering."""
        return self._is_awaited and self._is_current

    def has_read_target(self, scaler: ScalerObject, since: float) -> bool:
        """Return whether `scaler`'s present target has been read since this monotonic time."""
        return self._read_for == scaler.spec.scale_target_ref and self._read_at >= since

    def hurry(self) -> None:
        """Read the target soon, and then the pods that wait for that."""
        self._is_awaited = True
        self.due.set()

    def note_edited(self) -> None:
        """Act on a new spec soon. Whoever edits a scaler may have mended what held it back."""
        self._others.forget_overwrites()
        self.due.set()

    def _wake(self) -> None:
        """Begin a round at once, since a request waits and no replica is ready."""
        self._woken.set()
        self.due.set()

    def expect_change(self) -> None:
        """Note that a change is coming, until which the replicas that are read are outdated."""
        self._asked += 1

    async def scale(self, change: Scale) -> None:
        """Set the target's replicas. A refusal halts the scaler until a dry run succeeds."""
        reference = self.given.spec.scale_target_ref
        what = f"{reference.kind} {reference.name} from {change.before} to {change.replicas}"
        try:
            async with self._writing:
                if not (change.replicas or await self._may_go_to_zero()):
                    return  # The next round tells the engine that the replica is still there.
                await self._set_deletion_costs(change)
                await self._set_replicas(change.replicas)
        except RequestFailed as error:
            self._refused = change.replicas, Problem("ScaleFailed", f"Cannot scale {what}: {error}")
            return
        finally:
            self._answered += 1
        self._others.note_written(change.replicas)
        message = f"Scaled {what}. {change.why}"
        counts = {"from": change.before, "to": change.replicas}
        self._last_scale = {"time": timestamp(), **counts, "message": change.why}
        reason = "ScaledUp" if change.replicas > change.before else "ScaledDown"
        self._dependencies.events.note(_KIND, self.given.metadata, reason, message)
        target = self._service.target
        queue = target.template[0].leaf_queue if target and target.template else None
        self._dependencies.audit.scaled(change, queue, reason, message)
        log.info("%s: %s", change.service, message)

    async def _may_go_to_zero(self) -> bool:
        return self._steering is None or await self._steering.make_way(self.given)

    @property
    def _admitter(self) -> Scope | None:
        scope, namespaces = self._informers.scope, self._engine.status.namespaces
        is_opted_in = namespaces.get(self.given.metadata.namespace, {}).get(OPT_IN) == "true"
        return scope if scope.webhook and is_opted_in else None

    def _scaler(self, faults: list[Fault]) -> Scaler:
        about = self.given.metadata
        scaler = to_scaler(about.namespace, about.name, self.given.spec, faults)
        if self._steering and self._steering.refusal(self.given):
            scaler = replace(scaler, min_replicas=max(scaler.min_replicas, 1))
        return (
            replace(scaler, only_recommends=True) if self._informers.scope.is_read_only else scaler
        )

    async def _read_target(self) -> bool:
        """Read the target.

        Return False if the API server did not answer, and nothing has changed.
        """
        faults: list[Fault] = []
        answered, reference = self._answered, self.given.spec.scale_target_ref
        scaler, target = self._scaler(faults), self._service.target
        named, fault = f"{reference.kind} {reference.name}", _fault_among(faults)
        began = time.monotonic()
        try:
            if reference.kind in API_VERSIONS:
                tree, admitter = self._engine.status.queue_tree, self._admitter
                found = await read_target(self._api, reference, scaler.namespace, admitter, tree)
                target, self._found = await self._target_of(found), found
        except RequestFailed as error:
            fault = fault or Problem("TargetUnreadable", f"Cannot read {named}: {error}")
            if error.may_pass:
                self._fault = fault
                if not error.is_outage:
                    self._note_read(reference, began)
                return False
            if error.is_missing:
                missing = Problem("TargetNotFound", f"There is no {named} in its namespace.")
                fault, target, self._found = _fault_among(faults) or missing, None, None
        if self._steering:
            await self._steering.check(self.given, self._found, self._service, self._wake)
            scaler = self._scaler([])
        if self._refused and not fault:
            await self._try_again(self._refused[0])
        is_overwritten, now = False, time.monotonic()
        if target and self._service.target and self._asked != answered:
            target = replace(target, replicas=self._service.target.replicas)
        elif target and self._found and not fault:
            may_be_zero = scaler.may_sleep or scaler.only_recommends or target.conflicting_scaler
            is_overwritten = self._others.note_read(self._found, bool(may_be_zero), now)
        fault = fault or (self._refused[1] if self._refused else None)
        self._fault = fault or self._others.problem(named, now)
        target = target and replace(target, is_halted=bool(fault) or self._others.halts(now))
        self._informers.set_service(scaler, target, self._found)
        self._note_read(reference, began)
        if is_overwritten:
            path = path_of(reference, scaler.namespace)
            self._others.writer = await manager_of_replicas(self._api, path)
            self._fault = fault or self._others.problem(named, now)
        return True

    def _note_read(self, reference: TargetReference, began: float) -> None:
        self._read_for, self._read_at, self.is_taking_over = reference, began, False
        if self._is_awaited:
            self._is_awaited = False
            self._informers.mark_namespace_stale(self.given.metadata.namespace)

    async def _try_again(self, replicas: int) -> None:
        """Repeat a refused change as a dry run, so that nobody is evicted for it meanwhile."""
        with suppress(RequestFailed):
            await self._set_replicas(replicas, {"dryRun": "All"})
            self._refused = None

    async def _set_replicas(self, replicas: int, params: Params | None = None) -> None:
        path = path_of(self.given.spec.scale_target_ref, self.given.metadata.namespace)
        await self._api.patch(f"{path}/scale", {"spec": {"replicas": replicas}}, params=params)

    async def _target_of(self, found: TargetObject) -> ScaleTarget:
        if not found.templates:
            raise RequestFailed("it has no pod template")
        conflict = await conflict_of(self._api, self.given, self._informers.scalers.values())
        pods = [pod for pod in self._service.pods.values() if found.selector.matches(pod.labels)]
        tree = self._engine.status.queue_tree
        context = self._informers.reader.context_for(self._service.key)
        return ScaleTarget(
            selector=found.selector,
            replicas=found.spec.replicas,
            template=await next_replica(self._api, found, pods, tree, context),
            lets_us_choose=found.kind == "Deployment",
            is_rolling=found.is_rolling,
            conflicting_scaler=conflict,
        )

    async def _read_metrics(self, is_current: bool) -> None:
        informers, service = self._informers, self._service
        if service.target is None:
            return
        informers.catch_up()
        config, port = scrape_config_of(self.given, service.scaler), self.given.spec.metrics.port
        dcgm_namespace = (
            self._dependencies.settings.dcgm_namespace if self.given.spec.metrics.dcgm else None
        )
        exporters = exporters_among(informers.pods.values(), dcgm_namespace)
        ready = service.ready_pods()
        endpoints = [endpoint_of(pod, informers.pods[pod.uid], port, exporters) for pod in ready]
        seen = await self._dependencies.collector.collect(config, endpoints)
        if self._steering:
            seen = self._steering.with_demand(self.given, seen)
        if not is_current:
            outage = Problem("TargetUnreadable", "The API server did not answer for the target.")
            seen = replace(seen, problems=(outage, *seen.problems))
        scraped = {pod.uid for pod in ready}
        try:
            self._engine.apply(updates.ObserveService(service.key, seen, scraped), time.time())
        except (ArithmeticError, ValueError):  # One tenant's figures must not stop the cluster.
            log.exception(
                "The metrics of %s cannot be used, and it starts to learn anew", service.key
            )
            self._engine.apply(updates.ResetService(service.key), time.time())

    async def _set_deletion_costs(self, change: Scale) -> None:
        """Give the lowest deletion cost to the replicas that should go, and take it off the rest.

        A mark that a failed change has left would otherwise choose for the next.
        """
        leaving, pods = {pod.uid for pod in change.leaving}, self._informers.pods

        async def mark(uid: str) -> None:
            cost = _CHEAPEST if uid in leaving else None
            is_marked = pods[uid].metadata.annotations.get(_DELETION_COST) == _CHEAPEST
            if is_marked != bool(cost):
                patch = {"metadata": {"uid": uid, "annotations": {_DELETION_COST: cost}}}
                with suppress(RequestFailed):  # Its owner will then choose by itself.
                    await self._api.patch(pods[uid].path, patch)

        await asyncio.gather(*(mark(uid) for uid in self._service.pods if leaving and uid in pods))

    async def _write_status(self) -> None:
        dependencies, service = self._dependencies, self._service
        if not self._engine.status.has_planned:
            return
        pending = await dependencies.plan(service)
        now = time.time()
        found = service.report(pending, now, moment_in_words)
        if self._steering and (problem := self._steering.problem(self.given)):
            is_halted = found.unable and found.unable.reason in ("Conflict", "Paused")
            found = found if is_halted else replace(found, unable=problem)
        # A change that has just been decided goes first, so that the status includes it.
        await asyncio.sleep(0)
        async with self._writing:
            shown = self.status | {"lastScale": self._last_scale}
        status = scaler_status.status_of(found, service.checkpoint(), self._fault, shown)
        status["observedGeneration"] = self.given.metadata.generation
        status["observedTarget"] = to_builtins(self._others.observed)
        self.report, self.latest = found, status
        if self._informers.scope.is_read_only:
            self.status = status
            return
        is_news = scaler_status.gist_of(status) != scaler_status.gist_of(self.status)
        is_news = is_news or _has_leapt(self._written_latencies, found.latencies)
        is_old = now - self._written_at >= _ROUNDS_A_REFRESH * dependencies.settings.scrape_interval
        if status == self.status or not (is_news or is_old):
            return
        if await write_status(self._api, self.given.path, status):
            self._record_events(self.status, status)
            self.status, self._written_at = status, now
            self._written_latencies = found.latencies

    def _record_events(self, before: Status, status: Status) -> None:
        events, about = self._dependencies.events, self.given.metadata
        for reason, message in new_failures(before, status):
            events.warn(_KIND, about, reason, message)
        desired = status["desiredReplicas"]
        is_new = desired != before.get("desiredReplicas", status["currentReplicas"])
        if self._service.scaler.only_recommends and is_new:
            events.note(_KIND, about, "Recommended", f"It would run {desired}. {status['message']}")


def _has_leapt(before: Mapping[Measure, float], now: Mapping[Measure, float]) -> bool:
    both = ((before[measure], now[measure]) for measure in before.keys() & now.keys())
    return any(max(pair) > _LEAP * min(pair) for pair in both)


def _fault_among(faults: list[Fault]) -> Problem | None:
    return Problem("BadField", in_words(faults)) if faults else None
