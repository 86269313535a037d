"""The ready pods of one route, and connecting to them."""

import asyncio
import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from itertools import count

from gpuyard.activator.pods import ReadyPods
from gpuyard.kube.api.objects import PodObject
from gpuyard.kube.api.routes import Route
from gpuyard.kube.api.store import Store
from gpuyard.limits import KIB

SOCKET_BUFFER = 64 * KIB
"""A socket's receive buffer. It bounds what one read brings into memory."""
# All held requests are released at once, and some servers have a listen backlog of five.
_CONNECTS_AT_ONCE = 4
_CONNECT_TIMEOUT = 2.0
_RETRY_AFTER = 0.1


class Replicas:
    """Follows a route's pods by itself, so that it forwards while no controller runs."""

    def __init__(self, pods: ReadyPods) -> None:
        self._pods, self._ready = pods, Store[PodObject]()
        self._turns, self._changed = count(), asyncio.Event()
        # By port, since one on which nothing listens must not hold up the others.
        self._connects: dict[int | str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_CONNECTS_AT_ONCE)
        )

    @property
    def are_ready(self) -> bool:
        return bool(self._ready)

    @contextmanager
    def followed(self, route: Route) -> Iterator[None]:
        def note(old: PodObject | None, new: PodObject | None) -> None:
            self._ready.apply(old, new if new and route.pods.matches(new.metadata.labels) else None)
            self._changed.set()

        try:
            with self._pods.followed(route.namespace, note):
                yield
        finally:
            self._ready.clear()

    async def connect(self, port: int | str) -> socket.socket:
        """Return a connection to the next ready pod, however long it takes until one accepts."""
        async with self._connects[port]:
            while True:
                ends = [end for pod in self._ready.values() if (end := address_of(pod, port))]
                if not ends:
                    self._changed.clear()
                    await self._changed.wait()
                    continue
                try:
                    return await _connect(*ends[next(self._turns) % len(ends)])
                except OSError:  # Nothing was sent, so the request can go to another.
                    await asyncio.sleep(_RETRY_AFTER)


def address_of(pod: PodObject, port: int | str) -> tuple[str, int] | None:
    """Return the pod's address and the number of a Service's `targetPort`, if that is its own."""
    containers = *pod.spec.containers, *pod.spec.init_containers
    declared = (each for container in containers for each in container.ports)
    number = next((it.container_port for it in declared if port in (it.name, it.container_port)), 0)
    # On the node's network, a port that it does not declare is the node's.
    if not number and isinstance(port, int) and not pod.spec.host_network:
        number = port
    try:
        host = ip_address(pod.status.pod_ip)
    except ValueError:
        return None
    is_special = host.is_link_local or host.is_unspecified or host.is_multicast
    return (str(host), number) if number and not is_special else None


def hand_over(connection: socket.socket) -> socket.socket:
    """Return the connection for a transport to own. Closing the original then does nothing."""
    return socket.socket(fileno=connection.detach())


async def _connect(host: str, port: int) -> socket.socket:
    connection = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER)
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            await asyncio.get_running_loop().sock_connect(connection, (host, port))
    except BaseException:
        connection.close()
        raise
    return connection
