"""The `keda` of a scenario's service."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from gpuyard.documents import Document
from gpuyard.replay.inputs.fields import NOTATION, value
from gpuyard.replay.model.baselines import SCALE_DOWN, SCALE_UP, KedaSettings, ScalingRule
from gpuyard.replay.model.traffic import TICK

_Time = str | int | float
_LONGEST = 3600.0


class _RuleSpec(Struct, forbid_unknown_fields=True, rename="camel"):
    stabilization_window: _Time | None = None
    pods: Annotated[int, Meta(ge=1, le=10**6)] | None = None
    percent: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    period: _Time | None = None


class KedaSpec(Struct, forbid_unknown_fields=True, rename="camel"):
    """A ScaledObject's trigger and `behavior`, in brief."""

    metric: Literal["requestRate", "inFlight"] = "requestRate"
    threshold: Annotated[float, Meta(ge=0.001, le=1e9)] | None = None
    window: _Time | None = None
    scale_up: _RuleSpec = field(default_factory=_RuleSpec)
    scale_down: _RuleSpec = field(default_factory=_RuleSpec)


def read_keda(part: Document, stated: KedaSpec) -> KedaSettings:
    window = _seconds(part, stated.window, KedaSettings().window, "window")
    if window < TICK:
        raise part.error(f"it is at least {TICK:g} s, the time between two scrapes", "window")
    return KedaSettings(
        metric=stated.metric,
        threshold=stated.threshold,
        window=window,
        scale_up=_rule(part, "scaleUp", stated.scale_up, SCALE_UP),
        scale_down=_rule(part, "scaleDown", stated.scale_down, SCALE_DOWN),
    )


def _rule(part: Document, name: str, stated: _RuleSpec, usual: ScalingRule) -> ScalingRule:
    limits = stated if stated.pods or stated.percent else usual
    window = stated.stabilization_window
    return ScalingRule(
        stabilization_window=_seconds(
            part, window, usual.stabilization_window, name, "stabilizationWindow"
        ),
        pods=limits.pods,
        percent=limits.percent,
        period=_seconds(part, stated.period, usual.period, name, "period"),
    )


def _seconds(part: Document, given: _Time | None, usual: float, *steps: str) -> float:
    seconds = value(part, NOTATION.seconds, given, *steps)
    if seconds is not None and seconds > _LONGEST:
        raise part.error("it is at most an hour", *steps)
    return usual if seconds is None else seconds
