"""The files of a recording. Each is replaced whole, so a kill leaves one that can be replayed."""

import csv
import io
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import msgspec
import yaml

from gpuyard.errors import InputError
from gpuyard.files import replacing
from gpuyard.kube.api.events import timestamp
from gpuyard.kube.api.resources.gpu_queue import QueueSpec
from gpuyard.kube.api.specs import API_VERSION
from gpuyard.recording import rows
from gpuyard.recording.cluster_history import ClusterHistory, valid_part
from gpuyard.recording.constraints import briefly
from gpuyard.recording.workloads import Workload
from gpuyard.replay.inputs.change_lines import Line
from gpuyard.replay.inputs.scenario import SCENARIO_FILE, SCENARIO_VERSION
from gpuyard.replay.inputs.tables import as_text
from gpuyard.replay.results.outputs import RUN_COLUMNS, run_rows, writing_to

_NODES, _JOBS, _RUNS, _QUEUES = "nodes.csv", "jobs.csv", "runs.csv", "queues.yaml"
_CHANGES = "changes.jsonl"


class Entry(NamedTuple):
    """A workload's lines in each file, which are all that is kept once it is over."""

    serial: int
    losses: tuple[str, ...]
    """Why it is left out, if it has no lines, and else what it loses."""
    jobs: str = ""
    runs: str = ""
    changes: str = ""
    stop_times: tuple[float, ...] = ()
    recreate_times: tuple[float, ...] = ()


def entries_of(
    workloads: Iterable[Workload], origin: float, label_keys: Collection[str] = ()
) -> Iterable[Entry]:
    """Yield the workloads' entries. Of their pods' labels, those with these keys are kept."""
    for workload in workloads:
        runs = rows.runs_since(workload, origin)
        if workload.is_elsewhere:
            yield Entry(workload.serial, ("elsewhere",))
        elif not (runs or workload.is_complete):
            yield Entry(workload.serial, ("incompleteGangs",))
        else:
            jobs = rows.job_rows(workload, runs, origin, label_keys)
            ordered = (rows.ordered_by_part(workload, run, label_keys) for run in runs)
            yield Entry(
                workload.serial,
                tuple(sorted(workload.losses)),
                _lines(_cells(each, rows.JOB_COLUMNS) for each in jobs),
                _lines(row for run in ordered for row in run_rows(run, workload.name)),
                _json_lines(rows.job_changes(workload, origin)),
                tuple(workload.stop_times()),
                tuple(workload.recreate_times()),
            )


class Folder:
    """The folder of a recording. It must be writable, and hold no earlier recording."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with writing_to(path), tempfile.TemporaryFile(dir=path):
            names = SCENARIO_FILE, _NODES, _JOBS, _RUNS, _QUEUES, _CHANGES
            if taken := next((name for name in names if (path / name).exists()), None):
                raise InputError(
                    f"--out: a recording would replace {path / taken}. Name another folder"
                )

    def save(
        self,
        cluster: ClusterHistory,
        entries: list[Entry],
        namespaces: set[str],
        origin: float,
        until: float,
    ) -> None:
        """Write all files, each after those that it refers to. The period is in Unix time.

        `namespaces` are those of the entries.
        """
        nodes, queues = cluster.nodes.records.values(), cluster.queues.latest
        cells = (_cells(rows.node_row(each, origin), rows.NODE_COLUMNS) for each in nodes)
        with writing_to(self.path):
            self._replace(_NODES, [_lines([rows.NODE_COLUMNS, *cells])])
            if queues:
                manifests = (_manifest(name, spec) for name, spec in queues.items())
                self._replace(_QUEUES, [yaml.safe_dump_all(manifests, sort_keys=False)])
            self._replace(_JOBS, [_lines([rows.JOB_COLUMNS]), *(it.jobs for it in entries)])
            self._replace(_RUNS, [_lines([["job", *RUN_COLUMNS]]), *(it.runs for it in entries)])
            changes = _json_lines(cluster.changes(origin, namespaces))
            self._replace(_CHANGES, [changes, *(it.changes for it in entries)])
            self._replace(SCENARIO_FILE, [_scenario(cluster, entries, origin, until)])

    def _replace(self, name: str, pieces: Iterable[str]) -> None:
        with replacing(self.path / name) as file:
            file.writelines(pieces)


def _cells(row: rows.Cells, columns: Iterable[str]) -> list[object]:
    return [as_text(cell) if isinstance(cell, str) else cell for cell in map(row.get, columns)]


def _lines(records: Iterable[Iterable[object]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(records)
    return text.getvalue()


def _json_lines(changes: Iterable[Line]) -> str:
    def stated(line: Line) -> dict[str, Any]:
        spec = getattr(line, "spec", None)
        fields: dict[str, Any] = msgspec.to_builtins(line)
        return fields | {"spec": briefly(spec)} if spec else fields

    return "".join(f"{msgspec.json.encode(stated(line)).decode()}\n" for line in changes)


def _scenario(cluster: ClusterHistory, entries: list[Entry], origin: float, until: float) -> str:
    text = f"""\
# Written by gpuyard record. Times are seconds since the origin.
version: {SCENARIO_VERSION}
origin: {timestamp(origin)}
nodes: {_NODES}
jobs: {_JOBS}
actual: {_RUNS}
actualUntil: {until - origin:.3f}
changes: {_CHANGES}
manifests: [{_QUEUES if cluster.queues.forms else ""}]
checkpointInterval: never  # Only the jobs that declared one have one.
restartCost: 0s  # Each duration includes the time that it took to start.
"""
    for field, times in (
        ("stopTime", [time for each in entries for time in each.stop_times]),
        ("recreateTime", [time for each in entries for time in each.recreate_times]),
    ):
        if times:
            text += (
                f"{field}: {median(times):.3f}s  # The median of {len(times):,} that were seen.\n"
            )
    if left_out := cluster.left_out + Counter(loss for each in entries for loss in each.losses):
        text += yaml.safe_dump({"leftOut": dict(left_out)})
    return text


def _manifest(name: str, spec: QueueSpec) -> dict[str, Any]:
    return {
        "apiVersion": API_VERSION,
        "kind": "GpuQueue",
        "metadata": {"name": name},
        "spec": briefly(valid_part(name, spec)),
    }
