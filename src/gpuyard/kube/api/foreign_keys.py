"""The labels, annotations and resources that other schedulers read on a pod."""

import re
from collections.abc import Iterable, Mapping

from gpuyard.kube.api.dra import BY_CLASS_NAME
from gpuyard.kube.api.keys import PREFIX, SHARE_KEYS
from gpuyard.kube.api.objects import PodObject
from gpuyard.model.resources import NVIDIA

KAI_SCHEDULER, VOLCANO_SCHEDULER = "kai-scheduler", "volcano"
KAI, VOLCANO, KUEUE = "kai.scheduler/", "volcano.sh/", "kueue.x-k8s.io/"

KAI_GROUP = "pod-group-name"
VOLCANO_GROUPS = "scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name"
COSCHEDULING_GROUP = "scheduling.x-k8s.io/pod-group"
KUEUE_GROUP, KUEUE_QUEUE = f"{KUEUE}pod-group-name", f"{KUEUE}queue-name"
KUEUE_REQUIRED_TOPOLOGY = f"{KUEUE}podset-required-topology"

NATIVE_TOPOLOGY = "schedulingConstraints.topology"

KAI_FRACTION, KAI_MEMORY = "gpu-fraction", "gpu-memory"
KAI_SHARING_CONTAINER = f"{KAI_FRACTION}-container-name"
KAI_CONTAINER_MEMORY = re.compile(r"nvidia\.com/container\.([^.]+)\.gpu-memory\.(request|limit)")
VGPU = f"{VOLCANO}vgpu-"
NETWORK_CARDS = f"{NVIDIA}hostdev", f"{NVIDIA}mlnxnics"
"""Any other resource of NVIDIA's is a GPU, since a site may rename those as it likes."""

ROUTED_FROM = f"{PREFIX}routed-from"
"""The scheduler that a pod named before our webhook sent it to us."""

_GROUPS = KAI_GROUP, *VOLCANO_GROUPS, COSCHEDULING_GROUP, KUEUE_GROUP, f"{PREFIX}gang"
_SHARES = [PREFIX + key for key in SHARE_KEYS]


def meant_for(pod: PodObject) -> str:
    """Return the scheduler that the pod named before our webhook saw it."""
    return pod.metadata.annotations.get(ROUTED_FROM, pod.spec.scheduler_name)


def names_a_gang(pod: PodObject) -> bool:
    """Return whether the pod names a gang or a PodGroup, in any scheduler's keys."""
    metadata = pod.metadata
    is_named = any(key in metadata.annotations or key in metadata.labels for key in _GROUPS)
    return is_named or pod.spec.scheduling_group is not None


def has_gpus(amounts: Mapping[str, object]) -> bool:
    """Return whether the amounts include a GPU, a MIG partition or a Volcano vGPU."""
    asked = (name for name, amount in amounts.items() if str(amount) != "0")
    return any(
        name.startswith((NVIDIA, VGPU, BY_CLASS_NAME)) and name not in NETWORK_CARDS
        for name in asked
    )


def asks_for_gpus(
    limits: Iterable[Mapping[str, object]],
    labels: Mapping[str, object],
    annotations: Mapping[str, object],
) -> bool:
    """Return whether a pod asks for a GPU or a share of one. `limits` has each container's."""
    is_share = any(key in annotations or key in labels for key in _SHARES)
    is_kais = KAI_FRACTION in annotations or KAI_MEMORY in annotations
    is_kais = is_kais or any(map(KAI_CONTAINER_MEMORY.fullmatch, annotations))
    return is_share or is_kais or any(map(has_gpus, limits))


def is_gpu_pod(pod: PodObject) -> bool:
    """Return whether it asks for a GPU. Any ResourceClaim may, and its own spec does not say."""
    if pod.spec.resource_claims:
        return True
    limits = (each.resources.limits for each in (*pod.spec.containers, *pod.spec.init_containers))
    return asks_for_gpus(limits, pod.metadata.labels, pod.metadata.annotations)
