"""How long each user's work has run, from which the runtime of their next work is predicted."""

import math
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from hashlib import blake2b
from itertools import islice
from typing import NamedTuple

from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.util import tuning
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD

# Each queue has its own room, so that a tenant with endless names pushes out only its own.
_KINDS_A_QUEUE, _QUEUES = 500, 500
# Enough to leave the checkpoint well inside the size of one Kubernetes object.
_KINDS_SAVED = 2000
# That of three centuries. A ledger with more is damaged, and its square could overflow.
_LARGEST_ROOT = 1e5
# Kubernetes' generated suffixes and hashes have no vowels, and a commit's has a digit.
_GENERATED = re.compile(r"\b(?:[b-df-hj-np-tv-xz2-9]{5,10}|(?=[a-f]*\d)[a-f\d]{7,})\b")


class Mean(NamedTuple):
    """The mean square root of recent runtimes. The root keeps one long run from ruling it."""

    root: float = 0.0
    runs: int = 0

    def with_run(self, seconds: float) -> "Mean":
        runs = min(self.runs + 1, tuning.RUNS_REMEMBERED)
        return Mean(self.root + (math.sqrt(seconds) - self.root) / runs, runs)


class RuntimeStore:
    """Learns from the runs that have ended, by user and size, and within those by name."""

    def __init__(self) -> None:
        self._of_queue: dict[str, dict[str, Mean]] = {}
        """In both, what was last learned of comes last."""
        self.subscribers: list[Callable[[str], None]] = []
        """Each is given the name of a queue whose predictions have changed."""

    def learn(self, workload: Workload) -> None:
        """Take in a workload's last run, if that has just ended by itself."""
        if (run := workload.take_ended_run()) is None or workload.disruption.serving:
            return
        means = self._of_queue[workload.queue] = self._of_queue.pop(workload.queue, {})
        for name in _name_of(run.pod), None:
            kind = _kind(workload.user, run.milli_gpu, name)
            means[kind] = means.pop(kind, Mean()).with_run(run.seconds)
        while len(means) > _KINDS_A_QUEUE:
            del means[next(iter(means))]
        self._tell(workload.queue)
        while len(self._of_queue) > _QUEUES:
            del self._of_queue[oldest := next(iter(self._of_queue))]
            self._tell(oldest)

    def kinds_of(self, workload: Workload, pod: Pod, milli_gpu: int) -> tuple[str, ...]:
        """Return what to predict by, the closest first. A name counts once such work has ended."""
        if workload.disruption.serving:
            return ()
        any_name, means = _kind(workload.user, milli_gpu), self._of_queue.get(workload.queue)
        if means and (named := _kind(workload.user, milli_gpu, _name_of(pod))) in means:
            return named, any_name
        return (any_name,)

    def predict(self, queue: str, kinds: tuple[str, ...]) -> float | None:
        """Return the seconds for which such work is likely to run, or None if none has ended."""
        if means := self._of_queue.get(queue):
            for kind in kinds:
                if mean := means.get(kind):
                    return mean.root**2
        return None

    def checkpoint(self) -> dict[str, dict[str, tuple[float, int]]]:
        each = _KINDS_SAVED // max(len(self._of_queue), 1)
        return {
            queue: {
                kind: (round(mean.root, 1), mean.runs)
                for kind, mean in islice(means.items(), max(len(means) - each, 0), None)
            }
            for queue, means in self._of_queue.items()
        }

    def restore(self, saved: Mapping[str, Mapping[str, tuple[float, int]]]) -> None:
        changed = [*self._of_queue, *saved]
        self._of_queue = {
            queue: {
                kind: Mean(root, runs)
                for kind, (root, runs) in means.items()
                if 0 <= root <= _LARGEST_ROOT and runs > 0
            }
            for queue, means in saved.items()
        }
        for queue in changed:
            self._tell(queue)

    def _tell(self, queue: str) -> None:
        for subscriber in self.subscribers:
            subscriber(queue)


def _name_of(pod: Pod) -> str:
    """Return what a user called their work, less what differs from one run to the next."""
    return _stem(pod.top_owner.name if pod.top_owner else pod.gang.name if pod.gang else pod.name)


@lru_cache(4096)
def _stem(name: str) -> str:
    return "-".join(re.findall("[a-z]+", _GENERATED.sub("", name.lower())))


@lru_cache(4096)
def _kind(user: str, milli_gpu: int, name: str | None = None) -> str:
    """Return a short digest, so that the GpuLedger stays small and names nobody's work."""
    text = f"{user}/{(milli_gpu // CARD).bit_length()}" + ("" if name is None else f"/{name}")
    return blake2b(text.encode(), digest_size=6).hexdigest()
