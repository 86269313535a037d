"""Taking a group's new nodes into service, and handing them what was nominated to their claims."""

from collections import Counter

from gpuyard.engine.actions.allocate_nominated import place_nominated
from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.node_group_updates import cancel_claim
from gpuyard.engine.cache.node_groups.group import DeletedNode, NodeClaim, NodeGroupState
from gpuyard.engine.cache.node_groups.templates import (
    copies_on,
    learned_template,
    why_not_initialized,
)
from gpuyard.engine.cache.nominations import Nomination
from gpuyard.engine.cache.snapshot.queue_usage import total_request
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.statement import Statement
from gpuyard.model.nodes import Node
from gpuyard.model.pools import Machine

_TIME_TO_START = 60.0


def is_ours_to_remove(node: Node) -> bool:
    """A node that somebody else has cordoned is theirs to deal with."""
    return node.managed and not node.is_pinned and (node.is_closed or not node.cordoned)


def need_for(cache: Cache, claim: NodeClaim) -> tuple[bool, float]:
    """Return a key by which the most needed NodeClaim sorts first."""
    return not cache.nodes.work_on(claim.node), claim.placed_at


def remove_gone(cycle: Cycle, group: NodeGroupState) -> None:
    cache = cycle.cache
    staying = {each.node for each in group.status.staying} if group.status else set(group.members)
    failures = {each.node: each.failure for each in group.status.machines} if group.status else {}
    _note_deleted_nodes(cycle, group)
    for name in list(group.members):
        if name not in staying or name not in cache.nodes.observed:
            if failure := failures.get(name):
                group.report_failure(failure, cycle.now)
            group.remove_member(name)
            cache.nodes.refresh(name)


def _note_deleted_nodes(cycle: Cycle, group: NodeGroupState) -> None:
    observed = cycle.cache.nodes.observed
    found = {
        member.machine: DeletedNode(name, cycle.now)
        for name, member in group.members.items()
        if name not in observed
    }
    for machine in group.status.staying if group.status else ():
        if machine.deleted_node:  # It may have gone before it became a member.
            found[machine.name] = DeletedNode(machine.deleted_node, cycle.now)
    found |= group.deleted_nodes
    if group.status:
        without_node = {each.name for each in group.status.staying if each.node not in observed}
        found = {machine: it for machine, it in found.items() if machine in without_node}
    group.set_deleted_nodes(
        {machine: it for machine, it in found.items() if it.name not in observed}
    )


def cancel_claims_of_deleted(cycle: Cycle, group: NodeGroupState) -> None:
    """Drop the claim of each machine that joined, and was deleted before it became a member.

    Its provider has delivered, so the group must not back off as it does for a lost order.
    """
    for machine in group.status.machines if group.status else ():
        is_deleted = machine.deleted_node or (machine.is_leaving and machine.node)
        was_on_its_way = machine.name in group.first_seen and not machine.failure
        if is_deleted and was_on_its_way and len(group.claims) > group.expected():
            cancel_least_needed(cycle.cache, group)


def cancel_least_needed(cache: Cache, group: NodeGroupState) -> None:
    cancel_claim(cache, group, max(group.claims, key=lambda each: need_for(cache, each)))


def register_new(cycle: Cycle, group: NodeGroupState) -> None:
    """Make members of the nodes that are ready. One that was in service before fills no claim."""
    cache, arrived = cycle.cache, []
    for machine in group.status.staying if group.status else ():
        node = cache.nodes.observed.get(machine.node or "")
        if node is None or node.name in group.members:
            continue
        was_in_service = group.was_in_service(machine)
        is_in_use = node.is_pinned or _is_in_use(cycle, group, machine)
        if was_in_service or is_in_use or why_not_initialized(node, group.template) is None:
            group.add_member(node, machine, cycle.now)
            cache.nodes.refresh(node.name)
            if not was_in_service:
                arrived.append(machine)
    to_come = (
        Counter(each.order for each in (*arrived, *group.arriving())) if arrived else Counter()
    )
    for machine in arrived[: len(group.claims)]:
        claim = _claim_for(cache, group, to_come[machine.order] if machine.order else None)
        _fill_claim(cycle, group, claim, machine.node or "")
        to_come[machine.order] -= 1


def learn_template(cache: Cache, group: NodeGroupState) -> None:
    """Learn it again at each change, since the GPU Operator labels a node a while after it came."""
    members = (cache.nodes.observed[name] for name in sorted(group.members))
    sound = {
        node.name: node
        for node in members
        if node.name not in cache.partitions.latest
        and not why_not_initialized(node, group.template)
    }
    source, learned = group.learned_from, group.learned
    if source is None or (learned is None and source not in sound):
        source = min(sound, key=lambda name: len(sound[name].taints), default=None)
    if node := sound.get(source or ""):
        learned = learned_template(node, list(sound.values()), group.described, learned)
    group.learn(source, learned)


def check_that_work_fits(cycle: Cycle, group: NodeGroupState) -> None:
    """Back off for work that does not fit its new nodes, or it would order more without end."""
    cache, offer = cycle.cache, cycle.cache.node_groups.offer(group)
    current = [
        it for it in group.arrived_for if cache.nominations.nominated.get(it.workload.key) is it
    ]
    group.set_arrived_for([each for each in current if cycle.now < each.deadline])
    for nomination in (each for each in current if each.deadline <= cycle.now):
        pods, workload = nomination.matching_pods, nomination.workload
        should_fit = pods and offer and all(copies_on(offer, it, cache.node_table) for it in pods)
        if pods and should_fit and not place_nominated(cycle, nomination, pods):
            message = (  # All of the queue's namespaces are told, so it names no workload.
                f"Work of queue {workload.queue} does not fit on the nodes that were "
                "provisioned for it. Does something else run there?"
            )
            is_transient = _may_be_others_doing(cycle, nomination)
            group.back_off_queue(workload.queue, message, cycle.now, is_transient)


def _is_in_use(cycle: Cycle, group: NodeGroupState, machine: Machine) -> bool:
    """Another scheduler's small pod may land on a node long before its GPUs appear."""
    seen = group.first_seen.get(machine.name, machine.created)
    is_late = seen is None or cycle.now >= seen + group.spec.join_timeout
    pods = cycle.cache.nodes.work_on(machine.node or "")
    return any(is_late or pod.managed or pod.milli_gpu for pod in pods)


def _claim_for(cache: Cache, group: NodeGroupState, together: int | None) -> NodeClaim:
    """Return the claim that a node fills, when so many of its order are still to be taken in.

    A small order may overtake a large one by hours, and its nodes must not wait for the large gang.
    """
    claims, completed = {each.node for each in group.claims}, set[str]()
    for nomination in cache.nominations.nominated.values() if together else ():
        if len(awaited := claims.intersection(it.node for it in nomination.pods)) == together:
            completed |= awaited
    return min(group.claims, key=lambda it: (it.node not in completed, need_for(cache, it)))


def _fill_claim(cycle: Cycle, group: NodeGroupState, claim: NodeClaim, name: str) -> None:
    cache = cycle.cache
    group.fill_claim(claim, name, cycle.now)
    for kept in cache.nominations.on_node(claim.node):
        cache.nominations.move(kept, claim.node, name)
        if isinstance(kept, Nomination) and not cache.nodes.in_flight_under(kept.pods):
            cache.nominations.set_deadline(kept, cycle.now + _TIME_TO_START)
            group.set_arrived_for([*group.arrived_for, kept])
    cache.nodes.remove_in_flight(claim.node)


def _may_be_others_doing(cycle: Cycle, nomination: Nomination) -> bool:
    """Return whether another queue's pods are on the new nodes, or may have used up a limit."""
    cache, queue = cycle.cache, nomination.workload.queue
    nodes = {pod.node for pod in nomination.pods}
    there = (pod for node in nodes for pod in cache.nodes.work_on(node))
    if any(pod.leaf_queue != queue and pod.occupies_node for pod in there):
        return True
    with Statement(cycle, nomination.pods):
        limits = cache.quota.limits_of(nomination.pods[0])
        return limits.over_limit(total_request(nomination.pods)) is not None
