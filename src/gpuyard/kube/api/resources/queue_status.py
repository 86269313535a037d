"""The status of a GpuQueue, from the engine's queue status."""

from collections.abc import Iterator
from typing import Any

from gpuyard.kube.api.resources.gpu_queue import QueueObject, to_queue
from gpuyard.kube.api.resources.statuses import Failure, Status, conditions
from gpuyard.kube.api.specs import Fault, in_words
from gpuyard.model.queues import GPUS, describe_quota, is_gpu_key
from gpuyard.model.resources import CARD, CPU, MEMORY, describe_gpus
from gpuyard.model.statuses import QueueStatus
from gpuyard.model.units import format_bytes, format_milli

_CONDITIONS = "Ready", "GuaranteeBacked", "Reclaimable", "WithinLimit"


def status_of(queue: QueueObject, status: QueueStatus) -> Status:
    """Return the status to write."""
    return {
        "observedGeneration": queue.metadata.generation,
        **figures(status),
        "conditions": conditions(_CONDITIONS, list(problems(queue, status)), queue.status),
    }


def figures(status: QueueStatus) -> dict[str, Any]:
    """Return the figures that both the resource's status and `gpuyard status` show."""
    return {
        "inUse": gpus(status.used.get(GPUS, 0)),
        "nominated": gpus(status.nominated),
        "spare": gpus(status.spare),
        "guaranteed": gpus(status.guarantee.get(GPUS, 0)),
        "borrowed": gpus(status.borrowed),
        "fairShare": gpus(round(status.share, -1)),
        "waiting": status.waiting_pods,
        "waitingGpus": gpus(status.waiting_gpu),
        "used": {key: _quantity(key, amount) for key, amount in sorted(status.used.items())},
    }


def _quantity(key: str, amount: int) -> str:
    if key == MEMORY:
        return format_bytes(amount)
    return format_milli(amount) if key == CPU or is_gpu_key(key) else str(amount)


def gpus(milli_gpu: int) -> int | float:
    """Convert milli-GPU to GPUs, as an integer if it is a whole number."""
    return milli_gpu / CARD if milli_gpu % CARD else milli_gpu // CARD


def problems(queue: QueueObject, status: QueueStatus) -> Iterator[Failure]:
    """Yield each condition of the queue that is false."""
    faults: list[Fault] = []
    to_queue(queue.metadata.name, queue.spec, faults)
    if status.parent_fault:
        yield "Ready", "BadParent", f"{status.parent_fault}, so it is a top-level queue."
    if faults:
        yield "Ready", "BadField", f"{in_words(faults)} The rest of the queue applies."
    if shrunk := [
        f"{describe_quota(key, status.guarantee.get(key, 0))} of {describe_quota(key, amount)}"
        for key, amount in sorted(status.promised.items())
        if status.guarantee.get(key, 0) < amount
    ]:
        backer = f"queue {status.parent}" if status.parent else "the cluster"
        message = f"Guarantees add up to more than {backer} has, so it gets {', '.join(shrunk)}."
        if status.out_of_service:
            lost = describe_gpus(status.out_of_service)
            message += f" Cordoned, faulty, reserved or not Ready nodes, with {lost}, do not count."
        yield "GuaranteeBacked", "Oversubscribed", message
    for blocker in status.blockers:
        yield "Reclaimable", blocker.reason, blocker.message
    for key, amount in sorted(status.beyond_limit.items()):
        held, limit = describe_quota(key, amount), describe_quota(key, status.limit[key])
        message = (
            f"It holds {held}, and its limit is {limit}. A pod was resized or bound by somebody "
            "else, or the limit was lowered. No more of that is started meanwhile."
        )
        yield "WithinLimit", "LimitExceeded", message
