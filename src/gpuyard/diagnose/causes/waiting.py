"""Why a pod has no node: the pod itself, its gang, its queue, or a lack of room."""

import shlex
from collections.abc import Iterator
from functools import lru_cache

from msgspec.structs import replace

from gpuyard.diagnose import kinds, objects
from gpuyard.diagnose.bench import Bench
from gpuyard.diagnose.case import Case
from gpuyard.diagnose.causes import creation
from gpuyard.diagnose.causes.arrivals import failed_scale_up, room_coming
from gpuyard.diagnose.causes.ceilings import lasting_obstacle
from gpuyard.diagnose.causes.policy import beyond_share, over_limit, pools_at_maximum
from gpuyard.diagnose.causes.room import lack_of_gpus, smallest_changes
from gpuyard.diagnose.findings import Cause, Severity, quoted
from gpuyard.engine.demands.starting import refusal
from gpuyard.engine.demands.workloads import Workload
from gpuyard.kube.remit import Remit
from gpuyard.model import reasons
from gpuyard.model.pods import Pod
from gpuyard.model.units import counted, format_duration, some
from gpuyard.model.waits import IDLE_BUT_HELD

# A scheduler that runs has said something of a pod by then.
_TIME_TO_ANSWER = 60.0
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
        else next(iter(case.told_to("Pod", given.metadata, "FailedScheduling")), "")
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
        return [over_limit(over)]
    if not case.nodes or bench.seats(pods):
        return []
    return _of_room(bench, given, pod, pods)


def _of_room(bench: Bench, given: objects.Pod, pod: Pod, pods: list[Pod]) -> list[Cause]:
    changes = smallest_changes(bench, pods)
    if coming := room_coming(bench.case, given):
        # An autoscaler goes on waiting for a node that has come without its plugin.
        return [each for each in changes if each.code == "DevicePluginDown"] or [coming]
    unbought = [*failed_scale_up(bench.case, given), *pools_at_maximum(bench, given, pod)]
    if changes:
        return [*changes, *unbought]
    if lasting := lasting_obstacle(bench, max(pods, key=lambda each: each.milli_gpu)):
        # A pool that has no node yet may be just what it selects.
        is_own_fault = lasting.code in ("TooBigForAnyNode", "Tainted")
        return [lasting, *unbought] if is_own_fault else [*unbought, lasting]
    if shares := list(beyond_share(bench, pod)):
        return [*shares, *unbought]
    return [*unbought, lack_of_gpus(bench, pods)]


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
        yield _declined(case, given, name, said)
    elif given.metadata.creation_timestamp and (age := case.age_of(given)) > _TIME_TO_ANSWER:
        yield Cause(
            "SchedulerAbsent",
            f"The scheduler {name} has said nothing of it in {format_duration(age)}.",
            f"Check that {name} is running, and that schedulerName is spelt right.",
            likeness=name,
        )


def _declined(case: Case, given: objects.Pod, scheduler: str, said: str) -> Cause:
    message = f"Its scheduler {scheduler} has declined it."
    if not (case.nodes and case.snapshot.has_all_pods):
        fix = "Run this again with nodes and all pods."
    elif given.spec.resource_claims:
        message += " It has ResourceClaims, whose devices were not examined."
        fix = f"kubectl describe resourceclaims -n {shlex.quote(given.metadata.namespace)}"
    elif "Insufficient" in said:
        message += " It finds less room than there is in what was read."
        fix = (
            "If this is a dump, save the pods of all namespaces. If room has just come free, wait."
        )
    else:
        message = f"There is room for it in what was read, but {scheduler} has declined it."
        fix = "Look at that scheduler's queues and nodes."
    return Cause("SchedulerDeclines", message, fix, (), message)
