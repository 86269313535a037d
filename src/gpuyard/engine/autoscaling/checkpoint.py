"""What a service has learned, in the form in which it outlives the process."""

import math

import numpy as np

from gpuyard.engine.autoscaling.capacity_estimator import ReplicaKind
from gpuyard.engine.autoscaling.capacity_model import CapacityModel, Point
from gpuyard.engine.autoscaling.demand import Demand
from gpuyard.engine.autoscaling.headroom import MOST_HEADROOM
from gpuyard.engine.autoscaling.recommender import Recommender
from gpuyard.engine.autoscaling.seasonality import SLOTS_KEPT, Seasonality
from gpuyard.model.checkpoints import (
    BurstCheckpoint,
    CurveCheckpoint,
    ServiceCheckpoint,
    WeekCheckpoint,
)
from gpuyard.model.services import Scaler

_DAY = 86_400
_BURSTY_ABOVE = 1.25
"""A lower peak over the mean is learned again before it matters."""
_UNSEEN, _IDLE, _HIGHEST, _STEP = 0, 1, 255, 0.03


def save_recommender(recommender: Recommender) -> ServiceCheckpoint:
    """Return a checkpoint of what the service has learned."""
    curves = [
        CurveCheckpoint(
            *kind,
            [(_short(it.load), _short(it.ease), _short(it.weight)) for it in curve.points],
            curve.ease_alone and _short(curve.ease_alone),
        )
        for kind, curve in recommender.estimator.curves.items()
        if curve.points
    ]
    return ServiceCheckpoint(
        _basis(recommender.scaler),
        _short(recommender.headroom.share),
        list(map(_short, recommender.starts)),
        curves,
        _saved_bursts(recommender.demand, recommender.horizon),
        _saved_week(recommender.demand.seasonality),
    )


def restore_recommender(recommender: Recommender, learned: ServiceCheckpoint, now: float) -> None:
    """Restore a checkpoint.

    Anybody who may write the status can edit it, so figures are checked.
    """
    recommender.starts.extend(each for each in learned.start_times if 0 <= each < _DAY)
    # Work is counted by role, so the load holds for any target, and the capacity only for one.
    if learned.basis.partition(" ")[0] != recommender.scaler.role:
        return
    _restore_demand(recommender.demand, learned, now)
    if learned.basis != _basis(recommender.scaler):
        return
    recommender.headroom.share = min(max(learned.headroom, 0.0), MOST_HEADROOM)
    for curve in learned.curves:
        if points := [Point(*it) for it in curve.points if all(map(_is_sound, it))]:
            alone = curve.ease_alone if _is_sound(curve.ease_alone or 0) else None
            recommender.estimator.curves[ReplicaKind(curve.revision, curve.model)] = CapacityModel(
                points, alone
            )


def _saved_bursts(demand: Demand, horizon: float) -> BurstCheckpoint | None:
    peaks, is_inherited = demand.peaks, demand.burst == demand.inherited
    if demand.burst <= _BURSTY_ABOVE * peaks.mean:
        return None
    until = demand.inherited_until if is_inherited else peaks.bursts.expected_until(horizon)
    return BurstCheckpoint(_short(demand.burst), round(until), round(peaks.bursts.longest_gap))


def _saved_week(seasonality: Seasonality) -> WeekCheckpoint | None:
    peaks = seasonality.peaks
    if seasonality.slot is None or not (highest := float(np.fmax.reduce(peaks))) > 0:
        return None
    with np.errstate(divide="ignore"):
        codes = (_HIGHEST + np.log(peaks / highest) / _STEP).round().clip(_IDLE)
    packed = np.nan_to_num(codes, nan=_UNSEEN).astype(np.uint8).tobytes().lstrip(bytes([_UNSEEN]))
    records = [_short(each.record) for each in seasonality.seasons]
    return WeekCheckpoint(seasonality.slot, _short(highest), packed, records)


def _restore_demand(demand: Demand, learned: ServiceCheckpoint, now: float) -> None:
    if (bursts := learned.bursts) and _is_sound(bursts.peak):
        demand.inherited, demand.inherited_until = bursts.peak, min(bursts.until, now + _DAY)
        demand.peaks.bursts.longest_gap = min(max(bursts.longest_gap, 0), _DAY)
    if (week := learned.week) and _is_sound(week.highest):
        codes = np.frombuffer(week.peaks[-SLOTS_KEPT:], np.uint8).astype(float)
        loads = np.where(codes == _IDLE, 0.0, week.highest * np.exp((codes - _HIGHEST) * _STEP))
        loads[codes == _UNSEEN] = np.nan
        demand.seasonality.restore(week.slot, loads, week.records, now)


def _basis(scaler: Scaler) -> str:
    targets = " ".join(f"{measure}={it:g}s" for measure, it in sorted(scaler.slo.targets.items()))
    return f"{scaler.role} p{scaler.slo.percentile:g} {targets}"


def _is_sound(figure: float) -> bool:
    return 1e-12 < figure < 1e15 and math.isfinite(figure)


def _short(figure: float) -> float:
    return float(f"{figure:.5g}")
