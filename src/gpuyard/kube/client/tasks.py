"""Background tasks that last as long as a block does, and their pauses."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from gpuyard.errors import GpuyardError

T = TypeVar("T")

_TURN = 0.002


class _Over(Exception):
    pass


@asynccontextmanager
async def in_background(tasks: asyncio.TaskGroup) -> AsyncIterator[None]:
    """Run `tasks` during the block. A task that fails ends it, and its end cancels the tasks."""
    try:
        async with tasks:
            yield
            raise _Over
    except* _Over:
        pass
    except* GpuyardError as group:  # In a group it would be shown as a crash.
        raise group.exceptions[0] from None


def in_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """Yield the items as they are now. The cluster may change between any two of them."""
    return paced(list(items))


async def paced(steps: Iterable[T]) -> AsyncIterator[T]:
    """Yield the steps of a lazy computation, and let the scheduler run every few milliseconds."""
    ends = time.perf_counter() + _TURN
    for step in steps:
        if time.perf_counter() > ends:
            await asyncio.sleep(0)
            ends = time.perf_counter() + _TURN
        yield step


async def wait_at_most(seconds: float, event: asyncio.Event) -> None:
    """Wait until the event is set or the time has passed."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
