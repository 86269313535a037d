"""The loop that takes pending work in order, and tries each step on it until one succeeds."""

import math
from collections.abc import Iterable

from gpuyard.engine.actions.pending.attempt import Attempt, Outcome, Step
from gpuyard.engine.actions.pending.bookmark import Bookmark
from gpuyard.engine.actions.pending.queueing_hints import Capacity, QueueingHints
from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.cache.events import Event
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.profile import Action
from gpuyard.engine.framework.scheduling_queue import QueueOrder, SchedulingQueue
from gpuyard.engine.plugins import backfill
from gpuyard.engine.util import tuning


class SchedulePending(Action):
    """Makes one pass over the scheduling queue. What cannot be scheduled is passed over.

    The pass ends early if capacity comes free, so that the next one offers that in order.
    """

    def __init__(self, order: QueueOrder, *steps: Step) -> None:
        self._order, self._steps = order, steps
        self._retry_ons = [it.retry_on for it in steps if type(it).retry_on is not Step.retry_on]
        self._on_failures = [
            it.on_failure for it in steps if type(it).on_failure is not Step.on_failure
        ]

    def run(self, cycle: Cycle) -> bool:
        cache, bookmark = cycle.cache, cycle.framework.instance(Bookmark)
        if not cache.pending:
            return False
        hints = QueueingHints(cycle, self._steps)
        queue = bookmark.take(cycle, hints.is_worth_trying)
        changed = queue is not None  # A new pass follows, for the reviews that have come due.
        if queue is None:
            queue = SchedulingQueue(cycle, self._order, hints.worth_trying(), hints.is_worth_trying)
        for eq_class in queue:
            service, revision = eq_class.head.pods[0].service, cache.revision
            is_scheduled = self._schedule_one(Attempt(cycle, eq_class))
            cache.attempts += 1
            if not is_scheduled and cache.revision == revision:
                continue
            joined = cycle.sync()
            changed = changed or is_scheduled or bool(joined)
            capacity = hints.renew()
            if capacity is Capacity.GROWN or (service and _has_more(cycle, eq_class, service)):
                return True
            if capacity is Capacity.RUN_OUT and not hints.worth_trying():
                break  # It is quicker than to find that out for each class in the queue.
            if is_scheduled:
                queue.add(dict.fromkeys([eq_class, *joined]))
            if cycle.pods_left <= 0:
                bookmark.keep(queue)
                return True
        return changed

    def wake_times(self, cycle: Cycle) -> Iterable[float]:
        cache = cycle.cache
        can_time_help = (
            cache.running.slots
            or cache.nominations.reservations
            or cache.node_index.has_repartitionable
        )
        if not (can_time_help and cache.pending):
            return ()
        reviews = cache.pending.table["review_at"]
        return [float(reviews[reviews > cycle.now].min(initial=math.inf))]

    def _schedule_one(self, attempt: Attempt) -> bool:
        attempt.cycle.refused_evictions.clear()
        attempt.cycle.unmovable.clear()
        outcome = Outcome.NEXT
        for step in self._steps:
            if (outcome := step.run(attempt)) is not Outcome.NEXT:
                break
        if outcome is Outcome.SCHEDULED:
            return True
        self._note_failure(attempt)
        if outcome is Outcome.NEXT:
            if attempt.is_review:
                review_at = _next_review(attempt)
                attempt.cache.pending.set_review(attempt.eq_class, review_at)
                attempt.workload.history.set_review(review_at)
            for on_failure in self._on_failures:
                on_failure(attempt)
        return False

    def _note_failure(self, attempt: Attempt) -> None:
        """Record which events could help the class, so that no other makes it worth a try."""
        cycle = attempt.cycle
        topics = cycle.framework.retry_on(attempt.eq_class)
        topics.update(cycle.refused_evictions)
        if cycle.unmovable:
            topics |= cycle.framework.filter_topics(cycle.unmovable)
        for retry_on in self._retry_ons:
            topics.update(retry_on(attempt))
        rate_limited = cycle.refused_evictions.get(Event.LIMITS_CHANGED)
        account = rate_limited.account if rate_limited else None
        attempt.eq_class.note_failure(cycle.cache.events, frozenset(topics), account)


def _has_more(cycle: Cycle, eq_class: EquivalenceClass, service: str) -> bool:
    """Return whether a service has more replicas to make pending, before others take their turn."""
    services = cycle.cache.services.by_key
    return not eq_class.units and service in services and services[service].backlog > 0


def _next_review(attempt: Attempt) -> float:
    if not (attempt.cache.quota.has_queues or backfill.is_large(attempt.unit)):
        return math.inf
    review_at = attempt.cache.pending.take_review_time(attempt.now)
    if _is_old_backlog(attempt):
        return review_at + _until_slow_review(review_at)
    return review_at


def _is_old_backlog(attempt: Attempt) -> bool:
    """Return whether only the end of other work is likely to start it, and not the time."""
    workload, history = attempt.workload, attempt.workload.history
    if attempt.now - workload.waiting_since < tuning.SLOW_REVIEW_AFTER:
        return False
    return not (attempt.cache.running.has_opted_in or attempt.may_preempt or history.has_starved)


def _until_slow_review(review_at: float) -> float:
    on_grid = review_at // tuning.REVIEW_EVERY * tuning.REVIEW_EVERY
    return -on_grid % tuning.SLOW_REVIEW_EVERY
