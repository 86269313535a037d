"""Cached responses, rendered in short turns, since the pages share a thread with the scheduler."""

import asyncio
import gzip
import hashlib
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from aiohttp import hdrs, web
from cachetools import LRUCache

from gpuyard.web.viewer import VIEWER, Viewer

_FRESH_FOR = 1.0
# However many people watch, a document takes about a twentieth of our time at most.
_REST = 20
_VIEWERS_KEPT = 64


class _Rendered(NamedTuple):
    plain: bytes
    packed: bytes
    tag: str
    stale_at: float
    made_at: float


class CachedResponse:
    """A JSON response that is rendered only when somebody asks, and once for all equal viewers.

    With `tells_time` it is an object, to which each answer adds the server's clock as `now`.
    """

    def __init__(
        self, make: Callable[[Viewer], Awaitable[object]], tells_time: bool = False
    ) -> None:
        self._make, self._tells_time = make, tells_time
        # One at a time, or the turns of many viewers would add up between two of the scheduler's.
        self._making = asyncio.Lock()
        self._kept = LRUCache[Viewer, _Rendered](_VIEWERS_KEPT)

    async def serve(self, request: web.Request) -> web.Response:
        kept = await self._fresh_for(request[VIEWER])
        if self._tells_time:
            body = b'{"now":%.3f,%b' % (time.time(), kept.plain[1:])
            response = web.Response(body=body, content_type="application/json")
            response.enable_compression()
            return response
        headers = {hdrs.ETAG: kept.tag, hdrs.VARY: hdrs.ACCEPT_ENCODING}
        headers[hdrs.AGE] = str(int(time.monotonic() - kept.made_at))
        if request.headers.get(hdrs.IF_NONE_MATCH) == kept.tag:
            return web.Response(status=HTTPStatus.NOT_MODIFIED, headers=headers)
        body = kept.plain
        if "gzip" in request.headers.get(hdrs.ACCEPT_ENCODING, ""):
            body, headers[hdrs.CONTENT_ENCODING] = kept.packed, "gzip"
        return web.Response(body=body, headers=headers, content_type="application/json")

    async def _fresh_for(self, viewer: Viewer) -> _Rendered:
        async with self._making:
            if (kept := self._kept.get(viewer)) is None or time.monotonic() >= kept.stale_at:
                kept = self._kept[viewer] = await self._render(viewer)
        return kept

    async def _render(self, viewer: Viewer) -> _Rendered:
        began = time.thread_time()
        plain = msgspec.json.encode(await self._make(viewer))
        longest = 2 if self._tells_time else 15  # Its age is on show.
        # That counts the scheduler's turns too, so a busy scheduler makes for a longer rest.
        rest = min(_REST * (time.thread_time() - began), longest * _FRESH_FOR)
        packed, tag = await asyncio.to_thread(_packed_and_tag, plain)
        now = time.monotonic()
        return _Rendered(plain, packed, tag, now + max(_FRESH_FOR, rest), now)


def _packed_and_tag(plain: bytes) -> tuple[bytes, str]:
    return gzip.compress(plain, 3), f'W/"{hashlib.sha256(plain).hexdigest()[:20]}"'
