"""The table of all workloads: searched, sorted and paged."""

import asyncio
import heapq
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple

from cachetools import LRUCache
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuyard.kube.api.job_rows import JobRow
from gpuyard.kube.api.resources.queue_status import gpus
from gpuyard.kube.client.tasks import paced
from gpuyard.kube.executors.queries.jobs import job_row
from gpuyard.kube.executors.queries.past_jobs import with_children
from gpuyard.model.jobs import JobReport, JobState
from gpuyard.model.queue_tree import QueueTree
from gpuyard.web.loop import Loop
from gpuyard.web.viewer import Viewer
from gpuyard.web.views.leader import Leader
from gpuyard.web.views.recorder import Recorder
from gpuyard.web.views.shared import Shared
from gpuyard.web.views.starts import Starts

PAGE_SIZE = 50

_LONGEST_REUSE = 10.0
_SORTED_AT_ONCE, _FREED_AT_ONCE, _PAGES_KEPT = 500, 500, 64
_RANKS: Mapping[str, int] = {JobState.WAITING: 0, JobState.HELD: 1, JobState.RUNNING: 2}

Words = Annotated[str, Meta(max_length=300)]


class Search(Struct, frozen=True):
    """What the table is asked for. Each word of `q` must occur, and the others match whole."""

    q: Words = ""
    user: Words = ""
    queue: Words = ""
    state: Words = ""
    sort: Literal["name", "user", "queue", "state", "gpus", "position", "submitted"] = "state"
    descending: bool = False
    page: Annotated[int, Meta(ge=1)] = 1


# Tens of thousands are made at a time. Were they tracked, they would bring on a full collection.
class Listed(Struct, gc=False):
    """A workload, with what it is searched and sorted by."""

    job: JobReport | JobRow
    gpus: float
    submitted: float


class _Page(NamedTuple):
    listed: list[Listed]
    number: int
    matching: int
    others: Counter[str]


class Listing(NamedTuple):
    """Every workload at one time, and the pages that have been cut from that."""

    as_of: float
    by_name: dict[str, Listed]
    pages: LRUCache[tuple[Viewer, Search], _Page]

    def find(self, namespace: str, kind: str, name: str, queue: str) -> Listed | None:
        return self.by_name.get(_identity(namespace, kind, name, queue))


def _in_line(it: Listed) -> tuple[Any, ...]:
    job = it.job
    rank = _RANKS.get(job.state, len(_RANKS))
    return rank, job.position or math.inf, -it.submitted, job.namespace, job.name


_ORDERS: Mapping[str, Callable[[Listed], tuple[Any, ...]]] = {
    "name": lambda it: (it.job.name, it.job.namespace, it.submitted),
    "user": lambda it: (it.job.user.casefold(), *_in_line(it)),
    "queue": lambda it: (it.job.queue, *_in_line(it)),
    "state": _in_line,
    "gpus": lambda it: (it.gpus, *_in_line(it)),
    "position": lambda it: (it.job.position or math.inf, *_in_line(it)),
    "submitted": lambda it: (it.submitted, *_in_line(it)),
}


class Workloads:
    """Lists what `gpuyard jobs` does, with the workloads that have ended lately."""

    def __init__(self, loop: Loop, leader: Leader | None, recorder: Recorder) -> None:
        self._loop, self._leader, self._recorder = loop, leader, recorder
        self.listing = Shared(self._list, _LONGEST_REUSE)
        self.starts = Starts(loop, leader)
        self._listed: list[Listed] = []
        """The latest listing's rows, since to free them all at once would be a long turn."""
        self._cutting = asyncio.Lock()  # Or many callers' turns would add up.

    async def table(self, viewer: Viewer, search: Search) -> dict[str, Any]:
        listing, key = await self.listing.get(), (viewer, search)
        async with self._cutting:
            if (page := listing.pages.get(key)) is None:
                page = listing.pages[key] = await self._cut(listing, viewer, search)
        if any(each.job.position for each in page.listed):
            await self.starts.renew()
        return {
            "asOf": listing.as_of,
            "endedSince": self._recorder.since,
            "forecast": self.starts.state(),
            "matching": page.matching,
            "page": page.number,
            "pageSize": PAGE_SIZE,
            "workloads": [self.row(each, viewer) async for each in paced(page.listed)],
            "others": {viewer.queue(name): count for name, count in sorted(page.others.items())},
        }

    def row(self, listed: Listed, viewer: Viewer) -> JobRow:
        """Return the row of `gpuyard jobs`. A shadow has no line, since another scheduler does."""
        row = listed.job
        if isinstance(row, JobReport):
            statuses = self._leader.latest_statuses if self._leader else {}
            row = job_row(self._loop.informers.engine.status, row, statuses, self.starts.latest)
        elif row.message:  # A waiting workload's is on its own pods, and is written for its owner.
            row = replace(row, message=viewer.text(row.message))
        return replace(row, position=None) if self._loop.informers.scope.is_read_only else row

    async def _list(self) -> Listing:
        async for _ in paced(range(0, len(self._listed), _FREED_AT_ONCE)):
            del self._listed[-_FREED_AT_ONCE:]
        await self._recorder.catch_up()
        now, by_name = time.time(), dict[str, Listed]()

        def add(job: JobReport | JobRow, amount: float, submitted: float) -> None:
            name = _identity(job.namespace, job.kind, job.name, job.queue)
            if name in by_name:  # A name can be used again, and each workload keeps its row.
                name = f"{name} {len(by_name)}"
            by_name[name] = Listed(job, amount, submitted)
            self._listed.append(by_name[name])

        async for part in paced(self._loop.informers.engine.jobs_in_parts(now)):
            for report in part:
                add(report, gpus(report.milli_gpu), report.submitted)
        async for ended in paced(self._recorder.runs.ended()):
            if ended:
                add(ended[0], ended[0].gpus, ended[1])
        return Listing(now, by_name, LRUCache(_PAGES_KEPT))

    async def _cut(self, listing: Listing, viewer: Viewer, search: Search) -> _Page:
        matches = _matcher(search, self._loop.informers.engine.status.queue_tree)
        found, others = list[Listed](), Counter[str]()
        async for each in paced(listing.by_name.values()):
            if not viewer.sees(each.job.namespace):
                # A count that depended on the search would give their names away.
                if each.job.state in _RANKS:
                    others[each.job.queue] += 1
            elif matches(each.job):
                found.append(each)
        order, is_reversed = _ORDERS[search.sort], search.descending
        parts = (found[at : at + _SORTED_AT_ONCE] for at in range(0, len(found), _SORTED_AT_ONCE))
        runs = [sorted(part, key=order, reverse=is_reversed) async for part in paced(parts)]
        number = min(search.page, max(1, math.ceil(len(found) / PAGE_SIZE)))
        leading = islice(heapq.merge(*runs, key=order, reverse=is_reversed), number * PAGE_SIZE)
        listed = [each async for each in paced(leading)][(number - 1) * PAGE_SIZE :]
        return _Page(listed, number, len(found), others)


def _identity(namespace: str, kind: str, name: str, queue: str) -> str:
    return f"{namespace} {kind} {queue} {name}"


def _matcher(search: Search, tree: QueueTree) -> Callable[[JobReport | JobRow], bool]:
    words, queues = search.q.casefold().split(), with_children(tree, search.queue)
    words = [f"namespace/{it[3:]}" if it.startswith("ns/") else it for it in words]

    def matches(job: JobReport | JobRow) -> bool:
        state = job.state if job.state in _RANKS else "Ended"
        if search.state not in ("", job.state, state) or search.user not in ("", job.user):
            return False
        if search.queue and job.queue not in queues:
            return False
        if not words:
            return True
        text = f"{job.namespace}/{job.name} {job.kind} {job.user} {job.queue} {job.state}"
        return all(map(text.casefold().__contains__, words))

    return matches
