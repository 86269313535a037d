"""Every workload by its top owner, with its place in its queue's line."""

import heapq
import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import itemgetter
from typing import TypeVar

from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.scheduling_queue import Key, QueueOrder
from gpuyard.model.jobs import JobReport, JobState

T = TypeVar("T")

_WORKLOADS_A_PART = 100


def job_reports(cycle: Cycle, order: QueueOrder, namespace: str | None) -> list[JobReport]:
    """Return those of one namespace or of all, by queue: what runs, and then the line."""
    return sorted(chain(*job_reports_in_parts(cycle, order, namespace)), key=_listed_by)


def job_reports_in_parts(
    cycle: Cycle, order: QueueOrder, namespace: str | None
) -> Iterator[list[JobReport]]:
    """Yield the same in no order, and in quick parts. The cache may change between two."""
    cycle.sync()
    # With a list or a tuple for each of 40,000 jobs, the garbage collector would make a part slow.
    firsts: dict[str, Workload] = {}
    others: dict[str, list[Workload]] = {}
    queues: set[str] = set()
    for part in _in_parts(list(cycle.cache.workloads.by_key.values())):
        for workload in part:
            pods = workload.running or workload.waiting
            if pods and not pods[0].is_virtual and namespace in (None, pods[0].namespace):
                if firsts.setdefault(job := _job_of(workload), workload) is not workload:
                    others.setdefault(job, []).append(workload)
                queues.add(workload.queue)
        yield []
    places: dict[str, int] = {}
    next_pods: dict[str, str] = {}
    for line in _lines(cycle, order, queues):
        before = len(places)
        for part in _in_parts(line):
            for workload in (it for it in part if it.ready and not it.ready[0].is_virtual):
                places.setdefault(job := _job_of(workload), len(places) - before + 1)
                next_pods.setdefault(job, workload.ready[0].uid)
            yield []

    def reports() -> Iterator[JobReport]:
        while firsts:
            job, first = firsts.popitem()
            if left := [it for it in (first, *others.pop(job, ())) if it.running or it.waiting]:
                yield _report(left, places.pop(job, None), next_pods.pop(job, None), cycle.now)

    yield from _in_parts(reports())


def _in_parts(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while part := list(islice(rest, _WORKLOADS_A_PART)):
        yield part


def _job_of(workload: Workload) -> str:
    pod = (workload.running or workload.waiting)[0]
    if pod.top_owner:
        return f"{pod.top_owner.uid} {workload.queue}"
    return f"{workload.key if workload.gang else pod.uid} {workload.queue}"


def _lines(cycle: Cycle, order: QueueOrder, queues: set[str]) -> Iterator[Iterable[Workload]]:
    """Yield each queue's waiting workloads. Those that are nominated to nodes come first."""
    nominated: dict[str, list[Workload]] = {queue: [] for queue in queues}
    classes: dict[str, list[EquivalenceClass]] = {queue: [] for queue in queues}
    for nomination in cycle.cache.nominations.nominated.values():
        if (workload := nomination.workload).queue in queues:
            nominated[workload.queue].append(workload)
    for eq_class in cycle.cache.pending:
        if eq_class.queue in queues:
            classes[eq_class.queue].append(eq_class)
    for queue in queues:
        yield chain(nominated[queue], _in_turn(cycle, order, classes[queue]))


def _in_turn(
    cycle: Cycle, order: QueueOrder, classes: list[EquivalenceClass]
) -> Iterator[Workload]:
    """Yield a queue's workloads in the order in which they would start if all fitted."""

    def keyed(key: Key, units: list[SchedulingUnit]) -> Iterator[tuple[Key, SchedulingUnit]]:
        return (((*key, unit.arrival), unit) for unit in units)

    def turns_of(own: list[EquivalenceClass]) -> Iterator[tuple[Key, SchedulingUnit]]:
        load = cycle.cache.quota.user(own[0].queue, own[0].user).load
        oldest = min(each.head.arrival for each in own)
        # A class keeps its units in the order of their arrival.
        lines = [keyed(order.within_user(cycle, each)[:-1], list(each.units)) for each in own]
        for key, unit in heapq.merge(*lines, key=itemgetter(0)):
            yield order.among_users(key, load, oldest), unit
            load += unit.milli_gpu

    by_user: dict[str, list[EquivalenceClass]] = {}
    for eq_class in (each for each in classes if each.units):
        by_user.setdefault(eq_class.user, []).append(eq_class)
    turns = heapq.merge(*map(turns_of, by_user.values()), key=itemgetter(0))
    return (unit.workload for _, unit in turns)


def _report(
    workloads: list[Workload], position: int | None, next_pod: str | None, now: float
) -> JobReport:
    first = workloads[0]
    running = [pod for each in workloads for pod in each.running]
    waiting = [pod for each in workloads for pod in each.waiting]
    pod = (first.running or first.waiting)[0]
    if running:
        state = JobState.RUNNING
    else:
        state = JobState.HELD if any(each.is_held for each in workloads) else JobState.WAITING
    if pod.top_owner:
        kind, name = pod.top_owner.kind, pod.top_owner.name
    else:
        kind, name = "Gang" if first.gang else "Pod", first.name
    time_left = min(each.time_left(now) for each in workloads)
    return JobReport(
        namespace=pod.namespace,
        name=name,
        kind=kind,
        queue=first.queue,
        user=first.user,
        state=state,
        priority=max(each.priority for each in workloads),
        milli_gpu=sum(each.milli_gpu for each in running or waiting),
        running_pods=len(running),
        waiting_pods=len(waiting),
        next_pod=next_pod or next((each.uid for each in waiting), None),
        position=position,
        submitted=min(each.submitted for each in workloads),
        waited=max(each.waited(now) for each in workloads),
        ran=max(each.ran(now) for each in workloads),
        time_left=max(time_left, 0) if time_left < math.inf else None,
    )


def _listed_by(job: JobReport) -> Key:
    is_idle = job.state is not JobState.RUNNING
    return job.queue, is_idle, job.position or math.inf, job.submitted, job.namespace, job.name
