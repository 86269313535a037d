"""The objects of the in-memory API server, the log of their changes, and watches of that log."""

import re
import time
from bisect import bisect_right
from collections import deque
from typing import NamedTuple

import msgspec


class Change(NamedTuple):
    """One write. An object is never changed in place, so both of these stay as they are."""

    version: int
    at: float
    old: dict | None
    new: dict | None


class Kind:
    """The objects of one resource by namespace and name, and its changes since a compaction."""

    def __init__(self, api_version, name, is_namespaced=True, has_status=False):
        self.api_version, self.name = api_version, name
        self.is_namespaced, self.has_status = is_namespaced, has_status
        self.root = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
        self.plural = re.sub(r"y$", "ie", re.sub(r"s$", "se", name.lower())) + "s"
        self.objects, self.log, self.watches = {}, [], []

    def __iter__(self):
        return iter(list(self.objects.values()))


def key_of(stored):
    return stored["metadata"].get("namespace", ""), stored["metadata"]["name"]


def selecting(namespace, params):
    """Return a test of an object against a namespace, a label selector and a field selector."""
    terms = [(("metadata", "namespace"), "=", namespace)] if namespace else []
    for selector in "labelSelector", "fieldSelector":
        for term in filter(None, params.get(selector, "").split(",")):
            key, sign, value = re.fullmatch(r"([\w./-]+)(!=|=|)([\w./-]*)", term).groups()
            keys = ("metadata", "labels", key) if selector == "labelSelector" else key.split(".")
            terms.append((keys, sign, value))

    def matches(stored):
        for keys, sign, value in terms:
            found = stored
            for key in keys:
                found = found.get(key) if found else None
            if not (((found or "") == value) == (sign == "=") if sign else found is not None):
                return False
        return True

    return matches


class Watch:
    """The events that one watch has yet to deliver, each with its change."""

    def __init__(self, kind, matches):
        self.kind, self._matches, self.pending = kind, matches, deque()
        self.has_expired = False
        self.wake = lambda: None

    def take(self, change):
        was, is_now = (bool(it and self._matches(it)) for it in (change.old, change.new))
        if is_now:
            event = {"type": "MODIFIED" if was else "ADDED", "object": change.new}
        elif was:
            about = change.old["metadata"] | {"resourceVersion": str(change.version)}
            event = {"type": "DELETED", "object": change.old | {"metadata": about}}
        else:
            return
        self.pending.append((change, msgspec.json.encode(event)))
        self.wake()

    def close(self):
        if self in self.kind.watches:
            self.kind.watches.remove(self)


class Store:
    """What etcd and the watch cache are to the real server."""

    def __init__(self):
        self.version, self._compacted = 1, 0
        self.kinds, self.observers = {}, []
        """The kinds by their plural, and what is called with each kind and change."""

    def __getitem__(self, plural):
        return self.kinds[plural]

    def commit(self, kind, old, new):
        """Store an object, or with None remove it. Return it with its new version."""
        self.version += 1
        if new:
            new = new | {"metadata": new["metadata"] | {"resourceVersion": str(self.version)}}
            kind.objects[key_of(new)] = new
        else:
            del kind.objects[key_of(old)]
        kind.log.append(change := Change(self.version, time.time(), old, new))
        for watch in kind.watches:
            watch.take(change)
        for observe in self.observers:
            observe(kind, change)
        return new

    def watch(self, kind, matches, since):
        watch = Watch(kind, matches)
        watch.has_expired = since < self._compacted
        for change in kind.log[bisect_right(kind.log, since, key=lambda it: it.version) :]:
            watch.take(change)
        kind.watches.append(watch)
        return watch

    def compact(self):
        """Forget the changes so far, so that a watch from an earlier version gets 410."""
        self._compacted = self.version
        for kind in self.kinds.values():
            kind.log.clear()
