"""Kubernetes Events, sent in the background and only while no bind is waiting."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import NoReturn, TypeVar

from gpuyard.kube.api.objects import Metadata
from gpuyard.kube.api.specs import API_VERSION
from gpuyard.kube.client.rest import CONCURRENT_CALLS, Api, RequestFailed
from gpuyard.kube.client.tasks import wait_at_most

log = logging.getLogger(__name__)

_BACKLOG = 20_000
_LONGEST_MESSAGE = 1024
# The seconds that a long report runs at a stretch, and the least and the most that it then pauses.
_TURN, _SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 0.005, 0.45
_TIME_TO_SEND = 0.1

Step = TypeVar("Step")


def timestamp(moment: float | None = None) -> str:
    """Return a time in seconds since 1970, or the present, as the API server writes it."""
    return datetime.fromtimestamp(time.time() if moment is None else moment, UTC).strftime(
        "%Y-%m-%dT%H:%M:%SZ"
    )


def moment_in_words(moment: float) -> str:
    """Return a time in seconds since 1970 as a message shows it: `Mar 02 09:14 UTC`."""
    # A tenant may state any runtime, and the calendar ends.
    return time.strftime("%b %d %H:%M UTC", time.gmtime(min(moment, time.time() + 1e9)))


class PriorityGate:
    """Lets binds go ahead of the calls that only report, such as Events and status updates."""

    def __init__(self) -> None:
        self._urgent_calls = 0
        self._clear, self._all_sent = asyncio.Event(), asyncio.Event()
        self._count(0)
        self.seconds_in_turns = 0.0
        """How long the steps of all long reports have taken, without their pauses."""

    @asynccontextmanager
    async def urgent(self) -> AsyncIterator[None]:
        """Make reporting calls wait for as long as the block lasts."""
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    async def in_turns(self, steps: Iterable[Step]) -> AsyncIterator[Step]:
        """Yield the steps of a long report, and let watches, plans and binds run in between."""
        began = time.monotonic()
        for step in steps:
            yield step
            if (took := time.monotonic() - began) >= _TURN:
                self.seconds_in_turns += took
                # A bind takes several rounds of the event loop, so one round would not do.
                await asyncio.sleep(_SHORTEST_PAUSE)
                await self.wait_until_clear(_LONGEST_PAUSE)
                began = time.monotonic()
        self.seconds_in_turns += time.monotonic() - began

    async def wait_until_clear(self, at_most: float = 5.0) -> None:
        """Wait until no bind is under way, or for so many seconds."""
        # One bind that hangs must not silence every other pod.
        await wait_at_most(at_most, self._clear)

    async def wait_until_all_are_sent(self) -> None:
        """Wait briefly until no bind queues for a connection, since to plan would hold it up."""
        await asyncio.sleep(0)  # Those of the last plan have yet to begin.
        await wait_at_most(_TIME_TO_SEND, self._all_sent)

    def _count(self, change: int) -> None:
        self._urgent_calls += change
        for event, most in (self._clear, 0), (self._all_sent, CONCURRENT_CALLS):
            if self._urgent_calls <= most:
                event.set()
            else:
                event.clear()


class Events:
    """Queues Events and sends them in the background. One that fails or overflows is dropped."""

    def __init__(self, api: Api, priority_gate: PriorityGate) -> None:
        self._api, self._priority_gate = api, priority_gate
        self._backlog: asyncio.Queue[tuple[str, object]] = asyncio.Queue(_BACKLOG)

    def note(
        self, kind: str, about: Metadata, reason: str, message: str, api_version: str = ""
    ) -> None:
        """Record an Event of type Normal. The version is needed only for another project's kind."""
        self._add("Normal", kind, about, reason, message, api_version)

    def warn(
        self, kind: str, about: Metadata, reason: str, message: str, api_version: str = ""
    ) -> None:
        """Record an Event of type Warning."""
        self._add("Warning", kind, about, reason, message, api_version)

    async def send_forever(self) -> NoReturn:
        while True:
            namespace, event = await self._backlog.get()
            await self._priority_gate.wait_until_clear()
            try:
                await self._api.post(f"/api/v1/namespaces/{namespace}/events", event)
            except RequestFailed as error:
                log.debug("An Event was lost: %s", error)
            self._backlog.task_done()

    def discard(self) -> None:
        """Drop every Event that has not been sent."""
        while not self._backlog.empty():
            self._backlog.get_nowait()
            self._backlog.task_done()

    async def flush(self) -> None:
        """Wait until every queued Event has been sent or lost."""
        await self._backlog.join()

    def _add(
        self,
        level: str,
        kind: str,
        about: Metadata,
        reason: str,
        message: str,
        api_version: str = "",
    ) -> None:
        now = timestamp()
        event = {
            "metadata": {"generateName": f"{about.name[:200].rstrip('.-')}-"},
            "involvedObject": {
                "apiVersion": api_version or ("v1" if kind in ("Pod", "Node") else API_VERSION),
                "kind": kind,
                "namespace": about.namespace,
                "name": about.name,
                "uid": about.uid,
            },
            "type": level,
            "reason": reason,
            "message": message[:_LONGEST_MESSAGE],
            "source": {"component": "gpuyard"},
            "reportingComponent": "gpuyard",
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with suppress(asyncio.QueueFull):
            self._backlog.put_nowait((about.namespace or "default", event))
