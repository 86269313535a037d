"""The kubelet of every simulated node. It runs no containers, but reports as if it did."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from ipaddress import IPv4Address
from itertools import count
from typing import NoReturn

from gpuyard.kube.amounts import pod_amounts, read_amounts
from gpuyard.kube.api import Api, ApiError, Backoff, RequestFailed
from gpuyard.kube.events import timestamp
from gpuyard.kube.objects import NodeObject, PodObject
from gpuyard.kube.watch import follow
from gpuyard.model.resources import GPU, PODS
from gpuyard.model.units import parse_duration
from gpuyard.sandbox.machines import Manifest

RUN_FOR = "sandbox.gpuyard.io/run-for"
EXIT_CODE = "sandbox.gpuyard.io/exit-code"
STOP_AFTER = "sandbox.gpuyard.io/stop-after"

_FIRST_POD_ADDRESS = IPv4Address("127.128.0.1")
_TERMINATED, _KILLED = 143, 137
_TIME_TO_STOP = 0.5


class _Life:
    def __init__(self, pod: PodObject) -> None:
        self.pod = pod
        self.deleted = asyncio.Event()
        self.holds: Counter[str] = Counter()
        self.task: asyncio.Task[None] | None = None


class Kubelet:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._lives: dict[str, _Life] = {}
        self._used: dict[str, Counter[str]] = defaultdict(Counter)
        self._admitting: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._addresses = (_FIRST_POD_ADDRESS + number % 2**22 for number in count())
        self._tasks = asyncio.TaskGroup()
        self.refusals: list[str] = []
        """One line for each pod that was bound to a node with no room for it."""

    async def run(self) -> NoReturn:
        async with self._tasks:
            bound = {"fieldSelector": "spec.nodeName!="}
            await follow(self._api, "/api/v1/pods", PodObject, self._changed, lambda _: None, bound)

    def _changed(self, old: PodObject | None, new: PodObject | None) -> None:
        if new is None:
            if old and (gone := self._lives.pop(old.metadata.uid, None)) and gone.task:
                self._release(gone)
                gone.task.cancel()
            return
        if (life := self._lives.get(new.metadata.uid)) is None:
            life = self._lives[new.metadata.uid] = _Life(new)
            life.task = self._tasks.create_task(self._live(life))
        life.pod = new
        if new.has_ended:
            self._release(life)
        if new.metadata.deletion_timestamp:
            life.deleted.set()

    async def _live(self, life: _Life) -> None:
        if not life.pod.has_ended and await self._admit(life):
            began = timestamp()
            address = {"podIP": str(next(self._addresses)), "startTime": began}
            await self._report(life, _status(life.pod, {"running": {"startedAt": began}}) | address)
            code = await self._run_containers(life)
            self._release(life)
            end = {"exitCode": code, "startedAt": began, "finishedAt": timestamp()}
            end["reason"] = "Error" if code else "Completed"
            await self._report(life, _status(life.pod, {"terminated": end}))
        await life.deleted.wait()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": life.pod.metadata.uid}}
        await _persistently(lambda: self._api.delete(life.pod.path, options))

    async def _admit(self, life: _Life) -> bool:
        pod, name = life.pod, life.pod.spec.node_name
        wanted = pod_amounts(pod, []) + Counter({PODS: 1})
        offered: Counter[str] = Counter()

        async def look_at_node() -> None:
            node = await self._api.get(f"/api/v1/nodes/{name}", NodeObject)
            offered.update(read_amounts(node.status.allocatable, []))

        async with self._admitting[name]:
            await _persistently(look_at_node)
            used = self._used[name]
            lacking = next((it for it in wanted if used[it] + wanted[it] > offered[it]), None)
            if lacking is None:
                life.holds = wanted
                used.update(wanted)
                return True
        if offered:  # Else there is no such node, and so no kubelet to answer.
            message = (
                f"Pod was rejected: too little {lacking}. Requested: {wanted[lacking]}, "
                f"used: {used[lacking]}, capacity: {offered[lacking]}"
            )
            self.refusals.append(f"{pod.metadata.key} on {name}: {message}")
            reason = "UnexpectedAdmissionError" if lacking == GPU else f"OutOf{lacking}"
            await self._report(life, {"phase": "Failed", "reason": reason, "message": message})
        return False

    async def _run_containers(self, life: _Life) -> int:
        """Returns their exit code."""
        stated = life.pod.metadata.annotations
        with suppress(TimeoutError):
            async with asyncio.timeout(_run_time(life.pod)):
                await life.deleted.wait()
        if not life.deleted.is_set():
            code = stated.get(EXIT_CODE, "0")
            return int(code) if code.isdecimal() and len(code) < 4 else 1
        needed = _duration(stated.get(STOP_AFTER), _TIME_TO_STOP)
        if needed == math.inf:
            await asyncio.Future()  # A node that has hung.
        grace = life.pod.metadata.deletion_grace_period_seconds
        await asyncio.sleep(min(needed, grace))
        return _TERMINATED if needed <= grace else _KILLED

    def _release(self, life: _Life) -> None:
        self._used[life.pod.spec.node_name].subtract(life.holds)
        life.holds = Counter()

    async def _report(self, life: _Life, status: Manifest) -> None:
        patch = {"metadata": {"uid": life.pod.metadata.uid}, "status": status}
        await _persistently(lambda: self._api.patch(f"{life.pod.path}/status", patch, "strategic"))


def _run_time(pod: PodObject) -> float | None:
    """What the annotation says, or else a command of the form `sleep 60`."""
    main = pod.spec.containers[0]
    words = " ".join([*main.command, *main.args]).split()
    slept = words[-1] if words[-2:-1] == ["sleep"] else None
    seconds = _duration(pod.metadata.annotations.get(RUN_FOR, slept), math.inf)
    return None if seconds == math.inf or pod.spec.restart_policy == "Always" else seconds


def _duration(text: str | None, default: float) -> float:
    if text == "never":
        return math.inf
    try:
        return parse_duration(f"{text}s" if text and text[-1].isdigit() else text or "")
    except ValueError:
        return default


def _status(pod: PodObject, state: Manifest) -> Manifest:
    is_running = "running" in state
    phase = (
        "Running" if is_running else "Failed" if state["terminated"]["exitCode"] else "Succeeded"
    )
    ready = {"status": str(is_running), "lastTransitionTime": timestamp()}
    return {
        "phase": phase,
        "conditions": [{"type": kind, **ready} for kind in ("ContainersReady", "Ready")],
        "containerStatuses": [
            {"name": each.name, "image": each.image, "ready": is_running, "state": state}
            for each in pod.spec.containers
        ],
    }


async def _persistently(call: Callable[[], Awaitable[object]]) -> None:
    """Until it works, or its object is gone or replaced."""
    backoff = Backoff()
    while True:
        try:
            await call()
        except RequestFailed as error:
            if isinstance(error, ApiError) and not error.may_pass:
                return
            await backoff.wait()
        else:
            return
