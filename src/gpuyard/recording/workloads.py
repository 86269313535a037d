"""A recorded job: some slots, each filled by one pod after another."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from gpuyard.model.pods import Pod
from gpuyard.replay.model.runs import Outcome, Run


class Settings(NamedTuple):
    """What can change of a job while it waits or runs."""

    queue: str
    priority: int
    preemptible: bool | None
    serving: bool
    expected: float | None
    checkpoint_interval: float | None
    time_limit: float | None
    held: bool
    topped_at: float

    @classmethod
    def of(cls, pod: Pod, is_held: bool) -> "Settings":
        disruption, limit = pod.disruption, pod.time_limit
        return cls(
            pod.queue or pod.named_queue or pod.leaf_queue,
            pod.priority,
            disruption.preemptible,
            disruption.serving,
            disruption.expected_runtime,
            disruption.checkpoint_interval,
            limit.seconds if limit and limit.is_own else None,
            is_held,
            pod.topped_at,
        )


@dataclass(slots=True)
class PodLife:
    """One pod's life, in Unix time: when it was created, started and ended."""

    arrived: float
    node: str = ""
    start: float | None = None
    end: float | None = None
    outcome: Outcome = Outcome.RUNNING
    """CANCELLED is a deletion. It counts as an eviction only if another pod replaces it."""
    lost_at: float | None = None
    """The time from which its owner could replace it."""
    told_at: float | None = None
    """When it was told to stop, if that was seen as it happened."""

    def ran_or_finished_at(self, moment: float) -> bool:
        if self.start is None or self.start > moment:
            return False
        is_there = self.end is None or moment < self.end or moment == self.start
        return is_there or self.outcome is Outcome.FINISHED


@dataclass(slots=True)
class Slot:
    """One position in a workload, with the pods that have filled it in turn."""

    pod: Pod
    """The latest pod in it."""
    lives: list[PodLife] = field(default_factory=list)
    placement: str = ""
    """That pod's affinities, spreads and host ports, as the jobs file has them."""


@dataclass(slots=True)
class Workload:
    """A lone pod or a gang, followed through the replacements of its pods."""

    serial: int
    name: str
    size: int
    slots: list[Slot] = field(default_factory=list)
    is_elsewhere: bool = False
    """It has run on a node that is not being recorded."""
    settings: list[tuple[float, Settings]] = field(default_factory=list)
    """Those of its first slot's pod, from each time on."""
    losses: set[str] = field(default_factory=set)
    """The kinds of constraint that it has, and a recording cannot keep."""

    @property
    def is_complete(self) -> bool:
        return len(self.slots) >= self.size

    @property
    def submit(self) -> float:
        """Return when its last slot got a pod, since a gang cannot start before that."""
        return max(slot.lives[0].arrived for slot in self.slots)

    @property
    def emptied_at(self) -> float:
        """Return when its last pod ended, or infinity if one is still there."""
        ends = (life.end for slot in self.slots for life in slot.lives)
        return max(math.inf if end is None else end for end in ends)

    def stop_times(self) -> list[float]:
        """Return how long each of its pods took to stop, where that was seen."""
        lives = (life for slot in self.slots for life in slot.lives if life.start is not None)
        return [max(0.0, it.end - it.told_at) for it in lives if it.told_at and it.end]

    def recreate_times(self) -> list[float]:
        """Return how long after each evicted pod had stopped there was another."""
        pairs = (pair for slot in self.slots for pair in pairwise(slot.lives))
        evicted = ((old, new) for old, new in pairs if old.outcome is Outcome.EVICTED)
        return [max(0.0, new.arrived - old.end) for old, new in evicted if old.end]

    def has_pods_at(self, moment: float) -> bool:
        ends = (slot.lives[-1].end for slot in self.slots)
        return any(end is None or end > moment for end in ends)

    def runs(self) -> list[Run]:
        """Return the periods in which all of its slots had a running pod."""
        runs: list[Run] = []
        lives = (life for slot in self.slots for life in slot.lives)
        starts = sorted({life.start for life in lives if life.start is not None})
        for start in starts:
            if runs and (runs[-1].end is None or start < runs[-1].end):
                continue
            holders = list(self._holders_at(start))
            if len(holders) == len(self.slots):
                runs.append(_run(max(start, self.submit), holders))
        return runs

    def _holders_at(self, moment: float) -> Iterator[tuple[PodLife, PodLife | None]]:
        """Yield each slot's pod and its successor, stopping at the first empty slot."""
        for slot in reversed(self.slots):
            successor = None
            for life in reversed(slot.lives):
                if life.ran_or_finished_at(moment):
                    yield life, successor
                    break
                successor = life
            else:
                return


def _run(start: float, holders: list[tuple[PodLife, PodLife | None]]) -> Run:
    """Return a run that ends when a pod is lost and replaced, or else when the last pod ends."""
    run = Run(start, [(life.node, ()) for life, _ in reversed(holders)])
    losses = [
        (moment, Outcome.FAILED if life.outcome is Outcome.FAILED else Outcome.EVICTED)
        for life, successor in holders
        if successor
        for moment in (life.end, successor.start)
        if moment is not None
    ]
    ends = [life.end for life, _ in holders if life.end is not None]
    if losses:
        end, run.outcome = min(losses)
        run.end = max(start, end)
    elif len(ends) == len(holders):
        was_evicted = any(life.outcome is Outcome.EVICTED for life, _ in holders)
        run.end = max(start, *ends)
        run.outcome = Outcome.EVICTED if was_evicted else Outcome.FINISHED
    return run
