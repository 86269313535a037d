"""The interfaces of the plugins that decide where a pod may go. One call covers all nodes."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from enum import IntFlag, auto
from typing import ClassVar, NamedTuple

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.events import ANY_CHANGE, Event, Topic
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.snapshot.node_index import Check, NodeIndex
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.model.arrays import Floats, Ints, Mask, Rows
from gpuyard.model.constraints import Constraints
from gpuyard.model.pods import Assignment, Pod
from gpuyard.model.reasons import Reason
from gpuyard.model.resources import Request

Costs = Floats | Ints | Mask


def no_other_events(plugin: object, pod: Pod) -> Iterable[Topic]:
    """Serve as the `retry_on` of a filter that needs only the events that every filter gets."""
    return ()


class NodeFilter(ABC):
    """A filter that reads only the nodes and a pod's constraints.

    Its masks are cached for each set of constraints, and it also judges nodes that are yet to be
    provisioned.
    """

    @abstractmethod
    def checks(self, nodes: NodeIndex, constraints: Constraints) -> Iterable[Check]:
        """Return each test as the words for the nodes that fail it, and the nodes that pass."""

    def retry_on(self, pod: Pod) -> Iterable[Topic]:
        """Return the events that could make a node pass, as `Filter.retry_on` does."""
        return ANY_CHANGE


class Plugin:
    """The base of all other plugins. An engine makes one of each class, whatever its hooks."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache


class Reads(IntFlag):
    """What a filter's answer depends on, which tells a search what could change that answer."""

    NODE_STATE = auto()
    """It reads a node's pool or health, so no eviction changes it."""
    READINESS = auto()
    """It refuses nodes that will be usable later, so a pod may still be nominated to them."""
    GPU_KIND = auto()
    """It reads the layout of a node's GPUs, so only a repartition changes it."""
    USAGE = auto()
    """It reads what is in use, so an eviction may help and placing more pods cannot."""
    QUEUE_LIMIT = auto()
    """It is as `USAGE`, and one more node of the same kind would not help."""
    GANG = auto()
    """It reads where the pod's own gang is."""
    CONFLICTING_PODS = auto()
    """It refuses nodes near certain pods, which may run on other nodes."""
    WANTED_PODS = auto()
    """It refuses nodes for the lack of certain pods, so placing more pods may help."""


class Filter(Plugin, ABC):
    """Rules out nodes for a pod. The same checks decide where it goes and explain why it waits."""

    reads: ClassVar[Reads] = Reads.USAGE

    @abstractmethod
    def checks(self, pod: Pod) -> Iterable[Check]:
        """Return each test as the words for the nodes that fail it, and the nodes that pass."""

    def signature(self, pod: Pod) -> Hashable:
        """Return what the checks read of a pod, beyond its requirements, claims and workload.

        Pods with equal signatures are taken to fit alike, and only the oldest of them is tried.
        """
        return None

    def retry_on(self, pod: Pod) -> Iterable[Topic]:
        """Return the events that could make a node pass for a pod that could not be scheduled.

        It need not list `NODE_CHANGED`, `QUEUES_CHANGED` or those in `FREES_CAPACITY`. The default,
        any event, is safe and slow.
        """
        return (Event.ANY, Event.POD_ASSIGNED) if self.reads is Reads.WANTED_PODS else ANY_CHANGE


class Score(Plugin, ABC):
    """Ranks the nodes on which a pod is feasible."""

    @abstractmethod
    def costs(self, pod: Pod, rows: Rows) -> Costs | None:
        """Return a cost for each row, of which the lowest is best, or None to have no say."""


class Reserve(Plugin, ABC):
    """Chooses what a pod gets on its node, such as a card or a volume.

    There is no Unreserve: the snapshot counts a choice for as long as it has the pod.
    """

    @abstractmethod
    def reserve(self, pod: Pod, resolved: Request, row: int, so_far: Assignment) -> Assignment:
        """Return the assignment with this plugin's choice added."""


class Admit(Plugin, ABC):
    """Decides whether a queue may start more pods, whatever capacity there is."""

    preemption_can_help: ClassVar[bool] = False
    restriction: ClassVar[str] = ""
    """The words for the nodes that `allowed_nodes` leaves out."""

    @abstractmethod
    def refusal(
        self, workload: Workload, pods: Sequence[Pod], placed: Sequence[Pod]
    ) -> Reason | None:
        """Return why the pods may not start, beside those that the statement has placed already."""

    def allowed_nodes(self, unit: SchedulingUnit) -> Mask | None:
        """Return the only nodes on which a unit is admitted, or None if it is on any."""
        return None

    def retry_on(self, workload: Workload) -> Iterable[Topic]:
        """Return the events that could end a refusal, as `Filter.retry_on` does."""
        return ANY_CHANGE


class EvictionRequest(NamedTuple):
    """Evictions that an action would like to make together."""

    guarded: Sequence[Pod]
    """The pods whose PodDisruptionBudgets must be respected."""
    account: str = ""
    evictions: int = 0
    """How many evictions the rate limit of that account must have left."""


class EvictionGuard(Plugin, ABC):
    """Can refuse evictions, whatever policy asks for them."""

    retry_on: ClassVar[Event]
    """The event after which it may allow what it has refused."""

    @property
    @abstractmethod
    def is_active(self) -> bool:
        """Return False if it would allow anything, so that a search need not ask."""

    @abstractmethod
    def allows(self, request: EvictionRequest) -> bool: ...


class Plugins(NamedTuple):
    """The plugins of each hook, in the order in which they are run."""

    node_filters: Sequence[type[NodeFilter]]
    filters: Sequence[type[Filter]]
    scores: Sequence[Sequence[type[Score]]]
    """The costs within one tier are added up. A later tier only breaks the ties of those before."""
    reserves: Sequence[type[Reserve]]
    admits: Sequence[type[Admit]]
    eviction_guards: Sequence[type[EvictionGuard]]
