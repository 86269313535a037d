"""Where a pass over the scheduling queue stopped when its plan was full."""

from collections.abc import Callable

from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.hooks import Plugin
from gpuyard.engine.framework.scheduling_queue import SchedulingQueue

# Waiting moves work up in the order, which a pass that is under way does not see.
_LONGEST_PASS = 10.0


class Bookmark(Plugin):
    """Lets the next plan go on with a pass, so that a large backlog is ordered only once."""

    _queue: SchedulingQueue | None = None
    _kept_at = 0

    def keep(self, queue: SchedulingQueue) -> None:
        self._queue, self._kept_at = queue, self._changes()

    def take(
        self, cycle: Cycle, is_worth_trying: Callable[[EquivalenceClass], bool]
    ) -> SchedulingQueue | None:
        """Return the queue that was kept, unless there has since been an event or new work."""
        queue, self._queue = self._queue, None
        if not queue or self._kept_at != self._changes() or cycle.now > queue.began + _LONGEST_PASS:
            return None
        return queue if queue.resume(cycle, is_worth_trying) else None

    def _changes(self) -> int:
        return self.cache.events.count + self.cache.pending.additions
