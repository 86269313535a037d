"""Which schedulers take part in a run, and starting each on a control plane of its own."""

import argparse
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.options import folder
from benchmarks.plane import bare_sandbox
from benchmarks.schedulers.kai import Kai
from benchmarks.schedulers.kueue import Kueue
from benchmarks.schedulers.ours import Gpuyard
from benchmarks.schedulers.scheduler import Scheduler, Setup
from benchmarks.schedulers.volcano import Volcano
from gpuyard.sandbox.cluster import open_sandbox
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.programs import find_programs

PEERS: list[type[Scheduler]] = [Kai, Volcano, Kueue]


class Lineup:
    """gpuyard, and those of its peers that a folder has."""

    def __init__(self, given: str | None = None) -> None:
        self.folder = folder(given) if given else Path()
        self.peers = [it for it in PEERS if given and (self.folder / it.name.lower()).is_dir()]
        self.all: list[type[Scheduler]] = [Gpuyard, *self.peers]
        for each in self.peers:
            if lacking := each.lacking(self.folder):
                raise argparse.ArgumentTypeError(f"there is no {lacking}")

    def entries(self) -> dict[str, tuple[type[Scheduler], bool]]:
        """Return each by name, and each peer once more with whether it uses its option."""
        found = {}
        for each in self.all:
            found[each.name] = each, False
            if each.option:
                found[f"{each.name} with {each.option}"] = each, True
        return found

    @classmethod
    def add_option(cls, parser: argparse.ArgumentParser) -> None:
        what = "The folder with KAI, Volcano and Kueue"
        parser.add_argument("--peers", type=cls, default=cls(), dest="lineup", help=what)

    def print_versions(self) -> None:
        for each in PEERS:
            version = each.version(self.folder) if each in self.peers else "not given, and left out"
            print(f"{each.name}: {version}")

    @asynccontextmanager
    async def running(
        self,
        kind: type[Scheduler],
        nodes: Sequence[SimulatedNode],
        setup: Setup,
        runs_pods: bool = True,
    ) -> AsyncIterator[Scheduler]:
        """Start a scheduler. Without `runs_pods` there is no kubelet and no controller manager."""
        needed = "kube-scheduler"
        plane = open_sandbox(find_programs(needed)) if runs_pods else bare_sandbox(needed)
        async with plane as sandbox:
            await sandbox.add_nodes(*nodes)
            scheduler = kind(sandbox, self.folder, setup)
            await scheduler.start()
            yield scheduler
