"""GPU-hours and attainment of one service, beside the best `keda` and `fixed` in hindsight."""

import argparse
import dataclasses
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from benchmarks import traffic
from benchmarks.machines import machines
from benchmarks.tables import Table
from benchmarks.traffic import DAY, LARGE, bursts, noisy, servegen, service_of, steady
from gpuyard.replay.model.history import ServiceRecord
from gpuyard.replay.model.trace import Scenario, ServiceTrace
from gpuyard.replay.model.traffic import TICK, Rates
from gpuyard.replay.results.service_figures import attainment_in, replica_seconds
from gpuyard.replay.simulation.services.hindsight import Hindsight
from gpuyard.replay.simulation.simulator import replay

Ticks = NDArray[np.bool_]

# A burst is new if its work over three ticks is this many times the most of any before.
_NEW_BURST, _BURST_TICKS = 1.25, 3
_DAYS_OF_HISTORY = 2
_STARTS = {"hours": [15, 60, 600], "days": [60, 600], "pattern": [600], "images": [60]}


class Case(NamedTuple):
    """One service and its traffic, to replay under each autoscaler."""

    name: str
    service: ServiceTrace
    counted_from: float = 0.0
    """The seconds of traffic that serve only as gpuyard's history."""

    def excused(self, replayed: ServiceTrace) -> Ticks:
        """Whole days are excused nothing, since every morning is then larger than any before."""
        is_short = self.service.traffic.end - self.service.traffic.begin < DAY / 2
        return in_new_bursts(replayed) if is_short else np.zeros(replayed.ticks, bool)


def short_cases(data: Path, seed: int) -> Iterator[tuple[str, ServiceTrace]]:
    yield "Azure, 70B", service_of(traffic.azure(data), LARGE, 1.0, 0.075)
    yield "Mooncake", traffic.mooncake(data)
    yield "Bursts 1 to 4 min apart", service_of(bursts(seed, (60, 240)))
    yield "Bursts about 5 min apart", service_of(bursts(seed, (200, 400)))
    yield "Bursts about 15 min apart", service_of(bursts(seed, (600, 1200)))
    yield "Bursts of minutes", service_of(bursts(seed, (300, 900), (60, 240), (40, 90), 20))
    yield "Noise of 30%, varied lengths", service_of(noisy(steady(seed, 60, spread=1.0), 0.3))


def with_noise(name: str, rates: Rates) -> list[tuple[str, ServiceTrace]]:
    return [(name, service_of(rates)), (f"{name}, noisy", service_of(noisy(rates)))]


def cases(data: Path, part: str, given: argparse.Namespace) -> Iterator[Case]:
    history = 0.0
    if part == "hours":
        found = list(short_cases(data, given.seed))
    elif part == "days":
        days = ((f"ServeGen's day {day}", servegen(data, day, day)) for day in given.days)
        found = [each for name, rates in days for each in with_noise(name, rates)]
    elif part == "pattern":
        history = _DAYS_OF_HISTORY * DAY
        rates = traffic.working_days(_DAYS_OF_HISTORY + 1, given.seed)
        found = with_noise("A working day, after two others", rates)
    else:
        found = [("Alibaba's images, 2 days", traffic.pictures(data, 20, 21))]
    for name, service in found:
        for start in given.starts or _STARTS[part]:
            yield Case(name, replace(service, start_time=start), history)


def in_new_bursts(service: ServiceTrace) -> Ticks:
    """Return the ticks from each burst that is larger than any before, until it can be served.

    A burst is new for as long as a start takes, and its last requests time out after that.
    """
    stream, begin = service.traffic.stream(), service.traffic.begin
    arrivals = (stream(begin + TICK * (tick + 1)) for tick in range(service.ticks))
    work = np.array([prompts.sum() + 3 * outputs.sum() for _, prompts, outputs in arrivals])
    work = np.convolve(work, np.ones(_BURST_TICKS))[: len(work)]
    lag, length = int(service.start_time / TICK) + 3, int(service.timeout / TICK)
    known = np.concatenate([np.zeros(lag), np.maximum.accumulate(work)])[: len(work)]
    is_new = work > _NEW_BURST * known
    excused = np.zeros(len(work), bool)
    for tick in np.flatnonzero(is_new):
        excused[max(tick - _BURST_TICKS, 0) : tick + length + 1] = True
    return excused


def run(service: ServiceTrace, policy: str) -> ServiceRecord:
    nodes = machines(5 * service.profile.gpus)
    return replay(Scenario(nodes=nodes, jobs=[], services=[service]), policy).services[0]


def gpu_hours(record: ServiceRecord, since: float) -> float:
    return replica_seconds(record, since) * record.service.profile.gpus / 3600


def last_part(case: Case) -> ServiceTrace:
    """Return the service for a baseline, which has no use for more than an hour of history."""
    whole = case.service.traffic
    if not case.counted_from:
        return case.service
    assert isinstance(whole, Rates)
    begin = whole.begin + case.counted_from - 3600
    times = np.array([begin, *whole.times[whole.times > begin]])
    part = dataclasses.replace(whole, times=times, rates=np.interp(times, whole.times, whole.rates))
    return replace(case.service, traffic=part, warm_up=3600)


def ours(case: Case) -> tuple[float, float, float]:
    """Return gpuyard's attainment with and without the excused ticks, and its GPU-hours."""
    service = replace(case.service, warm_up=case.counted_from or case.service.warm_up)
    record, counted = run(service, "gpuyard"), service.after_warm_up
    hours = gpu_hours(record, service.traffic.begin + case.counted_from)
    return (
        attainment_in(counted, record),
        attainment_in(counted & ~case.excused(service), record),
        hours,
    )


def theirs(case: Case, policy: str) -> tuple[float, float, str]:
    """Return a tuned baseline's attainment, GPU-hours and settings. It is excused the same."""
    service = last_part(case)
    counted = service.after_warm_up & ~case.excused(service)
    hindsight = Hindsight(service, None, counted)
    if policy == "keda":
        record = run(replace(service, keda=hindsight.keda()), policy)
    else:
        record = run(replace(service, fixed=hindsight.fixed()), policy)
    hours = gpu_hours(record, case.service.traffic.begin + case.counted_from)
    return attainment_in(counted, record), hours, str(record.settings)


def compare(case: Case) -> list[str]:
    met, met_if_excused, hours = ours(case)
    keda_met, keda_hours, settings = theirs(case, "keda")
    _, fixed_hours, _ = theirs(case, "fixed")
    return [
        case.name,
        f"{case.service.start_time:g} s",
        f"{met_if_excused:.2%}",
        f"{met:.2%}",
        f"{hours:,.1f}",
        f"{hours / keda_hours:.2f}",
        f"{hours / fixed_hours:.2f}",
        f"{keda_met:.2%} for {keda_hours:,.1f}: {settings}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="laid out as docs/benchmarks.md says")
    parts = list(_STARTS)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--days", type=int, nargs="+", default=[2, 12])
    parser.add_argument("--starts", type=float, nargs="+", help="in seconds")
    parser.add_argument("--seed", type=int, default=101)
    parser.add_argument("--processes", type=int, default=2)
    given = parser.parse_args()
    chosen = [each for part in given.parts for each in cases(given.data, part, given)]
    columns = (
        "Case",
        "Start",
        "Met",
        "Met, none excused",
        "GPU-hours",
        "Of `keda`'s",
        "Of `fixed`'s",
    )
    table = Table(*columns, "The best `keda`")
    with ProcessPoolExecutor(given.processes) as pool:
        for row in pool.map(compare, chosen):
            table.add(*row)


if __name__ == "__main__":
    main()
