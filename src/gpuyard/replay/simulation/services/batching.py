"""Continuous batching, request by request and step by step. A day is 40 million of each.

Numba compiles it, so the state is in arrays of records.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from gpuyard.replay.model.histogram import FINE_BUCKETS, FINE_PER_DOUBLING, FINEST
from gpuyard.replay.model.traffic import TICK
from gpuyard.simulation.profiles import step_time

Records = NDArray[np.void]
Record = Any

COSTS = ["step_ms", "sequence_ms", "resident_ms", "prefill_ms", "prompt_ms", "attention_ms"]
LIMITS = "kv_tokens", "batch_tokens", "max_sequences"
_STATE = {
    "is_busy": np.bool_,
    "step_ends": np.float64,
    "steps": np.int64,
    # Places in its queue: the first request that does not decode yet, the first whose prompt the
    # step under way will not finish, the first that has not been admitted, and the next to come.
    "first": np.int64,
    "unread": np.int64,
    "admitted": np.int64,
    "end": np.int64,
    "read_of_unread": np.int64,
    "decoding": np.int64,
    "resident": np.int64,
    "reserved": np.int64,
    "finished": np.int64,
    "abandoned": np.int64,
    "prompt_tokens": np.int64,
    "output_tokens": np.int64,
    "queue_time": np.float64,
    # In a pair of services, a prefill replica sends each prompt's cache and a decode one gets it.
    "is_prefill": np.bool_,
    "link_seconds_a_token": np.float64,
    "link_delay": np.float64,
    "link_free_at": np.float64,
}
REPLICA = np.dtype(
    list((dict.fromkeys(COSTS, np.float64) | dict.fromkeys(LIMITS, np.int64) | _STATE).items()),
    align=True,
)
REQUEST = np.dtype(
    [
        *[("arrived", "f8"), ("begun", "f8"), ("last_step", "i8")],
        *[("prompt", "i4"), ("output", "i4")],
        # When it reached the first of a pair, when its cache has moved, and its whole answer.
        *[("entered", "f8"), ("cache_at", "f8"), ("answer", "i8")],
    ]
)

TTFT, ITL, LATENCY = range(3)
"""The rows of each measure, as in `histogram.MEASURES`."""

_step_time = njit(step_time, inline="always")


class Servers(NamedTuple):
    """The state of all servers. Each array's first index is a replica's slot."""

    replicas: Records
    queues: Records
    """A ring buffer of waiting requests for each replica."""
    batches: Records
    """A heap of decoding requests for each replica, by `last_step`."""
    buckets: NDArray[np.int64]
    sums: NDArray[np.float64]


class Scoring(NamedTuple):
    """A service's targets and results. Each array's first index is a measure."""

    targets: NDArray[np.float64]
    bounds: NDArray[np.float64]
    histograms: NDArray[np.int64]
    """A histogram of the whole service, for the report."""
    met: NDArray[np.int64]
    """How many of the requests that arrived in each tick met every target."""
    begin: float
    """When the first tick begins."""
    timeout: float
    finished: Records
    """The requests of one half of a pair that have ended, each with that time as `arrived`."""
    finished_count: NDArray[np.int64]


@njit(cache=True)
def serve(
    servers: Servers,
    scoring: Scoring,
    slots: NDArray[np.int64],
    arrivals: Records,
    picks: NDArray[np.int64],
    since: float,
    until: float,
) -> None:
    """Give each arrival to one of `slots`: the one in `picks`, or else that with least to do."""
    replicas, queues, batches, buckets, sums = servers
    for number in range(len(arrivals)):
        now = max(arrivals[number].arrived, since)
        chosen, least = -1, 2**62
        for turn in range(len(slots)):
            slot = slots[turn]
            replica = replicas[slot]
            if replica.is_busy and replica.step_ends <= now:
                _run(replica, queues[slot], batches[slot], buckets[slot], sums[slot], scoring, now)
            load = replica.end - replica.first + replica.decoding
            if load < least:
                chosen, least = slot, load
        chosen = slots[picks[number]] if len(picks) else chosen
        _enqueue(replicas[chosen], queues[chosen], arrivals[number], scoring.timeout, now)
    for slot in range(len(replicas)):
        _run(replicas[slot], queues[slot], batches[slot], buckets[slot], sums[slot], scoring, until)


@njit(inline="always")
def _enqueue(replica: Record, queue: Records, request: Record, timeout: float, now: float) -> None:
    is_full = replica.end - replica.first == len(queue)
    if is_full or request.prompt + request.output > replica.kv_tokens:
        replica.abandoned += 1
        return
    if replica.link_seconds_a_token and not replica.is_prefill:
        received_at = _transfer(replica, request, now)
        request.cache_at = max(request.cache_at, received_at) + replica.link_delay
    queue[replica.end % len(queue)] = request
    replica.end += 1
    if not replica.is_busy:
        _begin_step(replica, queue, timeout, now)


@njit(inline="always")
def _transfer(replica: Record, request: Record, now: float) -> float:
    """Put a prompt's cache on a replica's link behind the others, and return when it is through."""
    seconds = request.prompt * replica.link_seconds_a_token
    replica.link_free_at = max(replica.link_free_at, now) + seconds
    return float(replica.link_free_at)


@njit
def _run(
    replica: Record,
    queue: Records,
    batch: Records,
    buckets: NDArray[np.int64],
    sums: NDArray[np.float64],
    scoring: Scoring,
    until: float,
) -> None:
    while replica.is_busy and replica.step_ends <= until:
        now = replica.step_ends
        replica.steps += 1
        replica.output_tokens += replica.decoding
        replica.resident += replica.decoding
        while replica.first < replica.unread:
            request = queue[replica.first % len(queue)]
            request.begun, request.last_step = now, replica.steps + request.output - 1
            _time(TTFT, now - request.arrived, buckets, sums, scoring)
            replica.first += 1
            replica.prompt_tokens += request.prompt
            replica.output_tokens += 1
            replica.resident += request.prompt + 1
            _push(batch, replica.decoding, request)
            replica.decoding += 1
        while replica.decoding and batch[0].last_step <= replica.steps:
            _finish(replica, batch[0], buckets, sums, scoring, now)
            replica.decoding -= 1
            _drop_top(batch, replica.decoding)
        _begin_step(replica, queue, scoring.timeout, now)


@njit(inline="always")
def _begin_step(replica: Record, queue: Records, timeout: float, now: float) -> None:
    """Start a step: each sequence gets a token, and prompts fill the rest of the batch."""
    while replica.admitted == replica.first < replica.end:
        if now - queue[replica.first % len(queue)].arrived <= timeout:
            break
        replica.first = replica.unread = replica.admitted = replica.first + 1
        replica.abandoned += 1
    token_budget, read, attended = max(replica.batch_tokens - replica.decoding, 1), 0, 0.0
    while read < token_budget and replica.unread < replica.end:
        request = queue[replica.unread % len(queue)]
        if replica.unread == replica.admitted:
            running, size = replica.decoding + replica.admitted - replica.first, _size(request)
            if running == replica.max_sequences or replica.reserved + size > replica.kv_tokens:
                break
            if request.cache_at > now:
                break
            replica.admitted += 1
            replica.reserved += size
            replica.queue_time += now - request.arrived
        before = replica.read_of_unread
        after = replica.read_of_unread = min(request.prompt, before + token_budget - read)
        read, attended = read + after - before, attended + after**2 - before**2
        if after == request.prompt:
            replica.unread, replica.read_of_unread = replica.unread + 1, 0
    replica.is_busy = replica.decoding > 0 or replica.admitted > replica.first
    replica.step_ends = now + _step_time(
        replica, replica.decoding, replica.resident, read, attended
    )
    if not replica.is_busy and replica.admitted < replica.end:  # It waits for a cache.
        replica.is_busy, replica.step_ends = True, queue[replica.admitted % len(queue)].cache_at


@njit(inline="always")
def _finish(
    replica: Record,
    request: Record,
    buckets: NDArray[np.int64],
    sums: NDArray[np.float64],
    scoring: Scoring,
    now: float,
) -> None:
    replica.finished += 1
    replica.resident -= _size(request)
    replica.reserved -= _size(request)
    is_met = request.begun - request.arrived <= scoring.targets[TTFT]
    is_met &= _time(LATENCY, now - request.arrived, buckets, sums, scoring)
    if request.output > 1:
        is_met &= _time(ITL, (now - request.begun) / (request.output - 1), buckets, sums, scoring)
    if is_met:
        tick = math.ceil((request.arrived - scoring.begin) / TICK) - 1
        scoring.met[min(max(tick, 0), len(scoring.met) - 1)] += 1
    if replica.link_seconds_a_token:
        if replica.is_prefill:
            request.cache_at = _transfer(replica, request, now)
        request.arrived, request.output = now, request.answer
        scoring.finished[scoring.finished_count[0]] = request
        scoring.finished_count[0] += 1


@njit(inline="always")
def _time(
    measure: int,
    seconds: float,
    buckets: NDArray[np.int64],
    sums: NDArray[np.float64],
    scoring: Scoring,
) -> bool:
    """Count a length of time, and return whether it meets its target."""
    bucket = 0
    while seconds > scoring.bounds[measure, bucket]:
        bucket += 1
    buckets[measure, bucket] += 1
    sums[measure] += seconds
    fine = int(math.log2(max(seconds / FINEST, 1.0)) * FINE_PER_DOUBLING)
    scoring.histograms[measure, min(fine, FINE_BUCKETS - 1)] += 1
    return bool(seconds <= scoring.targets[measure])


@njit(inline="always")
def _size(request: Record) -> int:
    return int(request.prompt + request.output)


@njit(inline="always")
def _push(heap: Records, size: int, request: Record) -> None:
    place = size
    while place and heap[(place - 1) // 2].last_step > request.last_step:
        heap[place] = heap[(place - 1) // 2]
        place = (place - 1) // 2
    heap[place] = request


@njit(inline="always")
def _drop_top(heap: Records, size: int) -> None:
    """Pop the heap's top. `size` is the new size, so the request to sink is just beyond it."""
    place, child = 0, 1
    while child < size:
        if child + 1 < size and heap[child + 1].last_step < heap[child].last_step:
            child += 1
        if heap[child].last_step >= heap[size].last_step:
            break
        heap[place] = heap[child]
        place, child = child, 2 * child + 1
    heap[place] = heap[size]
