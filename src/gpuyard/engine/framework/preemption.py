"""The interface of a preemption policy, and the victims that a search finds under such policies."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.rate_limits import reclaim_account
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.hooks import EvictionRequest
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Mask, Rows
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD


class PreemptionPolicy(ABC):
    """Says which running pods one preemptor may evict, and in what words they are told.

    An instance is made for each try. Make it before the search begins, since the search charges the
    preemptor's pods to its queue.
    """

    code: ClassVar[str]
    """The reason of the victim's Event."""
    explanation: ClassVar[str]
    """It follows the preemptor's name in the victim's message."""
    evicts: ClassVar[bool] = True
    """It is False for a policy that only selects pods which will end by themselves."""
    moves: ClassVar[bool] = False
    """Its victims must be nominated to other nodes."""
    reclaims: ClassVar[bool] = False
    """It takes a guarantee back, which a PodDisruptionBudget can only delay."""
    is_for_guarantee: ClassVar[bool] = False
    """Its evictions count toward the rate limit for reclaims."""
    needs_candidates: ClassVar[bool] = False
    """It is left out of a search when it has no candidate."""
    is_for_starving: ClassVar[bool] = False
    """A preemptor to which it applies is shielded from voluntary preemption once it starts."""
    most_lost = math.inf
    """The GPU-seconds that its victims may lose together."""

    def __init__(self, cycle: Cycle, unit: SchedulingUnit) -> None:
        self.cycle, self.cache, self.now, self.unit = cycle, cycle.cache, cycle.now, unit
        self.queue = cycle.cache.quota.leaf(unit.workload.queue)

    @classmethod
    def applies(cls, cycle: Cycle, unit: SchedulingUnit) -> bool:
        """Return whether a unit may preempt under this policy at all. It must be quick."""
        return True

    @staticmethod
    def may_have_victims(cache: Cache) -> bool:
        """Return False, quickly, only if nothing runs that it would let any preemptor evict."""
        return True

    @cached_property
    def slots(self) -> Rows:
        """Return its candidates in the table of running pods, as they were when first asked."""
        running = self.scope()
        return (
            running.slots_where(self.candidates(running)) if len(running.slots) else running.slots
        )

    def scope(self) -> Table:
        """Return the running pods among which to look, for a policy that concerns few of them."""
        return self.cache.running.table

    @abstractmethod
    def candidates(self, running: Table) -> Mask:
        """Return every pod that `allows` could be true of, and perhaps more."""

    def allows(self, victims: list[Pod]) -> bool:
        """Return whether one candidate may go, with the rest of its gang.

        It is asked of each in turn, since a queue stops borrowing as its pods are taken.
        """
        return True

    def could_reclaim_back(self, victims: list[Pod], placed: list[Pod]) -> bool:
        """Return whether, with all victims gone, these would be guaranteed and preempt in turn."""
        return False

    def backoff_for(self, victim: Pod) -> float:
        """Return for how many seconds a victim, once it is recreated, may not preempt others."""
        return 0.0

    def guaranteed_nodes(self) -> Mask | None:
        """Return the only nodes that a policy which reclaims may use."""
        return None

    def clearable_nodes(self) -> Mask | None:
        """Return the only nodes that the preemptor's own anti-affinity may have emptied."""
        return None

    def for_moved(self, moved: SchedulingUnit) -> "PreemptionPolicy | None":
        """Return the policy under which a victim that is moved may preempt in its turn."""
        return None

    def for_repartition(self) -> "PreemptionPolicy | None":
        """Return one more policy that applies when whole nodes are emptied to be repartitioned."""
        return None


Policies = Sequence[type[PreemptionPolicy]]


def applicable(policies: Policies, cycle: Cycle, unit: SchedulingUnit) -> Policies:
    """Return those of the policies under which a unit may preempt now."""
    if not unit.workload.may_preempt(cycle.now):
        return ()
    return [policy for policy in policies if policy.applies(cycle, unit)]


class Victim(NamedTuple):
    """Pods that go together, with the GPU-seconds that this loses."""

    pods: list[Pod]
    policy: PreemptionPolicy | None
    """It is None for a pod that is terminating anyway."""
    cost: float


def overrides_pdbs(cache: Cache, victim: Victim, blocked_for: float) -> bool:
    """Return whether a guarantee that budgets have blocked for so many seconds ignores them."""
    if not (victim.policy and victim.policy.reclaims):
        return False
    queue = cache.quota.leaf(victim.pods[0].leaf_queue)
    return queue.max_pdb_wait(cache.settings.override_pdbs_after) <= blocked_for


def guarded_pods(cache: Cache, victims: Sequence[Victim], blocked_for: float) -> list[Pod]:
    """Return the victims' pods whose PodDisruptionBudgets must be respected."""
    guarded = (it for it in victims if it.policy and not overrides_pdbs(cache, it, blocked_for))
    return [pod for victim in guarded for pod in victim.pods]


def eviction_account(unit: SchedulingUnit, victims: Sequence[Victim]) -> str:
    """Return the rate limit's account that pays for these victims."""
    is_reclaim = any(each.policy and each.policy.is_for_guarantee for each in victims)
    return reclaim_account(unit.workload.queue) if is_reclaim else unit.workload.queue


def counted_evictions(unit: SchedulingUnit, evicted: Sequence[Pod]) -> list[Pod]:
    """Return the evictions that count. Another queue cannot run them up with many small pods."""
    queue, most = unit.workload.queue, max(unit.count, math.ceil(unit.milli_gpu / CARD))
    own = [pod for pod in evicted if pod.leaf_queue == queue]
    return own + [pod for pod in evicted if pod.leaf_queue != queue][:most]


def may_evict_all(
    cycle: Cycle, unit: SchedulingUnit, victims: Sequence[Victim], blocked_for: float
) -> bool:
    """Return whether the eviction guards let all of these victims go for a unit."""
    if not (firsts := [each.pods[0] for each in victims if each.policy]):
        return True
    # A gang, or a whole reclaim, counts as one here. Else a large one could never go.
    account = eviction_account(unit, victims)
    count = len(counted_evictions(unit, firsts)) if account == unit.workload.queue else 1
    guarded = guarded_pods(cycle.cache, victims, blocked_for)
    return cycle.may_evict(EvictionRequest(guarded, account, count))
