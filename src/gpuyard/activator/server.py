"""The activator as a whole: it follows the routes, and reports its load to the controller."""

import asyncio
import logging
import random

import msgspec
from aiohttp import web
from msgspec.structs import replace

from gpuyard.activator.holding import Capacity
from gpuyard.activator.listener import Listener
from gpuyard.activator.pods import ReadyPods
from gpuyard.kube.api.routes import REPORT_PATH, Report, Route, RouteLedger, RouteLoad, watch_routes
from gpuyard.kube.client.rest import Api
from gpuyard.kube.client.tasks import in_background, wait_at_most

log = logging.getLogger(__name__)

# A report that has no news is sent after this long.
_REPORT_EVERY = 1.0
_REOPEN_EVERY = 1.0
# For the controller to take it out of the EndpointSlices, and every node to follow.
_TIME_TO_LEAVE = 5.0


class Activator:
    """Listens on the ports of every route. It changes nothing in the cluster."""

    def __init__(self, api: Api, host: str, capacity: Capacity | None = None) -> None:
        self._api, self._host, self._capacity = api, host, capacity or Capacity()
        self._routes: dict[str, Route] = {}
        self._listeners: dict[str, Listener] = {}
        self._running: dict[asyncio.Task[None], Listener] = {}
        self._unopened: set[str] = set()
        self._tasks, self._news = asyncio.TaskGroup(), asyncio.Event()
        self._pods = ReadyPods(api, self._tasks)
        self._version = random.getrandbits(48)
        self._has_synced = self._is_stopping = False

    def application(self) -> web.Application:
        async def alive(_: web.Request) -> web.Response:
            return web.Response(text="ok\n")

        async def ready(request: web.Request) -> web.Response:
            if not self._has_synced:
                raise web.HTTPServiceUnavailable(text="The routes have not been read yet.\n")
            return await alive(request)

        application = web.Application()
        served = {"/healthz": alive, "/readyz": ready, REPORT_PATH: self._report}
        application.add_routes(web.get(path, handler) for path, handler in served.items())
        return application

    def loads(self) -> dict[str, RouteLoad]:
        return {uid: each.load for uid, each in self._listeners.items()}

    async def run(self, stop: asyncio.Event) -> None:
        """Run until `stop` is set, and then until every request has been answered."""
        async with in_background(self._tasks):
            self._tasks.create_task(watch_routes(self._api, self._note_routes, self._note_synced))
            while not stop.is_set():
                await wait_at_most(_REOPEN_EVERY, stop)
                if self._unopened:
                    self._open_routes()
            log.info("Stopping, once every request has been answered")
            self._is_stopping = True
            self._announce()
            await asyncio.sleep(_TIME_TO_LEAVE if self._listeners else 0)
            while any(each.holder.under_way for each in self._running.values()):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            for listener in self._listeners.values():
                listener.close()
            self._routes, self._listeners = {}, {}
            if self._running:  # The last answers may still be on their way out.
                await asyncio.wait(self._running, timeout=_TIME_TO_LEAVE)

    def _note_synced(self, is_synced: bool) -> None:
        self._has_synced |= is_synced

    def _note_routes(self, ledger: RouteLedger | None) -> None:
        self._routes = ledger.memory.routes if ledger else {}
        for uid, listener in list(self._listeners.items()):
            route, old = self._routes.get(uid), listener.holder.route
            if route and route == replace(
                old, limits=route.limits, metrics_path=route.metrics_path
            ):
                listener.holder.route = route
            else:
                self._listeners.pop(uid).close()
        self._open_routes()

    def _open_routes(self) -> None:
        self._unopened &= self._routes.keys()
        for uid in self._routes.keys() - self._listeners.keys():
            route = self._routes[uid]
            try:
                listener = Listener(self._pods, self._host, route, self._capacity, self._announce)
            except OSError as error:
                if uid not in self._unopened:
                    log.warning(
                        "Cannot listen for %s/%s: %s", route.namespace, route.service, error
                    )
                self._unopened.add(uid)
                continue
            self._unopened.discard(uid)
            task = self._tasks.create_task(listener.run_until_closed())
            task.add_done_callback(self._running.pop)
            self._listeners[uid] = self._running[task] = listener
        self._announce()

    def _announce(self) -> None:
        self._version += 1
        self._news.set()
        self._news = asyncio.Event()

    async def _report(self, request: web.Request) -> web.Response:
        """Answer at once, unless the caller has seen this version and there is no news."""
        if request.query.get("seen") == str(self._version):
            await wait_at_most(_REPORT_EVERY, self._news)
        report = Report(self._version, self._is_stopping, self.loads())
        return web.Response(body=msgspec.json.encode(report), content_type="application/json")
