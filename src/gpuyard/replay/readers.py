"""The node and job files that replay reads: our own, and published traces as they are."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from gpuyard.errors import InputError
from gpuyard.kube.keys import KNOWN_KEYS, a_duration, a_truth, a_version, some_profiles
from gpuyard.limits import MOST_PODS_A_GANG
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Shape
from gpuyard.model.resources import CARD, CPU, GPU, MEMORY, Request
from gpuyard.replay import lists
from gpuyard.replay.equipment import MOST_TIME_SLICES, equipped
from gpuyard.replay.tables import Layout, Row, Table, read_table
from gpuyard.replay.trace import (
    DEFAULT_QUEUE,
    MOST_GPUS_A_NODE,
    Job,
    Tenure,
    machine,
    shape_of,
)

log = logging.getLogger(__name__)

_MIB = 2**20
_PHILLY_NODE = _LINGJUN_NODE = 8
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


def read_nodes(path: Path) -> list[Node]:
    return [node for node, _ in read_tenures(path)]


def read_tenures(path: Path) -> list[tuple[Node, Tenure]]:
    if nodes := read_table(path, "nodes", _NODE_LAYOUTS):
        return nodes
    raise InputError(f"{path}: there are no nodes in it")


def read_jobs(path: Path, text: str | None = None) -> list[Job]:
    if jobs := read_table(path, "jobs", _JOB_LAYOUTS, text):
        return jobs
    raise InputError(f"{path}: there are no jobs in it")


def _own_nodes(table: Table) -> list[tuple[Node, Tenure]]:
    label_keys, nodes = [column for column in table.columns if "/" in column], []
    for name, row in _named(table, "name"):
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
        nodes.append((node, _tenure(row)))
    return nodes


def _tenure(row: Row) -> Tenure:
    joins = row.optional("joins", row.table.notation.seconds, -math.inf)
    leaves = row.optional("leaves", row.table.notation.seconds, math.inf)
    if leaves < joins:
        raise row.error("leaves", "it is before the node joins")
    return Tenure(joins, leaves)


def _lingjun_nodes(table: Table) -> list[tuple[Node, Tenure]]:
    """The file has the switches alone. A rack's name is used again under each of those above."""

    def tiers(row: Row) -> dict[str, str]:
        names = [row.required(column, str) for column in ("dsw", "psw", "asw")]
        return {f"fabric.topograph.run/tier-{n}": "-".join(names[: 3 - n]) for n in range(3)}

    return [
        (machine(name, _LINGJUN_NODE, labels=tiers(row)), Tenure())
        for name, row in _named(table, "ip")
    ]


def _own_jobs(table: Table) -> list[Job]:
    notation = table.notation
    jobs = {
        name: Job(
            name=name,
            submit=submit,
            duration=row.optional("duration", notation.seconds, None),
            shape=_shape(row),
            pods=_pods(row),
            queue=row.text("queue") or DEFAULT_QUEUE,
            priority=row.optional("priority", notation.integer, 0),
            preemptible=row.optional("preemptible", notation.truth, None),
            expected=row.optional("expected", notation.seconds, None),
            keys=tuple(_pod_keys(row)),
            cancelled=_cancelled(row, submit),
        )
        for (name, row), submit in zip(_named(table, "name"), clock(table, "submit"), strict=True)
    }
    return _with_parts_joined(table, jobs)


def _with_parts_joined(table: Table, jobs: dict[str, Job]) -> list[Job]:
    rows, parts = dict(_named(table, "name")), defaultdict(list)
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


def _shape(row: Row) -> Shape:
    notation = row.table.notation
    shape = shape_of(
        row.required("gpus", notation.milli_gpu),
        row.optional("cpu", notation.cpu, 0),
        row.optional("memory", notation.memory, 0),
        row.optional("models", lists.read_list, ()),
        _mig_profile(row),
    )
    request, rules = shape.request, shape.rules
    if resources := _resources(row):
        if named := resources.keys() & {GPU, CPU, MEMORY}:
            raise row.error("resources", f"{min(named)} has a column of its own")
        request = replace(request, other=Request.of(dict(request.other) | resources).other)
    nodes = rules.nodes + row.optional("node_selector", lists.read_node_selector, ())
    tolerations = row.optional("tolerations", lists.read_tolerations, ())
    return Shape(request, replace(rules, nodes=nodes, tolerations=tolerations))


def _resources(row: Row) -> dict[str, int]:
    return row.optional("resources", lists.read_resources, dict[str, int]())


def _cancelled(row: Row, submit: float) -> float | None:
    after = row.optional("cancel_after", row.table.notation.seconds, None)
    return None if after is None else submit + after


def _alibaba_nodes(table: Table) -> list[tuple[Node, Tenure]]:
    nodes = [
        machine(
            name,
            at_most(row, "gpu", MOST_GPUS_A_NODE),
            row.optional("model", str, None),
            row.required("cpu_milli", table.notation.count),
            row.required("memory_mib", table.notation.count) * _MIB,
        )
        for name, row in _named(table, "sn")
    ]
    return [(node, Tenure()) for node in nodes]


def _alibaba_jobs(table: Table) -> list[Job]:
    """Some of the lists have no times. Their pods arrive in the order given, and stay."""
    notation = table.notation
    jobs = []
    for name, row in _named(table, "name"):
        created = row.optional("creation_time", notation.seconds, 0.0)
        started = row.optional("scheduled_time", notation.seconds, created)
        deleted = row.optional("deletion_time", notation.seconds, None)
        if deleted is not None and deleted < started:
            raise row.error("deletion_time", "it is before the pod started")
        cards, each = row.required("num_gpu", notation.count), at_most(row, "gpu_milli", CARD)
        if cards > 1 and each != CARD:
            raise row.error("gpu_milli", "a pod with several GPUs must take all of each")
        shape = shape_of(
            cards * each,
            row.required("cpu_milli", notation.count),
            row.optional("memory_mib", notation.count, 0) * _MIB,
            row.optional("gpu_spec", lists.read_list, ()),
        )
        duration = None if deleted is None else deleted - started
        jobs.append(Job(name=name, submit=created, duration=duration, shape=shape))
    return jobs


def _philly_jobs(table: Table) -> list[Job]:
    """The trace gives a job's GPUs alone. One above 8 is a gang of pods that divide a node."""
    jobs = []
    for number, (row, submit) in enumerate(zip(table.rows, clock(table, "timestamp"), strict=True)):
        gpus = at_most(row, "num_gpus", MOST_PODS_A_GANG)
        each = gpus if gpus <= _PHILLY_NODE else math.gcd(gpus, _PHILLY_NODE)
        jobs.append(
            Job(
                name=f"job-{number + 1}",
                submit=submit,
                duration=row.required("duration", table.notation.seconds),
                shape=shape_of(each * CARD),
                pods=gpus // each if each else 1,
                queue=row.text("cluster") or DEFAULT_QUEUE,
            )
        )
    return jobs


def _named(table: Table, column: str) -> Iterator[tuple[str, Row]]:
    lines: dict[str, int] = {}
    for row in table.rows:
        name = row.required(column, str)
        if lines.setdefault(name, row.line) != row.line:
            raise row.error(column, f"{name!r} is on line {lines[name]} too")
        yield name, row


def clock(table: Table, column: str) -> list[float]:
    """Seconds as they are given, or since the earliest timestamp."""
    moments = [row.required(column, table.notation.moment) for row in table.rows]
    for row, moment in zip(table.rows, moments, strict=True):
        if isinstance(moment, datetime) != isinstance(moments[0], datetime):
            raise row.error(column, "the column mixes timestamps with lengths of time")
    if stamps := [moment for moment in moments if isinstance(moment, datetime)]:
        first = min(stamps)
        return [(stamp - first).total_seconds() for stamp in stamps]
    seconds = [moment for moment in moments if isinstance(moment, float)]
    if all(map(_could_be_a_spreadsheet_date, seconds)) and any(each % 1 for each in seconds):
        log.warning(
            "%s: %s is read as seconds, but looks like a spreadsheet's day numbers. "
            "If so, format that column as dates and save it again.",
            table.path,
            column,
        )
    return seconds


def _could_be_a_spreadsheet_date(number: float) -> bool:
    return 40_000 < number < 55_000  # The years 2009 to 2050.


def at_most(row: Row, column: str, most: int) -> int:
    if (count := row.required(column, row.table.notation.count)) > most:
        raise row.error(column, f"{count:,} is more than {most:,}")
    return count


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
        raise row.error("mig", "it is one profile, and gpus is then a whole number of its slices")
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
    Layout(("ip", "dsw", "psw", "asw"), (), _lingjun_nodes),
    Layout(("sn", "cpu_milli", "memory_mib", "gpu"), ("model",), _alibaba_nodes),
]
_JOB_LAYOUTS = [
    Layout(
        ("name", "submit", "duration", "gpus"),
        (
            *("pods", "cpu", "memory", "queue", "models", "priority", "preemptible", "expected"),
            *("mig", "resources", "node_selector", "tolerations", "part_of", "cancel_after"),
            *(key.replace("-", "_") for key in _POD_KEYS),
        ),
        _own_jobs,
    ),
    Layout(
        ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli"),
        ("gpu_spec", "qos", "pod_phase", "creation_time", "deletion_time", "scheduled_time"),
        _alibaba_jobs,
    ),
    Layout(("timestamp", "duration", "num_gpus", "cluster"), ("gpu_time",), _philly_jobs),
]
