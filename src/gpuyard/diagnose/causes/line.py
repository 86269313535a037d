"""What a waiting pod's own scheduler says of it, as a cause."""

import re
from datetime import datetime

from gpuyard.diagnose import objects
from gpuyard.diagnose.causes.older_pods import held_by_older_pods, older_pods_of
from gpuyard.diagnose.cluster_index import ClusterIndex
from gpuyard.diagnose.findings import Cause
from gpuyard.kube.api.events import moment_in_words
from gpuyard.kube.api.job_rows import JobRow
from gpuyard.model import reasons
from gpuyard.model.advance_reservations import KEPT_BY

NOMINATED = reasons.RoomHeld.code, reasons.NodeOrdered.code, reasons.NodeRepartitioning.code
CORRECT_IT = "Correct its manifest, or create what it names."

_OF_CAPACITY = "", "Unschedulable", reasons.NoRoom.code, reasons.GangDoesNotFit.code
_SEE_THE_CLAIM = "Create the volume claim, or see what is wrong with it with kubectl describe pvc."
_OF_GPUYARD: dict[str, tuple[str, str, str]] = {
    **dict.fromkeys(
        (*NOMINATED, reasons.AwaitingCard.code, reasons.Behind.code), ("RoomComing", "Wait.", "")
    ),
    reasons.OverLimit.code: (
        "QueueLimit",
        "Wait, ask for less, or stop other work of yours.",
        "raise the limit.",
    ),
    reasons.ProtectedCap.code: (
        "QueueLimit",
        "Remove gpuyard.io/preemptible: false.",
        "raise its queue's guarantee.",
    ),
    reasons.VolumeClaimUnusable.code: ("VolumeNotReady", _SEE_THE_CLAIM, ""),
    reasons.GangIncomplete.code: (
        "GangIncomplete",
        "Have the missing pods made, or lower the gang's size.",
        "",
    ),
    reasons.Held.code: ("Held", "Let it start with `gpuyard release`.", ""),
    reasons.OwnerUnknown.code: ("PodRejected", CORRECT_IT, "let gpuyard read that kind."),
    reasons.BindRefused.code: ("PodRejected", "Fix what the refusal names.", ""),
}
"""A condition's reason, with the code and the two fixes that it stands for."""
_OF_KUBE_SCHEDULER = {
    r"persistentvolumeclaim|unbound immediate": ("VolumeNotReady", _SEE_THE_CLAIM, ""),
    r"Insufficient|Too many pods": ("InLine", "Wait, or ask for less.", "add nodes."),
    r"volume node affinity": (
        "VolumeElsewhere",
        "Copy the data to a new volume claim.",
        "add a GPU node where the volume is.",
    ),
    r"node affinity/selector": ("NoMatchingNode", "Correct its selector.", "add such a node."),
    r"pod (anti-)?affinity|topology spread|free ports": ("PeerRules", "Loosen that rule.", ""),
    r"untolerated taint": ("Tainted", "If it may use those nodes, tolerate the taint.", ""),
}
"""The same by the words of its message. The filter that ruled out the likeliest nodes is first."""


def scheduler_message(cluster: ClusterIndex, given: objects.Pod) -> str:
    if condition := given.condition("PodScheduled"):
        return condition.message
    return next(iter(cluster.event_messages("Pod", given.metadata, "FailedScheduling")), "")


def stated_cause(cluster: ClusterIndex, given: objects.Pod) -> Cause | None:
    """Return what gpuyard's condition says, unless that is nothing or a plain lack of capacity."""
    condition, said = given.condition("PodScheduled"), scheduler_message(cluster, given)
    reason = condition.reason if condition else ""
    if reason == reasons.OutOfTime.code:
        return out_of_time(said)
    if KEPT_BY in said and reason not in NOMINATED:
        return kept_by_reservation(said)
    if reason in _OF_CAPACITY:
        return None
    if reason == reasons.GangRestarting.code:
        if older := older_pods_of(cluster, given):
            return held_by_older_pods(cluster, given, older)
        return Cause("OlderPods", said, "Wait for their grace period to end.")
    code, fix, admin_fix = _OF_GPUYARD.get(reason, ("PodRejected", CORRECT_IT, ""))
    return Cause(code, said, fix, (), "" if code == "RoomComing" else None, admin_fix=admin_fix)


def in_line(cluster: ClusterIndex, given: objects.Pod, said: str) -> Cause:
    """Return the cause for a pod of gpuyard's that waits for capacity which could not be read."""
    names = {given.metadata.name, *(it.metadata.name for it in cluster.owners_of(given.metadata))}
    rows = (it for it in cluster.snapshot.jobs if it.position)
    row = next((it for it in rows if it.name in names), None)
    if re.search(r"Of [\d,]+ nodes?: ", said) and " free" not in said:
        fix = "No node suits it as it is, so change what rules them out."
        return Cause("InLine", said, fix, admin_fix="add a node that suits it.")
    top = cluster.top_of(given).for_kubectl
    fix = f"Wait, or ask for less. To put it first among your own work: gpuyard top {top}"
    return Cause("InLine", said, fix, [_place_of(row)] if row else ())


def by_another_scheduler(scheduler: str, said: str) -> Cause:
    """Return the cause that another scheduler's message stands for, with no nodes to check it."""
    message = f"Its scheduler {scheduler} says: {said}"
    for words, (code, fix, admin_fix) in _OF_KUBE_SCHEDULER.items():
        if re.search(words, said):
            return Cause(code, message, fix, admin_fix=admin_fix)
    look = "run this again with nodes and all pods, or look at that scheduler's queues."
    return Cause("SchedulerDeclines", message, "", admin_fix=look)


def out_of_time(said: str) -> Cause:
    return Cause("TimeLimitExceeded", said, "Submit it again, with a longer gpuyard.io/time-limit.")


def kept_by_reservation(said: str) -> Cause:
    fix = (
        "Wait for its end. Before its start, submit the work with a gpuyard.io/time-limit that "
        'ends in time, or with gpuyard.io/preemptible: "true".'
    )
    return Cause("NodesReserved", said, fix)


def _place_of(row: JobRow) -> str:
    start = "Its start cannot be estimated"
    if row.estimated_start:
        moment = datetime.fromisoformat(row.estimated_start).timestamp()
        start = f"It should start at about {moment_in_words(moment)}"
    return f"It is number {row.position:,} in the line of queue {row.queue}. {start}."
