"""How each queue stands, for its status and for people."""

from collections import Counter

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.plugins.fair_share import Shares
from gpuyard.engine.status.blockers import blockers
from gpuyard.model.queues import GPUS, model_key
from gpuyard.model.statuses import QueueStatus


def queue_statuses(cycle: Cycle, with_blockers: bool = True) -> dict[str, QueueStatus]:
    """Return each parent before its children. A namespace shows if it has or wants GPUs."""
    quota, (pods, gpus) = cycle.cache.quota, _waiting(cycle.cache)
    shares, problems = Shares(cycle.cache).fair, blockers(cycle) if with_blockers else {}
    return {
        queue.name: QueueStatus(
            queue=queue.name,
            parent=queue.parent.name if queue.parent else None,
            is_declared=queue.is_declared,
            used={key: n for key, n in queue.allocated().items() if n and key != model_key(None)},
            promised=queue.promised(),
            guarantee=queue.guarantee,
            limit=queue.spec.limit,
            borrowed=queue.borrowed,
            share=int(shares.get(queue, 0)),
            recent=round(queue.recent),
            waiting_pods=pods[queue],
            waiting_gpu=gpus[queue],
            parent_fault=quota.tree.faults.get(queue.name),
            blockers=tuple(problems.get(queue, ())),
            beyond_limit={
                key: queue.used[key]
                for key, limit in queue.spec.limit.items()
                if queue.used[key] > limit
            },
            out_of_service=quota.capacity.get(GPUS, 0) - quota.usable.get(GPUS, 0),
        )
        for queue in quota
        if queue.is_declared or (not queue.parent and (queue.allocated().get(GPUS) or pods[queue]))
    }


def _waiting(cache: Cache) -> tuple[Counter[QueueUsage], Counter[QueueUsage]]:
    """Return the number and the milli-GPU of each queue's waiting pods and missing replicas."""
    pods, gpus = Counter[QueueUsage](), Counter[QueueUsage]()

    def add(name: str, count: int, milli_gpu: int) -> None:
        for queue in cache.quota.leaf(name).path:
            pods[queue] += count
            gpus[queue] += milli_gpu

    for workload in cache.workloads.waiting.values():
        add(workload.queue, len(workload.waiting), sum(pod.milli_gpu for pod in workload.waiting))
    for service in cache.services.by_key.values():
        if service.backlog and service.target:
            template = [cache.pods.resolved(pod) for pod in service.target.template]
            milli_gpu = sum(pod.milli_gpu for pod in template)
            add(
                template[0].leaf_queue, service.backlog * len(template), service.backlog * milli_gpu
            )
    return pods, gpus
