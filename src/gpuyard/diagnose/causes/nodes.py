"""What keeps a node from offering its GPUs: the GPU Operator's parts, its layout, its health."""

import shlex
from collections.abc import Iterator
from functools import lru_cache

from gpuyard.diagnose.case import Case
from gpuyard.diagnose.findings import Cause, Severity, quoted
from gpuyard.diagnose.objects import Pod
from gpuyard.model.gpus import COUNT, GPU_MODEL, number
from gpuyard.model.health import Harm, xid_fault
from gpuyard.model.layouts import MIG_CONFIG
from gpuyard.model.nodes import Node
from gpuyard.model.resources import GPU, NVIDIA, describe, is_slice
from gpuyard.model.units import counted
from gpuyard.signals import dcgm

PLUGIN, EXPORTER = "device-plugin", "dcgm-exporter"
# By the label that deploys each, with words of its pods' names. Each needs those before it.
_PARTS = {
    "driver": ("nvidia-driver",),
    "container-toolkit": ("nvidia-container-toolkit",),
    "operator-validator": ("nvidia-operator-validator",),
    PLUGIN: ("nvidia-device-plugin", "nvidia-gpu-device-plugin"),
    "gpu-feature-discovery": ("gpu-feature-discovery",),
    "mig-manager": ("nvidia-mig-manager",),
    EXPORTER: ("dcgm-exporter",),
}
_NEEDED_BY_PLUGIN = list(_PARTS)[:4]
_SIGNS_OF_GPUS = (
    GPU_MODEL,
    f"{NVIDIA}gpu.present",
    "feature.node.kubernetes.io/pci-10de.present",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-count",
    "k8s.amazonaws.com/accelerator",
)
# A new node takes this long to build its driver.
_TIME_TO_START = 900.0


def has_gpus(node: Node) -> bool:
    is_labelled = any(node.labels.get(key, "false") != "false" for key in _SIGNS_OF_GPUS)
    return is_labelled or bool(node.capacity or devices_of(node))


def devices_of(node: Node) -> dict[str, int]:
    return {
        name: n for name, n in node.allocatable.items() if n and (name == GPU or is_slice(name))
    }


def part_of(pod: Pod) -> str | None:
    name = f"{pod.metadata.name} {pod.metadata.labels.get('app', '')}"
    if "validator" in name and "operator-validator" not in name:
        return None  # The validator's own test pods.
    return next((part for part, words in _PARTS.items() if any(it in name for it in words)), None)


def outage_of(case: Case, node: Node) -> Cause | None:
    """Why it offers fewer GPUs than it has."""
    if not has_gpus(node):
        return None
    return _layout_trouble(node) or _plugin_outage(case, node) or _lost_devices(case, node)


def troubles_of(case: Case, node: Node) -> Iterator[Cause]:
    if not has_gpus(node):
        return
    created = case.node_objects[node.name].metadata.creation_timestamp
    is_new = created is not None and 0 <= case.now - created.timestamp() < _TIME_TO_START
    if outage := outage_of(case, node):
        if not (is_new and outage.code == "DevicePluginDown" and not _crashing(case, node)):
            yield outage
    else:
        yield from faults_of(case, node)
    if not (outage and outage.code != "DevicesUnhealthy") and not is_new:
        yield from _parts_down(case, node)


def faults_of(case: Case, node: Node) -> Iterator[Cause]:
    reported = [each.message for each in node.faults if each.harm >= Harm.DOUBTFUL]
    reported += [f"gpuyard has set it aside: {node.quarantine.why}"] if node.quarantine else []
    fix = (
        f"Drain it ({_drain(node)}), then reset the GPU or reboot. If it recurs, have it repaired."
    )
    if reported:
        message = f"A GPU of {node.name} is faulty: {reported[0]}."
        yield Cause("GpuFault", message, fix, [*reported[1:], *_xids(case, node)], node.name)
    elif xids := _xids(case, node):
        message = f"On {node.name}, {xids[0]}. The gauge keeps its last code, so this may be old."
        look = f"Find its time in the node's kernel log. If no reset has followed: {fix}"
        yield Cause("GpuFault", message, look, xids[1:], node.name, Severity.WARNING)


def _layout_trouble(node: Node) -> Cause | None:
    state, wanted = node.labels.get(f"{MIG_CONFIG}.state"), node.labels.get(MIG_CONFIG, "another")
    evidence = [f"{MIG_CONFIG}={wanted}, and its state is {state}."] if state else []
    if state == "failed" or node.labels.get(GPU_MODEL, "").endswith("-MIG-INVALID"):
        fix = (
            "Read the MIG manager's log there. It tries again only when the label changes: "
            f"kubectl label node {shlex.quote(node.name)} {MIG_CONFIG}=all-disabled --overwrite"
        )
        message = f"The MIG layout {wanted} could not be applied on {node.name}."
        return Cause("LayoutFailed", message, fix, evidence, wanted)
    is_paused = node.labels.get(f"{NVIDIA}gpu.deploy.{PLUGIN}", "").endswith(
        "paused-for-mig-change"
    )
    if state in ("pending", "rebooting") or is_paused or node.is_reshaping:
        return Cause(
            "LayoutChanging",
            f"The GPUs of {node.name} are being given a new layout, and are not on offer "
            "meanwhile.",
            "Wait a few minutes. If it has been over ten, restart that node's MIG manager pod.",
            evidence,
            "",
        )
    return None


def _plugin_outage(case: Case, node: Node) -> Cause | None:
    if devices_of(node) or not node.is_ready:
        return None
    parts = {part_of(pod): pod for pod in case.residents[node.name]}
    broken = next((it for it in _NEEDED_BY_PLUGIN if it in parts and _ailment(parts[it])), None)
    if not broken and PLUGIN in parts and any(node.capacity.values()):
        return None  # It runs, and calls every device unhealthy.
    cards = number(node.labels, COUNT)
    lacks = f"{node.name} has {counted(cards, 'GPU') if cards else 'GPUs'} and offers none"
    if broken:
        pod = parts[broken]
        behind = "" if broken == PLUGIN else ", and the device plugin waits for that"
        message = f"{lacks}: its {broken} pod is not running{behind}."
        return Cause("DevicePluginDown", message, _read_log(pod), _seen(case, pod), broken)
    if PLUGIN in parts:
        message = f"{lacks}: its device plugin runs, and has registered no device."
        seen = _seen(case, parts[PLUGIN])
        return Cause("DevicePluginDown", message, _read_log(parts[PLUGIN]), seen, "idle")
    taints = ", ".join(map(str, node.taints))
    return Cause(
        "DevicePluginDown",
        f"{lacks}: no device plugin pod was found there.",
        "Install the device plugin, or let its DaemonSet select this node and tolerate its taints.",
        [f"The node has the taints {taints}." * bool(taints)],
        "absent",
    )


def _lost_devices(case: Case, node: Node) -> Cause | None:
    expected = expected_devices(node)
    lacks = [
        f"{node.allocatable.get(name, 0):,} of its {describe(name, count)}"
        for name, count in expected.items()
        if node.allocatable.get(name, 0) < count
    ]
    if not lacks or not node.is_ready:
        return None
    return Cause(
        "DevicesUnhealthy",
        f"{node.name} offers {' and '.join(lacks)}: the rest are unhealthy or gone.",
        f"Drain it ({_drain(node)}) and reset the GPU or reboot. The device plugin offers a GPU "
        "again only once it is restarted.",
        [*(f"{it.message[0].upper()}{it.message[1:]}." for it in node.faults), *_xids(case, node)],
        node.name,
    )


def expected_devices(node: Node) -> dict[str, int]:
    """A GPU that has fallen off the bus is gone from the capacity too, once the plugin restarts."""
    expected = {name: count for name, count in node.capacity.items() if count}
    if not any(map(is_slice, expected)) and not any(map(is_slice, devices_of(node))):
        expected[GPU] = max(expected.get(GPU, 0), number(node.labels, COUNT) or 0)
    return expected


def _parts_down(case: Case, node: Node) -> Iterator[Cause]:
    here = {part: pod for pod in case.residents[node.name] if (part := part_of(pod))}
    for part in _PARTS:
        if (pod := here.get(part)) and _ailment(pod):
            message = f"The {part} pod on {node.name} is not running."
            yield Cause("OperatorPartDown", message, _read_log(pod), _seen(case, pod), part)
            return  # The others wait for it.
        is_due = node.labels.get(f"{NVIDIA}gpu.deploy.{part}") == "true"
        if is_due and not pod and part in _parts_in_use(case):
            message = f"{node.name} should run the GPU Operator's {part}, and has no such pod."
            fix = "See why its DaemonSet made none: the node's taints are the usual cause."
            yield Cause("OperatorPartDown", message, fix, (), f"no {part}")


@lru_cache(1)
def _parts_in_use(case: Case) -> set[str | None]:
    """The operator labels a node for every part, even one that is switched off."""
    return set(map(part_of, case.pods.values()))


def _crashing(case: Case, node: Node) -> bool:
    parts = (pod for pod in case.residents[node.name] if part_of(pod))
    return any(status.failure for pod in parts for status in pod.statuses)


def _ailment(pod: Pod) -> str | None:
    waiting = (each.state.waiting for each in pod.statuses if each.state.waiting)
    reasons = sorted((each.reason for each in waiting), key=lambda it: it == "PodInitializing")
    ready = pod.condition("Ready")
    if reasons or pod.status.phase != "Running":
        return reasons[0] if reasons else pod.status.phase
    return "not ready" if ready and ready.status == "False" else None


def _seen(case: Case, pod: Pod) -> list[str]:
    restarts = sum(each.restart_count for each in pod.statuses)
    after = f", after {counted(restarts, 'restart')}" * bool(restarts)
    last = case.log_of(pod).strip().rpartition("\n")[2]
    state = f"Pod {pod.metadata.key} is {_ailment(pod) or 'running'}{after}."
    return [state, f"Its log ends: {quoted(last)}" * bool(last)]


def _xids(case: Case, node: Node) -> list[str]:
    last = ((int(it.values.get(dcgm.LAST_XID, 0)), it) for it in case.gpus_on(node.name))
    faults = [xid_fault(64 if it.values.get(dcgm.REMAP_FAILURE) else n, it.name) for n, it in last]
    return list(dict.fromkeys(each.message for each in faults if each.harm))


def _read_log(pod: Pod) -> str:
    where = shlex.join(["-n", pod.metadata.namespace, pod.metadata.name])
    return f"Mend what its log shows: kubectl logs {where} --all-containers"


def _drain(node: Node) -> str:
    return f"kubectl drain {shlex.quote(node.name)} --ignore-daemonsets"
