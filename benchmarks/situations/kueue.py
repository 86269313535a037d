"""Kueue in the situations: with a quota of CPU too, and with the setting that each needs."""

from benchmarks.schedulers.kueue import Kueue
from benchmarks.schedulers.scheduler import Work
from benchmarks.situations.features import (
    HIGHEST,
    JOBS,
    TIME_TO_START,
    WITHOUT_GPUS,
    Feature,
    Featured,
)
from gpuyard.documents import Manifest

_API = "kueue.x-k8s.io/v1beta2"
_PLENTY_OF_CPU = {"name": "cpu", "nominalQuota": 10_000}


class FeaturedKueue(Featured, Kueue):
    queues = f"/apis/{_API}/clusterqueues"

    async def start(self) -> None:
        if self.feature is Feature.KUEUE_NO_TOPOLOGY:
            self.setup = self.setup._replace(may_fill_up=False)
        await super().start()
        if self.feature is Feature.KUEUE_CPU_FLAVOR:
            flavor = _object(
                "ResourceFlavor", "cpus", nodeLabels=WITHOUT_GPUS, topologyName="nodes"
            )
            await self.sandbox.api.post(f"/apis/{_API}/resourceflavors", flavor)
        for team in self.setup.teams:
            path = f"{self.queues}/{team.name}"
            spec = (await self.sandbox.api.get(path, dict))["spec"]
            await self.sandbox.api.patch(path, {"spec": self._changed(spec)})

    def settings(self) -> Manifest:
        timeout = f"{TIME_TO_START / self.setup.speed:f}s"
        by_feature = {
            Feature.KUEUE_FAIR_SHARING: {
                "fairSharing": {
                    "preemptionStrategies": ["LessThanOrEqualToFinalShare", "LessThanInitialShare"]
                }
            },
            Feature.KUEUE_PODS_READY: {
                "waitForPodsReady": {
                    "timeout": timeout,
                    "requeuingStrategy": {"backoffBaseSeconds": 1},
                }
            },
        }
        return {"resources": {}} | by_feature.get(self.feature, {})

    def protected(self, pod: Manifest) -> Manifest:
        if self.feature is not Feature.KUEUE_HIGHEST_PRIORITY:
            return super().protected(pod)
        return pod | {"spec": pod["spec"] | {"priorityClassName": HIGHEST}}

    async def keep_for(self, team: str, namespace: str) -> None:
        selector = {"matchLabels": {"kubernetes.io/metadata.name": namespace}}
        only = {"spec": {"namespaceSelector": selector}}
        await self.sandbox.api.patch(f"{self.queues}/{team}", only)

    async def add_group(self, name: str, parent: str | None) -> str:
        cohorts = f"/apis/{_API}/cohorts"
        await self.sandbox.api.post(cohorts, _object("Cohort", name, parentName=parent))
        return f"{cohorts}/{name}"

    async def set_parent(self, path: str, parent: str) -> None:
        field = "cohortName" if path.startswith(self.queues) else "parentName"
        await self.sandbox.api.patch(path, {"spec": {field: parent}})

    async def submit_elastic(self, work: Work) -> None:
        """Submit a Job for partial admission, since a group of pods has no minimum."""
        separate = work._replace(minimum=None)
        if self.feature is Feature.KUEUE_SEPARATE_PODS:
            await self.submit(separate)
            return
        made = self.as_job(separate)
        made["metadata"]["annotations"] = {"kueue.x-k8s.io/job-min-parallelism": str(work.minimum)}
        await self.sandbox.api.post(JOBS, made)

    def _changed(self, spec: Manifest) -> Manifest:
        (group,) = spec["resourceGroups"]
        (flavor,) = group["flavors"]
        if self.feature is Feature.KUEUE_CPU_FLAVOR:
            no_gpus = [{"name": each, "nominalQuota": 0} for each in group["coveredResources"]]
            group["flavors"].insert(0, {"name": "cpus", "resources": [*no_gpus, _PLENTY_OF_CPU]})
        group["coveredResources"].append("cpu")
        flavor["resources"].append(_PLENTY_OF_CPU)
        is_strict = self.feature is Feature.KUEUE_STRICT_FIFO
        return spec | {"queueingStrategy": "StrictFIFO"} if is_strict else spec


def _object(kind: str, name: str, **spec: object) -> Manifest:
    return {"apiVersion": _API, "kind": kind, "metadata": {"name": name}, "spec": spec}
