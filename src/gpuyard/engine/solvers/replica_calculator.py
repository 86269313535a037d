"""From the capacity that a service needs to a number of replicas."""

import math
from collections.abc import Sequence

from gpuyard.engine.autoscaling.capacity_model import Capacity
from gpuyard.engine.autoscaling.need import Need
from gpuyard.engine.autoscaling.replica import Replica, ReplicaState
from gpuyard.engine.cache.services.service import ScaledService
from gpuyard.model.services import ScaleTarget

_FAR_TOO_MANY = 1e6
_HYSTERESIS, _TOP_UP_SLACK = 0.02, 0.05
_MOST_UNPROVEN_SHRINK = 0.25
_WAKE_SIGNAL_LOST_FOR = 60.0
_NOTHING = Capacity(0.0, 0.0)


def replicas_needed(
    service: ScaledService, target: ScaleTarget, nominated: Sequence[str], now: float
) -> int:
    """Return the count with no regard to `maxReplicas`.

    `nominated` has the GPU model under each virtual replica that has a nomination.
    """
    least, kept = _least(service, target, now), service.replicas[: target.replicas]
    useful = [it for it in kept if it.state is not ReplicaState.LOST and not it.is_displaced]
    enough = _to_serve(service, target, useful, nominated, least, now)
    # Those that are lost stay in the count, and so do displaced ones until they are made up for.
    is_made_up = sum(each.state is ReplicaState.READY for each in useful) >= enough
    lost = sum(each.state is ReplicaState.LOST for each in kept)
    useless = lost if is_made_up else len(kept) - len(useful)
    needed = enough + min(useless, enough)  # Replicas that keep failing are not added without end.
    if needed < target.replicas:
        needed = max(needed, _shrunk(service, target, kept, least, now))
    return max(needed, least)


def _least(service: ScaledService, target: ScaleTarget, now: float) -> int:
    """Return the minimum in force, or where that is zero, 1 unless the service may sleep."""
    scaler, recommender, latest = service.scaler, service.recommender, service.recommender.latest
    if service.min_replicas or not scaler.may_sleep:
        return max(service.min_replicas, 1)
    if recommender.demand.seasonality.expected:
        return 1
    if target.replicas:
        idle_since = recommender.idle_since
        is_idle = idle_since is not None and now - idle_since >= scaler.zero_after
        has_signal = latest is not None and latest.wake is not None
        return 0 if is_idle and (has_signal or not scaler.can_wake) else 1
    if latest is None or not scaler.can_wake:
        return 0
    has_lost_signal = latest.at - service.wake_known_at > _WAKE_SIGNAL_LOST_FOR
    return 1 if latest.wake or has_lost_signal else 0


def _to_serve(
    service: ScaledService,
    target: ScaleTarget,
    useful: list[Replica],
    nominated: Sequence[str],
    least: int,
    now: float,
) -> int:
    recommender, current = service.recommender, target.replicas
    capacities = [service.capacity(each.model, each.leader.revision) for each in useful]
    capacities += map(service.capacity, nominated)
    need = recommender.need if least and current and recommender.is_fresh(now) else Need()
    enough = _enough(service, capacities, need, least)
    if recommender.scale_up_guard.is_likely:
        enough = min(enough, max(current, least))
    if enough > current > len(service.in_state(ReplicaState.READY)) and not nominated:
        # A scale-up that is under way is not topped up for mere noise.
        slack = need._replace(work=need.work * (1 - _TOP_UP_SLACK))
        return enough if _enough(service, capacities, slack, least) > current else current
    return enough


def _shrunk(
    service: ScaledService, target: ScaleTarget, kept: list[Replica], least: int, now: float
) -> int:
    """Return how far the service may be scaled down now."""
    recommender, current = service.recommender, target.replicas
    is_settled = len(service.in_state(ReplicaState.STARTING)) == len(service.overdue(now))
    is_settled = is_settled and now - service.scaled_at >= recommender.scale_down_delay / 2
    if (need := recommender.lasting_need(now)) is None or target.is_rolling or not is_settled:
        return current
    if not least:
        return 0
    capacities = [
        service.capacity(it.model, it.leader.revision) if it.keeps_serving else _NOTHING
        for it in kept
    ]
    enough = _enough(service, capacities, need._replace(work=need.work * (1 + _HYSTERESIS)), least)
    if sum(each.proven for each in capacities[:enough] if each) < recommender.forecast.level:
        enough = max(enough, current - max(1, int(current * _MOST_UNPROVEN_SHRINK)))
    return min(enough, current)


def _enough(
    service: ScaledService, capacities: Sequence[Capacity | None], need: Need, least: int
) -> int:
    """Return how many of these replicas in turn, and then of new ones, meet the need."""
    new = service.capacity(None)
    work, replicas = need.work if new else 0.0, max(need.replicas, least)
    for taken, each in enumerate(capacities):
        if work <= 0 and replicas <= 0:
            return taken
        work -= each.expected if each else 0.0
        if each is None or each.expected > 0:
            replicas -= 1
    for_the_work = math.ceil(min(work / new.expected, _FAR_TOO_MANY)) if new else 0
    return len(capacities) + max(0, replicas, for_the_work)
