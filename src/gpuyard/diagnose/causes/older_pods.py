"""A wait that lies with the workload's own older pods, which are stopping or being replaced."""

import json
import shlex

from gpuyard.diagnose.causes.nodes import unreadiness_of
from gpuyard.diagnose.cluster_index import ClusterIndex
from gpuyard.diagnose.findings import Cause, Severity
from gpuyard.diagnose.objects import Pod
from gpuyard.kube.api.foreign_keys import is_gpu_pod
from gpuyard.model.units import format_duration, some

# A pod's deletionTimestamp is the end of its grace period, and the kubelet acts within this.
_OVERDUE_AFTER = 60.0
_ONE_AT_A_TIME = {"spec": {"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}}


def older_pods_of(cluster: ClusterIndex, given: Pod) -> list[Pod]:
    """Return its owner's pods that hold GPUs and are stopping, or are of an earlier rollout."""
    top, about = cluster.top_of(given), given.metadata

    def is_replaced(pod: Pod) -> bool:
        is_earlier = (pod.metadata.created or 0.0) < (about.created or 0.0)
        is_of_another_set = pod.metadata.controller != about.controller
        return top.kind.name == "Deployment" and is_earlier and is_of_another_set

    running = (it for it in cluster.pods_of(top) if it.occupies_node and is_gpu_pod(it))
    return [each for each in running if each.metadata.deletion_timestamp or is_replaced(each)]


def held_by_older_pods(cluster: ClusterIndex, given: Pod, older: list[Pod]) -> Cause:
    """Return the cause for a pod that these older pods of its own are in the way of."""
    top, names = cluster.top_of(given), some(each.metadata.name for each in older)
    ends = {
        each.metadata.name: end.timestamp()
        for each in older
        if (end := each.metadata.deletion_timestamp)
    }
    if len(ends) < len(older):
        return Cause(
            "OlderPods",
            f"The replicas that its Deployment's rollout replaces still hold their GPUs: {names}.",
            f"Let the rollout stop an old replica first: kubectl patch {top.for_kubectl} "
            f"-p {shlex.quote(json.dumps(_ONE_AT_A_TIME))}",
            severity=Severity.WARNING,
        )
    message = f"Its workload's older pods are still stopping: {names}."
    first = min(older, key=lambda each: ends[each.metadata.name])
    if (late := cluster.now - ends[first.metadata.name]) < _OVERDUE_AFTER:
        return Cause("OlderPods", message, "Wait for their grace period to end.")
    node = cluster.nodes.get(first.spec.node_name)
    unready = unreadiness_of(cluster, node) if node else None
    which = shlex.join(["-n", first.metadata.namespace, f"pod/{first.metadata.name}"])
    return Cause(
        "OlderPods",
        message,
        "Look for a finalizer on it. Once you know that its process has ended: "
        f"kubectl delete {which} --force",
        [
            f"The grace period of {first.metadata.name} ended {format_duration(late)} ago.",
            unready.message if unready else "",
        ],
        severity=Severity.WARNING,
    )
