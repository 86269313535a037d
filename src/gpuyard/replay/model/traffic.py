"""The requests that reach a service: listed one by one, or drawn from rates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpuyard.model.arrays import Floats, Ints

MOST_TOKENS = 10_000_000
TICK = 5.0
"""The seconds between two scrapes. Requests are also counted by the tick in which they arrive."""
# Arrivals are drawn a stretch at a time, so that every policy sees the very same ones.
_STRETCH = 5.0

Arrivals = tuple[Floats, Ints, Ints]
"""Arrival times in order, with the tokens of each prompt and of each answer."""


class Traffic(Protocol):
    """A source of requests between two times."""

    @property
    def begin(self) -> float: ...
    @property
    def end(self) -> float: ...

    def rate(self, since: float, until: float) -> float:
        """Return the mean requests a second in a period."""

    def sizes(self, count: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
        """Return the prompt and answer tokens of `count` typical requests."""

    def stream(self) -> Callable[[float], Arrivals]:
        """Return a function that gives the requests up to a time, each only once."""


@dataclass(frozen=True, eq=False)
class Requests:
    """Traffic that is listed request by request, in order of time."""

    times: Floats
    prompts: Ints
    outputs: Ints

    @property
    def begin(self) -> float:
        return float(self.times[0])

    @property
    def end(self) -> float:
        return float(self.times[-1])

    def rate(self, since: float, until: float) -> float:
        within = (since <= self.times) & (self.times <= until)
        return np.count_nonzero(within) / max(until - since, 1)

    def sizes(self, count: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
        drawn = rng.integers(len(self.times), size=count)
        return self.prompts[drawn], self.outputs[drawn]

    def stream(self) -> Callable[[float], Arrivals]:
        given = 0

        def until(moment: float) -> Arrivals:
            nonlocal given
            fresh = slice(given, given := int(self.times.searchsorted(moment, "right")))
            return self.times[fresh], self.prompts[fresh], self.outputs[fresh]

        return until


@dataclass(frozen=True, eq=False)
class Rates:
    """Poisson arrivals, at a rate that runs straight from each point to the next."""

    times: Floats
    rates: Floats
    prompt: int
    output: int
    spread: float = 0.0
    """The standard deviation of the lengths, which are log-normal, over their mean."""
    seed: int = 0

    @property
    def begin(self) -> float:
        return float(self.times[0])

    @property
    def end(self) -> float:
        return float(self.times[-1])

    def rate(self, since: float, until: float) -> float:
        return float(np.interp(np.linspace(since, until, 1000), self.times, self.rates).mean())

    def sizes(self, count: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
        lengths: NDArray[np.float64] = np.full((2, count), [[self.prompt], [self.output]], float)
        if self.spread:
            sigma = np.sqrt(np.log1p(self.spread**2))
            lengths *= np.exp(sigma * rng.standard_normal((2, count)) - sigma**2 / 2)
        prompts, outputs = lengths.round().clip(1, MOST_TOKENS).astype(np.int64)
        return prompts, outputs

    def stream(self) -> Callable[[float], Arrivals]:
        rng, drawn_to = np.random.default_rng(self.seed), self.begin
        left: Arrivals = np.zeros(0), *self.sizes(0, rng)

        def until(moment: float) -> Arrivals:
            nonlocal drawn_to, left
            parts = [left]
            while drawn_to < min(moment, self.end):
                length = min(_STRETCH, self.end - drawn_to)
                rate = np.interp(drawn_to + length / 2, self.times, self.rates)
                times = drawn_to + length * np.sort(rng.random(rng.poisson(rate * length)))
                parts.append((times, *self.sizes(len(times), rng)))
                drawn_to += length
            times, prompts, outputs = map(np.concatenate, zip(*parts, strict=True))
            cut = times.searchsorted(moment, "right")
            left = times[cut:], prompts[cut:], outputs[cut:]
            return times[:cut], prompts[:cut], outputs[:cut]

        return until
