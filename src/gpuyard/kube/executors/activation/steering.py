"""Putting the activator in each Service's path while no replica is ready, and taking it out."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import quote

from msgspec.structs import replace

from gpuyard.engine import ServiceStatus
from gpuyard.kube.api.resources.inference_scaler import ScalerObject, hold_limits_of
from gpuyard.kube.api.routes import Route
from gpuyard.kube.api.services import PolicyObject, ServiceObject, SliceObject
from gpuyard.kube.client.listing import list_objects
from gpuyard.kube.client.rest import Api, RequestFailed
from gpuyard.kube.executors.activation.activators import ActivatorAddress, ActivatorPods, Activators
from gpuyard.kube.executors.activation.endpoint_slices import (
    EndpointSlices,
    lists_a_replica,
    slices_for,
)
from gpuyard.kube.executors.activation.refusals import Accepted, judge_service
from gpuyard.kube.executors.activation.route_table import StoredRoutes, table_with
from gpuyard.kube.informers.informers import Informers
from gpuyard.kube.translate.targets import TargetObject
from gpuyard.model.pause import Pause
from gpuyard.model.readings import MetricsSnapshot, Problem

SETTLE = 2.0
"""The seconds that every node gets to follow a change of endpoints, before we rely on it."""
_EVERY = 0.1
# With many scalers, each of the loops slows down to take no more of our time than this.
_MOST_BUSY = 0.02
_LIST_EVERY = 0.5
_TIME_TO_ENTER, _TIME_TO_OPEN = 10.0, 3.0


@dataclass
class _Steered:
    """One scaler that names a Service."""

    service: ServiceStatus
    wake: Callable[[], object]
    verdict: Accepted | Problem
    counted: int
    """The arrivals that the engine has been told of."""
    is_leaving: bool = False
    is_listed: bool = False
    """Whether Kubernetes lists a ready replica among the Service's endpoints."""
    was_wanted: bool = False
    needed_at: float = field(default_factory=time.monotonic)
    served_at: float = field(default_factory=time.monotonic)

    @property
    def needs_activator(self) -> bool:
        if not isinstance(self.verdict, Accepted):
            return False
        pods, target = self.verdict.route.pods, self.service.target
        has_replica = any(pods.matches(each.labels) for each in self.service.ready_pods())
        return self.is_leaving or not (has_replica and target and target.replicas)

    @property
    def is_stopped(self) -> bool:
        """Return whether it is meant to stay at zero, so that callers would wait in vain."""
        target = self.service.target
        is_kept_at_zero = target is not None and target.is_halted and not target.replicas
        return is_kept_at_zero and not self.service.scaler.may_sleep


class Steering:
    """Keeps the routes and our EndpointSlices as scalers need them, and tells them of demand."""

    def __init__(
        self, api: Api, informers: Informers, where: ActivatorPods | ActivatorAddress | None
    ) -> None:
        self._api, self._informers, self._has_activator = api, informers, where is not None
        self._is_used = asyncio.Event()
        self._activators = Activators(api, where, self._note_request)
        self._routes = StoredRoutes(api)
        self._slices = EndpointSlices(api)
        self._steered: dict[str, _Steered] = {}
        """The scalers whose Service has been read, by their uid."""
        self._routed_at: dict[str, float] = {}
        self._left_out: set[str] = set()
        if where:
            self._is_used.set()

    async def check(
        self,
        given: ScalerObject,
        target: TargetObject | None,
        service: ServiceStatus,
        wake: Callable[[], object],
    ) -> None:
        """Read and judge a scaler's Service. `wake` is called when a request finds no replica."""
        if not _is_steered(given):
            return
        self._is_used.set()
        if (verdict := await self._judge(given, target, service)) is None:
            return
        uid = given.metadata.uid
        steered = _Steered(service, wake, verdict, self._activators.arrivals[uid])
        steered = self._steered.setdefault(uid, steered)
        if isinstance(steered.verdict, Problem):
            steered.served_at = time.monotonic()
        steered.verdict = verdict
        for each in self._slices_to_enter(given):
            if each.metadata.key in self._slices.refused:
                await self._slices.try_again(each)

    def refusal(self, given: ScalerObject) -> Problem | None:
        """Return why the scaler's Service cannot be left without replicas, if it cannot."""
        if not (steered := self._of(given)):
            return None
        if isinstance(steered.verdict, Problem):
            return steered.verdict
        if given.metadata.uid in self._left_out:
            return Problem("ActivatorFull", "Its namespace has its share of the activator's ports.")
        for each in self._slices_to_enter(given):
            if error := self._slices.refused.get(each.metadata.key):
                return Problem("EndpointSliceRefused", f"Cannot write an EndpointSlice: {error}.")
        return None

    def problem(self, given: ScalerObject) -> Problem | None:
        """Return why its requests would not be held, for its status."""
        if refusal := self.refusal(given):
            return replace(refusal, message=f"{refusal.message} It keeps one replica.")
        steered = self._of(given)
        is_overdue = steered is not None and time.monotonic() - steered.served_at > _TIME_TO_OPEN
        if is_overdue and not self._slices_to_enter(given):
            message = "No activator answers for its Service, so it does not go to zero."
            return Problem("NoActivator", f"{message} Look at the activator's pods and their logs.")
        return None

    def with_demand(self, given: ScalerObject, seen: MetricsSnapshot) -> MetricsSnapshot:
        """Add the activators' requests to a round of metrics. With no activator, none is known."""
        if not _is_steered(given):
            return seen
        uid, steered, asked = given.metadata.uid, self._of(given), seen.wake or 0.0
        if not steered:
            return replace(seen, wake=asked or None)
        demand, steered.counted = self._demand(uid), self._activators.arrivals[uid]
        steered.was_wanted = demand > 0
        has_query = given.spec.wake_query is not None and not given.spec.min_replicas
        is_known = bool(self._slices_to_enter(given)) and not (has_query and seen.wake is None)
        totals = seen.totals
        if held := sum(each.held for each in self._activators.loads(uid)):
            totals = replace(totals, waiting=max(totals.waiting or 0.0, held))
        return replace(seen, wake=asked + demand or (0.0 if is_known else None), totals=totals)

    async def make_way(self, given: ScalerObject) -> bool:
        """Put the activator in the path, and return whether the last replica may now leave."""
        if not (steered := self._of(given)):
            return not _is_steered(given)

        def is_in_path() -> bool:
            wanted = self._slices_to_enter(given)
            return bool(wanted) and all(map(self._slices.is_present, wanted))

        uid, counted, steered.is_leaving = given.metadata.uid, steered.counted, True
        try:
            deadline = time.monotonic() + _TIME_TO_ENTER
            while not is_in_path():
                if time.monotonic() > deadline or self.refusal(given):
                    return False
                await asyncio.sleep(_EVERY)
            await asyncio.sleep(SETTLE)
            is_wanted = self._demand(uid) or self._activators.arrivals[uid] > counted
            return is_in_path() and not is_wanted
        finally:
            steered.is_leaving = False

    async def steer_forever(self) -> None:
        await self._is_used.wait()
        async with asyncio.TaskGroup() as tasks:
            for each in self._activators, self._routes, self._slices:
                tasks.create_task(each.follow_forever())
            tasks.create_task(self._route_forever())
            tasks.create_task(self._confirm_forever())
            async for _ in self._rounds():
                self._steer()

    async def _rounds(self) -> AsyncIterator[None]:
        """Yield again and again, while all that we follow is current."""
        while True:
            began = time.thread_time()
            if self._has_synced:
                yield
            await asyncio.sleep(min(max((time.thread_time() - began) / _MOST_BUSY, _EVERY), SETTLE))

    def _note_request(self, uid: str) -> None:
        steered = self._steered.get(uid)
        if steered and not steered.was_wanted and steered.needs_activator and self._demand(uid):
            steered.was_wanted = True
            steered.wake()

    @property
    def _has_synced(self) -> bool:
        parts = self._informers, self._activators, self._routes, self._slices
        return all(each.has_synced for each in parts)

    def _of(self, given: ScalerObject) -> _Steered | None:
        return self._steered.get(given.metadata.uid) if _is_steered(given) else None

    def _scalers(self) -> dict[str, ScalerObject]:
        """Return the scalers that name a Service, by their uid, and forget all others."""
        found = {it.metadata.uid: it for it in self._informers.scalers.values() if _is_steered(it)}
        for uid in self._steered.keys() - found.keys():
            del self._steered[uid], self._activators.arrivals[uid]
        return found

    def _demand(self, uid: str) -> int:
        under_way = sum(each.held + each.forwarding for each in self._activators.loads(uid))
        counted = self._steered[uid].counted if uid in self._steered else 0
        return max(under_way, self._activators.arrivals[uid] - counted)

    async def _judge(
        self, given: ScalerObject, target: TargetObject | None, service: ServiceStatus
    ) -> Accepted | Problem | None:
        """Return the verdict, or None if the API server did not answer."""
        if not self._has_activator:
            return Problem("NoActivator", "`service` needs `gpuyard run` to be given --activator.")
        if not (target and target.templates):
            return Problem("TargetNotFound", "It has no target.")
        inside, name = f"namespaces/{given.metadata.namespace}", given.spec.service or ""
        try:
            path = f"/api/v1/{inside}/services/{quote(name, safe='')}"
            found = await self._api.get(path, ServiceObject)
            path = f"/apis/networking.k8s.io/v1/{inside}/networkpolicies"
            policies = await list_objects(self._api, path, PolicyObject)
        except RequestFailed as error:
            if error.is_missing:
                return Problem("ServiceNotFound", f"There is no Service {name} in its namespace.")
            unread = f"Cannot read Service {name}, or the NetworkPolicies beside it: {error}."
            return None if error.is_outage else Problem("ServiceUnreadable", unread)
        pods, limits = (it.labels for it in service.pods.values()), hold_limits_of(given.spec, [])
        return judge_service(found, target, pods, policies, limits, given.spec.metrics.path)

    def _slices_to_enter(self, given: ScalerObject) -> list[SliceObject]:
        """Return the slices that would send its requests to the activators that listen for them."""
        return self._slices_of(given, takes_callers=True)

    def _slices_of(self, given: ScalerObject, takes_callers: bool) -> list[SliceObject]:
        steered, route = self._of(given), self._routes.table.routes.get(given.metadata.uid)
        if not (steered and route and isinstance(verdict := steered.verdict, Accepted)):
            return []
        ready, terminating = self._activators.serving(given.metadata.uid, route.listens_on)
        if not takes_callers:
            ready, terminating = [], ready + terminating
        return slices_for(given.metadata, verdict.service, route, ready, terminating)

    def _steer(self) -> None:
        now, wanted = time.monotonic(), list[SliceObject]()
        # Nothing could wake a service meanwhile, and `gpuyard leave` relies on this.
        is_paused = Pause.SCALING in self._informers.engine.status.paused
        for uid, given in self._scalers().items():
            present = self._slices.of(given.metadata)
            if not (steered := self._steered.get(uid)):  # The last leader's stay until it is read.
                wanted += present
                continue
            if entering := self._slices_to_enter(given):
                steered.served_at = now
            if is_needed := steered.needs_activator:
                steered.needed_at, steered.is_listed = now, False
            if is_paused or steered.is_stopped or not (is_needed or present):
                continue
            replaced_for = now - steered.needed_at if steered.is_listed else 0.0
            has_callers = any(each.connections for each in self._activators.loads(uid))
            if replaced_for <= SETTLE:
                wanted += entering or self._still_ours(uid, present)
            elif replaced_for <= 2 * SETTLE or has_callers:
                wanted += self._slices_of(given, takes_callers=False)
        self._slices.make({each.metadata.key: each for each in wanted})

    def _still_ours(self, uid: str, present: list[SliceObject]) -> list[SliceObject]:
        """Return the slices that lead to activators which may only be slow, or out of our reach."""
        route, known = self._routes.table.routes.get(uid), self._activators.addresses
        return [
            each
            for each in present
            if route and route.listens_on == [port.port for port in each.ports or ()]
            if known.issuperset(each.addresses) and isinstance(self._steered[uid].verdict, Accepted)
        ]

    async def _confirm_forever(self) -> None:
        """Note when Kubernetes lists a replica, until which the activator stays in the path."""
        async for _ in self._rounds():
            for uid, given in self._scalers().items():
                steered, present = self._steered.get(uid), self._slices.of(given.metadata)
                if not (steered and present) or steered.is_listed or steered.needs_activator:
                    continue
                if time.monotonic() - steered.needed_at > _LIST_EVERY:
                    with suppress(RequestFailed):
                        steered.is_listed = await lists_a_replica(self._api, present[0])
                    steered.needed_at = time.monotonic()

    async def _route_forever(self) -> None:
        """Store the routes. One that is no longer wanted stays until no node sends to it."""
        async for _ in self._rounds():
            now, stored, wanted = time.monotonic(), self._routes.table, dict[str, Route]()
            for uid in self._scalers():
                if (steered := self._steered.get(uid)) and isinstance(steered.verdict, Accepted):
                    wanted[uid] = steered.verdict.route
                elif not steered and uid in stored.routes:
                    wanted[uid] = stored.routes[uid]
            was = self._routed_at
            self._routed_at = {
                it: now if it in wanted else was.get(it, now) for it in stored.routes
            }
            for uid, routed_at in self._routed_at.items():
                if now - routed_at < SETTLE:
                    wanted.setdefault(uid, stored.routes[uid])
            table = table_with(stored, wanted)
            self._left_out = wanted.keys() - table.routes.keys()
            if table.routes != stored.routes:
                await self._routes.save(table)


def _is_steered(given: ScalerObject) -> bool:
    return bool(given.spec.service) and given.spec.mode == "Scale"
