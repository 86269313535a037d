"""Why the API server refuses an owner's pods: a quota, a limit, or a class that is missing."""

import re
import shlex
from collections.abc import Iterator, Mapping

from gpuyard.diagnose import kinds
from gpuyard.diagnose.cluster_index import ClusterIndex, Owner
from gpuyard.diagnose.findings import Cause, quoted
from gpuyard.diagnose.objects import LimitRange, Pod, PodSpec, ResourceQuota, Workload
from gpuyard.kube.api.objects import Object
from gpuyard.kube.translate.amounts import default_requests, pod_amounts, read_amounts
from gpuyard.model.resources import PODS, describe
from gpuyard.model.units import some

_REFUSALS = {
    "QuotaExceeded": re.compile(r"(?:exceeded|failed) quota: ([\w.-]+)"),
    "LimitRangeViolated": re.compile(
        r"(?:m(?:ax|in)imum \S+ usage|limit to request ratio) per (\w+)"
    ),
    "NoPriorityClass": re.compile(r"no PriorityClass with name ([\w.-]+)"),
    "NoRuntimeClass": re.compile(r'RuntimeClass \\?"([\w.-]+)\\?" not found'),
}
_BUILT_IN_CLASSES = "system-cluster-critical", "system-node-critical"


def refusal_of(cluster: ClusterIndex, owner: Owner, workload: Workload | None) -> Cause | None:
    """Return why the API server refuses the owner's pods, if it does."""
    return _from_events(cluster, owner, workload) or next(
        _predicted(cluster, owner, workload), None
    )


def _from_events(cluster: ClusterIndex, owner: Owner, workload: Workload | None) -> Cause | None:
    conditions = workload.status.conditions if workload else []
    said = [it.message for it in conditions if it.type == "ReplicaFailure" and it.status == "True"]
    said += cluster.event_messages(
        owner.kind.name, owner.metadata, "FailedCreate", "FailedCreatePod"
    )
    if not said:
        return None
    evidence = f"{owner.title} was told: {quoted(said[0], 500)}"
    for code, pattern in _REFUSALS.items():
        if match := pattern.search(said[0]):
            return _refused(code, match[1], owner, evidence)
    message = "The API server refuses the pods that it makes."
    return Cause("CreationRefused", message, "Fix what the refusal names.", [evidence])


def _predicted(cluster: ClusterIndex, owner: Owner, workload: Workload | None) -> Iterator[Cause]:
    """Yield what admission would say of the pod template, for when the Events are gone."""
    if not (workload and (template := workload.spec.template)):
        return
    spec, snapshot, namespace = template.spec, cluster.snapshot, owner.metadata.namespace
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
        if quota.metadata.namespace == namespace:
            for excess in _excesses(asked, quota):
                yield _refused("QuotaExceeded", quota.metadata.name, owner, excess)


def _excesses(asked: Mapping[str, int], quota: ResourceQuota) -> Iterator[str]:
    if quota.spec.scopes or quota.spec.scope_selector:
        return
    hard, used = (
        read_amounts({key.removeprefix("requests."): it for key, it in each.items()}, [])
        for each in (quota.status.hard or quota.spec.hard, quota.status.used)
    )
    for name in (it for it in hard if asked.get(it) and used[it] + asked[it] > hard[it]):
        figures = (describe(name, n) for n in (asked[name], used[name], hard[name]))
        yield "A pod needs {}, and {} of {} are used.".format(*figures)


def _breaches(spec: PodSpec, limits: LimitRange) -> Iterator[str]:
    for limit in (each for each in limits.spec.limits if each.type == "Container"):
        most, least = read_amounts(limit.max, []), read_amounts(limit.min, [])
        for each in spec.containers:
            asked = read_amounts(each.resources.requests | each.resources.limits, [])
            for name, amount in asked.items():
                is_above = amount > most.get(name, amount)
                if is_above or amount < least.get(name, 0):
                    bound = describe(name, most[name] if is_above else least[name])
                    yield (
                        f"{each.name} asks for {describe(name, amount)}, and "
                        f"{limits.metadata.name} sets {bound}."
                    )


def _refused(code: str, name: str, owner: Owner, evidence: str) -> Cause:
    namespace = owner.metadata.namespace
    where = shlex.quote(namespace)
    message, fix, admin_fix = {
        "QuotaExceeded": (
            f"the ResourceQuota {name} does not allow them",
            "Ask for less.",
            f"raise it: kubectl edit resourcequota {shlex.quote(name)} -n {where}",
        ),
        "LimitRangeViolated": (
            f"they are outside a LimitRange of {namespace}",
            f"Bring their resources within it: kubectl describe limitrange -n {where}",
            "",
        ),
        "NoPriorityClass": (
            f"the PriorityClass {name} does not exist",
            "Correct priorityClassName.",
            f"create it: kubectl create priorityclass {shlex.quote(name)} --value=1000",
        ),
        "NoRuntimeClass": (
            f"the RuntimeClass {name} does not exist",
            "Remove runtimeClassName, which CDI does not need.",
            "create the class.",
        ),
    }[code]
    return Cause(
        code,
        f"Its pods are not created: {message}.",
        fix,
        [evidence],
        f"{namespace}/{name}",
        admin_fix=admin_fix,
    )
