"""Label selectors, with the meaning that Kubernetes gives them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from functools import cached_property

from msgspec import Struct

Labels = Mapping[str, str]

HOSTNAME = "kubernetes.io/hostname"
NODE_NAME = "node name"
"""The key under which a selector sees a node's name. No label key can hold a space."""

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
# Past so many parts, a selector is worth indexing, and is shortened in messages.
_FEW = 12


def integer_in(text: str | None) -> int | None:
    """Return the number that `Gt` and `Lt` see in a value, if it is one."""
    return int(text) if text is not None and _INTEGER.fullmatch(text) else None


class Operator(StrEnum):
    """The operator of a selector's requirement."""

    IN = "In"
    NOT_IN = "NotIn"
    EXISTS = "Exists"
    DOES_NOT_EXIST = "DoesNotExist"
    GREATER = "Gt"
    LESS = "Lt"


class Requirement(Struct, frozen=True, cache_hash=True, dict=True):
    """One condition on a label, as in `matchExpressions`."""

    key: str
    operator: Operator
    values: tuple[str, ...] = ()

    @cached_property
    def value_set(self) -> frozenset[str]:
        return frozenset(self.values)

    @property
    def bound(self) -> int | None:
        """Return the number that `Gt` or `Lt` compares with. Without one they accept nothing."""
        return integer_in(self.values[0]) if len(self.values) == 1 else None

    def accepts(self, value: str | None) -> bool:
        """Return whether a label's value, or None for its absence, meets the requirement."""
        match self.operator:
            case Operator.IN:
                return value in self.value_set
            case Operator.NOT_IN:
                return value not in self.value_set
            case Operator.EXISTS:
                return value is not None
            case Operator.DOES_NOT_EXIST:
                return value is None
        number, bound = integer_in(value), self.bound
        if number is None or bound is None:
            return False
        return number > bound if self.operator is Operator.GREATER else number < bound

    def __str__(self) -> str:
        match self.operator, self.values:
            case Operator.IN, [value]:
                return f"{self.key}={value}"
            case Operator.EXISTS, _:
                return self.key
            case Operator.DOES_NOT_EXIST, _:
                return f"!{self.key}"
        return f"{self.key} {self.operator.lower()} ({_joined(self.values, ', ')})"


class Selector(Struct, frozen=True, cache_hash=True, dict=True):
    """Requirements that must all hold. With none, it matches everything."""

    requirements: tuple[Requirement, ...] = ()

    @classmethod
    def of(cls, labels: Labels) -> "Selector":
        return cls(tuple(Requirement(key, Operator.IN, (labels[key],)) for key in sorted(labels)))

    @cached_property
    def first_listing(self) -> Requirement | None:
        """Return its first `In` requirement, by whose values matches can be looked up."""
        return next(
            (it for it in self.requirements if it.operator is Operator.IN and it.values), None
        )

    def matches(self, labels: Labels) -> bool:
        """Return whether labels meet it. A long selector costs no more than the labels do."""
        if len(self.requirements) <= _FEW:
            for each in self.requirements:  # noqa: SIM110 - A generator would double the cost.
                if not each.accepts(labels.get(each.key)):
                    return False
            return True
        by_key = self._by_key
        return self._needed_keys <= labels.keys() and all(
            each.accepts(labels[key]) for key in labels if key in by_key for each in by_key[key]
        )

    @cached_property
    def _needed_keys(self) -> frozenset[str]:
        return frozenset(each.key for each in self.requirements if not each.accepts(None))

    @cached_property
    def _by_key(self) -> dict[str, list[Requirement]]:
        by_key = defaultdict(list)
        for each in self.requirements:
            by_key[each.key].append(each)
        return {key: _merged(key, some) for key, some in by_key.items()}

    @cached_property
    def _text(self) -> str:
        return _joined(self.requirements, ", ")

    def __str__(self) -> str:
        return self._text


class AnyOf(Struct, frozen=True, cache_hash=True):
    """Selectors of which one must match. With none, it matches nothing."""

    selectors: tuple[Selector, ...] = ()

    @classmethod
    def labelled(cls, key: str, *values: str) -> "AnyOf":
        return cls((Selector((Requirement(key, Operator.IN, values),)),))

    @property
    def names_nodes(self) -> bool:
        """Return whether it lists the nodes that match, so that no new node could."""
        return all(
            any(
                each.key in (NODE_NAME, HOSTNAME) and each.operator is Operator.IN
                for each in selector.requirements
            )
            for selector in self.selectors
        )

    def __str__(self) -> str:
        return _joined(self.selectors, " or ") or "an empty node affinity"


def _merged(key: str, requirements: Iterable[Requirement]) -> list[Requirement]:
    """Return requirements that mean the same of one key, with at most one `In` and one `NotIn`."""
    distinct, lists = dict.fromkeys(requirements), (Operator.IN, Operator.NOT_IN)
    merged = [each for each in distinct if each.operator not in lists]
    allowed, barred = ([it.value_set for it in distinct if it.operator is op] for op in lists)
    if allowed:
        merged.append(Requirement(key, Operator.IN, tuple(frozenset.intersection(*allowed))))
    if barred:
        merged.append(Requirement(key, Operator.NOT_IN, tuple(frozenset().union(*barred))))
    return merged


def _joined(parts: Sequence[object], separator: str) -> str:
    more = [f"{len(parts) - _FEW:,} more"] if len(parts) > _FEW else []
    return separator.join([*map(str, parts[:_FEW]), *more])
