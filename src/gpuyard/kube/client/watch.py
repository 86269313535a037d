"""List and watch: keeping up with the objects of one kind, as client-go's reflector does."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Generic, NoReturn, Protocol, TypeVar

import msgspec
from msgspec import Raw, Struct

from gpuyard.kube.client.nesting import decode_at_any_depth
from gpuyard.kube.client.rest import (
    Api,
    ApiError,
    Backoff,
    Params,
    RequestFailed,
    Status,
    Unreachable,
)
from gpuyard.kube.client.tasks import wait_at_most

log = logging.getLogger(__name__)

PAGE_SIZE = 500
# The server is asked to end each watch after about this long. That bounds how long a connection
# that died without a word, behind a NAT or a load balancer, goes unnoticed.
WATCH_SECONDS = 10
# A watch that ends sooner than this counts as a failure, so that we back off from a server that
# drops them.
HEALTHY_SECONDS = 1.0
# The API server sends a bookmark 2 s before a watch times out, so this one gets it in about 1 s.
_CATCH_UP_SECONDS = 3
_OVERDUE_AFTER = 3.0
_LOOK_EVERY = 0.05

# Our version is of no use: compacted away, of a kind since removed, or ahead of a restored etcd.
_MUST_RELIST = HTTPStatus.GONE, HTTPStatus.NOT_FOUND, HTTPStatus.GATEWAY_TIMEOUT
_UNDECODABLE = msgspec.DecodeError, UnicodeDecodeError


class Identified(Protocol):
    """The metadata that a watch needs."""

    @property
    def uid(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def resource_version(self) -> str: ...


class Watchable(Protocol):
    """An object that can be watched."""

    @property
    def metadata(self) -> Identified: ...


T = TypeVar("T", bound=Watchable)


class _Metadata(Struct, rename="camel"):
    uid: str = ""
    name: str = ""
    namespace: str = ""
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class _AnyObject(Struct):
    metadata: _Metadata


class _Page(Struct):
    metadata: _Metadata
    items: list[Raw] | None = None


class _Event(Struct):
    type: str
    object: Raw


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_any = partial(decode_at_any_depth, msgspec.json.Decoder(_AnyObject).decode)


async def list_and_watch(
    api: Api,
    path: str,
    kind: type[T],
    on_change: Callable[[T | None, T | None], object],
    on_synced: Callable[[bool], object],
    params: Params | None = None,
    optional: bool = False,
    if_allowed: bool = False,
    on_overdue: Callable[[], object] | None = None,
) -> NoReturn:
    """Report every change to the objects at `path` as `on_change(old, new)`, until cancelled.

    `on_synced` is told whenever the reported state becomes complete, or stops being current. With
    `optional`, a kind that is not installed counts as empty until it is. With `if_allowed`, so does
    one that we have never been allowed to read.

    With `on_overdue`, a `refresh` does not wait for a kind that fails or is slow. It calls that
    instead, and the caller must then distrust what it was told until `on_synced(True)`.
    """
    empty = []
    if optional:
        empty.append(HTTPStatus.NOT_FOUND)
    if if_allowed:
        empty.append(HTTPStatus.FORBIDDEN)
    await _Reflector(api, path, kind, on_change, on_synced, on_overdue, params or {}, empty).run()


async def refresh(api: Api) -> None:
    """Wait until every watch through `api` has reported all that happened before this call.

    A watch can lag by any amount with no sign of it, so each is checked against a list, which the
    API server answers with the latest state. A watch that holds no objects may still be trying
    afterwards, and is then not synced.
    """
    await asyncio.gather(*[each() for each in api.refreshers])


class _Reflector(Generic[T]):
    def __init__(
        self,
        api: Api,
        path: str,
        kind: type[T],
        on_change: Callable[[T | None, T | None], object],
        on_synced: Callable[[bool], object],
        on_overdue: Callable[[], object] | None,
        params: Params,
        means_empty: list[HTTPStatus],
    ) -> None:
        self._api, self._path, self._params, self._means_empty = api, path, params, means_empty
        self._on_change, self._on_synced, self._on_overdue = on_change, on_synced, on_overdue
        self._decoder = msgspec.json.Decoder(kind)
        self._known: dict[str, T] = {}  # By uid, so a name used again is another object.
        self._unreadable: set[str] = set()
        self._version: str | None = None
        self._synced = False
        self._backoff = Backoff(first=0.02, longest=5.0)
        self._complaint: int | str | None = None
        self._task: asyncio.Task[NoReturn] | None = None
        self._is_fresh, self._has_tried = asyncio.Event(), asyncio.Event()
        """Both are cleared by a refresh. The second is also set by a failure."""

    async def run(self) -> NoReturn:
        self._api.refreshers.add(self._refresh)
        if not self._params:
            self._api.lag_checks[self._path] = self._until_current
        try:
            while True:
                self._task = asyncio.create_task(self._list_and_watch())
                await asyncio.wait([self._task])
                if not self._task.cancelled():  # It is cancelled to make it start over.
                    self._task.result()
        finally:
            self._api.refreshers.remove(self._refresh)
            self._is_fresh.set()  # Nobody should wait for it any more.
            if self._task:
                self._task.cancel()

    async def _refresh(self) -> None:
        assert self._task is not None
        self._task.cancel()  # Whatever is on its way may be old.
        self._is_fresh.clear()
        self._has_tried.clear()
        self._set_synced(False)
        await wait_at_most(_OVERDUE_AFTER, self._has_tried)
        if self._is_fresh.is_set():
            return
        if self._on_overdue:
            self._on_overdue()
        elif self._known:
            await self._is_fresh.wait()

    async def _until_current(self, silence: float | None) -> None:
        """Return once all that had happened before this call has been reported.

        A second watch, of a second at most, shows what the first has yet to deliver. With
        `silence`, it is taken to have shown all after that many seconds.
        """
        page = await self._api.get(self._path, _Page, {"limit": 1})
        present, latest = page.metadata.resource_version, self._version
        if not _is_at_least(latest, present):
            params = {**self._watch_params(1), "allowWatchBookmarks": "false"}
            async with self._api.stream(self._path, params, _OVERDUE_AFTER) as lines:
                with suppress(TimeoutError):
                    async with asyncio.timeout(silence):
                        async for line in lines:
                            if _is_at_least(latest := _version_in(line), present):
                                break
        while latest != self._version and not _is_at_least(self._version, latest):  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_EVERY)

    async def _list_and_watch(self) -> NoReturn:
        while True:
            try:
                if self._version and not self._is_fresh.is_set() and len(self._known) > PAGE_SIZE:
                    await self._catch_up()
                elif self._version is None or not self._is_fresh.is_set():
                    await self._relist()
                was_healthy = await self._watch()
            except RequestFailed as error:
                self._recover_from(error)
                await self._backoff.wait(error.retry_after if isinstance(error, ApiError) else None)
            else:
                if not was_healthy:
                    await self._backoff.wait()

    def _recover_from(self, error: RequestFailed) -> None:
        status = error.status
        if status in _MUST_RELIST:
            self._version = None
        if is_empty := status in self._means_empty:
            self._version = None
            self._replace_all({})
        self._set_synced(is_empty)
        if status != HTTPStatus.GONE:
            self._has_tried.set()
        is_routine = status == HTTPStatus.GONE or (is_empty and status == HTTPStatus.NOT_FOUND)
        if is_routine or isinstance(error, Unreachable):
            return  # `Api` has logged the outage.
        if self._complaint != (complaint := status or str(error)):
            self._complaint = complaint
            log.warning("Cannot follow %s, and will keep trying: %s", self._path, error)

    async def _catch_up(self) -> None:
        """List again, unless a watch reaches the cluster's present version first.

        In a busy cluster the watch is far quicker. In a quiet one it may never get there.
        """
        page = await self._api.get(self._path, _Page, {**self._params, "limit": 1})
        assert self._task is not None
        watching = asyncio.create_task(
            self._watch_until(page.metadata.resource_version, listing=self._task)
        )
        try:
            await self._relist()
        finally:
            watching.cancel()

    async def _watch_until(self, present: str, listing: asyncio.Task[NoReturn]) -> None:
        if not _is_at_least(present, self._version):
            return  # etcd was restored, or its versions cannot be compared.
        params = self._watch_params(_CATCH_UP_SECONDS)
        with suppress(RequestFailed):
            async with self._api.stream(self._path, params, 2 * _CATCH_UP_SECONDS) as lines:
                async for line in lines:
                    self._deliver(line)
                    # If it is being cancelled, a later refresh wants a later version.
                    if _is_at_least(self._version, present) and not listing.cancelling():
                        listing.cancel()
                        self._set_synced(True)
                        return

    async def _relist(self) -> None:
        listed: dict[str, T] = {}
        params = {**self._params, "limit": PAGE_SIZE}
        while True:
            page = await self._api.get(self._path, _Page, params)
            self._set_synced(False)
            for raw in page.items or ():
                metadata, item = self._read(raw)
                if item is not None:
                    listed[metadata.uid] = item
            if not page.metadata.next_page:
                break
            params["continue"] = page.metadata.next_page
        self._replace_all(listed)
        # An API server that has just started forbids everything, until it has read the roles.
        self._means_empty = [it for it in self._means_empty if it != HTTPStatus.FORBIDDEN]
        self._version = page.metadata.resource_version
        self._set_synced(True)

    def _replace_all(self, listed: dict[str, T]) -> None:
        # Deletions go first, so that what they held is free for whatever took their place.
        for uid in [uid for uid in self._known if uid not in listed]:
            self._forget(uid)
        for item in listed.values():
            self._store(item)

    def _watch_params(self, seconds: int) -> Params:
        return {
            **self._params,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version or "",
            "timeoutSeconds": seconds,
        }

    async def _watch(self) -> bool:
        """Follow one watch to its end, and return whether it lasted long enough to be healthy."""
        seconds = random.randint(WATCH_SECONDS, WATCH_SECONDS * 3 // 2)
        async with self._api.stream(self._path, self._watch_params(seconds), seconds + 5) as lines:
            opened = time.monotonic()
            self._set_synced(True)
            try:
                async for line in lines:
                    self._deliver(line)
            except Unreachable as error:
                log.debug("Resuming: %s", error)
            finally:
                if was_healthy := time.monotonic() - opened >= HEALTHY_SECONDS:
                    self._backoff.reset()
                    self._complaint = None
        return was_healthy

    def _deliver(self, line: bytes) -> None:
        try:
            event = decode_at_any_depth(_decode_event, line)
        except _UNDECODABLE as error:
            self._version = None  # There is no telling what was missed.
            raise RequestFailed(f"the server sent something other than an event: {error}") from None

        metadata: Identified
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=Status)
            raise ApiError(status.code, status.reason, status.message)
        if event.type in ("ADDED", "MODIFIED"):
            metadata, item = self._read(event.object)
            if item is not None:
                self._store(item)
        else:  # A deletion, or a bookmark, which carries only a version.
            metadata = _decode_any(event.object).metadata
            if event.type == "DELETED":
                self._forget(metadata.uid)
        self._version = metadata.resource_version

    def _read(self, raw: Raw) -> tuple[Identified, T | None]:
        """Decode an object.

        One that cannot be decoded still exists, so its last good state is kept.
        """
        try:
            item = decode_at_any_depth(self._decoder.decode, raw)
        except _UNDECODABLE as error:
            metadata = _decode_any(raw).metadata
            if metadata.uid not in self._unreadable:
                self._unreadable.add(metadata.uid)
                name = f"{metadata.namespace}/{metadata.name}".lstrip("/")
                log.warning("Skipping %s of %s, which cannot be read: %s", name, self._path, error)
            return metadata, self._known.get(metadata.uid)
        self._unreadable.discard(item.metadata.uid)
        return item.metadata, item

    def _store(self, new: T) -> None:
        old = self._known.get(new.metadata.uid)
        if old is None or old.metadata.resource_version != new.metadata.resource_version:
            self._known[new.metadata.uid] = new
            self._on_change(old, new)

    def _forget(self, uid: str) -> None:
        self._unreadable.discard(uid)
        if (old := self._known.pop(uid, None)) is not None:
            self._on_change(old, None)

    def _set_synced(self, synced: bool) -> None:
        if synced:
            self._is_fresh.set()
            self._has_tried.set()
        if synced != self._synced:
            self._synced = synced
            self._on_synced(synced)


def _version_in(line: bytes) -> str:
    """Return the resource version of a watch's event. An error has none, and is raised."""
    with suppress(*_UNDECODABLE):
        event = decode_at_any_depth(_decode_event, line)
        if version := _decode_any(event.object).metadata.resource_version:
            return version
    raise RequestFailed("the watch has failed")


def _is_at_least(version: str | None, other: str | None) -> bool:
    """Return whether both resource versions are numbers, and the first is no older."""
    if version and other and version.isdecimal() and other.isdecimal():
        return int(version) >= int(other)
    return False
