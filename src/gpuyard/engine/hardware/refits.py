"""Finding nodes that would hold a demand once they were reshaped."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from gpuyard.engine.cluster import Cluster
from gpuyard.engine.grounds import Ground, Guarantee
from gpuyard.engine.hardware.layouts import best_layout
from gpuyard.engine.hardware.reshapes import rests_until
from gpuyard.engine.hardware.workshop import as_reshaped
from gpuyard.engine.lines import Demand
from gpuyard.engine.placement import place
from gpuyard.engine.starting import open_trial, refusal
from gpuyard.engine.takeovers import Takeover, eviction_costs, guaranteed_after_all
from gpuyard.engine.trial import Trial
from gpuyard.engine.victims import Search
from gpuyard.model.layouts import Layout
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS

_BACKLOG_WEIGHED = 256
_RECENT = 3600.0
"""A mixed layout also provides for as many pods again as came in this time."""
_NODES_TRIED = 16
"""Beyond one for each pod."""


def may_refit(cluster: Cluster, demand: Demand) -> bool:
    has_nodes = cluster.room.fleet.directory.has_reshapable or cluster.workshop.under_way
    return bool(has_nodes and demand.ask[GPUS])


def find_refit(
    cluster: Cluster,
    demand: Demand,
    grounds: Sequence[Ground],
    now: float,
    without: Sequence[Pod] = (),
) -> Takeover | None:
    """With no grounds, only on nodes that are idle or are being reshaped already."""
    if not may_refit(cluster, demand) or refusal(cluster, demand.workload, demand.first):
        return None
    room, grounds = cluster.room, [each for each in grounds if not each.moves]
    guarantee = next((each for each in grounds if isinstance(each, Guarantee)), None)
    with room.admitting_orders(), open_trial(cluster, demand, now, without) as trial:
        trial.confine(~room.fleet.directory.ordered)
        trial.confine(guarantee.nodes() if guarantee else None)
        if cluster.workshop.under_way and not grounds and place(trial, demand.first):
            return Takeover(trial.seated, [])
        search = Search(cluster, trial, grounds, eviction_costs(cluster, demand.workload, now))
        refit = _on_emptied_nodes(cluster, trial, search, demand)
        return refit if refit and (guarantee or not guaranteed_after_all(refit)) else None


def _on_emptied_nodes(
    cluster: Cluster, trial: Trial, search: Search, demand: Demand
) -> Takeover | None:
    """Nodes are added, the cheapest to empty first, until the demand fits."""
    room, layouts, originals = cluster.room, dict[str, Layout](), list[Node]()
    for node, layout in islice(_candidates(cluster, search, demand), demand.count + _NODES_TRIED):
        if search.empty(room.fleet.rows[node.name]):
            originals.append(node)
            layouts[node.name] = layout
            room.set_node(node.name, as_reshaped(node, layout))
            if place(trial, demand.first):
                break
    for node in originals:
        room.set_node(node.name, node)
    used = {pod.node for pod in trial.seated}
    victims = [each for each in search.victims if any(pod.node in used for pod in each.pods)]
    layouts = {name: layout for name, layout in layouts.items() if name in used}
    return Takeover(trial.seated, victims, layouts=layouts) if layouts else None


def _candidates(cluster: Cluster, search: Search, demand: Demand) -> Iterator[tuple[Node, Layout]]:
    fleet, workshop, now = cluster.room.fleet, cluster.workshop, cluster.now
    costs, directory = search.costs_to_empty(), fleet.directory
    is_open = (
        directory.reshapable & np.isfinite(costs) & cluster.room.in_service_for(demand.pods[0])
    )
    rows = np.flatnonzero(is_open)
    rows = rows[np.lexsort((directory.name_order[rows], directory.rented[rows], costs[rows]))]
    nodes = [node for row in rows if (node := fleet.nodes[row])]
    backlog = list(islice(_backlog(cluster, demand), _BACKLOG_WEIGHED)) if nodes else []
    while workshop.arrivals and workshop.arrivals[0].created < now - _RECENT:
        workshop.arrivals.popleft()
    may_mix = cluster.settings.mixes_layouts
    for node in nodes:
        has_rested = now >= rests_until(workshop.latest.get(node.name))
        if has_rested and (layout := best_layout(node, workshop, demand.first, backlog, may_mix)):
            yield node, layout


def _backlog(cluster: Cluster, demand: Demand) -> Iterator[Pod]:
    """What else waits for GPUs and would be allowed them, the oldest line first."""
    for line in sorted(cluster.lines, key=lambda each: each.head.turn):
        ask = line.head.ask
        allowed = cluster.room.accounts.leaf(line.queue).times_allowed(ask, _BACKLOG_WEIGHED)
        for other in line.demands[:allowed] if ask[GPUS] else ():
            yield from other.pods[other.count :] if other is demand else other.pods
