"""What would keep a pod waiting even if every node were empty."""

from collections.abc import Sequence

from gpuyard.diagnose.causes.constraints import KUBERNETES_TAINT, way_to_tolerate
from gpuyard.diagnose.causes.nodes import expected_devices, has_gpus, is_being_removed
from gpuyard.diagnose.findings import Cause
from gpuyard.diagnose.simulator import Simulator
from gpuyard.model.nodes import Effect, Node, Taint
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CPU, GPU, MEMORY, describe
from gpuyard.model.units import counted, some


def never_fits(simulator: Simulator, pod: Pod) -> Cause | None:
    """Return why the pod would not fit even if all other work ended, or None."""
    if not pod.requirements.request.wants_gpu:
        return None
    if not (with_gpus := list(filter(has_gpus, simulator.nodes.values()))):
        fix = "Add a GPU node, and install the GPU Operator or the device plugin."
        return Cause("NoGpuNodes", "No node shows any sign of a GPU.", fix, (), "")
    matches = set(simulator.status.nodes_matching(pod.constraints.nodes))
    if not (selected := [each for each in with_gpus if each.name in matches]):
        return _unmatched(pod, with_gpus)
    if _needs_a_claim(pod, selected):
        message = f"It asks for {GPU}, and its nodes offer their GPUs only to DRA claims."
        fix, other = (
            "Give it a ResourceClaim.",
            f"set extendedResourceName: {GPU} on the DeviceClass.",
        )
        return Cause("WrongResourceName", message, fix, (), GPU, admin_fix=other)
    if too_big := _too_big(pod, selected, is_narrowed=len(selected) < len(with_gpus)):
        return too_big
    if all(_lasting_taint(pod, each) for each in selected) and (
        taint := _lasting_taint(pod, selected[0])
    ):
        message = f"Every GPU node that it could use has a taint that bars it, such as {taint}."
        return Cause("Tainted", message, way_to_tolerate(taint), (), taint.key)
    return None


def gang_too_big(simulator: Simulator, pods: Sequence[Pod]) -> Cause | None:
    """Return the cause for a gang whose whole GPUs its nodes lack, even if empty and healthy."""
    if len(pods) < 2 or simulator.status.has_partitions:
        return None
    ranks = [each for each in pods if each.requirements.request.gpus]
    names = {
        name
        for rank in {each.constraints: each for each in ranks}.values()
        for name in simulator.status.nodes_matching(rank.constraints.nodes)
        if not _lasting_taint(rank, simulator.nodes[name])
    }
    sizes = [_devices_when_healthy(simulator.nodes[name]).get(GPU, 0) for name in names]
    asked = [each.requirements.request.gpus for each in ranks]
    needs = [
        (sum(it >= each for it in asked), sum(it // each for it in sizes), words)
        for each in sorted(set(asked), reverse=True)
        for words in [f"pods of {counted(each, 'GPU')}{' or more' * (each < max(asked))}"]
    ]
    for count, room, words in *needs, (sum(asked), sum(sizes), "GPUs"):
        if count > room:
            message = (
                f"Its gang needs {count:,} {words} at once. Even if they were empty, the nodes "
                f"that it may use would hold {room:,}."
            )
            return Cause("GangTooBig", message, "Ask for less.", admin_fix="add nodes.")
    return None


def _needs_a_claim(pod: Pod, nodes: list[Node]) -> bool:
    request = pod.requirements.request
    has_class = any(each.is_for_resource for each in request.claims)
    are_all_dra = all(each.has_device_gpus and not each.has_plugin_gpus for each in nodes)
    return request.needs_device_plugin and are_all_dra and not has_class


def _unmatched(pod: Pod, nodes: list[Node]) -> Cause:
    selectors = [each for clause in pod.requirements.constraints.nodes for each in clause.selectors]
    required = " and ".join(map(str, pod.requirements.constraints.nodes))
    keys = sorted({each.key for selector in selectors for each in selector.requirements})
    present = some(f"{key}={it}" for key in keys for node in nodes if (it := node.label(key)))
    return Cause(
        "NoMatchingNode",
        f"It asks for {required}, and no GPU node matches.",
        "Correct its nodeSelector or node affinity.",
        [f"The GPU nodes have {present or 'no such label'}."],
        required,
        admin_fix="add such a node.",
    )


def _too_big(pod: Pod, nodes: list[Node], is_narrowed: bool) -> Cause | None:
    request = pod.requirements.request
    asked = dict(request.partitions) or {GPU: request.gpus}
    sizes = [{**each.allocatable, **_devices_when_healthy(each)} for each in nodes]
    for resource, amount in (asked | {CPU: request.cpu, MEMORY: request.memory}).items():
        most = max(each.get(resource, 0) for each in sizes)
        if amount > most:
            largest = "the largest node that it selects" if is_narrowed else "the largest GPU node"
            size = describe(resource, most) if resource in (CPU, MEMORY) else f"{most:,}"
            lower = f"Ask for at most {size} a pod, and run more pods."
            return Cause(
                "TooBigForAnyNode",
                f"It asks for {describe(resource, amount)}, and {largest} has {size}. A pod runs "
                "on one node.",
                lower if most else "",
                admin_fix="" if most else "add a node that offers it.",
                merge_key=f"{amount} {most} {resource}",
            )
    return None


def _devices_when_healthy(node: Node) -> dict[str, int]:
    expected = expected_devices(node).items()
    found = {name: max(count, node.allocatable.get(name, 0)) for name, count in expected}
    if cards := sum(each.is_card for each in node.device_gpus.by_id.values()):
        found[GPU] = max(found.get(GPU, 0), cards)
    return found


def _lasting_taint(pod: Pod, node: Node) -> Taint | None:
    """Return a taint that bars the pod. Taints that report a node's state do not last."""
    for taint in node.taints:
        lasts = not (taint.key.startswith(KUBERNETES_TAINT) or is_being_removed(node))
        bars = taint.effect is not Effect.PREFER_NO_SCHEDULE
        if lasts and bars and not pod.requirements.constraints.tolerates(taint):
            return taint
    return None
