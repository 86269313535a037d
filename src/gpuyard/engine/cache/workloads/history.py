"""What the scheduler has done for a workload and to it, which its pods do not show."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from gpuyard.backoff import exponential_delay
from gpuyard.engine.util import tuning
from gpuyard.model.checkpoints import WorkloadCheckpoint
from gpuyard.model.statuses import BlockedByPdb

_LONGEST_PREEMPTION_BACKOFF = 128 * tuning.MIN_RUNTIME


@dataclass(slots=True, eq=False)
class History:
    """One workload's scheduling history. It is changed by its own methods alone."""

    protected_gpu: int | None = None
    """The milli-GPU for which its queue's cap allowed it to be protected, if it did."""
    was_denied_protection: bool = False
    backfills: frozenset[str] = frozenset()
    """The keys of the backfill reservations in whose capacity it runs."""
    was_evicted: bool = False
    evicted_at: float = -math.inf
    has_starved: bool = False
    shielded_until: float = 0.0
    """Voluntary preemption may not take it before this time."""
    review_at: float = -math.inf
    may_preempt_from: float = -math.inf
    preempted_at: float = -math.inf
    """When it was last nominated by preemption, unless it has been evicted since."""
    victims_evicted_at: float = -math.inf
    workloads_before_victims: int = 0
    """How many workloads had come when other work was last evicted for it."""
    deferred_since: float = math.inf
    deferred_at: float = -math.inf
    """Since when, and when last, it has left alone work that had only just preempted others."""
    blocked_by_pdb: BlockedByPdb | None = None
    blocked_since: float | None = None
    """Since when PodDisruptionBudgets have kept it from its guarantee."""
    pdbs_alerted: frozenset[str] = frozenset()
    _preemptions_undone: int = 0
    _failed_starts: int = 0

    def note_first_start(self, now: float) -> None:
        """Call it when pods start and none was running."""
        self.backfills = frozenset()
        if self.has_starved:
            self.shielded_until = now + tuning.SHIELD

    def note_start(self, backfills: Iterable[str]) -> None:
        self.backfills = self.backfills.union(backfills)
        self.blocked_by_pdb = self.blocked_since = None
        self.deferred_since = math.inf

    def note_backfill(self, reservation_key: str) -> None:
        self.backfills |= {reservation_key}

    def note_requeued(self) -> None:
        self.has_starved, self.review_at = False, -math.inf

    def note_new_work(self) -> None:
        """Call it when other work has taken over the workload's name."""
        self.was_evicted = self.has_starved = False

    def note_starving(self) -> None:
        self.has_starved = True

    def set_review(self, time: float) -> None:
        self.review_at = time

    def set_protection(self, milli_gpu: int | None) -> None:
        self.protected_gpu = milli_gpu

    def note_protection_decision(self, is_granted: bool) -> None:
        self.was_denied_protection = not is_granted

    def note_preemption(self, now: float) -> None:
        self.preempted_at = now

    def note_victims_evicted(self, now: float, workloads_seen: int) -> None:
        self.victims_evicted_at, self.workloads_before_victims = now, workloads_seen

    def note_eviction(self, now: float, had_started: bool) -> None:
        """Back off if it is evicted soon after preempting, time and again. That ends a cycle."""
        if now - self.preempted_at < tuning.MIN_RUNTIME:
            self._preemptions_undone += 1
            if self._preemptions_undone > 1:
                self.back_off_until(now + _backoff(self._preemptions_undone - 2))
        elif self.preempted_at > -math.inf:
            self._preemptions_undone = 0
        self.preempted_at, self.evicted_at = -math.inf, now
        self.was_evicted = self.was_evicted or had_started

    def note_failed_start(self, now: float) -> None:
        """Back off from preempting, since the next start may fail too and waste its victims."""
        if self.may_preempt_from <= now:
            self.back_off_until(now + _backoff(self._failed_starts))
            self._failed_starts += 1

    def back_off_until(self, time: float) -> None:
        """Keep it from preempting other work until then."""
        self.may_preempt_from = time

    def defer(self, now: float) -> bool:
        """Note that it leaves a recent preemptor alone. Return False once it has for too long."""
        self.deferred_at, self.deferred_since = now, min(self.deferred_since, now)
        return now < self.deferred_since + tuning.MIN_RUNTIME

    def end_deferral_unless_renewed(self, now: float) -> None:
        if self.deferred_at < now:
            self.deferred_since = math.inf

    def note_blocked(self, since: float) -> float:
        """Note that PodDisruptionBudgets are in its way, and return since when they have been."""
        self.blocked_since = since if self.blocked_since is None else self.blocked_since
        return self.blocked_since

    def set_blocked_by_pdb(self, blocked: BlockedByPdb | None) -> None:
        self.blocked_by_pdb = blocked

    def note_pdbs_alerted(self, names: Iterable[str]) -> None:
        self.pdbs_alerted = self.pdbs_alerted.union(names)

    def restore(self, saved: WorkloadCheckpoint) -> None:
        self.was_evicted, self.shielded_until = saved.was_evicted, saved.shielded_until
        self.backfills = frozenset(saved.backfills)
        self.protected_gpu = saved.protected_gpu
        self.was_denied_protection = saved.was_denied_protection
        self.may_preempt_from = saved.may_claim_from or self.may_preempt_from
        self.blocked_since = saved.blocked_since


def _backoff(steps: int) -> float:
    return exponential_delay(tuning.MIN_RUNTIME, steps, _LONGEST_PREEMPTION_BACKOFF)
