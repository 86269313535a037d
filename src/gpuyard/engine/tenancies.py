"""The pods that could leave a node, by eviction or by ending, as a table to search."""

import math

import numpy as np
from numpy.typing import NDArray

from gpuyard.engine import tuning
from gpuyard.engine.accounts import Account
from gpuyard.engine.arrays import Floats, Mask, tally
from gpuyard.engine.workloads import Workload
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD

_COLUMNS = {
    "row": np.intp,
    "gpu": np.float64,
    "cpu": np.float64,
    "memory": np.float64,
    "leaves_by": np.float64,  # When a pod that is shutting down is overdue. Else minus infinity.
    "place": np.intp,  # Among its workload's pods, the oldest first.
    "is_running": np.bool_,
    "account": np.intp,
    "priority": np.int64,
    "rank": np.int64,
    "is_evictable": np.bool_,
    "is_protected": np.bool_,
    "is_serving": np.bool_,
    "is_endless": np.bool_,
    "is_backfill": np.bool_,
    "yields": np.bool_,
    "goes_alone": np.bool_,  # It is no gang's, or its gang can spare it.
    "is_last_choice": np.bool_,
    "spends_retry": np.bool_,
    "size": np.float64,  # The milli-GPU of its whole workload.
    "grace": np.float64,
    "since": np.float64,
    "ran_before": np.float64,
    "interval": np.float64,
    "gentle_from": np.float64,
    "due": np.float64,
}
_DTYPE = np.dtype(list(_COLUMNS.items()), align=True)
_VACANT = (0, 0, 0, 0, -math.inf, *[0] * (len(_COLUMNS) - 8), 1, math.inf, math.inf)

# Each is far above any loss of work, and so is a rank of its own.
_SERVING, _LAST_CHOICE = 1e13, 1e11
_RETRY = 600.0
_LEAST_SIZE = CARD / 20


class Tenancies:
    def __init__(self) -> None:
        self.table: NDArray[np.void] = np.empty(0, _DTYPE)
        self.pods: dict[int, Pod] = {}
        self.slots: dict[str, int] = {}
        self._ranks: dict[int, int] = {}
        self._of_workload: dict[str, tuple[int, list[str]]] = {}
        self._vacant: list[int] = []

    def set_running(self, workload: Workload, account: Account, rows: dict[str, int]) -> None:
        rank, uids = self._of_workload.pop(workload.key, (0, []))
        if uids:
            tally(self._ranks, rank, -1)
        for uid in uids:
            if uid in self.slots and self.pods[self.slots[uid]].is_running:
                self.remove(uid)
        if not workload.running:
            return
        usual = _workload_columns(workload, account, workload.spare)
        of_vital = _workload_columns(workload, account, 0) if workload.vital else usual
        for place, pod in enumerate(workload.running):
            shared = of_vital if pod.uid in workload.vital else usual
            self._put(pod, (*_footprint(pod, rows[pod.node]), -math.inf, place, True, *shared))
        rank = account.rank(workload.priority)
        self._of_workload[workload.key] = rank, [pod.uid for pod in workload.running]
        tally(self._ranks, rank, 1)

    def __contains__(self, workload_key: str) -> bool:
        return workload_key in self._of_workload

    def could_be_outranked(self, priority: int) -> bool:
        return min(self._ranks, default=priority) < priority

    def set_leaving(self, pod: Pod, row: int) -> None:
        self._put(pod, (*_footprint(pod, row), overdue_at(pod), *_VACANT[5:]))

    def remove(self, uid: str) -> None:
        if (slot := self.slots.pop(uid, None)) is not None:
            self.table[slot] = _VACANT
            del self.pods[slot]
            self._vacant.append(slot)

    def leaving(self, now: float) -> Mask:
        return self.table["leaves_by"] > now

    def end_is_known(self, now: float) -> Mask:
        """Work that has overrun its word is of unknown length again."""
        due: Floats = self.table["due"]
        return np.isfinite(due) & (due > now)

    def losses(self, now: float) -> Floats:
        """What evicting each pod would cost, with all that must go with it, in GPU-seconds."""
        table = self.table
        age = np.maximum(now - table["since"], 0)
        # Checkpoints are taken to come at each interval from the start, and to take a while.
        unsaved = np.fmod(np.maximum(age - tuning.RESTART_LOSS, 0), table["interval"])
        seconds = unsaved + table["grace"] + tuning.RESTART_LOSS + _RETRY * table["spends_retry"]
        seconds -= 1e-4 * table["place"]  # An elastic gang keeps its first pods.
        size = np.maximum(np.where(table["goes_alone"], table["gpu"], table["size"]), _LEAST_SIZE)
        ranks = _SERVING * table["is_serving"] + _LAST_CHOICE * table["is_last_choice"]
        losses: Floats = (seconds * size / CARD + ranks) * table["is_running"]
        return losses

    def _put(self, pod: Pod, record: tuple[object, ...]) -> None:
        if pod.uid not in self.slots:
            if not self._vacant:
                size, more = len(self.table), 16 + len(self.table) // 4
                self._vacant += reversed(range(size, size + more))
                self.table = np.concatenate([self.table, np.array([_VACANT] * more, _DTYPE)])
            self.slots[pod.uid] = self._vacant.pop()
        slot = self.slots[pod.uid]
        self.table[slot], self.pods[slot] = record, pod


def overdue_at(pod: Pod) -> float:
    """When a pod that is shutting down is no longer waited for."""
    if pod.leaves_by is None:
        return -math.inf
    return pod.leaves_by - max(0.0, pod.terms.grace - tuning.LONGEST_GRACE) + tuning.OVERDUE_AFTER


def _footprint(pod: Pod, row: int) -> tuple[int, int, int, int]:
    request = pod.request
    return row, request.milli_gpu, request.cpu, request.memory


def _workload_columns(workload: Workload, account: Account, spare: int) -> tuple[object, ...]:
    terms, since = workload.terms, workload.running_since or 0.0
    interval = terms.checkpoint_interval or math.inf
    goes_alone = spare > 0 or len(workload.running) == 1
    lost_pods = 1 if goes_alone else len(workload.running)
    yields = terms.yields
    gentle_from = max(since + account.min_runtime, workload.shielded_until)
    if workload.was_evicted:  # Not again before it has something to show for this run.
        gentle_from = max(gentle_from, since + interval + tuning.RESTART_LOSS)
    done = workload.ran_before if terms.checkpoint_interval else 0.0
    return (
        account.number,
        workload.priority,
        account.rank(workload.priority),
        not (workload.is_protected or workload.is_unevictable),
        workload.is_protected,
        terms.serving,
        terms.endless or terms.serving,
        bool(workload.backfills),
        yields,
        goes_alone,
        terms.retries is not None and terms.retries < lost_pods,
        terms.retries is not None,
        workload.milli_gpu,
        terms.grace,
        since,
        workload.ran_before,
        interval,
        gentle_from if yields else math.inf,
        since + (terms.expected_runtime or math.inf) - done,
    )
