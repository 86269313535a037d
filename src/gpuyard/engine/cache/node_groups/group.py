"""What is known of one node group: its nodes, its NodeClaims and its failures."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from msgspec.structs import replace

from gpuyard.backoff import exponential_delay
from gpuyard.engine.cache.events import Event, Events
from gpuyard.engine.cache.node_groups.templates import described_template
from gpuyard.engine.cache.nominations import Nomination
from gpuyard.model.checkpoints import NodeGroupCheckpoint
from gpuyard.model.nodes import Node
from gpuyard.model.pools import (
    Machine,
    NodeGroup,
    NodeGroupFailure,
    NodeGroupStatus,
    Pool,
    QueueBackoff,
    group_key,
)
from gpuyard.model.readings import Problem

USUAL_START = 300.0
_FIRST_BACKOFF, _FIRST_BRIEF_BACKOFF, _LONGEST_BACKOFF = 180.0, 10.0, 3600.0
_MOST_FAILURES_COUNTED = 20
_TRANSIENT = "Throttled", "Busy", "Unreachable"
_SLOW_TO_SHOW, _SUSPECT_FOR = ("NeverJoined", "NeverLaunched"), 6 * 3600.0
_DAY = 86_400.0


@dataclass(slots=True, eq=False)
class NodeClaim:
    """One node that has been ordered and has not come. Any new machine of its group fills it."""

    node: str
    """The name of its in-flight node in the snapshot."""
    placed_at: float
    why: str
    unneeded_since: float = math.inf

    def note_need(self, is_needed: bool, now: float) -> None:
        self.unneeded_since = math.inf if is_needed else min(self.unneeded_since, now)


@dataclass(slots=True, eq=False)
class Member:
    """One node that is in service in a group, with the times by which it is scaled down."""

    machine: str
    empty_since: float | None = None
    underused_since: float | None = None
    cordoned_at: float | None = None
    down_since: float | None = None
    is_leftover: bool = False
    """It came for a gang whose other nodes did not."""
    idle_since: float | None = None
    """Since when its GPUs have had no work, whatever else runs there."""
    is_overdue: bool = False
    """It has been idle for so long that it should have gone."""
    is_released: bool = False
    """In a delegated group, Cluster Autoscaler may remove it."""

    def note_use(self, is_empty: bool, is_underused: bool, is_running: bool, now: float) -> None:
        self.empty_since = _since(self.empty_since, is_empty, now)
        self.underused_since = _since(self.underused_since, is_underused, now)
        self.is_leftover = self.is_leftover and not is_running

    def note_idle(self, is_idle: bool, overdue_after: float, now: float) -> None:
        self.idle_since = _since(self.idle_since, is_idle, now)
        self.is_overdue = self.idle_since is not None and now >= self.idle_since + overdue_after

    def set_released(self, is_released: bool) -> None:
        self.is_released = is_released

    def note_down(self, is_down: bool, now: float) -> None:
        self.down_since = _since(self.down_since, is_down, now)

    def note_gang_cancelled(self) -> None:
        self.is_leftover = self.is_leftover or self.empty_since is None

    def postpone_consolidation(self, underused_since: float) -> None:
        self.underused_since = underused_since

    def cordon(self, now: float) -> None:
        self.cordoned_at = now

    def uncordon(self) -> None:
        self.cordoned_at = self.empty_since = self.underused_since = None


@dataclass(frozen=True, slots=True)
class DeletedNode:
    """A node that somebody else has deleted, while its provider still has the machine."""

    name: str
    at: float


class NodeGroupState:
    """One node group. Its provider's status, and nothing here, is the record of what is ordered."""

    def __init__(self, pool: Pool, spec: NodeGroup, events: Events) -> None:
        self.key, self.pool, self.spec = group_key(pool.name, spec.name), pool, spec
        self._events = events
        self.named_since = pool.created
        """Since when pools have named its machines, which is earlier if it has been renamed."""
        self.status: NodeGroupStatus | None = None
        """It is None while the group cannot be read, or must not be touched."""
        self._previous_status: NodeGroupStatus | None = None
        self.has_answered = False
        """Its provider has been asked once, whatever came of that."""
        self.claims: list[NodeClaim] = []
        self.members: dict[str, Member] = {}
        self.nodes: set[str] = set()
        """Its members, and the nodes of machines that are not yet or no longer in service."""
        self.deleted_nodes: dict[str, DeletedNode] = {}
        """They are by machine. Such a machine is not on its way, since no node will come of it."""
        self.first_seen: dict[str, float] = {}
        """When each machine that is on its way was first seen."""
        self.start_times: deque[float] = deque(maxlen=9)
        self.learned: Node | None = None
        self.learned_from: str | None = None
        """The member that the template was learned from, which is the newest."""
        self.arrived_for: list[Nomination] = []
        """The nominations whose nodes have all come, and whose pods have yet to start."""
        self.failure: Problem | None = None
        self.failed_at = self.retry_at = -math.inf
        self.failures = 0
        self.is_backing_off = False
        self.queue_backoffs: dict[str, QueueBackoff] = {}
        """Each stops one queue's orders alone, since a tenant can cause one."""
        self._restored_order_times: list[float] = []
        self._restored_members: dict[str, float | None] = {}

    @property
    def template(self) -> Node | None:
        """Return what a new node will be. Real nodes are believed before any description."""
        return self.learned or self.described

    @property
    def described(self) -> Node | None:
        return described_template(self.spec.template, self.status.template if self.status else None)

    @property
    def start_time(self) -> float:
        return median(self.start_times) if self.start_times else USUAL_START

    @property
    def min_size(self) -> int:
        return max(self.spec.min_nodes, self.status.least if self.status else 0)

    @property
    def max_size(self) -> int:
        providers = self.status.most if self.status else None
        return self.spec.max_nodes if providers is None else min(self.spec.max_nodes, providers)

    @property
    def size(self) -> int:
        """Return how many machines are paid for: those that stay, and those on order."""
        if self.status is None:
            restored = len(self._restored_members) + len(self._restored_order_times)
            return max(len(self.members) + len(self.claims), restored)
        return max(self.status.wanted, len(self.status.staying))

    @property
    def vacancies(self) -> int:
        """Return how many more nodes its provider could be asked for now."""
        if self.status is None or self.is_backing_off:
            return 0
        return max(0, self.max_size - self.size)

    @property
    def known_status(self) -> NodeGroupStatus | None:
        """Return its status or, while it cannot be read, the last one."""
        return self.status or self._previous_status

    @property
    def may_grow(self) -> bool:
        """Return whether a node may join it, if only one whose order has been called off."""
        machines = self.known_status.machines if self.known_status else ()
        return bool(self.claims) or any(each.is_leaving and each.may_join for each in machines)

    @property
    def latest_failure(self) -> NodeGroupFailure | None:
        if self.failure is None:
            return None
        return NodeGroupFailure(self.failure, self.failed_at, self.retry_at, self.failures)

    def may_have_ordered(self, machine: Machine) -> bool:
        """Return whether the machine was made while a pool named the group, or might have been."""
        return machine.created is None or machine.created >= self.named_since

    def was_in_service(self, machine: Machine) -> bool:
        """Return whether a machine is from before the pool, or was an earlier process's member."""
        return not self.may_have_ordered(machine) or machine.node in self._restored_members

    def unconfirmed_members(self) -> list[str]:
        """Return an earlier process's members, for as long as the provider cannot be read."""
        return [] if self.status else list(self._restored_members)

    def arriving(self) -> list[Machine]:
        """Return the machines on their way. An older one with no node may be another cluster's."""
        return [
            machine
            for machine in (self.status.staying if self.status else ())
            if machine.node not in self.members and machine.name not in self.deleted_nodes
            if machine.node or self.may_have_ordered(machine)
        ]

    def expected(self) -> int:
        """Return how many nodes are still to come: of machines on their way, and not launched."""
        unlaunched = self.status.wanted - len(self.status.staying) if self.status else 0
        return len(self.arriving()) + max(0, unlaunched)

    def can_delete(self, machine: Machine) -> bool:
        """In a delegated group, only an order can be called off. Its nodes are not ours to end."""
        return not (self.spec.is_delegated and machine.node)

    def is_suspect(self, now: float) -> bool:
        """Return whether it lately failed in a way that takes a whole timeout to show again."""
        is_slow = self.failure is not None and self.failure.reason in _SLOW_TO_SHOW
        return is_slow and now < self.failed_at + _SUSPECT_FOR

    def is_backing_off_for(self, queue: str) -> bool:
        return queue in self.queue_backoffs and self.queue_backoffs[queue].is_active

    def backoff_times(self) -> Iterator[float]:
        yield self.retry_at
        yield from map(_changes_at, self.queue_backoffs.values())

    def set_spec(self, pool: Pool, spec: NodeGroup) -> None:
        if self.spec != spec:  # Whoever edits a group has likely mended what failed.
            self.learned = self.learned if self.learned_from in self.members else None
            self.failure, self.failures, self.is_backing_off = None, 0, False
            self.queue_backoffs.clear()
        self.pool, self.spec = pool, spec

    def set_status(self, status: NodeGroupStatus | None) -> None:
        self._previous_status = self.known_status
        self.status, self.has_answered = status, True
        if status:
            self.nodes = {machine.node for machine in status.machines if machine.node}

    def assume_resized(self, change: int, leaving: str | None = None) -> int:
        """Take a change as made until the provider is read again, and return the new size."""
        assert self.status is not None
        machines = tuple(
            replace(each, is_leaving=True) if each.name == leaving else each
            for each in self.status.machines
        )
        self.status = replace(self.status, wanted=self.status.wanted + change, machines=machines)
        if change > 0:  # The failure was an earlier order's.
            self.status = replace(self.status, failure=None)
        self.first_seen.pop(leaving or "", None)
        return self.status.wanted

    def backdate(self, since: float) -> None:
        self.named_since = since

    def restore(self, checkpoint: NodeGroupCheckpoint) -> None:
        self._restored_order_times = list(checkpoint.order_times)
        self._restored_members = dict(checkpoint.empty_since)
        if checkpoint.start_time:
            self.start_times.append(checkpoint.start_time)
        self.learned, self.queue_backoffs = checkpoint.learned, dict(checkpoint.queue_backoffs)
        if failure := checkpoint.failure:
            self.failure, self.failures, self.is_backing_off = failure.problem, failure.count, True
            self.failed_at, self.retry_at = failure.at, failure.retry_at

    def take_restored_order_times(self) -> list[float]:
        times, self._restored_order_times = self._restored_order_times, []
        return times

    def add_claim(self, claim: NodeClaim) -> None:
        self.claims.append(claim)

    def remove_claim(self, claim: NodeClaim) -> None:
        self.claims.remove(claim)

    def fill_claim(self, claim: NodeClaim, node: str, now: float) -> None:
        self.start_times.append(now - claim.placed_at)
        self.learned_from, self.learned = node, None
        self.claims.remove(claim)
        if not (self.claims or self.is_backing_off):
            self.failure, self.failures = None, 0

    def note_arriving(self, now: float) -> list[Machine]:
        """Return the machines on their way, each of which then has an entry in `first_seen`."""
        arriving, seen = self.arriving(), self.first_seen
        self.first_seen = {it.name: seen.get(it.name, it.created or now) for it in arriving}
        return arriving

    def add_member(self, node: Node, machine: Machine, now: float) -> None:
        empty_since = self._restored_members.pop(node.name, None)
        cordoned_at = now if node.is_closed else None
        self.members[node.name] = Member(machine.name, empty_since, cordoned_at=cordoned_at)

    def remove_member(self, name: str) -> None:
        del self.members[name]

    def set_deleted_nodes(self, by_machine: dict[str, DeletedNode]) -> None:
        self.deleted_nodes = by_machine

    def learn(self, member: str | None, template: Node | None) -> None:
        if template != self.learned:
            self._events.emit(Event.NODE_GROUP_CHANGED)
        self.learned_from, self.learned = member, template

    def set_arrived_for(self, nominations: list[Nomination]) -> None:
        self.arrived_for = nominations

    def report_failure(self, failure: Problem, now: float) -> None:
        """Show a failure in the group's status, and go on ordering from it."""
        self.failure, self.failed_at, self.retry_at = failure, now, now

    def back_off(self, failure: Problem, now: float) -> None:
        """Order nothing for a while. Failures that come together count as one."""
        is_transient = failure.reason in _TRANSIENT
        if not is_transient and self.failure and self.failure.reason in _TRANSIENT:
            self.failures = 0  # Or a few seconds of errors would make its pause half an hour.
        self.failure, self.failed_at = failure, now
        if not self.is_backing_off:
            first = _FIRST_BRIEF_BACKOFF if is_transient else _FIRST_BACKOFF
            self.retry_at = now + exponential_delay(first, self.failures, _LONGEST_BACKOFF)
            self.failures = min(self.failures + 1, _MOST_FAILURES_COUNTED)
            self.is_backing_off = True

    def back_off_queue(self, queue: str, message: str, now: float, is_transient: bool) -> None:
        """Stop a queue's orders for a day, or if the cause may pass, for longer each time."""
        if self.is_backing_off_for(queue):
            return
        earlier = self.queue_backoffs[queue].count if queue in self.queue_backoffs else 0
        delay = exponential_delay(_FIRST_BACKOFF, earlier, _DAY, factor=4) if is_transient else _DAY
        count = min(earlier + 1, _MOST_FAILURES_COUNTED)
        self.queue_backoffs[queue] = QueueBackoff(message, now + delay, count)
        if not self.is_backing_off:
            self.report_failure(Problem("DidNotFit", message), now)

    def end_backoffs(self, now: float) -> None:
        if self.is_backing_off and now >= self.retry_at:
            self.is_backing_off = False
            self._events.emit(Event.NODE_GROUP_CHANGED)
        for queue, backoff in list(self.queue_backoffs.items()):
            if backoff.is_active and now >= backoff.retry_at:
                backoff = self.queue_backoffs[queue] = replace(backoff, is_active=False)
                self._events.emit(Event.NODE_GROUP_CHANGED)
            if now >= _changes_at(backoff):
                del self.queue_backoffs[queue]


def _changes_at(backoff: QueueBackoff) -> float:
    """Return when a backoff ends, or else when it is forgotten."""
    return backoff.retry_at if backoff.is_active else backoff.retry_at + _DAY


def _since(since: float | None, is_so: bool, now: float) -> float | None:
    """Return since when something has been so without a break, or None if it is not."""
    if not is_so:
        return None
    return now if since is None else since
