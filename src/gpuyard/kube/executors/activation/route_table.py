"""Giving each Service ports of its own on the activator, and storing the routes."""

import logging
import random
from collections.abc import Iterator, Mapping
from itertools import count
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from gpuyard.kube.api.ledger import LEDGERS, ledger_manifest
from gpuyard.kube.api.routes import LEDGER, PORTS, Route, RouteLedger, RouteTable, watch_routes
from gpuyard.kube.client.rest import Api, RequestFailed
from gpuyard.limits import LARGEST_ROUTE_TABLE, MOST_ACTIVATOR_PORTS
from gpuyard.shares import Shared

log = logging.getLogger(__name__)

_KEY_BYTES = 40


def table_with(stored: RouteTable, wanted: Mapping[str, Route]) -> RouteTable:
    """Return the table of the wanted routes that fit. Those that are stored keep their ports.

    Ports are given out in turn, so that one that a node still sends requests to is not reused.
    """
    ports, size = Shared(MOST_ACTIVATOR_PORTS), Shared(LARGEST_ROUTE_TABLE)
    taken = {port for route in stored.routes.values() for port in route.listens_on}
    table = RouteTable({}, stored.last_port)

    def free_ports() -> Iterator[int]:
        last = stored.last_port or random.choice(PORTS)
        turns = (PORTS[(port - PORTS.start) % len(PORTS)] for port in count(last + 1))
        for table.last_port in (port for port in turns if port not in taken):
            yield table.last_port

    changed, unused = {}, free_ports()
    for uid, route in wanted.items():
        if (route := _with_ports_of(stored.routes.get(uid), route)) == stored.routes.get(uid):
            ports.add(route.namespace, len(route.ports))
            size.add(route.namespace, _size_of(route))
            table.routes[uid] = route
        else:
            changed[uid] = route
    for uid, route in sorted(changed.items(), key=lambda each: each[0] not in stored.routes):
        if not ports.take(route.namespace, len(route.ports)):
            continue
        if not size.take(route.namespace, _size_of(route)):
            ports.release(route.namespace, len(route.ports))
            continue
        given = [replace(each, listen=each.listen or next(unused)) for each in route.ports]
        table.routes[uid] = replace(route, ports=given)
    return table


def _with_ports_of(stored: Route | None, route: Route) -> Route:
    is_same = stored is not None and stored.service == route.service
    had = {each.name: each.listen for each in stored.ports} if stored and is_same else {}
    return replace(route, ports=[replace(it, listen=had.get(it.name, 0)) for it in route.ports])


def _size_of(route: Route) -> int:
    return _KEY_BYTES + len(msgspec.json.encode(route))


class StoredRoutes:
    """The routes as the API server has them."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._ledger: RouteLedger | None = None
        self.has_synced = self._has_complained = False

    @property
    def table(self) -> RouteTable:
        return self._ledger.memory if self._ledger else RouteTable()

    async def follow_forever(self) -> NoReturn:
        def note(ledger: RouteLedger | None) -> None:
            self._ledger = ledger

        def note_synced(is_synced: bool) -> None:
            self.has_synced = is_synced

        await watch_routes(self._api, note, note_synced)

    async def save(self, table: RouteTable) -> None:
        """Store a table that was made from the present one, unless that has changed since."""
        try:
            if self._ledger is None:
                await self._api.post(LEDGERS, ledger_manifest(LEDGER, table))
                return
            version = self._ledger.metadata.resource_version
            patch = [
                {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
                {"op": "add", "path": "/memory", "value": table},
            ]
            await self._api.patch(f"{LEDGERS}/{LEDGER}", patch, "json")
        except RequestFailed as error:
            if not (error.may_pass or error.is_conflict or self._has_complained):
                self._has_complained = True
                log.warning("Cannot store the activator's routes: %s", error)
