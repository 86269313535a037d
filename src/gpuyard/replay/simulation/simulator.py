"""A cluster in virtual time. It jumps from event to event, and has the engine plan at each."""

import heapq
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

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
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.updates import (
    PutPod,
    RemovePod,
    SetQueues,
    SetReservations,
)
from gpuyard.replay.model.history import History, JobRecord, PairRecord
from gpuyard.replay.model.runs import Outcome, Run
from gpuyard.replay.model.submission import Submitter
from gpuyard.replay.model.trace import Scenario
from gpuyard.replay.simulation.devices import Devices
from gpuyard.replay.simulation.hardware import Operator
from gpuyard.replay.simulation.policies import POLICIES

if TYPE_CHECKING:
    from gpuyard.replay.simulation.services.deployment import Deployment

STEPS_A_SERVICE = 1000
"""A service counts for so many steps of progress, and a job for one."""

# With no job that ends running or to come, the policy has this long to start one that waits.
_PATIENCE = 7 * 86_400.0


@dataclass(slots=True)
class _LiveJob:
    number: int
    record: JobRecord
    pods: list[Pod] = field(default_factory=list)
    saved: float = 0.0
    """The seconds of work in its last checkpoint."""
    works_from: float = 0.0
    """When its current run has done restarting."""
    ends_at: float | None = None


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
        self._restart_cost = scenario.restart_cost
        self._submitter, self._devices = Submitter(scenario), Devices(scenario.nodes)
        self._operator = Operator(self._engine, self._devices, scenario, self._kill)
        self._engine.apply(SetQueues(chosen.queues(scenario)), 0.0)
        self._engine.apply(SetReservations(scenario.reservations), 0.0)
        self._reserved_until = max((each.end for each in scenario.reservations), default=-math.inf)
        self._provisioner = chosen.provisioner(self._engine, self._devices, scenario)
        self._records = [
            JobRecord(job) for job in sorted(scenario.jobs, key=lambda job: job.submit)
        ]
        self._arrivals = deque(enumerate(self._records))
        self._endings: list[tuple[float, int]] = []
        self._cancellations: list[tuple[float, int]] = []
        self._live: dict[int, _LiveJob] = {}
        self._unfinished = sum(job.duration is not None for job in scenario.jobs)
        self._wake_at = math.inf
        self._pairs: list[PairRecord] = []
        self._deployments = self._deploy(scenario, policy) if scenario.services else {}
        starts = [each.job.submit for each in self._records[:1]]
        starts += [each.traffic.begin for each in scenario.services]
        self._last_event = self._last_work = min(starts, default=0.0)

    def _deploy(self, scenario: Scenario, policy: str) -> dict[str, "Deployment"]:
        # Numba takes a moment to load, which a replay of jobs alone need not spend.
        from gpuyard.replay.simulation.services.autoscalers import AUTOSCALERS
        from gpuyard.replay.simulation.services.deployment import Deployment
        from gpuyard.replay.simulation.services.inlets import AfterPrefill, inlets_of

        inlets = inlets_of(scenario.services)
        self._pairs += [each.pair for each in inlets if isinstance(each, AfterPrefill)]
        return {
            each.service.scaler.key: Deployment(
                each,
                self._submitter.template(each.service),
                AUTOSCALERS[POLICIES[policy].autoscaler_of(each.service)],
                self._engine,
                self._devices,
            )
            for each in inlets
        }

    def run(self, on_decided: Callable[[Engine, float], object]) -> History:
        start = now = self._last_event
        while (moment := self._next_moment()) < math.inf:
            now = moment
            self._provisioner.advance(now)
            while self._next_ending() == now:
                self._finish(self._live[heapq.heappop(self._endings)[1]], now)
            self._operator.advance(now)
            arrived = []
            while self._arrivals and self._arrivals[0][1].job.submit == now:
                arrived.append(self._arrive(*self._arrivals.popleft(), now))
            while self._next_cancellation() == now:
                self._drop(self._live[heapq.heappop(self._cancellations)[1]], now)
            for deployment in self._deployments.values():
                if deployment.next_moment == now:
                    self._advance(deployment, now)
            self._decide(now)
            on_decided(self._engine, now)
            for live in arrived:
                if self._drop_unplaced and not (live.record.runs or live.record.dropped):
                    self._drop(live, now)
        statuses = self._engine.explain(now)
        for live in self._live.values():
            if status := statuses.get(live.pods[0].uid):
                live.record.why_waiting = status.describe(lambda moment: f"{moment:,.0f} s")
        services = [each.record for each in self._deployments.values()]
        rentals, repartitions = self._provisioner.rentals, self._operator.repartitions
        return History(
            self._records,
            start,
            self._last_event,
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
        self._last_event = self._last_work = max(self._last_event, now)

    def _next_moment(self) -> float:
        arrival = self._arrivals[0][1].job.submit if self._arrivals else math.inf
        traffic = (each.next_moment for each in self._deployments.values())
        certain = min(arrival, self._next_ending(), self._next_cancellation(), *traffic)
        wake_at = min(self._wake_at, self._provisioner.next_arrival, self._operator.next_moment)
        if certain == math.inf:
            may_change = self._provisioner.has_pools or self._engine.status.can_repartition
            may_start = may_change and self._engine.status.has_waiting
            is_open = self._unfinished or may_start or self._provisioner.has_nodes_to_remove
            is_open = is_open or self._operator.next_moment < math.inf
            if not (is_open and wake_at < max(self._last_work, self._reserved_until) + _PATIENCE):
                return math.inf
        return min(certain, wake_at)

    def _next_ending(self) -> float:
        while self._endings:
            moment, number = self._endings[0]
            if number in self._live and self._live[number].ends_at == moment:
                return moment
            heapq.heappop(self._endings)  # The job was evicted before then.
        return math.inf

    def _next_cancellation(self) -> float:
        while self._cancellations and self._cancellations[0][1] not in self._live:
            heapq.heappop(self._cancellations)
        return self._cancellations[0][0] if self._cancellations else math.inf

    def _decide(self, now: float) -> None:
        """New replicas and evicted pods are created at once, so there is then more to decide."""
        while True:
            plan = self._engine.schedule(now)
            for action in sorted(plan.actions, key=lambda each: not isinstance(each, Start)):
                self._carry_out(action, now)
            for eviction in (evictions := self._provisioner.evictions(now)):
                self._carry_out(eviction, now)
            self._wake_at = min(plan.wake_at or math.inf, self._provisioner.after_plan(now))
            if not evictions and all(isinstance(action, Start) for action in plan.actions):
                return

    def _carry_out(self, action: Action, now: float) -> None:
        match action:
            case Scale(service=key):
                self._deployments[key].scale(action, now)
            case Start(pods=[Pod(service=str(key)) as replica]):
                self._deployments[key].start(replica, now)
            case Evict(pods=[Pod(service=str(key)) as replica]):
                self._deployments[key].evict(replica, now)
            case Start(pods=pods):
                self._start(self._job_of(pods), pods, now)
            case Evict(pods=pods):
                self._stop(self._job_of(pods), Outcome.EVICTED, now)
            case End(pods=pods):
                self._drop(self._job_of(pods), now, Outcome.TIMED_OUT)
            case Repartition() | SetQuarantine() | Alert():
                self._operator.carry_out(action, now)
            case _:
                self._provisioner.carry_out(action, now)

    def _job_of(self, pods: tuple[Pod, ...]) -> _LiveJob:
        live = self._live[int(pods[0].owner or "")]
        assert len(pods) == len(live.pods), "a gang starts and stops whole"
        return live

    def _arrive(self, number: int, record: JobRecord, now: float) -> _LiveJob:
        live = self._live[number] = _LiveJob(number, record)
        self._create_pods(live, now)
        if record.job.cancelled is not None:
            heapq.heappush(self._cancellations, (record.job.cancelled, number))
        self._last_event = self._last_work = now
        return live

    def _create_pods(self, live: _LiveJob, now: float) -> None:
        live.pods = self._submitter.pods(live.record.job, live.number, len(live.record.runs), now)
        for pod in live.pods:
            self._engine.apply(PutPod(pod), now)

    def _start(self, live: _LiveJob, pods: tuple[Pod, ...], now: float) -> None:
        record = live.record
        live.pods = sorted(pods, key=lambda pod: int(pod.index or ""))
        live.works_from = now + self._restart_cost if record.runs else now
        record.runs.append(Run(now, [(pod.node, self._devices.allocate(pod)) for pod in live.pods]))
        record.allocated_milli_gpu, self._last_event = sum(pod.milli_gpu for pod in pods), now
        if record.job.duration is not None:
            live.ends_at = live.works_from + record.job.duration - live.saved
            heapq.heappush(self._endings, (live.ends_at, live.number))
        elif len(record.runs) == 1:
            self._on_progress()

    def _kill(self, node: str, card: int | None, now: float) -> None:
        for live in list(self._live.values()):
            assignments = live.record.runs[-1].assignments if live.pods[0].assignment else []
            if any(name == node and card in (None, *devices) for name, devices in assignments):
                self._stop(live, Outcome.FAILED, now)
        for deployment in self._deployments.values():
            deployment.kill(node, card, now)

    def _stop(self, live: _LiveJob, outcome: Outcome, now: float) -> None:
        worked = max(0.0, now - live.works_from)
        interval = live.pods[0].disruption.checkpoint_interval
        live.saved += worked // interval * interval if interval else 0.0
        self._end_run(live, outcome, now)
        live.record.lost = sum(run.length(now) for run in live.record.runs) - live.saved
        self._remove_pods(live, now)
        self._create_pods(live, now)

    def _finish(self, live: _LiveJob, now: float) -> None:
        self._end_run(live, Outcome.FINISHED, now)
        live.record.lost += live.works_from - live.record.runs[-1].start
        for pod in live.pods:
            self._engine.apply(PutPod(replace(pod, phase=Phase.SUCCEEDED, ended=now)), now)
        self._retire(live, now)

    def _end_run(self, live: _LiveJob, outcome: Outcome, now: float) -> None:
        run = live.record.runs[-1]
        run.end, run.outcome, self._last_event = now, outcome, now
        if live.ends_at is not None:
            live.ends_at, self._last_work = None, now
        for pod, (_, devices) in zip(live.pods, run.assignments, strict=True):
            self._devices.release(pod, devices)

    def _drop(self, live: _LiveJob, now: float, outcome: Outcome = Outcome.CANCELLED) -> None:
        if live.pods[0].assignment:
            self._end_run(live, outcome, now)
        live.record.dropped = True
        self._last_event = self._last_work = now
        self._retire(live, now)

    def _retire(self, live: _LiveJob, now: float) -> None:
        self._remove_pods(live, now)
        del self._live[live.number]
        if live.record.job.duration is not None:
            self._unfinished -= 1
        self._on_progress()

    def _remove_pods(self, live: _LiveJob, now: float) -> None:
        for pod in live.pods:
            self._engine.apply(RemovePod(pod.uid), now)
