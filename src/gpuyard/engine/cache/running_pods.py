"""The pods that could leave a node, by eviction or by ending, as a table to search for victims."""

import math
from collections.abc import Iterable

import numpy as np

from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.cache.snapshot.quota_tree import QuotaTree
from gpuyard.engine.cache.snapshot.stranding import topologies_closed_by
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.util import tuning
from gpuyard.engine.util.arrays import add_count
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Floats, Ints, Mask, Rows
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD

Record = dict[str, float]

# Each column, with what it holds for a vacant slot. That also gives its type.
_VACANT: Record = {
    "row": 0,  # Its node's row in the node table.
    "gpu": 0.0,
    "cpu": 0.0,
    "memory": 0.0,
    "awaited_until": -math.inf,  # For a terminating pod, when it is no longer waited for.
    "is_slow_to_stop": False,  # It is terminating, with a grace period that we could cut short.
    "position": 0,  # Among its workload's pods, the oldest first.
    "repels": False,  # Its anti-affinity keeps other namespaces' plain pods off its node.
    "is_running": False,
    "queue": -1,  # The number of its queue's usage.
    "priority": 0,
    "capped_priority": 0,  # What its priority counts for against other queues.
    "is_evictable": False,
    "is_protected": False,
    "is_serving": False,
    "is_endless": False,
    "is_backfill": False,
    "is_nominated": False,  # Other pods of its workload have a nomination.
    "opts_in": False,
    "goes_alone": False,  # It is in no gang, or its gang can do without it.
    "is_last_choice": False,  # To evict it would fail its Job.
    "spends_retry": False,
    "spans_nodes": False,  # It goes only with a gang that is larger than any node.
    "workload_gpu": 0.0,
    "grace": 0.0,
    "since": 0.0,
    "runs_since": math.inf,  # When it would have started, had all its runs been one.
    "checkpoint_interval": 1.0,
    "min_runtime_ends": math.inf,
    "voluntary_from": math.inf,  # When voluntary preemption may first take it.
    "restartable_from": math.inf,  # The same for work that has not opted in, if it loses little.
    "expected_end": math.inf,
    "deadline": math.inf,  # When it reaches its time limit.
    "loss": 0.0,
}

# Each is far above any loss of work, so such a victim is chosen only after all others.
_SERVING_COST, LAST_CHOICE_COST = 1e13, 1e11
_RETRY_SECONDS = 600.0
# Work that spans nodes must wait until all of them are free at once, and they idle meanwhile.
_GATHER_SECONDS = 3600.0
_LEAST_SIZE = CARD / 20


class RunningPodTable:
    """One slot for each of our running pods, and for each terminating pod of any scheduler."""

    def __init__(self) -> None:
        self.table = Table(np.arange(0))
        self.table.update((name, np.full(0, blank)) for name, blank in _VACANT.items())
        self.pods: dict[int, Pod] = {}
        self.slots: dict[str, int] = {}
        self._of_workload: dict[str, list[str]] = {}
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
            if uid in self.slots and self.pods[self.slots[uid]].is_running:
                self.remove(uid)
        if not workload.running:
            return
        usual = _workload_columns(workload, quota, workload.surplus)
        of_required = _workload_columns(workload, quota, 0) if workload.required else usual
        for position, pod in enumerate(workload.running):
            self.remove(pod.uid)  # It may have been another workload's.
            shared = of_required if pod.uid in workload.required else usual
            own = _pod_columns(pod, rows[pod.node])
            self._put(pod, own, shared, {"position": position, "is_nominated": is_nominated})
        self._of_workload[workload.key] = [pod.uid for pod in workload.running]

    def set_terminating(self, pod: Pod, row: int) -> None:
        self.remove(pod.uid)
        is_slow = pod.disruption.grace > tuning.LONGEST_GRACE and pod.managed and not pod.is_overdue
        leaving = {"awaited_until": awaited_until(pod), "is_slow_to_stop": is_slow}
        self._put(pod, _pod_columns(pod, row), leaving)

    def remove(self, uid: str) -> None:
        if (slot := self.slots.pop(uid, None)) is not None:
            self._index(slot, -1)
            self._write(slot, _VACANT)
            del self.pods[slot]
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

    def terminating_pods(self) -> list[Pod]:
        """Return those that have been given a time by which to go."""
        if not self._terminating_on:
            return []
        slots = (self.table["awaited_until"] > -math.inf).nonzero()[0]
        return [self.pods[slot] for slot in slots.tolist()]

    def awaitable(self, now: float, queue: str | None, nodes: Mask | None = None) -> Rows:
        """Return the terminating pods, on these nodes or all, that work of a queue can wait for."""
        if not self._terminating_on:
            return np.arange(0)
        pods = self.table
        if nodes is not None:
            on, rows = self._terminating_on, nodes.nonzero()[0].tolist()
            pods = self._at([slot for row in rows if row in on for slot in on[row]])
        is_awaitable = pods["awaited_until"] > now
        # However long a grace period is, it is cut short when another queue takes the capacity.
        for entry in pods["is_slow_to_stop"].nonzero()[0].tolist() if queue else ():
            is_awaitable[entry] |= self.pods[pods.slots[entry]].leaf_queue != queue
        return pods.slots[is_awaitable]

    def losses(self, now: float) -> Floats:
        """Return the GPU-seconds lost by evicting each pod and all that goes with it. Copy it."""
        if now != self._priced_at:
            self.table["loss"] = _losses(self.table, now)
        elif self._unpriced:
            changed = self.table.at(np.array(list(self._unpriced)))
            self.table["loss"][changed.slots] = _losses(changed, now)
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
        for name, blank in _VACANT.items():
            self.table[name] = np.pad(self.table[name], (0, more), constant_values=blank)


def _list_under(slots: dict[int, set[int]], key: int, slot: int, sign: int) -> None:
    if sign > 0:
        slots.setdefault(key, set()).add(slot)
    elif len(slots[key]) > 1:
        slots[key].remove(slot)
    else:
        del slots[key]


def have_run_for(running: Table, seconds: float, now: float) -> Mask:
    """Return the running pods whose workloads have run for so long, in all their runs together."""
    return running["runs_since"] <= now - seconds


def known_ends(running: Table, now: float) -> Floats:
    """Return when each pod should end, or inf. An expected runtime that it has overrun is void."""
    expected, deadline = running["expected_end"], running["deadline"]
    ends: Floats = np.minimum(np.where(expected > now, expected, math.inf), deadline)
    return np.where(ends > now, ends, math.inf)


def awaited_until(terminating: Pod) -> float:
    """Return when a preemptor stops waiting for a terminating pod to go."""
    if terminating.leaves_by is None:
        return -math.inf
    excess = max(0.0, terminating.disruption.grace - tuning.LONGEST_GRACE)
    return terminating.leaves_by - excess + tuning.OVERDUE_AFTER


def unsaved_seconds(running: Table, now: float) -> Floats:
    """Checkpoints are taken to come at each interval from the start, and to take a while."""
    worked = np.maximum(now - running["since"] - tuning.RESTART_LOSS, 0)
    interval = running["checkpoint_interval"]
    # It is the remainder of the division, which `fmod` is far slower to find.
    unsaved: Floats = worked - np.floor(worked / interval) * np.minimum(interval, worked)
    return unsaved


def _losses(table: Table, now: float) -> Floats:
    seconds = unsaved_seconds(table, now) + table["grace"] + tuning.RESTART_LOSS
    seconds += _RETRY_SECONDS * table["spends_retry"] + _GATHER_SECONDS * table["spans_nodes"]
    seconds -= 1e-4 * table["position"]  # An elastic gang keeps its first pods.
    gpu = np.maximum(
        np.where(table["goes_alone"], table["gpu"], table["workload_gpu"]), _LEAST_SIZE
    )
    penalties = _SERVING_COST * table["is_serving"] + LAST_CHOICE_COST * table["is_last_choice"]
    losses: Floats = (seconds * gpu / CARD + penalties) * table["is_running"]
    return losses


def _pod_columns(pod: Pod, row: int) -> Record:
    request = pod.request
    return {
        "row": row,
        "repels": bool(topologies_closed_by(pod)),
        "gpu": request.milli_gpu,
        "cpu": request.cpu,
        "memory": request.memory,
    }


def _workload_columns(workload: Workload, quota: QuotaTree, surplus: int) -> Record:
    disruption, history, queue = workload.disruption, workload.history, quota.leaf(workload.queue)
    since, interval = workload.running_since or 0.0, disruption.checkpoint_interval or math.inf
    goes_alone = surplus > 0 or len(workload.running) == 1
    lost_pods = 1 if goes_alone else len(workload.running)
    opts_in = disruption.opts_in
    voluntary_from = max(since + queue.min_runtime, history.shielded_until)
    if history.was_evicted:  # Not again before it has a checkpoint to show for this run.
        voluntary_from = max(voluntary_from, since + interval + tuning.RESTART_LOSS)
    done = workload.ran_before if disruption.checkpoint_interval else 0.0
    return {
        "is_running": True,
        "queue": queue.number,
        "priority": workload.priority,
        "capped_priority": queue.capped_priority(workload.priority),
        "is_evictable": not (workload.is_protected or workload.is_unevictable),
        "is_protected": workload.is_protected,
        "is_serving": disruption.serving,
        "is_endless": disruption.endless or disruption.serving,
        "is_backfill": bool(history.backfills),
        "opts_in": opts_in,
        "goes_alone": goes_alone,
        "is_last_choice": disruption.retries is not None and disruption.retries < lost_pods,
        "spends_retry": disruption.retries is not None,
        "spans_nodes": not goes_alone and quota.spans_nodes(workload.milli_gpu),
        "workload_gpu": workload.milli_gpu,
        "grace": disruption.grace,
        "since": since,
        "runs_since": since - workload.ran_before,
        "checkpoint_interval": interval,
        "min_runtime_ends": since + queue.min_runtime,
        "voluntary_from": voluntary_from if opts_in else math.inf,
        "restartable_from": _restartable_from(workload, queue),
        "expected_end": since + (disruption.expected_runtime or math.inf) - done,
        "deadline": workload.deadline,
    }


def _restartable_from(workload: Workload, queue: QueueUsage) -> float:
    """The less that it has run, the less it loses, so only a stated `minRuntime` counts."""
    disruption, history = workload.disruption, workload.history
    if disruption.opts_in or disruption.serving or disruption.retries is not None:
        return math.inf
    # A victim is cheap again each time that it restarts, so it might otherwise never finish.
    if workload.ran_before >= tuning.LOST_ENOUGH:
        return math.inf
    return max((workload.running_since or 0.0) + queue.stated_min_runtime, history.shielded_until)
