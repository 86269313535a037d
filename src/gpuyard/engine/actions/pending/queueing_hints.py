"""Which equivalence classes are worth a try. In most cycles most are not, so it must be quick."""

from collections.abc import Sequence
from enum import Enum, auto

from gpuyard.engine.actions.pending.attempt import QueueingHint, Step
from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.model.resources import GPU


class Capacity(Enum):
    """A change in the free GPUs that bears on the rest of a pass."""

    GROWN = auto()
    """More are free, in all or on one node, so that work which was passed over may now fit."""
    RUN_OUT = auto()


class QueueingHints:
    """A class is worth a try at its review, or after one of its events if some step might help."""

    def __init__(self, cycle: Cycle, steps: Sequence[Step]) -> None:
        self._cycle, self._steps = cycle, steps
        self._events, self._table = cycle.cache.events, cycle.cache.node_table
        self._hints: list[QueueingHint] | None = None
        self._free_gpu, self._most_cards = self._table.free_gpu, self._most_cards_now()

    def renew(self) -> Capacity | None:
        """Call it whenever the cache has changed. Return how the free GPUs have changed."""
        gpu_before, cards_before = self._free_gpu, self._most_cards
        self._free_gpu, self._most_cards = self._table.free_gpu, self._most_cards_now()
        self._hints = None
        if self._free_gpu > gpu_before or self._most_cards > cards_before:
            return Capacity.GROWN
        return Capacity.RUN_OUT if gpu_before > 0 and not self._free_gpu else None

    def worth_trying(self) -> list[EquivalenceClass]:
        """Return all such classes. The steps first rule most out together, in their table."""
        pending = self._cycle.cache.pending
        table = pending.table
        mask = table["review_at"] <= self._cycle.now
        for step in self._steps:
            if (more := step.could_help(self._cycle, table)) is not False:
                mask |= more
        return list(filter(self.is_worth_trying, pending.where(mask)))

    def is_worth_trying(self, eq_class: EquivalenceClass) -> bool:
        if eq_class.review_at <= self._cycle.now:
            return True
        if eq_class.is_unchanged(self._events):
            return False
        if self._hints is None:
            self._hints = [it for step in self._steps if (it := step.queueing_hint(self._cycle))]
        for hint in self._hints:  # noqa: SIM110 - A generator would double the cost.
            if hint(eq_class):
                return True
        return False

    def _most_cards_now(self) -> int:
        free = self._table.free[GPU]
        return max(free.item(free.argmax()), 0) if self._table.free_gpu else 0
