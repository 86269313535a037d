"""The steps that evict running work for a unit."""

from collections.abc import Iterable, Iterator

from gpuyard.engine.actions import commit
from gpuyard.engine.actions.pending import cheaper_reclaims, pdb_override
from gpuyard.engine.actions.pending.attempt import Attempt, Outcome, QueueingHint, Step
from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.cache.events import Event, Topic
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.preemption import Policies, PreemptionPolicy, applicable
from gpuyard.engine.plugins import backfill
from gpuyard.engine.plugins.entitlements import could_be_guaranteed
from gpuyard.engine.plugins.preemption.end_backfill import EndSpareBackfill
from gpuyard.engine.plugins.preemption.idle import ReclaimIdle
from gpuyard.engine.plugins.preemption.moves import MoveForGuarantee
from gpuyard.engine.plugins.preemption.obstruction import ReclaimObstructed
from gpuyard.engine.plugins.preemption.priority import Priority
from gpuyard.engine.solvers.repartition import find_preemption_or_repartition
from gpuyard.engine.util.records import Columns
from gpuyard.model.arrays import Mask


class PreemptIdle(Step):
    """Evicts work whose GPUs have been idle past its queue's `idleTimeout`."""

    def run(self, attempt: Attempt) -> Outcome:
        cycle, unit = attempt.cycle, attempt.unit
        if not (ReclaimIdle.applies(cycle, unit) and attempt.workload.may_preempt(attempt.now)):
            return Outcome.NEXT
        policies = [ReclaimIdle(cycle, unit)]
        scenario = find_preemption_or_repartition(cycle, unit, policies, attempt.ignorable)
        if not (scenario and scenario.loss):
            return Outcome.NEXT
        commit.preempt(cycle, scenario)
        return Outcome.SCHEDULED

    def queueing_hint(self, cycle: Cycle) -> QueueingHint | None:
        return bool if cycle.cache.idle_gpus.reclaimable else None

    def retry_on(self, attempt: Attempt) -> Iterable[Topic]:
        return [Event.GPUS_IDLE] if attempt.unit.milli_gpu else ()


class Preempt(Step):
    """Evicts at once under the given policies, unless waiting for new nodes would lose less."""

    def __init__(self, policies: Policies) -> None:
        """A policy that reclaims must come first."""
        self._policies = policies

    def run(self, attempt: Attempt) -> Outcome:
        cost = attempt.scale_up.cost(attempt.unit) if attempt.scale_up else None
        return Outcome.SCHEDULED if self.preempt(attempt, cost) else Outcome.NEXT

    def preempt(self, attempt: Attempt, cost_of_waiting: float | None) -> bool:
        """Preempt unless the victims would lose more GPU-seconds. Return whether it did."""
        cycle, unit = attempt.cycle, attempt.unit
        attempt.workload.history.set_blocked_by_pdb(None)
        if not (
            policies := [kind(cycle, unit) for kind in applicable(self._policies, cycle, unit)]
        ):
            return False
        ignorable, attempt.may_preempt = attempt.ignorable, True
        for stage in _stages(attempt, policies):
            if scenario := find_preemption_or_repartition(cycle, unit, stage, ignorable):
                scenario = cheaper_reclaims.cheapest(attempt, scenario, stage)
                # Serving does not wait, unless it would have to in any case.
                is_urgent = unit.workload.disruption.serving and not scenario.layouts
                if (
                    cost_of_waiting is not None
                    and not is_urgent
                    and cost_of_waiting < scenario.loss
                ):
                    return False
                if scenario.layouts and not scenario.loss:  # `Repartition` weighs idle nodes.
                    return False
                commit.preempt(cycle, pdb_override.heeding_past_refusals(cycle, scenario))
                return True
        if cost_of_waiting is not None or not (cycle.cache.pdbs and policies[0].reclaims):
            return False
        last_resort = [policies[0], ReclaimObstructed(cycle, unit), MoveForGuarantee(cycle, unit)]
        if scenario := pdb_override.wait_out_pdbs(attempt, [policies[:1], last_resort]):
            commit.preempt(cycle, scenario)
        return scenario is not None

    def queueing_hint(self, cycle: Cycle) -> QueueingHint:
        return lambda eq_class: applicable(self._policies, cycle, eq_class.head)

    def could_help(self, cycle: Cycle, pending: Columns) -> Mask:
        could: Mask = pending["priority"] > Priority.highest_powerless(cycle)
        could |= pending["is_serving"] | could_be_guaranteed(cycle)
        return could

    def retry_on(self, attempt: Attempt) -> Iterable[Topic]:
        """A start can make another queue borrow, and so make its pods victims."""
        return (
            [Event.GPUS_BORROWED] if attempt.may_preempt and attempt.cache.quota.has_queues else ()
        )

    def on_failure(self, attempt: Attempt) -> None:
        pending, eq_class = attempt.cache.pending, attempt.eq_class
        history = attempt.workload.history
        history.end_deferral_unless_renewed(attempt.now)
        if history.may_preempt_from > attempt.now:
            pending.review_by(eq_class, history.may_preempt_from)
        if history.blocked_by_pdb and history.blocked_since is not None:
            pending.review_by(eq_class, history.blocked_by_pdb.overridden_at)
            for behind in eq_class.units:  # They have been blocked for as long.
                behind.workload.history.note_blocked(history.blocked_since)


class PreemptVoluntary(Step):
    """Evicts work that loses little, for fairness: at a review, or for a backfill reservation."""

    def __init__(
        self, at_review: Policies, policies: Policies, last_resort: type[PreemptionPolicy]
    ) -> None:
        """The policies `at_review` are tried first, by themselves, and only at a review.

        `last_resort` joins the others if they fail, and only for work that is starving.
        """
        self._at_review, self._policies, self._last_resort = at_review, policies, last_resort

    def run(self, attempt: Attempt) -> Outcome:
        cycle, unit = attempt.cycle, attempt.unit
        if not (attempt.is_review or attempt.eq_class.has_reservation):
            return Outcome.NEXT
        if unit.is_elastic or not (attempt.cache.quota.has_queues and unit.milli_gpu):
            return Outcome.NEXT
        own = attempt.cache.nominations.reserved_for(attempt.workload.key)
        for stage in filter(None, self._stages(attempt)):
            scenario = find_preemption_or_repartition(cycle, unit, stage, own)
            if scenario and scenario.is_within_bounds:
                commit.preempt(cycle, scenario)
                return Outcome.SCHEDULED
        return Outcome.NEXT

    def _stages(self, attempt: Attempt) -> Iterator[list[PreemptionPolicy]]:
        policies = _instances(attempt, self._policies)
        if is_starving := any(each.is_for_starving for each in policies):
            attempt.workload.history.note_starving()
        if attempt.is_review:
            yield _instances(attempt, self._at_review)
        yield policies
        if is_starving and attempt.is_review and (more := _instances(attempt, [self._last_resort])):
            yield [*policies, *more]

    def queueing_hint(self, cycle: Cycle) -> QueueingHint | None:
        cache = cycle.cache
        if not cache.nominations.reservations:
            return None
        if self._may_take_any(cycle):
            return _has_reservation

        def can_wait_for_enough(eq_class: EquivalenceClass) -> bool:
            if not eq_class.has_reservation:
                return False
            coming_free = backfill.free_to(cache, eq_class) + cache.running.terminating_gpu
            return eq_class.least_gpu <= coming_free

        return can_wait_for_enough

    def could_help(self, cycle: Cycle, pending: Columns) -> Mask | bool:
        cache = cycle.cache
        if not cache.nominations.reservations:
            return False
        coming_free = cache.snapshot.free_gpu_bound() + cache.running.terminating_gpu
        may_fit = self._may_take_any(cycle) or pending["least_gpu"] <= coming_free
        holders: Mask = pending["has_reservation"] & may_fit
        return holders

    def _may_take_any(self, cycle: Cycle) -> bool:
        cache = cycle.cache
        may_repartition = cache.node_index.has_repartitionable or bool(cache.partitions.under_way)
        return may_repartition or any(each.may_have_victims(cache) for each in self._policies)


def _stages(attempt: Attempt, policies: list[PreemptionPolicy]) -> Iterator[list[PreemptionPolicy]]:
    """Yield the sets of policies to try. A guarantee takes from borrowers first, and moves last."""
    cycle, unit, (first, *others) = attempt.cycle, attempt.unit, policies
    if EndSpareBackfill.applies(cycle, unit):
        yield [EndSpareBackfill(cycle, unit)]
    if (guaranteed := first.guaranteed_nodes()) is None:
        yield policies
        return
    yield [first]
    if others:
        yield policies
    move = MoveForGuarantee(cycle, unit)
    yield [*policies, move]
    if others and not guaranteed.all():
        yield others
    if len((obstructed := ReclaimObstructed(cycle, unit)).slots):
        yield [*policies, obstructed, move]


def _instances(attempt: Attempt, kinds: Policies) -> list[PreemptionPolicy]:
    policies = []
    for kind in applicable(kinds, attempt.cycle, attempt.unit):
        policy = kind(attempt.cycle, attempt.unit)
        if not policy.needs_candidates or len(policy.slots):
            policies.append(policy)
    return policies


def _has_reservation(eq_class: EquivalenceClass) -> bool:
    return eq_class.has_reservation
