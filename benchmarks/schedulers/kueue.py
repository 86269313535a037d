"""Kueue, with its webhooks and with kube-scheduler, which binds what it admits."""

from functools import partial

from benchmarks.plane import PODS
from benchmarks.schedulers.kube_scheduler import start_kube_scheduler
from benchmarks.schedulers.scheduler import NO_RATE_LIMIT, Scheduler, Team, Work
from gpuyard.documents import Manifest
from gpuyard.kube.client.rest import ApiError
from gpuyard.model.device_gpus import GPU_DRIVER
from gpuyard.model.resources import GPU
from gpuyard.model.selectors import HOSTNAME
from gpuyard.sandbox.cluster import Sandbox
from gpuyard.sandbox.manifests import pod
from tests.support.peers import Peers, configured

_PREFIX, _API = "kueue.x-k8s.io/", "kueue.x-k8s.io/v1beta2"
_FLAVOR, _COHORT, _CLAIMED = "gpus", "all-teams", "example.com/claimed-gpu"
_WORKERS = {"Pod": 50, "Workload.kueue.x-k8s.io": 10, "ClusterQueue.kueue.x-k8s.io": 5}


class Kueue(Scheduler):
    name, scheduler_name = "Kueue", "default-scheduler"
    programs = ("kueue",)
    option = "fair sharing"
    groups = f"/apis/{_API}/namespaces/default/workloads"

    async def start(self) -> None:
        flags = partial(_flags, more=self.settings())
        kueue = await Peers(self._peers, self.sandbox).run("kueue", flags)
        self.processes += [kueue, start_kube_scheduler(self.sandbox)]
        await kueue.until(self._answers)
        shared = _quota({"nominalQuota": self.setup.unowned})
        await self.sandbox.create(
            *self._flavor(),
            _object("Cohort", _COHORT, resourceGroups=shared),
            *(each for team in self.setup.teams for each in _queues(team)),
        )

    def settings(self) -> Manifest:
        """Return the parts of its configuration that replace the usual ones."""
        strategies = ["LessThanOrEqualToFinalShare", "LessThanInitialShare"]
        return (
            {"fairSharing": {"preemptionStrategies": strategies}} if self.setup.uses_option else {}
        )

    def metadata(self, work: Work) -> Manifest:
        labels, annotations = {f"{_PREFIX}queue-name": work.team}, {}
        if work.minimum:
            labels[f"{_PREFIX}pod-group-name"] = work.name
            annotations[f"{_PREFIX}pod-group-total-count"] = str(len(work.pods))
        return {"labels": labels, "annotations": annotations}

    async def hold(self) -> None:
        """Hold its queues, since no pod can be made while its webhook is frozen."""
        await self._set_stop_policy("Hold")

    async def release(self) -> None:
        await self._set_stop_policy("None")

    async def _set_stop_policy(self, policy: str) -> None:
        for team in self.setup.teams:
            path = f"/apis/{_API}/clusterqueues/{team.name}"
            await self.sandbox.api.patch(path, {"spec": {"stopPolicy": policy}})

    async def _answers(self) -> bool:
        probe = self.adopt(Work("probe", "none", []), pod("probe"))
        try:
            stored = await self.sandbox.api.post(PODS, probe, {"dryRun": "All"})
        except ApiError:
            return False
        return b"schedulingGates" in stored

    def _flavor(self) -> list[Manifest]:
        """Only with a topology does Kueue know whether a gang fits on the nodes."""
        if not self.setup.may_fill_up:
            return [_object("ResourceFlavor", _FLAVOR)]
        nodes = {"nodeLabels": {"kubernetes.io/os": "linux"}, "topologyName": "nodes"}
        topology = _object("Topology", "nodes", levels=[{"nodeLabel": HOSTNAME}])
        return [topology, _object("ResourceFlavor", _FLAVOR, **nodes)]


async def _flags(sandbox: Sandbox, port: int, more: Manifest) -> list[str]:
    certificates = sandbox.directory / "kueue-certificates"
    sandbox.control_plane.authority.issue_into(certificates, "kueue")
    settings = {
        "webhook": {"host": "127.0.0.1", "port": port, "certDir": str(certificates)},
        "internalCertManagement": {"enable": False},
        "featureGates": {"VisibilityOnDemand": False},  # It would listen on every address.
        "integrations": {"frameworks": ["batch/job", "pod"]},
        "clientConnection": {"qps": NO_RATE_LIMIT, "burst": NO_RATE_LIMIT},
        "controller": {"groupKindConcurrency": _WORKERS},
        "resources": {
            "excludeResourcePrefixes": ["cpu", "memory"],
            "deviceClassMappings": [{"name": _CLAIMED, "deviceClassNames": [GPU_DRIVER]}],
        },
    }
    config = configured(sandbox, "config.kueue.x-k8s.io/v1beta2", port, **settings | more)
    return [config, "--zap-log-level=error"]


def _queues(team: Team) -> list[Manifest]:
    limit = {} if team.limit is None else {"borrowingLimit": team.limit - team.guarantee}
    cluster_queue = _object(
        "ClusterQueue",
        team.name,
        cohortName=_COHORT,
        namespaceSelector={},
        preemption={"reclaimWithinCohort": "Any", "withinClusterQueue": "LowerPriority"},
        resourceGroups=_quota({"nominalQuota": team.guarantee, **limit}),
    )
    return [cluster_queue, _object("LocalQueue", team.name, clusterQueue=team.name)]


def _quota(amounts: Manifest) -> list[Manifest]:
    resources = [{"name": name, **amounts} for name in (GPU, _CLAIMED)]
    flavors = [{"name": _FLAVOR, "resources": resources}]
    return [{"coveredResources": [GPU, _CLAIMED], "flavors": flavors}]


def _object(kind: str, name: str, **spec: object) -> Manifest:
    return {"apiVersion": _API, "kind": kind, "metadata": {"name": name}, "spec": spec}
