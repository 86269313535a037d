"""The disruption controller's part in a replay: how many evictions each budget allows."""

import math

from gpuyard.engine import Engine
from gpuyard.model.disruption import Pdb
from gpuyard.model.updates import SetPdb
from gpuyard.replay.model.changes import Budget
from gpuyard.replay.model.trace import Job
from gpuyard.replay.simulation.jobs import Jobs


class Budgets:
    """Keeps the status of PodDisruptionBudgets in step with the jobs that they cover."""

    def __init__(self, engine: Engine, jobs: Jobs) -> None:
        self._engine, self._jobs = engine, jobs
        self._budgets: dict[str, dict[str, Budget]] = {}
        """By namespace, and then by name."""
        self._counts: dict[tuple[str, str], tuple[int, int]] = {}
        """The expected and the healthy pods of each, when the engine was last told."""

    def set(self, key: str, budget: Budget | None, now: float) -> None:
        namespace, _, name = key.partition("/")
        self._counts.pop((namespace, name), None)
        if budget:
            self._budgets.setdefault(namespace, {})[name] = budget
        elif self._budgets.get(namespace, {}).pop(name, None):
            self._engine.apply(SetPdb(namespace, name, None), now)

    def update(self, now: float) -> bool:
        """Tell the engine of the budgets whose pods have changed, and return whether any have."""
        if not self._budgets:
            return False
        jobs: dict[str, list[tuple[Job, bool]]] = {namespace: [] for namespace in self._budgets}
        for job, is_running in self._jobs.present():
            jobs.get(job.pod_namespace, []).append((job, is_running))
        have_changed = False
        for namespace, budgets in self._budgets.items():
            for name, budget in budgets.items():
                have_changed |= self._update(namespace, name, budget, jobs[namespace], now)
        return have_changed

    def _update(
        self, namespace: str, name: str, budget: Budget, jobs: list[tuple[Job, bool]], now: float
    ) -> bool:
        expected, healthy, has_scale = 0, 0, True
        for job, is_running in jobs:
            parts = (it for it in job.all_parts if budget.selector.matches(dict(it.labels)))
            if pods := sum(part.pods for part in parts):
                expected, healthy = expected + pods, healthy + pods * is_running
                has_scale = has_scale and job.is_endless
        if self._counts.get((namespace, name)) == (expected, healthy):
            return False
        self._counts[namespace, name] = expected, healthy
        allowed = max(0, healthy - _desired(budget, expected, has_scale))
        pdb = Pdb(name=name, namespace=namespace, selector=budget.selector, allowed=allowed)
        self._engine.apply(SetPdb(namespace, name, pdb), now)
        return True


def _desired(budget: Budget, expected: int, has_scale: bool) -> int:
    """Return how many pods must stay. Only `minAvailable` as a count works for a Job's pods."""

    def count(bound: int | str) -> int:
        return bound if isinstance(bound, int) else math.ceil(expected * int(bound[:-1]) / 100)

    if isinstance(budget.min_available, int):
        return budget.min_available
    if has_scale and budget.max_unavailable is not None:
        return max(0, expected - count(budget.max_unavailable))
    if has_scale and budget.min_available is not None:
        return count(budget.min_available)
    return expected
