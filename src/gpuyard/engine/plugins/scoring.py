"""The scores that serve the cluster rather than the pod, bin packing aside."""

import numpy as np

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.snapshot.node_table import NodeTable
from gpuyard.engine.framework.hooks import Score
from gpuyard.model.arrays import Floats, Ints, Mask, Rows
from gpuyard.model.gpus import GPU_MODEL
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.resources import GPU


class HealthyNodes(Score):
    """Keeps GPU pods off faulty nodes that the quarantine budget has left in service."""

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache)
        self._faulty = cache.node_index.cached(self._find_faulty)

    def costs(self, pod: Pod, rows: Rows) -> Mask | None:
        faulty = self._faulty()
        return faulty[rows] if faulty is not None and pod.milli_gpu else None

    def _find_faulty(self) -> Mask | None:
        faulty = self.cache.node_index.columns.mask(_has_faults)
        return faulty if faulty.any() else None


class CheapestForRequests(Score):
    """Puts a replica on the GPU model on which its service's requests cost the least."""

    def costs(self, pod: Pod, rows: Rows) -> Ints | None:
        service, index = self.cache.services.by_key.get(pod.service or ""), self.cache.node_index
        if not (service and any(ranking := service.mix.ranking)):
            return None
        models, is_rented = index.label(GPU_MODEL), index.in_pool[rows]
        places = np.array(
            [
                [ranking.place_of(it, kind) for it in (None, *models.values)]
                for kind in (False, True)
            ]
        )
        # A node that is paid for comes before any that is rented, or that has yet to arrive.
        tier = is_rented.astype(np.int64) + index.in_flight[rows]
        costs: Ints = (
            tier * (places.max() + 1) + places[is_rented.astype(np.int64), models.codes[rows]]
        )
        return costs


class OwnedNodes(Score):
    """Prefers nodes in no pool, and then pools' busiest, so that the others can empty and go."""

    def costs(self, pod: Pod, rows: Rows) -> Floats | None:
        index, table = self.cache.node_index, self.cache.node_table
        if not index.has_pools:
            return None
        idle = table.free[GPU][rows] / table.capacity[GPU][rows].clip(1)
        costs: Floats = index.in_pool[rows] * (1 + idle) + 2 * index.in_flight[rows]
        return costs


class SmallestGpu(Score):
    """Prefers cards with less memory, so that the larger stay free for pods that need them."""

    def costs(self, pod: Pod, rows: Rows) -> Ints | None:
        is_mixed = len(self.cache.node_table.hardware) > 1
        return self.cache.node_index.gpu_memory[rows] if is_mixed else None


class FullestDomain(Score):
    """Prefers the fullest rack or the like, so that the others stay free for gangs."""

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache)
        self._free_cards = cache.node_index.cached(self._count_free_cards)

    def costs(self, pod: Pod, rows: Rows) -> Ints | None:
        return self._free_cards().around(rows) if self.cache.node_index.levels else None

    def _count_free_cards(self) -> "_FreeCards":
        index = self.cache.node_index
        return _FreeCards(self.cache.node_table, index.domains((index.levels[0],)).codes)


class _FreeCards:
    """The free cards of each domain, which follow the nodes as they change. Domain 0 is none."""

    def __init__(self, table: NodeTable, domains: Ints) -> None:
        self._table, self._domains, self._clock = table, domains, table.changes.clock
        self._of_node = table.free[GPU].copy()
        self._of_domain = np.bincount(domains, self._of_node * (domains > 0)).astype(np.int64)

    def around(self, rows: Rows) -> Ints:
        """Return how many are free in the domain of each of these nodes."""
        changes, free = self._table.changes, self._table.free[GPU]
        for row in changes.rows_since(self._clock):
            if domain := self._domains.item(row):
                self._of_domain[domain] += free.item(row) - self._of_node.item(row)
                self._of_node[row] = free.item(row)
        self._clock = changes.clock
        return self._of_domain.take(self._domains.take(rows))


def _has_faults(node: Node) -> bool:
    return bool(node.faults)
