"""For how long a workload has waited, been held and run."""

from collections.abc import Container
from copy import copy
from dataclasses import dataclass, field

from gpuyard.engine.cache.workloads.allowance import Allowance
from gpuyard.model.checkpoints import WorkloadCheckpoint
from gpuyard.model.pods import Pod
from gpuyard.model.reasons import Held, OwnerUnknown

# Times are added and taken away, so none left may not come to exactly zero.
_NO_TIME = 0.001


@dataclass(slots=True, eq=False, kw_only=True)
class Timeline:
    """A workload's times, which outlast its pods, and its time limit. They are in seconds."""

    submitted: float
    waiting_since: float
    held_since: float | None = None
    held_for: float = 0.0
    """The length of its holds that have ended, which do not count as waiting."""
    running_since: float | None = None
    ran_before: float = 0.0
    """The length of its runs that have ended."""
    allowance: Allowance = field(default_factory=Allowance)
    _last_run: tuple[float, float] | None = None
    """When that began, and how long it lasted."""
    _is_new: bool = True

    @property
    def is_held(self) -> bool:
        return self.held_since is not None

    @property
    def is_out_of_time(self) -> bool:
        return self.allowance.seconds - self.ran_before < _NO_TIME

    @property
    def deadline(self) -> float:
        """Return when its present run reaches its time limit."""
        return (self.running_since or 0.0) + self.allowance.seconds - self.ran_before

    def ran(self, now: float) -> float:
        """Return the seconds of all its runs, the present one included."""
        return self.ran_before + (0 if self.running_since is None else now - self.running_since)

    def time_left(self, now: float) -> float:
        return self.allowance.seconds - self.ran(now)

    def waited(self, now: float) -> float:
        """Return the seconds of its latest wait, less those for which it was held."""
        ends = (it for it in (self.running_since, self.held_since) if it is not None)
        return max(min(ends, default=now) - self.waiting_since, 0)

    def copy_time_limit(self, other: "Timeline") -> None:
        """Take over the limit of the workload that a running pod has left, and the time used."""
        if other.allowance.is_fixed and self.allowance.fixed is None:
            self.allowance, self.ran_before = copy(other.allowance), other.ran_before

    def restore_times(self, saved: WorkloadCheckpoint) -> None:
        self.submitted, self.ran_before = min(self.submitted, saved.submitted), saved.ran_before
        if self.running_since is not None and saved.time_limit:
            # It has the present run too, if it was saved for an eviction that was never made.
            self.ran_before = min(self.ran_before, max(self.running_since - self.submitted, 0))
        if not saved.ran_before:
            self.waiting_since += saved.held_for - self.held_for
        self.held_for = saved.held_for
        if saved.held_since is not None:
            self.held_since = saved.held_since

    def reset_times(self, submitted: float) -> None:
        self.submitted = self.waiting_since = submitted
        self.ran_before, self.running_since, self._last_run = 0.0, None, None
        self.allowance, self.held_for = Allowance(), 0.0

    def note_running(self, running: list[Pod], now: float) -> None:
        since = min([now if pod.started is None else pod.started for pod in running])
        if self.running_since is not None:
            since = min(since, self.running_since)
        elif self._last_run and self._last_run[0] == since:  # Its eviction was refused.
            self.ran_before -= self._last_run[1]
        self.running_since = since

    def note_stopped(self, since: float, now: float) -> None:
        """End the run that began at `since`."""
        if now > since:
            self.waiting_since = now
        self._last_run = since, now - since
        self.ran_before, self.running_since = self.ran(now), None

    def note_obstacles(self, obstacles: Container[type], now: float) -> None:
        """Begin or end a hold, by the kinds of obstacle that its waiting pods have."""
        is_held = Held in obstacles
        if is_held and self.held_since is None:
            self.held_since = self.waiting_since if self._is_new else now
        elif self.held_since is not None and not is_held:
            self.held_for += now - self.held_since
            self.waiting_since += now - max(self.held_since, self.waiting_since)
            self.held_since = None
        # Work that is held from the start may be seen before its owner's keys are.
        self._is_new = self._is_new and OwnerUnknown in obstacles
