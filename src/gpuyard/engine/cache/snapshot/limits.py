"""The limits that bear on some pods: their queue's, its ancestors', and their user's."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuyard.model.queues import GPUS, Quota
from gpuyard.model.reasons import OverLimit

Totals = dict[str, int]
"""Amounts by quota key. One that is not in it reads as 0."""


def no_totals() -> Totals:
    return defaultdict(int)


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Limited:
    """A queue's use, or one user's part of it, beside its limit. GPUs are in milli-GPU."""

    name: str
    """The queue's name."""
    limit: Quota
    user: str | None = None
    """The user's name, if it is a user's part."""
    used: Totals = field(default_factory=no_totals)
    """What its running and nominated pods take."""
    occupied: Totals = field(default_factory=no_totals)
    """What else counts toward its limit, if it has one: terminating pods and reserved capacity."""
    limited: Sequence["Limited"] = ()
    """Itself and those above it, as far as they have a limit."""

    def taken(self, key: str) -> int:
        return self.used[key] + self.occupied[key]

    def gpu_below_limit(self) -> float:
        """Return how many more milli-GPU the limits allow, or inf if there is none."""
        if not self.limited:
            return math.inf
        left = (it.limit[GPUS] - it.taken(GPUS) for it in self.limited if GPUS in it.limit)
        return max(0, min(left, default=math.inf))

    def times_within_limit(self, request: Quota, most: int) -> int:
        """Return how many more such requests would stay within the limits, up to `most`."""
        left = (
            (limit - each.taken(key)) // request[key]
            for each in self.limited
            for key, limit in each.limit.items()
            if request.get(key)
        )
        return max(0, min([most, *left]))

    def over_limit(self, request: Quota) -> OverLimit | None:
        """Return the first limit that one more such request would pass."""
        for each in self.limited:
            for key, limit in each.limit.items():
                if request.get(key) and (taken := each.taken(key)) + request[key] > limit:
                    return OverLimit(each.name, key, limit, taken, request[key], each.user)
        return None
