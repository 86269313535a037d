"""The text that `sacct` prints, as a table."""

import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpuyard.errors import InputError
from gpuyard.replay.inputs.tables import HEADER_WITHIN, Record, Table, csv_records
from gpuyard.suggestions import squashed

COMMAND = (
    "sacct --allusers --allocations --duplicates --parsable2 --starttime=now-30days --format="
    "JobID,User,Account,Partition,State,Submit,Eligible,Start,End,Elapsed,Timelimit,"
    "ReqTRES,AllocTRES,NodeList,JobName"
)
REMEDY = f"Export the jobs with: {COMMAND}"

_NEEDED = (
    ("JobID", "JobIDRaw"),
    ("Submit",),
    ("Start",),
    ("End", "Elapsed", "ElapsedRaw"),
    ("AllocTRES", "ReqTRES"),
)
# What Sonar, a monitor for Slurm clusters, asks for. It asks for no header.
_SONAR = [
    *("JobID", "JobIDRaw", "User", "Account", "State", "Start", "End", "AveCPU", "AveDiskRead"),
    *("AveDiskWrite", "AveRSS", "AveVMSize", "ElapsedRaw", "ExitCode", "Layout", "MaxRSS"),
    *("MaxVMSize", "MinCPU", "ReqCPUS", "ReqMem", "ReqNodes", "Reservation", "Submit", "Suspended"),
    *("SystemCPU", "TimelimitRaw", "UserCPU", "NodeList", "Partition", "AllocTRES", "Priority"),
    "JobName",
]
_SACCT_COLUMNS = {"jobid", "jobidraw", "jobname", "alloctres", "reqtres"}
_OTHER_FORMATS_COLUMNS = {"gpus", "duration", "numgpu", "numgpus"}
_FREE_TEXT = {"jobname", "constraints", "submitline", "workdir", "extra"}
_FREE_TEXT |= {"comment", "admincomment", "systemcomment"}
_DASHES = re.compile(r" *-+( +-+)* *")
_STAMP = r"\d{4}-\d\d-\d\dT[\d:]{8}"
_STATE = re.compile(r"\b(COMPLETED|RUNNING|PENDING|FAILED|CANCELLED|TIMEOUT)\b")
_TRES = r"([^,=]+=[\w.]+(,[^,=]+=[\w.]+)*)?"
_CELL_PATTERNS = {
    "jobid": r"\d\S*",
    "state": r"[A-Z_]+( by \S+)?",
    "submit": r"\d.*",
    "reqtres": _TRES,
    "alloctres": _TRES,
}


def read_export(path: Path, text: str) -> Table | None:
    """Return the table of a sacct export, or None if the file is something else."""
    lines = text.split("\n")
    for index in range(min(len(lines), HEADER_WITHIN)):
        if _is_header(lines, index):
            return _with_needed_columns(_under_header(path, lines, index))
    first = next((line for line in lines if line.strip()), "")
    cells = first.split("|")
    if len(cells) >= len(_SONAR) and re.fullmatch(_STAMP, cells[_SONAR.index("Submit")]):
        return _table(path, [(1, _SONAR), *_split(lines, 0, "|")], "|")
    if first.lstrip()[:1].isdigit() and re.search(_STAMP, first) and _STATE.search(first):
        raise InputError(f"{path}:1:1: this sacct export has no header. {REMEDY}")
    return None


def lacking(table: Table, what: str) -> InputError:
    return InputError(
        f"{table.path}:{table.header_line}:1: this sacct export lacks {what}. {REMEDY}"
    )


def _is_header(lines: Sequence[str], index: int) -> bool:
    line = lines[index].lower()
    if _has_dashes_below(lines, index):
        names = set(line.split())
    else:
        names = {squashed(name).strip('"') for name in line.split(_delimiter(line))}
    return bool(names & _SACCT_COLUMNS) and not names & _OTHER_FORMATS_COLUMNS


def _has_dashes_below(lines: Sequence[str], index: int) -> bool:
    return index + 1 < len(lines) and bool(_DASHES.fullmatch(lines[index + 1]))


def _delimiter(header: str) -> str:
    between = (each.strip(' "') for each in re.findall(r"\w(\W++)(?=\w)", header))
    return next(filter(None, between), "|")


def _under_header(path: Path, lines: Sequence[str], index: int) -> Table:
    if _has_dashes_below(lines, index):
        return Table(path, list(_fixed_width(lines, index)), " ")
    delimiter = _delimiter(lines[index])
    # sacct quotes nothing, but a spreadsheet that has saved its output does.
    if delimiter in (",", ";", "\t") or (len(delimiter) == 1 and '"' in lines[index]):
        records = [it for it in csv_records(path, "\n".join(lines), delimiter) if it[0] > index]
    else:
        records = list(_split(lines, index, delimiter))
    return _table(path, records, delimiter)


def _fixed_width(lines: Sequence[str], first: int) -> Iterator[Record]:
    spans = [found.span() for found in re.finditer("-+", lines[first + 1])]
    for number, line in enumerate(lines[first:], first + 1):
        if line.strip() and not _DASHES.fullmatch(line):
            reached = spans[: bisect(spans, (len(line), 0))]
            yield number, [line[start:end].strip() for start, end in reached]


def _split(lines: Sequence[str], first: int, delimiter: str) -> Iterator[Record]:
    for number, line in enumerate(lines[first:], first + 1):
        cells = [cell.strip() for cell in line.split(delimiter)]
        if any(cells) and not line.startswith("#"):
            yield number, cells


def _table(path: Path, records: list[Record], delimiter: str) -> Table:
    if not records:
        raise InputError(f"{path}:1:1: the header is in a comment or in quotes. {REMEDY}")
    names = list(map(squashed, records[0][1]))
    width = max(index for index, name in enumerate(records[0][1], 1) if name)
    for line, cells in records[1:]:
        if len(cells) < width:
            problem = f"this row has {len(cells)} of the header's {width} columns"
            raise InputError(f"{path}:{line}:{len(cells) + 1}: {problem}. {REMEDY}")
        if len(cells) > len(names) and any(cells[width:]):
            if not (rejoined := _rejoined(cells, names, delimiter)):
                problem = f"a value holds {delimiter!r}, so the columns cannot be told apart"
                raise InputError(f"{path}:{line}:{width + 1}: {problem}. {REMEDY}")
            cells[:] = rejoined
    return Table(path, records, delimiter)


def _rejoined(cells: list[str], names: list[str], delimiter: str) -> list[str] | None:
    """Rejoin a free-text cell that holds the delimiter. A comma could belong to any list."""
    surplus = len(cells) - len(names)
    for start in (n for n, name in enumerate(names) if name in _FREE_TEXT and delimiter != ","):
        end = start + surplus + 1
        tried = [*cells[:start], delimiter.join(cells[start:end]), *cells[end:]]
        pairs = zip(names, tried, strict=True)
        if all(
            re.fullmatch(_CELL_PATTERNS[name], cell)
            for name, cell in pairs
            if name in _CELL_PATTERNS
        ):
            return tried
    return None


def _with_needed_columns(table: Table) -> Table:
    absent = [names for names in _NEEDED if not any(it.lower() in table.columns for it in names)]
    if absent:
        raise lacking(table, ", ".join(names[0] for names in absent))
    return table
