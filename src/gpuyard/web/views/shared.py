"""Doing long work seldom, since the views share a thread with the scheduler."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_FRESH_FOR = 1.0
_REST = 10


class Shared(Generic[T]):
    """A value that is made when somebody asks, and then serves for ten times as long as it took.

    It is the same for every caller, so it must be filtered for each afterwards.
    """

    def __init__(self, make: Callable[[], Awaitable[T]], longest: float) -> None:
        self._make, self._longest, self._making = make, longest, asyncio.Lock()
        self._kept: tuple[T, float] | None = None

    async def get(self) -> T:
        async with self._making:
            if self._kept is None or time.monotonic() >= self._kept[1]:
                self._kept, began = None, time.thread_time()
                value = await self._make()
                rest = min(_REST * (time.thread_time() - began), self._longest)
                self._kept = value, time.monotonic() + max(_FRESH_FOR, rest)
            return self._kept[0]
