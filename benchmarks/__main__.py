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

from benchmarks.options import folder

ALIBABA, PHILLY = Path("alibaba-gpu-2023"), Path("philly/philly.csv")
SERVEGEN, LINGJUN = Path("servegen/m-large-rates.csv"), Path("alibaba-lingjun/topo.csv")
AZURE = Path("azure-llm-2023/AzureLLMInferenceTrace_conv.csv")
MOONCAKE = Path("mooncake/conversation_trace.jsonl")
IMAGES = Path("alibaba-genai/lora_request_trace.csv")
AUTOSCALERS = ("keda", "keda-adapter", "prometheus-adapter")
FOLDER = Path()


class Benchmark(NamedTuple):
    """How to run one benchmark module, and which traces it needs."""

    rows: int
    """How many rows it prints, for the progress display."""
    arguments: tuple[Path | str, ...] = ()
    """A path is inside the traces' folder."""
    also_reads: tuple[Path, ...] = ()
    takes_peers: bool = False
    needs_peers: tuple[str, ...] = ()
    """Those without which it cannot run."""

    def lacking(self, traces: Path | None, peers: Path | None) -> str | None:
        """Return in words what it needs and does not find."""
        given = (it for it in self.arguments if isinstance(it, Path) and it != FOLDER)
        needs = ("traces", traces, [*given, *self.also_reads]), ("peers", peers, self.needs_peers)
        for what, root, files in needs:
            if missing := [str(it) for it in files if not (root and (root / it).exists())]:
                return f"{' and '.join(missing)} in the {what}' folder"
        return None

    def command(self, traces: Path | None, peers: Path | None) -> list[str]:
        given = [(traces or FOLDER) / it if isinstance(it, Path) else it for it in self.arguments]
        return [*map(str, given), *([f"--peers={peers}"] if peers and self.takes_peers else [])]


BENCHMARKS = {
    "planning": Benchmark(15),
    "claims": Benchmark(8),
    "startup": Benchmark(1),
    "binding": Benchmark(9, takes_peers=True),
    "latency": Benchmark(9, takes_peers=True),
    "reclaim": Benchmark(4, takes_peers=True),
    "live_sharing": Benchmark(6, (PHILLY,), takes_peers=True),
    "situations": Benchmark(27, takes_peers=True),
    "invalidation": Benchmark(6),
    "packing": Benchmark(17, (ALIBABA,)),
    "sharing": Benchmark(6, (PHILLY,)),
    "estimates": Benchmark(4, (PHILLY,)),
    "serving": Benchmark(32, (FOLDER,), (SERVEGEN, AZURE, MOONCAKE, IMAGES)),
    "gpu_mix": Benchmark(10),
    "disaggregation": Benchmark(9),
    "autoscalers": Benchmark(4, takes_peers=True, needs_peers=AUTOSCALERS),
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


def run(name: str, given: list[str], report: Path, progress: Progress) -> bool:
    """Run a benchmark in its own process, so that none inherits memory. Return if it worked."""
    task, is_in_table = progress.add_task(name, total=BENCHMARKS[name].rows), False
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
    parser.add_argument("--traces", type=folder, help="As docs/benchmarks.md lays it out")
    parser.add_argument("--peers", type=folder, help="The real peers' programs, as it says too")
    parser.add_argument("--out", type=Path, default=Path("out/bench"))
    given = parser.parse_args()
    folders = given.traces, given.peers
    if unknown := [name for name in given.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}. There are {', '.join(BENCHMARKS)}")

    console, chosen = Console(markup=False, highlight=False), []
    for name in dict.fromkeys(given.names or BENCHMARKS):
        if not (lacking := BENCHMARKS[name].lacking(*folders)):
            chosen.append(name)
            continue
        problem = f"{name} needs {lacking}"
        if given.names:
            parser.error(problem)
        console.print(f"Left out: {problem}.", soft_wrap=True)

    given.out.mkdir(parents=True, exist_ok=True)
    columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, TimeElapsedColumn(), console=console) as progress:
        failed = [
            name
            for name in progress.track(chosen, description="benchmarks")
            if not run(name, BENCHMARKS[name].command(*folders), given.out / f"{name}.md", progress)
        ]
    console.print(f"Failed: {', '.join(failed)}." if failed else f"The tables are in {given.out}.")
    return bool(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
