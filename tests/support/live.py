"""One test's part of the shared sandbox: a namespace, some nodes, and perhaps a controller."""

import asyncio
import inspect
import os
from contextlib import suppress

import pytest

from gpuyard.kube.api import dra
from gpuyard.kube.api.ledger import LEDGERS
from gpuyard.kube.api.resources.gpu_pool import POOLS
from gpuyard.kube.api.resources.gpu_queue import QUEUES
from gpuyard.kube.api.resources.gpu_reservation import RESERVATIONS
from gpuyard.kube.api.specs import API_VERSION
from gpuyard.kube.client.rest import ApiError
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import pod, queue
from gpuyard.sandbox.programs import ProgramsMissing

PATIENCE = 30
FAST = ["--scrape-interval=500ms"]


def or_left_out(find):
    """Return `find()`. If its programs cannot be had, skip the test, or in CI fail it."""
    try:
        return find()
    except ProgramsMissing as missing:
        leave_out = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
        leave_out(str(missing))


async def eventually(probe, expected=True, patience=PATIENCE):
    """Wait until `probe()` gives `expected`, and return what it gave."""
    deadline = asyncio.get_running_loop().time() + patience
    while True:
        seen = probe()
        seen = await seen if inspect.isawaitable(seen) else seen
        if seen == expected or (expected is True and seen):
            return seen
        if asyncio.get_running_loop().time() > deadline:
            pytest.fail(f"waited for {expected!r}, and last saw {seen!r}")
        await asyncio.sleep(0.03)


def gang(name, pods, size=None, keys=None, **fields):
    keys = {"gang": name, "gang-size": str(size or pods)} | (keys or {})
    return [pod(f"{name}-{rank}", keys=keys, **fields) for rank in range(pods)]


def nodes(count, prefix="n", **fields):
    return [SimulatedNode(f"{prefix}{number}", **fields) for number in range(count)]


class Live:
    """Acts on one test's namespace, and waits for what should follow."""

    def __init__(self, sandbox, namespace):
        self.sandbox, self.api, self.namespace = sandbox, sandbox.api, namespace
        self.path = f"/api/v1/namespaces/{namespace}"
        self.scalers = f"/apis/{API_VERSION}/namespaces/{namespace}/inferencescalers"
        self.controllers, self.custom_collections, self._others = [], [], []
        self.activators = []

    async def start(self, *machines, flags=(), kubeconfig=None):
        await self.sandbox.add_nodes(*machines)
        self.controllers.append(await self.sandbox.start_controller(*flags, kubeconfig=kubeconfig))
        return self.controllers[-1]

    async def start_activator(self, host=None):
        """Return `gpuyard activator`, and the flag that tells a controller of it."""
        process, flag = await self.sandbox.start_activator(host)
        self.activators.append(process)
        return process, flag

    async def create(self, *manifests):
        """Create the objects in the order given."""
        for manifest in manifests:
            if manifest["kind"] == "Pod":
                await self.api.post(f"{self.path}/pods", manifest)
            else:
                await self.sandbox.create(manifest, namespace=self.namespace)

    async def delete(self, *names):
        for name in names:
            await self.api.delete(f"{self.path}/pods/{name}")

    async def other_namespace(self, suffix):
        other = Live(self.sandbox, f"{self.namespace}-{suffix}")
        await self.sandbox.add_namespace(other.namespace)
        self._others.append(other)
        return other

    async def add_queue(self, name, **spec):
        """Create a GpuQueue that lists this namespace."""
        await self.api.post(QUEUES, queue(name, **{"namespaces": [self.namespace]} | spec))

    async def queue_status(self, name):
        return (await self.get(f"{QUEUES}/{name}")).get("status", {})

    async def scaler_status(self, name):
        return (await self.get(f"{self.scalers}/{name}")).get("status", {})

    async def until_scaler(self, name, field, value):
        async def shown():
            return (await self.scaler_status(name)).get(field)

        await eventually(shown, value)
        return await self.scaler_status(name)

    async def until_problem(self, name, reason, saying=""):
        """Wait until a scaler has a false condition with this reason, or with None has none."""

        async def verdict():
            status = await self.scaler_status(name)
            failing = [it for it in status.get("conditions", []) if it["status"] == "False"]
            is_there = any(it["reason"] == reason and saying in it["message"] for it in failing)
            return "as expected" if is_there or (status and not (reason or failing)) else failing

        await eventually(verdict, "as expected")

    async def has_grown(self, prefix, count):
        return await self.running(prefix) >= count

    async def running(self, prefix=""):
        pods = await self.pods(prefix)
        return sum(
            it.status.phase == "Running" and not it.metadata.deletion_timestamp for it in pods
        )

    async def until_running(self, prefix, count=1):
        await eventually(lambda: self.running(prefix), count)

    async def set_allocatable(self, node, amounts):
        """Set a node's allocatable and its capacity, since a difference would be a fault."""
        status = dict.fromkeys(["capacity", "allocatable"], amounts)
        await self.api.patch(f"/api/v1/nodes/{node}/status", {"status": status})

    async def get(self, path):
        return await self.api.get(path, dict)

    async def pods(self, prefix=""):
        found = await self.sandbox.pods(self.namespace)
        return [each for each in found if each.metadata.name.startswith(prefix)]

    async def where(self, prefix=""):
        """Return the nodes of the pods that are bound and not on their way out."""
        return sorted(
            each.spec.node_name
            for each in await self.pods(prefix)
            if each.spec.node_name and not (each.has_ended or each.metadata.deletion_timestamp)
        )

    async def bound(self, prefix=""):
        return len(await self.where(prefix))

    async def until_bound(self, prefix, count=1):
        await eventually(lambda: self.bound(prefix), count)
        return await self.where(prefix)

    async def until_waiting(self, prefix, reason="Unschedulable", saying=""):
        """Wait until every unbound pod with the prefix gives this reason. Return its message."""

        async def shown():
            waiting = [each for each in await self.pods(prefix) if not each.spec.node_name]
            conditions = [each.condition("PodScheduled") for each in waiting]
            return [(each.reason, each.message) if each else None for each in conditions]

        async def verdict():
            said = await shown()
            agree = all(each and each[0] == reason and saying in each[1] for each in said)
            return "as expected" if said and agree else said

        await eventually(verdict, "as expected")
        return (await shown())[0][1]

    async def events(self, reason, prefix="", kind=None):
        found = (await self.get(f"{self.path}/events"))["items"]
        return [
            each["message"]
            for each in found
            if each["reason"] == reason and each["involvedObject"]["name"].startswith(prefix)
            if kind in (None, each["involvedObject"]["kind"])
        ]

    async def node_events(self, name):
        """Return a node's Events by its uid, since other tests have used the same name."""
        uid = (await self.get(f"/api/v1/nodes/{name}"))["metadata"]["uid"]
        chosen = {"fieldSelector": f"involvedObject.uid={uid}"}
        return (await self.api.get("/api/v1/events", dict, chosen))["items"]

    def kill_processes(self):
        for process in *self.controllers, *self.activators:
            process.kill()

    async def clean_up(self):
        self.kill_processes()
        for other in self._others:
            await other.clean_up()
        scope, at_once = f"namespaces/{self.namespace}", {"gracePeriodSeconds": 0}
        orphaning = {"propagationPolicy": "Background"}
        for collection in dict.fromkeys(self.custom_collections):
            await self.api.delete(collection)
        await self.api.delete(f"/apis/batch/v1/{scope}/jobs", orphaning)
        await self.api.delete(self.scalers)
        for kind in "deployments", "replicasets", "statefulsets", "daemonsets":
            await self.api.delete(f"/apis/apps/v1/{scope}/{kind}", orphaning)

        async def is_empty():
            await self.api.delete(f"{self.path}/pods", at_once)
            return not await self.pods()

        await eventually(is_empty)
        ours = QUEUES, LEDGERS, POOLS, RESERVATIONS
        for path in "/api/v1/nodes", "/apis/storage.k8s.io/v1/csinodes", *ours:
            with suppress(ApiError):
                await self.api.delete(path)
        with suppress(ApiError):  # An older API server has no DRA.
            await self._remove_devices()

    async def claims(self):
        return (await self.get(f"{dra.API}/namespaces/{self.namespace}/resourceclaims"))["items"]

    async def _remove_devices(self):
        async def has_no_claims():
            await self.api.delete(f"{dra.API}/namespaces/{self.namespace}/resourceclaims")
            return not await self.claims()

        await eventually(has_no_claims)
        for path in dra.SLICES, dra.CLASSES:
            await self.api.delete(path)
