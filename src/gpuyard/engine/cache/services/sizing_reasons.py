"""The figures behind a service's desired replicas, and those figures in words."""

from collections.abc import Iterator

from gpuyard.engine.autoscaling.demand import Demand
from gpuyard.engine.autoscaling.replica import ReplicaState
from gpuyard.engine.cache.services.service import ScaledService
from gpuyard.model.readings import Measure
from gpuyard.model.units import counted, format_duration, format_figure, format_latency

_NOTABLE = 1.15


def explain_size(service: ScaledService) -> str:
    recommender, scaler, desired = service.recommender, service.scaler, service.desired
    if desired == 0:  # A time that went on growing would have its status rewritten for ever.
        return f"It has had no traffic for at least {format_duration(scaler.zero_after)}."
    if not service.replicas and recommender.latest and scaler.can_wake and not service.min_replicas:
        if (rise := recommender.demand.seasonality).expected:
            return f"Its load rose at this time {rise.source}."
        if (wake := recommender.latest.wake) is None:
            return "Neither a wake query nor an activator tells whether it is wanted."
        if held := recommender.latest.totals.waiting:
            return f"It has no replica for the {counted(round(held), 'request')} waiting."
        return f"Its wake signal is {format_figure(wake)}."
    sentences = list(_load_in_words(service))
    if recommender.need.replicas >= max(desired or 0, 2):
        sentences.append(f"{recommender.need.cause[0].upper()}{recommender.need.cause[1:]}.")
    if lost := service.in_state(ReplicaState.LOST):
        sentences.append(f"{counted(len(lost), 'replica')} stopped being ready.")
    if service.mix.move:
        sentences.append(service.mix.move.why)
    if service.displaced:
        sentences.append(f"{counted(len(service.displaced), 'replica')} must leave reserved nodes.")
    if service.target and service.target.is_rolling:
        sentences.append("It does not shrink during a rollout.")
    if service.schedule and desired == service.min_replicas:
        sentences.append(f"The schedule {service.schedule.title} sets minReplicas to {desired:,}.")
    elif desired == scaler.max_replicas:
        sentences.append(f"maxReplicas is {desired:,}.")
    elif desired == scaler.min_replicas:
        sentences.append(f"minReplicas is {desired:,}.")
    return " ".join(sentences) or "Its load is not known yet."


def worst_latencies(service: ScaledService) -> dict[Measure, float]:
    """Return each measure in seconds at the scaler's percentile, on the worst kind of replica."""
    worst: dict[Measure, float] = {}
    if service.recommender.waiting is not None:
        for result in service.recommender.estimator.slo_results.values():
            for measure, seconds in result.latencies.items():
                worst[measure] = max(seconds, worst.get(measure, 0.0))
    return worst


def sustained_rates(service: ScaledService) -> dict[str, float]:
    """Return the requests a second that one replica sustains, by GPU model."""
    recommender = service.recommender
    models = sorted({kind.model for kind in recommender.estimator.curves})
    found, size = {model: service.capacity(model) for model in models}, recommender.work.per_request
    return {model: each.expected / size for model, each in found.items() if each and size}


def _history_in_words(demand: Demand, size: float) -> Iterator[str]:
    rise, notable = demand.seasonality, _NOTABLE * demand.forecast.level
    if rise.expected > max(demand.peak, notable):
        yield f"They rose to {format_figure(rise.expected / size)} at this time {rise.source}."
    elif demand.peak > notable:
        yield f"Peaks may reach {format_figure(demand.peak / size)}."


def _load_in_words(service: ScaledService) -> Iterator[str]:
    recommender, slo = service.recommender, service.scaler.slo
    if recommender.waiting is None:
        return
    if size := recommender.work.per_request:
        forecast, horizon = recommender.forecast, recommender.horizon
        rate, later, trend = forecast.level / size, forecast.ahead(horizon) / size, ""
        if later > 1.02 * rate:
            trend = f", heading for {format_figure(later)} in {format_duration(horizon)}"
        yield f"{format_figure(rate)} requests/s arrive{trend}."
        yield from _history_in_words(recommender.demand, size)
    elif recommender.running:
        yield f"{recommender.running:,.0f} requests are running."
    if rates := sustained_rates(service).items():
        listed = (f"{format_figure(n)} on {gpu}" if gpu else format_figure(n) for gpu, n in rates)
        yield f"A replica sustains {', '.join(listed)}."
    if recommender.waiting >= 1:
        verb = "is" if round(recommender.waiting) == 1 else "are"
        yield f"{recommender.waiting:,.0f} {verb} waiting."
    for measure, seconds in worst_latencies(service).items():
        target = format_latency(slo.targets[measure])
        yield f"p{slo.percentile:g} {measure} is {format_latency(seconds)}, against {target}."
