"""The InferenceScaler resource, and its translation to the model's scaler."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from gpuyard.kube.api.objects import Fields, Object
from gpuyard.kube.api.resources.schedules import ScheduleSpec, to_schedules
from gpuyard.kube.api.routes import HoldLimits
from gpuyard.kube.api.specs import API_VERSION, Fault, seconds_in
from gpuyard.limits import LONGEST_HOLD, MIB, MOST_ACTIVATOR_REQUESTS, MOST_HELD_BYTES
from gpuyard.model.readings import Measure
from gpuyard.model.services import Role, Scaler, Slo
from gpuyard.model.units import format_bytes, format_duration, parse_quantity

SCALERS = f"/apis/{API_VERSION}/inferencescalers"
MOST_REPLICAS = 5000
API_VERSIONS = {
    "Deployment": "apps/v1",
    "StatefulSet": "apps/v1",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
}

Replicas = Annotated[int, Meta(ge=0, le=MOST_REPLICAS)]
_Share = Annotated[float, Meta(gt=0, le=1)]
_USUAL_TENSOR_ACTIVITY = 0.6
_USUAL_HOLD = HoldLimits(requests=2000, bytes=64 * MIB, seconds=600.0)


class SloSpec(Fields):
    """A scaler's latency targets, as durations, and the percentile at which they apply."""

    ttft: str | None = None
    itl: str | None = None
    latency: str | None = None
    percentile: Annotated[float, Meta(ge=50, le=99.99)] = 99.0


class SizingSpec(Fields, kw_only=True):
    """The part of a scaler's spec that replay takes too."""

    slo: SloSpec = field(default_factory=SloSpec)
    min_replicas: Replicas = 1
    max_replicas: Annotated[int, Meta(ge=1, le=MOST_REPLICAS)]
    schedules: list[ScheduleSpec] = []
    role: Role = Role.UNIFIED
    spare_replicas: Replicas = 0
    scale_down_delay: str | None = None
    zero_after: str | None = None


class TargetReference(Fields):
    """A `scaleTargetRef`, of an InferenceScaler or of a HorizontalPodAutoscaler."""

    kind: str
    name: str
    api_version: str = ""


class Queries(Fields):
    """PromQL queries that replace the model server's own metrics."""

    request_rate: str | None = None
    waiting: str | None = None
    latency: str | None = None


class DcgmSpec(Fields):
    """The highest tensor activity and share of GPU memory that a replica should run at, 0 to 1."""

    tensor_activity: _Share | None = None
    memory: _Share | None = None


class MetricsSpec(Fields):
    """Where a scaler's metrics come from."""

    port: int | str | None = None
    path: str = "/metrics"
    source: Literal["Pods", "Prometheus", "None"] = "Pods"
    queries: Queries = field(default_factory=Queries)
    dcgm: DcgmSpec | None = None


class HoldSpec(Fields):
    """How much the activator holds for the scaler's Service, and for how long."""

    max_requests: Annotated[int, Meta(ge=1, le=MOST_ACTIVATOR_REQUESTS // 2)] | None = None
    max_bytes: int | str | None = None
    timeout: str | None = None


class ScalerSpec(SizingSpec, kw_only=True):
    """The spec of an InferenceScaler."""

    scale_target_ref: TargetReference
    metrics: MetricsSpec = field(default_factory=MetricsSpec)
    mode: Literal["Scale", "Recommend"] = "Scale"
    wake_query: str | None = None
    service: str | None = None
    hold: HoldSpec | None = None


class ScalerObject(Object):
    """An InferenceScaler as the API server has it."""

    spec: ScalerSpec
    status: dict[str, Any] = {}

    @property
    def path(self) -> str:
        about = self.metadata
        return f"/apis/{API_VERSION}/namespaces/{about.namespace}/inferencescalers/{about.name}"


def to_scaler(
    namespace: str, name: str, spec: SizingSpec, faults: list[Fault], origin: float = 0.0
) -> Scaler:
    """Return the model's scaler. A field that cannot be used is added to `faults`.

    `origin` is the Unix time of second 0 on the engine's clock.
    """
    stated = {
        Measure.TTFT: spec.slo.ttft,
        Measure.ITL: spec.slo.itl,
        Measure.LATENCY: spec.slo.latency,
    }
    targets = {it: time for it in stated if (time := seconds_in(stated[it], faults, "slo", it))}
    slo = Slo(targets, spec.slo.percentile)
    if not (faults or targets):
        faults.append((("slo",), "it needs a ttft, an itl or a latency above zero"))
    if spec.min_replicas > spec.max_replicas:
        faults.append((("minReplicas",), f"it is above maxReplicas, which is {spec.max_replicas}"))
    optional: dict[str, Any] = {"zero_after": seconds_in(spec.zero_after, faults, "zeroAfter")}
    if isinstance(spec, ScalerSpec):
        optional |= _live_fields(spec, faults)
    return Scaler(
        namespace=namespace,
        name=name,
        slo=slo,
        min_replicas=spec.min_replicas,
        max_replicas=spec.max_replicas,
        schedules=to_schedules(spec.schedules, spec.max_replicas, faults, origin),
        role=spec.role,
        spare_replicas=spec.spare_replicas,
        scale_down_delay=seconds_in(spec.scale_down_delay, faults, "scaleDownDelay"),
        **{key: given for key, given in optional.items() if given is not None},
    )


def hold_limits_of(spec: ScalerSpec, faults: list[Fault]) -> HoldLimits:
    """Return the activator's limits. A field that cannot be used is added to `faults`."""
    hold, usual, most = spec.hold or HoldSpec(), _USUAL_HOLD, MOST_HELD_BYTES // 2
    if spec.hold and not spec.service:
        faults.append((("hold",), "it needs a `service` whose requests are held"))
    seconds = seconds_in(hold.timeout, faults, "hold", "timeout")
    if seconds is not None and not 0 < seconds <= LONGEST_HOLD:
        longest, seconds = format_duration(LONGEST_HOLD), None
        faults.append((("hold", "timeout"), f"it must be above zero, and at most {longest}"))
    try:
        size = usual.bytes if hold.max_bytes is None else parse_quantity(str(hold.max_bytes))
    except ValueError:
        size = 0
    if not 0 < size <= most:
        size = usual.bytes
        faults.append((("hold", "maxBytes"), f"it is not a size from 1 to {format_bytes(most)}"))
    return HoldLimits(hold.max_requests or usual.requests, size, seconds or usual.seconds)


def _live_fields(spec: ScalerSpec, faults: list[Fault]) -> dict[str, Any]:
    metrics, dcgm, target = spec.metrics, spec.metrics.dcgm, spec.scale_target_ref
    if target.kind not in API_VERSIONS:
        faults.append((("scaleTargetRef", "kind"), f"it is none of {', '.join(API_VERSIONS)}"))
    elif target.api_version not in ("", version := API_VERSIONS[target.kind]):
        faults.append((("scaleTargetRef", "apiVersion"), f"a {target.kind} is of {version}"))
    if metrics.source == "None" and not (metrics.queries.request_rate or dcgm):
        faults.append((("metrics", "source"), "None needs `queries.requestRate` or `dcgm`"))
    hold_limits_of(spec, faults)
    activity = dcgm and (dcgm.tensor_activity or (None if dcgm.memory else _USUAL_TENSOR_ACTIVITY))
    return {
        "only_recommends": spec.mode == "Recommend",
        "can_wake": bool(spec.wake_query or spec.service),
        "most_tensor_activity": activity,
        "most_gpu_memory": dcgm and dcgm.memory,
    }
