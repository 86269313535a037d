"""What one queue uses, beside what it is guaranteed and allowed."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gpuyard.engine.cache.snapshot.limits import Limited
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


class QueueUsage(Limited):
    """One queue's usage by quota key, its children's included. GPUs are in milli-GPU.

    Pods are charged to leaves. A queue with children has one more leaf, for its own pods.
    """

    def __init__(self, number: int, spec: Queue, parent: "QueueUsage | None") -> None:
        super().__init__(spec.name, spec.limit)
        self.number, self.spec, self.parent = number, spec, parent
        self.path: list[QueueUsage] = [self, *parent.path] if parent else [self]
        """The queue and its ancestors, from the nearest up."""
        self.children: list[QueueUsage] = []
        self.is_declared = False
        """A GpuQueue stands for it."""
        self.weight = max(spec.weight, _LEAST_WEIGHT)
        specs = [each.spec for each in self.path]
        self.min_runtime = _nearest((it.min_runtime for it in specs), tuning.MIN_RUNTIME)
        self.stated_min_runtime = _nearest((it.min_runtime for it in specs), 0.0)
        self.max_grace = _nearest((it.max_grace_period for it in specs), tuning.MAX_GRACE_PERIOD)
        self.idle_timeout = next(filter(None, (each.idle_timeout for each in specs)), None)
        self._max_priorities = [it.max_priority for it in specs if it.max_priority is not None]
        self.has_max_priority = bool(self._max_priorities)
        """An administrator has said how far its priorities count against other queues."""
        self.limited = [each for each in self.path if each.limit]

        self.guarantee: Quota = {}
        """What it was promised, less whatever the cluster or its parent cannot back."""
        self.models: list[str] = []
        """The GPU models of which it has a guarantee of their own."""
        self.guaranteed_models: list[str | None] = []
        """The same after None, which is any other model. It is empty with no guarantee."""
        self._other_guaranteed: list[str] = []
        self._per_gpu: Quota = {}
        self._node_size = 0

        self.pods = 0
        self.nominated: dict[str, int] = defaultdict(int)
        """The nominated pods' part of `used`."""
        self.terminating: dict[str, int] = defaultdict(int)
        self.spare: dict[str, int] = defaultdict(int)
        """The part of `occupied` that is its services' spare capacity."""
        self.overdue: dict[str, int] = defaultdict(int)
        """Pods that outstay their grace period. They are reported, and count toward nothing."""
        own = {
            "running": (self.used,),
            "nominated": (self.used, self.nominated),
            "terminating": (self.occupied, self.terminating),
            "overdue": (self.overdue,),
            "spare": (self.occupied, self.spare),
            "reserved": (self.occupied,),
        }
        self.accounts: dict[str, tuple[dict[str, int], ...]] = {
            kind: (*totals, *(parent.accounts[kind] if parent else ()))
            for kind, totals in own.items()
        }
        """For each kind of use, the totals along its path that a pod is charged to."""
        self.stranded = 0
        """The GPUs that its pods keep others from, by taking a node's CPU or memory."""
        self.unshared = 0
        """The idle part of the shared cards that only it may use, beyond what is excused."""
        self.next_card_cost = 0
        """What one more such card would cost its guarantee. Only a leaf has it."""
        self.recent = 0.0
        """The GPUs that it has borrowed, as a decaying mean."""
        self.last_borrowed = 0
        self.most_unused: int | None = None
        """The largest `unused_guarantee` of any model, or None from a change until it is read."""

    @property
    def charged(self) -> int:
        """Return the milli-GPU that count against its fair share."""
        return self.used[GPUS] + self.terminating[GPUS] + self.spare[GPUS]

    @property
    def nominated_gpu(self) -> int:
        return self.nominated[GPUS]

    @property
    def blocked(self) -> int:
        """Return the idle milli-GPU that it keeps other queues from."""
        return self.stranded + self.unshared

    @property
    def borrowed(self) -> int:
        return max(0, self.charged - self.guarantee.get(GPUS, 0))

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
        return min(priority, *self._max_priorities) if self._max_priorities else priority

    def weighted_load(self) -> float:
        """Return what orders it among its siblings. The lowest goes first."""
        return (self._above_guarantee() + tuning.RECENT_USE_WEIGHT * self.recent) / self.weight

    def set_guarantee(self, guarantee: Quota, nodes: NodeSizes) -> None:
        self.guarantee, self._node_size, self.most_unused = guarantee, nodes.most_gpu, None
        self._per_gpu = {key: n for key, n in nodes.per_gpu.items() if n and key not in guarantee}
        self.models = [model for key in guarantee if (model := model_of(key))]
        self.guaranteed_models = [None, *self.models] if guarantee else []
        self._other_guaranteed = [key for key in (CPU, MEMORY) if key in guarantee]

    def unused_guarantee(self, model: str | None) -> int:
        """Return the milli-GPU left for a model. One with a guarantee of its own is kept apart."""
        if model in self.models:
            return self.guarantee[model_key(model)] - self.used[model_key(model)]
        unused = self.guarantee.get(GPUS, 0) - self.used[GPUS] - self.unshared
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
        return self.charged + self.stranded + self.unshared - self.guarantee.get(GPUS, 0)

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
