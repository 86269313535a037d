"""One scheduler in one situation: what is done to it, and what the API server shows of it."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count

from benchmarks.plane import PODS
from benchmarks.schedulers.scheduler import Work
from benchmarks.situations.features import PRIORITIES, Featured, with_keys
from benchmarks.situations.leftovers import remove_leftovers
from gpuyard.documents import Manifest
from gpuyard.kube.api.objects import PodObject
from gpuyard.kube.client.rest import ApiError
from gpuyard.kube.client.tasks import in_background
from gpuyard.kube.client.watch import list_and_watch
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import pod

PATIENCE = 15.0
"""What should happen has not, once no pod has changed for this many seconds."""
QUIET = 2.0
"""What should not happen has not, once no pod has changed for this many seconds."""
WORK = "work"
"""The label that has the name of a pod's work."""
_LONGEST_WAIT = 90.0


class Wrong(Exception):
    """The scheduler did not do the right thing. The message says what happened."""


def work(name: str, team: str, pods: Sequence[Manifest], minimum: int | None = None) -> Work:
    labelled = [with_keys(each, "labels", {WORK: name}) for each in pods]
    for rank, each in enumerate(labelled):
        each["metadata"]["name"] = f"{name}-{rank}"
    return Work(name, team, labelled, minimum)


def pods(number: int, gpus: int = 1, **fields: object) -> list[Manifest]:
    """Return pods for `work`, which names them."""
    return [pod("", gpus, **fields) for _ in range(number)]


class Stage:
    """Submits work, and watches its pods."""

    def __init__(self, scheduler: Featured, tasks: asyncio.TaskGroup) -> None:
        self.scheduler, self.api, self.tasks = scheduler, scheduler.sandbox.api, tasks
        self.seen: dict[str, PodObject] = {}
        """The last that was seen of each pod, by its uid."""
        self._gone, self._removed = set[str](), set[str]()
        self._changed_at = time.monotonic()

    async def submit(self, *works: Work) -> None:
        for each in works:
            await self.scheduler.submit(each)

    async def run(self, *works: Work) -> None:
        """Submit work that has room, and wait until it runs."""
        await self.submit(*works)
        for each in works:
            await self.until_running(each, f"`{each.name}` never starts")

    async def finish(self, *ending: PodObject) -> None:
        """End pods as if they had succeeded, and delete them."""
        self._removed.update(each.metadata.uid for each in ending)
        for each in ending:
            with suppress(ApiError):  # It has gone already.
                await self.api.patch(f"{each.path}/status", {"status": {"phase": "Succeeded"}})
                await self.api.delete(each.path, {"gracePeriodSeconds": 0})

    def replace_evicted(self, owned: Work) -> None:
        """From now on make a new pod for each that has stopped, as an owner does."""
        self.tasks.create_task(self._replace_evicted(owned))

    def pods_of(self, of: Work) -> list[PodObject]:
        return [each for each in self.seen.values() if each.metadata.labels.get(WORK) == of.name]

    def bound(self, of: Work) -> list[PodObject]:
        """Return the pods that have ever had a node."""
        return [each for each in self.pods_of(of) if each.spec.node_name]

    def running(self, of: Work) -> list[PodObject]:
        live = (each for each in self.pods_of(of) if not self._is_deleted(each))
        return [each for each in live if each.status.phase == "Running"]

    def evicted(self, of: Work) -> list[PodObject]:
        deleted = filter(self._is_deleted, self.bound(of))
        return [each for each in deleted if each.metadata.uid not in self._removed]

    def all_run(self, of: Work) -> bool:
        return len(self.running(of)) >= len(of.pods)

    async def happens(self, is_so: Callable[[], object], patience: float | None = None) -> bool:
        """Wait for `patience` seconds, or by default for as long as pods keep changing."""
        began = time.monotonic()

        def deadline() -> float:
            if patience is not None:
                return began + patience
            return min(max(began, self._changed_at) + PATIENCE, began + _LONGEST_WAIT)

        while not is_so() and time.monotonic() < deadline():  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return bool(is_so())

    async def until_running(self, of: Work, otherwise: str, patience: float | None = None) -> None:
        if not await self.happens(lambda: self.all_run(of), patience):
            raise Wrong(otherwise)

    async def settle(self) -> None:
        self._changed_at = time.monotonic()
        await self.happens(lambda: time.monotonic() - self._changed_at > QUIET, PATIENCE)

    async def told(self, *paths: str) -> str:
        """Return what the conditions and Events say of objects, or of lists of them."""
        found = [await self.api.get(path, dict) for path in paths]
        objects = [each for it in found for each in it.get("items", [it])]
        uids = {each["metadata"]["uid"] for each in objects}
        events = (await self.api.get("/api/v1/events", dict))["items"]
        said = [each for each in events if each["involvedObject"].get("uid") in uids]
        for status in (each.get("status") or {} for each in objects):
            said += [*(status.get("conditions") or ()), *status.get("schedulingConditions", ())]
        return json.dumps([[each.get("reason"), each.get("message")] for each in said])

    def note(self, old: PodObject | None, new: PodObject | None) -> None:
        if seen := new or old:
            self.seen[seen.metadata.uid] = seen
            if new is None:
                self._gone.add(seen.metadata.uid)
            if not (old and new and _state(old) == _state(new)):
                self._changed_at = time.monotonic()

    def _is_deleted(self, seen: PodObject) -> bool:
        return seen.metadata.uid in self._gone or seen.metadata.deletion_timestamp is not None

    def _has_stopped(self, seen: PodObject) -> bool:
        is_over = seen.metadata.uid in self._gone or seen.has_ended or not seen.spec.node_name
        return is_over and self._is_deleted(seen)

    async def _replace_evicted(self, owned: Work) -> None:
        current = {each["metadata"]["name"]: each for each in owned.pods}
        for turn in count():
            await asyncio.sleep(0.05)
            for stopped in filter(self._has_stopped, self.pods_of(owned)):
                if template := current.get(old := stopped.metadata.name):
                    name = f"again-{turn}-{template['metadata']['name']}"
                    new = template | {"metadata": template["metadata"] | {"name": name}}
                    with suppress(ApiError):  # A webhook is down, so it is tried again.
                        await self.api.post(PODS, self.scheduler.adopt(owned, new))
                        current[name] = current.pop(old)


def _state(seen: PodObject) -> object:
    return seen.spec.node_name, seen.status.phase, seen.metadata.deletion_timestamp


@asynccontextmanager
async def open_stage(scheduler: Featured, nodes: Sequence[SimulatedNode]) -> AsyncIterator[Stage]:
    """Start a scheduler on new nodes, and afterwards leave its control plane as it was."""
    sandbox, tasks, synced = scheduler.sandbox, asyncio.TaskGroup(), asyncio.Event()
    stage, folders = Stage(scheduler, tasks), set(sandbox.directory.iterdir())
    try:
        await sandbox.add_nodes(*nodes)
        for name, value in PRIORITIES.items():
            priority = {"metadata": {"name": name}, "value": value}
            await sandbox.api.post("/apis/scheduling.k8s.io/v1/priorityclasses", priority)
        await scheduler.start()
        async with in_background(tasks):
            watch = list_and_watch(
                sandbox.api, "/api/v1/pods", PodObject, stage.note, lambda _: synced.set()
            )
            tasks.create_task(watch)
            await synced.wait()
            yield stage
    finally:
        for process in scheduler.processes:
            process.kill()
        await remove_leftovers(sandbox, folders)
