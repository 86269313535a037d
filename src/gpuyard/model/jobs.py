"""A workload as its user knows it: its top owner, its time limit, and its row in a listing."""

import math
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct


class TopOwner(NamedTuple):
    """The object that a user submitted. For the Job of a CronJob, it is that Job."""

    api_version: str
    kind: str
    name: str
    uid: str


class TimeLimit(NamedTuple):
    """The most seconds for which a pod's workload may run in all."""

    seconds: float = math.inf
    is_own: bool = True
    """False if it comes from the queue, whose later changes do not reach work that has started."""
    granted: float | None = None
    """What an administrator has allowed it instead."""


class JobState(StrEnum):
    """How a workload that has not ended stands."""

    WAITING = "Waiting"
    HELD = "Held"
    RUNNING = "Running"


class JobReport(Struct, frozen=True, kw_only=True, gc=False):
    """All the pods of one top owner, or a gang of pods that have none. Times are seconds."""

    namespace: str
    name: str
    kind: str
    queue: str
    user: str
    state: JobState
    priority: int
    milli_gpu: int
    """What its running pods take or, if none runs, what its waiting pods ask for."""
    running_pods: int
    waiting_pods: int
    next_pod: str | None
    """The uid of the waiting pod that is first in line."""
    position: int | None
    """Its place in its queue's line, from 1. It has none if more capacity would not start it."""
    submitted: float
    waited: float
    ran: float
    time_left: float | None
