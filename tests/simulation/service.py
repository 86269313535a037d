"""A service that sleeps at zero: its callers, its metrics, and a stand-in for the activator."""

import asyncio
import time
from contextlib import asynccontextmanager, nullcontext
from types import SimpleNamespace

import aiohttp
import msgspec

from gpuyard.kube.executors.activation import activators
from gpuyard.model.readings import MetricsSnapshot, Totals
from tests.simulation.api_server import is_deleted
from tests.simulation.controller_manager import is_ready
from tests.simulation.store import key_of

ACTIVATOR = activators.ActivatorAddress("127.66.0.1", 8421)


class Service:
    """Its callers send a request a second, or none. With no replica, the activator holds them."""

    has_prometheus = False

    def __init__(self, server):
        self._server, self.has_callers, self.held = server, False, 0
        self._arrived, self._served_at, self._down_until = 0, 0.0, 0.0
        self._version = 0
        activators.aiohttp = SimpleNamespace(**vars(aiohttp))
        activators.aiohttp.ClientSession = lambda **_: nullcontext(self)

    @property
    def routes(self):
        ledger = self._server["gpuledgers"].objects.get(("", "gpuyard-activator"))
        return ledger["memory"]["routes"] if ledger else {}

    @property
    def has_replica(self):
        own = (each for each in self._server["pods"] if key_of(each)[0] == "chat")
        return any(is_ready(each) and not is_deleted(each) for each in own)

    @property
    def leads_to_activator(self):
        """Return whether a new caller could reach the activator, on a port where it listens."""
        ports = [each["listen"] for route in self.routes.values() for each in route["ports"]]
        return any(
            endpoint["conditions"]["ready"] and endpoint["addresses"] == [ACTIVATOR.host]
            for each in self._server["endpointslices"]
            if [port["port"] for port in each["ports"]] == ports
            for endpoint in each["endpoints"]
        )

    def restart_activator(self, seconds):
        self._down_until, self.held, self._arrived = time.time() + seconds, 0, 0

    async def call_forever(self):
        while True:
            await asyncio.sleep(1)
            before = self.held, self._arrived
            if self.has_replica:
                self._served_at = time.time() if self.has_callers or self.held else self._served_at
                self.held = 0
            elif self.has_callers and self.leads_to_activator and time.time() > self._down_until:
                self.held, self._arrived = self.held + 1, self._arrived + 1
            self._version += before != (self.held, self._arrived)

    async def collect(self, config, replicas):
        """Answer the scaler's query, as its collector would."""
        await asyncio.sleep(0.01)
        rate = float(time.time() < self._served_at + 5)
        return MetricsSnapshot(at=time.time(), totals=Totals(request_rate=rate))

    @asynccontextmanager
    async def get(self, url, params, allow_redirects):
        """Answer a controller that asks the activator for its report."""
        if params.get("seen") == self._version:
            await asyncio.sleep(1)
        if time.time() < self._down_until:
            raise ConnectionRefusedError
        load = {"held": self.held, "forwarding": 0, "arrived": self._arrived}
        routes = {
            uid: load | {"connections": self.held, "ports": [it["listen"] for it in route["ports"]]}
            for uid, route in self.routes.items()
        }
        report = msgspec.json.encode(
            {"version": self._version, "isStopping": False, "routes": routes}
        )
        yield SimpleNamespace(read=lambda: asyncio.sleep(0, report))
