"""The entry points of diagnosis: `why` for one workload, and `doctor` for a whole cluster."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gpuyard.diagnose import coverage, kinds
from gpuyard.diagnose.causes import (
    autoscalers,
    creation,
    devices,
    evictions,
    failing,
    keys,
    nodes,
    owner_failures,
    people,
    risks,
    services,
    slowness,
    training,
    use,
)
from gpuyard.diagnose.causes.gpu_operator import part_of
from gpuyard.diagnose.causes.symptoms import symptoms_of
from gpuyard.diagnose.causes.waiting import causes_of_waiting
from gpuyard.diagnose.cluster_index import ClusterIndex, Owner
from gpuyard.diagnose.findings import Cause, Finding, Report, Severity
from gpuyard.diagnose.objects import Pod, Workload
from gpuyard.kube.api.foreign_keys import is_gpu_pod
from gpuyard.kube.api.scope import Scope
from gpuyard.model.units import counted

Found = tuple[str, str, Cause]
"""The title of an object, that of its owner, and a cause."""

_RECOVERED_AFTER, _STALE_AFTER = 3600.0, 86_400.0
_STILL_FAULTS_AFTER_RECOVERY = "NodeNotReady", "DevicesUnhealthy", "GpuFault", "RanksStartedApart"
_OF_BEING_STOPPED = "ApplicationFailed", "CollectiveTimedOut", "Disrupted", "TimeLimitExceeded"
_MAY_COME_OF_A_KEY = "PodRejected", "GangIncomplete", "RanksStartedApart"
_PENDING_KINDS_EXAMINED = 200
_LOGS_FOR_ONE, _LOGS_FOR_ALL = 8, 60


def why(cluster: ClusterIndex, subject: Owner, scope: Scope) -> Report:
    """Return the causes of one pod's or owner's problems, the root cause first."""
    pods, found = _worst_first(cluster.pods_of(subject)), list[Found]()
    if subject.kind != kinds.POD:
        found += (
            (subject.title, subject.title, it)
            for it in creation.causes_of_missing_pods(cluster, subject)
        )
    found += _of_pods(cluster, pods, scope, is_asked=True)
    if any(cause.code == "RanksStartedApart" for *_, cause in found):
        ranks = (it for pod in pods[:1] for it in training.ranks_of(cluster, pod) if it not in pods)
        found += _of_pods(
            cluster, [each for each in ranks if each.is_waiting], scope, is_asked=True
        )
    found = _with_what_ended_it(cluster, subject, pods, found)
    lineage = [*reversed(cluster.owners_of(subject.metadata)), subject]
    lineage += (
        it for pod in pods for it in (*cluster.owners_of(pod.metadata)[::-1], _as_owner(pod))
    )
    misspelt = list(_unknown_keys(cluster, {each.title: each for each in lineage}.values()))
    is_root = any(cause.code in _MAY_COME_OF_A_KEY for *_, cause in found)
    found = [*misspelt, *found] if is_root else [*found, *misspelt]
    tops = {cluster.top_of(pod).metadata.key for pod in pods[:1]} | {subject.metadata.key}
    found += _risks_of(cluster, pods)
    for scaler, target, cause in autoscalers.risks_of_autoscalers(cluster):
        if f"{scaler.metadata.namespace}/{target}" in tops:
            found.append((scaler.title, scaler.title, cause))
    return Report(
        _merged(cluster, found),
        list(coverage.checked(cluster, pods)),
        list(coverage.unread(cluster, pods)),
    )


def doctor(cluster: ClusterIndex, scope: Scope) -> Report:
    """Return the findings of a whole cluster, the most severe first."""
    found: list[Found] = []
    for node in cluster.nodes.values():
        causes = (
            *nodes.problems_of(cluster, node),
            *risks.crowding_of(cluster, node),
            *devices.problems_of_devices(node),
        )
        found += ((f"Node/{node.name}", "", cause) for cause in causes)
    pods = [it for it in _gpu_pods(cluster) if not (it.has_ended and _is_stale(cluster, it))]
    found += _of_pods(cluster, pods, scope, is_asked=False)
    for owner in _gpu_workloads(cluster):
        found += (
            (owner.title, owner.title, it) for it in creation.causes_of_missing_pods(cluster, owner)
        )
    found += _risks_of(cluster, cluster.pods.values())
    owners = (
        Owner(kind, each.metadata)
        for kind in kinds.OWNERS
        for each in cluster.snapshot.all(kind, Workload).values()
    )
    unended = (_as_owner(each) for each in cluster.pods.values() if not each.has_ended)
    found += _unknown_keys(cluster, (*owners, *unended))
    of_scalers = ((scaler, cause) for scaler, _, cause in autoscalers.risks_of_autoscalers(cluster))
    for about, cause in (
        *of_scalers,
        *autoscalers.risks_of_node_pools(cluster),
        *autoscalers.problems_of_our_resources(cluster),
        *people.risks_of_user_limits(cluster),
    ):
        found.append((about.title, about.title, cause))
    findings = sorted(_merged(cluster, found), key=lambda each: list(Severity).index(each.severity))
    gpu_nodes = sum(map(nodes.has_gpus, cluster.nodes.values()))
    checked = [
        f"{counted(gpu_nodes, 'GPU node')}, with the GPU Operator's parts",
        f"{counted(len(pods), 'GPU pod')}, with their owners and autoscalers",
        f"the logs of {counted(len(cluster.snapshot.logs), 'pod')}",
        f"the use and health of {counted(len(cluster.gpus), 'GPU')}",
    ]
    return Report(findings, checked, list(coverage.unread(cluster, pods)))


def logs_wanted(cluster: ClusterIndex, subject: Owner | None) -> list[Pod]:
    """Return the pods whose logs are worth fetching. One pod stands for all like it."""
    parts = [it for it in cluster.pods.values() if it.has_failed and part_of(it)]
    parts = list({part_of(each): each for each in parts}.values())
    if subject:
        pods = _worst_first(cluster.pods_of(subject))
        started = [each for each in pods if each.spec.node_name][:_LOGS_FOR_ONE]
        return started + parts if any(each.is_waiting for each in pods) else started
    relevant = (it for it in _gpu_pods(cluster) if it.spec.node_name and not _is_stale(cluster, it))
    by_owner = {cluster.top_of(pod).title: pod for pod in _worst_first(relevant)[::-1]}
    chosen = (
        it for it in by_owner.values() if it.has_failed or len(training.ranks_of(cluster, it)) > 1
    )
    return [*parts, *_worst_first(chosen)][:_LOGS_FOR_ALL]


def _with_what_ended_it(
    cluster: ClusterIndex, subject: Owner, pods: list[Pod], found: list[Found]
) -> list[Found]:
    """Put an owner's deadline, and the preemption that removed its pods, before what followed."""
    lineage = [subject, *cluster.owners_of(subject.metadata)]
    owners, first = [each for each in lineage if each.kind != kinds.POD], list[Found]()
    failures = ((each, owner_failures.failure_of(cluster, each)) for each in owners)
    failed = [(each.title, each.title, cause) for each, cause in failures if cause][:1]
    if failed and failed[0][2].code != "WorkloadFailed":
        # Its pods were killed for it, so how they exited says nothing.
        return failed + [each for each in found if each[2].code not in _OF_BEING_STOPPED]
    found = found or failed
    # A pod that has a node is not explained by what happened to its owner's other pods.
    if owners and (subject.kind != kinds.POD or pods[0].is_waiting):
        top, codes = owners[-1], [cause.code for *_, cause in found]
        if "Evicted" not in codes and (cause := evictions.last_preemption_of(cluster, top, pods)):
            if cause.effective_severity is Severity.NOTE:
                return [*found, (top.title, top.title, cause)]
            first.append((top.title, top.title, cause))
    return first + sorted(found, key=lambda each: each[2].code != "Evicted")


def _unknown_keys(cluster: ClusterIndex, objects: Iterable[Owner]) -> Iterator[Found]:
    return ((it.title, it.title, cause) for it, cause in keys.unknown_keys(cluster, objects))


def _as_owner(pod: Pod) -> Owner:
    return Owner(kinds.POD, pod.metadata)


def _of_pods(
    cluster: ClusterIndex, pods: Iterable[Pod], scope: Scope, is_asked: bool
) -> Iterator[Found]:
    causes_by_signature: dict[object, list[Cause]] = {}
    for pod in pods:
        owner = cluster.top_of(pod).title
        if not pod.is_waiting:
            causes = _of_bound_pod(cluster, pod, is_asked)
        elif (signature := _signature(pod, owner)) in causes_by_signature or len(
            causes_by_signature
        ) >= _PENDING_KINDS_EXAMINED:
            causes = causes_by_signature.get(signature, [])
        else:
            causes = causes_by_signature[signature] = causes_of_waiting(cluster, pod, scope)
        yield from ((pod.title, owner, cause) for cause in causes)


def _of_bound_pod(cluster: ClusterIndex, pod: Pod, is_asked: bool) -> list[Cause]:
    is_current = is_asked or not _is_stale(cluster, pod)
    if is_current and (eviction := evictions.eviction_of(cluster, pod)):
        return [eviction]
    causes = list(failing.causes_of_failure(cluster, pod)) if is_current else []
    causes += training.causes_of_slow_training(cluster, pod, is_asked)
    is_explained = any(
        it.effective_severity is Severity.FAULT or it.code == "GpuFault" for it in causes
    )
    if is_current and not is_explained:
        causes[:0] = symptoms_of(cluster, pod)
    if pod.has_failed and _has_recovered(cluster, pod):
        causes = list(map(_as_warning, causes))
    slowing = slowness.causes_of_slowness(cluster, pod)
    # Batch work on a shared card is meant to take turns, so `doctor` reports only services.
    is_sensitive = is_asked or services.is_replica(pod)
    causes += (each for each in slowing if is_sensitive or each.code != "NoisyNeighbour")
    return causes or list(use.causes_of_low_use(cluster, pod, is_asked))


def _has_recovered(cluster: ClusterIndex, pod: Pod) -> bool:
    runs = [each.state.running for each in pod.statuses if each.failure]
    starts = (each and each.started_at for each in runs)
    is_well = all(it and cluster.now - it.timestamp() > _RECOVERED_AFTER for it in starts)
    return is_well and pod.status.phase == "Running"


def _as_warning(cause: Cause) -> Cause:
    if cause.effective_severity is not Severity.FAULT or cause.code in _STILL_FAULTS_AFTER_RECOVERY:
        return cause
    since = "It was restarted, and has run for over an hour since."
    return replace(cause, severity=Severity.WARNING, evidence=[*cause.evidence, since])


def _risks_of(cluster: ClusterIndex, pods: Iterable[Pod]) -> Iterator[Found]:
    for pod in pods:
        for cause in risks.risks_of_pod(cluster, pod):
            owner = cluster.top_of(pod).title
            yield owner, owner, cause


def _signature(pod: Pod, owner: str) -> object:
    asked = [(it.resources.limits, it.resources.requests) for it in pod.containers]
    spec, about = pod.spec, pod.metadata
    placing = spec.node_selector, spec.affinity, spec.tolerations, spec.scheduler_name
    volume_claims = [
        each.persistent_volume_claim for each in spec.volumes if each.persistent_volume_claim
    ]
    family = owner if about.controller else (about.namespace, about.labels, about.annotations)
    stated = (condition := pod.condition("PodScheduled")) and condition.reason
    return repr((family, asked, placing, volume_claims, spec.scheduling_gates, stated))


def _merged(cluster: ClusterIndex, found: Iterable[Found]) -> list[Finding]:
    merged: dict[tuple[str, str], Finding] = {}
    objects: dict[tuple[str, str], dict[str, None]] = {}
    for title, owner, cause in found:
        key = cause.code, owner if cause.merge_key is None else cause.merge_key
        merged.setdefault(key, cause.of(title, cluster.snapshot.may_administer))
        objects.setdefault(key, {})[title] = None
    for key, finding in merged.items():
        finding.objects = list(objects[key])
    return list(merged.values())


def _worst_first(pods: Iterable[Pod]) -> list[Pod]:
    """Sort pending pods first, then failed ones. The first rank to fail brings down the rest."""

    def rank(pod: Pod) -> tuple[bool, bool, str]:
        ends = (each.failure.finished_at for each in pod.statuses if each.failure)
        return (
            not pod.is_waiting,
            not pod.has_failed,
            str(min(filter(None, ends), default="9")),
        )

    return sorted(pods, key=rank)


def _gpu_pods(cluster: ClusterIndex) -> list[Pod]:
    return [each for each in cluster.pods.values() if is_gpu_pod(each) and not part_of(each)]


def _gpu_workloads(cluster: ClusterIndex) -> Iterator[Owner]:
    for kind in (each for each in kinds.OWNERS if each.name not in ("DaemonSet", "CronJob")):
        for each in cluster.snapshot.all(kind, Workload).values():
            template = each.spec.template
            is_of_gpus = is_gpu_pod(Pod(template.metadata, template.spec)) if template else True
            if is_of_gpus and not any(
                it.is_read for it in cluster.owners_of(each.metadata) if it.kind.name != "CronJob"
            ):
                yield Owner(kind, each.metadata)


def _is_stale(cluster: ClusterIndex, pod: Pod) -> bool:
    """Return whether the pod succeeded, or last failed over a day ago."""
    ends = [it.failure.finished_at for it in pod.statuses if it.failure and it.failure.finished_at]
    last = max((each.timestamp() for each in ends), default=pod.started or cluster.now)
    return pod.status.phase == "Succeeded" or (pod.has_failed and cluster.now - last > _STALE_AFTER)
