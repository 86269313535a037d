"""The status of an InferenceScaler, from its service's report."""

import msgspec

from gpuyard.kube.api.resources.statuses import Status, conditions, failures_in
from gpuyard.model.checkpoints import ServiceCheckpoint
from gpuyard.model.readings import Problem
from gpuyard.model.services import ServiceReport
from gpuyard.model.units import format_latency


def status_of(
    report: ServiceReport, learned: ServiceCheckpoint, fault: Problem | None, shown: Status
) -> Status:
    """Return the status to write.

    `fault` is a problem of the scaler itself or of its target, and `shown` is the present status.
    """
    problems = {
        "Ready": fault or report.unable,
        "MetricsAvailable": report.unknown,
        "RoomAvailable": report.held_back,
        "TargetReachable": report.unreachable,
    }
    failures = [(kind, it.reason, it.message) for kind, it in problems.items() if it]
    capacity = {model or "any": _rounded(it) for model, it in report.capacities.items()}
    if learned.curves and not capacity:
        # A new leader knows no rates until it has seen how large the requests are.
        capacity = shown.get("capacity", {})
    status = {
        "currentReplicas": report.current,
        "readyReplicas": report.ready,
        "desiredReplicas": report.desired,
        "spareReplicas": report.spare,
        "message": report.why,
        "server": report.server,
        "requestsPerSecond": _rounded(report.request_rate),
        "waiting": _rounded(report.waiting),
        "latency": {str(measure): format_latency(it) for measure, it in report.latencies.items()},
        "capacity": capacity,
        "startSeconds": _rounded(report.start_time),
        "lastScale": shown.get("lastScale"),
        "learned": _as_stored(learned),
        "conditions": conditions(problems, failures, shown),
    }
    return {key: value for key, value in status.items() if value is not None}


def learned_in(status: Status) -> ServiceCheckpoint:
    """Return the checkpoint that a status stores, or an empty one if that is invalid."""
    try:
        return msgspec.convert(status.get("learned", {}), ServiceCheckpoint)
    except msgspec.ValidationError:
        return ServiceCheckpoint()


def gist_of(status: Status) -> object:
    """Return the part of a status whose change is written at once, unlike the figures."""
    counts = [value for key, value in status.items() if key.endswith("Replicas")]
    kept = [
        status.get(it) for it in ("observedGeneration", "observedTarget", "lastScale", "server")
    ]
    return sorted(counts), status.get("desiredReplicas"), kept, set(failures_in(status))


def _as_stored(learned: ServiceCheckpoint) -> Status:
    fields: Status = msgspec.json.decode(msgspec.json.encode(learned))
    return {key: value for key, value in fields.items() if value is not None}


def _rounded(figure: float | None) -> float | None:
    return None if figure is None else round(figure, 2)
