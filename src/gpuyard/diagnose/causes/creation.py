"""Why an owner has fewer pods than it wants."""

import json
import re
import shlex
from collections.abc import Iterator

from gpuyard.diagnose import kinds
from gpuyard.diagnose.case import Case, Owner
from gpuyard.diagnose.findings import Cause, quoted, some
from gpuyard.diagnose.objects import LimitRange, Pod, PodSpec, ResourceQuota, Workload
from gpuyard.kube.amounts import default_requests, pod_amounts, read_amounts
from gpuyard.kube.declarations.jobs import JobObject
from gpuyard.kube.declarations.words import KUEUE_QUEUE
from gpuyard.kube.objects import Object
from gpuyard.model.resources import PODS, describe

_REFUSALS = {
    "QuotaExceeded": re.compile(r"(?:exceeded|failed) quota: ([\w.-]+)"),
    "LimitRangeViolated": re.compile(
        r"(?:m(?:ax|in)imum \S+ usage|limit to request ratio) per (\w+)"
    ),
    "NoPriorityClass": re.compile(r"no PriorityClass with name ([\w.-]+)"),
    "NoRuntimeClass": re.compile(r'RuntimeClass \\?"([\w.-]+)\\?" not found'),
}
_BUILT_IN_CLASSES = "system-cluster-critical", "system-node-critical"
_COUNTED = "Deployment", "ReplicaSet", "StatefulSet", "ReplicationController"


def pods_wanted(case: Case, owner: Owner) -> int | None:
    """None for a kind that we cannot count for."""
    key, workload = owner.metadata.key, _workload(case, owner)
    if workload and any(
        it.type in ("Complete", "Failed", "Succeeded") and it.status == "True"
        for it in workload.status.conditions
    ):
        return 0
    if owner.kind == kinds.JOB and (job := case.snapshot.all(kinds.JOB, JobObject).get(key)):
        return job.left or job.spec.parallelism
    return workload.spec.replicas if workload and owner.kind.name in _COUNTED else None


def causes_of_lack(case: Case, owner: Owner, is_known_to_lack: bool = False) -> Iterator[Cause]:
    """Events outlast their cause, so they count only while pods are missing."""
    workload, wanted = _workload(case, owner), pods_wanted(case, owner)
    if wanted == 0:
        return
    if workload and (suspension := workload.spec.suspension) and owner.kind.name != "CronJob":
        yield _suspended(owner, suspension)
        return
    family = [owner, *_descendants(case, owner)]
    lacking = [it for it in family if _lacks_pods(case, it) or (it is owner and is_known_to_lack)]
    for each in lacking:
        if cause := _from_refusal(case, each) or next(_from_rules(case, each), None):
            yield cause
            return


def failure_of(case: Case, owner: Owner) -> Iterator[Cause]:
    """Its controller's word, which is all that is left once its pods are deleted."""
    workload = _workload(case, owner)
    for each in workload.status.conditions if workload else ():
        if each.type == "Failed" and each.status == "True":
            message = f"Its controller has given it up: {quoted(each.message or each.reason)}"
            fix = "Run it again. With restartPolicy: Never, a failed pod and its log are kept."
            yield Cause("WorkloadFailed", message, fix)


def _lacks_pods(case: Case, owner: Owner) -> bool:
    wanted, present = pods_wanted(case, owner), sum(not it.has_ended for it in case.pods_of(owner))
    return present < wanted if wanted is not None else not case.pods_of(owner)


def _descendants(case: Case, owner: Owner) -> list[Owner]:
    stored = ((kind, case.snapshot.all(kind, Object)) for kind in kinds.OWNERS)
    return [
        Owner(kind, each.metadata)
        for kind, objects in stored
        for each in objects.values()
        if each.metadata.namespace == owner.metadata.namespace and each.metadata.owner_references
        if any(above.title == owner.title for above in case.owners_of(each.metadata))
    ]


def _workload(case: Case, owner: Owner) -> Workload | None:
    return case.snapshot.all(owner.kind, Workload).get(owner.metadata.key)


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
    patch = json.dumps([{"op": "replace", "path": suspension, "value": False}])
    fix = f"kubectl patch {owner.for_kubectl} --type=json -p {shlex.quote(patch)}"
    return Cause("Suspended", "It is suspended, and so makes no pods.", fix)


def _from_refusal(case: Case, owner: Owner) -> Cause | None:
    workload = _workload(case, owner)
    conditions = workload.status.conditions if workload else []
    said = [it.message for it in conditions if it.type == "ReplicaFailure" and it.status == "True"]
    said += case.told_to(owner.kind.name, owner.metadata, "FailedCreate", "FailedCreatePod")
    if not said:
        return None
    evidence = f"{owner.title} was told: {quoted(said[0], 500)}"
    for code, pattern in _REFUSALS.items():
        if match := pattern.search(said[0]):
            return _refused(code, match[1], owner, evidence)
    message = "The API server refuses the pods that it makes."
    return Cause("CreationRefused", message, "Mend what the refusal names.", [evidence])


def _from_rules(case: Case, owner: Owner) -> Iterator[Cause]:
    """What admission would say, for when the Events are gone."""
    if not ((workload := _workload(case, owner)) and (template := workload.spec.template)):
        return
    spec, snapshot, namespace = template.spec, case.snapshot, owner.metadata.namespace
    default_requests(spec)
    for code, kind, name in (
        ("NoPriorityClass", kinds.PRIORITY_CLASS, spec.priority_class_name),
        ("NoRuntimeClass", kinds.RUNTIME_CLASS, spec.runtime_class_name),
    ):
        known = snapshot.all(kind, Object)
        if name and snapshot.has(kind) and name not in (*known, *_BUILT_IN_CLASSES):
            yield _refused(code, name, owner, f"There are: {some(known) or 'none'}.")
    for limits in snapshot.all(kinds.LIMIT_RANGE, LimitRange).values():
        if limits.metadata.namespace == namespace and (
            breach := next(_breaches(spec, limits), None)
        ):
            yield _refused("LimitRangeViolated", "Container", owner, breach)
    asked = pod_amounts(Pod(template.metadata, spec), []) | {PODS: 1}
    for quota in snapshot.all(kinds.QUOTA, ResourceQuota).values():
        if quota.metadata.namespace == namespace and not (
            quota.spec.scopes or quota.spec.scope_selector
        ):
            hard, used = (
                read_amounts({key.removeprefix("requests."): it for key, it in each.items()}, [])
                for each in (quota.status.hard or quota.spec.hard, quota.status.used)
            )
            for name in (it for it in hard if asked.get(it) and used[it] + asked[it] > hard[it]):
                figures = (describe(name, n) for n in (asked[name], used[name], hard[name]))
                evidence = "A pod needs {}, and {} of {} are used.".format(*figures)
                yield _refused("QuotaExceeded", quota.metadata.name, owner, evidence)


def _breaches(spec: PodSpec, limits: LimitRange) -> Iterator[str]:
    for limit in (each for each in limits.spec.limits if each.type == "Container"):
        most, least = read_amounts(limit.max, []), read_amounts(limit.min, [])
        for each in spec.containers:
            for name, amount in read_amounts(
                each.resources.requests | each.resources.limits, []
            ).items():
                if amount > most.get(name, amount) or amount < least.get(name, 0):
                    bound = describe(
                        name, most[name] if amount > most.get(name, amount) else least[name]
                    )
                    yield (
                        f"{each.name} asks for {describe(name, amount)}, and "
                        f"{limits.metadata.name} sets {bound}."
                    )


def _refused(code: str, name: str, owner: Owner, evidence: str) -> Cause:
    namespace = owner.metadata.namespace
    where, edit = shlex.quote(namespace), f"kubectl edit {owner.for_kubectl}"
    message, fix = {
        "QuotaExceeded": (
            f"the ResourceQuota {name} does not allow them",
            f"Ask for less, or raise it: kubectl edit resourcequota {shlex.quote(name)} -n {where}",
        ),
        "LimitRangeViolated": (
            f"they are outside a LimitRange of {namespace}",
            f"Bring their resources within it: kubectl describe limitrange -n {where}",
        ),
        "NoPriorityClass": (
            f"the PriorityClass {name} does not exist",
            f"Correct priorityClassName, or: kubectl create priorityclass {shlex.quote(name)} "
            "--value=1000",
        ),
        "NoRuntimeClass": (
            f"the RuntimeClass {name} does not exist",
            f"Create it, or remove runtimeClassName, which CDI does not need: {edit}",
        ),
    }[code]
    return Cause(
        code, f"Its pods are not created: {message}.", fix, [evidence], f"{namespace}/{name}"
    )
