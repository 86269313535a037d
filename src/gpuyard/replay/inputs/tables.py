"""CSV files as people and spreadsheets save them."""

import csv
import io
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from gpuyard.errors import InputError
from gpuyard.files import read_text
from gpuyard.replay.inputs.parsing import Notation
from gpuyard.suggestions import nearest, squashed

log = logging.getLogger(__name__)

T = TypeVar("T")
Default = TypeVar("Default")
Record = tuple[int, list[str]]
"""A row's first line in the file, and its cells."""

_DELIMITERS = ",;\t|"
HEADER_WITHIN = 30
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
# A spreadsheet that expects semicolons or tabs starts a new cell at each.
_CELL_START, _FORMULA = r"(?:^|(?<=[;\t\r\n]))", r"""(?=['" ]*[=+@-])"""
_BEFORE_FORMULA = re.compile(_CELL_START + _FORMULA)
_APOSTROPHE = re.compile(f"{_CELL_START}'{_FORMULA}")
_BLANKS = {"", "-", "n/a", "#n/a", "null", "nan"}


class Row:
    """One row of a table. Its errors give the file, line and column."""

    def __init__(self, table: "Table", line: int, cells: list[str]) -> None:
        self.table, self.line, self._cells = table, line, cells

    def text(self, column: str) -> str:
        index = self.table.columns.get(column)
        if index is None or index >= len(self._cells):
            return ""
        return from_text(self._cells[index])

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
        index = self.table.columns[column]
        where = f"{self.table.path}:{self.line}:{index + 1}"
        return InputError(f"{where}: column {self.table.header[index]}: {problem}")


@dataclass(frozen=True)
class Layout(Generic[T]):
    """A file format, which is recognised by its required columns."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[["Table"], T]
    takes_labels: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.required, *self.optional


class Table:
    """The rows of a file under their header, with the notation of its values."""

    def __init__(
        self, path: Path, records: Sequence[Record], delimiter: str, known: Iterable[str] = ()
    ) -> None:
        """Take the first record as the header. Its columns get the spelling of those `known`."""
        self.path = path
        self.origin: float | None = None
        """The Unix time of its earliest timestamp, once its column of times has been read."""
        self.header_line, header = records[0]
        self.header, spellings = header, {squashed(name): name for name in known}
        self.columns: dict[str, int] = {}
        for index, given in enumerate(map(_column_name, header)):
            name = spellings.get(given, given)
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
            # Files that were joined repeat the header, perhaps after a byte-order mark.
            if [cells[0].removeprefix("\ufeff"), *cells[1:]] != header:
                self.rows.append(Row(self, line, cells))
        if self.rows and _TOTAL.fullmatch(records[-1][1][0]):
            log.warning("%s:%s: this row of totals is left out.", path, self.rows.pop().line)
        self.notation = Notation(delimiter, [cells for _, cells in records[1:]])


def read_table(path: Path, what: str, layouts: Sequence[Layout[T]], text: str | None = None) -> T:
    """Read a file in the first layout that its header matches.

    `text` is for a file that has been read already, since a pipe cannot be read twice.
    """
    text = read_text(path) if text is None else text
    best = 0, 1, layouts[0].required
    for line, delimiter, names in _possible_headers(text):
        for layout in layouts:
            missing = tuple(name for name in layout.required if squashed(name) not in names)
            if not missing:
                table = _table_from(line, path, text, delimiter, layout)
                _warn_of_columns(table, layout)
                return layout.read(table)
            if (found := len(layout.required) - len(missing)) > best[0]:
                best = found, line, missing
    _, line, missing = best
    raise InputError(f"{path}:{line}:1: a {what} file needs a header with: {', '.join(missing)}")


def dated(layout: Layout[T]) -> Layout[tuple[T, float | None]]:
    """Return a layout that also gives the Unix time of second 0, if the file has timestamps."""
    return Layout(layout.required, layout.optional, lambda it: (layout.read(it), it.origin))


def as_text(name: str) -> str:
    """Escape a name such as `=1+1`, which a spreadsheet would run as a formula."""
    return _BEFORE_FORMULA.sub("'", name)


def from_text(cell: str) -> str:
    """Undo `as_text`."""
    return _APOSTROPHE.sub("", cell) if "'" in cell else cell


def seconds_cell(time: float | None) -> str:
    return "" if time is None else f"{time:.6f}".rstrip("0").removesuffix(".")


def _table_from(line: int, path: Path, text: str, delimiter: str, layout: Layout[T]) -> Table:
    if records := [each for each in csv_records(path, text, delimiter) if each[0] >= line]:
        table = Table(path, records, delimiter, layout.columns)
        if table.columns.keys() >= set(layout.required):
            return table
    raise InputError(f"{path}:{line}:1: a double quote in or above the header is never closed")


def _possible_headers(text: str) -> Iterator[tuple[int, str, set[str]]]:
    for number, line in enumerate(text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN], start=1):
        for delimiter in _DELIMITERS:
            yield number, delimiter, {_column_name(name) for name in line.split(delimiter)}


def _column_name(text: str) -> str:
    name = text.strip().strip('"').strip()
    if "/" not in name:
        return squashed(name.lstrip("# "))
    # Case counts in a label. But no prefix has capitals, so there they came from a spreadsheet.
    return name if (prefix := name.partition("/")[0]) == prefix.lower() else name.lower()


def csv_records(path: Path, text: str, delimiter: str) -> Iterator[Record]:
    """Yield the records of a CSV text, without blank lines and comments."""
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


def _warn_of_columns(table: Table, layout: Layout[T]) -> None:
    for name, index in table.columns.items():
        given = table.header[index]
        if layout.takes_labels and "/" in name:
            if name != given:
                log.warning("%s: the column %s is read as the label %s.", table.path, given, name)
        elif name not in layout.columns:
            hint = f" Did you mean {meant}?" if (meant := nearest(name, layout.columns)) else ""
            log.warning("%s: the column %s is not used.%s", table.path, given, hint)
