"""The settings of the autoscalers that a replayed service is compared under."""

from typing import Literal

from msgspec import Struct

from gpuyard.model.units import counted, format_duration, format_figure


class ScalingRule(Struct, frozen=True, kw_only=True):
    """One direction of an HPA's `behavior`. Times are seconds."""

    stabilization_window: float
    pods: int | None = None
    percent: float | None = None
    """In each period it may change by `pods` or by `percent`, whichever is more."""
    period: float = 15.0


SCALE_UP = ScalingRule(stabilization_window=0.0, pods=4, percent=100.0)
SCALE_DOWN = ScalingRule(stabilization_window=300.0, percent=100.0)


class KedaSettings(Struct, frozen=True, kw_only=True):
    """A ScaledObject with one Prometheus trigger."""

    metric: Literal["requestRate", "inFlight"] = "requestRate"
    threshold: float | None = None
    """The metric's value for one replica. None is 70% of what a replica sustains."""
    window: float = 60.0
    """The seconds over which the query takes its rate or its mean."""
    scale_up: ScalingRule = SCALE_UP
    scale_down: ScalingRule = SCALE_DOWN

    def __str__(self) -> str:
        metric = "requests/s" if self.metric == "requestRate" else "in flight"
        each = f"{format_figure(self.threshold)} {metric}" if self.threshold else metric
        held = format_duration(self.scale_down.stabilization_window)
        return f"{each} over {format_duration(self.window)}, held {held}"


class FixedSettings(Struct, frozen=True):
    """A number of replicas that never changes."""

    replicas: int

    def __str__(self) -> str:
        return counted(self.replicas, "replica")
