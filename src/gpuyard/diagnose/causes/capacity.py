"""Why a pod does not fit: the smallest change after which the engine would place it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from gpuyard.diagnose.causes import nodes as node_causes
from gpuyard.diagnose.causes.constraints import (
    more_tolerations,
    other_nodes,
    relaxed_peer_constraints,
    without_volumes,
)
from gpuyard.diagnose.causes.requests import lesser_requests, other_gpus
from gpuyard.diagnose.causes.use import is_idle, way_to_stop
from gpuyard.diagnose.findings import Cause
from gpuyard.diagnose.simulator import Change, Placed, Simulator, nodes_of
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD, GPU, PART, GpuKind, describe_gpus
from gpuyard.model.units import counted, some

_CAUSES_GIVEN = 3


def smallest_changes(simulator: Simulator, pods: Sequence[Pod]) -> list[Cause]:
    """Return a cause for each change that is enough alone, or else for a minimal set."""
    changes = list(_changes(simulator, pods))
    if not (placed := simulator.assignments(pods, changes)):
        alone = ((each, simulator.assignments(pods, [each])) for each in changes if each.nodes)
        return [change.cause(assignments) for change, assignments in alone if assignments][
            :_CAUSES_GIVEN
        ]
    if found := [
        it.cause(assignments)
        for it in changes
        if (assignments := simulator.assignments(pods, [it]))
    ]:
        return found[:_CAUSES_GIVEN]
    for change in changes[::-1]:
        if fewer := simulator.assignments(
            pods, rest := [each for each in changes if each is not change]
        ):
            changes, placed = rest, fewer
    together = f"It starts only if all {len(changes)} of these findings are fixed."
    causes = (change.cause(placed) for change in changes)
    return [replace(cause, evidence=[*cause.evidence, together]) for cause in causes]


def _changes(simulator: Simulator, pods: Sequence[Pod]) -> Iterator[Change]:
    """Yield the changes to try. Repairs come before changes to the pod."""
    lead = max(pods, key=lambda pod: (pod.requirements.request.wants_gpu, pod.milli_gpu))
    if lead.requirements.request.wants_gpu:
        yield from _repairs(simulator, lead)
    yield from lesser_requests(simulator, lead)
    yield from without_volumes(simulator, lead)
    yield from more_tolerations(simulator, lead)
    yield from other_nodes(simulator, lead)
    yield from other_gpus(simulator, lead)
    yield from relaxed_peer_constraints(lead)
    yield from _without_idle_pods(simulator, lead)


def _repairs(simulator: Simulator, pod: Pod) -> Iterator[Change]:
    cluster, request = simulator.cluster, pod.requirements.request
    asked = dict(request.partitions) or {GPU: max(request.gpus, 1)}
    broken: dict[tuple[str, str | None], dict[str, tuple[Cause, Node]]] = defaultdict(dict)
    for node in simulator.nodes.values():
        cause = node_causes.outage_of(cluster, node)
        cause = cause or (next(node_causes.faults_of(cluster, node)) if node.quarantine else None)
        if cause and cause.code == "DevicePluginDown" and node_causes.is_starting(cluster, node):
            message = f"{node.name} is new, and does not offer its GPUs yet."
            cause = Cause("RoomComing", message, "Wait.", cause.evidence, "")
        if cause:
            devices = {name: n for name, n in node_causes.expected_devices(node).items() if n}
            if not devices or cause.code.startswith("Layout"):  # What it would offer is unknown.
                devices = {name: max(n, devices.get(name, 8)) for name, n in asked.items()}
            repaired = replace(node, allocatable={**node.allocatable, **devices}, faults=())
            repaired = replace(repaired, quarantine=None, repartition=None)
            broken[cause.code, None][node.name] = cause, repaired

    def explain(found: dict[str, tuple[Cause, Node]], placed: Placed) -> Cause:
        cause, _ = found[next((it.node for it in placed if it.node in found), min(found))]
        others = f"The same is true of {counted(len(found) - 1, 'other node')}."
        return replace(
            cause, evidence=[*cause.evidence, others if len(found) > 1 else "", _then(placed)]
        )

    for found in broken.values():
        yield Change(partial(explain, found), nodes=[node for _, node in found.values()])


def _without_idle_pods(simulator: Simulator, pod: Pod) -> Iterator[Change]:
    cluster = simulator.cluster
    holders = (
        cluster.pods[key] for gpu in cluster.gpus for key in gpu.holders if key in cluster.pods
    )
    idle = {
        it.metadata.uid: it
        for it in holders
        if it.metadata.uid in simulator.status.pods and is_idle(cluster, it)
    }

    def explain(placed: Placed) -> Cause:
        nodes = {each.node for each in placed}
        there = [each for each in idle.values() if each.spec.node_name in nodes] or [*idle.values()]
        stop, is_own = way_to_stop(cluster, there[0]), there[0].metadata.namespace == pod.namespace
        return Cause(
            "GpusHeldIdle",
            f"The GPUs that look idle are held by {some(it.metadata.key for it in there)}, "
            "which do no work on them. A scheduler counts requests, and not use.",
            stop if is_own else "",
            [f"DCGM shows them idle over {cluster.snapshot.sampled_over}.", _then(placed)],
            "",
            admin_fix="" if is_own else f"stop them. {stop}",
        )

    if idle and pod.requirements.request.wants_gpu:
        yield Change(explain, without=list(idle))


def _then(placed: Placed) -> str:
    return f"With that fixed, it would start on {nodes_of(placed)}."


def lack_of_gpus(simulator: Simulator, pods: Sequence[Pod]) -> Cause:
    """Return the cause for pods that nothing but more GPUs would help."""
    pod = max(pods, key=lambda each: each.milli_gpu)
    request, fit = pod.requirements.request, simulator.status.fit(pod)
    account = fit.summary.account
    if not request.wants_gpu:
        return Cause("NoRoom", f"It needs {request} on one node.", "Add a node.", [account], "")
    resource, each = next(iter(request.partitions), (GPU, request.gpus))
    names = [resource, PART] if resource == GPU and not request.takes_only_cards else [resource]
    amounts = list(map(simulator.status.free, names))
    free = {node: max(0, sum(it[node] for it in amounts)) for node in fit.eligible}
    total, copies = sum(free.values()), sum(n // max(each, 1) for n in free.values())
    asked = [dict(it.request.partitions).get(resource, it.request.gpus) for it in pods]
    if len(set(asked)) > 1:
        needs = f"Its gang needs {len(pods):,} pods with {sum(asked):,} {resource} in all"
    elif len(pods) > 1:
        needs = f"Its gang needs {len(pods):,} pods of {each:,} {resource} at once"
    else:
        needs = (
            f"It needs {request if simulator.is_ours else replace(request, kinds=(GpuKind.WHOLE,))}"
        )
    if each > 1 and total >= sum(asked) and copies < len(pods):
        nodes = counted(sum(n > 0 for n in free.values()), "node")
        message = f"{needs}. {total:,} GPUs are free, but scattered over {nodes}."
        fix, move = _ways_to_defragment(simulator, each, free)
        return Cause("GpusScattered", message, fix, [account], "", admin_fix=move)
    if total >= sum(asked) > 0:
        message = f"{needs}. Enough are free, but something else keeps it off their nodes."
        fix, mend = "Drop what rules those nodes out, if the pod asks for it.", "add nodes."
        return Cause("NoRoom", message, fix, [account], "", admin_fix=mend)
    message = f"{needs}, and the nodes that it may use have {total:,} free."
    if not (holders := _holders(simulator, fit.eligible)):
        message += " The other nodes are ruled out, and have too few free as well."
        mend = "look at the nodes that are ruled out, or add nodes."
        return Cause("GpusAllInUse", message, "Ask for less.", [account], "", admin_fix=mend)
    message += f" The rest are held by {holders}."
    unseen = "" if simulator.cluster.gpus else "Whether they use them is not known without DCGM."
    fix = "Wait for work to end, or raise its priority."
    return Cause("GpusAllInUse", message, fix, [account, unseen], "", admin_fix="add nodes.")


def _holders(simulator: Simulator, nodes: Iterable[str]) -> str:
    pods = (pod for node in nodes for pod in simulator.status.pods_on(node))
    largest = sorted((it for it in pods if it.milli_gpu), key=lambda it: -it.milli_gpu)
    return some(f"{it.namespace}/{it.name} ({describe_gpus(it.milli_gpu)})" for it in largest)


def _ways_to_defragment(
    simulator: Simulator, wanted: int, free: Mapping[str, int]
) -> tuple[str, str]:
    """Return what its author can do, and what an administrator can."""
    node = max(free, key=lambda name: free[name] % wanted)
    lacking, movers = (wanted - free[node] % wanted) * CARD, []
    gpu_pods = (each for each in simulator.status.pods_on(node) if each.milli_gpu)
    for resident in sorted(gpu_pods, key=lambda each: each.milli_gpu):
        if lacking > 0:
            lacking -= resident.milli_gpu
            movers.append(f"{resident.namespace}/{resident.name}")
    move = f"move {some(movers)} off {node}. A scheduler that packs would avoid this."
    most = counted(free[node] % wanted, "GPU")
    return f"Ask for at most {most} a pod.", move if lacking <= 0 else ""
