"""How long the controller takes to start on a large cluster's real API server, and its memory."""

import argparse
import asyncio
import time
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.plane import PODS, bare_sandbox
from benchmarks.schedulers import meters
from benchmarks.schedulers.binds import watching
from benchmarks.tables import Table, with_range
from gpuyard.documents import Manifest
from gpuyard.kube.client.rest import Api
from gpuyard.sandbox.cluster import Sandbox
from gpuyard.sandbox.control_plane import answers
from gpuyard.sandbox.machines import gpu_nodes
from gpuyard.sandbox.manifests import container, pod

WRITERS, SIZES = 32, 16
GPU_PODS_A_NODE, MOST_PODS_A_NODE = 7, 100
LONGEST_START = 600.0


class Startup(NamedTuple):
    """The figures of one start. Times are the seconds since the process was launched."""

    ready: float
    first_bind: float
    processor_seconds: float
    """What it has used by its first bind."""
    mebibytes: float
    """The most that it has had resident, once its writes have stopped."""


def sized(name: str, number: int, gpus: int, **spec: object) -> Manifest:
    main = container(gpus=gpus, cpu="500m", memory=f"{1024 + 256 * (number % SIZES)}Mi")
    return pod(name, containers=[main], labels={"app": f"app-{number % 500}"}, **spec)


async def post_all(api: Api, path: str, manifests: Iterable[Manifest]) -> None:
    left = iter(manifests)

    async def post_some() -> None:
        for each in left:
            await api.post(path, each)

    await asyncio.gather(*(post_some() for _ in range(WRITERS)))


async def fill(api: Api, nodes: int, running: int, waiting: int) -> None:
    """Leave a GPU free on every node. The pods that wait want all eight, and so go on waiting."""
    machines = gpu_nodes(nodes)
    await post_all(api, "/api/v1/nodes", (each.manifest("127.0.0.1") for each in machines))
    placed = (
        sized(
            f"running-{n}", n, int(n // nodes < GPU_PODS_A_NODE), nodeName=machines[n % nodes].name
        )
        for n in range(running)
    )
    await post_all(api, PODS, placed)
    await post_all(api, PODS, (sized(f"waiting-{n}", n, gpus=8) for n in range(waiting)))


async def start_once(sandbox: Sandbox, number: int) -> Startup:
    """The pod that fits is the newest, so all that waits is ahead of it."""
    await sandbox.api.post(PODS, sized(f"fitting-{number}", 0, gpus=1))
    async with watching(sandbox) as binds, asyncio.timeout(LONGEST_START):
        began = time.perf_counter()
        process, address = sandbox.launch_controller("--no-leader-election")

        async def ready() -> float:
            await process.until(lambda: answers(f"{address}/readyz"), LONGEST_START)
            return time.perf_counter() - began

        async def bound() -> tuple[float, float]:
            await binds.until(1)
            return time.perf_counter() - began, meters.processor_seconds([process])

        to_ready, (to_bind, used) = await asyncio.gather(ready(), bound())
    await meters.until_quiet(sandbox.api, LONGEST_START)
    peak = meters.peak_mebibytes([process])
    process.kill()
    return Startup(to_ready, to_bind, used, peak)


async def measure(nodes: int, running: int, waiting: int, runs: int) -> None:
    async with bare_sandbox() as sandbox:
        await fill(sandbox.api, nodes, running, waiting)
        starts = [await start_once(sandbox, number) for number in range(runs)]
    *times, memory = zip(*starts, strict=True)
    figures = "To ready, s", "To the first bind, s", "Processor time by then, s", "Peak memory, MiB"
    sizes = (f"{each:,}" for each in (nodes, running, waiting))
    table = Table("Nodes", "Running", "Waiting", *figures)
    table.add(*sizes, *(with_range(each, ".1f") for each in times), with_range(memory))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--running", type=int, default=50_000)
    parser.add_argument("--waiting", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    if not 1 <= given.runs <= given.nodes:
        parser.error("--runs must be from 1 to --nodes, since each run takes one node's last GPU")
    if not given.nodes <= given.running <= MOST_PODS_A_NODE * given.nodes:
        parser.error(f"--running must be 1 to {MOST_PODS_A_NODE} times --nodes")
    if given.waiting < 0:
        parser.error("--waiting cannot be negative")
    asyncio.run(measure(given.nodes, given.running, given.waiting, given.runs))


if __name__ == "__main__":
    main()
