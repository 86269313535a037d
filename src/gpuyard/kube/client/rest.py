"""Calls to the Kubernetes API server."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from http import HTTPStatus
from importlib.metadata import version
from typing import Literal, Self, TypeVar

import aiohttp
import msgspec
from aiohttp.abc import AbstractStreamWriter

from gpuyard.backoff import exponential_delay
from gpuyard.errors import GpuyardError, InputError
from gpuyard.kube.client.credentials import Credentials
from gpuyard.kube.client.nesting import decode_at_any_depth

log = logging.getLogger(__name__)

T = TypeVar("T")
Params = Mapping[str, str | int]
PatchKind = Literal["merge", "strategic", "json", "apply"]

CONCURRENT_CALLS = 32
# Watches take the idle connections in turn, and so use each within this time. It is below the
# minute after which some load balancers drop one.
_KEPT_OPEN_FOR = 45.0
TIME_TO_LAND = 5.0
"""How long a write that got no answer may still take effect. The leader election allows that."""

_JSON = "application/json"
_PATCH_TYPES: dict[PatchKind, str] = {
    "merge": "application/merge-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "json": "application/json-patch+json",
    "apply": "application/apply-patch+yaml",
}


class RequestFailed(GpuyardError):
    """A call to the API server did not succeed."""

    status: int | None = None
    """The HTTP status, or None unless the server refused the call."""

    @property
    def is_missing(self) -> bool:
        return self.status == HTTPStatus.NOT_FOUND

    @property
    def is_conflict(self) -> bool:
        return self.status == HTTPStatus.CONFLICT

    @property
    def is_forbidden(self) -> bool:
        return self.status == HTTPStatus.FORBIDDEN

    @property
    def may_pass(self) -> bool:
        """Return whether the same call could work later with nothing else changed."""
        if self.status is None or self.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return True
        return self.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.TOO_MANY_REQUESTS)

    @property
    def is_outage(self) -> bool:
        """Return whether the failure is transient and lies with the server, and not an object."""
        return self.may_pass and isinstance(self, Unreachable | ApiError)


class Unreachable(RequestFailed):
    """No usable answer came. A write may have been carried out all the same."""


class NotLeading(RequestFailed):
    """A write was not sent, since another process may be in charge by now."""


class ApiError(RequestFailed):
    """The server answered with a refusal. `retry_after` is in seconds."""

    def __init__(
        self, status: int, reason: str, message: str, retry_after: float | None = None
    ) -> None:
        super().__init__(f"{message} ({status} {reason})")
        self.status: int = status
        self.reason = reason
        self.message = message
        self.retry_after = retry_after


class Status(msgspec.Struct):
    """The body of a refusal."""

    message: str
    reason: str = ""
    code: int = 500


class Backoff:
    """Exponential backoff in seconds, with jitter so that callers do not retry in step."""

    def __init__(self, first: float = 0.1, longest: float = 10.0) -> None:
        self._first, self._longest = first, longest
        self._waits = 0

    async def wait(self, at_least: float | None = None) -> None:
        pause = exponential_delay(self._first, self._waits, self._longest)
        self._waits += 1
        await asyncio.sleep(max(pause * random.uniform(0.75, 1.0), at_least or 0.0))

    def reset(self) -> None:
        self._waits = 0


class Api:
    """A connection pool to one API server.

    A write is never retried, since only its caller knows whether that is safe. It raises NotLeading
    unless `may_write()` is true as it is sent.
    """

    def __init__(
        self,
        credentials: Credentials,
        timeout: float = 30.0,
        may_write: Callable[[], bool] = lambda: True,
        logs_outages: bool = True,
    ) -> None:
        self._may_write, self._logs_outages = may_write, logs_outages
        self.server = credentials.server
        self._credentials = credentials
        self._timeout = timeout
        # Calls queue here and not in the pool, where watches would hold their places for minutes.
        self._call_slots = asyncio.Semaphore(CONCURRENT_CALLS)
        self._in_outage = False
        self._recoveries = 0
        self.refreshers: set[Callable[[], Awaitable[None]]] = set()
        """A callback for each open watch, which `watch.refresh` calls."""
        self.lag_checks: dict[str, Callable[[float | None], Awaitable[None]]] = {}
        """For each path that is watched whole, a call that returns once the watch is current."""

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEPT_OPEN_FOR),
            headers={"Accept": f"{_JSON}, */*", "User-Agent": f"gpuyard/{version('gpuyard')}"},
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def open_connections(self) -> None:
        """Fill the pool, so that the first burst of calls waits for no TLS handshake."""

        async def open_one() -> None:
            with suppress(RequestFailed):
                await self.read("/version")

        await asyncio.gather(*(open_one() for _ in range(CONCURRENT_CALLS)))

    def check_may_write(self) -> None:
        """Raise NotLeading unless this process may write."""
        if not self._may_write():
            raise NotLeading("this process does not hold the lease")

    async def get(self, path: str, into: type[T], params: Params | None = None) -> T:
        try:
            body = await self._call("GET", path, params=params)
        except ApiError as error:
            if error.status != HTTPStatus.UNAUTHORIZED:
                raise
            body = await self._call("GET", path, params=params)  # Now with fresh credentials.
        try:
            return decode_at_any_depth(msgspec.json.Decoder(into).decode, body)
        except msgspec.DecodeError as error:
            raise RequestFailed(f"cannot read {self.server}{path}: {error}") from None

    async def read(self, path: str, params: Params | None = None) -> bytes:
        """Return a reply that is not JSON, such as a log."""
        return await self._call("GET", path, params=params)

    async def post(self, path: str, body: object, params: Params | None = None) -> bytes:
        return await self._call("POST", path, body, params)

    async def put(self, path: str, body: object) -> bytes:
        return await self._call("PUT", path, body)

    async def patch(
        self, path: str, body: object, kind: PatchKind = "merge", params: Params | None = None
    ) -> bytes:
        return await self._call("PATCH", path, body, params, _PATCH_TYPES[kind])

    async def delete(self, path: str, body: object = None) -> bytes:
        return await self._call("DELETE", path, body)

    @asynccontextmanager
    async def stream(
        self, path: str, params: Params, silence: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yield the lines of a streaming reply. It fails after `silence` seconds of no data."""
        with self._noticing_outages():
            async with asyncio.timeout(self._timeout):
                response = await self._send("GET", path, None, params, _JSON, silence)
        try:
            yield _lines(response)
        finally:
            response.close()

    async def _call(
        self,
        method: str,
        path: str,
        body: object = None,
        params: Params | None = None,
        content_type: str = _JSON,
    ) -> bytes:
        async with self._call_slots:
            with self._noticing_outages():
                async with asyncio.timeout(self._timeout):
                    response = await self._send(method, path, body, params, content_type)
                    return await response.read()

    async def _send(
        self,
        method: str,
        path: str,
        body: object,
        params: Params | None,
        content_type: str,
        silence: float | None = None,
    ) -> aiohttp.ClientResponse:
        identity = await self._credentials.identity()
        data = None
        if method != "GET":
            self.check_may_write()
            data = _FencedBody({} if body is None else body, self.check_may_write)
        response = await self._session.request(
            method,
            self.server + path,
            params=params,
            data=data,
            headers=[*identity.headers, ("Content-Type", content_type)],
            ssl=identity.tls,
            server_hostname=self._credentials.tls_server_name,
            proxy=self._credentials.proxy,
            timeout=aiohttp.ClientTimeout(sock_read=silence),
            allow_redirects=False,
            middlewares=(_send_once,) if method in ("PUT", "DELETE") else (),
        )
        if self._in_outage:
            self._in_outage = False
            self._recoveries += 1
            log.warning("The API server at %s answers again", self.server)
        if response.status == HTTPStatus.UNAUTHORIZED:
            self._credentials.reject(identity)
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise await _refusal(response)
        return response

    @contextmanager
    def _noticing_outages(self) -> Iterator[None]:
        """Raise connection errors as Unreachable, and log each outage once.

        A call that began during the last outage can fail after its end, and is not a new outage.
        """
        recoveries = self._recoveries
        try:
            yield
        except (aiohttp.ClientError, OSError, InputError) as error:
            if isinstance(error.__cause__, NotLeading):
                raise error.__cause__ from None
            cause = str(error) or f"no answer in {self._timeout:g} s"
            message = f"Cannot reach the API server at {self.server}: {cause}"
            if self._logs_outages and not self._in_outage and recoveries == self._recoveries:
                self._in_outage = True
                log.warning("%s", message)
            raise Unreachable(message) from error


class _FencedBody(aiohttp.BytesPayload):
    """A body that checks the right to write as it is sent, since a long plan may come first."""

    def __init__(self, body: object, check: Callable[[], None]) -> None:
        super().__init__(msgspec.json.encode(body))
        self._check = check

    async def write_with_length(
        self, writer: AbstractStreamWriter, content_length: int | None
    ) -> None:
        self._check()
        await super().write_with_length(writer, content_length)


async def _send_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Keep aiohttp from repeating a PUT or DELETE, by raising an error that it does not retry."""
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError(str(error)) from error


async def _refusal(response: aiohttp.ClientResponse) -> ApiError:
    body = await response.read()
    try:
        status = msgspec.json.decode(body, type=Status)
    except (msgspec.DecodeError, UnicodeDecodeError):  # A load balancer's page, for one.
        status = Status(" ".join(body.decode(errors="replace").split())[:200])
    pause = response.headers.get("Retry-After", "")
    return ApiError(
        response.status,
        status.reason or response.reason or "",
        status.message,
        retry_after=float(pause) if pause.isdecimal() else None,
    )


async def _lines(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yield the reply's lines. aiohttp's own reader has a limit that a large object exceeds."""
    unfinished = b""
    try:
        while chunk := await response.content.readany():
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            for line in filter(None, lines):
                yield line
    except (aiohttp.ClientError, OSError) as error:
        raise Unreachable(f"the stream from {response.url.path} broke: {error}") from error
