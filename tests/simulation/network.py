"""The way from a process to the in-memory API server, on which calls take time and can go wrong."""

import asyncio
import math
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import msgspec

from gpuyard.kube.client.rest import Api, ApiError, Unreachable
from gpuyard.kube.client.tasks import wait_at_most

_EXPIRED = b'{"type":"ERROR","object":{"code":410,"reason":"Expired","message":"too old"}}'


@dataclass
class Call:
    """One request. `reply` is set to bytes or to an error, unless the reply never comes."""

    link: "Link"
    method: str
    path: str
    params: dict
    body: object
    content_type: str
    reply: asyncio.Future

    def end(self, outcome):
        if not self.reply.done():
            self.reply.set_result(outcome)


class Network:
    """Carries calls to the server. A subclass may interfere with them in `arrive`."""

    def __init__(self, server, chance):
        self.server, self.chance, self.loop = server, chance, asyncio.get_running_loop()

    def latency(self):
        return 0.001 + self.chance.expovariate(300)

    def send(self, call):
        self.loop.call_later(self.latency(), self.arrive, call)

    def arrive(self, call):
        self.loop.call_later(self.latency(), call.end, self.carry_out(call))

    def carry_out(self, call):
        """Have the server act on a call now, and return its reply or its refusal."""
        try:
            if "watch" in call.params:
                return self.server.open_watch(call.path, call.params)
            parts = call.method, call.path, call.params, call.body, call.content_type
            return msgspec.json.encode(self.server.answer(*parts))
        except ApiError as error:
            return error.with_traceback(None)


class Link:
    """One process's connections."""

    def __init__(self, network, name):
        self.network, self.name = network, name
        self._lags, self._watches = {}, {}
        self.pods_seen = []
        """Each version up to which it has been told of all pods, with the time of that."""

    def lag(self, plurals, seconds, delay=math.inf):
        """For so many seconds, deliver the events of these kinds late, with no sign of it."""
        now = time.time()
        for plural in plurals:
            self._lags[plural] = [it for it in self._lags.get(plural, ()) if it[1] > now]
            self._lags[plural].append((now, now + seconds, delay))

    def _due_at(self, watch):
        """Return when a watch may deliver its next event."""
        if not watch.pending:
            return math.inf
        at, lags = watch.pending[0][0].at, self._lags.get(watch.kind.plural, ())
        return max([0, *(min(until, at + delay) for since, until, delay in lags if at >= since)])

    def break_watches(self):
        for watch in self._watches:
            watch.close()
            watch.wake()
        self._watches = {}

    async def call(self, method, path, params, body, content_type):
        body = None if method == "GET" else msgspec.json.decode(msgspec.json.encode(body or {}))
        reply = asyncio.get_running_loop().create_future()
        self.network.send(Call(self, method, path, dict(params or {}), body, content_type, reply))
        if isinstance(outcome := await reply, Exception):
            raise outcome
        if path == "/api/v1/pods" and list(params or ()) == ["limit"] and params["limit"] > 1:
            version = msgspec.json.decode(outcome)["metadata"]["resourceVersion"]
            self.pods_seen.append((int(version), time.time()))
        return outcome

    async def lines(self, watch, path, params):
        """Yield a watch's events until its time is up, and then a bookmark if none is held back."""
        if watch.has_expired:
            yield _EXPIRED
            return
        ends, woken = time.time() + params["timeoutSeconds"], asyncio.Event()
        self._watches[watch], watch.wake = None, woken.set
        while watch in self._watches:
            if (due_at := self._due_at(watch)) <= time.time():
                change, line = watch.pending.popleft()
                if path == "/api/v1/pods":
                    self.pods_seen.append((change.version, time.time()))
                yield line
            elif time.time() >= ends:
                if params.get("allowWatchBookmarks") == "true" and not watch.pending:
                    about = {"resourceVersion": str(self.network.server.version)}
                    yield msgspec.json.encode({"type": "BOOKMARK", "object": {"metadata": about}})
                return
            else:
                woken.clear()
                await wait_at_most(min(ends, due_at) - time.time(), woken)
                if watch.pending:
                    await asyncio.sleep(self.network.latency())
        raise Unreachable("the stream broke")

    def close(self, watch):
        watch.close()
        self._watches.pop(watch, None)


class _OrderedSet(dict):
    """A set of bound methods would go by their addresses."""

    def add(self, item):
        self[item] = None

    remove = dict.pop


class MemoryApi(Api):
    """gpuyard's client, with a link in place of HTTP."""

    def __init__(self, link, timeout=30.0, may_write=lambda: True):
        super().__init__(SimpleNamespace(server="memory"), timeout, may_write)
        self._link, self.refreshers = link, _OrderedSet()

    async def _call(self, method, path, body=None, params=None, content_type="application/json"):
        if method != "GET":
            self.check_may_write()
        try:
            async with asyncio.timeout(self._timeout):
                return await self._link.call(method, path, params, body, content_type)
        except TimeoutError:
            raise Unreachable(f"no answer in {self._timeout:g} s") from None

    @asynccontextmanager
    async def stream(self, path, params, silence):
        watch = await self._call("GET", path, params=params)
        try:
            yield self._link.lines(watch, path, params)
        finally:
            self._link.close(watch)
