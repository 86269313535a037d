"""InferenceScalers on the real API server, with simulated servers."""

from pathlib import Path

import pytest

from gpuyard.errors import GpuyardError
from gpuyard.model.nodes import ZONE
from gpuyard.model.units import format_latency
from gpuyard.sandbox.kubelet import START_AFTER
from gpuyard.sandbox.load_generator import generate_load
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import container, deployment, pod, scaler
from gpuyard.sandbox.model_server import SERVE
from tests.support.command import gpuyard
from tests.support.live import FAST, eventually, nodes
from tests.support.operators import define, make
from tests.support.pages import get_json
from tests.support.proxy import refusal

EXAMPLES = Path(__file__).parents[4] / "examples"
SLO = {"slo": {"latency": "250ms"}, "maxReplicas": 8, "scaleDownDelay": "1s"}

# As the first release with scalers stores it. Every later one must read it whole.
LEARNED = {
    "basis": "unified p99 latency=0.25s",
    "headroom": 0.25,
    "startTimes": [90.0],
    "curves": [{"revision": "a", "model": "H100", "points": [[7.0, 2.0, 30.0]], "easeAlone": 4.0}],
}


def server(name="chat", replicas=1, annotations=None, **fields):
    stated = {SERVE: "triton-50ms"} | (annotations or {})
    return deployment(pod(name, annotations=stated, **fields), replicas)


async def test_spike_takes_capacity_from_a_sweep_over_all_zones_and_gives_it_back(live):
    machines = [SimulatedNode(zone, gpus=3, labels={ZONE: zone}) for zone in "abc"]
    await live.start(*machines, flags=FAST)
    await live.create(server(), scaler("chat", **SLO | {"maxReplicas": 6}))
    await live.until_running("chat")
    await live.create(deployment(pod("sweep", keys={"preemptible": "true"}), 8))
    await live.until_running("sweep", 8)
    url = await live.sandbox.expose("chat", live.namespace)

    latencies = []

    async def has_grown_with_one_latency():
        (shown,) = (await get_json(f"{live.sandbox.controller_address}/api/summary"))["services"]
        if (seconds := shown["targets"][0]["seconds"]) is not None:
            latencies.append(latency := format_latency(seconds))
            assert shown["latency"] == {"latency": latency} and f"is {latency}," in shown["message"]
        return bool(latencies) and await live.running("chat") == 6

    async with generate_load(f"{url}/v2/models/chat/infer", 4) as callers:
        await live.until_scaler("chat", "server", "Triton")
        callers.rate = 60
        await eventually(has_grown_with_one_latency)
        assert await live.where("chat") == list("aabbcc")
        callers.rate = 1  # On a busy machine, a replica sustains hardly more than 4.
        await live.until_running("sweep", 8)

    grown = await live.events("ScaledUp")
    assert any(each.startswith("Scaled Deployment chat from 1 to") for each in grown)
    assert "requests/s arrive" in grown[0] and "A replica sustains" in grown[0]
    assert await live.events("ScaledDown") and await live.events("YieldedToServing", "sweep")
    status = await live.until_scaler("chat", "currentReplicas", 1)
    assert status["lastScale"]["to"] == 1 and status["learned"]["curves"]


async def test_scale_down_spares_the_replica_that_is_busy(live):
    await live.start(*nodes(1), flags=FAST)
    await live.create(server(replicas=3, annotations={SERVE: "llama-3.1-8b-h200"}))
    await live.until_running("chat", 3)
    newest = max(await live.pods("chat"), key=lambda it: it.condition("Ready").last_transition_time)
    body = {"prompt": "hello", "max_tokens": 200}
    async with generate_load(f"http://{newest.status.pod_ip}:8000/v1/completions", 3, body):
        await live.create(scaler("chat", **SLO | {"slo": {"ttft": "2s", "itl": "200ms"}}))
        await live.until_running("chat", 1)
    kept = [
        it.metadata.name for it in await live.pods("chat") if not it.metadata.deletion_timestamp
    ]
    assert kept == [newest.metadata.name]


async def test_each_fault_is_a_condition_and_nothing_shrinks(live):
    await live.start(*nodes(1), flags=FAST)
    hpa_spec = {"scaleTargetRef": scaler("owned")["spec"]["scaleTargetRef"], "maxReplicas": 2}
    hpa = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "spec": hpa_spec}
    await live.sandbox.create(
        *(server(name, 2) for name in ("port", "owned", "advice")),
        server("zero"),
        hpa | {"metadata": {"name": "theirs"}},
        scaler("missing", **SLO),
        scaler("port", **SLO, metrics={"port": 8001}),
        scaler("owned", **SLO, minReplicas=3),
        scaler("advice", **SLO, mode="Recommend"),
        scaler("zero", **SLO, minReplicas=0, zeroAfter="1s"),
        scaler("bounds", **SLO, minReplicas=9),
        scaler("kind", **SLO, scaleTargetRef={"kind": "Secret", "name": "x"}),
        namespace=live.namespace,
    )
    await live.until_problem("missing", "TargetNotFound", "There is no Deployment missing")
    await live.until_problem("port", "ScrapeFailed", ":8001/metrics cannot be reached")
    await live.until_problem("owned", "Conflict", "HorizontalPodAutoscaler theirs also scales")
    await live.until_problem("zero", "ZeroRefused", "Give it a service, or a wakeQuery")
    await live.until_problem("bounds", "BadField", "minReplicas: it is above maxReplicas")
    await live.until_problem("kind", "BadField", "it is none of Deployment")
    await live.until_scaler("advice", "desiredReplicas", 1)
    assert await live.running() == 7 and not await live.events("ScaledDown")
    await eventually(lambda: live.events("Recommended"))

    shown = gpuyard("status", "--kubeconfig", live.sandbox.kubeconfig).stdout
    assert f"Scaler {live.namespace}/missing: There is no Deployment missing" in shown

    path = f"{live.scalers}/port"
    await live.api.patch(path, {"spec": {"metrics": {"port": 8000}}})
    await live.until_running("port", 1)


async def test_scaler_that_cannot_act_still_shields_its_replicas_and_evicts_nobody(live, proxy):
    await live.start(*nodes(1, gpus=3), flags=FAST, kubeconfig=proxy.kubeconfig)
    await live.create(server(replicas=2), scaler("chat", **SLO, minReplicas=2))
    await live.until_scaler("chat", "readyReplicas", 2)
    await live.create(deployment(pod("sweep", keys={"preemptible": "true"}), 1))
    await live.until_running("sweep")

    async def refuse_scaling(call):
        return refusal(403) if call.path.endswith("/scale") else None

    proxy.intercept = refuse_scaling
    await live.api.patch(f"{live.scalers}/chat", {"spec": {"minReplicas": 3}})
    await live.until_problem("chat", "ScaleFailed", "Cannot scale Deployment chat from 2 to 3")
    await eventually(lambda: live.events("YieldedToServing", kind="Pod"))
    await live.until_running("sweep")

    await live.api.patch(f"{live.scalers}/chat", {"spec": {"minReplicas": 9}})
    await live.until_problem("chat", "BadField")
    await live.create(pod("urgent", gpus=2, priorityClassName="system-cluster-critical"))
    await live.until_waiting("urgent")
    assert (
        await live.running("chat") == 2
        and len(await live.events("YieldedToServing", kind="Pod")) == 1
    )


@pytest.mark.parametrize("metrics", [{"path": "http://127.0.0.1/"}, {"path": "/a?b"}, {"url": "x"}])
async def test_scaler_cannot_name_a_url(live, metrics):
    with pytest.raises(GpuyardError, match=r"spec\.metrics"):
        await live.create(scaler("chat", **SLO, metrics=metrics))


async def test_queue_limit_leaves_no_pending_replicas_and_shows_in_the_status(live):
    await live.start(*nodes(1), flags=FAST)
    await live.add_queue("nlp", limit={"gpu": 2})
    await live.create(server(), scaler("chat", **SLO))
    url = await live.sandbox.expose("chat", live.namespace)
    async with generate_load(f"{url}/v2/models/chat/infer", 60):
        await live.until_problem("chat", "QueueLimit", "holds 2 GPUs, and its limit is 2 GPUs")
        await live.until_running("chat", 2)
        assert len(await live.pods()) == 2


async def test_stateful_set_is_scaled_and_what_was_learned_is_read_back_whole(live):
    await live.sandbox.add_nodes(*nodes(1))
    stateful = server(annotations={START_AFTER: "never"}) | {"kind": "StatefulSet"}
    stateful["spec"]["serviceName"] = "chat"  # Kubernetes 1.30 requires it.
    reference = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "chat"}
    await live.create(stateful, scaler("chat", **SLO, scaleTargetRef=reference, minReplicas=2))
    await live.api.patch(f"{live.scalers}/chat/status", {"status": {"learned": LEARNED}})
    await live.start(flags=FAST)

    status = await live.until_scaler("chat", "currentReplicas", 2)
    assert status["learned"] == LEARNED and status["startSeconds"] == 90
    scale = await live.get(f"/apis/apps/v1/namespaces/{live.namespace}/statefulsets/chat/scale")
    assert scale["spec"]["replicas"] == 2


async def test_leader_worker_set_grows_by_whole_groups_with_capacity_nominated_for_them(live):
    kind = {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet"}
    await define(live, *kind.values())
    await live.start(*nodes(3), flags=FAST)
    await live.create(deployment(pod("sweep", gpus=8, keys={"preemptible": "true"}), 3))
    await live.until_running("sweep", 3)

    main = container() | {"resources": {"limits": {"nvidia.com/gpu": 8}}}
    template = {"spec": pod("big", containers=[main])["spec"]}
    spec = {"replicas": 0, "leaderWorkerTemplate": {"size": 2, "workerTemplate": template}}
    await live.create(kind | {"metadata": {"name": "big"}, "spec": spec})
    await live.create(scaler("big", **SLO, scaleTargetRef=kind | {"name": "big"}))
    await live.until_running("sweep", 1)
    path = f"/apis/{kind['apiVersion']}/namespaces/{live.namespace}/leaderworkersets/big"
    await live.until_scaler("big", "currentReplicas", 1)
    assert (await live.get(path))["spec"]["replicas"] == 1

    for rank in range(2):  # As its controller would.
        labels = {"name": "big", "group-index": "0", "worker-index": str(rank)}
        labels = {f"leaderworkerset.sigs.k8s.io/{key}": value for key, value in labels.items()}
        stated = {} if rank else {SERVE: "llama-3.1-8b-h200"}
        member = pod(f"big-0-{rank}", gpus=8, labels=labels, annotations=stated)
        await make(live, member, await live.get(path))
    await live.until_running("big", 2)
    status = await live.until_scaler("big", "server", "vLLM")
    await live.until_problem("big", None)
    assert (
        status["currentReplicas"] == 1
        and len(await live.events("YieldedToServing", kind="Pod")) == 2
    )


async def test_support_example_runs_in_three_zones_on_mixed_gpus(live):
    models = "NVIDIA-L4", "NVIDIA-L40S", "NVIDIA-A10G"
    machines = [SimulatedNode(it[7:].lower(), 4, it, {ZONE: it}) for it in models]
    await live.start(*machines, flags=FAST)
    await live.sandbox.kubectl("apply", "-n", live.namespace, "-f", str(EXAMPLES / "support"))
    for name in "intent", "retriever", "guard":
        await live.until_scaler(name, "readyReplicas", 3)
        await live.until_problem(name, None)
        assert len(set(await live.where(name))) == 3


def zones():
    return [SimulatedNode(zone, labels={ZONE: zone}) for zone in "abc"]


async def test_replicas_spread_when_their_scaler_is_applied_first(live):
    await live.start(*zones(), flags=["--scrape-interval=1m"])
    await live.create(scaler("chat", **SLO, minReplicas=3))
    await live.until_problem("chat", "TargetNotFound")
    await live.create(server(replicas=3))
    assert await live.until_bound("chat", 3) == list("abc")


@pytest.mark.parametrize("replicas", [1, 3])
async def test_replicas_spread_when_their_scaler_is_applied_last(live, replicas):
    await live.start(*zones(), flags=FAST)
    await live.create(server(replicas=replicas))
    await eventually(live.pods)
    await live.api.post(live.scalers, scaler("chat", **SLO, minReplicas=3))
    assert await live.until_bound("chat", 3) == list("abc")
    assert not await live.events("FailedScheduling")


async def test_replicas_wait_for_a_scaler_that_the_watch_has_not_shown(live, proxy):
    await live.start(*zones(), flags=FAST, kubeconfig=proxy.kubeconfig)
    with proxy.lagging("inferencescalers"):
        await live.create(scaler("chat", **SLO, minReplicas=3), server(replicas=3))
        await live.create(server("plain"))
        await live.until_bound("plain")
        assert await live.bound("chat") == 0
    assert await live.until_bound("chat", 3) == list("abc")


async def test_a_new_leader_does_not_evict_replicas_whose_target_it_cannot_read_yet(live, proxy):
    async def fail_target(call):
        return refusal(500) if call.path.endswith("/horizontalpodautoscalers") else None

    first = await live.start(*nodes(1, gpus=1), flags=FAST)
    await live.create(server(keys={"preemptible": "true"}), scaler("chat", **SLO))
    await live.until_scaler("chat", "readyReplicas", 1)
    first.kill()
    await live.create(pod("urgent", priorityClassName="system-cluster-critical"))
    proxy.intercept = fail_target
    await live.start(flags=FAST, kubeconfig=proxy.kubeconfig)
    await live.until_waiting("urgent")
    assert not any(call.path.endswith("/eviction") for call in proxy.calls)
