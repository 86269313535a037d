"""Running the engine's forecast when somebody asks, in a small part of the controller's time."""

import asyncio
import logging
import time
from collections.abc import Mapping

from gpuyard.engine import Engine
from gpuyard.kube.api.events import PriorityGate

log = logging.getLogger(__name__)

_AWAITED_FOR, _LONGEST_RUN = 3.0, 30.0
# A forecast is reused for this many times as long as it took.
_REST = 5


class Forecaster:
    """Keeps the latest estimates of when pods start, by uid. A slow forecast comes in parts."""

    def __init__(
        self, engine: Engine, priority_gate: PriorityGate, tasks: asyncio.TaskGroup
    ) -> None:
        self._engine, self._priority_gate, self._tasks = engine, priority_gate, tasks
        self._starts: dict[str, float] = {}
        self._running: asyncio.Task[None] | None = None
        self._rests_until = 0.0
        self.made_at: float | None = None
        """When the latest forecast that has ended was begun, in seconds since 1970."""

    @property
    def latest(self) -> Mapping[str, float]:
        """Return the estimates so far, without waiting for new ones."""
        return self._starts

    async def starts(self) -> Mapping[str, float]:
        if not self._running and time.monotonic() >= self._rests_until:
            self._running = self._tasks.create_task(self._run())
        if self._running:
            await asyncio.wait([self._running], timeout=_AWAITED_FOR)
        return self._starts

    async def _run(self) -> None:
        began, now, found = time.monotonic(), time.time(), dict[str, float]()
        try:
            parts = self._engine.forecast_in_parts(now)
            async for part in self._priority_gate.in_turns(parts):
                found |= part
                self._starts |= part
                if time.monotonic() > began + _LONGEST_RUN:
                    break
        except Exception:  # It works on a copy, so scheduling can go on.
            log.exception("The forecast has failed, and the later starts are unknown")
        self._starts, self._running, self.made_at = found, None, now
        self._rests_until = time.monotonic() + _REST * (time.monotonic() - began)
