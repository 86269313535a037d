"""The placed pods by label, so that the cost of a selector does not depend on whom it matches."""

from collections.abc import Iterable

import numpy as np

from gpuyard.model.arrays import Ints, Mask
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.selectors import Operator, Requirement, Selector

Label = tuple[str, str | None]
"""A key with its value, or with None for any value."""

# No label's key can hold a space.
NAMESPACE, _PHASE = "pod namespace", "pod phase"

# A label that more pods than this have is kept as a mask, once it has been asked for.
_COMMON = 64


class LabelIndex:
    """Finds pods by label. Each pod has a slot, and a mask here has one entry for each slot."""

    def __init__(self) -> None:
        self._slots: dict[str, int] = {}
        self._pods: dict[int, Pod] = {}
        self._vacant: list[int] = []
        self._rows: Ints = np.zeros(0, np.int64)
        self._members: dict[Label, set[int]] = {}
        self._masks: dict[Label, Mask] = {}

    def add(self, pod: Pod, row: int) -> None:
        if not self._vacant:
            self._grow()
        slot = self._slots[pod.uid] = self._vacant.pop()
        self._pods[slot], self._rows[slot] = pod, row
        for label in _labels_of(pod):
            if (members := self._members.get(label)) is None:
                members = self._members[label] = set()
            members.add(slot)
            if label in self._masks:
                self._masks[label][slot] = True

    def remove(self, uid: str) -> None:
        self._vacant.append(slot := self._slots.pop(uid))
        for label in _labels_of(self._pods.pop(slot)):
            members = self._members[label]
            members.remove(slot)
            if not members:
                del self._members[label]
                self._masks.pop(label, None)
            elif label in self._masks:
                self._masks[label][slot] = False

    def in_phases(self, phases: Iterable[Phase]) -> Mask:
        return self.having(_PHASE, (phase.name for phase in phases))

    def having(self, key: str, values: Iterable[str | None]) -> Mask:
        """Return a new mask of the pods whose label `key` has one of these values."""
        mask, rare = np.zeros(len(self._rows), np.bool_), list[int]()
        for value in values:
            members = self._members.get(label := (key, value), ())
            if len(members) <= _COMMON:
                rare += members
                continue
            if label not in self._masks:
                self._masks[label] = np.zeros_like(mask)
                self._masks[label][list(members)] = True
            mask |= self._masks[label]
        if rare:
            mask[rare] = True
        return mask

    def meeting(self, requirement: Requirement) -> Mask:
        """Return a mask that means nothing at vacant slots. No pod selector compares numbers."""
        operator = requirement.operator
        is_about_key = operator in (Operator.EXISTS, Operator.DOES_NOT_EXIST)
        is_unused = (requirement.key, None) not in self._members
        values = [None] if is_about_key or is_unused else requirement.value_set
        mask = self.having(requirement.key, values)
        return ~mask if operator in (Operator.NOT_IN, Operator.DOES_NOT_EXIST) else mask

    def few_listed_by(self, selector: Selector) -> list[tuple[Pod, int]] | None:
        """Return the pods, with their rows, that a selector may match, or None unless few do."""
        if (listed := selector.first_listing) is None or len(listed.values) > _COMMON:
            return None
        found = [self._members.get((listed.key, value), ()) for value in listed.value_set]
        if sum(map(len, found)) > _COMMON:
            return None
        return [(self._pods[slot], self._rows.item(slot)) for slots in found for slot in slots]

    def by_node(self, pods: Mask, nodes: int) -> Ints:
        """Return how many of these pods each node has."""
        return np.bincount(self._rows[pods], minlength=nodes)

    def _grow(self) -> None:
        size, more = len(self._rows), 64 + len(self._rows) // 4
        self._vacant += reversed(range(size, size + more))
        self._rows = np.pad(self._rows, (0, more))
        self._masks = {label: np.pad(mask, (0, more)) for label, mask in self._masks.items()}


def _labels_of(pod: Pod) -> list[Label]:
    labels: list[Label] = [(NAMESPACE, pod.namespace), (_PHASE, pod.phase._name_)]
    for key, value in pod.labels.items():
        labels += (key, value), (key, None)
    return labels
