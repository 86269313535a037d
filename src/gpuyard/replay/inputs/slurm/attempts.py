"""The rows of an export. Each is one attempt at a job, which has more if it was requeued."""

import logging
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import lru_cache, partial
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.replay.inputs.columns import DAY_NUMBERS, check_pods, is_day_number
from gpuyard.replay.inputs.parsing import Notation
from gpuyard.replay.inputs.slurm.export import REMEDY
from gpuyard.replay.inputs.slurm.values import Resources, hosts_in, numbers_in, resources_in
from gpuyard.replay.inputs.tables import Row, Table

log = logging.getLogger(__name__)

T = TypeVar("T")

_JOB_ID = re.compile(r"(?P<job>\d+(?:_\d+)?)(?:\+(?P<component>\d{1,4})|_\[(?P<tasks>.*?)\]?)?")
_STEP = re.compile(r"[\d_+]+\.")
_UNSET = re.compile(r"unknown|none( .*)?|unlimited|invalid|partition(_limit|_?\+)", re.IGNORECASE)
_UNDER_WAY = "RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING"
_LEAST_UNIX_TIME = 1e8

_resources_in = lru_cache(4096)(resources_in)


class Attempt(Struct, frozen=True, kw_only=True):
    """One row of an export. Times are Unix time, as if the cluster's clock were UTC."""

    job: str
    component: int
    """Which part of a heterogeneous job it is."""
    name: str | None
    user: str | None
    account: str | None
    partitions: tuple[str, ...]
    state: str
    submit: float
    """When it became eligible, if the export tells of holds and dependencies."""
    is_held: bool
    start: float | None
    end: float | None
    seen_running: float | None
    """If it had not ended, when it was exported, where `Elapsed` tells."""
    limit: float | None
    resources: Resources | None
    hosts: list[str]


def read_attempts(table: Table) -> Iterator[Attempt]:
    column = "jobid" if "jobid" in table.columns else "jobidraw"
    rows = [row for row in table.rows if not _STEP.match(row.text(column))]
    if table.rows and not rows:
        raise table.rows[0].error(column, f"every id has a point, as a step's has. {REMEDY}")
    has_clusters = len({row.text("cluster") for row in rows}) > 1
    pods = 0
    for row in rows:
        if not (found := _JOB_ID.fullmatch(row.required(column, _unless_cut_short))):
            raise row.error(column, f"{row.text(column)!r} is not a job's id")
        job = f"{row.text('cluster')}/{found['job']}" if has_clusters else found["job"]
        attempt = _attempt(row, job, int(found["component"] or 0))
        tasks = _tasks(row, column, found["tasks"]) if found["tasks"] else []
        each = max(len(attempt.hosts), attempt.resources.nodes if attempt.resources else 1)
        check_pods(table.path, pods := pods + each * max(len(tasks), 1))
        if found["tasks"]:
            yield from (replace(attempt, job=f"{job}_{task}") for task in tasks)
        elif attempt.state != "REVOKED":  # Another cluster of the federation ran it.
            yield attempt


def _attempt(row: Row, job: str, component: int) -> Attempt:
    moment = partial(_moment, row.table.notation)
    state = re.split(r"[ +]", row.text("state").upper())[0]
    if is_day_number(row, "submit"):
        raise row.error("submit", DAY_NUMBERS)
    if (submit := _value(row, "submit", moment)) is None:
        raise row.error("submit", "every job has a time of submission")
    start, end = _value(row, "start", moment), _value(row, "end", moment)
    eligible = _value(row, "eligible", moment)
    hosts, given = _value(row, "nodelist", hosts_in) or [], _value(row, "alloctres", _resources_in)
    # Older releases give a job that is cancelled while it waits a start, at its end.
    was_given_nothing = "alloctres" in row.table.columns and not (given or hosts)
    if state == "PENDING" or was_given_nothing or row.text("nodelist").lower().startswith("none"):
        start = None
    seen_running = None
    if start is not None:
        start, end = _ran(row, state, submit, start, end)
        seen_running = start + (_length(row, "elapsed", raw_unit=1) or 0.0) if end is None else None
    return Attempt(
        job=job,
        component=component,
        name=row.text("jobname") or None,
        user=row.text("user") or None,
        account=_value(row, "account", str),
        partitions=tuple(filter(None, row.text("partition").split(","))),
        state=state,
        submit=min(it for it in (max(submit, eligible or submit), start, end) if it is not None),
        is_held="eligible" in row.table.columns and eligible is None and start is None,
        start=start,
        end=end,
        seen_running=seen_running,
        limit=_length(row, "timelimit", raw_unit=60),
        resources=given or _value(row, "reqtres", _resources_in),
        hosts=hosts,
    )


def _ran(
    row: Row, state: str, submit: float, start: float, end: float | None
) -> tuple[float, float | None]:
    """Return a run's start and end. Elapsed wins over End, since clocks may have changed."""
    since, elapsed = max(start, submit), _length(row, "elapsed", raw_unit=1)
    if state in _UNDER_WAY or (end is None and "end" in row.table.columns):
        return since, None
    if elapsed is None and end is not None:
        elapsed = max(0.0, end - start)
    return since, None if elapsed is None else since + elapsed


def _tasks(row: Row, column: str, listed: str) -> list[str]:
    """Return the tasks of an array that have not started, which share one row."""
    listed = listed.partition("%")[0]
    if listed.endswith("..."):
        listed = listed.rpartition(",")[0]
        log.warning(
            "%s:%s: sacct cut this list of tasks short, so some are left out. "
            "With SLURM_BITSTR_LEN=0 it lists them all.",
            row.table.path,
            row.line,
        )
    return row.required(column, lambda _: numbers_in(listed))


def _value(row: Row, column: str, parse: Callable[[str], T]) -> T | None:
    if _UNSET.fullmatch(row.text(column)):
        return None
    return row.optional(column, lambda text: parse(_unless_cut_short(text)), None)


def _unless_cut_short(text: str) -> str:
    if text.endswith("+"):
        raise ValueError(f"sacct cut {text!r} short to fit its table. {REMEDY}")
    return text


def _length(row: Row, column: str, raw_unit: int) -> float | None:
    seconds = row.table.notation.seconds
    if (raw := _value(row, f"{column}raw", seconds)) is not None:
        return raw * raw_unit
    return _value(row, column, lambda text: seconds(f"0:{text}" if text.count(":") == 1 else text))


def _moment(notation: Notation, text: str) -> float:
    moment = notation.moment(text)
    if isinstance(moment, datetime):
        return moment.timestamp()
    if moment < _LEAST_UNIX_TIME:
        raise ValueError(f"{text!r} has no date. Export the jobs with SLURM_TIME_FORMAT=standard")
    return moment
