"""Workloads and nodes as rows of the files that replay reads."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from statistics import median
from typing import NamedTuple

from gpuyard.model.disruption import DisruptionPolicy
from gpuyard.model.gpus import GPU_MODEL, Version
from gpuyard.model.pods import Pod, PodRequirements
from gpuyard.model.resources import CPU, GPU, MEMORY, GpuKind
from gpuyard.model.selectors import HOSTNAME
from gpuyard.model.units import format_bytes, format_milli, parse_quantity
from gpuyard.recording.node_history import NodeRecord
from gpuyard.recording.workloads import Workload
from gpuyard.replay.inputs import lists
from gpuyard.replay.inputs.change_lines import JobLine
from gpuyard.replay.inputs.observed import work_in
from gpuyard.replay.inputs.tables import seconds_cell
from gpuyard.replay.model.runs import Outcome, Run

Cells = dict[str, object]

_USUAL_GRACE = DisruptionPolicy().grace

NODE_COLUMNS = (
    *("name", "gpus", "model", "cpu", "memory"),
    *("joins", "leaves", "resources", "taints", "labels"),
)
JOB_COLUMNS = (
    *("name", "submit", "duration", "gpus", "pods", "cpu", "memory", "queue", "priority"),
    *("cancel_after", "part_of", "preemptible", "serving", "expected", "checkpoint_interval"),
    *("resources", "node_selector", "tolerations", "gpu_kind", "gpu_memory", "mig_profile"),
    *("min_cuda", "min_compute_capability", "min_gpu_memory", "mixed_gpu_models"),
    *("topology_required", "topology_preferred", "user", "time_limit", "pod_name", "namespace"),
    *("grace_period", "stop_time", "preemption_policy", "restart_policy", "retries"),
    *("labels", "placement"),
)


class _Part(NamedTuple):
    """What the pods of one row have in common."""

    requirements: PodRequirements
    labels: str
    placement: str


def node_row(record: NodeRecord, origin: float) -> Cells:
    node, joins, leaves = record.node, record.joins - origin, record.leaves
    in_columns = {GPU_MODEL: node.labels.get(GPU_MODEL), HOSTNAME: node.name}
    labels = {key: value for key, value in node.labels.items() if in_columns.get(key) != value}
    resources = {GPU: 0, **node.allocatable}
    if resources[GPU] == node.cards:
        del resources[GPU]
    return {
        "name": node.name,
        "gpus": node.cards,
        "model": in_columns[GPU_MODEL],
        "cpu": format_milli(resources.pop(CPU, 0)),
        "memory": _bytes(resources.pop(MEMORY, 0)),
        "joins": _time(joins if joins > 0 else None),
        "leaves": _time(leaves and leaves - origin),
        "resources": lists.write_pairs(resources),
        "taints": lists.write_taints(node.taints),
        "labels": lists.write_pairs(labels),
    }


def runs_since(workload: Workload, origin: float) -> list[Run]:
    runs = workload.runs()
    for run in runs:
        run.start, run.end = since(origin, run.start), run.end and since(origin, run.end)
    return runs


def job_rows(
    workload: Workload, runs: Sequence[Run], origin: float, label_keys: Collection[str]
) -> Iterator[Cells]:
    """Yield a row for each distinct kind of pod: first the job, then its parts."""
    pod, (_, first) = workload.slots[0].pod, workload.settings[0]
    disruption, stop_times = pod.disruption, workload.stop_times()
    has_finished = bool(runs) and runs[-1].outcome is Outcome.FINISHED
    is_given_up = not has_finished and workload.emptied_at < math.inf
    common: Cells = {
        "submit": _time(since(origin, workload.submit)),
        "duration": _time(_work(pod, runs) if has_finished else None),
        "queue": first.queue,
        "priority": first.priority or None,
        "cancel_after": _time(workload.emptied_at - workload.submit if is_given_up else None),
        "preemptible": _truth(first.preemptible),
        "serving": _truth(first.serving or None),
        "expected": _time(first.expected),
        "checkpoint_interval": _time(first.checkpoint_interval),
        "user": pod.user,
        "time_limit": _time(first.time_limit),
        "pod_name": workload.name.partition("/")[2].partition("#")[0],
        "namespace": pod.namespace,
        "grace_period": _time(None if disruption.grace == _USUAL_GRACE else disruption.grace),
        "stop_time": _time(median(stop_times) if stop_times else None),
        "preemption_policy": None if disruption.may_evict else "Never",
        "restart_policy": "Always" if disruption.endless else None,
        "retries": disruption.retries,
    }
    for number, (part, count) in enumerate(Counter(_parts(workload, label_keys)).items(), 1):
        as_part = {"name": f"{workload.name}#part-{number}", "part_of": workload.name}
        names = as_part if number > 1 else {"name": workload.name}
        own = {"pods": count, "labels": part.labels, "placement": part.placement}
        yield common | names | _requirement_cells(part.requirements) | own


def job_changes(workload: Workload, origin: float) -> Iterator[JobLine]:
    """Yield how a job differed from its row, from each time on."""
    row = workload.settings[0][1]._replace(held=False, topped_at=0.0)
    for number, (at, settings) in enumerate(workload.settings):
        stated = {key: it for key, it in settings._asdict().items() if it != getattr(row, key)}
        if "topped_at" in stated:
            stated["topped_at"] = max(since(origin, settings.topped_at), 0.001)
        if stated or number:
            yield JobLine(since(origin, at), workload.name, **stated)


def ordered_by_part(workload: Workload, run: Run, label_keys: Collection[str]) -> Run:
    """Return the run with its pods in the order of the parts, as a replay numbers them."""
    parts = _parts(workload, label_keys)
    numbers = {part: number for number, part in enumerate(dict.fromkeys(parts))}
    ranked = sorted(zip(parts, run.assignments, strict=True), key=lambda each: numbers[each[0]])
    return Run(run.start, [assignment for _, assignment in ranked], run.end, run.outcome)


def _parts(workload: Workload, label_keys: Collection[str]) -> list[_Part]:
    """Return each slot's part. Only the labels that something selects by are kept."""
    return [
        _Part(
            slot.pod.requirements,
            lists.write_pairs(
                {key: it for key, it in slot.pod.labels.items() if key in label_keys}
            ),
            slot.placement,
        )
        for slot in workload.slots
    ]


def _work(pod: Pod, runs: Sequence[Run]) -> float:
    """Return the seconds of useful work in the runs. A server loses none to an eviction."""
    if pod.disruption.endless:
        return sum(run.length(run.start) for run in runs)
    return work_in(runs, pod.disruption.checkpoint_interval)


def _requirement_cells(requirements: PodRequirements) -> Cells:
    request, constraints = requirements.request, requirements.constraints
    floor, together = constraints.floor, constraints.together
    return {
        "gpus": format_milli(request.fraction) if request.fraction else request.gpus,
        "cpu": format_milli(request.cpu),
        "memory": _bytes(request.memory),
        "resources": lists.write_pairs(dict(request.other)),
        "node_selector": lists.write_node_selector(constraints.nodes),
        "tolerations": lists.write_tolerations(constraints.tolerations),
        "gpu_kind": (
            None
            if request.kinds == (GpuKind.WHOLE,) and not request.gpu_memory
            else lists.write_list(request.kinds)
        ),
        "gpu_memory": _bytes(request.gpu_memory or None),
        "mig_profile": lists.write_list(request.profiles),
        "min_cuda": _version(floor.cuda),
        "min_compute_capability": _version(floor.compute_capability),
        "min_gpu_memory": _bytes(floor.memory),
        "mixed_gpu_models": _truth(together.mixes_models or None),
        "topology_required": together.required,
        "topology_preferred": together.preferred,
    }


def since(origin: float, moment: float) -> float:
    """Return a Unix time on the recording's clock."""
    return round(max(0.0, moment - origin), 3)


def _time(seconds: float | None) -> str:
    return seconds_cell(seconds and round(seconds, 3))


def _bytes(amount: int | None) -> str | int | None:
    """Return the amount with a unit if that is exact, and otherwise as it is."""
    return short if amount and parse_quantity(short := format_bytes(amount)) == amount else amount


def _truth(value: bool | None) -> str | None:
    return None if value is None else str(value).lower()


def _version(version: Version | None) -> str | None:
    return version and "{}.{}".format(*version)
