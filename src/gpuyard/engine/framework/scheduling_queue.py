"""The order in which pending work is tried."""

import heapq
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.framework.cycle import Cycle

Key = tuple[Any, ...]


class QueueOrder(ABC):
    """Orders each user's equivalence classes, each queue's users, and the queues.

    Lower keys go first.
    """

    @abstractmethod
    def within_user(self, cycle: Cycle, eq_class: EquivalenceClass) -> Key:
        """Return a key that ends in the arrival of the class's first unit."""

    @abstractmethod
    def among_users(self, within: Key, load: float, oldest: Key) -> Key:
        """Return a user's key, given that of their first class, and their earliest arrival."""

    @abstractmethod
    def among_queues(self, cycle: Cycle, first: EquivalenceClass, within: Key) -> Key:
        """Return the key of a queue, given its first class and that class's key."""

    def least_among_queues(self, cycle: Cycle, classes: Sequence[EquivalenceClass]) -> Key | None:
        """Return a quick bound below `among_queues` for all these classes of a queue, if any.

        They are then ordered only once that bound comes up.
        """
        return None

    @abstractmethod
    def load(self, cycle: Cycle, queue: QueueUsage) -> float:
        """Return what orders siblings with equal keys. It may change as any pod is scheduled."""


@dataclass(slots=True)
class _Backlog:
    """One user's classes in one queue."""

    oldest: Key
    heap: list[tuple[Key, int, EquivalenceClass]] = field(default_factory=list)


@dataclass(slots=True)
class _Line:
    """One queue's classes."""

    path: list[QueueUsage]
    unfiled: list[EquivalenceClass] = field(default_factory=list)
    """They join their users' backlogs when its exact position is next needed."""
    users: dict[str, _Backlog] = field(default_factory=dict)
    exact_at: int | None = None
    """The cache's revision at which its position was last exact."""


_Position = tuple[Key, Key, Key, str, str, QueueUsage]
"""A key, the loads from some level down, the first class's arrival, user and queue, that level."""


class SchedulingQueue:
    """Yields equivalence classes in order, each once unless it is added again.

    Scheduling a unit moves back its user, its queue and every queue above, so each of those has a
    heap of its own. Once the cache has changed, keys are checked again as they come to the top.
    """

    def __init__(
        self,
        cycle: Cycle,
        order: QueueOrder,
        classes: Iterable[EquivalenceClass],
        is_worth_trying: Callable[[EquivalenceClass], bool] = bool,
    ) -> None:
        """The first `classes` are taken to be worth trying until the cache changes."""
        self._cycle, self._cache = cycle, cycle.cache
        self._order, self._is_worth_trying = order, is_worth_trying
        self._serial = count()
        self._lines: dict[str, _Line] = {}
        self._children: dict[QueueUsage | None, list[_Position]] = defaultdict(list)
        """For each parent, a heap of its children's positions. Outdated ones are left in it."""
        self._positions: dict[QueueUsage, _Position] = {}
        self.began, self._built_at = cycle.now, cycle.cache.revision
        for queue, line in self._enter(classes).items():
            if (least := order.least_among_queues(cycle, line.unfiled)) is None:
                self._reposition(line)
            else:
                self._move(line, (least, (), (), "", queue, line.path[0]))

    def add(self, classes: Iterable[EquivalenceClass]) -> None:
        worth_trying = [each for each in classes if each.units and self._is_worth_trying(each)]
        for line in self._enter(worth_trying).values():
            self._reposition(line)

    def resume(self, cycle: Cycle, is_worth_trying: Callable[[EquivalenceClass], bool]) -> bool:
        """Go on in a later cycle. Return False if one of its queues has been closed meanwhile."""
        self._cycle, self._is_worth_trying = cycle, is_worth_trying
        leaves = self._cache.quota.leaves
        return all(line.path[0] is leaves.get(queue) for queue, line in self._lines.items())

    def __iter__(self) -> Iterator[EquivalenceClass]:
        top = self._children[None]
        while top:
            _, _, _, user, queue, _ = top[0]
            line = self._lines[queue]
            if line.exact_at == self._cache.revision:
                line.exact_at = None
                yield heapq.heappop(line.users[user].heap)[2]
            if line.exact_at != self._cache.revision:
                self._reposition(line)

    def _enter(self, classes: Iterable[EquivalenceClass]) -> dict[str, _Line]:
        """Put classes in their queues' lines, and return those."""
        lines, entered = self._lines, {}
        for each in classes:
            if (line := lines.get(each.queue)) is None:
                line = lines[each.queue] = _Line(self._cache.quota.leaf(each.queue).path)
            line.unfiled.append(each)
            entered[each.queue] = line
        return entered

    def _file(self, line: _Line) -> None:
        for each in line.unfiled:
            if not each.units:
                continue
            arrival = each.units[0].arrival
            if (backlog := line.users.get(each.user)) is None:
                backlog = line.users[each.user] = _Backlog(arrival)
            elif arrival < backlog.oldest:
                backlog.oldest = arrival
            key = self._order.within_user(self._cycle, each)
            heapq.heappush(backlog.heap, (key, next(self._serial), each))
        line.unfiled.clear()

    def _reposition(self, line: _Line) -> None:
        line.exact_at = self._cache.revision
        fresh_from = next(self._serial)
        self._file(line)
        if not (backlogs := [it for it in line.users.values() if self._has_first(it, fresh_from)]):
            self._move(line, None)
            return
        key, _, first = (min(backlogs, key=self._turn) if backlogs[1:] else backlogs[0]).heap[0]
        among = self._order.among_queues(self._cycle, first, key)
        self._move(line, (among, (), first.units[0].arrival, first.user, first.queue, line.path[0]))

    def _move(self, line: _Line, first: _Position | None) -> None:
        """Give a queue a new position or none, and each queue above it that of its first child."""
        positions = self._positions
        for level in line.path:
            siblings = self._children[level.parent]
            if first is None:
                positions.pop(level, None)
            else:
                key, loads, arrival, user, queue, _ = first
                load = self._order.load(self._cycle, level)
                new = key, (load, loads), arrival, user, queue, level
                if new != (old := positions.get(level)):
                    positions[level] = new
                    is_top = siblings and siblings[0] is old
                    (heapq.heapreplace if is_top else heapq.heappush)(siblings, new)
            while siblings and siblings[0] is not positions.get(siblings[0][-1]):
                heapq.heappop(siblings)
            first = siblings[0] if siblings else None

    def _turn(self, backlog: _Backlog) -> Key:
        key, _, first = backlog.heap[0]
        load = self._cache.quota.user(first.queue, first.user).load
        return self._order.among_users(key, load, backlog.oldest)

    def _has_first(self, backlog: _Backlog, fresh_from: int) -> bool:
        """Bring the right class to the top of a heap, if it has any left.

        The keys from the serial `fresh_from` on are known to be current.
        """
        heap, may_be_stale = backlog.heap, self._cache.revision != self._built_at
        key_of = self._order.within_user
        while heap and may_be_stale:
            key, serial, first = heap[0]
            if not (first.units and self._is_worth_trying(first)):
                heapq.heappop(heap)
            elif serial < fresh_from and key != (current := key_of(self._cycle, first)):
                heapq.heapreplace(heap, (current, next(self._serial), first))
            else:
                break
        return bool(heap)
