"""What the dashboard, the metrics and the audit log cost, on a made-up cluster."""

import argparse
import asyncio
import gc
import gzip
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from statistics import median

import msgspec
from prometheus_client import generate_latest

from gpuyard.cli.run import collect_seldom
from gpuyard.kube.executors.audit.log_file import AuditLog
from gpuyard.web.gpu_map import gpu_map
from gpuyard.web.summary import summary
from gpuyard.web.viewer import Viewer
from tests.support.browser import find_chromium, open_browser, visiting
from tests.support.made_up import StillLoop, busy_cluster
from tests.support.yard import pod

ROUNDS = 9
_BINDS, _USERS = 20_000, 200
_RECOLOUR = """async (name) => {
  const began = performance.now();
  document.querySelector(`[name=colouring][value=${name}]`).click();
  await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
  return performance.now() - began;
}"""


async def timed(make: Callable[[], Awaitable[bytes]]) -> tuple[float, float, bytes]:
    """Return the processor time, its longest stretch that blocked the event loop, and the body."""
    making, turns = asyncio.ensure_future(make()), []
    while not making.done():
        began = time.thread_time()
        await asyncio.sleep(0)
        turns.append(time.thread_time() - began)
    return sum(turns), max(turns), making.result()


async def measure_routes(loop: StillLoop) -> None:
    async def as_json(make: Callable[[StillLoop], Awaitable[object]]) -> bytes:
        return msgspec.json.encode(await make(loop))

    tenant = Viewer(frozenset(["robotics"]))
    routes = {
        "`/api/map`": partial(as_json, gpu_map),
        "`/api/summary`": partial(as_json, summary),
        "`/api/summary`, for a tenant": partial(as_json, partial(summary, viewer=tenant)),
        "`/metrics`": partial(loop.metrics.exposition, generate_latest),
    }
    print("| Route | To make | Longest turn | In the worst round | Size | Compressed |")
    print("|---|---|---|---|---|---|")
    for path, make in routes.items():
        totals, turns, bodies = zip(*[await timed(make) for _ in range(ROUNDS)], strict=True)
        times = (f"{1000 * it:.0f} ms" for it in (median(totals), median(turns), max(turns)))
        sizes = (f"{len(it) / 1000:.0f} kB" for it in (bodies[0], gzip.compress(bodies[0], 3)))
        print(f"| {path} | {' | '.join([*times, *sizes])} |")


async def measure_page(loop: StillLoop) -> None:
    async with open_browser(find_chromium()) as browser, loop.served() as url:
        async with visiting(browser, url) as page:
            await page.locator("#connection.live").wait_for()
            shown = await page.evaluate("performance.now()")
            names = ["use", "health", "team"] * (ROUNDS // 3)
            redrawn = median([await page.evaluate(_RECOLOUR, name) for name in names])
        print(f"\nThe page shows in {shown:,.0f} ms, and is coloured anew in {redrawn:,.0f} ms.")


def measure_audit(loop: StillLoop) -> None:
    running = next(each for each in loop.status.pods.values() if each.is_running)
    began = time.process_time()
    with tempfile.TemporaryDirectory() as folder, AuditLog(Path(folder, "audit")) as audit:
        loop.audit.readers.append(audit.write)
        for _ in range(_BINDS):
            loop.audit.bound(running)
    each = (time.process_time() - began) / _BINDS
    print(f"A bind takes {1e6 * each:.0f} µs to record, count and write.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--waiting", type=int, default=20_000)
    given = parser.parse_args()
    collect_seldom()
    loop = busy_cluster(given.nodes)
    more = given.waiting - sum(each.is_waiting for each in loop.status.pods.values())
    like = {"gpus": 8, "queue": "robotics", "namespace": "robotics", "created": time.time()}
    loop.put(*(pod(stamped_user=f"user-{it % _USERS}", **like) for it in range(more))).plan()
    gc.collect()  # Else the first round pays for the making of the cluster.
    print(f"{given.nodes:,} nodes, {len(loop.status.pods):,} pods\n")
    asyncio.run(measure_routes(loop))
    asyncio.run(measure_page(loop))
    measure_audit(loop)


if __name__ == "__main__":
    main()
