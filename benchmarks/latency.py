"""How soon work starts on a real API server, beside the real peers and kube-scheduler."""

import argparse
import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import count, product

import numpy as np

from benchmarks.schedulers import bursts, meters
from benchmarks.schedulers.binds import watching
from benchmarks.schedulers.bursts import GANG, TEAM
from benchmarks.schedulers.kube_scheduler import KubeScheduler
from benchmarks.schedulers.lineup import Lineup
from benchmarks.schedulers.ours import Gpuyard
from benchmarks.schedulers.progress import tracking
from benchmarks.schedulers.scheduler import Scheduler, Setup, Team, Work
from benchmarks.tables import Table, ratios, with_range
from gpuyard.sandbox.machines import gpu_nodes
from gpuyard.sandbox.manifests import pod

NODES, AFTER_A_START = 100, 40
BUSY_TEAM, BACKLOG_GANG = "busy", 20
SETUP = Setup([Team(TEAM, 640), Team(BUSY_TEAM, 160, limit=160)], period=0.1)
COUNTED = "gangs timed"
PROBE = {"probe": "true"}
SINGLE_PODS, BETWEEN_PODS = 400, 0.025
LONGEST_SETTLING, LONGEST_PROBING = 45.0, 20.0

serial = count()


def gang_of(team: str, pods: int, labels: dict[str, str] | None = None) -> Work:
    name = f"train-{next(serial)}"
    ranks = [
        pod(f"{name}-{rank}", GANG, labels=labels, terminationGracePeriodSeconds=0)
        for rank in range(pods)
    ]
    return Work(name, team, ranks, pods)


async def times_to_run(scheduler: Scheduler, gangs: int) -> list[float]:
    """Submit gangs of whole nodes one at a time, each after the last has gone."""
    times, chance = list[float](), random.Random(gangs)
    deadline = time.perf_counter() + LONGEST_PROBING
    async with tracking(scheduler.sandbox.api, {"labelSelector": "probe"}) as tracker:
        while len(times) < gangs and time.perf_counter() < deadline:
            progress = tracker.follow(work := gang_of(TEAM, GANG, PROBE))
            began = time.perf_counter()
            await scheduler.submit(work)
            await asyncio.wait_for(progress.running.wait(), 300)
            times.append(progress.running.at - began)
            await scheduler.remove(work)
            await progress.stopped.wait()
            # At random, so that gangs do not keep step with a scheduler's cycle.
            await asyncio.sleep(chance.uniform(1, 2) * SETUP.period)
    return times


async def gang_times(given: argparse.Namespace, kind: type[Scheduler]) -> dict[str, list[float]]:
    setup = SETUP._replace(period=given.period)
    async with given.lineup.running(kind, gpu_nodes(NODES), setup) as scheduler:
        await times_to_run(scheduler, 2)  # It has then read the cluster.
        times = {"An idle cluster": await times_to_run(scheduler, given.gangs)}
        if given.waiting:
            await scheduler.hold()
            for _ in range(given.waiting // BACKLOG_GANG + 1):  # One of them fits in the limit.
                await scheduler.submit(gang_of(BUSY_TEAM, BACKLOG_GANG))
            await scheduler.release()
            await times_to_run(scheduler, 1)
            await meters.until_quiet(scheduler.sandbox.api, LONGEST_SETTLING)
            times[f"{given.waiting:,} pods wait"] = await times_to_run(scheduler, given.gangs)
        return times


async def pod_times(lineup: Lineup, kind: type[Scheduler]) -> dict[str, float]:
    async with lineup.running(kind, gpu_nodes(NODES), SETUP, runs_pods=False) as scheduler:
        await bursts.warm_up(scheduler)
        first = await bursts.seconds_to_bind(scheduler, bursts.in_gangs(AFTER_A_START))
        times = []
        async with watching(scheduler.sandbox) as binds:
            for _ in range(SINGLE_PODS):
                await asyncio.sleep(BETWEEN_PODS)
                began = time.perf_counter()
                await bursts.create(scheduler, bursts.plain(1))
                await binds.until(1)
                times.append(time.perf_counter() - began)
    single = {f"A single pod, {name}": figure for name, figure in percentiles(times).items()}
    return single | {f"{AFTER_A_START} pods after a start": 1000 * first}


def percentiles(seconds: Sequence[float]) -> dict[str, float]:
    """Return the median and p99 in milliseconds."""
    return dict(zip(["median", "p99"], 1000 * np.percentile(seconds, [50, 99]), strict=True))


async def measure_pods(given: argparse.Namespace) -> None:
    figures = defaultdict(lambda: defaultdict(list))
    for _, kind in product(range(given.runs), (Gpuyard, KubeScheduler)):
        for name, figure in (await pod_times(given.lineup, kind)).items():
            figures[name][kind].append(figure)
    table = Table("Milliseconds to bind", Gpuyard.name, KubeScheduler.name, "Ratio")
    for name, of_kind in figures.items():
        each = (with_range(it, ".1f") for it in of_kind.values())
        table.add(name, *each, ratios(*of_kind.values(), ".2f"))


async def measure_gangs(given: argparse.Namespace) -> None:
    figures = defaultdict(lambda: defaultdict(list))
    for _, kind in product(range(given.runs), given.lineup.all):
        for case, times in (await gang_times(given, kind)).items():
            for name, figure in (percentiles(times) | {COUNTED: len(times)}).items():
                figures[f"{case}, {name}"][kind].append(figure)
    names = (each.name for each in given.lineup.all)
    table = Table("Milliseconds to a running gang", *names, "The best peer's, times ours")
    for name, of_kind in figures.items():
        ours, *theirs = of_kind.values()
        is_compared = theirs and not name.endswith(COUNTED)
        ratio = ratios([*map(min, zip(*theirs, strict=True))], ours) if is_compared else ""
        table.add(name, *map(with_range, of_kind.values()), ratio)


def main() -> None:
    parts = {"pods": measure_pods, "gangs": measure_gangs}
    parser = argparse.ArgumentParser(description=__doc__)
    Lineup.add_option(parser)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--gangs", type=int, default=100, help="The most that are timed in a case")
    parser.add_argument("--waiting", type=int, default=10_000)
    parser.add_argument("--period", type=float, default=SETUP.period, help="Of KAI and Volcano")
    given = parser.parse_args()
    given.lineup.print_versions()
    for name in [given.only] if given.only else parts:
        asyncio.run(parts[name](given))


if __name__ == "__main__":
    main()
