"""Whose names the caller of a page may see. Other namespaces appear only by their queue."""

import hmac
import re
import secrets
from dataclasses import dataclass

from aiohttp import web

from gpuyard.model.queues import own_queue

HIDDEN = "(hidden)"
"""What stands for a name that the viewer may not see."""

_OWN_QUEUE = own_queue("")
# NAMESPACE/NAME, but not a label's key, a path, a ratio, or a rate such as requests/s.
_NAME = re.compile(
    r"(?<![\w./-])(?!\d+/\d+\b|(?:requests|tokens)/s\b)([a-z0-9][a-z0-9-]*)/([a-z0-9](?:[\w./-]*\w)?)"
)
# A gang's name is any text, so only the words around it tell where it ends.
_PREEMPTOR = re.compile(r"(?<=goes to )([a-z0-9-]+)/(.+)(?= of queue )", re.DOTALL)
# Without a secret, a guess at a hidden name could be checked.
_SECRET = secrets.token_bytes(16)


@dataclass(frozen=True)
class Viewer:
    """What one caller may see. Viewers that are equal may share a cached answer."""

    namespaces: frozenset[str] | None = None
    """The namespaces whose pods it may list, or None for all."""

    @property
    def sees_all(self) -> bool:
        return self.namespaces is None

    def sees(self, namespace: str) -> bool:
        return self.namespaces is None or namespace in self.namespaces

    def queue(self, name: str) -> str:
        """Return a queue's name, or an alias if it is named after a namespace that is hidden."""
        if not name.startswith(_OWN_QUEUE) or self.sees(name.removeprefix(_OWN_QUEUE)):
            return name
        return own_queue(f"(hidden {hmac.digest(_SECRET, name.encode(), 'sha256').hex()[:6]})")

    def text(self, message: str) -> str:
        """Return a message without any NAMESPACE/NAME that is not known to be the viewer's."""
        if self.sees_all:
            return message
        if not self.preemptor_in(message):
            message = _PREEMPTOR.sub(HIDDEN, message)
        return _NAME.sub(self._shown, message)

    def preemptor_in(self, message: str) -> tuple[str, str] | None:
        """Return the namespace and name of an eviction's preemptor, if the viewer may see it."""
        found = _PREEMPTOR.search(message)
        return (found[1], found[2]) if found and self.sees(found[1]) else None

    def _shown(self, name: re.Match[str]) -> str:
        if name[0].startswith(_OWN_QUEUE):
            return self.queue(name[0])
        return name[0] if self.sees(name[1]) else HIDDEN


SEES_ALL = Viewer()
VIEWER = web.RequestKey("viewer", Viewer)
"""The key under which each request holds its `Viewer`."""
