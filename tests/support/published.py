"""The examples that KAI, Volcano and Kueue publish, and what each of them means by one."""

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import yaml

from gpuyard.kube.api.foreign_keys import KAI, KUEUE, KUEUE_QUEUE

TRAINING_KINDS = "PyTorchJob", "TFJob", "JAXJob", "XGBoostJob", "PaddleJob", "MPIJob"
WORKLOADS = {
    *("Pod", "Job", "CronJob", "JobFlow", "Deployment", "ReplicaSet", "StatefulSet"),
    *("JobSet", "RayJob", "RayCluster", *TRAINING_KINDS),
}
NEEDING_AN_OPERATOR = {
    *("AppWrapper", "ComputeDomain", "LeaderWorkerSet", "PipelineRun", "RayService", "Sandbox"),
    *("SparkApplication", "Workflow"),
}
"""Kinds that make pods, and whose operator has no stand-in here that follows any manifest."""
SETTINGS = {
    *("Namespace", "PriorityClass", "Topology", "JobTemplate"),
    *("Queue", "ResourceFlavor", "ClusterQueue", "LocalQueue"),
}


class Example(NamedTuple):
    """A file with work in it."""

    root: Path
    file: Path

    @property
    def name(self):
        return f"{self.root.parent.name}/{self.file.relative_to(self.root).with_suffix('')}"

    @property
    def documents(self):
        return documents_in(self.file)

    @property
    def workloads(self):
        return [each for each in self.documents if each["kind"] in WORKLOADS]

    def setting_files(self):
        """Return the files that define what it names. Of several, the nearest counts."""

        keys = {key for key, _ in items_in(self.documents)}

        def nearness(file):
            alike = os.path.commonprefix([file, self.file])  # noqa: RUF071, as names begin alike
            return len(alike), len(keys.intersection(values_in(documents_in(file))))

        examples = {each.file for each in examples_in(self.root)}
        others = [each for each in files_in(self.root) if each not in examples]
        others.sort(key=nearness, reverse=True)
        named, defined, found = (
            set(values_in(self.documents)) - {"default"},
            _defined_in(self.file),
            [],
        )
        for file in others:
            if any(name in named for _, name in _defined_in(file) - defined):
                found.append(file)
                defined |= _defined_in(file)
        return found


class Meaning(NamedTuple):
    """What a peer would do with an example."""

    pods: int
    together: int
    """How many of them must start at once."""
    queues: set[str]


@cache
def files_in(root):
    return sorted(root.rglob("*.yaml"))


@cache
def documents_in(file):
    found = yaml.load_all(file.read_text(), yaml.CSafeLoader)
    return [each for each in found if isinstance(each, dict) and "kind" in each]


def examples_in(root):
    making_pods = WORKLOADS | NEEDING_AN_OPERATOR
    files = (it for it in files_in(root) if making_pods & {doc["kind"] for doc in documents_in(it)})
    return [Example(root, each) for each in files]


def _defined_in(file):
    return {
        (it["kind"], it["metadata"]["name"]) for it in documents_in(file) if it["kind"] in SETTINGS
    }


def items_in(part):
    """Yield each key at any depth, with its value."""
    if isinstance(part, dict):
        yield from part.items()
    if isinstance(part, dict | list):
        for each in part.values() if isinstance(part, dict) else part:
            yield from items_in(each)


def values_in(part, *keys):
    """Return the text and the numbers under these keys at any depth, or else under any key."""
    found = (value for key, value in items_in(part) if key in keys or not keys)
    return [each for each in found if isinstance(each, str | int)]


def pods_of(workload):
    """Return how many pods it has at once, and the fewest with which it can work."""
    kind, spec = workload["kind"], workload["spec"]
    if kind == "CronJob":
        return pods_of(workload | {"kind": "Job", "spec": spec["jobTemplate"]["spec"]})
    if "tasks" in spec:
        return sum(each["replicas"] for each in spec["tasks"]), spec["minAvailable"]
    if kind == "Job":
        return (spec.get("parallelism", 1),) * 2
    if kind == "JobSet":
        jobs = spec["replicatedJobs"]
        return (
            sum(it.get("replicas", 1) * it["template"]["spec"]["parallelism"] for it in jobs),
        ) * 2
    if kind in TRAINING_KINDS:
        pods = sum(values_in(spec, "replicas"))
        return pods, spec.get("elasticPolicy", {}).get("minReplicas", pods)
    if kind.startswith("Ray"):
        return tuple(1 + sum(values_in(spec, key)) for key in ("replicas", "minReplicas"))
    return spec.get("replicas", 1), 1


def meaning_under_kai(example, settings):
    sizes = [pods_of(each) for each in example.workloads]
    stated = values_in(example.documents, f"{KAI}batch-min-member")
    together = int(stated[0]) if stated else sizes[0][1]
    if example.workloads[0]["kind"] == "Job" and not stated:
        together = 1
    groups = [each["spec"] for each in example.documents if each["kind"] == "PodGroup"]
    for spec in groups:
        subgroups = sorted(each["minMember"] for each in spec.get("subGroups", ()))
        together = spec.get("minMember") or sum(subgroups[: spec.get("minSubGroup")])
    queues = values_in(groups, "queue") or values_in(example.documents, f"{KAI}queue")
    return Meaning(sum(pods for pods, _ in sizes), together, set(queues))


def meaning_under_volcano(example, settings):
    sizes = [pods_of(each) for each in example.workloads]
    named = values_in(example.documents, "queue", "scheduling.volcano.sh/queue-name")
    is_volcanos = "volcano" in values_in([example.documents, settings], "schedulerName")
    queues = set(named or ["default"]) if is_volcanos else set()
    return Meaning(sum(pods for pods, _ in sizes), min(least for _, least in sizes), queues)


def meaning_under_kueue(example, settings):
    sizes, documents = [pods_of(each) for each in example.workloads], example.documents
    stated = values_in(documents, f"{KUEUE}job-min-parallelism", f"{KUEUE}pod-group-total-count")
    pods, together = sum(pods for pods, _ in sizes), min(least for _, least in sizes)
    (named,) = set(values_in(documents, KUEUE_QUEUE))
    by_name = {each["metadata"].get("name"): each for each in (*settings, *documents)}
    queue = by_name[named]["spec"]["clusterQueue"]
    if values_in(documents, f"{KUEUE}job-min-parallelism"):  # It gets what the quota allows.
        quotas = by_name[queue]["spec"]["resourceGroups"][0]["flavors"][0]["resources"]
        (cpus,) = (each["nominalQuota"] for each in quotas if each["name"] == "cpu")
        pods = min(pods, cpus // int(values_in(documents, "cpu")[0]))
    return Meaning(pods, int(stated[0]) if stated else together, {queue})


MEANINGS = {
    "kai": meaning_under_kai,
    "volcano": meaning_under_volcano,
    "kueue": meaning_under_kueue,
}
