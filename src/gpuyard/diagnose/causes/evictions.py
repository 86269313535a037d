"""The preemption or other eviction that removed a pod, in the words of its scheduler's Event."""

from collections.abc import Iterable

from gpuyard.diagnose.cluster_index import ClusterIndex, Owner
from gpuyard.diagnose.findings import Cause, Severity
from gpuyard.diagnose.objects import Event, Pod
from gpuyard.kube.api.events import moment_in_words
from gpuyard.model.units import counted, some

# kube-scheduler's reason, and that of Volcano and KAI.
_OF_OTHER_SCHEDULERS = "Preempted", "Evict"
_REPLACED = "Its owner makes new pods, which wait their turn. Have them resume from checkpoints."
_NOT_REPLACED = "Submit it again. Run it as a Job, which replaces an evicted pod."


def evictions_among(events: Iterable[Event]) -> list[Event]:
    """Return the evictions among a pod's or an owner's Events.

    Besides a bind, they are all that gpuyard records there as Normal, whatever the rule is called.
    """
    return [
        each
        for each in events
        if each.reason in _OF_OTHER_SCHEDULERS
        or (each.is_from_gpuyard and each.type == "Normal" and each.reason != "Scheduled")
    ]


def eviction_of(cluster: ClusterIndex, pod: Pod) -> Cause | None:
    """Return the eviction of a pod that is stopping or has ended."""
    if not (pod.metadata.deletion_timestamp or pod.has_ended):
        return None
    if not (events := evictions_among(cluster.events_of("Pod", pod.metadata))):
        return None
    node = pod.spec.node_name
    heirs = some(each.metadata.key for each in cluster.nominees.get(node, ()))
    nominated = f"Its node {node} is now held for {heirs}." if heirs else ""
    fix = _REPLACED if pod.metadata.controller else _NOT_REPLACED
    first, *later = reversed(events)  # A later one only shortens its grace period.
    return Cause("Evicted", _in_words(first), fix, [*(it.text for it in later), nominated])


def eviction_of_gone_pod(events: list[Event]) -> Cause:
    """Return the cause for a pod of which only these evictions are left, the newest first."""
    fix = "If it had an owner, ask why of that. Otherwise submit it again."
    first = [each for each in events if each.about.uid == events[0].about.uid][-1]
    return Cause("Evicted", f"It is gone. {_in_words(first)}", fix)


def last_preemption_of(cluster: ClusterIndex, owner: Owner, pods: list[Pod]) -> Cause | None:
    """Return the latest preemption among an owner's Events, which outlast its pods."""
    if not (events := evictions_among(cluster.events_of(owner.kind.name, owner.metadata))):
        return None
    count = f"Its Events tell of {counted(len(events), 'preemption')}." if events[1:] else ""
    if pods and not any(it.is_waiting or it.metadata.deletion_timestamp for it in pods):
        fix = "Nothing is needed, if it resumed from a checkpoint."
        evidence = [count, "None of its pods waits now."]
        return Cause("Evicted", _in_words(events[0]), fix, evidence, severity=Severity.NOTE)
    return Cause("Evicted", _in_words(events[0]), _REPLACED, [count])


def _in_words(event: Event) -> str:
    who = "gpuyard" if event.is_from_gpuyard else "Its scheduler"
    whom = "it" if event.about.kind == "Pod" else f"pods of {event.about.kind} {event.about.name}"
    when = f" on {moment_in_words(event.last_seen)}" if event.last_seen else ""
    return f"{who} evicted {whom}{when}, with the reason {event.reason}. {event.text}"
