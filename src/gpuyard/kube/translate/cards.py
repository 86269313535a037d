"""The annotations that tie a pod to a shared card, and to the card's GPU reservation pod.

A reservation pod takes the card from the device plugin. The pods that share the card, its sharers,
get its UUID in an environment variable.
"""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from gpuyard.kube.api.foreign_keys import KAI_CONTAINER_MEMORY, KAI_SHARING_CONTAINER
from gpuyard.kube.api.keys import PREFIX, SHARE_KEYS
from gpuyard.kube.api.objects import Container, PodObject
from gpuyard.model.pods import Assignment, Pod
from gpuyard.model.reasons import NotWired
from gpuyard.model.resources import Request, is_partition

NAMESPACE = "gpuyard-reservations"
GPU_UUID = f"{PREFIX}gpu-uuid"
CDI_PREFIX = "k8s.device-plugin.nvidia.com/gpu="
"""What makes a UUID the name of a device in the device plugin's CDI specification."""
CARD_TAG = f"{PREFIX}card"
"""On a sharer, the engine's tag for its card, or else the resource of its MIG partition."""
GIVEN = GPU_UUID, CARD_TAG, *(PREFIX + key for key in SHARE_KEYS)
"""The annotations that a sharer is bound with."""
HOLDS = f"{PREFIX}holds"
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
UUID_FIELD = f"metadata.annotations['{GPU_UUID}']"
NO_DEVICES = "", "void", "none"

_MOST_CARDS = 1024
_UUID = re.compile(r"UUID: ((?:GPU|MIG)-[\w/-]+)\)")

Place = tuple[str, str]
"""A node's name, and the tag of one of its shared cards."""


def is_wired(container: Container) -> bool:
    """Return whether the container takes its visible devices from our annotation.

    If a variable is given twice, the last one counts.
    """
    entry = next((it for it in reversed(container.env) if it.name == VISIBLE_DEVICES), None)
    source = entry and entry.value_from and entry.value_from.field_ref
    return bool(source and source.field_path == UUID_FIELD)


def wired_container(pod: PodObject) -> Container | None:
    """Return the first container that is wired for a share.

    An init container counts only if KAI's keys name it, since otherwise that is a mistake.
    """
    said = pod.metadata.annotations if pod.spec.init_containers else {}
    named = {match[1] for key in said if (match := KAI_CONTAINER_MEMORY.fullmatch(key))}
    named.add(said.get(KAI_SHARING_CONTAINER, ""))
    early = (each for each in pod.spec.init_containers if each.name in named)
    return next(filter(is_wired, (*pod.spec.containers, *early)), None)


def wiring_fault(pod: PodObject) -> NotWired | None:
    """Return why a pod may not be given a share of a card, or None if it is wired for one."""
    lines = f'- {{name: {VISIBLE_DEVICES}, valueFrom: {{fieldRef: {{fieldPath: "{UUID_FIELD}"}}}}}}'
    containers = [*pod.spec.containers, *pod.spec.init_containers]
    unwired = [] if wired_container(pod) else containers[:1]
    unwired += [it for it in containers if _sees_devices(it) and not is_wired(it)]
    if not unwired:
        return None
    return NotWired(
        f"It asks for a share of a card, but its container {unwired[0].name} would see every GPU "
        f"of the node. Add this to that container's env: {lines}"
    )


def assignment_of(pod: PodObject, request: Request) -> Assignment:
    """Return a bound pod's node, with the card or MIG partition that its annotation names."""
    node, tag = pod.spec.node_name, pod.metadata.annotations.get(CARD_TAG, "")
    if not (request.fraction or request.gpu_memory):
        return Assignment(node)
    if tag.isascii() and tag.isdigit() and len(tag) < 5 and int(tag) < _MOST_CARDS:
        return Assignment(node, card=int(tag))
    return Assignment(node, partition=tag if is_partition(tag) else None)


def as_bound(old: PodObject, new: PodObject) -> PodObject:
    """Return `new` without any edit to what it was bound with, since its containers keep that."""
    before, after = old.metadata.annotations, new.metadata.annotations
    if not old.spec.node_name or all(before.get(key) == after.get(key) for key in GIVEN):
        return new
    annotations = {key: text for key, text in after.items() if key not in GIVEN}
    annotations |= {key: before[key] for key in GIVEN if key in before}
    return replace(new, metadata=replace(new.metadata, annotations=annotations))


def has_disowned_card(pod: Pod, given: PodObject) -> bool:
    """Return whether a pod that now asks for no share still shows that it got a card."""
    said = given.metadata.annotations
    is_bound = pod.managed and bool(given.spec.node_name) and not pod.requirements.request.wants_gpu
    was_given = GPU_UUID in said or CARD_TAG in said
    containers = *given.spec.containers, *given.spec.init_containers
    return is_bound and was_given and any(map(is_wired, containers))


def place_of(pod: Pod) -> Place | None:
    """Return the card that a reservation pod must hold for this pod, or None if it needs none.

    A MIG partition is not shared, so it is tagged with the uid of its one pod.
    """
    if (
        pod.assignment is None
        or not pod.managed
        or (pod.assignment.card is None and not pod.assignment.partition)
    ):
        return None
    return pod.node, pod.uid if pod.assignment.partition else str(pod.assignment.card)


def is_reservation_pod(pod: PodObject) -> bool:
    return pod.metadata.namespace == NAMESPACE and HOLDS in pod.metadata.annotations


def place_held_by(reservation: PodObject) -> Place:
    return reservation.spec.node_name, reservation.metadata.annotations[HOLDS]


def uuid_given(annotations: Mapping[str, str]) -> str:
    """Return the UUID of the device that a sharer was bound with, or "" if there is none."""
    return annotations.get(GPU_UUID, "").removeprefix(CDI_PREFIX)


def uuid_of(reservation: PodObject) -> str | None:
    """Return the UUID of the device that a reservation pod got, or None if it has yet to report.

    A MIG instance is listed after its card, so the last UUID counts.
    """
    states = (each.state for each in reservation.status.init_container_statuses)
    said = " ".join(it.terminated.message for it in states if it and it.terminated)
    return next(reversed(_UUID.findall(said)), None)


def _sees_devices(container: Container) -> bool:
    stated = (it for it in container.env if it.name == VISIBLE_DEVICES)
    return any(it.value_from or it.value not in NO_DEVICES for it in stated)
