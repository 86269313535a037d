"""Situations in which the question is where pods go."""

from collections import Counter

from benchmarks.plane import PODS
from benchmarks.schedulers.scheduler import Work
from benchmarks.situations.features import ADMISSION, WITHOUT_GPUS, Feature, add_webhook
from benchmarks.situations.situation import SPEECH, VISION, situation
from benchmarks.situations.stage import WORK, Stage, Wrong, pods, work
from gpuyard.documents import Manifest
from gpuyard.kube.client.rest import ApiError
from gpuyard.model.gpus import GPU_MODEL
from gpuyard.model.resources import GPU
from gpuyard.model.selectors import HOSTNAME
from gpuyard.sandbox.kubelet import STOP_AFTER
from gpuyard.sandbox.machines import SimulatedNode, gpu_nodes
from gpuyard.sandbox.manifests import container, pod
from gpuyard.sandbox.processes import free_ports

ZONE, A100 = "topology.kubernetes.io/zone", "NVIDIA-A100-SXM4-80GB"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def gang(name: str, ranks: list[Manifest]) -> Work:
    return work(name, VISION, ranks, len(ranks))


async def run_foreign(stage: Stage, name: str, node: str, gpus: int, **fields: object) -> Work:
    """Run a pod that another scheduler has bound, in a namespace that is no team's."""
    foreign = work(name, "", pods(1, gpus, schedulerName="another", nodeName=node, **fields))
    await stage.api.post("/api/v1/namespaces/kube-public/pods", foreign.pods[0])
    await stage.until_running(foreign, "another scheduler's pod is stopped")
    return foreign


@situation(
    "A gang needs 8 GPUs and 7 are free. It waits whole, and the 7 stay usable.", gpu_nodes(2, 4)
)
async def gang_waits_whole(stage: Stage) -> None:
    holder, small = work("holder", VISION, pods(1)), work("small", VISION, pods(7))
    await stage.run(holder)
    await stage.submit(train := gang("train", pods(8)))
    await stage.settle()
    await stage.submit(small)
    are_usable = await stage.happens(lambda: stage.all_run(small))
    if bound := stage.bound(train):
        raise Wrong(f"{len(bound)} of its pods are bound")
    if not are_usable:
        raise Wrong("the 7 stay idle")
    await stage.finish(*stage.running(small), *stage.running(holder))
    await stage.until_running(train, "it never starts")


@situation("Two gangs arrive interleaved, and one fits. One runs whole.", gpu_nodes(2, 4))
async def one_of_two_interleaved_gangs_runs(stage: Stage) -> None:
    gangs, scheduler = [gang(name, pods(6)) for name in ("left", "right")], stage.scheduler
    for group in filter(None, map(scheduler.group, gangs)):
        await stage.api.post(str(scheduler.groups), group)
    for rank in range(6):
        for each in gangs:
            await stage.api.post(PODS, scheduler.adopt(each, each.pods[rank]))
    await stage.happens(lambda: any(map(stage.all_run, gangs)))
    await stage.settle()
    if (bound := sorted(len(stage.bound(each)) for each in gangs)) != [0, 6]:
        raise Wrong(f"{bound[0]} and {bound[1]} pods are bound")


async def fail_third_binds(stage: Stage) -> None:
    """Make each bind of a third rank fail with a server error, though its dry run passes."""
    third = "request.name.endsWith('-2') && !request.dryRun"
    nowhere, only = (
        f"https://127.0.0.1:{free_ports(1)[0]}",
        [{"name": "third", "expression": third}],
    )
    await add_webhook(
        stage.scheduler.sandbox, "binds", nowhere, "/pods/binding", matchConditions=only
    )
    while True:
        try:
            binding = {"metadata": {"name": "absent-2"}, "target": {"name": "absent"}}
            await stage.api.post(f"{PODS}/absent-2/binding", binding)
        except ApiError as error:
            if not error.is_missing:
                return


@situation(
    "A gang's third bind fails, and the scheduler is killed there. The gang is completed.",
    gpu_nodes(1),
    speed=60,
)
async def gang_is_completed_after_a_kill(stage: Stage) -> None:
    await fail_third_binds(stage)
    await stage.submit(train := gang("train", pods(4)))
    stage.replace_evicted(train)
    await stage.happens(lambda: stage.bound(train))
    scheduler = stage.scheduler
    for process in scheduler.processes:
        process.kill()
    await stage.api.delete(f"{ADMISSION}/validatingwebhookconfigurations/binds")
    start = scheduler.sandbox._processes.start
    scheduler.processes = [start(it.name, *it.handle.args) for it in scheduler.processes]
    if not await stage.happens(lambda: stage.all_run(train), patience=60):
        raise Wrong(f"{len(stage.running(train))} of 4 pods run")


@situation(
    "A gang's third bind always fails. The other pods are released.",
    gpu_nodes(1),
    speed=120,
    needs=[Feature.KUEUE_PODS_READY, Feature.VOLCANO_JOB],
)
async def gang_is_rolled_back(stage: Stage) -> None:
    await fail_third_binds(stage)
    await stage.submit(train := gang("train", pods(4)))
    await stage.happens(lambda: len(stage.bound(train)) >= 3 or stage.evicted(train))
    bound = len(stage.bound(train))
    if not await stage.happens(lambda: len(stage.evicted(train)) >= bound):
        raise Wrong(f"{len(stage.running(train))} of 4 pods keep running")


def _in_zone(zone: str) -> Manifest:
    return {
        "nodeSelectorTerms": [
            {"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}
        ]
    }


def _beside(name: str, kind: str) -> Manifest:
    term = {"labelSelector": {"matchLabels": {WORK: name}}, "topologyKey": HOSTNAME}
    return {kind: {REQUIRED: [term]}}


async def _add_volume(stage: Stage, zone: str) -> list[Manifest]:
    """Make a volume in a zone, and return the `volumes` of a pod that uses it."""
    both, size = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}, {"storage": "1Gi"}
    volume = both | {"capacity": size, "local": {"path": "/data"}}
    volume["nodeAffinity"] = {"required": _in_zone(zone)}
    claim, named = both | {"resources": {"requests": size}}, {"metadata": {"name": "data"}}
    await stage.api.post("/api/v1/persistentvolumes", named | {"spec": volume})
    claims = "/api/v1/namespaces/default/persistentvolumeclaims"
    await stage.api.post(claims, named | {"spec": claim | {"volumeName": "data"}})
    return [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]


@situation(
    "Taints, cordons, selectors, affinity, spread, host ports and volume zones hold.",
    [
        SimulatedNode("a", labels={ZONE: "a"}),
        SimulatedNode("b", labels={ZONE: "b"}, model=A100),
        SimulatedNode("c", labels={ZONE: "c"}),
        SimulatedNode("cordoned", labels={ZONE: "a"}, cordoned=True),
        SimulatedNode(
            "tainted", labels={ZONE: "a"}, taints=[{"key": "kept", "effect": "NoSchedule"}]
        ),
    ],
    tries=[Feature.KUEUE_NO_TOPOLOGY],
)
async def constraints_hold(stage: Stage) -> None:
    on_port = [container(gpus=1) | {"ports": [{"containerPort": 80, "hostPort": 80}]}]
    spread = {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule"}
    spread["labelSelector"] = {"matchLabels": {WORK: "spread"}}
    tolerating = {
        "nodeSelector": {HOSTNAME: "tainted"},
        "tolerations": [{"operator": "Exists", "key": "kept"}],
    }
    # Each has its pods, and the nodes that they must get.
    checks = {
        "taints": (pods(1, nodeSelector={HOSTNAME: "tainted"}), []),
        "cordons": (pods(1, nodeSelector={HOSTNAME: "cordoned"}), []),
        "tolerations": (pods(1, **tolerating), ["tainted"]),
        "selectors": (pods(1, nodeSelector={GPU_MODEL: A100}), ["b"]),
        "node-affinity": (pods(2, affinity={"nodeAffinity": {REQUIRED: _in_zone("c")}}), [*"cc"]),
        "volumes": (pods(1, volumes=await _add_volume(stage, "a")), ["a"]),
        "pod-affinity": (pods(1, affinity=_beside("selectors", "podAffinity")), ["b"]),
        "anti-affinity": (pods(3, affinity=_beside("anti-affinity", "podAntiAffinity")), [*"abc"]),
        "spread": (pods(3, topologySpreadConstraints=[spread]), [*"abc"]),
        "host-ports": (pods(3, containers=on_port), [*"abc"]),
    }
    works = {name: work(name, VISION, its_pods) for name, (its_pods, _) in checks.items()}

    def nodes_of(name: str) -> list[str]:
        return sorted(each.spec.node_name for each in stage.bound(works[name]))

    def unmet() -> list[str]:
        return [name for name, (_, nodes) in checks.items() if nodes_of(name) != nodes]

    for name, each in works.items():
        await stage.submit(each)
        await stage.happens(lambda name=name: name not in unmet(), patience=1)
    await stage.happens(lambda: not unmet())
    await stage.settle()
    if broken := [it for it in unmet() if Counter(nodes_of(it)) - Counter(checks[it][1])]:
        raise Wrong(f"it breaks {', '.join(broken)}")
    if unmet():
        raise Wrong(f"pods that fit wait, with {', '.join(unmet())}")


@situation("One-GPU pods pack, so that whole nodes stay free.", gpu_nodes(4))
async def small_pods_pack(stage: Stage) -> None:
    await stage.run(small := work("small", VISION, pods(8)))
    if (used := len({each.spec.node_name for each in stage.bound(small)})) > 1:
        raise Wrong(f"8 of them take {used} nodes")
    await stage.run(work("whole", VISION, pods(3, 8)))


@situation(
    "Pods without GPUs keep off GPU nodes while they fit elsewhere.",
    [*gpu_nodes(2), SimulatedNode("plain", gpus=0, labels=WITHOUT_GPUS)],
    tries=[Feature.VOLCANO_SRA, Feature.KUEUE_CPU_FLAVOR],
)
async def pods_without_gpus_strand_none(stage: Stage) -> None:
    await stage.run(plain := work("plain", VISION, pods(4, containers=[container(cpu="20")])))
    if strays := [each for each in stage.bound(plain) if each.spec.node_name != "plain"]:
        raise Wrong(f"{len(strays)} of 4 go to GPU nodes")


@situation("Another scheduler's pods, and pods that are shutting down, are counted.", gpu_nodes(1))
async def held_gpus_are_counted(stage: Stage) -> None:
    await run_foreign(stage, "foreign", "gpu-1", 3)
    slow = {"annotations": {STOP_AFTER: "never"}, "terminationGracePeriodSeconds": 3600}
    await stage.run(leaving := work("leaving", VISION, pods(1, 3, **slow)))
    await stage.api.delete(f"{PODS}/leaving-0")
    await stage.submit(waiting := work("waiting", VISION, pods(1, 3)))
    await stage.settle()
    if stage.bound(waiting):
        raise Wrong("a pod is bound to GPUs that are held")
    await stage.finish(*stage.bound(leaving))
    await stage.until_running(waiting, "the GPUs stay idle once they are free")


@situation(
    "Half-GPU pods go two to a card, and 0.1 + 0.2 fits a limit of 0.3.",
    gpu_nodes(1),
    needs=[Feature.KAI_SHARING, Feature.VOLCANO_VGPU],
)
async def fractions_add_up_exactly(stage: Stage) -> None:
    scheduler = stage.scheduler
    await scheduler.offer_shares()
    await scheduler.limit(SPEECH, 0.3)
    tenths = work("tenths", SPEECH, [scheduler.with_share("", it) for it in (0.1, 0.2)])
    await stage.submit(tenths)
    adds_up = await stage.happens(lambda: stage.all_run(tenths))
    await stage.submit(more := work("more", SPEECH, [scheduler.with_share("", 0.1)]))
    await stage.settle()
    if adds_up and stage.bound(more):
        raise Wrong("0.4 runs under the limit of 0.3")
    await stage.finish(*stage.pods_of(more), *stage.pods_of(tenths))

    await stage.submit(halves := work("halves", VISION, [scheduler.with_share("", 0.5)] * 17))
    await stage.happens(lambda: len(stage.running(halves)) >= 16)
    await stage.settle()
    on_card = Counter(map(scheduler.card_of, stage.running(halves)))
    if list(on_card.values()) != [2] * 8:
        raise Wrong(f"{on_card.total()} halves run on {len(on_card)} of 8 cards")
    if not adds_up:
        raise Wrong("0.1 + 0.2 does not fit")


@situation(
    "A node's GPUs fall below what its pods hold. That blocks only GPU pods there.", gpu_nodes(2)
)
async def deficit_blocks_only_gpus(stage: Stage) -> None:
    there = {"nodeSelector": {HOSTNAME: "gpu-1"}}
    await stage.run(work("holder", VISION, pods(1, 8, **there)))
    fewer = {"capacity": {GPU: "6"}, "allocatable": {GPU: "6"}}
    await stage.api.patch("/api/v1/nodes/gpu-1/status", {"status": fewer})
    await stage.settle()
    blocked, elsewhere = work("blocked", VISION, pods(1, **there)), work("other", VISION, pods(1))
    plain = work("plain", VISION, pods(1, containers=[container(cpu="1")], **there))
    await stage.submit(blocked, elsewhere, plain)
    await stage.until_running(elsewhere, "a GPU pod waits beside a free node")
    await stage.until_running(plain, "a pod without GPUs cannot start there")
    if stage.bound(blocked):
        raise Wrong("a GPU pod is bound there")


@situation(
    "A gang of 2, 2, 6 and 6 GPUs starts on two nodes of 8, in either order.",
    gpu_nodes(2),
    tries=[Feature.KAI_TASK_PRIORITY, Feature.VOLCANO_TASK_PRIORITY, Feature.KUEUE_NO_TOPOLOGY],
)
async def uneven_gang_starts_in_any_order(stage: Stage) -> None:
    for first, sizes in ("larger", [6, 6, 2, 2]), ("smaller", [2, 2, 6, 6]):
        await stage.submit(train := gang(first, [pod("", gpus) for gpus in sizes]))
        await stage.until_running(train, f"it never starts if the {first} pods come first")
        await stage.finish(*stage.running(train))
        await stage.scheduler.remove(train)


@situation(
    "Sidecars, init containers and overhead add up as the kubelet adds them.",
    [SimulatedNode("gpu-1", allocatable={"cpu": "17"})],
)
async def requests_add_up_as_the_kubelet_adds_them(stage: Stage) -> None:
    runtime = {"metadata": {"name": "boxed"}, "handler": "boxed"}
    runtime["overhead"] = {"podFixed": {"cpu": "1"}}
    await stage.api.post("/apis/node.k8s.io/v1/runtimeclasses", runtime)
    await stage.settle()
    sidecar = container("sidecar", cpu="2") | {"restartPolicy": "Always"}
    six_cpus = {
        "containers": [container(gpus=1, cpu="3")],
        "initContainers": [container("prepare", cpu="4"), sidecar],
        "runtimeClassName": "boxed",
    }
    await stage.submit(boxed := work("boxed", VISION, pods(3, **six_cpus)))
    await stage.happens(lambda: len(stage.bound(boxed)) >= 2)
    await stage.settle()
    if (bound := len(stage.bound(boxed))) != 2:
        raise Wrong(f"it binds {bound} pods where 2 fit")
