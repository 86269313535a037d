"""A model server's batching in real time, at the costs of a profile."""

import asyncio
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NoReturn

from gpuyard.model.readings import Measure, Reading, Timing
from gpuyard.simulation.profiles import BOUNDS, Profile, step_time

_MOST_MADE_UP = 1.0
"""The seconds of lateness that the following steps make up for."""


@dataclass(slots=True, eq=False)
class _Request:
    prompt: int
    output: int
    arrived: float = field(default_factory=time.monotonic)
    first_token: float = 0.0
    generated: int = 0
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    done: asyncio.Event = field(default_factory=asyncio.Event)


class _Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self._counts, self._total = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self._total += seconds

    def timing(self) -> Timing:
        *within, count = accumulate(self._counts)
        return Timing(count, self._total, self._bounds, tuple(within))


class Batcher:
    """Answers requests by continuous batching, and keeps a model server's metrics."""

    def __init__(self, profile: Profile, speed: float) -> None:
        self._profile, self._speed = profile, speed
        self._waiting: deque[_Request] = deque()
        self._running: list[_Request] = []
        self._has_work = asyncio.Event()
        bounds = BOUNDS | {Measure.QUEUE: BOUNDS[Measure.TTFT]}
        self._histograms = {measure: _Histogram(each) for measure, each in bounds.items()}
        self._finished = self._prompt_tokens = self._output_tokens = self._steps = 0
        self._computing = 0.0

    async def answer(
        self, prompt: int, output: int, on_first_token: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Return once the request is answered. If its caller leaves, it is dropped."""
        self._waiting.append(request := _Request(prompt, output))
        self._has_work.set()
        try:
            if on_first_token:
                await request.begun.wait()
                await on_first_token()
            await request.done.wait()
        finally:
            for held in () if request.done.is_set() else (self._waiting, self._running):
                if request in held:
                    held.remove(request)

    async def work_forever(self) -> NoReturn:
        step_ends = 0.0
        while True:
            if not self._has_work.is_set():
                await self._has_work.wait()
                step_ends = time.monotonic()
            fresh = self._admit()
            resident = sum(each.prompt + each.generated for each in self._running)
            read, attended = (sum(each.prompt**power for each in fresh) for power in (1, 2))
            seconds = step_time(self._profile, len(self._running), resident, read, attended)
            self._running += fresh
            # From when the last step was due, so that a busy processor does not slow the model.
            step_ends = max(step_ends, time.monotonic() - _MOST_MADE_UP) + seconds / self._speed
            await asyncio.sleep(step_ends - time.monotonic())
            self._end_step(seconds / self._speed)
            if not (self._waiting or self._running):
                self._has_work.clear()

    def reading(self) -> Reading:
        timings = {measure: each.timing() for measure, each in self._histograms.items()}
        return Reading(
            at=time.time(),
            waiting=len(self._waiting),
            running=len(self._running),
            kv_cache=_tokens(self._running) / self._profile.kv_tokens,
            finished=self._finished,
            prompt_tokens=self._prompt_tokens,
            output_tokens=self._output_tokens,
            timings=timings | {Measure.COMPUTE: Timing(self._steps, self._computing)},
        )

    def _admit(self) -> list[_Request]:
        profile, waiting, now = self._profile, self._waiting, time.monotonic()
        fresh: list[_Request] = []
        while waiting and len(self._running) + len(fresh) < profile.max_sequences:
            is_full = _tokens([*self._running, *fresh, waiting[0]]) > profile.kv_tokens
            if is_full or sum(each.prompt for each in fresh) >= profile.batch_tokens:
                break
            fresh.append(waiting.popleft())
            self._histograms[Measure.QUEUE].add(now - fresh[-1].arrived)
        return fresh

    def _end_step(self, seconds: float) -> None:
        now, histograms = time.monotonic(), self._histograms
        self._steps += 1
        self._computing += seconds * len(self._running)
        self._output_tokens += len(self._running)
        for request in self._running:
            request.generated += 1
            if request.generated == 1:
                request.first_token = now
                request.begun.set()
                self._prompt_tokens += request.prompt
                histograms[Measure.TTFT].add(now - request.arrived)
            if request.generated == request.output:
                if request.output > 1:
                    histograms[Measure.ITL].add((now - request.first_token) / (request.output - 1))
                histograms[Measure.LATENCY].add(now - request.arrived)
                self._finished += 1
                request.done.set()
        self._running = [each for each in self._running if not each.done.is_set()]


def _tokens(requests: list[_Request]) -> int:
    return sum(each.prompt + each.output for each in requests)
