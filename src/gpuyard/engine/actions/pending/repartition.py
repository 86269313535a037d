"""The step that gives idle nodes another layout for a unit."""

from collections.abc import Iterable

from gpuyard.engine.actions import commit
from gpuyard.engine.actions.pending.attempt import Attempt, Outcome, QueueingHint, Step
from gpuyard.engine.actions.pending.preempt import Preempt
from gpuyard.engine.cache.events import FREES_CAPACITY, Event, NodeLabelChanged, Topic
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.solvers.preemption import find_preemption
from gpuyard.engine.solvers.repartition import (
    could_repartition_for,
    find_repartition,
    may_repartition_for,
)
from gpuyard.engine.util import tuning
from gpuyard.model import gpus, layouts
from gpuyard.model.resources import CARD

_LAYOUT_LABELS = (
    gpus.COUNT,
    gpus.MIG_CAPABLE,
    gpus.MIG_STRATEGY,
    layouts.MIG_CONFIG,
    layouts.PLUGIN_CONFIG,
)
_TOPICS: list[Topic] = [*FREES_CAPACITY, Event.REPARTITION_POSSIBLE, Event.LIMITS_CHANGED]
_TOPICS += map(NodeLabelChanged, _LAYOUT_LABELS)


class Repartition(Step):
    """Repartitions idle nodes, unless preempting costs fewer GPU-seconds than waiting for that."""

    def __init__(self, instead: Preempt) -> None:
        self._preempt = instead

    def run(self, attempt: Attempt) -> Outcome:
        cycle, unit = attempt.cycle, attempt.unit
        if not could_repartition_for(attempt.cache, unit):  # It spares finding what it may ignore.
            return Outcome.NEXT
        if not (scenario := find_repartition(cycle, unit, [], attempt.ignorable)):
            return Outcome.NEXT
        if self._preempt.preempt(attempt, tuning.REPARTITION_TIME * unit.milli_gpu / CARD):
            return Outcome.SCHEDULED
        batch_ends = attempt.workload.waiting_since + tuning.REPARTITION_BATCH_WINDOW
        if scenario.layouts and attempt.now < batch_ends:
            attempt.cache.pending.set_review(attempt.eq_class, batch_ends)
            return Outcome.WAIT
        # To wait for pods that are terminating anyway is better still.
        commit.preempt(cycle, find_preemption(cycle, unit, []) or scenario)
        return Outcome.SCHEDULED

    def queueing_hint(self, cycle: Cycle) -> QueueingHint | None:
        cache = cycle.cache
        if not (cache.node_index.has_repartitionable or cache.partitions.under_way):
            return None
        return lambda eq_class: may_repartition_for(cache, eq_class.head)

    def retry_on(self, attempt: Attempt) -> Iterable[Topic]:
        return _TOPICS if could_repartition_for(attempt.cache, attempt.unit) else ()
