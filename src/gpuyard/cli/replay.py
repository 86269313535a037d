"""The command `gpuyard replay`."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli import options
from gpuyard.errors import InputError
from gpuyard.history.settings import VARIABLE


def replay(
    scenario_file: Annotated[
        Path | None,
        typer.Argument(metavar="[SCENARIO]", help="A scenario in YAML, or a recording."),
    ] = None,
    *,
    nodes: Annotated[Path | None, typer.Option(help="The nodes, as CSV.")] = None,
    jobs: Annotated[
        Path | None, typer.Option(help="The jobs, as CSV or as Slurm's sacct lists them.")
    ] = None,
    manifests: Annotated[
        list[Path] | None,
        typer.Option(
            "--filename", "-f", metavar="MANIFESTS", help="Our resources, as for kubectl."
        ),
    ] = None,
    history: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help=f"Take the jobs and nodes from this history. With --since, default: ${VARIABLE}.",
        ),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="The history from a date, or for the last `7d`."),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="The history up to this moment.")
    ] = None,
    policy: Annotated[
        str,
        typer.Option(
            metavar="A,B",
            help="The policies to compare: gpuyard, fifo, static, fixed, and the models of peers, "
            "hpa, keda and stack.",
        ),
    ] = "gpuyard",
    drop_unplaced: Annotated[
        bool, typer.Option("--drop-unplaced", help="Drop a job that does not fit on arrival.")
    ] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the results go.")],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print summary.json in place of the table.")
    ] = False,
) -> None:
    """Run a history of jobs and requests through the engine and through baselines.

    With no input it replays a made-up week, and leaves that in DIR/example.
    """
    from rich.progress import Progress

    from gpuyard.cli.console import errors, output, printable, show_table
    from gpuyard.replay.example import write_example
    from gpuyard.replay.inputs.observed import ACTUAL, actual_history
    from gpuyard.replay.inputs.scenario import load_scenario
    from gpuyard.replay.results import comparison
    from gpuyard.replay.results.outputs import write_outputs, writing_to
    from gpuyard.replay.results.summary import summarise
    from gpuyard.replay.simulation import simulator

    policies = _policies(policy)
    if history or since or until:
        if scenario_file or jobs:
            raise InputError("--history and --since take the place of a scenario and of --jobs")
        scenario_file = _from_history(history, since, until, out / "history")
    if not (scenario_file or nodes or jobs or manifests):
        scenario_file = write_example(out / "example")
        errors.print(f"No input was given, so this is the example in {scenario_file}.")
    scenario = load_scenario(scenario_file, nodes, jobs, manifests or ())
    with writing_to(out), tempfile.TemporaryFile(dir=out):
        pass  # Better to learn now than after the replay that its results have nowhere to go.

    histories = {}
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        for name in policies:
            total = len(scenario.jobs) + simulator.STEPS_A_SERVICE * len(scenario.services)
            advance = partial(progress.advance, progress.add_task(name, total=total))
            histories[name] = simulator.replay(scenario, name, drop_unplaced, advance)
    if scenario.actual is not None:
        histories[ACTUAL] = actual_history(scenario)
    summary = summarise(scenario, histories)
    write_outputs(out, summary, histories)

    if as_json:
        print((out / "summary.json").read_text("utf-8"), end="")
        return
    show_table(*comparison.overview(summary))
    for remark in comparison.remarks(summary):
        output.print(remark)
    for name, figures in summary.policies.items():
        if stuck := next(iter(figures.stuck.items()), None):
            output.print(printable(f"Under {name}, {stuck[0]} is left waiting. {stuck[1]}"))
    output.print(f"Report: {out / 'report.html'}")


def _from_history(url: str | None, since: str | None, until: str | None, folder: Path) -> Path:
    from gpuyard.recording.from_history import write_recording

    start, end = options.period_from(since, until)
    if not (url := url or os.environ.get(VARIABLE)):
        raise InputError(f"--since and --until need --history, or ${VARIABLE}")
    return write_recording(url, start, end or time.time(), folder)


def _policies(listed: str) -> list[str]:
    from gpuyard.replay.simulation.policies import POLICIES

    names = list(dict.fromkeys(name.strip().lower() for name in listed.split(",") if name.strip()))
    for name in names or [listed]:
        if name not in POLICIES:
            raise InputError(f"--policy: there is no {name!r}. Choose from {', '.join(POLICIES)}")
    return names
