"""What the engine's plans cost on a large made-up cluster, beside one of a tenth the size."""

import argparse
import json
import math
import os
import resource
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.made_up import HOUR, NOW, Site, Work, gangs, replicas_with_affinity, single_pods
from benchmarks.options import folder
from benchmarks.tables import Table, ratios
from gpuyard.kube.controller.loop import ENOUGH_BINDS, PODS_A_PLAN
from gpuyard.model.actions import Evict, Start
from gpuyard.model.updates import PutPod, RemovePod

EVENTS, RECLAIMS = 50, 5
GANG, FULL_NODES = 64, 500
HERE = Path(__file__).parent


class Case(NamedTuple):
    work: Work = single_pods
    in_use: float = 1.0
    absent: float = 0.0
    """The share of the teams that hold nothing, and so reclaim their guarantees."""
    running_for: float = 3 * HOUR
    opts_in: bool = True

    def site(self, nodes: int, kind: type[Site] = Site) -> Site:
        site = kind(nodes, self.running_for, self.opts_in)
        site.fill(site.teams[math.ceil(self.absent * len(site.teams)) :], self.in_use)
        site.submit(self.work, 2 * nodes)
        return site


CASES = {
    "Full": Case(),
    "Full, gangs": Case(gangs),
    "Full, affinity and spread": Case(replicas_with_affinity),
    "Full, and teams reclaim": Case(absent=0.02),
    "Full, and long runs yield": Case(running_for=24 * HOUR),
    "A quarter free": Case(in_use=0.75),
    "A quarter free, gangs": Case(gangs, in_use=0.75),
    "A quarter free, affinity and spread": Case(replicas_with_affinity, in_use=0.75),
}
BACKLOGS = {"New backlog": 0.0, "Ten hours old": 10 * HOUR}
RECLAIM = "A gang reclaims"


class Settling(NamedTuple):
    seconds: float
    longest: float
    pods: Counter[type]


def settle(site: Site, now: float = NOW) -> Settling:
    """Plan as the controller does, until nothing is left to decide."""
    times, pods, wake_at = [], Counter[type](), now
    while wake_at == now:
        began = time.process_time()
        decided = site.engine.schedule(now, PODS_A_PLAN, ENOUGH_BINDS)
        times.append(time.process_time() - began)
        for action in decided.actions:
            pods[type(action)] += len(action.pods)
        wake_at = decided.wake_at
    return Settling(sum(times), max(times), pods)


def full_plan(case: Case, nodes: int, kind: type[Site] = Site) -> tuple[Settling, float, float]:
    """With the time to explain every wait after it, and the peak memory in MiB."""
    settling = settle(site := case.site(nodes, kind))
    began = time.process_time()
    site.engine.explain(NOW)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return settling, time.process_time() - began, peak


def next_plans(nodes: int, waited: float) -> dict[str, list[float]]:
    """Nothing yields, so after a long wait every team has a reservation."""
    site, now = Case(opts_in=False).site(nodes), NOW + waited
    settle(site)
    settle(site, now)

    def end_a_pod(has_gpus: bool) -> None:
        running = (it for it in site.engine.status.pods.values() if it.is_running and it.managed)
        chosen = site.dice.choice([it for it in running if bool(it.milli_gpu) == has_gpus])
        site.engine.apply(RemovePod(chosen.uid), now)

    def after(event: Callable[[], None]) -> float:
        nonlocal now
        now += 1
        event()
        return settle(site, now).seconds

    events: dict[str, Callable[[], None]] = {
        "A pod arrives": lambda: site.submit(single_pods, 1),
        "A pod with no GPU ends": lambda: end_a_pod(has_gpus=False),
        "A pod with GPUs ends": lambda: end_a_pod(has_gpus=True),
    }
    return {name: [after(event) for _ in range(EVENTS)] for name, event in events.items()}


def reclaim() -> Settling:
    site = Site(FULL_NODES)
    preemptor, *others = site.teams
    site.set_guarantees(dict.fromkeys(others, 40) | {preemptor: 8 * GANG})
    site.fill(others, 1.0)
    for pod in site.gang(preemptor, GANG, gpus=8):
        site.engine.apply(PutPod(pod), NOW)
    return settle(site)


def ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{int(seconds < 0.01)}f} ms"


Figures = dict[str, Any]
"""What `planning_case.py` prints of one run."""


def run_case(checkout: Path, *arguments: object) -> Figures:
    """Run one case in a new process, with a checkout's own engine and made-up cluster."""
    command = sys.executable, "-P", str(HERE / "planning_case.py"), json.dumps(arguments)
    path = os.pathsep.join(str(each.resolve()) for each in (checkout / "src", checkout))
    environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONPATH": path}
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed)


class Comparison(NamedTuple):
    """The runs of one case here and in the other checkout, which take turns."""

    ours: list[Figures]
    theirs: list[Figures]

    @classmethod
    def of(cls, runs: int, against: Path | None, *arguments: object) -> "Comparison":
        found = cls([], [])
        for _ in range(runs):
            found.ours.append(run_case(HERE.parent, *arguments))
            if against:
                found.theirs.append(run_case(against, *arguments))
        return found

    def median(self, figure: str) -> float:
        return median(each[figure] for each in self.ours)

    def pods(self, kind: type) -> str:
        """Return how many pods it acted on, and the other checkout's count if that differs."""
        ours, *theirs = (runs[0]["pods"].get(kind.__name__, 0) for runs in self if runs)
        return f"{ours:,}" + "".join(f" against {it:,}" for it in theirs if it != ours)

    def beside_theirs(self, figure: str) -> list[str]:
        if not self.theirs:
            return []
        ours, theirs = ([each[figure] for each in runs] for runs in self)
        return [ms(median(theirs)), ratios(theirs, ours)]


def print_full_plans(names: list[str], nodes: int, runs: int, against: Path | None) -> None:
    columns = "Started", "Evicted", "Time", "At a tenth", "Growth", "Longest plan", "To explain"
    table = Table("Cluster", *columns, "Peak memory", *_columns_for(against))
    for name in names:
        large = Comparison.of(runs, against, "full_plan", name, nodes)
        small = Comparison.of(runs, None, "full_plan", name, nodes // 10).median("seconds")
        seconds = large.median("seconds")
        table.add(
            name,
            *map(large.pods, (Start, Evict)),
            *(ms(seconds), ms(small), f"{seconds / small:.1f}"),
            *(ms(large.median(each)) for each in ("longest", "explaining")),
            f"{large.median('peak'):.0f} MiB",
            *large.beside_theirs("seconds"),
        )


def print_next_plans(names: list[str], nodes: int, runs: int, against: Path | None) -> None:
    columns = "Event", "Started", "Median", "Worst", "At a tenth", "Growth"
    table = Table("Backlog", *columns, *_columns_for(against))
    for name in names:
        many = Comparison.of(runs, against, "next_plans", BACKLOGS[name], nodes)
        few = Comparison.of(runs, None, "next_plans", BACKLOGS[name], nodes // 10)
        for event in many.ours[0]:
            large, small = (
                Comparison(*([each[event] for each in side] for side in it)) for it in (many, few)
            )
            seconds, at_a_tenth = large.median("seconds"), small.median("seconds")
            times = map(ms, (seconds, large.median("longest"), at_a_tenth))
            growth, theirs = f"{seconds / at_a_tenth:.1f}", large.beside_theirs("seconds")
            table.add(name, event, large.pods(Start), *times, growth, *theirs)


def print_reclaim(against: Path | None) -> None:
    table = Table("Reclaim", "Evicted", "Median", "Worst", *_columns_for(against))
    found = Comparison.of(RECLAIMS, against, "reclaim")
    times = ms(found.median("seconds")), ms(max(each["seconds"] for each in found.ours))
    name = f"A gang of {GANG} nodes on {FULL_NODES} full ones"
    table.add(name, found.pods(Evict), *times, *found.beside_theirs("seconds"))


def _columns_for(against: Path | None) -> list[str]:
    return [against.resolve().name, "Times faster"] if against else []


def main() -> None:
    cases = [*CASES, *BACKLOGS, RECLAIM]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases, metavar="CASE")
    parser.add_argument("--runs", type=int, default=1, help="Times are the median of so many")
    parser.add_argument(
        "--against", type=folder, metavar="CHECKOUT", help="Also run this one's own benchmark"
    )
    parser.epilog = f"The cases are: {'; '.join(cases)}."
    given = parser.parse_args()
    if given.nodes < 250:
        parser.error("--nodes must be at least 250, so that a tenth of them has two teams")
    if given.runs < 1:
        parser.error("--runs must be at least 1")
    for part in ("benchmarks/planning.py", "src/gpuyard") if given.against else ():
        if not (given.against / part).exists():
            parser.error(f"--against: {given.against} is no checkout, since it lacks {part}")

    for known, print_table in (CASES, print_full_plans), (BACKLOGS, print_next_plans):
        if names := [each for each in known if each in given.cases]:
            print_table(names, given.nodes, given.runs, given.against)
    if RECLAIM in given.cases:
        print_reclaim(given.against)


if __name__ == "__main__":
    main()
