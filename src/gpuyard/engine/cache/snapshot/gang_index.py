"""Where each gang's placed pods are, which bears on where its next one may go."""

from collections.abc import Hashable

from gpuyard.engine.cache.snapshot.node_table import NodeTable
from gpuyard.engine.util.arrays import ByRow, add_row_count, column_of
from gpuyard.model.arrays import Mask
from gpuyard.model.nodes import CARD_MODEL
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.topology import CLIQUE, Level

GPU_MODEL_LEVEL: Level = (CARD_MODEL,)
CLIQUE_LEVEL: Level = (CLIQUE,)

Topology = tuple[Level, ...]
"""Nodes are in one domain of a topology if they agree on all of its levels."""


def role_of(pod: Pod) -> Hashable:
    """Return a pod's part in its gang. Pods that select other nodes have another role."""
    constraints = pod.constraints
    return pod.requirements.request.wants_gpu, constraints.nodes, constraints.together.pod_set


class GangIndex:
    """Counts each gang's running and nominated pods on each node, in all and by role."""

    def __init__(self, table: NodeTable) -> None:
        self._table, self._index = table, table.index
        self._of_gang: dict[Hashable, ByRow] = {}
        self._of_role: dict[Hashable, ByRow] = {}
        self._of_pod_set: dict[Hashable, ByRow] = {}
        self._of_channel: dict[Hashable, ByRow] = {}

    def record(self, pod: Pod, row: int, sign: int) -> None:
        """Count a gang's pod in (1) or out (-1)."""
        if pod.phase in (Phase.ACTIVE, Phase.NOMINATED):
            add_row_count(self._of_gang, gang := _gang_of(pod), row, sign)
            add_row_count(self._of_role, (gang, role_of(pod)), row, sign)
            if pod.constraints.together.in_one_clique:
                add_row_count(self._of_channel, gang, row, sign)
            if (pod_set := pod.constraints.together.pod_set) is not None:
                add_row_count(self._of_pod_set, (gang, pod_set), row, sign)

    def required_topology(self, pod: Pod) -> Topology:
        """Return the levels on which the nodes of a pod and its gang must agree."""
        if not pod.gang:
            return ()
        together, required = pod.constraints.together, list[Level]()
        if together.required:
            required.append((together.required,))
        if together.in_one_clique and self._index.label(CLIQUE).is_used:
            required.append(CLIQUE_LEVEL)
        same_gpu_model = pod.requirements.request.wants_gpu and not together.mixes_models
        if same_gpu_model and len(self._index.label(CARD_MODEL).values) > 1:
            required.append(GPU_MODEL_LEVEL)
        return tuple(required)

    def preferred_levels(self, pod: Pod) -> list[Level]:
        """Return the levels on which they had better agree, the most wanted first."""
        if not pod.gang:
            return []
        preferred = pod.constraints.together.preferred
        return [(preferred,), *self._index.levels] if preferred else self._index.levels

    def near_gang(self, pod: Pod, topology: Topology) -> Mask | None:
        """Return the nodes in the domains that have pods of its gang, or None if none is placed."""
        return self._near(self._of_gang.get(_gang_of(pod)), topology)

    def near_pod_set(self, pod: Pod, topology: Topology) -> Mask | None:
        """Return the same for the pods with which it must share its required domain."""
        if (pod_set := pod.constraints.together.pod_set) is None:
            return self.near_gang(pod, topology)
        return self._near(self._of_pod_set.get((_gang_of(pod), pod_set)), topology)

    def near_role(self, pod: Pod, topology: Topology) -> Mask | None:
        """Return the same for the pods of its own role alone."""
        return self._near(self._of_role.get((_gang_of(pod), role_of(pod))), topology)

    def near_channels(self, pod: Pod) -> Mask | None:
        """Return the nodes in the clique of its gang's pods that have an IMEX channel."""
        return self._near(self._of_channel.get(_gang_of(pod)), (CLIQUE_LEVEL,))

    def _near(self, placed: ByRow | None, topology: Topology) -> Mask | None:
        if not placed:
            return None
        return self._index.domains(topology).totals(column_of(placed, len(self._table))) > 0


def _gang_of(pod: Pod) -> Hashable:
    return pod.namespace, pod.gang and pod.gang.key
