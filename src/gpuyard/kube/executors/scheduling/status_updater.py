"""Keeping statuses, and the ledger, in step with the engine."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

from gpuyard.kube.api.events import PriorityGate
from gpuyard.kube.api.ledger import Ledger
from gpuyard.kube.api.resources.gpu_queue import QUEUES
from gpuyard.kube.api.resources.queue_status import status_of
from gpuyard.kube.api.resources.statuses import write_status
from gpuyard.kube.client.rest import Api
from gpuyard.kube.informers.informers import Informers

_PAUSE = 1.0

Update = Callable[[], Awaitable[bool]]
"""One more thing to keep up to date. It returns False if it is worth trying again soon."""


class StatusUpdater:
    """Writes the queues' statuses and the ledger, and then runs the other updates."""

    def __init__(
        self, api: Api, informers: Informers, priority_gate: PriorityGate, updates: Sequence[Update]
    ) -> None:
        self._updates = self._write_statuses, self.save, *updates
        self._api, self._informers, self._priority_gate = api, informers, priority_gate
        self.ledger = Ledger(api)
        self.due = asyncio.Event()
        self._saved: object = ({}, {}, {}, {}, [], {})

    async def update_forever(self, catch_up: Callable[[], bool]) -> NoReturn:
        """Update whenever `due` is set and `catch_up()` says that all is decided."""
        while True:
            await self.due.wait()
            await self._priority_gate.wait_until_clear()
            self.due.clear()
            began = time.monotonic()
            if catch_up() and not all([await update() for update in self._updates]):
                self.due.set()
            await asyncio.sleep(max(_PAUSE, 5 * (time.monotonic() - began)))

    async def save(self, is_last: bool = False) -> bool:
        """Store the checkpoint if it has changed. Return False if it is worth trying again soon.

        While borrowing stays the same, recent use follows from the time that has passed.
        """
        engine = self._informers.engine
        checkpoint, borrowed = engine.checkpoint(time.time()), engine.status.borrowing()
        by_user = engine.status.use_by_user()
        state = (
            borrowed,
            by_user,
            checkpoint.workloads,
            checkpoint.evictions_by_queue,
            checkpoint.node_removals,
            checkpoint.runtimes,
        )
        if state != self._saved or (is_last and (borrowed or by_user)):
            if not await self.ledger.save(checkpoint):
                return False
            self._saved = state
        return True

    async def _write_statuses(self) -> bool:
        if not self._informers.queues:
            return True
        found, is_done = self._informers.engine.status.queues(), True
        for name, queue in list(self._informers.queues.items()):
            if name in found and (status := status_of(queue, found[name])) != queue.status:
                is_done &= await write_status(self._api, f"{QUEUES}/{name}", status)
        return is_done
