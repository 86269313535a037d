"""The next plan waits for binds that queue for a connection, and for no others."""

import asyncio
from contextlib import AsyncExitStack

from gpuyard.kube.api import events
from gpuyard.kube.client.rest import CONCURRENT_CALLS


async def fill(gate, calls, count):
    for _ in range(count):
        await calls.enter_async_context(gate.urgent())


async def test_next_plan_waits_until_every_bind_has_a_connection(monkeypatch):
    monkeypatch.setattr(events, "_TIME_TO_SEND", 3600)
    gate = events.PriorityGate()
    async with AsyncExitStack() as calls:
        await fill(gate, calls, CONCURRENT_CALLS)
        async with gate.urgent():
            waiting = asyncio.create_task(gate.wait_until_all_are_sent())
            for _ in range(10):
                await asyncio.sleep(0)
            assert not waiting.done()
        await asyncio.wait_for(waiting, 30)


async def test_binds_that_hang_do_not_stop_planning():
    gate = events.PriorityGate()
    async with AsyncExitStack() as calls:
        await fill(gate, calls, 2 * CONCURRENT_CALLS)
        waiting = asyncio.create_task(gate.wait_until_all_are_sent())
        assert (await asyncio.wait([waiting], timeout=30))[0]
