"""How fast pods are bound on a real API server and at what cost, beside the real peers."""

import argparse
import asyncio
import time
from collections import defaultdict
from itertools import product
from statistics import median
from typing import NamedTuple

from benchmarks.plane import PODS
from benchmarks.schedulers import bursts, meters
from benchmarks.schedulers.binds import watching
from benchmarks.schedulers.bursts import CLAIMS, GANG, TEAM, Burst
from benchmarks.schedulers.kube_scheduler import KubeScheduler
from benchmarks.schedulers.lineup import Lineup
from benchmarks.schedulers.ours import Gpuyard
from benchmarks.schedulers.scheduler import Scheduler, Setup, Team, Work
from benchmarks.tables import Table, ratios, with_range
from gpuyard.documents import Manifest
from gpuyard.kube.api import dra
from gpuyard.model.device_gpus import GPU_DRIVER
from gpuyard.model.nodes import ZONE
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import claim_spec, claim_template

BURSTS: dict[str, Burst] = {
    "Plain": bursts.plain,
    "Gangs": bursts.in_gangs,
    "Affinity and spread": bursts.with_constraints,
    "DRA claims": bursts.with_claims,
}
COSTED = "Plain"
LONGEST_SETTLING = 60.0


class Cost(NamedTuple):
    """What a burst took, from before its first pod until its last Event and status."""

    processor_seconds: float
    mebibytes: float
    writes: int
    first_mebibytes: float
    """Of the process that decides, alone."""


class BareBinds(Scheduler):
    """Binds that decide nothing and watch nothing, and so are the limit."""

    name, scheduler_name = "Bare binds", "nobody"

    async def start(self) -> None:
        pass

    def metadata(self, work: Work) -> Manifest:
        return {}

    async def seconds_to_bind(self, works: list[Work], nodes: list[SimulatedNode]) -> float:
        await bursts.create(self, works)
        names = [pod["metadata"]["name"] for work in works for pod in work.pods]
        async with watching(self.sandbox) as binds:
            began = time.perf_counter()
            cards = product(range(nodes[0].gpus), nodes)
            binding = (self._bind(name, *card) for name, card in zip(names, cards, strict=False))
            await asyncio.gather(binds.until(len(names)), *binding)
            return time.perf_counter() - began

    async def _bind(self, name: str, card: int, node: SimulatedNode) -> None:
        api = self.sandbox.api
        if node.dra:
            device = {"driver": GPU_DRIVER, "pool": node.name, "device": f"gpu-{card}"}
            status = {
                "allocation": {"devices": {"results": [{"request": "gpu", **device}]}},
                "reservedFor": [{"resource": "pods", "name": name, "uid": name}],
            }
            await api.patch(f"{CLAIMS}/{name}", {"metadata": {"finalizers": [dra.FINALIZER]}})
            await api.patch(f"{CLAIMS}/{name}/status", {"status": status})
        target = {"kind": "Node", "name": node.name}
        await api.post(f"{PODS}/{name}/binding", {"metadata": {"name": name}, "target": target})


async def run(
    given: argparse.Namespace, kind: type[Scheduler], name: str
) -> tuple[float, Cost | None]:
    """Return the pods bound a second. A control plane slows with use, so each run has a new one."""
    burst, is_dra = BURSTS[name], BURSTS[name] is bursts.with_claims
    nodes = [
        SimulatedNode(f"gpu-{n}", labels={ZONE: f"zone-{n % 3}"}, dra=is_dra)
        for n in range(given.nodes)
    ]
    setup = Setup([Team(TEAM, sum(each.gpus for each in nodes))], period=0.1, may_fill_up=False)
    async with given.lineup.running(kind, nodes, setup, runs_pods=False) as scheduler:
        api, processes = scheduler.sandbox.api, scheduler.processes
        if is_dra:
            await scheduler.sandbox.create(claim_template(bursts.TEMPLATE, claim_spec()))
        if isinstance(scheduler, BareBinds):
            return given.pods / await scheduler.seconds_to_bind(burst(given.pods), nodes), None
        await bursts.warm_up(scheduler, burst if is_dra else bursts.plain)
        seconds, writes = meters.processor_seconds(processes), await meters.writes(api)
        rate = given.pods / await bursts.seconds_to_bind(scheduler, burst(given.pods))
        if name != COSTED:
            return rate, None
        await meters.until_quiet(api, LONGEST_SETTLING)
        seconds = meters.processor_seconds(processes) - seconds
        writes = await meters.writes(api) - writes - given.pods
        return rate, Cost(
            seconds, meters.peak_mebibytes(processes), writes, meters.peak_mebibytes(processes[:1])
        )


async def measure(given: argparse.Namespace) -> None:
    peers, costs = given.lineup.peers, defaultdict(list)
    kinds = [*given.lineup.all, KubeScheduler, BareBinds]
    compared = [*["Times the best peer"] * bool(peers), "Times kube-scheduler", "Of bare binds"]
    table = Table("Pods", *(each.name for each in kinds), *compared)
    for name in given.workloads:
        rates = defaultdict(list)
        for _, kind in product(range(given.runs), kinds):
            rate, cost = await run(given, kind, name)
            rates[kind].append(rate)
            if cost:
                costs[kind].append(cost)
        best = [list(map(max, zip(*(rates[it] for it in peers), strict=True)))] if peers else []
        table.add(
            name,
            *(f"{median(rates[each]):,.0f}" for each in kinds),
            *(ratios(rates[Gpuyard], theirs) for theirs in (*best, rates[KubeScheduler])),
            ratios(rates[Gpuyard], rates[BareBinds], ".0%"),
        )
    if costs:
        table = Table(
            "Scheduler",
            "Processor seconds",
            "Writes a pod",
            "Memory, MiB",
            "Of which the scheduler",
        )
    for kind, each in costs.items():
        seconds, mebibytes, writes, first = zip(*each, strict=True)
        a_pod = [it / given.pods for it in writes]
        work = (with_range(it, ".1f") for it in (seconds, a_pod))
        table.add(kind.name, *work, with_range(mebibytes), with_range(first))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Lineup.add_option(parser)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=BURSTS, default=list(BURSTS))
    given = parser.parse_args()
    if given.pods % GANG:
        parser.error(f"--pods must be a multiple of {GANG}, or the last gang could never start")
    given.lineup.print_versions()
    asyncio.run(measure(given))


if __name__ == "__main__":
    main()
