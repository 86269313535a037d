"""Which nodes are alike to bin packing, so that a cost is worked out once for all of them."""

from collections.abc import Hashable

import numpy as np

from gpuyard.engine.cache.snapshot.node_table import NodeTable
from gpuyard.model.arrays import Ints
from gpuyard.model.resources import CPU, GPU, MEMORY

_SPARE_NUMBERS = 2048


class NodeStates:
    """Gives one number to all nodes of one kind that have the same free. None is ever reused."""

    def __init__(self, table: NodeTable, kinds: Ints) -> None:
        self._table, self._kinds = table, kinds
        self._numbers: dict[Hashable, int] = {}
        self._clock = table.changes.clock
        self.most = len(table) + _SPARE_NUMBERS
        """How many numbers there are to give."""
        self.of_row = np.array([self._number_of(row) for row in range(len(table))], np.intp)

    def catch_up(self) -> bool:
        """Number the nodes that have changed. Return False if the numbers have run out."""
        changes = self._table.changes
        for row in changes.rows_since(self._clock):
            self.of_row[row] = self._number_of(row)
        self._clock = changes.clock
        return len(self._numbers) <= self.most

    def _number_of(self, row: int) -> int:
        table, free = self._table, self._table.free
        amounts = free[GPU].item(row), free[CPU].item(row), free[MEMORY].item(row)
        state = self._kinds.item(row), amounts, table.shared[row].tobytes()
        return self._numbers.setdefault(state, len(self._numbers))
