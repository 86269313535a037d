"""Bringing each node group's members and NodeClaims into line with what its provider says."""

from collections.abc import Iterable

from gpuyard.engine.actions import commit
from gpuyard.engine.actions.node_groups import node_claims, registration
from gpuyard.engine.actions.node_groups.deadlines import RETRIED_FOR, next_deadline
from gpuyard.engine.cache.node_group_updates import add_claim
from gpuyard.engine.cache.node_groups.group import NodeGroupState
from gpuyard.engine.cache.node_groups.templates import why_not_initialized
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.hooks import EvictionRequest
from gpuyard.engine.framework.profile import Action
from gpuyard.model.actions import Evict
from gpuyard.model.pause import Pause
from gpuyard.model.pools import Machine
from gpuyard.model.readings import Problem
from gpuyard.model.units import counted, format_duration


class ReconcileNodeGroups(Action):
    """Handles the nodes that have come, failed or been interrupted, and keeps up `minNodes`."""

    def run(self, cycle: Cycle) -> bool:
        store, events = cycle.cache.node_groups, cycle.cache.events
        if not (store.interrupted or cycle.now >= store.wake_at):
            return False
        before = events.generation, len(cycle.plan)
        _evict_interrupted(cycle)
        for group in store.by_key.values():
            _reconcile(cycle, group)
        store.note_reconciled(next_deadline(cycle))
        return (events.generation, len(cycle.plan)) != before

    def wake_times(self, cycle: Cycle) -> Iterable[float]:
        return [cycle.cache.node_groups.wake_at]


def _evict_interrupted(cycle: Cycle) -> None:
    """A gang cannot go on without its pods on a spot node, so all of it starts again."""
    cache = cycle.cache
    while cache.node_groups.interrupted:
        cycle.sync()
        name = cache.node_groups.take_interrupted()
        running = (pod for pod in cache.nodes.work_on(name) if pod.is_running and pod.managed)
        for workload in dict.fromkeys(cache.workloads.of_pod[pod.uid] for pod in running):
            pods = workload.going_with({pod.uid for pod in workload.running if pod.node == name})
            message = f"The spot node {name} is being taken away, so it starts again elsewhere."
            if cycle.may_evict(EvictionRequest((), workload.queue, 1)):
                commit.evict(cycle, Evict(tuple(pods), "SpotInterrupted", message))


def _reconcile(cycle: Cycle, group: NodeGroupState) -> None:
    cache = cycle.cache
    group.end_backoffs(cycle.now)
    registration.remove_gone(cycle, group)
    if group.status is None:
        return
    registration.register_new(cycle, group)
    registration.cancel_claims_of_deleted(cycle, group)
    registration.learn_template(cache, group)
    registration.check_that_work_fits(cycle, group)
    if not group.spec.is_delegated:
        _remove_dead(cycle, group)
    arriving = group.note_arriving(cycle.now)
    if Pause.NODES not in cache.rate_limiter.paused:
        _give_up_on_machines(cycle, group, arriving)
        _give_up_on_launches(cycle, group)
    _match_claims(cycle, group)
    if (
        lacking := min(group.min_size - group.status.wanted, cache.node_groups.headroom(group))
    ) > 0:
        nodes = [cache.node_groups.new_node(group) for _ in range(lacking)]
        node_claims.order(cycle, nodes, f"minNodes is {group.min_size:,}")


def _remove_dead(cycle: Cycle, group: NodeGroupState) -> None:
    cache, now, timeout = cycle.cache, cycle.now, group.spec.join_timeout
    for name, member in list(group.members.items()):
        node = cache.nodes.observed[name]
        member.note_down(not node.is_ready and registration.is_ours_to_remove(node), now)
        is_dead = member.down_since is not None and now >= member.down_since + timeout
        if is_dead and not cache.nodes.work_on(name) and cache.rate_limiter.removals_left:
            cache.rate_limiter.removals.spend([now])
            message = f"{name} is removed: it has not been Ready for {format_duration(timeout)}."
            group.report_failure(Problem("NodeDown", message), now)
            node_claims.delete(cycle, group, member.machine, name, message)
            group.remove_member(name)
            cache.nodes.refresh(name)


def _give_up_on_machines(cycle: Cycle, group: NodeGroupState, arriving: list[Machine]) -> None:
    for machine in arriving:
        if failure := machine.failure or _why_overdue(cycle, group, machine):
            group.back_off(failure, cycle.now)
            if group.can_delete(machine):
                node_claims.delete(cycle, group, machine.name, machine.node, failure.message)
            elif node := cycle.cache.nodes.observed.get(machine.node or ""):
                group.add_member(node, machine, cycle.now)  # It is paid for until it is removed.
                group.members[node.name].note_gang_cancelled()
                cycle.cache.nodes.refresh(node.name)


def _why_overdue(cycle: Cycle, group: NodeGroupState, machine: Machine) -> Problem | None:
    seen, timeout = group.first_seen[machine.name], group.spec.join_timeout
    if machine.retrying and cycle.now >= seen + min(timeout, RETRIED_FOR):
        return machine.retrying
    if cycle.now < seen + timeout:
        return None
    if node := cycle.cache.nodes.observed.get(machine.node or ""):
        why = why_not_initialized(node, group.template)
    else:
        why = "it has not joined the cluster" + (machine.progress and f" ({machine.progress})")
    fate = "given up" if group.spec.is_delegated else "removed"
    message = f"{machine.name} is {fate} after {format_duration(timeout)}: {why}."
    return Problem("NeverJoined", message)


def _give_up_on_launches(cycle: Cycle, group: NodeGroupState) -> None:
    assert group.status is not None
    if (unlaunched := group.status.wanted - len(group.status.staying)) <= 0:
        return
    failure, timeout = group.status.failure, group.spec.order_timeout
    if not failure and any(
        cycle.now >= it.placed_at + timeout for it in group.claims[-unlaunched:]
    ):
        message = f"No machine was launched for {counted(unlaunched, 'order')}"
        said = group.status.progress and f": {group.status.progress}"
        failure = Problem("NeverLaunched", f"{message} in {format_duration(timeout)}{said}.")
    if failure:
        group.back_off(failure, cycle.now)
        node_claims.resize(cycle, group, -unlaunched, failure.message)


def _match_claims(cycle: Cycle, group: NodeGroupState) -> None:
    """Adopt the orders that an earlier process placed, and cancel the claims that have none."""
    assert group.status is not None
    cache, status, arriving = cycle.cache, group.status, group.arriving()
    expected = group.expected()
    times = group.take_restored_order_times() or [group.first_seen[it.name] for it in arriving]
    for number in range(len(group.claims), expected):
        placed_at = times[number] if number < len(times) else cycle.now
        add_claim(
            cache, group, cache.node_groups.new_node(group), placed_at, "it was found on order"
        )
    may_be_unsent = Pause.NODES in cache.rate_limiter.paused
    if len(group.claims) > expected and not (group.is_backing_off or may_be_unsent):
        lost = Problem("OrderLost", "The provider dropped an order and did not say why.")
        causes = status.failure, *(each.failure for each in status.machines if each.is_leaving)
        group.back_off(next(filter(None, causes), lost), cycle.now)
    while len(group.claims) > expected:
        registration.cancel_least_needed(cache, group)
