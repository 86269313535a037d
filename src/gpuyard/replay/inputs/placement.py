"""The jobs column `placement`: a pod's affinities, spreads and host ports, in Kubernetes' JSON."""

from functools import lru_cache

import msgspec
from msgspec import field

from gpuyard.kube.api import objects
from gpuyard.kube.api.objects import Fields
from gpuyard.kube.translate.constraints import constraints_of
from gpuyard.kube.translate.sizes import excess_in
from gpuyard.model.constraints import Constraints


class Placement(Fields, forbid_unknown_fields=True):
    """Two fields of a pod's spec, and the ports of all its containers."""

    affinity: objects.Affinity | None = None
    topology_spread_constraints: list[objects.SpreadConstraint] = field(default_factory=list)
    ports: list[objects.Port] = field(default_factory=list)


@lru_cache(4096)
def read_placement(text: str, namespace: str, labels: tuple[tuple[str, str], ...]) -> Constraints:
    """Return the constraints of a pod with this namespace and these labels."""
    try:
        stated = msgspec.json.decode(text, type=Placement)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error).replace("`", "")) from None
    spec = objects.PodSpec(
        containers=[objects.Container(name="main", ports=stated.ports)],
        affinity=stated.affinity,
        topology_spread_constraints=stated.topology_spread_constraints,
    )
    about = objects.Metadata(namespace=namespace, labels=dict(labels))
    if excess := excess_in(pod := objects.PodObject(metadata=about, spec=spec)):
        raise ValueError(f"it has {excess}")
    return constraints_of(pod)
