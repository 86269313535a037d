"""The time limit that holds for one workload."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpuyard.model.pods import Pod


@dataclass(slots=True, eq=False)
class Allowance:
    """Once a workload has started, its user can lower its limit, and not raise it. In seconds."""

    seconds: float = math.inf
    fixed: float | None = None
    """The limit with which it started, or that an administrator has set since."""
    is_stated: bool = False
    warned_of: float | None = None
    """The limit of which it has been warned."""
    is_enforced: bool = False
    """Its owner has been told to end."""

    def refresh(self, active: Sequence[Pod], has_started: bool) -> None:
        limits = [pod.time_limit for pod in active if pod.time_limit]
        self.is_stated = bool(limits)
        if active[0].scalers:  # For good, or deleting the scaler would end the service.
            self.seconds = self.fixed = math.inf
            return
        stated = min(each.seconds for each in limits) if limits else math.inf
        if not has_started or self.fixed is None:
            self.fixed = stated if has_started else None
            self.seconds = stated
        else:
            self.seconds = min([self.fixed, *(each.seconds for each in limits if each.is_own)])
        if limits and (granted := max(each.granted or 0.0 for each in limits)):
            self.seconds, self.fixed = granted, granted if has_started else None

    @property
    def is_fixed(self) -> bool:
        """Return whether it has started with a limit."""
        return self.fixed is not None and self.fixed < math.inf

    def saved(self) -> float | None:
        """Return what a checkpoint keeps. Zero is for a start with no limit, if it has one now."""
        if self.fixed == math.inf:
            return 0 if self.is_stated else None
        return self.fixed

    def restore(self, saved: float | None) -> None:
        """With nothing saved, drop a limit that was read before the cluster was known in full."""
        if saved is not None:
            self.fixed = saved or math.inf
        elif self.is_fixed:
            self.fixed = None

    def note_warning(self) -> None:
        self.warned_of = self.seconds

    def note_enforced(self) -> None:
        self.is_enforced = True
