"""A recording's changes, applied to the nodes, queues and jobs that the scenario has now."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from gpuyard.errors import InputError
from gpuyard.files import read_text
from gpuyard.kube.api.resources.gpu_queue import to_queue
from gpuyard.kube.api.resources.gpu_reservation import to_reservation
from gpuyard.kube.translate.constraints import selector_of
from gpuyard.kube.translate.pdbs import PdbSpec
from gpuyard.model.nodes import Node
from gpuyard.model.units import counted, some
from gpuyard.replay.inputs import change_lines as lines
from gpuyard.replay.inputs import lists
from gpuyard.replay.model import changes
from gpuyard.replay.model.trace import MOST_GPUS_A_NODE, Job, Scenario

log = logging.getLogger(__name__)

T = TypeVar("T")

_LEFT_OUT = {
    "volumes": ("job", "The volumes of {} are not recorded, so they bind it to no node."),
    "claims": ("job", "The ResourceClaims of {} are recorded as plain GPUs, with no selectors."),
    "constraints": (
        "job",
        "Some constraints of {} are not recorded: they refer to pods that are not, compare a "
        "taint's value, or are too large.",
    ),
    "elsewhere": ("job", "The recording leaves out {} that ran on other nodes."),
    "incompleteGangs": ("gang", "The recording leaves out {} that never had all its pods."),
    "invalidPods": ("pod", "The recording leaves out {} with invalid keys or no queue."),
    "otherPods": ("pod", "The recording leaves out {} with no GPU that took CPU and memory."),
    "scalers": ("InferenceScaler", "The replicas of {} are replayed as jobs, with no requests."),
    "pools": ("GpuPool", "The nodes of {} come and go when they really did, under every policy."),
    "history": (
        "job",
        "The history has only the size, queue, priority and preemption keys of its {}. It has no "
        "constraints, holds, grace periods, GpuQueues or changes to nodes. `gpuyard record` does.",
    ),
}


def warn_of_left_out(counts: Mapping[str, int]) -> None:
    """Log what a recording says that it could not keep."""
    for key, count in counts.items():
        noun, sentence = _LEFT_OUT.get(key, (repr(key), "The recording leaves out {}."))
        log.warning("%s", sentence.format(counted(count, noun)))


def with_changes(
    scenario: Scenario, path: Path, has_own_nodes: bool, has_own_jobs: bool
) -> Scenario:
    """Return the scenario with the changes to what it still has, in order of time."""
    nodes = {node.name: node for node in scenario.nodes} if has_own_nodes else {}
    jobs = {job.name: job for job in scenario.jobs} if has_own_jobs else {}
    decode, found, unknown = msgspec.json.Decoder(lines.Line).decode, [], 0
    for number, text in enumerate(read_text(path).split("\n"), start=1):
        try:
            if text.strip():
                if change := _change(decode(text), nodes, jobs, scenario.origin or 0.0):
                    found.append(change)
                unknown += change is None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{number}:1: {str(error).replace('`', '')}") from None
    if unknown:
        what = counted(unknown, "change")
        log.warning("%s: left out %s to nodes or jobs that were replaced or removed.", path, what)
    found.sort(key=lambda each: each.at)
    return replace(scenario, changes=_without_edited_queues(found, scenario))


def _without_edited_queues(found: list[changes.Change], scenario: Scenario) -> list[changes.Change]:
    """A queue that is no longer as it was last recorded is to be tried as it is now."""
    stated = {queue.name: queue for queue in scenario.queues}
    last = {it.name: it.queue for it in found if isinstance(it, changes.QueueChange) and it.queue}
    if edited := {name for name, queue in last.items() if stated.get(name) != queue}:
        log.warning(
            "The recorded changes to queue %s are left out, since its manifest was edited.",
            some(sorted(edited)),
        )
    return [it for it in found if not (isinstance(it, changes.QueueChange) and it.name in edited)]


def _change(
    line: lines.Line, nodes: Mapping[str, Node], jobs: Mapping[str, Job], origin: float
) -> changes.Change | None:
    at, name = line.at, line.name
    match line:
        case lines.QueueLine(spec=queue):
            return changes.QueueChange(at, name, to_queue(name, queue, []) if queue else None)
        case lines.ReservationLine(spec=spec):
            if found := to_reservation(name, spec, [], created=at) if spec else None:
                found = replace(found, start=found.start - origin, end=found.end - origin)
            return changes.ReservationChange(at, name, found)
        case lines.BudgetLine(spec=budget):
            return changes.BudgetChange(at, name, _budget(budget) if budget else None)
        case lines.NamespaceLine(labels=labels):
            return changes.NamespaceChange(at, name, labels)
        case lines.NodeLine() if name in nodes:
            return changes.NodeChange(at, name, None if line.absent else _node(nodes[name], line))
        case lines.DrainLine() if name in nodes:
            return changes.Drain(at, name)
        case lines.JobLine() if name in jobs:
            return changes.JobChange(at, name, _settings(jobs[name], line))
    return None


def _budget(spec: PdbSpec) -> changes.Budget | None:
    for bound in spec.min_available, spec.max_unavailable:
        if isinstance(bound, str) and not re.fullmatch(r"[0-9]{1,3}%", bound):
            raise ValueError(f"{bound!r} is neither a count nor a percentage")
    if spec.selector is None:
        return None
    return changes.Budget(selector_of(spec.selector), spec.min_available, spec.max_unavailable)


def _node(row: Node, line: lines.NodeLine) -> Node:
    labels = {**row.labels, **line.labels}
    node = replace(
        row,
        cordoned=line.cordoned,
        is_ready=line.ready,
        taints=row.taints if line.taints is UNSET else lists.read_taints(line.taints),
        labels={key: value for key, value in labels.items() if value is not None},
        allocatable={**row.allocatable, **line.allocatable},
    )
    if node.cards > MOST_GPUS_A_NODE:
        raise ValueError(f"a node has at most {MOST_GPUS_A_NODE:,} GPUs")
    return node


def _settings(row: Job, line: lines.JobLine) -> changes.JobSettings:
    keys = dict(row.keys)
    if line.serving is not UNSET:
        keys["serving"] = str(line.serving)
    if (interval := line.checkpoint_interval) is None:
        keys.pop("checkpoint-interval", None)
    elif interval is not UNSET:
        keys["checkpoint-interval"] = f"{interval:f}s"
    return changes.JobSettings(
        queue=_or(line.queue, row.queue),
        priority=_or(line.priority, row.priority),
        preemptible=_or(line.preemptible, row.preemptible),
        expected=_or(line.expected, row.expected),
        time_limit=_or(line.time_limit, row.time_limit),
        keys=tuple(keys.items()),
        is_held=line.held,
        topped_at=line.topped_at,
    )


def _or(stated: T | UnsetType, usual: T) -> T:
    return usual if stated is UNSET else stated
