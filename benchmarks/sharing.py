"""How long teams wait on a shared cluster, under gpuyard and under models of its peers."""

import argparse
import heapq
import os
import random
import resource
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks import team_traces
from benchmarks.tables import Table
from gpuyard.model.queues import GPUS
from gpuyard.replay.model.history import History
from gpuyard.replay.model.trace import Job, Scenario
from gpuyard.replay.results.summary import summarise
from gpuyard.replay.simulation.simulator import replay

JITTER = 60.0
# What each kind is, whether its pods say that they are preemptible, and how often it checkpoints.
KINDS_OF_JOB = {
    "plain": ("Plain pods, which state nothing and never checkpoint", None, None),
    "checkpointing": ("Preemptible, with checkpoints", True, team_traces.CHECKPOINT_INTERVAL),
    "preemptible": ("Preemptible, with no checkpoints", True, None),
}


class Result(NamedTuple):
    """The figures of one run. Delays are in seconds."""

    delays: dict[str, float]
    lost: float
    evictions: int
    unfinished: int
    seconds: float
    mebibytes: float


def scenario_of(given: argparse.Namespace) -> Scenario:
    if given.helios:
        return team_traces.helios(given.trace, given.months or [*range(1, 13)], given.nodes)
    return team_traces.scenario_of(
        team_traces.jobs_of(given.trace, given.months or [9, 10]), given.nodes
    )


def run(given: argparse.Namespace, kind: str, policy: str, seed: int) -> Result:
    scenario, chance = scenario_of(given), random.Random(seed)
    _, is_preemptible, interval = KINDS_OF_JOB[kind]

    def submitted(job: Job) -> Job:
        # Slurm's users must state a runtime, and no trace has it. The true one is the best case.
        expected = job.duration if policy == "backfill" else None
        submit = job.submit + chance.uniform(0, JITTER)
        return replace(job, submit=submit, preemptible=is_preemptible, expected=expected)

    jobs = list(map(submitted, scenario.jobs))
    scenario = replace(scenario, jobs=jobs, checkpoint_interval=interval)
    began = time.process_time()
    history = replay(scenario, policy)
    seconds = time.process_time() - began
    figures = summarise(scenario, {policy: history}).policies[policy]
    assert figures.delay
    groups = {"All": figures, **figures.by_size}
    delays = {size: each.delay.mean for size, each in groups.items() if each.delay}
    delays["Weighted"] = figures.delay.weighted or 0.0
    delays["Guaranteed"] = guaranteed_wait(scenario, history)
    return Result(
        delays,
        figures.gpu_time_lost,
        figures.evictions,
        figures.jobs - figures.finished,
        seconds,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    )


def guaranteed_wait(scenario: Scenario, history: History) -> float:
    """Return the mean wait of jobs that came when the guarantee covered all their queue's work."""
    guarantees = {each.name: each.guarantee[GPUS] for each in scenario.queues}
    present, waits = Counter[str](), list[float]()
    ends: list[tuple[float, str, int]] = []
    for record in (each for each in history.records if each.runs):
        job = record.job
        while ends and ends[0][0] <= job.submit:
            _, queue, milli_gpu = heapq.heappop(ends)
            present[queue] -= milli_gpu
        present[job.queue] += job.milli_gpu
        heapq.heappush(ends, (record.runs[-1].end or history.end, job.queue, job.milli_gpu))
        if present[job.queue] <= guarantees[job.queue]:
            waits.append(record.runs[0].start - job.submit)
    return fmean(waits)


def row_of(policy: str, results: list[Result]) -> list[str]:
    unfinished, means = sum(it.unfinished for it in results), [it.delays["All"] for it in results]
    return [
        policy + (f" ({unfinished} unfinished)" if unfinished else ""),
        *(f"{fmean(it.delays[name] for it in results):,.0f}" for name in results[0].delays),
        f"{fmean(it.lost for it in results):.2%}",
        f"{fmean(it.evictions for it in results):,.0f}",
        f"{min(means):,.0f} to {max(means):,.0f}",
        f"{fmean(it.seconds for it in results):.0f} s, {max(r.mebibytes for r in results):.0f} MiB",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="philly.csv")
    parser.add_argument("--helios", action="store_true", help="It is a cluster_log.csv of Helios")
    parser.add_argument("--months", type=int, nargs="+", help="Default for Philly: 9 10")
    parser.add_argument("--nodes", type=int, default=80)
    parser.add_argument("--policy", nargs="+", default=["gpuyard", "stack", "backfill"])
    parser.add_argument(
        "--jobs", nargs="+", choices=KINDS_OF_JOB, default=["plain", "checkpointing"]
    )
    parser.add_argument("--seeds", type=int, default=5, help="Runs, each with other arrivals")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    given = parser.parse_args()

    print(f"Mean delay in seconds, by GPUs a job, over {given.seeds} runs")
    # Each run has a new process, so that its memory is its own.
    with ProcessPoolExecutor(given.processes, max_tasks_per_child=1) as pool:
        runs = {
            (kind, policy): pool.map(partial(run, given, kind, policy), range(given.seeds))
            for kind in given.jobs
            for policy in given.policy
        }
        for (kind, policy), pending in runs.items():
            results = list(pending)
            if policy == given.policy[0]:
                print(f"\n{KINDS_OF_JOB[kind][0]}:")
                table = Table("Policy", *results[0].delays, "Lost", "Evictions", "Range", "Replay")
            table.add(*row_of(policy, results))


if __name__ == "__main__":
    main()
