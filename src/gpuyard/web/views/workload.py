"""The page of one workload, which may have ended."""

import asyncio
import heapq
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from aiohttp import web
from cachetools import TTLCache
from msgspec import Struct

from gpuyard.diagnose.causes.ended import how_it_ended
from gpuyard.diagnose.findings import Finding
from gpuyard.history.settings import HistoryUnavailable
from gpuyard.kube.api.job_rows import JobRow, PastJob
from gpuyard.kube.api.resources.queue_status import gpus
from gpuyard.kube.client.tasks import paced
from gpuyard.kube.executors.queries.past_jobs import row_of
from gpuyard.model.pod_runs import PodRun
from gpuyard.web.loop import Loop
from gpuyard.web.viewer import Viewer
from gpuyard.web.views import timeline
from gpuyard.web.views.charts import Painter, Screen
from gpuyard.web.views.leader import Leader
from gpuyard.web.views.recorder import Recorder
from gpuyard.web.views.workloads import Listed, Words, Workloads

_MOST_PODS, _MOST_EVENTS, _MOST_NODES = 1000, 200, 200
_NAMESAKES, _STORED_KEPT, _STORED_FOR = 5, 32, 30.0
_HISTORY_AWAITED_FOR = 1.0
_PODS_IN_FINDING = 5


class Named(Struct, frozen=True):
    """A workload, by its own name or that of one of its gangs or pods."""

    namespace: Words
    name: Words
    kind: Words = ""


class _Found(NamedTuple):
    """The latest runs of one workload, the oldest first."""

    runs: list[PodRun]
    omitted: int
    notes: list[str]


class WorkloadPages:
    """Tells a workload's story from the run log, the audit, and the history if there is one."""

    def __init__(
        self,
        loop: Loop,
        leader: Leader | None,
        recorder: Recorder,
        workloads: Workloads,
        painter: Painter,
    ) -> None:
        self._pods = loop.informers.engine.status.pods
        self._history = leader.history if leader else None
        self._recorder, self._workloads, self._painter = recorder, workloads, painter
        self._stored: TTLCache[tuple[str, str], asyncio.Task[list[list[PodRun]] | None]] = TTLCache(
            _STORED_KEPT, _STORED_FOR
        )

    async def page(self, viewer: Viewer, named: Named, screen: Screen) -> dict[str, Any]:
        runs, omitted, notes = await self._find(viewer, named)
        now, last = time.time(), runs[-1]
        as_of, listed, ending = now, None, None
        if all(each.ending for each in runs):
            row = await asyncio.to_thread(row_of, runs)
            listed, ending = Listed(row, row.gpus, runs[0].created), _ending(row, runs, viewer)
        else:
            listing = await self._workloads.listing.get()
            as_of, listed = listing.as_of, listing.find(*_identity(runs))
            # A new workload may not be listed yet, and an ended namesake is not it.
            listed = None if listed and getattr(listed.job, "ended", None) else listed
            if listed and listed.job.position:
                await self._workloads.starts.renew()
        known = self._recorder.evictions
        evictions = {it.uid: known[it.uid] for it in runs if it.uid in known}
        events = await asyncio.to_thread(timeline.events, runs, evictions, viewer)
        chart = await asyncio.to_thread(timeline.chart, runs, evictions, now)
        key = last.job, len(events), sum(each["podCount"] for each in events)
        nodes = _nodes(runs)
        return {
            "asOf": as_of,
            "namespace": last.namespace,
            "name": last.name,
            "kind": last.kind,
            "row": listed and self._workloads.row(listed, viewer),
            "subject": _subject(runs),
            "ending": ending,
            "forecast": self._workloads.starts.state(),
            "charts": await self._painter.draw(key, screen, lambda: [chart]),
            "events": events[-_MOST_EVENTS:],
            "eventsOmitted": max(0, len(events) - _MOST_EVENTS),
            "nodes": nodes[:_MOST_NODES],
            "nodesOmitted": max(0, len(nodes) - _MOST_NODES),
            "podsOmitted": omitted,
            "notes": notes,
            "recordedSince": None if self._history else self._recorder.since,
        }

    async def _find(self, viewer: Viewer, named: Named) -> _Found:
        """Return the latest workload with a name. One that is hidden seems not to exist."""
        missing = web.HTTPNotFound(text="gpuyard knows no workload of that name that you may see\n")
        if not viewer.sees(named.namespace):
            raise missing
        await self._recorder.catch_up()
        jobs = self._recorder.runs.in_namespace(named.namespace)
        ours = [list(it.values()) async for it in paced(jobs) if self._fit(it.values(), named)]
        best = self._best(ours, named)
        name = best[0].name if best else named.name
        stored = await self._from_history(named.namespace, name, is_needed=not best)
        if not (best := best or self._best(stored or [], named)):
            if stored is None:
                raise web.HTTPServiceUnavailable(text="the history's database cannot be used\n")
            raise missing
        earlier = next((each for each in stored or () if each[0].job == best[0].job), [])
        runs = {each.uid: each for each in (*earlier, *best)}.values()
        latest = heapq.nlargest(_MOST_PODS, runs, key=lambda it: it.created)[::-1]
        forgotten = 0 if earlier else self._recorder.runs.forgotten[best[0].job]
        notes = ["The history's database has not answered, so earlier pods may be missing."]
        return _Found(latest, len(runs) - len(latest) + forgotten, notes if stored is None else [])

    async def _from_history(
        self, namespace: str, name: str, is_needed: bool
    ) -> list[list[PodRun]] | None:
        """Return the stored workloads of a name, or None if the database has not answered."""
        if (history := self._history) is None:
            return []

        async def read() -> list[list[PodRun]] | None:
            try:
                return await history.read(lambda it: it.jobs_named(namespace, name, _NAMESAKES))
            except HistoryUnavailable:
                return None

        if (reading := self._stored.get((namespace, name))) is None:
            reading = self._stored[namespace, name] = asyncio.create_task(read())
        await asyncio.wait([reading], timeout=None if is_needed else _HISTORY_AWAITED_FOR)
        return reading.result() if reading.done() else None

    def _fit(self, runs: Iterable[PodRun], named: Named) -> int:
        """Return 2 if the name is the workload's, 1 if a pod's or a gang's, and otherwise 0."""
        for run in runs:
            if run.name == named.name and named.kind in ("", run.kind):
                return 2
            gang = pod.gang if run.gang and (pod := self._pods.get(run.uid)) else None
            if not named.kind and named.name in (run.pod, gang and gang.name):
                return 1
        return 0

    def _best(self, jobs: Iterable[list[PodRun]], named: Named) -> list[PodRun] | None:
        def rank(runs: list[PodRun]) -> tuple[int, bool, float]:
            is_present = not all(each.ending for each in runs)
            return self._fit(runs, named), is_present, max(each.created for each in runs)

        return max((each for each in jobs if self._fit(each, named)), key=rank, default=None)


def _subject(runs: Sequence[PodRun]) -> str:
    """Return what `gpuyard why` calls it. A gang with no owner is known by one of its pods."""
    run = next((each for each in reversed(runs) if not each.ending), runs[-1])
    return f"pod/{run.pod}" if run.kind in ("Gang", "Pod") else f"{run.kind.lower()}/{run.name}"


def _ending(row: JobRow, runs: list[PodRun], viewer: Viewer) -> Finding:
    """Return what `gpuyard why` finds once the workload's objects are gone."""
    past = PastJob(job=row, pods=runs[-_PODS_IN_FINDING:], pod_count=len(runs))
    finding = how_it_ended(past).of(f"{row.kind}/{row.namespace}/{row.name}")
    finding.evidence = list(map(viewer.text, finding.evidence))
    return finding


def _identity(runs: Sequence[PodRun]) -> tuple[str, str, str, str]:
    run = next(each for each in reversed(runs) if not each.ending)
    return run.namespace, run.kind, run.name, run.queue


def _nodes(runs: Sequence[PodRun]) -> list[dict[str, Any]]:
    """Return the nodes that it runs on, and then those that it has left."""
    models = {each.node: each.model for each in runs if each.node}
    pods, milli_gpu = Counter[str](), Counter[str]()
    for run in runs:
        if run.node and not run.ending:
            pods[run.node] += 1
            milli_gpu[run.node] += run.milli_gpu
    return [
        {"name": name, "model": models[name], "pods": pods[name], "gpus": gpus(milli_gpu[name])}
        for name in sorted(models, key=lambda it: (not pods[it], it))
    ]
