"""Asking the controller's history, or the Events, about a workload or a pod that is gone."""

from gpuyard.diagnose import kinds
from gpuyard.diagnose.causes.ended import how_it_ended
from gpuyard.diagnose.causes.evictions import eviction_of_gone_pod, evictions_among
from gpuyard.diagnose.cluster_index import ClusterIndex
from gpuyard.diagnose.findings import Report
from gpuyard.diagnose.objects import Event
from gpuyard.diagnose.subjects import kind_and_name
from gpuyard.errors import GpuyardError
from gpuyard.kube.api.job_rows import PastJob
from gpuyard.kube.api.queries import ask
from gpuyard.kube.client.rest import Api

# The name may be a typing error, in a cluster where no controller runs.
_PATIENCE = 3.0


async def from_history(api: Api, namespace: str, named: str) -> Report | None:
    """Return how it ended, or None if there is no controller or history to say."""
    kind, name = kind_and_name(named)
    kind = "" if kind == namespace else kind
    try:
        past = await ask(api, namespace, "past", list[PastJob], _PATIENCE, kind=kind, name=name)
    except GpuyardError:
        return None
    if not past:
        return None
    title = f"{past[0].job.kind if past[0].job.name == name else 'Pod'}/{namespace}/{name}"
    return Report([how_it_ended(past[0]).of(title)], ["the controller's history"], [])


def from_events(cluster: ClusterIndex, namespace: str | None, named: str) -> Report | None:
    """Return the eviction of a pod that is gone, or None if no Event tells of one."""
    kind, name = kind_and_name(named)
    if kind not in ("", "pod", "pods", namespace):
        return None
    events = evictions_among(
        each
        for each in cluster.snapshot.all(kinds.EVENT, Event).values()
        if (each.about.kind, each.about.name) == ("Pod", name)
        and namespace in (None, each.metadata.namespace)
    )
    if not events:
        return None
    events.sort(key=lambda each: -each.last_seen)
    title = f"Pod/{events[0].metadata.namespace}/{name}"
    return Report([eviction_of_gone_pod(events).of(title)], ["its Events"], [])
