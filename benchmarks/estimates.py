"""How far the start that `gpuyard jobs` estimates is from the real one, on the Philly trace."""

import argparse
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.tables import Table
from benchmarks.team_traces import jobs_of, scenario_of
from gpuyard.engine import Engine
from gpuyard.replay.model.trace import Job, Scenario
from gpuyard.replay.simulation.simulator import replay

HOUR = 3600.0
USERS_A_TEAM = 5

Statement = Callable[[Job, random.Random], Job]


def exact(job: Job, _: random.Random) -> Job:
    return replace(job, expected=job.duration)


def rough(job: Job, dice: random.Random) -> Job:
    return replace(job, expected=(job.duration or 0) * dice.uniform(1, 3))


STATEMENTS: dict[str, Statement] = {"Exact": exact, "1 to 3 times too long": rough}


def errors_of(scenario: Scenario, every: float) -> tuple[list[float], list[float], int]:
    """Return the errors of the estimates, the real waits that they were of, and how many lacked."""
    asked: list[tuple[int, int, float, float | None]] = []
    next_at = 0.0

    def ask(engine: Engine, now: float) -> None:
        nonlocal next_at
        if now < next_at or not engine.status.has_waiting:
            return
        next_at = now + every
        starts = {uid: at for part in engine.forecast_in_parts(now) for uid, at in part.items()}
        for uid in (each.next_pod for each in engine.jobs(now) if each.position and each.next_pod):
            number, _, attempt = map(int, uid.split("/"))
            asked.append((number, attempt, now, starts.get(uid)))

    records = replay(scenario, "gpuyard", on_decided=ask).records
    errors, waits, unknown = [], [], 0
    for number, attempt, now, estimate in asked:
        if estimate is None:
            unknown += 1
        elif attempt < len(runs := records[number].runs):
            errors.append(estimate - runs[attempt].start)
            waits.append(runs[attempt].start - now)
    return errors, waits, unknown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="philly.csv")
    parser.add_argument("--days", type=float, default=7)
    parser.add_argument("--nodes", type=int, default=64)
    parser.add_argument("--every", type=float, default=4, help="The hours between two looks")
    given = parser.parse_args()
    jobs = jobs_of(given.trace, [10])
    first = min(each.submit for each in jobs)
    jobs = [each for each in jobs if each.submit < first + given.days * 24 * HOUR]

    columns = "Estimates", "Unknown", "Median wait", "Median error", "p90 error", "Too early"
    table = Table("Runtimes stated", *columns)
    for name, state in STATEMENTS.items():
        dice = random.Random(0)
        of_users = (replace(it, user=f"user-{dice.randrange(USERS_A_TEAM)}") for it in jobs)
        stated = [state(replace(each, preemptible=None), dice) for each in of_users]
        scenario = replace(scenario_of(stated, given.nodes), checkpoint_interval=None)
        errors, waits, unknown = errors_of(scenario, given.every * HOUR)
        hours = np.median(waits), *np.percentile(np.abs(errors), [50, 90])
        early = f"{np.mean(np.array(errors) < -1):.0%}"
        table.add(name, f"{len(errors):,}", unknown, *(f"{it / HOUR:.1f} h" for it in hours), early)


if __name__ == "__main__":
    main()
