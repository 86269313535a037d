"""Label selectors, with the meaning that Kubernetes gives them."""

import re
from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

Labels = Mapping[str, str]

HOSTNAME = "kubernetes.io/hostname"
NODE_NAME = "node name"
"""The key under which a selector sees a node's name. No label key can hold a space."""

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")


class Operator(StrEnum):
    IN = "In"
    NOT_IN = "NotIn"
    EXISTS = "Exists"
    DOES_NOT_EXIST = "DoesNotExist"
    GREATER = "Gt"
    LESS = "Lt"


class Requirement(Struct, frozen=True, cache_hash=True):
    key: str
    operator: Operator
    values: tuple[str, ...] = ()

    def accepts(self, value: str | None) -> bool:
        """Whether a label's value, or None for its absence, meets the requirement."""
        match self.operator:
            case Operator.IN:
                return value in self.values
            case Operator.NOT_IN:
                return value not in self.values
            case Operator.EXISTS:
                return value is not None
            case Operator.DOES_NOT_EXIST:
                return value is None
        bound = self.values[0] if len(self.values) == 1 else ""
        if value is None or not (_INTEGER.fullmatch(value) and _INTEGER.fullmatch(bound)):
            return False
        if self.operator is Operator.GREATER:
            return int(value) > int(bound)
        return int(value) < int(bound)

    def __str__(self) -> str:
        match self.operator, self.values:
            case Operator.IN, [value]:
                return f"{self.key}={value}"
            case Operator.EXISTS, _:
                return self.key
            case Operator.DOES_NOT_EXIST, _:
                return f"!{self.key}"
        return f"{self.key} {self.operator.lower()} ({', '.join(self.values)})"


class Selector(Struct, frozen=True, cache_hash=True):
    """Requirements that must all hold. With none, it matches everything."""

    requirements: tuple[Requirement, ...] = ()

    @classmethod
    def of(cls, labels: Labels) -> "Selector":
        return cls(tuple(Requirement(key, Operator.IN, (labels[key],)) for key in sorted(labels)))

    @property
    def first_listing(self) -> Requirement | None:
        """One that lists the values that will do, by which matches can be looked up."""
        return next(
            (it for it in self.requirements if it.operator is Operator.IN and it.values), None
        )

    def matches(self, labels: Labels) -> bool:
        return all(each.accepts(labels.get(each.key)) for each in self.requirements)

    def __str__(self) -> str:
        return ", ".join(map(str, self.requirements))


class AnyOf(Struct, frozen=True, cache_hash=True):
    """Selectors of which one must match. With none, it matches nothing."""

    selectors: tuple[Selector, ...] = ()

    @classmethod
    def labelled(cls, key: str, *values: str) -> "AnyOf":
        return cls((Selector((Requirement(key, Operator.IN, values),)),))

    @property
    def names_nodes(self) -> bool:
        """Whether it lists the nodes that match, so that no new node could."""
        return all(
            any(
                each.key in (NODE_NAME, HOSTNAME) and each.operator is Operator.IN
                for each in selector.requirements
            )
            for selector in self.selectors
        )

    def __str__(self) -> str:
        return " or ".join(map(str, self.selectors)) or "an empty node affinity"
