"""Live inference: what is asked of a service, and the workload whose replicas give it."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Protocol

from msgspec import Struct

from gpuyard.model.pods import Pod
from gpuyard.model.readings import Measure, Problem
from gpuyard.model.selectors import Selector


class Role(StrEnum):
    """Which part of inference a service does, if prefill and decode are split."""

    UNIFIED = "unified"
    PREFILL = "prefill"
    DECODE = "decode"


class Slo(Struct, frozen=True):
    """Latency targets, which must be met at a percentile."""

    targets: Mapping[Measure, float]
    """The target of each measure, in seconds."""
    percentile: float = 99.0

    @property
    def budget(self) -> float:
        """Return the share of requests that may miss the targets."""
        return 1 - self.percentile / 100

    def for_role(self, role: Role) -> "Slo":
        """Return the targets that a role answers for: no ITL for prefill, no TTFT for decode."""
        others = {Role.PREFILL: Measure.ITL, Role.DECODE: Measure.TTFT}.get(role)
        own = {measure: it for measure, it in self.targets.items() if measure is not others}
        return Slo(own, self.percentile)


class Windows(Protocol):
    """Periods that recur. The answer depends on the arguments alone."""

    def overlap(self, since: float, until: float) -> bool:
        """Return whether one is open at any time in this span of the engine's clock."""


class Schedule(Struct, frozen=True):
    """A higher minimum of replicas, for as long as one of its windows is open."""

    title: str
    min_replicas: int
    windows: Windows


class Scaler(Struct, frozen=True, kw_only=True):
    """An InferenceScaler's spec, in the engine's units. Times are in seconds."""

    namespace: str
    name: str
    slo: Slo
    min_replicas: int = 1
    max_replicas: int
    schedules: tuple[Schedule, ...] = ()
    role: Role = Role.UNIFIED
    only_recommends: bool = False
    spare_replicas: int = 0
    scale_down_delay: float | None = None
    can_wake: bool = False
    zero_after: float = 900.0
    most_tensor_activity: float | None = None
    most_gpu_memory: float | None = None

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def may_sleep(self) -> bool:
        """Return whether it may go to zero, which takes something that brings it back."""
        return not self.min_replicas and (self.can_wake or bool(self.schedules))


class ScaleTarget(Struct, frozen=True, kw_only=True):
    """The Deployment, StatefulSet or LeaderWorkerSet that a scaler sets."""

    selector: Selector
    replicas: int
    template: tuple[Pod, ...]
    """The pods of one more replica."""
    lets_us_choose: bool = True
    """True if we can choose which replicas go. Otherwise the highest index does."""
    is_rolling: bool = False
    conflicting_scaler: str | None = None
    """A conflicting autoscaler that sets it too."""
    is_halted: bool = False
    """True if it cannot be scaled for now. Its pods still count as serving work."""


class ServiceReport(Struct, frozen=True, kw_only=True):
    """A service's state, for its status and for people. Rates are requests a second."""

    current: int
    ready: int
    desired: int
    spare: int
    why: str
    server: str | None
    request_rate: float | None
    waiting: float | None
    latencies: Mapping[Measure, float]
    capacities: Mapping[str, float]
    """What one replica sustains, by GPU model."""
    start_time: float | None
    unable: Problem | None
    unknown: Problem | None
    held_back: Problem | None
    unreachable: Problem | None
