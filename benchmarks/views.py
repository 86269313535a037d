"""What the dashboard's views cost, on a made-up cluster in which many pods wait."""

import argparse
import asyncio
import gc
import time
from functools import partial
from statistics import median
from unittest.mock import patch

from msgspec.structs import replace

from benchmarks.dashboard import timed
from gpuyard.cli.run import collect_seldom
from gpuyard.model.usage import DAY, HOUR, Account, Charge
from gpuyard.web import response_cache
from gpuyard.web.views import charts, shared
from tests.support.browser import find_chromium, open_browser, visiting
from tests.support.made_up import StillLoop, busy_cluster
from tests.support.pages import fetch
from tests.support.yard import pod

ROUNDS, USERS = 5, 100
_VIEWS = {
    "#/": "/api/attention",
    "#/workloads": "/api/workloads",
    "#/workloads?q=wait&sort=user&page=200": "/api/workloads?q=wait&sort=user&page=200",
    "#/workloads/vision/waits-7": "/api/workload?namespace=vision&name=waits-7",
    "#/queues/vision?period=month": "/api/queue?name=vision&period=month",
    "#/services/chat/assistant": "/api/service?namespace=chat&name=assistant",
}


async def cluster(nodes: int, waiting: int) -> StillLoop:
    loop, now = busy_cluster(nodes), time.time()
    more = waiting - sum(each.is_waiting for each in loop.status.pods.values())
    like = {"gpus": 8, "queue": "vision", "namespace": "vision", "created": now}
    pods = (pod(name=f"waits-{it}", **like) for it in range(more))
    loop.put(*(replace(it, stamped_user=f"user-{n % USERS}") for n, it in enumerate(pods))).plan()
    loop.bookkeeper.charges = [
        Charge(Account("vision", "vision", f"user-{user}"), start, start + HOUR, HOUR)
        for start in range(int(now) - 30 * DAY, int(now), HOUR)
        for user in range(USERS)
    ]
    began = time.thread_time()
    await loop.views.recorder.catch_up()
    print(f"To begin recording takes {1000 * (time.thread_time() - began):,.0f} ms, once.\n")
    for at in range(int(now) - HOUR, int(now), 5):
        await loop.views.recorder.sample_services(at)
    return loop


async def answered(url: str) -> tuple[float, float]:
    """Return how long an answer takes by the clock, and its longest turn. None of it is kept."""
    with patch.multiple(response_cache, _FRESH_FOR=0):
        began = time.perf_counter()
        _, turn, (status, _) = await timed(partial(fetch, url))
    assert status == 200
    return time.perf_counter() - began, turn


async def measure(loop: StillLoop) -> None:
    print(
        "| View | To answer | Longest turn | In the worst round | To load |\n|---|---|---|---|---|"
    )
    async with loop.served() as url, open_browser(find_chromium()) as browser:
        await (await browser.new_page()).close()  # Its first page pays for its own start.
        for view, path in _VIEWS.items():
            waits, turns = zip(*[await answered(url + path) for _ in range(ROUNDS)], strict=True)
            async with visiting(browser, f"{url}/{view}") as page:
                await page.locator("#connection.live").wait_for()
                loaded = await page.evaluate("performance.now()") / 1000
            times = median(waits), median(turns), max(turns), loaded
            print(f"| `{view}` | {' | '.join(f'{1000 * it:,.0f} ms' for it in times)} |")


async def run(nodes: int, waiting: int) -> None:
    collect_seldom()
    # No view reuses another's work, so that each pays in full.
    shared._FRESH_FOR = shared._REST = charts._FRESH_FOR = 0
    loop = await cluster(nodes, waiting)
    gc.collect()  # Else the first round pays for the making of the cluster.
    print(f"{nodes:,} nodes, {len(loop.status.pods):,} pods, of which {waiting:,} wait\n")
    await measure(loop)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--waiting", type=int, default=20_000)
    asyncio.run(run(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
