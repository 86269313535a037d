"""A service's model servers, and the balancer in front of them."""

import math

import numpy as np

from gpuyard.model.arrays import Floats, Ints
from gpuyard.model.readings import Measure, Reading, Timing
from gpuyard.model.services import Role
from gpuyard.replay.model.histogram import FINE_BUCKETS, MEASURES
from gpuyard.replay.model.trace import KvTransfer, ServiceTrace
from gpuyard.replay.model.traffic import TICK, Arrivals
from gpuyard.replay.simulation.services import batching
from gpuyard.simulation.profiles import BOUNDS

_QUEUE_LENGTH = 8192
_BUCKETS = max(map(len, BOUNDS.values())) + 1
_FIELDS = batching.REPLICA.names or ()
_NO_PICKS = np.zeros(0, np.int64)


class Backend:
    """A service's simulated model servers, each in a numbered slot, behind a load balancer."""

    def __init__(self, service: ServiceTrace, now: float, begin: float = 0, ticks: int = 1) -> None:
        """Requests are counted in so many ticks from `begin`. Later ones count in the last."""
        self._service, self._now = service, now
        targets = service.scaler.slo.for_role(service.scaler.role).targets
        bounds = [[*BOUNDS[it], *[math.inf] * (_BUCKETS - len(BOUNDS[it]))] for it in MEASURES]
        self.scoring = batching.Scoring(
            np.array([targets.get(each, math.inf) for each in MEASURES]),
            np.array(bounds),
            np.zeros((len(MEASURES), FINE_BUCKETS), np.int64),
            np.zeros(ticks, np.int64),
            float(begin),
            float(service.timeout),
            np.zeros(0, batching.REQUEST),
            np.zeros(1, np.int64),
        )
        self._link: dict[str, float] = {}
        self._servers = self._blank_servers(0)
        self._vacant: list[int] = []
        self._open: list[int] = []
        self._rng = np.random.default_rng(0)
        self.unrouted = np.zeros(0, batching.REQUEST)
        """The requests that wait at the balancer, since no replica is ready."""
        self.requests = 0
        self.requests_by_tick = np.zeros(ticks, np.int64)

    @property
    def met(self) -> int:
        return int(self.scoring.met.sum())

    @property
    def missed_by_tick(self) -> Ints:
        """Return the requests of each tick that have not, or not yet, met every target."""
        return self.requests_by_tick - self.scoring.met

    @property
    def answered(self) -> int:
        return int(self.scoring.histograms[batching.LATENCY].sum())

    @property
    def has_requests(self) -> bool:
        """Return whether any request waits, runs, or has ended and not been popped."""
        is_busy = self._servers.replicas["is_busy"].any()
        return bool(is_busy or len(self.unrouted) or self.scoring.finished_count[0])

    def join_pair(self, transfer: KvTransfer, kv_bytes: int) -> None:
        """Give each server a link for KV caches, and keep the requests that end until popped."""
        is_prefill = self._service.scaler.role is Role.PREFILL
        self._link = {
            "is_prefill": is_prefill,
            "link_seconds_a_token": kv_bytes / transfer.bytes_per_second,
            "link_delay": transfer.delay,
        }
        if not is_prefill:  # A cache that has come is not read in chunks, as a prompt is.
            self._link["batch_tokens"] = 2**62

    def pop_finished(self) -> batching.Records:
        """Return the requests that have ended since the last call, in that order."""
        finished = self.scoring.finished[: self.scoring.finished_count[0]]
        self.scoring.finished_count[0] = 0
        return finished[finished["arrived"].argsort(kind="stable")]

    def ticks_of(self, times: Floats) -> Ints:
        ticks = np.ceil((times - self.scoring.begin) / TICK).astype(np.int64) - 1
        return ticks.clip(0, len(self.requests_by_tick) - 1)

    def open(self, gpu_model: str | None) -> int:
        """Start a server, send it requests from now on, and return its slot."""
        if not self._vacant:
            self._grow()
        self._open.append(slot := self._vacant.pop())
        profile, replica = self._service.profile, self._servers.replicas[slot]
        is_decode = self._service.scaler.role is Role.DECODE
        for name in batching.COSTS:
            is_free = is_decode and name.startswith(("prefill", "prompt", "attention"))
            replica[name] = 0 if is_free else getattr(profile, name)
            replica[name] /= profile.speed.get(gpu_model or "", 1.0)
        for name in batching.LIMITS:
            replica[name] = getattr(profile, name)
        for name, figure in self._link.items():
            replica[name] = figure
        return slot

    def drain(self, slot: int) -> None:
        """Send a server no more requests."""
        self._open.remove(slot)

    def is_busy(self, slot: int) -> bool:
        return bool(self._servers.replicas[slot]["is_busy"])

    def stop(self, slot: int) -> None:
        """Stop a server. The requests that it still has in flight are lost."""
        for array in self._servers.replicas, self._servers.buckets, self._servers.sums:
            array[slot] = 0
        self._vacant.append(slot)

    def run(self, arrivals: Arrivals, until: float) -> None:
        """Route the arrivals, and advance every server to the time `until`."""
        requests = np.zeros(len(arrivals[0]), batching.REQUEST)
        requests["arrived"], requests["prompt"], requests["output"] = arrivals
        requests["entered"], requests["answer"] = arrivals[0], arrivals[2]
        if self._service.profile.server == "triton":
            requests["prompt"] = requests["output"] = 1
        elif self._service.scaler.role is Role.PREFILL:
            requests["output"] = 1
        self.serve(requests, until)

    def serve(self, requests: batching.Records, until: float) -> None:
        """Do the same with requests that are records already, as those from prefill are."""
        self.requests += len(requests)
        np.add.at(self.requests_by_tick, self.ticks_of(requests["arrived"]), 1)
        if len(self.unrouted):
            requests = np.concatenate([self.unrouted, requests])
        routed = len(requests) if self._open else 0
        self.unrouted = requests[routed:]
        if not self._open:
            self.unrouted = requests[requests["arrived"] >= until - self._service.timeout]
        if self._link:
            self._make_room_for_finished(routed)
        picks = _NO_PICKS
        if self._service.is_balanced_at_random and routed:
            picks = self._rng.integers(len(self._open), size=routed)
        self._open = self._open[1:] + self._open[:1]  # So that ties do not always go one way.
        slots = np.array(self._open, np.int64)
        batching.serve(
            self._servers, self.scoring, slots, requests[:routed], picks, self._now, float(until)
        )
        self._now = float(until)

    def read(self, slot: int) -> Reading:
        """Return what the real server's metrics would say, and no more."""
        state = dict(zip(_FIELDS, self._servers.replicas[slot].item(), strict=True))
        sums, finished = self._servers.sums[slot].tolist(), state["finished"]
        waiting = state["end"] - state["admitted"]
        running = state["decoding"] + state["admitted"] - state["first"]
        timings = {Measure.QUEUE: Timing(finished + running, state["queue_time"])}
        if self._service.profile.server == "triton":
            timings[Measure.LATENCY] = Timing(finished, whole := sums[batching.LATENCY])
            timings[Measure.COMPUTE] = Timing(state["steps"], whole - state["queue_time"])
            return Reading(
                at=self._now,
                waiting=waiting,
                finished=finished,
                abandoned=state["abandoned"],
                timings=timings,
            )
        counts = self._servers.buckets[slot].cumsum(axis=1).tolist()
        for measure, within, total in zip(MEASURES, counts, sums, strict=True):
            bounds = BOUNDS[measure]
            timings[measure] = Timing(within[-1], total, bounds, tuple(within[: len(bounds)]))
        return Reading(
            at=self._now,
            waiting=waiting,
            running=running,
            kv_cache=state["reserved"] / state["kv_tokens"],
            # vLLM does not count a caller that gives up waiting.
            finished=finished,
            prompt_tokens=state["prompt_tokens"],
            output_tokens=state["output_tokens"],
            timings=timings,
        )

    def in_flight(self, slot: int) -> int:
        replica = self._servers.replicas[slot]
        return int(replica["end"] - replica["first"] + replica["decoding"])

    def _make_room_for_finished(self, arriving: int) -> None:
        """Compiled code checks no bounds, so there must be a place for all that could end."""
        finished, in_flight = (
            self.scoring.finished,
            map(self.in_flight, range(len(self._servers[0]))),
        )
        most = int(self.scoring.finished_count[0]) + sum(in_flight) + arriving
        if most > len(finished):
            self.scoring = self.scoring._replace(finished=np.resize(finished, 2 * most))

    def _grow(self) -> None:
        size = len(self._servers.replicas)
        more = self._blank_servers(4 + size // 2)
        self._servers = batching.Servers._make(
            map(np.concatenate, zip(self._servers, more, strict=True))
        )
        self._vacant += reversed(range(size, len(self._servers.replicas)))

    def _blank_servers(self, count: int) -> batching.Servers:
        return batching.Servers(
            np.zeros(count, batching.REPLICA),
            np.zeros((count, _QUEUE_LENGTH), batching.REQUEST),
            np.zeros((count, self._service.profile.max_sequences + 1), batching.REQUEST),
            np.zeros((count, len(MEASURES), _BUCKETS), np.int64),
            np.zeros((count, len(MEASURES))),
        )
