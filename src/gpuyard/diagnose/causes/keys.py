"""Misspelt `gpuyard.io/` keys, on a pod, an owner or an owner's pod template."""

from collections.abc import Iterable, Iterator

from gpuyard.diagnose import kinds
from gpuyard.diagnose.cluster_index import ClusterIndex, Owner
from gpuyard.diagnose.findings import Cause
from gpuyard.diagnose.objects import Workload
from gpuyard.kube.api.misspellings import misspellings


def unknown_keys(cluster: ClusterIndex, objects: Iterable[Owner]) -> Iterator[tuple[Owner, Cause]]:
    """Yield each unknown key with the object that states it. Give owners before their pods."""
    for each in objects:
        places = {f"on {each.kind.name} {each.metadata.name}": each.metadata}
        owners = {} if each.kind == kinds.POD else cluster.snapshot.all(each.kind, Workload)
        if (workload := owners.get(each.metadata.key)) and workload.spec.template:
            places["in its pod template"] = workload.spec.template.metadata
        for place, about in places.items():
            for message in misspellings(about.annotations, about.labels):
                top = [each, *cluster.owners_of(each.metadata)][-1]
                fix = (
                    f"Correct or remove it in the manifest of {top.for_kubectl.split()[-1]}. "
                    "Pods that have started must be made anew."
                )
                key = f"{top.title} {message}"
                yield each, Cause("UnknownKey", message, fix, [f"It is stated {place}."], key)
