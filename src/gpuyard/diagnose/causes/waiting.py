"""Why a pod has no node: the pod itself, its gang, its queue, or a lack of room."""

import json
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from gpuyard.diagnose import kinds, objects
from gpuyard.diagnose.bench import Bench
from gpuyard.diagnose.case import Case
from gpuyard.diagnose.causes import creation
from gpuyard.diagnose.causes.nodes import has_gpus
from gpuyard.diagnose.causes.room import smallest_changes
from gpuyard.diagnose.findings import Cause, Severity, quoted, some
from gpuyard.engine.explain import no_room
from gpuyard.engine.pools.shapes import copies_on
from gpuyard.engine.standings import standings
from gpuyard.engine.starting import refusal
from gpuyard.engine.workloads import Workload
from gpuyard.kube.gpu_pool import PoolObject, to_pool
from gpuyard.kube.remit import Remit
from gpuyard.model import reasons
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS, describe_quota
from gpuyard.model.resources import CARD, GPU, PART, PODS, describe_gpus
from gpuyard.model.units import counted, format_duration, format_milli
from gpuyard.model.waits import IDLE_BUT_HELD

# A scheduler that runs has said something of a pod by then.
_TIME_TO_ANSWER = 60.0
_AT_MAXIMUM = re.compile(r"max (node group size|cluster)|exceed limits for", re.IGNORECASE)
_ROOM_COMING = reasons.RoomHeld, reasons.NodeOrdered, reasons.NodeReshaping, reasons.AwaitingCard


@lru_cache(2)
def _bench(case: Case, remit: Remit, is_ours: bool) -> Bench:
    return Bench(case, remit, is_ours)


def causes_of_waiting(case: Case, given: objects.Pod, remit: Remit) -> list[Cause]:
    if gates := given.spec.scheduling_gates:
        message = f"It is held by the scheduling gate {gates[0].name}, so no scheduler looks at it."
        return [
            Cause("Gated", message, "Look at the controller that owns the gate.", (), gates[0].name)
        ]
    bench = _bench(case, remit, remit.covers(given))
    pod = _readable(bench, given)
    condition = given.condition("PodScheduled")
    said = (
        condition.message
        if condition
        else next(iter(case.events_of("Pod", given.metadata, "FailedScheduling")), "")
    )
    if bench.is_ours and condition and condition.reason in (it.code for it in _ROOM_COMING):
        return [Cause("RoomComing", said, "Wait.", (), "")]
    causes = list(_of_pod(bench, pod)) or _of_workload(bench, given, pod)
    causes = causes or list(_of_scheduler(bench, given, said))
    told = f"Its scheduler says: {quoted(said)}" * bool(said)
    return [replace(it, evidence=[*it.evidence, told]) if it is causes[0] else it for it in causes]


def _readable(bench: Bench, given: objects.Pod) -> Pod:
    """What lies in objects that could not be read is not held against it."""
    pod, has = bench.read(given), bench.case.snapshot.has
    if isinstance(pod.obstacle, reasons.NoPodGroup) and not has(
        kinds.Kind(pod.obstacle.api_group, "PodGroup")
    ):
        is_confirmed = (it := given.condition("PodScheduled")) and it.reason == pod.obstacle.code
        pod = pod if is_confirmed else replace(pod, obstacle=None)
    if not bench.is_ours and not isinstance(pod.obstacle, reasons.NoPodGroup):
        pod = replace(pod, obstacle=None)
    claims = bench.cluster.room.storage.claims
    are_known = has(kinds.CLAIM) and (has(kinds.VOLUME) or not claims.keys() & pod.claims)
    return pod if are_known else replace(pod, claims=())


def _of_pod(bench: Bench, pod: Pod) -> Iterator[Cause]:
    if pod.obstacle:
        fix = "Correct its manifest, or create what it names."
        yield Cause("PodRejected", str(pod.obstacle), fix, (), str(pod.obstacle))
    elif unusable := bench.cluster.room.storage.obstacle(pod):
        where = shlex.join(["-n", *unusable.claim.split("/")])
        fix = f"Create the claim, or see what keeps it: kubectl describe pvc {where}"
        yield Cause("VolumeNotReady", str(unusable), fix, (), unusable.claim)


def _of_workload(bench: Bench, given: objects.Pod, pod: Pod) -> list[Cause]:
    case, workload = bench.case, _workload_of(bench, given, pod)
    if len(workload.ready) < workload.missing and pod.gang:
        return list(_incomplete(bench, given, workload))
    pods = workload.ready[: workload.missing] if workload.missing > 1 else [pod]
    if bench.is_ours and (over := refusal(bench.cluster, workload, pods)):
        return [_over_limit(over)]
    if not case.nodes or bench.seats(pods):
        return []
    full = list(_lack_of_gpus(bench, pods))
    if full and full[0].code in ("TooBigForAnyNode", "NoGpuNodes"):
        return [*(smallest_changes(bench, pods) or full), *_at_maximum(bench, given, pod)]
    found = smallest_changes(bench, pods) or list(_share(bench, pod)) or full
    limits = list(_at_maximum(bench, given, pod))
    return [*limits, *found] if found == full else [*found, *limits]


def _workload_of(bench: Bench, given: objects.Pod, pod: Pod) -> Workload:
    """With those of its pods that run, have finished or wait."""
    members, case = [pod], bench.case
    if pod.gang:
        nearby = (it for it in case.pods.values() if it.metadata.namespace == pod.namespace)
        is_alike = (it for it in nearby if it.spec.scheduler_name == given.spec.scheduler_name)
        others = (
            bench.gang_member(it) if it.spec.node_name else _readable(bench, it)
            for it in is_alike
            if it is not given
        )
        members += [it for it in others if it.gang and it.gang.key == pod.gang.key]
    workload = Workload("", 0, pod)
    for member in members:
        workload.put(bench.cluster.sized(member), case.now)
    workload.refresh(case.now)
    return workload


def _incomplete(bench: Bench, given: objects.Pod, gang: Workload) -> Iterator[Cause]:
    case, size = bench.case, gang.gang.size if gang.gang else 0
    if gang.rival_sizes:
        message = str(reasons.GangSizesDiffer(gang.name, gang.rival_sizes))
        yield Cause("PodRejected", message, "Give all of its pods one size.")
        return
    if stuck := next((each for each in gang.waiting if each.obstacle), None):
        message = f"Its gang waits for {stuck.name}: {stuck.obstacle}"
        yield Cause("GangIncomplete", message, "Mend that pod.")
        return
    owner, present = case.top_of(given), len(gang.running) + len(gang.ready)
    refusals = list(creation.causes_of_lack(case, owner, is_known_to_lack=True))
    most = creation.pods_wanted(case, owner)
    never = f" Its {owner.kind.name} makes only {most:,}." if most and most < size else ""
    is_new = not (refusals or never) and case.age_of(given) < _TIME_TO_ANSWER
    yield from refusals
    yield Cause(
        "GangIncomplete",
        f"Gang {gang.name} starts with {counted(size, 'pod')}, and only {present:,} exist.{never}",
        f"Have {size - present:,} more made, or lower the gang's size to {present:,}.",
        severity=Severity.NOTE if is_new else None,
    )


def _over_limit(over: reasons.Reason) -> Cause:
    if not isinstance(over, reasons.OverLimit):
        fix = "Remove gpuyard.io/preemptible: false, or raise its queue's guarantee."
        return Cause("QueueLimit", str(over), fix)
    needed = over.held + over.asked
    amount = str(needed) if over.key == "memory" else format_milli(needed)
    patch = json.dumps({"spec": {"limit": {over.key: amount}}})
    raise_it = shlex.join(["kubectl", "patch", "gpuqueue", over.queue, "--type=merge", "-p", patch])
    fix = f"It starts if the limit is {describe_quota(over.key, needed)}: {raise_it}"
    is_for_ever = over.asked > over.limit
    return Cause(
        "QueueLimit", str(over), fix, (), over.queue, Severity.FAULT if is_for_ever else None
    )


def _lack_of_gpus(bench: Bench, pods: Sequence[Pod]) -> Iterator[Cause]:
    """When nothing but more GPUs would help."""
    room, pod = bench.cluster.room, max(pods, key=lambda each: each.milli_gpu)
    request, fleet = pod.shape.request, room.fleet
    account = no_room(room, pod).account
    if not request.wants_gpu:
        yield Cause("NoRoom", f"It needs {request} on one node.", "Add a node.", [account], "")
        return
    if not any(map(has_gpus, bench.nodes.values())):
        fix = "Add a GPU node, and install the GPU Operator or the device plugin."
        yield Cause("NoGpuNodes", "No node shows any sign of a GPU.", fix, (), "")
        return
    resource = next((name for name, _ in request.slices), GPU)
    each = dict(request.slices).get(resource, request.gpus)
    columns = [resource, PART] if resource == GPU and not request.takes_only_cards else [resource]
    most = max(node.allocatable.get(resource, 0) for node in bench.nodes.values())
    if each > most:
        yield Cause(
            "TooBigForAnyNode",
            f"It asks for {each:,} {resource}, and the largest node has {most:,}. A pod runs on "
            "one node.",
            f"Ask for at most {most:,} a pod, and run more pods."
            if most
            else "Add a node that offers it.",
            likeness=f"{each} {resource}",
        )
        return
    allowed = room.eligible(pod)
    free = np.maximum(sum(fleet.free[name] for name in columns), 0) * allowed
    total, needed = int(free.sum()), each * len(pods)
    gang = f"Its gang needs {len(pods):,} pods of {each:,} {resource} at once"
    needs = gang if len(pods) > 1 else f"It needs {request}"
    if each > 1 and total >= needed and int((free // each).sum()) < len(pods):
        yield Cause(
            "GpusScattered",
            f"{needs}. {total:,} GPUs are free, but scattered over "
            f"{counted(int((free > 0).sum()), 'node')}.",
            _to_gather(bench, int(np.where(free < each, free, 0).argmax()), each, free),
            [account],
            "",
        )
        return
    holders = (
        it for row in np.flatnonzero(allowed).tolist() for it in fleet.residents[row].values()
    )
    largest = sorted((it for it in holders if it.milli_gpu), key=lambda it: -it.milli_gpu)
    named = some(f"{it.namespace}/{it.name} ({describe_gpus(it.milli_gpu)})" for it in largest)
    unseen = "Whether they use them is not known without DCGM." * (not bench.case.gpus)
    yield Cause(
        "GpusAllInUse",
        f"{needs}, and {total:,} are free on the nodes that it may use."
        + f" The rest are held by {named}." * bool(named),
        "Wait for work to end, raise its priority, or add nodes.",
        [account, unseen],
        "",
    )


def _to_gather(bench: Bench, row: int, wanted: int, free: np.ndarray) -> str:
    fleet, lacking, movers = bench.cluster.room.fleet, (wanted - int(free[row])) * CARD, []
    tenants = (each for each in fleet.residents[row].values() if each.milli_gpu)
    for tenant in sorted(tenants, key=lambda each: each.milli_gpu):
        if lacking > 0:
            lacking -= tenant.milli_gpu
            movers.append(f"{tenant.namespace}/{tenant.name}")
    move = f"Move {some(movers)} off {fleet.name(row)}, or ask" if lacking <= 0 else "Ask"
    return (
        f"{move} for at most {int(free[row]):,} GPUs a pod. A scheduler that packs would avoid "
        "this."
    )


def _share(bench: Bench, pod: Pod) -> Iterator[Cause]:
    cluster = bench.cluster
    if not (bench.is_ours and cluster.room.accounts.tree and pod.shape.request.wants_gpu):
        return
    cluster.put_pod(pod, bench.case.now)
    cluster.catch_up()
    standing = standings(cluster).get(pod.account)
    cluster.remove_pod(pod.uid, bench.case.now)
    used = standing.used.get(GPUS, 0) if standing else 0
    others = cluster.room.accounts.capacity.get(GPUS, 0) - used - cluster.room.fleet.free_gpu
    if standing and used and others > 0 and used + pod.milli_gpu > standing.share:
        due = used + pod.milli_gpu
        yield Cause(
            "FairShare",
            f"The GPUs are taken, and queue {standing.queue} has its share: it holds "
            f"{describe_gpus(used)} of {format_milli(standing.share)}. So it takes none from "
            "others.",
            f"Stop some of the queue's work, or raise its guarantee to {describe_gpus(due)}.",
            likeness=standing.queue,
        )


def _at_maximum(bench: Bench, given: objects.Pod, pod: Pod) -> Iterator[Cause]:
    case = bench.case
    for name, stored in case.snapshot.all(kinds.POOL, PoolObject).items() if bench.is_ours else ():
        pool = to_pool(name, stored.spec, -math.inf, [])
        sizes = {it["name"]: it.get("nodes", 0) for it in stored.status.get("groups", ())}
        suited = [it for it in pool.groups if it.shape is None or copies_on(_roomy(it.shape), pod)]
        is_open = not pool.queues or set(pool.queues) & set(bench.cluster.room.lineage(pod.account))
        if is_open and suited and all(sizes.get(it.name, 0) >= it.max_nodes for it in suited):
            group = suited[0]
            message = (
                f"Pool {name} would add a node, but group {group.name} is at its maxNodes of "
                f"{group.max_nodes:,}."
            )
            fix = f"Raise maxNodes: kubectl edit gpupool {shlex.quote(name)}"
            yield Cause("PoolAtMaximum", message, fix, (), name)
    told = case.events_of("Pod", given.metadata, "NotTriggerScaleUp", "FailedScheduling")
    if text := next(filter(_AT_MAXIMUM.search, told), None):
        message = "The node autoscaler adds no node for it, since the pool is at its maximum."
        yield Cause("PoolAtMaximum", message, "Raise that pool's limit.", [quoted(text)], "")


def _roomy(shape: Node) -> Node:
    return replace(shape, allocatable={PODS: 110, **shape.allocatable})


def _of_scheduler(bench: Bench, given: objects.Pod, said: str) -> Iterator[Cause]:
    """There is room as far as can be seen, so the cause is its scheduler's own."""
    case, name = bench.case, given.spec.scheduler_name or "default-scheduler"
    if bench.is_ours and IDLE_BUT_HELD in said:
        ahead = (it for it in case.pods.values() if it.is_waiting and it is not given)
        named = some(
            it.metadata.key for it in ahead if "Room is" in str(it.condition("PodScheduled"))
        )
        yield Cause(
            "RoomReserved",
            "The free GPUs are reserved for larger work that came "
            f"first{f': {named}' * bool(named)}.",
            'It may use them meanwhile with gpuyard.io/preemptible: "true", or a short '
            "gpuyard.io/expected-runtime.",
            likeness="",
        )
    elif said:
        is_known = bool(case.nodes) and case.snapshot.has_all_pods
        room = "There is room for it in what was read, but its" if is_known else "Its"
        message = f"{room} scheduler {name} has declined it."
        fix = (
            "Look at that scheduler's queues and nodes."
            if is_known
            else "Run this again with nodes and all pods."
        )
        yield Cause("SchedulerDeclines", message, fix, (), name)
    elif given.metadata.creation_timestamp and (age := case.age_of(given)) > _TIME_TO_ANSWER:
        yield Cause(
            "SchedulerAbsent",
            f"The scheduler {name} has said nothing of it in {format_duration(age)}.",
            f"Check that {name} is running, and that schedulerName is spelt right.",
            likeness=name,
        )
