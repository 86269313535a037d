"""An owner that its controller has failed, which outlasts its pods."""

from gpuyard.diagnose.causes.line import out_of_time
from gpuyard.diagnose.cluster_index import ClusterIndex, Owner
from gpuyard.diagnose.findings import Cause, quoted
from gpuyard.diagnose.objects import Workload
from gpuyard.kube.api.objects import Metadata
from gpuyard.model.reasons import OutOfTime
from gpuyard.model.units import format_duration

_TIMEOUTS = OutOfTime.code, "DeadlineExceeded"
_CREATED = "Created pod: "
_TIME_TO_FIRST_EVENT = 60.0
_SIGNS_OF_A_NODE = "Scheduled", "Pulling", "Pulled", "Started", "Killing"


def failure_of(cluster: ClusterIndex, owner: Owner) -> Cause | None:
    """Return what the owner's Failed condition says, or the timeout that is stopping its pods."""
    workload = cluster.snapshot.all(owner.kind, Workload).get(owner.metadata.key)
    conditions = workload.status.conditions if workload else []
    failures = (
        each
        for each in conditions
        if each.type == "Failed" or (each.type == "FailureTarget" and each.reason in _TIMEOUTS)
    )
    if not (workload and (failed := next((it for it in failures if it.status == "True"), None))):
        return None
    if failed.reason == OutOfTime.code:
        return out_of_time(failed.message)
    if failed.reason == "DeadlineExceeded":
        return _past_deadline(cluster, owner, workload.spec.deadline)
    message = f"Its controller has given it up: {quoted(failed.message or failed.reason)}"
    fix = "Run it again. With restartPolicy: Never, a failed pod and its log are kept."
    return Cause("WorkloadFailed", message, fix)


def _past_deadline(cluster: ClusterIndex, owner: Owner, seconds: int | None) -> Cause:
    length = f" of {format_duration(seconds)}" if seconds else ""
    message = (
        f"The activeDeadlineSeconds{length} of {owner.kind.name} {owner.metadata.name} ended it"
    )
    fix = (
        "Submit it again with a longer activeDeadlineSeconds. Under gpuyard, use "
        "gpuyard.io/time-limit instead, which counts only the time that it runs."
    )
    evidence = ["That deadline counts the time spent waiting too."]
    if said := _last_word_if_never_bound(cluster, owner):
        message += " while it waited, and it never started"
        evidence.append(f"Its scheduler last said: {quoted(said)}")
    return Cause("DeadlineExceeded", f"{message}.", fix, evidence)


def _last_word_if_never_bound(cluster: ClusterIndex, owner: Owner) -> str | None:
    """Return why its pods waited, if the Events show that none of them was given a node."""
    about, pods = owner.metadata, cluster.pods_of(owner)
    made = cluster.event_messages(owner.kind.name, about, "SuccessfulCreate", "SuccessfulCreatePod")
    names = [*(it.rpartition(_CREATED)[2] for it in made), *(it.metadata.name for it in pods)]
    histories = [
        cluster.events_of("Pod", Metadata(name=name, namespace=about.namespace)) for name in names
    ]
    events = [each for history in histories for each in history]
    has_had_a_node = any(it.spec.node_name for it in pods) or any(
        it.reason in _SIGNS_OF_A_NODE for it in events
    )
    # Events last an hour, so those of an earlier run may be gone with the Event of its creation.
    oldest = min((it.last_seen for it in events), default=0.0)
    is_whole = oldest - (about.created or oldest) < _TIME_TO_FIRST_EVENT
    if has_had_a_node or not is_whole:
        return None
    return next((each.text for each in events if each.reason == "FailedScheduling"), None)
