"""The in-memory API server answers a script of requests as the real one does."""

import asyncio
import json
import random
from contextlib import AsyncExitStack
from functools import partial

from gpuyard.kube.api import dra
from gpuyard.kube.api.ledger import LEDGERS, ledger_manifest
from gpuyard.kube.api.resources.gpu_queue import QUEUES
from gpuyard.kube.client.rest import ApiError
from gpuyard.kube.client.tasks import in_background
from gpuyard.sandbox.kubelet import STOP_AFTER
from gpuyard.sandbox.manifests import claim_spec, deployment, pod, queue, resource_claim
from tests.simulation.api_server import ApiServer
from tests.simulation.network import Link, MemoryApi, Network
from tests.simulation.tenants import MemorySandbox
from tests.support.live import eventually, nodes

OTHER_UID = "00000000-0000-4000-8000-000000000000"
KEEP, KEEP_TOO = "example.com/keep", "example.com/keep-too"
WATCHES = {}, {"labelSelector": "team=a"}, {"fieldSelector": "spec.nodeName!="}


def gist(stored):
    """Return all that the controller reads of an object and the script may change."""
    about, spec, status = stored["metadata"], stored.get("spec", {}), stored.get("status", {})
    kept = "name", "labels", "finalizers", "deletionGracePeriodSeconds"
    return (
        {key: about.get(key) for key in kept},
        {key: it for key, it in about.get("annotations", {}).items() if "/" not in key},
        "deletionTimestamp" in about,
        [spec.get(key) for key in ("nodeName", "replicas", "holderIdentity", "weight")],
        [status.get(key) for key in ("phase", "nominatedNodeName", "reservedFor", "message")],
        bool(status.get("allocation")),
        sorted(
            (it["type"], it["status"], it.get("reason"))
            for it in status.get("conditions", ())
            if stored["kind"] == "Pod"
        ),
        [stored.get("memory"), stored.get("endpoints")],
    )


class Script:
    """Plays the requests, and notes each answer and what it left stored."""

    def __init__(self, api, namespace):
        self._api, self._namespace, self.notes, self._versions = api, namespace, [], {}
        self._pods = f"/api/v1/namespaces/{namespace}/pods"

    async def play(self):
        version = (await self._api.get(self._pods, dict))["metadata"]["resourceVersion"]
        params = {"watch": "true", "resourceVersion": version, "timeoutSeconds": 30}
        async with AsyncExitStack() as stack:
            opened = (self._api.stream(self._pods, params | each, 30) for each in WATCHES)
            watches = [await stack.enter_async_context(each) for each in opened]
            for part in self._patches, self._a_pods_life, self._claim, self._ours, self._others:
                await part()
            await self._api.post(self._pods, self._pod("last", nodeName="nowhere"))
            for lines in watches:
                async for event in (json.loads(line) async for line in lines):
                    if event["object"]["metadata"]["name"] == "last":
                        break
                    self.notes.append((event["type"], gist(event["object"])))
        return self.notes

    async def _ask(self, what, path, call):
        """Note a call's status, then the object at `path`, and whether its version has changed."""
        try:
            await call
            answer = "accepted"
        except ApiError as error:
            answer = error.status
        try:
            await eventually(partial(self._is_at_rest, path))
            stored = await self._api.get(path, dict)
        except ApiError as error:
            self.notes.append((what, answer, error.status))
            return None
        before, self._versions[path] = (
            self._versions.get(path),
            stored["metadata"]["resourceVersion"],
        )
        self.notes.append((what, answer, gist(stored), before != self._versions[path]))
        return stored

    async def _is_at_rest(self, path):
        """Return False while the kubelet has yet to report a pod as running."""
        stored = await self._api.get(path, dict)
        return "nodeName" not in stored.get("spec", {}) or stored["status"]["phase"] == "Running"

    def _patch(self, what, path, patch, kind="merge", part="", params=None):
        return self._ask(what, path, self._api.patch(path + part, patch, kind, params))

    def _post(self, what, path, body):
        return self._ask(what, path, self._api.post(path.rpartition("/")[0], body))

    def _pod(self, name, **spec):
        """No scheduler binds it, and its kubelet never ends it."""
        fields = {"labels": {"team": "a"}, "annotations": {STOP_AFTER: "never"}}
        return pod(name, schedulerName="nobody", **fields, **spec)

    async def _patches(self):
        path, api = f"{self._pods}/a", self._api
        await self._patch("patch what is missing", path, {})
        first = (await self._post("create", path, self._pod("a")))["metadata"]
        await self._post("create again", path, self._pod("a"))
        current = {"resourceVersion": first["resourceVersion"]}
        await self._patch("no change", path, {"metadata": {"labels": {"team": "a"}}})
        await self._patch(
            "leave a selector", path, {"metadata": current | {"labels": {"team": None}}}
        )
        await self._patch("conflict", path, {"metadata": current | {"labels": {"team": "b"}}})
        await self._patch("other uid", path, {"metadata": {"uid": OTHER_UID, "labels": {"a": "b"}}})
        await self._patch(
            "dry run", path, {"metadata": {"labels": {"a": "b"}}}, params={"dryRun": "All"}
        )
        await self._patch("enter a selector", path, {"metadata": {"labels": {"team": "a"}}})
        await self._patch("status by the main path", path, {"status": {"message": "no"}})
        await self._patch(
            "spec by the status path", path, {"spec": {"nodeName": "no"}}, part="/status"
        )
        for kind, reason in ("PodScheduled", "One"), ("Other", "Two"), ("PodScheduled", "Three"):
            conditions = [{"type": kind, "status": "False", "reason": reason}]
            status = {"status": {"conditions": conditions, "nominatedNodeName": reason.lower()}}
            await self._patch("merge conditions", path, status, "strategic", "/status")
        await self._patch("finalizer", path, {"metadata": {"finalizers": [KEEP]}}, "strategic")
        await self._patch("another", path, {"metadata": {"finalizers": [KEEP_TOO]}}, "strategic")
        off = {"metadata": {"$deleteFromPrimitiveList/finalizers": [KEEP_TOO]}}
        await self._patch("take one off", path, off, "strategic")
        await self._ask(
            "delete another", path, api.delete(path, {"preconditions": {"uid": OTHER_UID}})
        )
        await self._ask("delete", path, api.delete(path))
        binding = {"metadata": {"name": "a"}, "target": {"name": "nowhere"}}
        await self._ask("bind what is going", path, api.post(f"{path}/binding", binding))
        await self._patch("late finalizer", path, {"metadata": {"finalizers": [KEEP, KEEP_TOO]}})
        await self._patch("last finalizer", path, {"metadata": {"finalizers": None}})

    async def _a_pods_life(self):
        path, api = f"{self._pods}/b", self._api
        uid = (await self._post("create", path, self._pod("b")))["metadata"]["uid"]
        waits = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Waits"}]}
        status = {"status": waits | {"nominatedNodeName": "elsewhere"}}
        await self._patch("nominate", path, status, "strategic", "/status")
        for what, named, params in [
            ("bind another", OTHER_UID, None),
            ("bind in a dry run", uid, {"dryRun": "All"}),
            ("bind", uid, None),
            ("bind again", uid, None),
        ]:
            about = {"name": "b", "uid": named, "annotations": {"card": "0"}}
            binding = {"metadata": about, "target": {"kind": "Node", "name": "n0"}}
            await self._ask(what, path, api.post(f"{path}/binding", binding, params))
        for selector in *WATCHES, {"labelSelector": "team!=a"}, {"labelSelector": "team"}:
            listed = (await api.get(self._pods, dict, selector))["items"]
            self.notes.append((selector, [each["metadata"]["name"] for each in listed]))
        for what, options in [
            ("evict another", {"preconditions": {"uid": OTHER_UID}}),
            ("evict in a dry run", {"dryRun": ["All"]}),
            ("evict", {"preconditions": {"uid": uid}, "dryRun": []}),
            ("evict again", {}),
            ("cut its grace period", {"gracePeriodSeconds": 20}),
        ]:
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "b"}}
            call = api.post(f"{path}/eviction", eviction | {"deleteOptions": options})
            await self._ask(what, path, call)
        await self._ask("delete at once", path, api.delete(path, {"gracePeriodSeconds": 0}))

    async def _claim(self):
        path = dra.claim_path(f"{self._namespace}/c")
        await self._post("create a claim", path, resource_claim("c", claim_spec()))

        def allocation(device):
            result = {"request": "gpu", "driver": "gpu.nvidia.com", "pool": "n", "device": device}
            return {"allocation": {"devices": {"results": [result]}}}

        # The real claim controller would soon take back a reservation for a pod that is missing.
        user = {"apiGroup": "example.com", "resource": "users", "name": "u", "uid": OTHER_UID}
        for what, status in [
            ("reserve it unallocated", {"reservedFor": [user]}),
            ("allocate", allocation("gpu-0") | {"reservedFor": [user]}),
            ("allocate otherwise", allocation("gpu-1")),
            ("deallocate it reserved", {"allocation": None}),
            ("release", {"allocation": None, "reservedFor": []}),
        ]:
            await self._patch(what, path, {"status": status}, part="/status")

    async def _ours(self):
        path = f"{LEDGERS}/script"
        made = await self._post("create a ledger", path, ledger_manifest("script", {"a": 1}))
        version = made["metadata"]["resourceVersion"]
        if_unchanged = {"op": "replace", "path": "/metadata/resourceVersion", "value": version}
        for number in 2, 3:
            replacement = {"op": "add", "path": "/memory", "value": {"b": {"c": number}}}
            await self._patch("replace if unchanged", path, [if_unchanged, replacement], "json")
        await self._patch("merge", path, {"memory": {"b": {"c": None, "d": 4}}})
        await self._ask("delete a ledger", path, self._api.delete(path))
        path = f"{QUEUES}/script"
        await self._post(
            "create a queue", path, queue("script", weight=2) | {"status": {"message": "no"}}
        )
        status = [{"op": "add", "path": "/status", "value": {"observedGeneration": 1}}]
        await self._patch("write a status", path, status, "json", "/status")
        await self._patch("write it again", path, status, "json", "/status")

    async def _others(self):
        api, within = self._api, f"namespaces/{self._namespace}"
        path = f"/apis/coordination.k8s.io/v1/{within}/leases/l"
        about = (await self._post("create a lease", path, {"metadata": {"name": "l"}}))["metadata"]
        for holder in "first", "second":
            lease = {"metadata": about, "spec": {"holderIdentity": holder}}
            await self._ask("take a lease", path, api.put(path, lease))
        path = f"/apis/discovery.k8s.io/v1/{within}/endpointslices/s"
        for address in "a.example", "a.example", "b.example":
            applied = {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice"}
            applied |= {"metadata": {"name": "s"}, "addressType": "FQDN"}
            applied["endpoints"] = [{"addresses": [address], "conditions": {"ready": True}}]
            await self._patch("apply", path, applied, "apply", params={"fieldManager": "script"})
        path = f"/apis/apps/v1/{within}/deployments/d"
        paused = deployment(self._pod("d"), 0)
        paused["spec"]["paused"] = True
        await api.post(path.rpartition("/")[0], paused)
        await api.patch(f"{path}/scale", {"spec": {"replicas": 2}})
        self.notes.append((await api.get(path, dict))["spec"]["replicas"])
        await self._ask(
            "a kind that is not installed", "/apis/none.example/v1/things", asyncio.sleep(0)
        )


async def test_it_answers_as_the_real_one(live):
    chance = random.Random(0)
    in_memory = MemoryApi(Link(Network(ApiServer(chance), chance), "test"))
    sandbox = MemorySandbox(in_memory)
    async with in_background(tasks := asyncio.TaskGroup()):
        tasks.create_task(sandbox.kubelet.run())
        for each in live.sandbox, sandbox:
            await each.add_nodes(*nodes(1))
        real, ours = [await Script(api, live.namespace).play() for api in (live.api, in_memory)]
    for expected, found in zip(real, ours, strict=True):
        assert found == expected
    assert {404, 409, 422, "accepted"} <= {
        it[1] for it in real if isinstance(it, tuple) and len(it) > 2
    }
