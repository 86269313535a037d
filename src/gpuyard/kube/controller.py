"""The live loop: wake on a change, plan, and set the plan's actions going."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import NoReturn

from gpuyard.engine.explain import waits
from gpuyard.engine.plan import plan
from gpuyard.kube.api import Api
from gpuyard.kube.binder import Binder
from gpuyard.kube.events import Events, RightOfWay
from gpuyard.kube.evictor import Evictor
from gpuyard.kube.reporter import Reporter
from gpuyard.kube.view import View
from gpuyard.model.actions import Evict, Start
from gpuyard.model.reasons import Reason
from gpuyard.model.selectors import Selector

log = logging.getLogger(__name__)

# Well inside the 30 s that Kubernetes gives a pod to stop.
_TIME_TO_FINISH = 10.0
_EVENT_SENDERS = 4


class _Stopped(Exception):
    """Raised in a task group to end its tasks."""


class Controller:
    def __init__(self, api: Api, node_selector: Selector) -> None:
        self._api = api
        self._tasks = asyncio.TaskGroup()
        right_of_way = RightOfWay()
        self._events = Events(api, right_of_way)
        self._view = View(api, self._tasks, self._events, node_selector)
        self._binder = Binder(api, self._view, self._events, right_of_way)
        self._evictor = Evictor(api, self._view, self._events)
        self._reporter = Reporter(api, self._view, self._events, right_of_way)
        self._under_way: set[asyncio.Task[None]] = set()
        self._wake_at: float | None = None

    @property
    def is_ready(self) -> bool:
        return self._view.is_complete

    async def run(self, stop: asyncio.Event) -> None:
        """Once told to stop it decides nothing more, but lets a gang's binds finish."""
        try:
            async with self._tasks as tasks:
                self._view.start()
                for _ in range(_EVENT_SENDERS):
                    tasks.create_task(self._events.send_forever())
                deciders = self._plan_forever(), self._reporter.report_forever(self._waits)
                deciding = [tasks.create_task(each) for each in deciders]
                await stop.wait()
                log.info("Stopping")
                for task in deciding:
                    task.cancel()
                await self._finish()
                raise _Stopped
        except* _Stopped:
            pass

    async def _plan_forever(self) -> NoReturn:
        changed = self._view.listen()
        await self._view.until(lambda: self._view.is_complete)
        log.info("Ready: managing the cluster at %s", self._api.server)
        while True:
            changed.clear()
            planned = self._cycle()
            self._reporter.due.set()
            pause = self._wake_at - time.time() if planned and self._wake_at is not None else None
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await changed.wait()

    def _cycle(self) -> bool:
        """Nothing is decided from a view with a part missing."""
        view = self._view
        view.catch_up()
        if not view.is_complete:
            return False
        decided = plan(view.cluster, time.time())
        self._wake_at = decided.wake_at
        for action in decided.actions:
            match action:
                case Start(pods):
                    view.seating.update((pod.uid, pod) for pod in pods)
                    self._set_going(self._binder.start(pods))
                case Evict(pods):
                    view.evicting.update(pod.uid for pod in pods)
                    self._set_going(self._evictor.evict(action))
        return True

    def _waits(self) -> dict[str, Reason]:
        """Reasons are only true of a cluster that has just been planned."""
        if not self._cycle():
            return {}
        return waits(self._view.cluster, time.time()) | self._binder.waits

    def _set_going(self, work: Coroutine[object, object, None]) -> None:
        task = self._tasks.create_task(work)
        self._under_way.add(task)
        task.add_done_callback(self._under_way.remove)

    async def _finish(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIME_TO_FINISH):
                if self._under_way:
                    await asyncio.wait(self._under_way)
                await self._events.flush()
