"""Which of the nodes that fit leaves the cluster most useful to later pods."""

import numpy as np

from gpuyard.engine.arrays import Floats, Rows
from gpuyard.engine.fleet import Fleet
from gpuyard.model.pods import Shape
from gpuyard.model.resources import CARD, GPU


class Packer:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._seen = 0

    def observe(self, shape: Shape) -> None:
        """Learn from a pod, once, when it is first seen."""
        self._seen += 1

    def costs(self, shape: Shape, rows: Rows) -> Floats:
        """The cost of placing a pod on each of these nodes, all of which have room for it."""
        return self._fleet.free[GPU][rows].astype(np.float64)

    def card(self, shape: Shape, row: int) -> int:
        """The card that a fraction should take on a node that has room for it."""
        remainders = self._fleet.remainders(row)
        roomy = np.where(remainders >= shape.request.fraction, remainders, CARD)
        return int(roomy.argmin()) if roomy.min() < CARD else self._fleet.unshared_card(row)
