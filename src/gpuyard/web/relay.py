"""A standby answers as the leader does, by asking it with a GpuClusterQuery.

The standby checks the caller's token itself, and passes on only which namespaces to show. So no
token travels, and the replicas need not reach each other.
"""

import asyncio
import io
import re
import socket
from collections.abc import Callable
from http import HTTPStatus
from http.client import parse_headers
from urllib.parse import unquote
from weakref import WeakKeyDictionary

import msgspec
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from gpuyard.errors import GpuyardError, InputError
from gpuyard.kube.api.queries import ask
from gpuyard.kube.client.rest import Api
from gpuyard.kube.client.side_thread import run_on
from gpuyard.web.viewer import VIEWER, Viewer

COMMAND = "page"

_PATH, _TAG = re.compile(r"/api/[!-~]*"), re.compile(r"[!-~]{0,100}")
_PATIENCE = 10.0
_KEPT_HEADERS = hdrs.CONTENT_TYPE, hdrs.ETAG, hdrs.AGE
_SAY_UNKNOWN = "/api/summary", "/api/map"
# It reads the API server with the caller's own token, which any replica can do.
_NOT_RELAYED = "/api/why"


class _Question(msgspec.Struct):
    path: str
    tag: str = ""
    namespaces: str | None = None
    """The viewer's, with spaces between them, or None for all."""


class _Reply(msgspec.Struct):
    status: int
    headers: dict[str, str]
    text: str


def _is_relayed(raw_path: str) -> bool:
    return bool(_PATH.fullmatch(raw_path)) and not unquote(raw_path).startswith(_NOT_RELAYED)


class Relay:
    """Both ends: the standby's middleware, and the leader's answer to its query."""

    def __init__(self, api: Api, another_leads: Callable[[], bool]) -> None:
        self._api, self._another_leads = api, another_leads
        self._viewers = WeakKeyDictionary[asyncio.BaseTransport, Viewer]()
        """The viewer of each connection that the leader has made to itself."""
        self._served: tuple[web.Server, asyncio.AbstractEventLoop] | None = None

    def attach(self, server: web.Server) -> None:
        """Answer queries through this server, which runs on the caller's event loop."""
        self._served = server, asyncio.get_running_loop()

    def viewer_of(self, request: web.Request) -> Viewer | None:
        """Return the viewer of a request that was relayed, or None for any other request."""
        return self._viewers.get(request.transport) if request.transport else None

    @web.middleware
    async def ask_leader(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        is_data = request.method == hdrs.METH_GET and _is_relayed(request.raw_path)
        if not (is_data and self._another_leads()):
            return await handler(request)
        try:
            reply = await self._ask(request)
        except (GpuyardError, TimeoutError) as error:
            if request.path in _SAY_UNKNOWN:
                return await handler(request)
            why = str(error) or "no answer came"
            raise web.HTTPServiceUnavailable(text=f"the leader cannot be asked: {why}\n") from None
        response = web.Response(
            status=reply.status, body=reply.text.encode(), headers=reply.headers
        )
        if reply.text:
            response.enable_compression()
        return response

    async def _ask(self, request: web.Request) -> _Reply:
        seen, tag = request[VIEWER].namespaces, request.headers.get(hdrs.IF_NONE_MATCH, "")
        async with asyncio.timeout(_PATIENCE):
            return await ask(
                self._api,
                None,
                COMMAND,
                _Reply,
                path=request.raw_path,
                tag=tag if _TAG.fullmatch(tag) else "",
                namespaces=None if seen is None else " ".join(sorted(seen)),
            )

    async def answer(self, namespace: str | None, arguments: dict[str, str]) -> object:
        """Answer a standby's query as if its caller had come here."""
        if namespace is not None:
            raise InputError("only a GpuClusterQuery may ask for a page")
        asked = msgspec.convert(arguments, _Question)
        if not (_is_relayed(asked.path) and _TAG.fullmatch(asked.tag)):
            raise InputError("that is not a path that the leader answers for others")
        if self._served is None:
            return _Reply(HTTPStatus.SERVICE_UNAVAILABLE, {}, "the leader is not serving\n")
        server, loop = self._served
        return await run_on(loop, self._get(server, asked))

    async def _get(self, server: web.Server, asked: _Question) -> _Reply:
        """Call the server over a pair of sockets, which no other process can connect to."""
        ours, theirs = socket.socketpair()
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(server, theirs)
        seen = None if asked.namespaces is None else frozenset(asked.namespaces.split())
        self._viewers[transport] = Viewer(seen)
        reader, writer = await asyncio.open_connection(sock=ours)
        try:
            writer.write(
                f"GET {asked.path} HTTP/1.0\r\nIf-None-Match: {asked.tag}\r\n\r\n".encode()
            )
            reply = io.BytesIO(await reader.read())
        finally:
            writer.close()
        status, headers = int(reply.readline().split()[1]), parse_headers(reply)
        kept = {str(it): headers[it] for it in _KEPT_HEADERS if it in headers}
        return _Reply(status, kept, reply.read().decode())
