"""Run each situation under gpuyard and under each real peer, and print what they did."""

import argparse
import asyncio
from pathlib import Path

from benchmarks.schedulers.lineup import Lineup
from benchmarks.situations import placing, sharing
from benchmarks.situations.features import Featured
from benchmarks.situations.kai import FeaturedKai
from benchmarks.situations.kueue import FeaturedKueue
from benchmarks.situations.ours import FeaturedGpuyard
from benchmarks.situations.situation import Situation
from benchmarks.situations.volcano import FeaturedVolcano
from benchmarks.tables import Table
from gpuyard.sandbox.cluster import open_sandbox
from gpuyard.sandbox.programs import find_programs

SITUATIONS = {
    name: each
    for module in (placing, sharing)
    for name, each in vars(module).items()
    if isinstance(each, Situation)
}
KINDS = FeaturedGpuyard, FeaturedKai, FeaturedVolcano, FeaturedKueue


async def fill_column(
    kind: type[Featured], chosen: list[Situation], peers: Path, cells: asyncio.Queue[str]
) -> None:
    async with open_sandbox(find_programs("kube-scheduler")) as sandbox:
        for each in chosen:
            cells.put_nowait(await each.outcome(kind, sandbox, peers))


async def measure(lineup: Lineup, chosen: list[Situation]) -> None:
    """Run the schedulers side by side, since most of the time goes on waiting."""
    names = [each.name for each in lineup.all]
    columns = {kind: asyncio.Queue[str]() for kind in KINDS if kind.name in names}
    table = Table("Situation, and what is right", *names)
    async with asyncio.TaskGroup() as tasks:
        for kind, cells in columns.items():
            tasks.create_task(fill_column(kind, chosen, lineup.folder, cells))
        for each in chosen:
            table.add(each.title, *[await cells.get() for cells in columns.values()])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.situations", description=__doc__)
    Lineup.add_option(parser)
    parser.add_argument("--only", nargs="+", choices=SITUATIONS, default=SITUATIONS, metavar="NAME")
    given = parser.parse_args()
    given.lineup.print_versions()
    asyncio.run(measure(given.lineup, [SITUATIONS[name] for name in given.only]))


if __name__ == "__main__":
    main()
