"""What the views remember of the past, since this process began to lead."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NoReturn

from cachetools import LRUCache

from gpuyard.engine import RunLog
from gpuyard.kube.api.resources.queue_status import figures
from gpuyard.kube.client.tasks import paced
from gpuyard.kube.executors.audit.audit import DecisionKind, Entry
from gpuyard.kube.informers.overview import read_queues
from gpuyard.model.readings import Measure
from gpuyard.model.usage import DAY, HOUR
from gpuyard.web.loop import Loop
from gpuyard.web.views.runs import MOST_ENDED, Runs
from gpuyard.web.views.series import Period, Series

log = logging.getLogger(__name__)

QUEUE_PERIODS = {
    "hour": Period(HOUR, 60),
    "day": Period(DAY, 600),
    "month": Period(30 * DAY, 3 * HOUR),
}
SERVICE_PERIODS = {"hour": Period(HOUR, 15), "day": Period(DAY, 300)}
QUEUE_FIGURES = "guaranteed", "fairShare"
SERVICE_FIGURES = "load", "ready", "desired", *Measure, *(f"{it} target" for it in Measure)
SERVICES_EVERY, QUEUES_EVERY = 5.0, 30.0
MOST_SCALINGS = 200

_MOST_SERIES = 2000


class Recorder:
    """Follows pods' runs, evictions and scaling decisions, and samples queues and services."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._run_log: RunLog | None = None
        self._reading = asyncio.Lock()
        self.since: float | None = None
        self.runs = Runs()
        self.evictions = LRUCache[str, Entry](MOST_ENDED)
        """By the pod's uid."""
        self.scalings = LRUCache[str, deque[Entry]](_MOST_SERIES)
        self.queues: dict[str, Series] = {}
        self.services: dict[str, Series] = {}

    def note_decision(self, entry: Entry) -> None:
        if entry.kind is DecisionKind.EVICTION and entry.uid:
            self.evictions[entry.uid] = entry
        elif entry.kind is DecisionKind.SCALING:
            self.scalings.setdefault(entry.object, deque(maxlen=MOST_SCALINGS)).append(entry)

    async def record_forever(self) -> NoReturn:
        queues_due = 0.0
        while not self._loop.is_known:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        while True:
            try:
                await self.catch_up()
                await self.sample_services(time.time())
                if time.monotonic() >= queues_due:
                    queues_due = time.monotonic() + QUEUES_EVERY
                    await self.sample_queues(time.time())
            except Exception:  # Scheduling must go on.
                log.exception("The dashboard's charts have missed a sample")
            await asyncio.sleep(SERVICES_EVERY)

    async def catch_up(self) -> None:
        """Take in the runs that have changed. Call it only once the cluster is known."""
        async with self._reading:
            if self._run_log is None:
                self.since = time.time()
                self._run_log = self._loop.informers.engine.start_run_log(self.since)
            async for run in paced(self._run_log.take_pods()):
                self.runs.put(run)

    async def sample_queues(self, now: float) -> None:
        queues = await read_queues(self._loop.informers.engine.status)
        async for name, status in paced(queues.items()):
            shown = figures(status)
            values = [shown[each] for each in QUEUE_FIGURES]
            _add(self.queues, name, QUEUE_PERIODS, now, values, keeps_highest=False)
        _forget(self.queues, now - QUEUE_PERIODS["month"].length)

    async def sample_services(self, now: float) -> None:
        status = self._loop.informers.engine.status
        async for key, report in paced(self._loop.scalers.reports().items()):
            if service := status.service(key):
                values = [
                    *(report.request_rate, report.ready, report.desired),
                    *map(report.latencies.get, Measure),
                    *map(service.scaler.slo.targets.get, Measure),
                ]
                _add(self.services, key, SERVICE_PERIODS, now, values, keeps_highest=True)
        _forget(self.services, now - SERVICE_PERIODS["day"].length)


def _add(
    kept: dict[str, Series],
    name: str,
    periods: Mapping[str, Period],
    now: float,
    values: Sequence[float | None],
    keeps_highest: bool,
) -> None:
    if name not in kept and len(kept) < _MOST_SERIES:
        kept[name] = Series(periods, len(values), keeps_highest)
    if name in kept:
        kept[name].add(now, values)


def _forget(kept: dict[str, Series], before: float) -> None:
    for name in [name for name, each in kept.items() if each.sampled_at < before]:
        del kept[name]
