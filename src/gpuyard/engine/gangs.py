"""When a gang that runs with pods missing must give its GPUs back."""

from gpuyard.engine.workloads import Workload
from gpuyard.model.actions import Evict
from gpuyard.model.units import counted

# Time for the owner to replace a lost pod, and for room to come free for it.
GRACE = 60.0


def release_time(gang: Workload) -> float | None:
    """None while nothing shows that a pod was lost: it may have finished and been deleted."""
    since, short_since = gang.running_since, gang.short_since
    assert since is not None and short_since is not None
    has_lost_a_pod = gang.last_loss is not None and gang.last_loss >= since
    if not has_lost_a_pod and any(pod.created <= since for pod in gang.waiting):
        return short_since  # It never started whole, so it has no work to lose.
    return short_since + GRACE if has_lost_a_pod or gang.waiting else None


def release(gang: Workload) -> Evict:
    assert gang.gang is not None
    message = (
        f"Gang {gang.gang.name} needs {counted(gang.gang.size, 'pod')} and runs with "
        f"{len(gang.running):,}. The rest cannot be placed, so it is stopped, to start again whole."
    )
    return Evict(tuple(gang.running), "GangRolledBack", message)
