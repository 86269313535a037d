"""What DCGM shows to slow a running pod: heat, a lack of power, or a neighbour on its card."""

from collections.abc import Iterator
from statistics import fmean

from gpuyard.diagnose import gpu_use
from gpuyard.diagnose.cluster_index import ClusterIndex, gpu_containers
from gpuyard.diagnose.findings import Cause
from gpuyard.diagnose.gpu_use import BUSY, SATURATED, Gpu
from gpuyard.diagnose.objects import Pod
from gpuyard.model.units import some
from gpuyard.signals import dcgm

_HOT, _TOO_HOT, _SLOWED = 80, 87, 0.8
# NVML's reasons for holding the clock down.
_POWER_CAP, _THERMAL, _POWER_BRAKE = 0x4, 0x20 | 0x40, 0x80
_BOOST_MHZ = {"A100": 1410, "H100": 1755, "H200": 1755, "V100": 1380}


def causes_of_slowness(cluster: ClusterIndex, pod: Pod) -> Iterator[Cause]:
    if pod.status.phase != "Running":
        return
    gpus = cluster.gpus_of(pod)
    on_node = cluster.gpus_on(pod.spec.node_name)
    for gpu in gpus or (on_node if len(on_node) == 1 and gpu_containers(pod) else []):
        if throttling := _throttling(cluster, gpu, pod.spec.node_name):
            yield throttling
            break
    yield from _noisy_neighbour(cluster, pod, gpus or on_node)


def _usual_clock(cluster: ClusterIndex, gpu: Gpu, node: str) -> float:
    """Return the model's usual MHz under load. A nearly idle GPU boosts far above that."""
    peers = (each for each in cluster.gpus_on(node) if each.model == gpu.model)
    clocks = [it.values.get(gpu_use.CLOCK, 0) for it in peers if (it.activity or 0) >= SATURATED]
    return max(
        [*clocks, *(mhz for name, mhz in _BOOST_MHZ.items() if name in gpu.model)], default=0
    )


def _throttling(cluster: ClusterIndex, gpu: Gpu, node: str) -> Cause | None:
    """Return why a GPU is throttled. Being at its power limit counts only if its clock fell."""
    values = gpu.values
    reasons = int(max(values.get(each, 0) for each in gpu_use.THROTTLE_REASONS))
    clock, heat = values.get(gpu_use.CLOCK), values.get(gpu_use.TEMPERATURE, 0)
    usual = _usual_clock(cluster, gpu, node)
    is_busy = (gpu.activity or 0) >= BUSY
    is_slowed = is_busy and clock is not None and clock < _SLOWED * usual
    power, limit = values.get(gpu_use.POWER), values.get(gpu_use.POWER_LIMIT)
    against = f", against {usual:,.0f}" if is_slowed else ""
    seen = [
        f"Its clock is {clock:,.0f} MHz{against}." if clock else "",
        f"It is at {heat:.0f} °C." if heat else "",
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


def _noisy_neighbour(cluster: ClusterIndex, pod: Pod, gpus: list[Gpu]) -> Iterator[Cause]:
    neighbours, is_certain = cluster.neighbours_of(pod)
    activities = [each.activity or 0.0 for each in gpus]
    use = {key: it.get(dcgm.DUTY_CYCLE, 0.0) for gpu in gpus for key, it in gpu.holders.items()}
    own = use.get(pod.metadata.key, 0.0)
    is_told_apart = len(set(use.values())) > 1
    if is_told_apart:
        neighbours = [each for each in neighbours if use.get(each.metadata.key, 0) > own]
    load = sum(use.values()) / 100 if is_told_apart else fmean(activities or [0.0])
    if neighbours and load >= SATURATED:
        neighbours.sort(key=lambda each: -use.get(each.metadata.key, 0))
        names = some(each.metadata.key for each in neighbours)
        yield Cause(
            "NoisyNeighbour",
            f"It takes turns on a saturated card with {'' if is_certain else 'some of '}{names}.",
            "Give it a MIG partition or a whole GPU.",
            [f"DCGM shows the card {min(load, 1):.0%} busy over {cluster.snapshot.sampled_over}."],
            pod.spec.node_name,
        )
