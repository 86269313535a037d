"""Why a pod has no node. Each cause comes with a case that looks like it and is not."""

from gpuyard.model.nodes import ZONE
from gpuyard.model.reasons import Behind
from gpuyard.model.statuses import PendingStatus
from gpuyard.sandbox.manifests import pool, queue
from tests.support.cases import (
    GPU,
    UNSCHEDULABLE,
    ago,
    codes,
    died,
    event,
    gpu,
    job,
    main,
    node,
    ours,
    part,
    pod,
    says,
    thing,
    why,
)

H100, PRODUCT = "NVIDIA-H100-80GB-HBM3", "nvidia.com/gpu.product"
TAINT = {"key": "team", "value": "nlp", "effect": "NoSchedule"}
FULL = node(), pod("hog", 8, on="n0")


def test_gpus_held_by_a_pod_that_does_not_use_them():
    found = why(*FULL, pod(), metrics=gpu("hog", gpu_util=0))
    assert says(found, "GpusHeldIdle", "team/hog", "kubectl delete -n team pod/hog")
    assert says(
        why(*FULL, pod(), metrics=gpu("hog", gpu_util=97)), "GpusAllInUse", "team/hog (8 GPUs)"
    )
    assert says(why(*FULL, pod()), "GpusAllInUse", "not known without DCGM")


def test_gpus_free_but_scattered():
    half = [node("n0"), node("n1"), pod("a", 4, on="n0"), pod("b", 2, on="n1")]
    assert says(why(*half, pod(gpus=8)), "GpusScattered", "10 GPUs are free", "move team/b off n1")
    assert codes(why(*half, pod("c", 3, on="n0"), pod(gpus=8))) == ["GpusAllInUse"]


def test_more_gpus_than_any_node_has():
    assert says(why(node("n0"), node("n1"), pod(gpus=12)), "TooBigForAnyNode", "at most 8 a pod")
    assert codes(why(*FULL, pod(gpus=8))) == ["GpusAllInUse"]
    assert codes(why(node(gpus=0), pod())) == ["NoGpuNodes"]


def test_device_plugin_that_is_missing_or_crashing():
    bare = node(capacity={GPU: "0"})
    assert says(why(bare, pod()), "DevicePluginDown", "no device plugin pod", "would start on n0")
    found = why(bare, part(status=died()), pod())
    assert says(found, "DevicePluginDown", "CrashLoopBackOff", "kubectl logs -n gpu-operator")
    both = part(status=died()), part("nvidia-driver-daemonset", status=died())
    assert says(why(bare, *both, pod()), "DevicePluginDown", "its driver pod is not running")
    elsewhere = node("n1", capacity={GPU: "0"}, taints=[TAINT], gpus=2)
    assert codes(why(*FULL, elsewhere, pod(gpus=4))) == ["GpusAllInUse"]


def test_resource_with_another_name_on_the_nodes():
    renamed = node(capacity={GPU: "0", f"{GPU}.shared": "32"})
    assert says(why(renamed, pod()), "WrongResourceName", f"Ask for {GPU}.shared")
    partition_gpu = node(capacity={GPU: "0", "nvidia.com/mig-1g.10gb": "56"})
    assert says(why(partition_gpu, pod()), "WrongResourceName", "mig-1g.10gb")
    misspelt = pod(container=main(0, other={"nvidia.com/gpus": 1}))
    assert says(why(node(), misspelt), "WrongResourceName", f"Ask for {GPU} instead")
    assert (
        codes(why(*FULL, node("n1", capacity={GPU: "0", f"{GPU}.shared": "4"}), pod()))[0]
        != "DevicePluginDown"
    )


def test_devices_marked_unhealthy():
    found = why(node(offers={GPU: "7"}), pod(gpus=8), metrics=gpu(None, xid_errors=79))
    assert says(found, "DevicesUnhealthy", "7 of its 8 GPUs", "XID 79")
    assert says(why(node(offers={GPU: "0"}), part(), pod()), "DevicesUnhealthy")
    assert codes(why(node(gpus=7), pod(gpus=8))) == ["TooBigForAnyNode"]


def test_layout_change_in_progress():
    def changing(state):
        labels = {"nvidia.com/mig.config": "all-1g.10gb", "nvidia.com/mig.config.state": state}
        return why(node(offers={GPU: "0"}, labels=labels), pod())

    assert says(changing("pending"), "LayoutChanging")
    assert says(changing("failed"), "LayoutFailed", "all-1g.10gb")
    assert codes(changing("success")) == ["DevicePluginDown"]


def test_cpu_or_memory_that_ran_out_first():
    web = pod("web", container=main(0, cpu=90), on="n0")
    found = why(node(), web, pod(container=main(cpu=16)))
    assert says(found, "OtherResourceShort", "16 CPU", "Lower its request to 6 CPU", "team/web")
    assert says(why(node(), pod(container=main(memory="2Ti"))), "OtherResourceShort", "memory")
    assert codes(why(*FULL, web, pod(container=main(cpu=16)))) == ["GpusAllInUse"]


def test_taint_or_cordon_on_the_idle_nodes():
    assert says(why(node(taints=[TAINT]), pod()), "Tainted", "team=nlp", '"key": "team"')
    assert says(why(node(cordoned=True), pod()), "Cordoned", "kubectl uncordon n0")
    assert codes(why(*FULL, node("cpu", gpus=0, taints=[TAINT]), pod())) == ["GpusAllInUse"]
    tolerant = pod(tolerations=[{"key": "team", "operator": "Exists"}])
    assert "Tainted" not in codes(why(node(taints=[TAINT]), tolerant))


def test_affinity_to_a_model_that_is_full():
    picky, full = pod(nodeSelector={PRODUCT: H100}), (node(model=H100), pod("hog", 8, on="n0"))
    assert says(why(*full, node("n1"), picky), "SelectedNodesFull", H100, "n1 has capacity")
    assert says(why(node(), picky), "NoMatchingNode", "NVIDIA-A100")
    assert codes(why(*full, picky)) == ["GpusAllInUse"]


def burst(members, most=4, **spec):
    group = {
        "name": "a",
        "clusterAPI": {"namespace": "x", "machineDeployment": "a"},
        "maxNodes": most,
    }
    status = {"name": "a", "nodes": len(members), "members": [{"name": it} for it in members]}
    return pool("burst", group, **spec) | {"status": {"groups": [status]}}


def test_pool_that_is_reserved_for_others():
    assert says(why(node(), burst(["n0"], queues=["nlp"]), ours()), "PoolReserved", "is for nlp")
    assert "PoolReserved" not in codes(why(node(), burst(["n0"], queues=["team"]), ours()))


def test_volume_in_another_zone():
    def with_volume_in(zone):
        terms = [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}]
        spec = {"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}
        claim = thing("v1", "PersistentVolumeClaim", "data", spec={"volumeName": "pv"})
        claim["metadata"]["annotations"] = {"pv.kubernetes.io/bind-completed": "yes"}
        volume = thing("v1", "PersistentVolume", "pv", namespace="", spec=spec)
        return why(node(labels={ZONE: "a"}), claim, volume, user)

    user = pod(volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])
    assert says(with_volume_in("b"), "VolumeElsewhere", "team/data", f"{ZONE}=b")
    assert codes(with_volume_in("a")) == codes(why(node(), user)) == ["SchedulerDeclines"]
    assert says(
        why(node(), user, thing("v1", "PersistentVolumeClaim", "other", spec={})), "VolumeNotReady"
    )


def team(name="team", **spec):
    return queue(name, namespaces=[name], **spec)


def test_queue_at_its_limit():
    running = node(), ours("first", 4, on="n0")
    found = why(*running, team(limit={"gpu": 4}), ours(gpus=2))
    assert says(found, "QueueLimit", "kubectl patch gpuqueue team", '"gpu": "6"')
    assert "QueueLimit" not in codes(why(*running, team(limit={"gpu": 6}), ours(gpus=2)))
    assert "QueueLimit" not in codes(why(*running, team(limit={"gpu": 4}), pod(gpus=2)))


def test_queue_that_has_its_share():
    def holding(own):
        running = ours("own", own, on="n0"), ours("theirs", 8 - own, on="n0", namespace="other")
        return why(node(), team(), team("other"), *running, ours())

    assert says(holding(4), "FairShare", "holds 4 GPUs of 4")
    assert codes(holding(1)) == ["GpusAllInUse"]


def test_backfill_reservation_for_larger_work():
    def told(name, wait, gpus=1):
        said = UNSCHEDULABLE | {"message": wait.describe(str)}
        return ours(name, gpus, status={"conditions": [said]})

    big, cluster = (
        told("big", PendingStatus(Behind("x"), is_reserved=True), 8),
        (node(), ours("a", 4, on="n0")),
    )
    found = why(*cluster, big, told("p", PendingStatus(Behind("x"), kept_for_others=4000)))
    assert says(found, "RoomReserved", "team/big")
    assert codes(why(*cluster, big, told("p", PendingStatus(Behind("x"))))) == ["SchedulerDeclines"]


def test_pool_at_its_maximum():
    assert says(why(*FULL, burst(["n0"], most=1), ours()), "PoolAtMaximum", "maxNodes of 1")
    assert codes(why(*FULL, burst(["n0"], most=2), ours())) == ["GpusAllInUse"]
    told = event(
        pod(), "NotTriggerScaleUp", "pod didn't trigger scale-up: 1 max node group size reached"
    )
    assert codes(why(*FULL, pod(), told)) == ["PoolAtMaximum", "GpusAllInUse"]


def test_gang_whose_missing_pods_will_never_be_created():
    def ranks(size, owner):
        return [
            ours(name, owner=owner, keys={"gang": "g", "gang-size": str(size)}) for name in "pq"
        ]

    small, capped = job(pods=2), job(pods=4)
    assert says(why(node(), small, *ranks(4, small)), "GangIncomplete", "Its Job makes only 2")
    told = event(
        capped, "FailedCreate", 'pods "x" is forbidden: exceeded quota: gpus, requested: 1'
    )
    assert codes(why(node(), capped, told, *ranks(4, capped))) == [
        "QuotaExceeded",
        "GangIncomplete",
    ]
    assert says(why(node(gpus=1), small, *ranks(2, small)), "GangTooBig", "needs 2 pods")
    assert says(why(*FULL, small, *ranks(2, small)), "GpusAllInUse", "needs 2 pods")


def test_another_schedulers_gang_is_known_by_its_pod_group():
    group = thing("scheduling.volcano.sh/v1beta1", "PodGroup", "g", spec={"minMember": 3})
    member = {"schedulerName": "volcano", "annotations": {"scheduling.k8s.io/group-name": "g"}}
    assert says(why(node(), group, pod(**member)), "GangIncomplete", "3 pods")
    assert codes(why(node(), pod(**member))) == ["SchedulerDeclines"]


def test_causes_that_only_together_keep_it_waiting_are_all_given():
    found = why(node(taints=[TAINT]), pod(container=main(cpu=200), nodeSelector={"disk": "fast"}))
    assert codes(found) == ["OtherResourceShort", "Tainted", "NoMatchingNode"]


def test_constraints_on_other_pods_and_gpus_are_found_by_trying_without_them():
    apart = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": {"app": "a"}},
    }
    shy = pod(
        affinity={"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    )
    assert says(why(node(), pod("a", on="n0", labels={"app": "a"}), shy), "PeerRules", "app=a")
    assert says(why(node(), ours(keys={"min-cuda": "13.0"})), "GpuTooOld", "12.8, below its 13.0")
    partition_gpu = node(capacity={GPU: "32"}, labels={"nvidia.com/gpu.replicas": "4"})
    assert says(why(partition_gpu, ours()), "WrongGpuKind", "time-sliced")
    assert codes(why(partition_gpu, pod())) == ["SchedulerDeclines"]
    keys = {"gang": "g", "gang-size": "2", "topology-required": ZONE}
    zones = [node(name, 1, labels={ZONE: name}) for name in "ab"]
    assert says(why(*zones, ours("p", keys=keys), ours("q", keys=keys)), "DomainTooSmall", ZONE)


def test_pod_that_no_scheduler_looks_at():
    silent = pod(schedulerName="gpuyrad", status={"conditions": []})
    assert says(why(node(), silent), "SchedulerAbsent", "gpuyrad")
    silent["metadata"]["creationTimestamp"] = ago(seconds=2)
    assert why(node(), silent) == []
    assert codes(why(node(), pod(schedulingGates=[{"name": "a/b"}]))) == ["Gated"]
    assert says(why(node(), ours(keys={"gang-size": "x"})), "PodRejected", "'x' is not")


def test_pod_that_could_never_start_is_not_told_to_wait():
    misspelt = pod(nodeSelector={PRODUCT: "A100"})
    assert says(why(*FULL, misspelt), "NoMatchingNode", f"{PRODUCT}=A100,", "NVIDIA-A100")
    assert says(why(node(taints=[TAINT]), FULL[1], pod()), "Tainted", '"key": "team"')
    assert says(why(*FULL, pod(container=main(memory="9Ti"))), "TooBigForAnyNode", "9Ti memory")
    small = node("n1", 4, model=H100)
    picky = pod(gpus=8, nodeSelector={PRODUCT: H100})
    assert says(why(*FULL, small, picky), "TooBigForAnyNode", "that it selects has 4")
    assert codes(why(node(cordoned=True), FULL[1], pod())) == ["GpusAllInUse"]
    assert codes(why(node(offers={GPU: "7"}), pod("a", on="n0"), pod(gpus=8))) == ["GpusAllInUse"]


def test_pool_that_is_scaling_up_from_nothing():
    def told(reason, minutes):
        return event(pod(), reason, f"{reason} gpu-pool") | {"lastTimestamp": ago(minutes=minutes)}

    empty = node("cpu", gpus=0), pod()
    assert codes(why(*empty, told("TriggeredScaleUp", 2))) == ["RoomComing"]
    assert codes(why(*empty, event(pod(), "Nominated", "of no date"))) == ["RoomComing"]
    assert codes(why(*empty, told("TriggeredScaleUp", 40))) == ["NoGpuNodes"]
    assert says(why(*empty, told("FailedScaleUp", 1), told("TriggeredScaleUp", 2)), "ScaleUpFailed")
    assert says(why(*empty, told("TriggeredScaleUp", 1), told("FailedScaleUp", 2)), "RoomComing")
    bare = node(capacity={GPU: "0"})
    assert codes(why(*empty, bare, told("Nominated", 1))) == ["DevicePluginDown"]
    bare["metadata"]["creationTimestamp"] = ago(minutes=2)
    assert says(why(*empty, bare), "RoomComing", "n0 is new")


def test_pod_that_has_preempted_waits_for_its_victims():
    victim, nominee = pod("hog", 8, on="n0"), pod(status={"nominatedNodeName": "n0"})
    assert codes(why(node(), victim, nominee)) == ["GpusAllInUse"]
    victim["metadata"]["deletionTimestamp"] = ago(seconds=1)
    assert says(why(node(), victim, nominee), "RoomComing", "team/hog to stop")


def test_free_capacity_is_not_asserted_where_it_was_not_all_seen():
    said = UNSCHEDULABLE | {"message": f"0/1 nodes are available: 1 Insufficient {GPU}."}
    assert says(why(node(), pod(status={"conditions": [said]})), "SchedulerDeclines", "all namesp")
    dra_pod = pod(gpus=0, resourceClaims=[{"name": "gpu", "resourceClaimName": "c"}])
    assert says(why(node(), dra_pod), "SchedulerDeclines", "describe resourceclaims")
