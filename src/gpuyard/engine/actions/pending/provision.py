"""The steps that order new nodes for a unit."""

from collections.abc import Iterable

from gpuyard.engine.actions import commit
from gpuyard.engine.actions.node_groups import node_claims
from gpuyard.engine.actions.pending.attempt import Attempt, Outcome, QueueingHint, Step
from gpuyard.engine.cache.events import FREES_CAPACITY, Event, Topic
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.solvers.backfill_reservation import estimate_start
from gpuyard.engine.solvers.preemption import find_preemption
from gpuyard.engine.solvers.provisioning import (
    ScaleUpOption,
    find_scale_up,
    groups_open_to,
    may_provision_for,
)
from gpuyard.engine.util import tuning


class FindScaleUp(Step):
    """Finds the cheapest new nodes and orders nothing, so that `Preempt` can weigh the wait."""

    def run(self, attempt: Attempt) -> Outcome:
        if attempt.cache.node_groups.by_key:
            backlog = max(len(attempt.eq_class.units), len(attempt.unit.pods))
            attempt.scale_up = find_scale_up(attempt.cycle, attempt.unit, backlog)
        return Outcome.NEXT

    def queueing_hint(self, cycle: Cycle) -> QueueingHint | None:
        if not cycle.cache.node_groups.by_key:
            return None
        return lambda eq_class: may_provision_for(cycle.cache, eq_class.queue)

    def retry_on(self, attempt: Attempt) -> Iterable[Topic]:
        if groups_open_to(attempt.cache, attempt.eq_class.queue):
            return Event.NODE_GROUP_CHANGED, Event.LIMITS_CHANGED, *FREES_CAPACITY
        return (Event.NODE_GROUP_CHANGED,)


class Provision(Step):
    """Orders those nodes, unless capacity will come free sooner than they could come."""

    def run(self, attempt: Attempt) -> Outcome:
        cycle, unit, workload = attempt.cycle, attempt.unit, attempt.workload
        if (option := attempt.scale_up) is None:
            return Outcome.NEXT
        if option.nodes and (scenario := find_preemption(cycle, unit, [])):
            commit.preempt(cycle, scenario)  # It only waits for pods that are terminating.
            return Outcome.SCHEDULED
        if option.nodes and _starts_sooner_without(attempt, option):
            return Outcome.NEXT
        node_claims.order(
            cycle, option.nodes, f"{unit.pods[0].namespace}/{workload.name} needs capacity"
        )
        timeout = max(
            group.spec.order_timeout for group in groups_open_to(attempt.cache, workload.queue)
        )
        deadline = attempt.now + timeout + tuning.TIME_TO_CREATE
        commit.nominate(cycle, workload, option.placed, deadline, [])
        return Outcome.SCHEDULED

    def on_failure(self, attempt: Attempt) -> None:
        if attempt.scale_up:  # It was put off for work that is about to end.
            attempt.cache.pending.review_by(attempt.eq_class, attempt.now + attempt.scale_up.wait)


def _starts_sooner_without(attempt: Attempt, option: ScaleUpOption) -> bool:
    has_waited = attempt.now - attempt.workload.waiting_since >= option.wait
    if has_waited or len(attempt.eq_class.units) > 1:
        return False
    estimate = estimate_start(attempt.cycle, attempt.unit)
    return estimate is not None and estimate.start < attempt.now + option.wait
