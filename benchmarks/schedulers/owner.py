"""The owner of one job of a trace, which makes its pods again whenever one is evicted."""

import asyncio
import time
from contextlib import suppress

from benchmarks.plane import PODS
from benchmarks.schedulers.progress import Progress, Tracker
from benchmarks.schedulers.scheduler import Scheduler, Work
from gpuyard.kube.client.rest import ApiError
from gpuyard.kube.client.tasks import wait_at_most
from gpuyard.model.resources import CARD
from gpuyard.replay.model.trace import Job, Scenario
from gpuyard.sandbox.manifests import pod


class Owner:
    """Plays a job as replay models it. Its times are the trace's seconds since `began`."""

    def __init__(
        self, job: Job, scenario: Scenario, scheduler: Scheduler, tracker: Tracker, began: float
    ) -> None:
        self.job, self._scenario = job, scenario
        self._scheduler, self._tracker = scheduler, tracker
        self._began, self._speed = began, scheduler.setup.speed
        self._saved, self._working_since = 0.0, None
        self._finished_at: float | None = None
        self.lost, self._evictions = 0.0, 0

    def delay(self, now: float) -> float:
        """Return the seconds since its arrival in which its work has not advanced."""
        if self._finished_at is not None:
            return max(0.0, self._finished_at - self.job.submit - self.job.duration)
        return max(0.0, now - self.job.submit - self._saved - self._worked_by(now))

    async def run(self) -> None:
        await asyncio.sleep(self._real_seconds_until(self.job.submit))
        progress = self._tracker.follow(self._work(attempt := 0))
        await self._scheduler.submit(progress.work)
        while not await self._runs_to_its_end(progress):
            await self._scheduler.remove_pods(progress.work)  # Ranks cannot go on without one.
            await progress.stopped.wait()
            progress = self._tracker.follow(self._work(attempt := attempt + 1))
            await self._scheduler.add_pods(progress.work)
        for each in progress.work.pods:
            path = f"{PODS}/{each['metadata']['name']}/status"
            with suppress(ApiError):  # It was evicted at its very end.
                await self._scheduler.sandbox.api.patch(path, {"status": {"phase": "Succeeded"}})
        await self._scheduler.remove(progress.work)

    async def _runs_to_its_end(self, progress: Progress) -> bool:
        await progress.running_or_disturbed.wait()
        if progress.disturbed.is_set():
            return False
        started = self._in_trace(progress.running.at)
        self._working_since = started + (self._scenario.restart_cost if self._evictions else 0)
        end = self._working_since + self.job.duration - self._saved
        await wait_at_most(self._real_seconds_until(end), progress.disturbed)
        if not progress.disturbed.is_set() or self._in_trace(progress.disturbed.at) >= end:
            self._finished_at = end
            return True
        stopped, interval = (
            self._in_trace(progress.disturbed.at),
            self._scenario.checkpoint_interval,
        )
        kept = self._worked_by(stopped) // interval * interval if interval else 0.0
        self._saved, self._working_since = self._saved + kept, None
        self.lost += stopped - started - kept
        self._evictions += 1
        return False

    def _work(self, attempt: int) -> Work:
        job, interval = self.job, self._scenario.checkpoint_interval
        names = (f"{job.name}-{attempt}-{rank}" for rank in range(job.pods))
        gpus = job.milli_gpu // CARD // job.pods
        pods = [pod(name, gpus, terminationGracePeriodSeconds=0) for name in names]
        interval = interval and interval / self._speed
        return Work(job.name, job.queue, pods, job.pods, interval, is_recreated=True)

    def _worked_by(self, now: float) -> float:
        return 0.0 if self._working_since is None else max(0.0, now - self._working_since)

    def _in_trace(self, real: float) -> float:
        return (real - self._began) * self._speed

    def _real_seconds_until(self, moment: float) -> float:
        return (moment - self._in_trace(time.perf_counter())) / self._speed
