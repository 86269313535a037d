"""`python -m benchmarks.schedulers.sped_up SPEED run ...`: gpuyard with its timers sped up."""

import sys
from importlib import import_module

from benchmarks.schedulers.speed import patience_at
from gpuyard.cli import main
from gpuyard.engine.util import tuning
from gpuyard.model.settings import Settings

# Both are by their modules in the engine. These wait for a pod to come or to go.
_PATIENCES = {
    "util.tuning": ["OVERDUE_AFTER", "TIME_TO_CREATE", "TIME_TO_RECREATE", "TIME_TO_EVICT"],
    "actions.stale_gang_eviction": ["GRACE", "_JOB_BACKOFF", "_TIME_TO_PLACE", "_START_TAKES"],
    "cache.pods": ["OVERDUE_AFTER"],
    "cache.workloads.workload": ["_STOPPED_FOR"],
}
# These are the policy for batch work, with all other times in `tuning`.
_POLICIES = {
    "cache.eviction_loss": ["_RETRY_SECONDS", "_GATHER_SECONDS"],
    "cache.workloads.history": ["_LONGEST_PREEMPTION_BACKOFF"],
    "cache.workloads.store": ["REMEMBERED_FOR"],
}


def speed_up(speed: float) -> None:
    # Counts and ratios are integers in `tuning`, and parts are at most 1.
    times = [
        name
        for name, value in vars(tuning).items()
        if isinstance(value, tuple) or (isinstance(value, float) and value > 1)
    ]

    def faster(value: float | tuple[float, ...]) -> object:
        return tuple(map(faster, value)) if isinstance(value, tuple) else value / speed

    policies = _POLICIES | {"util.tuning": set(times).difference(_PATIENCES["util.tuning"])}
    for timers, scaled in (policies, faster), (_PATIENCES, lambda it: patience_at(speed, it)):
        for path, names in timers.items():
            module = import_module(f"gpuyard.engine.{path}")
            for name in names:
                setattr(module, name, scaled(getattr(module, name)))


if __name__ == "__main__":
    speed_up(speed := float(sys.argv.pop(1)))
    sys.argv.append(f"--usage-half-life={Settings().usage_half_life / speed}s")
    main()
