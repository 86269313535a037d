"""All the node groups, and what being in one means for a node."""

import math
from collections.abc import Collection, Iterable
from itertools import count

from msgspec.structs import replace

from gpuyard.engine.cache.events import Event, Events
from gpuyard.engine.cache.node_groups.group import Member, NodeGroupState
from gpuyard.engine.cache.node_groups.templates import (
    USUAL_LABELS,
    less_daemons,
    with_presumed_devices,
)
from gpuyard.engine.cache.rate_limits import RateLimiter
from gpuyard.engine.cache.snapshot.node_index import NodeIndex
from gpuyard.model.nodes import Node
from gpuyard.model.pods import PodRequirements
from gpuyard.model.pools import ORPHANS, NodeGroup, NodeGroupStatus, Pool, group_key
from gpuyard.model.selectors import HOSTNAME


class NodeGroupStore:
    """The node groups of all pools, by their keys of the form `pool/group`."""

    def __init__(self, index: NodeIndex, rate_limiter: RateLimiter, events: Events) -> None:
        self._index, self._rate_limiter, self._events = index, rate_limiter, events
        self.by_key: dict[str, NodeGroupState] = {}
        self.unidentified: dict[str, set[str]] = {}
        """New nodes that may be ones we ordered, each with the groups that have yet to say."""
        self.interrupted: set[str] = set()
        """The spot nodes that are being taken away, and whose pods have yet to be evicted."""
        self.wake_at = math.inf
        """When the groups must next be reconciled."""
        self.scale_down_checked_at: int | None = None
        """The number of the latest event when scale-down last found nothing more to do."""
        self._orphans_may_grow = False
        self._leaving_orphans: frozenset[str] = frozenset()
        """The nodes of the machines that are leaving groups which no pool names any more."""
        self._daemons: tuple[PodRequirements, ...] = ()
        self._serials = count(1)
        self._offers: dict[str, tuple[object, Node]] = {}

    def group_of(self, node: str) -> NodeGroupState | None:
        return next((group for group in self.by_key.values() if node in group.nodes), None)

    def member(self, node: str) -> Member | None:
        group = self.group_of(node)
        return group.members.get(node) if group else None

    def open_to(self, queue_names: Iterable[str]) -> list[NodeGroupState]:
        """Return the groups whose pools list no queues, or one of these names."""
        names, groups = set(queue_names), self.by_key.values()
        return [it for it in groups if not it.pool.queues or not names.isdisjoint(it.pool.queues)]

    def hourly_cost(self) -> float:
        return sum(group.size * group.spec.price for group in self.by_key.values())

    def affordable(self, hourly_price: float) -> float:
        """Return how many more of this price fit under the cost cap: 0 if paused, inf if no cap."""
        has_cap = self._rate_limiter.limits.cost < math.inf
        return self._rate_limiter.affordable(hourly_price, self.hourly_cost() if has_cap else 0.0)

    def headroom(self, group: NodeGroupState) -> int:
        """Return how many more nodes may be ordered from a group now."""
        return int(min(group.vacancies, self.affordable(group.spec.price)))

    def offer(self, group: NodeGroupState) -> Node | None:
        """Return what is left of a group's next node once its DaemonSets run."""
        if (template := group.template) is None:
            return None
        basis = template, bool(group.learned), self._daemons, group.pool, group.spec
        if self._offers.get(group.key, (None,))[0] != basis:
            labelled = replace(template, labels={**USUAL_LABELS, **template.labels})
            labelled = labelled if group.learned else with_presumed_devices(labelled)
            left = less_daemons(labelled, self._daemons, self._index)
            self._offers[group.key] = basis, _in_group(left, group)
        return self._offers[group.key][1]

    def new_node(self, group: NodeGroupState) -> Node:
        """Return an in-flight node. Its name has spaces, so no real node can have it."""
        name = f"order {next(self._serials):06} of {group.key}"
        offer = self.offer(group) or _in_group(Node(name=name, allocatable={}), group)
        return replace(offer, name=name, labels={**offer.labels, HOSTNAME: name}, is_in_flight=True)

    def overlay(self, node: Node) -> Node:
        """Return a node with its group, and barred unless it is known to be in service."""
        if not (group := self.group_of(node.name)):
            is_barred = node.name in self.unidentified or node.name in self._leaving_orphans
            return replace(node, is_barred=True) if is_barred else node
        member = group.members.get(node.name)
        is_open = member is not None and member.cordoned_at is None
        # The cordon is ours to lift, and the watch may not show yet that we have.
        cordoned = node.cordoned and not (is_open and node.is_closed)
        return replace(_in_group(node, group), is_barred=not is_open, cordoned=cordoned)

    def set(self, pool: Pool, spec: NodeGroup) -> NodeGroupState:
        if (key := group_key(pool.name, spec.name)) not in self.by_key:
            self.by_key[key] = NodeGroupState(pool, spec, self._events)
        self.by_key[key].set_spec(pool, spec)
        self.wake()
        self._events.emit(Event.NODE_GROUP_CHANGED)
        return self.by_key[key]

    def remove(self, key: str) -> NodeGroupState:
        self.wake()
        return self.by_key.pop(key)

    def set_status(
        self, key: str, status: NodeGroupStatus | None, joined_before: Iterable[str] | None
    ) -> list[str]:
        """Take in a provider's answer, and return the nodes whose overlay may have changed."""
        group = self.by_key[key]
        is_first, old_status, old_nodes = not group.has_answered, group.status, group.nodes
        old_headroom, old_size = self.headroom(group), group.size
        group.set_status(status)
        if is_first or self.headroom(group) > old_headroom or group.size < old_size:
            self._events.emit(Event.NODE_GROUP_CHANGED)
        asked_about = self.unidentified if joined_before is None else joined_before
        answered = self._identify(asked_about, key, group.nodes)
        if status != old_status or answered:
            self.wake()
        return [*old_nodes ^ group.nodes, *answered]

    def set_orphans(
        self, statuses: Collection[NodeGroupStatus], joined_before: Iterable[str]
    ) -> list[str]:
        """Take in the groups that no pool names, and return the nodes whose overlay may differ."""
        machines, old = [it for each in statuses for it in each.machines], self._leaving_orphans
        self._leaving_orphans = frozenset(it.node for it in machines if it.is_leaving and it.node)
        has_orders = any(each.wanted > len(each.staying) for each in statuses)
        self._orphans_may_grow = has_orders or any(each.may_join for each in machines)
        return [*old ^ self._leaving_orphans, *self._identify(joined_before, ORPHANS, ())]

    def await_orphans_instead(self, key: str) -> None:
        """Have the new nodes that may be in a group wait on, once no pool names it."""
        for awaited in self.unidentified.values() if self._orphans_may_grow else ():
            if key in awaited:
                awaited.add(ORPHANS)

    def _identify(self, asked_about: Iterable[str], key: str, its: Collection[str]) -> list[str]:
        """Note which of the new nodes a group has, and return those that awaited an answer."""
        answered = [name for name in asked_about if name in self.unidentified]
        for name in answered:
            self.unidentified[name].discard(key)
            if name in its or not self.unidentified[name]:
                del self.unidentified[name]
        return answered

    def set_daemons(self, daemons: Iterable[PodRequirements]) -> None:
        self._daemons = tuple(daemons)
        self._events.emit(Event.NODE_GROUP_CHANGED)

    def note_joined(self, node: str) -> None:
        growing = {key for key, group in self.by_key.items() if group.may_grow}
        if self._orphans_may_grow:
            growing.add(ORPHANS)
        if growing:
            self.unidentified[node] = growing

    def note_changed(self, node: str, is_going: bool) -> None:
        if group := self.group_of(node):
            self.wake()
            if is_going and group.spec.is_spot:
                self.interrupted.add(node)

    def note_removed(self, node: str) -> None:
        self.unidentified.pop(node, None)
        self.note_changed(node, is_going=True)

    def take_interrupted(self) -> str:
        self.interrupted.remove(name := min(self.interrupted))
        return name

    def wake(self) -> None:
        self.wake_at = -math.inf

    def note_reconciled(self, wake_at: float) -> None:
        self.wake_at, self.scale_down_checked_at = wake_at, None

    def note_scale_down_checked(self, wake_at: float) -> None:
        self.wake_at, self.scale_down_checked_at = wake_at, self._events.count


def _in_group(node: Node, group: NodeGroupState) -> Node:
    return replace(
        node, group=group.key, reserved_for=group.pool.queues, is_spot=group.spec.is_spot
    )
