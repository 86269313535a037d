"""Finding each pod its workload, also when it replaces a pod that is gone."""

import math
from collections import OrderedDict

from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.util.arrays import add_count
from gpuyard.model.pods import Phase, Pod

# An owner can back off for minutes before it makes a new pod.
REMEMBERED_FOR = 3600.0
MOST_REMEMBERED = 5000


class WorkloadStore:
    """The workloads of our pods. One is kept for a while after its last pod has gone."""

    def __init__(self) -> None:
        self.by_key: dict[str, Workload] = {}
        self.of_pod: dict[str, Workload] = {}
        self.waiting: dict[str, Workload] = {}
        self.incomplete: dict[str, Workload] = {}
        """The gangs that run with pods missing."""
        self.unprotected: dict[str, Workload] = {}
        """The running workloads that ask for protection and have not been granted it."""
        self.seen = 0
        """How many workloads there have been, and so the serial of the next."""
        self._pod_counts: dict[str, int] = {}
        self._changed: dict[str, Workload] = {}
        self.changes = 0
        self._inheritable: dict[str, dict[str, Workload]] = {}
        """By owner, the workloads whose pod is gone and had no index for its successor to have."""
        self._emptied_at: OrderedDict[str, float] = OrderedDict()

    def on_pod(self, old: Pod | None, pod: Pod | None, now: float) -> None:
        if pod and pod.managed:
            self._put(pod, now)
        elif old and not pod:
            self._remove(old.uid, now)

    def touch(self, workload: Workload) -> None:
        """Have the next `refresh` return a workload, as after a change to its history."""
        self._changed[workload.key] = workload
        self.changes += 1

    def review_all(self) -> None:
        for workload in self.by_key.values():
            workload.history.set_review(-math.inf)
            self.touch(workload)

    def copy_losses(self, other: "WorkloadStore") -> None:
        for key in self.incomplete.keys() & other.incomplete.keys():
            self.incomplete[key].copy_losses(other.incomplete[key])

    def refresh(self, now: float) -> list[Workload]:
        """Bring up to date the workloads that changed since the last call, and return them."""
        changed, self._changed = list(self._changed.values()), {}
        for workload in changed:
            workload.refresh(now)
            wants_protection = bool(workload.running) and workload.disruption.protected
            _list_if(self.waiting, workload, bool(workload.waiting))
            _list_if(self.incomplete, workload, workload.incomplete_since is not None)
            _list_if(self.unprotected, workload, wants_protection and not workload.is_protected)
        emptied = self._emptied_at
        while (
            len(emptied) > MOST_REMEMBERED
            or next(iter(emptied.values()), now) < now - REMEMBERED_FOR
        ):
            self._stop_inheritance(self.by_key.pop(emptied.popitem(last=False)[0]))
        return changed

    def _put(self, pod: Pod, now: float) -> None:
        workload = before = self.of_pod.get(pod.uid)
        key = _stated_key(pod)
        if workload and workload.key != key and (key or not workload.key.startswith("pod/")):
            self._remove(pod.uid, now)
            workload = None
        if workload is None:
            workload = self.of_pod[pod.uid] = self._find(pod, key)
            add_count(self._pod_counts, workload.key, 1)
            self._emptied_at.pop(workload.key, None)
        old = workload.pods.get(pod.uid)
        workload.put(pod, now)
        if before and before is not workload and pod.is_running:
            workload.copy_time_limit(before)
        if old and old.phase is Phase.ACTIVE and pod.phase in (Phase.TERMINATING, Phase.FAILED):
            self._allow_inheritance(workload, pod)
        self.touch(workload)

    def _remove(self, uid: str, now: float) -> None:
        if (workload := self.of_pod.pop(uid, None)) is None:
            return
        if (old := workload.pods.get(uid)) and old.phase is Phase.ACTIVE:
            self._allow_inheritance(workload, old)
        workload.remove(uid, now)
        self.touch(workload)
        if not add_count(self._pod_counts, workload.key, -1):
            self._emptied_at[workload.key] = now
            if not _may_get_new_pod(workload):
                self._emptied_at[workload.key] = -math.inf
                self._emptied_at.move_to_end(workload.key, last=False)

    def _find(self, pod: Pod, key: str | None) -> Workload:
        if key is None and pod.phase is Phase.ACTIVE and pod.owner in self._inheritable:
            workload = next(iter(self._inheritable[pod.owner].values()))
            self._stop_inheritance(workload)
            return workload
        key = key or f"pod/{pod.uid}"
        if key not in self.by_key:
            self.by_key[key] = Workload.new(key, self.seen, pod)
            self.seen += 1
        return self.by_key[key]

    def _allow_inheritance(self, workload: Workload, pod: Pod) -> None:
        if workload.owner and _stated_key(pod) is None:
            self._inheritable.setdefault(workload.owner, {})[workload.key] = workload

    def _stop_inheritance(self, workload: Workload) -> None:
        if workload.owner and (inheritable := self._inheritable.get(workload.owner)):
            inheritable.pop(workload.key, None)
            if not inheritable:
                del self._inheritable[workload.owner]


def _list_if(listed: dict[str, Workload], workload: Workload, belongs: bool) -> None:
    if belongs:
        listed[workload.key] = workload
    else:
        listed.pop(workload.key, None)


def _may_get_new_pod(workload: Workload) -> bool:
    is_gang = workload.key.startswith("gang/")
    return is_gang or (workload.owner is not None and workload.has_work_left)


def _stated_key(pod: Pod) -> str | None:
    """Return the key of a pod's workload, if the pod's replacement will state the same."""
    if pod.gang:
        return f"gang/{pod.namespace}/{pod.gang.key}"
    if pod.owner and pod.index is not None:
        return f"index/{pod.owner}/{pod.index}"
    return None
