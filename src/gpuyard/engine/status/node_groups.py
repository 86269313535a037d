"""How each node group stands, and why none was ordered from for a unit."""

import math

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.node_groups.group import NodeGroupState
from gpuyard.engine.cache.node_groups.templates import differences
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.solvers.provisioning import free_copies, groups_open_to, pods_per_node
from gpuyard.engine.status.idle_nodes import member_reports
from gpuyard.engine.status.template_errors import template_error, unmet_constraint
from gpuyard.model.pause import Pause
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.reports import NodeGroupReport, NodeOrder
from gpuyard.model.statuses import NotProvisioned
from gpuyard.model.units import counted

_GROUPS_SHOWN = 4


def group_report(cycle: Cycle, group: NodeGroupState) -> NodeGroupReport:
    def queues_on(node: str) -> frozenset[str]:
        pods = cycle.cache.node_table.pods_on(node)
        return frozenset(pod.leaf_queue for pod in pods if pod.phase is Phase.NOMINATED)

    described, learned = group.described, group.learned
    return NodeGroupReport(
        key=group.key,
        pool=group.pool,
        spec=group.spec,
        status=group.status,
        known_status=group.known_status,
        nodes=frozenset(group.nodes),
        members=member_reports(cycle, group),
        orders=[NodeOrder(it.placed_at, it.why, queues_on(it.node)) for it in group.claims],
        arriving=[machine.name for machine in group.arriving()],
        without_node=frozenset(group.deleted_nodes),
        start_time=group.start_time if group.start_times else None,
        template=group.template,
        learned=learned,
        differences=list(differences(described, learned)) if described and learned else [],
        failure=group.latest_failure,
        queue_backoffs=dict(group.queue_backoffs),
    )


def why_not_provisioned(cycle: Cycle, unit: SchedulingUnit) -> NotProvisioned | None:
    """Return what stops the group that comes nearest, of those that the unit's queue may use."""
    cache, queue = cycle.cache, unit.workload.queue
    if not (groups := groups_open_to(cache, queue)):
        return None
    pod = unit.largest_pod
    if not (suited := pods_per_node(cache, pod)):
        return _no_suitable_node(cache, groups, pod)
    alike = sum(each.requirements == pod.requirements for each in unit.minimum)
    lacking = max(1, alike - free_copies(cycle, pod, for_nomination=False))
    offered = {
        it: 0 if it.is_backing_off_for(queue) else it.vacancies * n for it, n in suited.items()
    }
    group = max(offered, key=offered.__getitem__)
    needed = math.ceil(lacking / suited[group])
    if group.is_backing_off_for(queue):
        said = group.queue_backoffs[queue].message.rstrip(".")
        return NotProvisioned(group.key, f"orders no node for this queue now: {said}")
    if group.status is None or group.is_backing_off:
        said = f": {group.failure.message}" if group.failure else ""
        return NotProvisioned(group.key, f"cannot supply a node now{said.rstrip('.')}")
    if sum(offered.values()) < lacking:
        bounds = f"has {group.status.wanted:,} of at most {group.max_size:,}"
        return NotProvisioned(group.key, f"{bounds}, and it needs {needed:,} more")
    if cache.node_groups.affordable(group.spec.price) < needed:
        return NotProvisioned(group.key, f"is not ordered from, since {_why_unaffordable(cache)}")
    for other in {each.requirements: each for each in unit.minimum}.values():
        if not (pods_per_node(cache, other) or free_copies(cycle, other, for_nomination=False)):
            return _no_suitable_node(cache, groups, other)
    if cause := unmet_constraint(cycle, group, pod):
        return NotProvisioned(group.key, f"would add a node {cause}")
    return None


def _no_suitable_node(cache: Cache, groups: list[NodeGroupState], pod: Pod) -> NotProvisioned:
    pool = groups[0].pool.name
    errors = [
        template_error(cache, it, pod, it.spec.name if it.pool.name == pool else it.key)
        for it in groups[:_GROUPS_SHOWN]
    ]
    if more := len(groups) - len(errors):
        errors.append(f"{counted(more, 'more group')} would not do either")
    return NotProvisioned(pool, f"offers no node that it could use: {'; '.join(errors)}")


def _why_unaffordable(cache: Cache) -> str:
    if Pause.NODES in cache.rate_limiter.paused:
        return "nodes are paused"
    cost, most = cache.node_groups.hourly_cost(), cache.rate_limiter.limits.cost
    return f"the pools cost {cost:,.2f} of the {most:,.2f} an hour that they may"
