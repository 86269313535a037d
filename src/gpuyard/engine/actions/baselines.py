"""The simpler schedulers with which replay compares gpuyard.

They pack nodes and pick victims as gpuyard does, so a comparison shows what the policy is worth.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from gpuyard.engine.actions import commit
from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.cache.events import ANY_CHANGE, Event
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.preemption import Policies, applicable
from gpuyard.engine.framework.profile import Action
from gpuyard.engine.framework.scheduling_queue import QueueOrder, SchedulingQueue
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.solvers.allocation import find_placement
from gpuyard.engine.solvers.backfill_reservation import find_reservation
from gpuyard.engine.solvers.preemption import find_preemption
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS
from gpuyard.model.reasons import Behind, OverLimit, Reason
from gpuyard.model.statuses import PendingStatus


class AllocateOrPreempt(Action):
    """Takes pending work in order, and starts it or preempts for it. It reserves nothing."""

    def __init__(self, order: QueueOrder, policies: Policies) -> None:
        self._order, self._policies = order, policies

    def run(self, cycle: Cycle) -> bool:
        events = cycle.cache.events
        classes = [each for each in cycle.cache.pending if not each.is_unchanged(events)]
        for eq_class in SchedulingQueue(cycle, self._order, classes):
            if self._schedule_one(cycle, eq_class):
                return True
            _note_failure(cycle, eq_class)
        return False

    def _schedule_one(
        self, cycle: Cycle, eq_class: EquivalenceClass, ignored: Sequence[Pod] = ()
    ) -> bool:
        unit = eq_class.head
        may_fit = eq_class.least_gpu <= cycle.cache.snapshot.free_gpu_bound()
        if may_fit and (placed := find_placement(cycle, unit, ignored)):
            commit.start(cycle, unit.workload, placed)
            return True
        policies = [kind(cycle, unit) for kind in applicable(self._policies, cycle, unit)]
        if scenario := find_preemption(cycle, unit, policies, ignored) if policies else None:
            commit.preempt(cycle, scenario)
        return scenario is not None


class EasyBackfill(AllocateOrPreempt):
    """Also reserves the nodes that will be free soonest for the first unit that cannot start.

    Other work may use them only if it says that it will have ended by then, or is inside its
    guarantee.
    """

    def run(self, cycle: Cycle) -> bool:
        cache = cycle.cache
        if all(each.is_unchanged(cache.events) for each in cache.pending):
            return False
        is_first = True
        for eq_class in SchedulingQueue(cycle, self._order, self._considered(cycle)):
            if not eq_class.is_unchanged(cache.events):
                may_ignore = is_first or self._may_use_reserved(cycle, eq_class.head)
                ignored = cache.nominations.reserved_pods() if may_ignore else ()
                if self._schedule_one(cycle, eq_class, ignored):
                    return True
                _note_failure(cycle, eq_class)
            if is_first and eq_class.review_at <= cycle.now and self._reserve(cycle, eq_class):
                return True
            is_first = is_first and not eq_class.has_reservation
        return False

    def _considered(self, cycle: Cycle) -> Iterable[EquivalenceClass]:
        """Return all classes at a review, and between two those that might start."""
        pending, free = cycle.cache.pending, cycle.cache.snapshot.free_gpu_bound()
        if not any(each.has_reservation and each.review_at > cycle.now for each in pending):
            return pending
        return [
            each
            for each in pending
            if each.has_reservation
            or each.least_gpu <= free
            or applicable(self._policies, cycle, each.head)
        ]

    def _may_use_reserved(self, cycle: Cycle, unit: SchedulingUnit) -> bool:
        workload, reservations = unit.workload, cycle.cache.nominations.reservations
        ends = cycle.now + min(
            workload.disruption.expected_runtime or math.inf, workload.time_left(cycle.now)
        )
        return cycle.cache.quota.leaf(workload.queue).is_guaranteed(unit.request) or all(
            key == workload.key or (each.estimate is not None and ends <= each.estimate.start)
            for key, each in reservations.items()
        )

    def _reserve(self, cycle: Cycle, eq_class: EquivalenceClass) -> bool:
        """Give the reservation to a class's first unit, or move it. Return whether that changed."""
        nominations, workload = cycle.cache.nominations, eq_class.head.workload
        others = [it for it in nominations.reservations.values() if it.workload is not workload]
        with Statement(cycle, [pod for each in others for pod in each.pods]):
            new = find_reservation(cycle, eq_class.head, ())
        review_at = cycle.cache.pending.take_review_time(cycle.now)
        if new is None:
            cycle.cache.pending.set_review(eq_class, review_at)
            return False
        for each in others:
            each.workload.history.set_review(-math.inf)
            nominations.release(each.workload)
        workload.history.set_review(review_at)
        nominations.add(new)
        return True


class FirstComeFirstServed(Action):
    """Starts work strictly in the order of submission, and evicts nothing."""

    def run(self, cycle: Cycle) -> bool:
        events = cycle.cache.events
        while heads := [it for it in self._heads(cycle).values() if not it.is_unchanged(events)]:
            first = min(heads, key=lambda each: each.head.arrival)
            if not self._refusal(cycle, first) and (placed := find_placement(cycle, first.head)):
                commit.bind(cycle, placed)
                cycle.sync()
            else:
                _note_failure(cycle, first)
        return False

    def explain(self, cycle: Cycle, statuses: dict[str, PendingStatus]) -> dict[str, PendingStatus]:
        statuses = {uid: PendingStatus(status.reason) for uid, status in statuses.items()}
        heads = self._heads(cycle)
        for eq_class in _possible_classes(cycle):
            first = heads[self._line_of(eq_class)]
            for unit in eq_class.units:
                is_first = unit is first.head
                reason = (
                    self._refusal(cycle, first) if is_first else Behind(first.head.workload.name)
                )
                statuses |= {pod.uid: PendingStatus(reason) for pod in unit.pods if reason}
        return statuses

    def _line_of(self, eq_class: EquivalenceClass) -> str:
        return ""

    def _refusal(self, cycle: Cycle, eq_class: EquivalenceClass) -> Reason | None:
        return None

    def _heads(self, cycle: Cycle) -> dict[str, EquivalenceClass]:
        heads: dict[str, EquivalenceClass] = {}
        for each in _possible_classes(cycle):
            line = self._line_of(each)
            if line not in heads or each.head.arrival < heads[line].head.arrival:
                heads[line] = each
        return heads


class FixedPools(FirstComeFirstServed):
    """Gives each queue a line and a number of GPUs of its own, on any nodes.

    That is kinder to the baseline than fixed nodes would be. A job that is larger than its queue's
    pool runs there alone.
    """

    def __init__(self, milli_gpu: Mapping[str, int]) -> None:
        self._pools = milli_gpu

    def _line_of(self, eq_class: EquivalenceClass) -> str:
        return eq_class.queue

    def _refusal(self, cycle: Cycle, eq_class: EquivalenceClass) -> Reason | None:
        queue, asked = eq_class.queue, eq_class.head.milli_gpu
        used, pool = cycle.cache.quota.leaf(queue).used[GPUS], self._pools[queue]
        is_full = used and asked and used + asked > pool
        return OverLimit(queue, GPUS, pool, used, asked) if is_full else None


def _possible_classes(cycle: Cycle) -> Iterable[EquivalenceClass]:
    """A job that even the empty cluster cannot take would stop its line for ever."""
    fit_if_empty = cycle.cache.node_table.fit_if_empty
    pending = cycle.cache.pending
    return [it for it in pending if fit_if_empty(it.head.pods[0].requirements)[1] >= it.head.count]


def _note_failure(cycle: Cycle, eq_class: EquivalenceClass) -> None:
    retry_on = ANY_CHANGE | {Event.POD_ASSIGNED} if eq_class.needs_peers else ANY_CHANGE
    eq_class.note_failure(cycle.cache.events, retry_on, None)
