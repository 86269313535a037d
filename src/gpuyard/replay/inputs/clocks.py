"""Putting the jobs and the traffic of several files on one clock."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpuyard.kube.api.events import timestamp
from gpuyard.model.units import format_duration
from gpuyard.replay.model.runs import Run
from gpuyard.replay.model.trace import Scenario
from gpuyard.replay.model.traffic import Rates, Requests

log = logging.getLogger(__name__)

_FAR_APART = 7 * 86_400.0


class DatedTraffic(NamedTuple):
    """A file's traffic, with the Unix time of its second 0 if it has timestamps."""

    traffic: Requests | Rates
    origin: float | None


def on_one_clock(
    scenario: Scenario, stated_origin: float | None, dated: Mapping[int, DatedTraffic]
) -> tuple[Scenario, dict[int, Requests | Rates]]:
    """Count all timestamps from the stated origin, or else from the earliest of them.

    `scenario.origin` is that of its jobs. Times that are given in seconds stay as they are.
    """
    origins = [it for it in (scenario.origin, *(it.origin for it in dated.values())) if it]
    zero = min(origins, default=0.0)
    if stated_origin is not None:
        if origins and zero < stated_origin:
            log.warning(
                "The earliest timestamp, %s, is before the scenario's origin, so all timestamps "
                "are moved on by %s.",
                timestamp(zero),
                format_duration(stated_origin - zero),
            )
        zero = min(zero, stated_origin)
    if scenario.origin and scenario.origin > zero:
        scenario = _with_jobs_later(scenario, scenario.origin - zero)
    traffic = {
        key: later(each.traffic, each.origin - zero) if each.origin else each.traffic
        for key, each in dated.items()
    }
    _warn_of_gaps(scenario, traffic)
    origin = min(origins, default=None) if stated_origin is None else stated_origin
    return replace(scenario, origin=origin), traffic


def later(traffic: Requests | Rates, seconds: float) -> Requests | Rates:
    return dataclasses.replace(traffic, times=traffic.times + seconds)


def _with_jobs_later(scenario: Scenario, seconds: float) -> Scenario:
    def moved(moment: float | None) -> float | None:
        return None if moment is None else moment + seconds

    jobs = [
        replace(job, submit=job.submit + seconds, cancelled=moved(job.cancelled))
        for job in scenario.jobs
    ]
    actual = scenario.actual and {
        name: [Run(it.start + seconds, it.assignments, moved(it.end), it.outcome) for it in runs]
        for name, runs in scenario.actual.items()
    }
    return replace(scenario, jobs=jobs, actual=actual, until=moved(scenario.until))


def _warn_of_gaps(scenario: Scenario, traffic: Mapping[int, Requests | Rates]) -> None:
    periods = [(each.begin, each.end) for each in traffic.values()]
    if periods and (jobs := scenario.jobs):
        ends = (job.submit + (job.duration or 0.0) for job in jobs)
        periods.append((min(job.submit for job in jobs), max(ends)))
    begins, ends = (it[0] for it in periods), (it[1] for it in periods)
    if (gap := max(begins, default=0.0) - min(ends, default=0.0)) > _FAR_APART:
        log.warning(
            "One file's work ends %s before another's begins, so they never meet. "
            "A service's `start` moves its traffic.",
            format_duration(gap),
        )
