"""Columns that several formats have: of names, of times and of counts."""

import logging
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from gpuyard.errors import InputError
from gpuyard.limits import MOST_PODS_A_REPLAY
from gpuyard.replay.inputs.tables import Row, Table

log = logging.getLogger(__name__)

DAY_NUMBERS = (
    "its values look like a spreadsheet's day numbers. Format it as dates, and any lengths of "
    "time as [h]:mm:ss, and save it again"
)


def named_rows(table: Table, column: str) -> Iterator[tuple[str, Row]]:
    """Yield each row with its value in a column of names, which must be unique."""
    lines: dict[str, int] = {}
    for row in table.rows:
        name = row.required(column, str)
        if lines.setdefault(name, row.line) != row.line:
            raise row.error(column, f"{name!r} is on line {lines[name]} too")
        yield name, row


def clock(table: Table, column: str, may_be_days: bool = True) -> list[float]:
    """Return a column's times in seconds: as given, or since the earliest timestamp.

    Unless `may_be_days` is false, it refuses numbers that look like a spreadsheet's dates.
    """
    moments = [row.required(column, table.notation.moment) for row in table.rows]
    for row, moment in zip(table.rows, moments, strict=True):
        if isinstance(moment, datetime) != isinstance(moments[0], datetime):
            raise row.error(column, "the column mixes timestamps with lengths of time")
    if stamps := [moment for moment in moments if isinstance(moment, datetime)]:
        table.origin = (first := min(stamps)).timestamp()
        return [(stamp - first).total_seconds() for stamp in stamps]
    seconds = [moment for moment in moments if isinstance(moment, float)]
    if may_be_days and seconds and all(is_day_number(row, column) for row in table.rows):
        if any(each % 1 for each in seconds):
            raise table.rows[0].error(
                column, f"{DAY_NUMBERS}. If they are seconds, add an s to one"
            )
        log.warning("%s: %s is read as seconds, but %s.", table.path, column, DAY_NUMBERS)
    return seconds


def is_day_number(row: Row, column: str) -> bool:
    """Return whether a cell could be a date from 2009 to 2050, as a spreadsheet stores it."""
    try:
        return 40_000 < row.table.notation.number(row.text(column)) < 55_000
    except ValueError:
        return False


def check_pods(path: Path, pods: int) -> None:
    """Raise InputError if a file's jobs have too many pods to replay."""
    if pods > MOST_PODS_A_REPLAY:
        raise InputError(
            f"{path}: its jobs have more than {MOST_PODS_A_REPLAY:,} pods. Replay a part of them"
        )


def at_most(row: Row, column: str, most: int) -> int:
    """Return a cell's count, or raise InputError if it is above `most`."""
    if (count := row.required(column, row.table.notation.count)) > most:
        raise row.error(column, f"{count:,} is more than {most:,}")
    return count
