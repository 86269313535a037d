"""A NumPy record for each of some objects, so that one expression can ask about all of them."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpuyard.model.arrays import Mask

Subject = TypeVar("Subject", bound=Hashable)

Columns = NDArray[np.void]
"""Records, whose columns are read by name."""


class Records(Generic[Subject]):
    """An object's record is written anew at the first read after it was touched."""

    def __init__(
        self, columns: Mapping[str, type], record_of: Callable[[Subject], tuple[Any, ...]]
    ) -> None:
        self._records: Columns = np.zeros(16, np.dtype(list(columns.items()), align=True))
        self._record_of = record_of
        self._subjects: list[Subject] = []
        self._rows: dict[Subject, int] = {}
        self._touched: dict[Subject, None] = {}

    def touch(self, subject: Subject) -> None:
        """Add an object, or note that it has changed."""
        self._touched[subject] = None

    def set(self, subject: Subject, column: str, value: float) -> None:
        """Note a change to one column alone, which spares writing the whole record."""
        if (row := self._rows.get(subject)) is not None:
            self._records[column][row] = value

    def remove(self, subject: Subject) -> None:
        self._touched.pop(subject, None)
        if (row := self._rows.pop(subject, None)) is None:
            return
        if (last := self._subjects.pop()) is not subject:
            self._subjects[row], self._rows[last] = last, row
            self.touch(last)

    def read(self) -> Columns:
        """Return the records, in no order. They hold until the next change."""
        while self._touched:
            subject, _ = self._touched.popitem()
            if (row := self._rows.get(subject)) is None:
                row = self._rows[subject] = len(self._subjects)
                self._subjects.append(subject)
                if row == len(self._records):
                    self._records = np.resize(self._records, 2 * row)
            self._records[row] = self._record_of(subject)
        return self._records[: len(self._subjects)]

    def where(self, mask: Mask) -> list[Subject]:
        """Return the objects that a mask over the latest read selects."""
        return [self._subjects[row] for row in mask.nonzero()[0].tolist()]
