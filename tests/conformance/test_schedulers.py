"""The examples of KAI, Volcano and Kueue, unchanged, from the folder `examples` of each.

Each is set up as the manual says, on a control plane of their own, since they name its namespaces.
Volcano's controller is the real one, and the other operators are our fakes.
"""

import json
import os
import sys
from collections import defaultdict
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import aiohttp
import pytest
import yaml

from gpuyard.kube.api import dra
from gpuyard.kube.api.foreign_keys import KAI, KUEUE_GROUP, KUEUE_REQUIRED_TOPOLOGY
from gpuyard.kube.api.resources.gpu_queue import QUEUES
from gpuyard.kube.client.rest import ApiError
from gpuyard.kube.translate import cards
from gpuyard.model.selectors import HOSTNAME
from gpuyard.sandbox import dra_driver
from gpuyard.sandbox.cluster import open_sandbox
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import pod
from gpuyard.sandbox.processes import free_ports
from tests.support import operators, published
from tests.support.forking import fork_controllers
from tests.support.live import Live, eventually
from tests.support.peers import Peers
from tests.support.published import items_in, values_in

FOLDER = os.environ.get("GPUYARD_PEERS")
__test__ = bool(FOLDER)

FLAGS = {
    "kai": ["--scheduler-name=kai-scheduler"],
    "volcano": ["--scheduler-name=volcano"],
    "kueue": ["--stand-in-for-kueue"],
    # Most of Kueue's examples have no GPU, and so would not come to us otherwise.
    "kueue-for-all-pods": ["--stand-in-for-kueue", "--scheduler-name=default-scheduler"],
}
NOT_RUN = {
    "volcano/invalid_jobs/": "Volcano itself refuses it",
    "kueue/serving-workloads/sample-hami": "it needs HAMi's scheduler and device plugin",
}
NO_LONGER_SERVED = "scheduling.k8s.io/v1beta1"
KAI_CLASSES = {"train": 50, "build-preemptible": 75, "build": 100, "inference": 125}
ENABLED = {"metadata": {"labels": {"gpuyard.io/enabled": "true"}}}
AT_ONCE = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
CLUSTER_WIDE = published.SETTINGS - {"JobTemplate", "LocalQueue"}
NODES, DOMAINS, PODS_A_NODE = 16, 4, 4
EXAMPLE_DRIVER = "gpu.example.com"


def pytest_generate_tests(metafunc):
    found = [
        pytest.param(mode, each, id=each.name.replace(peer_of(mode), mode, 1))
        for mode in FLAGS
        for each in published.examples_in(Path(FOLDER, peer_of(mode), "examples"))
    ]
    metafunc.parametrize(("cluster", "example"), found, indirect=["cluster"])


def peer_of(mode):
    return mode.partition("-")[0]


@pytest.fixture(scope="module")
async def clusters(programs):
    """Return a function that opens the cluster of a mode, and closes the one before."""
    opened = {}

    async def close():
        for context, _ in opened.values():
            await context.__aexit__(None, None, None)
        opened.clear()

    async def switch_to(mode):
        if mode not in opened:
            await close()
            context = open_sandbox(programs, dra_driver.api_flags(programs))
            opened[mode] = context, Cluster(await context.__aenter__(), mode)
            await opened[mode][1].start()
        return opened[mode][1]

    yield switch_to
    await close()


@pytest.fixture
async def cluster(clusters, request):
    return await clusters(request.param)


class Cluster:
    """A cluster that has moved from a peer to gpuyard."""

    def __init__(self, sandbox, mode):
        self.sandbox, self.api, self.mode = sandbox, sandbox.api, mode
        self.live, self._made = Live(sandbox, "default"), []

    async def start(self):
        sandbox, peer = self.sandbox, peer_of(self.mode)
        fork_controllers(sandbox._processes)
        await sandbox.define(*Peers(FOLDER, sandbox).documents(peer, "CustomResourceDefinition"))
        for each in published.examples_in(Path(FOLDER, peer, "examples")):
            for it in each.workloads:
                if it["kind"] in {*operators.CONTROLLERS, *published.TRAINING_KINDS}:
                    await operators.define(self.live, it["apiVersion"], it["kind"])
        if peer == "kai":  # Its chart has made these.
            for name, value in KAI_CLASSES.items():
                made = {"metadata": {"name": name}, "value": value}
                await self.api.post("/apis/scheduling.k8s.io/v1/priorityclasses", made)
        if peer == "volcano":
            await self.api.post("/apis/scheduling.volcano.sh/v1beta1/queues", DEFAULT_QUEUE)
            given = f"--kubeconfig={sandbox.kubeconfig}", "--leader-elect=false"
            sandbox._processes.start(peer, Path(FOLDER, peer, "controller-manager"), *given)
        if self.mode != "kueue-for-all-pods":
            flags = {"kubeconfig": sandbox.kubeconfig, "secure-port": 0, "leader-elect": "false"}
            sandbox.control_plane.run("kube-scheduler", flags)
        await self.api.patch("/api/v1/namespaces/default", ENABLED)
        webhook = f"--webhook=127.0.0.1:{free_ports(1)[0]}"
        self.controller = await sandbox.start_controller(webhook, *FLAGS[self.mode])

        async def is_routed():
            with suppress(ApiError):  # The policy refuses it until the webhook is registered.
                probe, dry = pod("probe", schedulerName="another"), {"dryRun": "All"}
                return b"routed-from" in await self.api.post(f"{self.live.path}/pods", probe, dry)

        await eventually(is_routed)

    async def import_queues(self, manifests):
        if not (theirs := [each for each in manifests if each["kind"] in IMPORTED]):
            return
        (file := self.sandbox.directory / "theirs.yaml").write_text(yaml.safe_dump_all(theirs))
        command = sys.executable, "-m", "gpuyard", "import", "--json", str(file)
        process = self.sandbox._processes.start("import", *command)
        assert await process.ended() == 0
        text = process.log.read_text()
        for each in json.JSONDecoder().raw_decode(text, text.index("{"))[0]["resources"]:
            await self.api.post(QUEUES, each)
            self._made.append(f"{QUEUES}/{each['metadata']['name']}")

    async def create(self, manifest):
        kind, version = manifest["kind"], manifest["apiVersion"]
        if kind == "Namespace":
            with suppress(ApiError):  # An earlier example has made it.
                await self.sandbox.add_namespace(manifest["metadata"]["name"])
            await self.api.patch(f"/api/v1/namespaces/{manifest['metadata']['name']}", ENABLED)
            return
        namespace = manifest["metadata"].get("namespace", "default")
        root = "/api/v1" if version == "v1" else f"/apis/{version}"
        scope = "" if kind in CLUSTER_WIDE else f"/namespaces/{namespace}"
        path = f"{root}{scope}/{operators._plural(kind)}"
        made = json.loads(await self.api.post(path, manifest))
        self._made.append(f"{path}/{made['metadata']['name']}")
        if kind == "CronJob":  # The test plays the clock.
            job = deepcopy(made["spec"]["jobTemplate"]) | {"apiVersion": version, "kind": "Job"}
            job["metadata"] = job.get("metadata", {}) | {"name": made["metadata"]["name"]}
            await self.create(job)
        elif kind in {*operators.CONTROLLERS, *published.TRAINING_KINDS}:
            await operators.CONTROLLERS.get(kind, operators.CONTROLLERS["TFJob"])(self.live, made)

    async def add_nodes(self, manifests, count, pods):
        """Add nodes with the labels that the manifests name. Neighbours differ in domain."""
        selectors = (it for key, it in items_in(manifests) if key in ("nodeLabels", "nodeSelector"))
        fixed = {key: it for each in selectors for key, it in each.items()}
        matched = [it for key, it in items_in(manifests) if key == "matchExpressions"]
        levels = {*values_in(manifests, "nodeLabel"), *values_in(matched, "key")} - {HOSTNAME}
        nodes = []
        room = {"pods": str(pods), "cpu": "1024", "example.com/gpu": "8"}
        for number in range(count):
            labels = dict.fromkeys(levels, f"rack-{number % DOMAINS}") | fixed
            name = f"of-{count}-{number}"
            nodes.append(
                SimulatedNode(name, 8 if count > 1 else 64, labels=labels, allocatable=room)
            )
        await self.sandbox.add_nodes(*nodes)
        if EXAMPLE_DRIVER in values_in(manifests, "deviceClassName"):
            for each in example_devices(nodes[0].name):
                await self.create_at(*each)

    async def create_at(self, path, manifest):
        await self.api.post(path, manifest)
        self._made.append(f"{path}/{manifest['metadata']['name']}")

    async def pods(self):
        return [it for it in await self.sandbox.pods() if it.metadata.namespace != cards.NAMESPACE]

    async def queues_in_use(self):
        url = f"{self.sandbox.controller_address}/api/workloads"
        async with aiohttp.ClientSession() as session, session.get(url) as reply:
            found = (await reply.json())["workloads"]
        return {each["queue"] for each in found if each["runningPods"] or each["waitingPods"]}

    async def clear(self):
        """Delete owners' children too, since the garbage collector is slow to learn of a kind."""
        while self._made:
            with suppress(ApiError):
                await self.api.delete(self._made.pop(), AT_ONCE)
        children = [*self.live.custom_collections, "/apis/batch/v1/namespaces/default/jobs"]
        children.append("/apis/apps/v1/namespaces/default/replicasets")
        if self.mode == "volcano":
            children += [f"/apis/{it.replace(' ', '/namespaces/default/')}" for it in OF_VOLCANO]
        for path in *dict.fromkeys(children), "/api/v1/nodes":
            await self.api.delete(path, AT_ONCE)

        async def pods_left():
            for each in (left := await self.sandbox.pods()):
                with suppress(ApiError):
                    await self.api.delete(each.path, AT_ONCE)
            return [each.metadata.name for each in left]

        await eventually(pods_left, [])


IMPORTED = "Queue", "ResourceFlavor", "ClusterQueue", "LocalQueue"
OF_VOLCANO = "batch.volcano.sh/v1alpha1 jobs", "scheduling.volcano.sh/v1beta1 podgroups"
DEFAULT_QUEUE = operators.resource(
    "scheduling.volcano.sh/v1beta1", "Queue", "default", {"weight": 1}
)


def example_devices(node):
    """Return the class and a slice of Kubernetes' example driver, each with its collection."""
    named = {"metadata": {"name": EXAMPLE_DRIVER}}
    selector = {"cel": {"expression": f"device.driver == '{EXAMPLE_DRIVER}'"}}
    device = {"name": "gpu-0", "capacity": {f"{EXAMPLE_DRIVER}/memory": {"value": "80Gi"}}}
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    devices = {"driver": EXAMPLE_DRIVER, "nodeName": node, "pool": pool, "devices": [device]}
    return (dra.CLASSES, named | {"spec": {"selectors": [selector]}}), (
        dra.SLICES,
        named | {"spec": devices},
    )


async def assert_gang_waits_whole(cluster, manifests, size):
    async def verdict():
        conditions = [each.condition("PodScheduled") for each in await cluster.pods()]
        said = {each.message for each in conditions if each}
        return any(f"needs {size} pods placed together" in each for each in said) or said

    await cluster.add_nodes(manifests, 1, pods=size - 1)
    await eventually(lambda: cluster.pods())

    async def has_looked():
        seen = await verdict()
        return "it waits" if seen is True else seen

    await eventually(has_looked, "it waits")
    bound = {each.spec.scheduler_name for each in await cluster.pods() if each.spec.node_name}
    assert bound <= ({"default-scheduler"} if cluster.mode == "kueue" else set())
    await cluster.api.delete("/api/v1/nodes/of-1-0")


async def assert_topologies_hold(cluster, manifests):
    """Each PodSet or subgroup that requires a level, or else the whole gang, is in one domain."""
    aliases = {
        it["alias"]: it["nodeLabel"]
        for key, levels in items_in(manifests)
        if key == "levels"
        for it in levels
        if "alias" in it
    }
    nodes = (await cluster.api.get("/api/v1/nodes", dict))["items"]
    labels, domains = (
        {it["metadata"]["name"]: it["metadata"]["labels"] for it in nodes},
        defaultdict(set),
    )
    groups = [each["spec"] for each in manifests if each["kind"] == "PodGroup"]
    for each in await cluster.pods():
        part = each.metadata.labels.get(f"{KAI}subgroup-name")
        own = [it for spec in groups for it in spec.get("subGroups", ()) if it["name"] == part]
        levels = values_in(own or groups, "requiredTopologyLevel")
        for level in levels or values_in(each.metadata.annotations, KUEUE_REQUIRED_TOPOLOGY):
            domains[part].add(labels[each.spec.node_name][aliases.get(level, level)])
    assert all(len(each) == 1 for each in domains.values()), domains


def comes_to_us(cluster, manifests):
    """Beside the default scheduler, only some of the work that was written for Kueue does."""
    keys = {key for key, _ in items_in(manifests)}
    signs = {"nvidia.com/gpu", "resourceClaims", KUEUE_REQUIRED_TOPOLOGY, KUEUE_GROUP}
    return cluster.mode != "kueue" or bool(keys & signs) or "example.com/gpu" in keys


async def test_example_runs_unchanged_in_its_queue_and_its_gang(cluster, example, record_property):
    if lacking := published.NEEDING_AN_OPERATOR & {each["kind"] for each in example.documents}:
        pytest.skip(f"it needs the operator of {lacking.pop()}")
    for prefix, reason in NOT_RUN.items():
        if example.name.startswith(prefix):
            pytest.skip(reason)
    files = example.setting_files()
    settings = [
        it
        for file in files
        for it in published.documents_in(file)
        if it["kind"] in published.SETTINGS and it["apiVersion"] != NO_LONGER_SERVED
    ]
    manifests = settings + example.documents
    meaning = published.MEANINGS[peer_of(cluster.mode)](example, settings)
    is_ours = bool(meaning.queues) and comes_to_us(cluster, example.documents)
    if not is_ours:  # No quota applies.
        meaning = meaning._replace(pods=sum(published.pods_of(it)[0] for it in example.workloads))
    record_property("scheduler", "gpuyard" if is_ours else "kube-scheduler")

    async def started():
        pods = await cluster.pods()
        count = sum(each.status.phase in ("Running", "Succeeded") for each in pods)
        return (
            count
            if count == meaning.pods
            else (
                count,
                {
                    it.condition("PodScheduled") and it.condition("PodScheduled").message
                    for it in pods
                },
            )
        )

    try:
        await cluster.import_queues([*manifests, *[DEFAULT_QUEUE] * (cluster.mode == "volcano")])
        for each in manifests:
            await cluster.create(each)
        if is_ours:
            await eventually(cluster.queues_in_use, meaning.queues)
        if is_ours and meaning.together > 1:
            await assert_gang_waits_whole(cluster, manifests, meaning.together)
        await cluster.add_nodes(manifests, NODES, PODS_A_NODE)
        await eventually(started, meaning.pods)
        await assert_topologies_hold(cluster, manifests)
        for each in await cluster.pods():
            asks_for_a_share = any(
                "gpu-fraction" in it or "gpu-memory" in it for it in each.metadata.annotations
            )
            assert asks_for_a_share == (cards.GPU_UUID in each.metadata.annotations)
    finally:
        await cluster.clear()
    assert "Traceback" not in cluster.controller.log.read_text()
