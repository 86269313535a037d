"""HTTP protection: a page runs only our code, and on loopback only loopback names are answered."""

from ipaddress import ip_address

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from yarl import URL

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
PROBES = "/healthz", "/readyz"


def guard(app: web.Application, listens_on: str) -> None:
    """Add the security headers, and on a loopback address the check of the Host header."""
    app.on_response_prepare.append(_add_headers)
    if is_loopback(listens_on):
        app.middlewares.append(_refuse_other_hosts)


def is_static(request: web.Request) -> bool:
    """Return whether a request is for one of the page's own files, which tell of no cluster."""
    return request.path == "/" or request.path.startswith("/page/")


def names_loopback(request: web.Request) -> bool:
    """Return whether the request's Host header is a loopback name or address.

    Any web site can point a name of its own at 127.0.0.1, and then read what answers there.
    """
    try:
        return is_loopback(URL(f"//{request.headers.get(hdrs.HOST, 'localhost')}").host or "")
    except ValueError:
        return False


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    if hdrs.AUTHORIZATION in request.headers:  # No cache may keep it for the next caller.
        response.headers[hdrs.CACHE_CONTROL] = "no-store"


@web.middleware
async def _refuse_other_hosts(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not (names_loopback(request) or request.path in PROBES or request.secure):
        text = "gpuyard listens on loopback, and answers only to localhost or a loopback address\n"
        raise web.HTTPForbidden(text=text)
    return await handler(request)


def is_loopback(host: str) -> bool:
    """Return whether a host is loopback. No name but `localhost` is, since DNS can change."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
