"""The traffic that the serving benchmarks replay: public traces, and seeded made-up loads."""

import csv
import math
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from gpuyard.model.readings import Measure
from gpuyard.model.resources import CARD
from gpuyard.model.services import Scaler, Slo
from gpuyard.replay.inputs.traffic_files import read_rates, read_requests
from gpuyard.replay.model.trace import ServiceTrace, requirements_of
from gpuyard.replay.model.traffic import TICK, Rates, Requests, Traffic
from gpuyard.simulation.profiles import Profile, shipped

DAY = 86_400
SMALL, LARGE = shipped()["llama-3.1-8b-h200"], shipped()["llama-2-70b-4xh100"]
# One picture at a time, in steps of a second.
PICTURES = Profile(step_ms=1000, max_sequences=1)
_WORKING_DAY = [
    (8, 20),
    (8.75, 30),
    (9, 150),
    (12, 170),
    (12.25, 60),
    (13, 60),
    (13.25, 160),
    (17, 140),
    (20, 20),
]
"""Hours of the day, and the requests a second at each."""


def service_of(
    traffic: Traffic, profile: Profile = SMALL, ttft: float = 0.5, itl: float = 0.05
) -> ServiceTrace:
    slo = Slo({Measure.TTFT: ttft, Measure.ITL: itl})
    return ServiceTrace(
        scaler=Scaler(namespace="default", name="chat", slo=slo, max_replicas=40),
        traffic=traffic,
        profile=profile,
        requirements=requirements_of(profile.gpus * CARD),
    )


def bursts(
    seed: int,
    gaps: tuple[float, float],
    lengths: tuple[float, float] = (10, 40),
    rates: tuple[float, float] = (15, 45),
    between: float = 1.0,
    seconds: float = 7200.0,
) -> Rates:
    """Return bursts whose gaps, lengths and rates are each uniform between two bounds."""
    rng, points = np.random.default_rng(seed), [(0.0, between)]
    while (begin := points[-1][0] + rng.uniform(*gaps)) < seconds - lengths[1] - 1:
        end, rate = begin + rng.uniform(*lengths), rng.uniform(*rates)
        points += [(begin, between), (begin + 0.1, rate), (end, rate), (end + 0.1, between)]
    times, levels = np.array([*points, (seconds, between)]).T
    return Rates(times, levels, 2000, 30, seed=seed)


def noisy(traffic: Rates, deviation: float = 0.15, correlation_time: float = 60.0) -> Rates:
    """Return the traffic with its rate multiplied by log-normal noise whose mean is 1."""
    times, kept = (
        np.arange(traffic.begin, traffic.end + 1, TICK),
        math.exp(-TICK / correlation_time),
    )
    noise = np.random.default_rng([traffic.seed, 1]).standard_normal(len(times))
    for tick in range(1, len(times)):
        noise[tick] = kept * noise[tick - 1] + math.sqrt(1 - kept**2) * noise[tick]
    rates = np.interp(times, traffic.times, traffic.rates)
    rates *= np.exp(deviation * noise - deviation**2 / 2)
    return Rates(times, rates, traffic.prompt, traffic.output, traffic.spread, traffic.seed)


def steady(seed: int, rate: float, seconds: float = 7200.0, spread: float = 0.0) -> Rates:
    return Rates(np.array([0, seconds]), np.array([rate, rate]), 1000, 200, spread, seed)


def working_days(days: int, seed: int) -> Rates:
    """Return days with a steep rise in the morning and after lunch, each a little different."""
    rng, points = np.random.default_rng(seed), [(0.0, _WORKING_DAY[0][1])]
    for day in range(days):
        shift, size = rng.normal(0, 180), rng.normal(1, 0.07)
        points += [(day * DAY + hour * 3600 + shift, rate * size) for hour, rate in _WORKING_DAY]
    times, rates = np.array([*points, (days * DAY, points[0][1])]).T
    return Rates(times, rates, 1000, 200, seed=seed)


def servegen(data: Path, first: int, last: int, spread: float = 0.0) -> Rates:
    """Return ServeGen's days from `first` to `last`, counted from 1."""
    times, rates = read_rates(data / "servegen" / "m-large-rates.csv")
    chosen = ((first - 1) * DAY <= times) & (times <= last * DAY)
    return Rates(times[chosen], rates[chosen], 1000, 200, spread, last)


def azure(data: Path) -> Requests:
    return read_requests(data / "azure-llm-2023" / "AzureLLMInferenceTrace_conv.csv")


def mooncake(data: Path) -> ServiceTrace:
    requests = read_requests(data / "mooncake" / "conversation_trace.jsonl")
    return service_of(requests, SMALL, 10.0, 0.1)


def pictures(data: Path, first: int, last: int) -> ServiceTrace:
    """Return days of Alibaba's image requests. Each takes the seconds that it really took."""
    with (data / "alibaba-genai" / "lora_request_trace.csv").open(encoding="utf-8") as file:
        rows = [
            (
                datetime.fromisoformat(row["gmt_create"]).replace(tzinfo=UTC).timestamp(),
                max(float(row["exec_time_seconds"] or 0), 1),
            )
            for row in csv.DictReader(file)
        ]
    times, seconds = np.array(sorted(rows)).T
    day = (times - times[0] // DAY * DAY) // DAY + 1
    chosen = (first <= day) & (day <= last)
    steps = seconds[chosen].astype(np.int64)
    service = service_of(Requests(times[chosen], np.ones_like(steps), steps), PICTURES)
    scaler = replace(service.scaler, slo=Slo({Measure.TTFT: 40.0}))
    return replace(service, scaler=scaler, timeout=600.0, grace=600.0)
