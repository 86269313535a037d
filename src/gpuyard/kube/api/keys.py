"""The `gpuyard.io/` keys: what each means, and how those of a pod and its owners are read."""

import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

from gpuyard.kube.api.objects import Fields, Metadata
from gpuyard.limits import MOST_PODS_A_GANG
from gpuyard.model.gpus import Version
from gpuyard.model.mig import MIB, PROFILE
from gpuyard.model.resources import GpuKind
from gpuyard.model.units import parse_duration, parse_quantity

PREFIX = "gpuyard.io/"
SHARE_KEYS = "gpu-fraction", "gpu-memory"
"""The keys by which a pod asks for a share of one card."""

T = TypeVar("T")

_MANY_KEYS = 100
_LABEL_KEY = re.compile(r"([a-z0-9.-]{1,253}/)?[A-Za-z0-9][\w.-]{0,62}", re.ASCII)
_VERSION = re.compile(r"(\d{1,3})(?:\.(\d{1,3})(?:\.\d{1,4})?)?", re.ASCII)


class Source(NamedTuple):
    """An object that may state keys for a pod: the pod, an owner, a PodGroup or a GpuQueue."""

    kind: str
    metadata: Metadata
    body: Fields | None = None
    """What we read of an owner besides its metadata."""
    problem: str = ""
    """Why we know no more of an owner, as in `may not be read`."""
    api_version: str = ""
    """It is known for owners only."""


class Keys:
    """The `gpuyard.io/` keys that apply to one pod, without their prefix.

    The first source to state a key wins. A value that cannot be parsed is added to `faults`.
    """

    def __init__(self, sources: Sequence[Source], faults: list[str]) -> None:
        self._faults = faults
        self._stated: dict[str, tuple[str, Source]] = {}
        self._spellings: dict[str, str] = {}
        for source in sources:
            for pairs in source.metadata.annotations, source.metadata.labels:
                # Every pod reads its owners' keys, so a large set is looked up and not scanned.
                for key in pairs if len(pairs) < _MANY_KEYS else _SOUGHT:
                    if key.startswith(PREFIX) and key in pairs:
                        stated = pairs[key].strip(), source
                        self._stated.setdefault(key.removeprefix(PREFIX), stated)

    def add_defaults(self, queue: str | None, defaults: Mapping[str, str]) -> None:
        """Add a queue's `podDefaults`, for the keys that no other source states."""
        for key, value in defaults.items():
            self._stated.setdefault(key, (value, Source("GpuQueue", Metadata(name=queue or ""))))

    def adopt(self, key: str, value: str, source: Source, spelling: str) -> None:
        """Set a key from another scheduler's key `spelling`, unless ours is stated."""
        if key not in self._stated:
            self._stated[key], self._spellings[key] = (value.strip(), source), spelling

    def __contains__(self, key: str) -> bool:
        return key in self._stated

    def source(self, key: str) -> Source:
        return self._stated[key][1]

    def get(self, key: str, parse: Callable[[str], T]) -> T | None:
        """Return a key's parsed value, or None if it is unset or invalid."""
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
        """Make the pod invalid, for a problem that lies with no single key."""
        self._faults.append(problem)

    def fault(self, key: str, problem: str) -> None:
        """Make the pod invalid, for a problem with this key."""
        self._faults.append(f"{self.spelling(key)}: {problem}")

    def spelling(self, key: str) -> str:
        """Return the key as it was written, and which object states it unless that is the pod."""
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
    """Parse `major.minor`. A patch level is ignored, since no node label has one."""
    if not (match := _VERSION.fullmatch(text)):
        raise ValueError(f"{text[:40]!r} is not a version such as 12.4")
    return int(match[1]), int(match[2] or 0)


def an_amount_of_memory(text: str) -> int:
    if (amount := parse_quantity(text[:80])) < MIB:
        raise ValueError(f"{text!r} is less than 1Mi. It needs a unit, as in 10Gi")
    return amount


def some_kinds(text: str) -> tuple[GpuKind, ...]:
    words = set(_listed(text))
    if words == {"any"}:
        return tuple(GpuKind)
    if not words <= set(GpuKind):
        raise ValueError(f"{text[:40]!r} is not whole, isolated, shared or any")
    return tuple(kind for kind in GpuKind if kind in words)


def some_profiles(text: str) -> tuple[str, ...]:
    profiles = _listed(text.replace("+", "."))
    if not all(map(PROFILE.fullmatch, profiles)):
        raise ValueError(f"{text[:40]!r} is not a MIG profile such as 1g.10gb")
    return tuple(sorted(set(profiles)))


def _listed(text: str) -> list[str]:
    return [each.strip() for each in re.split("[,|]", text.lower())]


class PodKey(NamedTuple):
    """A key that a pod's author may set: its parser, and its entry in the manual."""

    parse: Callable[[str], object]
    meaning: str


class OtherKey(NamedTuple):
    """The manual's entry for a key that an administrator or gpuyard sets."""

    place: str
    meaning: str


POD_KEYS = {
    "gang": PodKey(
        a_name,
        "A name. Pods of one namespace with the same name are one gang. It needs `gang-size`.",
    ),
    "gang-size": PodKey(
        a_gang_size,
        "How many pods must start together. Without `gang`, the gang is the pods of the owner "
        "that states the size, or else of the pod's own owner. A Deployment stays one gang "
        "through its updates. Each Job of a CronJob is a gang of its own.",
    ),
    "queue": PodKey(
        a_name, "One of the queues that list the pod's namespace. Default: the only one."
    ),
    "preemptible": PodKey(
        a_truth,
        'Unset, the pod can be preempted for a guarantee or a higher priority. `"true"` opts in '
        'to preemption for serving and fair sharing too. `"false"` protects it.',
    ),
    "serving": PodKey(
        a_truth,
        '`"true"` marks live inference. Replicas under an InferenceScaler are serving already.',
    ),
    "expected-runtime": PodKey(
        a_duration, "How long it should run, such as `2h`, for backfill and for estimates."
    ),
    "time-limit": PodKey(
        a_duration,
        "The most that it may run in all, such as `8h`, across preemptions. Its owner is then "
        "ended. Each pod of a sweep has that long.",
    ),
    "hold": PodKey(
        a_truth, '`"true"` keeps it from starting. The topmost owner that states this key decides.'
    ),
    "checkpoint-interval": PodKey(
        a_duration,
        "How often it checkpoints, such as `30m`. This opts in to preemption as `preemptible: "
        '"true"` does, and says how much work an eviction loses.',
    ),
    "gpu-fraction": PodKey(
        a_fraction,
        'Part of one card, such as `"0.25"`, in place of a GPU resource. Memory is not isolated.',
    ),
    "gpu-memory": PodKey(
        an_amount_of_memory,
        "Part of one card by memory, such as `10Gi`. The pod gets the smallest free MIG partition "
        "that is large enough, or else that fraction of a card.",
    ),
    "gpu-kind": PodKey(
        some_kinds,
        "What `nvidia.com/gpu` may stand for: `whole`, `isolated`, `shared`, several split by "
        "commas, or `any`. The smallest that is free is taken.",
    ),
    "mig-profile": PodKey(
        some_profiles,
        "The MIG profiles that will do, such as `2g.20gb,3g.40gb`. It implies `isolated`.",
    ),
    "mixed-gpu-models": PodKey(
        a_truth,
        '`"true"` lets a gang span GPU models. Otherwise its pods that select the same nodes get '
        "one model.",
    ),
    "topology-required": PodKey(
        a_label_key,
        "A node label's key. The gang waits until all of it fits on nodes with one value of that "
        "label.",
    ),
    "topology-preferred": PodKey(
        a_label_key,
        "A node label's key. The gang runs on nodes with one value of that label if it fits "
        "there, and otherwise spans as few values as it can.",
    ),
    "min-cuda": PodKey(
        a_version, 'The least CUDA version that the node\'s driver must support, such as `"12.4"`.'
    ),
    "min-compute-capability": PodKey(
        a_version, 'The least compute capability of the GPU, such as `"9.0"`.'
    ),
    "min-gpu-memory": PodKey(
        an_amount_of_memory,
        'The least memory of the card, or of the MIG partition. An "80 GB" H100 has 81,559Mi, '
        "which is less than `80Gi`.",
    ),
}
_SOUGHT = [PREFIX + name for name in (*POD_KEYS, "time-limit-granted")]
KNOWN_KEYS = {name: key.parse for name, key in POD_KEYS.items()}

ADMINISTRATORS_KEYS = {
    "enabled": OtherKey(
        "A namespace's label", '`"true"` opts it in to the webhook and the admission policy.'
    ),
    "activator": OtherKey(
        "The label of an activator's pod", "The NAME of `gpuyard run --activator NS/NAME`."
    ),
    "reshape": OtherKey(
        "A node's label", '`"true"` lets gpuyard change its MIG or sharing layout.'
    ),
    "price-per-hour": OtherKey(
        "A node's label",
        "What the whole node costs an hour, such as `55.04`, for `gpuyard usage`. It overrides the "
        "`pricePerHour` of its pool there. On an owned node it also guides a service's choice of "
        "GPU model.",
    ),
    "health": OtherKey(
        "A node's label",
        "`bad` quarantines the node. With `ok`, its faults are ignored and its XIDs forgotten.",
    ),
}
WRITTEN_KEYS = {
    "paused-WHAT": OtherKey("An annotation of `kube-system`", "What `gpuyard pause` has stopped."),
    "user": OtherKey(
        "An annotation of a top owner, or of a pod with none",
        "Whose it is. The webhook sets it, and the admission policy guards it. Without them it is "
        "taken as written. Unset, a namespace is one user.",
    ),
    "top": OtherKey("A top owner's annotation", "When `gpuyard top` put it first."),
    "time-limit-granted": OtherKey(
        "An annotation beside `time-limit`",
        "The limit that an administrator has set, which holds even after the start and above the "
        "queue's maximum. The webhook copies it from an administrator's change.",
    ),
    "quarantine": OtherKey("A node's annotation", "The node is quarantined as faulty."),
    "reshaping": OtherKey(
        "A node's annotation",
        "The change of layout that is under way, so that a new process can carry on. A value that "
        "cannot be read is ignored.",
    ),
    "closed": OtherKey(
        "A node's annotation", "gpuyard has cordoned the node in order to delete it."
    ),
    "marked": OtherKey(
        "A node's or a pod's annotation",
        "Which of another autoscaler's do-not-disrupt keys gpuyard has set there.",
    ),
    "suspended": OtherKey(
        "An owner's label", "gpuyard has suspended it for a preemption, and will resume it."
    ),
    "untracked": OtherKey(
        "A pod's annotation", "gpuyard has taken its Job's finalizer off, in order to evict it."
    ),
    "routed-from": OtherKey(
        "A pod's annotation", "The scheduler that it named before the webhook sent it to gpuyard."
    ),
    "gpu-uuid": OtherKey(
        "A pod's annotation",
        "The device that it shares, for its `NVIDIA_VISIBLE_DEVICES`: a UUID, or a CDI name that "
        "ends in one.",
    ),
    "card": OtherKey(
        "A pod's annotation",
        "Which of its node's shared cards it has, or else the resource name of its MIG partition.",
    ),
    "holds": OtherKey(
        "A GPU reservation pod's annotation", "Which of its node's shared cards it holds."
    ),
    "placeholder": OtherKey(
        "A pod's label",
        "The pod shows another autoscaler that a spare replica needs a node. It is never bound.",
    ),
    "surge": OtherKey(
        "A MachineDeployment's annotation",
        "How many of its replicas are there only to make up for Machines that are being deleted.",
    ),
    "node-group": OtherKey(
        "A label of a NodeClaim, a ProvisioningRequest or its PodTemplate",
        "The pool's group that ordered it.",
    ),
    "order": OtherKey(
        "A ProvisioningRequest's annotation", "Which of its nodes have come, and how many have not."
    ),
    "removing": OtherKey(
        "A MachineDeployment's annotation",
        "The Machines for which `replicas` has been lowered already.",
    ),
}
