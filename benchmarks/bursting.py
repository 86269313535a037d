"""What a burst pool costs beside a fixed cluster that runs Philly's jobs and ServeGen's traffic."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks import team_traces, traffic
from benchmarks.machines import machines
from benchmarks.tables import Table
from gpuyard.model.pools import NodeGroup, Pool
from gpuyard.model.queues import GPUS, Queue
from gpuyard.model.resources import CARD
from gpuyard.replay.model.trace import Scenario, Supply, machine
from gpuyard.replay.results.summary import summarise
from gpuyard.replay.simulation.services.hindsight import Hindsight
from gpuyard.replay.simulation.simulator import replay

DAY = traffic.DAY
SERVING = "serving"


class Run(NamedTuple):
    """One configuration to replay."""

    name: str
    policy: str
    is_eager: bool = False
    """Whether the pool consolidates as Karpenter does by default."""
    tuned_for: float | None = None
    """The start, in seconds, for which its `keda` is the best in hindsight."""


RUNS = [
    Run("`stack`", "stack", is_eager=True, tuned_for=60),
    Run("`stack`, `keda` tuned for slow starts", "stack", is_eager=True, tuned_for=600),
    Run("gpuyard, with Karpenter's consolidation", "gpuyard", is_eager=True),
    Run("gpuyard", "gpuyard"),
]


def scenario_of(data: Path, day: int, nodes: int, jobs_yield: bool) -> Scenario:
    """Return four days of October's jobs, with the traffic on the last of them."""
    service = traffic.service_of(traffic.servegen(data, day, day))
    shift = service.traffic.begin - (day + 6) * DAY
    jobs = team_traces.jobs_of(data / "philly" / "philly.csv", [10])
    jobs = [
        replace(job, submit=job.submit + shift)
        for job in jobs
        if (day + 3) * DAY <= job.submit < (day + 7) * DAY
    ]
    # Serving work evicts no job of a higher priority, and no priority evicts serving work.
    fixed = team_traces.scenario_of(jobs, nodes - 1)
    group = NodeGroup(name="h200", max_nodes=8, price=63.28, template=machine("", 8))
    return replace(
        fixed,
        nodes=machines(nodes),
        queues=[*fixed.queues, Queue(name=SERVING, guarantee={GPUS: 8 * CARD})],
        services=[replace(service, queue=SERVING, priority=0 if jobs_yield else -1)],
        pools=[Pool(name="burst", queues=(SERVING,), groups=(group,))],
        supplies={"burst/h200": Supply()},
    )


def measure(scenario: Scenario, run: Run) -> list[str]:
    if run.tuned_for:
        (service,) = scenario.services
        keda = Hindsight(replace(service, start_time=run.tuned_for), None).keda()
        scenario = replace(scenario, services=[replace(service, keda=keda)])
    if run.is_eager:
        pools = [replace(it, consolidates=True, consolidate_after=0.0) for it in scenario.pools]
        scenario = replace(scenario, pools=pools)
    figures = summarise(scenario, {"": replay(scenario, run.policy)}).policies[""]
    chat, pool, delay = figures.services["chat"], figures.pools["burst"], figures.delay
    return [
        run.name,
        f"{pool.cost:,.0f}",
        f"{pool.nodes_bought:,}",
        f"{chat.attainment_after_warm_up:.2%}",
        f"{chat.gpu_hours:,.0f}",
        f"{delay.mean:,.0f}" if delay else "-",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="with philly/ and servegen/")
    parser.add_argument("--days", type=int, nargs="+", default=[2])
    parser.add_argument("--nodes", type=int, default=40)
    parser.add_argument("--jobs-yield", action="store_true", help="replicas may evict jobs")
    arguments = parser.parse_args()
    columns = "Day", "Run", "Pool cost", "Nodes provisioned", "Met", "GPU-hours", "Mean job delay"
    table = Table(*columns)
    with ProcessPoolExecutor(2) as workers:
        for day in arguments.days:
            scenario = scenario_of(arguments.data, day, arguments.nodes, arguments.jobs_yield)
            for row in workers.map(measure, [scenario] * len(RUNS), RUNS):
                table.add(day, *row)


if __name__ == "__main__":
    main()
