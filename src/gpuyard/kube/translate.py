"""Pods and nodes of the API, as the model's."""

from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache

from gpuyard.kube.amounts import pod_amounts, read_amounts
from gpuyard.kube.constraints import rules_of
from gpuyard.kube.keys import PREFIX, Keys, Source, a_count, a_fraction, a_name
from gpuyard.kube.objects import NodeObject, PodObject
from gpuyard.model.nodes import CORDON, Effect, Node, Taint
from gpuyard.model.pods import Gang, Phase, Pod, Seat, Shape
from gpuyard.model.reasons import Gated, Invalid, Reason, Unsupported
from gpuyard.model.resources import Request
from gpuyard.model.selectors import Selector
from gpuyard.model.units import parse_quantity

SCHEDULER_NAME = "gpuyard"

_INDEX_KEYS = "batch.kubernetes.io/job-completion-index", "apps.kubernetes.io/pod-index"
# Placing a pod without regard to one of these would put it where it must not run.
_UNSUPPORTED_KEYS = (
    "gpu-fraction",
    "gpu-memory",
    "topology-required",
    "min-cuda",
    "min-compute-capability",
    "min-gpu-memory",
)


def is_ours(pod: PodObject) -> bool:
    return pod.spec.scheduler_name == SCHEDULER_NAME


def to_pod(pod: PodObject, owners: Sequence[Source] = ()) -> Pod:
    """`owners` runs from the pod's own up to the topmost."""
    metadata, spec = pod.metadata, pod.spec
    faults: list[str] = []
    keys = Keys([Source("Pod", metadata), *owners] if is_ours(pod) else [], faults)
    scheduled = pod.condition("PodScheduled")
    started = (scheduled and scheduled.last_transition_time) or metadata.creation_timestamp
    stated = metadata.labels | metadata.annotations
    return Pod(
        uid=metadata.uid,
        name=metadata.name,
        namespace=metadata.namespace,
        shape=_shared(Shape(Request.of(pod_amounts(pod, faults)), rules_of(pod))),
        created=_seconds(metadata.creation_timestamp) or 0.0,
        labels=metadata.labels,
        claims=_claims(pod),
        priority=spec.priority,
        managed=is_ours(pod),
        gang=_gang(pod, owners, keys),
        owner=metadata.controller.uid if metadata.controller else None,
        index=next((stated[key] for key in _INDEX_KEYS if key in stated), None),
        phase=_phase(pod),
        seat=Seat(spec.node_name) if spec.node_name else None,
        started=_seconds(started) if spec.node_name else None,
        ended=_ended(pod),
        obstacle=None if spec.node_name else _obstacle(pod, keys, faults),
    )


def to_node(
    node: NodeObject, selector: Selector, volume_limits: dict[str, int], faults: list[str]
) -> Node:
    taints = (Taint(each.key, each.value, Effect(each.effect)) for each in node.spec.taints)
    return Node(
        name=node.metadata.name,
        allocatable=dict(read_amounts(node.status.allocatable, faults)),
        labels=node.metadata.labels,
        # The cordon's taint follows it in and out after a delay.
        taints=tuple(each for each in taints if not (each == CORDON and node.spec.unschedulable)),
        cordoned=node.spec.unschedulable,
        managed=selector.matches(node.metadata.labels),
        volume_limits=volume_limits,
    )


@lru_cache(maxsize=4096)
def _shared(shape: Shape) -> Shape:
    """One object for equal shapes: it saves memory, and caches then compare by identity."""
    return shape


def _seconds(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None


def _phase(pod: PodObject) -> Phase:
    if pod.status.phase == "Failed":
        return Phase.FAILED
    if pod.status.phase == "Succeeded":
        # A pod that exits cleanly when it is evicted has not finished its work.
        disruption = pod.condition("DisruptionTarget")
        return Phase.FAILED if disruption and disruption.status == "True" else Phase.SUCCEEDED
    return Phase.TERMINATING if pod.metadata.deletion_timestamp else Phase.ACTIVE


def _ended(pod: PodObject) -> float | None:
    if not pod.has_ended:
        return None
    states = (each.state for each in pod.status.container_statuses)
    moments = [state.terminated.finished_at for state in states if state and state.terminated]
    moments += [each.last_transition_time for each in pod.status.conditions]
    return _seconds(max(filter(None, moments), default=None))


def _claims(pod: PodObject) -> tuple[str, ...]:
    names = (
        claim.claim_name
        if (claim := volume.persistent_volume_claim)
        else f"{pod.metadata.name}-{volume.name}"
        for volume in pod.spec.volumes
        if volume.persistent_volume_claim or volume.ephemeral is not None
    )
    return tuple(f"{pod.metadata.namespace}/{name}" for name in dict.fromkeys(names))


def _gang(pod: PodObject, owners: Sequence[Source], keys: Keys) -> Gang | None:
    name, size = keys.get("gang", a_name), keys.get("gang-size", a_count)
    if name and "gang-size" not in keys:
        keys.fault("gang", f"it needs {PREFIX}gang-size, the number of pods that start together")
    if size is None:
        return None
    if name:
        return Gang(name, name, size)
    stater = keys.source("gang-size")
    if stater in owners and stater.kind != "CronJob":  # Each of a CronJob's Jobs is its own gang.
        return Gang(stater.metadata.uid, stater.metadata.name, size)
    if owner := pod.metadata.controller:
        return Gang(owner.uid, owner.name, size)
    if size > 1:
        keys.fault("gang-size", f"a pod with no owner needs {PREFIX}gang too, to name its gang")
    return None


def _obstacle(pod: PodObject, keys: Keys, faults: list[str]) -> Reason | None:
    keys.get("gpu-fraction", a_fraction)
    keys.get("gpu-memory", parse_quantity)
    if gates := pod.spec.scheduling_gates:
        return Gated(f"It is held by the scheduling gate {gates[0].name}.")
    if faults:
        return Invalid("; ".join(faults) + ".")
    if claims := pod.spec.resource_claims:
        return Unsupported(
            f"It has the DRA claim {claims[0].name}, and gpuyard cannot allocate those. "
            "Ask for nvidia.com/gpu, or use the default scheduler."
        )
    if key := next((key for key in _UNSUPPORTED_KEYS if key in keys), None):
        return Unsupported(f"gpuyard cannot honour {PREFIX}{key} on a live cluster.")
    return None
