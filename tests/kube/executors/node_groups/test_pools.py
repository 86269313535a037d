"""GpuPools on the real API server, with fakes of Cluster API and Karpenter."""

import asyncio
from pathlib import Path

import pytest

from gpuyard.errors import GpuyardError
from gpuyard.kube.api.events import timestamp
from gpuyard.kube.api.pauses import set_paused
from gpuyard.kube.api.resources.gpu_pool import POOLS
from gpuyard.kube.api.well_known import CORDONED, DO_NOT_DISRUPT, PLACEHOLDER, SAFE_TO_EVICT
from gpuyard.model.pause import Pause
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import (
    claim_spec,
    claim_template,
    claiming,
    container,
    deployment,
    pod,
    pool,
    scaler,
)
from gpuyard.sandbox.model_server import SERVE
from gpuyard.uninstall.manual_steps import manual_steps
from gpuyard.uninstall.steps import UninstallScope
from tests.support import clouds
from tests.support.command import gpuyard
from tests.support.live import FAST, eventually, gang, nodes
from tests.support.pool_status import group, status_of, until_figures
from tests.support.proxy import LOSE_REPLY, refusal

EXAMPLE = Path(__file__).parents[4] / "examples" / "pools" / "burst.yaml"

# As the first release with pools stores it. Every later one must read it whole.
STORED = {
    "name": "a",
    "startSeconds": 240,
    "learnedNode": {"labels": {"a": "b"}, "allocatable": {"nvidia.com/gpu": "4"}, "taints": []},
    "failure": {
        "reason": "OutOfStock",
        "message": "There are none",
        "time": "2020-01-01T00:00:00Z",
        "retry": "2020-01-01T00:06:00Z",
        "count": 2,
    },
}
# The same, as the first release with DRA stores it.
STORED_DEVICES = [
    {
        "devices": [
            {
                "id": ["gpu.nvidia.com", "", "gpu-0"],
                "attributes": {"attributes/gpu.nvidia.com/type": "string:gpu"},
                "capacities": [["memory", {"total": 1000}]],
                "gpu": [1000, None],
            }
        ]
    }
]


async def node_names(live):
    return [it["metadata"]["name"] for it in (await live.get("/api/v1/nodes"))["items"]]


async def until_problem(live, name, reason, saying=""):
    async def is_shown():
        conditions = (await status_of(live, name)).get("conditions", [])
        return any(each["reason"] == reason and saying in each["message"] for each in conditions)

    await eventually(is_shown)


@pytest.mark.parametrize("kind", [clouds.ClusterApiCloud, clouds.KarpenterCloud])
async def test_kill_before_and_after_each_write_loses_no_node_and_provisions_none_twice(
    live, proxy, kind
):
    cloud, steps, struck = kind(live), {}, asyncio.Event()

    async def kill_at_each_new_step(call):
        is_ours = any(it in call.path for it in ("cluster.x-k8s.io", "karpenter.sh", "/nodes/"))
        step = call.method, call.path, len(await cloud.machines()) if is_ours else 0
        if call.method == "GET" or not is_ours or steps.get(step, 0) == 2:
            return None
        steps[step] = steps.get(step, 0) + 1
        live.controllers[-1].kill()
        struck.set()
        return refusal(500) if steps[step] == 1 else LOSE_REPLY

    async def restart_after_each_kill():
        while True:
            live.controllers.append(live.sandbox.launch_controller(kubeconfig=proxy.kubeconfig)[0])
            await struck.wait()
            struck.clear()

    proxy.intercept = kill_at_each_new_step
    async with clouds.running(cloud):
        await live.create(
            pool("burst", group(cloud), consolidateAfter="0"), *gang("train", 2, gpus=8)
        )
        restarting = asyncio.create_task(restart_after_each_kill())
        try:
            await eventually(lambda: live.running("train"), 2, patience=90)
            (staying,) = await live.where("train-0")
            await live.api.patch(
                f"/api/v1/nodes/{staying}", {"metadata": {"annotations": {DO_NOT_DISRUPT: "true"}}}
            )
            await live.delete("train-0", "train-1")

            await eventually(lambda: node_names(live), [staying], patience=90)
            await until_figures(live, nodes=1, arriving=0, leaving=0)
        finally:
            restarting.cancel()
        assert len(cloud.launched) == 2 and len(await cloud.machines()) == 1
    assert len(live.controllers) >= 9


async def test_pod_that_the_watch_has_not_shown_keeps_its_cordoned_node(live, proxy):
    cloud = clouds.ClusterApiCloud(live)

    async def bind_just_before_the_last_look(call):
        node = call.query.get("fieldSelector", "").removeprefix("spec.nodeName=")
        if node in cloud.launched and not await live.pods("late"):
            await live.create(pod("late", nodeName=node, schedulerName="another"))

    async def is_open():
        node = await live.get(f"/api/v1/nodes/{cloud.launched[0]}")
        return not node["spec"].get("unschedulable") and CORDONED not in node["metadata"].get(
            "annotations", {}
        )

    proxy.intercept = bind_just_before_the_last_look
    async with clouds.running(cloud):
        await live.start(kubeconfig=proxy.kubeconfig)
        await live.create(pool("burst", group(cloud), consolidateAfter="0"), pod("job"))
        await live.until_running("job")
        await live.delete("job")
        await live.until_running("late")
        await eventually(is_open)
        assert await cloud.machines() == cloud.launched

        await live.api.delete(f"{POOLS}/burst")
        await eventually(lambda: "are left running" in live.controllers[-1].log.read_text())
        assert await cloud.machines() == cloud.launched and await live.running("late") == 1


async def test_other_schedulers_pod_is_evicted_from_an_idle_node_once_it_is_marked_safe(live):
    cloud = clouds.ClusterApiCloud(live)
    async with clouds.running(cloud):
        await live.start(SimulatedNode("cpu", gpus=0))
        await live.create(pool("burst", group(cloud), consolidateAfter="0"), pod("job"))
        (name,) = await live.until_bound("job")
        dns = pod("dns", gpus=0, nodeName=name, schedulerName="another", restartPolicy="Always")
        owner = {"apiVersion": "example.com/v1", "kind": "Replicas", "name": "dns", "uid": "any"}
        dns["metadata"]["ownerReferences"] = [owner | {"controller": True}]
        await live.create(dns)
        await live.delete("job")

        async def is_named():
            return "dns is not marked safe to evict" in str(await status_of(live))

        await eventually(is_named)
        marked = {"metadata": {"annotations": {SAFE_TO_EVICT: "true"}}}
        await live.api.patch(f"{live.path}/pods/dns", marked)
        await eventually(cloud.machines, [])
        assert await live.events("Consolidated", "dns")


async def test_node_that_is_deleted_before_its_machine_names_it_or_during_a_restart_is_replaced(
    live,
):
    cloud = clouds.ClusterApiCloud(live)
    cloud.start_slowly()

    async def until_replaced(times):
        await eventually(lambda: len(cloud.launched), 1 + times)
        await eventually(lambda: live.where("chat"), cloud.launched[-1:])
        await eventually(cloud.machines, cloud.launched[-1:])
        status = await until_figures(live, nodes=1, arriving=0, leaving=0)
        assert "failure" not in status["groups"][0]

    async with clouds.running(cloud):
        first = await live.start()
        chat = deployment(pod("chat", gpus=8), 1)
        await live.create(pool("burst", group(cloud), consolidateAfter="0"), chat)
        (name,) = await eventually(cloud.machines)
        await live.sandbox.add_nodes(SimulatedNode(name))
        await live.until_running("chat")
        await live.sandbox.remove_node(name)
        joined = {"phase": "Running", "nodeRef": {"name": name}}
        await live.api.patch(cloud.path_of(name), {"status": joined})
        cloud.start_time = 0.2
        await until_replaced(1)

        first.kill()
        await live.sandbox.remove_node(cloud.launched[-1])
        await live.start()
        await until_replaced(2)


async def test_group_that_is_pointed_elsewhere_has_its_order_called_off(live):
    old, new = (clouds.ClusterApiCloud(live, name) for name in ("old", "new"))
    old.end.start_time = 600
    async with clouds.running(old, new):
        await live.start()
        await live.create(pool("burst", group(old)), pod("job"))
        await eventually(old.machines)
        await live.api.patch(f"{POOLS}/burst", {"spec": {"groups": [group(new)]}})
        await live.until_running("job")
        await eventually(old.machines, [])


async def test_stored_pool_that_is_pointed_elsewhere_while_gpuyard_is_down_forgets_nothing(live):
    old, new = (clouds.ClusterApiCloud(live, name) for name in ("old", "new"))
    async with clouds.running(old, new):
        # As an earlier release leaves it: one node, one order, and no entry in the ledger.
        await live.create(pool("burst", group(old, minNodes=2)))
        await live.api.patch(old.end.path, {"spec": {"replicas": 1}})
        (joined,) = await eventually(lambda: node_names(live))
        old.start_slowly()
        await live.api.patch(old.end.path, {"spec": {"replicas": 2}})
        first = await live.start()
        await until_figures(live, nodes=1, arriving=1)
        first.kill()

        await live.api.patch(f"{POOLS}/burst", {"spec": {"groups": [group(new)]}})
        await set_paused(live.api, [Pause.NODES], True)
        try:
            second = await live.start()
            assert len(await old.machines()) == 2
        finally:
            await set_paused(live.api, [Pause.NODES], False)
        await eventually(old.machines, [joined])
        await eventually(lambda: f"are left running: {joined}" in second.log.read_text())

        async def is_listed_by_leave():
            return any(
                f"nothing will delete these: {joined}." in it
                for it in await manual_steps(UninstallScope(live.api, None))
            )

        await eventually(is_listed_by_leave)


async def test_renamed_pool_takes_over_the_orders_and_provisions_none_twice(live):
    cloud = clouds.ClusterApiCloud(live)
    cloud.start_slowly()
    async with clouds.running(cloud):
        first = await live.start()
        await live.create(pool("before", group(cloud)), pod("job"))
        (ordered,) = await eventually(cloud.machines)
        first.kill()
        await live.api.delete(f"{POOLS}/before")
        made = (await live.get(cloud.path_of(ordered)))["metadata"]["creationTimestamp"]
        await eventually(lambda: timestamp() > made)  # So that the machine is older than the pool.
        await live.create(pool("burst", group(cloud, "renamed")))
        await live.start()
        status = await until_figures(live, arriving=1)
        assert status["groups"][0]["arrivingMachines"] == cloud.launched == [ordered]


async def test_nothing_is_ordered_that_cannot_be_recorded(live, proxy):
    async def refuse_the_ledger(call):
        return refusal(403) if call.path.endswith("/gpuyard-pools") else None

    cloud, proxy.intercept = clouds.ClusterApiCloud(live), refuse_the_ledger
    async with clouds.running(cloud):
        await live.start(kubeconfig=proxy.kubeconfig)
        await live.create(pool("burst", group(cloud)), pod("job"))
        await until_problem(live, "burst", "Refused", "GpuLedger gpuyard-pools")
        assert cloud.launched == []
        shown = gpuyard("status", "--kubeconfig", live.sandbox.kubeconfig).stdout
        assert "Pool burst: Group a" in shown


async def test_empty_node_waits_while_somebody_else_has_marked_a_busy_machine(live):
    cloud = clouds.ClusterApiCloud(live)
    async with clouds.running(cloud):
        await live.start()
        await live.create(
            pool("burst", group(cloud), consolidateAfter="0"), pod("a", gpus=8), pod("b", gpus=8)
        )
        await live.until_running("", 2)
        (busy, stays), (_, ends) = sorted([(*await live.where(it), it) for it in "ab"])
        await cloud.mark(busy, "yes")
        await live.delete(ends)
        await until_problem(live, "burst", "MarkedElsewhere", busy)
        assert len(await cloud.machines()) == 2 and await live.running(stays) == 1


async def test_groups_that_must_not_be_touched_are_flagged_and_nothing_is_provisioned(live):
    shared, theirs = (clouds.ClusterApiCloud(live, name) for name in ("shared", "theirs"))
    async with clouds.running(shared, theirs):
        await theirs.give_to_another_autoscaler()
        await live.sandbox.create(
            pool("one", group(shared)),
            pool("two", group(shared)),
            pool("theirs", group(theirs)),
            pool("missing", group(clouds.ClusterApiCloud(live, "gone"))),
            pool("bounds", group(clouds.ClusterApiCloud(live, "any"), minNodes=9)),
        )
        await live.start()
        await live.create(pod("job"))
        await until_problem(live, "two", "NamedTwice", "one/a and two/a name the same group")
        await until_problem(live, "theirs", "ManagedElsewhere")
        await until_problem(live, "missing", "GroupNotFound", '"gone" not found')
        await until_problem(live, "bounds", "BadField", "minNodes is above maxNodes")
        await live.until_waiting("job")
        assert shared.launched == theirs.launched == []
    with pytest.raises(GpuyardError, match="just one of clusterAPI, karpenter and aws"):
        await live.create(pool("neither", {"name": "a", "maxNodes": 1}))
    await live.sandbox.kubectl("apply", "-f", str(EXAMPLE))


async def test_node_template_is_remembered_at_zero_and_daemon_sets_are_taken_off_it(live):
    cloud = clouds.ClusterApiCloud(live)
    agent = deployment(
        pod(
            "agent",
            containers=[container(gpus=0) | {"resources": {"limits": {"nvidia.com/gpu": 1}}}],
        ),
        1,
    )
    del agent["spec"]["replicas"]
    async with clouds.running(cloud):
        await live.create(pool("burst", group(cloud, node=None)), agent | {"kind": "DaemonSet"})
        stored = {"observedGeneration": 1, "groups": [STORED]}
        await live.api.patch(f"{POOLS}/burst/status", {"status": stored})
        await live.start()
        assert STORED.items() <= (await until_figures(live, nodes=0))["groups"][0].items()

        await live.create(pod("whole", gpus=4))
        await live.until_waiting("whole", saying="Pool burst offers no node that it could use")
        await live.create(pod("fits", gpus=3))
        await live.until_running("fits")


async def test_devices_are_remembered_at_zero_and_a_claim_gets_a_node(live):
    cloud = clouds.ClusterApiCloud(live, dra=True)
    remembered = {"name": "a", "learnedNode": {"allocatable": {"cpu": "8"}}}
    await live.sandbox.add_device_classes()
    async with clouds.running(cloud):
        await live.create(pool("burst", group(cloud, node=None)))
        stored = {
            "observedGeneration": 1,
            "groups": [remembered | {"learnedDevices": STORED_DEVICES}],
        }
        await live.api.patch(f"{POOLS}/burst/status", {"status": stored})
        await live.start()
        assert (await until_figures(live, nodes=0))["groups"][0]["learnedDevices"] == STORED_DEVICES
        await live.create(claim_template("one", claim_spec()), claiming("p", "one"))
        await live.until_running("p")


@pytest.mark.parametrize(
    ("label", "key", "value"),
    [
        ("karpenter.sh/nodepool", DO_NOT_DISRUPT, "true"),
        ("cloud.google.com/gke-nodepool", SAFE_TO_EVICT, "false"),
    ],
)
async def test_another_autoscaler_is_told_what_to_leave_alone_and_what_to_add(
    live, label, key, value
):
    await live.start(*nodes(1, gpus=5, labels={label: "gpu"}), flags=FAST)
    await live.create(*gang("train", 2), pod("safe", keys={"preemptible": "false"}), pod("plain"))
    await live.until_running("", 4)
    chat = deployment(pod("chat", annotations={SERVE: "triton-50ms"}), 1)
    await live.create(chat, scaler("chat", slo={"latency": "1s"}, maxReplicas=4, spareReplicas=2))

    async def marked():
        return [
            it.metadata.name
            for it in await live.pods()
            if it.metadata.annotations.get(key) == value
        ]

    async def placeholders():
        return [it for it in await live.pods() if PLACEHOLDER in it.metadata.labels]

    await eventually(marked, ["safe", "train-0", "train-1"])
    await live.until_waiting("chat-spare", saying="stands for a spare replica")
    assert [it.spec.containers[0].resources.requests for it in await placeholders()] == [
        {"nvidia.com/gpu": "1"}
    ] * 2

    async def node_is_pinned():
        return "gpuyard.io/marked" in (await live.get("/api/v1/nodes/added"))["metadata"].get(
            "annotations", {}
        )

    await live.sandbox.add_nodes(SimulatedNode("added", labels={label: "gpu"}))
    await eventually(placeholders, [])
    await eventually(node_is_pinned)
    await live.api.delete(f"{live.scalers}/chat")
    await eventually(node_is_pinned, False)
