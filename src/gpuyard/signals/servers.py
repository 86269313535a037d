"""A model server's samples, as a reading."""

import math
from collections import defaultdict

from msgspec.structs import replace

from gpuyard.limits import MOST_BUCKETS
from gpuyard.model.readings import Reading, Timing
from gpuyard.signals.metric_mappings import DYNAMO, METRIC_MAPPINGS, Labelled, MetricMapping, Names
from gpuyard.signals.series import Sample, Series, SignalFault

# Series that differ in any other label, such as a tensor-parallel rank, repeat one another.
_OWN_QUEUES = "engine", "dp_rank", "model_name", "model", "version"


def read_server(series: Series, at: float) -> tuple[str, Reading]:
    """Return the name of the model server that the samples are from, and its reading."""
    if DYNAMO.prefix + DYNAMO.running[0] not in series:
        return _read_engine(series, at)
    if all(name.startswith(DYNAMO.prefix) for name in series):
        raise SignalFault(
            "MetricMissing",
            "has Dynamo's metrics, but none of its engine's. "
            "SGLang needs --enable-metrics, and TensorRT-LLM --publish-metrics",
        )
    (server, engine), worker = _read_engine(series, at), _Reader(DYNAMO, series).reading(at)
    waiting, abandoned = engine.waiting + worker.waiting, engine.abandoned + worker.abandoned
    return f"{server} in Dynamo", replace(engine, waiting=waiting, abandoned=abandoned)


def _read_engine(series: Series, at: float) -> tuple[str, Reading]:
    for mapping in METRIC_MAPPINGS:
        if mapping.prefix + mapping.waiting[0] in series:
            reading = _Reader(mapping, series).reading(at)
            counts = reading.running, reading.finished, reading.output_tokens, reading.prompt_tokens
            if all(each is None for each in counts):
                raise SignalFault("MetricMissing", "says nothing of the requests that it serves")
            return mapping.server, reading
    for mapping in METRIC_MAPPINGS:
        if any(name.startswith(mapping.prefix) for name in series):
            lacking = mapping.prefix + mapping.waiting[0]
            raise SignalFault("MetricMissing", f"has {mapping.server}'s metrics, but no {lacking}")
    *others, last = dict.fromkeys(mapping.server for mapping in METRIC_MAPPINGS)
    raise SignalFault("UnknownServer", f"has no metrics of {', '.join(others)} or {last}")


class _Reader:
    def __init__(self, mapping: MetricMapping, series: Series) -> None:
        self._mapping, self._series = mapping, series

    def reading(self, at: float) -> Reading:
        mapping = self._mapping
        running, caches = self._gauges(mapping.running), self._gauges(mapping.kv_cache)
        timings = {
            measure: timing
            for measure, names in mapping.histograms.items()
            if (timing := self._histogram(names))
        }
        for measure, mean in mapping.means.items():
            count, total = self._counter((mean.counted,)), self._counter((mean.total,))
            if count is not None and total is not None:
                timings[measure] = Timing(count, total * mean.unit)
        if finished := self._counter(mapping.finished):
            finished -= sum(
                self._sum(it) for it in mapping.abandoned if it.name in mapping.finished
            )
        return Reading(
            at=at,
            waiting=sum(sum(self._gauges((name,))) for name in mapping.waiting),
            running=sum(running) if running else None,
            kv_cache=min(sum(caches) / len(caches), 1.0) if caches else None,
            finished=finished,
            abandoned=sum(map(self._sum, mapping.abandoned)),
            prompt_tokens=self._counter(mapping.prompt_tokens),
            output_tokens=self._counter(mapping.output_tokens),
            timings=timings,
        )

    def _samples(self, names: Names) -> list[Sample]:
        found = (self._series.get(self._mapping.prefix + name) for name in names)
        return next(filter(None, found), [])

    def _counter(self, names: Names) -> float | None:
        samples = self._samples(names)
        return sum(each.checked_value for each in samples) if samples else None

    def _gauges(self, names: Names) -> list[float]:
        """Return a gauge's value for each engine or model."""
        gauges: dict[object, float] = defaultdict(float)
        for sample in self._samples(names):
            own = tuple(map(sample.labels.get, _OWN_QUEUES))
            gauges[own] = max(gauges[own], sample.checked_value)
        return list(gauges.values())

    def _sum(self, stated: Labelled) -> float:
        samples = self._samples((stated.name,))
        return sum(
            it.checked_value for it in samples if it.labels.get(stated.label, "") == stated.value
        )

    def _histogram(self, names: Names) -> Timing | None:
        counts = {name: self._counter((f"{name}_count",)) for name in names}
        present = {name: count for name, count in counts.items() if count is not None}
        if not present:
            return None
        name = next((name for name, count in present.items() if count), next(iter(present)))
        buckets: dict[float, float] = defaultdict(float)
        for sample in self._samples((f"{name}_bucket",)):
            buckets[_bound(sample)] += sample.checked_value
        if len(buckets) > MOST_BUCKETS:
            raise SignalFault("ReplyTooLarge", f"has a {name} with over {MOST_BUCKETS} buckets")
        bounds = tuple(sorted(buckets.keys() - {math.inf}))
        within = tuple(min(buckets[bound], present[name]) for bound in bounds)
        return Timing(present[name], self._counter((f"{name}_sum",)) or 0.0, bounds, within)


def _bound(bucket: Sample) -> float:
    try:
        if (bound := float(bucket.labels["le"])) >= 0:
            return bound
    except (KeyError, ValueError):
        pass
    raise SignalFault("GarbledReply", f"has a {bucket.name} with no sound bound")
