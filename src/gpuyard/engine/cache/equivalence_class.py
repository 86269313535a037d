"""Scheduling units so alike that if the first cannot be scheduled, none can."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache

from gpuyard.engine.cache.events import ANY_CHANGE, Events, Topics
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.model.constraints import Constraints
from gpuyard.model.disruption import DisruptionPolicy
from gpuyard.model.pods import Pod


@dataclass(slots=True, eq=False)
class EquivalenceClass:
    """One user's units in one queue, with like pods and rights. Only the oldest is tried."""

    key: Hashable
    """What its units have in common."""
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
    key: Hashable, unit: SchedulingUnit, pods: list[Pod], signatures: int, has_reservation: bool
) -> EquivalenceClass:
    """Return an empty class for units like this one, whose pods have so many signatures."""
    kind, workload, is_uniform = pods[0].requirements, unit.workload, signatures == 1
    least_gpu = unit.milli_gpu
    if len(pods) > unit.count:
        least_gpu = sum(sorted([pod.milli_gpu for pod in pods])[: unit.count])
    found = EquivalenceClass(
        key=key,
        queue=workload.queue,
        user=workload.user,
        least_gpu=least_gpu,
        least_cards=kind.request.whole_cards,
        least_cpu=kind.request.cpu,
        least_memory=kind.request.memory,
        constraints=kind.constraints,
        is_uniform=is_uniform,
        needs_peers=kind.constraints.needs_peers,
        has_reservation=has_reservation,
        review_at=workload.history.review_at,
    )
    if not is_uniform and len(kinds := {pod.requirements for pod in pods}) > 1:
        cards = sorted(pod.requirements.request.whole_cards for pod in pods)
        found.least_cards, found.constraints = cards[unit.count - 1], None
        found.least_cpu = min(each.request.cpu for each in kinds)
        found.least_memory = min(each.request.memory for each in kinds)
        found.needs_peers = any(each.constraints.needs_peers for each in kinds)
    return found


def rights_of(unit: SchedulingUnit) -> Hashable:
    """Return all that bears on its order, on whom it may preempt, and on where it may backfill."""
    workload = unit.workload
    return (
        workload.queue,
        workload.user,
        workload.topped_at,
        workload.priority,
        unit.is_elastic,
        unit.runtime_tier,
        unit.kinds,
        unit.pods[0].service,
        bool(workload.running),
        workload.history.was_evicted,
        workload.history.may_preempt_from,
        _roughly(workload.allowance.seconds - workload.ran_before),
        _stated_rights(workload.disruption),
    )


@lru_cache(1024)
def _stated_rights(disruption: DisruptionPolicy) -> Hashable:
    return (
        disruption.serving,
        disruption.protected,
        disruption.opts_in,
        disruption.leaves_at_once,
        disruption.takes_spot,
        disruption.may_evict,
        disruption.retries == 0,
        disruption.retries is None,
        None if disruption.opts_in else _roughly(disruption.expected_runtime),
    )


def _roughly(seconds: float | None) -> int | None:
    return round(math.log2(seconds) * 2) if seconds and seconds < math.inf else None


@lru_cache(1024)
def _shared(topics: Topics) -> Topics:
    """Return one object for equal sets, which a dictionary then finds without comparing them."""
    return topics
