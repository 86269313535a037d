"""A service's part of `summary.json`, and its series over time."""

from itertools import pairwise

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from gpuyard.model.arrays import Ints
from gpuyard.model.readings import Measure
from gpuyard.replay.model.histogram import FINE_PER_DOUBLING, FINEST, MEASURES
from gpuyard.replay.model.history import CounterSample, PairRecord, ServiceRecord
from gpuyard.replay.model.runs import Outcome
from gpuyard.replay.results.timelines import Steps


class ServiceFigures(Struct, rename="camel", kw_only=True):
    """One service's figures in `summary.json`."""

    requests: int
    dropped: int
    attainment: float | None
    """The share of all requests, dropped ones included, that met every target, if any came."""
    attainment_after_warm_up: float | None
    gpu_hours: float
    mean_replicas: float
    changes: int
    evictions: int
    latency: dict[str, float | None]
    """Seconds at the target's percentile, over the requests that were answered."""
    settings: str | None = None
    """Those of the `keda` or `fixed` baseline, in words."""


class PairFigures(Struct, rename="camel", kw_only=True):
    """The figures of a prefill service and its decode service, with requests from end to end."""

    prefill: str
    decode: str
    requests: int
    dropped: int
    attainment: float | None
    attainment_after_warm_up: float | None
    gpu_hours: float
    latency: dict[str, float | None]


def figures_of_pair(pair: PairRecord) -> PairFigures:
    prefill, decode, whole = map(figures_of, pair)
    return PairFigures(
        prefill=pair.prefill.service.scaler.name,
        decode=pair.decode.service.scaler.name,
        requests=whole.requests,
        dropped=whole.dropped,
        attainment=whole.attainment,
        attainment_after_warm_up=whole.attainment_after_warm_up,
        gpu_hours=round(prefill.gpu_hours + decode.gpu_hours, 3),
        latency=whole.latency,
    )


def figures_of(record: ServiceRecord) -> ServiceFigures:
    service, last = record.service, record.samples[-1]
    begin, slo = service.traffic.begin, service.scaler.slo
    held = replica_seconds(record, begin)
    late = service.after_warm_up
    has_late = record.requests_by_tick[late].any()
    latencies = {str(it): _percentile(last.histograms, it, slo.budget) for it in slo.targets}
    return ServiceFigures(
        requests=last.requests,
        dropped=last.requests - last.answered,
        attainment=round(last.met / last.requests, 6) if last.requests else None,
        attainment_after_warm_up=round(attainment_in(late, record), 6) if has_late else None,
        settings=str(record.settings) if record.settings else None,
        gpu_hours=round(held * service.profile.gpus / 3600, 3),
        mean_replicas=round(held / max(last.at - begin, 1), 3),
        changes=record.changes,
        evictions=sum(run.outcome is Outcome.EVICTED for run in record.runs),
        latency={name: None if np.isnan(it) else round(it, 4) for name, it in latencies.items()},
    )


def replica_seconds(record: ServiceRecord, since: float) -> float:
    """Return the seconds for which its replicas together held their GPUs after a time."""
    return sum(max(0.0, (run.end or since) - max(run.start, since)) for run in record.runs)


def attainment_in(ticks: NDArray[np.bool_], record: ServiceRecord) -> float:
    """Return the share of the requests of some ticks that met every target."""
    requests = record.requests_by_tick[ticks].sum()
    return float(record.met_by_tick[ticks].sum() / requests) if requests else 1.0


def load(record: ServiceRecord) -> Steps:
    """Return the requests a second between each sample and the next."""
    samples = _distinct_samples(record)
    times, requests = np.array([(each.at, each.requests) for each in samples]).T
    return Steps(times, np.diff(requests) / np.diff(times))


def latency(measure: Measure, record: ServiceRecord) -> Steps:
    """Return the percentile's seconds between each sample and the next, if any was answered."""
    samples, budget = _distinct_samples(record), record.service.scaler.slo.budget
    counts = (later.histograms - earlier.histograms for earlier, later in pairwise(samples))
    seconds = [_percentile(each, measure, budget) for each in counts]
    return Steps(np.array([each.at for each in samples]), np.array(seconds))


def _distinct_samples(record: ServiceRecord) -> list[CounterSample]:
    return list({each.at: each for each in record.samples}.values())


def _percentile(histograms: Ints, measure: Measure, budget: float) -> float:
    within = histograms[MEASURES.index(measure)].cumsum()
    if not within[-1]:
        return np.nan
    bucket = within.searchsorted(within[-1] * (1 - budget))
    return float(FINEST * 2 ** ((bucket + 0.5) / FINE_PER_DOUBLING))
