"""What really happened to the jobs, as a history to set beside the policies'."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpuyard.model.gpus import Hardware
from gpuyard.model.resolved_requests import resolved_on
from gpuyard.model.units import counted, format_duration, parse_duration
from gpuyard.replay.inputs.tables import Layout, Row, Table, read_table
from gpuyard.replay.model.history import History, JobRecord
from gpuyard.replay.model.runs import Outcome, Run
from gpuyard.replay.model.submission import Submitter
from gpuyard.replay.model.trace import Job, Scenario

log = logging.getLogger(__name__)

ACTUAL = "actual"

_NOTABLE_WAIT = 600.0


def read_runs(path: Path) -> dict[str, list[Run]]:
    """Return each job's runs, from a file like those that a replay writes."""
    required = "job", "start", "end", "outcome"
    return read_table(path, "runs", [Layout(required, ("pod", "node", "devices"), _runs)])


def work_in(runs: Sequence[Run], checkpoint_interval: float | None) -> float:
    """Return the seconds of the runs that have ended, less what evictions undid."""

    def kept(run: Run) -> float:
        length = run.length(run.start)
        if run.outcome is not Outcome.EVICTED:
            return length
        return length - length % checkpoint_interval if checkpoint_interval else 0.0

    return sum(map(kept, runs))


def with_known_work(scenario: Scenario) -> Scenario:
    """Give each job that never finished the work that it really did, and find the history's end.

    Every policy then has the same work as `actual`.
    """
    if (actual := scenario.actual) is None:
        return scenario
    until = max([scenario.until or 0.0, *_moments(scenario)])
    jobs = [_with_known_work(job, actual.get(job.name, []), until) for job in scenario.jobs]
    _warn_of_unknown_work(jobs, actual)
    return replace(scenario, jobs=jobs, until=until)


def actual_history(scenario: Scenario) -> History:
    """Return the scenario's recorded runs as a history."""
    assert scenario.actual is not None
    submitter, hardware = Submitter(scenario), {it.name: it.hardware for it in scenario.nodes}
    end, records = max([scenario.until or 0.0, *_moments(scenario)]), []
    for job in sorted(scenario.jobs, key=lambda job: job.submit):
        records.append(record := _record(job, scenario.actual.get(job.name, []), end))
        if record.runs and any(it.keys or it.requirements.request.varies for it in job.all_parts):
            pods = zip(submitter.pods(job, 0, 0, 0.0), record.runs[-1].assignments, strict=False)
            record.allocated_milli_gpu = sum(
                resolved_on(pod.request, hardware.get(node, Hardware())).milli_gpu
                for pod, (node, _) in pods
            )
    return History(records, min(_moments(scenario), default=0.0), end, is_actual=True)


def _moments(scenario: Scenario) -> Iterator[float]:
    """Yield the time of each thing that is known to have happened to a job."""
    assert scenario.actual is not None
    for job in scenario.jobs:
        runs = scenario.actual.get(job.name, [])
        cancelled = None if _has_finished(runs) else job.cancelled
        times = job.submit, cancelled, *(it for run in runs for it in (run.start, run.end))
        yield from (time for time in times if time is not None)


def _has_finished(runs: Sequence[Run]) -> bool:
    return bool(runs) and runs[-1].outcome is Outcome.FINISHED


def _kept(job: Job, runs: Sequence[Run]) -> float:
    if job.is_endless:
        return sum(run.length(run.start) for run in runs)
    interval = dict(job.keys).get("checkpoint-interval")
    return work_in(runs, parse_duration(interval) if interval else None)


def _with_known_work(job: Job, runs: list[Run], until: float) -> Job:
    if job.duration is not None:
        return job
    if _has_finished(runs):
        return replace(job, duration=_kept(job, runs))
    kept = furthest = 0.0
    for run in runs:
        furthest = max(furthest, kept + run.length(until))
        kept += run.length(until) if run.end is None else _kept(job, [run])
    limit = job.time_limit and job.renews_time_limit and max(job.time_limit, furthest)
    return replace(job, duration=furthest, unfinished_work=kept, time_limit=limit or job.time_limit)


def _warn_of_unknown_work(jobs: Sequence[Job], actual: Mapping[str, list[Run]]) -> None:
    unfinished = [job for job in jobs if not _has_finished(actual.get(job.name, []))]
    if truncated := [job for job in unfinished if job.unfinished_work is not None]:
        log.warning(
            "%s of %s had not finished when the history ended, or had been cancelled, and %s of "
            "those had never started. Each is replayed with only the work that it had done.",
            f"{len(truncated):,}",
            counted(len(jobs), "job"),
            f"{sum(not actual.get(job.name) for job in truncated):,}",
        )
    if longer := len(unfinished) - len(truncated):
        log.warning(
            "The policies have more work than `actual`, where %s with a duration did not finish.",
            counted(longer, "job"),
        )
    first_start = min((actual[it.name][0].start for it in jobs if actual.get(it.name)), default=0.0)
    if (wait := first_start - min((job.submit for job in jobs), default=0.0)) > _NOTABLE_WAIT:
        log.warning(
            "No job started in the history's first %s. The work that they waited for is not in "
            "it, which flatters the policies.",
            format_duration(wait),
        )


def _record(job: Job, runs: list[Run], end: float) -> JobRecord:
    record = JobRecord(job, runs)
    record.dropped = job.cancelled is not None and record.state == "waiting"
    work = _kept(job, runs)
    if record.state == Outcome.FINISHED:
        work = work if job.duration is None else job.duration
        record.job = replace(job, duration=work)
    else:
        record.left_at = job.cancelled if record.dropped else end
    if any(run.outcome is Outcome.EVICTED for run in runs):
        record.lost = max(0.0, sum(run.length(run.start) for run in runs) - work)
    return record


def _runs(table: Table) -> dict[str, list[Run]]:
    seconds, jobs = table.notation.seconds, dict[str, list[Run]]()
    for row in sorted(table.rows, key=lambda row: row.required("start", seconds)):
        runs = jobs.setdefault(row.required("job", str), [])
        run = _run(row)
        last = runs[-1] if runs else None
        if not last or (last.start, last.end, last.outcome) != (run.start, run.end, run.outcome):
            if last and run.start < (math.inf if last.end is None else last.end):
                raise row.error("start", "it is before the job's earlier run has ended")
            runs.append(run)
        runs[-1].assignments.append((row.text("node"), row.optional("devices", _devices, ())))
    return jobs


def _run(row: Row) -> Run:
    seconds = row.table.notation.seconds
    start, end = row.required("start", seconds), row.optional("end", seconds, None)
    outcome = row.required("outcome", _outcome)
    if (end is None) != (outcome is Outcome.RUNNING):
        raise row.error("end", "it is empty when the outcome is running, and only then")
    if end is not None and end < start:
        raise row.error("end", "it is before the start")
    return Run(start, [], end, outcome)


def _outcome(text: str) -> Outcome:
    if text.lower() not in list(Outcome):
        raise ValueError(f"{text!r} is not one of {', '.join(Outcome)}")
    return Outcome(text.lower())


def _devices(text: str) -> tuple[int, ...]:
    if not all(each.strip().isdecimal() for each in text.split(";")):
        raise ValueError(f"{text!r} is not a list of cards such as 0;1")
    return tuple(map(int, text.split(";")))
