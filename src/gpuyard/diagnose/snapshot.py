"""All that could be read of a cluster, live or from files."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import msgspec

from gpuyard.diagnose.kinds import Kind
from gpuyard.diagnose.normalize import normalized
from gpuyard.kube.api.job_rows import JobRow
from gpuyard.kube.api.objects import Object
from gpuyard.signals.series import Sample

T = TypeVar("T", bound=Object)

Json = bytes | msgspec.Raw

# Enough for the tracebacks that launchers print after the one that matters.
LAST_LINES = 300
# A log that is truncated under its writer opens with many zeros.
_UNPRINTED = re.compile(r"\x1b\[[\d;]*m|\x00+")


class Log(NamedTuple):
    """The text of one container's log."""

    text: str
    container: str | None = None
    """None where a saved log does not say."""

    @classmethod
    def of(cls, text: str, container: str | None = None) -> Self:
        """Return the log without colours, zeros, or the hard spaces of a copy from a web page."""
        return cls(_UNPRINTED.sub("", text).replace("\xa0", " "), container)


@dataclass
class Snapshot:
    """A cluster's objects, logs and metrics. Objects stay JSON until they are asked for."""

    now: float
    logs: dict[str, list[Log]] = field(default_factory=lambda: defaultdict(list))
    """The logs of each pod, by its key."""
    samples: list[Sample] = field(default_factory=list)
    sampled_over: str = "one sample"
    unread: list[str] = field(default_factory=list)
    """What is missing and why, each as a phrase."""
    has_all_pods: bool = True
    may_administer: bool = True
    """False if the reader is known to be unable to change nodes or queues."""
    jobs: list[JobRow] = field(default_factory=list)
    """The controller's list, which is asked for only if the nodes or some pods were not read."""
    _stored: dict[Kind, list[Json]] = field(default_factory=dict)
    _decoded: dict[tuple[Kind, type], dict[str, Any]] = field(default_factory=dict)

    def add(self, kind: Kind, objects: Iterable[Json]) -> None:
        self._stored.setdefault(kind, []).extend(objects)

    def has(self, kind: Kind) -> bool:
        """Return whether the kind was read, so that a missing object does not exist."""
        return kind in self._stored

    @property
    def kinds(self) -> list[Kind]:
        return list(self._stored)

    def all(self, kind: Kind, read_as: type[T]) -> dict[str, T]:
        """Return the objects of a kind by their key. Of two with one key, the later wins."""
        if (kind, read_as) not in self._decoded:
            found = self._decoded[kind, read_as] = {}
            decode = msgspec.json.Decoder(read_as).decode
            for stored in self._stored.get(kind, ()):
                try:
                    each: T | None = decode(stored)
                except msgspec.DecodeError:
                    each = self._leniently(kind, stored, read_as)
                if each:
                    found[each.metadata.key] = each
        return self._decoded[kind, read_as]

    def _leniently(self, kind: Kind, stored: Json, read_as: type[T]) -> T | None:
        data = json.loads(bytes(stored))
        try:
            return msgspec.json.decode(json.dumps(normalized(data)), type=read_as, strict=False)
        except (msgspec.DecodeError, RecursionError) as error:
            named = f"{kind.name} {data['metadata']['name']},"
            if not any(each.startswith(named) for each in self.unread):
                self.unread.append(f"{named} which cannot be decoded: {error}")
            return None
