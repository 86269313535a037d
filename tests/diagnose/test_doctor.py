"""A whole cluster: its nodes' parts, and the settings that have done no harm yet."""

from pathlib import Path

import pytest

from gpuyard.diagnose.findings import SEVERITIES
from gpuyard.model.nodes import ZONE
from gpuyard.sandbox.manifests import queue
from tests.support.cases import (
    GPU,
    ago,
    codes,
    died,
    doctor,
    gpu,
    job,
    main,
    node,
    part,
    pod,
    report,
    says,
    thing,
)

ROOT = Path(__file__).parents[2]
PARTS = "nvidia-driver-daemonset", "nvidia-device-plugin-daemonset", "nvidia-dcgm-exporter"
SERVER = main(ports=[{"containerPort": 8000}], readinessProbe={})


def service(homes=("a", "b"), container=SERVER, labels=None, **fields):
    deployment = thing("apps/v1", "Deployment", "chat", spec={"replicas": 2})
    replicas = thing("apps/v1", "ReplicaSet", "chat-1", deployment, spec={"replicas": 2})
    fields = {"owner": replicas, "container": container, "restartPolicy": "Always"} | fields
    machines = [node(zone, labels={ZONE: zone} | (labels or {}).get(zone, {})) for zone in "ab"]
    return [
        *machines,
        deployment,
        replicas,
        *(pod(f"chat-{n}", on=it, **fields) for n, it in enumerate(homes)),
    ]


def test_healthy_cluster_gives_no_finding():
    parts = [part(name, on) for name in PARTS for on in "ab"]
    training, web = job(), pod("web", 0, on="a")
    finished = pod("done", on="a", status={"phase": "Succeeded"})
    busy = "".join(
        gpu(it, "a", n, gpu_util=90, gpu_temp=60) for n, it in enumerate(["p", "chat-0"])
    )
    busy += gpu(None, "b", gpu_util=0, sm_clock=210, xid_errors=13)
    assert (
        doctor(
            *service(), *parts, training, pod(on="a", owner=training), web, finished, metrics=busy
        )
        == []
    )


def test_one_finding_stands_for_all_that_have_its_cause():
    sweep = job(pods=40)
    killed = [pod(f"p{n}", on="n0", owner=sweep, status=died(137, "OOMKilled")) for n in range(40)]
    (found,) = doctor(sweep, *killed)
    assert (found.code, len(found.objects)) == ("OutOfRam", 40)

    dark = [node(name, capacity={GPU: "0"}) for name in "abc"]
    (found,) = doctor(*dark, pod())
    assert (found.code, found.objects) == (
        "DevicePluginDown",
        [*(f"Node/{n}" for n in "abc"), "Pod/team/p"],
    )


def test_operators_parts_on_each_node():
    due = {"nvidia.com/gpu.deploy.dcgm-exporter": "true"}
    exporter = part(PARTS[2], "a")
    assert says(
        doctor(node("a"), part(PARTS[2], "a", status=died())), "OperatorPartDown", "dcgm-exporter"
    )
    assert says(
        doctor(node("a"), node("b", labels=due), exporter), "OperatorPartDown", "b should run"
    )
    assert doctor(node("b", labels=due)) == []
    new = node(capacity={GPU: "0"})
    new["metadata"]["creationTimestamp"] = ago(minutes=2)
    assert doctor(new) == []


def test_lost_and_faulty_devices():
    assert says(doctor(node(capacity={GPU: "7"})), "DevicesUnhealthy", "7 of its 8")
    fallen = [{"type": "SysLogsGPUFallenOff", "status": "True"}]
    assert says(doctor(node(conditions=fallen)), "GpuFault", "kubectl drain n0")
    (sticky,) = doctor(node(), metrics=gpu(None, xid_errors=79))
    assert (sticky.code, sticky.severity) == ("GpuFault", "warning")


def test_idle_gpus_are_listed_by_team():
    idlers = [pod(name, on="n0") for name in "pq"]
    found = doctor(node(), *idlers, metrics=gpu("p", gpu_util=0) + gpu("q", card=1, gpu_util=0))
    assert (
        says(found, "IdleGpus", "of team team", "2 idle GPUs in all") and len(found[0].objects) == 2
    )


def test_failure_of_last_week_is_forgotten():
    old = died(137, "OOMKilled", finishedAt=ago(days=7))
    assert doctor(pod(on="n0", status=old | {"phase": "Failed"})) == []
    old["containerStatuses"][0]["state"] = {"running": {}}
    assert doctor(pod(on="n0", status=old)) == []


def hpa(metric):
    spec = {"scaleTargetRef": {"name": "chat"}, "metrics": [{"pods": {"metric": {"name": metric}}}]}
    return [thing("autoscaling/v2", "HorizontalPodAutoscaler", "chat", spec=spec)]


def node_pool(home="gpu", **disruption):
    made = thing(
        "karpenter.sh/v1", "NodePool", "gpu", namespace="", spec={"disruption": disruption}
    )
    return [made, node(labels={"karpenter.sh/nodepool": home})]


def empty_pool(operator):
    wish = {"key": "karpenter.k8s.aws/instance-category", "operator": operator, "values": ["g"]}
    spec = {"template": {"spec": {"requirements": [wish]}}}
    return [thing("karpenter.sh/v1", "NodePool", "a", namespace="", spec=spec)]


def budget(reason):
    return node_pool(budgets=[{"nodes": "0", "reasons": [reason]}])


def saving_to(volume, flag="output_dir"):
    container = main(args=[f"--{flag}=/out/run"], volumeMounts=[{"name": "v", "mountPath": "/out"}])
    return [pod(on="n0", container=container, volumes=[{"name": "v", **volume}])]


def retried(**spec):
    return [owner := job(backoffLimit=0, **spec), pod(on="n0", owner=owner)]


def without_gpu(**fields):
    return [node(), pod(container=main(0, **fields), on="n0")]


def visible(value):
    return [{"name": "NVIDIA_VISIBLE_DEVICES", "value": value}]


def unwell(status):
    condition = {"type": "Ready", "status": status, "reason": "BadField", "message": "It is odd."}
    return [queue("q") | {"status": {"conditions": [condition]}}]


SPOT = {"karpenter.sh/capacity-type": "spot"}
SPARING = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
PAUSING = SERVER | {"lifecycle": {"preStop": {"exec": {"command": ["sleep", "45"]}}}}


@pytest.mark.parametrize(
    ("code", "risky", "alike"),
    [
        ("GpuNodesCrowded", without_gpu(cpu=80), [*without_gpu(cpu=80), pod("all", 8, on="n0")]),
        ("SeesUnrequestedGpus", without_gpu(env=visible("all")), without_gpu(env=visible("void"))),
        ("SeesUnrequestedGpus", without_gpu(image="nvidia/cuda"), without_gpu(image="nginx")),
        ("CheckpointsOnEmptyDir", saving_to({"emptyDir": {}}), saving_to({"nfs": {}})),
        (
            "SeesUnrequestedGpus",
            without_gpu(image="vllm/vllm-openai:v1"),
            without_gpu(image="a/vllm-router"),
        ),
        (
            "SeesUnrequestedGpus",
            without_gpu(image="tensorflow:2-gpu"),
            without_gpu(image="barracuda/a-gpu-operator"),
        ),
        (
            "CheckpointsOnEmptyDir",
            saving_to({"emptyDir": {}}, "checkpoint"),
            saving_to({"emptyDir": {}}, "resume_from_checkpoint"),
        ),
        ("HastyConsolidation", empty_pool("In"), empty_pool("NotIn")),
        ("HastyConsolidation", budget("Drifted"), budget("Underutilized")),
        ("OneEvictionFailsJob", retried(), retried(podFailurePolicy=SPARING)),
        ("HpaOnDutyCycle", hpa("DCGM_FI_DEV_GPU_UTIL"), hpa("vllm:gpu_cache_usage_perc")),
        ("HastyConsolidation", node_pool(consolidateAfter="0s"), node_pool(consolidateAfter="1h")),
        ("HastyConsolidation", node_pool(), node_pool(home="other")),
        ("ServiceInOneZone", service("aa"), service("aa", labels={"b": {ZONE: "a"}})),
        ("ServiceOnSpot", service(labels={"a": SPOT, "b": SPOT}), service(labels={"a": SPOT})),
        (
            "NoReadinessProbe",
            service(container=main(ports=SERVER["ports"])),
            service(container=main()),
        ),
        ("GraceTooShort", service(terminationGracePeriodSeconds=5), service()),
        (
            "GraceTooShort",
            service(container=PAUSING),
            service(container=PAUSING, terminationGracePeriodSeconds=90),
        ),
        ("ResourceUnwell", unwell("False"), unwell("True")),
    ],
)
def test_risk_and_its_look_alike(code, risky, alike):
    assert codes(doctor(*risky)) == [code]
    assert doctor(*alike) == []


def test_every_code_is_in_use():
    source = "".join(
        each.read_text() for each in (ROOT / "src/gpuyard/diagnose/causes").glob("*.py")
    )
    assert [code for code in SEVERITIES if f'"{code}"' not in source] == []


def test_idle_replica_is_scaled_away_and_its_service_kept():
    use = gpu("chat-0", "a", gpu_util=0) + gpu("chat-1", "b", gpu_util=80)
    assert says(doctor(*service(), metrics=use), "IdleGpus", "deployment/chat --replicas=1")


def test_object_of_an_odd_shape_is_named_and_passed_by():
    odd = thing("karpenter.sh/v1", "NodePool", "a", namespace="", spec={"disruption": "x"})
    assert "NodePool a, which cannot be decoded" in report([node(), odd]).unread[0]
    half = queue("q") | {"status": {"conditions": [{"type": "Ready"}]}}
    assert "GpuQueue q, which cannot be decoded" in report([half]).unread[0]
