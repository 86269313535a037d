"""Why a pod has no node: the pod itself, its gang, its queue, or a lack of capacity."""

import shlex
from collections.abc import Iterator
from functools import lru_cache

from msgspec.structs import replace

from gpuyard.diagnose import kinds, objects
from gpuyard.diagnose.causes import creation, line
from gpuyard.diagnose.causes.capacity import lack_of_gpus, smallest_changes
from gpuyard.diagnose.causes.devices import lack_of_devices
from gpuyard.diagnose.causes.never_fits import gang_too_big, never_fits
from gpuyard.diagnose.causes.older_pods import held_by_older_pods, older_pods_of
from gpuyard.diagnose.causes.pending_capacity import failed_scale_up, pending_capacity
from gpuyard.diagnose.causes.policy import beyond_share, over_limit, pools_at_maximum
from gpuyard.diagnose.cluster_index import ClusterIndex
from gpuyard.diagnose.findings import Cause, Severity, quoted
from gpuyard.diagnose.simulator import Simulator
from gpuyard.kube.api.scope import Scope
from gpuyard.model import reasons
from gpuyard.model.pods import Pod
from gpuyard.model.reports import WorkloadReport
from gpuyard.model.statuses import HAS_RESERVATION, IDLE_BUT_KEPT
from gpuyard.model.units import counted, format_duration, some

# A scheduler that runs has said something of a pod by then.
_TIME_TO_ANSWER = 60.0
_NEED_NO_SEARCH = "RoomComing", "TimeLimitExceeded", "NodesReserved", "OlderPods"
_OWN_FAULTS = "PodRejected", "VolumeNotReady", "Held"
_SHAPES_TRIED = 16


@lru_cache(2)
def _simulator(cluster: ClusterIndex, scope: Scope, is_ours: bool) -> Simulator:
    return Simulator(cluster, scope, is_ours)


def causes_of_waiting(cluster: ClusterIndex, given: objects.Pod, scope: Scope) -> list[Cause]:
    """Start from the scheduler's reason, and follow it as far as what was read allows."""
    if gate := _gate_of(given):
        return [gate]
    simulator = _simulator(cluster, scope, scope.covers(given))
    stated = line.stated_cause(cluster, given) if simulator.is_ours else None
    if stated and stated.code in _NEED_NO_SEARCH:
        return [stated]
    pod, said = _readable(simulator, given), line.scheduler_message(cluster, given)
    causes = list(_of_pod(simulator, pod)) or _of_workload(simulator, given, pod, stated)
    causes = causes or list(_of_scheduler(simulator, given, said))
    is_unsearched = any(each.code in ("InLine", "QueueLimit") for each in causes)
    if is_unsearched and (older := older_pods_of(cluster, given)):
        causes.append(held_by_older_pods(cluster, given, older))
    if causes and said and said not in causes[0].message:
        told = f"Its scheduler says: {quoted(said)}"
        causes[0] = replace(causes[0], evidence=[*causes[0].evidence, told])
    return causes


def _gate_of(given: objects.Pod) -> Cause | None:
    if not (gates := given.spec.scheduling_gates):
        return None
    message = f"It has the scheduling gate {gates[0].name}, so no scheduler looks at it."
    return Cause("Gated", message, "Look at the controller that owns the gate.", (), gates[0].name)


def _readable(simulator: Simulator, given: objects.Pod) -> Pod:
    """Translate a pod, dropping obstacles that rest on objects which could not be read."""
    pod, has = simulator.read(given), simulator.cluster.snapshot.has
    if isinstance(pod.obstacle, reasons.NoPodGroup) and not has(
        kinds.Kind(pod.obstacle.api_group, "PodGroup")
    ):
        is_confirmed = (it := given.condition("PodScheduled")) and it.reason == pod.obstacle.code
        pod = pod if is_confirmed else replace(pod, obstacle=None)
    if given.spec.resource_claims and not _are_devices_known(simulator.cluster):
        pod = simulator.read(replace(given, spec=replace(given.spec, resource_claims=[])))
    holds_anywhere = reasons.NoPodGroup, reasons.ClaimNotReady, reasons.SelectorFails
    if not simulator.is_ours and not isinstance(pod.obstacle, holds_anywhere):
        pod = replace(pod, obstacle=None)
    if isinstance(pod.obstacle, reasons.ClaimsReleasing):  # It may as well be about to be bound.
        pod = replace(pod, obstacle=None)
    if isinstance(pod.obstacle, reasons.NoQueue) and not has(kinds.QUEUE):
        pod = replace(pod, obstacle=None)
    claims = simulator.status.volume_claims
    are_known = has(kinds.CLAIM) and (has(kinds.VOLUME) or not claims.keys() & pod.volume_claims)
    return pod if are_known else replace(pod, volume_claims=())


def _are_devices_known(cluster: ClusterIndex) -> bool:
    needed = kinds.RESOURCE_SLICE, kinds.DEVICE_CLASS, kinds.RESOURCE_CLAIM
    return all(map(cluster.snapshot.has, needed))


def _of_pod(simulator: Simulator, pod: Pod) -> Iterator[Cause]:
    if isinstance(pod.obstacle, reasons.Held):
        owner = pod.top_owner
        named = f"{owner.kind.lower()}/{owner.name}" if owner else (pod.gang or pod).name
        release = shlex.join(["gpuyard", "release", "-n", pod.namespace, named])
        yield Cause("Held", str(pod.obstacle), release)
    elif pod.obstacle:
        yield Cause("PodRejected", str(pod.obstacle), line.CORRECT_IT, (), str(pod.obstacle))
    elif unusable := simulator.status.unusable_claim(pod):
        where = shlex.join(["-n", *unusable.claim.split("/")])
        fix = f"Create the volume claim, or see what is wrong with it: kubectl describe pvc {where}"
        yield Cause("VolumeNotReady", str(unusable), fix, (), unusable.claim)


def _of_workload(
    simulator: Simulator, given: objects.Pod, pod: Pod, stated: Cause | None
) -> list[Cause]:
    if stated and stated.code in _OWN_FAULTS:
        return [stated]
    cluster, members = simulator.cluster, _members_of(simulator, given, pod)
    workload = simulator.status.as_workload(members)
    waiting = (each for each in workload.waiting if each.uid != pod.uid)
    stuck = {it.uid: _for_member(it, own) for it in waiting if (own := _own_fault(simulator, it))}
    ready = [each for each in workload.ready if each.uid not in stuck]
    if len(ready) < workload.missing and pod.gang:
        absent = len(ready) + len(stuck) < workload.missing or workload.conflicting_sizes
        return [*stuck.values(), *(_incomplete(simulator, given, workload) if absent else ())]
    pods = ready[: workload.missing] if workload.missing > 1 else [pod]
    is_counted = simulator.is_ours and cluster.snapshot.has_all_pods
    if is_counted and (over := simulator.status.refusal(members, pods)):
        return [over_limit(over)]
    if stated:
        return [stated]
    if not cluster.sees_all_capacity:
        lasting = never_fits(simulator, pod) if cluster.nodes else None
        coming = pending_capacity(cluster, given)
        return [coming] if coming else [*failed_scale_up(cluster, given), *filter(None, [lasting])]
    if simulator.assignments(pods):
        return []
    older = older_pods_of(cluster, given)
    gone = [each.metadata.uid for each in older if each.metadata.uid in simulator.status.pods]
    if gone and simulator.engine.simulate(pods, cluster.now, without=gone):
        return [held_by_older_pods(cluster, given, older)]
    return _of_odd_member(simulator, pod, pods) or _of_capacity(simulator, given, pod, pods)


def _own_fault(simulator: Simulator, member: Pod) -> Cause | None:
    """Return what keeps one pod of a gang from starting, whatever capacity there is."""
    given = simulator.cluster.pods[f"{member.namespace}/{member.name}"]
    stated = line.stated_cause(simulator.cluster, given) if simulator.is_ours else None
    stated = stated if stated and stated.code in _OWN_FAULTS else None
    return _gate_of(given) or next(_of_pod(simulator, member), stated)


def _for_member(member: Pod, cause: Cause) -> Cause:
    return replace(cause, message=f"Its gang waits for its pod {member.name}. {cause.message}")


def _of_odd_member(simulator: Simulator, pod: Pod, pods: list[Pod]) -> list[Cause]:
    """Return the causes of a member that differs from others, and would not fit even alone."""
    own_last = sorted(pods, key=lambda each: each is pod)
    shapes = {(each.requirements, each.volume_claims): each for each in own_last}
    found: list[list[Cause]] = []
    for member in list(shapes.values())[:_SHAPES_TRIED] if len(shapes) > 1 else ():
        if not simulator.assignments([member]):
            given = simulator.cluster.pods[f"{member.namespace}/{member.name}"]
            causes = _of_capacity(simulator, given, member, [member])
            found.append(causes if member is pod else [_for_member(member, it) for it in causes])
    # What would pass when other work ends comes last.
    return min(found, key=lambda it: list(Severity).index(it[0].effective_severity), default=[])


def _of_capacity(
    simulator: Simulator, given: objects.Pod, pod: Pod, pods: list[Pod]
) -> list[Cause]:
    lack = lack_of_devices(simulator, pods)
    changes = [lack] if lack else smallest_changes(simulator, pods)
    if coming := pending_capacity(simulator.cluster, given):
        # An autoscaler goes on waiting for a node that has come without its plugin.
        return [each for each in changes if each.code == "DevicePluginDown"] or [coming]
    not_provisioned = [
        *failed_scale_up(simulator.cluster, given),
        *pools_at_maximum(simulator, given, pod),
    ]
    if changes:
        return [*changes, *not_provisioned]
    if lasting := never_fits(simulator, max(pods, key=lambda each: each.milli_gpu)):
        # A pool that has no node yet may be just what it selects.
        is_own_fault = lasting.code in ("TooBigForAnyNode", "Tainted")
        return [lasting, *not_provisioned] if is_own_fault else [*not_provisioned, lasting]
    if too_big := gang_too_big(simulator, pods):
        return [*not_provisioned, too_big]
    if shares := list(beyond_share(simulator, pod)):
        return [*shares, *not_provisioned]
    return [*not_provisioned, lack_of_gpus(simulator, pods)]


def _members_of(simulator: Simulator, given: objects.Pod, pod: Pod) -> list[Pod]:
    """Return the pod and the other members of its gang, whether they run, have finished or wait."""
    members, cluster = [pod], simulator.cluster
    if pod.gang:
        nearby = (it for it in cluster.pods.values() if it.metadata.namespace == pod.namespace)
        is_alike = (it for it in nearby if it.spec.scheduler_name == given.spec.scheduler_name)
        others = (
            simulator.gang_member(it) if it.spec.node_name else _readable(simulator, it)
            for it in is_alike
            if it is not given
        )
        members += [it for it in others if it.gang and it.gang.key == pod.gang.key]
    return members


def _incomplete(simulator: Simulator, given: objects.Pod, gang: WorkloadReport) -> Iterator[Cause]:
    cluster, size = simulator.cluster, gang.gang.size if gang.gang else 0
    if gang.conflicting_sizes:
        message = str(reasons.GangSizesDiffer(gang.name, gang.conflicting_sizes))
        yield Cause("PodRejected", message, "Give all of its pods one size.")
        return
    owner, present = cluster.top_of(given), len(gang.running) + len(gang.waiting)
    refusals = list(creation.causes_of_missing_pods(cluster, owner, is_known_incomplete=True))
    most = creation.pods_wanted(cluster, owner)
    never = f" Its {owner.kind.name} makes only {most:,}." if most and most < size else ""
    is_new = not (refusals or never) and cluster.age_of(given) < _TIME_TO_ANSWER
    yield from refusals
    yield Cause(
        "GangIncomplete",
        f"Gang {gang.name} starts with {counted(size, 'pod')}, and only {present:,} exist.{never}",
        f"Have {size - present:,} more made, or lower the gang's size to {present:,}.",
        severity=Severity.NOTE if is_new else None,
    )


def _of_scheduler(simulator: Simulator, given: objects.Pod, said: str) -> Iterator[Cause]:
    """Yield the scheduler's own reason for a pod that seems to fit."""
    cluster, name = simulator.cluster, given.spec.scheduler_name or "default-scheduler"
    if simulator.is_ours and IDLE_BUT_KEPT in said:
        ahead = (it for it in cluster.pods.values() if it.is_waiting and it is not given)
        named = some(it.metadata.key for it in ahead if _has_capacity_kept(it))
        which = f": {named}" if named else ""
        yield Cause(
            "RoomReserved",
            f"The free GPUs are reserved for larger work that came first{which}.",
            'It may use them meanwhile with gpuyard.io/preemptible: "true", or a short '
            "gpuyard.io/expected-runtime.",
            merge_key="",
        )
    elif said and not cluster.sees_all_capacity:
        is_ours = simulator.is_ours
        yield (
            line.in_line(cluster, given, said) if is_ours else line.by_another_scheduler(name, said)
        )
    elif said:
        yield _declined(cluster, given, name, said)
    elif given.metadata.creation_timestamp and (age := cluster.age_of(given)) > _TIME_TO_ANSWER:
        yield Cause(
            "SchedulerAbsent",
            f"The scheduler {name} has said nothing of it in {format_duration(age)}.",
            "Check that schedulerName is spelt right.",
            merge_key=name,
            admin_fix=f"check that {name} is running.",
        )


def _has_capacity_kept(pod: objects.Pod) -> bool:
    """Return whether a pod's condition tells of a nomination or a backfill reservation."""
    if (condition := pod.condition("PodScheduled")) is None:
        return False
    return condition.reason in line.NOMINATED or HAS_RESERVATION in condition.message


def _declined(cluster: ClusterIndex, given: objects.Pod, scheduler: str, said: str) -> Cause:
    message, admin_fix = f"Its scheduler {scheduler} has declined it.", ""
    if given.spec.resource_claims and not _are_devices_known(cluster):
        message += " It has ResourceClaims, whose devices were not examined."
        fix = f"kubectl describe resourceclaims -n {shlex.quote(given.metadata.namespace)}"
    elif "Insufficient" in said:
        message += " It finds less free capacity than there is in what was read."
        fix = "If this is a dump, save the pods of all namespaces. If pods have just ended, wait."
    else:
        message = f"It fits on the nodes as they were read, but {scheduler} has declined it."
        fix, admin_fix = "", "look at that scheduler's queues and nodes."
    return Cause("SchedulerDeclines", message, fix, (), message, admin_fix=admin_fix)
