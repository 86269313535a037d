"""What one queue uses, beside what it is guaranteed and allowed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuyard.engine.cache.snapshot.limits import Limited, Totals, no_totals
from gpuyard.engine.util import tuning
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS, Queue, Quota, model_key, model_of
from gpuyard.model.resources import CARD, CPU, MEMORY

_LEAST_WEIGHT = 1e-6


def total_request(pods: Iterable[Pod]) -> Quota:
    """Return what the pods request together, by quota key. GPUs, CPU and memory are always in."""
    gpus = cpu = memory = 0
    total: dict[str, int] = {}
    for pod in pods:
        request = pod.request
        gpus, cpu, memory = gpus + request.milli_gpu, cpu + request.cpu, memory + request.memory
        for resource, amount in request.other:
            total[resource] = total.get(resource, 0) + amount
    # A pod may name a resource "gpu", which must not take the place of its real GPUs.
    total[GPUS], total[CPU], total[MEMORY] = gpus, cpu, memory
    return total


class NodeSizes(NamedTuple):
    """The sizes of the cluster's nodes, by which a request is judged to strand GPUs."""

    most_gpu: int
    """The milli-GPU of the largest node."""
    per_gpu: Quota
    """The most CPU and memory that any node has for each of its GPUs."""


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class QueueUsage(Limited):
    """One queue's usage by quota key, its children's included. GPUs are in milli-GPU.

    Pods are charged to leaves. A queue with children has one more leaf, for its own pods.
    """

    number: int
    spec: Queue
    parent: "QueueUsage | None"
    path: list["QueueUsage"] = field(default_factory=list)
    """The queue and its ancestors, from the nearest up."""
    children: list["QueueUsage"] = field(default_factory=list)
    is_declared: bool = False
    """A GpuQueue stands for it."""
    weight: float
    min_runtime: float
    stated_min_runtime: float
    max_grace: float
    idle_timeout: float | None
    _max_priority: int | None

    guarantee: Quota = field(default_factory=dict)
    """What it was promised, less whatever the cluster or its parent cannot back."""
    models: Sequence[str] = ()
    """The GPU models of which it has a guarantee of their own."""
    guaranteed_models: Sequence[str | None] = ()
    """The same after None, which is any other model. It is empty with no guarantee."""
    most_unused: int | None = None
    """The largest `unused_guarantee` of those, or None from a change until it is next read."""
    _guaranteed_gpu: int = 0
    _other_guaranteed: Sequence[str] = ()
    _per_gpu: Quota = field(default_factory=dict)
    _node_size: int = 0

    pods: int = 0
    charged: int = 0
    """The milli-GPU that count against its fair share: used, terminating or spare."""
    nominated: Totals = field(default_factory=no_totals)
    """The nominated pods' part of `used`."""
    terminating: Totals = field(default_factory=no_totals)
    spare: Totals = field(default_factory=no_totals)
    """Its services' spare capacity."""
    overdue: Totals = field(default_factory=no_totals)
    """Pods that outstay their grace period. They are reported, and count toward nothing."""
    accounts: dict[str, tuple[Totals, ...]] = field(default_factory=dict)
    """For each kind of use, the totals along its path that a pod is charged to."""
    stranded: int = 0
    """The GPUs that its pods keep others from, by taking a node's CPU or memory."""
    unshared: int = 0
    """The idle part of the shared cards that only it may use, beyond what is excused."""
    next_card_cost: int = 0
    """What one more such card would cost its guarantee. Only a leaf has it."""
    recent: float = 0.0
    """The GPUs that it has borrowed, as a decaying mean."""
    last_borrowed: int = 0

    @classmethod
    def of(cls, number: int, spec: Queue, parent: "QueueUsage | None") -> "QueueUsage":
        """Return a queue that uses nothing, and inherits the settings that it does not state."""
        specs = [spec, *(each.spec for each in (parent.path if parent else ()))]
        caps = (it.max_priority for it in specs if it.max_priority is not None)
        return cls(
            name=spec.name,
            limit=spec.limit,
            number=number,
            spec=spec,
            parent=parent,
            weight=max(spec.weight, _LEAST_WEIGHT),
            min_runtime=_nearest((it.min_runtime for it in specs), tuning.MIN_RUNTIME),
            stated_min_runtime=_nearest((it.min_runtime for it in specs), 0.0),
            max_grace=_nearest((it.max_grace_period for it in specs), tuning.MAX_GRACE_PERIOD),
            idle_timeout=next(filter(None, (each.idle_timeout for each in specs)), None),
            _max_priority=min(caps, default=None),
        )

    def __post_init__(self) -> None:
        parent = self.parent
        self.path = [self, *parent.path] if parent else [self]
        self.limited = tuple(each for each in self.path if each.limit)
        occupied = (self.occupied,) if self.limit else ()
        own = {
            "running": (self.used,),
            "nominated": (self.used, self.nominated),
            "terminating": (*occupied, self.terminating),
            "overdue": (self.overdue,),
            "spare": (*occupied, self.spare),
            "reserved": occupied,
        }
        for kind, totals in own.items():
            self.accounts[kind] = *totals, *(parent.accounts[kind] if parent else ())

    @property
    def has_max_priority(self) -> bool:
        """Return whether an administrator has said how far its priorities count against others."""
        return self._max_priority is not None

    @property
    def nominated_gpu(self) -> int:
        return self.nominated[GPUS]

    @property
    def blocked(self) -> int:
        """Return the idle milli-GPU that it keeps other queues from."""
        return self.stranded + self.unshared

    @property
    def borrowed(self) -> int:
        return max(0, self.charged - self._guaranteed_gpu)

    @property
    def borrowed_or_blocked(self) -> int:
        """Return the milli-GPU of which its recent use is the mean."""
        return max(0, self._above_guarantee())

    def allocated(self) -> Quota:
        """Return all that it takes, by quota key, with what is planned for it."""
        parts = self.used, self.terminating, self.spare, self.overdue
        return sum(map(Counter, parts), Counter())

    def max_pdb_wait(self, default: float) -> float:
        """Return how long its PodDisruptionBudgets may keep another queue from its guarantee."""
        return _nearest((each.spec.max_budget_wait for each in self.path), default)

    def capped_priority(self, priority: int) -> int:
        """Return what a priority counts for against other queues."""
        return priority if self._max_priority is None else min(priority, self._max_priority)

    def weighted_load(self) -> float:
        """Return what orders it among its siblings. The lowest goes first."""
        return (self._above_guarantee() + tuning.RECENT_USE_WEIGHT * self.recent) / self.weight

    def set_guarantee(self, guarantee: Quota, nodes: NodeSizes) -> None:
        self.guarantee, self._guaranteed_gpu = guarantee, guarantee.get(GPUS, 0)
        self._node_size, self.most_unused = nodes.most_gpu, None
        self._per_gpu = {key: n for key, n in nodes.per_gpu.items() if n and key not in guarantee}
        self.models = tuple(filter(None, map(model_of, guarantee)))
        self.guaranteed_models = (None, *self.models) if guarantee else ()
        self._other_guaranteed = tuple(key for key in (CPU, MEMORY) if key in guarantee)

    def unused_guarantee(self, model: str | None) -> int:
        """Return the milli-GPU left for a model. One with a guarantee of its own is kept apart."""
        if model in self.models:
            return self.guarantee[model_key(model)] - self.used[model_key(model)]
        unused = self._guaranteed_gpu - self.used[GPUS] - self.unshared
        return unused - sum(map(self.unused_guarantee, self.models)) if self.models else unused

    def covers(self, request: Quota, model: str | None) -> bool:
        """Return whether a request on GPUs of this model would lie wholly inside the guarantee."""
        if gpus := request[GPUS]:
            terminating = self.terminating[model_key(model) if model in self.models else GPUS]
            unused = self.unused_guarantee(model) - terminating
            if gpus > unused or self._cost_of(request) > unused:
                return False
        if not self._other_guaranteed:
            return bool(gpus)
        stated = [key for key in self._other_guaranteed if request[key]]
        is_inside = all(self.used[key] + request[key] <= self.guarantee[key] for key in stated)
        return is_inside and bool(request[GPUS] or stated)

    def is_guaranteed(self, request: Quota) -> bool:
        """Return whether its guarantee or an ancestor's covers a request, on some GPU model."""
        if request[GPUS] > self.most_covered():
            return False
        for each in self.path:
            for model in each.guaranteed_models:
                if each.covers(request, model):
                    return True
        return False

    def strands_beyond_guarantee(self, request: Quota) -> bool:
        """Return whether its guarantee has the GPUs for a request, but not those it strands."""
        is_whole = request[GPUS] > 0 and request[GPUS] % CARD == 0
        return is_whole and request[GPUS] <= self.unused_guarantee(None) < self._cost_of(request)

    def most_covered(self) -> int:
        """Return a bound on the milli-GPU that `is_guaranteed` could be true of."""
        most = 0
        for each in self.path:
            if each.most_unused is None:
                each.most_unused = max([0, *map(each.unused_guarantee, each.guaranteed_models)])
            if each.most_unused > most:
                most = each.most_unused
        return most

    def borrows(self, running: Quota, model: str | None) -> bool:
        """Return whether running work of its own is above the guarantee."""
        stated = [key for key in self._other_guaranteed if running[key]]
        if any(self.used[key] > self.guarantee[key] for key in stated):
            return True
        return self.unused_guarantee(model) < 0 if running[GPUS] else not stated

    def may_be_borrowing(self) -> bool:
        """Return False only if none of its GPU work runs above the guarantee."""
        return bool(self.models or self._other_guaranteed) or self.unused_guarantee(None) < 0

    def promised(self) -> Quota:
        """Return the guarantee that it states, and for keys that it does not, its children's."""
        below: dict[str, int] = defaultdict(int)
        for child in self.children:
            for key, amount in child.promised().items():
                below[key] += amount
        stated = below | dict(self.spec.guarantee)
        if of_models := sum(amount for key, amount in stated.items() if model_of(key)):
            stated[GPUS] = max(stated.get(GPUS, 0), of_models)
        return dict(stated)

    def _above_guarantee(self) -> int:
        return self.charged + self.stranded + self.unshared - self._guaranteed_gpu

    def _cost_of(self, request: Quota) -> int:
        """Return the milli-GPU of the guarantee that a request needs: more if it strands GPUs."""
        gpus, per_gpu = request[GPUS], self._per_gpu.items()
        blocked = max((request[key] * CARD // each for key, each in per_gpu), default=0)
        if blocked <= tuning.STRANDING_RATIO * gpus:
            return max(gpus, self.next_card_cost) if gpus % CARD else gpus
        # The rest of one node is excused, so that a guarantee starts its first pod whatever it is.
        return max(gpus, blocked - self._node_size + CARD) + self.stranded


def _nearest(stated: Iterable[float | None], default: float) -> float:
    return next((each for each in stated if each is not None), default)
