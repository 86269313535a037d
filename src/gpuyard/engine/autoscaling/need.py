"""The capacity that a service needs, and what its gauges and queues say of that."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpuyard.engine.autoscaling.activity import Activity
from gpuyard.model.readings import GpuUse, Measure
from gpuyard.model.services import Role, Scaler, Slo

_KV_CEILINGS = {Role.UNIFIED: 0.85, Role.DECODE: 0.8, Role.PREFILL: math.inf}
_LEAST_BACKLOG, _BACKLOG_CLEARED_IN = 0.5, 60.0
"""The seconds of work that count as a backlog, and the seconds in which to clear one."""
_MOST_FOR_A_BACKLOG = 0.25


class Need(NamedTuple):
    """The capacity that a service needs: as work, and as a least number of replicas."""

    work: float = 0.0
    """The work a second, with headroom."""
    replicas: int = 0
    """The fewest replicas that the gauges allow, whatever each sustains."""
    cause: str = ""
    """Which gauge sets `replicas`, as a phrase for the user."""


def gauge_needs(scaler: Scaler, known: Sequence[Activity], gpus: Sequence[GpuUse]) -> list[Need]:
    """Return the replicas that keep each gauge under its ceiling."""
    gauges = {
        "KV cache": ([it.kv_cache for it in known], _KV_CEILINGS[scaler.role]),
        "tensor activity": ([it.tensor_activity or 0 for it in gpus], scaler.most_tensor_activity),
        "GPU memory": ([it.memory or 0 for it in gpus], scaler.most_gpu_memory),
    }
    return [
        Need(0, count, f"{name} is at {sum(uses) / len(uses):.0%}, and is kept under {most:.0%}")
        for name, (uses, most) in gauges.items()
        if most and (count := math.ceil(sum(uses) / most - 1e-9)) > 0
    ]


def backlog_allowance(
    slo: Slo, backlog: float, arriving: float, served: float, horizon: float
) -> float:
    """Return the work a second that clears the backlog built up until new replicas start."""
    may_wait = min((it for of, it in slo.targets.items() if of is not Measure.ITL), default=0)
    if backlog < max(_LEAST_BACKLOG, may_wait / 2) * served:
        return 0.0
    backlog += max(0.0, arriving - served) * horizon
    return min(backlog / _BACKLOG_CLEARED_IN, _MOST_FOR_A_BACKLOG * arriving)


def is_queue_steady(known: Sequence[Activity], waiting: float) -> bool:
    """Return whether the replicas' queues neither grow nor clear, beyond what chance explains."""
    growth = abs(sum(each.waiting_growth for each in known))
    finished = sum(each.finished or 0.0 for each in known)
    return growth <= 0.05 * finished + math.sqrt(waiting) / known[0].seconds
