"""A service's pods as replicas, and the order in which they would be given up."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable

from gpuyard.engine.autoscaling.replica import Replica, ReplicaState
from gpuyard.engine.cache.services.gpu_mix import Ranking
from gpuyard.engine.cache.snapshot.node_table import NodeTable
from gpuyard.model.gpus import GPU_MODEL
from gpuyard.model.nodes import ZONE, Effect, Node
from gpuyard.model.pods import Pod
from gpuyard.model.resources import GPU


def replicas_of(
    pods: Iterable[Pod], table: NodeTable, were_ready: Collection[str], displaced: Collection[str]
) -> list[Replica]:
    groups: dict[str, list[Pod]] = defaultdict(list)
    for pod in pods:
        groups[pod.group or pod.uid].append(pod)
    replicas = [_replica(members, table, were_ready) for members in groups.values()]
    for replica in replicas if displaced else ():
        replica.is_displaced |= replica.leader.uid in displaced
    return replicas


def gpu_product_under(placed: Iterable[Pod], table: NodeTable) -> str:
    """Return the GPU product label of the node under a replica's largest pod."""
    node = table.node(max(placed, key=lambda pod: pod.size).node)
    return (node and node.label(GPU_MODEL)) or ""


def by_index(replicas: Iterable[Replica]) -> list[Replica]:
    return sorted(replicas, key=lambda each: (len(each.leader.name), each.leader.name))


def most_needed_first(
    replicas: Iterable[Replica], busyness: Callable[[Replica], float], ranking: Ranking
) -> list[Replica]:
    """Order replicas so that, wherever the list is cut, zones are even and the idlest go.

    Those that would leave a pool's node empty go before the idlest, since that saves its price.
    Where GPU models are ranked, the dearest go first of all, for as long as each zone keeps one.
    """

    def dearness(replica: Replica) -> tuple[bool, int]:
        is_rented = any(ranking) and replica.is_rented
        return is_rented, ranking.place_of(replica.model, is_rented)

    def worth(replica: Replica) -> tuple[float, float, float, str]:
        return replica.removal_gain, -busyness(replica), replica.leader.created, replica.leader.name

    in_zone: Counter[object] = Counter()
    ranked = []
    for replica in sorted(replicas, key=lambda each: (dearness(each), worth(each))):
        state = replica.is_displaced, replica.state
        in_zone[state, replica.zone] += 1
        number = in_zone[state, replica.zone]
        ranked.append(((state, number > 1, dearness(replica), number), replica))
    return [replica for _, replica in sorted(ranked, key=lambda each: each[0])]


def _replica(pods: list[Pod], table: NodeTable, were_ready: Collection[str]) -> Replica:
    leader = next((pod for pod in pods if not pod.is_worker), pods[0])
    if not all(pod.assignment for pod in pods):
        return Replica(leader, ReplicaState.PENDING, None, None)
    nodes = [table.node(pod.node) for pod in pods]
    if all(pod.ready_since is not None for pod in pods) and not leader.is_worker:
        state = ReplicaState.READY
    else:
        has_failed = leader.uid in were_ready and leader.ready_since is None
        is_lost = has_failed or any(map(_is_down, nodes))
        state = ReplicaState.LOST if is_lost else ReplicaState.STARTING
    zone = nodes[0].labels.get(ZONE) if nodes[0] else None
    replica = Replica(leader, state, gpu_product_under(pods, table), zone)
    if (node := nodes[0]) and node.group:
        row = table.rows[node.name]
        idle = float(table.free[GPU][row] / max(table.capacity[GPU][row], 1))
        # The row breaks ties, so that one node is emptied before the next.
        replica.removal_gain, replica.is_displaced = 1 + idle + row / 1e6, node.is_barred
    return replica


def _is_down(node: Node | None) -> bool:
    return node is None or any(
        each.effect is Effect.NO_EXECUTE and each.key.startswith("node.kubernetes.io/")
        for each in node.taints
    )
