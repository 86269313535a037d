"""How replay's time grows with a longer history, and with a larger cluster."""

import argparse
import resource
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from benchmarks.tables import Table
from benchmarks.team_traces import jobs_of, scenario_of
from gpuyard.replay.model.trace import Job, Scenario
from gpuyard.replay.results.summary import summarise
from gpuyard.replay.simulation.simulator import replay

DAY = 86_400.0
# Copies that arrived in one instant would be planned together, and so cost less than real jobs.
APART = 61.7


def repeated(jobs: list[Job], times: int, every: float) -> list[Job]:
    return [
        replace(job, name=f"{job.name}-{copy}", submit=job.submit + copy * every)
        for copy in range(times)
        for job in jobs
    ]


def longer(trace: Path, times: int, nodes: int) -> Scenario:
    """Repeat September and October. What one round leaves undone goes into the next."""
    return scenario_of(repeated(jobs_of(trace, [9, 10]), times, 61 * DAY), nodes)


def larger(trace: Path, times: int, nodes: int, days: float) -> Scenario:
    jobs = [job for job in jobs_of(trace, [10]) if job.submit < days * DAY]
    return scenario_of(repeated(jobs, times, APART), times * nodes)


def measure(scenario: Scenario) -> tuple[float, int]:
    """Return the processor time and the evictions of a replay."""
    began, ended = time.process_time(), 0

    def tell() -> None:
        nonlocal ended
        if not (ended := ended + 1) % (len(scenario.jobs) // 10):
            print(f"{ended:,} jobs in {time.process_time() - began:.0f} s", file=sys.stderr)

    history = replay(scenario, "gpuyard", on_progress=tell)
    figures = summarise(scenario, {"gpuyard": history}).policies["gpuyard"]
    return time.process_time() - began, figures.evictions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="philly.csv")
    parser.add_argument("growth", choices=["longer", "larger"])
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--nodes", type=int, default=80)
    parser.add_argument("--days", type=float, default=2, help="of October, for `larger`")
    arguments = parser.parse_args()

    table = Table("Times", "Nodes", "Jobs", "Evictions", "Seconds", "Peak memory")
    for times in sorted(arguments.times):
        if arguments.growth == "longer":
            scenario = longer(arguments.trace, times, arguments.nodes)
        else:
            scenario = larger(arguments.trace, times, arguments.nodes, arguments.days)
        seconds, evictions = measure(scenario)
        counts = (f"{it:,}" for it in (len(scenario.nodes), len(scenario.jobs), evictions))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        table.add(times, *counts, f"{seconds:.1f}", f"{peak:,.0f} MiB")


if __name__ == "__main__":
    main()
