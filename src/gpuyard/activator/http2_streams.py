"""One end of an HTTP/2 connection, as streams that can be awaited. The protocol is h2's."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes
from hyperframe.frame import Frame, GoAwayFrame

from gpuyard.activator.replicas import SOCKET_BUFFER

Headers = Sequence[tuple[bytes, bytes]]

_LARGEST = 2**31 - 1
_FIRST_WINDOW = 2**16 - 1


class StreamBroken(Exception):
    """The other end has reset the stream, or the connection is gone."""


class _Protocol(H2Connection):
    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[events.Event]]:
        """Go on after a graceful GOAWAY, at which h2 would end the streams that are under way."""
        return super()._receive_goaway_frame(frame) if frame.error_code else ([], [])


class Stream:
    """What has arrived on a stream and is yet to be read, and the means to send on it."""

    def __init__(self, peer: "Peer", number: int) -> None:
        self._peer, self.number = peer, number
        self.headers: Headers = ()
        self.trailers: Headers = ()
        self.has_ended = self.is_broken = self.is_bodiless = self.has_sent_headers = False
        self.on_break: Callable[[], object] = lambda: None
        self._unread, self._arrived, self.may_send = bytearray(), asyncio.Event(), asyncio.Event()

    def receive(self, event: events.Event) -> None:
        match event:
            case events.RequestReceived() | events.ResponseReceived():
                self.headers, self.is_bodiless = event.headers, event.stream_ended is not None
            case events.TrailersReceived():
                self.trailers = event.headers
            case events.DataReceived():
                self._unread += event.data
                self._peer.acknowledge(self.number, event.flow_controlled_length - len(event.data))
            case events.StreamEnded():
                self.has_ended = True
            case events.StreamReset():
                self.break_off()
        self._arrived.set()
        self.may_send.set()

    def break_off(self) -> None:
        self.is_broken = True
        self._arrived.set()
        self.may_send.set()
        self.on_break()

    async def read_headers(self) -> Headers:
        await self._until(lambda: bool(self.headers))
        return self.headers

    async def read(self) -> bytes:
        """Return the next part of the body, or nothing at its end. Only then may more be sent."""
        await self._until(lambda: bool(self._unread) or self.has_ended)
        part, self._unread = bytes(self._unread), bytearray()
        self._peer.acknowledge(self.number, len(part))
        return part

    async def parts(self) -> AsyncIterator[bytes]:
        while part := await self.read():
            yield part

    def send_headers(self, headers: Headers, is_last: bool) -> None:
        self._peer.protocol.send_headers(self.number, headers, end_stream=is_last)
        self.has_sent_headers = True
        self._peer.flush()

    async def send(self, part: bytes) -> None:
        protocol = self._peer.protocol
        while part:
            if self.is_broken:
                raise StreamBroken
            window = protocol.local_flow_control_window(self.number)
            if (size := min(window, protocol.max_outbound_frame_size)) > 0:
                protocol.send_data(self.number, part[:size])
                part = part[size:]
                await self._peer.drain()
            else:
                self.may_send.clear()
                await self.may_send.wait()

    def end(self, trailers: Headers = ()) -> None:
        if trailers:
            self._peer.protocol.send_headers(self.number, trailers, end_stream=True)
        else:
            self._peer.protocol.end_stream(self.number)
        self._peer.flush()

    def close(self, code: ErrorCodes) -> None:
        """Forget the stream, and reset it unless both ends are done with it."""
        del self._peer.streams[self.number]
        with suppress(H2Error):
            self._peer.protocol.reset_stream(self.number, code)
        self._peer.acknowledge(self.number, len(self._unread))

    async def _until(self, has_come: Callable[[], bool]) -> None:
        while not has_come():
            if self.is_broken:
                raise StreamBroken
            self._arrived.clear()
            await self._arrived.wait()


class Peer:
    """Our end of a connection: a client's, or with `on_request` a server's."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        on_request: Callable[[Stream], object] | None = None,
        most_streams: int = 1,
    ) -> None:
        self._reader, self._writer, self._on_request = reader, writer, on_request
        self.streams: dict[int, Stream] = {}
        self.protocol = _Protocol(H2Configuration(client_side=on_request is None))
        settings = self.protocol.local_settings
        settings[SettingCodes.MAX_CONCURRENT_STREAMS] = most_streams
        settings[SettingCodes.ENABLE_PUSH] = 0
        settings.acknowledge()  # So that they are in the first frame, and hold from the start.
        self.protocol.initiate_connection()
        # Each stream's own window bounds the memory, and a slow one must not block the others.
        self.protocol.increment_flow_control_window(_LARGEST - _FIRST_WINDOW)
        self.flush()

    def open_stream(self) -> Stream:
        number = self.protocol.get_next_available_stream_id()
        return self.streams.setdefault(number, Stream(self, number))

    async def read_until_closed(self) -> None:
        try:
            with suppress(H2Error, OSError):
                while data := await self._reader.read(SOCKET_BUFFER):
                    for event in self.protocol.receive_data(data):
                        self._dispatch(event)
                    await self.drain()
        finally:
            for stream in list(self.streams.values()):
                stream.break_off()

    def go_away(self, at_once: bool) -> None:
        """Tell the caller to use another connection. Unless `at_once`, its streams may go on."""
        last = self.protocol.highest_inbound_stream_id if at_once else _LARGEST
        self.flush()
        if not self._writer.is_closing():  # h2's own method would refuse every later frame.
            self._writer.write(GoAwayFrame(last_stream_id=last).serialize())

    def acknowledge(self, number: int, size: int) -> None:
        if size:
            self.protocol.acknowledge_received_data(size, number)
        self.flush()

    def flush(self) -> None:
        if (data := self.protocol.data_to_send()) and not self._writer.is_closing():
            self._writer.write(data)

    async def drain(self) -> None:
        self.flush()
        await self._writer.drain()

    def _dispatch(self, event: events.Event) -> None:
        number = getattr(event, "stream_id", 0)
        if isinstance(event, events.RequestReceived) and self._on_request:
            self.streams[number] = Stream(self, number)
            self._on_request(self.streams[number])
        if stream := self.streams.get(number):
            stream.receive(event)
        elif isinstance(event, events.DataReceived):
            self.acknowledge(number, event.flow_controlled_length)
        elif isinstance(event, events.ConnectionTerminated):
            raise ConnectionResetError
        elif not number and isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            for each in self.streams.values():
                each.may_send.set()
