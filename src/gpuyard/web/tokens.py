"""Tokens: a caller sees only what Kubernetes would show the bearer of its token."""

import logging
import re
from collections.abc import Callable, Collection
from contextlib import suppress

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from gpuyard.kube.api.reviews import Reviewer, Right, Verdict
from gpuyard.kube.client.rest import RequestFailed
from gpuyard.web.security import PROBES, is_loopback, is_static, names_loopback
from gpuyard.web.viewer import SEES_ALL, VIEWER, Viewer

log = logging.getLogger(__name__)

_BEARER = re.compile(r"bearer +([!-~]+)", re.IGNORECASE | re.ASCII)
_CHALLENGE = {hdrs.WWW_AUTHENTICATE: "Bearer"}
_LOCALHOST = "127.0.0.1", "::1"


def needs_token(listens_on: str, choice: bool | None) -> bool:
    """Return the operator's choice or, with none, whether other hosts can reach the address."""
    is_exposed = not is_loopback(listens_on)
    if is_exposed and choice is False:
        log.warning("With --no-require-token, any caller can read every namespace's pod names")
    return is_exposed if choice is None else choice


class Gate:
    """Gives each request the viewer that its token earns, or refuses it.

    A token is always needed over TLS, and never through a port-forward. `relayed` returns the
    viewer of a request that a standby has already checked.
    """

    def __init__(
        self,
        reviewer: Reviewer,
        namespaces: Collection[str],
        needs_token: bool = True,
        relayed: Callable[[web.Request], Viewer | None] = lambda _: None,
    ) -> None:
        self._reviewer, self._namespaces = reviewer, namespaces
        self._needs_token, self._relayed = needs_token, relayed
        self._has_complained = False

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not (request.path in PROBES or is_static(request)):
            request[VIEWER] = self._relayed(request) or await self._viewer_of(request)
        return await handler(request)

    async def _viewer_of(self, request: web.Request) -> Viewer:
        bearer = _BEARER.fullmatch(request.headers.get(hdrs.AUTHORIZATION, ""))
        token = bearer[1] if bearer else None
        if not (request.secure or (self._needs_token and not _is_port_forward(request))):
            # This caller may see all. A header that is no tenant's token may be a proxy's own.
            with suppress(web.HTTPException, RequestFailed):
                if token and _admits_tenants(request):
                    return await self._review(request, token)
            return SEES_ALL
        try:
            viewer = await self._review(request, token)
        except RequestFailed as error:
            if not self._has_complained:
                log.warning("Tokens cannot be checked, so their bearers are refused: %s", error)
            self._has_complained = True
            raise web.HTTPServiceUnavailable(text="the token cannot be checked now\n") from None
        self._has_complained = False
        return viewer

    async def _review(self, request: web.Request, token: str | None) -> Viewer:
        right = Right.READ_METRICS if request.path == "/metrics" else Right.LIST_PODS
        admits_tenants, wanted = _admits_tenants(request), right.value
        if admits_tenants:
            wanted = "list the pods of some namespace"
        elif request.path.startswith("/api/"):
            wanted += ". Any other token is accepted only over TLS or loopback"
        text = f"this needs a Kubernetes bearer token that may {wanted}\n"
        verdict = await self._reviewer.verdict(token, right) if token else Verdict.UNKNOWN_TOKEN
        if verdict is Verdict.ALLOWED:
            return SEES_ALL
        if token is None or verdict is Verdict.UNKNOWN_TOKEN:
            raise web.HTTPUnauthorized(text=text, headers=_CHALLENGE)
        if admits_tenants:
            if not self._namespaces:
                raise web.HTTPServiceUnavailable(text="the namespaces have not been read yet\n")
            if listable := await self._reviewer.listable(token, self._namespaces):
                return Viewer(listable)
        raise web.HTTPForbidden(text=text)


def _admits_tenants(request: web.Request) -> bool:
    """Return whether a route can leave names out, and the token has not crossed a network bare."""
    is_private = request.secure or is_loopback(request.remote or "")
    return is_private and request.path.startswith("/api/")


def _is_port_forward(request: web.Request) -> bool:
    """Return whether both ends are localhost. A mesh's sidecar also calls from loopback."""
    own, *_ = request.get_extra_info("sockname") or [None]
    return own in _LOCALHOST and request.remote in _LOCALHOST and names_loopback(request)
