"""Causes that lie in a queue's limit or fair share, or in a pool's size."""

import json
import math
import re
import shlex
from collections.abc import Iterator

from msgspec.structs import replace

from gpuyard.diagnose import kinds, objects
from gpuyard.diagnose.findings import Cause, Severity, quoted
from gpuyard.diagnose.simulator import Simulator
from gpuyard.kube.api.resources.gpu_pool import PoolObject, to_pool
from gpuyard.model import reasons
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS, describe_quota
from gpuyard.model.resources import PODS, USUAL_PODS, describe_gpus
from gpuyard.model.units import format_milli

_AT_MAXIMUM = re.compile(r"max (node group size|cluster)|exceed limits for", re.IGNORECASE)


def over_limit(over: reasons.Reason) -> Cause:
    if not isinstance(over, reasons.OverLimit):
        fix = "Remove gpuyard.io/preemptible: false."
        return Cause("QueueLimit", str(over), fix, admin_fix="raise its queue's guarantee.")
    needed = over.held + over.asked
    amount = str(needed) if over.key == "memory" else format_milli(needed)
    patch = json.dumps({"spec": {"userLimit" if over.user else "limit": {over.key: amount}}})
    raise_it = shlex.join(["kubectl", "patch", "gpuqueue", over.queue, "--type=merge", "-p", patch])
    admin_fix = f"raise the limit to {describe_quota(over.key, needed)}: {raise_it}"
    is_for_ever = over.asked > over.limit
    fix = "Ask for less." if is_for_ever else "Wait, or stop other work of yours."
    severity = Severity.FAULT if is_for_ever else None
    return Cause("QueueLimit", str(over), fix, (), over.queue, severity, admin_fix)


def beyond_share(simulator: Simulator, pod: Pod) -> Iterator[Cause]:
    status = simulator.status
    if not (simulator.is_ours and status.queue_tree and pod.requirements.request.wants_gpu):
        return
    queue_status = simulator.queue_status_with(pod)
    used = queue_status.used.get(GPUS, 0) if queue_status else 0
    others = status.total_gpu - used - status.free_gpu
    if queue_status and used and others > 0 and used + pod.milli_gpu > queue_status.share:
        due = used + pod.milli_gpu
        yield Cause(
            "FairShare",
            f"The GPUs are taken, and queue {queue_status.queue} has its share: it holds "
            f"{describe_gpus(used)} of {format_milli(queue_status.share)}. So it takes none from "
            "others.",
            "Stop some of the queue's work.",
            admin_fix=f"raise its guarantee to {describe_gpus(due)}.",
            merge_key=queue_status.queue,
        )


def pools_at_maximum(simulator: Simulator, given: objects.Pod, pod: Pod) -> Iterator[Cause]:
    cluster = simulator.cluster
    for name, stored in (
        cluster.snapshot.all(kinds.POOL, PoolObject).items() if simulator.is_ours else ()
    ):
        pool = to_pool(name, stored.spec, -math.inf, [])
        sizes = {it["name"]: it.get("nodes", 0) for it in stored.status.get("groups", ())}
        suited = [
            it
            for it in pool.groups
            if it.template is None or simulator.status.copies_on(_with_pod_slots(it.template), pod)
        ]
        is_open = not pool.queues or set(pool.queues) & set(
            simulator.status.pool_names_of(pod.leaf_queue)
        )
        if is_open and suited and all(sizes.get(it.name, 0) >= it.max_nodes for it in suited):
            group = suited[0]
            message = (
                f"Pool {name} would add a node, but group {group.name} is at its maxNodes of "
                f"{group.max_nodes:,}."
            )
            fix = f"Raise maxNodes: kubectl edit gpupool {shlex.quote(name)}"
            yield Cause("PoolAtMaximum", message, fix, (), name)
    told = cluster.event_messages("Pod", given.metadata, "NotTriggerScaleUp", "FailedScheduling")
    if text := next(filter(_AT_MAXIMUM.search, told), None):
        message = "The node autoscaler adds no node for it, since the pool is at its maximum."
        yield Cause("PoolAtMaximum", message, "Raise that pool's limit.", [quoted(text)], "")


def _with_pod_slots(template: Node) -> Node:
    return replace(template, allocatable={PODS: USUAL_PODS, **template.allocatable})
