"""The endpoints of the dashboard's views."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import hdrs, web
from msgspec import Meta, Struct

from gpuyard.web.loop import Loop
from gpuyard.web.response_cache import CachedResponse
from gpuyard.web.viewer import VIEWER
from gpuyard.web.views.attention import attention
from gpuyard.web.views.charts import Painter, Screen
from gpuyard.web.views.colours import Colours
from gpuyard.web.views.leader import Leader
from gpuyard.web.views.recorder import Recorder
from gpuyard.web.views.services import ServiceAsked, service_page
from gpuyard.web.views.shares import QueueAsked, Shares
from gpuyard.web.views.why import Cluster, Diagnoser, Subject
from gpuyard.web.views.workload import Named, WorkloadPages
from gpuyard.web.views.workloads import Search, Workloads

T = TypeVar("T")

Answer = Awaitable[dict[str, Any]]


class _Screen(Struct):
    width: Annotated[int, Meta(ge=240, le=2000)] = 800
    offset: Annotated[int, Meta(ge=-1440, le=1440)] = 0


class Views:
    """Answers the views' requests. `recorder` must be run, and be told of each decision."""

    def __init__(
        self, loop: Loop, leader: Leader | None = None, cluster: Cluster | None = None
    ) -> None:
        self._loop, self._painter, self._diagnoser = loop, Painter(), Diagnoser(cluster)
        self.recorder = recorder = Recorder(loop)
        self._workloads = Workloads(loop, leader, recorder)
        self._pages = WorkloadPages(loop, leader, recorder, self._workloads, self._painter)
        self._shares = Shares(loop, leader, recorder, self._painter)

    def routes(self) -> list[web.RouteDef]:
        needs = CachedResponse(partial(attention, self._loop), tells_time=True)
        answers = {
            "workloads": self._table,
            "workload": self._workload,
            "forecast": self._forecast,
            "queue": self._queue,
            "service": self._service,
        }
        return [
            web.get("/api/attention", needs.serve),
            web.get("/api/why", self._why),
            web.get("/api/colours", CachedResponse(Colours(self._loop).numbers).serve),
            *(web.get(f"/api/{name}", partial(self._serve, it)) for name, it in answers.items()),
        ]

    async def _serve(
        self, answer: Callable[[web.Request], Answer], request: web.Request
    ) -> web.Response:
        found = {"known": True, **await answer(request)} if self._loop.is_known else {}
        return _json({"known": False} | found)

    def _table(self, request: web.Request) -> Answer:
        return self._workloads.table(request[VIEWER], _asked(request, Search))

    def _workload(self, request: web.Request) -> Answer:
        return self._pages.page(request[VIEWER], _asked(request, Named), _screen(request))

    async def _forecast(self, _: web.Request) -> dict[str, Any]:
        await self._workloads.starts.renew(is_requested=True)
        return {"asOf": time.time(), "forecast": self._workloads.starts.state()}

    async def _why(self, request: web.Request) -> web.Response:
        scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else None
        found = await self._diagnoser.findings(request[VIEWER], bearer, _asked(request, Subject))
        return _json(found)

    def _queue(self, request: web.Request) -> Answer:
        return self._shares.page(request[VIEWER], _asked(request, QueueAsked), _screen(request))

    def _service(self, request: web.Request) -> Answer:
        asked = request[VIEWER], _asked(request, ServiceAsked), _screen(request)
        return service_page(self._loop, self.recorder, self._painter, *asked)


def _json(found: dict[str, Any]) -> web.Response:
    body = msgspec.json.encode(found | {"now": time.time()})
    return web.Response(body=body, content_type="application/json")


def _asked(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query), kind, strict=False)
    except msgspec.ValidationError as error:
        raise web.HTTPBadRequest(text=f"the query is not valid: {error}\n") from None


def _screen(request: web.Request) -> Screen:
    asked = _asked(request, _Screen)
    return Screen(asked.width, asked.offset)
