"""The live loop: wake on a change, plan, and set the plan's actions going."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import NoReturn

from gpuyard.engine.explaining.explain import waits
from gpuyard.engine.memory import recall
from gpuyard.engine.plan import plan
from gpuyard.engine.serving.service import Service
from gpuyard.kube.buying.notices import Notifier
from gpuyard.kube.buying.pools import Pools
from gpuyard.kube.client.api import Api
from gpuyard.kube.declarations.words import VOLCANO_SCHEDULER
from gpuyard.kube.events import Events, RightOfWay
from gpuyard.kube.hardware.card_keeper import CardKeeper
from gpuyard.kube.hardware.gpu_monitor import GpuMonitor
from gpuyard.kube.hardware.outfitter import HardwareSettings, Outfitter
from gpuyard.kube.journal import Journal
from gpuyard.kube.leading.election import TIME_TO_LAND
from gpuyard.kube.leading.succession import Succession
from gpuyard.kube.remit import Remit
from gpuyard.kube.scaling.endpoints import SignalSettings
from gpuyard.kube.scaling.replica_gate import ReplicaGate
from gpuyard.kube.scaling.scalers import Scalers
from gpuyard.kube.scaling.tender import Means
from gpuyard.kube.scheduling.binder import Binder
from gpuyard.kube.scheduling.bookkeeper import Bookkeeper
from gpuyard.kube.scheduling.evictor import Evictor
from gpuyard.kube.scheduling.reporter import Reporter
from gpuyard.kube.scheduling.volcano_usher import let_in_forever
from gpuyard.kube.tasks import in_background
from gpuyard.kube.view import View
from gpuyard.model.actions import Action, Alert, Evict, Reshape, Scale, SetQuarantine, Start
from gpuyard.model.reasons import OwnerUnknown
from gpuyard.model.settings import Settings
from gpuyard.model.waits import Wait
from gpuyard.signals.collector import Collector

log = logging.getLogger(__name__)

# Well inside the 30 s that Kubernetes gives a pod to stop.
_TIME_TO_FINISH = 10.0
# A standby waits for this.
_TIME_TO_TELL = 1.0
_EVENT_SENDERS = 4
_EXPLAINED_FOR = 2.0

PODS_A_PLAN = 500
"""No bind is sent and no watch is read during a plan, so a flood takes several."""


class Controller:
    def __init__(
        self,
        api: Api,
        remit: Remit,
        settings: Settings,
        collector: Collector,
        signal_settings: SignalSettings,
        hardware: HardwareSettings,
        succession: Succession,
    ) -> None:
        self._api, self._succession, self._election = api, succession, succession.election
        self._tasks = asyncio.TaskGroup()
        right_of_way = RightOfWay()
        self._events = Events(api, right_of_way)
        self.view = View(api, self._tasks, self._events, remit, settings)
        self.journal = journal = Journal(self.view.cluster)
        self._cards = CardKeeper(api, self.view, hardware.reservation_image)
        self._binder = Binder(api, self.view, self._events, journal, right_of_way, self._cards)
        self._outfitter = Outfitter(api, self.view, self._events, journal, hardware)
        self._sharing_config = hardware.sharing_config
        has_dcgm = signal_settings.dcgm_namespace or collector.has_prometheus
        self._monitor = GpuMonitor(self.view, collector, signal_settings) if has_dcgm else None
        self.activity = self._monitor.activity if self._monitor else None
        self._evictor = Evictor(api, self.view, self._events, journal)
        self._reporter = Reporter(api, self.view, self._events, right_of_way)
        self._pools = Pools(api, self.view, self._events, journal, self._tasks)
        chores = self._pools.keep_books, Notifier(api, self.view).notify
        self._bookkeeper = Bookkeeper(api, self.view, right_of_way, chores)
        means = Means(
            api, self.view, self._events, journal, collector, signal_settings, self._plan_for
        )
        self.scalers = Scalers(means, self._tasks)
        self._gate = ReplicaGate(api, self.view, self.scalers, self._tasks)
        self.view.gate = self._gate.obstacle
        self._explained: tuple[float, dict[str, Wait]] = 0.0, {}
        self._under_way: set[asyncio.Task[None]] = set()
        self._alarm: asyncio.TimerHandle | None = None
        self._changed = self.view.listen()
        self.after_cycle: Callable[[float], None] = lambda _seconds: None

    @property
    def is_ready(self) -> bool:
        is_standing_by = self._election.leader is not None
        return self.view.is_complete and (self.view.cluster.has_planned or is_standing_by)

    @property
    def leads(self) -> bool:
        return self._election.leads()

    def decisions(self) -> Sequence[object]:
        return self.journal.latest()

    async def run(self, stop: asyncio.Event) -> None:
        """Once told to stop it decides nothing more, but lets a gang's binds finish."""
        async with in_background(self._tasks):
            leading = self._tasks.create_task(self._lead())
            await stop.wait()
            log.info("Stopping")
            leading.cancel()
            self.scalers.stop()
            self._pools.stop()
            await self._finish()

    async def _lead(self) -> None:
        succession, view = self._succession, self.view
        has_won = await succession.try_to_win()  # First, so that a lone process lists only once.
        view.start()
        if self._sharing_config:
            self._tasks.create_task(self._outfitter.follow_sharings(self._sharing_config))
        if self._monitor:  # A standby reads too, or it would take a new XID for an old one.
            self._tasks.create_task(self._monitor.monitor_forever())
        if not has_won:
            await succession.stand_by(view, self._events)
        self._tasks.create_task(succession.hold(view))
        await succession.begin_term(self._api, view)
        view.cluster.reread_node_records()
        view.review_cards()
        self._tasks.create_task(succession.begin_later_terms(self._api, view))
        for _ in range(_EVENT_SENDERS):
            self._tasks.create_task(self._events.send_forever())
        async with asyncio.TaskGroup() as deciding:
            deciding.create_task(self._plan_forever())
            deciding.create_task(self._reporter.report_forever(self._waits))
            deciding.create_task(self._bookkeeper.keep_forever(self._cycle))
            deciding.create_task(self._cards.release_forever())
            if VOLCANO_SCHEDULER in self.view.remit.scheduler_names:
                deciding.create_task(let_in_forever(self._api))

    async def _plan_forever(self) -> NoReturn:
        # An API server that has just started forbids all, and an unread ledger would be lost.
        memory = await self._bookkeeper.ledger.load(retries_if_forbidden=6)
        await self.view.until(lambda: self.view.is_complete)
        await asyncio.gather(
            self.scalers.until_all_have_looked(), self._pools.until_all_have_looked()
        )
        self.view.catch_up()
        recall(self.view.cluster, memory, time.time())
        log.info("Ready: managing the cluster at %s", self._api.server)
        while True:
            self._changed.clear()
            self._cycle()
            self._reporter.due.set()
            self._bookkeeper.due.set()
            await self._changed.wait()

    def _cycle(self) -> bool:
        """Whether all is now decided. That takes a whole and current view, and the lease."""
        view, began = self.view, time.perf_counter()
        self.scalers.catch_up()
        self._pools.catch_up()
        view.catch_up()
        if not (view.is_complete and self._succession.may_act()):
            return False
        decided = plan(view.cluster, now := time.time(), PODS_A_PLAN)
        self._carry_out(decided.actions)
        if self._alarm:
            self._alarm.cancel()
        if decided.wake_at is not None:
            pause = decided.wake_at - time.time()
            self._alarm = asyncio.get_running_loop().call_later(pause, self._changed.set)
        self.after_cycle(time.perf_counter() - began)
        return decided.wake_at != now

    def _carry_out(self, actions: list[Action]) -> None:
        view = self.view
        evictions: dict[object, list[Evict]] = defaultdict(list)
        for action in actions:
            if isinstance(action, Evict):
                view.evicting.update((pod.uid, view.cluster.pods[pod.uid]) for pod in action.pods)
                evictions[action.claimant or id(action)].append(action)
            elif isinstance(action, Scale):
                self._set_going(self.scalers.scale(action))
            elif isinstance(action, Reshape | SetQuarantine | Alert):
                self._set_going(self._outfitter.carry_out(action))
            elif not isinstance(action, Start):
                if work := self._pools.carry_out(action):
                    self._set_going(work)
            else:
                view.seating.update((pod.uid, pod) for pod in action.pods)
                self._set_going(self._binder.start(action.pods))
        for together in evictions.values():
            self._set_going(self._evictor.evict(together))

    def _waits(self) -> dict[str, Wait]:
        """Reasons are only true of a cluster that has just been planned."""
        if not self._cycle():
            return {}
        binding = {uid: Wait(reason) for uid, reason in self._binder.waits.items()}
        found = waits(self.view.cluster, time.time()) | binding
        # A wait that lasts a moment is not worth a warning.
        for uid in self._gate.settling:
            found.pop(uid, None)
        if self.view.reader.is_waiting or self.scalers.are_reading:
            found = {
                uid: it for uid, it in found.items() if not isinstance(it.reason, OwnerUnknown)
            }
        self._explained = time.monotonic(), found
        return found

    def _plan_for(self, service: Service) -> dict[str, Wait]:
        """Explaining is dear, so many services share the latest reasons."""
        self._cycle()
        if not (waiting := {pod.uid for pod in service.waiting_pods() if pod.managed}):
            return {}
        at, known = self._explained
        is_current = time.monotonic() - at < _EXPLAINED_FOR and waiting <= known.keys()
        return known if is_current else self._waits()

    def _set_going(self, work: Coroutine[object, object, None]) -> None:
        task = self._tasks.create_task(work)
        self._under_way.add(task)
        task.add_done_callback(self._under_way.remove)

    async def _finish(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIME_TO_FINISH):
                if self.view.cluster.has_planned:
                    await self._bookkeeper.save(is_last=True)
                if self._under_way:
                    await asyncio.wait(self._under_way)
        if self._under_way:
            for task in self._under_way:
                task.cancel()
            await asyncio.sleep(TIME_TO_LAND)  # The next leader must see what they have sent.
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIME_TO_TELL if self.view.cluster.has_planned else 0):
                await self._events.flush()
