"""Which nodes and pods are gpuyard's to decide about."""

from msgspec import Struct

from gpuyard.kube.objects import PodObject
from gpuyard.model.resources import GPU, is_slice
from gpuyard.model.selectors import Selector

SCHEDULER_NAME = "gpuyard"


class Remit(Struct, frozen=True):
    nodes: Selector = Selector()
    scheduler_names: frozenset[str] = frozenset([SCHEDULER_NAME])
    is_onlooker: bool = False
    """It changes nothing, and so looks at every scheduler's GPU pods as if they were ours."""

    def covers(self, pod: PodObject) -> bool:
        if pod.spec.scheduler_name in self.scheduler_names:
            return True
        return self.is_onlooker and not is_daemon(pod) and asks_for_gpus(pod)


def is_daemon(pod: PodObject) -> bool:
    """A static pod is owned by its node."""
    owner = pod.metadata.controller
    return owner is not None and owner.kind in ("DaemonSet", "Node")


def asks_for_gpus(pod: PodObject) -> bool:
    containers = *pod.spec.containers, *pod.spec.init_containers
    asked = (pair for each in containers for pair in each.resources.limits.items())
    return any((name == GPU or is_slice(name)) and amount != "0" for name, amount in asked)
