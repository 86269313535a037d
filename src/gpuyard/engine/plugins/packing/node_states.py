"""Which nodes are alike to bin packing, so that a cost is worked out once for all of them."""

from collections.abc import Hashable

import numpy as np

from gpuyard.engine.cache.snapshot.node_table import NodeTable
from gpuyard.model.arrays import Ints, Rows
from gpuyard.model.resources import CPU, GPU, MEMORY

_SPARE_NUMBERS = 2048


class NodeStates:
    """Gives one number to all nodes of one kind that have the same free. None is ever reused."""

    def __init__(self, table: NodeTable, kinds: Ints) -> None:
        self._table, self._kinds = table, kinds
        self._numbers: dict[Hashable, int] = {}
        self._clock = table.changes.clock
        self._of_row = np.full(len(table), -1, np.intp)
        self.most = 2 * len(table) + _SPARE_NUMBERS
        """How many numbers there are to give."""

    def catch_up(self) -> bool:
        """Number the nodes that have changed. Return False if the numbers could run out."""
        changes = self._table.changes
        for row in changes.rows_since(self._clock):
            self._of_row[row] = self._number_of(row)
        self._clock = changes.clock
        return len(self._numbers) + len(self._of_row) <= self.most

    def of(self, rows: Rows) -> Rows:
        """Return the numbers of these nodes. One that has not changed gets its own only now."""
        numbers = self._of_row.take(rows)
        if len(numbers) and numbers.item(numbers.argmin()) < 0:
            new = rows[numbers < 0]
            self._of_row[new] = [self._number_of(row) for row in new.tolist()]
            numbers = self._of_row.take(rows)
        return numbers

    def _number_of(self, row: int) -> int:
        table, free = self._table, self._table.free
        amounts = free[GPU].item(row), free[CPU].item(row), free[MEMORY].item(row)
        state = self._kinds.item(row), amounts, table.shared[row].tobytes()
        return self._numbers.setdefault(state, len(self._numbers))
