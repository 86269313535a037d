"""Scheduling units so alike that if the first cannot be scheduled, none can."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache

from gpuyard.engine.cache.events import ANY_CHANGE, Events, Topics
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.model.constraints import Constraints
from gpuyard.model.pods import Pod


@dataclass(slots=True, eq=False)
class EquivalenceClass:
    """One user's units in one queue, with like pods and rights. Only the oldest is tried."""

    queue: str
    user: str
    least_gpu: int
    """The milli-GPU without which none of its units can start."""
    least_cards: int
    """The whole cards that must be free on one node."""
    least_cpu: int
    least_memory: int
    """What that node must have free as well."""
    constraints: Constraints | None
    """Those of all its pods, if they have the same."""
    is_uniform: bool
    """All the pods of a unit have one signature."""
    needs_peers: bool
    has_reservation: bool
    review_at: float
    """When it is tried again even if no event says that it could be helped."""
    units: list[SchedulingUnit] = field(default_factory=list)
    retry_on: Topics = ANY_CHANGE
    failed_at: int | None = None
    """The latest event under `retry_on` when its first unit last could not be scheduled."""
    rate_limited_as: str | None = None
    """The account that then had no evictions left for it, if one did or they were paused."""

    @property
    def head(self) -> SchedulingUnit:
        return self.units[0]

    def is_unchanged(self, events: Events) -> bool:
        """Return whether nothing that could help it has happened since it last failed."""
        return self.failed_at == events.latest[self.retry_on]

    def note_failure(self, events: Events, retry_on: Topics, rate_limited_as: str | None) -> None:
        self.retry_on = _shared(retry_on)
        self.failed_at = events.latest[self.retry_on]
        self.rate_limited_as = rate_limited_as


def class_of(
    unit: SchedulingUnit, pods: list[Pod], signatures: int, has_reservation: bool
) -> EquivalenceClass:
    """Return an empty class for units like this one, whose pods have so many signatures."""
    kinds = list({pod.requirements for pod in pods})
    return EquivalenceClass(
        queue=unit.workload.queue,
        user=unit.workload.user,
        least_gpu=sum(sorted([pod.milli_gpu for pod in pods])[: unit.count]),
        least_cards=sorted([pod.requirements.request.whole_cards for pod in pods])[unit.count - 1],
        least_cpu=min([each.request.cpu for each in kinds]),
        least_memory=min([each.request.memory for each in kinds]),
        constraints=kinds[0].constraints if len(kinds) == 1 else None,
        is_uniform=signatures == 1,
        needs_peers=any(each.constraints.needs_peers for each in kinds),
        has_reservation=has_reservation,
        review_at=unit.workload.history.review_at,
    )


def rights_of(unit: SchedulingUnit) -> Hashable:
    """Return all that bears on its order, on whom it may preempt, and on where it may backfill."""
    workload, disruption = unit.workload, unit.workload.disruption
    runtime = None if disruption.opts_in else disruption.expected_runtime
    return (
        workload.queue,
        workload.user,
        workload.topped_at,
        workload.priority,
        unit.is_elastic,
        unit.runtime_tier,
        unit.kinds,
        workload.history.was_evicted,
        bool(workload.running),
        disruption.serving,
        unit.pods[0].service,
        disruption.protected,
        disruption.opts_in,
        disruption.leaves_at_once,
        disruption.takes_spot,
        disruption.may_evict,
        workload.history.may_preempt_from,
        disruption.retries == 0,
        disruption.retries is None,
        _roughly(runtime),
        _roughly(workload.allowance.seconds - workload.ran_before),
    )


def _roughly(seconds: float | None) -> int | None:
    return round(math.log2(seconds) * 2) if seconds and seconds < math.inf else None


@lru_cache(1024)
def _shared(topics: Topics) -> Topics:
    """Return one object for equal sets, which a dictionary then finds without comparing them."""
    return topics
