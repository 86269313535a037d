"""HTTP/2 without TLS, and so gRPC. Each stream is held by itself, and flows both ways."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from http import HTTPStatus

from h2.errors import ErrorCodes
from h2.exceptions import H2Error

from gpuyard.activator.holding import RETRY_AFTER, Holder, Refused, Released
from gpuyard.activator.http2_streams import Peer, Stream, StreamBroken
from gpuyard.activator.replicas import hand_over

PREFACE = b"PRI * HTTP/2.0"

_GRPC, _GRPC_UNAVAILABLE = b"application/grpc", b"14"
_BROKEN = StreamBroken, H2Error, OSError
# A caller may open more streams than are held, so that it is refused and does not queue them.
_STREAMS_TO_REFUSE = 100


class Http2Connection:
    """Serves one caller's connection."""

    def __init__(self, holder: Holder, port: int | str) -> None:
        self._holder, self._port = holder, port
        self._peer: Peer | None = None
        self._answers: set[asyncio.Task[None]] = set()
        self._transport: asyncio.WriteTransport | None = None
        self._was_asked_to_leave = False
        self.answered_at: float | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._answers)

    @property
    def has_unsent(self) -> bool:
        return bool(self._transport and self._transport.get_write_buffer_size())

    async def serve(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection)
        self._transport = writer.transport
        most = self._holder.route.limits.requests + _STREAMS_TO_REFUSE
        peer = self._peer = Peer(reader, writer, self._begin, most)
        try:
            await peer.read_until_closed()
        finally:
            peer.go_away(at_once=True)
            writer.transport.abort()

    def ask_to_leave(self) -> None:
        if self._peer and not self._was_asked_to_leave:
            self._was_asked_to_leave = True
            self._peer.go_away(at_once=False)

    def _begin(self, stream: Stream) -> None:
        def close(task: asyncio.Task[None]) -> None:
            self._answers.remove(task)
            self.answered_at = time.monotonic()
            is_whole = not task.cancelled() and task.exception() is None
            stream.close(ErrorCodes.NO_ERROR if is_whole else ErrorCodes.INTERNAL_ERROR)
            with suppress(asyncio.CancelledError, *_BROKEN):
                task.result()

        self._answers.add(task := asyncio.create_task(self._answer(stream)))
        task.add_done_callback(close)
        stream.on_break = task.cancel

    async def _answer(self, asked: Stream) -> None:
        path = dict(asked.headers).get(b":path", b"").decode("latin-1")
        size = sum(len(name) + len(value) for name, value in asked.headers)
        try:
            async with self._holder.hold(self._port, path, size, asked.read) as held:
                await _forward(asked, held)
        except Refused as refusal:
            _fail(asked, HTTPStatus.SERVICE_UNAVAILABLE, str(refusal))
        except _BROKEN:
            _fail(
                asked,
                HTTPStatus.BAD_GATEWAY,
                "The replica's answer did not come, or was cut short.",
            )


async def _forward(asked: Stream, held: Released) -> None:
    reader, writer = await asyncio.open_connection(sock=hand_over(held.connection))
    replica = Peer(reader, writer)
    answer = replica.open_stream()

    async def send_request() -> None:
        with suppress(*_BROKEN):  # A replica may answer without reading all of it.
            await _copy(asked, held.body, answer)

    tasks = [asyncio.create_task(each) for each in (send_request(), replica.read_until_closed())]
    try:
        await answer.read_headers()
        await _copy(answer, answer.parts(), asked)
    finally:
        for task in tasks:
            task.cancel()
        writer.transport.abort()


async def _copy(source: Stream, body: AsyncIterator[bytes], sink: Stream) -> None:
    sink.send_headers(source.headers, is_last=source.is_bodiless)
    if not source.is_bodiless:
        async for part in body:
            await sink.send(part)
        sink.end(source.trailers)


def _fail(asked: Stream, status: HTTPStatus, message: str) -> None:
    """Answer with an error. One that asks for a retry is of a request that no replica has seen."""
    is_refused = status is HTTPStatus.SERVICE_UNAVAILABLE
    retry = [(b"retry-after", b"%d" % RETRY_AFTER)] if is_refused else []
    if dict(asked.headers).get(b"content-type", b"").startswith(_GRPC):
        first = [] if asked.has_sent_headers else [(b":status", b"200"), (b"content-type", _GRPC)]
        outcome = (b"grpc-status", _GRPC_UNAVAILABLE), (b"grpc-message", message.encode())
        retry += [(b"grpc-retry-pushback-ms", b"%d" % (RETRY_AFTER * 1000))] if is_refused else []
        asked.end([*first, *outcome, *retry])
    elif asked.has_sent_headers:
        raise StreamBroken
    else:
        asked.end([(b":status", b"%d" % status), *retry])
