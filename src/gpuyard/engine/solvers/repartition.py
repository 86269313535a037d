"""Finding nodes on which a unit would fit once they were repartitioned."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.hooks import Reads
from gpuyard.engine.framework.preemption import PreemptionPolicy
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.solvers.layouts import best_layout
from gpuyard.engine.solvers.placement import place
from gpuyard.engine.solvers.preemption import (
    PreemptionScenario,
    eviction_costs,
    find_preemption,
    guaranteed_after_all,
    recent_preemptors,
    reclaim_among,
)
from gpuyard.engine.solvers.victims import NEVER_BLOCKED, VictimSearch
from gpuyard.model.arrays import Rows
from gpuyard.model.layouts import Layout
from gpuyard.model.nodes import Node
from gpuyard.model.pause import Pause
from gpuyard.model.pods import Pod
from gpuyard.model.repartitioning import as_repartitioned, cooldown_ends
from gpuyard.model.resources import CARD

_BACKLOG_WEIGHED = 256
_NODES_TRIED = 16
"""So many are tried beyond one for each pod."""
_DOMAINS_TRIED = 8

Options = Iterator[tuple[Node, Layout]]
"""Nodes with the best layout for each, the cheapest to empty first."""


def could_repartition_for(cache: Cache, unit: SchedulingUnit) -> bool:
    """Return False only if no repartition, pause aside, could help a unit."""
    index = cache.node_index
    if not unit.milli_gpu:
        return False
    if cache.partitions.under_way:
        return True
    return index.has_repartitionable and (
        index.has_partitioned_gpu or any(pod.requirements.request.varies for pod in unit.minimum)
    )


def may_repartition_for(cache: Cache, unit: SchedulingUnit) -> bool:
    return could_repartition_for(cache, unit) and Pause.REPARTITION not in cache.rate_limiter.paused


def find_preemption_or_repartition(
    cycle: Cycle,
    unit: SchedulingUnit,
    policies: Sequence[PreemptionPolicy],
    without: Sequence[Pod] = (),
    blocked_for: float = NEVER_BLOCKED,
) -> PreemptionScenario | None:
    """Return a scenario that only evicts, or else one that empties nodes to repartition them."""
    given = cycle, unit, policies, without, blocked_for
    return find_preemption(*given) or find_repartition(*given)


def find_repartition(
    cycle: Cycle,
    unit: SchedulingUnit,
    policies: Sequence[PreemptionPolicy],
    without: Sequence[Pod] = (),
    blocked_for: float = NEVER_BLOCKED,
) -> PreemptionScenario | None:
    """Return a scenario with new layouts. With no policy, it uses only nodes that are idle."""
    cache = cycle.cache
    if not may_repartition_for(cache, unit) or cycle.framework.refusal(unit.workload, unit.minimum):
        return None
    policies = [each for each in policies if not each.moves]
    reclaim = reclaim_among(policies)
    if reclaim and (further := reclaim.for_repartition()):
        policies.append(further)
    with Statement.for_unit(cycle, unit, without, for_nomination=True) as statement:
        statement.restrict(~cache.node_index.in_flight)
        statement.restrict(reclaim.guaranteed_nodes() if reclaim else None)
        if cache.partitions.under_way and not policies and place(statement, unit.minimum):
            return PreemptionScenario(unit, statement.placed, [])
        costs = eviction_costs(cycle, unit.workload, reclaims=reclaim is not None)
        search = VictimSearch(statement, policies, costs, blocked_for)
        for options in islice(_by_domain(statement, search, unit), _DOMAINS_TRIED):
            if scenario := _on_emptied_nodes(statement, search, unit, options):
                scenario.blocked_for = blocked_for
                is_vain = not reclaim and guaranteed_after_all(scenario)
                return None if is_vain or recent_preemptors(cycle, scenario) else scenario
        return None


def _on_emptied_nodes(
    statement: Statement, search: VictimSearch, unit: SchedulingUnit, options: Options
) -> PreemptionScenario | None:
    """Empty and repartition one node after another until the unit fits."""
    start, layouts = statement.savepoint(), dict[str, Layout]()
    for node, layout in islice(options, unit.count + _NODES_TRIED):
        if search.empty(statement.cache.node_table.rows[node.name]):
            layouts[node.name] = layout
            statement.set_node(as_repartitioned(node, layout))
            statement.restrict_to_admitted(
                unit
            )  # What protected work blocks depends on the layout.
            if place(statement, unit.minimum):
                break
    used = {pod.node for pod in statement.placed}
    victims = [each for each in search.victims if any(pod.node in used for pod in each.pods)]
    if layouts := {name: layout for name, layout in layouts.items() if name in used}:
        return PreemptionScenario(unit, statement.placed, victims, layouts=layouts)
    statement.rollback(start)
    search.victims.clear()
    return None


def _by_domain(
    statement: Statement, search: VictimSearch, unit: SchedulingUnit
) -> Iterator[Options]:
    """Yield the options of one domain at a time, for a gang that needs that, or else all."""
    cache, table, lead = statement.cache, statement.cache.node_table, unit.largest_pod
    rows = _open_rows(statement, search, lead)
    groups = [rows]
    if topology := cache.gang_index.required_topology(lead):
        domains = cache.node_index.domains(topology)
        at_most = table.cards * CARD - table.allocated_gpu
        at_most[rows] = table.cards[rows] * CARD
        needed = sum(pod.milli_gpu for pod in unit.minimum if pod.requirements == lead.requirements)
        rows = rows[domains.totals(at_most.clip(0))[rows] >= needed]
        codes = domains.codes[rows]
        groups = [rows[codes == code] for code in dict.fromkeys(codes.tolist())]
    backlog = list(islice(_backlog(cache, unit), _BACKLOG_WEIGHED)) if len(rows) else []
    for group in groups:
        options = _with_layouts(statement.cycle, unit, backlog, group)
        if first := next(options, None):
            yield chain([first], options)


def _open_rows(statement: Statement, search: VictimSearch, lead: Pod) -> Rows:
    """Return the nodes that could be emptied and repartitioned now, the cheapest first."""
    cache, index = statement.cache, statement.cache.node_index
    costs = search.candidates.costs_to_empty()
    is_open = index.repartitionable & np.isfinite(costs) & statement.in_service_for(lead)
    is_open = statement.passing(is_open, lead, Reads.GANG)
    for name, latest in cache.partitions.latest.items():
        row = cache.node_table.rows[name]
        # Nobody is evicted for what may well fail again.
        if statement.cycle.now < cooldown_ends(latest) or (latest.failures and costs[row]):
            is_open[row] = False
    rows = np.flatnonzero(is_open)
    return rows[np.lexsort((index.name_order[rows], index.in_pool[rows], costs[rows]))]


def _with_layouts(cycle: Cycle, unit: SchedulingUnit, backlog: list[Pod], rows: Rows) -> Options:
    for node in filter(None, (cycle.cache.node_table.nodes[row] for row in rows)):
        if layout := best_layout(cycle, node, unit.minimum, backlog):
            yield node, layout


def _backlog(cache: Cache, unit: SchedulingUnit) -> Iterator[Pod]:
    """Yield the other pods that wait for GPUs within their queues' limits, the oldest first."""
    for eq_class in sorted(cache.pending, key=lambda each: each.head.arrival):
        head = eq_class.head
        allowed = cache.quota.limits_of(head.pods[0]).times_within_limit(
            head.request, _BACKLOG_WEIGHED
        )
        for other in eq_class.units[:allowed] if head.milli_gpu else ():
            yield from other.pods[other.count :] if other is unit else other.pods
