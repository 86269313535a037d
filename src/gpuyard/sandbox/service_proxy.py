"""kube-proxy's part: a Service's address leads to its endpoints, one connection each in turn.

The endpoints are those of all its EndpointSlices, and its ready pods. Kubernetes cannot list these
itself, since an endpoint of the type IPv4 may not be a loopback address.
"""

import asyncio
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count

from gpuyard.kube.api.objects import PodObject
from gpuyard.kube.api.services import (
    DISCOVERY,
    SERVICE_NAME,
    ServiceObject,
    ServicePort,
    SliceObject,
)
from gpuyard.kube.api.store import Store
from gpuyard.kube.client.rest import Api
from gpuyard.kube.client.watch import list_and_watch

log = logging.getLogger(__name__)

_BACKLOG = 4096
_LOOPBACK = re.compile(r"127(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}", re.ASCII)


class ServiceProxy:
    """Listens on each Service's loopback address, and forwards to its endpoints in turn."""

    def __init__(self, api: Api, ready_pods: Callable[[], Iterable[PodObject]]) -> None:
        self._api, self._ready_pods = api, ready_pods
        self._listeners: dict[str, asyncio.Task[None]] = {}
        self._slices = Store[SliceObject]()
        self._tasks, self._turns = asyncio.TaskGroup(), count()

    async def run(self) -> None:
        async with self._tasks:
            path = f"{DISCOVERY}/endpointslices"
            self._tasks.create_task(
                list_and_watch(self._api, path, SliceObject, self._slices.apply, lambda _: None)
            )
            await list_and_watch(
                self._api, "/api/v1/services", ServiceObject, self._changed, lambda _: None
            )

    def _changed(self, old: ServiceObject | None, new: ServiceObject | None) -> None:
        if old and (listener := self._listeners.pop(old.metadata.uid, None)):
            listener.cancel()
        if new and new.spec.selector and new.spec.cluster_ip.startswith("127."):
            self._listeners[new.metadata.uid] = self._tasks.create_task(self._listen(new))

    async def _listen(self, service: ServiceObject) -> None:
        servers, host = [], service.spec.cluster_ip
        try:
            for port in (each for each in service.spec.ports if each.protocol == "TCP"):
                forward = partial(self._forward, service, port)
                servers.append(
                    await asyncio.start_server(forward, host, port.port, backlog=_BACKLOG)
                )
            await asyncio.Future()
        except OSError as error:
            log.warning("Service %s cannot be reached: %s", service.metadata.key, error)
        finally:
            for server in servers:
                server.close()

    async def _forward(
        self,
        service: ServiceObject,
        port: ServicePort,
        asked: asyncio.StreamReader,
        answer: asyncio.StreamWriter,
    ) -> None:
        ends = [*self._pods_of(service, port), *self._listed_for(service, port)]
        with suppress(OSError):
            if ends:
                answered, ask = await asyncio.open_connection(*ends[next(self._turns) % len(ends)])
                await asyncio.gather(_pipe(asked, ask), _pipe(answered, answer))
        answer.close()

    def _pods_of(self, service: ServiceObject, port: ServicePort) -> Iterator[tuple[str, int]]:
        for pod in self._ready_pods():
            is_own = pod.metadata.namespace == service.metadata.namespace
            is_own = is_own and service.spec.selector.items() <= pod.metadata.labels.items()
            if is_own and (number := _number(pod, port)):
                yield pod.status.pod_ip, number

    def _listed_for(self, service: ServiceObject, port: ServicePort) -> Iterator[tuple[str, int]]:
        """Yield the ready endpoints of its slices. Nothing may lead off this machine."""
        for each in self._slices.values():
            about = each.metadata
            is_own = f"{about.namespace}/{about.labels.get(SERVICE_NAME)}" == service.metadata.key
            number = next((it.port for it in each.ports or () if it.name == port.name), None)
            if is_own and number:
                yield from ((it, number) for it in each.ready_addresses if _LOOPBACK.fullmatch(it))


def _number(pod: PodObject, port: ServicePort) -> int | None:
    if isinstance(port.target, int):
        return port.target
    ports = (each for container in pod.spec.containers for each in container.ports)
    return next((each.container_port for each in ports if each.name == port.target), None)


async def _pipe(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await source.read(2**16):
            sink.write(data)
            await sink.drain()
    sink.close()
