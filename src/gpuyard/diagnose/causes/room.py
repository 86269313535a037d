"""Why there is no room for a pod: the smallest change after which the engine would place it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from gpuyard.diagnose.bench import Bench, Change, Seated, nodes_of
from gpuyard.diagnose.causes import nodes as node_causes
from gpuyard.diagnose.causes.demands import lesser_requests, other_gpus
from gpuyard.diagnose.causes.rules import (
    looser_company,
    more_tolerations,
    other_nodes,
    without_volumes,
)
from gpuyard.diagnose.causes.use import is_idle, way_to_stop
from gpuyard.diagnose.findings import Cause
from gpuyard.engine.explaining.misfits import no_room
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD, GPU, PART, Kind, describe_gpus
from gpuyard.model.units import counted, some

_CAUSES_GIVEN = 3


def smallest_changes(bench: Bench, pods: Sequence[Pod]) -> list[Cause]:
    """Each change that would do alone, or else a set from which none can be left out."""
    changes = list(_changes(bench, pods))
    if not (seated := bench.seats(pods, changes)):
        alone = ((each, bench.seats(pods, [each])) for each in changes if each.nodes)
        return [change.cause(seats) for change, seats in alone if seats][:_CAUSES_GIVEN]
    if found := [it.cause(seats) for it in changes if (seats := bench.seats(pods, [it]))]:
        return found[:_CAUSES_GIVEN]
    for change in changes[::-1]:
        if fewer := bench.seats(pods, rest := [each for each in changes if each is not change]):
            changes, seated = rest, fewer
    together = f"It starts only if all {len(changes)} of these findings are mended."
    causes = (change.cause(seated) for change in changes)
    return [replace(cause, evidence=[*cause.evidence, together]) for cause in causes]


def _changes(bench: Bench, pods: Sequence[Pod]) -> Iterator[Change]:
    """Those that mend a fault come before those that give up a wish."""
    lead = max(pods, key=lambda pod: (pod.shape.request.wants_gpu, pod.milli_gpu))
    if lead.shape.request.wants_gpu:
        yield from _repairs(bench, lead)
    yield from lesser_requests(bench, lead)
    yield from without_volumes(bench, lead)
    yield from more_tolerations(bench, lead)
    yield from other_nodes(bench, lead)
    yield from other_gpus(bench, lead)
    yield from looser_company(lead)
    yield from _idlers(bench, lead)


def _repairs(bench: Bench, pod: Pod) -> Iterator[Change]:
    case, request = bench.case, pod.shape.request
    asked = dict(request.slices) or {GPU: max(request.gpus, 1)}
    ailing: dict[tuple[str, str | None], dict[str, tuple[Cause, Node]]] = defaultdict(dict)
    for node in bench.nodes.values():
        cause = node_causes.outage_of(case, node)
        cause = cause or (next(node_causes.faults_of(case, node)) if node.quarantine else None)
        if cause and cause.code == "DevicePluginDown" and node_causes.is_starting(case, node):
            message = f"{node.name} is new, and does not offer its GPUs yet."
            cause = Cause("RoomComing", message, "Wait.", cause.evidence, "")
        if cause:
            devices = {name: n for name, n in node_causes.expected_devices(node).items() if n}
            if not devices or cause.code.startswith("Layout"):  # What it would offer is unknown.
                devices = {name: max(n, devices.get(name, 8)) for name, n in asked.items()}
            sound = replace(node, allocatable={**node.allocatable, **devices}, faults=())
            sound = replace(sound, quarantine=None, reshaping=None)
            ailing[cause.code, None][node.name] = cause, sound

    def explain(found: dict[str, tuple[Cause, Node]], seated: Seated) -> Cause:
        cause, _ = found[next((it.node for it in seated if it.node in found), min(found))]
        others = f"The same holds for {counted(len(found) - 1, 'other node')}." * (len(found) > 1)
        return replace(cause, evidence=[*cause.evidence, others, _then(seated)])

    for found in ailing.values():
        yield Change(partial(explain, found), nodes=[node for _, node in found.values()])


def _idlers(bench: Bench, pod: Pod) -> Iterator[Change]:
    case = bench.case
    holders = (case.pods[key] for gpu in case.gpus for key in gpu.holders if key in case.pods)
    idle = {
        it.metadata.uid: it
        for it in holders
        if it.metadata.uid in bench.cluster.pods and is_idle(case, it)
    }

    def explain(seated: Seated) -> Cause:
        nodes = {each.node for each in seated}
        there = [each for each in idle.values() if each.spec.node_name in nodes] or [*idle.values()]
        return Cause(
            "GpusHeldIdle",
            f"The GPUs that look idle are held by {some(it.metadata.key for it in there)}, "
            "which do no work on them. A scheduler counts requests, and not use.",
            way_to_stop(case, there[0]),
            [f"DCGM shows them idle over {case.snapshot.sampled_over}.", _then(seated)],
            "",
        )

    if idle and pod.shape.request.wants_gpu:
        yield Change(explain, without=list(idle))


def _then(seated: Seated) -> str:
    return f"With that mended, it would start on {nodes_of(seated)}."


def lack_of_gpus(bench: Bench, pods: Sequence[Pod]) -> Cause:
    """When nothing but more GPUs would help."""
    room, pod = bench.cluster.room, max(pods, key=lambda each: each.milli_gpu)
    request, account = pod.shape.request, no_room(room, pod).account
    if not request.wants_gpu:
        return Cause("NoRoom", f"It needs {request} on one node.", "Add a node.", [account], "")
    resource, each = next(iter(request.slices), (GPU, request.gpus))
    columns = [resource, PART] if resource == GPU and not request.takes_only_cards else [resource]
    allowed = room.eligible(pod)
    free = np.maximum(sum(room.fleet.free[name] for name in columns), 0) * allowed
    total = int(free.sum())
    if len(pods) > 1:
        needs = f"Its gang needs {len(pods):,} pods of {each:,} {resource} at once"
    else:
        needs = f"It needs {request if bench.is_ours else replace(request, kinds=(Kind.WHOLE,))}"
    if each > 1 and total >= each * len(pods) and int((free // each).sum()) < len(pods):
        nodes = counted(int((free > 0).sum()), "node")
        message = f"{needs}. {total:,} GPUs are free, but scattered over {nodes}."
        fix = _to_gather(bench, int(np.where(free < each, free, 0).argmax()), each, free)
        return Cause("GpusScattered", message, fix, [account], "")
    message = f"{needs}, and the nodes that it may use have {total:,} free."
    if holders := _holders(bench, allowed):
        message += f" The rest are held by {holders}."
    unseen = "" if bench.case.gpus else "Whether they use them is not known without DCGM."
    fix = "Wait for work to end, raise its priority, or add nodes."
    return Cause("GpusAllInUse", message, fix, [account, unseen], "")


def _holders(bench: Bench, nodes: np.ndarray) -> str:
    residents = bench.cluster.room.fleet.residents
    pods = (it for row in np.flatnonzero(nodes).tolist() for it in residents[row].values())
    largest = sorted((it for it in pods if it.milli_gpu), key=lambda it: -it.milli_gpu)
    return some(f"{it.namespace}/{it.name} ({describe_gpus(it.milli_gpu)})" for it in largest)


def _to_gather(bench: Bench, row: int, wanted: int, free: np.ndarray) -> str:
    fleet, lacking, movers = bench.cluster.room.fleet, (wanted - int(free[row])) * CARD, []
    tenants = (each for each in fleet.residents[row].values() if each.milli_gpu)
    for tenant in sorted(tenants, key=lambda each: each.milli_gpu):
        if lacking > 0:
            lacking -= tenant.milli_gpu
            movers.append(f"{tenant.namespace}/{tenant.name}")
    move = f"Move {some(movers)} off {fleet.name(row)}, or ask" if lacking <= 0 else "Ask"
    most = counted(int(free[row]), "GPU")
    return f"{move} for at most {most} a pod. A scheduler that packs would avoid this."
