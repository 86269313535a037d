"""KEDA's ScaledObjects."""

import re

from gpuyard.importing.keda_cron import import_cron_trigger
from gpuyard.importing.scalers import BY_THE_SLO, Draft, Scalers
from gpuyard.importing.sources import Field, Source

_USUAL_MOST_REPLICAS = 100
_USUAL_COOLDOWN = 300
_LONGEST_QUERY = 4096
_NEVER_WAKE = "cpu", "memory"


def import_scaled_object(source: Source, scalers: Scalers) -> None:
    if not (scaler := scalers.open(source, usual_kind="Deployment")):
        return
    spec = source.spec
    least, most = spec["minReplicaCount"], spec["maxReplicaCount"]
    scaler.bound(least, most, _USUAL_MOST_REPLICAS)
    if not most:
        most.approximate(f"maxReplicas is KEDA's default of {_USUAL_MOST_REPLICAS}.")
    scaler.follow(spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"])
    triggers, has_formula = [], bool(spec["advanced"]["scalingModifiers"]["formula"])
    for trigger in spec["triggers"].elements():
        known = len(scaler.schedules)
        # Under a formula, a trigger's value is no longer a number of replicas.
        if trigger["type"].value == "cron" and not has_formula:
            import_cron_trigger(trigger, scaler)
        if len(scaler.schedules) == known:
            triggers.append(trigger)
    if least.count(default=0) == 0:
        _scale_to_zero(scaler, spec, triggers, has_formula)
    for trigger in triggers:
        if scaler.wake_query and trigger["type"].value == "prometheus":
            trigger["metadata"]["threshold"].leave_out(BY_THE_SLO)
        elif trigger["type"].value != "cron" or has_formula:
            trigger.leave_out(BY_THE_SLO)
    spec["idleReplicaCount"].leave_out("It never goes below minReplicas, which may be 0.")
    spec["pollingInterval"].leave_out("gpuyard run --scrape-interval sets this for all scalers.")
    spec["fallback"].leave_out("A scaler that cannot read its metrics keeps its replicas.")
    for key, annotation in source.metadata["annotations"].entries().items():
        if key.startswith("autoscaling.keda.sh/paused"):
            annotation.leave_out("mode: Recommend is how a scaler is paused.")


def _scale_to_zero(scaler: Draft, spec: Field, triggers: list[Field], has_formula: bool) -> None:
    """`triggers` are those that have not become schedules."""
    waking = [it for it in triggers if it["type"].text() not in _NEVER_WAKE]
    is_promql = not has_formula and all(it["type"].value == "prometheus" for it in waking)
    query = " + ".join(_is_active(it["metadata"]) for it in waking) if is_promql else ""
    if not (0 < len(query) <= _LONGEST_QUERY or (scaler.schedules and not waking)):
        spec["minReplicaCount"].approximate(
            "KEDA may go to zero. One replica stays here, until you write a wakeQuery."
        )
        return
    scaler.min_replicas, scaler.wake_query = 0, query or None
    scaler.zero_after = spec["cooldownPeriod"].count(default=_USUAL_COOLDOWN)
    if not spec["cooldownPeriod"]:
        spec["cooldownPeriod"].approximate(f"zeroAfter is KEDA's default of {_USUAL_COOLDOWN} s.")
    for trigger in waking:
        trigger["metadata"]["query"].approximate("As the wakeQuery, it only decides about zero.")
        trigger["metadata"]["serverAddress"].to_do("Give this to gpuyard run as --prometheus.")


def _is_active(metadata: Field) -> str:
    """Return PromQL that gives 1 while KEDA would call the trigger active, and else 0."""
    query, threshold = metadata["query"].text().strip(), metadata["activationThreshold"]
    if "#" in query:
        query += "\n"  # Or a comment on its last line would swallow what follows.
    if not re.fullmatch(r"-?(\d*\.)?\d+([eE][+-]?\d+)?", least := threshold.text("0"), re.ASCII):
        raise threshold.error(f"{least!r} is not a number")
    is_active = f"sum(({query}) > bool {least})"
    needs_an_answer = metadata["ignoreNullValues"].text("true").lower() in ("false", "f", "0")
    return is_active if needs_an_answer else f"({is_active} or vector(0))"
