"""The figures of a replay. `summary.json` holds them as they are here."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from gpuyard.kube.api.events import timestamp
from gpuyard.model.resources import CARD
from gpuyard.replay.model.history import History, JobRecord
from gpuyard.replay.model.runs import Outcome
from gpuyard.replay.model.trace import Job, Scenario
from gpuyard.replay.results.actual import ActualCluster
from gpuyard.replay.results.service_figures import (
    PairFigures,
    ServiceFigures,
    figures_of,
    figures_of_pair,
)

FORMAT_VERSION = 1

_SIZES = {
    "0": 0,
    "<1": CARD - 1,
    "1": CARD,
    "2-3": 4 * CARD - 1,
    "4-7": 8 * CARD - 1,
    "8": 8 * CARD,
    ">8": float("inf"),
}
_STUCK_LISTED = 20


class Delay(Struct):
    """Statistics of the delay in seconds, over all jobs."""

    mean: float
    median: float
    p95: float
    p99: float
    max: float
    weighted: float | None
    """The mean with each job weighted by its GPUs times its duration. None if all have none."""


class Figures(Struct, rename="camel", kw_only=True):
    """The figures of a group of jobs."""

    jobs: int
    finished: int
    running: int
    waiting: int
    dropped: int
    timed_out: int
    """Those of the dropped jobs that their time limit ended."""
    delay: Delay | None
    gpu_hours: float
    evictions: int
    failures: int
    gpu_hours_lost: float
    gpu_time_lost: float
    """The lost GPU time as a share of the GPU time held."""


class SizedFigures(Figures, rename="camel", kw_only=True):
    """A group's figures, and those of each size of job in it."""

    by_size: dict[str, Figures]


class PoolFigures(Struct, rename="camel"):
    """What one pool's nodes cost."""

    cost: float | None
    """None if it had a node of a group with no price."""
    node_hours: float
    nodes_bought: int


class PolicySummary(SizedFigures, rename="camel", kw_only=True):
    """All the figures of one policy."""

    start: float
    makespan: float
    """The second of its first event, and the seconds from then to its last."""
    mean_gpus: float
    """The mean size of its cluster, with the nodes of pools, over the comparison's window."""
    gpu_held: float | None
    """The share of that GPU time that jobs and replicas held. None if there was none."""
    gpu_use: float | None
    """The same without the time that was lost."""
    gpus_held_at_end: float
    by_queue: dict[str, SizedFigures]
    stuck: dict[str, str]
    """Some of the jobs that were left waiting, and why."""
    services: dict[str, ServiceFigures]
    pairs: dict[str, PairFigures] = {}
    """Each is under the name of its decode service."""
    pools: dict[str, PoolFigures]
    reshapes: int


class Assumption(Struct):
    """Something that a replay takes for granted, as a value and in a sentence."""

    value: float | str | bool | list[int] | None
    text: str


class Summary(Struct, rename="camel", kw_only=True):
    """The content of `summary.json`."""

    version: int = FORMAT_VERSION
    input: list[str] = []
    origin: str | None = None
    """The time of second 0, where the input tells."""
    nodes: int
    gpus: int
    jobs: int
    policies: dict[str, PolicySummary]
    failed: dict[str, str] = {}
    """The policies that have no figures, and why."""
    warnings: list[str] = []
    assumptions: dict[str, Assumption] = {}

    @property
    def failure_messages(self) -> list[str]:
        """Return a sentence for each policy that failed."""
        return [f"The policy {name} has no results: {why}" for name, why in self.failed.items()]


def summarise(scenario: Scenario, histories: dict[str, History]) -> Summary:
    return Summary(
        origin=None if scenario.origin is None else timestamp(scenario.origin),
        nodes=len(scenario.nodes),
        gpus=scenario.gpus,
        jobs=len(scenario.jobs),
        policies={name: policy_summary(each, scenario) for name, each in histories.items()},
    )


def policy_summary(
    history: History, scenario: Scenario, cluster: ActualCluster | None = None
) -> PolicySummary:
    """Return one policy's figures, on `cluster` if that is not the scenario's."""
    records = history.records
    makespan = history.end - history.start
    queues = sorted(grouped(records, lambda job: job.queue).items())
    held = sum(record.milli_gpu for record in records if record.holds_gpus) / CARD
    stuck = [(record.job.name, record.why_waiting) for record in records if record.why_waiting]
    services = {each.service.scaler.name: figures_of(each) for each in history.services}
    serving = 3600 * sum(each.gpu_hours for each in services.values())
    gpus = cluster.gpus if cluster else scenario.mean_gpus(history.start, history.end)
    gpus += _rented_gpu_seconds(history) / (makespan or 1)
    pools = [] if history.is_actual else scenario.pools
    mean_held = (_gpu_seconds(records, history.end) + serving) / makespan if makespan else held
    mean_lost = _lost_gpu_seconds(records) / makespan if makespan else 0.0
    return PolicySummary(
        **asdict(_sized_figures(records, history.end)),
        start=round(history.start, 3),
        makespan=round(makespan, 3),
        mean_gpus=round(gpus, 3),
        gpu_held=round(mean_held / gpus, 6) if gpus else None,
        gpu_use=round(max(0.0, mean_held - mean_lost) / gpus, 6) if gpus else None,
        gpus_held_at_end=held,
        by_queue={name: _sized_figures(team, history.end) for name, team in queues},
        stuck=dict(stuck[:_STUCK_LISTED]),
        services=services,
        pairs={each.decode.service.scaler.name: figures_of_pair(each) for each in history.pairs},
        reshapes=history.reshapes,
        pools={pool.name: _pool(history, pool.name) for pool in pools},
    )


def _pool(history: History, name: str) -> PoolFigures:
    rentals = [each for each in history.rentals if each.pool == name]
    cost = sum(each.hours(history.end) * each.group.price for each in rentals)
    hours = sum(each.hours(history.end) for each in rentals)
    is_known = all(each.group.price for each in rentals)
    return PoolFigures(round(cost, 2) if is_known else None, round(hours, 3), len(rentals))


def _rented_gpu_seconds(history: History) -> float:
    return sum(
        each.group.template.cards
        * max(0.0, min(each.released or math.inf, history.end) - each.launched)
        for each in history.rentals
        if each.group.template
    )


def _size_of(job: Job) -> str:
    return next(size for size, most in _SIZES.items() if job.milli_gpu <= most)


def grouped(
    records: Sequence[JobRecord], group_of: Callable[[Job], str]
) -> dict[str, list[JobRecord]]:
    groups: dict[str, list[JobRecord]] = {}
    for record in records:
        groups.setdefault(group_of(record.job), []).append(record)
    return groups


def _sized_figures(records: Sequence[JobRecord], end: float) -> SizedFigures:
    sizes = grouped(records, _size_of)
    by_size = {size: job_figures(sizes[size], end) for size in _SIZES if size in sizes}
    return SizedFigures(**asdict(job_figures(records, end)), by_size=by_size)


def job_figures(records: Sequence[JobRecord], end: float) -> Figures:
    states = Counter(record.state for record in records)
    held = _gpu_seconds(records, end)
    lost = _lost_gpu_seconds(records)
    return Figures(
        jobs=len(records),
        finished=states["finished"],
        running=states["running"],
        waiting=states["waiting"],
        dropped=states["dropped"],
        timed_out=sum(run.outcome is Outcome.TIMED_OUT for it in records for run in it.runs),
        delay=_delay(records),
        gpu_hours=round(held / 3600, 3),
        evictions=sum(run.outcome is Outcome.EVICTED for record in records for run in record.runs),
        failures=sum(run.outcome is Outcome.FAILED for record in records for run in record.runs),
        gpu_hours_lost=round(lost / 3600, 3),
        gpu_time_lost=round(lost / held, 6) if held else 0.0,
    )


def _delay(records: Sequence[JobRecord]) -> Delay | None:
    finished = [record for record in records if record.delay is not None]
    if not finished:
        return None
    delays = np.array([record.delay for record in finished])
    # The job's own request, so that it has the same weight under every policy.
    work = [record.job.milli_gpu * (record.job.duration or 0.0) for record in finished]
    figures = np.mean(delays), *np.percentile(delays, [50, 95, 99, 100])
    mean, median, p95, p99, longest = (round(float(figure), 3) for figure in figures)
    weighted = round(float(np.average(delays, weights=work)), 3) if any(work) else None
    return Delay(mean, median, p95, p99, longest, weighted)


def _lost_gpu_seconds(records: Sequence[JobRecord]) -> float:
    return sum(record.lost * record.milli_gpu / CARD for record in records)


def _gpu_seconds(records: Sequence[JobRecord], end: float) -> float:
    return sum(
        record.milli_gpu / CARD * run.length(end) for record in records for run in record.runs
    )
