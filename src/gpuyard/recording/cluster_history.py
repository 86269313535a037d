"""All that a recording keeps besides its jobs, and the lines that tell of its changes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from gpuyard.kube.api.resources.gpu_queue import QueueSpec, to_queue
from gpuyard.kube.api.resources.gpu_reservation import ReservationSpec
from gpuyard.kube.api.specs import Fault
from gpuyard.kube.translate.constraints import selector_of
from gpuyard.kube.translate.pdbs import PdbSpec
from gpuyard.model.nodes import Node
from gpuyard.recording.node_history import NodeHistory, NodeRecord
from gpuyard.recording.object_history import ObjectHistory
from gpuyard.recording.rows import since
from gpuyard.replay.inputs import change_lines as lines
from gpuyard.replay.inputs import lists


@dataclass
class ClusterHistory:
    """The nodes, queues and other objects of a cluster over time."""

    nodes: NodeHistory = field(default_factory=NodeHistory)
    queues: ObjectHistory[QueueSpec] = field(default_factory=ObjectHistory)
    reservations: ObjectHistory[ReservationSpec] = field(default_factory=ObjectHistory)
    budgets: ObjectHistory[PdbSpec] = field(default_factory=ObjectHistory)
    namespaces: ObjectHistory[Mapping[str, str]] = field(default_factory=ObjectHistory)
    """Their labels."""
    left_out: Counter[str] = field(default_factory=Counter)

    @property
    def label_keys(self) -> set[str]:
        """Return the keys of the pod labels by which budgets select."""
        selectors = (selector_of(it.selector) for *_, it in self.budgets if it and it.selector)
        return {each.key for selector in selectors for each in selector.requirements}

    def changes(self, origin: float, namespaces: set[str]) -> Iterator[lines.Line]:
        """Yield the changes that bear on the work of these namespaces."""
        for at, name, queue in self.queues:
            if len(self.queues.forms[name]) > 1:
                yield lines.QueueLine(since(origin, at), name, queue and valid_part(name, queue))
        for at, name, reservation in self.reservations:
            yield lines.ReservationLine(since(origin, at), name, reservation)
        for at, name, budget in self.budgets:
            if name.partition("/")[0] in namespaces:
                yield lines.BudgetLine(since(origin, at), name, budget)
        for at, name, labels in self.namespaces:
            if name in namespaces and labels is not None:
                yield lines.NamespaceLine(since(origin, at), name, dict(labels))
        for record in self.nodes.records.values():
            yield from _node_lines(record, origin)


def valid_part(name: str, spec: QueueSpec) -> QueueSpec:
    """Return a queue's spec without its invalid fields, which replay would refuse."""
    stated = msgspec.to_builtins(spec)
    faults: list[Fault] = []
    to_queue(name, spec, faults)
    for (part, *key), _ in faults:
        (stated.get(part, {}) if key else stated).pop(key[0] if key else part, None)
    return msgspec.convert(stated, QueueSpec)


def _node_lines(record: NodeRecord, origin: float) -> Iterator[lines.Line]:
    name = record.node.name
    last = lines.NodeLine(0.0, name)
    # Its last departure is in its row.
    for at, form in record.forms if record.leaves is None else record.forms[:-1]:
        line = _difference(form, record.node) if form else lines.NodeLine(0.0, name, absent=True)
        if line != last:
            yield replace(last := line, at=since(origin, at))
    yield from (lines.DrainLine(since(origin, at), name) for at in record.drains)


def _difference(form: Node, row: Node) -> lines.NodeLine:
    labels = {key: form.labels.get(key) for key in {**row.labels, **form.labels}}
    amounts = {key: form.allocatable.get(key, 0) for key in {**row.allocatable, **form.allocatable}}
    return lines.NodeLine(
        0.0,
        row.name,
        cordoned=form.cordoned,
        ready=form.is_ready,
        taints=UNSET if form.taints == row.taints else lists.write_taints(form.taints),
        labels={key: it for key, it in labels.items() if it != row.labels.get(key)},
        allocatable={key: it for key, it in amounts.items() if it != row.allocatable.get(key, 0)},
    )
