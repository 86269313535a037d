"""How each queue stands, for its status and for people."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.plugins.fair_share import Shares
from gpuyard.engine.status.blockers import blockers
from gpuyard.model.queues import GPUS, Quota, model_key
from gpuyard.model.readings import Problem
from gpuyard.model.statuses import QueueStatus

_WORKLOADS_A_PART = 500


@dataclass
class _Waiting:
    """A queue's waiting pods and missing replicas."""

    pods: int = 0
    milli_gpu: int = 0
    since: float = math.inf

    def add(self, pods: int, milli_gpu: int) -> None:
        self.pods += pods
        self.milli_gpu += milli_gpu


def queue_statuses(cycle: Cycle, with_blockers: bool = True) -> dict[str, QueueStatus]:
    """Return each parent before its children. A namespace shows if it has or wants GPUs."""
    *_, statuses = queue_statuses_in_parts(cycle, with_blockers)
    return statuses


def queue_statuses_in_parts(
    cycle: Cycle, with_blockers: bool = True
) -> Iterator[dict[str, QueueStatus]]:
    """Yield empty parts while it counts, between which the cache may change, and then all."""
    cache, waiting = cycle.cache, defaultdict[str, _Waiting](_Waiting)
    for number, workload in enumerate(list(cache.workloads.waiting.values()), start=1):
        if pods := workload.waiting:
            own = waiting[workload.queue]
            own.add(len(pods), sum([pod.milli_gpu for pod in pods]))
            own.since = min(own.since, workload.waiting_since)
        if number % _WORKLOADS_A_PART == 0:
            yield {}
    problems = {}
    if with_blockers:
        yield {}
        problems = blockers(cycle)
        yield {}
    for service in cache.services.by_key.values():
        if service.backlog and service.target:
            template = [cache.pods.resolved(pod) for pod in service.target.template]
            milli_gpu = service.backlog * sum(pod.milli_gpu for pod in template)
            waiting[template[0].leaf_queue].add(service.backlog * len(template), milli_gpu)
    yield _statuses(cache, waiting, problems)


def held_by(queue: QueueUsage) -> Quota:
    """Return what a queue's bound pods hold, stopping ones included, and nothing planned."""
    held = Counter(queue.allocated()) - Counter(queue.nominated) - Counter(queue.spare)
    return {key: amount for key, amount in held.items() if key != model_key(None)}


def _statuses(
    cache: Cache, waiting: Mapping[str, _Waiting], problems: Mapping[QueueUsage, list[Problem]]
) -> dict[str, QueueStatus]:
    quota, below = cache.quota, defaultdict[QueueUsage, _Waiting](_Waiting)
    for name, own in waiting.items():
        for queue in quota.leaf(name).path:
            below[queue].add(own.pods, own.milli_gpu)
    shares = Shares(cache).fair

    def status_of(queue: QueueUsage) -> QueueStatus:
        held, since = held_by(queue), waiting.get(queue.name, _Waiting()).since
        return QueueStatus(
            queue=queue.name,
            parent=queue.parent.name if queue.parent else None,
            is_declared=queue.is_declared,
            used=held,
            stopping=queue.terminating[GPUS] + queue.overdue[GPUS],
            nominated=queue.nominated[GPUS],
            spare=queue.spare[GPUS],
            promised=queue.promised(),
            guarantee=queue.guarantee,
            limit=queue.spec.limit,
            borrowed=max(0, held.get(GPUS, 0) - queue.guarantee.get(GPUS, 0)),
            share=int(shares.get(queue, 0)),
            recent=round(queue.recent),
            waiting_pods=below[queue].pods,
            waiting_gpu=below[queue].milli_gpu,
            waiting_since=since if since < math.inf else None,
            parent_fault=quota.tree.faults.get(queue.name),
            blockers=tuple(problems.get(queue, ())),
            beyond_limit={
                key: queue.used[key]
                for key, limit in queue.spec.limit.items()
                if queue.used[key] > limit
            },
            out_of_service=quota.capacity.get(GPUS, 0) - quota.usable.get(GPUS, 0),
        )

    return {
        queue.name: status_of(queue)
        for queue in quota
        if queue.is_declared
        or (not queue.parent and (queue.allocated().get(GPUS) or below[queue].pods))
    }
