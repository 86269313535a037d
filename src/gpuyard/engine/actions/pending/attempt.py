"""One try at one scheduling unit, and the interface of the steps that make it up."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cached_property

from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.cache.events import Topic
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.plugins import backfill
from gpuyard.engine.solvers.provisioning import ScaleUpOption
from gpuyard.engine.util.records import Columns
from gpuyard.model.arrays import Mask
from gpuyard.model.pods import Pod

QueueingHint = Callable[[EquivalenceClass], object]
"""A quick test that is false only if a step cannot help a class."""


class Outcome(Enum):
    """What came of one step."""

    SCHEDULED = auto()
    """The unit was started or nominated."""
    NEXT = auto()
    """The next step is tried."""
    WAIT = auto()
    """No further step is tried, since the step has set a review at which it will succeed."""


class Attempt:
    """What the steps share while they try the first unit of an equivalence class."""

    def __init__(self, cycle: Cycle, eq_class: EquivalenceClass) -> None:
        self.cycle, self.cache, self.now = cycle, cycle.cache, cycle.now
        self.eq_class, self.unit, self.workload = eq_class, eq_class.head, eq_class.head.workload
        self.is_review = eq_class.review_at <= cycle.now
        """It is time for the costly steps, which are not tried at every event."""
        self.may_preempt = False
        """A policy for immediate preemption has been found to apply to the unit."""
        self.scale_up: ScaleUpOption | None = None
        """The new nodes on which the unit would fit, once a step has looked for them."""

    @cached_property
    def ignorable(self) -> list[Pod]:
        """Return the pods of the backfill reservations that the unit may ignore."""
        return backfill.ignorable_pods(self.cycle, self.unit)


class Step(ABC):
    """One way to schedule a unit."""

    @abstractmethod
    def run(self, attempt: Attempt) -> Outcome: ...

    def queueing_hint(self, cycle: Cycle) -> QueueingHint | None:
        """Return a hint that holds until the cache changes, or None if it can help no class now."""
        return None

    def could_help(self, cycle: Cycle, pending: Columns) -> Mask | bool:
        """Return every class in the table that its hint could be true of, and perhaps more."""
        return self.queueing_hint(cycle) is not None

    def retry_on(self, attempt: Attempt) -> Iterable[Topic]:
        """Return the events, beyond the filters' and guards', that could let it help the unit."""
        return ()

    def on_failure(self, attempt: Attempt) -> None:
        """It is called, in the order of the steps, after all of them have failed."""
        return
