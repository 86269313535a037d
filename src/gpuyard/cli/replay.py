"""The command `gpuyard replay`."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli import options
from gpuyard.errors import GpuyardError, InputError
from gpuyard.history.settings import VARIABLE

if TYPE_CHECKING:
    from gpuyard.replay.compare import Options
    from gpuyard.replay.logged import Warnings
    from gpuyard.replay.results.comparison import Comparison
    from gpuyard.replay.sources import Sources
    from gpuyard.replay.vary.variants import Variation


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
        str | None,
        typer.Option(
            metavar="A,B",
            help="The policies to compare: gpuyard, fifo, static, fixed, and the models of peers, "
            "stack, backfill, hpa and keda. Default: gpuyard and stack, and backfill for jobs.",
        ),
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=A,B,C",
            help="Replay once for each value, and draw the curve. FIELD is `nodes`, a scenario's "
            "setting, or a field such as `queues.NAME.guarantee`.",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The most replays at once. Default: one a core."),
    ] = None,
    drop_unplaced: Annotated[
        bool, typer.Option("--drop-unplaced", help="Drop a job that does not fit on arrival.")
    ] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the results go.")],
    as_json: Annotated[
        bool,
        typer.Option("--json", help="Print summary.json, or curve.json, in place of the tables."),
    ] = False,
) -> None:
    """Run a history of jobs and requests through the engine and through baselines.

    With no input it replays DIR/example, where it first writes a made-up week to edit.
    """
    from gpuyard.replay.compare import Options
    from gpuyard.replay.logged import Warnings
    from gpuyard.replay.sources import Sources
    from gpuyard.replay.vary.variants import Variation
    from gpuyard.replay.workers import cores

    how = Options([] if policy is None else _policies(policy), drop_unplaced, workers or cores())
    if vary and len(vary) > 1:
        raise InputError("--vary takes one field at a time")
    variation = Variation.parse(vary[0]) if vary else None
    warnings = Warnings()
    if history or since or until:
        if scenario_file or jobs:
            raise InputError("--history and --since take the place of a scenario and of --jobs")
        with warnings.collecting():
            scenario_file = _from_history(history, since, until, out / "history")
    if not (scenario_file or nodes or jobs or manifests):
        scenario_file = _example(out / "example")
    sources = Sources(scenario_file, nodes, jobs, manifests or ())
    if variation:
        failures = _vary(sources, variation, how, warnings, out, as_json)
    else:
        failures = _compare(sources, how, warnings, out, as_json)
    if failures:
        raise GpuyardError("\n".join(failures))


def _compare(
    sources: "Sources", how: "Options", warnings: "Warnings", out: Path, as_json: bool
) -> list[str]:
    """Write and show the results, and return a message for each policy that failed."""
    from gpuyard.cli.progress import showing_progress
    from gpuyard.replay.compare import compare
    from gpuyard.replay.inputs.observed import ACTUAL
    from gpuyard.replay.results import assumptions, comparison, outputs
    from gpuyard.replay.results.folder import ResultsFolder

    with warnings.collecting():
        scenario = sources.load()
    folder = ResultsFolder(out, sources.actual)
    # Better to learn now than after the replay that its results have nowhere to go.
    columns = [*how.policies_for(scenario), *([] if scenario.actual is None else [ACTUAL])]
    folder.check([outputs.SUMMARY, outputs.REPORT, *(f"{name}/runs.csv" for name in columns)])
    with showing_progress() as watch:
        summary, digests = compare(sources, scenario, how, warnings, watch)
    with folder.replacing_results() as begin_file:
        outputs.write_outputs(begin_file, summary, digests)

    if as_json:
        print(outputs.as_json(summary), end="")
    else:
        remarks = assumptions.foremost(summary.assumptions)
        for name, figures in summary.policies.items():
            if stuck := next(iter(figures.stuck.items()), None):
                remarks.append(f"Under {name}, {stuck[0]} is left waiting. {stuck[1]}")
        _show([comparison.overview(summary)], remarks, out / outputs.REPORT)
    return summary.failure_messages


def _vary(
    sources: "Sources",
    variation: "Variation",
    how: "Options",
    warnings: "Warnings",
    out: Path,
    as_json: bool,
) -> list[str]:
    """Write and show the curve, and return a message for each replay that failed."""
    from gpuyard.cli.console import output, printable
    from gpuyard.cli.progress import showing_progress
    from gpuyard.replay.results import outputs
    from gpuyard.replay.results.folder import ResultsFolder
    from gpuyard.replay.vary import report
    from gpuyard.replay.vary.curve import measure
    from gpuyard.replay.vary.variants import variants_of

    variants = variants_of(sources, variation, warnings)
    folder = ResultsFolder(out, sources.actual)
    folder.check([outputs.CURVE, outputs.REPORT])
    with showing_progress() as watch:
        curve = measure(sources, variation.field, variants, how, watch)
    warnings.add(curve.warnings)
    with folder.replacing_results() as begin_file:
        begin_file(outputs.CURVE).write(outputs.as_json(curve))
        begin_file(outputs.REPORT).write(report.render(curve))

    if as_json:
        print(outputs.as_json(curve), end="")
    else:
        output.print(printable(f"{report.title(curve)}."), end="\n\n")
        _show(report.tables(curve), report.remarks(curve), out / outputs.REPORT)
    return curve.failure_messages


def _show(tables: Iterable["Comparison"], remarks: Iterable[str], report: Path) -> None:
    from gpuyard.cli.console import output, printable, show_table

    for title, header, rows in tables:
        show_table(printable(title), list(map(printable, header)), rows)
    for remark in remarks:
        output.print(printable(remark))
    output.print(f"Report, with every assumption: {report}")


def _example(folder: Path) -> Path:
    from gpuyard.cli.console import errors
    from gpuyard.replay.example import write_example

    changed = write_example(folder)
    yours = f", with your own {', '.join(changed)}" if changed else ""
    errors.print(f"No input was given, so this is the example in {folder}{yours}.")
    return folder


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
