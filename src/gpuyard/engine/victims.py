"""The search for the cheapest pods whose going lets a demand fit."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from gpuyard.engine.accounts import ask_of
from gpuyard.engine.arrays import Floats, Ints, Mask, Rows
from gpuyard.engine.cluster import Cluster
from gpuyard.engine.grounds import Ending, Ground
from gpuyard.engine.placement import hardest_first, place, shared_domains, size_of
from gpuyard.engine.preferences import evenness
from gpuyard.engine.topology import Division, divisions, roomy_domains
from gpuyard.engine.trial import Trial
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD, CPU, GPU, MEMORY

_NODES_TRIED = 64
# How many times the loss a replica may cause in order to land where its like are fewest.
_PRICE_OF_SPREAD = 10.0
# And a gang, in order to land in a tighter domain.
_PRICE_OF_CLOSENESS = 4.0
_DOMAINS_TRIED, _REQUIRED_DOMAINS_TRIED = 3, 16


class Victim(NamedTuple):
    """Pods that go together."""

    pods: list[Pod]
    ground: Ground | None
    """None for a pod that is shutting down anyway."""
    cost: float


class Search:
    """It leaves the trial with the victims lifted and the claimant seated."""

    def __init__(
        self,
        cluster: Cluster,
        trial: Trial,
        grounds: Sequence[Ground],
        costs: Floats,
        heeds_budgets: bool = True,
    ) -> None:
        self._cluster, self._room, self._trial = cluster, cluster.room, trial
        self._tenancies, self._table = cluster.tenancies, cluster.tenancies.table
        self._grounds, self._costs = grounds, costs
        self._heeds_budgets = heeds_budgets and bool(cluster.budgets)
        self._leaving = cluster.tenancies.leaving(trial.now)
        self._evicts = not any(isinstance(each, Ending) for each in grounds)
        self._is_rationed = self._evicts and cluster.brakes.restrain_evictions
        self._masks: list[Mask] = []
        self.victims: list[Victim] = []

    def make_room(self, pods: Sequence[Pod]) -> bool:
        """On failure the trial is as it was."""
        pods = hardest_first(self._room, pods)
        lead = max(pods, key=size_of)
        *wishes, required = divisions(self._room, lead) if len(pods) > 1 else [()]
        wishes = wishes if self._evicts else []
        if not (wishes or required):
            return self._make_room(pods)
        if not (loosest := self._cheapest_domain(pods, lead, required, _REQUIRED_DOMAINS_TRIED)):
            return False
        tighter = (self._cheapest_domain(pods, lead, each, _DOMAINS_TRIED) for each in wishes)
        most = _PRICE_OF_CLOSENESS * loosest[0]
        _, nodes = next((it for it in tighter if it and it[0] <= most), loosest)
        with self._room.focused(lead, nodes):
            return self._make_room(pods)

    def costs_to_empty(self) -> Floats:
        """For each node, the loss in clearing it of GPU work. Infinite where some must stay."""
        slots, fleet = self._candidates(), self._room.fleet
        rows, gpus = self._table["row"][slots], self._table["gpu"][slots]
        costs = np.bincount(rows, self._costs[slots] * (gpus > 0), len(fleet))
        return np.where(np.bincount(rows, gpus, len(fleet)) >= fleet.held, costs, np.inf)

    def empty(self, row: int) -> bool:
        """Take all of a node's GPU work, or none."""
        start, victims, slots = len(self._trial), len(self.victims), self._candidates()
        for slot in slots[(self._table["row"][slots] == row) & (self._table["gpu"][slots] > 0)]:
            if victim := self._victim(int(slot)):
                self._take(victim)
        if is_empty := not self._room.fleet.held[row]:
            self._join_gangs()
        else:
            self._trial.undo(start)
            del self.victims[victims:]
        return is_empty

    def _cheapest_domain(
        self, pods: list[Pod], lead: Pod, division: Division, tries: int
    ) -> tuple[float, Mask] | None:
        """Of the few that look cheapest, the one that is, with its cost."""
        room, start, confines = self._room, len(self._trial), self._room.confines
        found: list[tuple[float, Mask]] = []
        for nodes in islice(self._likely_domains(pods, lead, division), tries):
            with room.focused(lead, nodes):
                if self._make_room(pods):
                    found.append((sum(each.cost for each in self.victims), nodes))
            self._trial.undo(start)
            room.confines, self.victims = confines, []
            if len(found) == _DOMAINS_TRIED:
                break
        return min(found, key=lambda each: each[0], default=None)

    def _likely_domains(self, pods: list[Pod], lead: Pod, division: Division) -> Iterator[Mask]:
        room, slots = self._room, self._candidates()
        needed = sum(each.shape == lead.shape for each in pods)
        domains, possible = (
            room.fleet.directory.domains(division),
            self._copies(lead, needed, slots),
        )
        free = np.minimum(room.fleet.copies(lead.shape.request), possible)
        # Each node's mean cost for one more pod, and then the cheapest nodes of each domain.
        costs = np.bincount(self._table["row"][slots], self._costs[slots], len(free))
        each = costs / np.maximum(possible - free, 1)
        estimates: dict[int, float] = {}
        lacking = needed - domains.totals(free)
        left = dict(zip(domains.codes.tolist(), lacking.tolist(), strict=True))
        rows = np.flatnonzero(roomy_domains(room, lead, division, possible, needed))
        for row in rows[np.lexsort((room.fleet.directory.name_order[rows], each[rows]))].tolist():
            code = int(domains.codes[row])
            taken = max(0, min(left[code], int(possible[row] - free[row])))
            estimates[code], left[code] = (
                estimates.get(code, 0) + taken * each[row],
                left[code] - taken,
            )
        return (domains.codes == code for code in sorted(estimates, key=estimates.__getitem__))

    def _make_room(self, pods: list[Pod]) -> bool:
        start = len(self._trial)
        if not (self._could_fit(pods) and self._attempt(pods, [], start)):
            return False
        gangs = [each for each in self.victims if len(each.pods) > 1]
        # A gang that had to go frees more than was asked of it, which may spare the others.
        may_spare = len(pods) > 1 and 0 < len(gangs) < len(self.victims)
        if may_spare and not self._attempt(pods, gangs, start):
            self._attempt(pods, [], start)
        self._reprieve(pods)
        return True

    def _attempt(self, pods: list[Pod], given: list[Victim], start: int) -> bool:
        self._trial.undo(start)
        self.victims = []
        for victim in given:
            self._take(victim)
        if not (is_seated := self._seat_all(pods)):
            self._trial.undo(start)
        return is_seated

    def _could_fit(self, pods: list[Pod]) -> bool:
        """A quick bound. It also confines a gang that keeps together to where it could."""
        pod, slots = pods[0], self._candidates()
        if not len(slots):
            return False
        alike = sum(each.shape == pod.shape for each in pods)
        copies, of_gang = self._copies(pod, alike, slots), self._room.fellows.must_share(pod)
        for division in shared_domains(self._room, pod):
            if division != of_gang:  # That binds only the pods of one role.
                self._trial.confine(
                    self._room.fleet.directory.domains(division).totals(copies) >= alike
                )
        return bool(copies.sum() >= alike)

    def _copies(self, pod: Pod, most: int, slots: Rows) -> Ints:
        """At most how many such pods each node could hold, with all of these tenants gone."""
        copies = np.full(len(self._room.fleet), float(most))
        for column, need, free in self._needs(pod):
            freed = np.bincount(self._table["row"][slots], column[slots], len(copies))
            np.minimum(copies, np.maximum(free + freed, 0) // need, out=copies)
        return copies.astype(np.int64) * self._open_to(pod)

    def _open_to(self, pod: Pod) -> Mask:
        checks = self._room.fellows.checks(pod)
        return np.logical_and.reduce([self._room.eligible(pod), *(it for _, it in checks)])

    def _seat_all(self, pods: list[Pod]) -> bool:
        if not self._come_under_limit(pods):
            return False
        for number, pod in enumerate(pods):
            if place(self._trial, [pod]):
                continue
            nodes = self._cheapest_nodes(pod, len(pods) - number)
            if not any(self._clear(row, slots, pod) for row, slots in nodes):
                return False
        self._join_gangs()
        return True

    def _join_gangs(self) -> None:
        """Pods that a gang could spare at first are one victim with the rest, once those go."""
        of_pod = self._cluster.workloads.of_pod
        whole = {of_pod[it.pods[0].uid]: it for it in self.victims if len(it.pods) > 1}
        for victim in list(self.victims):
            gang = whole.get(of_pod[victim.pods[0].uid]) if victim.ground else None
            if gang and gang is not victim:
                self.victims.remove(victim)
                gang.pods.extend(victim.pods)

    def _come_under_limit(self, pods: list[Pod]) -> bool:
        """At its limit a queue gains nothing from free GPUs: some of its own work must go."""
        accounts, ask = self._room.accounts, ask_of(pods)
        account = accounts.leaf(pods[0].account)
        if not (over := account.over_limit(ask)):
            return True
        slots = self._candidates()
        for slot in slots[self._costs[slots].argsort(kind="stable")].tolist():
            pod = self._tenancies.pods[slot]
            is_under_it = any(over.queue == a.name for a in accounts.leaf(pod.account).limited)
            if is_under_it and ask_of([pod])[over.key] and (victim := self._victim(slot)):
                self._take(victim)
                if not (over := account.over_limit(ask)):
                    return True
        return False

    def _candidates(self) -> Rows:
        self._masks = [ground.candidates() for ground in self._grounds]
        mask = np.logical_or.reduce([self._leaving, *self._masks])
        slots = self._tenancies.slots
        mask &= np.isfinite(self._costs)
        mask[[slots[uid] for uid in self._trial.lifted if uid in slots]] = False
        return mask.nonzero()[0]

    def _needs(self, pod: Pod) -> Iterator[tuple[Floats, int, Floats]]:
        """For each of the main resources: what each tenant holds, the pod needs, each node has."""
        fleet, request = self._room.fleet, pod.request
        if request.milli_gpu:
            free = fleet.free[GPU] * CARD + fleet.remainders(slice(None)).sum(axis=1)
            free += fleet.free_slices
            yield self._table["gpu"], request.milli_gpu, free
        for resource, need in (CPU, request.cpu), (MEMORY, request.memory):
            if need:
                yield self._table[resource], need, fleet.free[resource].astype(np.float64)

    def _cheapest_nodes(self, pod: Pod, pods_left: int) -> Iterator[tuple[int, list[int]]]:
        """Nodes by an estimate of what they cost to clear, each with its tenants in order."""
        slots = self._candidates()
        slots = slots[self._open_to(pod)[self._table["row"][slots]]]
        if not len(slots):
            return
        tenants, size = self._table[slots], len(self._room.fleet)
        rows = tenants["row"]
        lacks = [(held[slots], (need - free)[rows]) for held, need, free in self._needs(pod)]
        use = sum(np.minimum(held, lack.clip(0)) / lack.clip(1) for held, lack in lacks) + 1e-9
        # A gang on several nodes is paid for once, and serves as many of the pods left.
        nodes_freed = np.where(tenants["goes_alone"], 1, tenants["size"] / tenants["gpu"].clip(1))
        costs = self._costs[slots] / nodes_freed.clip(1, pods_left)

        order = np.lexsort((-tenants["since"], tenants["priority"], costs / use, rows))
        slots, rows, costs = slots[order], rows[order], costs[order]
        firsts = np.searchsorted(rows, rows)
        is_needed, is_hopeless = firsts == np.arange(len(rows)), np.zeros(len(rows), np.bool_)
        for held, lack in ((held[order], lack[order]) for held, lack in lacks):
            freed_before = np.cumsum(held) - held
            is_needed |= (freed_before - freed_before[firsts] < lack) & (held > 0)
            is_hopeless |= np.bincount(rows, held, size)[rows] < lack
        estimates = np.bincount(rows, costs * is_needed, size)
        hopeful = np.unique(rows[~is_hopeless])
        if pod.service and pod.shape.rules.preferred_spread and len(hopeful):
            estimates[hopeful] *= _PRICE_OF_SPREAD ** (evenness(self._room, pod, hopeful) < 1)
        lowest = tenants["priority"][order][np.searchsorted(rows, hopeful)]
        by_name = self._room.fleet.directory.name_order[hopeful]
        for row in hopeful[np.lexsort((by_name, lowest, estimates[hopeful]))][:_NODES_TRIED]:
            yield int(row), slots[rows == row].tolist()

    def _clear(self, row: int, slots: list[int], pod: Pod) -> bool:
        start, victims = len(self._trial), len(self.victims)
        for slot in slots:
            if victim := self._victim(slot):
                self._take(victim)
                if self._room.feasible(pod)[row]:
                    self._trial.seat(pod, row)
                    return True
        self._trial.undo(start)
        del self.victims[victims:]
        return False

    def _victim(self, slot: int) -> Victim | None:
        pod, lifted = self._tenancies.pods[slot], self._trial.lifted
        if pod.uid in lifted:
            return None
        if self._leaving[slot]:
            return Victim([pod], None, 0.0)
        workload = self._cluster.workloads.of_pod[pod.uid]
        others = [p for p in workload.running if p is not pod and p.uid not in lifted]
        can_spare_it = len(workload.running) - len(others) <= workload.spare
        pods = [pod] if can_spare_it and pod.uid not in workload.vital else [pod, *others]
        if self._heeds_budgets and self._cluster.budgets.broken_by([*self.evicted, *pods]):
            return None
        for ground, mask in zip(self._grounds, self._masks, strict=True):
            if mask[slot] and ground.allows(pods):
                is_braked = self._is_rationed and not self._cluster.brakes.may_evict(
                    len(self.evicted) + len(pods)
                )
                return None if is_braked else Victim(pods, ground, float(self._costs[slot]))
        return None

    @property
    def evicted(self) -> list[Pod]:
        return [pod for victim in self.victims if victim.ground for pod in victim.pods]

    def _take(self, victim: Victim) -> None:
        for pod in victim.pods:
            self._trial.lift(pod)
        self.victims.append(victim)

    def _reprieve(self, pods: list[Pod]) -> None:
        """Put back, the dearest first, whoever turns out not to be in the way."""
        trial, uids = self._trial, {pod.uid for pod in pods}
        seated = [pod for pod in trial.seated if pod.uid in uids]
        for victim in sorted(self.victims, key=lambda each: -each.cost):
            if len(self.victims) == 1:
                return
            start = len(trial)
            for pod in victim.pods:
                trial.restore(pod)
            if self._still_fit(seated, victim):
                self.victims.remove(victim)
            else:
                trial.undo(start)

    def _still_fit(self, seated: list[Pod], victim: Victim) -> bool:
        nodes = {pod.node for pod in victim.pods}
        account = self._room.accounts.leaf(seated[0].account)
        has_rules = any(p.shape.rules.peer_terms or p.claims for p in (*seated, *victim.pods))
        for pod in seated:
            if has_rules or account.limited or pod.node in nodes:
                if self._room.fleet.overfills_card(pod):
                    return False
                self._trial.lift(pod)
                is_allowed = not account.over_limit(ask_of([pod]))
                fits = is_allowed and self._room.feasible(pod)[self._room.fleet.rows[pod.node]]
                self._trial.undo(len(self._trial) - 1)
                if not fits:
                    return False
        return True
