"""A cluster in virtual time. It jumps from event to event, and asks a policy what to do at each."""

import heapq
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuyard.engine.cluster import Cluster
from gpuyard.model.actions import Start
from gpuyard.model.pods import Gang, Phase, Pod
from gpuyard.replay.devices import Devices
from gpuyard.replay.history import History, Outcome, Run, Story
from gpuyard.replay.policies import POLICIES
from gpuyard.replay.trace import Scenario


@dataclass(slots=True)
class _LiveJob:
    number: int
    story: Story
    pods: list[Pod] = field(default_factory=list)


def replay(
    scenario: Scenario,
    policy: str,
    drop_unplaced: bool = False,
    on_job_done: Callable[[], object] = lambda: None,
) -> History:
    return _World(scenario, policy, drop_unplaced, on_job_done).run()


class _World:
    def __init__(
        self,
        scenario: Scenario,
        policy: str,
        drop_unplaced: bool,
        on_job_done: Callable[[], object],
    ) -> None:
        self._cluster = Cluster()
        for node in scenario.nodes:
            self._cluster.put_node(node)
        self._policy = POLICIES[policy](self._cluster, scenario)
        self._drop_unplaced, self._on_job_done = drop_unplaced, on_job_done
        self._devices = Devices(scenario.nodes)
        self._stories = [Story(job) for job in sorted(scenario.jobs, key=lambda job: job.submit)]
        self._arrivals = deque(enumerate(self._stories))
        self._endings: list[tuple[float, int]] = []
        self._live: dict[int, _LiveJob] = {}
        self._wake_at: float | None = None

    def run(self) -> History:
        start = now = self._next_moment() if self._stories else 0.0
        while (moment := self._next_moment()) < math.inf:
            now = moment
            while self._endings and self._endings[0][0] == now:
                self._finish(self._live[heapq.heappop(self._endings)[1]], now)
            arrived = []
            while self._arrivals and self._arrivals[0][1].job.submit == now:
                arrived.append(self._submit(*self._arrivals.popleft(), now))
            self._decide(now)
            for live in arrived:
                if self._drop_unplaced and not live.story.runs:
                    self._drop(live, now)
        reasons = self._policy.waits(now)
        for live in self._live.values():
            if reason := reasons.get(live.pods[0].uid):
                live.story.why_waiting = str(reason)
        return History(self._stories, start, now)

    def _next_moment(self) -> float:
        return min(
            self._arrivals[0][1].job.submit if self._arrivals else math.inf,
            self._endings[0][0] if self._endings else math.inf,
            math.inf if self._wake_at is None else self._wake_at,
        )

    def _decide(self, now: float) -> None:
        plan = self._policy.plan(now)
        self._wake_at = plan.wake_at
        for action in plan.actions:
            assert isinstance(action, Start), "no gang is ever short of a pod here"
            self._start(action.pods, now)

    def _submit(self, number: int, story: Story, now: float) -> _LiveJob:
        live = self._live[number] = _LiveJob(number, story)
        job = story.job
        gang = Gang(str(number), job.name, job.pods) if job.pods > 1 else None
        live.pods = [
            Pod(
                uid=f"{number}/{rank}",
                name=f"{job.name}-{rank}",
                namespace=job.queue,
                shape=job.shape,
                created=now,
                priority=job.priority,
                gang=gang,
                owner=str(number),
                index=str(rank),
            )
            for rank in range(job.pods)
        ]
        for pod in live.pods:
            self._cluster.put_pod(pod, now)
        return live

    def _start(self, pods: tuple[Pod, ...], now: float) -> None:
        live = self._live[int(pods[0].owner or "")]
        assert len(pods) == len(live.pods), "a gang starts whole"
        live.pods = sorted(pods, key=lambda pod: int(pod.index or ""))
        seats = [(pod.seat.node, self._devices.take(pod)) for pod in live.pods if pod.seat]
        live.story.runs.append(Run(now, seats))
        if (duration := live.story.job.duration) is None:
            self._on_job_done()
        else:
            heapq.heappush(self._endings, (now + duration, live.number))

    def _finish(self, live: _LiveJob, now: float) -> None:
        run = live.story.runs[-1]
        run.end, run.outcome = now, Outcome.FINISHED
        for pod, (_, devices) in zip(live.pods, run.seats, strict=True):
            self._devices.give_back(pod, devices)
            self._cluster.put_pod(replace(pod, phase=Phase.SUCCEEDED, ended=now), now)
        self._remove(live, now)

    def _drop(self, live: _LiveJob, now: float) -> None:
        live.story.dropped = True
        self._remove(live, now)

    def _remove(self, live: _LiveJob, now: float) -> None:
        for pod in live.pods:
            self._cluster.remove_pod(pod.uid, now)
        del self._live[live.number]
        self._on_job_done()
