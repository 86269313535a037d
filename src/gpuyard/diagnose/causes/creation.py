"""Why an owner has fewer pods than it wants."""

import json
import shlex
from collections.abc import Iterator

from gpuyard.diagnose import kinds
from gpuyard.diagnose.causes.admission import refusal_of
from gpuyard.diagnose.cluster_index import ClusterIndex, Owner
from gpuyard.diagnose.findings import Cause
from gpuyard.diagnose.objects import Workload
from gpuyard.kube.api.foreign_keys import KUEUE_QUEUE
from gpuyard.kube.api.objects import Object
from gpuyard.kube.api.suspension import SUSPENDED
from gpuyard.kube.translate.integrations.job_backoff import describe_backoff
from gpuyard.kube.translate.integrations.jobs import JobObject

_COUNTED = "Deployment", "ReplicaSet", "StatefulSet", "ReplicationController"


def pods_wanted(cluster: ClusterIndex, owner: Owner) -> int | None:
    """Return how many pods the owner wants, or None for a kind that we cannot count for."""
    key, workload = owner.metadata.key, _workload(cluster, owner)
    if workload and any(
        it.type in ("Complete", "Failed", "FailureTarget", "Succeeded") and it.status == "True"
        for it in workload.status.conditions
    ):
        return 0
    if owner.kind == kinds.JOB and (job := cluster.snapshot.all(kinds.JOB, JobObject).get(key)):
        return job.left or job.spec.parallelism
    return workload.spec.replicas if workload and owner.kind.name in _COUNTED else None


def causes_of_missing_pods(
    cluster: ClusterIndex, owner: Owner, is_known_incomplete: bool = False
) -> Iterator[Cause]:
    """Yield why the owner lacks pods. Old Events count only while pods are missing."""
    workload, wanted = _workload(cluster, owner), pods_wanted(cluster, owner)
    if wanted == 0:
        return
    if workload and (suspension := workload.spec.suspension) and owner.kind.name != "CronJob":
        yield _suspended(owner, suspension)
        return
    family = [owner, *_descendants(cluster, owner)]
    lacking = [
        it for it in family if _lacks_pods(cluster, it) or (it is owner and is_known_incomplete)
    ]
    for each in lacking:
        if cause := refusal_of(cluster, each, _workload(cluster, each)):
            yield cause
            return
    yield from filter(None, (_backoff_of(cluster, each) for each in lacking))


def _lacks_pods(cluster: ClusterIndex, owner: Owner) -> bool:
    wanted, present = (
        pods_wanted(cluster, owner),
        sum(not it.has_ended for it in cluster.pods_of(owner)),
    )
    return present < wanted if wanted is not None else not cluster.pods_of(owner)


def _descendants(cluster: ClusterIndex, owner: Owner) -> list[Owner]:
    stored = ((kind, cluster.snapshot.all(kind, Object)) for kind in kinds.OWNERS)
    return [
        Owner(kind, each.metadata)
        for kind, objects in stored
        for each in objects.values()
        if each.metadata.namespace == owner.metadata.namespace and each.metadata.owner_references
        if any(above.title == owner.title for above in cluster.owners_of(each.metadata))
    ]


def _workload(cluster: ClusterIndex, owner: Owner) -> Workload | None:
    return cluster.snapshot.all(owner.kind, Workload).get(owner.metadata.key)


def _backoff_of(cluster: ClusterIndex, owner: Owner) -> Cause | None:
    job = cluster.snapshot.all(kinds.JOB, JobObject).get(owner.metadata.key)
    if owner.kind != kinds.JOB or not (job and (message := describe_backoff(job))):
        return None
    fix = (
        "Wait, or run the Job anew. A preemption by gpuyard causes no back-off, unless the Job's "
        "podFailurePolicy counts DisruptionTarget or gpuyard may not patch its pods."
    )
    return Cause("JobBackingOff", message, fix)


def _suspended(owner: Owner, suspension: str) -> Cause:
    if queue := owner.metadata.labels.get(KUEUE_QUEUE):
        where = shlex.quote(owner.metadata.namespace)
        message = f"It is suspended until Kueue admits it from the queue {queue}."
        return Cause(
            "Suspended",
            message,
            f"See what it waits for: kubectl describe workloads -n {where}",
            (),
            queue,
        )
    if SUSPENDED in owner.metadata.labels:
        message = (
            "gpuyard has suspended it for a preemption, and resumes it once its pods are gone."
        )
        fix = f"Wait. If that lasts, see what its Events say: kubectl describe {owner.for_kubectl}"
        return Cause("Suspended", message, fix)
    patch = json.dumps([{"op": "replace", "path": suspension, "value": False}])
    fix = f"kubectl patch {owner.for_kubectl} --type=json -p {shlex.quote(patch)}"
    return Cause("Suspended", "It is suspended, and so makes no pods.", fix)
