"""The page's JSON, the commands, the metrics and the resources' status tell the same."""

import asyncio
import json
import time

from gpuyard.kube.api.resources.gpu_pool import POOLS
from gpuyard.model.jobs import TopOwner
from gpuyard.model.pods import Phase
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import deployment, pod, pool, scaler
from gpuyard.sandbox.model_server import SERVE
from gpuyard.web.summary import summary
from tests.support import clouds, yard
from tests.support.command import gpuyard
from tests.support.live import FAST, eventually, gang
from tests.support.made_up import StillLoop
from tests.support.pages import get_json, samples_in, scrape
from tests.support.pool_status import group

QUEUE_GAUGES = {
    "inUse": "allocated_gpus",
    "guaranteed": "guaranteed_gpus",
    "borrowed": "borrowed_gpus",
    "fairShare": "fair_share_gpus",
    "waiting": "waiting_pods",
    "waitingGpus": "waiting_gpus",
}
REPLICAS = {"currentReplicas": "replicas", "readyReplicas": "ready_replicas"}


async def command(live, *arguments):
    done = await asyncio.to_thread(gpuyard, *arguments, "--kubeconfig", live.sandbox.kubeconfig)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def picked(found, keys):
    return {key: found.get(key) for key in keys}


async def test_all_agree_while_nodes_are_on_order_a_pod_stops_and_a_service_scales(live):
    cloud = clouds.ClusterApiCloud(live)
    slow = {"sandbox.gpuyard.io/stop-after": "10m"}
    server = pod("chat", annotations={SERVE: "triton-50ms", "sandbox.gpuyard.io/start-after": "9m"})
    async with clouds.running(cloud):
        cloud.start_time = 600
        await live.add_queue("lab", guarantee={"gpu": "3.75"})
        await live.start(SimulatedNode("n0"), flags=FAST)
        await live.create(
            pod("runs", gpus=4),
            pod("stops", annotations=slow, terminationGracePeriodSeconds=600),
            deployment(server, 1),
            scaler("chat", minReplicas=2, maxReplicas=2, slo={"latency": "1s"}),
        )
        await live.until_running("stops")
        await live.until_bound("chat", 2)
        await live.delete("stops")
        await live.create(pool("burst", group(cloud)), *gang("train", 2, gpus=8))
        await live.until_waiting("train", "NodeOrdered")
        address, service = live.sandbox.controller_address, f"{live.namespace}/chat"
        lab = {"inUse": 7, "guaranteed": 3.75, "borrowed": 3.25, "waiting": 2, "waitingGpus": 16}
        lab["fairShare"], chat = 8, {"currentReplicas": 2, "readyReplicas": 0}
        burst = {"nodes": 0, "arriving": 2}

        async def in_resources():
            return (
                picked(await live.queue_status("lab"), lab),
                picked(await live.scaler_status("chat"), chat),
                picked((await live.get(f"{POOLS}/burst")).get("status", {}), burst),
            )

        await eventually(in_resources, (lab, chat, burst))
        page, seen = await get_json(f"{address}/api/summary"), await scrape(address)
        drawn = await get_json(f"{address}/api/map")
        # With a namespace it waits for the controller, however busy the machine is.
        own = json.loads(await command(live, "status", "--json", "-n", live.namespace))
        jobs = json.loads(await command(live, "jobs", "--json", "-A"))["jobs"]

        async def whole():
            found = json.loads(await command(live, "status", "--json"))
            return found["planned"] and found

        status = await eventually(whole)

    planned = {"orderedNodes": 2, "orderedGpus": 16, "nominatedGpus": 16, "spareGpus": 0}
    for told in page, status, own:
        assert (told["nodes"], told["gpus"]) == (1, {"total": 8, "inUse": 7})
        assert (told["stoppingGpus"], told["planned"]) == (1, planned)
        assert [picked(each, lab) for each in told["queues"]] == [lab]
        assert [picked(each, chat) for each in told["services"]] == [chat]
        assert [(it["name"], it["pods"], it["gpus"]) for it in told["waiting"]] == [
            ("train", 2, 16)
        ]
    assert [picked(it["pools"][0], burst) for it in (page, status)] == [burst, burst]

    assert [seen[f"gpuyard_{it}",] for it in ("nodes", "gpus", "allocated_gpus")] == [1, 8, 7]
    assert {key: seen[f"gpuyard_queue_{it}", "lab"] for key, it in QUEUE_GAUGES.items()} == lab
    assert {key: seen[f"gpuyard_service_{it}", service] for key, it in REPLICAS.items()} == chat
    assert seen["gpuyard_pool_ordered_nodes", "burst"] == 2

    rows = {each["name"]: (each["state"], each["gpus"]) for each in jobs}
    assert rows == {"runs": ("Running", 4), "chat": ("Running", 2), "train": ("Waiting", 16)}
    ((*_, places),) = drawn["nodes"]
    phases = sorted(drawn["cards"][place]["parts"][0]["phase"] for place in places)
    assert phases == ["free", *["running"] * 6, "stopping"]


async def test_a_share_with_decimals_and_a_pod_that_stops_are_the_same_everywhere():
    loop = StillLoop(*yard.nodes(2), queues=[yard.queue("lab", 2)])
    held = [(8, "n0", Phase.ACTIVE), (0.75, "n1", Phase.ACTIVE), (1, "n1", Phase.TERMINATING)]
    loop.put(*(yard.pod(gpus, queue="lab", on=on, phase=phase) for gpus, on, phase in held))
    found, seen = await summary(loop.plan()), samples_in(loop.exposition())
    (lab,) = found["queues"]
    assert found["gpus"]["inUse"] == seen["gpuyard_allocated_gpus",] == lab["inUse"] == 9.75
    gauges = {key: seen[f"gpuyard_queue_{it}", "lab"] for key, it in QUEUE_GAUGES.items()}
    assert gauges == picked(lab, QUEUE_GAUGES) and lab["borrowed"] == 7.75


async def test_gpus_in_use_are_those_of_the_nodes_that_are_counted():
    loop = StillLoop(yard.node("ours"), yard.node("theirs", managed=False))
    loop.put(yard.pod(4, on="ours"), yard.pod(8, on="theirs", managed=False)).plan()
    found = await summary(loop)
    assert (found["nodes"], found["gpus"]) == (1, {"total": 8, "inUse": 4})


async def test_what_has_not_been_read_is_null():
    loop = StillLoop(yard.node("n0"))
    known, loop.is_known = await summary(loop), False
    unknown = await summary(loop)
    assert unknown.keys() == known.keys() and unknown["gpus"] == {"total": None, "inUse": None}
    said = {key for key, value in unknown.items() if value is not None}
    assert said == {"known", "ready", "shadow", "standby", "readsDcgm", "gpus"}


async def test_each_gang_is_listed_and_no_sweep_hides_it_and_the_rest_are_counted():
    loop, now = StillLoop(), time.time()
    owner = TopOwner("batch/v1", "Job", "array", "array")
    loop.put(
        *(yard.pod(name=f"sweep-{it}", stamped_user="eve", created=now - 900) for it in range(150))
    )
    loop.put(*(yard.pod(top_owner=owner, stamped_user="dan", created=now - 60) for _ in range(5)))
    for user in "ann", "bob", "cat":
        loop.put(*yard.gang(2, name=f"{user}-train", stamped_user=user, created=now - 30))
    found = await summary(loop.plan())
    last = [(it["owner"] or it["name"], it["moreLikeIt"]) for it in found["waiting"][-4:]]
    assert last == [("Job/array", 4), ("ann-train", 0), ("bob-train", 0), ("cat-train", 0)]
    assert (len(found["waiting"]), found["waitingOmitted"], found["waitingPods"]) == (100, 54, 161)
