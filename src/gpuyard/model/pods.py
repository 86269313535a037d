"""A pod, whether ours or another scheduler's."""

from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from gpuyard.model.claims import Allocation
from gpuyard.model.constraints import Constraints
from gpuyard.model.disruption import DisruptionPolicy
from gpuyard.model.jobs import TimeLimit, TopOwner
from gpuyard.model.pod_runs import Ending
from gpuyard.model.queues import own_queue
from gpuyard.model.reasons import Reason
from gpuyard.model.resources import Request
from gpuyard.model.selectors import Labels


class PodRequirements(Struct, frozen=True, cache_hash=True):
    """What a pod needs of a node. Many pods share one, so feasibility is cached by it."""

    request: Request
    constraints: Constraints = Constraints()


class Followers(Struct, frozen=True):
    """The pods that are made once a leader is bound, and are pinned to the leader's domain."""

    topology: str
    """The node label that gives the domains."""
    pods: int
    gpus_each: int


class Gang(Struct, frozen=True):
    """Pods that start together once `size` of them fit. Those above `size` are elastic."""

    key: str
    """An identity that is unique within a namespace."""
    name: str
    size: int
    left: int | None = None
    """The most pods that have yet to succeed, where its owner says."""
    role: str = ""
    """This pod's role. Roles that are created later state a larger size."""
    minima: tuple[tuple[str, int], ...] = ()
    """How many pods of each role are among its `size`."""
    is_unique: bool = False
    """True if no earlier gang can have had the same key."""
    has_failed_rank: bool = False
    """True if its owner has given up on one of its pods."""
    followers: Followers | None = None
    """Set on a leader with exclusive topology."""


class Assignment(Struct, frozen=True, gc=False):
    """Where a pod runs."""

    node: str
    card: int | None = None
    """For a fraction, which of the node's shared cards. It is a tag, not a device index."""
    volumes: tuple[tuple[str, str | None], ...] = ()
    """The volume chosen for each unbound volume claim. None means provision a new one."""
    partition: str | None = None
    """For a pod that asks for GPU memory, the resource that it gets in place of a fraction."""
    claims: tuple[Allocation | None, ...] = ()
    """The devices of each of its request's claims. None is for one that its node does not need."""


class Phase(Enum):
    """Where a pod is in its life. ACTIVE covers both pending and running."""

    ACTIVE = auto()
    TERMINATING = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    # The engine's placeholders for a pod that has not started: a nomination, or a backfill
    # reservation.
    NOMINATED = auto()
    RESERVED = auto()


class Stop(NamedTuple):
    """Why a pod stops."""

    ending: Ending
    reason: str = ""
    message: str = ""


class Pod(Struct, frozen=True, kw_only=True, gc=False):
    """A pod as the scheduler sees it, whichever scheduler it names. Times are in seconds."""

    uid: str
    name: str
    namespace: str
    requirements: PodRequirements
    resolved: Request | None = None
    """Set by the engine: its request resolved on its node, or the least while it is pending."""
    created: float
    labels: Labels = {}
    volume_claims: tuple[str, ...] = ()
    claim_keys: tuple[str, ...] = ()
    """The `namespace/name` of each of its request's claims. A virtual pod has none."""
    priority: int = 0
    managed: bool = True
    """False for another scheduler's pod, which is counted and never preempted."""
    is_daemon: bool = False
    """True for a pod that comes and goes with its node, as a DaemonSet's does."""
    is_pinned: bool = False
    """True if it is annotated so that no autoscaler may move it."""
    is_safe_to_evict: bool = False
    """True if it is annotated so that an autoscaler may evict it to remove its node."""
    queue: str | None = None
    named_queue: str | None = None
    """The queue that it names to another scheduler, which a recording keeps. It may not exist."""
    disruption: DisruptionPolicy = DisruptionPolicy()
    stamped_user: str | None = None
    time_limit: TimeLimit | None = None
    topped_at: float = 0.0
    """When its user last put it first among their own work."""

    gang: Gang | None = None
    owner: str | None = None
    """The identity of whatever would recreate it."""
    top_owner: TopOwner | None = None
    index: str | None = None
    """What tells it from its siblings, if its replacement will carry the same."""

    service: str | None = None
    """The key of the scaler for which it is placed."""
    scalers: tuple[str, ...] = ()
    """The keys of all scalers whose target is its owner."""
    revision: str = ""
    group: str | None = None
    """An identity shared by the pods of a replica that has several."""
    is_worker: bool = False
    """True if another pod of its group takes the requests."""
    is_virtual: bool = False
    """True if it is scheduled in place of a replica's pod that does not exist yet."""

    phase: Phase = Phase.ACTIVE
    assignment: Assignment | None = None
    nominated: str | None = None
    """The node that an earlier process nominated it to."""
    started: float | None = None
    ready_since: float | None = None
    """When it became Ready. It is known for replicas only."""
    is_ready: bool = True
    is_pending: bool = False
    """True until its containers start. This and `is_ready` decide whether a PDB guards it."""
    ended: float | None = None
    stop: Stop | None = None
    """Set if its status says that it was evicted, or why it failed."""
    leaves_by: float | None = None
    """The end of its grace period, once it is shutting down."""
    is_overdue: bool = False
    """Set by the engine: it has outlasted its grace period, as on a dead node."""
    obstacle: Reason | None = None
    """Why it cannot be placed or, once it runs, evicted."""
    was_refused: bool = False
    """True if the kubelet would not admit it."""
    has_lost_card: bool = False
    """True if no GPU reservation pod keeps the device plugin from giving away its card."""

    @property
    def request(self) -> Request:
        return self.resolved or self.requirements.request

    @property
    def milli_gpu(self) -> int:
        return (self.resolved or self.requirements.request).milli_gpu

    @property
    def constraints(self) -> Constraints:
        return self.requirements.constraints

    @property
    def has_claims(self) -> bool:
        return bool(self.requirements.request.claims)

    def claim_key(self, number: int) -> str:
        """Return what tells one of its claims from all others."""
        if shared := self.requirements.request.claims[number].shared_as:
            return shared
        return self.claim_keys[number] if self.claim_keys else f"{self.uid} {number}"

    @property
    def size(self) -> tuple[int, int, int]:
        """Return its milli-GPU, CPU and memory, by which pods are ordered from the smallest up."""
        request = self.request
        return request.milli_gpu, request.cpu, request.memory

    @property
    def leaf_queue(self) -> str:
        """Return its queue, or the implicit queue of its namespace."""
        return self.queue or own_queue(self.namespace)

    @property
    def user(self) -> str:
        """Return whose it is. All of a namespace's unstamped work is one user's."""
        return self.stamped_user or own_queue(self.namespace)

    @property
    def node(self) -> str:
        assert self.assignment is not None
        return self.assignment.node

    @property
    def occupies_node(self) -> bool:
        return self.assignment is not None and self.phase in (Phase.ACTIVE, Phase.TERMINATING)

    @property
    def has_ended(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    @property
    def is_running(self) -> bool:
        return self.assignment is not None and self.phase is Phase.ACTIVE

    @property
    def is_waiting(self) -> bool:
        return self.assignment is None and self.phase is Phase.ACTIVE
