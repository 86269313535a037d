"""What each node would offer a preemptor, and at what cost, if pods there were evicted."""

from collections.abc import Iterator

import numpy as np

from gpuyard.engine.cache.snapshot.gang_index import Topology
from gpuyard.engine.cache.snapshot.node_index import passing_all
from gpuyard.engine.cache.snapshot.spread import evenness
from gpuyard.engine.framework.hooks import Reads
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.solvers.topology import fitting_domains
from gpuyard.engine.solvers.victim_pool import VictimPool
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Floats, Ints, Mask, Rows
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CPU, MEMORY

SHORTLIST = 128
"""So many nodes are priced victim by victim. The others are only if none of those will do."""
_NODES_TRIED = 64
# How many times the loss a replica may cause in order to land where it is best spread.
_PRICE_OF_SPREAD = 10.0
_OTHER_PODS = Reads.CONFLICTING_PODS | Reads.WANTED_PODS

Offer = tuple[int, list[int]]
"""A node's row, and the slots of its candidates in the order in which they would go."""


class Candidates:
    """Ranks nodes by an estimate of what it costs to make a pod fit there. It proves nothing."""

    def __init__(self, statement: Statement, pool: VictimPool) -> None:
        self._statement, self._pool, self._cache = statement, pool, statement.cache
        self._table, self._running = statement.cache.node_table, statement.cache.running
        self._known_prices: dict[str, _Prices] = {}

    def costs_to_empty(self) -> Floats:
        """Return the loss in clearing each node of GPU work, or infinity where some must stay."""
        left = self._pool.remaining()
        totals = self._pool.totals_of(left.where(left["gpu"] > 0))
        return np.where(totals["gpu"] >= self._table.allocated_gpu, totals["cost"], np.inf)

    def copies(self, pod: Pod, most: int) -> Ints:
        """Return a bound on how many such pods fit on each node, with all that remain gone."""
        copies, freed = np.full(len(self._table), float(most)), self._pool.totals()
        for resource, need, free in self._needs(pod):
            np.minimum(copies, (free + freed[resource]) / need, out=copies)
        return np.where(self._open_to(pod), np.maximum(copies, 0).astype(np.int64), 0)

    def cheapest_nodes(self, pod: Pod, pods_left: int) -> Iterator[Offer]:
        """Yield nodes by an estimate of what they cost to clear for one of so many pods."""
        nodes = self._open_to(pod)
        if not (checks := self._statement.checks(pod, _OTHER_PODS)):
            yield from self._cheapest_of(nodes, pod, pods_left)
            return
        # A node that other pods rule out is of use only if one of them could go with its victims.
        passing, hosts = passing_all(nodes, checks), self._cache.pod_index.hosts_of_peers(pod)
        tried = np.zeros_like(nodes)
        for row, slots in self._cheapest_of(passing | (nodes & hosts), pod, pods_left):
            tried[row] = True
            yield row, slots
        if (tried & ~passing).any():  # They may have used up the tries.
            yield from self._cheapest_of(passing & ~tried, pod, pods_left)
        if (others := nodes & ~passing & ~hosts).any():
            yield from self._cheapest_of(others & self._sharing_gangs_with(hosts), pod, pods_left)

    def cheapest_domains(self, pod: Pod, needed: int, topology: Topology) -> Iterator[Mask]:
        """Return the domains that could take so many such pods, by an estimate of the cost."""
        index = self._cache.node_index
        domains, possible = index.domains(topology), self.copies(pod, needed)
        free = np.minimum(self._table.copies(pod.requirements.request), possible)
        cost_of_one = self._pool.totals()["cost"] / np.maximum(possible - free, 1)
        rows = np.flatnonzero(fitting_domains(self._cache, pod, topology, possible, needed))
        rows = rows[np.lexsort((index.name_order[rows], cost_of_one[rows]))]
        found, first_at = np.unique(domains.codes[rows], return_index=True)

        # Each domain makes up what it lacks from its cheapest nodes.
        rows = rows[domains.codes[rows].argsort(kind="stable")]
        codes, more = domains.codes[rows], (possible - free)[rows]
        before = more.cumsum() - more
        lacking = needed - domains.totals(free)[rows] - before + before[codes.searchsorted(codes)]
        estimates = np.bincount(codes, np.clip(lacking, 0, more) * cost_of_one[rows])
        return (domains.codes == it for it in found[np.lexsort((first_at, estimates[found]))])

    def _cheapest_of(self, nodes: Mask, pod: Pod, pods_left: int) -> Iterator[Offer]:
        if pod.milli_gpu:
            terminating = self._running.terminating_gpu_by_row(len(self._table))
            lack = pod.milli_gpu - terminating - self._table.free_milli_gpu()
            nodes = nodes & (self._pool.of_gpu_users["gpu"] >= lack)
            if pods_left == 1 and (offer := self._cheapest_alone(nodes, pod, lack)):
                yield offer
        if np.count_nonzero(nodes) > SHORTLIST:
            guesses = self._guesses(nodes, pod, pods_left)
            nodes = nodes & (guesses != np.inf)
            if len(rows := (nodes & ~np.isnan(guesses)).nonzero()[0]) > SHORTLIST:
                rest = self._beyond_the_shortlist(pod, rows, guesses[rows])
                yield from self._priced(pod, pods_left, self._pool.remaining(nodes & ~rest))
                nodes = rest
        if nodes.any():
            yield from self._priced(pod, pods_left, self._pool.remaining(nodes))

    def _cheapest_alone(self, nodes: Mask, pod: Pod, lack: Ints) -> Offer | None:
        """Return the node of the one cheapest GPU user, if that pod's GPUs are all that it lacks.

        Where every node lacks GPUs, none can cost less, so the others need not be priced.
        """
        users = self._pool.gpu_users
        if _minds_spread(pod) or not (len(users.slots) and self._pool.is_untouched):
            return None
        if np.count_nonzero(nodes & (lack <= 0)):
            return None
        costs = np.where(nodes.take(users["row"]), self._pool.costs.take(users.slots), np.inf)
        row, least = users["row"].item(best := costs.argmin()), costs.item(best)
        is_alone = least < np.inf and np.count_nonzero(costs == least) == 1
        if not is_alone or users["gpu"].item(best) < lack.item(row):
            return None
        return row, self._pool.with_awaitable(users.slots.item(best), row)

    def _guesses(self, nodes: Mask, pod: Pod, pods_left: int) -> Floats:
        """Return each node's cost by the scarcest main resource that it lacks, or NaN if none."""
        guesses, left = np.full(len(nodes), np.nan), nodes.copy()
        needs = sorted(self._needs(pod), key=lambda it: np.count_nonzero(it[2] >= it[1]))
        for resource, need, free in needs:
            if len(rows := (left & (free < need)).nonzero()[0]):
                guesses[rows] = self._prices(resource, pods_left).guess(rows, need - free[rows])
                left[rows] = False
        return guesses

    def _beyond_the_shortlist(self, pod: Pod, rows: Rows, guesses: Floats) -> Mask:
        by_name = self._cache.node_index.name_order[rows]
        guesses = self._with_spread(pod, rows, guesses) + 1e-9 * by_name
        rest = np.zeros(len(self._table), np.bool_)
        rest[rows[guesses.argpartition(SHORTLIST)[SHORTLIST:]]] = True
        return rest

    def _sharing_gangs_with(self, hosts: Mask) -> Mask:
        left, nodes = self._pool.remaining(hosts), np.zeros_like(hosts)
        slots = left.slots[left["is_running"] & ~left["goes_alone"]].tolist()
        gangs = {self._cache.workloads.of_pod[self._running.pods[slot].uid] for slot in slots}
        nodes[[self._table.rows[pod.node] for gang in gangs for pod in gang.running]] = True
        return nodes

    def _priced(self, pod: Pod, pods_left: int, left: Table) -> Iterator[Offer]:
        if not len(left.slots):
            return
        # These have a line for each resource, and a column for each victim.
        rows, needs = left["row"], list(self._needs(pod))
        shape = len(needs), len(rows)
        has = np.array([left[resource] for resource, _, _ in needs]).reshape(shape)
        lack = np.array([need - free.take(rows) for _, need, free in needs], float).reshape(shape)
        use = np.add.reduce(np.minimum(has, np.maximum(lack, 0)) / np.maximum(lack, 1))
        costs = self._costs_for_a_pod(left, pods_left)

        # On each node, victims are taken by their cost for what they free until nothing lacks.
        keys = np.array([-left["since"], left["priority"], costs / (use + 1e-9), rows])

        def in_order(which: Mask) -> Rows:
            entries = which.nonzero()[0]
            return entries.take(np.lexsort(keys.take(entries, axis=1)))

        # Most pods free nothing that their node lacks, and so have no part in its estimate.
        if not len(order := in_order((use > 0) | (costs == 0) | (lack <= 0).all(axis=0))):
            return
        rows, costs = rows[order], costs[order]
        has, lack = has.take(order, axis=1), lack.take(order, axis=1)
        is_first = np.empty(len(rows), np.bool_)
        is_first[0], is_first[1:] = True, rows[1:] != rows[:-1]
        starts, freed_before = is_first.nonzero()[0], has.cumsum(axis=1) - has
        freed_before -= freed_before.take(starts[is_first.cumsum() - 1], axis=1)
        is_needed = is_first | np.logical_or.reduce((freed_before < lack) & (has > 0))
        freed = np.add.reduceat(has, starts, axis=1)
        is_enough = np.logical_and.reduce(freed >= lack.take(starts, axis=1))
        if not len(firsts := starts[is_enough]):
            return

        nodes, estimates = rows[firsts], np.add.reduceat(costs * is_needed, starts)[is_enough]
        lowest, by_name = left["priority"][order[firsts]], self._cache.node_index.name_order[nodes]
        ranking = np.lexsort((by_name, lowest, self._with_spread(pod, nodes, estimates)))
        for row in nodes[ranking[:_NODES_TRIED]].tolist():
            yield row, left.slots[in_order(left["row"] == row)].tolist()

    def _with_spread(self, pod: Pod, rows: Rows, costs: Floats) -> Floats:
        if not _minds_spread(pod):
            return costs
        scores = evenness(self._cache.node_index, self._cache.pod_index, pod.constraints, rows)
        return np.where(scores < 1, costs * _PRICE_OF_SPREAD, costs)

    def _costs_for_a_pod(self, left: Table, pods_left: int) -> Floats:
        """Return each victim's cost, with a gang's divided among the nodes that it frees."""
        costs = self._pool.costs.take(left.slots)
        if pods_left == 1:
            return costs
        nodes = np.where(left["goes_alone"], 1, left["workload_gpu"] / np.maximum(left["gpu"], 1))
        shared: Floats = costs / np.clip(nodes, 1, pods_left)
        return shared

    def _prices(self, resource: str, pods_left: int) -> "_Prices":
        """Return what it costs to free a resource on each node. It is computed once a search."""
        if resource not in self._known_prices:
            users = self._pool.users_of(resource)
            costs, size = self._costs_for_a_pod(users, pods_left), len(self._table)
            self._known_prices[resource] = _Prices(users["row"], users[resource], costs, size)
        return self._known_prices[resource]

    def _needs(self, pod: Pod) -> Iterator[tuple[str, int, Ints]]:
        """Yield the column of each main resource that a pod needs, how much, and what is free."""
        request = pod.request
        if request.milli_gpu:
            yield "gpu", request.milli_gpu, self._table.free_milli_gpu()
        for resource, need in (CPU, request.cpu), (MEMORY, request.memory):
            if need:
                yield resource, need, self._table.free[resource]

    def _open_to(self, pod: Pod) -> Mask:
        return self._statement.passing(self._statement.eligible(pod), pod, Reads.GANG)


def _minds_spread(pod: Pod) -> bool:
    return bool(pod.service and pod.constraints.preferred_spread)


class _Prices:
    """What one resource costs to free on each node, for a guess with no look at single pods."""

    def __init__(self, rows: Rows, amounts: Floats, costs: Floats, nodes: int) -> None:
        self._total = np.bincount(rows, amounts, nodes)
        self._mean_for_a_unit = np.bincount(rows, costs, nodes) / np.maximum(self._total, 1)
        self._least_for_a_unit = self._mean_for_a_unit.copy()
        np.minimum.at(self._least_for_a_unit, rows, costs / amounts)
        self._cheapest, self._freed_by_cheapest = np.full(nodes, np.inf), np.zeros(nodes)
        np.minimum.at(self._cheapest, rows, costs)
        cheapest = (costs == self._cheapest.take(rows)).nonzero()
        np.maximum.at(self._freed_by_cheapest, rows[cheapest], amounts[cheapest])

    def guess(self, rows: Rows, lack: Ints) -> Floats:
        """Return costs that are exact if the cheapest pod frees enough, and inf if all do not."""
        least, mean = self._least_for_a_unit[rows], self._mean_for_a_unit[rows]
        total, cheapest = self._total[rows], self._cheapest[rows]
        # The more of a node is needed, the less its cheapest pod says about the cost.
        guesses = np.maximum(
            lack * (least + (mean - least) * lack / np.maximum(total, 1)), cheapest
        )
        guesses = np.where(self._freed_by_cheapest[rows] >= lack, cheapest, guesses)
        return np.where(total >= lack, guesses, np.inf)
