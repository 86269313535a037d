"""KAI in the situations: with consolidation, and with its webhooks where they matter."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from benchmarks.plane import PODS
from benchmarks.schedulers.kai import Kai
from benchmarks.schedulers.scheduler import Work
from benchmarks.situations.features import (
    Feature,
    Featured,
    NotRun,
    add_webhook,
    with_keys,
    with_priority,
)
from gpuyard.documents import Manifest
from gpuyard.kube.api.objects import PodObject
from gpuyard.kube.client.rest import ApiError
from gpuyard.model.resources import GPU
from gpuyard.sandbox.manifests import pod

_ADDRESS, _WEBHOOK_PORT = "CONFORMANCE_ADDRESS", 9443
_RESERVATIONS, _RESERVATION_IMAGE = "kai-resource-reservation", "kai-reservation"
_STUCK_AFTER, _CONSOLIDATED_AT_MOST = 120, 16  # Its defaults.


class FeaturedKai(Featured, Kai):
    queues = "/apis/scheduling.run.ai/v2/queues"

    async def start(self) -> None:
        await super().start()
        url = f"https://127.0.0.1:{_WEBHOOK_PORT}"
        if self.feature is Feature.KAI_QUEUE_WEBHOOK:
            url += "/validate-scheduling-run-ai-v2-queue"
            await add_webhook(self.sandbox, "kai", url, "scheduling.run.ai/queues")
            await self.until_accepted(self.queues, _group("probe", None))
        elif self.feature is Feature.KAI_SHARING:
            await self._add_reservations()
            quiet = {"metrics-bind-address": 0, "health-probe-bind-address": 0}
            sharing = {"gpu-sharing-enabled": "true", "gpu-fraction-runtime-class-name": ""}
            self._run_webhook("admission", quiet | sharing)
            await add_webhook(self.sandbox, "kai", f"{url}/mutate--v1-pod", "/pods", mutates=True)
            await self.until_accepted(PODS, pod("probe"))

    def adopt(self, work: Work, pod: Manifest) -> Manifest:
        if self.feature is Feature.KAI_TASK_PRIORITY:
            gpus = pod["spec"]["containers"][0]["resources"]["limits"][GPU]
            pod = with_keys(pod, "labels", {"kai.scheduler/task-priority": gpus})
        return super().adopt(work, pod)

    def group(self, work: Work) -> Manifest:
        return with_priority(super().group(work), work)

    def protected(self, pod: Manifest) -> Manifest:
        return with_keys(pod, "labels", {"kai.scheduler/preemptibility": "non-preemptible"})

    def with_share(self, name: str, fraction: float) -> Manifest:
        return pod(name, 0, annotations={"gpu-fraction": str(fraction)})

    def card_of(self, pod: PodObject) -> str:
        return pod.metadata.labels["runai-gpu-group"]

    async def limit(self, team: str, gpus: float) -> None:
        limited = {"spec": {"resources": {"gpu": {"limit": gpus}}}}
        await self.sandbox.api.patch(f"{self.queues}/{team}", limited)

    async def add_group(self, name: str, parent: str | None) -> str:
        await self.sandbox.api.post(self.queues, _group(name, parent))
        return f"{self.queues}/{name}"

    async def set_parent(self, path: str, parent: str) -> None:
        await self.sandbox.api.patch(path, {"spec": {"parentQueue": parent}})

    def _run(self, program: str, flags: Mapping[str, object]) -> None:
        more = {
            "scheduler": {
                "max-consolidation-preemptees": _CONSOLIDATED_AT_MOST,
                "stuck-in-releasing-threshold": f"{_STUCK_AFTER / self.setup.speed:f}s",
                "update-pod-eviction-condition": "true",
            },
            "binder": {"resource-reservation-pod-image": _RESERVATION_IMAGE},
        }
        if program == "queuecontroller" and self.feature is Feature.KAI_QUEUE_WEBHOOK:
            validating = dict.fromkeys(["enable-webhook", "enable-quota-validation"], "true")
            self._run_webhook(program, {**flags, **validating})
        else:
            super()._run(program, {**flags, **more.get(program, {})})

    def _run_webhook(self, program: str, flags: Mapping[str, object]) -> None:
        binary, folder = self._peers / "kai" / program, self.sandbox.directory / "kai"
        if not (binary.is_file() and _ADDRESS.encode() in binary.read_bytes()):
            raise NotRun(f"there is no `{program}` that listens on `${_ADDRESS}`")
        certificates = folder / "k8s-webhook-server/serving-certs"
        self.sandbox.control_plane.authority.issue_into(certificates, "kai")
        env = "env", f"TMPDIR={folder}", f"{_ADDRESS}=127.0.0.1"
        given = (f"--{flag}={value}" for flag, value in flags.items())
        self.processes.append(self.sandbox._processes.start(program, *env, binary, *given))

    async def _add_reservations(self) -> None:
        """Make what its chart makes for GPU reservation pods, and play their program."""
        api = self.sandbox.api

        @asynccontextmanager
        async def tell_card(reservation: PodObject, *_: str) -> AsyncIterator[None]:
            card = {"run.ai/reserve_for_gpu_index": f"GPU-{reservation.metadata.uid}"}
            await api.patch(reservation.path, {"metadata": {"annotations": card}})
            yield

        self.sandbox.kubelet.images[_RESERVATION_IMAGE] = tell_card
        with suppress(ApiError):  # They are there already.
            await self.sandbox.add_namespace(_RESERVATIONS)
            accounts = f"/api/v1/namespaces/{_RESERVATIONS}/serviceaccounts"
            await api.post(accounts, {"metadata": {"name": _RESERVATIONS}})


def _group(name: str, parent: str | None) -> Manifest:
    return {
        "apiVersion": "scheduling.run.ai/v2",
        "kind": "Queue",
        "metadata": {"name": name},
        "spec": {"resources": {}, "parentQueue": parent},
    }
