"""What a pod could ask for instead: less of a resource, or other GPUs."""

from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from gpuyard.diagnose.causes import nodes as node_causes
from gpuyard.diagnose.findings import Cause
from gpuyard.diagnose.simulator import Change, Placed, Simulator, asking, nodes_of, ruled
from gpuyard.model.constraints import GpuFloor
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CPU, GPU, MEMORY, PODS, GpuKind, Request, describe, is_partition
from gpuyard.model.units import some


def lesser_requests(simulator: Simulator, pod: Pod) -> Iterator[Change]:
    """Yield a change that drops each resource other than GPUs, and one that adds pod slots."""
    request, status = pod.requirements.request, simulator.status

    def without(resource: str, each: Pod) -> Pod:
        asked = each.requirements.request
        if resource in (CPU, MEMORY):
            return asking(each, replace(asked, **{resource: 0}))
        return asking(
            each, replace(asked, other=tuple(it for it in asked.other if it[0] != resource))
        )

    def explain(resource: str, amount: int, placed: Placed) -> Cause:
        if resource not in status.offered_resources():
            return _absent_resource(simulator, resource)
        gpus = asking(pod, replace(request, cpu=0, memory=0, other=request.partitions))
        amounts = status.free(resource)
        node = max(status.fit(gpus).feasible or [placed[0].node], key=amounts.__getitem__)
        free = max(0, amounts[node])
        holders = sorted(
            status.pods_on(node),
            key=lambda it: -dict(it.request.amounts).get(resource, 0),
        )
        where = "The nodes with GPUs free" if request.wants_gpu else "The nodes"
        return Cause(
            "OtherResourceShort",
            f"{where} lack {resource}: it asks for {describe(resource, amount)}, and the most that "
            f"any has free is {describe(resource, free)}, on {node}.",
            f"Lower its request to {describe(resource, free)}." if free else "Wait.",
            [f"There it is held by {some(map(_key, holders))}."] if holders else [],
            resource,
            admin_fix=f"move other pods off {node}." if holders else "",
        )

    for resource, amount in request.amounts:
        if resource not in (GPU, PODS) and not is_partition(resource):
            yield Change(partial(explain, resource, amount), partial(without, resource))
    slots = status.free(PODS)
    if crowded := [it for it in simulator.nodes.values() if slots[it.name] < 1]:
        enlarged = (replace(it, allocatable={**it.allocatable, PODS: 2**20}) for it in crowded)
        yield Change(_no_pod_slot, nodes=list(enlarged))


def _no_pod_slot(placed: Placed) -> Cause:
    message = f"{nodes_of(placed)} would fit it, but runs as many pods as its kubelet allows."
    move = "move pods off it, or raise maxPods."
    return Cause("OtherResourceShort", message, "", (), PODS, admin_fix=move)


def _absent_resource(simulator: Simulator, resource: str) -> Cause:
    stem = resource.partition("/")[0].removesuffix("s")[:4]
    offered = {
        name for node in simulator.nodes.values() for name, n in node.allocatable.items() if n
    }
    near = sorted(name for name in offered if "/" in name and (stem in name or "gpu" in resource))
    fix = f"Ask for {some(near)} instead." if near else "Remove it."
    message = f"It asks for {resource}, which no node offers."
    install = "" if near else "install its device plugin."
    return Cause("WrongResourceName", message, fix, (), resource, admin_fix=install)


def other_gpus(simulator: Simulator, pod: Pod) -> Iterator[Change]:
    """Yield the changes that let the pod take older GPUs, another kind or another resource."""
    request, status = pod.requirements.request, simulator.status

    def too_old(placed: Placed) -> Cause:
        lacks = status.fit(pod).refusals.get(placed[0].node, "too old")
        message = f"There is capacity on {nodes_of(placed)}, but that is a node {lacks}."
        return Cause(
            "GpuTooOld",
            message,
            "Lower its gpuyard.io/min- keys.",
            admin_fix="upgrade those nodes.",
        )

    def other_kind(placed: Placed) -> Cause:
        has = some(map(str, simulator.nodes[placed[0].node].hardware.partitions)) or "whole"
        message = (
            f"It asks for {' or '.join(request.kinds)} GPUs, and those free on {nodes_of(placed)} "
            f"are {has}."
        )
        return Cause("WrongGpuKind", message, "If that will do, give it gpuyard.io/gpu-kind: any.")

    def renamed(name: str, placed: Placed) -> Cause:
        is_offered = any(node.allocatable.get(asked) for node in simulator.nodes.values())
        lack = "of which none is free" if is_offered else "which no node offers"
        return Cause(
            "WrongResourceName",
            f"It asks for {asked}, {lack}. The GPUs of {nodes_of(placed)} are called {name}.",
            f"Ask for {name} in its resources.",
            admin_fix="give those nodes another layout.",
            merge_key=asked,
        )

    def rename(name: str, each: Pod) -> Pod:
        own = each.requirements.request
        amounts = {key: n for key, n in (*own.amounts, (GPU, own.gpus)) if key != PODS}
        amounts[name] = amounts.pop(asked, 0)
        return asking(
            each,
            replace(Request.of(amounts), kinds=tuple(GpuKind) if name == GPU else (GpuKind.WHOLE,)),
        )

    if pod.requirements.constraints.floor != GpuFloor():
        yield Change(too_old, partial(ruled, floor=GpuFloor()))
    if request.gpus and len(request.kinds) < len(GpuKind) and status.has_partitions:
        anything = partial(replace, kinds=tuple(GpuKind), profiles=())
        yield Change(other_kind, lambda each: asking(each, anything(each.requirements.request)))
    asked = GPU if request.gpus else next((name for name, _ in request.partitions), "")
    offered = {name for node in simulator.nodes.values() for name in node_causes.devices_of(node)}
    if asked and asked not in offered:
        for name in sorted(offered):
            yield Change(partial(renamed, name), partial(rename, name))


def _key(pod: Pod) -> str:
    return f"{pod.namespace}/{pod.name}"
