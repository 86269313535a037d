"""How soon an owner that returns has its guarantee, and what that loses, beside the real peers."""

import argparse
import asyncio
import random
import time
from collections import defaultdict

from benchmarks.schedulers.lineup import Lineup
from benchmarks.schedulers.progress import Progress, Tracker, tracking, warm_up
from benchmarks.schedulers.scheduler import Scheduler, Setup, Team, Work
from benchmarks.tables import Table, with_range
from gpuyard.model.resources import GPU
from gpuyard.sandbox.machines import gpu_nodes
from gpuyard.sandbox.manifests import pod

NODES, GPUS, GUARANTEE = 16, 128, 32
OWNER, BORROWER = Team("owner", GUARANTEE), Team("borrower", GUARANTEE)
SETUP = Setup([OWNER, BORROWER], unowned=GPUS - 2 * GUARANTEE, speed=1800)
FILLED_IN = 3 * 3600 / SETUP.speed
PATIENCE = 20.0
# Each is the pods of a gang, and the GPUs of each pod.
BORROWED = [(2, 8)] * 2 + [(1, 8)] * 4 + [(1, 4)] * 6 + [(1, 2)] * 10 + [(1, 1)] * 20
RETURNING = [(2, 8), (1, 4), (1, 4), (1, 2), (1, 2), *[(1, 1)] * 4]


def works_of(team: Team, shapes: list[tuple[int, int]], run: int) -> list[Work]:
    def work(name: str, pods: int, gpus: int) -> Work:
        ranks = [pod(f"{name}-{n}", gpus, terminationGracePeriodSeconds=0) for n in range(pods)]
        return Work(name, team.name, ranks, pods)

    return [work(f"{team.name}-{run}-{n}", *shape) for n, shape in enumerate(shapes)]


def gpus_of(work: Work) -> int:
    return sum(int(it["spec"]["containers"][0]["resources"]["limits"][GPU]) for it in work.pods)


async def until_running(progresses: list[Progress]) -> bool:
    """Return whether all of them ran within the patience."""
    waiting = [asyncio.create_task(each.running.wait()) for each in progresses]
    _, late = await asyncio.wait(waiting, timeout=PATIENCE)
    for each in late:
        each.cancel()
    return not late


async def one_return(scheduler: Scheduler, tracker: Tracker, run: int) -> dict[str, float]:
    """Fill the cluster with a borrower's jobs, in an order drawn for the run, and return to it."""
    shapes = random.Random(run).sample(BORROWED, len(BORROWED))
    borrowed = list(map(tracker.follow, works_of(BORROWER, shapes, run)))
    for each in borrowed:
        await asyncio.gather(scheduler.submit(each.work), asyncio.sleep(FILLED_IN / len(borrowed)))
    await asyncio.sleep(FILLED_IN / 3)

    returning = list(map(tracker.follow, works_of(OWNER, RETURNING, run)))
    began = time.perf_counter()
    await asyncio.gather(*(scheduler.submit(each.work) for each in returning))
    has_all = await until_running(returning)
    ended = max(each.running.at for each in returning) if has_all else float("inf")
    # A gang that loses one pod loses all of its work.
    victims = [each for each in borrowed if each.running.is_set() and each.disturbed.is_set()]
    lost = sum(gpus_of(it.work) * (it.disturbed.at - it.running.at) for it in victims)
    figures = {
        "Milliseconds until all of the guarantee runs": 1000 * (ended - began),
        "GPU-hours lost": lost * SETUP.speed / 3600,
        "GPUs of the jobs that were stopped": sum(gpus_of(each.work) for each in victims),
        "GPUs in use before": sum(gpus_of(it.work) for it in borrowed if ran_before(it, began)),
    }
    await asyncio.gather(*(scheduler.remove(each.work) for each in (*borrowed, *returning)))
    await asyncio.gather(*(each.stopped.wait() for each in (*borrowed, *returning)))
    return figures


def ran_before(progress: Progress, moment: float) -> bool:
    return progress.running.is_set() and progress.running.at < moment


async def measure(given: argparse.Namespace) -> None:
    figures = defaultdict(lambda: defaultdict(list))
    for kind in given.lineup.all:
        async with (
            given.lineup.running(kind, gpu_nodes(NODES), SETUP) as scheduler,
            tracking(scheduler.sandbox.api) as tracker,
        ):
            await warm_up(scheduler, tracker)
            for run in range(given.runs):
                for name, figure in (await one_return(scheduler, tracker, run)).items():
                    figures[name][kind].append(figure)
    table = Table("An owner returns", *(each.name for each in given.lineup.all))
    for name, of_kind in figures.items():
        table.add(name, *map(with_range, of_kind.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Lineup.add_option(parser)
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    given.lineup.print_versions()
    asyncio.run(measure(given))


if __name__ == "__main__":
    main()
