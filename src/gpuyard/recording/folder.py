"""The files of a recording. Each is replaced whole, so a kill leaves one that can be replayed."""

import csv
import io
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from gpuyard.errors import InputError
from gpuyard.files import replacing
from gpuyard.kube.api.events import timestamp
from gpuyard.kube.api.resources.gpu_queue import QueueSpec, to_queue
from gpuyard.kube.api.specs import API_VERSION, Fault
from gpuyard.recording import rows
from gpuyard.recording.node_history import NodeRecord
from gpuyard.recording.workloads import Workload
from gpuyard.replay.inputs.scenario import SCENARIO_FILE, SCENARIO_VERSION
from gpuyard.replay.inputs.tables import as_text
from gpuyard.replay.results.outputs import RUN_COLUMNS, run_rows, writing_to

_NODES, _JOBS, _RUNS, _QUEUES = "nodes.csv", "jobs.csv", "runs.csv", "queues.yaml"


class Entry(NamedTuple):
    """A workload's lines in jobs.csv and runs.csv, which are all that is kept once it is over."""

    serial: int
    jobs: str
    runs: str


def entries_of(workloads: Iterable[Workload], origin: float) -> Iterable[Entry]:
    """Yield the workloads' entries, except for gangs that were never complete and never ran."""
    for workload in workloads:
        runs = rows.runs_since(workload, origin)
        if not workload.is_elsewhere and (runs or workload.is_complete):
            jobs = rows.job_rows(workload, runs, origin)
            ordered = (rows.ordered_by_part(workload, run) for run in runs)
            yield Entry(
                workload.serial,
                _lines(_cells(each, rows.JOB_COLUMNS) for each in jobs),
                _lines(row for run in ordered for row in run_rows(run, workload.name)),
            )


class Folder:
    """The folder of a recording. It must be writable, and hold no earlier recording."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with writing_to(path), tempfile.TemporaryFile(dir=path):
            names = SCENARIO_FILE, _NODES, _JOBS, _RUNS, _QUEUES
            if taken := next((name for name in names if (path / name).exists()), None):
                raise InputError(
                    f"--out: a recording would replace {path / taken}. Name another folder"
                )

    def save(
        self,
        nodes: Iterable[NodeRecord],
        entries: list[Entry],
        queues: Mapping[str, QueueSpec],
        origin: float,
        until: float,
    ) -> None:
        """Write all files, each after those that it refers to. The period is in Unix time."""
        cells = (_cells(rows.node_row(each, origin), rows.NODE_COLUMNS) for each in nodes)
        with writing_to(self.path):
            self._replace(_NODES, [_lines([rows.NODE_COLUMNS, *cells])])
            if queues:
                manifests = (_manifest(name, spec) for name, spec in queues.items())
                self._replace(_QUEUES, [yaml.safe_dump_all(manifests, sort_keys=False)])
            self._replace(_JOBS, [_lines([rows.JOB_COLUMNS]), *(it.jobs for it in entries)])
            self._replace(_RUNS, [_lines([["job", *RUN_COLUMNS]]), *(it.runs for it in entries)])
            self._replace(SCENARIO_FILE, [_scenario(origin, until, has_queues=bool(queues))])

    def _replace(self, name: str, pieces: Iterable[str]) -> None:
        with replacing(self.path / name) as file:
            file.writelines(pieces)


def _cells(row: rows.Cells, columns: Iterable[str]) -> list[object]:
    return [as_text(cell) if isinstance(cell, str) else cell for cell in map(row.get, columns)]


def _lines(records: Iterable[Iterable[object]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(records)
    return text.getvalue()


def _scenario(origin: float, until: float, has_queues: bool) -> str:
    return f"""\
# Written by gpuyard record. Times are seconds since {timestamp(origin)}.
version: {SCENARIO_VERSION}
nodes: {_NODES}
jobs: {_JOBS}
actual: {_RUNS}
actualUntil: {until - origin:.3f}
manifests: [{_QUEUES if has_queues else ""}]
checkpointInterval: never  # Only the jobs that declared one have one.
restartCost: 0s  # Each duration includes the time that it took to start.
"""


def _manifest(name: str, spec: QueueSpec) -> dict[str, Any]:
    """Return a queue's manifest without its invalid fields, which replay would refuse."""
    stated, usual = msgspec.to_builtins(spec), msgspec.to_builtins(QueueSpec())
    faults: list[Fault] = []
    to_queue(name, spec, faults)
    for (field, *key), _ in faults:
        (stated[field] if key else stated).pop(key[0] if key else field, None)
    return {
        "apiVersion": API_VERSION,
        "kind": "GpuQueue",
        "metadata": {"name": name},
        "spec": {field: value for field, value in stated.items() if value != usual[field]},
    }
