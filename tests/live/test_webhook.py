"""The webhook and the admission policy, as the real API server calls them."""

import json

import aiohttp
import pytest

from gpuyard.kube.admission.registration import CONFIGURATIONS
from gpuyard.kube.client.api import ApiError
from gpuyard.kube.hardware import cards
from gpuyard.kube.remit import OPT_IN
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import container, deployment, job, pod, scaler, sharer
from gpuyard.sandbox.processes import free_ports
from tests.support.command import gpuyard
from tests.support.live import FAST, eventually, nodes
from tests.support.operators import example, make

DEFAULT, QUEUED = "default-scheduler", {"kueue.x-k8s.io/queue-name": "local"}
HIDDEN = [{"name": cards.VISIBLE_DEVICES, "value": "void"}]
SEES_ALL = container() | {"env": [{"name": cards.VISIBLE_DEVICES, "value": "all"}]}


@pytest.fixture(autouse=True)
async def opted_in(live):
    await live.api.patch(live.path, {"metadata": {"labels": {OPT_IN: "true"}}})
    await live.api.post(CONFIGURATIONS, {"metadata": {"name": "gpuyard"}})  # As the chart does.
    yield
    for controller in live.controllers:
        controller.kill()
    await live.api.delete(f"{CONFIGURATIONS}/gpuyard")


def plain(name="p", **fields):
    return pod(name, **{"schedulerName": DEFAULT} | fields)


async def admitted(live, manifest):
    root = live.path if manifest["kind"] == "Pod" else f"/apis/batch/v1/namespaces/{live.namespace}"
    path = f"{root}/{manifest['kind'].lower()}s"
    return json.loads(await live.api.post(path, manifest, {"dryRun": "All"}))["spec"]


async def scheduler_of(live, manifest):
    return (await admitted(live, manifest))["schedulerName"]


async def is_refused(live, manifest):
    try:
        await admitted(live, manifest)
    except ApiError as error:
        assert "gpuyard-no-bypass" in error.message
        return error.message
    return None


async def start(live, *machines, flags=()):
    address = f"--webhook=127.0.0.1:{free_ports(1)[0]}"
    controller = await live.start(*machines, flags=[address, *flags])
    await eventually(lambda: scheduler_of(live, plain()), "gpuyard")
    return controller


async def test_gpu_pods_come_to_us_and_the_others_see_no_gpu(live):
    await start(live, *nodes(1))
    await live.create(plain("gpu", containers=[container(gpus=1), container("sidecar")]))
    await live.until_bound("gpu")

    main, sidecar = (await live.get(f"{live.path}/pods/gpu"))["spec"]["containers"]
    assert "env" not in main and sidecar["env"] == HIDDEN
    spec = await admitted(live, plain(containers=[SEES_ALL]))
    assert spec["schedulerName"] == DEFAULT and spec["containers"][0]["env"] == HIDDEN
    assert "affinity" not in spec
    launcher = plain(
        gpus=0, schedulerName="volcano", annotations={"scheduling.k8s.io/group-name": "g"}
    )
    assert await scheduler_of(live, launcher) == "gpuyard"
    assert await scheduler_of(await live.other_namespace("out"), plain()) == DEFAULT


async def test_fractions_are_wired_in_anybodys_words(live, cards_cleared):
    await start(live, SimulatedNode("only", gpus=1))
    vgpu = {"volcano.sh/vgpu-number": "1", "volcano.sh/vgpu-memory-percentage": "25"}
    owned = deployment(plain("owned", gpus=0), 1)
    owned["metadata"]["annotations"] = {"gpuyard.io/gpu-fraction": "0.25"}
    await live.create(
        plain("ours", gpus=0, keys={"gpu-fraction": "0.25"}),
        plain("kai", gpus=0, annotations={"gpu-fraction": "0.25"}),
        plain("volcano", containers=[container() | {"resources": {"limits": vgpu}}]),
        owned,
    )
    await live.until_running("", 4)
    assert all(cards.is_wired(each.spec.containers[0]) for each in await live.pods())
    await live.create(plain("fifth", gpus=0, keys={"gpu-fraction": "0.01"}))
    await live.until_waiting("fifth", "NoRoom")


async def test_a_caller_learns_nothing_of_an_owner_whose_uid_it_does_not_know(live):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    await live.start(flags=[f"--webhook={address}"])
    theirs = deployment(plain("theirs", gpus=0), 0)
    theirs["metadata"]["annotations"] = {"gpuyard.io/gpu-fraction": "0.25"}
    path = f"/apis/apps/v1/namespaces/{live.namespace}/deployments"
    uid = json.loads(await live.api.post(path, theirs))["metadata"]["uid"]

    async def answer(name, uid, namespace=live.namespace):
        owner = {"apiVersion": "apps/v1", "kind": "Deployment", "name": name, "uid": uid}
        (asked := plain(gpus=0))["metadata"]["ownerReferences"] = [owner | {"controller": True}]
        review = {"request": {"uid": "1", "namespace": namespace, "object": asked}}
        async with (
            aiohttp.ClientSession() as session,
            session.post(f"https://{address}/admit", json=review, ssl=False) as response,
        ):
            return await response.json() if response.ok else response.status

    nothing = await answer("absent", "guessed")
    assert await answer("theirs", uid) != nothing
    assert await answer("theirs", "guessed") == await answer("theirs", uid, "default") == nothing
    assert await answer("theirs", uid, f"default/../{live.namespace}") == 400


async def test_job_is_spared_its_retries_where_kubernetes_allows(live):
    await start(live)
    on_exit = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}}

    async def actions(template, policy=None):
        spec = await admitted(live, job(template, podFailurePolicy=policy))
        return [rule["action"] for rule in spec.get("podFailurePolicy", {}).get("rules", [])]

    assert await actions(plain()) == ["Ignore"]
    assert await actions(plain(), {"rules": [on_exit]}) == ["Ignore", "FailJob"]
    own = {"action": "Count", "onPodConditions": [{"type": "DisruptionTarget"}]}
    assert await actions(plain(), {"rules": [own]}) == ["Count"]
    assert await actions(plain(restartPolicy="OnFailure")) == await actions(plain(gpus=0)) == []
    suspended = job(plain(), suspend=True)
    suspended["metadata"]["labels"] = QUEUED
    assert (await admitted(live, suspended))["suspend"]


async def test_options_stand_in_for_kueue_and_sort_pods_by_node(live):
    taint = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
    flags = ["--stand-in-for-kueue", "--tolerate-gpu-taint", "--keep-gpu-nodes-clear"]
    await start(live, *nodes(1, taints=[taint]), flags=flags)
    queued, (torch,) = job(plain("job"), 2, suspend=True), example("pytorchjob")
    queued["metadata"]["labels"] = torch["metadata"]["labels"] = QUEUED
    torch["spec"]["runPolicy"] = {"suspend": True}
    await live.create(
        queued, plain("gated", schedulingGates=[{"name": "kueue.x-k8s.io/admission"}])
    )
    assert (await make(live, torch))["spec"]["runPolicy"] == {"suspend": False}
    await live.until_bound("", 6)

    assert (await admitted(live, job(plain(), suspend=True)))["suspend"]
    await live.create(pod("web", gpus=0))
    await live.until_waiting("web", saying="nvidia.com/gpu.present")


async def test_manifest_can_be_applied_again_and_a_launcher_follows_its_gang(live):
    taint = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
    flags = ["--stand-in-for-kueue", "--tolerate-gpu-taint"]
    await start(live, *nodes(1, taints=[taint]), flags=flags)
    on_exit = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}}
    queued = job(plain("job"), suspend=True, podFailurePolicy={"rules": [on_exit]})
    queued["metadata"]["labels"] = QUEUED
    together = {"keys": {"gang": "g", "gang-size": "2"}, "schedulerName": "kai-scheduler"}
    items = [queued, plain("worker", **together), plain("lead", containers=[SEES_ALL], **together)]
    for _ in range(2):
        given = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        await live.sandbox.kubectl("apply", "-n", live.namespace, "-f", "-", given=given)
        await live.until_running("", 3)
    stored = await live.get(f"/apis/batch/v1/namespaces/{live.namespace}/jobs/job")
    assert not stored["spec"]["suspend"]


async def test_scaler_knows_that_its_replicas_will_come_to_us(live):
    await start(live, SimulatedNode("only", gpus=1), flags=FAST)
    await live.create(pod("sweep", keys={"preemptible": "true"}))
    await live.until_running("sweep")
    slo = {"slo": {"latency": "1s"}, "maxReplicas": 2}
    await live.create(deployment(plain("chat"), 0), scaler("chat", **slo))
    await live.until_bound("chat")


async def test_pods_are_admitted_while_we_are_down_and_our_successor_takes_over(live):
    (await start(live)).kill()
    assert await scheduler_of(live, plain()) == DEFAULT
    await start(live)


async def test_policy_refuses_what_would_get_past_us(live):
    printed = gpuyard("policy", "--scheduler-name=volcano").stdout
    await live.sandbox.kubectl("apply", "-f", "-", given=printed)
    try:
        refused = await eventually(lambda: is_refused(live, plain()))
        assert "set schedulerName: gpuyard" in refused
        assert await is_refused(live, pod("p", nodeName="somewhere"))
        assert await is_refused(live, plain(gpus=0, initContainers=[container("init", gpus=1)]))
        assert "may not set" in await is_refused(live, pod("p", containers=[SEES_ALL]))
        for fine in pod("p"), plain(schedulerName="volcano"), plain(gpus=0), sharer("p", {}):
            assert not await is_refused(live, fine)
        assert not await is_refused(await live.other_namespace("out"), plain())
    finally:
        await live.sandbox.kubectl("delete", "-f", "-", given=printed)
