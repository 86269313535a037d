"""Read-only copies of the engine's state, for statuses, metrics, pages and diagnosis."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpuyard.model.health import Fault, Quarantine
from gpuyard.model.nodes import Autoscaler, Node
from gpuyard.model.pods import Gang, Pod
from gpuyard.model.pools import NodeGroup, NodeGroupFailure, NodeGroupStatus, Pool, QueueBackoff
from gpuyard.model.reasons import NoRoom


class WorkloadReport(Struct, frozen=True, kw_only=True):
    """A gang or a single pod, with its pods by state."""

    name: str
    queue: str
    priority: int
    gang: Gang | None
    waiting_since: float
    running: Sequence[Pod]
    waiting: Sequence[Pod]
    """The oldest comes first."""
    ready: Sequence[Pod]
    """The waiting pods that could start if they fitted."""
    missing: int
    """How many more pods must start together."""
    conflicting_sizes: tuple[int, ...]
    """The gang sizes that its waiting pods state, if they disagree."""


class ClusterTotals(Struct, frozen=True, kw_only=True):
    """What exists, apart from what is planned or on order. GPUs are in milli-GPU."""

    nodes: int
    gpu: int
    used_gpu: int
    """What bound pods hold of that, those that are stopping included."""
    stopping_gpu: int
    ordered_nodes: int
    ordered_gpu: int
    nominated_gpu: int
    spare_gpu: int


class NodeHealthReport(Struct, frozen=True):
    """What is known to be wrong with one node."""

    faults: Sequence[Fault]
    """The worst comes first."""
    quarantine: Quarantine | None
    """The node's annotation may not show it yet."""


class NodeOrder(Struct, frozen=True):
    """One node that has been ordered and has not come."""

    placed_at: float
    why: str
    queues: frozenset[str]
    """The queues whose pods are nominated to it."""


class GroupMember(Struct, frozen=True):
    """One node that is in service in a node group."""

    empty_since: float | None
    is_cordoned: bool
    """gpuyard has decided to cordon it before removing it."""
    kept_by: str | None = None
    """What keeps it from being removed, if its GPUs have no work."""
    is_overdue: bool = False
    """It should have gone by now, and is not there for `minNodes`."""


class NodeGroupReport(Struct, frozen=True, kw_only=True):
    """One node group, with what its provider says of it and what has been learned of it."""

    key: str
    pool: Pool
    spec: NodeGroup
    status: NodeGroupStatus | None
    """It is None while the provider cannot be read."""
    known_status: NodeGroupStatus | None
    """The last one that could be read."""
    nodes: frozenset[str]
    """Its members, and the nodes of its machines that are not yet or no longer in service."""
    members: Mapping[str, GroupMember]
    orders: Sequence[NodeOrder]
    arriving: Sequence[str]
    """The names of the machines that have been launched and are not in service yet."""
    without_node: frozenset[str]
    """The names of the machines whose nodes were in service, and have been deleted."""
    start_time: float | None
    """The seconds that a new node usually takes to come, once one has."""
    template: Node | None
    learned: Node | None
    differences: Sequence[str]
    """The ways in which its real nodes differ from their description."""
    failure: NodeGroupFailure | None
    queue_backoffs: Mapping[str, QueueBackoff]


class AutoscalerHints(Struct, frozen=True):
    """What another node autoscaler must be told, since it sees only pods and nodes."""

    pods: dict[str, Autoscaler] = {}
    """The uids of the pods that it must not disrupt."""
    nodes: dict[str, Autoscaler] = {}
    """The nodes that keep spare capacity for a service, and would look empty to it."""
    placeholders: dict[str, int] = {}
    """For each service, the spare replicas for which it should add capacity."""


class FitReport(Struct, frozen=True, kw_only=True):
    """How one pod fits each node as it is now. Nodes are given by name."""

    eligible: Sequence[str]
    """The nodes whose labels, taints, state and kind of GPU suit the pod."""
    with_resources: frozenset[str]
    """The nodes that have enough free, whether they suit it or not."""
    feasible: Sequence[str]
    """The nodes on which it could start."""
    refusals: Mapping[str, str]
    """For each node that a filter rules out, the reason of the first that does."""
    summary: NoRoom
