"""Reading a snapshot from a live cluster. A refused request is noted, and reading goes on."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Awaitable, Iterable

from msgspec import Raw

from gpuyard.diagnose import gpu_use, kinds
from gpuyard.diagnose.kinds import Kind
from gpuyard.diagnose.objects import Pod
from gpuyard.diagnose.snapshot import LAST_LINES, Log, Snapshot
from gpuyard.errors import GpuyardError
from gpuyard.kube.api.job_rows import JobList
from gpuyard.kube.api.queries import ask
from gpuyard.kube.client.discovery import group_roots
from gpuyard.kube.client.listing import list_objects
from gpuyard.kube.client.rest import Api, ApiError, Params, RequestFailed
from gpuyard.signals import dcgm
from gpuyard.signals.prometheus import Prometheus
from gpuyard.signals.series import Sample, SignalFault, parse_page

# NCCL logs its transport at the start, and a failure is at the end.
_HEAD: Params = {"limitBytes": 2**17}
_TAIL: Params = {"tailLines": LAST_LINES, "limitBytes": 2**18}
_TIMEOUT = 5.0
_WINDOW = "30m"
_OWN_RIGHTS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
# The API server then answers from its cache, and spares etcd.
_CACHED: Params = {"resourceVersion": "0"}


class LiveReader:
    """Fills `snapshot` from the API server and Prometheus. It needs only read rights."""

    def __init__(self, api: Api) -> None:
        self._api, self.snapshot = api, Snapshot(time.time())
        self._refused: dict[str, list[str]] = defaultdict(list)

    async def objects(self, namespace: str | None) -> None:
        """List the objects. Pods are read in all namespaces, since any may block another."""
        roots = await group_roots(self._api)
        scopes = dict.fromkeys(kinds.CLUSTER_WIDE) | dict.fromkeys(kinds.NAMESPACED, namespace)
        scopes[kinds.RESOURCE_CLAIM] = None  # Those of every namespace hold devices.
        lists = (
            self._list(roots[it.group], it, scope)
            for it, scope in scopes.items()
            if it.group in roots
        )
        await asyncio.gather(self._pods(namespace), self._rights(), *lists)
        self._record_refusals()

    async def line(self, namespace: str) -> None:
        try:
            self.snapshot.jobs = (await ask(self._api, namespace, "jobs", JobList)).jobs
        except GpuyardError as error:
            self.snapshot.unread.append(f"its place in line ({error})")

    async def logs(self, pods: Iterable[Pod]) -> None:
        reads = []
        for pod in pods:
            for status in pod.statuses:
                parts = [_HEAD, _TAIL] if status.state.running or status.state.terminated else []
                if status.last_state.terminated:
                    parts.append({**_TAIL, "previous": "true"})
                reads.append(self._log(pod, status.name, parts))
        await asyncio.gather(*reads)
        self._record_refusals()

    async def exporters(self, exporters: Iterable[Pod]) -> None:
        """Scrape through the API server's proxy, since a user can seldom reach pods directly."""

        async def scrape(exporter: Pod) -> None:
            path = f"{exporter.path}:{dcgm.PORT}/proxy/metrics"
            if page := await self._or_note("DCGM's metrics", self._api.read(path)):
                try:
                    self.snapshot.samples += (
                        Sample(it.name, {**it.labels, "node": exporter.spec.node_name}, it.value)
                        for it in parse_page(page, gpu_use.NAMES)
                    )
                except SignalFault as fault:
                    self._refused[f"the page {fault}"].append("DCGM's metrics")

        await asyncio.gather(*map(scrape, exporters))
        self._record_refusals()

    async def history(self, prometheus: Prometheus) -> None:
        """Read DCGM's metrics of the last half hour from Prometheus."""
        try:
            for name, over_time in gpu_use.OVER_TIME.items():
                found = await prometheus.query(f"{over_time}({name}[{_WINDOW}]) and {name}")
                self.snapshot.samples += (each._replace(name=name) for each in found)
            self.snapshot.sampled_over = f"the last {_WINDOW}"
        except SignalFault as fault:
            self.snapshot.unread.append(f"DCGM's metrics, since the query {fault}")

    async def _rights(self) -> None:
        """Ask whether the caller may change nodes and queues. The API server stores no review."""

        async def may_patch(kind: Kind) -> bool:
            asked = {"verb": "patch", "group": kind.group, "resource": kind.plural}
            answer = await self._api.post(_OWN_RIGHTS, {"spec": {"resourceAttributes": asked}})
            return bool(json.loads(answer)["status"]["allowed"])

        try:
            rights = await asyncio.gather(may_patch(kinds.NODE), may_patch(kinds.QUEUE))
        except RequestFailed:
            rights = False, False
        self.snapshot.may_administer = all(rights)

    async def _pods(self, namespace: str | None) -> None:
        await self._list("/api/v1", kinds.POD, None, "pods of all namespaces")
        if not self.snapshot.has(kinds.POD):
            self.snapshot.has_all_pods = False
            if namespace:
                await self._list("/api/v1", kinds.POD, namespace)

    async def _list(self, root: str, kind: Kind, namespace: str | None, what: str = "") -> None:
        path = f"{root}{f'/namespaces/{namespace}' if namespace else ''}/{kind.plural}"
        try:
            self.snapshot.add(kind, await list_objects(self._api, path, Raw, _CACHED))
        except ApiError as error:
            if not error.is_missing:
                self._refused[_why(error)].append(what or str(kind))

    async def _log(self, pod: Pod, container: str, parts: list[Params]) -> None:
        reads = (self._api.read(f"{pod.path}/log", {**it, "container": container}) for it in parts)
        texts = await asyncio.gather(*(self._or_note("logs", each) for each in reads))
        if text := b"\n".join(filter(None, texts)).decode(errors="replace"):
            self.snapshot.logs[pod.metadata.key].append(Log.of(text, container))

    async def _or_note(self, what: str, read: Awaitable[bytes]) -> bytes | None:
        try:
            return await asyncio.wait_for(read, _TIMEOUT)
        except (RequestFailed, TimeoutError) as error:
            self._refused[_why(error)].append(what)
            return None

    def _record_refusals(self) -> None:
        self.snapshot.unread += [
            f"{', '.join(sorted(set(what)))} ({why})" for why, what in self._refused.items()
        ]
        self._refused.clear()


def _why(error: Exception) -> str:
    if not isinstance(error, ApiError):
        return "no answer"
    return "forbidden" if error.is_forbidden else f"answer {error.status}"
