"""How soon an owner that returns has its guarantee, and what that loses, beside the real peers."""

import argparse
import asyncio
import math
import random
import time
from contextlib import suppress
from typing import NamedTuple

from benchmarks.schedulers.bursts import warm_up
from benchmarks.schedulers.lineup import Lineup
from benchmarks.schedulers.progress import Progress, Tracker, tracking
from benchmarks.schedulers.scheduler import Scheduler, Setup, Team, Work
from benchmarks.tables import Table, ratios, with_range
from gpuyard.model.resources import GPU
from gpuyard.model.usage import HOUR
from gpuyard.sandbox.machines import gpu_nodes
from gpuyard.sandbox.manifests import pod

NODES, GPUS, GUARANTEE = 16, 128, 32
OWNER, BORROWER = Team("owner", GUARANTEE), Team("borrower", GUARANTEE)
SETUP = Setup([OWNER, BORROWER], unowned=GPUS - 2 * GUARANTEE, speed=1800)
BETWEEN_JOBS, AWAY_FOR = 180, HOUR // 2
PATIENCE = 10.0
# Each is the pods of a gang, and the GPUs of each pod.
BORROWED = [(2, 8)] * 2 + [(1, 8)] * 4 + [(1, 4)] * 6 + [(1, 2)] * 10 + [(1, 1)] * 20
RETURNING = [(2, 8), (1, 4), (1, 4), (1, 2), (1, 2), *[(1, 1)] * 4]


class Return(NamedTuple):
    """How long it took until all of the guarantee ran, and what that cost the borrower."""

    milliseconds: float
    gpu_hours_lost: float
    gpus_stopped: int
    gpus_in_use: int


def works_of(team: Team, shapes: list[tuple[int, int]], run: int) -> list[Work]:
    def work(name: str, pods: int, gpus: int) -> Work:
        ranks = [pod(f"{name}-{n}", gpus, terminationGracePeriodSeconds=0) for n in range(pods)]
        return Work(name, team.name, ranks, pods)

    return [work(f"{team.name}-{run}-{n}", *shape) for n, shape in enumerate(shapes)]


def gpus_of(work: Work) -> int:
    return sum(int(it["spec"]["containers"][0]["resources"]["limits"][GPU]) for it in work.pods)


async def until_running(progresses: list[Progress]) -> float:
    """Return when the last of them began to run, or infinity if that is past our patience."""
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE):
            await asyncio.gather(*(each.running.wait() for each in progresses))
            return max(each.running.at for each in progresses)
    return math.inf


async def one_return(scheduler: Scheduler, tracker: Tracker, run: int) -> Return:
    """Fill the cluster with a borrower's jobs, in an order drawn for the run, and return to it."""
    shapes = random.Random(run).sample(BORROWED, len(BORROWED))
    borrowed = list(map(tracker.follow, works_of(BORROWER, shapes, run)))
    for each in borrowed:
        await asyncio.gather(scheduler.submit(each.work), asyncio.sleep(BETWEEN_JOBS / SETUP.speed))
    await asyncio.gather(until_running(borrowed), asyncio.sleep(AWAY_FOR / SETUP.speed))
    # By the order of arrival, so that a slow scheduler is not charged for being slow twice.
    hours_run = {
        each: (AWAY_FOR + BETWEEN_JOBS * (len(borrowed) - number)) / HOUR
        for number, each in enumerate(borrowed)
        if each.running.is_set()
    }

    returning = list(map(tracker.follow, works_of(OWNER, RETURNING, run)))
    began = time.perf_counter()
    await asyncio.gather(*(scheduler.submit(each.work) for each in returning))
    took = await until_running(returning) - began
    # A gang that loses one pod loses all of its work.
    victims = [each for each in hours_run if each.disturbed.is_set()]
    await asyncio.gather(*(scheduler.remove(each.work) for each in (*borrowed, *returning)))
    await asyncio.gather(*(each.stopped.wait() for each in (*borrowed, *returning)))
    lost = sum(gpus_of(each.work) * hours_run[each] for each in victims)
    stopped, used = (sum(gpus_of(it.work) for it in works) for works in (victims, hours_run))
    return Return(1000 * took, lost, stopped, used)


async def returns(given: argparse.Namespace, kind: type[Scheduler], setup: Setup) -> list[Return]:
    async with (
        given.lineup.running(kind, gpu_nodes(NODES), setup) as scheduler,
        tracking(scheduler.sandbox.api) as tracker,
    ):
        await scheduler.remove(await warm_up(scheduler))
        return [await one_return(scheduler, tracker, run) for run in range(given.runs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Lineup.add_option(parser)
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    given.lineup.print_versions()
    columns = "Milliseconds", "GPU-hours lost", "GPUs stopped", "GPUs in use before"
    table, ours = Table("Scheduler", *columns, "Times our time", "Times our loss"), None
    for name, (kind, uses_option) in given.lineup.entries().items():
        found = asyncio.run(returns(given, kind, SETUP._replace(uses_option=uses_option)))
        figures = list(zip(*found, strict=True))
        ours = ours or figures
        table.add(name, *map(with_range, figures), *map(ratios, figures[:2], ours))


if __name__ == "__main__":
    main()
