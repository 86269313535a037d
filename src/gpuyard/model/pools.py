"""Node pools that gpuyard scales up and down."""

from msgspec import Struct

from gpuyard.model.nodes import Node
from gpuyard.model.readings import Problem


class NodeGroup(Struct, frozen=True, kw_only=True):
    """A group of identical machines from one provider."""

    name: str
    min_nodes: int = 0
    max_nodes: int
    price: float = 0.0
    """The price of one machine for an hour."""
    is_spot: bool = False
    template: Node | None = None
    """What a new node will offer, if the pool states it."""
    join_timeout: float = 900.0
    queue_timeout: float = 0.0
    """How much longer an order may take, where the cloud queues it until there is capacity."""
    is_delegated: bool = False
    """True if Cluster Autoscaler sizes it: that fills each order whole, and removes idle nodes."""

    @property
    def order_timeout(self) -> float:
        return self.queue_timeout + self.join_timeout


class Pool(Struct, frozen=True, kw_only=True):
    """A GpuPool: node groups that are scaled for some queues, or for all if none is listed."""

    name: str
    created: float = 0.0
    queues: tuple[str, ...] = ()
    consolidates: bool = False
    """True if lightly used nodes are emptied too."""
    consolidate_after: float = 3600.0
    groups: tuple[NodeGroup, ...] = ()


ORPHANS = "orphans"
"""It stands for the keys of all groups that no pool names any more."""


def group_key(pool: str, group: str) -> str:
    return f"{pool}/{group}"


class Machine(Struct, frozen=True, kw_only=True):
    """One machine of a node group, as its provider reports it."""

    name: str
    created: float | None = None
    node: str | None = None
    deleted_node: str | None = None
    """The name of the node that it had, if that is known to have been deleted."""
    is_leaving: bool = False
    failure: Problem | None = None
    """Why it will never join or, if it is leaving, why its provider is deleting it unasked."""
    retrying: Problem | None = None
    """A failure of its launch that its provider keeps retrying."""
    progress: str = ""
    """What it waits for on its way in or out, in its provider's words."""
    order: str | None = None
    """What it shares with the machines that were ordered with it, where the provider knows."""
    blocked_by: str | None = None
    """A machine that the provider might delete in its place, so that it cannot be scaled down."""

    @property
    def may_join(self) -> bool:
        """Return whether it has had no node yet. One that is leaving can still get one."""
        return not (self.node or self.deleted_node)


class NodeGroupStatus(Struct, frozen=True, kw_only=True):
    """A node group as its provider reports it. This is the only record of an order."""

    wanted: int
    """The desired size, without machines that are leaving. Not all may be launched yet."""
    machines: tuple[Machine, ...] = ()
    template: Node | None = None
    least: int = 0
    most: int | None = None
    failure: Problem | None = None
    """Why no more are being launched."""
    progress: str = ""
    """What the orders that have no machine yet wait for, in the provider's words."""

    @property
    def staying(self) -> list[Machine]:
        return [each for each in self.machines if not each.is_leaving]


class NodeGroupFailure(Struct, frozen=True):
    """The latest thing that went wrong with a node group, and when it is tried again."""

    problem: Problem
    at: float
    retry_at: float
    count: int
    """How many times it has backed off since it last supplied a node."""


class QueueBackoff(Struct, frozen=True):
    """A queue may not order from a group for now, since its work did not fit the last nodes."""

    message: str
    retry_at: float
    count: int = 1
    is_active: bool = True
    """Once it has ended it is kept for a day, so that the next one lasts longer."""
