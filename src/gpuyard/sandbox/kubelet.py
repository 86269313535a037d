"""The kubelet of every simulated node. It runs no images, but reports as if it did."""

import asyncio
import math
import random
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial
from ipaddress import IPv4Network
from itertools import count
from typing import NoReturn

from gpuyard.documents import Manifest
from gpuyard.kube.api.dra import ClaimObject
from gpuyard.kube.api.events import timestamp
from gpuyard.kube.api.objects import NodeObject, PodObject
from gpuyard.kube.client.rest import Api, Backoff, RequestFailed
from gpuyard.kube.client.watch import list_and_watch
from gpuyard.kube.translate.amounts import pod_amounts, read_amounts
from gpuyard.kube.translate.pod_status import ready_since
from gpuyard.model.gpus import GPU_MODEL
from gpuyard.model.resources import GPU, PODS
from gpuyard.model.units import parse_duration
from gpuyard.sandbox import dcgm_exporter
from gpuyard.sandbox.container_runtime import inject_shared_card
from gpuyard.sandbox.device_plugin import DevicePlugin
from gpuyard.sandbox.dra_driver import DraDriver
from gpuyard.sandbox.model_server import SERVE, model_server

RUN_FOR = "sandbox.gpuyard.io/run-for"
EXIT_CODE = "sandbox.gpuyard.io/exit-code"
STOP_AFTER = "sandbox.gpuyard.io/stop-after"
START_AFTER = "sandbox.gpuyard.io/start-after"
REFUSE = "sandbox.gpuyard.io/refuse"
"""On a node: the reason for which it refuses every GPU pod."""

Program = Callable[[PodObject, str, str], AbstractAsyncContextManager[object]]
"""What runs in a pod, given its address and GPU model. It is ready once it has been entered."""

_POD_ADDRESSES = IPv4Network("127.128.0.0/9")
_TERMINATED, _KILLED = 143, 137
_TIME_TO_STOP = 0.5


class _PodWorker:
    def __init__(self, pod: PodObject) -> None:
        self.pod = pod
        self.stop_began_at = 0.0
        self.grace: asyncio.Timeout | None = None
        """What is left of its grace period, while its containers stop."""
        self.deleted = asyncio.Event()
        self.allocated: Counter[str] = Counter()
        self.gpu_model = ""
        self.task: asyncio.Task[None] | None = None


class Kubelet:
    """Admits, runs and stops the pods that are bound to any simulated node."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._workers: dict[str, _PodWorker] = {}
        self._used: dict[str, Counter[str]] = defaultdict(Counter)
        self._admitting: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # From anywhere in the range, so that two sandboxes' servers do not meet.
        numbers = count(random.randrange(size := _POD_ADDRESSES.num_addresses - 2))
        self._addresses = (str(_POD_ADDRESSES[1 + number % size]) for number in numbers)
        self.devices = DevicePlugin()
        self.dra_driver = DraDriver(api)
        self.images: dict[str, Program] = {
            dcgm_exporter.IMAGE: partial(dcgm_exporter.dcgm_exporter, self.devices)
        }
        self._tasks = asyncio.TaskGroup()
        self.refusals: list[str] = []
        """One line for each pod that was bound to a node that it did not fit on."""

    async def run(self) -> NoReturn:
        async with self._tasks:
            bound = {"fieldSelector": "spec.nodeName!="}
            await list_and_watch(
                self._api, "/api/v1/pods", PodObject, self._changed, lambda _: None, bound
            )

    def ready_pods(self) -> list[PodObject]:
        pods = (worker.pod for worker in self._workers.values() if not worker.deleted.is_set())
        return [pod for pod in pods if ready_since(pod) is not None]

    def _changed(self, old: PodObject | None, new: PodObject | None) -> None:
        if new is None:
            if old and (gone := self._workers.pop(old.metadata.uid, None)) and gone.task:
                self._release(gone)
                gone.task.cancel()
            return
        if (worker := self._workers.get(new.metadata.uid)) is None:
            worker = self._workers[new.metadata.uid] = _PodWorker(new)
            worker.task = self._tasks.create_task(self._run_pod(worker))
        worker.pod = new
        self.devices.update(new)
        if new.has_ended:
            self._release(worker)
        if new.metadata.deletion_timestamp:
            worker.deleted.set()
        if worker.grace and not worker.grace.expired():  # A later deletion can shorten it.
            worker.grace.reschedule(worker.stop_began_at + _grace_of(worker))

    async def _run_pod(self, worker: _PodWorker) -> None:
        if not worker.pod.has_ended and await self._admit(worker):
            began = timestamp()
            try:
                code, message = await self._run_containers(worker, began), ""
            except (ValueError, OSError) as error:
                code, message = 1, str(error)
            self._release(worker)
            end = {
                "exitCode": code,
                "startedAt": began,
                "finishedAt": timestamp(),
                "message": message,
            }
            end["reason"] = "Error" if code else "Completed"
            await self._report(worker, _status(worker.pod, {"terminated": end}))
        await worker.deleted.wait()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": worker.pod.metadata.uid}}
        await _retry(lambda: self._api.delete(worker.pod.path, options))

    async def _admit(self, worker: _PodWorker) -> bool:
        pod, name = worker.pod, worker.pod.spec.node_name
        wanted = pod_amounts(pod, []) + Counter({PODS: 1})
        found: list[NodeObject] = []
        claims: list[ClaimObject] = []

        async def look_at_node() -> None:
            found.append(await self._api.get(f"/api/v1/nodes/{name}", NodeObject))

        async def look_at_claims() -> None:
            claims[:] = await self.dra_driver.claims_of(pod)

        await _retry(look_at_claims)
        if pod.status.extended_resource_claim_status:  # No device plugin is asked for those.
            wanted = Counter({name: n for name, n in wanted.items() if "/" not in name})
        async with self._admitting[name]:
            await _retry(look_at_node)
            if not found:  # There is no such node, and so no kubelet to answer.
                return False
            if not (refusal := self._refusal(pod, found[0], wanted) or self._prepare(pod, claims)):
                worker.allocated, worker.gpu_model = (
                    wanted,
                    found[0].metadata.labels.get(GPU_MODEL, ""),
                )
                self._used[name].update(wanted)
                self.devices.allocate(found[0], pod, wanted)
                return True
        await self._report(worker, {"phase": "Failed", "reason": refusal[0], "message": refusal[1]})
        return False

    def _refusal(
        self, pod: PodObject, node: NodeObject, wanted: Counter[str]
    ) -> tuple[str, str] | None:
        if (reason := node.metadata.annotations.get(REFUSE)) and wanted[GPU]:
            return reason, "Pod was rejected: no healthy devices present"
        if error := self.devices.refusal(node, pod):
            self.refusals.append(f"{pod.metadata.key} on {node.metadata.name}: {error}")
            return "UnexpectedAdmissionError", f"Pod was rejected: Allocate failed: {error}"
        used, offered = self._used[node.metadata.name], read_amounts(node.status.allocatable, [])
        if not (
            lacking := next((it for it in wanted if used[it] + wanted[it] > offered[it]), None)
        ):
            return None
        message = (
            f"Pod was rejected: too little {lacking}. Requested: {wanted[lacking]}, "
            f"used: {used[lacking]}, capacity: {offered[lacking]}"
        )
        self.refusals.append(f"{pod.metadata.key} on {node.metadata.name}: {message}")
        return "UnexpectedAdmissionError" if lacking == GPU else f"OutOf{lacking}", message

    def _prepare(self, pod: PodObject, claims: list[ClaimObject]) -> tuple[str, str] | None:
        if not (why := self.dra_driver.prepare(pod, claims)):
            return None
        self.refusals.append(f"{pod.metadata.key} on {pod.spec.node_name}: {why}")
        return "FailedPrepareDynamicResources", f"Failed to prepare dynamic resources: {why}"

    async def _run_containers(self, worker: _PodWorker, began: str) -> int:
        """Run a pod's containers until they end or are stopped, and return their exit code."""
        pod, address, stated = worker.pod, next(self._addresses), worker.pod.metadata.annotations
        program = self.images.get(pod.spec.containers[0].image)
        program = program or (model_server if SERVE in stated else None)

        await inject_shared_card(self._api, pod)

        async def report(is_ready: bool) -> None:
            status = _status(pod, {"running": {"startedAt": began}}, is_ready)
            status["initContainerStatuses"] = self._init_statuses(pod)
            addresses = {"podIP": address, "podIPs": [{"ip": address}]}
            await self._report(worker, status | addresses | {"startTime": began})

        if (loading := _duration(stated.get(START_AFTER), 0)) or program:
            await report(is_ready=False)
            await _unless_deleted(worker, loading)
        async with AsyncExitStack() as running:
            if not worker.deleted.is_set():
                if program:
                    await running.enter_async_context(program(pod, address, worker.gpu_model))
                await report(is_ready=True)
                await _unless_deleted(worker, _run_time(pod))
            if worker.deleted.is_set():
                return await self._stop_containers(worker, running)
        code = stated.get(EXIT_CODE, "0")
        return int(code) if code.isdecimal() and len(code) < 4 else 1

    def _init_statuses(self, pod: PodObject) -> list[Manifest]:
        def state(command: list[str]) -> Manifest:
            said = self.devices.listing(pod) if "nvidia-smi -L" in " ".join(command) else ""
            return {"terminated": {"exitCode": 0, "reason": "Completed", "message": said}}

        done = (each for each in pod.spec.init_containers if not each.is_sidecar)
        return [{"name": it.name, "image": it.image, "state": state(it.command)} for it in done]

    async def _stop_containers(self, worker: _PodWorker, running: AsyncExitStack) -> int:
        stated = worker.pod.metadata.annotations
        needed = _duration(stated.get(STOP_AFTER), _TIME_TO_STOP)
        if needed == math.inf:
            await asyncio.Future()  # A node that has hung.
        worker.stop_began_at = asyncio.get_running_loop().time()
        with suppress(TimeoutError):
            async with asyncio.timeout(_grace_of(worker)) as worker.grace:
                try:
                    await asyncio.sleep(needed)
                    await running.aclose()
                finally:
                    worker.grace = None
                return _TERMINATED
        return _KILLED

    def _release(self, worker: _PodWorker) -> None:
        self._used[worker.pod.spec.node_name].subtract(worker.allocated)
        worker.allocated = Counter()
        self.devices.release(worker.pod)
        self.dra_driver.release(worker.pod)

    async def _report(self, worker: _PodWorker, status: Manifest) -> None:
        patch = {"metadata": {"uid": worker.pod.metadata.uid}, "status": status}
        await _retry(lambda: self._api.patch(f"{worker.pod.path}/status", patch, "strategic"))


def _grace_of(worker: _PodWorker) -> int:
    return worker.pod.metadata.deletion_grace_period_seconds


async def _unless_deleted(worker: _PodWorker, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(None if seconds == math.inf else seconds):
            await worker.deleted.wait()


def _run_time(pod: PodObject) -> float:
    """Return how long a pod runs: by its annotation, or else a command such as `sleep 60`."""
    main = pod.spec.containers[0]
    words = " ".join([*main.command, *main.args]).split()
    slept = words[-1] if words[-2:-1] == ["sleep"] else None
    seconds = _duration(pod.metadata.annotations.get(RUN_FOR, slept), math.inf)
    return math.inf if pod.spec.is_endless else seconds


def _duration(text: str | None, default: float) -> float:
    if text == "never":
        return math.inf
    try:
        return parse_duration(f"{text}s" if text and text[-1].isdigit() else text or "")
    except ValueError:
        return default


def _status(pod: PodObject, state: Manifest, is_ready: bool = False) -> Manifest:
    is_running = "running" in state
    phase = (
        "Running" if is_running else "Failed" if state["terminated"]["exitCode"] else "Succeeded"
    )
    ready = {"status": str(is_ready), "lastTransitionTime": timestamp()}
    return {
        "phase": phase,
        "conditions": [{"type": kind, **ready} for kind in ("ContainersReady", "Ready")],
        "containerStatuses": [
            {"name": each.name, "image": each.image, "ready": is_ready, "state": state}
            for each in pod.spec.containers
        ],
    }


async def _retry(call: Callable[[], Awaitable[object]]) -> None:
    """Repeat a call until it works, or its object is gone or replaced."""
    backoff = Backoff()
    while True:
        try:
            await call()
        except RequestFailed as error:
            if error.status and not error.may_pass:
                return
            await backoff.wait()
        else:
            return
