"""Every pod, whether it waits, runs or has ended."""

import math
from collections.abc import Callable
from itertools import compress
from operator import attrgetter

from msgspec.structs import replace

from gpuyard.engine.cache.claims import ClaimStore
from gpuyard.engine.cache.events import Event, Events
from gpuyard.engine.cache.nodes import NodeStore
from gpuyard.engine.cache.running_pods import RunningPodTable
from gpuyard.engine.cache.snapshot.device_index import holds_of
from gpuyard.engine.cache.snapshot.snapshot import Snapshot
from gpuyard.engine.util.tuning import OVERDUE_AFTER
from gpuyard.model.gpus import Hardware
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.resolved_requests import (
    least_resolved,
    resolutions_of,
    resolved_on,
    with_devices,
)
from gpuyard.model.resources import CARD, Request

PodSubscriber = Callable[[Pod | None, Pod | None, float], None]
"""It is given a pod before and after a change, with None where it does not exist, and the time."""

# These two are all of a placed pod that bears on other pods. Its readiness, for one, does not.
_holding = attrgetter(
    "assignment", "requirements", "resolved", "labels", "volume_claims", "queue", "stamped_user"
)
_standing = attrgetter(
    "phase", "is_overdue", "disruption", "obstacle", "is_safe_to_evict", "is_pinned"
)


class PodStore:
    """The only lasting writer of real pods to the snapshot. Other stores subscribe to it."""

    def __init__(
        self,
        snapshot: Snapshot,
        nodes: NodeStore,
        running: RunningPodTable,
        claims: ClaimStore,
        events: Events,
    ) -> None:
        self._snapshot, self._table, self._nodes = snapshot, snapshot.node_table, nodes
        self._running, self._claims, self._events = running, claims, events
        self.by_uid: dict[str, Pod] = {}
        self.subscribers: list[PodSubscriber] = []
        self.changes = 0
        self._hardware_dependent: dict[str, None] = {}
        """The uids of the waiting pods whose size depends on the hardware that there is."""
        self._resolved_for: set[Hardware] = set()
        self._resolved_at_version = 0
        claims.on_recharge = lambda uid, now: self.put(self.by_uid[uid], now)
        nodes.hardware_subscribers.append(self._resolve_on_node)

    def put(self, pod: Pod, now: float) -> None:
        old = self.by_uid.get(pod.uid)
        if old and old.stamped_user and old.assignment and not pod.stamped_user:
            # Orphaning a pod must not take it off its user's account.
            pod = replace(pod, stamped_user=old.stamped_user)
        pod = self.resolved(_with_devices_kept(old, pod) if old and old.has_claims else pod)
        if pod.phase is Phase.TERMINATING and pod.assignment:
            pod = replace(pod, is_overdue=self.overdue_at(pod) <= now)
        if old == pod:
            return
        self.by_uid[pod.uid] = pod
        self.changes += 1
        if pod.resolved and pod.is_waiting:
            self._hardware_dependent[pod.uid] = None
        if old and old.occupies_node and pod.occupies_node and _holding(old) == _holding(pod):
            self._update_in_place(old, pod)
        else:
            if old and old.occupies_node:
                self._release(old)
            if pod.occupies_node:
                self._assign(pod)
        for subscriber in self.subscribers:
            subscriber(old, pod, now)

    def remove(self, uid: str, now: float) -> None:
        if (old := self.by_uid.pop(uid, None)) is None:
            return
        self._hardware_dependent.pop(uid, None)
        if old.occupies_node:
            self._release(old)
        for subscriber in self.subscribers:
            subscriber(old, None, now)

    def resolved(self, pod: Pod) -> Pod:
        """Return a pod with what it takes on its node or, if it waits, the least that it could."""
        request, resolved = pod.requirements.request, None
        if pod.assignment and (request.varies or request.gpus):
            node = self._nodes.observed.get(pod.node)
            hardware = node.hardware if node else Hardware()
            if request.varies or hardware.partitions:
                resolved = resolved_on(request, hardware, pod.assignment.partition)
        elif request.varies:
            resolved = self._least_resolution(request)
        if request.claims:
            resolved = self._with_claims(pod, resolved)
        return pod if resolved == pod.resolved else replace(pod, resolved=resolved)

    def overdue_at(self, terminating: Pod) -> float:
        """Return when a terminating pod stops counting toward its queue's usage."""
        if terminating.leaves_by is None:
            return math.inf
        node = self._nodes.observed.get(terminating.node)
        return terminating.leaves_by + (OVERDUE_AFTER if node and node.is_ready else 0.0)

    def mark_overdue(self, now: float) -> None:
        for pod in self._running.terminating_pods(awaited_by=now + OVERDUE_AFTER):
            if not pod.is_overdue and self.overdue_at(pod) <= now:
                self.put(pod, now)

    def resolve_for_new_hardware(self, now: float) -> None:
        """Size waiting pods anew if the cluster has gained or lost a kind of hardware."""
        version = self._table.index.version if self._table.device_nodes else 0
        if (
            self._resolved_for == self._table.hardware.keys()
            and self._resolved_at_version == version
        ):
            return
        self._resolved_for, self._resolved_at_version = set(self._table.hardware), version
        waiting = [uid for uid in self._hardware_dependent if self.by_uid[uid].is_waiting]
        self._hardware_dependent = dict.fromkeys(waiting)
        for uid in waiting:
            self.put(self.by_uid[uid], now)

    def _resolve_on_node(self, name: str, now: float) -> None:
        for pod in self._table.pods_on(name):
            if pod.uid in self.by_uid:
                self.put(pod, now)

    def _least_resolution(self, request: Request) -> Request:
        options = (
            it for hardware in self._table.hardware for it in resolutions_of(request, hardware)
        )
        return min(options, key=lambda it: it.milli_gpu, default=None) or least_resolved(request)

    def _with_claims(self, pod: Pod, resolved: Request | None) -> Request | None:
        request = pod.requirements.request
        is_charged = [self._claims.is_charged(pod, each) for each in request.claims]
        if pod.assignment:
            charged = compress(pod.assignment.claims, is_charged)
            uses = [use for each in charged if each for use in each.uses]
            return with_devices(request, resolved, uses)
        if not request.partition_gpu:
            return resolved
        least = request.partition_gpu
        if not all(is_charged):
            pairs = zip(request.claims, is_charged, strict=True)
            least -= sum(claim.least_gpu for claim, is_own in pairs if not is_own)
        elif all(len(it) == 1 for claim in request.claims for it in claim.spec.requests):
            # With no alternatives, it takes no less than on the node where it would take least.
            sizes = self._table.claimed_if_empty(request)
            if len(sizes := sizes[sizes > 0]):
                least = max(least, int(sizes.min()) - request.gpus * CARD)
        return replace(request, partition_gpu=least, claims=())

    def _assign(self, pod: Pod) -> None:
        self._snapshot.add_pod(pod)
        self._list_if_terminating(pod)
        self._emit_assigned(pod)

    def _release(self, pod: Pod) -> None:
        self._snapshot.remove_pod(pod)
        self._running.remove(pod.uid)
        self._events.emit(Event.POD_RELEASED)

    def _update_in_place(self, old: Pod, pod: Pod) -> None:
        self._snapshot.replace_pod(old, pod)
        self._running.remove(pod.uid)
        self._list_if_terminating(pod)
        if _standing(old) != _standing(pod):
            is_stopping = old.is_running and not (pod.is_running or pod.is_overdue)
            self._events.emit(Event.POD_STOPPING if is_stopping else Event.POD_RELEASED)
            self._emit_assigned(pod)

    def _list_if_terminating(self, pod: Pod) -> None:
        if pod.phase is Phase.TERMINATING:
            self._running.set_terminating(pod, self._table.rows[pod.node])

    def _emit_assigned(self, pod: Pod) -> None:
        self._events.emit(Event.POD_ASSIGNED)
        if self._snapshot.quota.leaf(pod.leaf_queue).may_be_borrowing():
            self._events.emit(Event.GPUS_BORROWED)


def _with_devices_kept(old: Pod, pod: Pod) -> Pod:
    """Return a pod with the devices that it started with, even if its claim no longer shows them.

    A tenant can delete a claim that is in use by removing its finalizer.
    """
    if old.is_pending or not (old.assignment and pod.assignment and pod.occupies_node):
        return pod
    if old.assignment == pod.assignment or _device_names(old) <= _device_names(pod):
        return pod
    assignment = replace(pod.assignment, claims=old.assignment.claims)
    return replace(
        pod, requirements=old.requirements, claim_keys=old.claim_keys, assignment=assignment
    )


def _device_names(pod: Pod) -> set[tuple[str, str]]:
    uses = (use for hold in holds_of(pod) for use in hold.allocation.uses)
    return {(each.device.driver, each.device.name) for each in uses}
