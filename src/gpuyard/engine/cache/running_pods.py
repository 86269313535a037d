"""The pods that could leave a node, by eviction or by ending, as a table to search for victims."""

import math
from collections.abc import Iterable

import numpy as np

from gpuyard.engine.cache.eviction_loss import losses_of
from gpuyard.engine.cache.running_columns import (
    VACANT,
    Record,
    awaited_until,
    pod_columns,
    workload_columns,
)
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.cache.snapshot.quota_tree import QuotaTree
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.util import tuning
from gpuyard.engine.util.arrays import add_count
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Floats, Ints, Rows
from gpuyard.model.pods import Pod


class RunningPodTable:
    """One slot for each of our running pods, and for each terminating pod of any scheduler."""

    def __init__(self) -> None:
        self.table = Table(np.arange(0))
        self.table.update((name, np.full(0, blank)) for name, blank in VACANT.items())
        self.pods: dict[int, Pod] = {}
        self.slots: dict[str, int] = {}
        self._of_workload: dict[str, list[str]] = {}
        self._workload_of: dict[str, str] = {}
        self._priorities: dict[int, int] = {}
        self._capped_priorities: dict[int, int] = {}
        self._earliest: float | None = math.inf
        """The least of `runs_since`, or None from when that pod goes until it is next read."""
        self._vacant: list[int] = []
        self._priced_at: float | None = None
        self._unpriced: set[int] = set()
        self._slots_of_queue: dict[int, set[int]] = {}
        self._of_queue: dict[int, Table] = {}
        self.terminating_gpu = 0
        """The milli-GPU of all terminating pods."""
        self._terminating_gpu_by_row: Ints = np.zeros(0, np.int64)
        self._terminating_on: dict[int, set[int]] = {}
        self._opted_in = 0
        self.with_nominations: set[int] = set()
        """The slots of the running pods whose workloads have other pods nominated."""

    def __contains__(self, workload_key: str) -> bool:
        return workload_key in self._of_workload

    @property
    def lowest_priority(self) -> float:
        """Return the lowest capped priority of any running workload."""
        return min(self._capped_priorities) if self._capped_priorities else math.inf

    @property
    def highest_priority(self) -> float:
        """Return the highest priority that any running workload states."""
        return max(self._priorities) if self._priorities else -math.inf

    def longest_run(self, now: float) -> float:
        """Return the most seconds that any running workload has run, in all its runs together."""
        if self._earliest is None:
            self._earliest = float(self.table["runs_since"].min())
        return now - self._earliest

    @property
    def has_opted_in(self) -> bool:
        """Return whether any running pod has opted in to preemption."""
        return self._opted_in > 0

    def set_running(
        self, workload: Workload, quota: QuotaTree, rows: dict[str, int], is_nominated: bool
    ) -> None:
        for uid in self._of_workload.pop(workload.key, ()):
            if self._workload_of.get(uid) == workload.key:  # It may be another's by now.
                self.remove(uid)
        if not workload.running:
            return
        usual = workload_columns(workload, quota, workload.surplus)
        of_required = workload_columns(workload, quota, 0) if workload.required else usual
        for position, pod in enumerate(workload.running):
            self.remove(pod.uid)  # It may have been another workload's.
            self._workload_of[pod.uid] = workload.key
            shared = of_required if pod.uid in workload.required else usual
            own = pod_columns(pod, rows[pod.node])
            self._put(pod, own, shared, {"position": position})
            if is_nominated:
                self.with_nominations.add(self.slots[pod.uid])
        self._of_workload[workload.key] = [pod.uid for pod in workload.running]

    def set_terminating(self, pod: Pod, row: int) -> None:
        self.remove(pod.uid)
        is_slow = pod.disruption.grace > tuning.LONGEST_GRACE and pod.managed and not pod.is_overdue
        leaving = {"awaited_until": awaited_until(pod), "is_slow_to_stop": is_slow}
        self._put(pod, pod_columns(pod, row), leaving)

    def remove(self, uid: str) -> None:
        if (slot := self.slots.pop(uid, None)) is not None:
            self._workload_of.pop(uid, None)
            self._index(slot, -1)
            self._write(slot, VACANT)
            del self.pods[slot]
            self.with_nominations.discard(slot)
            self._vacant.append(slot)

    def slots_of(self, pods: list[Pod]) -> list[int]:
        return [self.slots[pod.uid] for pod in pods]

    def of_queue(self, queue: QueueUsage) -> Table:
        if (number := queue.number) not in self._slots_of_queue:
            return self.nothing()
        if number not in self._of_queue:
            self._of_queue[number] = self._at(self._slots_of_queue[number])
        return self._of_queue[number]

    def nothing(self) -> Table:
        return self.table.at(np.arange(0))

    @property
    def has_terminating(self) -> bool:
        return bool(self._terminating_on)

    def terminating_gpu_by_row(self, rows: int) -> Ints:
        """Return the milli-GPU of the terminating pods on each of so many nodes. Copy it."""
        if (missing := rows - len(self._terminating_gpu_by_row)) > 0:
            self._terminating_gpu_by_row = np.pad(self._terminating_gpu_by_row, (0, missing))
        return self._terminating_gpu_by_row

    def terminating_pods(self, awaited_by: float = math.inf) -> list[Pod]:
        """Return those that have a time by which to go, and are awaited no later than this."""
        if not self._terminating_on:
            return []
        until = self.table["awaited_until"]
        slots = ((until > -math.inf) & (until <= awaited_by)).nonzero()[0]
        return [self.pods[slot] for slot in slots.tolist()]

    def awaitable(self, now: float, queue: str | None, rows: Iterable[int] | None = None) -> Rows:
        """Return the terminating pods, on these nodes or all, that work of a queue can wait for."""
        if rows is None and self._terminating_on:
            pods = self.table
        elif slots := [slot for row in rows or () for slot in self._terminating_on.get(row, ())]:
            pods = self._at(slots)
        else:
            return np.arange(0)
        is_awaitable = pods["awaited_until"] > now
        # However long a grace period is, it is cut short when another queue takes the capacity.
        for entry in pods["is_slow_to_stop"].nonzero()[0].tolist() if queue else ():
            is_awaitable[entry] |= self.pods[pods.slots[entry]].leaf_queue != queue
        return pods.slots[is_awaitable]

    def losses(self, now: float) -> Floats:
        """Return `losses_of` the whole table. Copy it before changing it."""
        if now != self._priced_at:
            self.table["loss"] = losses_of(self.table, now)
        elif self._unpriced:
            changed = self.table.at(np.array(list(self._unpriced)))
            self.table["loss"][changed.slots] = losses_of(changed, now)
        self._priced_at, self._unpriced = now, set()
        return self.table["loss"]

    def _at(self, slots: Iterable[int]) -> Table:
        return self.table.at(np.array(sorted(slots), np.intp))

    def _put(self, pod: Pod, *records: Record) -> None:
        """Give a pod a vacant slot, and write the columns in which it differs from one."""
        if not self._vacant:
            self._grow()
        slot = self.slots[pod.uid] = self._vacant.pop()
        self.pods[slot] = pod
        for record in records:
            self._write(slot, record)
        self._index(slot, 1)

    def _write(self, slot: int, record: Record) -> None:
        table = self.table
        for name, value in record.items():
            table[name][slot] = value

    def _index(self, slot: int, sign: int) -> None:
        """Count a slot's pod in (1) or out (-1) of all that is kept beside the table."""
        if self.pods[slot].is_running:
            self._index_running(slot, sign)
            return
        row, milli_gpu = self.table["row"].item(slot), sign * self.pods[slot].milli_gpu
        _list_under(self._terminating_on, row, slot, sign)
        self.terminating_gpu += milli_gpu
        self.terminating_gpu_by_row(row + 1)[row] += milli_gpu

    def _index_running(self, slot: int, sign: int) -> None:
        table = self.table
        _list_under(self._slots_of_queue, queue := table["queue"].item(slot), slot, sign)
        if (own := self._of_queue.pop(queue, None)) and sign < 0 and queue in self._slots_of_queue:
            self._of_queue[queue] = own.without(slot)  # A queue's victims often go one by one.
        self._opted_in += sign * table["opts_in"].item(slot)
        add_count(self._priorities, table["priority"].item(slot), sign)
        add_count(self._capped_priorities, table["capped_priority"].item(slot), sign)
        (self._unpriced.add if sign > 0 else self._unpriced.discard)(slot)
        runs_since = table["runs_since"].item(slot)
        if self._earliest is not None and runs_since <= self._earliest:
            self._earliest = runs_since if sign > 0 else None

    def _grow(self) -> None:
        size = len(self.table.slots)
        more = 16 + size // 4
        self._vacant += reversed(range(size, size + more))
        self.table.slots = np.arange(size + more)
        for name, blank in VACANT.items():
            self.table[name] = np.pad(self.table[name], (0, more), constant_values=blank)


def _list_under(slots: dict[int, set[int]], key: int, slot: int, sign: int) -> None:
    if sign > 0:
        slots.setdefault(key, set()).add(slot)
    elif len(slots[key]) > 1:
        slots[key].remove(slot)
    else:
        del slots[key]
