"""Volcano in the situations: with preemption, and with the plugin or controller that each needs."""

from collections.abc import Mapping

from benchmarks.schedulers.scheduler import Work
from benchmarks.schedulers.volcano import Volcano
from benchmarks.situations.features import (
    TIME_TO_START,
    Feature,
    Featured,
    add_webhook,
    with_keys,
    with_priority,
)
from gpuyard.documents import Manifest
from gpuyard.kube.api.objects import PodObject
from gpuyard.model.resources import GPU
from gpuyard.sandbox.manifests import container, pod
from gpuyard.sandbox.processes import free_ports

_API, _JOB_API = "scheduling.volcano.sh/v1beta1", "batch.volcano.sh/v1alpha1"
_VGPU, _CARD_MEMORY, _PODS_A_CARD = "volcano.sh/vgpu-", 80_000, 10
_SLA = 3600


class FeaturedVolcano(Featured, Volcano):
    queues = f"/apis/{_API}/queues"

    async def start(self) -> None:
        self.setup = self.setup._replace(uses_option=self.feature is Feature.VOLCANO_GANG_ACTIONS)
        await super().start()
        if self.feature is Feature.VOLCANO_WEBHOOK:
            await self._start_webhook()

    def configuration(self) -> Manifest:
        """Only the first tier that finds victims chooses them, so `pdb` is beside `capacity`."""
        found = super().configuration()
        found["actions"] += ", gangpreempt" if self.setup.uses_option else ", preempt"
        second = found["tiers"][1]["plugins"]
        match self.feature:
            case Feature.VOLCANO_PDB:
                second.append({"name": "pdb"})
            case Feature.VOLCANO_SLA:
                found["tiers"].insert(0, {"plugins": [{"name": "sla"}]})
            case Feature.VOLCANO_SRA:
                (fit,) = (it["arguments"] for it in second if it["name"] == "resource-strategy-fit")
                fit["sra"] = {"enable": True, "resources": GPU, "weight": 10}
                fit["sra"]["resourceWeight"] = {GPU: 1}
            case Feature.VOLCANO_VGPU:
                enabled = {"deviceshare.VGPUEnable": True}
                second.append({"name": "deviceshare", "arguments": enabled})
        return found

    def adopt(self, work: Work, pod: Manifest) -> Manifest:
        if self.feature is Feature.VOLCANO_TASK_PRIORITY:
            gpus = pod["spec"]["containers"][0]["resources"]["limits"][GPU]
            pod = with_keys(pod, "annotations", {"volcano.sh/task-priority": gpus})
        return super().adopt(work, pod)

    def group(self, work: Work) -> Manifest:
        group = with_priority(super().group(work), work)
        waiting = {"sla-waiting-time": f"{_SLA / self.setup.speed:f}s"}
        is_promised = self.feature is Feature.VOLCANO_SLA
        return with_keys(group, "annotations", waiting) if is_promised else group

    async def submit(self, work: Work) -> list[bytes]:
        if not (self.feature is Feature.VOLCANO_JOB and work.minimum):
            return await super().submit(work)
        first, timeout = work.pods[0], f"{TIME_TO_START / self.setup.speed:f}s"
        template = {"metadata": {"labels": first["metadata"]["labels"]}, "spec": first["spec"]}
        template["spec"] = template["spec"] | {"schedulerName": self.scheduler_name}
        spec = {
            "minAvailable": work.minimum,
            "queue": work.team,
            "tasks": [{"name": "rank", "replicas": len(work.pods), "template": template}],
            "policies": [{"event": "PodPending", "action": "RestartJob", "timeout": timeout}],
        }
        made = {"apiVersion": _JOB_API, "kind": "Job", "metadata": {"name": work.name}}
        path = f"/apis/{_JOB_API}/namespaces/default/jobs"
        return [await self.sandbox.api.post(path, made | {"spec": spec})]

    def protected(self, pod: Manifest) -> Manifest:
        return with_keys(pod, "annotations", {"volcano.sh/preemptable": "false"})

    async def offer_shares(self) -> None:
        """Write on each node what Volcano's device plugin would."""
        for node in (await self.sandbox.api.get("/api/v1/nodes", dict))["items"]:
            name, gpus = node["metadata"]["name"], int(node["status"]["allocatable"][GPU])
            card = f"{_PODS_A_CARD},{_CARD_MEMORY},NVIDIA-H100,true,hami-core:"
            cards = "".join(f"GPU-{name}-{number},{card}" for number in range(gpus))
            await self.sandbox.annotate_node(name, "volcano.sh/node-vgpu-register", cards)
            of_card = {"number": _PODS_A_CARD, "memory": _CARD_MEMORY, "cores": 100}
            offered = {_VGPU + what: gpus * amount for what, amount in of_card.items()}
            status = dict.fromkeys(["capacity", "allocatable"], offered)
            await self.sandbox.api.patch(f"/api/v1/nodes/{name}/status", {"status": status})

    def with_share(self, name: str, fraction: float) -> Manifest:
        limits = {f"{_VGPU}number": 1, f"{_VGPU}memory": round(fraction * _CARD_MEMORY)}
        return pod(name, containers=[container() | {"resources": {"limits": limits}}])

    def card_of(self, pod: PodObject) -> str:
        return pod.metadata.annotations[f"{_VGPU}ids-new"].partition(",")[0]

    async def limit(self, team: str, gpus: float) -> None:
        capability = {f"{_VGPU}memory": round(gpus * _CARD_MEMORY)}
        await self.sandbox.api.patch(f"{self.queues}/{team}", {"spec": {"capability": capability}})

    async def add_group(self, name: str, parent: str | None) -> str:
        await self.sandbox.api.post(self.queues, _group(name, parent))
        return f"{self.queues}/{name}"

    def _run(self, program: str, flags: Mapping[str, object]) -> None:
        if program == "controller-manager" and self.feature is Feature.VOLCANO_JOB:
            flags = {**flags, "controllers": "*"}
        super()._run(program, flags)

    async def _start_webhook(self) -> None:
        sandbox, (port,), kinds = self.sandbox, free_ports(1), ["podgroups", "queues"]
        url, authority = f"https://127.0.0.1:{port}", sandbox.control_plane.authority
        for kind in kinds:
            name = f"volcano-admission-service-{kind}-validate"
            await add_webhook(
                sandbox, name, f"{url}/{kind}/validate", f"scheduling.volcano.sh/{kind}"
            )
        certificate, key = authority.issue("volcano")
        flags = {
            "kubeconfig": sandbox.kubeconfig,
            "listen-address": "127.0.0.1",
            "port": port,
            "webhook-url": url,
            "tls-cert-file": certificate,
            "tls-private-key-file": key,
            "ca-cert-file": authority.certificate,
            "enabled-admission": ",".join(f"/{kind}/validate" for kind in kinds),
        }
        self._run("webhook-manager", flags)
        await self.until_accepted(self.queues, _group("probe", None))


def _group(name: str, parent: str | None) -> Manifest:
    spec = {"weight": 1, "parent": parent}
    return {"apiVersion": _API, "kind": "Queue", "metadata": {"name": name}, "spec": spec}
