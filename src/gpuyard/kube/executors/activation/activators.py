"""Finding the activators, and following their reports."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import aiohttp
import msgspec
from msgspec import field
from yarl import URL

from gpuyard.kube.api.objects import Fields, Object
from gpuyard.kube.api.routes import POD_LABEL, REPORT_PATH, REPORT_PORT, Report, RouteLoad
from gpuyard.kube.client.rest import Api
from gpuyard.kube.client.watch import list_and_watch

log = logging.getLogger(__name__)

_TIMEOUT = 4.0
_BETWEEN_REPORTS, _AFTER_FAILURE = 0.05, 0.25
# One failure may be our own, as after a long plan.
_FAILURES_TO_DROP = 2


class ActivatorPods(NamedTuple):
    """The activators are the pods of this namespace whose POD_LABEL is this name."""

    namespace: str
    name: str


class ActivatorAddress(NamedTuple):
    """There is one activator, and it reports at this IP address and port."""

    host: str
    port: int


class _Address(Fields):
    ip: str


class _PodStatus(Fields):
    phase: str = ""
    pod_ips: list[_Address] = field(default=[], name="podIPs")


class _Pod(Object):
    status: _PodStatus = field(default_factory=_PodStatus)


@dataclass
class _Activator:
    addresses: list[str]
    port: int
    is_deleted: bool = False
    was_asked: bool = False
    report: Report | None = None


class Activators:
    """Knows which activators answer, and what each has of every route."""

    def __init__(
        self,
        api: Api,
        where: ActivatorPods | ActivatorAddress | None,
        on_request: Callable[[str], object],
    ) -> None:
        """`on_request` is given the uid of a route for which a request has come, or is held."""
        self._api, self._where, self._on_request = api, where, on_request
        self._known: dict[str, tuple[_Activator, asyncio.Task[NoReturn]]] = {}
        self._tasks, self._are_listed = asyncio.TaskGroup(), False
        self._has_synced = False
        self.arrivals = Counter[str]()
        """How many requests have come for each route since this process began to listen."""

    @property
    def has_synced(self) -> bool:
        """Return whether each activator that ran at our start has been asked."""
        were_asked = all(each.was_asked for each, _ in self._known.values())
        self._has_synced |= self._are_listed and were_asked
        return self._has_synced

    @property
    def addresses(self) -> set[str]:
        """Return the addresses of all activators, whether or not they answer."""
        return {address for each, _ in self._known.values() for address in each.addresses}

    def loads(self, uid: str) -> list[RouteLoad]:
        reports = (each.report for each, _ in self._known.values() if each.report)
        return [report.routes[uid] for report in reports if uid in report.routes]

    def serving(self, uid: str, ports: list[int]) -> tuple[list[str], list[str]]:
        """Return where a route's ports are open: the addresses for new callers, and the others.

        An activator that is stopping gets new callers only if there is no other.
        """
        staying: list[str] = []
        stopping: list[str] = []
        for each, _ in self._known.values():
            if each.report and (load := each.report.routes.get(uid)) and load.ports == ports:
                is_stopping = each.is_deleted or each.report.is_stopping
                (stopping if is_stopping else staying).extend(each.addresses)
        return (sorted(staying), sorted(stopping)) if staying else (sorted(stopping), [])

    async def follow_forever(self) -> None:
        timeout = aiohttp.ClientTimeout(_TIMEOUT)
        async with aiohttp.ClientSession(timeout=timeout) as self._session, self._tasks:
            if isinstance(where := self._where, ActivatorPods):
                path = f"/api/v1/namespaces/{where.namespace}/pods"
                chosen = {"labelSelector": f"{POD_LABEL}={where.name}"}
                await list_and_watch(self._api, path, _Pod, self._note, self._note_synced, chosen)
            elif where:
                self._add(where.host, _Activator([where.host], where.port))
            self._note_synced(True)

    def _note_synced(self, is_synced: bool) -> None:
        self._are_listed |= is_synced

    def _note(self, old: _Pod | None, new: _Pod | None) -> None:
        is_running = new is not None and new.status.phase == "Running"
        addresses = [each.ip for each in new.status.pod_ips] if new and is_running else []
        known = self._known.get(old.metadata.uid) if old else None
        if old and known and known[0].addresses != addresses:
            self._known.pop(old.metadata.uid)[1].cancel()  # Its address may become another pod's.
        if new and addresses:
            if new.metadata.uid not in self._known:
                self._add(new.metadata.uid, _Activator(addresses, REPORT_PORT))
            self._known[new.metadata.uid][0].is_deleted = bool(new.metadata.deletion_timestamp)

    def _add(self, key: str, activator: _Activator) -> None:
        self._known[key] = activator, self._tasks.create_task(self._ask_forever(activator))

    async def _ask_forever(self, activator: _Activator) -> NoReturn:
        host, failures = activator.addresses[0], 0
        url = URL.build(scheme="http", host=host, port=activator.port, path=REPORT_PATH)
        while True:
            seen = {"seen": activator.report.version} if activator.report else {}
            try:
                async with self._session.get(url, params=seen, allow_redirects=False) as response:
                    self._take(activator, msgspec.json.decode(await response.read(), type=Report))
                failures = 0
            except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
                if (failures := failures + 1) == _FAILURES_TO_DROP:
                    if activator.report and not activator.report.is_stopping:
                        log.warning("The activator at %s does not answer: %r", host, error)
                    activator.report, activator.was_asked = None, True
            await asyncio.sleep(_AFTER_FAILURE if failures else _BETWEEN_REPORTS)

    def _take(self, activator: _Activator, report: Report) -> None:
        before = (activator.report or report).routes
        activator.report, activator.was_asked = report, True
        for uid, load in report.routes.items():
            known = before[uid].arrived if uid in before else 0
            if more := load.arrived - (known if known <= load.arrived else 0):
                self.arrivals[uid] += more
            if more or load.held:
                self._on_request(uid)
