"""Holding one Service's requests within its limits, whatever their protocol."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuyard import limits
from gpuyard.activator.replicas import SOCKET_BUFFER, Replicas
from gpuyard.kube.api.routes import Route
from gpuyard.model.units import format_duration
from gpuyard.shares import Shared

RETRY_AFTER = 5
"""The seconds after which a refused caller should try again."""

Read = Callable[[], Awaitable[bytes]]
"""Returns the next part of a request's body, or nothing at its end."""


class Refused(Exception):
    """A request is not held, and no replica has seen it. The message is for its caller."""


@dataclass(frozen=True)
class Capacity:
    """What one activator has for all namespaces together."""

    requests: Shared = field(default_factory=lambda: Shared(limits.MOST_ACTIVATOR_REQUESTS))
    connections: Shared = field(default_factory=lambda: Shared(limits.MOST_ACTIVATOR_CONNECTIONS))
    bytes: Shared = field(default_factory=lambda: Shared(limits.MOST_HELD_BYTES))


class Released(NamedTuple):
    """A connection to a replica, and the whole body of the request that it is for."""

    connection: socket.socket
    body: AsyncIterator[bytes]


class _Body:
    """A request's body, of which what arrives while it is held is kept in memory."""

    def __init__(self, read: Read, charge: Callable[[int], None]) -> None:
        self._read, self._charge = read, charge
        self._stored, self._charged = bytearray(), 0

    def count(self, size: int) -> None:
        self._charge(size)
        self._charged += size

    def forget(self) -> None:
        self.count(-self._charged)

    async def store_until(self, is_over: Callable[[], bool]) -> None:
        """Read on while it is held, since only then is a caller seen to have hung up."""
        while not is_over() and (part := await self._read()):
            self.count(len(part))
            self._stored += part

    async def parts(self) -> AsyncIterator[bytes]:
        while self._stored:
            yield bytes(self._stored[:SOCKET_BUFFER])
            del self._stored[:SOCKET_BUFFER]
        self.forget()
        while part := await self._read():
            yield part


class Holder:
    """Admits a Service's requests, and keeps each until a replica accepts a connection for it."""

    def __init__(
        self, route: Route, replicas: Replicas, capacity: Capacity, on_wake: Callable[[], object]
    ) -> None:
        """`on_wake` is called when a request arrives and no other is under way."""
        self.route, self._replicas, self._capacity = route, replicas, capacity
        self._on_wake = on_wake
        self.held = self.under_way = self.arrived = self._bytes = 0
        self.is_closed = False

    @asynccontextmanager
    async def hold(
        self, port: int | str, path: str, size: int, read: Read
    ) -> AsyncIterator[Released]:
        """Wait for a replica's `port`, or raise Refused. `size` is the bytes of the headers."""
        self._admit(path)
        body = _Body(read, self._charge)
        try:
            body.count(size)
            with await self._wait(port, body) as connection:
                yield Released(connection, body.parts())
        finally:
            body.forget()
            self.under_way -= 1
            self._capacity.requests.release(self.route.namespace)

    def _charge(self, amount: int) -> None:
        """Count more bytes as held, or with a negative amount fewer."""
        if amount <= 0:
            self._capacity.bytes.add(self.route.namespace, amount)
        elif self._bytes + amount > self.route.limits.bytes:
            raise Refused("The requests that wait for a replica are too large.")
        elif not self._capacity.bytes.take(self.route.namespace, amount):
            raise Refused("The activator has no memory left for this namespace.")
        self._bytes += amount

    def _admit(self, path: str) -> None:
        route = self.route
        if self.is_closed:
            raise Refused("The activator no longer takes this Service's requests.")
        # Prometheus finds the activator among the Service's endpoints, and would keep it awake.
        if path.partition("?")[0] == route.metrics_path:
            raise Refused("This is the activator, which has none of a replica's metrics.")
        self.arrived += 1
        if not self.under_way:
            self._on_wake()
        if self.under_way >= route.limits.requests:
            raise Refused("Too many requests wait for a replica.")
        if not self._capacity.requests.take(route.namespace):
            raise Refused("The activator holds too many requests of this namespace.")
        self.under_way += 1

    async def _wait(self, port: int | str, body: _Body) -> socket.socket:
        patience = self.route.limits.seconds
        connect = asyncio.create_task(self._replicas.connect(port))
        store = asyncio.create_task(body.store_until(lambda: self._replicas.are_ready))
        self.held += 1
        try:
            async with asyncio.timeout(patience):
                await asyncio.wait([connect, store], return_when=asyncio.FIRST_COMPLETED)
                if store.done():
                    store.result()
                connection = await connect
                if store.cancel():  # It must have stopped before the body is read on.
                    await asyncio.wait([store])
                return connection
        except BaseException as error:
            store.cancel()
            if not connect.cancel() and not connect.cancelled():
                connect.result().close()
            if isinstance(error, TimeoutError):
                raise Refused(f"No replica was ready within {format_duration(patience)}.") from None
            raise
        finally:
            self.held -= 1
