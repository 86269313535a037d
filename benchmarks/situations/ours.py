"""gpuyard in the situations. It has the same settings in all of them."""

from benchmarks.schedulers.ours import Gpuyard
from benchmarks.situations.features import Featured, with_keys
from gpuyard.documents import Manifest
from gpuyard.kube.api.keys import PREFIX
from gpuyard.kube.api.objects import PodObject
from gpuyard.kube.api.resources.gpu_queue import QUEUES
from gpuyard.kube.translate.cards import GPU_UUID
from gpuyard.sandbox.manifests import queue, sharer


class FeaturedGpuyard(Featured, Gpuyard):
    queues = QUEUES

    def protected(self, pod: Manifest) -> Manifest:
        return with_keys(pod, "annotations", {f"{PREFIX}preemptible": "false"})

    def with_share(self, name: str, fraction: float) -> Manifest:
        return sharer(name, {"gpu-fraction": str(fraction)})

    def card_of(self, pod: PodObject) -> str:
        return pod.metadata.annotations[GPU_UUID]

    async def limit(self, team: str, gpus: float) -> None:
        await self.sandbox.api.patch(f"{QUEUES}/{team}", {"spec": {"limit": {"gpu": str(gpus)}}})

    async def keep_for(self, team: str, namespace: str) -> None:
        await self.sandbox.api.patch(f"{QUEUES}/{team}", {"spec": {"namespaces": [namespace]}})

    async def add_group(self, name: str, parent: str | None) -> str:
        await self.sandbox.api.post(QUEUES, queue(name, parent=parent))
        return f"{QUEUES}/{name}"
