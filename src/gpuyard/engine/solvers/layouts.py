"""The layouts that a node could be given, and which of them serves the most pods."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.snapshot.node_index import NodeIndex
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.model import gpus, mig
from gpuyard.model.layouts import PLUGIN_DEPLOYED, Layout, Sharing
from gpuyard.model.mig import Geometry, MigModel
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.repartitioning import as_repartitioned, can_request_layout
from gpuyard.model.resolved_requests import profile_in, resolutions_of
from gpuyard.model.resources import GPU, PART

_NODES_TO_KEEP_APART = 4
"""With fewer nodes to repartition, a whole one is too much to give to a few partitions."""


class Demand(NamedTuple):
    """The cluster's partitions by MIG profile: those used or waited for, and those elsewhere."""

    wanted: Counter[str]
    offered: Counter[str]


def best_layout(
    cycle: Cycle, node: Node, first: Sequence[Pod], others: Sequence[Pod]
) -> Layout | None:
    """Return the layout that fits the most of `first`, and then of `others`, on the empty node.

    Return None unless it fits more of `first` than the node's present layout.
    """
    cache = cycle.cache

    def served(candidate: Node) -> tuple[int, int]:
        alone, left = cache.node_index.of_one(candidate), Counter(candidate.offered)
        return _serve(candidate, alone, left, first), _serve(candidate, alone, left, others)

    mixed_for: list[Pod] = []
    demand = None
    if cache.settings.mixes_layouts:
        mixed_for = [*first, *others]
        if _partitions_every_card(cache, first):
            demand = _demand(cache, node, mixed_for)
        else:
            mixed_for += cache.partitions.recent_pods(cycle.now)
    layouts = layouts_of(node, cache.partitions.sharings, mixed_for, demand)
    scored = (
        (served(as_repartitioned(node, it)), it) for it in layouts if can_request_layout(node, it)
    )
    (count, _), layout = max(scored, key=lambda each: each[0], default=((0, 0), None))
    return layout if count > served(node)[0] else None


def _partitions_every_card(cache: Cache, first: Sequence[Pod]) -> bool:
    """Return whether a mixed layout should leave no card whole.

    Only an empty node can be repartitioned, and one that runs both kinds of work seldom empties.
    But a protected partition counts as all of its node's partitioned cards against its cap.
    """
    has_enough = cache.node_index.repartitionable.sum() >= _NODES_TO_KEEP_APART
    return bool(has_enough) and not any(pod.disruption.protected for pod in first)


def _demand(cache: Cache, node: Node, waiting: Iterable[Pod]) -> Demand:
    demand, table = Demand(Counter(), Counter()), cache.node_table
    for resource, capacity in table.capacity.items():
        if profile := profile_in(resource):
            demand.wanted[profile] = int(capacity.sum() - table.free[resource].sum())
            demand.offered[profile] = int(capacity.sum()) - node.offered.get(resource, 0)
    for pod in waiting:
        for resource, count in pod.requirements.request.partitions:
            demand.wanted[profile_in(resource) or ""] += count
    return demand


def layouts_of(
    node: Node,
    sharings: Iterable[Sharing],
    mixed_for: Sequence[Pod] = (),
    demand: Demand | None = None,
) -> Iterator[Layout]:
    """Yield a node's possible layouts, the more preferred first, with a mixed one for any pods."""
    model, strategy = mig.mig_model(node.gpu_model), node.labels.get(gpus.MIG_STRATEGY)
    if not (cards := _physical_cards(node, model)):
        return
    is_capable = model is not None and node.labels.get(gpus.MIG_CAPABLE) != "false"
    may_use_mig = is_capable and strategy in ("single", "mixed")
    usable = (it for it in sharings if _suits(it, node, may_use_mig))
    sharings = sorted(usable, key=lambda it: (it.replicas, it.is_mps, it.name or ""))
    unshared = next((it for it in sharings if not it.shares_anything), Sharing())
    whole: tuple[Geometry, ...] = ((),) * cards
    yield Layout(whole, sharing=unshared)
    if model and may_use_mig:
        by_name = {
            name: (geometry,) * cards
            for name, geometry in mig.built_in_geometries(model).items()
            if geometry
        }
        if mixed_for and strategy == "mixed":
            by_name = {"": _mixed(model, cards, mixed_for, demand)} | by_name
        for name, geometries in by_name.items():
            if any(geometries) and (strategy == "mixed" or len(set(geometries[0])) == 1):
                # The operator's own ConfigMap need not have the built-in names.
                yield Layout(geometries, _name_of(geometries) if mixed_for else name, unshared)
    yield from (Layout(whole, sharing=each) for each in sharings if each.replicas > 1)


def _suits(sharing: Sharing, node: Node, may_use_mig: bool) -> bool:
    """Return whether the device plugin would start on a key, with the node's MIG layouts intact."""
    own = node.labels.get(gpus.MIG_STRATEGY)
    # The GPU Operator sets the strategy in the plugin's environment, which overrides the key.
    is_operated = node.labels.get(PLUGIN_DEPLOYED, "false") != "false"
    strategy = own if is_operated else sharing.mig_strategy or own
    if sharing.is_mps and strategy == "mixed":
        return False
    return strategy == own or not may_use_mig


def _physical_cards(node: Node, model: MigModel | None) -> int:
    """Return 0 if their number is in doubt, since a layout could then never be confirmed."""
    single, count = node.hardware.partition(PART), gpus.number(node.labels, gpus.COUNT)
    if single and single.profile:
        placement = model.placement(single.profile) if model else None
        return (count or node.offered[PART]) // placement.most if placement else 0
    return count or node.cards


def _serve(node: Node, alone: NodeIndex, left: Counter[str], pods: Iterable[Pod]) -> int:
    """Take the pods' requests from what is left, one after the other, and return how many fit."""
    count = 0
    for pod in (each for each in pods if alone.eligible(each.constraints)[0]):
        for resolved in resolutions_of(pod.requirements.request, node.hardware):
            needs = dict(resolved.amounts) | ({GPU: 1} if resolved.fraction else {})
            if all(left[resource] >= amount for resource, amount in needs.items()):
                left.subtract(needs)
                count += 1
                break
    return count


def _mixed(
    model: MigModel, cards: int, pods: Iterable[Pod], demand: Demand | None
) -> tuple[Geometry, ...]:
    """Partition cards for the pods in their order, and the rest for `demand` or not at all."""
    geometries: list[Geometry] = []
    asked, kept_whole = Counter[str](), 0
    for pod in pods:
        request = pod.requirements.request
        whole = 1 if request.fraction else request.whole_cards
        if demand is None and len(geometries) + kept_whole + whole <= cards:
            kept_whole += whole
        for resource, count in request.partitions:
            if model.placement(profile := profile_in(resource) or ""):
                asked[profile] += count
                for _ in range(min(count, model.units * cards)):
                    _add(model, geometries, profile, may_open=len(geometries) + kept_whole < cards)
    if demand and geometries:
        _fill(model, geometries, cards, demand)
    for filler in (*(profile for profile, _ in asked.most_common()), model.profiles[0][0]):
        while _add(model, geometries, filler, may_open=False):
            pass
    return (*sorted(geometries), *[()] * (cards - len(geometries)))


def _fill(model: MigModel, geometries: list[Geometry], cards: int, demand: Demand) -> None:
    """Fill every card, each time with the profile that the cluster is shortest of."""
    offered = demand.offered + Counter(profile for each in geometries for profile in each)
    profiles = [name for name, _ in model.profiles if demand.wanted[name]]
    while profiles:
        scarcest = max(profiles, key=lambda name: demand.wanted[name] / (offered[name] + 1))
        if _add(model, geometries, scarcest, may_open=len(geometries) < cards):
            offered[scarcest] += 1
        else:
            profiles.remove(scarcest)


def _add(model: MigModel, geometries: list[Geometry], profile: str, may_open: bool) -> bool:
    """Add a partition to the first card that it fits, or to a new one. Return whether it did."""
    for number, geometry in enumerate(geometries):
        if mig.is_legal(model, (*geometry, profile)):
            geometries[number] = tuple(sorted((*geometry, profile)))
            return True
    if may_open:
        geometries.append((profile,))
    return may_open


def _name_of(geometries: tuple[Geometry, ...]) -> str:
    return f"gpuyard-{hashlib.sha256(repr(geometries).encode()).hexdigest()[:10]}"
