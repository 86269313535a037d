"""What waits, in lines of demands so alike that if the first does not fit, none does."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from gpuyard.engine.census import Census
from gpuyard.engine.workloads import Workload
from gpuyard.model.pods import Pod

Turn = tuple[float, int, str]


@dataclass(slots=True, eq=False)
class Demand:
    """Pods of one workload, `count` of which start together."""

    workload: Workload
    pods: list[Pod]
    count: int
    is_extra: bool
    """It is for pods above a gang's minimum."""
    turn: Turn


@dataclass(slots=True, eq=False)
class Line:
    priority: int
    is_extra: bool
    is_completion: bool
    """Its gangs are running already, with pods missing."""
    needs_peers: bool
    demands: list[Demand] = field(default_factory=list)
    failed_at: Hashable = None
    """The state of the cluster when its first demand last did not fit."""

    @property
    def head(self) -> Demand:
        return self.demands[0]


_turn = attrgetter("turn")


class Lines:
    def __init__(self, census: Census) -> None:
        self._census = census
        self._lines: dict[Hashable, Line] = {}
        self._filed: dict[str, list[tuple[Hashable, Demand]]] = {}

    def __iter__(self) -> Iterator[Line]:
        return iter(self._lines.values())

    def refile(self, workload: Workload) -> list[Line]:
        """Replace a workload's demands with those it has now. Returns the lines they joined."""
        for key, demand in self._filed.pop(workload.key, ()):
            demands = self._lines[key].demands
            del demands[bisect_left(demands, demand.turn, key=_turn)]
            if not demands:
                del self._lines[key]
        return [self._file(demand) for demand in self._demands_of(workload)]

    def _file(self, demand: Demand) -> Line:
        workload = demand.workload
        is_completion = bool(workload.running) and not demand.is_extra
        pods = demand.pods[:1] if demand.is_extra else demand.pods
        ask = tuple(Counter(map(self._census.likeness, pods)).items())
        key = workload.priority, demand.is_extra, is_completion, demand.count, ask
        if key not in self._lines:
            needs_peers = any(pod.shape.rules.needs_peers for pod in pods)
            self._lines[key] = Line(workload.priority, demand.is_extra, is_completion, needs_peers)
        insort(self._lines[key].demands, demand, key=_turn)
        self._filed.setdefault(workload.key, []).append((key, demand))
        return self._lines[key]

    def _demands_of(self, workload: Workload) -> Iterator[Demand]:
        ready = [pod for pod in workload.waiting if pod.obstacle is None]
        if workload.missing:
            if len(ready) >= workload.missing:
                yield _demand(workload, ready, workload.missing, is_extra=False)
            return
        alike: dict[Hashable, list[Pod]] = {}
        for pod in ready:
            alike.setdefault(self._census.likeness(pod), []).append(pod)
        for pods in alike.values():
            yield _demand(workload, pods, 1, is_extra=True)


def _demand(workload: Workload, pods: list[Pod], count: int, is_extra: bool) -> Demand:
    turn = workload.submitted, workload.serial, pods[0].uid
    return Demand(workload, pods, count, is_extra, turn)
