"""Answering GpuQueries, a namespace at a time, so that no tenant's flood holds up another's."""

import asyncio
import gzip
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import NoReturn

import msgspec

from gpuyard.errors import GpuyardError, InputError
from gpuyard.kube.api.events import PriorityGate
from gpuyard.kube.api.queries import CLUSTER_QUERIES, PATIENCE, QUERIES, QueryObject, QueryStatus
from gpuyard.kube.client.rest import Api, Backoff, RequestFailed
from gpuyard.kube.client.watch import list_and_watch
from gpuyard.limits import KIB, LARGEST_ANSWER

log = logging.getLogger(__name__)

Answer = Callable[[str | None, dict[str, str]], Awaitable[object]]
"""Given a namespace, or None for all, and a command's arguments. It may raise `GpuyardError`.

Whoever can read the namespace sees what it returns, so that names nothing of other namespaces.
"""

_WORKERS = 4
_KEPT_FOR = 3 * PATIENCE


def _line_of(query: QueryObject) -> str:
    """Return its namespace. Of cluster queries, a standby's pages must not hold up commands."""
    return query.metadata.namespace or f"/{query.spec.command}"


class Answerer:
    """Writes each query's answer into its status, and deletes the queries that callers leave."""

    def __init__(
        self, api: Api, priority_gate: PriorityGate, answers: Mapping[str, Answer]
    ) -> None:
        self._api, self._priority_gate, self._answers = api, priority_gate, answers
        self._unanswered: dict[str, dict[str, QueryObject]] = {}
        """By line and path. A line that is here is in `_turns`, or is being answered."""
        self._turns = asyncio.Queue[str]()
        self._first_seen: dict[str, float] = {}

    async def answer_forever(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for path in QUERIES, CLUSTER_QUERIES:
                given = self._api, path, QueryObject, self._changed, lambda _: None
                tasks.create_task(list_and_watch(*given, optional=True, if_allowed=True))
            for _ in range(_WORKERS):
                tasks.create_task(self._take_turns())
            tasks.create_task(self._sweep_forever())

    def _changed(self, old: QueryObject | None, new: QueryObject | None) -> None:
        if new and not old:
            self._first_seen[new.path] = time.monotonic()
            if new.status is None:
                if (namespace := _line_of(new)) not in self._unanswered:
                    self._turns.put_nowait(namespace)
                self._unanswered.setdefault(namespace, {})[new.path] = new
        elif old and not new:
            self._first_seen.pop(old.path, None)
            self._unanswered.get(_line_of(old), {}).pop(old.path, None)

    async def _take_turns(self) -> NoReturn:
        while True:
            waiting = self._unanswered[namespace := await self._turns.get()]
            if waiting:
                await self._priority_gate.wait_until_clear(1.0)
                began = time.thread_time()
                if waiting:  # The newest, whose caller is the likeliest to be waiting still.
                    await self._reply(waiting.popitem()[1])
                await asyncio.sleep(_WORKERS * min(time.thread_time() - began, 1.0))
            if waiting:
                self._turns.put_nowait(namespace)
            else:
                del self._unanswered[namespace]

    async def _reply(self, query: QueryObject) -> None:
        patch = {"metadata": {"uid": query.metadata.uid}, "status": await self._status_for(query)}
        backoff = Backoff()
        while query.path in self._first_seen:
            try:
                await self._api.patch(f"{query.path}/status", patch)
                return
            except RequestFailed as error:
                if not error.may_pass:
                    log.debug("The answer to %s was lost: %s", query.metadata.key, error)
                    return
                await backoff.wait()

    async def _status_for(self, query: QueryObject) -> QueryStatus:
        if (answer := self._answers.get(query.spec.command)) is None:
            return QueryStatus(error="the controller is too old for this command")
        try:
            found = await answer(query.metadata.namespace or None, query.spec.arguments)
            packed = await asyncio.to_thread(gzip.compress, msgspec.json.encode(found), 4)
        except (GpuyardError, msgspec.ValidationError) as error:
            is_bad_input = isinstance(error, InputError | msgspec.ValidationError)
            return QueryStatus(error=str(error), is_bad_input=is_bad_input)
        except Exception:  # One tenant's question must not stop the cluster.
            log.exception("The query %s cannot be answered", query.metadata.key)
            return QueryStatus(error="the controller has failed to answer. Its log says why")
        if len(packed) > LARGEST_ANSWER:
            error_text = f"the answer is over {LARGEST_ANSWER // KIB} KiB in gzip. Ask for less"
            return QueryStatus(error=error_text, is_bad_input=True)
        return QueryStatus(answer=packed)

    async def _sweep_forever(self) -> NoReturn:
        while True:
            await asyncio.sleep(_KEPT_FOR / 2)
            oldest_kept = time.monotonic() - _KEPT_FOR
            for path in [it for it, seen in self._first_seen.items() if seen < oldest_kept]:
                await self._priority_gate.wait_until_clear()
                with suppress(RequestFailed):
                    await self._api.delete(path)
                    self._first_seen.pop(path, None)  # A finalizer may keep it for ever.
