"""The nodes that were lately deleted, which a provider may name only afterwards."""

import math
import time

from cachetools import FIFOCache

from gpuyard.model.pools import Machine

_REMEMBERED = 10_000


class DeletedNodes:
    """Tells a machine whose node has been deleted from one whose node has yet to join.

    It is no proof that a provider names a node and we have none: that may be another cluster's.
    """

    def __init__(self) -> None:
        self._deleted = FIFOCache[str, tuple[str, float]](_REMEMBERED)
        """Each node's name and when it was found gone, by that name and by its provider id."""

    def add(self, name: str, provider_id: str | None = None) -> None:
        for key in filter(None, (name, provider_id)):
            self._deleted[key] = name, time.time()

    def name_for(self, machine: Machine) -> str | None:
        """Return the name of its deleted node. A newer machine has only taken the name over."""
        name, gone_at = self._deleted.get(machine.node or "", (None, math.inf))
        return name if (machine.created or 0.0) <= gone_at else None
