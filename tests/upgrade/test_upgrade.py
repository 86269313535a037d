"""Today's controller takes over the cluster that commit b27bfd1 left. `record.py` describes it."""

import json
from types import SimpleNamespace

import pytest

from gpuyard.engine.autoscaling.capacity_model import CapacityModel, Point
from gpuyard.kube.api.ledger import LEDGERS
from gpuyard.kube.api.resources.gpu_pool import POOLS
from gpuyard.kube.api.resources.gpu_queue import QUEUES
from gpuyard.kube.api.well_known import CORDONED, QUARANTINE, REPARTITION_RECORD
from gpuyard.kube.translate import cards
from gpuyard.model.health import HEALTH
from gpuyard.model.layouts import MIG_CONFIG, MIG_STATE, Sharing
from gpuyard.model.selectors import HOSTNAME
from gpuyard.sandbox.gpu_operator import discover
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import pod
from gpuyard.sandbox.mig_manager import MigState
from tests.support import clouds
from tests.support.live import FAST, eventually
from tests.upgrade import stored

# The old controller ran with the same limits, and had spent 2 evictions and 1 removal.
FLAGS = [*FAST, "--max-evictions-per-hour=3", "--max-node-removals-per-hour=2"]
TEAMS, GROUPS = ("research", "product", "guest"), ("small", "scarce", "slow")


@pytest.fixture
async def upgraded(live, cards_cleared):
    """Return the teams, the clouds and the stored objects, once today's controller is ready."""
    teams = {name: await live.other_namespace(name) for name in TEAMS}
    groups = {name: clouds.ClusterApiCloud(live, name) for name in GROUPS}
    groups["slow"].start_slowly()
    groups["slow"].end.node = SimulatedNode("", labels={"size": "big"})
    for cloud in groups.values():
        await cloud.open()
    objects = stored.read("b27bfd1.yaml", live.namespace)
    old = await stored.restore(live, objects)
    for machine in await groups["slow"].machines():
        groups["slow"].adopt(machine)
    async with clouds.running(*groups.values(), are_open=True):
        pods = await placed_pods(live)
        await live.start(flags=FLAGS)
        yield SimpleNamespace(live=live, old=old, pods=pods, groups=groups, **teams)
    await live.api.delete(stored.path_of(old["PriorityClass", f"{live.namespace}-urgent"]))


async def test_upgrade_evicts_nothing_loses_nothing_and_buys_nothing_twice(upgraded):
    """The steps share one cluster, since each would take some seconds to restore it."""
    await check_waiting_work_still_waits(upgraded)
    await check_ledger(upgraded)
    await check_queues(upgraded)
    await check_scaler(upgraded)
    await check_pool(upgraded)
    await check_repartition(upgraded)
    await check_quarantine(upgraded)
    assert upgraded.pods.items() <= (await placed_pods(upgraded.live)).items()
    assert '"kind":"eviction"' not in upgraded.live.controllers[-1].log.read_text()

    await check_hold(upgraded)
    await check_budget_wait(upgraded)
    await check_time_run(upgraded)


async def check_waiting_work_still_waits(cluster):
    """Each of these would evict somebody, or take nominated capacity, if a record had been lost."""
    research, product = cluster.research, cluster.product
    await research.until_waiting("claimant", "RoomHeld", "to held, with 1 pod still to stop")
    await research.until_waiting("ahead", "NoRoom")
    await research.until_waiting("hopeful", "NoRoom")  # Its node's pod is still protected.
    await research.until_waiting("blocked", "NoRoom", "The disruption budget of queue")
    await product.until_waiting("newer", "NoRoom")  # Its node's pod is still shielded.
    await product.until_waiting("veteran", "NoRoom")


async def check_ledger(cluster):
    before = cluster.old["GpuLedger", "gpuyard"]["memory"]

    async def rewritten():
        memory = (await cluster.live.get(f"{LEDGERS}/gpuyard"))["memory"]
        return memory if memory["asOf"] > before["asOf"] + stored.DOWN_FOR / 2 else None

    after = await eventually(rewritten)
    assert len(before["workloads"]) == 6
    for key, past in before["workloads"].items():
        assert past.items() <= after["workloads"].get(key, {}).items(), key
    assert after["recentUse"] == pytest.approx(before["recentUse"], rel=0.01)
    assert after["nodeRemovals"][0] == before["nodeRemovals"][0]
    for name in TEAMS:
        assert after["evictionsByQueue"][name] == [int(each) for each in before["evictions"]]


async def check_queues(cluster):
    for name in TEAMS:

        async def rewritten(name=name):
            status = await cluster.live.queue_status(name)
            return status if "WithinLimit" in conditions_of(status) else None

        before, after = cluster.old["GpuQueue", name]["status"], await eventually(rewritten)
        assert after["guaranteed"] == before["guaranteed"] and before.keys() <= after.keys()
        assert conditions_of(after)["Ready"] == conditions_of(before)["Ready"]
    guest = await cluster.live.queue_status("guest")
    assert guest["borrowed"] > guest["fairShare"]


async def check_scaler(cluster):
    before = cluster.old["InferenceScaler", "chat"]["status"]
    await cluster.live.api.patch(f"{cluster.product.scalers}/chat", {"spec": {"maxReplicas": 3}})
    await cluster.product.until_scaler("chat", "observedGeneration", 2)
    after = await cluster.product.until_scaler("chat", "readyReplicas", 2)
    assert after["learned"]["curves"] == before["learned"]["curves"] != []
    assert after["learned"]["headroom"] == pytest.approx(before["learned"]["headroom"], rel=0.1)
    (curve,) = before["learned"]["curves"]
    sustained = CapacityModel([Point(*each) for each in curve["points"]]).capacity.expected
    measured = {curve["model"]: round(sustained, 2)}
    # The stored figure stands until two scrapes have shown the size of a request.
    assert after["capacity"] in (before["capacity"], measured)
    await cluster.product.until_scaler("chat", "capacity", measured)


async def check_pool(cluster):
    live, groups = cluster.live, cluster.groups
    before = by_name(cluster.old["GpuPool", "burst"]["status"]["groups"])
    nodes = (item["metadata"] for (kind, _), item in cluster.old.items() if kind == "Node")
    (closed,) = (it["name"] for it in nodes if CORDONED in it["annotations"])
    staying = [each for each in before["small"]["members"] if each["name"] != closed]

    async def shown():
        return by_name((await live.get(f"{POOLS}/burst"))["status"]["groups"])

    async def members(group):
        return (await shown())[group]["members"]

    # The closed node takes this hour's last removal, so the other empty one stays.
    await eventually(lambda: members("small"), staying)
    await eventually(groups["small"].machines, [each["name"] for each in staying])
    after, ordered = await shown(), await groups["slow"].machines()
    for key in "learnedNode", "startSeconds":
        assert after["small"][key] == before["small"][key]
    assert after["scarce"]["failure"] == before["scarce"]["failure"]
    deadlines = [[it["deadline"] for it in each["slow"]["orders"]] for each in (before, after)]
    assert deadlines[0] == deadlines[1] and len(ordered) == len(deadlines[0]) == 2
    assert after["slow"]["arrivingMachines"] == ordered

    groups["slow"].end.start_time = 0
    assert await cluster.product.until_bound("ordered", 2) == ordered
    assert [each.launched for each in groups.values()] == [[], [], []]
    assert await members("small") == staying


async def check_repartition(cluster):
    live, path = cluster.live, "/api/v1/nodes/a100-0"
    await cluster.research.until_waiting("slice", "NodeReshaping", "a100-0")
    assert await record_on(live, "a100-0", REPARTITION_RECORD) == old_record(
        cluster, "a100-0", REPARTITION_RECORD
    )

    labels = (await live.get(path))["metadata"]["labels"]
    found, resources = discover(labels, MigState.of([("1g.5gb",) * 7]), Sharing())
    await live.set_allocatable("a100-0", {key: str(count) for key, count in resources.items()})
    await live.api.patch(path, {"metadata": {"labels": found | {MIG_STATE: "success"}}})
    assert await cluster.research.until_bound("slice") == ["a100-0"]
    assert MIG_CONFIG not in (await live.get("/api/v1/nodes/a100-1"))["metadata"]["labels"]


async def check_quarantine(cluster):
    """Nothing but the record shows the XID. The label makes today's controller write it anew."""
    await cluster.research.until_waiting("doomed", "NoRoom", "quarantined")
    await cluster.live.api.patch("/api/v1/nodes/faulty", {"metadata": {"labels": {HEALTH: "bad"}}})
    expected = old_record(cluster, "faulty", QUARANTINE) | {"isExempt": True}
    await eventually(lambda: record_on(cluster.live, "faulty", QUARANTINE), expected)


async def check_hold(cluster):
    await cluster.live.api.delete(f"{cluster.guest.path}/pods/victim", {"gracePeriodSeconds": 0})
    assert await cluster.research.until_bound("claimant") == ["held"]
    assert await cluster.research.bound("ahead") == 0


async def check_budget_wait(cluster):
    """The wait began before the upgrade, so it is over by now."""
    patch = {"spec": {"maxBudgetWait": f"{stored.DOWN_FOR}s"}}
    await cluster.live.api.patch(f"{QUEUES}/guest", patch)
    assert await cluster.research.until_bound("blocked") == ["guarded"]


async def check_time_run(cluster):
    """Work that has not run goes before the Job that ran for five hours before the upgrade."""
    await cluster.product.create(pod("novice", 8, nodeSelector={HOSTNAME: "lent"}))
    await cluster.product.until_waiting("novice", "NoRoom")
    await cluster.guest.delete("urgent")
    assert await cluster.product.until_bound("novice") == ["lent"]
    assert await cluster.product.bound("veteran") == 0


async def placed_pods(live):
    """Return the node and the card of each bound pod that is not stopping, by uid."""
    return {
        each.metadata.uid: (each.spec.node_name, each.metadata.annotations.get(cards.GPU_UUID))
        for each in await live.sandbox.pods()
        if each.metadata.namespace.startswith((f"{live.namespace}-", cards.NAMESPACE))
        if each.spec.node_name and not (each.has_ended or each.metadata.deletion_timestamp)
    }


async def record_on(live, node, key):
    return json.loads((await live.get(f"/api/v1/nodes/{node}"))["metadata"]["annotations"][key])


def old_record(cluster, node, key):
    return json.loads(cluster.old["Node", node]["metadata"]["annotations"][key])


def conditions_of(status):
    return {each["type"]: each for each in status["conditions"]}


def by_name(items):
    return {each["name"]: each for each in items}
