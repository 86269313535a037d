"""The `services` of a scenario."""

import zlib
from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from gpuyard.documents import Document, read_documents
from gpuyard.errors import InputError
from gpuyard.kube.api.resources.inference_scaler import (
    MOST_REPLICAS,
    Replicas,
    SizingSpec,
    SloSpec,
    to_scaler,
)
from gpuyard.kube.api.resources.schedules import ScheduleSpec
from gpuyard.kube.api.specs import Fault
from gpuyard.model.resources import CARD
from gpuyard.model.services import Role, Scaler
from gpuyard.replay.inputs.clocks import DatedTraffic, later
from gpuyard.replay.inputs.fields import NOTATION, beside, near, value
from gpuyard.replay.inputs.keda_spec import KedaSpec, read_keda
from gpuyard.replay.inputs.traffic_files import read_dated_rates, read_dated_requests
from gpuyard.replay.model.baselines import FixedSettings
from gpuyard.replay.model.trace import (
    DEFAULT_QUEUE,
    KvTransfer,
    Scenario,
    ServiceTrace,
    requirements_of,
)
from gpuyard.replay.model.traffic import MOST_TOKENS, Rates, Traffic
from gpuyard.simulation.profiles import Profile, shipped

_Time = str | int | float
_Length = Annotated[int, Meta(ge=1, le=MOST_TOKENS)]
_LONGEST_TRAFFIC = 400 * 86_400
_LONGEST_TRANSFER_DELAY = 60.0


class _Tokens(Struct, forbid_unknown_fields=True):
    input: _Length
    output: _Length
    spread: Annotated[float, Meta(ge=0, le=10)] = 0.0


class _KvTransfer(Struct, forbid_unknown_fields=True, rename="camel"):
    gigabits_per_second: Annotated[float, Meta(ge=0.1, le=1e6)] = 200.0
    delay: _Time = "5ms"


class _Slo(SloSpec, forbid_unknown_fields=True):
    pass


class _Schedule(ScheduleSpec, forbid_unknown_fields=True):
    pass


class ServiceSpec(Struct, forbid_unknown_fields=True, rename="camel", kw_only=True):
    """One entry of a scenario's `services`."""

    name: Annotated[str, Meta(min_length=1, max_length=253)]
    requests: str | None = None
    rates: str | None = None
    tokens: _Tokens | None = None
    start: _Time | None = None
    prefill: str | None = None
    kv_transfer: _KvTransfer | None = None
    profile: str
    start_time: _Time = "60s"
    grace_period: _Time = "120s"
    timeout: _Time = "60s"
    balance: Literal["least-requests", "random"] = "least-requests"
    queue: str = DEFAULT_QUEUE
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0
    models: list[str] = []
    replicas: Replicas | None = None
    hpa_target: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    keda: KedaSpec | None = None
    fixed_replicas: Annotated[int, Meta(ge=1, le=MOST_REPLICAS)] | None = None
    warm_up: _Time = "10m"
    # As in an InferenceScaler, and in place of one that has the service's name.
    slo: _Slo | None = None
    min_replicas: Replicas | None = None
    max_replicas: Annotated[int, Meta(ge=1, le=MOST_REPLICAS)] | None = None
    schedules: list[_Schedule] | None = None
    role: Role | None = None
    spare_replicas: Replicas | None = None
    scale_down_delay: str | None = None
    zero_after: str | None = None


def read_traffic(document: Document, stated: list[ServiceSpec]) -> dict[int, DatedTraffic]:
    """Return the traffic of each service that has its own, by its place in the list."""
    found = {}
    for index, each in enumerate(stated):
        if each.prefill is None:
            part = document.part("services", index)
            traffic, _ = found[index] = _traffic(part, each, _profile(part, each.profile))
            if (start := value(part, NOTATION.seconds, each.start, "start")) is not None:
                found[index] = DatedTraffic(later(traffic, start - traffic.begin), None)
    return found


def read_services(
    document: Document,
    stated: list[ServiceSpec],
    scalers: Mapping[str, SizingSpec],
    cluster: Scenario,
    traffic: Mapping[int, Traffic],
) -> list[ServiceTrace]:
    services: dict[str, ServiceTrace] = {}
    # A decode service may be listed before the one whose traffic it takes.
    for index, each in sorted(enumerate(stated), key=lambda it: it[1].prefill is not None):
        part = document.part("services", index)
        if each.name in services:
            raise part.error(f"a second service named {each.name}", "name")
        prefill = _prefill_of(part, each, services)
        own = prefill.traffic if prefill else traffic[index]
        services[each.name] = _service(part, each, scalers.get(each.name), cluster, prefill, own)
    return [services[each.name] for each in stated]


def _prefill_of(
    part: Document, stated: ServiceSpec, others: Mapping[str, ServiceTrace]
) -> ServiceTrace | None:
    if stated.prefill is None:
        if stated.kv_transfer:
            raise part.error("it goes with `prefill`, on the decode service", "kvTransfer")
        return None
    if stated.requests or stated.rates or stated.tokens or stated.start is not None:
        raise part.error("its requests come from that service, so it can have none", "prefill")
    prefill = others.get(stated.prefill)
    if prefill is None or prefill.scaler.role is not Role.PREFILL:
        raise part.error(f"no service named {stated.prefill} has `role: prefill`", "prefill")
    if taken := [name for name, each in others.items() if each.prefill == stated.prefill]:
        raise part.error(f"{taken[0]} takes that service's requests already", "prefill")
    if not prefill.profile.kv_bytes or prefill.profile.server == "triton":
        problem = "that service's profile has no `kvBytes`, the size of a token's cache"
        raise part.error(problem, "prefill")
    return prefill


def _kv_transfer(part: Document, stated: ServiceSpec, service: ServiceTrace) -> KvTransfer:
    if service.scaler.role is not Role.DECODE:
        raise part.error("only a service with `role: decode` comes after another", "prefill")
    if service.profile.server == "triton":
        raise part.error("Triton has no KV cache to take over", "profile")
    given = stated.kv_transfer or _KvTransfer()
    delay = value(part.part("kvTransfer"), NOTATION.seconds, given.delay, "delay") or 0.0
    if delay > _LONGEST_TRANSFER_DELAY:
        raise part.error("it is over a minute. A bare number is seconds", "kvTransfer", "delay")
    return KvTransfer(given.gigabits_per_second * 1e9 / 8, delay)


def _service(
    part: Document,
    stated: ServiceSpec,
    manifest: SizingSpec | None,
    cluster: Scenario,
    prefill: ServiceTrace | None,
    traffic: Traffic,
) -> ServiceTrace:
    def seconds(given: _Time, field: str) -> float:
        return value(part, NOTATION.seconds, given, field) or 0.0

    profile = _profile(part, stated.profile)
    if traffic.end - traffic.begin > _LONGEST_TRAFFIC:
        raise part.error("its traffic lasts over 400 days. Are its times in milliseconds?")
    service = ServiceTrace(
        scaler=_scaler(
            part, stated, manifest, max(cluster.most_gpus // profile.gpus, 1), cluster.origin
        ),
        traffic=traffic,
        profile=profile,
        requirements=requirements_of(profile.gpus * CARD, models=stated.models),
        queue=stated.queue,
        priority=stated.priority,
        replicas=stated.replicas,
        start_time=seconds(stated.start_time, "startTime"),
        grace=seconds(stated.grace_period, "gracePeriod"),
        timeout=seconds(stated.timeout, "timeout"),
        is_balanced_at_random=stated.balance == "random",
        hpa_target=stated.hpa_target,
        keda=read_keda(part.part("keda"), stated.keda) if stated.keda else None,
        fixed=FixedSettings(stated.fixed_replicas) if stated.fixed_replicas else None,
        warm_up=seconds(stated.warm_up, "warmUp"),
        prefill=stated.prefill,
    )
    return replace(service, kv_transfer=_kv_transfer(part, stated, service)) if prefill else service


def _scaler(
    part: Document,
    stated: ServiceSpec,
    manifest: SizingSpec | None,
    most_that_fit: int,
    origin: float | None,
) -> Scaler:
    given = {
        name: it for name, it in asdict(stated).items() if name in SizingSpec.__struct_fields__
    }
    spec = manifest or SizingSpec(max_replicas=min(most_that_fit, MOST_REPLICAS))
    spec = replace(spec, **{name: it for name, it in given.items() if it is not None})
    faults: list[Fault] = []
    if spec.schedules and origin is None:
        raise part.error(
            "it has schedules, so the scenario needs an `origin`, the time of second 0"
        )
    scaler = to_scaler(stated.queue, stated.name, spec, faults, origin or 0.0)
    for steps, problem in faults:
        raise part.error(problem, *steps)
    # Replay has no DCGM, and a scaler that only recommends is replayed to see what it would do.
    return replace(scaler, can_wake=True, only_recommends=False)


def _profile(part: Document, name: str) -> Profile:
    if name in shipped():
        return shipped()[name]
    if len(name) > 255 or not near(part, name).is_file():
        raise part.error(f"it is neither a file nor one of {', '.join(shipped())}", "profile")
    path = beside(part, name, "profile")
    if len(documents := read_documents(path)) != 1:
        raise InputError(f"{path}:1:1: a profile is one YAML mapping")
    return documents[0].parse(Profile)


def _traffic(part: Document, stated: ServiceSpec, profile: Profile) -> DatedTraffic:
    if bool(stated.requests) == bool(stated.rates):
        raise part.error("it needs either `requests` or `rates`")
    if stated.requests:
        if stated.tokens:
            raise part.error("it goes with `rates`: a requests file has its own", "tokens")
        return DatedTraffic(*read_dated_requests(beside(part, stated.requests, "requests")))
    if stated.tokens is None and profile.server != "triton":
        raise part.error("it needs `tokens` too, as in {input: 1000, output: 200}", "rates")
    tokens = stated.tokens or _Tokens(1, 1)
    times, rates, origin = read_dated_rates(beside(part, stated.rates or "", "rates"))
    seed = zlib.crc32(stated.name.encode())
    return DatedTraffic(
        Rates(times, rates, tokens.input, tokens.output, tokens.spread, seed), origin
    )
