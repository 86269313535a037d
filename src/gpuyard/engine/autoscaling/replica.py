"""One replica of a service."""

from dataclasses import dataclass
from enum import IntEnum

from gpuyard.model.pods import Pod


class ReplicaState(IntEnum):
    """How far a replica is from serving. The most useful state has the lowest value."""

    READY = 0
    STARTING = 1
    LOST = 2
    """It was ready and is not, or its node has gone."""
    PENDING = 3


@dataclass(slots=True, eq=False)
class Replica:
    """The pod, or the group of pods, that serves as one copy of a model."""

    leader: Pod
    """The pod that takes its requests."""
    state: ReplicaState
    model: str | None
    """The model of its GPUs, or None until it has a node."""
    zone: str | None
    removal_gain: float = 0.0
    """It is above zero on a pool's node, and the higher the emptier that node is."""
    is_displaced: bool = False
    """Its node is being removed or is reserved. It serves until another has taken its place."""

    @property
    def is_rented(self) -> bool:
        """Return whether it is on a pool's node."""
        return self.removal_gain > 0

    @property
    def keeps_serving(self) -> bool:
        return self.state is ReplicaState.READY and not self.is_displaced
