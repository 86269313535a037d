"""Where a service's requests come from: its own traffic, or a prefill service before it."""

import numpy as np

from gpuyard.model.arrays import Floats
from gpuyard.model.readings import Measure
from gpuyard.replay.model.histogram import FINE_BUCKETS, FINE_PER_DOUBLING, FINEST, MEASURES
from gpuyard.replay.model.history import CounterSample, PairRecord, ServiceRecord
from gpuyard.replay.model.trace import ServiceTrace, as_one_service
from gpuyard.replay.simulation.services.backend import Backend
from gpuyard.replay.simulation.services.batching import Records


class Inlet:
    """Feeds a service's servers with its traffic."""

    def __init__(self, service: ServiceTrace) -> None:
        self.service, begin = service, service.traffic.begin
        self.backend = Backend(service, begin - service.start_time, begin, service.ticks)
        self.record = ServiceRecord(service)
        self.record.requests_by_tick = self.backend.requests_by_tick
        self.record.met_by_tick = self.backend.scoring.met
        self._stream = service.traffic.stream()

    def run(self, until: float) -> None:
        """Advance the servers to a time, with all the requests that come by then."""
        self.backend.run(self._stream(until), until)

    def has_more(self, now: float) -> bool:
        """Return whether requests may still come."""
        return now < self.service.traffic.end

    def sample(self, now: float) -> None:
        backend, histograms = self.backend, self.backend.scoring.histograms.copy()
        sample = CounterSample(now, backend.requests, backend.answered, backend.met, histograms)
        self.record.samples.append(sample)


class AfterPrefill(Inlet):
    """Feeds decode servers with what a prefill service has read, and scores requests end to end.

    The caller gets its first token from the decode server, as with vLLM's connectors.
    """

    def __init__(self, service: ServiceTrace, prefill: Inlet) -> None:
        super().__init__(service)
        assert service.kv_transfer is not None
        self._prefill = prefill
        for each in prefill, self:
            each.backend.join_pair(service.kv_transfer, prefill.service.profile.kv_bytes)
        whole = self._whole = ServiceRecord(as_one_service(prefill.service, service))
        whole.requests_by_tick = prefill.backend.requests_by_tick
        whole.met_by_tick = np.zeros_like(whole.requests_by_tick)
        self._histograms = np.zeros((len(MEASURES), FINE_BUCKETS), np.int64)
        self.pair = PairRecord(prefill.record, self.record, whole)

    def run(self, until: float) -> None:
        self._prefill.run(until)
        self.backend.serve(self._prefill.backend.pop_finished(), until)
        self._score(self.backend.pop_finished())

    def has_more(self, now: float) -> bool:
        return super().has_more(now) or self._prefill.backend.has_requests

    def sample(self, now: float) -> None:
        super().sample(now)
        requests, met = self._prefill.backend.requests, int(self._whole.met_by_tick.sum())
        sample = CounterSample(now, requests, self.backend.answered, met, self._histograms.copy())
        self._whole.samples.append(sample)

    def _score(self, finished: Records) -> None:
        entered, first, last = finished["entered"], finished["begun"], finished["arrived"]
        has_gaps = finished["output"] > 1
        times: dict[Measure, Floats] = {
            Measure.TTFT: first - entered,
            Measure.ITL: (last - first) / (finished["output"] - 1).clip(1),
            Measure.LATENCY: last - entered,
        }
        is_met = np.ones(len(finished), np.bool_)
        for measure, target in self._whole.service.scaler.slo.targets.items():
            is_met &= times[measure] <= target
        np.add.at(self._whole.met_by_tick, self.backend.ticks_of(entered[is_met]), 1)
        for measure, counts in zip(MEASURES, self._histograms, strict=True):
            seconds = times[measure][has_gaps] if measure is Measure.ITL else times[measure]
            buckets = np.log2((seconds / FINEST).clip(1)) * FINE_PER_DOUBLING
            np.add.at(counts, buckets.astype(np.int64).clip(0, FINE_BUCKETS - 1), 1)


def inlets_of(services: list[ServiceTrace]) -> list[Inlet]:
    """Return one for each service, in their order."""
    own = {each.scaler.name: Inlet(each) for each in services if each.prefill is None}
    return [
        own[each.scaler.name] if each.prefill is None else AfterPrefill(each, own[each.prefill])
        for each in services
    ]
