"""A cluster in virtual time. It jumps from event to event, and has the engine plan at each."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpuyard.engine import Engine
from gpuyard.model.actions import (
    Action,
    Alert,
    End,
    Evict,
    Repartition,
    Scale,
    SetQuarantine,
    Start,
)
from gpuyard.model.pods import Pod
from gpuyard.replay.model.history import History, PairRecord
from gpuyard.replay.model.submission import Submitter
from gpuyard.replay.model.trace import Scenario
from gpuyard.replay.simulation.administrator import Administrator
from gpuyard.replay.simulation.devices import Devices
from gpuyard.replay.simulation.hardware import Operator
from gpuyard.replay.simulation.jobs import Jobs
from gpuyard.replay.simulation.policies import POLICIES

if TYPE_CHECKING:
    from gpuyard.replay.simulation.services.deployment import Deployment

STEPS_A_SERVICE = 1000
"""A service counts for so many steps of progress, and a job for one."""

# With no job that ends running or to come, the policy has this long to start one that waits.
_PATIENCE = 7 * 86_400.0
# The engine looks at waiting work every few minutes. Once that has changed nothing for a week, it
# is woken only after this share of the time since, so that years of waiting take few plans.
_QUIET_SHARE = 0.05
_RESERVATION_NOTICE = 2 * 86_400.0


def replay(
    scenario: Scenario,
    policy: str,
    drop_unplaced: bool = False,
    on_progress: Callable[[], object] = lambda: None,
    on_decided: Callable[[Engine, float], object] = lambda *_: None,
) -> History:
    """Replay a scenario. `on_decided` may ask the engine questions after each moment's plans."""
    return _Simulator(scenario, policy, drop_unplaced, on_progress).run(on_decided)


class _Simulator:
    def __init__(
        self,
        scenario: Scenario,
        policy: str,
        drop_unplaced: bool,
        on_progress: Callable[[], object],
    ) -> None:
        chosen = POLICIES[policy]
        self._engine = Engine(scenario.settings, chosen.profile(scenario))
        self._drop_unplaced, self._on_progress = drop_unplaced, on_progress
        self._submitter, self._devices = Submitter(scenario), Devices(scenario.nodes)
        self._jobs = Jobs(scenario, self._engine, self._devices, self._submitter, on_progress)
        self._operator = Operator(
            self._engine, self._devices, scenario, self._kill, self._jobs.drain
        )
        self._administrator = Administrator(scenario, self._engine, self._jobs, chosen.queues)
        self._provisioner = chosen.provisioner(self._engine, self._devices, scenario)
        self._wake_at = math.inf
        self._pairs: list[PairRecord] = []
        self._deployments = self._deploy(scenario, policy) if scenario.services else {}
        starts = [each.job.submit for each in self._jobs.records[:1]]
        starts += [each.traffic.begin for each in scenario.services]
        self._start = self._last_served = self._last_change = min(starts, default=0.0)

    def _deploy(self, scenario: Scenario, policy: str) -> dict[str, "Deployment"]:
        # Numba takes a moment to load, which a replay of jobs alone need not spend.
        from gpuyard.replay.simulation.services.autoscalers import AUTOSCALERS
        from gpuyard.replay.simulation.services.deployment import Deployment
        from gpuyard.replay.simulation.services.inlets import AfterPrefill, inlets_of

        inlets = inlets_of(scenario.services)
        self._pairs += [each.pair for each in inlets if isinstance(each, AfterPrefill)]
        first_replicas = sum(each.first_size for each in scenario.services)
        return {
            each.service.scaler.key: Deployment(
                each,
                template := self._submitter.template(each.service),
                AUTOSCALERS[POLICIES[policy].autoscaler_of(each.service)],
                self._engine,
                self._devices,
                self._provisioner.time_to_provide(template, first_replicas),
            )
            for each in inlets
        }

    def run(self, on_decided: Callable[[Engine, float], object]) -> History:
        now, jobs = self._start, self._jobs
        while (moment := self._next_moment(now)) < math.inf:
            now = moment
            if self._next_change <= now or self._provisioner.next_arrival <= now:
                self._last_change = now
            self._provisioner.advance(now)
            jobs.release(now)
            self._operator.advance(now)
            self._administrator.advance(now)
            jobs.submit_and_cancel(now)
            for deployment in self._deployments.values():
                if deployment.next_moment == now:
                    self._advance(deployment, now)
            self._decide(now)
            on_decided(self._engine, now)
            if self._drop_unplaced:
                jobs.drop_unplaced(now)
        end = max(jobs.last_event, self._last_served)
        jobs.close(now, end)
        services = [each.record for each in self._deployments.values()]
        rentals, repartitions = self._provisioner.rentals, self._operator.repartitions
        return History(
            jobs.records,
            self._start,
            end,
            services,
            rentals,
            repartitions,
            pairs=self._pairs,
        )

    def _advance(self, deployment: "Deployment", now: float) -> None:
        steps = int(STEPS_A_SERVICE * deployment.progress)
        deployment.advance(now)
        for _ in range(int(STEPS_A_SERVICE * deployment.progress) - steps):
            self._on_progress()
        self._last_served = max(self._last_served, now)

    @property
    def _next_change(self) -> float:
        return min(self._operator.next_moment, self._administrator.next_moment)

    def _next_moment(self, now: float) -> float:
        jobs = self._jobs
        certain = min([jobs.next_event, *(it.next_moment for it in self._deployments.values())])
        planned = min(jobs.next_pod_change, self._next_change)
        wake_at = min(self._next_wake(now), self._provisioner.next_arrival, planned)
        if certain == math.inf:
            may_change = self._provisioner.has_pools or self._engine.status.can_repartition
            may_start = may_change and self._engine.status.has_waiting
            is_open = jobs.unfinished or may_start or self._provisioner.has_nodes_to_remove
            reserved = (each.end for each in self._administrator.reservations.values())
            last_work = max(jobs.last_work, self._last_served, *reserved)
            if not ((is_open or planned < math.inf) and wake_at < last_work + _PATIENCE):
                return math.inf
        return min(certain, wake_at)

    def _next_wake(self, now: float) -> float:
        """Return when the engine plans though nothing happens. No deadline is ever passed over."""
        quiet = now - max(self._jobs.last_event, self._last_served, self._last_change)
        if quiet < _PATIENCE:
            return self._wake_at
        deadlines = [
            it.start - _RESERVATION_NOTICE if now < it.start else it.end
            for it in self._administrator.reservations.values()
            if now < it.end
        ]
        later = min(now + _QUIET_SHARE * quiet, self._jobs.next_time_limit(now), *deadlines)
        return max(self._wake_at, later)

    def _decide(self, now: float) -> None:
        """An action may take effect at once, and there is then more to decide."""
        budgets = self._administrator.budgets
        budgets.update(now)
        while True:
            plan = self._engine.schedule(now)
            for action in sorted(plan.actions, key=lambda each: not isinstance(each, Start)):
                self._carry_out(action, now)
            for eviction in (evictions := self._provisioner.evictions(now)):
                self._carry_out(eviction, now)
            self._wake_at = min(plan.wake_at or math.inf, self._provisioner.after_plan(now))
            is_settled = not evictions and all(isinstance(it, Start) for it in plan.actions)
            if not budgets.update(now) and is_settled:
                return

    def _carry_out(self, action: Action, now: float) -> None:
        self._last_change = now
        match action:
            case Scale(service=key):
                self._deployments[key].scale(action, now)
            case Start(pods=[Pod(service=str(key)) as replica]):
                self._deployments[key].start(replica, now)
            case Evict(pods=[Pod(service=str(key)) as replica]):
                self._deployments[key].evict(replica, action.grace, now)
            case Start(pods=pods):
                self._jobs.start(pods, now)
            case Evict(pods=pods):
                self._jobs.evict(pods, action.grace, now)
            case End(pods=pods):
                self._jobs.time_out(pods, now)
            case Repartition() | SetQuarantine() | Alert():
                self._operator.carry_out(action, now)
            case _:
                self._provisioner.carry_out(action, now)

    def _kill(self, node: str, card: int | None, now: float) -> None:
        self._jobs.kill(node, card, now)
        for deployment in self._deployments.values():
            deployment.kill(node, card, now)
