"""HTTP/1.1, and so server-sent events. A connection carries one request, and is then closed.

The caller's next connection then goes straight to a replica.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus

import aiohttp
from aiohttp import hdrs, web
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDictProxy
from yarl import URL

from gpuyard.activator.holding import RETRY_AFTER, Holder, Refused, Released
from gpuyard.activator.replicas import hand_over
from gpuyard.limits import KIB, LARGEST_HEADERS

_OF_ONE_HOP = {
    *("connection", "expect", "keep-alive", "proxy-connection"),
    *("te", "trailer", "transfer-encoding", "upgrade"),
}
_NOT_ADDED = hdrs.ACCEPT, hdrs.ACCEPT_ENCODING, hdrs.CONTENT_TYPE, hdrs.USER_AGENT
_READ_BUFFER = 16 * KIB
_BROKEN = aiohttp.ClientError, HttpProcessingError, OSError


def _is_our_fault(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], _BROKEN))


# aiohttp logs a traceback for each malformed request, with which a tenant could fill the log.
log = logging.getLogger(__name__)
log.addFilter(_is_our_fault)


class _OneRequest(web.RequestHandler):
    """aiohttp's server, kept to one request and to a bounded amount of all that is not its body.

    A Service's limits count headers only once they are whole, and trailers never.
    """

    def __init__(self, answer: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        self.closed = asyncio.Event()
        self._body: aiohttp.StreamReader | None = None
        self._body_size = self._since_body_grew = 0

        async def begin(request: web.BaseRequest) -> web.StreamResponse:
            self._body = request.content
            return await answer(request)

        super().__init__(
            web.Server(begin, handler_cancellation=True),
            loop=asyncio.get_running_loop(),
            max_line_size=LARGEST_HEADERS,
            max_field_size=LARGEST_HEADERS,
            auto_decompress=False,
            read_bufsize=_READ_BUFFER,
            access_log=None,  # type: ignore[arg-type]
            logger=log,
        )

    def data_received(self, data: bytes) -> None:
        if self._body and self._body.is_eof():
            return
        if self._body and self._body.total_bytes > self._body_size:
            self._body_size, self._since_body_grew = self._body.total_bytes, 0
        # Until the request is begun, the first of its body counts too, and fills two buffers.
        if self._since_body_grew > LARGEST_HEADERS + 2 * _READ_BUFFER:
            self.force_close()
            return
        self._since_body_grew += len(data)
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.closed.set()


class Http1Connection:
    """Serves one caller's connection."""

    def __init__(self, holder: Holder, port: int | str) -> None:
        self._holder, self._port = holder, port
        self._transport: asyncio.WriteTransport | None = None
        self.is_busy = False
        self.answered_at: float | None = None

    @property
    def has_unsent(self) -> bool:
        return bool(self._transport and self._transport.get_write_buffer_size())

    async def serve(self, connection: socket.socket) -> None:
        self._transport, protocol = await asyncio.get_running_loop().connect_accepted_socket(
            lambda: _OneRequest(self._answer), connection
        )
        try:
            await protocol.closed.wait()
        finally:
            self._transport.abort()

    def ask_to_leave(self) -> None:
        """Do nothing, since its only answer says `Connection: close`."""

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.rel_url.raw_path_qs
        if request.method == hdrs.METH_CONNECT or not path.startswith("/"):
            return _error(
                HTTPStatus.BAD_REQUEST, "The activator forwards only requests for a path."
            )
        size = len(path) + sum(len(name) + len(value) for name, value in request.raw_headers)
        self.is_busy = True
        try:
            if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            async with self._holder.hold(self._port, path, size, request.content.readany) as held:
                return await _forward(request, path, held)
        except Refused as refusal:
            return _error(HTTPStatus.SERVICE_UNAVAILABLE, str(refusal))
        except (*_BROKEN, ValueError):
            return _error(HTTPStatus.BAD_GATEWAY, "The replica gave no answer.")
        finally:
            self.is_busy, self.answered_at = False, time.monotonic()


class _OneConnection(aiohttp.BaseConnector):
    """Gives aiohttp the connection that we have made, so that no URL or `Host` can choose one."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(force_close=True)
        self._unused = [connection]

    async def _create_connection(self, *_: object, **__: object) -> ResponseHandler:
        if not self._unused:
            raise aiohttp.ClientConnectionError("a request is sent only once")
        made = await self._loop.create_connection(self._factory, sock=hand_over(self._unused.pop()))
        return made[1]


async def _forward(request: web.BaseRequest, path: str, held: Released) -> web.StreamResponse:
    async with (
        aiohttp.ClientSession(
            connector=_OneConnection(held.connection),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=_NOT_ADDED,
            auto_decompress=False,
            read_bufsize=_READ_BUFFER,
        ) as session,
        session.request(
            request.method,
            URL(f"http://replica{path}", encoded=True),
            headers=_end_to_end(request.headers),
            data=held.body if request.body_exists else None,
            allow_redirects=False,
        ) as answer,
    ):
        response = web.StreamResponse(
            status=answer.status, reason=answer.reason, headers=_end_to_end(answer.headers)
        )
        response.force_close()
        with suppress(*_BROKEN):
            await response.prepare(request)
            async for part in answer.content.iter_any():
                await response.write(part)
            await response.write_eof()
            return response
        if request.transport:  # An answer that was cut short must not look whole.
            request.transport.abort()
        return response


def _end_to_end(headers: CIMultiDictProxy[str]) -> list[tuple[str, str]]:
    listed = ",".join(headers.getall(hdrs.CONNECTION, ())).lower().split(",")
    dropped = _OF_ONE_HOP | {each.strip() for each in listed}
    return [(name, value) for name, value in headers.items() if name.lower() not in dropped]


def _error(status: HTTPStatus, message: str) -> web.Response:
    response = web.Response(status=status, text=f"{message}\n")
    if status is HTTPStatus.SERVICE_UNAVAILABLE:
        response.headers[hdrs.RETRY_AFTER] = str(RETRY_AFTER)
    response.force_close()
    return response
