"""What happened to every job and service under one policy."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuyard.model.arrays import Ints
from gpuyard.model.pools import NodeGroup
from gpuyard.replay.model.baselines import FixedSettings, KedaSettings
from gpuyard.replay.model.runs import Outcome, Run
from gpuyard.replay.model.trace import Job, ServiceTrace


@dataclass(slots=True)
class JobRecord:
    """What happened to one job."""

    job: Job
    runs: list[Run] = field(default_factory=list)
    dropped: bool = False
    lost: float = 0.0
    """Seconds spent on work that an eviction undid, and on restarting."""
    why_waiting: str | None = None
    """Its pending status, if it was still waiting when nothing more could happen."""
    left_at: float | None = None
    """If it did not finish, the moment up to which its delay counts."""
    allocated_milli_gpu: int | None = None
    """The milli-GPU of its latest run, which for partitions depends on the node."""

    @property
    def milli_gpu(self) -> int:
        return self.job.milli_gpu if self.allocated_milli_gpu is None else self.allocated_milli_gpu

    @property
    def state(self) -> str:
        outcome = self.runs[-1].outcome if self.runs else None
        if outcome in (Outcome.FINISHED, Outcome.RUNNING):
            return outcome.value
        if self.dropped:
            return "dropped"
        return "running" if outcome is Outcome.TRUNCATED else "waiting"

    @property
    def delay(self) -> float | None:
        """Return the seconds from its arrival to its end in which its work did not advance.

        For a finished job, that is how much later it ended than on a cluster of its own.
        """
        if self.state == Outcome.FINISHED:
            end, duration = self.runs[-1].end, self.job.duration
            assert end is not None and duration is not None
            return max(0.0, end - self.job.submit - duration)
        if self.left_at is None:
            return None
        return max(0.0, self.left_at - self.job.submit - self.work_by(self.left_at))

    @property
    def holds_gpus(self) -> bool:
        """Return whether its last run has not ended."""
        return bool(self.runs) and self.runs[-1].end is None

    def work_by(self, end: float) -> float:
        return sum(run.length(end) for run in self.runs) - self.lost


class CounterSample(NamedTuple):
    """A service's cumulative counts of requests at one moment."""

    at: float
    requests: int
    answered: int
    met: int
    histograms: Ints
    """One latency histogram for each of `histogram.MEASURES`."""


@dataclass(slots=True)
class ServiceRecord:
    """What happened to one service."""

    service: ServiceTrace
    runs: list[Run] = field(default_factory=list)
    """One run for each replica."""
    samples: list[CounterSample] = field(default_factory=list)
    changes: int = 0
    requests_by_tick: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    met_by_tick: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """Both count a request in the tick in which it arrived."""
    settings: KedaSettings | FixedSettings | None = None
    """Those of the baseline that scaled it."""


class PairRecord(NamedTuple):
    """A prefill service and the decode service after it."""

    prefill: ServiceRecord
    decode: ServiceRecord
    whole: ServiceRecord
    """Their requests from end to end, as of one service. It has no runs."""


@dataclass(slots=True)
class Rental:
    """A machine of a pool, which is paid for from its launch to its release."""

    node: str
    pool: str
    group: NodeGroup
    launched: float
    joined: float | None = None
    released: float | None = None

    def hours(self, until: float) -> float:
        return max(0.0, (until if self.released is None else self.released) - self.launched) / 3600


@dataclass(slots=True)
class History:
    """The result of replaying a scenario under one policy."""

    records: list[JobRecord]
    start: float
    end: float
    services: list[ServiceRecord] = field(default_factory=list)
    rentals: list[Rental] = field(default_factory=list)
    reshapes: int = 0
    pairs: list[PairRecord] = field(default_factory=list)
    is_actual: bool = False
    """True if it really happened. It then knows nothing of the scenario's services and pools."""
