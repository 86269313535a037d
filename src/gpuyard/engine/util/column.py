"""One property of every node, coded so that a test runs once for each distinct value."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import numpy as np

from gpuyard.model.arrays import Ints, Mask, Rows

Value = TypeVar("Value", bound=Hashable)


class Column(Generic[Value]):
    """A value or None for each node. Codes number the values in their order of appearance."""

    def __init__(self, values: Iterable[Value | None]) -> None:
        self._codes: dict[Value | None, int] = {None: 0}
        self.codes: Ints = np.array(
            [self._codes.setdefault(value, len(self._codes)) for value in values], np.int64
        )
        self.present: Mask = self.codes != 0

    def __len__(self) -> int:
        return len(self._codes)

    @property
    def is_used(self) -> bool:
        """Return whether any node has a value."""
        return len(self._codes) > 1

    @property
    def values(self) -> list[Value]:
        return [value for value in self._codes if value is not None]

    def where(self, test: Callable[[Value | None], bool]) -> Mask:
        return np.array([test(value) for value in self._codes], np.bool_)[self.codes]

    def among(self, values: Iterable[Value]) -> Mask:
        wanted = np.zeros(len(self), np.bool_)
        wanted[[self._codes[value] for value in values if value in self._codes]] = True
        return wanted[self.codes]

    def distinct(self, nodes: Mask | Rows) -> int:
        """Return how many different values these nodes have."""
        return int(np.count_nonzero(np.bincount(self.codes[nodes])))

    def totals(self, amounts: Ints) -> Ints:
        """Return, for each node, the sum over all that share its value, or 0 if it has none."""
        rows = (amounts != 0).nonzero()[0]
        sums = np.bincount(self.codes[rows], amounts[rows], len(self)).astype(np.int64)
        sums[0] = 0
        return sums.take(self.codes)
