"""The pods that one search for victims may take, as its statement changes."""

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce

import numpy as np

from gpuyard.engine.framework.preemption import PreemptionPolicy
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Floats, Mask, Rows


class NodeTotals(dict[str, Floats]):
    """The sum on each node of any column of some pods, or of their "cost". It is kept once read."""

    def __init__(self, pods: Table, costs: Floats, nodes: int) -> None:
        self._pods, self._costs, self._nodes = pods, costs, nodes

    def __missing__(self, name: str) -> Floats:
        amounts = self._costs.take(self._pods.slots) if name == "cost" else self._pods[name]
        sums = np.bincount(self._pods["row"], amounts, self._nodes)
        return self.setdefault(name, np.asarray(sums, np.float64))


class VictimPool:
    """The policies' candidates, and the terminating pods that can be waited for.

    `costs` has an entry for each slot of the running pods' table, and infinity exempts a pod.
    """

    def __init__(
        self, statement: Statement, policies: Sequence[PreemptionPolicy], costs: Floats
    ) -> None:
        self._statement, self._begun_at, cache = statement, statement.savepoint(), statement.cache
        self._policies, self.costs, self._running = policies, costs, cache.running
        self._queue = policies[0].queue.name if policies and cache.quota.has_queues else None
        self._at_first = self._allowed = [each.slots for each in policies]
        """Each policy's candidates: all of them at first, and those that were last looked at."""
        self._evictable = pods = self._running.table.at(_union(self._at_first))
        self.gpu_users = self._unless_exempt(pods.slots_where(pods["gpu"] > 0))
        """The first candidates that have GPUs. Most searches need others on only a few nodes."""
        self.of_gpu_users = self.totals_of(self.gpu_users)

    def __bool__(self) -> bool:
        return bool(len(self.gpu_users.slots) or len(self._all.slots))

    @property
    def is_untouched(self) -> bool:
        """Return whether the statement is as it was when the search began."""
        return self._statement.savepoint() == self._begun_at

    def remaining(self, nodes: Mask | None = None) -> Table:
        """Return those still left. A queue stops borrowing as the statement evicts its pods."""
        left = self._all if nodes is None else self._on(nodes)
        if self.is_untouched:
            self._allowed = self._at_first
        else:
            masks = [each.candidates(left) for each in self._policies]
            self._allowed = list(map(left.slots_where, masks))
            left = left.where(reduce(np.logical_or, masks, ~left["is_running"]))
        if evicted := self._statement.evicted:
            slots, is_evicted = self._running.slots, np.zeros(len(self.costs), np.bool_)
            is_evicted[[slots[uid] for uid in evicted if uid in slots]] = True
            left = left.where(~is_evicted[left.slots])
        return left

    def policies_for(self, slot: int) -> Iterator[PreemptionPolicy]:
        """Yield those of which a pod was a candidate when it was last among those returned."""
        for policy, slots in zip(self._policies, self._allowed, strict=True):
            if (entry := slots.searchsorted(slot)) < len(slots) and slots.item(entry) == slot:
                yield policy

    def with_awaitable(self, slot: int, row: int) -> list[int]:
        """Return one of `gpu_users` after the terminating pods of its node, while untouched.

        The policies' candidates are then those of the search's start again.
        """
        self._allowed = self._at_first
        leaving = [it for it in self._awaitable([row]).tolist() if self.costs.item(it) < np.inf]
        return [*leaving, slot]

    def users_of(self, resource: str) -> Table:
        """Return those that had some of a resource when the search began."""
        if resource != "gpu":
            return self._all.where(self._all[resource] > 0)
        leaving = self._unless_exempt(self._awaitable())
        slots = np.append(self.gpu_users.slots, leaving.slots_where(leaving["gpu"] > 0))
        return self._running.table.at(slots)

    def totals(self) -> NodeTotals:
        """Return the sums over those that remain. A gang asks for each domain that it tries."""
        return self._first_totals if self.is_untouched else self.totals_of(self.remaining())

    def totals_of(self, pods: Table) -> NodeTotals:
        return NodeTotals(pods, self.costs, len(self._statement.cache.node_table))

    @cached_property
    def _first_totals(self) -> NodeTotals:
        return self.totals_of(self.remaining())

    @cached_property
    def _all(self) -> Table:
        return self._unless_exempt(_union([self._evictable.slots, self._awaitable()]))

    def _on(self, nodes: Mask) -> Table:
        evictable = self._evictable.slots_where(nodes.take(self._evictable["row"]))
        awaitable = self._awaitable(nodes.nonzero()[0].tolist())
        return self._unless_exempt(_union([evictable, awaitable]))

    def _awaitable(self, rows: list[int] | None = None) -> Rows:
        return self._running.awaitable(self._statement.cycle.now, self._queue, rows)

    def _unless_exempt(self, slots: Rows) -> Table:
        is_exempt = np.isinf(self.costs.take(slots))
        return self._running.table.at(slots[~is_exempt] if np.count_nonzero(is_exempt) else slots)


def _union(slots: Sequence[Rows]) -> Rows:
    """Return the slots that are in any of these sorted arrays, sorted too."""
    if len(filled := [each for each in slots if len(each)]) < 2:
        return filled[0] if filled else np.arange(0)
    merged = np.sort(np.concatenate(filled), kind="stable")
    return merged.compress(np.append(True, merged[1:] != merged[:-1]))
