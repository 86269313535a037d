"""The runs of the pods that exist, and of the latest that have ended."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping

from gpuyard.kube.api.job_rows import JobRow
from gpuyard.kube.executors.queries.past_jobs import row_of
from gpuyard.model.pod_runs import PodRun

MOST_ENDED = 20_000
_DROPPED_AT_ONCE = 50


class Runs:
    """Holds runs by workload. When full it forgets the oldest of the namespace with the most."""

    def __init__(self) -> None:
        self._jobs: dict[str, dict[str, dict[str, PodRun]]] = defaultdict(dict)
        """By namespace, workload and uid."""
        self._ended: dict[str, deque[PodRun]] = defaultdict(deque)
        self._ended_count = 0
        self._rows: dict[tuple[str, str], JobRow | None] = {}
        """Each workload with a pod that has ended, and its row once that has been made."""
        self.forgotten = Counter[str]()
        """How many pods have been dropped, for each workload that still has others."""

    def put(self, run: PodRun) -> None:
        pods = self._jobs[run.namespace].setdefault(run.job, {})
        had_ended = run.uid in pods and pods[run.uid].ending is not None
        pods[run.uid] = run
        if run.ending or (run.namespace, run.job) in self._rows:
            self._rows[run.namespace, run.job] = None
        if run.ending and not had_ended:
            self._ended[run.namespace].append(run)
            self._ended_count += 1
            if self._ended_count > MOST_ENDED:
                self._drop_oldest()

    def in_namespace(self, namespace: str) -> list[Mapping[str, PodRun]]:
        """Return each workload's runs by uid. They are live, and may become empty."""
        return list(self._jobs.get(namespace, {}).values())

    def ended(self) -> Iterator[tuple[JobRow, float] | None]:
        """Yield each ended workload's row and its time of submission, and None for any other."""
        for key in list(self._rows):
            pods = list(self._jobs.get(key[0], {}).get(key[1], {}).values())
            if pods and key in self._rows and all(each.ending for each in pods):
                row = self._rows[key] = self._rows[key] or row_of(pods)
                yield row, min(each.created for each in pods)
            else:
                yield None

    def _drop_oldest(self) -> None:
        namespace = max(self._ended, key=lambda it: len(self._ended[it]))
        ended, jobs = self._ended[namespace], self._jobs[namespace]
        for _ in range(min(_DROPPED_AT_ONCE, len(ended))):
            run = ended.popleft()
            self._ended_count -= 1
            del jobs[run.job][run.uid]
            self._rows[namespace, run.job] = None
            self.forgotten[run.job] += 1
            if not jobs[run.job]:
                del jobs[run.job], self._rows[namespace, run.job], self.forgotten[run.job]
        if not ended:
            del self._ended[namespace]
        if not jobs:
            del self._jobs[namespace]
