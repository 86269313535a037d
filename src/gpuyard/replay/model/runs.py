"""One run of a job or replica: where and when its pods ran, and how that ended."""

from dataclasses import dataclass
from enum import StrEnum


class Outcome(StrEnum):
    """How a run ended, if it has."""

    FINISHED = "finished"
    EVICTED = "evicted"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timeout"
    TRUNCATED = "truncated"
    """It has done all that is known of a job that never really finished."""
    RUNNING = "running"


@dataclass(slots=True)
class Run:
    """One period for which all of a job's pods held their GPUs."""

    start: float
    assignments: list[tuple[str, tuple[int, ...]]]
    """Each pod's node and devices."""
    end: float | None = None
    outcome: Outcome = Outcome.RUNNING

    def length(self, until: float) -> float:
        """Return its seconds, counting up to `until` if it has not ended."""
        return (until if self.end is None else self.end) - self.start
