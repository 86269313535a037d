"""How recently the informers were known to be in step with the API server."""

import asyncio
import math
import time
from contextlib import suppress

from gpuyard.kube.client.rest import Api, RequestFailed
from gpuyard.kube.client.tasks import wait_at_most
from gpuyard.kube.informers.informers import Informers

_CHECKED = "/api/v1/pods", "/api/v1/nodes"
_EVERY, _PATIENCE = 1.0, 3.0
_GOES_ON_FOR = 10.0
# Somebody waits for the first check, so that takes a short silence for "nothing was missed".
_FIRST_SILENCE, _FIRST_PATIENCE = 0.1, 0.5


class Freshness:
    """Checks the watches once a second, but only while somebody is asking."""

    def __init__(self, api: Api, informers: Informers, tasks: asyncio.TaskGroup) -> None:
        self._api, self._informers, self._tasks = api, informers, tasks
        self._as_of: float | None = None
        self._asked_at, self._has_passed = -math.inf, True
        self._has_checked: asyncio.Event | None = None
        """It is None while no checks are being made."""

    def note_synced(self) -> None:
        """Record that the informers have just listed everything."""
        self._as_of = time.time()

    async def as_of(self) -> float | None:
        """Return when the informers were last in step, in Unix seconds, or None if never."""
        if self._as_of is None:
            return None
        self._asked_at = time.monotonic()
        if self._has_checked is None:
            self._has_checked = asyncio.Event()
            self._tasks.create_task(self._check_while_asked(self._has_checked))
        await wait_at_most(_FIRST_PATIENCE, self._has_checked)
        return self._as_of

    async def _check_while_asked(self, has_checked: asyncio.Event) -> None:
        while (began := time.monotonic()) < self._asked_at + _GOES_ON_FOR:
            is_first = not has_checked.is_set()
            is_quick = is_first and self._has_passed
            self._has_passed = await self._is_in_step(_FIRST_SILENCE if is_quick else None)
            if self._has_passed:
                self._as_of = time.time() - max(0.0, time.monotonic() - began - _EVERY)
            has_checked.set()
            await asyncio.sleep(0 if is_first else began + _EVERY - time.monotonic())
        self._has_checked = None

    async def _is_in_step(self, silence: float | None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                checks = await asyncio.gather(*(self._passes(it, silence) for it in _CHECKED))
                return all(checks) and self._informers.has_synced
        return False

    async def _passes(self, path: str, silence: float | None) -> bool:
        try:
            await self._api.lag_checks[path](silence)
        except RequestFailed:
            return False
        return True
