import asyncio

import pytest

from gpuyard.kube.pauses import set_paused
from gpuyard.kube.remit import OPT_IN
from gpuyard.kube.translate import CLOSED, QUARANTINE
from gpuyard.model.brakes import Brake
from gpuyard.sandbox.manifests import deployment, job, pod, scaler, sharer
from tests.support.command import gpuyard
from tests.support.live import eventually, nodes


@pytest.fixture
async def command(live):
    async def run(*arguments):
        given = *arguments, "--kubeconfig", live.sandbox.kubeconfig
        return await asyncio.to_thread(gpuyard, *given)

    yield run
    await set_paused(live.api, Brake, False)


async def schedulers(live):
    pods = await live.pods()
    return sorted((it.metadata.name.partition("-")[0], it.spec.scheduler_name) for it in pods)


async def test_a_pause_stops_evictions_outlives_a_restart_and_shows_in_status(live, command):
    first = await live.start(*nodes(1))
    await live.create(pod("low", gpus=8, keys={"preemptible": "true"}))
    await live.until_running("low")
    assert "Paused: evictions, nodes." in (await command("pause", "nodes", "Evictions")).stdout
    other = await live.other_namespace("owner")
    await other.add_queue("owner", guarantee={"gpu": 8})
    await other.create(pod("claim", gpus=8), pod("plain", gpus=0))
    await other.until_waiting("claim", saying="evictions are paused")
    await other.until_running("plain")

    first.kill()
    await live.start()
    assert "Paused: evictions, nodes." in (await command("status")).stdout
    assert await live.running("low") == 1
    assert "Paused: nodes." in (await command("resume", "evictions")).stdout
    await other.until_running("claim")


def test_an_unknown_brake_is_refused_with_the_known_ones():
    refused = gpuyard("pause", "binding")
    assert refused.returncode == 2 and "quarantine" in refused.stderr


async def test_leave_strands_no_pod_and_lists_what_is_left(live, command, kube_scheduler):
    await live.sandbox.add_nodes(*nodes(2))
    await live.api.patch(live.path, {"metadata": {"labels": {OPT_IN: "true"}}})
    taints = [{"key": key, "effect": "PreferNoSchedule"} for key in ("gpuyard.io/a", "theirs")]
    marks = {"annotations": {CLOSED: "true", QUARANTINE: "{}"}}
    closed = {"metadata": marks, "spec": {"unschedulable": True, "taints": taints}}
    await live.api.patch("/api/v1/nodes/n0", closed)
    await live.api.patch("/api/v1/nodes/n1", {"spec": {"unschedulable": True}})
    await live.create(
        pod("bare"),
        pod("running", nodeName="n1"),
        sharer("half", {"gpu-fraction": "0.5"}),
        job(pod("sweep"), 2, backoffLimit=0),
        deployment(pod("web"), 2),
        deployment(pod("asleep"), 0),
        deployment(pod("halted"), 0),
        scaler("asleep", minReplicas=0, maxReplicas=2, slo={"ttft": "1s"}),
        scaler("halted", maxReplicas=2, slo={"ttft": "1s"}),
    )
    names = ["bare", "half", "running", "sweep", "sweep", "web", "web"]
    await eventually(lambda: schedulers(live), before := [(it, "gpuyard") for it in names])
    planned = (await command("leave", "--dry-run")).stdout
    assert "Would: Wake Deployment" in planned and await schedulers(live) == before

    left = await command("leave")
    assert left.returncode == 0, left.stdout
    kube_scheduler()
    await live.until_running("", 7)
    assert [name for name, by in await schedulers(live) if by == "gpuyard"] == ["half", "running"]
    sweep = await live.get(f"/apis/batch/v1/namespaces/{live.namespace}/jobs/sweep")
    assert not sweep["status"].get("failed")
    ours, theirs = [await live.get(f"/api/v1/nodes/n{number}") for number in range(2)]
    assert ours["spec"]["taints"] == taints[1:] and theirs["spec"]["unschedulable"]
    assert OPT_IN not in (await live.get(live.path))["metadata"]["labels"]
    undecided = left.stdout.partition("For you to decide:")[2]
    for said in "/half.", "/web says", "/sweep says", "Node n0 is faulty":
        assert said in undecided


async def test_leaving_one_namespace_touches_no_other(live, command):
    other = await live.other_namespace("other")
    await other.create(pod("stays"))
    held = pod("held")
    held["metadata"]["finalizers"] = ["example.com/hold"]
    await live.create(pod("goes"), held, scaler("chat", maxReplicas=2, slo={"ttft": "1s"}))
    left = await command("leave", "-n", live.namespace)
    await live.api.patch(f"{live.path}/pods/held", {"metadata": {"finalizers": None}})
    assert left.returncode == 1 and "its finalizer example.com/hold" in left.stdout
    assert await schedulers(live) == [("goes", "default-scheduler"), ("held", "gpuyard")]
    assert await schedulers(other) == [("stays", "gpuyard")]
    assert (await live.get(f"{live.scalers}/chat"))["spec"]["mode"] == "Recommend"
    assert "Paused" not in (await command("status")).stdout
