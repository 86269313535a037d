"""Runs seeds of the simulation, each in a process of its own. See `--help`."""

import argparse
import gc
import json
import os
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

from tests.simulation.determinism import take_over
from tests.simulation.truth import FEATURES, Violation

_ENOUGH_FOR_ALL_FEATURES = 1000


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation")
    parser.add_argument("--seed", type=int, default=1, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds")
    parser.add_argument("--faults", type=int, default=100, help="how many faults in each")
    parser.add_argument("--aim", nargs=2, metavar=("WRITE", "FAULT"), help="only such faults")
    parser.add_argument("--scripts", action="store_true", help="run scripts.py, and no seeds")
    parser.add_argument("--plant", help="a bug of planted.py. The first failure ends the run.")
    parser.add_argument("--trace", action="store_true", help="print every write, fault and log")
    given = parser.parse_args()
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    clock = take_over()
    from tests.simulation import planted, scripts
    from tests.simulation.world import World

    if given.plant:
        getattr(planted, given.plant)()
    gc.freeze()
    gc.set_threshold(50_000)
    seeds = range(given.seed, given.seed + given.seeds)
    storms = partial(World.run, faults=given.faults, aim=given.aim)
    runs = [(f"seed {it}", it, storms) for it in seeds]
    runs = [(it.__name__, given.seed, it) for it in scripts.SCRIPTS] if given.scripts else runs
    totals, failed = defaultdict(Counter), []
    for name, seed, play in runs:
        with tempfile.TemporaryDirectory() as folder:
            make_world = partial(World, clock, seed, Path(folder), given.trace)
            failure, digest, counts = _forked(_run, clock, make_world, play)
        print(f"{name} (trace {digest}): {failure or 'passed'}", flush=True)
        for title, more in counts.items():
            totals[title].update(more)
        failed += [name] if failure else []
        if failed and given.plant:
            break
    for title, counts in totals.items():
        print(f"{title}: {json.dumps(dict(sorted(counts.items())))}")
    if missed := [each for each in FEATURES if not totals["exercised"][each]]:
        print(f"Never exercised: {', '.join(missed)}")
    print(f"{totals['faults'].total():,} faults. Failed: {', '.join(failed) or 'none'}")
    sys.exit(bool(failed or (missed and totals["faults"].total() >= _ENOUGH_FOR_ALL_FEATURES)))


def _forked(work, *arguments):
    """Return `work(*arguments)` from a child, which ends with no clean-up of the dead replicas."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with os.fdopen(writing, "w") as pipe:
                json.dump(work(*arguments), pipe)
        except BaseException:
            traceback.print_exc()
        sys.stdout.flush()
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        said = pipe.read()
    os.waitpid(child, 0)
    return json.loads(said)


def _run(clock, make_world, play):
    world, failure = make_world(), None
    try:
        clock.run(play(world))
    except Violation as error:
        failure = f"at {clock.now:.3f} s, {error}"
    except Exception:
        failure = f"at {clock.now:.3f} s, {traceback.format_exc()}"
    counts = {
        "faults": world.saboteur.struck,
        "struck at": world.saboteur.struck_at,
        "exercised": world.truth.exercised,
        "in all": {"seconds": round(clock.now), "processes": len(world.replicas.all)},
    }
    return failure, world.trace.digest.hexdigest()[:16], counts


main()
