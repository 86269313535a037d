"""What DCGM shows of a running pod: GPUs that it barely uses, or that slow it down."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from statistics import fmean

from gpuyard.diagnose import gpu_use, kinds
from gpuyard.diagnose.case import Case, gpu_containers
from gpuyard.diagnose.findings import Cause, some
from gpuyard.diagnose.gpu_use import Gpu
from gpuyard.diagnose.objects import Pod, PodMetrics
from gpuyard.kube import cards
from gpuyard.kube.amounts import read_amounts
from gpuyard.model import mig
from gpuyard.model.resources import CARD, CPU, MIG
from gpuyard.model.units import counted, format_duration, format_milli
from gpuyard.signals import dcgm

_TIME_TO_WARM_UP = 1800.0
_IDLE, _BUSY, _SATURATED = 0.02, 0.5, 0.85
_HEADROOM = 1.2
_FEW_CORES_A_GPU, _CORES_A_GPU = 2, 8
_SCALED = "Deployment", "StatefulSet", "ReplicaSet"
_TIMEOUT = "A GpuQueue's idleTimeout stops such pods."
_NOTEBOOK = re.compile(r"jupyter|notebook|code-server|vscode|rstudio", re.IGNORECASE)
_HOT, _TOO_HOT, _SLOWED = 80, 87, 0.8
# NVML's reasons for holding the clock down.
_POWER_CAP, _THERMAL, _POWER_BRAKE = 0x4, 0x20 | 0x40, 0x80
_BOOST_MHZ = {"A100": 1410, "H100": 1755, "H200": 1755, "V100": 1380}


def is_idle(case: Case, pod: Pod) -> bool:
    return (activity := _activity(case, pod)) is not None and activity < _IDLE


def causes_of_low_use(case: Case, pod: Pod, is_asked: bool) -> Iterator[Cause]:
    """A team's total is left out of one pod's answer, for which few exporters are read."""
    if (activity := _activity(case, pod)) is None or activity >= _BUSY:
        return
    gpus, team = case.gpus_of(pod), case.team_of(pod)
    used = [each.memory_used for each in gpus if each.memory_used is not None]
    memory = f", with {max(used):,} MiB in use" if used else ""
    seen = f"DCGM shows {activity:.0%} use over {case.snapshot.sampled_over}{memory}."
    profile = _slice_for(case, pod, activity)
    smaller = f"A MIG slice {profile} would hold it: ask for {MIG}{profile}: 1." if profile else ""
    if activity < _IDLE:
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


def causes_of_slowness(case: Case, pod: Pod) -> Iterator[Cause]:
    if pod.status.phase != "Running":
        return
    gpus = case.gpus_of(pod)
    on_node = case.gpus_on(pod.spec.node_name)
    for gpu in gpus or (on_node if len(on_node) == 1 and gpu_containers(pod) else []):
        if throttling := _throttling(case, gpu, pod.spec.node_name):
            yield throttling
            break
    yield from _noisy_neighbour(case, pod, gpus or on_node)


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


def _usual_clock(case: Case, gpu: Gpu, node: str) -> float:
    """Under load. A GPU with little to do boosts far above what a busy one can hold."""
    peers = (each for each in case.gpus_on(node) if each.model == gpu.model)
    clocks = [it.values.get(gpu_use.CLOCK, 0) for it in peers if (it.activity or 0) >= _SATURATED]
    return max(
        [*clocks, *(mhz for name, mhz in _BOOST_MHZ.items() if name in gpu.model)], default=0
    )


def _throttling(case: Case, gpu: Gpu, node: str) -> Cause | None:
    """A busy GPU at its power limit is usual. It is throttled only once its clock has dropped."""
    values = gpu.values
    reasons = int(max(values.get(each, 0) for each in gpu_use.THROTTLE_REASONS))
    clock, heat = values.get(gpu_use.CLOCK), values.get(gpu_use.TEMPERATURE, 0)
    usual = _usual_clock(case, gpu, node)
    is_busy = (gpu.activity or 0) >= _BUSY
    is_slowed = is_busy and clock is not None and clock < _SLOWED * usual
    power, limit = values.get(gpu_use.POWER), values.get(gpu_use.POWER_LIMIT)
    seen = [
        f"Its clock is {clock:,.0f} MHz{f', against {usual:,.0f}' * is_slowed}." if clock else "",
        f"It is at {heat:.0f} °C." * bool(heat),
        f"It draws {power:,.0f} W{f' of {limit:,.0f}' if limit else ''}." if power else "",
    ]
    is_hot = heat >= _HOT or values.get(gpu_use.THERMAL_TIME, 0) > values.get(gpu_use.POWER_TIME, 0)
    if reasons & _THERMAL or (is_busy and heat >= _TOO_HOT) or (is_slowed and is_hot):
        fix = f"Move the work off {node}, and have its cooling checked."
        return Cause(
            "ThermalThrottling", f"{gpu.name} on {node} is slowed by heat.", fix, seen, node
        )
    is_capped = (
        reasons & _POWER_CAP
        or values.get(gpu_use.POWER_TIME)
        or (power and power >= 0.95 * (limit or power))
    )
    if reasons & _POWER_BRAKE or (is_slowed and is_capped):
        fix = (
            f"Compare its power limit with the default (nvidia-smi -q -d POWER on {node}), and "
            "check the supply."
        )
        return Cause(
            "PowerThrottling",
            f"{gpu.name} on {node} is slowed, and not by heat: its power is held down.",
            fix,
            seen,
            node,
        )
    return None


def _noisy_neighbour(case: Case, pod: Pod, gpus: list[Gpu]) -> Iterator[Cause]:
    neighbours, is_certain = case.neighbours_of(pod)
    activities = [each.activity or 0.0 for each in gpus]
    use = {key: it.get(dcgm.DUTY_CYCLE, 0.0) for gpu in gpus for key, it in gpu.holders.items()}
    own = use.get(pod.metadata.key, 0.0)
    is_told_apart = len(set(use.values())) > 1
    if is_told_apart:
        neighbours = [each for each in neighbours if use.get(each.metadata.key, 0) > own]
    load = sum(use.values()) / 100 if is_told_apart else fmean(activities or [0.0])
    if neighbours and load >= _SATURATED:
        neighbours.sort(key=lambda each: -use.get(each.metadata.key, 0))
        names = some(each.metadata.key for each in neighbours)
        yield Cause(
            "NoisyNeighbour",
            f"It takes turns on a saturated card with {'' if is_certain else 'some of '}{names}.",
            "Give it a MIG slice or a whole GPU, or move the batch work off that card.",
            [f"DCGM shows the card {min(load, 1):.0%} busy over {case.snapshot.sampled_over}."],
            pod.spec.node_name,
        )
