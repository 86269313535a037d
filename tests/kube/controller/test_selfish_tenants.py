"""A tenant that writes whatever its namespace allows, beside one that is owed GPUs."""

from contextlib import suppress

import pytest

from gpuyard.kube.api.resources.gpu_queue import QueueSpec, to_queue
from gpuyard.kube.client.rest import ApiError
from gpuyard.sandbox.kubelet import START_AFTER, STOP_AFTER
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import container, deployment, job, pod, scaler, sharer
from tests.support.live import FAST, eventually, nodes

ADMISSION = "/apis/admissionregistration.k8s.io/v1"
IGNORES_SIGTERM = {"annotations": {STOP_AFTER: "720h"}, "terminationGracePeriodSeconds": 2_592_000}
SAVES = {"checkpoint-interval": "10m"}


@pytest.fixture
async def honest(live):
    """The other team. The namespace of `live` is the selfish one's."""
    with suppress(ApiError):
        body = {"metadata": {"name": "urgent"}, "value": 1000}
        await live.api.post("/apis/scheduling.k8s.io/v1/priorityclasses", body)
    return await live.other_namespace("honest")


async def add_queues(live, honest, guarantee=0, **selfish):
    await live.add_queue("selfish", **selfish)
    await honest.add_queue("honest", guarantee={"gpu": guarantee})


async def until_condition(live, queue, kind, reason):
    """Wait for a queue's condition to have this reason, and return its message."""

    async def shown():
        conditions = (await live.queue_status(queue)).get("conditions", [])
        return next((it for it in conditions if it["type"] == kind), {})

    async def its_reason():
        return (await shown()).get("reason")

    await eventually(its_reason, reason)
    return (await shown())["message"]


async def until_in_use(live, queue, gpus):
    async def in_use():
        return (await live.queue_status(queue)).get("inUse")

    await eventually(in_use, gpus)


async def test_a_guarantee_shrinks_with_cordoned_nodes_and_is_reclaimed(live, honest):
    await live.add_queue("selfish", guarantee={"gpu": 8})
    await honest.add_queue("honest", guarantee={"gpu": 8})
    await live.start(*nodes(2))
    await live.sandbox.kubectl("cordon", "n1")
    said = await until_condition(live, "honest", "GuaranteeBacked", "Oversubscribed")
    assert "Cordoned, faulty, reserved or not Ready nodes, with 8 GPUs, do not count." in said
    await live.create(job(pod("sweep"), pods=8))
    await live.until_running("sweep", 8)
    await honest.create(pod("train"))
    await honest.until_running("train")


@pytest.mark.parametrize("is_deleted_by_its_owner", [False, True])
async def test_a_month_of_grace_is_charged_and_cut_short(live, honest, is_deleted_by_its_owner):
    await add_queues(live, honest, guarantee=8, maxGracePeriod="2s")
    await live.start(*nodes(1))
    await live.create(pod("squatter", gpus=8, **IGNORES_SIGTERM))
    await live.until_running("squatter")
    if is_deleted_by_its_owner:
        await live.delete("squatter")
        await live.create(pod("marker", gpus=9))
        await live.until_waiting("marker", saying="Queue selfish holds 8 GPUs")
        await until_in_use(live, "selfish", 8)
    await honest.create(pod("train"))
    await honest.until_running("train")
    reason = "GracePeriodShortened" if is_deleted_by_its_owner else "Reclaimed"
    (told,) = await eventually(lambda: live.events(reason))
    assert "It gets 2 s to stop, its queue's maxGracePeriod." in told


async def add_pdb(live, **spec):
    path = f"/apis/policy/v1/namespaces/{live.namespace}/poddisruptionbudgets"
    spec |= {"selector": {"matchLabels": {"app": "web"}}, "minAvailable": 1}
    await live.api.post(path, {"metadata": {"name": "web"}, "spec": spec})

    async def is_counted():
        return (await live.get(f"{path}/web"))["status"].get("expectedPods")

    await eventually(is_counted)


async def test_a_pdb_delays_a_guarantee_by_max_budget_wait_and_both_sides_hear(live, honest):
    await add_queues(live, honest, guarantee=8, maxBudgetWait="3s")
    await live.start(*nodes(1))
    await live.create(deployment(pod("web", gpus=8), replicas=1))
    await live.until_running("web")
    await add_pdb(live)
    await honest.create(pod("train"))
    await honest.until_running("train")
    for side, reason in (
        (honest, "BlockedByBudget"),
        (honest, "BudgetOverridden"),
        (live, "BudgetWillBeOverridden"),
    ):
        await eventually(lambda side=side, reason=reason: side.events(reason))
    (told,) = await eventually(lambda: live.events("Reclaimed", "web-"))
    assert "Its PodDisruptionBudget was overridden." in told


async def test_a_pdb_that_always_allows_does_not_guard_a_pod_that_is_not_ready(live, honest):
    await add_queues(live, honest, guarantee=8)
    await live.start(*nodes(1))
    await live.create(deployment(pod("web", gpus=8, annotations={START_AFTER: "1h"}), replicas=1))
    await live.until_running("web")
    await add_pdb(live, unhealthyPodEvictionPolicy="AlwaysAllow")
    await honest.create(pod("train"))
    await honest.until_running("train")


async def test_the_status_names_protected_work_and_another_schedulers_pod(live, honest):
    await live.start(*nodes(1))
    await live.create(pod("precious", gpus=4, keys={"preemptible": "false"}))
    await live.create(pod("foreign", gpus=4, schedulerName="other", nodeName="n0"))
    await live.until_running("", 2)
    await add_queues(live, honest, guarantee=8)
    await honest.create(pod("train", gpus=8))
    message = await until_condition(live, "honest", "Reclaimable", "ProtectedWork")
    assert f"{live.namespace}/precious" in message and f"{live.namespace}/foreign" in message


async def test_a_resize_past_the_limit_shows_in_a_condition(live):
    if "pods/resize" not in [it["name"] for it in (await live.get("/api/v1"))["resources"]]:
        pytest.skip("this Kubernetes cannot resize a pod")
    await live.add_queue("selfish", limit={"cpu": 4})
    await live.start(*nodes(1))
    await live.create(pod("small", containers=[container(cpu="1")]))
    await live.until_running("small")
    # The API server resizes a pod only if its kubelet reports the resources that it has.
    (shown,) = (await live.get(f"{live.path}/pods/small"))["status"]["containerStatuses"]
    status = {"containerStatuses": [shown | {"resources": {"requests": {"cpu": "1"}}}]}
    await live.api.patch(f"{live.path}/pods/small/status", {"status": status})
    grown = {"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": "90"}}}]}}
    await live.api.patch(f"{live.path}/pods/small/resize", grown, "strategic")
    message = await until_condition(live, "selfish", "WithinLimit", "LimitExceeded")
    assert message.startswith("It holds 90 CPU, and its limit is 4 CPU.")


async def test_a_limit_holds_for_another_vendors_gpus(live):
    await live.add_queue("selfish", limit={"amd.com/gpu": 2})
    await live.start(SimulatedNode("n0"))
    await live.set_allocatable("n0", {"amd.com/gpu": "8"})
    one = {"amd.com/gpu": "1"}
    main = container() | {"resources": {"requests": one, "limits": one}}
    await live.create(job(pod("sweep", containers=[main]), pods=4))
    await live.until_running("sweep", 2)
    await live.until_waiting("sweep", "QueueLimit", saying="its limit is 2 amd.com/gpu")


@pytest.mark.parametrize(
    ("stated", "field"),
    [
        ({"keys": {"serving": "true"}}, "servingLimit"),
        ({"priorityClassName": "system-node-critical"}, "maxPriority"),
    ],
)
async def test_what_a_tenant_writes_takes_no_more_than_its_half(live, honest, stated, field):
    await add_queues(live, honest)
    await live.start(*nodes(2))
    await honest.create(job(pod("sweep", gpus=8, keys=SAVES), pods=2))
    await honest.until_running("sweep", 2)
    await live.create(job(pod("greedy", gpus=8, **stated), pods=2))
    await live.until_running("greedy", 1)
    await live.until_waiting("greedy", saying=field)
    assert await honest.running("sweep") == 1


async def test_spare_capacity_is_kept_within_the_share_and_charged(live, honest):
    await add_queues(live, honest)
    await live.start(*nodes(2), flags=FAST)
    await honest.create(job(pod("sweep", gpus=4, keys=SAVES), pods=4))
    await honest.until_running("sweep", 4)
    huge = {"slo": {"latency": "1s"}, "maxReplicas": 5000, "spareReplicas": 5000}
    await live.create(deployment(pod("chat", gpus=4), replicas=1), scaler("chat", **huge))
    await live.until_problem("chat", "NoSpareRoom", saying="servingLimit")
    await live.until_scaler("chat", "spareReplicas", 1)

    async def charged():
        status = await live.queue_status("selfish")
        return status.get("inUse"), status.get("spare")

    await eventually(charged, (4, 4))
    await honest.until_running("sweep", 2)


async def test_two_queues_halves_get_a_card_each(live, honest):
    await add_queues(live, honest, shareCardsWith=["honest"])
    await live.start(*nodes(1, gpus=2))
    devices = set()
    for side in live, honest:
        await side.create(sharer("half", {"gpu-fraction": "0.5"}))
        await side.until_running("half")
        devices |= {it.metadata.annotations["gpuyard.io/gpu-uuid"] for it in await side.pods()}
    assert len(devices) == 2


@pytest.fixture
async def refusing_binds(live):
    """An admission policy that refuses every bind of the pod `doomed`."""
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule | {"resources": ["pods/binding"]}]},
        "validations": [{"expression": "object.metadata.name != 'doomed'", "message": "Not you."}],
    }
    objects = {
        f"{ADMISSION}/validatingadmissionpolicies": policy,
        f"{ADMISSION}/validatingadmissionpolicybindings": {
            "policyName": "doom",
            "validationActions": ["Deny"],
        },
    }
    for path, spec in objects.items():
        await live.api.post(path, {"metadata": {"name": "doom"}, "spec": spec})

    async def is_in_force():
        binding = {"metadata": {"name": "doomed"}, "target": {"kind": "Node", "name": "n0"}}
        try:
            await live.api.post(f"{live.path}/pods/doomed/binding", binding)
        except ApiError as error:
            return "Not you." in error.message

    async def lift():
        for path in objects:
            with suppress(ApiError):
                await live.api.delete(f"{path}/doom")

    await eventually(is_in_force)
    yield lift
    await lift()


async def test_nobody_is_evicted_for_a_pod_that_cannot_be_bound(live, honest, refusing_binds):
    await live.start(*nodes(1, gpus=1))
    await live.create(pod("ordinary"))
    await live.until_running("ordinary")
    await live.create(pod("doomed", priorityClassName="urgent"))
    await live.until_waiting("doomed", "BindRefused", saying="Not you.")
    assert await live.running("ordinary") == 1

    await refusing_binds()
    await live.until_running("doomed")


async def test_a_job_gets_its_failed_ranks_gpus_back_before_a_small_pod_does(live):
    await live.start(*nodes(2))
    await live.create(job(pod("train", gpus=8, keys={"gang-size": "2"}), pods=2))
    await live.until_running("train", 2)
    await live.create(pod("small"))
    await live.until_waiting("small")
    lost, sound = await live.pods("train")
    await live.api.patch(f"{lost.path}/status", {"status": {"phase": "Failed"}})
    await live.until_waiting("small", saying="will get the 8 GPUs now idle")
    await live.until_running("train", 2)
    assert sound.metadata.uid in {it.metadata.uid for it in await live.pods("train")}
    assert await live.bound("small") == 0


EDITS = [
    {"gpuyard.io/gpu-fraction": None},
    {"gpuyard.io/gpu-fraction": "0.01"},
    {"gpuyard.io/gpu-memory": "1Mi"},
    {"gpuyard.io/card": None, "gpuyard.io/gpu-uuid": None},
    {"gpuyard.io/gpu-kind": "isolated", "gpuyard.io/mig-profile": "1g.10gb"},
    {"gpuyard.io/gpu-kind": "shared", "gpuyard.io/min-gpu-memory": "1Ti"},
]


async def test_a_bound_pod_keeps_its_card_and_its_charge_whatever_it_edits(
    live, honest, cards_cleared
):
    await add_queues(live, honest)
    await live.start(SimulatedNode("n0", gpus=3), flags=FAST)
    memory = sharer("memory", {"gpu-memory": "60Gi"})
    await live.create(sharer("most", {"gpu-fraction": "0.9"}), memory, pod("whole"))
    await live.until_running("", 3)

    async def in_use():
        return (await live.queue_status("selfish")).get("inUse")

    async def is_charged():
        return 2.5 < float(await in_use() or 0) < 3

    await eventually(is_charged)
    charged = await in_use()
    for number, edit in enumerate(EDITS):
        for name in "most", "memory", "whole":
            await live.api.patch(f"{live.path}/pods/{name}", {"metadata": {"annotations": edit}})
        await honest.create(pod(f"late-{number}"))
        await honest.until_waiting(f"late-{number}")
    assert (await in_use(), await live.running(), await honest.bound()) == (charged, 3, 0)


async def test_a_pod_that_disowns_its_card_while_we_are_down_is_evicted(live, cards_cleared):
    controller = await live.start(SimulatedNode("n0", gpus=1))
    await live.create(sharer("most", {"gpu-fraction": "0.9"}))
    await live.until_running("most")
    controller.kill()
    await live.api.patch(f"{live.path}/pods/most", {"metadata": {"annotations": EDITS[0]}})
    await live.start()
    await eventually(lambda: live.events("GpuLost"))


@pytest.mark.parametrize("key", ["nvidia.com/gpu", "requests.amd.com/gpu"])
async def test_a_limit_that_would_limit_nothing_is_refused(live, key):
    with pytest.raises(ApiError, match=r"go by the key gpu|unlike in a ResourceQuota"):
        await live.add_queue("team", limit={key: 1})
    faults = []
    assert not to_queue("team", QueueSpec(limit={key: 1}), faults).limit
    assert [path for path, _ in faults] == [("limit", key)]
