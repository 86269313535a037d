"""Every node's resources, as NumPy columns with one row for each node."""

from collections import defaultdict

import numpy as np

from gpuyard.engine.arrays import Ints, Mask, Rows
from gpuyard.engine.directory import Directory
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod, Shape
from gpuyard.model.resources import CARD, GPU, Request

_SHAPES_CACHED = 4096


class Fleet:
    """A row lasts while its node exists or holds pods; watches deliver the two in any order.

    Whole GPUs are only counted, since the kubelet picks the devices. A card that fractions share
    counts as one GPU in use, and its load is in `shared`.
    """

    def __init__(self) -> None:
        self.nodes: list[Node | None] = []
        self.residents: list[dict[str, Pod]] = []
        self.rows: dict[str, int] = {}
        self.capacity: dict[str, Ints] = defaultdict(self._blank_column)
        self.free: dict[str, Ints] = defaultdict(self._blank_column)
        self.shared: Ints = np.zeros((0, 1), np.int64)
        """Milli-GPU in use, by row and card. Zero where no card is shared."""
        self.largest_remainder = self._blank_column()
        """The most that is free on any one shared card."""
        self.clock = 0
        self.changed_at = self._blank_column()
        """The clock at each row's last change, for caches to compare with."""
        self.directory = Directory(self.nodes)
        self.free_gpu = 0
        """Milli-GPU, over the nodes that have any."""
        self._free_gpu_by_row: dict[int, int] = {}
        self._homes: dict[Shape, tuple[Mask, int]] = {}
        self._vacant_rows: list[int] = []

    def __len__(self) -> int:
        return len(self.nodes)

    def node(self, name: str) -> Node | None:
        return self.nodes[self.rows[name]] if name in self.rows else None

    def name(self, row: int) -> str:
        node = self.nodes[row]
        assert node is not None, "only the row of a present node is ever chosen"
        return node.name

    def set_node(self, name: str, node: Node | None) -> None:
        row = self._row(name)
        allocatable = node.allocatable if node else {}
        for resource in {*self.capacity, *allocatable}:
            change = allocatable.get(resource, 0) - self.capacity[resource][row]
            self.capacity[resource][row] += change
            self.free[resource][row] += change
        self.nodes[row] = node
        self._forget_lookups()
        self._touch(row)
        self._release_if_unused(name)

    def add(self, pod: Pod) -> int:
        assert pod.seat is not None
        row = self._row(pod.node)
        self.residents[row][pod.uid] = pod
        self._charge(row, pod.shape.request, pod.seat.card, 1)
        return row

    def remove(self, pod: Pod) -> int:
        assert pod.seat is not None
        row = self.rows[pod.seat.node]
        del self.residents[row][pod.uid]
        self._charge(row, pod.shape.request, pod.seat.card, -1)
        self._release_if_unused(pod.seat.node)
        return row

    def fits(self, request: Request) -> Mask:
        """Where one such pod has room. A deficit blocks only those that ask for that resource."""
        (resource, amount), *others = request.amounts
        mask = self.free[resource] >= amount
        for resource, amount in others:
            mask &= self.free[resource] >= amount
        if request.fraction:
            mask &= self.largest_share() >= request.fraction
        return mask

    def copies(self, request: Request) -> Ints:
        """How many such pods each node has room for."""
        counts = [self.free[resource] // amount for resource, amount in request.amounts]
        if request.fraction:
            idle = self.free[GPU]
            on_shared = (self.remainders(slice(None)) // request.fraction).sum(axis=1)
            counts.append(np.where(idle < 0, 0, on_shared + idle * (CARD // request.fraction)))
        copies: Ints = np.maximum(np.minimum.reduce(counts), 0)
        return copies

    def homes(self, shape: Shape) -> tuple[Mask, int]:
        """The nodes that could hold such a pod if they were empty, and how many they could hold."""
        if shape not in self._homes:
            request = shape.request
            counts = [self.capacity[resource] // amount for resource, amount in request.amounts]
            if request.fraction:
                counts.append(self.capacity[GPU] * (CARD // request.fraction))
            copies = np.minimum.reduce(counts) * self.directory.eligible(shape.rules)
            if len(self._homes) >= _SHAPES_CACHED:
                self._homes.clear()
            self._homes[shape] = copies > 0, sum(copies.tolist())
        return self._homes[shape]

    def overfills_card(self, pod: Pod) -> bool:
        card = pod.seat.card if pod.seat else None
        return card is not None and bool(self.shared[self.rows[pod.node], card] > CARD)

    def largest_share(self) -> Ints:
        """The largest fraction that each node could take."""
        idle = self.free[GPU]
        return np.where(idle == 0, self.largest_remainder, (idle > 0) * CARD)

    def remainders(self, rows: Rows | slice | int) -> Ints:
        """Milli-GPU free on each shared card of these rows; zero where no card is shared."""
        loads = self.shared[rows]
        return np.where(loads > 0, CARD - loads, 0)

    def _charge(self, row: int, request: Request, card: int | None, sign: int) -> None:
        for resource, amount in request.amounts:
            column = self.free[resource]
            column[row] = column.item(row) - sign * amount
        if request.fraction and card is not None:
            if (missing := card + 1 - self.shared.shape[1]) > 0:
                self.shared = np.pad(self.shared, ((0, 0), (0, missing)))
            before = int(self.shared[row, card])
            self.shared[row, card] = after = before + sign * request.fraction
            self.free[GPU][row] -= bool(after) - bool(before)
            self.largest_remainder[row] = self.remainders(row).max()
        self._touch(row)

    def _touch(self, row: int) -> None:
        self.clock += 1
        self.changed_at[row] = self.clock
        free = max(0, self.free[GPU].item(row)) * CARD
        if self.largest_remainder.item(row):
            free += int(self.remainders(row).clip(0).sum())
        self.free_gpu += free - self._free_gpu_by_row.get(row, 0)
        self._free_gpu_by_row[row] = free

    def _row(self, name: str) -> int:
        if name not in self.rows:
            if not self._vacant_rows:
                self._grow()
            self.rows[name] = self._vacant_rows.pop()
        return self.rows[name]

    def _release_if_unused(self, name: str) -> None:
        row = self.rows[name]
        if self.nodes[row] is None and not self.residents[row]:
            self._vacant_rows.append(self.rows.pop(name))

    def _grow(self) -> None:
        # By an eighth rather than doubling, since every scan pays for the vacant rows.
        more = 8 + len(self) // 8
        self._vacant_rows += reversed(range(len(self), len(self) + more))
        self.nodes += [None] * more
        self.residents += [{} for _ in range(more)]
        for columns in self.capacity, self.free:
            for resource, column in columns.items():
                columns[resource] = np.pad(column, (0, more))
        self.shared = np.pad(self.shared, ((0, more), (0, 0)))
        self.largest_remainder = np.pad(self.largest_remainder, (0, more))
        self.changed_at = np.pad(self.changed_at, (0, more))
        self._forget_lookups()

    def _forget_lookups(self) -> None:
        self.directory, self._homes = Directory(self.nodes), {}

    def _blank_column(self) -> Ints:
        return np.zeros(len(self), np.int64)
