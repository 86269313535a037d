"""A whole proposal for a preemption: who goes, who moves where, and where the preemptor starts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.eviction_loss import LAST_CHOICE_COST
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.queue_usage import total_request
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.preemption import PreemptionPolicy, Victim, may_evict_all
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.solvers.placement import place
from gpuyard.engine.solvers.victims import NEVER_BLOCKED, VictimSearch
from gpuyard.engine.util import tuning
from gpuyard.model.arrays import Floats, Mask
from gpuyard.model.layouts import Layout
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS

_ATTEMPTS = 4


@dataclass(slots=True)
class PreemptionScenario:
    """A unit's pods on their nodes, with the victims that must go first."""

    unit: SchedulingUnit
    placed: list[Pod]
    victims: list[Victim]
    moved: list[Pod] = field(default_factory=list)
    """The victims that are moved, on their new nodes."""
    layouts: dict[str, Layout] = field(default_factory=dict)
    """The nodes that must first be repartitioned, with the layout for each."""
    blocked_for: float = NEVER_BLOCKED
    """It overrides the disruption budgets of queues whose `maxBudgetWait` is at most this."""

    @property
    def loss(self) -> float:
        """Return the GPU-seconds that its victims lose."""
        return sum(victim.cost for victim in self.victims)

    @property
    def is_within_bounds(self) -> bool:
        """Return whether each policy's victims lose no more than that policy allows."""
        policies = {victim.policy for victim in self.victims if victim.policy}
        return all(
            sum(it.cost for it in self.victims if it.policy is policy) <= policy.most_lost
            for policy in policies
        )

    @property
    def longest_grace(self) -> float:
        return max((pod.disruption.grace for it in self.victims for pod in it.pods), default=0.0)


def find_preemption(
    cycle: Cycle,
    unit: SchedulingUnit,
    policies: Sequence[PreemptionPolicy],
    without: Sequence[Pod] = (),
    blocked_for: float = NEVER_BLOCKED,
    only: Collection[str] | None = None,
) -> PreemptionScenario | None:
    """Return the cheapest scenario found. With no policy, it only waits for terminating pods.

    `only` has the uids of the running pods that it may take, if it may not take all.
    """
    cache, running = cycle.cache, cycle.cache.running
    candidates = sum(len(each.slots) for each in policies)  # Each is first asked before the search.
    could_any_go = candidates or _may_come_free(cache, unit, without)
    if not could_any_go or cycle.framework.is_refused_despite_preemption(unit):
        return None
    reclaim = reclaim_among(policies)
    guaranteed = reclaim.guaranteed_nodes() if reclaim else None
    clearable = policies[0].clearable_nodes() if policies else None
    deserved = _nodes_within_rights(cache, unit) if policies else None
    costs = eviction_costs(cycle, unit.workload, reclaims=reclaim is not None)
    if only is not None:
        is_exempt = running.table["is_running"].copy()
        is_exempt[[running.slots[uid] for uid in only]] = False
        costs = _exempting(costs, is_exempt)
    for _ in range(_ATTEMPTS):
        with Statement.for_unit(cycle, unit, without) as statement:
            statement.restrict(guaranteed)
            statement.restrict(clearable)
            statement.restrict(deserved)
            search = VictimSearch(statement, policies, costs, blocked_for)
            if not search.fit(unit.minimum):
                return None
            scenario = PreemptionScenario(unit, statement.placed, search.victims)
            scenario.blocked_for = blocked_for
            statement.reset_restriction(None)
            if not reclaim and (owed := guaranteed_after_all(scenario)):
                costs = _exempting(costs, running.slots_of(owed))
            elif stuck := _place_moved(statement, scenario, costs, reclaim):
                costs = _exempting(costs, _as_hard_to_move(cache, stuck))
                cycle.unmovable += stuck.pods
            elif recent := recent_preemptors(cycle, scenario):
                costs = _exempting(costs, running.slots_of(recent))
                # To wait for those is better than to take any of these.
                is_dear = running.table["is_serving"] | running.table["is_last_choice"]
                costs = _exempting(costs, is_dear)
            else:
                return scenario
    return None


def reclaim_among(policies: Sequence[PreemptionPolicy]) -> PreemptionPolicy | None:
    return next((each for each in policies if each.reclaims), None)


def eviction_costs(cycle: Cycle, preemptor: Workload, reclaims: bool) -> Floats:
    """Return the cost of evicting each running pod for a workload, or inf where it may not.

    The array may be the table's own, so never change it in place.
    """
    running = cycle.cache.running
    costs = running.losses(cycle.now)
    if preemptor.running:
        costs = _exempting(costs, running.slots_of(preemptor.running))
    # To evict a gang for which others have just been evicted would make that vain. A guarantee
    # does it as a last choice, or a borrower could keep its GPUs by always having a nomination.
    if nominated := list(running.with_nominations):
        costs = costs.copy()
        costs[nominated] += LAST_CHOICE_COST if reclaims else np.inf
    return costs


def guaranteed_after_all(scenario: PreemptionScenario) -> list[Pod]:
    """Return the victims that were borrowed when chosen, and are not once all have gone."""
    return [
        pod
        for pods, policy, _ in scenario.victims
        if policy and not policy.moves and policy.could_reclaim_back(pods, scenario.placed)
        for pod in pods
    ]


def recent_preemptors(cycle: Cycle, scenario: PreemptionScenario) -> list[Pod]:
    """Return the pods of victims for which others have just been evicted.

    To take those would make the evictions vain. So a preemptor that was already waiting leaves them
    alone for a while. It does so for a bounded time, however many of them follow each other.
    """
    if not cycle.cache.quota.has_queues:
        return []
    preemptor, of_pod = scenario.unit.workload, cycle.cache.workloads.of_pod

    def is_recent(victim: Workload) -> bool:
        evicted_at = victim.history.victims_evicted_at
        was_there = preemptor.serial < victim.history.workloads_before_victims
        was_waiting = was_there and preemptor.waiting_since <= evicted_at
        return was_waiting and cycle.now < evicted_at + tuning.MIN_RUNTIME

    victims = (of_pod[each.pods[0].uid] for each in scenario.victims if each.policy)
    recent = list(filter(is_recent, victims))
    if recent and preemptor.history.defer(cycle.now):
        return [pod for each in recent for pod in each.running]
    return []


def _exempting(costs: Floats, pods: Mask | list[int]) -> Floats:
    costs = costs.copy()
    costs[pods] = np.inf
    return costs


def _nodes_within_rights(cache: Cache, unit: SchedulingUnit) -> Mask | None:
    """Return the nodes where claims get no more than their least, or than a guarantee covers.

    A unit's rights rest on its least size, which an alternative could make as small as it likes.
    """
    with_claims = [each for each in unit.minimum if each.has_claims]
    if not (with_claims and cache.quota.has_queues):
        return None
    more = np.sum([cache.claims.beyond_least(each) for each in with_claims], axis=0)
    covered = cache.quota.leaf(unit.workload.queue).most_covered()
    within: Mask = (more == 0) | (unit.milli_gpu + more <= covered)
    return within


def _may_come_free(cache: Cache, unit: SchedulingUnit, without: Sequence[Pod]) -> bool:
    """Return False, quickly, if the terminating pods free too little that is not nominated."""
    if not cache.running.has_terminating:
        return False
    free = cache.node_table.free_milli_gpu()
    most = (free + cache.running.terminating_gpu_by_row(len(free))).max()
    return bool(without) or all(pod.milli_gpu <= max(most, 0) for pod in unit.minimum)


def _place_moved(
    statement: Statement,
    scenario: PreemptionScenario,
    costs: Floats,
    reclaim: PreemptionPolicy | None,
) -> Victim | None:
    """Allocate the victims that must be moved. Return one for which there is no place, if any."""
    cache, blocked_for = statement.cache, scenario.blocked_for
    to_move = [each for each in scenario.victims if each.policy and each.policy.moves]
    for victim in sorted(to_move, key=lambda each: each.pods[0].size, reverse=True):
        if cache.quota.limits_of(victim.pods[0]).over_limit(total_request(victim.pods)):
            return victim
        if place(statement, victim.pods):
            continue
        workload = cache.workloads.of_pod[victim.pods[0].uid]
        unit = SchedulingUnit.of(workload, victim.pods, len(victim.pods))
        if not (onward := reclaim.for_moved(unit) if reclaim else None):
            return victim
        search = VictimSearch(statement, [onward], costs, blocked_for)
        if not search.fit(victim.pods):
            return victim
        scenario.victims += search.victims
    scenario.moved = statement.placed[len(scenario.placed) :]
    if to_move and not may_evict_all(statement.cycle, scenario.unit, scenario.victims, blocked_for):
        return to_move[0]
    return None


def _as_hard_to_move(cache: Cache, victim: Victim) -> list[int]:
    pods, requirements = cache.running.pods, victim.pods[0].requirements
    as_large = cache.running.table["workload_gpu"] >= total_request(victim.pods)[GPUS]
    slots = np.flatnonzero(as_large).tolist()
    return [slot for slot in slots if slot in pods and pods[slot].requirements == requirements]
