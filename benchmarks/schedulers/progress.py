"""How far each piece of work has come, as a watch of its pods tells."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from benchmarks.plane import PODS
from benchmarks.schedulers.scheduler import Work
from gpuyard.kube.api.objects import PodObject
from gpuyard.kube.client.rest import Api
from gpuyard.kube.client.tasks import in_background
from gpuyard.kube.client.watch import list_and_watch


class Moment(asyncio.Event):
    """An event that knows when it first happened, by `time.perf_counter`."""

    at: float

    def set(self) -> None:
        if not self.is_set():
            self.at = time.perf_counter()
            super().set()


class Progress:
    """One set of a work's pods, from their creation to their end."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.running, self.disturbed, self.stopped = Moment(), Moment(), Moment()
        """All of them run; one has been deleted; none holds GPUs or waits for them."""
        self.running_or_disturbed = asyncio.Event()
        self._running, self._stopped = set[str](), set[str]()

    def note(self, seen: PodObject, is_gone: bool) -> None:
        name, is_deleted = seen.metadata.name, is_gone or seen.metadata.deletion_timestamp
        if is_deleted:
            self.disturbed.set()
        if is_gone or seen.has_ended or (is_deleted and not seen.spec.node_name):
            self._stopped.add(name)
        elif seen.status.phase == "Running":
            self._running.add(name)
        if len(self._running) == len(self.work.pods):
            self.running.set()
        if self.running.is_set() or self.disturbed.is_set():
            self.running_or_disturbed.set()
        if len(self._stopped) == len(self.work.pods):
            self.stopped.set()


class Tracker:
    """Passes each change of a pod to the progress of its work."""

    def __init__(self) -> None:
        self._of_pod: dict[str, Progress] = {}

    def follow(self, work: Work) -> Progress:
        """Call this before the pods are made."""
        progress = Progress(work)
        self._of_pod |= {each["metadata"]["name"]: progress for each in work.pods}
        return progress

    def changed(self, old: PodObject | None, new: PodObject | None) -> None:
        if (seen := new or old) and (progress := self._of_pod.get(seen.metadata.name)):
            progress.note(seen, is_gone=new is None)


@asynccontextmanager
async def tracking(api: Api, params: Mapping[str, str] | None = None) -> AsyncIterator[Tracker]:
    tracker, synced, tasks = Tracker(), asyncio.Event(), asyncio.TaskGroup()
    async with in_background(tasks):
        watch = list_and_watch(
            api, PODS, PodObject, tracker.changed, lambda _: synced.set(), params
        )
        tasks.create_task(watch)
        await synced.wait()
        yield tracker
