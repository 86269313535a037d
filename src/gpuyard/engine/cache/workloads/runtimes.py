"""How long each user's work has run, from which the runtime of their next work is predicted."""

import math
import re
from collections.abc import Mapping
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

    def learn(self, workload: Workload) -> None:
        """Take in a workload's last run, if that has just ended by itself."""
        if (run := workload.take_ended_run()) is None or workload.disruption.serving:
            return
        means = self._of_queue[workload.queue] = self._of_queue.pop(workload.queue, {})
        for kind in _kinds(workload.user, run.milli_gpu, _name_of(run.pod)):
            means[kind] = means.pop(kind, Mean()).with_run(run.seconds)
        for kept, most in (means, _KINDS_A_QUEUE), (self._of_queue, _QUEUES):
            while len(kept) > most:
                del kept[next(iter(kept))]

    def kinds_of(self, workload: Workload, pod: Pod, milli_gpu: int) -> tuple[str, ...]:
        """Return what to predict by, the closest first. A name counts once such work has ended."""
        named, any_name = _kinds(workload.user, milli_gpu, _name_of(pod))
        if workload.disruption.serving:
            return ()
        return (named, any_name) if named in self._of_queue.get(workload.queue, ()) else (any_name,)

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
        self._of_queue = {
            queue: {
                kind: Mean(root, runs)
                for kind, (root, runs) in means.items()
                if 0 <= root <= _LARGEST_ROOT and runs > 0
            }
            for queue, means in saved.items()
        }


def _name_of(pod: Pod) -> str:
    """Return what a user called their work, less what differs from one run to the next."""
    name = pod.top_owner.name if pod.top_owner else pod.gang.name if pod.gang else pod.name
    return "-".join(re.findall("[a-z]+", _GENERATED.sub("", name.lower())))


@lru_cache(4096)
def _kinds(user: str, milli_gpu: int, name: str) -> tuple[str, str]:
    """Return short digests, so that the GpuLedger stays small and names nobody's work."""
    size = (milli_gpu // CARD).bit_length()
    texts = f"{user}/{size}/{name}", f"{user}/{size}"
    named, any_name = (blake2b(it.encode(), digest_size=6).hexdigest() for it in texts)
    return named, any_name
