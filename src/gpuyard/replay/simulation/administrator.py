"""Plays a scenario's changes to queues, jobs, namespaces, reservations and budgets."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from gpuyard.engine import Engine
from gpuyard.model.queues import Queue
from gpuyard.model.updates import SetNamespace, SetQueues, SetReservations
from gpuyard.replay.model import changes
from gpuyard.replay.model.trace import Scenario
from gpuyard.replay.simulation.budgets import Budgets
from gpuyard.replay.simulation.jobs import Jobs

T = TypeVar("T")


class Administrator:
    """Makes each change at its time. Changes to nodes are the Operator's."""

    def __init__(
        self,
        scenario: Scenario,
        engine: Engine,
        jobs: Jobs,
        queues_of: Callable[[Scenario], Sequence[Queue]],
    ) -> None:
        """`queues_of` gives a scenario's queues as the policy takes them."""
        self._scenario, self._engine, self._jobs = scenario, engine, jobs
        self._queues_of, self.budgets = queues_of, Budgets(engine, jobs)
        self._queues = {queue.name: queue for queue in scenario.queues}
        self.reservations = {each.name: each for each in scenario.reservations}
        self._changes = deque(scenario.changes)
        engine.apply(SetQueues(queues_of(scenario)), 0.0)
        engine.apply(SetReservations(scenario.reservations), 0.0)

    @property
    def next_moment(self) -> float:
        return self._changes[0].at if self._changes else math.inf

    def advance(self, now: float) -> None:
        have_queues_changed = False
        while self.next_moment <= now:
            match change := self._changes.popleft():
                case changes.QueueChange():
                    _put(self._queues, change.name, change.queue)
                    have_queues_changed = True
                case changes.ReservationChange():
                    _put(self.reservations, change.name, change.reservation)
                    self._engine.apply(SetReservations(list(self.reservations.values())), now)
                case changes.NamespaceChange():
                    self._engine.apply(SetNamespace(change.name, change.labels), now)
                case changes.BudgetChange():
                    self.budgets.set(change.name, change.budget, now)
                case changes.JobChange():
                    self._jobs.change(change.name, change.settings, now)
        if have_queues_changed:
            queues = list(self._queues.values())
            as_policy_has = self._queues_of(replace(self._scenario, queues=queues))
            self._engine.apply(SetQueues(as_policy_has), now)
            self._jobs.set_queues(queues, now)


def _put(by_name: dict[str, T], name: str, value: T | None) -> None:
    if value is None:
        by_name.pop(name, None)
    else:
        by_name[name] = value
