"""The control loop: wake on a change, plan, and start the API calls for the plan's actions."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

from gpuyard.engine import Engine, ServiceStatus
from gpuyard.history.settings import HistorySettings
from gpuyard.kube.api.events import Events, PriorityGate
from gpuyard.kube.api.foreign_keys import VOLCANO_SCHEDULER
from gpuyard.kube.api.scope import Scope
from gpuyard.kube.client.rest import TIME_TO_LAND, Api
from gpuyard.kube.client.tasks import in_background
from gpuyard.kube.controller.leader_election.failover import Failover
from gpuyard.kube.executors.accounting.bookkeeper import Bookkeeper
from gpuyard.kube.executors.accounting.history_writer import HistoryWriter
from gpuyard.kube.executors.activation.activators import ActivatorAddress, ActivatorPods
from gpuyard.kube.executors.activation.steering import Steering
from gpuyard.kube.executors.audit.audit import Audit
from gpuyard.kube.executors.hardware.gpu_monitor import GpuMonitor
from gpuyard.kube.executors.hardware.gpu_reservation_pods import GpuReservationPods
from gpuyard.kube.executors.hardware.node_configurator import HardwareSettings, NodeConfigurator
from gpuyard.kube.executors.node_groups.do_not_disrupt import AutoscalerAnnotator
from gpuyard.kube.executors.node_groups.pools import Pools
from gpuyard.kube.executors.queries.answerer import Answer, Answerer
from gpuyard.kube.executors.queries.forecaster import Forecaster
from gpuyard.kube.executors.queries.jobs import JobLister
from gpuyard.kube.executors.queries.past_jobs import PastJobs
from gpuyard.kube.executors.queries.status import answer_status
from gpuyard.kube.executors.queries.usage import UsageReporter
from gpuyard.kube.executors.scaling.reconciler import Dependencies
from gpuyard.kube.executors.scaling.replica_gate import ReplicaGate
from gpuyard.kube.executors.scaling.scalers import Scalers
from gpuyard.kube.executors.scheduling.binder import Binder
from gpuyard.kube.executors.scheduling.claim_binder import ClaimBinder
from gpuyard.kube.executors.scheduling.claim_releaser import ClaimReleaser
from gpuyard.kube.executors.scheduling.evictor import Evictor
from gpuyard.kube.executors.scheduling.owner_guard import OwnerGuard
from gpuyard.kube.executors.scheduling.pod_conditions import PodConditionUpdater
from gpuyard.kube.executors.scheduling.reservation_statuses import ReservationStatuses
from gpuyard.kube.executors.scheduling.status_updater import StatusUpdater
from gpuyard.kube.executors.scheduling.terminator import Terminator
from gpuyard.kube.executors.scheduling.volcano_enqueue import enqueue_forever
from gpuyard.kube.executors.scheduling.volume_binder import VolumeBinder
from gpuyard.kube.informers.freshness import Freshness
from gpuyard.kube.informers.informers import Informers
from gpuyard.kube.translate.endpoints import SignalSettings
from gpuyard.model import updates
from gpuyard.model.actions import (
    Action,
    Alert,
    End,
    Evict,
    Repartition,
    Scale,
    SetQuarantine,
    Start,
)
from gpuyard.model.reasons import OwnerUnknown
from gpuyard.model.settings import Settings
from gpuyard.model.statuses import PendingStatus
from gpuyard.signals.collector import Collector

log = logging.getLogger(__name__)

# Well inside the 30 s that Kubernetes gives a pod to stop.
_TIME_TO_FINISH = 10.0
# For sending the last Events. It is short, since a standby waits meanwhile.
_TIME_FOR_EVENTS = 1.0
_EVENT_SENDERS = 4
_EXPLAINED_FOR = 2.0

PODS_A_PLAN = 500
"""The most pods in one plan. No bind is sent and no watch is read until a plan ends."""
ENOUGH_BINDS = 50
"""A burst is planned in such parts, so that the API server binds one while the next is planned."""
# What follows the binds in a plan, such as scaling, waits for a burst no longer than this.
_IN_PARTS_FOR = 2.0
_TIME_TO_CONNECT = 1.0


class Controller:
    """Runs the informers, the engine and the executors. It acts only while it leads."""

    def __init__(
        self,
        api: Api,
        scope: Scope,
        settings: Settings,
        collector: Collector,
        signal_settings: SignalSettings,
        hardware: HardwareSettings,
        failover: Failover,
        history: HistorySettings | None = None,
        activators: ActivatorPods | ActivatorAddress | None = None,
    ) -> None:
        self._api, self._failover, self._election = api, failover, failover.election
        self._tasks = asyncio.TaskGroup()
        self._priority_gate = priority_gate = PriorityGate()
        self._events = Events(api, priority_gate)
        self.engine = Engine(settings)
        self.informers = Informers(api, self._tasks, self._events, scope, self.engine)
        self._freshness = Freshness(api, self.informers, self._tasks)
        self.as_of = self._freshness.as_of
        self.audit = audit = Audit(self.engine.status)
        self._reservation_pods = GpuReservationPods(api, self.informers, hardware.reservation_image)
        claim_binder = ClaimBinder(api, self.informers, priority_gate)
        pre_bind_steps = VolumeBinder(api, self.informers), self._reservation_pods, claim_binder
        self._binder = Binder(
            api, self.informers, self._events, audit, priority_gate, pre_bind_steps
        )
        self._configurator = NodeConfigurator(api, self.informers, self._events, audit, hardware)
        self._sharing_config = hardware.sharing_config
        has_dcgm = signal_settings.dcgm_namespace or collector.has_prometheus
        self._monitor = GpuMonitor(self.informers, collector, signal_settings) if has_dcgm else None
        self.activity = self._monitor.activity if self._monitor else None
        self._owner_guard = OwnerGuard(api, self.informers, self._tasks)
        self._evictor = Evictor(api, self.informers, self._events, audit, self._owner_guard)
        self._terminator = Terminator(api, self.informers, self._events, audit)
        self._pod_conditions = PodConditionUpdater(api, self.informers, self._events, priority_gate)
        self._pools = Pools(api, self.informers, self._events, audit, self._tasks)
        others = self._pools.update_statuses, AutoscalerAnnotator(api, self.informers).update
        reservations = ReservationStatuses(api, self.informers, self._events).update
        self._status_updater = StatusUpdater(
            api, self.informers, priority_gate, (reservations, *others)
        )
        self._steering = Steering(api, self.informers, activators)
        shared = api, self.informers, self._events, audit, collector, signal_settings
        dependencies = Dependencies(*shared, self._plan_for, self._steering)
        self.scalers = Scalers(dependencies, self._tasks)
        self._gate = ReplicaGate(api, self.informers, self.scalers, self._tasks)
        self.informers.gate = self._gate.obstacle
        self.forecaster = Forecaster(self.engine, priority_gate, self._tasks)
        self.bookkeeper = Bookkeeper(api, self.informers, priority_gate, failover.may_act)
        self.history = (
            HistoryWriter(api, self.engine, self.bookkeeper, history) if history else None
        )
        lister = JobLister(self.informers, self.forecaster, self._statuses_of)
        jobs = PastJobs(self.informers, self.history, lister)
        self.answers: dict[str, Answer] = {
            "jobs": jobs.list_with_present,
            "past": jobs.find,
            "usage": UsageReporter(self.informers, self.bookkeeper, self.history).answer,
            "status": partial(answer_status, self.informers, self.scalers),
        }
        """How it answers each command that asks it."""
        self._explained: tuple[float, dict[str, PendingStatus]] = 0.0, {}
        self._explaining = asyncio.Lock()
        self._has_restored = asyncio.Event()
        self._under_way: set[asyncio.Task[None]] = set()
        self._unfinished_since = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._changed = self.informers.listen()
        self.after_cycle: Callable[[float], None] = lambda _seconds: None

    @property
    def is_ready(self) -> bool:
        """Return whether the informers have synced, and it has planned or is a standby."""
        is_standing_by = self._election.leader is not None
        return self.informers.has_synced and (self.engine.status.has_planned or is_standing_by)

    @property
    def leads(self) -> bool:
        return self._election.leads()

    @property
    def latest_statuses(self) -> Mapping[str, PendingStatus]:
        """Return why each pod waits, by uid, as that was last worked out."""
        return self._explained[1]

    @property
    def is_known(self) -> bool:
        return self.engine.status.has_planned

    @property
    def another_leads(self) -> bool:
        return self._election.another_leads()

    def decisions(self) -> Sequence[object]:
        """Return the latest audit entries, the newest first."""
        return self.audit.latest()

    async def run(self, stop: asyncio.Event) -> None:
        """Run until `stop` is set. Then decide nothing more, but let a gang's binds finish."""
        async with in_background(self._tasks):
            leading = self._tasks.create_task(self._lead())
            await stop.wait()
            log.info("Stopping")
            leading.cancel()
            self.scalers.stop()
            self._pools.stop()
            await self._finish()

    async def _lead(self) -> None:
        failover, informers = self._failover, self.informers
        # This comes first, so that a lone process lists only once.
        has_lease = await failover.try_to_acquire()
        informers.start()
        if self._sharing_config:
            self._tasks.create_task(self._configurator.watch_sharings(self._sharing_config))
        if self._monitor:  # A standby reads too, or it would take a new XID for an old one.
            self._tasks.create_task(self._monitor.monitor_forever())
        if not has_lease:
            await failover.stand_by(informers, self._events)
        self._tasks.create_task(failover.renew_forever(informers))
        await failover.begin_term(self._api, informers)
        self.engine.apply(updates.RereadNodeRecords(), time.time())
        informers.review_reservation_pods()
        self._tasks.create_task(failover.begin_later_terms(self._api, informers))
        for _ in range(_EVENT_SENDERS):
            self._tasks.create_task(self._events.send_forever())
        async with asyncio.TaskGroup() as deciding:
            deciding.create_task(self._plan_forever())
            deciding.create_task(self._pod_conditions.report_forever(self._pending_statuses))
            deciding.create_task(self._status_updater.update_forever(self._cycle))
            deciding.create_task(self._reservation_pods.release_forever())
            deciding.create_task(ClaimReleaser(self._api, self.informers).release_forever())
            deciding.create_task(self._answer_forever())
            deciding.create_task(self._steering.steer_forever())
            deciding.create_task(self.bookkeeper.keep_forever(self._has_restored))
            if self.history:
                deciding.create_task(self.history.write_forever())
                deciding.create_task(self.history.spill_forever())
            if VOLCANO_SCHEDULER in self.informers.scope.scheduler_names:
                deciding.create_task(enqueue_forever(self._api))

    async def _plan_forever(self) -> NoReturn:
        # An API server that has just started forbids all, and an unread ledger would be lost.
        checkpoint = await self._status_updater.ledger.load(retries_if_forbidden=6)
        await self.informers.until(lambda: self.informers.has_synced)
        # No sooner, or the watches would take them.
        connecting = self._tasks.create_task(self._api.open_connections())
        await asyncio.gather(
            self.scalers.wait_for_first_reads(),
            self._pools.wait_for_first_reads(),
            self._owner_guard.take_over(),
            asyncio.wait([connecting], timeout=_TIME_TO_CONNECT),
        )
        self.informers.catch_up()
        self.engine.restore(checkpoint, time.time())
        if self.history:
            self.history.begin()
        self._has_restored.set()
        self._freshness.note_synced()
        log.info("Ready: managing the cluster at %s", self._api.server)
        while True:
            self._changed.clear()
            self._cycle()
            self._pod_conditions.due.set()
            self._status_updater.due.set()
            await self._priority_gate.wait_until_all_are_sent()
            await self._changed.wait()

    async def _answer_forever(self) -> None:
        await self._has_restored.wait()
        await Answerer(self._api, self._priority_gate, self.answers).answer_forever()

    def _cycle(self) -> bool:
        """Plan once, if the informers have synced and we lead.

        Return whether all is now decided.
        """
        informers, began = self.informers, time.perf_counter()
        self.scalers.catch_up()
        self._pools.catch_up()
        informers.catch_up()
        if not (informers.has_synced and self._failover.may_act()):
            return False
        now = time.time()
        enough_binds = ENOUGH_BINDS if now < self._unfinished_since + _IN_PARTS_FOR else math.inf
        decided = self.engine.schedule(now, PODS_A_PLAN, enough_binds)
        is_done = decided.wake_at != now
        self._unfinished_since = math.inf if is_done else min(self._unfinished_since, now)
        self._execute(decided.actions)
        if self._timer:
            self._timer.cancel()
        if decided.wake_at is not None:
            pause = decided.wake_at - time.time()
            self._timer = asyncio.get_running_loop().call_later(pause, self._changed.set)
        self.after_cycle(time.perf_counter() - began)
        return is_done

    def _execute(self, actions: list[Action]) -> None:
        informers = self.informers
        evictions: dict[object, list[Evict]] = defaultdict(list)
        for action in actions:
            if isinstance(action, Evict):
                informers.assumed.assume_evictions(
                    self.engine.status.pods[pod.uid] for pod in action.pods
                )
                evictions[action.preemptor or id(action)].append(action)
            elif isinstance(action, End):
                bound = (self.engine.status.pods[it.uid] for it in action.pods if it.assignment)
                informers.assumed.assume_evictions(bound)
                self._spawn(self._terminator.end(action))
            elif isinstance(action, Scale):
                self._spawn(self.scalers.scale(action))
            elif isinstance(action, Repartition | SetQuarantine | Alert):
                self._spawn(self._configurator.execute(action))
            elif not isinstance(action, Start):
                if work := self._pools.execute(action):
                    self._spawn(work)
            else:
                informers.assumed.assume_binds(action.pods)
                self._spawn(self._binder.start(action.pods))
        for together in evictions.values():
            self._spawn(self._evictor.evict(together))

    async def _pending_statuses(self) -> dict[str, PendingStatus]:
        """Return each pending pod's status.

        It plans first, since reasons only hold after a plan.
        """
        if not self._cycle():
            return {}
        found: dict[str, PendingStatus] = {}
        async for part in self._priority_gate.in_turns(self.engine.explain_in_parts(time.time())):
            found |= part
        pods = self.engine.status.pods  # Plans may have been made between two parts.
        found = {uid: it for uid, it in found.items() if uid in pods and pods[uid].is_waiting}
        found |= {uid: PendingStatus(reason) for uid, reason in self._binder.pending.items()}
        # A pod that is pending only for a moment is not worth a warning.
        for uid in self._gate.settling:
            found.pop(uid, None)
        if self.informers.reader.is_waiting or self.scalers.are_reading:
            found = {
                uid: it for uid, it in found.items() if not isinstance(it.reason, OwnerUnknown)
            }
        self._explained = time.monotonic(), found
        return found

    async def _plan_for(self, service: ServiceStatus) -> dict[str, PendingStatus]:
        """Plan, and return the pending statuses for a service's report."""
        self._cycle()
        return await self._statuses_of({pod.uid for pod in service.waiting_pods() if pod.managed})

    async def _statuses_of(self, waiting: set[str]) -> dict[str, PendingStatus]:
        """Working them out is expensive, so all who ask share the latest ones."""
        if not waiting:
            return {}
        async with self._explaining:
            at, known = self._explained
            is_current = time.monotonic() - at < _EXPLAINED_FOR and waiting <= known.keys()
            return known if is_current else await self._pending_statuses()

    def _spawn(self, work: Coroutine[object, object, None]) -> None:
        task = self._tasks.create_task(work)
        self._under_way.add(task)
        task.add_done_callback(self._under_way.remove)

    async def _finish(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIME_TO_FINISH):
                if self.engine.status.has_planned:
                    await self._status_updater.save(is_last=True)
                    await self.bookkeeper.finish()
                    if self.history:
                        await self.history.finish()
                if self._under_way:
                    await asyncio.wait(self._under_way)
        if self._under_way:
            for task in self._under_way:
                task.cancel()
            await asyncio.sleep(TIME_TO_LAND)  # The next leader must see what they have sent.
        patience = _TIME_FOR_EVENTS if self.engine.status.has_planned else 0
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._events.flush()
