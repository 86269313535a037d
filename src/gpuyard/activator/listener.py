"""One route's ports and connections. The port that a request came to decides where it goes."""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from gpuyard.activator.holding import Capacity, Holder
from gpuyard.activator.http1 import Http1Connection
from gpuyard.activator.http2 import PREFACE, Http2Connection
from gpuyard.activator.pods import ReadyPods
from gpuyard.activator.replicas import SOCKET_BUFFER, Replicas, hand_over
from gpuyard.kube.api.routes import Route, RouteLoad

_BACKLOG = 4096
# Past its limit of requests, a Service has this many more connections on which to be refused.
_CONNECTIONS_TO_REFUSE = 2000
_REVIEW_EVERY = 0.25
# Once replicas are ready, an idle connection is closed after the first of these, or after the
# second if its first request may be on its way. With no replica ready, it has the third.
_IDLE_IF_USED, _IDLE_IF_NEW, _IDLE_AT_ZERO = 1.0, 5.0, 60.0
# Some gRPC clients drop their calls at a GOAWAY, so a busy connection gets time to fall idle.
_BUSY_FOR = 30.0
_FOLLOWED_FOR = 30.0


@dataclass(eq=False)
class _Caller:
    served: Http1Connection | Http2Connection | None = None
    opened_at: float = field(default_factory=time.monotonic)


class Listener:
    """Accepts one Service's connections, and closes them once its replicas can take them."""

    def __init__(
        self,
        pods: ReadyPods,
        host: str,
        route: Route,
        capacity: Capacity,
        on_wake: Callable[[], object],
    ) -> None:
        """Open the route's ports, or raise OSError."""
        self._capacity, self._replicas = capacity, Replicas(pods)
        self.holder = Holder(route, self._replicas, capacity, on_wake)
        self._callers: dict[asyncio.Task[None], _Caller] = {}
        self._is_wanted = asyncio.Event()
        with ExitStack() as opened:
            self._sockets = [opened.enter_context(_listen(host, it)) for it in route.listens_on]
            opened.pop_all()
        for server, port in zip(self._sockets, route.ports, strict=True):
            asyncio.get_running_loop().add_reader(server, self._accept, server, port.target)

    @property
    def load(self) -> RouteLoad:
        holder = self.holder
        requests = holder.held, holder.under_way - holder.held, holder.arrived
        return RouteLoad(holder.route.listens_on, *requests, len(self._callers))

    def close(self) -> None:
        """Take no more requests. Those that it has are still held, and forwarded."""
        self.holder.is_closed = True
        self._is_wanted.set()
        while self._sockets:
            asyncio.get_running_loop().remove_reader(server := self._sockets.pop())
            server.close()

    async def run_until_closed(self) -> None:
        """Follow the pods only while there are callers, so that a warm service costs nothing."""
        while self._callers or not self.holder.is_closed:
            await self._is_wanted.wait()
            with self._replicas.followed(self.holder.route):
                await self._review_while_used()
            self._is_wanted.clear()

    async def _review_while_used(self) -> None:
        used_at = unready_at = time.monotonic()
        while self._callers or not (
            self.holder.is_closed or time.monotonic() - used_at > _FOLLOWED_FOR
        ):
            await asyncio.sleep(_REVIEW_EVERY)
            now = time.monotonic()
            used_at = now if self._callers else used_at
            unready_at = unready_at if self._replicas.are_ready or self.holder.is_closed else now
            for task, caller in self._callers.items():
                if _should_close(caller, now, unready_at):
                    task.cancel()

    def _accept(self, server: socket.socket, port: int | str) -> None:
        try:
            connection, _ = server.accept()
        except OSError:  # The caller has gone already.
            return
        route = self.holder.route
        is_full = len(self._callers) >= route.limits.requests + _CONNECTIONS_TO_REFUSE
        if is_full or not self._capacity.connections.take(route.namespace):
            connection.close()
            return

        def forget(task: asyncio.Task[None]) -> None:
            del self._callers[task]
            self._capacity.connections.release(route.namespace)
            connection.close()

        task = asyncio.create_task(self._serve(connection, port, caller := _Caller()))
        task.add_done_callback(forget)
        self._callers[task] = caller
        self._is_wanted.set()

    async def _serve(self, connection: socket.socket, port: int | str, caller: _Caller) -> None:
        with suppress(OSError):
            kind = Http2Connection if await _speaks_http2(connection) else Http1Connection
            caller.served = kind(self.holder, port)
            await caller.served.serve(hand_over(connection))


def _should_close(caller: _Caller, now: float, unready_at: float) -> bool:
    served = caller.served
    if served and served.is_busy:
        if now - max(caller.opened_at, unready_at) > _BUSY_FOR:
            served.ask_to_leave()
        return False
    if served and served.has_unsent:  # A slow caller is still reading its last answer.
        return now - (served.answered_at or caller.opened_at) > _IDLE_AT_ZERO
    idle_since = (served and served.answered_at) or caller.opened_at
    patience = _IDLE_IF_USED if served and served.answered_at else _IDLE_IF_NEW
    return now - max(idle_since, unready_at) > patience or now - idle_since > _IDLE_AT_ZERO


def _listen(host: str, port: int) -> socket.socket:
    is_dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
    server = socket.create_server(
        (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=is_dual
    )
    server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER)
    server.setblocking(False)
    return server


async def _speaks_http2(connection: socket.socket) -> bool:
    """Return whether the first bytes are HTTP/2's preface, and leave them to be read."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    connection.setblocking(False)
    while True:
        loop.add_reader(connection, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(connection)
        first = connection.recv(len(PREFACE), socket.MSG_PEEK)
        if first in (b"", PREFACE) or not PREFACE.startswith(first):
            return first == PREFACE
        readable.clear()
        await asyncio.sleep(_REVIEW_EVERY)
