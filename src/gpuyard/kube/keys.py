"""The `gpuyard.io/` keys that a pod or its owners state."""

import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

from gpuyard.kube.objects import Fields, Metadata
from gpuyard.limits import MOST_PODS_A_GANG
from gpuyard.model.gpus import Version
from gpuyard.model.mig import MIB, PROFILE
from gpuyard.model.resources import Kind
from gpuyard.model.units import parse_duration, parse_quantity

PREFIX = "gpuyard.io/"

T = TypeVar("T")

_LABEL_KEY = re.compile(r"([a-z0-9.-]{1,253}/)?[A-Za-z0-9][\w.-]{0,62}", re.ASCII)
_VERSION = re.compile(r"(\d{1,3})(?:\.(\d{1,3})(?:\.\d{1,4})?)?", re.ASCII)


class Source(NamedTuple):
    kind: str
    metadata: Metadata
    body: Fields | None = None
    """What we read of an owner besides its metadata."""
    problem: str = ""
    """Why we know no more of an owner, as in `may not be read`."""


class Keys:
    """The first source to state a key wins. A value that cannot be read is added to `faults`."""

    def __init__(self, sources: Sequence[Source], faults: list[str]) -> None:
        self._faults = faults
        self._stated: dict[str, tuple[str, Source]] = {}
        self._spellings: dict[str, str] = {}
        for source in sources:
            for pairs in source.metadata.annotations, source.metadata.labels:
                for key, value in pairs.items():
                    if key.startswith(PREFIX):
                        self._stated.setdefault(key.removeprefix(PREFIX), (value.strip(), source))

    def add_defaults(self, queue: str | None, defaults: Mapping[str, str]) -> None:
        for key, value in defaults.items():
            self._stated.setdefault(key, (value, Source("GpuQueue", Metadata(name=queue or ""))))

    def adopt(self, key: str, value: str, source: Source, spelling: str) -> None:
        """Take another scheduler's word for a key that nobody has stated in ours."""
        if key not in self._stated:
            self._stated[key], self._spellings[key] = (value.strip(), source), spelling

    def __contains__(self, key: str) -> bool:
        return key in self._stated

    def source(self, key: str) -> Source:
        return self._stated[key][1]

    def get(self, key: str, parse: Callable[[str], T]) -> T | None:
        if key not in self._stated:
            return None
        try:
            return parse(self._stated[key][0])
        except ValueError as error:
            self.fault(key, str(error))
            return None

    def drop(self, *keys: str) -> None:
        for key in keys:
            self._stated.pop(key, None)
            self._spellings.pop(key, None)

    def refuse(self, problem: str) -> None:
        self._faults.append(problem)

    def fault(self, key: str, problem: str) -> None:
        self._faults.append(f"{self.spelling(key)}: {problem}")

    def spelling(self, key: str) -> str:
        """The key as it was written, and where."""
        kind, metadata, *_ = self.source(key)
        where = "" if kind == "Pod" else f" on {kind} {metadata.name}"
        return self._spellings.get(key, PREFIX + key) + where


def a_name(text: str) -> str:
    if not 0 < len(text) <= 253:
        raise ValueError("it must be a name of 1 to 253 characters")
    return text


def a_count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text)):
        raise ValueError(f"{text[:40]!r} is not a whole number above 0")
    return int(text)


def a_gang_size(text: str) -> int:
    if (size := a_count(text)) > MOST_PODS_A_GANG:
        raise ValueError(
            f"{size:,} is more than the {MOST_PODS_A_GANG:,} pods that a gang may have"
        )
    return size


def a_fraction(text: str) -> Fraction:
    is_decimal = text.isascii() and text.replace(".", "", 1).isdigit() and len(text) < 20
    if not (is_decimal and 0 < Fraction(text) < 1):
        raise ValueError(f"{text[:40]!r} is not a number between 0 and 1")
    return Fraction(text)


def a_truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(f"{text[:40]!r} is neither true nor false")
    return text.lower() == "true"


def a_duration(text: str) -> float:
    if (seconds := parse_duration(text[:80])) < 1:
        raise ValueError(f"{text!r} is less than a second")
    return seconds


def a_label_key(text: str) -> str:
    if not _LABEL_KEY.fullmatch(text):
        raise ValueError(f"{text[:80]!r} is not the key of a node label")
    return text


def a_version(text: str) -> Version:
    """A patch level is passed over, since no label has one."""
    if not (match := _VERSION.fullmatch(text)):
        raise ValueError(f"{text[:40]!r} is not a version such as 12.4")
    return int(match[1]), int(match[2] or 0)


def an_amount_of_memory(text: str) -> int:
    if (amount := parse_quantity(text[:80])) < MIB:
        raise ValueError(f"{text!r} is less than 1Mi. It needs a unit, as in 10Gi")
    return amount


def some_kinds(text: str) -> tuple[Kind, ...]:
    words = set(_listed(text))
    if words == {"any"}:
        return tuple(Kind)
    if not words <= set(Kind):
        raise ValueError(f"{text[:40]!r} is not whole, isolated, shared or any")
    return tuple(kind for kind in Kind if kind in words)


def some_profiles(text: str) -> tuple[str, ...]:
    profiles = _listed(text.replace("+", "."))
    if not all(map(PROFILE.fullmatch, profiles)):
        raise ValueError(f"{text[:40]!r} is not a MIG profile such as 1g.10gb")
    return tuple(sorted(set(profiles)))


def _listed(text: str) -> list[str]:
    return [each.strip() for each in re.split("[,|]", text.lower())]


KNOWN_KEYS: dict[str, Callable[[str], object]] = {
    "gang": a_name,
    "gang-size": a_gang_size,
    "queue": a_name,
    "preemptible": a_truth,
    "serving": a_truth,
    "expected-runtime": a_duration,
    "checkpoint-interval": a_duration,
    "gpu-fraction": a_fraction,
    "gpu-memory": an_amount_of_memory,
    "gpu-kind": some_kinds,
    "mig-profile": some_profiles,
    "mixed-gpu-models": a_truth,
    "topology-required": a_label_key,
    "topology-preferred": a_label_key,
    "min-cuda": a_version,
    "min-compute-capability": a_version,
    "min-gpu-memory": an_amount_of_memory,
}
