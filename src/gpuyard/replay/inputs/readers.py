"""The node and job files that replay reads, and our own formats for them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from gpuyard.errors import InputError
from gpuyard.kube.api.keys import KNOWN_KEYS, a_duration, a_truth, a_version, some_profiles
from gpuyard.limits import MOST_PODS_A_GANG
from gpuyard.model.constraints import Constraints
from gpuyard.model.nodes import Node
from gpuyard.model.pods import PodRequirements
from gpuyard.model.resources import CARD, CPU, GPU, MEMORY, Request
from gpuyard.replay.inputs import lists, public_traces
from gpuyard.replay.inputs.columns import at_most, check_pods, clock, named_rows
from gpuyard.replay.inputs.gpu_spec import MOST_TIME_SLICES, equipped
from gpuyard.replay.inputs.placement import read_placement
from gpuyard.replay.inputs.tables import Layout, Row, Table, dated, read_table
from gpuyard.replay.model.trace import (
    DEFAULT_QUEUE,
    MOST_GPUS_A_NODE,
    Job,
    NodeLifetime,
    machine,
    requirements_of,
)

_POD_KEYS = (
    "serving",
    "checkpoint-interval",
    "gpu-kind",
    "gpu-memory",
    "mig-profile",
    "min-cuda",
    "min-compute-capability",
    "min-gpu-memory",
    "mixed-gpu-models",
    "topology-required",
    "topology-preferred",
)


def read_nodes(path: Path) -> list[tuple[Node, NodeLifetime]]:
    """Return each node of a file in any known format, with its lifetime."""
    if nodes := read_table(path, "nodes", _NODE_LAYOUTS):
        return nodes
    raise InputError(f"{path}: there are no nodes in it")


def read_jobs(path: Path, text: str | None = None) -> list[Job]:
    """Return the jobs of a file in any known format. `text` is its content, if already read."""
    return read_jobs_and_origin(path, text)[0]


def read_jobs_and_origin(
    path: Path, text: str | None = None, is_recorded: bool = False
) -> tuple[list[Job], float | None]:
    """Return also the Unix time of second 0 on their clock, if the file has timestamps."""
    own = Layout(*_JOB_COLUMNS, partial(_own_jobs, is_recorded=is_recorded))
    layouts = list(map(dated, [own, *public_traces.JOB_LAYOUTS]))
    jobs, origin = read_table(path, "jobs", layouts, text)
    if not jobs:
        raise InputError(f"{path}: there are no jobs in it")
    check_pods(path, sum(part.pods for job in jobs for part in job.all_parts))
    return jobs, origin


def _own_nodes(table: Table) -> list[tuple[Node, NodeLifetime]]:
    label_keys, nodes = [column for column in table.columns if "/" in column], []
    for name, row in named_rows(table, "name"):
        bare = machine(
            name,
            at_most(row, "gpus", MOST_GPUS_A_NODE),
            row.optional("model", str, None),
            row.optional("cpu", table.notation.cpu, None),
            row.optional("memory", table.notation.memory, None),
            row.optional("labels", lists.read_pairs, dict[str, str]())
            | {key: row.text(key) for key in label_keys if row.text(key)},
        )
        bare = replace(
            bare,
            allocatable={**bare.allocatable, **_resources(row)},
            taints=row.optional("taints", lists.read_taints, ()),
        )
        is_sliced = row.optional("time_slices", str, None)
        time_slices = at_most(row, "time_slices", MOST_TIME_SLICES) if is_sliced else None
        try:
            node = equipped(bare, row.optional("mig", str, None), time_slices)
        except ValueError as error:
            raise row.error("mig", str(error)) from None
        nodes.append((node, _lifetime(row)))
    return nodes


def _lifetime(row: Row) -> NodeLifetime:
    joins = row.optional("joins", row.table.notation.seconds, -math.inf)
    leaves = row.optional("leaves", row.table.notation.seconds, math.inf)
    if leaves < joins:
        raise row.error("leaves", "it is before the node joins")
    return NodeLifetime(joins, leaves)


def _own_jobs(table: Table, is_recorded: bool) -> list[Job]:
    notation = table.notation
    jobs = {
        name: Job(
            name=name,
            pod_name=row.text("pod_name") or None,
            submit=submit,
            duration=row.optional("duration", notation.seconds, None),
            requirements=_requirements(row),
            pods=_pods(row),
            namespace=row.text("namespace") or None,
            labels=_labels(row),
            may_preempt=_choice(row, "preemption_policy", "PreemptLowerPriority", "Never")
            != "Never",
            is_endless=_choice(row, "restart_policy", "Never", "OnFailure", "Always") == "Always",
            retries=row.optional("retries", notation.count, None),
            queue=row.text("queue") or DEFAULT_QUEUE,
            priority=row.optional("priority", notation.integer, 0),
            preemptible=row.optional("preemptible", notation.truth, None),
            expected=row.optional("expected", notation.seconds, None),
            user=row.text("user") or None,
            time_limit=_time_limit(row),
            grace_period=row.optional("grace_period", notation.seconds, None),
            stop_time=row.optional("stop_time", notation.seconds, None),
            keys=tuple(_pod_keys(row)),
            cancelled=_cancelled(row, submit),
        )
        for (name, row), submit in zip(
            named_rows(table, "name"), clock(table, "submit", not is_recorded), strict=True
        )
    }
    return _with_parts_joined(table, jobs)


def _with_parts_joined(table: Table, jobs: dict[str, Job]) -> list[Job]:
    rows, parts = dict(named_rows(table, "name")), defaultdict(list)
    for name, row in rows.items():
        if whole := row.text("part_of"):
            if whole not in rows or rows[whole].text("part_of"):
                raise row.error("part_of", f"{whole!r} is not a job, or is itself a part")
            parts[whole].append(jobs.pop(name))
    for whole, own in parts.items():
        if jobs[whole].pods + sum(part.pods for part in own) > MOST_PODS_A_GANG:
            problem = f"with its parts it has more than {MOST_PODS_A_GANG:,} pods"
            raise rows[whole].error("name", problem)
        jobs[whole] = replace(jobs[whole], parts=tuple(own))
    return list(jobs.values())


def _requirements(row: Row) -> PodRequirements:
    notation = row.table.notation
    requirements = requirements_of(
        row.required("gpus", notation.milli_gpu),
        row.optional("cpu", notation.cpu, 0),
        row.optional("memory", notation.memory, 0),
        row.optional("models", lists.read_list, ()),
        _mig_profile(row),
    )
    request, constraints = requirements.request, requirements.constraints
    if resources := _resources(row):
        if named := resources.keys() & {GPU, CPU, MEMORY}:
            raise row.error("resources", f"{min(named)} has a column of its own")
        request = replace(request, other=Request.of(dict(request.other) | resources).other)
    if row.text("placement"):
        namespace = row.text("namespace") or row.text("queue") or DEFAULT_QUEUE
        read = partial(read_placement, namespace=namespace, labels=_labels(row))
        placed = row.optional("placement", read, Constraints())
        constraints = replace(placed, nodes=constraints.nodes + placed.nodes)
    nodes = constraints.nodes + row.optional("node_selector", lists.read_node_selector, ())
    tolerations = row.optional("tolerations", lists.read_tolerations, ())
    return PodRequirements(request, replace(constraints, nodes=nodes, tolerations=tolerations))


def _labels(row: Row) -> tuple[tuple[str, str], ...]:
    return tuple(row.optional("labels", lists.read_pairs, dict[str, str]()).items())


def _choice(row: Row, column: str, *choices: str) -> str:
    """Return a cell that is one of some words, in any case. The first is the default."""
    spellings = {each.lower(): each for each in choices}
    if (text := row.optional(column, str, choices[0])).lower() not in spellings:
        raise row.error(column, f"{text!r} is not one of {', '.join(choices)}")
    return spellings[text.lower()]


def _resources(row: Row) -> dict[str, int]:
    return row.optional("resources", lists.read_resources, dict[str, int]())


def _cancelled(row: Row, submit: float) -> float | None:
    after = row.optional("cancel_after", row.table.notation.seconds, None)
    return None if after is None else submit + after


def _time_limit(row: Row) -> float | None:
    if (seconds := row.optional("time_limit", row.table.notation.seconds, None)) is None:
        return None
    if seconds < 1:
        raise row.error("time_limit", "it is less than a second. Leave it empty for no limit")
    return seconds


def _pods(row: Row) -> int:
    pods = row.optional("pods", row.table.notation.count, 1)
    if not 1 <= pods <= MOST_PODS_A_GANG:
        raise row.error("pods", f"a job has from 1 to {MOST_PODS_A_GANG:,} pods")
    return pods


def _mig_profile(row: Row) -> str | None:
    profiles = row.optional("mig", some_profiles, ())
    if len(profiles) > 1 or (
        profiles and row.required("gpus", row.table.notation.milli_gpu) % CARD
    ):
        raise row.error("mig", "it is one profile, and gpus is then a whole number of partitions")
    return next(iter(profiles), None)


def _pod_keys(row: Row) -> Iterator[tuple[str, str]]:
    for key in _POD_KEYS:
        if (column := key.replace("-", "_")) in row.table.columns and row.optional(column, str, ""):
            text, parse = row.text(column), KNOWN_KEYS[key]
            if parse is a_truth:
                text = str(row.required(column, row.table.notation.truth))
            elif parse is a_duration:
                text = f"{row.required(column, row.table.notation.seconds):f}s"
            elif parse is a_version:
                text = text.replace(",", ".")
            try:
                parse(text)
            except ValueError as error:
                raise row.error(column, str(error)) from None
            yield key, text


_NODE_LAYOUTS = [
    Layout(
        ("name", "gpus"),
        (
            *("model", "cpu", "memory", "mig", "time_slices"),
            *("resources", "labels", "taints", "joins", "leaves"),
        ),
        _own_nodes,
        takes_labels=True,
    ),
    *public_traces.NODE_LAYOUTS,
]
_JOB_COLUMNS = (
    ("name", "submit", "duration", "gpus"),
    (
        *("pods", "cpu", "memory", "queue", "models", "priority", "preemptible", "expected"),
        *("mig", "resources", "node_selector", "tolerations", "part_of", "cancel_after"),
        *("user", "time_limit", "pod_name", "grace_period", "stop_time"),
        *("namespace", "labels", "placement", "preemption_policy", "restart_policy", "retries"),
        *(key.replace("-", "_") for key in _POD_KEYS),
    ),
)
