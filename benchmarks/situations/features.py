"""What a situation asks of a scheduler beyond its usual settings, in terms that fit them all."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import ClassVar

from benchmarks.schedulers.scheduler import Scheduler, Setup, Work
from gpuyard.documents import Manifest
from gpuyard.kube.api.objects import PodObject
from gpuyard.kube.client.rest import ApiError
from gpuyard.sandbox.cluster import Sandbox
from gpuyard.sandbox.manifests import job

ADMISSION = "/apis/admissionregistration.k8s.io/v1"
JOBS = "/apis/batch/v1/namespaces/default/jobs"
LOW, HIGH, HIGHEST = "low", "high", "highest"
PRIORITIES = {LOW: 10, HIGH: 80, HIGHEST: 90}  # KAI protects work from 100 up.
WITHOUT_GPUS = {"example.com/gpus": "none"}
"""The label of nodes that have no GPU."""
TIME_TO_START = 600
"""The seconds that a gang gets to start in, where a peer has a setting for that."""


class Feature(StrEnum):
    """A setting that a peer's own documents advise, in the words of the table."""

    KAI_SHARING = "its GPU sharing"
    KAI_QUEUE_WEBHOOK = "`enable-quota-validation`"
    KAI_TASK_PRIORITY = "the larger pods' `task-priority` raised"
    VOLCANO_GANG_ACTIONS = "the gang actions"
    VOLCANO_JOB = "a Volcano Job's `PodPending` policy"
    VOLCANO_PDB = "`pdb`"
    VOLCANO_SLA = "`sla`"
    VOLCANO_SRA = "`sra`"
    VOLCANO_TASK_PRIORITY = "the larger pods' priority raised"
    VOLCANO_VGPU = "`deviceshare`"
    VOLCANO_WEBHOOK = "its webhook"
    KUEUE_CPU_FLAVOR = "a flavor of CPU nodes"
    KUEUE_FAIR_SHARING = "`fairSharing`"
    KUEUE_HIGHEST_PRIORITY = "the highest priority"
    KUEUE_NO_TOPOLOGY = "no topology"
    KUEUE_PODS_READY = "`waitForPodsReady`"
    KUEUE_SEPARATE_PODS = "a Workload for each pod"
    KUEUE_STRICT_FIFO = "`StrictFIFO`"

    def is_of(self, kind: type[Scheduler]) -> bool:
        return self.name.startswith(kind.name.upper())


class NoSuchFeature(Exception):
    """The scheduler has no way to be asked for this."""


class NotRun(Exception):
    """The situation cannot be set up here, for the reason given."""


class Featured(Scheduler):
    """A scheduler with at most one feature added to its usual settings."""

    queues: ClassVar[str]
    """The path of the objects that stand for its teams."""

    def __init__(
        self, sandbox: Sandbox, peers: Path, setup: Setup, feature: Feature | None
    ) -> None:
        super().__init__(sandbox, peers, setup)
        self.feature = feature

    def protected(self, pod: Manifest) -> Manifest:
        """Return the pod, marked as one that must never be preempted."""
        raise NoSuchFeature

    async def offer_shares(self) -> None:
        """Prepare the nodes for pods that share a card."""

    def with_share(self, name: str, fraction: float) -> Manifest:
        """Return a pod that asks for part of a card."""
        raise NoSuchFeature

    def card_of(self, pod: PodObject) -> str:
        raise NoSuchFeature

    async def limit(self, team: str, gpus: float) -> None:
        """Limit a team to part of a card."""
        raise NoSuchFeature

    async def keep_for(self, team: str, namespace: str) -> None:
        """Let only one namespace use a team's queue."""
        raise NoSuchFeature

    async def add_group(self, name: str, parent: str | None) -> str:
        """Make a queue that can have children, and return its path."""
        raise NoSuchFeature

    async def set_parent(self, path: str, parent: str) -> None:
        await self.sandbox.api.patch(path, {"spec": {"parent": parent}})

    async def submit_elastic(self, work: Work) -> None:
        await self.submit(work)

    def as_job(self, work: Work) -> Manifest:
        """Return a Job of the work's first pod that has no retry, and that ignores evictions."""
        made = job(self.adopt(work, work.pods[0]), len(work.pods), backoffLimit=0)
        made["metadata"] |= {"name": work.name} | self.metadata(work)
        return made

    async def until_accepted(self, path: str, probe: Manifest) -> None:
        """Wait for a webhook that has only just been started."""

        async def is_accepted() -> bool:
            with suppress(ApiError):
                return bool(await self.sandbox.api.post(path, probe, {"dryRun": "All"}))
            return False

        await self.processes[-1].until(is_accepted)


def with_keys(manifest: Manifest, part: str, keys: Mapping[str, str]) -> Manifest:
    """Return the object with more `labels` or `annotations`."""
    metadata = manifest["metadata"]
    return manifest | {"metadata": metadata | {part: metadata.get(part, {}) | dict(keys)}}


def with_priority(group: Manifest, work: Work) -> Manifest:
    """Return a PodGroup with its pods' PriorityClass, which it does not take from them itself."""
    name = work.pods[0]["spec"].get("priorityClassName")
    return group | {"spec": group["spec"] | {"priorityClassName": name}} if name else group


async def add_webhook(
    sandbox: Sandbox, name: str, url: str, resource: str, mutates: bool = False, **more: object
) -> None:
    """Have the API server ask a webhook on loopback about `resource`, given as `group/plural`."""
    group, _, plural = resource.partition("/")
    authority = base64.b64encode(sandbox.control_plane.authority.certificate.read_bytes())
    operations = ["CREATE"] if mutates else ["CREATE", "UPDATE"]
    rule = {"apiGroups": [group], "apiVersions": ["*"], "resources": [plural]}
    hook = {
        "name": "webhook.example.com",
        "clientConfig": {"url": url, "caBundle": authority.decode()},
        "rules": [rule | {"operations": operations}],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "NoneOnDryRun",
    }
    path = f"{ADMISSION}/{'mutating' if mutates else 'validating'}webhookconfigurations"
    await sandbox.api.post(path, {"metadata": {"name": name}, "webhooks": [hook | more]})
