"""The files that a replay leaves."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from gpuyard.errors import InputError
from gpuyard.replay import report
from gpuyard.replay.history import History
from gpuyard.replay.summary import Summary

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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
            _write_runs(directory / policy / "runs.csv", history)
    with writing_to(directory):
        figures = msgspec.json.format(msgspec.json.encode(summary))
        (directory / "summary.json").write_bytes(figures + b"\n")
        (directory / "report.html").write_text(report.render(summary, histories), "utf-8")


def _write_runs(path: Path, history: History) -> None:
    runs = [(run, story.job) for story in history.stories for run in story.runs]
    runs.sort(key=lambda each: each[0].start)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["job", "pod", "node", "devices", "start", "end", "outcome"])
        for run, job in runs:
            name, times = _as_text(job.name), (_seconds(run.start), _seconds(run.end))
            writer.writerows(
                [name, rank, _as_text(node), ";".join(map(str, devices)), *times, run.outcome]
                for rank, (node, devices) in enumerate(run.seats)
            )


def _seconds(time: float | None) -> str:
    return "" if time is None else f"{time:.6f}".rstrip("0").removesuffix(".")


def _as_text(name: str) -> str:
    """A spreadsheet would run a name such as `=1+1`."""
    return f"'{name}" if name.startswith(_FORMULA_STARTS) else name
