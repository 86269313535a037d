"""A machine, as far as scheduling cares."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from gpuyard.model.selectors import NODE_NAME, Labels

GPU_MODEL = "nvidia.com/gpu.product"
ZONE = "topology.kubernetes.io/zone"

_POOL_LABELS = (
    "karpenter.sh/nodepool",
    "cloud.google.com/gke-nodepool",
    "eks.amazonaws.com/nodegroup",
    "kubernetes.azure.com/agentpool",
)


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

    @property
    def gpu_model(self) -> str | None:
        return self.labels.get(GPU_MODEL)

    @property
    def is_elastic(self) -> bool:
        """Whether it is of a cloud's pool, which an autoscaler may grow for a Pending pod."""
        return any(key in self.labels for key in _POOL_LABELS)

    def label(self, key: str) -> str | None:
        return self.name if key == NODE_NAME else self.labels.get(key)
