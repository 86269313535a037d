"""Finding nodes for several pods at once, or showing that there are none."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.snapshot.gang_index import Topology
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.solvers.topology import tightest_first
from gpuyard.model.arrays import Ints, Mask
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.resources import CARD

# How many choices a search may take back. It is bin packing, so there must be some bound.
_BACKTRACKS = 200

Group = list[Pod]
"""Pods with one signature that are not placed yet. The last one goes next."""

Choice = tuple[Group, Mask]
"""A group whose next pod can be placed now, and the nodes for it."""


def place(statement: Statement, pods: Sequence[Pod]) -> bool:
    """Allocate all of the pods or none, and return which."""
    if len(pods) == 1:
        if (row := best_feasible_row(statement, pods[0])) is not None:
            statement.allocate(pods[0], row)
        return row is not None
    groups = _grouped(statement, pods)
    if not _may_fit(statement, groups):
        return False
    largest = max(groups, key=lambda group: group[-1].size)
    for nodes in tightest_first(statement, largest[-1], len(largest)):
        with statement.focused(largest[-1], nodes):
            if (nodes is None or _may_fit(statement, groups)) and _place_all(statement, pods):
                return True
    return False


def best_feasible_row(statement: Statement, pod: Pod) -> int | None:
    """Return the node on which one pod would best start now, if it could on any."""
    request = pod.requirements.request
    if not request.varies and request.gpus * CARD > statement.cache.node_table.free_gpu:
        return None
    return statement.framework.best_row(pod, statement.feasible(pod))


def place_greedily(statement: Statement, pods: Sequence[Pod]) -> Pod | None:
    """Allocate pods, each to its best node, until none fits. Return one that is left over."""
    groups = _grouped(statement, pods)
    while choice := next(_choices(statement, groups), None):
        group, options = choice
        row = statement.framework.best_row(group[-1], options)
        assert row is not None
        statement.allocate(group.pop(), row)
    return next((group[-1] for group in groups if group), None)


def place_each(statement: Statement, pods: Iterable[Pod]) -> list[Pod]:
    """Allocate pods one by one in their order, and return those that do not fit."""
    refused: set[Hashable] = set()
    unplaced = []
    for pod in pods:
        kind = pod.requirements, pod.leaf_queue
        if kind in refused or not place(statement, [pod]):
            refused.add(kind)
            unplaced.append(pod)
    return unplaced


def still_fits(statement: Statement, placed: Pod) -> bool:
    """Return whether a pod that is in the snapshot, and is not bound yet, could be placed again."""
    table, row = statement.cache.node_table, statement.cache.node_table.rows[placed.node]
    left = {resource: table.free[resource][row] for resource, _ in placed.request.amounts}
    for other in table.pods[row].values():
        if other.phase in (Phase.NOMINATED, Phase.RESERVED):
            for resource, amount in other.request.amounts:
                if resource in left:
                    left[resource] += amount
    has_volumes = statement.cache.volume_index.are_bound_in_reach(placed)
    if placed.has_claims and table.devices.is_contested(placed, table.nodes[row]):
        return False
    return bool(statement.eligible(placed)[row] and min(left.values()) >= 0 and has_volumes)


def hardest_first(statement: Statement, pods: Sequence[Pod]) -> list[Pod]:
    if len(pods) == 1:
        return list(pods)
    return [pod for group in _grouped(statement, pods) for pod in reversed(group)]


def shared_topologies(cache: Cache, pod: Pod) -> list[Topology]:
    """Return those in one domain of which a pod must stay with the pods like it."""
    topologies: list[Topology] = []
    if cache.pod_index.is_own_peer(pod):
        topologies += [((term.topology,),) for term in pod.constraints.affinity]
    if of_gang := cache.gang_index.required_topology(pod):
        topologies.append(of_gang)
    return topologies


def _place_all(statement: Statement, pods: Sequence[Pod]) -> bool:
    start = statement.savepoint()
    if place_greedily(statement, pods) is None:
        return True
    statement.rollback(start)
    return _search(statement, _grouped(statement, pods))


def _search(statement: Statement, groups: list[Group]) -> bool:
    """Search depth first, without recursion, since a gang can have thousands of pods."""
    start, backtracks = statement.savepoint(), 0
    # Under affinity and spread, who goes first can decide whether the others may follow.
    order_matters = any(group[-1].constraints.needs_peers for group in groups)
    breadth = len(groups) if order_matters else 1
    path: list[tuple[list[Choice], Pod, int]] = []
    choices = list(islice(_choices(statement, groups), breadth))
    while any(groups):
        if choices:
            group, options = choices[0]
            if (row := statement.framework.best_row(group[-1], options)) is None:
                del choices[0]
                continue
            path.append((choices, group[-1], row))
            statement.allocate(group.pop(), row)
            is_hopeful = _may_fit(statement, groups)
            choices = list(islice(_choices(statement, groups), breadth)) if is_hopeful else []
        elif path and backtracks < _BACKTRACKS:
            backtracks += 1
            choices, pod, row = path.pop()
            statement.rollback(statement.savepoint() - 1)
            group, options = choices[0]
            group.append(pod)
            choices[0] = group, options & ~_equivalent_nodes(statement, groups, row)
        else:
            statement.rollback(start)
            return False
    return True


def _grouped(statement: Statement, pods: Sequence[Pod]) -> list[Group]:
    """Return the groups with the hardest first, but for those that may have to follow a peer."""
    groups: dict[Hashable, Group] = {}
    for pod in reversed(pods):
        groups.setdefault(statement.framework.signature(pod), []).append(pod)

    def difficulty(group: Group) -> tuple[bool, tuple[int, ...], str]:
        pod = group[-1]
        return not pod.constraints.affinity, pod.size, pod.name

    return sorted(groups.values(), key=difficulty, reverse=True)


def _choices(statement: Statement, groups: list[Group]) -> Iterator[Choice]:
    cache = statement.cache
    for group in filter(None, groups):
        pod = group[-1]
        options = statement.feasible(pod)
        if not options.any():
            continue
        for topology in shared_topologies(cache, pod):
            # The rest must follow this one, so it goes where they fit, or failing that, the most.
            copies = cache.node_table.copies(pod.requirements.request) * options
            nearby = cache.node_index.domains(topology).totals(copies)
            options = options & (nearby >= min(len(group), nearby.max()))
        yield group, options


def _may_fit(statement: Statement, groups: list[Group]) -> bool:
    """Return False only if the pods cannot fit. For one group with no affinity it is exact."""
    groups = [group for group in groups if group]
    if any(_most_that_fit(statement, group[-1]) < len(group) for group in groups):
        return False
    if len(groups) < 2:
        return True
    usable = np.logical_or.reduce([statement.open_to(group[-1]) for group in groups])
    wanted: dict[str, int] = {}
    for group in groups:
        for resource, amount in group[-1].requirements.request.amounts:
            wanted[resource] = wanted.get(resource, 0) + amount * len(group)
    free = statement.cache.node_table.free
    return all(
        np.maximum(free[resource][usable], 0).sum(dtype=np.float64) >= amount
        for resource, amount in wanted.items()
    )


def _most_that_fit(statement: Statement, pod: Pod) -> int:
    cache, constraints = statement.cache, pod.constraints
    copies = cache.node_table.copies(pod.requirements.request) * statement.open_to(pod)
    if any(each.conflicts(each) for each in constraints.exclusive_resources):
        copies = np.minimum(copies, 1)
    most = int(copies.sum())
    for term in constraints.anti_affinity:
        if cache.pod_index.includes(term.peers, pod):
            domains = cache.node_index.label(term.topology)
            apart = domains.distinct(domains.present & (copies > 0))
            most = min(most, apart + int(copies[~domains.present].sum()))
    return most


def _equivalent_nodes(statement: Statement, groups: list[Group], row: int) -> Mask:
    """Return the nodes that are, to these pods, no different from one that led nowhere."""
    cache, table = statement.cache, statement.cache.node_table
    traits: list[Ints | Mask] = [table.largest_fraction()]
    for pod in (group[-1] for group in groups if group):
        request = pod.requirements.request
        traits += [statement.open_to(pod), statement.permitted(pod)]
        traits += [table.free[resource] for resource, _ in request.amounts]
        if request.varies or request.claims:
            traits.append(table.copies(request))
        traits.append(cache.node_index.domains(cache.gang_index.required_topology(pod)).codes)
        for term in pod.constraints.peer_terms:
            domains = cache.node_index.label(term.topology)
            is_alone = domains.totals(domains.present.astype(np.int64)) == 1
            traits += [np.where(is_alone, -1, domains.codes), cache.pod_index.count(term.peers)]
    equivalent: Mask = np.logical_and.reduce([trait == trait[row] for trait in traits])
    return equivalent
