"""Keeping queues apart on cards where one pod can take, and so crash, another's GPU memory."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from gpuyard.engine.arrays import Ints, Mask
from gpuyard.engine.placing.directory import Check
from gpuyard.engine.placing.fleet import Fleet
from gpuyard.engine.sharing.queues import QueueTree
from gpuyard.model.gpus import Hardware
from gpuyard.model.pods import Pod
from gpuyard.model.resources import GPU, Kind, Request

_TIME_SLICES = 0
"""The column for a node's time-slices, whose card the kubelet picks. Fractions' cards follow it."""


class CardSharers:
    """Counts each queue's pods on each card that has no memory isolation."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._counts: dict[str, Ints] = {}
        self._places: dict[str, tuple[str, int, int]] = {}
        """By uid: the pod's queue, row and column."""

    def record(self, pod: Pod, row: int, sign: int) -> None:
        """Count a pod in (1) or out (-1)."""
        if sign > 0 and (column := self._column_of(pod, row)) is not None:
            self._places[pod.uid] = pod.account, row, column
            self._of(pod.account)[row, column] += 1
        elif sign < 0 and (place := self._places.pop(pod.uid, None)):
            queue, row, column = place
            self._counts[queue][row, column] -= 1
            if not (self._counts[queue][row, column] or self._counts[queue].any()):
                del self._counts[queue]

    def checks(self, pod: Pod, tree: QueueTree) -> Iterator[Check]:
        """Yield the test that rules out nodes whose only room is on another queue's card."""
        if (closed := self._closed_to(pod, tree)) is None:
            return
        fleet, request = self._fleet, pod.shape.request
        passing = np.ones(len(fleet), np.bool_)
        for nodes, form in fleet.directory.forms(request):
            is_taken = fleet.takes_form(request, form) if request.gpu_memory else nodes
            if form.fraction:
                roomy = fleet.remainders(slice(None)) >= form.fraction
                has_other_room = (roomy & ~closed[:, 1:]).any(axis=1) | (fleet.free[GPU] > 0)
                passing &= ~(nodes & is_taken & roomy.any(axis=1)) | has_other_room
            else:
                time_sliced = fleet.directory.hardware.where(partial(_is_time_sliced, form))
                passing &= ~(nodes & is_taken & time_sliced & closed[:, _TIME_SLICES])
        yield "whose shared cards are another queue's, without shareCardsWith on both", passing

    def open_card(self, pod: Pod, row: int, best: int, fraction: int, tree: QueueTree) -> int:
        """Return `best` if the pod may join that card, else the fullest that it may, or a new."""
        closed = self._closed_to(pod, tree)
        if closed is None or not closed[row, 1:][best : best + 1].any():
            return best
        remainders, loads = self._fleet.remainders(row), self._fleet.shared[row]
        if len(cards := np.flatnonzero((remainders >= fraction) & ~closed[row, 1:])):
            return int(cards[remainders[cards].argmin()])
        return next((card for card, load in enumerate(loads.tolist()) if not load), len(loads))

    def is_mixed(self, seated: Pod, tree: QueueTree) -> bool:
        """Whether a placed pod is on a card with a queue that it may not share one with."""
        place, closed = self._places.get(seated.uid), self._closed_to(seated, tree)
        return place is not None and closed is not None and bool(closed[place[1:]])

    def _closed_to(self, pod: Pod, tree: QueueTree) -> Mask | None:
        request = pod.shape.request
        if not (self._counts and tree and (request.fraction or request.varies)):
            return None
        others = [it for it in self._counts if not tree.may_share_cards(pod.account, it)]
        return np.any([self._of(queue) for queue in others], axis=0) if others else None

    def _column_of(self, pod: Pod, row: int) -> int | None:
        request, node = pod.request, self._fleet.nodes[row]
        if request.fraction and pod.seat and pod.seat.card is not None:
            return 1 + pod.seat.card
        is_time_sliced = request.sliced and node and _is_time_sliced(request, node.hardware)
        return _TIME_SLICES if is_time_sliced else None

    def _of(self, queue: str) -> Ints:
        rows, cards = self._fleet.shared.shape
        counts = self._counts.get(queue, np.zeros((0, 0), np.int64))
        if counts.shape != (rows, 1 + cards):
            more = (0, rows - counts.shape[0]), (0, 1 + cards - counts.shape[1])
            counts = self._counts[queue] = np.pad(counts, more)
        return counts


def _is_time_sliced(form: Request, hardware: Hardware | None) -> bool:
    """MPS gives each client a fixed part of the memory, so it counts as isolated here."""
    slices = (hardware.slice(resource) for resource, _ in form.slices if hardware)
    return any(each and each.kind is Kind.SHARED and not each.is_mps for each in slices)
