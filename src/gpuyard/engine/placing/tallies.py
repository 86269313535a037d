"""Counts by node, each about some group of pods, and a quick way from a pod to its groups."""

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from gpuyard.engine.arrays import ByRow, tally
from gpuyard.model.rules import Peers
from gpuyard.model.selectors import Labels

Key = TypeVar("Key", bound=Hashable)
Label = tuple[str, str]


class Tallies(Generic[Key]):
    """Each is filed under the labels of which its pods must have one, or else under None."""

    def __init__(self) -> None:
        self._by_label: dict[Label | None, dict[Key, ByRow]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_label)

    def about(self, labels: Labels) -> Iterator[tuple[Key, ByRow]]:
        """All whose group could include a pod with these labels, and perhaps more."""
        for label in None, *labels.items():
            if filed := self._by_label.get(label):
                yield from filed.items()

    def add(self, key: Key, peers: Peers, row: int, change: int) -> None:
        labels = _labels_of(peers)
        if (counts := self._by_label.get(labels[0], {}).get(key)) is None:
            self.put(key, peers, counts := {})
        tally(counts, row, change)
        if not counts:
            self.remove(key, peers)

    def put(self, key: Key, peers: Peers, counts: ByRow) -> None:
        for label in _labels_of(peers):
            self._by_label.setdefault(label, {})[key] = counts

    def remove(self, key: Key, peers: Peers) -> None:
        for label in _labels_of(peers):
            del self._by_label[label][key]
            if not self._by_label[label]:
                del self._by_label[label]


def _labels_of(peers: Peers) -> list[Label | None]:
    listed = peers.selector.first_listing
    return [(listed.key, value) for value in dict.fromkeys(listed.values)] if listed else [None]
