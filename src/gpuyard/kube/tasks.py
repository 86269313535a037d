"""Background tasks that last as long as a block does."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class _Over(Exception):
    pass


@asynccontextmanager
async def in_background(tasks: asyncio.TaskGroup) -> AsyncIterator[None]:
    """A task that fails ends the block, and the end of the block cancels the tasks."""
    try:
        async with tasks:
            yield
            raise _Over
    except* _Over:
        pass
