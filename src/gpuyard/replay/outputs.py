"""The files that a replay leaves."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from gpuyard.errors import InputError
from gpuyard.replay import report
from gpuyard.replay.history import History, Run
from gpuyard.replay.summary import Summary
from gpuyard.replay.tables import as_text, seconds_cell

RUN_COLUMNS = "pod", "node", "devices", "start", "end", "outcome"


@contextmanager
def writing_to(directory: Path) -> Iterator[None]:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(
            f"cannot write to {error.filename or directory}: {error.strerror}"
        ) from None


def write_outputs(directory: Path, summary: Summary, histories: dict[str, History]) -> None:
    for policy, history in histories.items():
        with writing_to(directory / policy):
            jobs = ((run, it.job.name, 0) for it in history.stories for run in it.runs)
            _write_runs(directory / policy / "runs.csv", "job", jobs)
            replicas = [
                (run, story.service.scaler.name, number)
                for story in history.services
                for number, run in enumerate(story.runs)
            ]
            if history.services:
                _write_runs(directory / policy / "replicas.csv", "service", replicas)
            if summary.policies[policy].pools:
                _write_rentals(directory / policy / "rentals.csv", history)
    with writing_to(directory):
        figures = msgspec.json.format(msgspec.json.encode(summary))
        (directory / "summary.json").write_bytes(figures + b"\n")
        (directory / "report.html").write_text(report.render(summary, histories), "utf-8")


def run_rows(run: Run, owner: str, first: int = 0) -> Iterator[list[object]]:
    """`first` is the number of its first pod."""
    name, times = as_text(owner), (seconds_cell(run.start), seconds_cell(run.end))
    for rank, (node, devices) in enumerate(run.seats, first):
        yield [name, rank, as_text(node), ";".join(map(str, devices)), *times, run.outcome]


def _write_runs(path: Path, kind: str, runs: Iterable[tuple[Run, str, int]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([kind, *RUN_COLUMNS])
        for run, owner, first in sorted(runs, key=lambda each: each[0].start):
            writer.writerows(run_rows(run, owner, first))


def _write_rentals(path: Path, history: History) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["node", "pool", "group", "launched", "joined", "released"])
        for each in sorted(history.rentals, key=lambda rental: rental.launched):
            names = map(as_text, (each.node, each.pool, each.group.name))
            times = map(seconds_cell, (each.launched, each.joined, each.released))
            writer.writerow([*names, *times])
