"""What a service costs with two GPU models on offer, beside the best choice in hindsight."""

import argparse
import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from benchmarks.tables import Table
from benchmarks.traffic import SMALL, service_of
from gpuyard.model.nodes import PRICE
from gpuyard.model.pools import NodeGroup, Pool
from gpuyard.replay.model.history import History
from gpuyard.replay.model.trace import Scenario, ServiceTrace, Supply, machine
from gpuyard.replay.model.traffic import TICK, Rates
from gpuyard.replay.results.service_figures import figures_of
from gpuyard.replay.simulation.services.backend import Backend
from gpuyard.replay.simulation.simulator import replay

HOUR = 3600
MODELS = SLOW, FAST = "slow", "fast"
MOST = 24


class Case(NamedTuple):
    """The fast model's speed and price, where the slow one has 1 of each."""

    speed: float
    price: float
    is_rented: bool = True

    @property
    def prices(self) -> dict[str, float]:
        return {SLOW: 1.0, FAST: self.price}


class Result(NamedTuple):
    """The cost of one run and of its second half, and the share of requests that it met."""

    cost: float
    late_cost: float
    attainment: float


CASES = [
    *(Case(1.5, price) for price in (1.1, 2.5)),
    *(Case(2, price) for price in (0.8, 1.4, 2.2, 3.5)),
    *(Case(3, price) for price in (2, 6)),
    *(Case(2, price, is_rented=False) for price in (1.4, 3.5)),
]


def service_for(case: Case, hours: float, seed: int) -> ServiceTrace:
    """Return a load that starts once a node can be there, and swings by a quarter in two hours."""
    times = np.arange(0, hours * HOUR + 1, 60.0)
    rates = 16 * np.clip((times - 300) / 1200, 0, 1) * (1 + np.sin(times * math.pi / HOUR) / 4)
    profile = replace(SMALL, speed={SLOW: 0.25, FAST: 0.25 * case.speed})
    service = service_of(Rates(times, rates, 2000, 60, 0.3, seed), profile, ttft=2.5, itl=0.1)
    return replace(service, warm_up=1800)


def scenario_of(case: Case, service: ServiceTrace, most: Mapping[str, int]) -> Scenario:
    """Return a cluster that has, or can rent, so many nodes of each model, with one GPU each."""
    if not case.is_rented:
        nodes = [
            machine(f"{model}-{number}", 1, model, labels={PRICE: str(case.prices[model])})
            for model in most
            for number in range(most[model])
        ]
        return Scenario(nodes=nodes, jobs=[], services=[service])
    groups = (
        NodeGroup(name=it, max_nodes=most[it], price=case.prices[it], template=machine("", 1, it))
        for it in most
    )
    pool = Pool(name="cloud", consolidate_after=120, groups=tuple(groups))
    supplies = {f"cloud/{model}": Supply() for model in most}
    return Scenario(nodes=[], jobs=[], services=[service], pools=[pool], supplies=supplies)


def _spans(case: Case, history: History) -> Iterator[tuple[float, float, float]]:
    """Yield the start, end and price of whatever was paid for."""
    if case.is_rented:
        for each in history.rentals:
            yield each.launched, each.released or math.inf, each.group.price
    else:
        for run in history.services[0].runs:
            model = run.assignments[0][0].partition("-")[0]
            yield run.start, run.end or math.inf, case.prices[model]


def run(case: Case, service: ServiceTrace, most: Mapping[str, int]) -> Result:
    history, end = replay(scenario_of(case, service, most), "gpuyard"), service.traffic.end

    def cost(since: float) -> float:
        spans = _spans(case, history)
        return sum(max(min(b, end) - max(a, since), 0) * price for a, b, price in spans) / HOUR

    return Result(cost(0), cost(end / 2), figures_of(history.services[0]).attainment_after_warm_up)


def best_fixed(case: Case, service: ServiceTrace) -> tuple[int, int]:
    """Return the cheapest numbers of slow and fast replicas that meet the target throughout."""

    def meets(slow: int, fast: int) -> bool:
        backend, stream = Backend(service, 0, 0, service.ticks), service.traffic.stream()
        for model in [SLOW] * slow + [FAST] * fast:
            backend.open(model)
        allowed = service.scaler.slo.budget * service.traffic.rate(0, end) * end
        for now in np.arange(0, end + 1, 60 * TICK):
            backend.run(stream(now), now)
            if backend.answered - backend.met > allowed:
                return False
        backend.run(stream(math.inf), math.inf)
        return backend.met >= (1 - service.scaler.slo.budget) * backend.requests

    end, mixes = service.traffic.end, filter(any, product(range(MOST + 1), repeat=2))
    return next(it for it in sorted(mixes, key=lambda it: it[0] + it[1] * case.price) if meets(*it))


def measure(case: Case, hours: float, seed: int) -> list[str]:
    service = service_for(case, hours, seed)
    ours = run(case, service, dict.fromkeys(MODELS, MOST))
    alone = {model: run(case, service, {model: MOST}) for model in MODELS}
    slow, fast = best_fixed(case, service)
    fixed = (slow + fast * case.price) * hours
    best = min(*alone.values(), Result(fixed, fixed / 2, 1.0))
    return [
        "Pool" if case.is_rented else "Owned",
        f"{case.speed:g}",
        f"{case.price:g}",
        *(f"{it.cost:.1f}, {it.attainment:.1%}" for it in (ours, *alone.values())),
        f"{fixed:.1f} for {slow} and {fast}",
        f"{(ours.cost - ours.late_cost) / (best.cost - best.late_cost) - 1:+.0%}",
        f"{ours.cost / best.cost - 1:+.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=4)
    parser.add_argument("--seed", type=int, default=2)
    arguments = parser.parse_args()
    columns = "Nodes", "Speed", "Price", "Both on offer", "Slow alone", "Fast alone"
    table = Table(*columns, "Best fixed mix", "Over the best, first half", "Whole run")
    for case in CASES:
        table.add(*measure(case, arguments.hours, arguments.seed))


if __name__ == "__main__":
    main()
