"""The files that a replay leaves."""

import csv
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import msgspec

from gpuyard.errors import InputError
from gpuyard.replay.inputs.tables import as_text, seconds_cell
from gpuyard.replay.model.history import History
from gpuyard.replay.model.runs import Run
from gpuyard.replay.results import report
from gpuyard.replay.results.digest import Digest
from gpuyard.replay.results.summary import Summary

SUMMARY, CURVE, REPORT = "summary.json", "curve.json", "report.html"
RUN_COLUMNS = "pod", "node", "devices", "start", "end", "outcome"
HEADERS = {
    "runs.csv": ("job", *RUN_COLUMNS),
    "replicas.csv": ("service", *RUN_COLUMNS),
    "rentals.csv": ("node", "pool", "group", "launched", "joined", "released"),
}
"""The files in a policy's folder, with their columns."""


@contextmanager
def writing_to(directory: Path) -> Iterator[None]:
    """Make a folder, and turn a failure to write in the block into an InputError."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        path = error.filename2 or error.filename or directory
        raise InputError(f"cannot write to {path}: {error.strerror}") from None


def as_json(figures: object) -> str:
    return f"{msgspec.json.format(msgspec.json.encode(figures)).decode()}\n"


def write_outputs(
    begin_file: Callable[[str], TextIO], summary: Summary, digests: dict[str, Digest]
) -> None:
    begin_file(SUMMARY).write(as_json(summary))
    begin_file(REPORT).write(report.render(summary, digests))
    for policy, digest in digests.items():
        history, jobs = digest.history, ((run, name, 0) for run, name in digest.runs())
        _write_runs(begin_file(f"{policy}/runs.csv"), "runs.csv", jobs)
        replicas = [
            (run, record.service.scaler.name, number)
            for record in history.services
            for number, run in enumerate(record.runs)
        ]
        if history.services:
            replicas.sort(key=lambda each: each[0].start)
            _write_runs(begin_file(f"{policy}/replicas.csv"), "replicas.csv", replicas)
        if summary.policies[policy].pools:
            _write_rentals(begin_file(f"{policy}/rentals.csv"), history)


def run_rows(run: Run, owner: str, first: int = 0) -> Iterator[list[object]]:
    """Yield a row for each pod of a run. `first` is the number of its first pod."""
    name, times = as_text(owner), (seconds_cell(run.start), seconds_cell(run.end))
    for rank, (node, devices) in enumerate(run.assignments, first):
        yield [name, rank, as_text(node), ";".join(map(str, devices)), *times, run.outcome]


def _write_runs(file: TextIO, name: str, runs: Iterable[tuple[Run, str, int]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(HEADERS[name])
    for run, owner, first in runs:
        writer.writerows(run_rows(run, owner, first))


def _write_rentals(file: TextIO, history: History) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(HEADERS["rentals.csv"])
    for each in sorted(history.rentals, key=lambda rental: rental.launched):
        names = map(as_text, (each.node, each.pool, each.group.name))
        times = map(seconds_cell, (each.launched, each.joined, each.released))
        writer.writerow([*names, *times])
