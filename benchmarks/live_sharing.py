"""Philly's busiest days, played in compressed time under gpuyard and its real peers."""

import argparse
import asyncio
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks import team_traces
from benchmarks.schedulers.bursts import warm_up
from benchmarks.schedulers.lineup import Lineup
from benchmarks.schedulers.owner import Owner
from benchmarks.schedulers.progress import tracking
from benchmarks.schedulers.scheduler import Scheduler, Setup, Team
from benchmarks.sharing import KINDS_OF_JOB
from benchmarks.tables import Table
from gpuyard.kube.client.tasks import in_background
from gpuyard.model.queues import GPUS
from gpuyard.model.resources import CARD
from gpuyard.model.usage import DAY, HOUR
from gpuyard.replay.model.runs import Outcome
from gpuyard.replay.model.trace import Job, Scenario
from gpuyard.replay.simulation.simulator import replay
from gpuyard.sandbox.machines import gpu_nodes

ONE_JOB_IN, NODES = 4, 20
LEAD_IN = 2 * HOUR
"""The jobs that were under way when the day began arrive over this time before it."""
END = LEAD_IN + DAY


class Result(NamedTuple):
    """The mean delay in seconds by the end of the day, and the GPU-hours that evictions lost."""

    delay: float
    lost: float
    evictions: int


def gpu_time_in(day: int, job: Job) -> float:
    overlap = min(job.submit + job.duration, (day + 1) * DAY) - max(job.submit, day * DAY)
    return job.milli_gpu * max(overlap, 0)


def busiest_days(jobs: list[Job]) -> list[int]:
    """Return the days, those first on which the jobs would use the most if none waited."""
    days = range(int(max(job.submit for job in jobs) // DAY) + 1)
    return sorted(days, key=lambda day: -sum(gpu_time_in(day, job) for job in jobs))


def scenario_of(jobs: list[Job], day: int, kind: str) -> Scenario:
    """Return a part of the day's jobs, taken evenly by their GPU time so that the load is kept."""
    use = partial(gpu_time_in, day)
    chosen = sorted(filter(use, jobs), key=use)[ONE_JOB_IN // 2 :: ONE_JOB_IN]
    chosen.sort(key=lambda job: job.submit)
    under_way = sum(job.submit < day * DAY for job in chosen)
    _, is_preemptible, interval = KINDS_OF_JOB[kind]

    def moved(number: int, job: Job) -> Job:
        since = job.submit - day * DAY
        submit = LEAD_IN + since if since >= 0 else LEAD_IN * number / under_way
        left = job.duration + min(since, 0)
        return replace(job, submit=submit, duration=left, cancelled=END, preemptible=is_preemptible)

    scenario = team_traces.scenario_of([moved(*each) for each in enumerate(chosen)], NODES)
    return replace(scenario, checkpoint_interval=interval, grace_period=0.0)


def replayed(scenario: Scenario, policy: str) -> Result:
    records = replay(scenario, policy).records
    lost = sum(each.lost * each.milli_gpu / CARD for each in records) / HOUR
    evictions = sum(run.outcome is Outcome.EVICTED for each in records for run in each.runs)
    return Result(fmean(each.delay for each in records), lost, evictions)


def played(given: argparse.Namespace, scenario: Scenario, name: str) -> Result:
    return asyncio.run(play(given, scenario, *given.lineup.entries()[name]))


async def play(
    given: argparse.Namespace, scenario: Scenario, kind: type[Scheduler], uses_option: bool
) -> Result:
    teams = [Team(each.name, each.guarantee[GPUS] // CARD) for each in scenario.queues]
    unowned = scenario.gpus - sum(each.guarantee for each in teams)
    setup = Setup(teams, unowned, speed=given.speed, uses_option=uses_option)
    async with (
        given.lineup.running(kind, gpu_nodes(NODES), setup) as scheduler,
        tracking(scheduler.sandbox.api) as tracker,
        in_background(tasks := asyncio.TaskGroup()),
    ):
        await scheduler.remove(await warm_up(scheduler))
        began = time.perf_counter()
        owners = [Owner(job, scenario, scheduler, tracker, began) for job in scenario.jobs]
        for each in owners:
            tasks.create_task(each.run())
        await asyncio.sleep(END / given.speed)
        lost = sum(each.lost * each.job.milli_gpu / CARD for each in owners) / HOUR
        evictions = sum(each.evictions for each in owners)
        return Result(fmean(each.delay(END) for each in owners), lost, evictions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="philly.csv")
    Lineup.add_option(parser)
    parser.add_argument("--days", type=int, nargs="+", default=[1, 2, 3], help="1 is the busiest")
    parser.add_argument("--speed", type=float, default=1200)
    parser.add_argument(
        "--jobs", nargs="+", choices=KINDS_OF_JOB, default=["plain", "checkpointing"]
    )
    parser.add_argument("--at-once", type=int, default=2, help="Clusters that run side by side")
    given = parser.parse_args()
    given.lineup.print_versions()

    jobs, names = team_traces.jobs_of(given.trace, [9, 10]), list(given.lineup.entries())
    days = busiest_days(jobs)
    scenarios = {
        (rank, kind): scenario_of(jobs, days[rank - 1], kind)
        for rank, kind in product(given.days, given.jobs)
    }
    columns = "Mean delay, s", "Times ours", "GPU-hours lost", "Evictions"
    table = Table("Day", "Jobs", "Scheduler", *columns)
    with ProcessPoolExecutor(given.at_once) as pool:
        live = {case: pool.map(partial(played, given, it), names) for case, it in scenarios.items()}
        for case, scenario in scenarios.items():
            results = dict(zip(names, live[case], strict=True))
            results |= {f"`{it}` in replay": replayed(scenario, it) for it in ("gpuyard", "stack")}
            for name, (delay, lost, evictions) in results.items():
                ratio = f"{delay / results[names[0]].delay:.2f}"
                table.add(*case, name, f"{delay:,.0f}", ratio, f"{lost:,.0f}", evictions)


if __name__ == "__main__":
    main()
