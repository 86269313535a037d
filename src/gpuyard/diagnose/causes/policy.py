"""When a queue or a pool is what keeps a pod waiting."""

import json
import math
import re
import shlex
from collections.abc import Iterator

from msgspec.structs import replace

from gpuyard.diagnose import kinds, objects
from gpuyard.diagnose.bench import Bench
from gpuyard.diagnose.findings import Cause, Severity, quoted
from gpuyard.engine.pools.shapes import copies_on
from gpuyard.engine.sharing.standings import standings
from gpuyard.kube.resources.gpu_pool import PoolObject, to_pool
from gpuyard.model import reasons
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS, describe_quota
from gpuyard.model.resources import PODS, USUAL_PODS, describe_gpus
from gpuyard.model.units import format_milli

_AT_MAXIMUM = re.compile(r"max (node group size|cluster)|exceed limits for", re.IGNORECASE)


def over_limit(over: reasons.Reason) -> Cause:
    if not isinstance(over, reasons.OverLimit):
        fix = "Remove gpuyard.io/preemptible: false, or raise its queue's guarantee."
        return Cause("QueueLimit", str(over), fix)
    needed = over.held + over.asked
    amount = str(needed) if over.key == "memory" else format_milli(needed)
    patch = json.dumps({"spec": {"limit": {over.key: amount}}})
    raise_it = shlex.join(["kubectl", "patch", "gpuqueue", over.queue, "--type=merge", "-p", patch])
    fix = f"It starts if the limit is {describe_quota(over.key, needed)}: {raise_it}"
    is_for_ever = over.asked > over.limit
    return Cause(
        "QueueLimit", str(over), fix, (), over.queue, Severity.FAULT if is_for_ever else None
    )


def beyond_share(bench: Bench, pod: Pod) -> Iterator[Cause]:
    cluster = bench.cluster
    if not (bench.is_ours and cluster.room.accounts.tree and pod.shape.request.wants_gpu):
        return
    cluster.put_pod(pod, bench.case.now)
    cluster.catch_up()
    standing = standings(cluster).get(pod.account)
    cluster.remove_pod(pod.uid, bench.case.now)
    used = standing.used.get(GPUS, 0) if standing else 0
    others = cluster.room.accounts.capacity.get(GPUS, 0) - used - cluster.room.fleet.free_gpu
    if standing and used and others > 0 and used + pod.milli_gpu > standing.share:
        due = used + pod.milli_gpu
        yield Cause(
            "FairShare",
            f"The GPUs are taken, and queue {standing.queue} has its share: it holds "
            f"{describe_gpus(used)} of {format_milli(standing.share)}. So it takes none from "
            "others.",
            f"Stop some of the queue's work, or raise its guarantee to {describe_gpus(due)}.",
            likeness=standing.queue,
        )


def pools_at_maximum(bench: Bench, given: objects.Pod, pod: Pod) -> Iterator[Cause]:
    case = bench.case
    for name, stored in case.snapshot.all(kinds.POOL, PoolObject).items() if bench.is_ours else ():
        pool = to_pool(name, stored.spec, -math.inf, [])
        sizes = {it["name"]: it.get("nodes", 0) for it in stored.status.get("groups", ())}
        suited = [it for it in pool.groups if it.shape is None or copies_on(_roomy(it.shape), pod)]
        is_open = not pool.queues or set(pool.queues) & set(bench.cluster.room.lineage(pod.account))
        if is_open and suited and all(sizes.get(it.name, 0) >= it.max_nodes for it in suited):
            group = suited[0]
            message = (
                f"Pool {name} would add a node, but group {group.name} is at its maxNodes of "
                f"{group.max_nodes:,}."
            )
            fix = f"Raise maxNodes: kubectl edit gpupool {shlex.quote(name)}"
            yield Cause("PoolAtMaximum", message, fix, (), name)
    told = case.told_to("Pod", given.metadata, "NotTriggerScaleUp", "FailedScheduling")
    if text := next(filter(_AT_MAXIMUM.search, told), None):
        message = "The node autoscaler adds no node for it, since the pool is at its maximum."
        yield Cause("PoolAtMaximum", message, "Raise that pool's limit.", [quoted(text)], "")


def _roomy(shape: Node) -> Node:
    return replace(shape, allocatable={PODS: USUAL_PODS, **shape.allocatable})
