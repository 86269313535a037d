"""The score for how useful a placement leaves the cluster to later pods."""

from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache
from msgspec.structs import replace
from numpy.typing import NDArray

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.framework.hooks import Reserve, Score
from gpuyard.engine.plugins.packing.fragmentation import ExpectedPods, Fragmentation, Free
from gpuyard.engine.plugins.packing.node_states import NodeStates
from gpuyard.engine.plugins.packing.request_histogram import RequestHistogram
from gpuyard.model.arrays import Floats, Ints, Rows
from gpuyard.model.pods import Assignment, Pod, PodRequirements
from gpuyard.model.resources import CARD, CPU, GPU, MEMORY, Request

_REQUESTS_CACHED = 512

# Where waste is about equal, the fullest node and the fullest card are taken.
_SLACK_WEIGHT = 0.001
# A partition that exists is of no use to a pod that needs a card, so it is used first.
_PARTITIONS_FIRST = -1e6


@dataclass(slots=True)
class _Costs:
    """What one request costs in each state of a node, or NaN if unknown, and on which card."""

    costs: Floats
    cards: NDArray[np.int16]


class BinPacking(Score, Reserve):
    """A placement costs the fragmentation that it adds. It also chooses a fraction's card.

    Costs are cached for each request and state of a node, until the model or the states are new.
    """

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache)
        self._table = cache.node_table
        self._histogram = RequestHistogram()
        self._expected = ExpectedPods([])
        self._model = Fragmentation(self._table, self._expected)
        self._model_version: int | None = None
        self._states = NodeStates(self._table, self._model.node_kinds)
        self._by_request: LRUCache[Request, _Costs] = LRUCache(_REQUESTS_CACHED)
        cache.pods.subscribers.append(self._on_pod)

    def costs(self, pod: Pod, rows: Rows) -> Floats:
        request, table = pod.requirements.request, self._table
        if not request.varies:
            return self._costs_of(request, rows)
        costs = np.full(len(rows), np.inf)
        for nodes, resolved in table.index.resolutions(request):
            taking = (nodes & table.resolves_to(request, resolved))[rows]
            if resolved.partition_gpu:
                # The smallest partition, on the fullest node: an empty node can be repartitioned.
                left = table.free_partition_gpu[rows[taking]] + CARD * table.free[GPU][rows[taking]]
                costs[taking] = _PARTITIONS_FIRST + resolved.partition_gpu + 1e-4 * left
            else:
                costs[taking] = self._costs_of(resolved, rows[taking])
        return costs

    def reserve(self, pod: Pod, resolved: Request, row: int, so_far: Assignment) -> Assignment:
        if not resolved.fraction:
            return so_far
        self._costs_of(resolved, rows := np.array([row]))
        return replace(so_far, card=self._by_request[resolved].cards[self._states.of(rows)].item())

    def _on_pod(self, old: Pod | None, pod: Pod | None, now: float) -> None:
        is_new = old is None and pod is not None and pod.managed and not pod.is_virtual
        # A partition leaves no remainder to waste.
        if pod and is_new and not pod.request.partition_gpu:
            resolved = pod.resolved and PodRequirements(pod.resolved, pod.constraints)
            if pod.has_claims:
                resolved = PodRequirements(replace(pod.request, claims=()), pod.constraints)
            self._histogram.observe(resolved or pod.requirements)

    def _costs_of(self, request: Request, rows: Rows) -> Floats:
        self._catch_up()
        if (known := self._by_request.get(request)) is None:
            size = self._states.most
            known = _Costs(np.full(size, np.nan), np.zeros(size, np.int16))
            self._by_request[request] = known
        states = self._states.of(rows)
        costs = known.costs.take(states)
        if len(unknown := np.isnan(costs).nonzero()[0]):
            new, examples = np.unique(states[unknown], return_index=True)
            known.costs[new], known.cards[new] = self._work_out(request, rows[unknown[examples]])
            costs = known.costs.take(states)
        return costs

    def _work_out(self, request: Request, rows: Rows) -> tuple[Floats, Ints]:
        before = self._free(rows)
        after = before._replace(
            cpu=before.cpu - request.cpu,
            memory=before.memory - request.memory,
            idle_cards=before.idle_cards - request.gpus,
        )
        if request.fraction:
            waste, cards = self._on_best_cards(after, request.fraction)
        else:
            waste, cards = self._model.waste(after), np.zeros(len(rows), np.int64)
        return waste - self._model.waste(before) + _SLACK_WEIGHT * before.milli_gpu, cards

    def _free(self, rows: Rows) -> Free:
        table = self._table
        # One more column, so that every node has a tag for a card that is not shared yet.
        remainders = np.zeros((len(rows), table.shared.shape[1] + 1), np.int64)
        remainders[:, :-1] = np.maximum(table.remainders(rows), 0)
        idle = np.maximum(table.free[GPU][rows], 0)
        return Free(rows, table.free[CPU][rows], table.free[MEMORY][rows], idle, remainders)

    def _on_best_cards(self, free: Free, fraction: int) -> tuple[Floats, Ints]:
        """Try the fraction on each shared card that it fits, and on one idle card."""
        options = free.remainders >= fraction
        unshared = np.ones_like(options)
        unshared[:, :-1] = self._table.shared[free.rows] == 0
        options[np.arange(len(options)), unshared.argmax(axis=1)] = free.idle_cards > 0
        nodes, cards = options.nonzero()
        opens, chosen = unshared[nodes, cards], (np.arange(len(nodes)), cards)

        after = Free(*(column[nodes] for column in free))
        after.remainders[chosen] += opens * CARD - fraction
        after = after._replace(idle_cards=after.idle_cards - opens)
        waste = np.full(options.shape, np.inf)
        waste[nodes, cards] = self._model.waste(after) + _SLACK_WEIGHT * after.remainders[chosen]
        return waste.min(axis=1), waste.argmin(axis=1)

    def _catch_up(self) -> None:
        before = self._model
        if self._histogram.has_news:
            self._expected, self._model_version = ExpectedPods(self._histogram.take()), None
        if self._model_version != self._table.index.version:
            self._model_version = self._table.index.version
            if not (model := Fragmentation(self._table, self._expected)).is_same_as(self._model):
                self._model = model
        if self._model is not before or not self._states.catch_up():
            self._states = NodeStates(self._table, self._model.node_kinds)
            self._by_request = LRUCache(_REQUESTS_CACHED)
