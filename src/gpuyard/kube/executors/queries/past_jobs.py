"""The answers about workloads that have ended, for `gpuyard jobs --since` and `gpuyard why`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import msgspec

from gpuyard.errors import InputError
from gpuyard.history import workloads
from gpuyard.history.settings import HistoryUnavailable
from gpuyard.kube.api.events import timestamp
from gpuyard.kube.api.job_rows import JobFilter, JobList, JobRow, PastFilter, PastJob
from gpuyard.kube.api.resources.queue_status import gpus
from gpuyard.kube.executors.accounting.history_writer import HistoryWriter
from gpuyard.kube.executors.queries.jobs import JobLister
from gpuyard.kube.informers.informers import Informers
from gpuyard.limits import MOST_ENDED_JOBS
from gpuyard.model.pod_runs import Ending, PodRun
from gpuyard.model.queue_tree import QueueTree

if TYPE_CHECKING:
    from gpuyard.history.database import Database

T = TypeVar("T")

_NAMESAKES, _PODS_SHOWN = 20, 20


class PastJobs:
    """Reads workloads from the history, if there is one. `present` answers for all others."""

    def __init__(
        self, informers: Informers, history: HistoryWriter | None, present: JobLister
    ) -> None:
        self._informers, self._history, self._present = informers, history, present

    async def list_with_present(self, namespace: str | None, arguments: dict[str, str]) -> JobList:
        wanted = msgspec.convert(arguments, JobFilter, strict=False)
        present = await self._present.answer(namespace, arguments)
        if (since := wanted.since) is None:
            return present
        if self._history is None:
            raise InputError("--since: the controller keeps no history. Run it with --history")
        tree = self._informers.engine.status.queue_tree
        queues = None if wanted.queue is None else with_children(tree, wanted.queue)

        def query(database: "Database") -> list[JobRow]:
            found = database.ended_jobs(since, namespace, wanted.user, queues, MOST_ENDED_JOBS + 1)
            return list(map(row_of, found))

        ended = await self._read(self._history, namespace, query)
        note = f"Only the last {MOST_ENDED_JOBS:,} to end are listed. Narrow it with --user or -n."
        notes = [note] if len(ended) > MOST_ENDED_JOBS else []
        return JobList(jobs=[*reversed(ended[:MOST_ENDED_JOBS]), *present.jobs], notes=notes)

    async def find(self, namespace: str | None, arguments: dict[str, str]) -> list[PastJob]:
        """Return the latest workload that has a name, or a pod of that name, if it has ended."""
        wanted = msgspec.convert(arguments, PastFilter)
        if self._history is None or namespace is None:
            return []

        def query(database: "Database") -> list[PastJob]:
            for pods in database.jobs_named(namespace, wanted.name, _NAMESAKES):
                if named := _named(pods, wanted):
                    last = sorted(named, key=lambda each: each.ended or 0.0)[-_PODS_SHOWN:]
                    return [PastJob(job=row_of(named), pods=last, pod_count=len(named))]
            return []

        return await self._read(self._history, namespace, query)

    async def _read(
        self, history: HistoryWriter, namespace: str | None, query: "Callable[[Database], T]"
    ) -> T:
        self._informers.catch_up()
        try:
            return await history.read(query)
        except HistoryUnavailable:
            if namespace is None:
                raise
            # The cause names the database's host and account.
            raise HistoryUnavailable("the history's database cannot be used just now") from None


def with_children(tree: QueueTree, queue: str) -> set[str]:
    below = (name for name in tree.queues if queue in (it.name for it in tree.lineage(name)))
    return {queue, *below}


def row_of(pods: Sequence[PodRun]) -> JobRow:
    """Return the row of a workload whose pods have all ended."""
    deciding, ran = workloads.deciding_pod(pods), workloads.seconds_run(pods)
    submitted, ended = min(it.created for it in pods), max(it.ended or 0.0 for it in pods)
    return JobRow(
        name=deciding.name,
        namespace=deciding.namespace,
        kind=deciding.kind,
        queue=deciding.queue,
        user=deciding.user,
        state=deciding.ending or Ending.UNKNOWN,
        gpus=gpus(workloads.most_milli_gpu(pods)),
        priority=deciding.priority,
        reason=deciding.reason,
        message=deciding.message,
        submitted=timestamp(submitted),
        waited_seconds=round(max(ended - submitted - ran, 0)),
        ran_seconds=round(ran),
        ended=timestamp(ended),
    )


def _named(pods: list[PodRun], wanted: PastFilter) -> list[PodRun]:
    kind = pods[0].kind.lower()
    if pods[0].name == wanted.name and wanted.kind in ("", kind, f"{kind}s"):
        return pods if all(each.ending for each in pods) else []
    is_pod = wanted.kind in ("", "pod", "pods")
    return [each for each in pods if is_pod and each.pod == wanted.name and each.ending]
