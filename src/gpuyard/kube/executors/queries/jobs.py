"""The answer to `gpuyard jobs`."""

import time
from collections.abc import Awaitable, Callable, Mapping

import msgspec

from gpuyard.engine import ClusterStatus
from gpuyard.kube.api.events import timestamp
from gpuyard.kube.api.job_rows import JobFilter, JobList, JobRow
from gpuyard.kube.api.resources.queue_status import gpus
from gpuyard.kube.executors.queries.forecaster import Forecaster
from gpuyard.kube.informers.informers import Informers
from gpuyard.model.jobs import JobReport
from gpuyard.model.reasons import NodeOrdered, Reason
from gpuyard.model.statuses import PendingStatus

Explain = Callable[[set[str]], Awaitable[Mapping[str, PendingStatus]]]
"""Given the uids of waiting pods, it returns their statuses."""


class JobLister:
    """Lists workloads from the leader's own engine. Nothing of that is written to their pods."""

    def __init__(self, informers: Informers, forecaster: Forecaster, explain: Explain) -> None:
        self._informers, self._forecaster, self._explain = informers, forecaster, explain

    async def answer(self, namespace: str | None, arguments: dict[str, str]) -> JobList:
        wanted, engine = msgspec.convert(arguments, JobFilter, strict=False), self._informers.engine
        self._informers.catch_up()
        jobs = [it for it in engine.jobs(time.time(), namespace) if self._matches(it, wanted)]
        statuses = await self._explain({each.next_pod for each in jobs if each.next_pod})
        starts = await self._forecaster.starts() if any(it.position for it in jobs) else {}
        return JobList(jobs=[job_row(engine.status, each, statuses, starts) for each in jobs])

    def _matches(self, job: JobReport, wanted: JobFilter) -> bool:
        above = (each.name for each in self._informers.engine.status.queue_tree.lineage(job.queue))
        is_in_queue = wanted.queue in (None, job.queue) or wanted.queue in above
        return is_in_queue and wanted.user in (None, job.user)


def job_row(
    status: ClusterStatus,
    job: JobReport,
    statuses: Mapping[str, PendingStatus],
    starts: Mapping[str, float],
) -> JobRow:
    """Return a workload's row. `statuses` and `starts` go by the uids of waiting pods."""
    reason, now = _reason_of(status, job.next_pod or "", statuses), time.time()
    start = starts.get(job.next_pod or "") if job.position else None
    if isinstance(reason, NodeOrdered):
        start = now + reason.start_time
    return JobRow(
        name=job.name,
        namespace=job.namespace,
        kind=job.kind,
        queue=job.queue,
        user=job.user,
        state=job.state,
        gpus=gpus(job.milli_gpu),
        position=job.position,
        priority=job.priority,
        running_pods=job.running_pods,
        waiting_pods=job.waiting_pods,
        reason=reason.code if reason else None,
        message=str(reason) if reason else None,
        submitted=timestamp(job.submitted),
        waited_seconds=round(job.waited),
        ran_seconds=round(job.ran),
        time_left_seconds=None if job.time_left is None else round(job.time_left),
        estimated_start=None if start is None else timestamp(max(start, now)),
    )


def _reason_of(
    status: ClusterStatus, uid: str, statuses: Mapping[str, PendingStatus]
) -> Reason | None:
    """A status may be a moment old, and so not know of a hold yet."""
    if (pod := status.pods.get(uid)) and pod.obstacle:
        return pod.obstacle
    return statuses[uid].reason if uid in statuses else None
