"""When the page asks for the forecast of `gpuyard jobs`, whose steps are longer than a view's."""

import asyncio
import math
import time
from collections.abc import Mapping
from typing import Any

from gpuyard.kube.executors.queries.forecaster import Forecaster
from gpuyard.web.loop import Loop
from gpuyard.web.views.leader import Leader

_MOST_PODS = 2000

_AWAITED_FOR = 0.3
_FRESH_FOR, _TRUSTED_FOR = 5.0, 600.0
_REST = 100


class Starts:
    """Keeps the expected starts fresh while a page is open.

    In a large cluster one step takes seconds, so there it forecasts only on request.
    """

    def __init__(self, loop: Loop, leader: Leader | None) -> None:
        self._status = loop.informers.engine.status
        self._forecaster = leader.forecaster if leader else None
        self._asking: asyncio.Task[None] | None = None
        self._due_at = -math.inf

    @property
    def latest(self) -> Mapping[str, float]:
        return self._forecaster.latest if self._forecaster and self._made_at else {}

    def state(self) -> dict[str, Any]:
        is_too_large = bool(self._forecaster) and self._is_large
        return {"at": self._made_at, "tooLarge": is_too_large, "isDue": self._is_due}

    async def renew(self, is_requested: bool = False) -> None:
        if self._forecaster and self._is_due and (is_requested or not self._is_large):
            self._asking = asyncio.create_task(self._ask(self._forecaster))
            await asyncio.wait([self._asking], timeout=_AWAITED_FOR)

    @property
    def _is_due(self) -> bool:
        return time.monotonic() >= self._due_at and not self._asking

    @property
    def _is_large(self) -> bool:
        return len(self._status.pods) > _MOST_PODS

    @property
    def _made_at(self) -> float | None:
        """Return the time of the latest forecast, unless it is too old to show."""
        at = self._forecaster.made_at if self._forecaster else None
        return at if at and time.time() < at + _TRUSTED_FOR else None

    async def _ask(self, forecaster: Forecaster) -> None:
        began = time.monotonic()
        try:
            await forecaster.starts()
        finally:
            self._asking, now = None, time.monotonic()
            self._due_at = now + max(_FRESH_FOR, _REST * (now - began))
