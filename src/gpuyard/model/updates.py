"""The changes that the engine is told of. A live cluster and a replay send the same ones."""

from collections.abc import Collection, Sequence

from msgspec import Struct

from gpuyard.model.advance_reservations import AdvanceReservation
from gpuyard.model.checkpoints import NodeGroupCheckpoint, ServiceCheckpoint
from gpuyard.model.claims import ObservedAllocation
from gpuyard.model.devices import DevicePool
from gpuyard.model.disruption import Pdb
from gpuyard.model.health import GpuReading
from gpuyard.model.layouts import Sharing
from gpuyard.model.nodes import Node
from gpuyard.model.pause import Pause
from gpuyard.model.pods import Pod, PodRequirements
from gpuyard.model.pools import NodeGroup, NodeGroupStatus, Pool
from gpuyard.model.queues import Queue
from gpuyard.model.readings import MetricsSnapshot, Problem
from gpuyard.model.selectors import Labels
from gpuyard.model.services import Scaler, ScaleTarget
from gpuyard.model.volumes import VolumeClaim


class Update(Struct, frozen=True):
    """One change to what the engine knows. `Engine.apply` takes any of the subclasses."""


class PutPod(Update, frozen=True):
    """A pod was created or changed."""

    pod: Pod


class RemovePod(Update, frozen=True):
    """A pod was deleted."""

    uid: str


class PutNode(Update, frozen=True):
    """A node was created or changed."""

    node: Node


class RemoveNode(Update, frozen=True):
    """A node was deleted."""

    name: str


class SetNamespace(Update, frozen=True):
    """A namespace has these labels, or was deleted if they are None."""

    name: str
    labels: Labels | None


class SetVolumeClaim(Update, frozen=True):
    """A volume claim, named `namespace/name`, has changed, or was deleted if it is None."""

    name: str
    claim: VolumeClaim | None


class SetNetworkPool(Update, frozen=True):
    """A pool of devices that several nodes reach has changed, or has gone if it is None."""

    name: str
    pool: DevicePool | None


class SetAllocation(Update, frozen=True):
    """A ResourceClaim, named `namespace/name`, has this allocation, or none."""

    name: str
    observed: ObservedAllocation | None


class SetPdb(Update, frozen=True):
    """A PodDisruptionBudget has changed, or was deleted if it is None."""

    namespace: str
    name: str
    pdb: Pdb | None


class SetQueues(Update, frozen=True):
    """These are all the queues."""

    queues: Sequence[Queue]


class SetReservations(Update, frozen=True):
    """These are all the advance reservations."""

    reservations: Sequence[AdvanceReservation]


class SetPaused(Update, frozen=True):
    """These are all the activities that an operator has paused."""

    paused: Collection[Pause]


class SetDaemons(Update, frozen=True):
    """These are the pods of all DaemonSets, which take their part of every new node."""

    daemons: Sequence[PodRequirements]


class SetSharings(Update, frozen=True):
    """These are all the configurations that the device plugin's ConfigMap offers."""

    sharings: Sequence[Sharing]


class ObserveGpus(Update, frozen=True):
    """DCGM was scraped on one node."""

    node: str
    readings: Sequence[GpuReading]


class CancelRepartition(Update, frozen=True):
    """A repartition was not carried out, so the node's labels are unchanged."""

    node: str


class RereadNodeRecords(Update, frozen=True):
    """Another process has led until now, so the nodes' annotations replace what is known."""


class SetService(Update, frozen=True):
    """A scaler or its target has changed. The target is None while it cannot be found."""

    scaler: Scaler
    target: ScaleTarget | None


class RemoveService(Update, frozen=True):
    """A scaler was deleted."""

    key: str


class ObserveService(Update, frozen=True):
    """A service's metrics were scraped."""

    key: str
    metrics: MetricsSnapshot
    scraped: Collection[str] | None = None
    """The uids of the replicas that were ready when the scrape began. None stands for all."""


class ResetService(Update, frozen=True):
    """What was learned of a service's load cannot be used, so it is learned anew."""

    key: str


class RestoreService(Update, frozen=True):
    """An earlier process had learned this of a service."""

    key: str
    checkpoint: ServiceCheckpoint


class SetNodeGroup(Update, frozen=True):
    """A pool has this node group."""

    pool: Pool
    group: NodeGroup


class RemoveNodeGroup(Update, frozen=True):
    """No pool has this node group any more."""

    key: str


class ObserveNodeGroup(Update, frozen=True):
    """A node group's provider was asked. The status is None if it gave no usable answer."""

    key: str
    status: NodeGroupStatus | None
    joined_before: Collection[str] | None = None
    """The new nodes that had joined when the provider was asked. None stands for all."""


class ObserveOrphans(Update, frozen=True):
    """These are the groups that no pool names any more, and that may yet gain or lose a node."""

    statuses: Collection[NodeGroupStatus]
    joined_before: Collection[str] = ()
    """The new nodes that had joined when their providers were asked."""


class FailNodeGroup(Update, frozen=True):
    """A node group's provider refused a change."""

    key: str
    problem: Problem


class BackdateNodeGroup(Update, frozen=True):
    """Pools have named a node group's machines since this time, perhaps under another name."""

    key: str
    since: float


class RestoreNodeGroup(Update, frozen=True):
    """An earlier process knew this of a node group."""

    key: str
    checkpoint: NodeGroupCheckpoint
