"""Keeping work off the machines that are leaving a group which the engine no longer has."""

import asyncio
import time
from collections.abc import Collection

from cachetools import TTLCache

from gpuyard.kube.informers.informers import Informers

# Twice the longest pause between two looks at a group. It outlasts a watch of nodes that lags,
# and a provider that fails blocks no node for longer.
_REMEMBERED_FOR = 60.0
_MOST = 100_000


class LeavingNodes:
    """Has the nodes of such machines count as cordoned.

    A machine whose order is called off can still join. Its node's name is not known beforehand, so
    every new node counts as cordoned until the next look at the group.
    """

    def __init__(self, informers: Informers) -> None:
        self._informers = informers
        self._leaving = TTLCache[str, None](_MOST, _REMEMBERED_FOR, time.monotonic)
        self._known = TTLCache[str, Collection[str]](_MOST, _REMEMBERED_FOR, time.monotonic)
        """All nodes that there were, for each group with a leaving machine that may yet join."""
        self._cordoned: set[str] = set()
        informers.nodes.counts_as_cordoned = self._counts_as_cordoned

    def note(self, group: str, leaving: Collection[str], known: Collection[str] | None) -> None:
        """Take in a look at a group. `leaving` has the names or provider ids of nodes."""
        self._leaving.update(dict.fromkeys(leaving))
        if known is None:
            self._known.pop(group, None)
        else:
            self._known[group] = known
        self._cordoned.update(filter(None, map(self._informers.nodes.name_of, leaving)))
        self._review()
        asyncio.get_running_loop().call_later(_REMEMBERED_FOR + 1, self._review)

    def _counts_as_cordoned(self, node: str) -> bool:
        if not (self._leaving or self._known):
            return False
        is_leaving = node in map(self._informers.nodes.name_of, self._leaving)
        if is_leaving or any(node not in known for known in self._known.values()):
            self._cordoned.add(node)
        return node in self._cordoned

    def _review(self) -> None:
        nodes, self._cordoned = self._cordoned, set()
        for name in sorted(nodes):
            self._informers.nodes.read_again(name)
            self._informers.notify_listeners()
