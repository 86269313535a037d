"""Prefill and decode as two services, while the mix of prompt and answer lengths shifts."""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from benchmarks.machines import machines
from benchmarks.tables import Table
from benchmarks.traffic import service_of
from gpuyard.model.services import Role
from gpuyard.replay.model.baselines import FixedSettings
from gpuyard.replay.model.history import PairRecord
from gpuyard.replay.model.trace import KvTransfer, Scenario, ServiceTrace
from gpuyard.replay.model.traffic import Requests
from gpuyard.replay.results.service_figures import figures_of, figures_of_pair
from gpuyard.replay.results.timelines import replicas
from gpuyard.replay.simulation.simulator import replay

# The mean tokens of a prompt and of an answer.
CHAT, SUMMARIES, REASONING = (2000, 400), (8000, 100), (1000, 3000)
RATE, SPREAD, TTFT, ITL = 12.0, 0.3, 1.0, 0.025


class Case(NamedTuple):
    """How many seconds a change of the mix takes, and the speed of each replica's link."""

    name: str
    shift: float
    gigabits: float = 200.0


CASES = [Case("Over 20 min", 1200), Case("Over 5 min", 300), Case("The same at 50 Gb/s", 300, 50)]


def shifting(shift: float, phase: float, seed: int) -> Requests:
    """Return a steady rate that passes from chat to summaries, to reasoning, and back to chat."""
    rng, kinds = np.random.default_rng(seed), np.array([CHAT, SUMMARIES, REASONING, CHAT])
    end = phase * len(kinds)
    times = np.sort(rng.uniform(0, end, rng.poisson(RATE * end)))
    # During a shift, each request is of the new kind with a chance that rises evenly.
    kind = (times + shift * (rng.random(len(times)) - 0.5)) // phase
    sigma = np.sqrt(np.log1p(SPREAD**2))
    lengths = kinds[kind.astype(int).clip(0, len(kinds) - 1)]
    lengths = lengths * rng.lognormal(-(sigma**2) / 2, sigma, lengths.shape)
    prompts, outputs = lengths.round().clip(1).astype(np.int64).T
    return Requests(times, prompts, outputs)


def pair_for(traffic: Requests, gigabits: float = 200.0) -> list[ServiceTrace]:
    """Return the two halves, each with the targets of the whole."""
    whole = service_of(traffic, ttft=TTFT, itl=ITL)
    prefill, decode = (
        replace(whole, scaler=replace(whole.scaler, name=str(role), role=role))
        for role in (Role.PREFILL, Role.DECODE)
    )
    link = KvTransfer(gigabits * 1e9 / 8, 0.005)
    return [prefill, replace(decode, prefill=prefill.scaler.name, kv_transfer=link)]


def run(halves: list[ServiceTrace], policy: str) -> PairRecord:
    return replay(Scenario(nodes=machines(10), jobs=[], services=halves), policy).pairs[0]


def best_keda(halves: list[ServiceTrace]) -> PairRecord:
    """Tune each half to half of the pair's error budget."""
    scalers = (replace(it.scaler, slo=replace(it.scaler.slo, percentile=99.5)) for it in halves)
    return run([replace(it, scaler=n) for it, n in zip(halves, scalers, strict=True)], "keda")


def best_fixed(halves: list[ServiceTrace]) -> PairRecord:
    """Start from the fewest with which each half meets its target, and add until the pair does."""

    def sized(sizes: list[int]) -> PairRecord:
        fixed = map(FixedSettings, sizes)
        return run([replace(it, fixed=n) for it, n in zip(halves, fixed, strict=True)], "fixed")

    def met(pair: PairRecord) -> float:
        return figures_of_pair(pair).attainment_after_warm_up

    best = run(halves, "fixed")
    while met(best) < 0.99:
        prefill, decode = (len(each.runs) for each in best[:2])
        more = max(sized([prefill + 1, decode]), sized([prefill, decode + 1]), key=met)
        if met(more) <= met(best):
            break
        best = more
    return best


def measure(case: Case, phase: float, seed: int) -> Iterator[list[str]]:
    halves = pair_for(shifting(case.shift, phase, seed), case.gigabits)
    pairs = {"gpuyard": run(halves, "gpuyard"), "`keda`": best_keda(halves)}
    for name, pair in (pairs | {"`fixed`": best_fixed(halves)}).items():
        figures, middles = figures_of_pair(pair), phase * (np.arange(3) + 0.5)
        sizes = ([replicas(it, np.array([at, at + 1]))[0] for it in pair[:2]] for at in middles)
        yield [
            case.name,
            name,
            f"{figures.attainment_after_warm_up:.2%}",
            *(f"{figures_of(each).attainment_after_warm_up:.2%}" for each in pair[:2]),
            f"{figures.gpu_hours:.1f}",
            ", ".join(f"{prefill:.0f}+{decode:.0f}" for prefill, decode in sizes),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--phase", type=float, default=1800, help="the seconds of each mix")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    columns = "Shift", "Policy", "Both met", "Prefill alone", "Decode alone", "GPU-hours"
    table = Table(*columns, "Replicas in chat, summaries, reasoning")
    for case in CASES:
        for row in measure(case, arguments.phase, arguments.seed):
            table.add(*row)


if __name__ == "__main__":
    main()
