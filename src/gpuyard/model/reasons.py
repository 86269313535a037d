"""Why a pod waits. Each reason carries its figures and reads as a sentence."""

from typing import ClassVar

from msgspec import Struct

from gpuyard.model.resources import GPU, Request, describe, describe_gpus
from gpuyard.model.units import counted

_REFUSALS_SHOWN = 6


class Reason(Struct, frozen=True):
    code: ClassVar[str]

    @property
    def wants_node(self) -> bool:
        """Whether one more node could end the wait."""
        return False


class Refusal(Struct, frozen=True):
    """Some nodes that were ruled out, and the first thing that ruled them out."""

    nodes: int
    cause: str
    """Follows a number of nodes, as in `3 with the taint team=nlp`."""

    def __str__(self) -> str:
        return f"{self.nodes:,} {self.cause}"


class Shortage(Struct, frozen=True):
    """Some nodes that would do, but have too little of one resource free."""

    nodes: int
    resource: str
    most: int
    """The most that any of them has free. GPUs are in milli-GPU."""
    total: int

    def __str__(self) -> str:
        if self.resource != GPU:
            return f"{self.nodes:,} with at most {describe(self.resource, self.most)} free"
        if not self.total:
            return f"{self.nodes:,} with no GPU free"
        scattered = f" ({describe_gpus(self.total)} in all)" if self.total > self.most else ""
        return f"{self.nodes:,} with at most {describe_gpus(self.most)} free{scattered}"


class NoRoom(Reason, frozen=True):
    code = "NoRoom"

    request: Request
    refusals: tuple[Refusal | Shortage, ...]
    pinned: bool = False
    """It can only ever run on nodes that exist already."""

    @property
    def wants_node(self) -> bool:
        return not self.pinned

    def __str__(self) -> str:
        return f"It needs {self.request} on one node. {self.account}"

    @property
    def account(self) -> str:
        if not self.refusals:
            return "The cluster has no nodes."
        parts = [str(refusal) for refusal in self.refusals[:_REFUSALS_SHOWN]]
        if rest := sum(refusal.nodes for refusal in self.refusals[_REFUSALS_SHOWN:]):
            parts.append(f"{rest:,} for other reasons")
        nodes = counted(sum(refusal.nodes for refusal in self.refusals), "node")
        return f"Of {nodes}: {'; '.join(parts)}."


class GangDoesNotFit(Reason, frozen=True):
    code = "GangDoesNotFit"

    gang: str
    needed: int
    fitting: int
    next_pod: NoRoom
    """What stops one more pod, with those that fit in place."""

    @property
    def wants_node(self) -> bool:
        return self.next_pod.wants_node

    def __str__(self) -> str:
        return (
            f"Gang {self.gang} needs {counted(self.needed, 'pod')} placed together, and there is "
            f"room for {self.fitting:,}. After those, a pod needs {self.next_pod.request}. "
            f"{self.next_pod.account}"
        )


class GangIncomplete(Reason, frozen=True):
    code = "GangIncomplete"

    gang: str
    size: int
    present: int
    held_up: str | None = None
    """A member that exists but cannot be placed, and why."""

    def __str__(self) -> str:
        size = counted(self.size, "pod")
        count = f"Gang {self.gang} starts with {size}, and has {self.present:,}"
        return f"{count} that can be placed. {self.held_up}" if self.held_up else f"{count} so far."


class GangRestarting(Reason, frozen=True):
    code = "GangRestarting"

    gang: str
    stopping: int

    def __str__(self) -> str:
        return f"Gang {self.gang} starts again once {self.stopping:,} of its pods have stopped."


class Behind(Reason, frozen=True):
    """Only the baselines make one pod wait for another that does not fit."""

    code = "Behind"

    pod: str

    def __str__(self) -> str:
        return f"It is in line behind {self.pod}, which does not fit."


class ClaimUnusable(Reason, frozen=True):
    code = "VolumeNotReady"

    claim: str
    why: str

    def __str__(self) -> str:
        return f"The volume claim {self.claim} {self.why}."


class AwaitingVolumes(Reason, frozen=True):
    code = "VolumeNotReady"

    claims: tuple[str, ...]

    def __str__(self) -> str:
        more = f" and {len(self.claims) - 1:,} more" if len(self.claims) > 1 else ""
        return f"Its node is chosen. It waits for a volume for the claim {self.claims[0]}{more}."


class OwnerUnknown(Reason, frozen=True):
    code = "OwnerUnknown"

    kind: str
    name: str

    def __str__(self) -> str:
        return f"Its {self.kind} {self.name} may make it part of a gang, and cannot be read yet."


class Obstacle(Reason, frozen=True):
    """A reason that lies in the pod itself, found before it reached the engine."""

    message: str

    def __str__(self) -> str:
        return self.message


class Invalid(Obstacle, frozen=True):
    code = "InvalidPod"


class Unsupported(Obstacle, frozen=True):
    code = "Unsupported"


class Gated(Obstacle, frozen=True):
    code = "SchedulingGated"


class BindRefused(Obstacle, frozen=True):
    code = "BindRefused"
