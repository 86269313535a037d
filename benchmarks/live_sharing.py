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
from benchmarks.schedulers.ours import Gpuyard
from benchmarks.schedulers.owner import Owner
from benchmarks.schedulers.progress import tracking
from benchmarks.schedulers.scheduler import Scheduler, Setup, Team
from benchmarks.sharing import KINDS_OF_JOB
from benchmarks.tables import Table, ratios
from gpuyard.kube.client.tasks import in_background
from gpuyard.model.queues import GPUS
from gpuyard.model.resources import CARD
from gpuyard.model.usage import DAY, HOUR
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
    return Result(fmean(each.delay for each in records), lost)


def played(given: argparse.Namespace, name: str, scenario: Scenario) -> Result:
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
        return Result(fmean(each.delay(END) for each in owners), lost)


def print_table(kind: str, days: list[int], results: dict[str, list[Result]]) -> None:
    by_day = (f"Day {each}" for each in days)
    table = Table(KINDS_OF_JOB[kind][0], *by_day, "Mean", "Times ours", "GPU-hours lost")
    ours = [each.delay for each in results[Gpuyard.name]]
    for name, of_days in results.items():
        delays, lost = zip(*of_days, strict=True)
        seconds = (f"{each:,.0f}" for each in (*delays, fmean(delays)))
        table.add(name, *seconds, ratios(delays, ours, ".2f"), f"{fmean(lost):,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="philly.csv")
    Lineup.add_option(parser)
    parser.add_argument("--days", type=int, nargs="+", default=range(1, 7), help="1 is the busiest")
    parser.add_argument("--speed", type=float, default=600)
    parser.add_argument(
        "--jobs", nargs="+", choices=KINDS_OF_JOB, default=["plain", "checkpointing"]
    )
    parser.add_argument("--at-once", type=int, default=3, help="Clusters that run side by side")
    parser.add_argument("--only", nargs="+", help="Names of peers, such as Volcano")
    given = parser.parse_args()
    names = list(dict.fromkeys([Gpuyard.name, *(given.only or given.lineup.entries())]))
    if unknown := set(names).difference(given.lineup.entries()):
        parser.error(f"--only: {unknown.pop()} is none of {', '.join(given.lineup.entries())}")
    given.lineup.print_versions()

    jobs = team_traces.jobs_of(given.trace, [9, 10])
    busiest = busiest_days(jobs)
    scenarios = {
        kind: [scenario_of(jobs, busiest[rank - 1], kind) for rank in given.days]
        for kind in given.jobs
    }
    with ProcessPoolExecutor(given.at_once) as pool:
        # Clusters that run side by side play different days, so that their bursts do not meet.
        live = {
            (kind, name): pool.map(partial(played, given, name), scenarios[kind])
            for kind, name in product(given.jobs, names)
        }
        for kind, days in scenarios.items():
            results = {name: list(live[kind, name]) for name in names}
            for policy in "gpuyard", "stack":
                results[f"`{policy}` in replay"] = [replayed(each, policy) for each in days]
            print_table(kind, given.days, results)


if __name__ == "__main__":
    main()
