"""The cheapest new nodes on which a whole unit provably fits."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.node_groups.group import NodeGroupState
from gpuyard.engine.cache.node_groups.templates import copies_on
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.gang_index import GPU_MODEL_LEVEL, Topology
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.solvers.allocation import find_placement
from gpuyard.engine.solvers.placement import shared_topologies
from gpuyard.model.gpus import GPU_MODEL
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD
from gpuyard.model.topology import LEVELS, Level

_COMBINATIONS_TRIED = 24
_SUSPECT_PRICE = 1e6
_LONGEST_BACKLOG = 512

NodeCounts = Mapping[NodeGroupState, int]
"""How many nodes to order from each group."""

PodsPerNode = dict[NodeGroupState, int]
"""How many of one kind of pod fit on a node of each group."""


@dataclass(slots=True)
class ScaleUpOption:
    """A unit's pods on nodes that are free, on order, or yet to be ordered."""

    placed: list[Pod]
    wait: float
    """The seconds until its last node is likely to come."""
    nodes: list[Node]
    """Those that must be ordered."""

    def cost(self, unit: SchedulingUnit) -> float:
        """Return the GPU-seconds that the unit waits, and that the new nodes are paid for idle."""
        return self.wait * (unit.milli_gpu / CARD + sum(node.cards for node in self.nodes))


def groups_open_to(cache: Cache, queue: str) -> list[NodeGroupState]:
    groups = cache.node_groups
    return groups.open_to(cache.quota.names_of(queue)) if groups.by_key else []


def may_provision_for(cache: Cache, queue: str) -> bool:
    groups = groups_open_to(cache, queue)
    # Else the group that answers first would be ordered from, whatever its price.
    have_answered = all(each.has_answered for each in groups)
    return have_answered and any(_can_order(cache, it, queue) or it.claims for it in groups)


def find_scale_up(cycle: Cycle, unit: SchedulingUnit, backlog: int) -> ScaleUpOption | None:
    """Return the cheapest option. For a `backlog` of like units, one large node may be that."""
    cache, workload = cycle.cache, unit.workload
    if not may_provision_for(cache, workload.queue) or cycle.framework.refusal(
        workload, unit.minimum
    ):
        return None
    is_any_ordered = any(group.claims for group in cache.node_groups.by_key.values())
    if is_any_ordered and (option := _try(cycle, unit, {})):
        return option
    choices = _groups_in_turn(cycle, unit)
    counts = (each for among in choices for each in _combinations(cycle, unit, backlog, among))
    return next(filter(None, (_try(cycle, unit, each) for each in counts if each)), None)


def pods_per_node(cache: Cache, pod: Pod) -> PodsPerNode:
    """Return the groups whose nodes a pod may use, with how many such pods one node takes."""
    found = {}
    for group in groups_open_to(cache, pod.leaf_queue):
        offer = cache.node_groups.offer(group)
        is_allowed = offer and (pod.disruption.takes_spot or not offer.is_spot)
        if offer and is_allowed and (copies := copies_on(offer, pod, cache.node_table)):
            found[group] = copies
    return found


def suits_delegated_group(cache: Cache, pods: Iterable[Pod]) -> bool:
    """Return whether Cluster Autoscaler might add a pool's node for one of these pods.

    It would heed none of the pool's queues, bounds or backoffs, so it must not be shown them.
    """
    store, table = cache.node_groups, cache.node_table
    offers = [store.offer(each) for each in store.by_key.values() if each.spec.is_delegated]
    kinds = {pod.requirements: pod for pod in pods}.values() if offers else ()
    return any(copies_on(it, pod, table) if it else pod.milli_gpu for pod in kinds for it in offers)


def free_copies(cycle: Cycle, pod: Pod, for_nomination: bool) -> int:
    """Return how many such pods fit without a new order."""
    nodes = Statement(cycle, for_nomination=for_nomination).open_to(pod)
    return int((cycle.cache.node_table.copies(pod.requirements.request) * nodes).sum())


def _can_order(cache: Cache, group: NodeGroupState, queue: str) -> bool:
    return bool(cache.node_groups.headroom(group)) and not group.is_backing_off_for(queue)


def _groups_in_turn(cycle: Cycle, unit: SchedulingUnit) -> Iterator[list[NodeGroupState]]:
    """Yield the groups to choose among: for a replica those of each ranked model, and then all."""
    cache, queue = cycle.cache, unit.workload.queue
    groups = [it for it in groups_open_to(cache, queue) if _can_order(cache, it, queue)]
    service = cache.services.by_key.get(unit.pods[0].service or "")
    sound = [it for it in groups if not it.is_suspect(cycle.now)]
    for model in service.mix.ranking.rented if service else ():
        yield [it for it in sound if it.template and it.template.label(GPU_MODEL) == model]
    yield groups


def _combinations(
    cycle: Cycle, unit: SchedulingUnit, backlog: int, among: list[NodeGroupState]
) -> list[NodeCounts]:
    """Return node counts to try, the cheapest first. Only a placement shows that one will do."""
    cache, headroom = cycle.cache, cycle.cache.node_groups.headroom
    counts = Counter(pod.requirements for pod in unit.minimum)
    samples = {pod.requirements: pod for pod in unit.minimum}
    usable = {
        kind: {it: n for it, n in pods_per_node(cache, pod).items() if it in among}
        for kind, pod in samples.items()
    }
    lacking = {kind: n - free_copies(cycle, samples[kind], True) for kind, n in counts.items()}
    if any(
        sum(headroom(it) * n for it, n in usable[kind].items()) < lacking[kind] for kind in counts
    ):
        return []

    # Terms about other pods may keep it from free capacity, or from sharing a node at all.
    pod = unit.largest_pod
    largest = pod.requirements
    found = [
        _cheapest_cover(cycle, groups, count)
        for groups in _group_sets(cache, pod, usable[largest])
        for count in {max(lacking[largest], 1), counts[largest], unit.count}
    ]
    for wanted in (lacking, counts) if len(counts) > 1 else ():
        covers = (_cheapest_cover(cycle, usable[kind], max(n, 0)) for kind, n in wanted.items())
        found.append(sum(map(Counter, covers), Counter()))
    groups = sorted({it for each in usable.values() for it in each}, key=lambda it: it.key)
    found += [{group: unit.count} for group in groups if headroom(group) >= unit.count]
    found.sort(key=lambda each: sum(n * _node_price(it, cycle.now) for it, n in each.items()))
    found.sort(key=lambda each: _levels_apart(each, pod))

    backlog = min(backlog, _LONGEST_BACKLOG) if unit.count == 1 else 0
    if (backlog := cache.quota.limits_of(pod).times_within_limit(unit.request, backlog)) > 1:
        for_all = _cheapest_cover(cycle, usable[largest], backlog)
        found[:0] = [{it: 1} for it in sorted(for_all, key=lambda it: -usable[largest][it])]
    within = ({it: min(n, headroom(it)) for it, n in each.items()} for each in found if each)
    distinct = list({frozenset(each.items()): each for each in within}.values())
    return [*distinct[:_COMBINATIONS_TRIED], {it: min(headroom(it), unit.count) for it in groups}]


def _group_sets(cache: Cache, pod: Pod, usable: PodsPerNode) -> Iterator[PodsPerNode]:
    """Yield the sets of groups to order from: all, each alone, and those in one domain."""
    yield usable
    yield from ({group: copies} for group, copies in usable.items())
    preferred = [(level,) for level in _preferred_levels(pod)]
    for topology in (*shared_topologies(cache, pod), (GPU_MODEL_LEVEL,), *preferred):
        by_domain: dict[object, PodsPerNode] = defaultdict(dict)
        for group, copies in usable.items():
            by_domain[_domain_of(group, topology)][group] = copies
        yield from by_domain.values()


def _preferred_levels(pod: Pod) -> list[Level]:
    if not pod.gang:
        return []
    preferred = pod.constraints.together.preferred
    return [(preferred,), *LEVELS] if preferred else list(LEVELS)


def _domain_of(group: NodeGroupState, topology: Topology) -> tuple[str | None, ...]:
    template = group.template
    return tuple(template.label(key) for level in topology for key in level) if template else ()


def _levels_apart(counts: NodeCounts, pod: Pod) -> list[bool]:
    """Return, for each level that a gang prefers, whether these groups are known to lie apart."""
    return [
        len({_domain_of(it, (level,)) for it in counts}) > 1 for level in _preferred_levels(pod)
    ]


def _node_price(group: NodeGroupState, now: float) -> float:
    """At one price the smaller node wins, and then the smaller group, which evens out zones."""
    gpus = group.template.cards if group.template else 0
    price = group.spec.price + (_SUSPECT_PRICE if group.is_suspect(now) else 0)
    return price + 1e-4 * (gpus + 1) + 1e-8 * (len(group.members) + len(group.claims))


def _cheapest_cover(cycle: Cycle, usable: PodsPerNode, pods: int) -> NodeCounts:
    """Solve a bounded knapsack. The result is empty if the groups cannot take so many pods."""
    wanted = np.arange(pods + 1)
    costs, choices = np.where(wanted, np.inf, 0.0), []
    for group, copies in usable.items():
        most = min(cycle.cache.node_groups.headroom(group), math.ceil(pods / copies))
        counts = np.arange(most + 1)[:, None]
        options = costs[(wanted - counts * copies).clip(0)] + counts * _node_price(group, cycle.now)
        costs = options.min(axis=0)
        choices.append((group, options.argmin(axis=0)))
    cover = {}
    for group, counts in reversed(choices if np.isfinite(costs[-1]) else []):
        if count := int(counts[pods]):
            cover[group], pods = count, max(0, pods - count * usable[group])
    return cover


def _try(cycle: Cycle, unit: SchedulingUnit, counts: NodeCounts) -> ScaleUpOption | None:
    store = cycle.cache.node_groups
    offered = [(group, store.new_node(group)) for group in Counter(counts).elements()]
    with Statement(cycle) as statement:
        for _, node in offered:
            statement.set_node(node)
        placed = find_placement(cycle, unit, for_nomination=True)
    used = {pod.node for pod in placed}
    needed = [(group, node) for group, node in offered if node.name in used]
    # Each group's part is within the cost cap, but their sum need not be.
    if not placed or (needed and not store.affordable(sum(it.spec.price for it, _ in needed))):
        return None
    waits = [group.start_time for group, _ in needed]
    waits += [
        max(0.0, claim.placed_at + group.start_time - cycle.now)
        for group in store.by_key.values()
        for claim in group.claims
        if claim.node in used
    ]
    return ScaleUpOption(placed, max(waits, default=0.0), [node for _, node in needed])
