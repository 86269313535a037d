"""What the controller and the activator tell each other.

The controller writes the routes to a GpuLedger, which no tenant can change. Each activator reads
them there, and reports its load over HTTP.
"""

from collections.abc import Callable
from typing import NoReturn

from msgspec import field

from gpuyard.kube.api.ledger import LEDGERS
from gpuyard.kube.api.objects import Fields, Object
from gpuyard.kube.client.rest import Api
from gpuyard.kube.client.watch import list_and_watch
from gpuyard.model.selectors import Selector

LEDGER = "gpuyard-activator"
POD_LABEL = "gpuyard.io/activator"
"""On an activator's pod. Its value is the NAME of `gpuyard run --activator NS/NAME`."""
REPORT_PORT, REPORT_PATH = 8421, "/report"
PORTS = range(10_000, 30_000)
"""The ports that routes get. They lie below those of outgoing connections."""


class HoldLimits(Fields):
    """How many requests of one Service are held, their bodies' bytes, and for how many seconds."""

    requests: int
    bytes: int
    seconds: float


class RoutePort(Fields):
    """One port of a Service: its name, its pods' port, and the activator's port for it."""

    name: str
    target: int | str
    listen: int = 0


class Route(Fields):
    """Where the requests of one Service may go."""

    namespace: str
    service: str
    pods: Selector
    """The pods that both the Service and the scaler's target select."""
    ports: list[RoutePort]
    limits: HoldLimits
    metrics_path: str

    @property
    def listens_on(self) -> list[int]:
        return [each.listen for each in self.ports]


class RouteTable(Fields):
    """The routes by their scaler's uid, and the port that was given out last."""

    routes: dict[str, Route] = {}
    last_port: int | None = None


class RouteLedger(Object):
    """The GpuLedger that stores the routes."""

    memory: RouteTable = field(default_factory=RouteTable)


class RouteLoad(Fields):
    """A route as one activator has it. `arrived` counts requests since its ports were opened."""

    ports: list[int]
    held: int
    forwarding: int
    arrived: int
    connections: int


class Report(Fields):
    """One activator's load. It names no namespace, since it is served without a token."""

    version: int
    is_stopping: bool
    routes: dict[str, RouteLoad]


async def watch_routes(
    api: Api,
    on_change: Callable[[RouteLedger | None], object],
    on_synced: Callable[[bool], object],
) -> NoReturn:
    """Report the ledger whenever it changes, or None once it is gone."""
    named = {"fieldSelector": f"metadata.name={LEDGER}"}
    await list_and_watch(api, LEDGERS, RouteLedger, lambda _, new: on_change(new), on_synced, named)
