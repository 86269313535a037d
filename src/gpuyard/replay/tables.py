"""CSV files as people and spreadsheets save them."""

import csv
import difflib
import io
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from gpuyard.errors import InputError
from gpuyard.files import read_text
from gpuyard.replay.cells import Notation

log = logging.getLogger(__name__)

T = TypeVar("T")
Default = TypeVar("Default")
Record = tuple[int, list[str]]
"""The line that it starts on, and its cells."""

_DELIMITERS = ",;\t|"
HEADER_WITHIN = 30
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_BLANKS = {"", "-", "n/a", "#n/a", "null", "nan"}


class Row:
    def __init__(self, table: "Table", line: int, cells: list[str]) -> None:
        self.table, self.line, self._cells = table, line, cells

    def text(self, column: str) -> str:
        index = self.table.columns.get(column)
        return self._cells[index] if index is not None and index < len(self._cells) else ""

    def required(self, column: str, parse: Callable[[str], T]) -> T:
        if not (text := self.text(column)):
            raise self.error(column, "it is empty")
        try:
            return parse(text)
        except ValueError as error:
            raise self.error(column, str(error)) from None

    def optional(self, column: str, parse: Callable[[str], T], default: Default) -> T | Default:
        return default if self.text(column).lower() in _BLANKS else self.required(column, parse)

    def error(self, column: str, problem: str) -> InputError:
        position = self.table.columns[column] + 1
        return InputError(f"{self.table.path}:{self.line}:{position}: column {column}: {problem}")


@dataclass(frozen=True)
class Layout(Generic[T]):
    """A format, which is recognised by its required columns."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[["Table"], T]
    takes_labels: bool = False


class Table:
    def __init__(self, path: Path, records: Sequence[Record], delimiter: str) -> None:
        """The first record is the header."""
        self.path = path
        self.header_line, header = records[0]
        self.columns: dict[str, int] = {}
        for index, name in enumerate(map(_column_name, header)):
            if name in self.columns:
                raise InputError(f"{path}:{self.header_line}:{index + 1}: a second column {name}")
            if name:
                self.columns[name] = index
        self.rows = []
        for line, cells in records[1:]:
            if any(cells[len(header) :]):
                raise InputError(
                    f"{path}:{line}:{len(header) + 1}: more values than the header has columns. "
                    f"Put a value that holds {delimiter!r} in double quotes"
                )
            if cells != header:  # Files that were joined repeat it.
                self.rows.append(Row(self, line, cells))
        if self.rows and _TOTAL.fullmatch(records[-1][1][0]):
            log.warning("%s:%s: this row of totals is left out.", path, self.rows.pop().line)
        self.notation = Notation(delimiter, [cells for _, cells in records[1:]])


def read_table(path: Path, what: str, layouts: Sequence[Layout[T]], text: str | None = None) -> T:
    """`text` is for a file that has been read already: a pipe cannot be read twice."""
    text = read_text(path) if text is None else text
    nearest = 0, 1, layouts[0].required
    for line, delimiter, names in _possible_headers(text):
        for layout in layouts:
            missing = tuple(name for name in layout.required if name not in names)
            if not missing:
                records = [each for each in csv_records(path, text, delimiter) if each[0] >= line]
                table = Table(path, records, delimiter)
                _warn_of_unknown_columns(table, layout)
                return layout.read(table)
            if (found := len(layout.required) - len(missing)) > nearest[0]:
                nearest = found, line, missing
    _, line, missing = nearest
    raise InputError(f"{path}:{line}:1: a {what} file needs a header with: {', '.join(missing)}")


def as_text(name: str) -> str:
    """A spreadsheet would run a name such as `=1+1`."""
    return f"'{name}" if name.startswith(_FORMULA_STARTS) else name


def from_text(cell: str) -> str:
    return cell[1:] if cell == as_text(cell[1:]) else cell


def seconds_cell(time: float | None) -> str:
    return "" if time is None else f"{time:.6f}".rstrip("0").removesuffix(".")


def _possible_headers(text: str) -> Iterator[tuple[int, str, set[str]]]:
    for number, line in enumerate(text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN], start=1):
        for delimiter in _DELIMITERS:
            yield number, delimiter, {_column_name(name) for name in line.split(delimiter)}


def _column_name(text: str) -> str:
    name = text.strip().strip('"').strip()
    return name if "/" in name else re.sub(r"[\s-]+", "_", name.lower().lstrip("# "))


def csv_records(path: Path, text: str, delimiter: str) -> Iterator[Record]:
    """Less blank lines and comments."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if cells and "\n" in record[-1] and record[-1].count(delimiter) > 1:
                raise csv.Error("a double quote is never closed")
            is_comment = bool(cells) and cells[0].startswith("#") and not any(cells[1:])
            if any(cells) and not is_comment:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line}:1: {error}") from None


def _warn_of_unknown_columns(table: Table, layout: Layout[T]) -> None:
    known = (*layout.required, *layout.optional)
    for name in table.columns:
        if name not in known and not (layout.takes_labels and "/" in name):
            close = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            log.warning("%s: the column %s is not used.%s", table.path, name, hint)
