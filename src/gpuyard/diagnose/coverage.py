"""What a diagnosis looked at, and what it could not."""

from collections.abc import Iterator

from gpuyard.diagnose import kinds
from gpuyard.diagnose.cluster_index import ClusterIndex
from gpuyard.diagnose.objects import Pod
from gpuyard.model.units import counted


def checked(cluster: ClusterIndex, pods: list[Pod]) -> Iterator[str]:
    """Yield a phrase for each thing that was checked of these pods."""
    if not pods:
        yield "its Events, and its namespace's quotas, limits and classes. It has no pods"
    if any(each.is_waiting for each in pods):
        fit = f"its fit on {counted(len(cluster.nodes), 'node')}, and its gang and queue"
        yield fit if cluster.nodes else "its scheduler's reason, and its gang"
    if bound := [each for each in pods if each.spec.node_name]:
        phases = ", ".join(sorted({each.status.phase for each in bound}))
        endings = {it.failure.exit_code for each in bound for it in each.statuses if it.failure}
        exits = f", with exit code {', '.join(map(str, sorted(endings)))}" if endings else ""
        yield f"the status and Events of {counted(len(bound), 'pod')} ({phases}{exits})"
        yield "its probes, volumes and nodes"
        if any(cluster.log_of(each) for each in bound):
            yield "its logs, for CUDA, memory and NCCL"
        if any(map(cluster.gpus_of, bound)):
            yield "the use, heat and clocks of its GPUs"


def unread(cluster: ClusterIndex, pods: list[Pod]) -> Iterator[str]:
    """Yield a phrase for each source that was missing or could not be read."""
    snapshot = cluster.snapshot
    yield from snapshot.unread
    told = " ".join(snapshot.unread)
    lacking = [str(it) for it in (kinds.POD, kinds.NODE, kinds.EVENT) if not snapshot.has(it)]
    bound = [each for each in pods if each.spec.node_name]
    if any(it.has_failed for it in bound) and not snapshot.logs:
        lacking.append("logs")
    if pods and not snapshot.samples:
        lacking.append("DCGM's metrics")
    if lacking := [each for each in lacking if each not in told]:
        yield f"{', '.join(lacking)} (none found)"
