"""A queue's use against its guarantee and fair share, and by user with its cost."""

import math
import time
from collections import defaultdict
from functools import partial
from typing import Any, Literal

from aiohttp import web
from msgspec import Struct

from gpuyard.kube.client.rest import RequestFailed
from gpuyard.kube.client.tasks import paced
from gpuyard.kube.executors.queries.past_jobs import with_children
from gpuyard.kube.executors.queries.usage import usage_rows
from gpuyard.model.queues import own_queue
from gpuyard.model.usage import Account, Charge
from gpuyard.web.loop import Loop
from gpuyard.web.viewer import Viewer
from gpuyard.web.views.charts import Chart, Line, Painter, Screen
from gpuyard.web.views.leader import Leader
from gpuyard.web.views.recorder import QUEUE_FIGURES, QUEUE_PERIODS, QUEUES_EVERY, Recorder
from gpuyard.web.views.series import Period, Span
from gpuyard.web.views.shared import Shared
from gpuyard.web.views.workloads import Words

_LONGEST_REUSE = 60.0
_MOST_USERS = 200


class QueueAsked(Struct, frozen=True):
    """A queue, by the name that the viewer knows, and how far back to look."""

    name: Words
    period: Literal["hour", "day", "month"] = "day"


class Usage:
    """The ledgers' charges in one period: by account, and by queue and step."""

    def __init__(self, period: Period, until: float) -> None:
        self.since, self.until, self._step = until - period.length, until, period.step
        self.sums: dict[Account, Charge] = {}
        self._gpu_seconds: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self._recorded: dict[int, tuple[float, float]] = {}
        """The part of each step in which anything is known to have been counted."""

    def add(self, whole: Charge) -> None:
        if (charge := whole.within(self.since, self.until)) is None:
            return
        account = charge.account._replace(model="")
        self.sums[account] = self.sums[account].plus(charge) if account in self.sums else charge
        by_step, length = self._gpu_seconds[account.queue], charge.end - charge.start
        for step, seconds in self.note_recorded(charge.start, charge.end):
            by_step[step] += charge.gpu_seconds * seconds / length

    def note_recorded(self, start: float, end: float) -> list[tuple[int, float]]:
        """Count a time as recorded. Return the steps that it touches, with its seconds in each."""
        touched = []
        for step in range(int(start // self._step), math.ceil(end / self._step)):
            first, last = max(start, step * self._step), min(end, (step + 1) * self._step)
            if first < last:
                earliest, latest = self._recorded.get(step, (first, last))
                self._recorded[step] = min(first, earliest), max(last, latest)
                touched.append((step, last - first))
        return touched

    @property
    def recorded_since(self) -> float | None:
        return min((start for start, _ in self._recorded.values()), default=None)

    async def mean_gpus(self, queues: set[str]) -> list[Span]:
        seconds = defaultdict[int, float](float)
        async for queue in paced(queues & self._gpu_seconds.keys()):
            for step, amount in self._gpu_seconds[queue].items():
                seconds[step] += amount
        steps = sorted(self._recorded.items())
        return [(start, end, seconds[step] / (end - start)) for step, (start, end) in steps]


class Shares:
    """Takes use and cost from the ledgers of `gpuyard usage`, and the rest from samples."""

    def __init__(
        self, loop: Loop, leader: Leader | None, recorder: Recorder, painter: Painter
    ) -> None:
        self._status, self._recorder, self._painter = (
            loop.informers.engine.status,
            recorder,
            painter,
        )
        self._bookkeeper = leader.bookkeeper if leader else None
        self._usage = {
            name: Shared(partial(self._read, period), _LONGEST_REUSE)
            for name, period in QUEUE_PERIODS.items()
        }

    async def page(self, viewer: Viewer, asked: QueueAsked, screen: Screen) -> dict[str, Any]:
        usage, now = await self._usage[asked.period].get(), time.time()
        name, period = await self._resolve(viewer, asked.name, usage), QUEUE_PERIODS[asked.period]
        queues = with_children(self._status.queue_tree, name)
        used = await usage.mean_gpus(queues) if usage else []

        def charts() -> list[Chart]:
            series, since = self._recorder.queues.get(name), now - period.length
            guarantee, share = (
                series.spans(asked.period, column, since, 2 * QUEUES_EVERY) if series else []
                for column in range(len(QUEUE_FIGURES))
            )
            lines = [
                Line("In use", "first", [(max(a, since), b, n) for a, b, n in used if b > since]),
                Line("Guarantee", "target", guarantee),
                Line("Fair share", "second", share),
            ]
            return [Chart("GPUs", since, now, lines)]

        return {
            "asOf": now,
            "stepSeconds": period.step,
            "charts": await self._painter.draw(("queue", name, asked.period), screen, charts),
            "usage": usage and await self._by_user(viewer, usage, queues),
        }

    async def _resolve(self, viewer: Viewer, shown: str, usage: Usage | None) -> str:
        names = {*self._status.queue_tree.queues, *self._recorder.queues}
        names |= {account.queue for account in (usage.sums if usage else ())}
        names |= set(map(own_queue, self._status.namespaces))
        async for name in paced(names):
            if viewer.queue(name) == shown:
                return name
        if viewer.queue(shown) == shown and self._status.used_and_guaranteed(shown):
            return shown
        raise web.HTTPNotFound(text="gpuyard knows no queue of that name\n")

    async def _by_user(self, viewer: Viewer, usage: Usage, queues: set[str]) -> dict[str, Any]:
        """Like `gpuyard usage`, it sums other namespaces' use only of the viewer's own queues."""
        tree = self._status.queue_tree
        joined = {queue for each in viewer.namespaces or () for queue in tree.listing(each)}
        users: dict[tuple[str, str], list[Charge]] = defaultdict(list)
        others = total = None
        async for account, charge in paced(usage.sums.items()):
            is_seen = viewer.sees(account.namespace)
            if account.queue in queues and (is_seen or account.queue in joined):
                total = total.plus(charge) if total else charge
                if is_seen:
                    users[account.namespace, account.user].append(charge)
                else:
                    others = others.plus(charge) if others else charge
        by = ["namespace", "user"]
        rows = [usage_rows(each, by)[0] async for each in paced(users.values())]
        rows.sort(key=lambda each: -each.gpu_hours)
        return {
            "since": usage.since,
            "until": usage.until,
            "recordedSince": usage.recorded_since,
            "users": rows[:_MOST_USERS],
            "usersOmitted": max(0, len(rows) - _MOST_USERS),
            "others": others and usage_rows([others], [])[0],
            "total": total and usage_rows([total], [])[0],
            "isWhole": viewer.sees_all,
        }

    async def _read(self, period: Period) -> Usage | None:
        """Return None if usage is not being counted, or the ledgers cannot be read."""
        if self._bookkeeper is None or (until := self._bookkeeper.counted_until) is None:
            return None
        usage = Usage(period, until)
        try:
            days = await self._bookkeeper.days(usage.since, until)
        except RequestFailed:
            return None
        async for charge in paced(charge for day in days for charge in day):
            usage.add(charge)
        usage.note_recorded(max(self._recorder.since or until, usage.since), until)
        return usage
