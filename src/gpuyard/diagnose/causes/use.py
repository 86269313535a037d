"""GPUs that DCGM shows a running pod to use little, or not at all."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from gpuyard.diagnose import kinds
from gpuyard.diagnose.case import Case, gpu_containers
from gpuyard.diagnose.findings import Cause
from gpuyard.diagnose.gpu_use import BUSY, IDLE
from gpuyard.diagnose.objects import Pod, PodMetrics
from gpuyard.kube.hardware import cards
from gpuyard.kube.reading.amounts import read_amounts
from gpuyard.model import mig
from gpuyard.model.resources import CARD, CPU, MIG
from gpuyard.model.units import counted, format_duration, format_milli

_TIME_TO_WARM_UP = 1800.0
_HEADROOM = 1.2
_FEW_CORES_A_GPU, _CORES_A_GPU = 2, 8
_SCALED = "Deployment", "StatefulSet", "ReplicaSet"
_TIMEOUT = "A GpuQueue's idleTimeout stops such pods."
_NOTEBOOK = re.compile(r"jupyter|notebook|code-server|vscode|rstudio", re.IGNORECASE)


def is_idle(case: Case, pod: Pod) -> bool:
    return (activity := _activity(case, pod)) is not None and activity < IDLE


def causes_of_low_use(case: Case, pod: Pod, is_asked: bool) -> Iterator[Cause]:
    """A team's total is left out of one pod's answer, for which few exporters are read."""
    if (activity := _activity(case, pod)) is None or activity >= BUSY:
        return
    gpus, team = case.gpus_of(pod), case.team_of(pod)
    used = [each.memory_used for each in gpus if each.memory_used is not None]
    memory = f", with {max(used):,} MiB in use" if used else ""
    seen = f"DCGM shows {activity:.0%} use over {case.snapshot.sampled_over}{memory}."
    profile = _slice_for(case, pod, activity)
    smaller = f"A MIG slice {profile} would hold it: ask for {MIG}{profile}: 1." if profile else ""
    if activity < IDLE:
        total = len(gpus) if is_asked else _idle_gpus_by_team(case)[team]
        in_all = f"The team holds {total:,} idle GPUs in all." if total > len(gpus) else ""
        fix = f"{smaller} {_TIMEOUT} {way_to_stop(case, pod)}".strip()
        yield Cause("IdleGpus", _idleness(case, pod, team), fix, [seen, in_all], team)
    elif starving := _starving(case, pod, len(gpus)):
        message = "Its GPUs wait for its CPUs, as when a data loader cannot keep up."
        cores = max(_CORES_A_GPU * len(gpus), 2 * sum(_cpu_limits(pod)) // 1000)
        fix = f"Raise its CPU limit to {cores}, with as many loader workers."
        yield Cause("DataLoaderStarved", message, fix, [seen, starving])
    elif profile:
        message = f"{pod.metadata.key} of team {team} holds a whole GPU, and uses little of it."
        yield Cause("SliceWouldDo", message, smaller, [seen], f"{team} {profile}")


def way_to_stop(case: Case, pod: Pod) -> str:
    """To delete a replica frees nothing, and to delete its owner takes the busy ones too."""
    owner = case.top_of(pod)
    if owner.kind.name in _SCALED:
        busy = sum(it.holds_room and not is_idle(case, it) for it in case.pods_of(owner))
        return f"If that is no mere lull: kubectl scale {owner.for_kubectl} --replicas={busy}"
    return f"If its owner agrees: kubectl delete {owner.for_kubectl}"


def _idleness(case: Case, pod: Pod, team: str) -> str:
    names = " ".join([pod.metadata.name, *(each.image for each in pod.containers)])
    what, count = "notebook" if _NOTEBOOK.search(names) else "pod", len(case.gpus_of(pod))
    return (
        f"The {what} {pod.metadata.key} of team {team} has held {counted(count, 'GPU')} for "
        f"{format_duration(case.age_of(pod))}, and is not using {'it' if count == 1 else 'them'}."
    )


@lru_cache(1)
def _idle_gpus_by_team(case: Case) -> Counter[str]:
    idle = (pod for pod in case.pods.values() if case.gpus_of(pod) and is_idle(case, pod))
    return Counter(case.team_of(pod) for pod in idle for _ in case.gpus_of(pod))


def _activity(case: Case, pod: Pod) -> float | None:
    """Of its busiest GPU. What a shared card does is not known to be this pod's doing."""
    if pod.status.phase != "Running" or case.age_of(pod) < _TIME_TO_WARM_UP:
        return None
    if cards.is_holder(pod) or not gpu_containers(pod) or case.shares_a_card(pod):
        return None
    activities = [each.activity for each in case.gpus_of(pod)]
    known = [each for each in activities if each is not None]
    return max(known) if known and len(known) == len(activities) else None


def _slice_for(case: Case, pod: Pod, activity: float) -> str | None:
    """The smallest that has room for its memory and its work, if that is at most half the card."""
    gpu, *others = case.gpus_of(pod)
    node = case.nodes.get(pod.spec.node_name)
    model = mig.mig_model((node and node.gpu_model) or gpu.model.replace(" ", "-"))
    if others or gpu.is_instance or model is None or gpu.memory_used is None:
        return None
    plain = [name for name, _ in model.profiles if name.count(".") == 1]
    engines = max(int(name[0]) for name in plain)
    for name in sorted(plain, key=lambda it: (mig.share_of(it, model), it)):
        has_room = mig.least_memory_of(name) >= _HEADROOM * gpu.memory_used * mig.MIB
        if (
            has_room
            and activity <= int(name[0]) / engines
            and mig.share_of(name, model) <= CARD / 2
        ):
            return name
    return None


def _cpu_limits(pod: Pod) -> list[int]:
    return [read_amounts(each.resources.limits, [])[CPU] for each in gpu_containers(pod)]


def _starving(case: Case, pod: Pod, gpus: int) -> str | None:
    limits = _cpu_limits(pod)
    if not all(limits):
        return None
    limit = f"{format_milli(sum(limits))} CPU"
    if metrics := case.snapshot.all(kinds.POD_METRICS, PodMetrics).get(pod.metadata.key):
        used = sum(read_amounts(each.usage, [])[CPU] for each in metrics.containers)
        return (
            f"It uses {format_milli(used)} of its limit of {limit}."
            if used >= 0.9 * sum(limits)
            else None
        )
    is_batch = pod.spec.restart_policy != "Always" or not any(each.ports for each in pod.containers)
    if is_batch and sum(limits) <= _FEW_CORES_A_GPU * gpus * 1000:
        return (
            f"Its limit is {limit} for {counted(gpus, 'GPU')}. Its use of them could not be read."
        )
    return None
