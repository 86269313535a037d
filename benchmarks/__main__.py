"""Run the benchmarks one after another, each beside its peer, and keep what each prints."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)

ALIBABA, PHILLY = Path("alibaba-gpu-2023"), Path("philly/philly.csv")
SERVEGEN, LINGJUN = Path("servegen/m-large-rates.csv"), Path("alibaba-lingjun/topo.csv")
AZURE = Path("azure-llm-2023/AzureLLMInferenceTrace_conv.csv")
MOONCAKE = Path("mooncake/conversation_trace.jsonl")
IMAGES = Path("alibaba-genai/lora_request_trace.csv")
PEERS, AUTOSCALERS = Path("peers"), ("keda", "keda-adapter", "prometheus-adapter")
FOLDER = Path()


class Benchmark(NamedTuple):
    """How to run one benchmark module, and which traces it needs."""

    rows: int
    """How many rows it prints, for the progress display."""
    arguments: tuple[Path | str, ...] = ()
    """A path is inside the traces' folder."""
    also_reads: tuple[Path, ...] = ()

    def lacking(self, traces: Path | None) -> list[Path]:
        given = (it for it in self.arguments if isinstance(it, Path) and it != FOLDER)
        return [it for it in (*given, *self.also_reads) if not (traces and (traces / it).exists())]


BENCHMARKS = {
    "planning": Benchmark(15),
    "claims": Benchmark(8),
    "binding": Benchmark(6),
    "invalidation": Benchmark(6),
    "packing": Benchmark(17, (ALIBABA,)),
    "sharing": Benchmark(6, (PHILLY,)),
    "estimates": Benchmark(4, (PHILLY,)),
    "serving": Benchmark(32, (FOLDER,), (SERVEGEN, AZURE, MOONCAKE, IMAGES)),
    "gpu_mix": Benchmark(10),
    "disaggregation": Benchmark(9),
    "autoscalers": Benchmark(4, (PEERS,), tuple(PEERS / it for it in AUTOSCALERS)),
    "bursting": Benchmark(4, (FOLDER,), (SERVEGEN, PHILLY)),
    "topology": Benchmark(3, (LINGJUN, PHILLY)),
    "repartitioning": Benchmark(6),
    "maintenance": Benchmark(8),
    "failover": Benchmark(2),
    "why": Benchmark(4),
    "history": Benchmark(9),
    "dashboard": Benchmark(3),
    "views": Benchmark(6),
    "reading": Benchmark(8),
    "scaling": Benchmark(2, (PHILLY, "larger")),
    "churn": Benchmark(11),
}


def run(name: str, traces: Path, report: Path, progress: Progress) -> bool:
    """Run a benchmark in its own process, so that none inherits memory. Return if it worked."""
    benchmark = BENCHMARKS[name]
    given = (str(traces / it) if isinstance(it, Path) else it for it in benchmark.arguments)
    task, is_in_table = progress.add_task(name, total=benchmark.rows), False
    progress.console.rule(name)
    with subprocess.Popen(
        [sys.executable, "-u", "-m", f"benchmarks.{name}", *given],
        stdout=subprocess.PIPE,
        text=True,
        env={"OPENBLAS_NUM_THREADS": "1", **os.environ},  # As the command does.
    ) as process:
        lines = []
        for line in process.stdout or ():
            lines.append(line)
            progress.console.out(line, end="", highlight=False)
            progress.advance(task, is_in_table and line.startswith("| "))
            is_in_table = line.startswith("|-") or (is_in_table and line.startswith("|"))
    progress.remove_task(task)
    if not process.returncode:
        report.write_text("".join(lines))
    return not process.returncode


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--traces", type=Path, help="A folder, as docs/benchmarks.md lays it out")
    parser.add_argument("--out", type=Path, default=Path("out/bench"))
    given = parser.parse_args()
    traces = given.traces and given.traces.expanduser()
    if unknown := [name for name in given.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}. There are {', '.join(BENCHMARKS)}")
    if traces and not traces.is_dir():
        parser.error(f"--traces: {traces} is not a folder")

    console, chosen = Console(markup=False, highlight=False), []
    for name in dict.fromkeys(given.names or BENCHMARKS):
        if not (lacking := BENCHMARKS[name].lacking(traces)):
            chosen.append(name)
            continue
        problem = f"{name} needs {' and '.join(map(str, lacking))} in the traces' folder"
        if given.names:
            parser.error(problem)
        console.print(f"Left out: {problem}.", soft_wrap=True)

    given.out.mkdir(parents=True, exist_ok=True)
    columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, TimeElapsedColumn(), console=console) as progress:
        failed = [
            name
            for name in progress.track(chosen, description="benchmarks")
            if not run(name, traces or FOLDER, given.out / f"{name}.md", progress)
        ]
    console.print(f"Failed: {', '.join(failed)}." if failed else f"The tables are in {given.out}.")
    return bool(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
