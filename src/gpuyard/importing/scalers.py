"""InferenceScalers in the making, from HPAs and ScaledObjects alike."""

import dataclasses

from gpuyard.importing.resources import Resource, duration, free_name
from gpuyard.importing.sources import Field, Source
from gpuyard.kube.api.resources.inference_scaler import API_VERSIONS, MOST_REPLICAS

BY_THE_SLO = "Replicas are sized for the slo, from the model server's own metrics."
_MADE_UP_LATENCY = "10s"


@dataclasses.dataclass
class Draft:
    """An InferenceScaler that is still being built from a peer's object."""

    origin: Source
    kind: str
    target: str
    min_replicas: int = 1
    max_replicas: int = 1
    scale_down_delay: int | None = None
    wake_query: str | None = None
    zero_after: int | None = None
    schedules: list[dict[str, object]] = dataclasses.field(default_factory=list)

    def bound(self, least: Field, most: Field, usual_most: int | None = None) -> None:
        low, high = max(1, least.count(default=1)), most.count(default=usual_most, least=1)
        if low > high:
            raise least.error(f"it is above the most replicas, which is {high}")
        for field, replicas in (least, low), (most, high):
            if replicas > MOST_REPLICAS:
                field.approximate(f"A scaler has at most {MOST_REPLICAS:,} replicas.")
        self.min_replicas, self.max_replicas = min(low, MOST_REPLICAS), min(high, MOST_REPLICAS)

    def follow(self, behavior: Field) -> None:
        if window := behavior["scaleDown"]["stabilizationWindowSeconds"]:
            self.scale_down_delay = window.count()
            window.approximate(
                "As scaleDownDelay, it is also all the time for which capacity stays after a "
                "burst. Remove it if bursts come further apart."
            )
        behavior["scaleUp"].leave_out("A scaler grows in one step, to what the load needs.")
        for key in "policies", "selectPolicy":
            behavior["scaleDown"][key].leave_out("A scaler sets its own pace of shrinking.")


class Scalers:
    """The scalers being imported. Each target gets one, from the first object that names it."""

    def __init__(self) -> None:
        self._drafts: dict[tuple[str | None, str, str], Draft] = {}

    def open(self, source: Source, usual_kind: str | None = None) -> Draft | None:
        reference = source.spec["scaleTargetRef"]
        kind, name = reference["kind"].text(usual_kind), reference["name"].as_name()
        ours = API_VERSIONS.get(kind, "")
        stated = reference["apiVersion"].text(ours)
        if not ours or stated.partition("/")[0] != ours.partition("/")[0]:
            target = f"{kind} of {stated}" if stated else kind
            source.leave_out(f"It scales a {target}, and a scaler only {', '.join(API_VERSIONS)}.")
            return None
        draft = Draft(source, kind, name)
        if (first := self._drafts.setdefault((source.namespace, kind, name), draft)) is not draft:
            source.leave_out(f"{first.origin} has the same target, and is imported in its place.")
            return None
        return draft

    def finish(self) -> list[Resource]:
        resources, taken = [], dict[str | None, set[str]]()
        for draft in self._drafts.values():
            source, name = draft.origin, draft.origin.name
            if name in (names := taken.setdefault(source.namespace, set())):
                name = free_name(name, "hpa", names)
                source.approximate(f"Another scaler has its name, so this is {name}.")
            names.add(name)
            source.to_do(
                f"It has no latency target, so slo.latency: {_MADE_UP_LATENCY} is made up. State "
                f"yours, check metrics.port, then delete the {source.kind} and set mode: Scale."
            )
            spec = _spec(draft)
            resources.append(Resource("InferenceScaler", name, source.namespace, spec, source))
        return resources


def _spec(draft: Draft) -> dict[str, object]:
    version = API_VERSIONS[draft.kind]
    return {
        "scaleTargetRef": {"apiVersion": version, "kind": draft.kind, "name": draft.target},
        "mode": "Recommend",
        "slo": {"latency": _MADE_UP_LATENCY},
        "minReplicas": draft.min_replicas,
        "maxReplicas": draft.max_replicas,
        "schedules": draft.schedules or None,
        "scaleDownDelay": duration(draft.scale_down_delay),
        "wakeQuery": draft.wake_query,
        "zeroAfter": duration(draft.zero_after),
    }
