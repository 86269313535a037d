"""`python -m benchmarks.schedulers.sped_up SPEED run ...`: gpuyard with its timers sped up."""

import sys
from importlib import import_module

from gpuyard.cli import main
from gpuyard.engine.util import tuning
from gpuyard.model.settings import Settings

# The timers of batch work that do not stand in `tuning`, by their modules in the engine.
_ELSEWHERE = {
    "actions.stale_gang_eviction": ["GRACE", "_JOB_BACKOFF", "_TIME_TO_PLACE", "_START_TAKES"],
    "cache.pods": ["OVERDUE_AFTER"],
    "cache.running_pods": ["_RETRY_SECONDS", "_GATHER_SECONDS"],
    "cache.workloads.history": ["_LONGEST_PREEMPTION_BACKOFF"],
    "cache.workloads.store": ["REMEMBERED_FOR"],
    "cache.workloads.workload": ["_STOPPED_FOR"],
}


def speed_up(speed: float) -> None:
    for name, value in list(vars(tuning).items()):
        # Counts and ratios are integers there, and parts are at most 1.
        if isinstance(value, float) and value > 1:
            setattr(tuning, name, value / speed)
        elif isinstance(value, tuple):
            setattr(tuning, name, tuple(each / speed for each in value))
    for path, names in _ELSEWHERE.items():
        module = import_module(f"gpuyard.engine.{path}")
        for name in names:
            setattr(module, name, getattr(module, name) / speed)


if __name__ == "__main__":
    speed_up(speed := float(sys.argv.pop(1)))
    sys.argv.append(f"--usage-half-life={Settings().usage_half_life / speed}s")
    main()
