"""Columns by name, of which a part can be taken without copying those that nobody reads."""

from typing import Any

from numpy.typing import NDArray

from gpuyard.model.arrays import Mask, Rows


class Table(dict[str, NDArray[Any]]):
    """A whole table, or a selection of its entries whose columns are copied when first read."""

    def __init__(self, slots: Rows, whole: "Table | None" = None) -> None:
        self.slots = slots
        """Where each of its entries stands in the whole table."""
        self._whole = whole

    def __missing__(self, name: str) -> NDArray[Any]:
        if self._whole is None:
            raise KeyError(name)
        column = self[name] = self._whole[name].take(self.slots)
        return column

    def at(self, entries: Rows) -> "Table":
        if self._whole is None:
            return Table(entries, self)
        return Table(self.slots.take(entries), self._whole)

    def without(self, slot: int) -> "Table":
        """Return a selection less one entry. The columns that it has copied are not copied anew."""
        stays = (self.slots != slot).nonzero()[0]
        rest = Table(self.slots[stays], self._whole)
        for name, column in self.items():
            rest[name] = column[stays]
        return rest

    def where(self, mask: Mask) -> "Table":
        return Table(self.slots_where(mask), self if self._whole is None else self._whole)

    def slots_where(self, mask: Mask) -> Rows:
        """Return where the entries that a mask selects stand in the whole table."""
        entries = mask.nonzero()[0]
        return entries if self._whole is None else self.slots[entries]
