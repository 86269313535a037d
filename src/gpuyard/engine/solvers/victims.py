"""The search for the cheapest pods whose eviction lets other pods fit."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from gpuyard.engine.cache.snapshot.device_index import holds_of
from gpuyard.engine.cache.snapshot.gang_index import Topology
from gpuyard.engine.cache.snapshot.queue_usage import total_request
from gpuyard.engine.framework.preemption import PreemptionPolicy, Victim, may_evict_all
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.solvers.candidates import Candidates
from gpuyard.engine.solvers.placement import hardest_first, place, shared_topologies
from gpuyard.engine.solvers.topology import topologies_of
from gpuyard.engine.solvers.victim_pool import VictimPool
from gpuyard.model.arrays import Floats, Mask
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS
from gpuyard.model.selectors import HOSTNAME

NEVER_BLOCKED = -math.inf
"""The `blocked_for` of a search that must respect every PodDisruptionBudget."""

# How many times the loss a gang may cause in order to land in a tighter domain.
_PRICE_OF_CLOSENESS = 4.0
_DOMAINS_TRIED, _REQUIRED_DOMAINS_TRIED = 3, 16


class _Outcome(NamedTuple):
    cost: float
    victims: list[Victim]
    placed: list[Pod]


class VictimSearch:
    """Proves the candidates' cheapest nodes on a statement.

    It leaves that statement with the victims evicted and the preemptor allocated.
    """

    def __init__(
        self,
        statement: Statement,
        policies: Sequence[PreemptionPolicy],
        costs: Floats,
        blocked_for: float = NEVER_BLOCKED,
    ) -> None:
        """`blocked_for` is how long budgets have kept the preemptor from its guarantee."""
        self._statement, self._cache = statement, statement.cache
        self._table, self._running = statement.cache.node_table, statement.cache.running
        self._costs, self._blocked_for = costs, blocked_for
        self._evicts = all(each.evicts for each in policies)
        guards = statement.framework.eviction_guards
        self._is_guarded = self._evicts and any(each.is_active for each in guards)
        self._pool = VictimPool(statement, policies, costs)
        self.candidates = Candidates(statement, self._pool)
        self.victims: list[Victim] = []
        self._goes_with: dict[str, str] = {}
        """For each sharer of a claim that is taken for a limit, the uid of the pod that pays."""

    def fit(self, pods: Sequence[Pod]) -> bool:
        """Evict what is needed and allocate the pods. On failure the statement is as it was."""
        if not self._pool:
            return False
        pods = hardest_first(self._statement, pods)
        lead = max(pods, key=lambda pod: pod.size)
        *preferred, required = topologies_of(self._cache, lead) if len(pods) > 1 else [()]
        preferred = preferred if self._evicts else []
        if not (preferred or required):
            return self._fit(pods)
        if not (loosest := self._cheapest_domain(pods, lead, required, _REQUIRED_DOMAINS_TRIED)):
            return False
        tighter = (self._cheapest_domain(pods, lead, each, _DOMAINS_TRIED) for each in preferred)
        most = _PRICE_OF_CLOSENESS * loosest.cost
        chosen = next((it for it in tighter if it and it.cost <= most), loosest)
        for victim in chosen.victims:
            self._take(victim)
        for pod in chosen.placed:
            self._statement.reallocate(pod)
        return True

    def empty(self, row: int) -> bool:
        """Evict all of a node's GPU work or none of it, and return which."""
        start, victims = self._statement.savepoint(), len(self.victims)
        left = self._pool.remaining()
        for slot in left.slots[(left["row"] == row) & (left["gpu"] > 0)].tolist():
            if victim := self._victim(slot):
                self._take(victim)
        if self._table.allocated_gpu[row]:
            self._give_back(start, victims)
            return False
        self._join_gangs()
        return True

    def _cheapest_domain(
        self, pods: list[Pod], lead: Pod, topology: Topology, tries: int
    ) -> _Outcome | None:
        """Return the cheapest outcome among the few domains that look cheapest."""
        statement, found = self._statement, list[_Outcome]()
        start, restriction, before = (
            statement.savepoint(),
            statement.restriction,
            len(statement.placed),
        )
        needed = sum(each.requirements == lead.requirements for each in pods)
        for nodes in islice(self.candidates.cheapest_domains(lead, needed, topology), tries):
            with statement.focused(lead, nodes):
                if self._fit(pods):
                    cost = sum(each.cost for each in self.victims)
                    found.append(_Outcome(cost, self.victims, statement.placed[before:]))
            statement.rollback(start)
            statement.reset_restriction(restriction)
            self.victims = []
            if len(found) == _DOMAINS_TRIED:
                break
        return min(found, key=lambda each: each.cost, default=None)

    def _fit(self, pods: list[Pod]) -> bool:
        start = self._statement.savepoint()
        if not ((len(pods) == 1 or self._could_fit(pods)) and self._attempt(pods, [], start)):
            return False
        gangs = [each for each in self.victims if len(each.pods) > 1]
        # A gang that had to go frees more than was asked of it, which may spare the others.
        may_spare = len(pods) > 1 and 0 < len(gangs) < len(self.victims)
        if may_spare and not self._attempt(pods, gangs, start):
            self._attempt(pods, [], start)
        if len(self.victims) > 1:
            self._reprieve(pods)
        return True

    def _attempt(self, pods: list[Pod], given: list[Victim], start: int) -> bool:
        self._statement.rollback(start)
        self.victims = []
        for victim in given:
            self._take(victim)
        if not (is_placed := self._place_all(pods)):
            self._statement.rollback(start)
        return is_placed

    def _could_fit(self, pods: list[Pod]) -> bool:
        """Apply a quick bound, and restrict pods that must be together to where they may fit."""
        pod = pods[0]
        alike = sum(each.requirements == pod.requirements for each in pods)
        copies = self.candidates.copies(pod, alike)
        of_gang = self._cache.gang_index.required_topology(pod)
        for topology in shared_topologies(self._cache, pod):
            if topology != of_gang:  # That binds only the pods of one role.
                domains = self._cache.node_index.domains(topology)
                self._statement.restrict(domains.totals(copies) >= alike)
        return bool(copies.sum() >= alike)

    def _place_all(self, pods: list[Pod]) -> bool:
        if not self._come_under_limit(pods):
            return False
        for number, pod in enumerate(pods):
            left = len(pods) - number
            with self._statement.focused(pod, self._domains_for_pod_set(pod, pods)):
                if not (
                    self._place(pod, left) or (self._take_repellers(pod) and self._place(pod, left))
                ):
                    return False
        self._join_gangs()
        return True

    def _domains_for_pod_set(self, pod: Pod, pods: list[Pod]) -> Mask | None:
        """Return the domains that could hold a whole pod set, if this pod is the first of one."""
        together, gangs = pod.constraints.together, self._cache.gang_index
        if together.pod_set is None or not together.required:
            return None
        if gangs.near_pod_set(pod, topology := ((together.required,),)) is not None:
            return None
        alike = sum(each.requirements == pod.requirements for each in pods)
        copies = self.candidates.copies(pod, alike)
        return self._cache.node_index.domains(topology).totals(copies) >= alike

    def _place(self, pod: Pod, pods_left: int) -> bool:
        if place(self._statement, [pod]):
            return True
        nodes = self.candidates.cheapest_nodes(pod, pods_left)
        return any(self._clear(row, slots, pod) for row, slots in nodes)

    def _take_repellers(self, pod: Pod) -> bool:
        """Take all whose anti-affinity keeps a pod out of more than their own node.

        To clear one node is no use against those. Any that were not in the way are put back later.
        """
        pod_index, nodes = self._cache.pod_index, np.zeros(len(self._table), np.bool_)
        for _, topology_key, hosts in pod_index.anti_affinities_to(pod):
            if topology_key != HOSTNAME:
                nodes |= hosts > 0
        before = len(self.victims)
        for slot in self._pool.remaining(nodes).slots.tolist() if nodes.any() else ():
            if pod_index.repels(self._running.pods[slot], pod) and (victim := self._victim(slot)):
                self._take(victim)
        return len(self.victims) > before

    def _join_gangs(self) -> None:
        """Merge the pods that a gang could spare at first into the victim that is the rest."""
        if len(self.victims) < 2:
            return
        of_pod = self._cache.workloads.of_pod
        whole = {of_pod[it.pods[0].uid]: it for it in self.victims if len(it.pods) > 1}
        for victim in list(self.victims):
            gang = whole.get(of_pod[victim.pods[0].uid]) if victim.policy else None
            if gang and gang is not victim:
                self.victims.remove(victim)
                gang.pods.extend(victim.pods)

    def _come_under_limit(self, pods: list[Pod]) -> bool:
        """At its limit a queue gains nothing from free GPUs, so some of its own work must go."""
        quota = self._cache.quota
        queue = quota.leaf(pods[0].leaf_queue)
        if not (queue.limited and (over := queue.over_limit(request := total_request(pods)))):
            return True
        slots = self._pool.remaining().slots
        for slot in slots[self._costs[slots].argsort(kind="stable")].tolist():
            pod = self._running.pods[slot]
            counts = any(over.queue == each.name for each in quota.leaf(pod.leaf_queue).limited)
            if counts and total_request([pod]).get(over.key) and (victim := self._victim(slot)):
                self._take_with_sharers(victim, over.key)
                if not (over := queue.over_limit(request)):
                    return True
        return False

    def _take_with_sharers(self, victim: Victim, quota_key: str) -> None:
        """Take all who share GPUs that a victim is charged for, or none, lest one inherit that."""
        statement, claims = self._statement, self._cache.claims
        start, victims = statement.savepoint(), len(self.victims)
        self._take(victim)
        sharers = {
            uid: pod.uid
            for pod in victim.pods
            if pod.has_claims and quota_key == GPUS
            for hold in holds_of(pod)
            if hold.allocation.milli_gpu and claims.payer(hold.claim) == pod.uid
            for uid in claims.placed_sharers(hold.claim)
        }
        for uid in sharers:
            if uid in statement.evicted or not self._cache.pods.by_uid[uid].is_running:
                continue
            if not (
                uid in self._running.slots and (more := self._victim(self._running.slots[uid]))
            ):
                self._give_back(start, victims)
                return
            self._take(more)
            self._goes_with[uid] = sharers[uid]

    def _clear(self, row: int, slots: list[int], pod: Pod) -> bool:
        start, victims = self._statement.savepoint(), len(self.victims)
        for slot in slots:
            if victim := self._victim(slot):
                self._take(victim)
                if self._statement.is_feasible_on(pod, row):
                    self._statement.allocate(pod, row)
                    return True
        self._give_back(start, victims)
        return False

    def _victim(self, slot: int) -> Victim | None:
        """Return a candidate with all that must go with it, if a policy and the guards allow."""
        pod, evicted = self._running.pods[slot], self._statement.evicted
        if pod.uid in evicted:
            return None
        if not pod.is_running:
            return Victim([pod], None, 0.0)
        workload = self._cache.workloads.of_pod[pod.uid]
        others = [p for p in workload.running if p is not pod and p.uid not in evicted]
        is_surplus = len(workload.running) - len(others) <= workload.surplus
        pods = [pod] if is_surplus and pod.uid not in workload.required else [pod, *others]
        for policy in self._pool.policies_for(slot):
            if policy.allows(pods):
                victim = Victim(pods, policy, float(self._costs[slot]))
                if not self._is_guarded or may_evict_all(
                    policy.cycle, policy.unit, [*self.victims, victim], self._blocked_for
                ):
                    return victim
        return None

    def _take(self, victim: Victim) -> None:
        for pod in victim.pods:
            self._statement.evict(pod)
        self.victims.append(victim)

    def _give_back(self, savepoint: int, victims: int) -> None:
        self._statement.rollback(savepoint)
        del self.victims[victims:]

    def _reprieve(self, pods: list[Pod]) -> None:
        """Put back, the dearest first, whoever turns out not to be in the way."""
        statement, uids = self._statement, {pod.uid for pod in pods}
        placed = [pod for pod in statement.placed if pod.uid in uids]
        has_claims = any(pod.has_claims for pod in placed)
        for victim in sorted(self.victims, key=lambda each: -each.cost):
            if has_claims:  # Their devices may have been chosen anew.
                placed = [pod for pod in statement.placed if pod.uid in uids]
            if len(self.victims) == 1:
                return
            if not has_claims and self._is_surely_in_the_way(victim, placed):
                continue
            start = statement.savepoint()
            for pod in victim.pods:
                statement.unevict(pod)
            payers = (self._goes_with.get(pod.uid) for pod in victim.pods)
            if statement.evicted.keys().isdisjoint(payers) and self._still_fit(placed, victim):
                self.victims.remove(victim)
            else:
                statement.rollback(start)

    def _is_surely_in_the_way(self, victim: Victim, placed: list[Pod]) -> bool:
        """Return whether one of its pods alone would take what a placed pod needs of its node."""
        table = self._table
        for pod in victim.pods if not table.device_nodes else ():
            lacking = table.lacking_on(pod.request, table.rows[pod.node])
            for other in (each for each in placed if each.node == pod.node and not each.resolved):
                if not dict(other.request.amounts).keys().isdisjoint(lacking):
                    return True
        return False

    def _still_fit(self, placed: list[Pod], victim: Victim) -> bool:
        cache, statement, nodes = self._cache, self._statement, {pod.node for pod in victim.pods}
        limits = cache.quota.limits_of(placed[0])
        reaches_further = bool(limits.limited) or any(
            pod.constraints.peer_terms or pod.volume_claims for pod in (*placed, *victim.pods)
        )
        if any(pod.has_claims for pod in victim.pods):
            reaches_further = reaches_further or bool(self._table.devices.network_pools)
        checked = [each for each in placed if reaches_further or each.node in nodes]
        # Most victims are in the way on their own node. But devices are chosen in the pods' order.
        if not any(each.has_claims for each in checked):
            checked.sort(key=lambda each: each.node not in nodes)
        for pod in checked:
            if self._table.overfills_card(pod) or cache.shared_cards.is_mixed(
                pod, cache.quota.tree
            ):
                return False
            start = statement.savepoint()
            statement.evict(pod)
            is_allowed = not limits.over_limit(total_request([pod]))
            fits = is_allowed and statement.is_feasible_on(pod, self._table.rows[pod.node])
            statement.rollback(start)
            if not fits or (pod.has_claims and not statement.choose_devices_anew(pod)):
                return False
        return True
