"""Jobs in virtual time: their owners make pods, and the kubelet runs and stops those."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import asdict, replace

from gpuyard.backoff import exponential_delay
from gpuyard.engine import Engine
from gpuyard.errors import InputError
from gpuyard.limits import MOST_PODS_AT_ONCE
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.queues import Queue
from gpuyard.model.updates import PutPod, RemovePod
from gpuyard.replay.model.changes import JobSettings
from gpuyard.replay.model.history import JobRecord
from gpuyard.replay.model.runs import Outcome, Run
from gpuyard.replay.model.submission import Submitter
from gpuyard.replay.model.trace import Job, Scenario
from gpuyard.replay.simulation.devices import Devices

_LONGEST_BACKOFF = 600.0
"""The Job controller's, after pods have failed."""
_CHANGEABLE = "queue", "priority", "disruption", "time_limit", "topped_at"


class _State(Enum):
    WAITING = auto()
    RUNNING = auto()
    STOPPING = auto()
    WITHOUT_PODS = auto()


@dataclass(slots=True)
class _LiveJob:
    number: int
    record: JobRecord
    work: float | None
    """The seconds of work after which it ends."""
    state: _State = _State.WITHOUT_PODS
    pods: list[Pod] = field(default_factory=list)
    saved: float = 0.0
    """The seconds of work in its last checkpoint."""
    since: float = 0.0
    """When its run has done restarting or, while it stops, when it was told to."""
    due: float | None = None
    """When it finishes, has stopped or has new pods, according to its state."""
    outcome: Outcome = Outcome.RUNNING
    """How the run that is stopping will have ended."""
    is_leaving: bool = False
    """True if it gets no new pods."""


_Timers = list[tuple[float, int]]
"""A heap of moments, each with the number of a job."""


class Jobs:
    """Takes a scenario's jobs from arrival to end. A gang starts and stops whole."""

    def __init__(
        self,
        scenario: Scenario,
        engine: Engine,
        devices: Devices,
        submitter: Submitter,
        on_progress: Callable[[], object],
    ) -> None:
        self._scenario, self._engine, self._devices = scenario, engine, devices
        self._submitter, self._on_progress = submitter, on_progress
        self.records = [JobRecord(job) for job in sorted(scenario.jobs, key=lambda job: job.submit)]
        self._arrivals = deque(enumerate(self.records))
        self._just_arrived: list[_LiveJob] = []
        self._live: dict[int, _LiveJob] = {}
        self._settings: dict[str, JobSettings] = {}
        """Those of the jobs that have been changed, by name."""
        self._endings: _Timers = []
        self._pod_changes: _Timers = []
        self._cancellations: _Timers = []
        self._history_ends = math.inf if scenario.until is None else scenario.until
        self.unfinished = sum(job.duration is not None for job in scenario.jobs)
        """How many of the jobs that can end have not."""
        self.last_event = self.last_work = -math.inf
        """The latter leaves out the starts and stops of jobs that never end."""

    @property
    def next_event(self) -> float:
        """Return when a job next arrives, finishes or is cancelled, or the history ends."""
        while self._cancellations and self._cancellations[0][1] not in self._live:
            heapq.heappop(self._cancellations)
        return min(
            self._arrivals[0][1].job.submit if self._arrivals else math.inf,
            self._next_of(self._endings),
            self._history_ends,
            self._cancellations[0][0] if self._cancellations else math.inf,
        )

    @property
    def next_pod_change(self) -> float:
        """Return when pods next have stopped, or are made anew."""
        return self._next_of(self._pod_changes)

    def next_time_limit(self, now: float) -> float:
        """Return a moment before which no running job reaches its time limit."""
        return min(
            (
                runs[-1].start + limit.seconds - sum(run.length(now) for run in runs[:-1])
                for live in self._live.values()
                if live.state is _State.RUNNING and (limit := live.pods[0].time_limit)
                for runs in [live.record.runs]
            ),
            default=math.inf,
        )

    def release(self, now: float) -> None:
        """End the runs that are due, and make anew the pods that are."""
        if self._history_ends <= now:
            self._truncate_unfinished(now)
        while self._next_of(self._endings) <= now:
            self._finish(self._live[heapq.heappop(self._endings)[1]], now)
        while self._next_of(self._pod_changes) <= now:
            live = self._live[heapq.heappop(self._pod_changes)[1]]
            (self._remove if live.state is _State.STOPPING else self._create_pods)(live, now)

    def submit_and_cancel(self, now: float) -> None:
        self._just_arrived = []
        while self._arrivals and self._arrivals[0][1].job.submit <= now:
            number, record = self._arrivals.popleft()
            self._just_arrived.append(_LiveJob(number, record, record.job.duration))
        pods = sum(part.pods for it in self._just_arrived for part in it.record.job.all_parts)
        if len(self._engine.status.pods) + pods > MOST_PODS_AT_ONCE:
            raise InputError(
                f"at {now:,.0f} s more than {MOST_PODS_AT_ONCE:,} pods would wait or run at once. "
                "Replay fewer jobs, or on more nodes"
            )
        for live in self._just_arrived:
            self._arrive(live, now)
        while self._cancellations and self._cancellations[0][0] <= now:
            if (number := heapq.heappop(self._cancellations)[1]) in self._live:
                self._drop(self._live[number], Outcome.CANCELLED, now)

    def drop_unplaced(self, now: float) -> None:
        """Drop the jobs that have just arrived and not started."""
        for live in self._just_arrived:
            if live.state is _State.WAITING and not live.record.runs:
                self._drop(live, Outcome.CANCELLED, now)
                live.record.left_at = None

    def start(self, pods: tuple[Pod, ...], now: float) -> None:
        live = self._job_of(pods)
        assert len(pods) == len(live.pods), "a gang starts whole"
        record = live.record
        live.state, live.pods = _State.RUNNING, sorted(pods, key=lambda pod: int(pod.index or ""))
        live.since = now + self._scenario.restart_cost if record.runs else now
        record.runs.append(Run(now, [(pod.node, self._devices.allocate(pod)) for pod in live.pods]))
        record.allocated_milli_gpu, self.last_event = sum(pod.milli_gpu for pod in pods), now
        if live.work is not None:
            self._set_due(self._endings, live, live.since + live.work - live.saved)
        elif len(record.runs) == 1:
            self._on_progress()

    def evict(self, pods: tuple[Pod, ...], most_grace: float | None, now: float) -> None:
        """Tell a job's pods to stop or, if they are stopping, cut their grace period short."""
        live = self._live.get(int(pods[0].owner or ""))
        if live and pods[0].uid == self._uid_of(live, pods[0]):
            assert len(pods) == len(live.pods) or live.state is _State.STOPPING, "it stops whole"
            self._stop(live, Outcome.EVICTED, most_grace, now)

    def time_out(self, pods: tuple[Pod, ...], now: float) -> None:
        self._drop(self._job_of(pods), Outcome.TIMED_OUT, now)

    def kill(self, node: str, card: int | None, now: float) -> None:
        """End at once the runs that use one card of a node or, with None, any of it."""
        for live in self._on(node, card):
            self._stop(live, Outcome.FAILED, 0.0, now)

    def drain(self, node: str, now: float) -> None:
        for live in self._on(node, None):
            if live.state is _State.RUNNING:
                self._delete_running(live, Outcome.EVICTED, now)

    def change(self, name: str, settings: JobSettings, now: float) -> None:
        self._settings[name] = settings
        for live in self._live.values():
            if live.record.job.name == name:
                self._update_pods(live, now)

    def set_queues(self, queues: Sequence[Queue], now: float) -> None:
        """Give all pods the defaults and the node selectors of these queues."""
        self._submitter.set_queues(queues)
        for live in self._live.values():
            self._update_pods(live, now)

    def present(self) -> Iterator[tuple[Job, bool]]:
        """Yield each job that has arrived and not left, and whether it runs."""
        return ((it.record.job, it.state is _State.RUNNING) for it in self._live.values())

    def close(self, now: float, end: float) -> None:
        """Say why jobs still wait, and settle the delay of those that did not finish.

        Jobs that were left are taken to run one after another from the end, or leaving them would
        make a policy look better.
        """
        self._note_why_waiting(self._live.values(), now)
        turn = end
        for record in self.records:
            if record.left_at is None and record.state != Outcome.FINISHED:
                duration = record.job.duration
                record.left_at = end if duration is None or record.holds_gpus else turn
                turn += max(0.0, (duration or 0.0) - record.work_by(end))

    def _note_why_waiting(self, jobs: Iterable[_LiveJob], now: float) -> None:
        statuses = self._engine.explain(now)
        for live in jobs:
            if live.pods and (status := statuses.get(live.pods[0].uid)):
                live.record.why_waiting = status.describe(lambda moment: f"{moment:,.0f} s")

    def _truncate_unfinished(self, now: float) -> None:
        """From the history's end, a job that had not ended needs only the work that it had kept."""
        self._history_ends, done = math.inf, []
        for live in self._live.values():
            job = live.record.job
            if job.unfinished_work is None or job.cancelled is not None:
                continue
            live.work = job.unfinished_work
            if live.state is _State.RUNNING:
                self._set_due(self._endings, live, max(now, live.since + live.work - live.saved))
            elif live.saved >= live.work:
                done.append(live)
        self._note_why_waiting(done, now)
        for live in done:
            self._withdraw(live, now)
        self._note_work(now)

    def _next_of(self, timers: _Timers) -> float:
        """Return the first moment that still holds. An eviction, for one, cancels an ending."""
        while timers:
            moment, number = timers[0]
            live = self._live.get(number)
            is_ending = live is not None and live.state is _State.RUNNING
            if live and live.due == moment and is_ending == (timers is self._endings):
                return moment
            heapq.heappop(timers)
        return math.inf

    def _set_due(self, timers: _Timers, live: _LiveJob, moment: float) -> None:
        live.due = moment
        heapq.heappush(timers, (moment, live.number))

    def _on(self, node: str, card: int | None) -> list[_LiveJob]:
        return [
            live
            for live in self._live.values()
            if live.record.holds_gpus
            if any(
                name == node and card in (None, *devices)
                for name, devices in live.record.runs[-1].assignments
            )
        ]

    def _job_of(self, pods: tuple[Pod, ...]) -> _LiveJob:
        return self._live[int(pods[0].owner or "")]

    @staticmethod
    def _uid_of(live: _LiveJob, pod: Pod) -> str | None:
        """Return the uid of the job's present pod of that rank."""
        return live.pods[int(pod.index or "")].uid if live.pods else None

    def _note_work(self, now: float) -> None:
        self.last_event, self.last_work = now, max(self.last_work, now)

    def _arrive(self, live: _LiveJob, now: float) -> None:
        self._live[live.number] = live
        self._create_pods(live, now)
        if (job := live.record.job).cancelled is not None:
            heapq.heappush(self._cancellations, (job.cancelled, live.number))
        has_run = (self._scenario.actual or {}).get(job.name)
        if now == self._scenario.until and job.unfinished_work is not None and not has_run:
            self._withdraw(live, now)
        self._note_work(now)

    def _create_pods(self, live: _LiveJob, now: float) -> None:
        live.state, live.due = _State.WAITING, None
        live.pods = self._pods_for(live, live.record.runs, now)
        for pod in live.pods:
            self._engine.apply(PutPod(pod), now)

    def _pods_for(self, live: _LiveJob, earlier: Sequence[Run], created: float) -> list[Pod]:
        job = live.record.job
        if settings := self._settings.get(job.name):
            job = replace(job, **asdict(settings))
        used = sum(run.length(created) for run in earlier) + self._scenario.restart_cost
        return self._submitter.pods(job, live.number, len(earlier), created, used if earlier else 0)

    def _update_pods(self, live: _LiveJob, now: float) -> None:
        """Read a job's settings anew. A pod that runs keeps its place, and cannot be held."""
        if live.state is _State.WAITING:
            live.pods = self._pods_for(live, live.record.runs, live.pods[0].created)
        elif live.state is _State.RUNNING:
            new = self._pods_for(live, live.record.runs[:-1], live.pods[0].created)[0]
            changed = {name: getattr(new, name) for name in _CHANGEABLE}
            live.pods = [replace(pod, **changed) for pod in live.pods]
        else:
            return
        for pod in live.pods:
            self._engine.apply(PutPod(pod), now)

    def _stop(self, live: _LiveJob, outcome: Outcome, most_grace: float | None, now: float) -> None:
        """The pods do no more work, and hold their GPUs until they have stopped."""
        disruption, job = live.pods[0].disruption, live.record.job
        if live.state is _State.RUNNING:
            worked, interval = max(0.0, now - live.since), disruption.checkpoint_interval
            if job.is_endless:
                live.saved += worked
            elif interval:
                live.saved += worked // interval * interval
            live.state, live.outcome, live.since, live.due = _State.STOPPING, outcome, now, None
        stop_time = self._scenario.stop_time if job.stop_time is None else job.stop_time
        takes = min(it for it in (disruption.grace, most_grace, stop_time) if it is not None)
        if (gone_at := live.since + takes) <= now:
            self._remove(live, now)
        elif live.due is None or gone_at < live.due:
            self._set_due(self._pod_changes, live, gone_at)
            if job.duration is not None:
                self.last_work = max(self.last_work, gone_at)

    def _remove(self, live: _LiveJob, now: float) -> None:
        """The pods have stopped. Their owner makes others, unless the job is leaving."""
        record = live.record
        self._end_run(live, live.outcome, now)
        if live.outcome in (Outcome.EVICTED, Outcome.FAILED):
            record.lost = sum(run.length(now) for run in record.runs) - live.saved
        if live.is_leaving:
            record.left_at = now
            self._retire(live, now)
            return
        self._delete_pods(live, now)
        if delay := self._time_to_recreate(live):
            self._set_due(self._pod_changes, live, now + delay)
        else:
            self._create_pods(live, now)

    def _time_to_recreate(self, live: _LiveJob) -> float:
        usual, first = self._scenario.recreate_time, self._scenario.failure_backoff
        if live.outcome is not Outcome.FAILED:
            return usual
        failures = sum(run.outcome is Outcome.FAILED for run in live.record.runs)
        return max(usual, exponential_delay(first, failures - 1, max(first, _LONGEST_BACKOFF)))

    def _finish(self, live: _LiveJob, now: float) -> None:
        record = live.record
        record.lost += min(live.since, now) - record.runs[-1].start
        if record.job.unfinished_work is None:
            self._end_run(live, Outcome.FINISHED, now)
            for pod in live.pods:
                self._engine.apply(PutPod(replace(pod, phase=Phase.SUCCEEDED, ended=now)), now)
        else:  # The engine must not learn that as its length.
            self._end_run(live, Outcome.TRUNCATED, now)
            record.left_at, record.dropped = now, record.job.cancelled is not None
        self._retire(live, now)

    def _end_run(self, live: _LiveJob, outcome: Outcome, now: float) -> None:
        run = live.record.runs[-1]
        run.end, run.outcome, self.last_event = now, outcome, now
        if live.record.job.duration is not None:
            self._note_work(now)
        for pod, (_, devices) in zip(live.pods, run.assignments, strict=True):
            self._devices.release(pod, devices)

    def _drop(self, live: _LiveJob, outcome: Outcome, now: float) -> None:
        live.record.dropped = live.is_leaving = True
        self._note_work(now)
        if live.state is not _State.RUNNING:
            self._withdraw(live, now)
        elif outcome is Outcome.CANCELLED:
            self._delete_running(live, outcome, now)
        else:
            self._stop(live, outcome, None, now)

    def _delete_running(self, live: _LiveJob, outcome: Outcome, now: float) -> None:
        """Stop a job that the engine has not asked to, and so does not yet see stopping."""
        for pod in live.pods:
            deleted = replace(pod, phase=Phase.TERMINATING, leaves_by=now + pod.disruption.grace)
            self._engine.apply(PutPod(deleted), now)
        self._stop(live, outcome, None, now)

    def _withdraw(self, live: _LiveJob, now: float) -> None:
        """Take out a job that does not run, once its pods have stopped."""
        live.is_leaving = True
        if live.state is not _State.STOPPING:
            live.record.left_at = now
            self._retire(live, now)

    def _retire(self, live: _LiveJob, now: float) -> None:
        self._delete_pods(live, now)
        del self._live[live.number]
        if live.record.job.duration is not None:
            self.unfinished -= 1
        self._on_progress()

    def _delete_pods(self, live: _LiveJob, now: float) -> None:
        for pod in live.pods:
            self._engine.apply(RemovePod(pod.uid), now)
        live.state, live.pods, live.due = _State.WITHOUT_PODS, [], None
