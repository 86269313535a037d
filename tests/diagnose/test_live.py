"""`why` and `doctor` against the real API server."""

import asyncio
import json
import os
import sys
from pathlib import Path

from aiohttp import web

from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import deployment, job, pod
from tests.support import cases
from tests.support.command import gpuyard
from tests.support.live import eventually, nodes, or_left_out
from tests.support.pages import answering, serving
from tests.support.people import Person
from tests.support.proxy import refusal
from tests.support.real_servers import find_prometheus, open_prometheus


async def ask(live, *arguments, kubeconfig=None):
    given = f"--kubeconfig={kubeconfig or live.sandbox.kubeconfig}", "--json"
    done = await asyncio.to_thread(gpuyard, *arguments, *given)
    assert done.stderr == ""
    return json.loads(done.stdout)


async def root_cause(live, name, **more):
    return (await ask(live, "why", name, "-n", live.namespace, **more))["findings"][0]


async def test_beside_kube_scheduler_live_and_from_what_kubectl_saved(
    live, kube_scheduler, tmp_path
):
    await live.sandbox.add_nodes(*nodes(2))
    kube_scheduler()
    await live.create(*(pod(f"half-{n}", 4, nodeName=f"n{n}") for n in range(2)))
    await live.create(job(pod("big", 8, schedulerName="default-scheduler")))
    await live.create(deployment(pod("chat", priorityClassName="absent"), 1))
    await live.until_waiting("big")
    await eventually(lambda: live.events("FailedCreate"))

    found = await root_cause(live, "job/big")
    assert found["code"] == "GpusScattered" and "Insufficient nvidia.com/gpu" in str(
        found["evidence"]
    )
    assert (await root_cause(live, "deployment/chat"))["code"] == "NoPriorityClass"

    kinds = "nodes,pods,jobs,deployments,replicasets,events"
    (dump := tmp_path / "dump.yaml").write_text(
        await live.sandbox.kubectl("get", kinds, "-n", live.namespace, "-o", "yaml")
    )
    saved = await ask(live, "doctor", "--from", dump)
    assert [each["code"] for each in saved["findings"]] == ["NoPriorityClass", "GpusScattered"]


async def test_a_tenant_learns_of_its_preemption_and_of_a_deadline_that_passed(live, tmp_path):
    ann, other = Person(live, "ann", tmp_path), await live.other_namespace("other")
    await ann.bind("edit")
    await other.add_queue("speech", guarantee={"gpu": 2})
    await live.start(*nodes(1, gpus=2))
    await live.create(job(pod("train")), pod("bare"))
    await live.until_running("", 2)
    await other.create(pod("secret", 2))
    await other.until_running("secret")
    await eventually(lambda: live.events("Reclaimed", kind="Job"))
    await eventually(lambda: live.events("Reclaimed", "bare"))

    for name in "job/train", "bare":
        told = " ".join((await ann.says("why", name)).split())
        assert told.startswith("warning Evicted") and "secret" not in told
        assert "goes to work of queue speech, which is inside its guarantee" in told

    await live.create(job(pod("late")))
    await eventually(lambda: live.events("FailedScheduling", "late"))
    deadline = {"spec": {"activeDeadlineSeconds": 1}}
    await live.api.patch(f"/apis/batch/v1/namespaces/{live.namespace}/jobs/late", deadline)
    await eventually(lambda: live.events("DeadlineExceeded"))
    assert "while it waited" in " ".join((await ann.says("why", "job/late")).split())


async def test_it_reads_logs_and_metrics_and_says_what_it_may_not(live, proxy):
    async def fake_kubelet(call):
        """The sandbox's kubelet serves no logs, and its API server proxies to no loopback pod."""
        if call.path.endswith("/log"):
            return web.Response(
                text="Error 802: system not yet initialized" if call.pod == "p" else ""
            )
        if call.path.endswith("/proxy/metrics"):
            page = cases.gpu("hot", gpu_util=99, gpu_temp=91).replace("team", live.namespace)
            return web.Response(text=page)
        return refusal(403) if call.path.endswith("/events") else None

    proxy.intercept, proxy.user = fake_kubelet, None
    await live.sandbox.add_nodes(SimulatedNode("n0"))
    await live.create(
        *(pod(it, nodeName="n0") for it in ("p", "hot")), pod("dcgm-exporter", 0, nodeName="n0")
    )
    await live.until_running("", 3)

    report = await ask(live, "why", "p", "-n", live.namespace, kubeconfig=proxy.kubeconfig)
    assert report["findings"][0]["code"] == "FabricManagerDown"
    assert report["unread"] == ["events (forbidden)"]
    report = await ask(live, "doctor", kubeconfig=proxy.kubeconfig)
    assert [each["code"] for each in report["findings"]] == ["ThermalThrottling"]
    writes = {call.path.rpartition("/")[2] for call in proxy.calls if call.method != "GET"}
    assert writes == {"selfsubjectaccessreviews"}


async def test_it_reads_dcgm_from_a_real_prometheus(live):
    await live.sandbox.add_nodes(SimulatedNode("n0"))
    await live.create(pod("hot", nodeName="n0"))
    await live.until_running("hot")
    page = cases.gpu("hot", gpu_util=99, gpu_temp=91).replace("team", live.namespace)
    async with (
        open_prometheus(or_left_out(find_prometheus)) as prometheus,
        serving(answering(text=page)) as port,
    ):
        prometheus.scrape({f"127.0.0.1:{port}": {"namespace": "gpu-operator", "pod": "exporter"}})

        async def causes():
            found = await ask(
                live, "why", "hot", "-n", live.namespace, "--prometheus", prometheus.url
            )
            return [each["code"] for each in found["findings"]]

        await eventually(causes, ["ThermalThrottling"])


async def test_it_is_a_plugin_of_kubectl(programs):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        programs["kubectl"], "gpuyard", "why", "--help", stdout=pipe, env={"PATH": path}
    )
    assert b"kubectl gpuyard why" in (await process.communicate())[0]
