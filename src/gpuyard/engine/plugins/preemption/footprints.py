"""The GPUs that a queue keeps one preemptor from, which can be far more than it uses."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.cache.snapshot.stranding import blocked_gpus, cross_namespace_terms
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.util.table import Table
from gpuyard.engine.util.tuning import STRANDING_RATIO
from gpuyard.model.arrays import Floats, Mask
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD, CPU, GPU, MEMORY, is_partition


class Footprints:
    """Finds the pods that obstruct one preemptor, and how many milli-GPU their queues block.

    A pod obstructs if its anti-affinity repels the preemptor, if it keeps a shared card to its own
    queue, or if it strands GPUs. A preemptor that itself strands GPUs, repels others or names its
    node is obstructed by nobody, so that two workloads do not preempt each other in turn.
    """

    def __init__(self, cache: Cache, unit: SchedulingUnit) -> None:
        self._cache, self._table, self._pods = cache, cache.node_table, unit.minimum
        self._samples = list({pod.requirements: pod for pod in unit.minimum}.values())
        self.can_be_obstructed = bool(unit.milli_gpu) and not any(
            cross_namespace_terms(pod) or pod.constraints.names_nodes for pod in self._samples
        )
        self._strands: dict[Workload, bool] = {}
        self._of_leaf: dict[QueueUsage, float] = {}

    def suspects(self, running: Table) -> Mask:
        """Return every pod that could obstruct, and perhaps more."""
        strands, is_fraction = self._blocked(running) > running["gpu"], running["gpu"] % CARD > 0
        return strands | is_fraction | self._suspect_nodes[running["row"]]

    def repels(self, pod: Pod) -> bool:
        return any(self._cache.pod_index.repels(pod, each) for each in self._samples)

    def stranded_by(self, pod: Pod) -> float:
        """Return the milli-GPU that a pod strands, if its workload as a whole strands any."""
        node = self._table.node(pod.node)
        if node is None or _strand_gpus(self._pods, node):
            return 0.0
        guaranteed = tuple(self._cache.quota.leaf(pod.leaf_queue).guarantee)
        workload = self._cache.workloads.of_pod[pod.uid]
        if workload not in self._strands:
            self._strands[workload] = _strand_gpus(workload.running, node, guaranteed)
        if not self._strands[workload]:
            return 0.0
        return max(0.0, _blocked_by(pod, node, guaranteed) - pod.milli_gpu)

    def exceeds(self, pod: Pod, queue: QueueUsage, milli_gpu: float) -> bool:
        """Return whether a pod obstructs, and this queue blocks a whole GPU more than so many."""
        unshared = queue.unshared if pod.milli_gpu % CARD else 0
        if not ((stranded := self.stranded_by(pod) + unshared) or self.repels(pod)):
            return False
        leaves = [it for it in self._cache.quota.leaves.values() if queue in it.path]
        used = sum(self._cache.running.of_queue(leaf)["gpu"].sum() for leaf in leaves)
        return bool(max(sum(map(self._footprint, leaves)), used + stranded) >= milli_gpu + CARD)

    def is_scattered(self, queue: QueueUsage, milli_gpu: int) -> bool:
        """Return whether a queue's own work lies on more nodes than so many milli-GPU fill."""
        own = self._cache.running.of_queue(queue)
        cards = self._table.cards[np.unique(own["row"][own["gpu"] > 0])]
        return bool(len(cards) and CARD * (cards.sum() - cards.min()) >= milli_gpu)

    def _footprint(self, leaf: QueueUsage) -> float:
        if leaf not in self._of_leaf:
            table, running = self._table, self._cache.running
            own = running.of_queue(leaf)
            blocked = np.bincount(own["row"], self._blocked(own), len(table))
            suspects = (running.pods[it] for it in own.slots[self._suspect_nodes[own["row"]]])
            for pod in filter(self.repels, suspects):
                for term in pod.constraints.anti_affinity:
                    domains = table.index.label(term.topology)
                    is_near = domains.codes == domains.codes[table.rows[pod.node]]
                    blocked = np.where(is_near & domains.present, np.inf, blocked)
            self._of_leaf[leaf] = float(np.minimum(blocked, CARD * table.cards).sum())
        return self._of_leaf[leaf]

    def _blocked(self, running: Table) -> Floats:
        sizes = running["gpu"], running[CPU], running[MEMORY]
        return blocked_gpus(self._table, running["row"], *sizes)

    @cached_property
    def _suspect_nodes(self) -> Mask:
        """The nodes with a pod that repels the preemptor, or that lack some rarer resource."""
        nodes = np.zeros(len(self._table), np.bool_)
        for pod in self._samples:
            for *_, hosts in self._cache.pod_index.anti_affinities_to(pod):
                nodes |= hosts > 0
            for resource, amount in pod.request.amounts:
                if resource not in (GPU, CPU, MEMORY) and not is_partition(resource):
                    nodes |= self._table.free[resource] < amount
        return nodes


def _strand_gpus(pods: Sequence[Pod], node: Node, excused: tuple[str, ...] = ()) -> bool:
    """Return whether these pods together would strand GPUs, on nodes like this one."""
    blocked = sum(max(_blocked_by(pod, node, excused), pod.milli_gpu) for pod in pods)
    return blocked > STRANDING_RATIO * sum(pod.milli_gpu for pod in pods)


def _blocked_by(pod: Pod, node: Node, excused: tuple[str, ...]) -> float:
    """Return the milli-GPU of a node that go with the largest part that a pod takes of it."""
    parts = (
        amount / node.offered[resource]
        for resource, amount in pod.request.amounts
        if node.offered.get(resource)
        and not (resource in (GPU, *excused) or is_partition(resource))
    )
    return min(max(parts, default=0.0), 1) * node.cards * CARD
