"""Which nodes match what, as masks that are cached until a property that they rest on changes."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, TypeVar, cast

import numpy as np

from gpuyard.engine.cache.snapshot.node_columns import NodeColumns
from gpuyard.engine.util.column import Column
from gpuyard.model.arrays import Ints, Mask
from gpuyard.model.constraints import Constraints
from gpuyard.model.gpus import Hardware
from gpuyard.model.nodes import CARD_MODEL, Autoscaler, Effect, Node, Taint
from gpuyard.model.resolved_requests import resolutions_of
from gpuyard.model.resources import CARD, GPU, Request
from gpuyard.model.selectors import NODE_NAME, AnyOf, Operator, Requirement, Selector, integer_in
from gpuyard.model.topology import LEVELS, Level

_CACHED = 2048

Check = tuple[str, Mask]
"""The words for the nodes that fail a test, as in `3 cordoned`, and the nodes that pass it."""

NodeChecks = Callable[["NodeIndex", Constraints], Iterable[Check]]
"""Tests that depend on the nodes alone, and not on what runs there."""

Lookup = TypeVar("Lookup", bound=Callable[..., Any])


def passing_all(nodes: Mask, checks: Iterable[Check]) -> Mask:
    for _, passing in checks:
        nodes = nodes & passing
        if not np.count_nonzero(nodes):
            break
    return nodes


class NodeIndex:
    """Masks over the node table's rows. They are shared, so never change one in place.

    It reads nodes only through `columns`, which is how it knows what a node's change invalidates.
    """

    def __init__(self, nodes: Sequence[Node | None], filters: Sequence[NodeChecks]) -> None:
        self._nodes, self._filters = nodes, filters
        self.columns = NodeColumns(nodes)
        self.label = self.columns.label
        self.version = 0
        """It rises whenever any mask may have changed."""
        self._clearers: list[Callable[[], None]] = []
        self._names: Column[str] | None = None
        self._name_order: Ints = np.zeros(0, np.int64)
        self._numbers = self.cached(self._numbers_in)
        self.selected = self.cached(self._selected)
        self.eligible = self.cached(self._eligible)
        self.domains = self.cached(self._domains)
        self.resolutions = self.cached(self._resolutions)

    def cached(self, lookup: Lookup, size: int = _CACHED) -> Lookup:
        """Return a function that remembers its results for as long as this index's hold."""
        remembering = lru_cache(size)(lookup)
        self._clearers.append(remembering.cache_clear)
        return cast(Lookup, remembering)

    def update(self, row: int, old: Node | None, new: Node | None) -> None:
        if self.columns.update(row, old, new):
            self.invalidate()

    def invalidate(self) -> None:
        self.version += 1
        for name in _CACHED_PROPERTIES:
            vars(self).pop(name, None)
        for clear in self._clearers:
            clear()

    def accepts(self, node: Node, constraints: Constraints) -> bool:
        """Return whether a node that is not in the table would be eligible."""
        return bool(self.of_one(node).eligible(constraints)[0])

    def of_one(self, node: Node) -> "NodeIndex":
        """Return an index with the same filters, and with this node in its only row."""
        return NodeIndex([node], self._filters)

    @cached_property
    def present(self) -> Mask:
        return self.columns.mask(bool)

    @cached_property
    def managed(self) -> Mask:
        return self.columns.mask(_is_managed)

    @cached_property
    def in_pool(self) -> Mask:
        return self.columns.mask(_is_in_pool)

    @cached_property
    def in_flight(self) -> Mask:
        """Return the nodes that have been ordered and do not exist yet."""
        return self.columns.mask(_is_in_flight)

    @cached_property
    def in_service(self) -> Mask:
        """Return our nodes on which new GPU work can start."""
        return self.managed & ~self.in_flight & self.columns.mask(_is_in_service)

    @cached_property
    def has_pools(self) -> bool:
        return bool(self.columns.mask(_is_or_may_be_in_pool).any())

    @cached_property
    def autoscaler(self) -> Autoscaler | None:
        """Return the other node autoscaler that the nodes' labels suggest."""
        return next(iter(self.columns.column(_autoscaler).values), None)

    @cached_property
    def hardware(self) -> Column[Hardware]:
        return self.columns.column(_hardware)

    @cached_property
    def gpu_memory(self) -> Ints:
        """Return the bytes of one card on each node, or 0 where no label says."""
        return self.columns.ints(_gpu_memory)

    @cached_property
    def levels(self) -> list[Level]:
        """Return the usual topology levels that any node is labelled with, the closest first."""
        return [level for level in LEVELS if self.label(level[0]).is_used]

    @cached_property
    def repartitionable(self) -> Mask:
        return self.columns.mask(_can_be_repartitioned)

    @cached_property
    def has_repartitionable(self) -> bool:
        return bool(self.repartitionable.any())

    @cached_property
    def partitioned_gpu(self) -> Ints:
        """Return the milli-GPU of the partitioned cards, on nodes that we may repartition."""
        return self.columns.ints(_partitioned_gpu)

    @cached_property
    def has_partitioned_gpu(self) -> bool:
        return bool(self.partitioned_gpu.any())

    @cached_property
    def name_order(self) -> Ints:
        """Return each node's rank by name, which breaks ties whatever order the nodes came in."""
        if (names := self.label(NODE_NAME)) is not self._names:
            by_row = np.array(["", *names.values])[names.codes]
            self._names, self._name_order = names, np.argsort(np.argsort(by_row)).astype(np.int64)
        return self._name_order

    @cached_property
    def taints(self) -> list[tuple[Taint, Mask]]:
        """Return each taint with the nodes that have it."""
        column, holders = self.columns.column(_taints), dict[Taint, list[tuple[Taint, ...]]]()
        for taints in column.values:
            for taint in taints:
                holders.setdefault(taint, []).append(taints)
        return [(taint, column.among(holders[taint])) for taint in sorted(holders, key=str)]

    def barring_taints(self, constraints: Constraints) -> list[tuple[Taint, Mask]]:
        return [
            (taint, tainted)
            for taint, tainted in self.taints
            if taint.effect is not Effect.PREFER_NO_SCHEDULE and not constraints.tolerates(taint)
        ]

    def tolerated(self, constraints: Constraints) -> Mask:
        mask = self.present
        for _, tainted in self.barring_taints(constraints):
            mask = mask & ~tainted
        return mask

    def matching(self, clauses: Iterable[AnyOf]) -> Mask:
        mask = self.present
        for clause in clauses:
            either = np.zeros_like(mask)
            for selector in clause.selectors:
                either |= self.selected(selector)
            mask = mask & either
        return mask

    def checks(self, constraints: Constraints) -> list[Check]:
        """Return the tests behind `eligible`, which are those of the profile's node filters."""
        return [check for checks in self._filters for check in checks(self, constraints)]

    def _eligible(self, constraints: Constraints) -> Mask:
        return passing_all(self.present, self.checks(constraints))

    def _resolutions(self, request: Request) -> list[tuple[Mask, Request]]:
        """Return what a request resolves to, each with its nodes. On one node the best is first."""
        return [
            (self.hardware.among([hardware]), resolved)
            for hardware in self.hardware.values
            for resolved in resolutions_of(request, hardware)
        ]

    def _domains(self, levels: tuple[Level, ...]) -> Column[Hashable]:
        """Return a value for each node that is the same for nodes which agree on all levels."""
        members = self.present
        for key, *_ in levels:
            if key != CARD_MODEL:
                members = members & self.label(key).present
        if not members.any():
            return Column([None] * len(members))
        codes = [self.label(key).codes.tolist() for level in levels for key in level]
        rows = zip(members.tolist(), *codes, strict=True)
        return Column(row if row[0] else None for row in rows)

    def _selected(self, selector: Selector) -> Mask:
        mask = self.present
        for requirement in selector.requirements:
            mask = mask & self._meeting(requirement)
        return mask

    def _meeting(self, requirement: Requirement) -> Mask:
        column = self.label(requirement.key)
        match requirement.operator:
            case Operator.IN:
                return column.among(requirement.values)
            case Operator.NOT_IN:
                return ~column.among(requirement.values)
            case Operator.EXISTS:
                return column.present
            case Operator.DOES_NOT_EXIST:
                return ~column.present
        if (bound := requirement.bound) is None or not column.is_used:
            return np.zeros_like(self.present)
        is_number, numbers = self._numbers(requirement.key)
        is_greater = requirement.operator is Operator.GREATER
        return is_number & (numbers > bound if is_greater else numbers < bound)

    def _numbers_in(self, key: str) -> tuple[Mask, Ints]:
        """Return the nodes on which a label is a whole number, and those numbers."""
        column = self.label(key)
        numbers = [None, *map(integer_in, column.values)]
        is_number = np.array([each is not None for each in numbers], np.bool_)
        values = np.array([each or 0 for each in numbers], np.int64)
        return is_number[column.codes], values[column.codes]


_CACHED_PROPERTIES = [
    name for name, member in vars(NodeIndex).items() if isinstance(member, cached_property)
]

_is_managed = attrgetter("managed")
_is_in_flight = attrgetter("is_in_flight")
_is_in_service = attrgetter("is_in_service")
_autoscaler = attrgetter("autoscaler")
_hardware = attrgetter("hardware")
_taints = attrgetter("taints")


def _is_in_pool(node: Node) -> bool:
    return node.group is not None


def _is_or_may_be_in_pool(node: Node) -> bool:
    return node.group is not None or node.is_barred


def _gpu_memory(node: Node) -> int:
    return node.hardware.memory or 0


def _can_be_repartitioned(node: Node) -> bool:
    # With no GPU on offer the device plugin is away, and no layout could be confirmed.
    is_sound = node.is_ready and node.cards > 0 and not node.faults
    return is_sound and node.may_be_repartitioned and not node.is_in_flight


def _partitioned_gpu(node: Node) -> int:
    return CARD * (node.cards - node.offered.get(GPU, 0)) if node.may_be_repartitioned else 0
