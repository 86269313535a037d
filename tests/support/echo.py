"""A replica for the activator's tests: HTTP/1.1 on one port, and gRPC on another."""

import asyncio
import hashlib
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from aiohttp import web
from grpclib.client import Channel, StreamStreamMethod, UnaryUnaryMethod
from grpclib.const import Cardinality, Handler, Status
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import GRPCError
from grpclib.server import Server
from pure_protobuf.annotations import Field
from pure_protobuf.message import BaseMessage

from gpuyard.sandbox.manifests import container

HTTP, GRPC = 8000, 8001
CONTAINER = container() | {"image": "echo", "ports": [{"name": "grpc", "containerPort": GRPC}]}


@dataclass
class Text(BaseMessage):
    text: Annotated[str, Field(1)] = ""


class _Codec(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message, _):
        return bytes(message)

    def decode(self, data, kind):
        return kind.loads(data)


class Caller:
    """A gRPC client of the replica."""

    def __init__(self, host, port):
        self.channel = Channel(host, port, codec=_Codec())
        self.say = UnaryUnaryMethod(self.channel, "/test.Echo/Say", Text, Text)
        self.talk = StreamStreamMethod(self.channel, "/test.Echo/Talk", Text, Text)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()


class Echo:
    """A program for the sandbox's kubelet, which notes the requests that reach any of its pods."""

    def __init__(self):
        self.seen, self.next_event, self.abandoned = [], asyncio.Queue(), 0

    @asynccontextmanager
    async def __call__(self, pod, address, gpu_model):
        async def mirror(request):
            self.seen.append(request.raw_path)
            digest = hashlib.sha256(await request.read()).hexdigest()
            about = {"pod": pod.metadata.key, "path": request.raw_path, "digest": digest}
            return web.json_response(about | {"headers": dict(request.headers)})

        application = web.Application(client_max_size=2**26)
        application.add_routes(
            [web.get("/events", self._events), web.route("*", "/{_:.*}", mirror)]
        )
        runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, address, HTTP).start()
        await (server := Server([self], codec=_Codec())).start(address, GRPC)
        try:
            yield
        finally:
            server.close()
            await runner.cleanup()

    async def _events(self, request):
        """Send each event as the test gives it. None ends them, and an exception breaks off."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        try:
            while isinstance(event := await self.next_event.get(), str):
                await response.write(f"data: {event}\n\n".encode())
        except asyncio.CancelledError:
            self.abandoned += 1
            raise
        if event:
            request.transport.abort()
        return response

    def __mapping__(self):
        return {
            "/test.Echo/Say": Handler(self._say, Cardinality.UNARY_UNARY, Text, Text),
            "/test.Echo/Talk": Handler(self._talk, Cardinality.STREAM_STREAM, Text, Text),
        }

    async def _say(self, stream):
        if not (said := await stream.recv_message()).text:
            raise GRPCError(Status.INVALID_ARGUMENT, "Say something.")
        await stream.send_message(said)

    async def _talk(self, stream):
        try:
            async for said in stream:
                await stream.send_message(Text(said.text.upper()))
        except asyncio.CancelledError:
            self.abandoned += 1
            raise
        await stream.send_trailing_metadata(
            metadata={"caller": stream.metadata.get("name", "anon")}
        )
