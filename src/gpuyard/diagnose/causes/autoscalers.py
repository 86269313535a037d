"""Autoscalers that are set up to do harm, and resources of ours that are in trouble."""

import json
import math
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress

from gpuyard.diagnose import kinds
from gpuyard.diagnose.case import Case, Owner
from gpuyard.diagnose.causes.nodes import has_gpus
from gpuyard.diagnose.findings import Cause
from gpuyard.diagnose.objects import Loose
from gpuyard.kube.conditions import failures_in
from gpuyard.model.units import parse_duration

_DUTY_CYCLE = re.compile(r"gpu_?util|duty_cycle|GR_ENGINE_ACTIVE", re.IGNORECASE)
_GPU_POOL = re.compile(r'gpu|nvidia|"[pg]\d?[a-z]{0,3}(\.\w+)?"')
_HASTY = 300.0


def risks_of_autoscalers(case: Case) -> Iterator[tuple[Owner, str, Cause]]:
    """Each with the name of its target."""
    for kind in kinds.HPA, kinds.SCALED_OBJECT:
        for each in case.snapshot.all(kind, Loose).values():
            stated = json.dumps(
                [
                    each.spec,
                    each.metadata.annotations.get("autoscaling.alpha.kubernetes.io/metrics"),
                ]
            )
            if (match := _DUTY_CYCLE.search(stated)) and not each.metadata.owner_references:
                target = each.spec.get("scaleTargetRef")
                cause = Cause(
                    "HpaOnDutyCycle",
                    f"{each.metadata.key} scales on the GPU's duty cycle ({match[0]}), which reads "
                    "near 100% at any load that keeps one request running.",
                    "Scale on the server's queue or latency, as an InferenceScaler does.",
                    likeness="",
                )
                yield (
                    Owner(kind, each.metadata),
                    str(target.get("name")) if isinstance(target, dict) else "",
                    cause,
                )


def risks_of_node_pools(case: Case) -> Iterator[tuple[Owner, Cause]]:
    with_gpus = {
        it.labels.get("karpenter.sh/nodepool") for it in case.nodes.values() if has_gpus(it)
    }
    for name, pool in case.snapshot.all(kinds.NODE_POOL, Loose).items():
        disruption = pool.spec.get("disruption") or {}
        after, policy = (
            disruption.get("consolidateAfter", "0s"),
            disruption.get("consolidationPolicy"),
        )
        is_barred = any(it == {"nodes": "0"} for it in disruption.get("budgets") or ())
        is_of_gpus = name in with_gpus or _GPU_POOL.search(json.dumps(pool.spec.get("template")))
        if is_of_gpus and policy != "WhenEmpty" and not is_barred and _seconds(after) < _HASTY:
            patch = json.dumps(
                {
                    "spec": {
                        "disruption": {
                            "consolidationPolicy": "WhenEmpty",
                            "consolidateAfter": "30m",
                        }
                    }
                }
            )
            yield (
                Owner(kinds.NODE_POOL, pool.metadata),
                Cause(
                    "HastyConsolidation",
                    f"Karpenter may evict the pods of the GPU pool {name} to repack them, {after} "
                    "after any change.",
                    shlex.join(["kubectl", "patch", "nodepool", name, "--type=merge", "-p", patch]),
                ),
            )


def troubles_of_our_resources(case: Case) -> Iterator[tuple[Owner, Cause]]:
    for kind in kinds.QUEUE, kinds.SCALER, kinds.POOL:
        for each in case.snapshot.all(kind, Loose).values():
            if said := list(failures_in(each.status).values()):
                fix = "Its conditions have the details: gpuyard status"
                yield Owner(kind, each.metadata), Cause("ResourceUnwell", said[0], fix, said[1:])


def _seconds(text: object) -> float:
    with suppress(ValueError):
        return parse_duration(str(text))
    return math.inf  # Never.
