"""What is paused, and what is left of this hour's rations."""

import math
from collections import deque
from collections.abc import Callable, Iterable

from gpuyard.engine.tuning import HOUR
from gpuyard.model.brakes import Brake, Rations
from gpuyard.model.units import counted

_ROUNDING = 1e-9


class Ration:
    """So many in any hour."""

    def __init__(self, most: float) -> None:
        self.most = most
        self.spent: deque[float] = deque()
        """When, from the oldest on."""

    @property
    def left(self) -> float:
        return max(0.0, self.most - len(self.spent))

    @property
    def grows_at(self) -> float:
        return self.spent[0] + HOUR if self.spent else math.inf

    def spend(self, moments: Iterable[float]) -> None:
        if self.most < math.inf:
            self.spent.extend(moments)

    def pass_time(self, now: float) -> bool:
        """Returns whether more is left than before."""
        before = len(self.spent)
        while self.grows_at <= now:
            self.spent.popleft()
        return len(self.spent) < before


class Brakes:
    def __init__(self, rations: Rations, hourly_cost: Callable[[], float]) -> None:
        self.paused: frozenset[Brake] = frozenset()
        self.evictions, self.removals = Ration(rations.evictions), Ration(rations.node_removals)
        self.most_cost, self._hourly_cost = rations.cost, hourly_cost
        self.evictions_refused = 0

    @property
    def wake_at(self) -> float:
        return min(self.evictions.grows_at, self.removals.grows_at)

    @property
    def restrain_evictions(self) -> bool:
        return Brake.EVICTIONS in self.paused or self.evictions.most < math.inf

    @property
    def removals_left(self) -> float:
        return 0 if Brake.NODES in self.paused else self.removals.left

    def pass_time(self, now: float) -> bool:
        """Returns whether either ration has grown."""
        return any([self.evictions.pass_time(now), self.removals.pass_time(now)])

    def may_evict(self, pods: int) -> bool:
        is_allowed = pods <= (0 if Brake.EVICTIONS in self.paused else self.evictions.left)
        self.evictions_refused += not is_allowed
        return is_allowed

    def may_buy(self, price: float) -> float:
        """How many times over."""
        if Brake.NODES in self.paused:
            return 0
        if self.most_cost == math.inf or not price:
            return math.inf
        return max(0.0, (self.most_cost - self._hourly_cost() + _ROUNDING) // price)

    def why_not_evicted(self) -> str:
        if Brake.EVICTIONS in self.paused:
            return "It could take room from other work, but evictions are paused."
        ration = f"{self.evictions.left:,.0f} of {counted(int(self.evictions.most), 'eviction')}"
        return f"It could take room from other work, but this hour has {ration} left."

    def why_not_bought(self) -> str:
        if Brake.NODES in self.paused:
            return "is not ordered from, since nodes are paused"
        spent = f"{self._hourly_cost():,.2f} of the {self.most_cost:,.2f} an hour"
        return f"is not ordered from, since the pools cost {spent} that they may"
