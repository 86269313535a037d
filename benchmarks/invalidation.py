"""What a change that helps no waiting pod costs the pods of other tenants."""

import argparse
import asyncio
import time
from collections.abc import Awaitable, Callable
from itertools import count
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from benchmarks.machines import RACK
from benchmarks.made_up import NOW, Site
from benchmarks.plane import bare_sandbox
from benchmarks.planning import ms, settle
from benchmarks.schedulers import bursts
from benchmarks.schedulers.binds import watching
from benchmarks.schedulers.kube_scheduler import KubeScheduler
from benchmarks.schedulers.ours import Gpuyard
from benchmarks.schedulers.scheduler import Scheduler, Setup, Team
from benchmarks.tables import Table
from gpuyard.cli.run import collect_seldom
from gpuyard.documents import Manifest
from gpuyard.model.constraints import Constraints
from gpuyard.model.nodes import ZONE
from gpuyard.model.selectors import AnyOf
from gpuyard.model.updates import PutNode, PutPod
from gpuyard.sandbox.cluster import Sandbox
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import container, pod, queue

UNUSED = "example.com/heartbeat"
PLANS = 200
FULL_NODES, FREE_NODES = 80, 20
SWEEP_PODS = "/api/v1/namespaces/sweep/pods"
# It is no multiple of the second between changes, so that binds meet them in every phase.
BETWEEN_BINDS = 0.7
SECONDS_A_CHANGE = 30

Change = Callable[[Sandbox, int], Awaitable[object]]


def one_pod_plans(nodes: int, label: str | None) -> list[float]:
    """Return the times to take in one node's new label, if any, and then to place one pod."""
    site, times = Site(nodes), []
    in_a_zone = Constraints(nodes=(AnyOf.labelled(ZONE, "zone-0"),))
    for number in range(PLANS):
        node = site.engine.status.nodes[site.dice.choice(site.nodes)]
        relabelled = replace(node, labels={**node.labels, label: f"zone-{number % 3}"})
        waiting = site.pod(site.teams[0], 1, in_a_zone)
        began = time.process_time()
        if label:
            site.engine.apply(PutNode(relabelled), NOW)
        site.engine.apply(PutPod(waiting), NOW)
        settle(site)
        times.append(time.process_time() - began)
    return times


async def nothing(sandbox: Sandbox, number: int) -> None:
    return


async def relabel(sandbox: Sandbox, number: int) -> None:
    await sandbox.api.patch("/api/v1/nodes/full-0", {"metadata": {"labels": {UNUSED: str(number)}}})


async def end_a_pod(sandbox: Sandbox, number: int) -> None:
    short = pod(f"short-{number}", gpus=0, nodeName="full-0", terminationGracePeriodSeconds=0)
    await sandbox.api.post(SWEEP_PODS, short)
    await sandbox.api.delete(f"{SWEEP_PODS}/short-{number}")


CHANGES: dict[str, Change] = {
    "Nothing": nothing,
    "An unused node label": relabel,
    "A pod with no GPU ends": end_a_pod,
}


def sweep_pod(number: int, scheduler: str) -> Manifest:
    """Return a pod of a size of its own, for the nodes that are full."""
    main = container(gpus=1, cpu="1", memory=f"{1024 + number}Mi")
    placement = {"schedulerName": scheduler, "nodeSelector": {RACK: "full"}}
    return pod(f"sweep-{number}", containers=[main], **placement)


async def set_up(sandbox: Sandbox) -> None:
    full = [SimulatedNode(f"full-{n}", labels={RACK: "full"}) for n in range(FULL_NODES)]
    await sandbox.add_nodes(*full, *(SimulatedNode(f"free-{n}") for n in range(FREE_NODES)))
    await sandbox.api.post("/api/v1/namespaces", {"metadata": {"name": "sweep"}})
    account = {"metadata": {"name": "default"}}
    await sandbox.api.post("/api/v1/namespaces/sweep/serviceaccounts", account)
    await sandbox.create(queue("sweep", namespaces=["sweep"]))
    for node in full:
        await sandbox.api.post(SWEEP_PODS, pod(node.name, gpus=8, nodeName=node.name))


async def binds_beside(scheduler: Scheduler, change: Change) -> list[float]:
    sandbox = scheduler.sandbox

    async def change_each_second() -> None:
        for number in count():
            await asyncio.gather(change(sandbox, number), asyncio.sleep(1))

    times, until = [], time.perf_counter() + SECONDS_A_CHANGE
    async with watching(sandbox) as bound, asyncio.TaskGroup() as tasks:
        changing = tasks.create_task(change_each_second())
        while time.perf_counter() < until:
            await asyncio.sleep(BETWEEN_BINDS)
            began = time.perf_counter()
            await bursts.create(scheduler, bursts.plain(1))
            await bound.until(1)
            times.append(time.perf_counter() - began)
        changing.cancel()
    return times


async def bind_times(kind: type[Scheduler], waiting: int) -> dict[str, list[float]]:
    async with bare_sandbox("kube-scheduler") as sandbox:
        await set_up(sandbox)
        backlog = (sweep_pod(number, kind.scheduler_name) for number in range(waiting))
        await asyncio.gather(*(sandbox.api.post(SWEEP_PODS, each) for each in backlog))
        scheduler = kind(sandbox, Path(), Setup([Team(bursts.TEAM, 0)]))
        await scheduler.start()
        await bursts.warm_up(scheduler)
        await until_explained(sandbox)
        return {name: await binds_beside(scheduler, change) for name, change in CHANGES.items()}


async def until_explained(sandbox: Sandbox) -> None:
    """Wait until the scheduler has stopped writing why each pod of the backlog waits."""

    async def revision() -> int:
        listed = await sandbox.api.get(SWEEP_PODS, dict, {"limit": 1})
        return int(listed["metadata"]["resourceVersion"])

    before = 0
    while (latest := await revision()) > before + 100:
        before = latest
        await asyncio.sleep(10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--waiting", type=int, default=20_000)
    given = parser.parse_args()
    if given.nodes < 25:
        parser.error("--nodes must be at least 25, so that there are two teams")

    collect_seldom()
    table = Table("Before the plan", "Median", "Worst", "Over no change")
    usual = one_pod_plans(given.nodes, None)
    for name, times in (
        ("No change", usual),
        ("An unused label changes", one_pod_plans(given.nodes, UNUSED)),
        ("The label that the pod selects changes", one_pod_plans(given.nodes, ZONE)),
    ):
        ratio = median(times) / median(usual)
        table.add(name, ms(median(times)), ms(max(times[1:])), f"{ratio:.1f}")

    ours, theirs = (asyncio.run(bind_times(it, given.waiting)) for it in (Gpuyard, KubeScheduler))
    table = Table("Each second", "Median", "Worst", "kube-scheduler's median", "Its worst")
    for name in CHANGES:
        table.add(name, *(ms(pick(it[name])) for it in (ours, theirs) for pick in (median, max)))


if __name__ == "__main__":
    main()
