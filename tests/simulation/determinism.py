"""Replacing all that would make two runs of one seed differ. Nothing here is undone.

It is for a process that only simulates, and whose PYTHONHASHSEED is fixed.
"""

import asyncio
import datetime
import random
import socket
import threading
import time
import uuid

from tests.simulation.clock import Clock

# A monotonic clock counts from the machine's boot, and zero often stands for "never".
_UPTIME = 100_000.0


class VirtualDatetime(datetime.datetime):
    """The C class reads the machine's clock itself, and not through `time.time`."""

    @classmethod
    def now(cls, tz=None):
        return datetime.datetime.fromtimestamp(time.time(), tz)


def take_over():
    """Return the clock that this process now goes by. The controller must be imported later."""
    clock = Clock()
    time.time = clock.wall
    time.monotonic = time.perf_counter = time.thread_time = lambda: _UPTIME + clock.now
    uuid.uuid4 = lambda: uuid.UUID(int=random.getrandbits(128), version=4)
    socket.gethostname = lambda: "simulated"
    threading.Thread.start = lambda thread: asyncio.get_running_loop().start_thread(thread)
    asyncio.Event.__hash__ = lambda event: vars(event).setdefault("serial", next(clock.serials))
    return clock
