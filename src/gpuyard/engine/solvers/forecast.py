"""When waiting pods should start, found by letting a copy of the engine plan into the future."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from msgspec.structs import replace

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.running_columns import known_ends
from gpuyard.engine.util import tuning
from gpuyard.model.actions import Evict, Plan, Start
from gpuyard.model.pods import Phase, Pod

_HORIZON = 60 * 24 * tuning.HOUR
# While no end is known, the steps between two plans grow by this part of the time that has passed.
_STEP_GROWTH = 0.2


def start_times(
    copy: Cache, schedule: Callable[[float], Plan], now: float
) -> Iterator[dict[str, float]]:
    """Yield, plan by plan, the times at which pods start by their uids. It uses up the copy.

    Work ends at its expected runtime or its time limit. Work with neither never does, and nothing
    new arrives, so a pod that is never named has no known start.
    """
    began, victims = now, set[str]()
    awaited = {pod.uid for each in copy.workloads.waiting.values() for pod in each.ready}
    while awaited and now < began + _HORIZON:
        plan = schedule(now)
        started = {it.uid for each in plan.actions if isinstance(each, Start) for it in each.pods}
        victims |= {it.uid for each in plan.actions if isinstance(each, Evict) for it in each.pods}
        yield dict.fromkeys(started & awaited, now)
        awaited -= started

        ends = known_ends(copy.running.table, now)
        leaving = [it for it in copy.running.terminating_pods() if not it.is_overdue]
        step = max(tuning.REVIEW_EVERY, _STEP_GROWTH * (now - began))
        now = min(
            float(ends.min(initial=math.inf)),
            max(plan.wake_at or math.inf, now + step),
            copy.advance_reservations.next_change(now),
            *(max(each.leaves_by or now, now) for each in leaving),
        )
        if now == math.inf:
            return
        for pod in [copy.running.pods[slot] for slot in np.flatnonzero(ends <= now).tolist()]:
            copy.pods.put(replace(pod, phase=Phase.SUCCEEDED, ended=now), now)
            copy.pods.remove(pod.uid, now)
        for pod in (each for each in leaving if (each.leaves_by or now) <= now):
            copy.pods.remove(pod.uid, now)
            if pod.owner and pod.uid in victims:
                copy.pods.put(_replacement_of(pod, now), now)


def _replacement_of(victim: Pod, now: float) -> Pod:
    anew = replace(victim, phase=Phase.ACTIVE, assignment=None, started=None, leaves_by=None)
    return replace(anew, uid=f"{victim.uid}+", created=now, resolved=None, claim_keys=())
