"""What a recording keeps of a pod's affinities, spreads and host ports."""

from collections.abc import Callable, Iterator

import msgspec
from msgspec import NODEFAULT, Struct
from msgspec.structs import fields, replace

from gpuyard.kube.api.objects import Affinity, PodObject
from gpuyard.kube.translate.sizes import excess_in
from gpuyard.model.constraints import Constraints, Peers
from gpuyard.model.pods import Pod
from gpuyard.replay.inputs.placement import Placement

_LONGEST_CELL = 100_000
"""Python's reader of CSV takes little more."""


def placement_of(
    given: PodObject, pod: Pod, has_outsiders: Callable[[Peers], bool]
) -> tuple[str, set[str]]:
    """Return a pod's cell in the column `placement`, and the kinds of thing that it loses.

    `has_outsiders` tells whether pods that are not recorded are among some peers.
    """
    spec, constraints = given.spec, pod.constraints
    affinity = spec.affinity or Affinity()
    # A replay would never meet an affinity for a pod that it lacks.
    pairs = zip(affinity.pod_affinity.required, constraints.affinity, strict=False)
    required = [stated for stated, term in pairs if not has_outsiders(term.peers)]
    affinity = replace(
        affinity,
        node_affinity=replace(affinity.node_affinity, required=None),  # It has its own column.
        pod_affinity=replace(affinity.pod_affinity, required=required),
    )
    containers = *spec.containers, *(it for it in spec.init_containers if it.is_sidecar)
    placement = Placement(
        affinity=None if affinity == Affinity() else affinity,
        topology_spread_constraints=spec.topology_spread_constraints,
        ports=[port for each in containers for port in each.ports if port.host_port],
    )
    cell = msgspec.json.encode(stated).decode() if (stated := briefly(placement)) else ""
    is_too_large = len(cell) > _LONGEST_CELL or bool(excess_in(given))
    losses = {
        "constraints": is_too_large
        or any(map(has_outsiders, peers_of(constraints)))
        or any(each.comparison for each in constraints.tolerations),
        "volumes": bool(pod.volume_claims)
        or len(constraints.exclusive_resources) > len(placement.ports),
        "claims": bool(spec.resource_claims),
    }
    return "" if is_too_large else cell, {kind for kind, is_lost in losses.items() if is_lost}


def peers_of(constraints: Constraints) -> Iterator[Peers]:
    """Yield the pods on which a pod's place depends."""
    preferred = (term for _, term in constraints.preferred_pods)
    for term in *constraints.peer_terms, *preferred, *constraints.preferred_spread:
        yield term.peers


def briefly(value: object) -> object:
    """Return an API type as JSON's values, without the fields that have their defaults."""
    if isinstance(value, list):
        return list(map(briefly, value))
    if not isinstance(value, Struct):
        return value
    return {
        it.encode_name: briefly(own)
        for it in fields(value)
        if (own := getattr(value, it.name))
        != (it.default if it.default_factory is NODEFAULT else it.default_factory())
    }
