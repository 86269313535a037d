"""The chart on the sandbox, whose kubelet runs `gpuyard` in place of our image."""

import base64
import sys
from collections import Counter
from contextlib import asynccontextmanager

import pytest
import yaml

from gpuyard.errors import GpuyardError
from gpuyard.kube.api.resources.gpu_pool import POOLS
from gpuyard.kube.api.resources.gpu_queue import QUEUES
from gpuyard.kube.api.scope import OPT_IN
from gpuyard.kube.client.rest import ApiError
from gpuyard.kube.controller.admission.registration import CONFIGURATIONS
from gpuyard.kube.translate import cards
from gpuyard.sandbox.control_plane import answers
from gpuyard.sandbox.kubelet import STOP_AFTER
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import job, loose_definition, pod, pool, queue, sharer
from gpuyard.sandbox.processes import Processes
from tests.support import account, clouds
from tests.support.chart import CHART
from tests.support.live import eventually
from tests.support.pages import fetch

IMAGE = {"repository": "gpuyard", "tag": "tested"}
WEBHOOK = f"{CONFIGURATIONS}/gpuyard"
POLICY = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/gpuyard-no-bypass"


class Release:
    """In a namespace that admits only pods of the restricted profile."""

    def __init__(self, helm, home):
        self._helm, self.home, self.logs = helm, home, []
        self.addresses = {}
        """Of the pods that are ready, by name."""
        self.activators = {}

    async def apply(self, **values):
        """The sandbox has the CRDs already, as a cluster does that ran gpuyard without Helm."""
        command = "upgrade", "--install", "--take-ownership", "gpuyard", CHART
        await self._helm.on(self.home, *command, values={"image": IMAGE} | values)

    async def uninstall(self):
        await self._helm.on(self.home, "uninstall", "--ignore-not-found", "gpuyard")
        await eventually(self.home.pods, [])

    async def until_replicas(self, count, unlike=()):
        await eventually(lambda: len(self.addresses.keys() - set(unlike)), count, patience=60)
        await eventually(lambda: len(self.addresses), count)
        return set(self.addresses)

    @asynccontextmanager
    async def run_pod(self, given, address, _gpu_model):
        """With the pod's arguments and account, on its address, and with its ConfigMap's files."""
        sandbox, spec = self.home.sandbox, (await self.home.get(given.path))["spec"]
        with Processes() as processes:
            (main,) = spec["containers"]
            folder, url = (
                processes.directory,
                f"http://{address}:{main['ports'][0]['containerPort']}",
            )
            ready = self.activators if main["args"][0] == "activator" else self.addresses
            for volume in (it for it in spec.get("volumes", ()) if "configMap" in it):
                files = await self.home.get(
                    f"{self.home.path}/configmaps/{volume['configMap']['name']}"
                )
                (folder / volume["name"]).mkdir()
                for name, text in files["data"].items():
                    (folder / volume["name"] / name).write_text(text)
            token = await account.token_of(sandbox, self.home.namespace, spec["serviceAccountName"])
            sandbox.control_plane.write_kubeconfig(folder / "kubeconfig", user={"token": token})
            arguments = [
                it.replace("=:", f"={address}:").replace("/etc/gpuyard", str(folder))
                for it in main["args"]
            ]
            process = processes.start("gpuyard", sys.executable, "-m", "gpuyard", *arguments)
            try:
                await process.until(lambda: answers(f"{url}/readyz"))
                ready[given.metadata.name] = url
                yield
                process.handle.terminate()
                await process.ended()
            except GpuyardError as error:
                raise OSError(error) from None  # The pod fails, and not the kubelet.
            finally:
                ready.pop(given.metadata.name, None)
                self.logs.append(process.log.read_text())


@pytest.fixture
async def release(live, helm, kube_scheduler):
    home = await live.other_namespace("system")
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    await live.api.patch(home.path, {"metadata": {"labels": restricted}})
    await live.sandbox.add_nodes(*(SimulatedNode(it, gpus=0) for it in ("cpu-a", "cpu-b")))
    kube_scheduler()
    made = Release(helm, home)
    live.sandbox.kubelet.images["gpuyard:tested"] = made.run_pod
    yield made
    await made.uninstall()
    await account.restore_tenant_roles(live.sandbox)
    print(*made.logs)
    assert not any("Traceback" in log for log in made.logs)


async def test_install_upgrade_and_uninstall_disturb_no_pod_hold_or_order(
    live, release, cards_cleared
):
    await live.sandbox.add_nodes(SimulatedNode("n0", gpus=4))
    await live.api.patch(live.path, {"metadata": {"labels": {OPT_IN: "true"}}})
    values = {
        "pools": {"clusterAPI": {"enabled": True, "namespaces": [live.namespace]}},
        "podAnnotations": {STOP_AFTER: "0"},
    }
    await release.apply(**values)
    first = await release.until_replicas(2)
    await eventually(lambda: len(release.activators), 2)
    spread = await release.home.where("gpuyard-activator"), await release.home.where()
    assert len(set(spread[0])) == len(set(Counter(spread[1]) - Counter(spread[0]))) == 2

    # A card is shared, a node is on order, and a pod is nominated until a victim has stopped.
    owner, cloud = await live.other_namespace("owner"), clouds.ClusterApiCloud(live)
    cloud.end.start_time = 600
    await owner.add_queue("owner", guarantee={"gpu": 1})
    slow = pod("sweep", annotations={STOP_AFTER: "never"}, terminationGracePeriodSeconds=600)
    await live.create(job(slow, pods=3))
    await live.create(sharer("half", {"gpu-fraction": "0.5", "preemptible": "false"}))
    await live.until_running("", 4)
    await owner.create(pod("due"))
    await owner.until_waiting("due", "RoomHeld")
    await eventually(lambda: live.running("sweep"), 2)

    async def state():
        ours = [*await live.pods(), *await owner.pods(), *await live.sandbox.pods(cards.NAMESPACE)]
        return await cloud.machines(), {
            it.metadata.uid: (
                it.spec.node_name or it.status.nominated_node_name,
                it.metadata.deletion_timestamp,
            )
            for it in ours
        }

    async def certificates():
        webhook, *_ = (await live.get(WEBHOOK))["webhooks"]
        return base64.b64decode(webhook["clientConfig"]["caBundle"])

    async with clouds.running(cloud):
        group = {"name": "a", "maxNodes": 4, "node": clouds.NODE} | cloud.spec
        await live.create(pool("burst", group), pod("large", gpus=8))
        await live.until_waiting("large", "NodeOrdered")
        await eventually(cloud.machines)
        before, trusted = await state(), await certificates()

        await release.apply(**values, verbose=True)
        await release.until_replicas(2, unlike=first)
        await owner.create(pod("probe", gpus=0))  # Once it is bound, the new leader has planned.
        await owner.until_running("probe")
        await live.api.delete(f"{owner.path}/pods/probe", {"gracePeriodSeconds": 0})
        assert await state() == before
        assert (await certificates()).startswith(trusted)

        assert await live.get(POLICY)
        await release.uninstall()
        assert await state() == before and len(cloud.launched) == 1
    assert await live.get(f"{POOLS}/burst") and await live.get(f"{QUEUES}/owner")
    for gone in WEBHOOK, POLICY, "/apis/rbac.authorization.k8s.io/v1/clusterroles/gpuyard-write":
        with pytest.raises(ApiError, match="404"):
            await live.get(gone)


async def test_shadow_tries_its_drafts_and_the_monitors_token_reads_only_metrics(live, release):
    monitors = loose_definition("monitoring.coreos.com/v1", "ServiceMonitor")
    await live.sandbox.define(monitors)
    drafts = yaml.safe_dump(queue("drafted"))
    await release.apply(
        shadow={"enabled": True, "drafts": drafts}, serviceMonitor={"enabled": True}
    )
    await release.until_replicas(1)
    (url,), home = release.addresses.values(), release.home

    monitor = await live.get(
        f"/apis/monitoring.coreos.com/v1/namespaces/{home.namespace}/servicemonitors/gpuyard"
    )
    named = monitor["spec"]["endpoints"][0]["authorization"]["credentials"]
    secret = await live.get(f"{home.path}/secrets/{named['name']}")
    scraper = base64.b64decode(secret["data"][named["key"]]).decode()
    status, metrics = await fetch(f"{url}/metrics", scraper)
    assert status == 200 and 'queue="drafted"' in metrics and "gpuyard_shadow 1" in metrics

    tenant = await account.token_of(live.sandbox, live.namespace, "default")
    reader = await account.token_of(live.sandbox, account.NAMESPACE, account.NAME)
    for path in "/shadow", "/api/summary", "/api/map":
        bearers = None, "made-up", tenant, scraper, reader
        assert [(await fetch(url + path, it))[0] for it in bearers] == [401, 401, 403, 403, 200]
    assert (await fetch(f"{url}/metrics", tenant))[0] == 403
