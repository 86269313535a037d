"""The changes to a node group that also change its nodes and the nominations to them."""

from collections.abc import Iterable

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.node_groups.group import NodeClaim, NodeGroupState
from gpuyard.model.nodes import Node
from gpuyard.model.pools import NodeGroup, NodeGroupStatus, Pool


def set_group(cache: Cache, pool: Pool, spec: NodeGroup) -> None:
    cache.nodes.refresh(*sorted(cache.node_groups.set(pool, spec).nodes))


def remove_group(cache: Cache, key: str) -> None:
    cache.node_groups.await_orphans_instead(key)
    set_status(cache, key, None)
    group = cache.node_groups.remove(key)
    for claim in list(group.claims):
        cancel_claim(cache, group, claim)
    cache.nodes.refresh(*sorted(group.nodes))


def set_status(
    cache: Cache,
    key: str,
    status: NodeGroupStatus | None,
    joined_before: Iterable[str] | None = None,
) -> None:
    cache.nodes.refresh(*sorted(cache.node_groups.set_status(key, status, joined_before)))


def add_claim(cache: Cache, group: NodeGroupState, node: Node, placed_at: float, why: str) -> None:
    group.add_claim(NodeClaim(node.name, placed_at, why))
    cache.nodes.add_in_flight(node)


def cancel_claim(cache: Cache, group: NodeGroupState, claim: NodeClaim) -> None:
    """Drop a NodeClaim. Whatever was nominated to its node is scheduled anew."""
    group.remove_claim(claim)
    for kept in cache.nominations.on_node(claim.node):
        if len(kept.pods) > 1:
            for member in filter(None, (cache.node_groups.member(pod.node) for pod in kept.pods)):
                member.note_gang_cancelled()
        cache.nominations.release(kept.workload)
    cache.nodes.remove_in_flight(claim.node)
