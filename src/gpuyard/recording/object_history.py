"""The specs that queues, reservations, budgets and namespaces have had."""

from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

T = TypeVar("T")


class ObjectHistory(Generic[T]):
    """Keeps each spec of the objects of one kind, with the Unix time from which it held."""

    def __init__(self) -> None:
        self.forms: dict[str, list[tuple[float, T | None]]] = {}
        """None is for an object that does not exist. The first form holds from time 0."""
        self._present: Mapping[str, T] | None = None

    def note(self, specs: Mapping[str, T], now: float) -> None:
        """Record all the objects that there are now."""
        before, self._present = self._present, dict(specs)
        if before is None:
            self.forms = {name: [(0.0, spec)] for name, spec in specs.items()}
        elif before != specs:
            for name in sorted(before.keys() | specs.keys()):
                if before.get(name) != specs.get(name):
                    self.forms.setdefault(name, [(0.0, None)]).append((now, specs.get(name)))

    @property
    def latest(self) -> dict[str, T]:
        """Return each object's last spec, also of those that were deleted."""
        return {name: spec for _, name, spec in self if spec is not None}

    def __iter__(self) -> Iterator[tuple[float, str, T | None]]:
        return ((at, name, spec) for name, forms in self.forms.items() for at, spec in forms)
