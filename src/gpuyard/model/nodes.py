"""A machine, as far as scheduling cares."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from gpuyard.model.selectors import NODE_NAME, Labels

GPU_MODEL = "nvidia.com/gpu.product"
ZONE = "topology.kubernetes.io/zone"

_KARPENTER_LABEL = "karpenter.sh/nodepool"
_POOL_LABELS = (
    "cloud.google.com/gke-nodepool",
    "eks.amazonaws.com/nodegroup",
    "kubernetes.azure.com/agentpool",
)


# What is put on a spot node that has had its notice.
_NOTICES = (
    "aws-node-termination-handler/spot-itn",
    "cloud.google.com/impending-node-termination",
    "karpenter.sh/disrupted",
)


class Autoscaler(StrEnum):
    """Somebody else's, which adds a node for a Pending pod."""

    KARPENTER = "karpenter"
    CLUSTER_AUTOSCALER = "cluster-autoscaler"
    NONE = "none"


class Effect(StrEnum):
    NO_SCHEDULE = "NoSchedule"
    NO_EXECUTE = "NoExecute"
    PREFER_NO_SCHEDULE = "PreferNoSchedule"


class Taint(Struct, frozen=True):
    key: str
    value: str = ""
    effect: Effect = Effect.NO_SCHEDULE

    def __str__(self) -> str:
        return f"{self.key}={self.value}" if self.value else self.key


CORDON = Taint("node.kubernetes.io/unschedulable")
"""What a cordon amounts to. A pod that tolerates it may land on a cordoned node."""


class Node(Struct, frozen=True, kw_only=True):
    name: str
    allocatable: Mapping[str, int]
    labels: Labels = {}
    taints: tuple[Taint, ...] = ()
    cordoned: bool = False
    managed: bool = True
    """False for a node that is not ours to use. Its pods still count for affinity and spread."""
    volume_limits: Mapping[str, int] = {}
    """How many volumes each storage driver can attach."""
    is_ready: bool = True
    is_pinned: bool = False
    """It says that no autoscaler may remove it."""
    is_closed: bool = False
    """We have cordoned it, to give it back."""

    # What the engine adds to a node of one of our pools.
    group: str | None = None
    reserved_for: tuple[str, ...] = ()
    is_spot: bool = False
    is_ordered: bool = False
    """It does not exist yet."""
    is_barred: bool = False
    """It exists, and is not yet or no longer in service."""

    @property
    def gpu_model(self) -> str | None:
        return self.labels.get(GPU_MODEL)

    @property
    def autoscaler(self) -> Autoscaler | None:
        """The one that its labels suggest."""
        if self.group:
            return None
        if _KARPENTER_LABEL in self.labels:
            return Autoscaler.KARPENTER
        is_pooled = any(key in self.labels for key in _POOL_LABELS)
        return Autoscaler.CLUSTER_AUTOSCALER if is_pooled else None

    @property
    def has_notice(self) -> bool:
        return any(taint.key in _NOTICES for taint in self.taints)

    def label(self, key: str) -> str | None:
        return self.name if key == NODE_NAME else self.labels.get(key)
