"""The GPUs that a shifting mix of small models and training needs, repartitioned or fixed."""

import argparse
import math
import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations_with_replacement, count
from statistics import mean
from typing import NamedTuple

import highspy
import numpy as np

from benchmarks.tables import Table
from gpuyard.model import mig
from gpuyard.model.layouts import OPT_IN, Layout
from gpuyard.model.mig import Geometry
from gpuyard.model.nodes import Node
from gpuyard.model.repartitioning import as_repartitioned
from gpuyard.model.resources import CARD
from gpuyard.model.settings import Settings
from gpuyard.replay.inputs.gpu_spec import equipped
from gpuyard.replay.model.trace import Job, Scenario, machine, requirements_of
from gpuyard.replay.simulation.simulator import replay

HOUR, DAY = 3600.0, 86_400.0
MODEL, CARDS = "A100-80GB", 8
PROFILES = "1g.10gb", "2g.20gb", "3g.40gb"
WHOLE = "whole"
# The target: this share of each kind of work starts within this time.
SHARE, PATIENCE = 0.95, 900.0


def workload(seed: int, days: int, peak: float, swing: float) -> list[Job]:
    """Return jobs in which small models peak by day and training by night, at about `peak` GPUs."""
    rng, jobs = random.Random(seed), []
    favourites = [[rng.uniform(0.2, 1) for _ in PROFILES] for _ in range(days)]

    def arrivals(
        phase: float, mean_gpus: float, mean_hours: float
    ) -> Iterator[tuple[float, float]]:
        now = 0.0
        while (now := now + rng.expovariate(peak / mean_gpus / mean_hours / HOUR)) < days * DAY:
            if rng.random() < 1 - swing * (1 + math.cos(2 * math.pi * (now / DAY + phase))) / 2:
                yield now, mean_hours * HOUR * rng.lognormvariate(-0.125, 0.5)

    for submit, duration in arrivals(0, 2 / 7, 1):
        (profile,) = rng.choices(PROFILES, favourites[int(submit // DAY)])
        requirements = requirements_of(CARD, mig=profile)
        jobs.append(Job(name=profile, submit=submit, duration=duration, requirements=requirements))
    for submit, duration in arrivals(0.5, 3.75, 2):
        requirements = requirements_of(rng.choice([1, 2, 4, 8]) * CARD)
        jobs.append(Job(name=WHOLE, submit=submit, duration=duration, requirements=requirements))
    return jobs


class Result(NamedTuple):
    """The on-time share of the kind of job that fares worst, the mean delay, and the changes."""

    share: float
    delay: float
    repartitions: int


def promptness(nodes: list[Node], jobs: list[Job], mixes: bool = False) -> Result:
    scenario = Scenario(nodes=nodes, jobs=jobs, settings=Settings(mixes_layouts=mixes))
    history = replay(scenario, "gpuyard")
    late = Counter(
        it.job.name for it in history.records if it.state != "finished" or it.delay > PATIENCE
    )
    shares = (1 - late[kind] / n for kind, n in Counter(job.name for job in jobs).items())
    return Result(min(shares), mean(it.delay for it in history.records), history.reshapes)


def least(is_enough: Callable[[int], bool], guess: int) -> int:
    while not is_enough(guess):
        guess += max(1, guess // 8)
    while guess > 1 and is_enough(guess - 1):
        guess -= 1
    return guess


def nodes_with(geometries: list[Geometry], labels: dict[str, str] | None = None) -> list[Node]:
    geometries = [*geometries, *[()] * (-len(geometries) % CARDS)]
    bare = (
        equipped(machine(f"n{it:03}", CARDS, MODEL, labels=labels), None, None) for it in count()
    )
    layouts = (
        Layout(tuple(geometries[it : it + CARDS])) for it in range(0, len(geometries), CARDS)
    )
    return [as_repartitioned(node, layout) for layout, node in zip(layouts, bare, strict=False)]


def best_fixed(jobs: list[Job], guess: int) -> tuple[int, float]:
    """Return the fewest cards that any fixed layout needs in hindsight, and its on-time share.

    A fixed layout keeps the kinds apart, so each can be sized alone. It need not fill a node.
    """
    needed, shares = [], []
    for kind in (*PROFILES, WHOLE):
        own = [job for job in jobs if job.name == kind]

        def share(units: int, kind: str = kind, own: list[Job] = own) -> float:
            if kind != WHOLE:
                return promptness(nodes_with([(kind,)] * units), own).share
            sizes = [CARDS] * (units // CARDS) + [units % CARDS]
            return promptness([machine(f"n{n:03}", it) for n, it in enumerate(sizes)], own).share

        sizes = range(1, 4 * guess)
        needed.append(sizes[bisect_left(sizes, True, key=lambda units: share(units) >= SHARE)])
        shares.append(share(needed[-1]))
    return needed[-1] + fewest_cards(needed[:-1]), min(shares)


def fewest_cards(partitions: list[int]) -> int:
    geometries = (
        it for size in range(1, 8) for it in combinations_with_replacement(PROFILES, size)
    )
    legal = [geometry for geometry in geometries if mig.is_legal(mig.MODELS[MODEL], geometry)]
    solver = highspy.Highs()
    solver.silent()
    cards = solver.addIntegrals(len(legal))
    for profile, wanted in zip(PROFILES, partitions, strict=True):
        solver.addConstr(
            (cards * np.array([geometry.count(profile) for geometry in legal])).sum() >= wanted
        )
    solver.minimize(cards.sum())
    return round(solver.getObjectiveValue())


def repartitioned(jobs: list[Job], guess: int) -> list[str]:
    """Return the GPUs that stock and mixed layouts need, and both delays on the former's."""

    @cache
    def run(nodes: int, mixes: bool) -> Result:
        return promptness(nodes_with([()] * CARDS * nodes, {OPT_IN: "true"}), jobs, mixes)

    stock = least(lambda nodes: run(nodes, False).share >= SHARE, guess // CARDS)
    mixed = least(lambda nodes: run(nodes, True).share >= SHARE, stock)
    needs = [(stock, run(stock, False)), (mixed, run(mixed, True))]
    return [
        *(f"{n * CARDS} ({it.share:.1%}, {it.repartitions} changes)" for n, it in needs),
        ", ".join(f"{run(stock, mixes).delay:.1f}" for mixes in (False, True)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[4, 5, 6])
    parser.add_argument("--days", type=int, default=2)
    parser.add_argument("--peak", type=int, default=96, help="GPUs that each kind uses at most")
    parser.add_argument("--swing", type=float, nargs="+", default=[0.9, 0.5])
    arguments = parser.parse_args()

    layouts = "Best fixed layout", "Stock layouts", "Mixed layouts"
    table = Table("Swing", "Seed", "Jobs", *layouts, "Mean delay: stock, mixed")
    for swing in arguments.swing:
        for seed in arguments.seeds:
            jobs = workload(seed, arguments.days, arguments.peak, swing)
            fixed, share = best_fixed(jobs, arguments.peak)
            ours = repartitioned(jobs, int(fixed * (1 - swing / 4)))
            table.add(f"{swing:.0%}", seed, f"{len(jobs):,}", f"{fixed} ({share:.1%})", *ours)


if __name__ == "__main__":
    main()
