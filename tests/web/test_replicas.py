"""What a standby answers, to whom, and what a controller says while its API server hangs."""

import asyncio
import json
import ssl
import time

import aiohttp
import pytest

from gpuyard.errors import GpuyardError
from gpuyard.kube.api.queries import ask
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import pod
from gpuyard.sandbox.processes import free_ports
from tests.support import account
from tests.support.live import eventually
from tests.support.pages import fetch, get_json
from tests.support.people import Person


async def editors_token(live):
    binding = {
        "metadata": {"name": "editor"},
        "roleRef": {"kind": "ClusterRole", "name": "edit"},
        "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": live.namespace}],
    }
    path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{live.namespace}/rolebindings"
    await live.api.post(path, binding)
    return await account.token_of(live.sandbox, live.namespace, "default")


async def test_a_standby_gives_the_leaders_answer_and_a_tenant_only_its_own_names(live, tmp_path):
    other, token = await live.other_namespace("secret"), await editors_token(live)
    authority, (port,) = live.sandbox.control_plane.authority, free_ports(1)
    authority.issue_into(tmp_path, "dashboard")
    await live.start(SimulatedNode("n0"))
    leader = live.sandbox.controller_address
    await live.start(flags=[f"--tls-listen=127.0.0.1:{port}", f"--tls-dir={tmp_path}"])
    standby = live.sandbox.controller_address
    await other.create(pod("secret-runs", gpus=4), pod("secret-waits", gpus=9))
    await live.create(pod("runs", gpus=2), pod("waits", gpus=9))
    for team in live, other:
        await eventually(team.running, 1)

    async def in_brief(address):
        found = await get_json(f"{address}/api/summary")
        return found["standby"], found["gpus"], len(found["decisions"] or ()), found["waitingPods"]

    for address in leader, standby:
        await eventually(lambda: in_brief(address), (False, {"total": 8, "inUse": 6}, 2, 2))  # noqa: B023
    assert await fetch(f"{standby}/api/map") == await fetch(f"{leader}/api/map")
    assert (await fetch(f"{standby}/api/nodes/absent"))[0] == 404

    tls = ssl.create_default_context(cafile=authority.certificate)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    async with aiohttp.ClientSession(f"https://127.0.0.1:{port}") as session:

        async def over_tls(path, **headers):
            async with session.get(path, headers=headers, ssl=tls) as response:
                return response.status, await response.text()

        assert [(await over_tls(it))[0] for it in ("/", "/api/summary")] == [200, 401]
        theirs = f"/api/workload?namespace={other.namespace}&name=secret-runs"
        for path in theirs, f"/api/queue?name=namespace/{other.namespace}":
            assert (await fetch(standby + path))[0] == 200
            assert (await over_tls(path, Authorization=f"Bearer {token}"))[0] == 404
        for path in "/api/map", "/api/nodes/n0", "/api/workloads", "/api/colours", "/api/summary":
            assert "secret" in (await fetch(standby + path))[1]
            status, text = await over_tls(path, Authorization=f"Bearer {token}")
            assert status == 200 and live.namespace in text and "secret" not in text
    found = json.loads(text)
    assert ([it["name"] for it in found["waiting"]], found["waitingOmitted"]) == (["waits"], 1)
    assert sorted(each["inUse"] for each in found["queues"]) == [2, 4]

    person = await Person(live, "ann", tmp_path).bind("edit")
    shown = await person.says("status")
    assert "6 of 8 GPUs" in shown and f"{live.namespace}/waits" in shown and "secret" not in shown
    with pytest.raises(GpuyardError, match="only a GpuClusterQuery"):
        await ask(live.api, live.namespace, "page", dict, path="/api/summary")
    for path in "/metrics", "/api/why", "/api/map HTTP/1.0":
        with pytest.raises(GpuyardError, match="not a path"):
            await ask(live.api, None, "page", dict, path=path)


async def test_the_data_ages_while_a_watch_or_the_api_server_hangs(live, proxy):
    await live.start(SimulatedNode("n0"), kubeconfig=proxy.kubeconfig)
    url, answering = f"{live.sandbox.controller_address}/api/summary", asyncio.Event()

    async def until_as_of(moment):
        async def has_passed():
            return (await get_json(url))["asOf"] > moment

        await eventually(has_passed)

    async def stays_before(moment):
        async def is_later():
            found = await get_json(url)
            assert found["asOf"] < moment and not found["standby"]
            return found["now"] > moment + 1.5

        await eventually(is_later)

    async def hang(_):
        await answering.wait()

    assert not [it for it in proxy.calls if it.query.get("allowWatchBookmarks") == "false"]
    await until_as_of(time.time())
    with proxy.lagging("pods"):
        await live.create(pod("unseen"))
        await stays_before(time.time() + 1.1)  # A check that is under way may still pass.
    await until_as_of(time.time())
    proxy.intercept = hang
    await stays_before(time.time() + 1.1)
    answering.set()
