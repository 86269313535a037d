"""Noticing that somebody else sets the replicas of a scaler's target, and giving way."""

import math
from contextlib import suppress

import msgspec

from gpuyard.backoff import exponential_delay
from gpuyard.documents import Manifest
from gpuyard.kube.api.objects import Fields
from gpuyard.kube.api.resources.statuses import Status
from gpuyard.kube.client.rest import Api, RequestFailed
from gpuyard.kube.translate.targets import TargetObject
from gpuyard.model.readings import Problem
from gpuyard.model.units import format_duration

_FIRST_BACKOFF, _LONGEST_BACKOFF = 60.0, 900.0
# GitOps tools that do not watch for drift put it right every ten minutes or so.
_FORGOTTEN_AFTER = 1800.0
# The condition stays for a while after a backoff, or it would clear at each try.
_ON_TRIAL_FOR = 60.0
_MOST_OVERWRITES_COUNTED = 20
_OUR_MANAGER = "gpuyard"


class ObservedTarget(Fields):
    """The target as it was last read or written, which the scaler's status stores."""

    uid: str = ""
    replicas: int = 0
    stopped: bool = False
    """Somebody else has scaled it to zero."""


class OtherWriters:
    """Follows one target's replicas, to tell our own changes from those of others."""

    def __init__(self, status: Status) -> None:
        self.observed = ObservedTarget()
        with suppress(msgspec.ValidationError):
            self.observed = msgspec.convert(status.get("observedTarget", {}), ObservedTarget)
        self.writer: str | None = None
        """The field manager that last overwrote a change of ours."""
        self._has_written = False
        self._overwrites, self._retry_at, self._change = 0, -math.inf, (0, 0)

    def note_written(self, replicas: int) -> None:
        self.observed, self._has_written = ObservedTarget(self.observed.uid, replicas), True

    def note_read(self, found: TargetObject, may_be_zero: bool, now: float) -> bool:
        """Take in the target, and return whether a change of ours has been overwritten.

        `may_be_zero` says that zero is a size like any other, since the scaler sleeps or is not
        the one that scales.
        """
        before, uid, replicas = self.observed, found.metadata.uid, found.spec.replicas
        if before.uid != uid:
            self.observed, self._has_written = ObservedTarget(uid, replicas), False
            self.forget_overwrites()
            return False
        is_stopped = not (replicas or may_be_zero) and (before.stopped or before.replicas > 0)
        self.observed = ObservedTarget(uid, replicas, is_stopped)
        if replicas == before.replicas:
            return False
        was_ours, self._has_written = self._has_written, False
        if is_stopped or not was_ours:
            return False
        if now > self._retry_at + _FORGOTTEN_AFTER:
            self._overwrites = 0
        # One overwrite may be a person, or a single apply, and is put right at once.
        delay = exponential_delay(_FIRST_BACKOFF, max(self._overwrites - 1, 0), _LONGEST_BACKOFF)
        self._retry_at = now + (delay if self._overwrites else 0.0)
        self._overwrites = min(self._overwrites + 1, _MOST_OVERWRITES_COUNTED)
        self._change = before.replicas, replicas
        return True

    def forget_overwrites(self) -> None:
        self._overwrites, self._retry_at = 0, -math.inf

    def halts(self, now: float) -> bool:
        return self.observed.stopped or now < self._retry_at

    def problem(self, target: str, now: float) -> Problem | None:
        """Return why the scaler gives way. `target` is its target's kind and name."""
        if self.observed.stopped:
            message = f"Somebody else scaled {target} to zero, so it stays there."
            return Problem("ScaledToZero", f"{message} Scale it to 1 to start scaling again.")
        if self._overwrites < 2 or now >= self._retry_at + _ON_TRIAL_FOR:
            return None
        who = f"The field manager {self.writer}" if self.writer else "Another writer"
        delay = exponential_delay(_FIRST_BACKOFF, self._overwrites - 2, _LONGEST_BACKOFF)
        message = (
            f"{who} keeps setting the replicas of {target}, last from {self._change[0]:,} to "
            f"{self._change[1]:,}, so this waits {format_duration(delay)} before it tries again. "
            "Take `replicas` out of what that writer applies."
        )
        return Problem("ReplicasOverwritten", message)


async def manager_of_replicas(api: Api, path: str) -> str | None:
    """Return who else last set an object's `spec.replicas`, if its managed fields tell."""
    try:
        entries = (await api.get(path, Manifest))["metadata"].get("managedFields", ())
    except RequestFailed:
        return None
    managers = [
        (each.get("time", ""), each.get("manager", ""))
        for each in entries
        if "f:replicas" in each.get("fieldsV1", {}).get("f:spec", {})
        if each.get("manager") != _OUR_MANAGER
    ]
    return str(max(managers)[1]) if managers else None
