"""How many gangs run inside one rack, and what that costs: Philly's jobs on Lingjun's network."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from benchmarks.machines import RACK, h100s
from benchmarks.tables import Table
from benchmarks.team_traces import jobs_of, scenario_of
from gpuyard.model.nodes import Node
from gpuyard.model.resources import CARD
from gpuyard.replay.inputs.readers import read_nodes
from gpuyard.replay.model.trace import Job
from gpuyard.replay.simulation.simulator import replay


def whole_racks(nodes: Sequence[Node], count: int) -> list[Node]:
    """Return the nodes of the file's first racks, up to about this many."""
    chosen: list[Node] = []
    for rack in dict.fromkeys(node.labels[RACK] for node in nodes):
        if len(chosen) < count:
            chosen += [node for node in nodes if node.labels[RACK] == rack]
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topology", type=Path, help="Lingjun's topo.csv")
    parser.add_argument("trace", type=Path, help="philly.csv")
    parser.add_argument("--months", type=int, nargs="+", default=[9, 10])
    parser.add_argument("--nodes", type=int, default=80, help="At least so many, in whole racks")
    arguments = parser.parse_args()

    nodes = whole_racks([node for node, _ in read_nodes(arguments.topology)], arguments.nodes)
    nodes = [h100s(node.name, dict(node.labels)) for node in nodes]
    rack_of = {node.name: node.labels[RACK] for node in nodes}
    largest = max(map(list(rack_of.values()).count, rack_of.values())) * 8 * CARD
    jobs = jobs_of(arguments.trace, arguments.months)

    def could_fit(job: Job) -> bool:
        return job.pods > 1 and job.milli_gpu <= largest

    required = (("topology-required", RACK),)
    ways = {
        "Blind": ([h100s(node.name, {}) for node in nodes], jobs),
        "Default": (nodes, jobs),
        "Rack required": (nodes, [replace(it, keys=required * could_fit(it)) for it in jobs]),
    }
    print(f"{len(nodes)} nodes in {len(set(rack_of.values()))} racks; {len(jobs):,} jobs,", end=" ")
    print(f"of which {sum(map(could_fit, jobs)):,} are gangs that a rack could hold")
    table = Table(
        "Placement", "Starts in one rack", "Their GPU time", "Their delay", "All jobs' delay"
    )
    for name, (machines, given) in ways.items():
        records = replay(replace(scenario_of(given, len(nodes)), nodes=machines), "gpuyard").records
        gangs = [record for record in records if could_fit(record.job)]
        runs = [
            (
                len({rack_of[node] for node, _ in run.assignments}) == 1,
                run.length(math.nan) * it.milli_gpu,
            )
            for it in gangs
            for run in it.runs
        ]
        inside, held = zip(*runs, strict=True)
        shares = f"{fmean(inside):.1%}", f"{fmean(inside, held):.1%}"
        delays = (f"{fmean(it.delay for it in some):,.0f} s" for some in (gangs, records))
        table.add(name, *shares, *delays)


if __name__ == "__main__":
    main()
