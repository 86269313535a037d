"""Settings that have done no harm yet."""

import json
import math
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from gpuyard.diagnose import kinds
from gpuyard.diagnose.case import Case, Owner
from gpuyard.diagnose.causes.nodes import has_gpus, part_of
from gpuyard.diagnose.findings import Cause, some
from gpuyard.diagnose.objects import Container, Loose, Pod
from gpuyard.kube import cards
from gpuyard.kube.amounts import default_requests, pod_amounts
from gpuyard.kube.conditions import failures_in
from gpuyard.kube.declarations.jobs import JobObject
from gpuyard.kube.declarations.words import is_gpu_pod
from gpuyard.kube.remit import is_daemon
from gpuyard.model.nodes import ZONE, Node
from gpuyard.model.resources import CPU, GPU, MEMORY, describe
from gpuyard.model.units import counted, parse_duration

_CHECKPOINTS = re.compile(r"checkpoint|ckpt", re.IGNORECASE)
_SAVES_TO = re.compile(r"(?:checkpoint|ckpt|output|save)[\w-]{0,20}[= ](/\S+)", re.IGNORECASE)
_CUDA_IMAGE = re.compile(r"cuda|nvcr\.io/nvidia/(pytorch|tensorflow|triton)|vllm|-gpu\b")
_DUTY_CYCLE = re.compile(r"gpu_?util|duty_cycle|GR_ENGINE_ACTIVE", re.IGNORECASE)
_GPU_POOL = re.compile(r'gpu|nvidia|"[pg]\d?[a-z]{0,3}(\.\w+)?"')
_SPOT = {
    "karpenter.sh/capacity-type": "spot",
    "eks.amazonaws.com/capacityType": "SPOT",
    "cloud.google.com/gke-spot": "true",
    "cloud.google.com/gke-preemptible": "true",
    "kubernetes.azure.com/scalesetpriority": "spot",
}
_USUAL_GRACE, _HASTY = 30, 300.0


def risks_of_pod(case: Case, pod: Pod) -> Iterator[Cause]:
    if pod.has_ended or is_daemon(pod) or part_of(pod) or cards.is_holder(pod):
        return
    if not is_gpu_pod(pod):
        yield from _sees_gpus(case, pod)
        return
    yield from _checkpoints(pod)
    owners = case.owners_of(pod.metadata)
    if owners and owners[0].kind == kinds.JOB and owners[-1].kind.group == "batch":
        yield from _fragile_job(case, owners[0])
    if is_replica(case, pod):
        yield from _of_service(case, pod, owners[-1])


def is_replica(case: Case, pod: Pod) -> bool:
    owner = pod.metadata.controller
    return (
        owner is not None
        and owner.kind == "ReplicaSet"
        and any(it.ports for it in pod.spec.containers)
    )


def crowding_of(case: Case, node: Node) -> Iterator[Cause]:
    """Only while it strands a GPU."""
    if not node.allocatable.get(GPU):
        return
    for pod in case.residents[node.name]:
        default_requests(pod.spec)
    held = [(pod, pod_amounts(pod, [])) for pod in case.residents[node.name]]
    free = node.allocatable[GPU] - sum(amounts[GPU] for _, amounts in held)
    others = [(pod, amounts) for pod, amounts in held if not (is_gpu_pod(pod) or is_daemon(pod))]
    for resource in (CPU, MEMORY) if free > 0 else ():
        taken, whole = sum(it[resource] for _, it in others), node.allocatable.get(resource, 0)
        if taken > whole / 2 > 0:
            largest = sorted(others, key=lambda each: -each[1][resource])
            yield Cause(
                "GpuNodesCrowded",
                f"Pods without GPUs hold {describe(resource, taken)} of "
                f"{describe(resource, whole)} "
                f"on {node.name}, beside {counted(free, 'free GPU')}.",
                f"Taint the GPU nodes with {GPU}:NoSchedule, or use gpuyard run "
                "--keep-gpu-nodes-clear.",
                [f"They are {some(pod.metadata.key for pod, _ in largest)}."],
                "",
            )
            return


def risks_of_autoscalers(case: Case) -> Iterator[tuple[Owner, str, Cause]]:
    """Each with the name of its target."""
    for kind in kinds.HPA, kinds.SCALED_OBJECT:
        for each in case.snapshot.all(kind, Loose).values():
            stated = json.dumps(
                [
                    each.spec,
                    each.metadata.annotations.get("autoscaling.alpha.kubernetes.io/metrics"),
                ]
            )
            if (match := _DUTY_CYCLE.search(stated)) and not each.metadata.owner_references:
                target = each.spec.get("scaleTargetRef")
                cause = Cause(
                    "HpaOnDutyCycle",
                    f"{each.metadata.key} scales on the GPU's duty cycle ({match[0]}), which reads "
                    "near 100% at any load that keeps one request running.",
                    "Scale on the server's queue or latency, as an InferenceScaler does.",
                    likeness="",
                )
                yield (
                    Owner(kind, each.metadata),
                    str(target.get("name")) if isinstance(target, dict) else "",
                    cause,
                )


def risks_of_node_pools(case: Case) -> Iterator[tuple[Owner, Cause]]:
    with_gpus = {
        it.labels.get("karpenter.sh/nodepool") for it in case.nodes.values() if has_gpus(it)
    }
    for name, pool in case.snapshot.all(kinds.NODE_POOL, Loose).items():
        disruption = pool.spec.get("disruption") or {}
        after, policy = (
            disruption.get("consolidateAfter", "0s"),
            disruption.get("consolidationPolicy"),
        )
        is_barred = any(it == {"nodes": "0"} for it in disruption.get("budgets") or ())
        is_of_gpus = name in with_gpus or _GPU_POOL.search(json.dumps(pool.spec.get("template")))
        if is_of_gpus and policy != "WhenEmpty" and not is_barred and _seconds(after) < _HASTY:
            patch = json.dumps(
                {
                    "spec": {
                        "disruption": {
                            "consolidationPolicy": "WhenEmpty",
                            "consolidateAfter": "30m",
                        }
                    }
                }
            )
            yield (
                Owner(kinds.NODE_POOL, pool.metadata),
                Cause(
                    "HastyConsolidation",
                    f"Karpenter may evict the pods of the GPU pool {name} to repack them, {after} "
                    "after any change.",
                    shlex.join(["kubectl", "patch", "nodepool", name, "--type=merge", "-p", patch]),
                ),
            )


def troubles_of_our_resources(case: Case) -> Iterator[tuple[Owner, Cause]]:
    for kind in kinds.QUEUE, kinds.SCALER, kinds.POOL:
        for each in case.snapshot.all(kind, Loose).values():
            if said := list(failures_in(each.status).values()):
                fix = "Its conditions have the details: gpuyard status"
                yield Owner(kind, each.metadata), Cause("ResourceUnwell", said[0], fix, said[1:])


def _sees_gpus(case: Case, pod: Pod) -> Iterator[Cause]:
    node = case.nodes.get(pod.spec.node_name)
    if not (node and has_gpus(node)) or pod.spec.resource_claims:
        return
    for container in pod.spec.containers:
        stated = container.variable(cards.VISIBLE_DEVICES)
        is_implied = stated is None and _CUDA_IMAGE.search(container.image)
        if is_implied or (stated or "") not in cards.NO_DEVICES:
            how = (
                f"its image is a CUDA one, and those set {cards.VISIBLE_DEVICES}=all"
                if is_implied
                else f"it sets {cards.VISIBLE_DEVICES}={stated}"
            )
            yield Cause(
                "SeesUnrequestedGpus",
                f"{pod.metadata.key} asks for no GPU, yet under NVIDIA's runtime it sees those of "
                f"{node.name}: {how}.",
                f"Set {cards.VISIBLE_DEVICES}=void in its env, as gpuyard's webhook does.",
                likeness=pod.metadata.namespace,
            )
            return


def _checkpoints(pod: Pod) -> Iterator[Cause]:
    scratch = {each.name for each in pod.spec.volumes if each.empty_dir is not None}
    for container in pod.spec.containers:
        said = " ".join(
            [
                *container.command,
                *container.args,
                *(f"{it.name}={it.value}" for it in container.env),
            ]
        )
        named = [
            it.mount_path
            for it in container.volume_mounts
            if _CHECKPOINTS.search(it.name + it.mount_path)
        ]
        for path in (
            (*_SAVES_TO.findall(said), *named) if pod.spec.restart_policy != "Always" else ()
        ):
            if _volume_under(container, path) in scratch:
                yield Cause(
                    "CheckpointsOnEmptyDir",
                    f"It saves to {path}, an emptyDir, which goes with the pod at any eviction.",
                    "Save checkpoints to a PersistentVolumeClaim or to object storage.",
                )
                return


def _volume_under(container: Container, path: str) -> str | None:
    above = (
        it
        for it in container.volume_mounts
        if f"{path}/".startswith(f"{it.mount_path.rstrip('/')}/")
    )
    deepest = max(above, key=lambda each: len(each.mount_path), default=None)
    return deepest.name if deepest else None


def _fragile_job(case: Case, owner: Owner) -> Iterator[Cause]:
    job = case.snapshot.all(kinds.JOB, JobObject).get(owner.metadata.key)
    if job and job.retries() == 0:
        yield Cause(
            "OneEvictionFailsJob",
            f"The Job {owner.metadata.key} has no retry left, and an eviction counts as a failure.",
            "Give it podFailurePolicy: {rules: [{action: Ignore, onPodConditions: [{type: "
            "DisruptionTarget}]}]}",
            [
                f"Its backoffLimit is {job.spec.backoff_limit}, and {job.status.failed} pods have "
                "failed."
            ],
        )


def _of_service(case: Case, pod: Pod, owner: Owner) -> Iterator[Cause]:
    name, grace = owner.metadata.key, pod.spec.termination_grace_period_seconds
    replicas = [each for each in case.pods_of(owner) if each.holds_room]
    first = next(iter(replicas), pod)
    if pod is not first:
        return  # They are the service's risks, and each is looked for once.
    homes = [case.nodes[it.spec.node_name] for it in replicas if it.spec.node_name in case.nodes]
    zones = {node.labels.get(ZONE) for node in homes}
    if len(homes) > 1 and len(zones) == 1 and None not in zones and len(_gpu_zones(case)) > 1:
        fix = f"Add a topologySpreadConstraint over {ZONE}."
        yield Cause(
            "ServiceInOneZone",
            f"All {len(homes)} replicas of {name} are in zone {zones.pop()}.",
            fix,
        )
    if homes and all(
        any(it.labels.get(key) == spot for key, spot in _SPOT.items()) for it in homes
    ):
        fix = "Keep the replicas that it cannot do without on on-demand nodes."
        yield Cause(
            "ServiceOnSpot",
            f"Every replica of {name} is on a spot node, and those can go together.",
            fix,
        )
    if not any(each.readiness_probe or each.startup_probe for each in pod.spec.containers):
        message = (
            f"{name} has no readiness probe, so a replica gets requests while it loads its model."
        )
        yield Cause(
            "NoReadinessProbe", message, "Add a readinessProbe on the server's health path."
        )
    if grace < _USUAL_GRACE or grace <= _pause_before_stop(pod):
        message = (
            f"A replica of {name} has {grace} s to stop, which cuts off the requests that it holds."
        )
        yield Cause(
            "GraceTooShort",
            message,
            "Set terminationGracePeriodSeconds above its preStop pause and its longest request, "
            "such as 120.",
        )


def _pause_before_stop(pod: Pod) -> int:
    hooks = json.dumps([(each.lifecycle or {}).get("preStop") for each in pod.spec.containers])
    return max(map(int, re.findall(r"sleep\W{1,4}(?:seconds\W{1,4})?(\d{1,6})", hooks)), default=0)


@lru_cache(1)
def _gpu_zones(case: Case) -> set[str]:
    return {it.labels[ZONE] for it in case.nodes.values() if ZONE in it.labels and has_gpus(it)}


def _seconds(text: object) -> float:
    with suppress(ValueError):
        return parse_duration(str(text))
    return math.inf  # Never.
