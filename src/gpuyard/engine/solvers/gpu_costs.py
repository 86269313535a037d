"""What a service would cost on each GPU model that is on offer."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.node_groups.templates import copies_on
from gpuyard.engine.cache.services.service import ScaledService
from gpuyard.engine.solvers.provisioning import pods_per_node
from gpuyard.model.gpus import GPU_MODEL
from gpuyard.model.nodes import ZONE, Node
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD

# A model that is in use stays first unless another is cheaper by more than the error of estimates.
_INCUMBENTS_EDGE = 0.96
_MOST_HOPED_FOR = 4.0
_FAR_TOO_MANY = 1e6
# The load will not stay where it is, so the luck of rounding to whole replicas must not decide.
_LIKELY_CHANGES = np.linspace(0.7, 1.3, 7)
# At the same utilisation a faster model has lower latencies, so it can be run closer to its limit.
_GAIN_OF_SPEED = 1.25


@dataclass(slots=True)
class Offer:
    """One GPU model, as far as a service may use it."""

    prices: set[tuple[float, float]] = field(default_factory=set)
    """Each is the price an hour of what must be paid for whole, and the replicas that fit on it."""
    zones: set[str | None] = field(default_factory=set)
    switch_time: float = 0.0
    """The seconds for which a node is paid before it has work, and after."""

    def cost(self, replicas: int) -> float:
        return min(price * math.ceil(replicas / fit) for price, fit in self.prices)


Offers = dict[str, Offer]


def has_prices(cache: Cache) -> bool:
    """Return whether the cluster has two priced GPU models, owned or in pools, to choose from."""
    groups = cache.node_groups.by_key.values()
    is_rented = sum(each.spec.price > 0 for each in groups) > 1
    return is_rented or len(cache.node_index.columns.column(_priced_kind).values) > 1


def rented_offers(cache: Cache, template: tuple[Pod, ...]) -> Offers:
    """Return the models of pools, or none if a group that a replica suits has no price or model."""
    offers = defaultdict[str, Offer](Offer)
    for group, copies in pods_per_node(cache, _largest(cache, template)).items():
        node = cache.node_groups.offer(group)
        if not (node and group.spec.price and (model := node.label(GPU_MODEL))):
            return {}
        offer = offers[model]
        offer.prices.add((group.spec.price, copies / len(template)))
        offer.zones.add(node.label(ZONE))
        offer.switch_time = max(offer.switch_time, group.start_time + group.pool.consolidate_after)
    return dict(offers) if len(offers) > 1 else {}


def owned_offers(cache: Cache, template: tuple[Pod, ...]) -> Offers:
    """Return the models of the nodes in no pool that have a price. A replica pays its share."""
    index, pod, offers = cache.node_index, _largest(cache, template), defaultdict[str, Offer](Offer)
    kinds = index.columns.column(_priced_kind)
    rows = (kinds.present & index.eligible(pod.constraints) & index.in_service).nonzero()[0]
    for row in dict(zip(kinds.codes[rows].tolist(), rows.tolist(), strict=True)).values():
        node = cache.node_table.nodes[row]
        if node and (kind := _priced_kind(node)) and copies_on(node, pod, cache.node_table):
            model, price, zone = kind
            offers[model].prices.add((price * max(pod.milli_gpu, 1) / CARD * len(template), 1))
            offers[model].zones.add(zone)
    return dict(offers) if len(offers) > 1 else {}


class Comparison:
    """The models that one service could run on, either on owned nodes or on those of pools."""

    def __init__(self, service: ScaledService, offers: Offers, is_rented: bool) -> None:
        self.offers, self._service = offers, service
        placed = [each for each in service.replicas if each.model is not None]
        self.replicas = [it for it in placed if it.is_rented == is_rented]
        self.counts = Counter(each.model for each in self.replicas)
        owned = [it for it in placed if is_rented and not it.is_rented]
        self.capacities = _estimated_capacities(service)
        """The work a second that a replica sustains, on each model that has been tried."""
        # Owned nodes are used first, so pools get only the rest.
        covered = sum(self.capacities.get(each.model or "", 0.0) for each in owned)
        self._needs = [max(each - covered, 0.0) for each in service.mix.needs or [0.0]]
        self._least = max(service.min_replicas - len(owned), 1)
        self.costs = {
            model: self._mean_cost(model, capacity)
            for model, capacity in self.capacities.items()
            if model in offers
        }
        """What the recent need would have cost an hour on each tried model alone."""

    @property
    def ranking(self) -> tuple[str, ...]:
        """Return the tried models by their cost, and then the others by their price."""
        carried = {
            it: count * self.capacities.get(it or "", 0) for it, count in self.counts.items()
        }
        most_used = max(carried, key=carried.__getitem__, default=None)

        def order(model: str) -> tuple[bool, float, float, str]:
            cost = self.costs.get(model, math.inf) * (_INCUMBENTS_EDGE if model == most_used else 1)
            is_hopeless = model in self.costs and cost == math.inf
            return is_hopeless, cost, self.offers[model].cost(self._least), model

        return tuple(sorted(self.offers, key=order))

    def replicas_needed(self, model: str) -> int:
        """Return how many on a tried model would meet the present need alone."""
        return self._count(self._needs[-1], self.capacities[model])

    def _mean_cost(self, model: str, capacity: float) -> float:
        most, offer = self._service.scaler.max_replicas, self.offers[model]
        # A model that would need more than `maxReplicas` is no choice, unless all would.
        is_too_slow = max(self._needs) > most * capacity and capacity < max(
            self.capacities.values()
        )
        if is_too_slow or not capacity:
            return math.inf
        replicas = [min(need / capacity, _FAR_TOO_MANY) for need in self._needs]
        needed = np.ceil(np.outer(replicas, _LIKELY_CHANGES)).clip(self._least)
        counts, times = np.unique(needed, return_counts=True)
        return float(np.average([offer.cost(int(each)) for each in counts], weights=times))

    def hoped_saving(self, model: str) -> float:
        """Return the most that an untried model could plausibly save now, from 0 to 1."""
        able = self.costs.keys() & _able_models(self._service)
        least = min(
            (self.offers[it].cost(self.replicas_needed(it)) for it in able), default=math.inf
        )
        count = self._count(self._needs[-1], _MOST_HOPED_FOR * max(self.capacities.values()))
        return 1 - self.offers[model].cost(count) / least if least else 0.0

    def _count(self, need: float, capacity: float) -> int:
        return max(math.ceil(min(need / capacity, _FAR_TOO_MANY)), self._least)


def _estimated_capacities(service: ScaledService) -> dict[str, float]:
    """Return what a replica sustains on each tried model, or zero if it cannot meet the target.

    A capacity is learned only up to the loads that were seen, and a balancer loads the slower
    model to its limit first. So a model is credited with what its speed beside another implies.
    """
    models = sorted({kind.model for kind in service.recommender.estimator.curves})
    learned = {model: it for model in models if (it := service.capacity(model))}
    able = learned.keys() & _able_models(service) or learned.keys()
    most_used = Counter(each.model for each in service.replicas).most_common(1)
    estimates = {}
    for model, own in learned.items():
        has_met_limit = own.expected <= own.proven or not own.proven
        ratios = {it: ratio for it in able if (ratio := service.mix.speed_ratio(model, it))}
        implied = [
            learned[other].expected * max(ratio, 0 if has_met_limit else ratio**_GAIN_OF_SPEED)
            for other, ratio in ratios.items()
            if ratio > 1 or not has_met_limit
        ]
        if model not in able:
            estimates[model] = 0.0
        elif ratios or has_met_limit or any(model == it for it, _ in most_used):
            estimates[model] = max([own.expected, *implied])
    return estimates


def _able_models(service: ScaledService) -> set[str]:
    """Return the tried models, but for those on which even an idle replica misses the target."""
    curves = service.recommender.estimator.curves
    return {kind.model for kind, curve in curves.items() if curve.best_ease is None}


def _largest(cache: Cache, template: tuple[Pod, ...]) -> Pod:
    return max(map(cache.pods.resolved, template[:2]), key=lambda pod: pod.size)


def _priced_kind(node: Node) -> tuple[str, float, str | None] | None:
    """Return an owned node's model, its price for one GPU and its zone, if it has a price."""
    price, model = node.stated_price, node.label(GPU_MODEL)
    if price is None or node.group or not (model and node.cards):
        return None
    return model, price / node.cards, node.label(ZONE)
