"""The state of one scheduling cycle, which ends with one plan."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.cache.events import Event
from gpuyard.engine.framework.framework import Framework
from gpuyard.engine.framework.hooks import EvictionRequest
from gpuyard.model.actions import Action
from gpuyard.model.pods import Pod

Value = TypeVar("Value")


class Cycle:
    """What actions, solvers and plugins share at one moment: the cache, the time and the plan.

    Reports use one too, and leave its plan empty.
    """

    def __init__(
        self,
        framework: Framework,
        now: float,
        max_pods: float = math.inf,
        enough_binds: float = math.inf,
    ) -> None:
        self.framework, self.cache, self.now = framework, framework.cache, now
        self.pods_left = max_pods
        """How many more pods it may start or nominate."""
        self._enough_binds = enough_binds
        self.plan: list[Action] = []
        self.started: set[str] = set()
        """The uids of the pods that the plan binds."""
        self.victims: list[Pod] = []
        """The pods preempted so far, as they were, until it is known where they will return."""
        self.refused_evictions: dict[Event, EvictionRequest] = {}
        """The latest request that each guard refused, under the event that could change that."""
        self.unmovable: list[Pod] = []
        """The pods that a preemptor would have moved, had there been a node for them."""
        self._memos: dict[Callable[[Cycle], Any], Any] = {}

    def sync(self) -> list[EquivalenceClass]:
        """Bring the workloads up to date with the cycle's changes. Return the classes joined."""
        return self.cache.sync(self.now)

    def note_bound(self, pods: Sequence[Pod]) -> None:
        self.started.update(pod.uid for pod in pods)
        self.pods_left -= len(pods)
        # A plan first looks at every class, so it binds at least that many pods. It goes on after
        # a preemption, since a victim that returns may take binds back.
        if (
            len(self.started) >= max(self._enough_binds, len(self.cache.pending))
            and not self.victims
        ):
            self.pods_left = 0

    def once(self, compute: Callable[["Cycle"], Value]) -> Value:
        """Return what a function gave when it was first asked in this cycle."""
        if compute not in self._memos:
            self._memos[compute] = compute(self)
        return cast(Value, self._memos[compute])

    def forget(self) -> None:
        """Have `once` compute anew, since the demand on the cluster has changed."""
        self._memos.clear()

    def may_evict(self, request: EvictionRequest) -> bool:
        """Return whether every eviction guard allows a request, and note one that does not."""
        for guard in self.framework.eviction_guards:
            if guard.is_active and not guard.allows(request):
                self.refused_evictions[guard.retry_on] = request
                return False
        return True
