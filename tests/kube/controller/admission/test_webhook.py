"""The webhook and the admission policy, as the real API server calls them."""

import asyncio
import json
from contextlib import suppress

import aiohttp
import pytest

from gpuyard.errors import GpuyardError
from gpuyard.kube.api.resources.inference_scaler import TargetReference
from gpuyard.kube.api.scope import OPT_IN, Scope, WebhookOptions
from gpuyard.kube.client.credentials import load_credentials
from gpuyard.kube.client.rest import Api, ApiError
from gpuyard.kube.controller.admission.enforcement import enforce_policy, withdraw_policy
from gpuyard.kube.controller.admission.registration import CONFIGURATIONS
from gpuyard.kube.executors.scaling.target_reader import read_target
from gpuyard.kube.translate import cards
from gpuyard.kube.translate.runtime_classes import RUNTIME_CLASSES
from gpuyard.model.queue_tree import QueueTree
from gpuyard.model.queues import Queue
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import claiming, container, deployment, job, pod, scaler, sharer
from gpuyard.sandbox.processes import free_ports
from tests.support import account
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
    live.kill_processes()  # Or a controller would try to register its webhook again.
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

    async def is_routed():
        with suppress(ApiError):  # The policy refuses it until the webhook is registered.
            return await scheduler_of(live, plain()) == "gpuyard"

    await eventually(is_routed)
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
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "made-up", "uid": "1"}
    (daemon := plain(gpus=0))["metadata"]["ownerReferences"] = [owner | {"controller": True}]
    assert (await admitted(live, daemon))["containers"][0]["env"] == HIDDEN
    launcher = plain(
        gpus=0, schedulerName="volcano", annotations={"scheduling.k8s.io/group-name": "g"}
    )
    assert await scheduler_of(live, launcher) == "gpuyard"
    assert await scheduler_of(await live.other_namespace("out"), plain()) == DEFAULT


@pytest.fixture
async def operator_with_cdi(live):
    """The RuntimeClasses of a GPU Operator that was installed with its defaults."""
    names = "nvidia", "nvidia-cdi", "nvidia-legacy"
    for name in names:
        await live.api.post(RUNTIME_CLASSES, {"metadata": {"name": name}, "handler": name})
    yield
    for name in names:
        await live.api.delete(f"{RUNTIME_CLASSES}/{name}")
    await live.api.delete(f"/api/v1/namespaces/{cards.NAMESPACE}/pods", {"gracePeriodSeconds": 0})


async def test_a_fraction_gets_its_card_where_the_gpu_operator_uses_cdi(live, operator_with_cdi):
    outside = await live.other_namespace("outside")
    await start(live, *nodes(1))
    half = plain("half", gpus=0, keys={"gpu-fraction": "0.5"})
    await live.create(half)
    await outside.create(sharer("by-hand", {"gpu-fraction": "0.5"}))
    await live.until_running("half")
    await outside.until_waiting("by-hand", "FractionNotWired", "runtimeClassName: nvidia")

    stored = await live.get(path := f"{live.path}/pods/half")
    assert stored["spec"].pop("runtimeClassName") == "nvidia"
    assert json.loads(await live.api.put(path, stored))["spec"]["runtimeClassName"] == "nvidia"
    assert not await live.events("GpuLost")
    assert "runtimeClassName" not in await admitted(live, plain())


def asking(name, resource, **fields):
    main = container() | {"resources": {"limits": {resource: "1"}}}
    return plain(name, containers=[main], **fields)


async def test_default_scheduler_is_no_way_round_a_limit_on_an_extended_resource(
    live, kube_scheduler
):
    other, amd = await live.other_namespace("other"), "amd.com/gpu"
    await other.api.patch(other.path, {"metadata": {"labels": {OPT_IN: "true"}}})
    await live.add_queue("department", namespaces=[], limit={amd: 1, "cpu": 50})
    await live.add_queue("team", parent="department", limit={"example.com/fpga": 1})
    await other.add_queue("unlimited")
    await start(live, SimulatedNode("only", gpus=0, allocatable={amd: "8"}))
    kube_scheduler()
    await live.create(asking("first", amd), asking("second", amd))
    await live.until_running("first")
    await live.until_waiting("second", "QueueLimit", "department")

    assert await scheduler_of(live, asking("p", "example.com/fpga")) == "gpuyard"
    in_init = plain(gpus=0, initContainers=[asking("p", amd)["spec"]["containers"][0]])
    in_init["spec"]["initContainers"][0]["name"] = "init"
    assert await scheduler_of(live, in_init) == "gpuyard"
    assert "podFailurePolicy" in await admitted(live, job(asking("p", amd), podFailurePolicy=None))
    for resource in "example.com/unlimited", "cpu":
        assert await scheduler_of(live, asking("p", resource)) == DEFAULT
    assert await scheduler_of(other, asking("p", amd)) == DEFAULT
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "made-up"}
    (daemon := asking("p", amd))["metadata"]["ownerReferences"] = [owner | {"controller": True}]
    assert await scheduler_of(live, daemon) == "gpuyard"


async def test_a_scaler_predicts_that_replicas_with_a_limited_resource_come_to_us(live):
    await live.create(deployment(asking("chat", "amd.com/gpu"), 0))
    reference, scope = (
        TargetReference(kind="Deployment", name="chat"),
        Scope(webhook=WebhookOptions()),
    )
    for limit, is_routed in ({"amd.com/gpu": 1}, True), ({}, False):
        tree = QueueTree([Queue(name="team", namespaces=(live.namespace,), limit=limit)])
        target = await read_target(live.api, reference, live.namespace, scope, tree)
        assert (target.templates[0].spec.scheduler_name == "gpuyard") == is_routed


async def test_fractions_are_wired_in_any_schedulers_keys(live, cards_cleared):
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


async def test_a_misspelt_key_gets_a_warning_at_once_and_an_event(live):
    await start(live, *nodes(1))
    misspelt, meant = pod("typo", keys={"gangsize": "4"}), "Did you mean gpuyard.io/gang-size"
    create = "create", "-n", live.namespace, "-f-", "--dry-run=server", "--warnings-as-errors"
    with pytest.raises(GpuyardError, match=meant):
        await live.sandbox.kubectl(*create, given=json.dumps(deployment(misspelt, 1)))
    await live.sandbox.kubectl(*create, given=json.dumps(job(pod("p", keys={"gang-size": "1"}))))
    await live.create(job(misspelt))
    await eventually(lambda: live.events("UnknownKey"))
    assert meant in (await live.events("UnknownKey"))[0]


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
    too_late = {"rules": [on_exit, own | {"action": "Ignore"}]}
    assert await actions(plain(), too_late) == ["Ignore", "FailJob", "Ignore"]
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
    in_a_rack = {"kueue.x-k8s.io/podset-required-topology": "rack"}
    kais_share = {"nvidia.com/container.main.gpu-memory.request": "4Gi"}
    for said in in_a_rack, kais_share:
        assert await scheduler_of(live, plain(gpus=0, annotations=said)) == "gpuyard"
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


@pytest.fixture
async def printed_policy(live):
    printed = gpuyard("policy", "--scheduler-name=volcano").stdout
    yield printed
    await live.sandbox.kubectl("delete", "--ignore-not-found", "-f", "-", given=printed)
    await eventually(lambda: is_refused(live, pod("p", nodeName="somewhere")), None)


@pytest.fixture
async def policy_in_force(live, printed_policy):
    await live.sandbox.kubectl("apply", "-f", "-", given=printed_policy)
    await eventually(lambda: is_refused(live, plain()))


@pytest.fixture
async def tenant(live):
    """Return a client that has every right in the namespace, and none outside it."""
    role = "role", "tenant", "--verb=*", "--resource=*"
    binding = "rolebinding", "tenant", "--role=tenant", f"--serviceaccount={live.namespace}:default"
    for each in role, binding:
        await live.sandbox.kubectl("create", *each, "-n", live.namespace)
    kubeconfig = await account.kubeconfig_of(live.sandbox, live.namespace, "default")
    async with Api(load_credentials(kubeconfig)) as api:
        yield api


async def test_policy_refuses_what_would_get_past_us(live, policy_in_force):
    assert "set schedulerName: gpuyard" in await is_refused(live, plain())
    assert await is_refused(live, pod("p", nodeName="somewhere"))
    assert await is_refused(live, plain(gpus=0, initContainers=[container("init", gpus=1)]))
    assert "nodeName" in await is_refused(live, asking("p", "amd.com/gpu", nodeName="somewhere"))
    assert not await is_refused(live, plain(gpus=0, nodeName="somewhere"))
    assert await is_refused(live, claiming("p", "one", schedulerName="default-scheduler"))
    assert await is_refused(live, claiming("p", "one", nodeName="somewhere"))
    assert not await is_refused(live, claiming("p", "one"))
    for greedy in SEES_ALL, SEES_ALL | container(gpus=1):
        assert "may not set" in await is_refused(live, pod("p", containers=[greedy]))
    for fine in pod("p"), plain(schedulerName="volcano"), plain(gpus=0), sharer("p", {}):
        assert not await is_refused(live, fine)
    assert not await is_refused(await live.other_namespace("out"), plain())


async def test_tenant_can_neither_bind_its_pod_nor_give_it_a_card(live, policy_in_force, tenant):
    await tenant.post(f"{live.path}/pods", sharer("half", {"gpu-fraction": "0.5"}))
    path, card = f"{live.path}/pods/half", {cards.GPU_UUID: "all"}
    by_nri = {"nvidia.cdi.k8s.io/container.main": "nvidia.com/gpu=all"}
    binding = {"metadata": {"name": "half"}, "target": {"name": "n0"}}
    debugger = {"spec": {"ephemeralContainers": [{"name": "debug", "image": "any"}]}}
    greedy = {
        "spec": {
            "ephemeralContainers": [{"name": "greedy", "image": "any", "env": SEES_ALL["env"]}]
        }
    }
    for call, *arguments in [
        (tenant.post, f"{path}/binding", binding),
        (tenant.post, f"{live.path}/bindings", binding),
        (tenant.post, f"{live.path}/pods", pod("p", annotations=card)),
        (tenant.patch, path, {"metadata": {"annotations": card}}),
        (tenant.patch, f"{path}/status", {"metadata": {"annotations": card}}),
        (tenant.post, f"{live.path}/pods", pod("p", annotations=by_nri)),
        (tenant.patch, path, {"metadata": {"annotations": by_nri}}),
        (tenant.patch, f"{path}/ephemeralcontainers", greedy),
    ]:
        with pytest.raises(ApiError, match=r"gpuyard-no-bypass.*denied request: (Only|gpuyard|A )"):
            await call(*arguments)
    await tenant.patch(f"{path}/ephemeralcontainers", debugger)
    await tenant.patch(path, {"metadata": {"labels": {"a": "b"}}})


async def test_tenant_cannot_edit_the_share_of_a_bound_pod(
    live, policy_in_force, tenant, cards_cleared
):
    await start(live, *nodes(1))
    await live.create(sharer("half", {"gpu-fraction": "0.5"}))
    await live.until_running("half")
    path = f"{live.path}/pods/half"
    for edit in *({key: None} for key in cards.GIVEN[:3]), {cards.GIVEN[3]: "1Mi"}:
        with pytest.raises(ApiError, match="keeps the card"):
            await tenant.patch(path, {"metadata": {"annotations": edit}})
    await tenant.patch(path, {"metadata": {"annotations": {"a": "b"}}})


async def test_schedulers_bind_as_ever_under_the_policy(
    live, policy_in_force, kube_scheduler, cards_cleared
):
    await start(live, *nodes(1))
    kube_scheduler()
    greedy = plain("greedy", containers=[SEES_ALL | container(gpus=1)])
    for _ in range(2):
        await live.sandbox.kubectl(
            "apply", "-n", live.namespace, "-f", "-", given=json.dumps(greedy)
        )
    await live.create(plain("web", gpus=0), sharer("half", {"gpu-fraction": "0.5"}))
    await live.until_running("", 3)
    assert "env" not in (await live.get(f"{live.path}/pods/greedy"))["spec"]["containers"][0]


async def test_leave_hands_pods_over_with_the_policy_in_force(live, policy_in_force):
    await live.create(pod("bare"))
    arguments = "leave", "-n", live.namespace, "--kubeconfig", live.sandbox.kubeconfig
    assert (await asyncio.to_thread(gpuyard, *arguments)).returncode == 0
    assert [each.spec.scheduler_name for each in await live.pods()] == [DEFAULT]


async def test_without_the_chart_the_policy_comes_with_the_webhook(live, printed_policy):
    address = f"--webhook=127.0.0.1:{free_ports(1)[0]}"
    controller = await live.start(flags=[address], kubeconfig=live.sandbox.kubeconfig)
    await eventually(lambda: is_refused(live, pod("p", nodeName="somewhere")))
    controller.kill()
    flags = [f"--webhook=127.0.0.1:{free_ports(1)[0]}", "--no-admission-policy"]
    await live.start(flags=flags, kubeconfig=live.sandbox.kubeconfig)
    await eventually(lambda: is_refused(live, pod("p", nodeName="somewhere")), None)


async def test_an_administrators_policy_is_not_withdrawn(live, policy_in_force):
    await withdraw_policy(live.api)
    kinds = "validatingadmissionpolicy,validatingadmissionpolicybinding"
    assert (await live.sandbox.kubectl("get", kinds)).count("gpuyard-no-bypass") >= 2


async def test_under_the_chart_the_policy_is_left_to_helm(live, printed_policy):
    helms = {"metadata": {"labels": {"app.kubernetes.io/managed-by": "Helm"}}}
    await live.api.patch(f"{CONFIGURATIONS}/gpuyard", helms)
    await enforce_policy(live.api, ["gpuyard"])
    with pytest.raises(GpuyardError, match="not found"):
        await live.sandbox.kubectl("get", "validatingadmissionpolicy", "gpuyard-no-bypass")
