"""`--require-token`, before a fake of the API server's reviews."""

import asyncio
import json

import pytest

from gpuyard.http_server import listening
from gpuyard.kube.api import reviews
from gpuyard.kube.api.reviews import Reviewer, Right
from gpuyard.kube.client.rest import Unreachable
from gpuyard.sandbox.processes import free_ports
from gpuyard.web import tokens
from gpuyard.web.server import application
from gpuyard.web.tokens import Gate, needs_token
from tests.support.made_up import StillLoop
from tests.support.pages import fetch

OWN, OTHER = "127.0.0.2", "127.0.0.3"


class Reviews:
    """A token is its bearer's name, who may list that namespace. An `admin` may do anything."""

    def __init__(self):
        self.tokens, self.is_down = [], False
        self.answering = asyncio.Event()
        self.answering.set()

    async def post(self, _path, body):
        if self.is_down:
            raise Unreachable("it is down")
        if token := body["spec"].get("token"):
            self.tokens.append(token)
            await self.answering.wait()
            return json.dumps({"status": {"authenticated": True, "user": {"username": token}}})
        user, about = body["spec"]["user"], body["spec"].get("resourceAttributes", {})
        is_allowed = user.startswith("admin") or about.get("namespace") == user
        return json.dumps({"status": {"allowed": is_allowed}})


@pytest.fixture
def api():
    return Reviews()


@pytest.fixture
def limits():
    return {}


@pytest.fixture
async def status(api, limits, monkeypatch):
    for name, limit in limits.items():
        monkeypatch.setattr(reviews, name, limit)
    loop, (port,) = StillLoop(), free_ports(1)

    def guarded(host):
        app = application(loop, loop.metrics, "")
        app.middlewares.append(Gate(reviewer, ["lab", "vision"]).admit)
        return listening(app, "", host, port)

    async def status(path="/api/map", token=None, host=OWN, source=OTHER, **headers):
        return (await fetch(f"http://{host}:{port}{path}", token, source, **headers))[0]

    reviewer = Reviewer(api)
    async with guarded(OWN), guarded("127.0.0.1"):
        yield status


@pytest.mark.parametrize("host", ["", "0.0.0.0", "::", "192.0.2.1", "gpuyard.example", "0"])
def test_a_token_is_needed_off_loopback_unless_that_is_turned_off(host, caplog):
    assert needs_token(host, None) and needs_token(host, True) and not caplog.text
    assert not needs_token(host, False) and "any caller can read" in caplog.text


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_on_loopback_a_token_is_needed_only_if_asked_for(host):
    assert needs_token(host, True) and not (needs_token(host, None) or needs_token(host, False))


async def test_only_the_probes_and_the_empty_page_need_no_token(status, api):
    for path in "/healthz", "/readyz", "/", "/page/main.js":
        assert await status(path) == 200
    for path in "/api/summary", "/metrics", "/shadow", "/api/nodes/n", "/healthz/", "/absent":
        assert await status(path) == 401
    for header in "Bearer", "Basic YTpi", "Bearer a b", "Bearer é":
        assert await status(Authorization=header) == 401
    assert api.tokens == []
    assert (await status(token="tenant"), await status(token="admin")) == (403, 200)


async def test_a_tenants_token_opens_only_the_data_and_only_over_tls_or_loopback(
    status, api, monkeypatch
):
    assert [await status(token="lab") for _ in range(3)] == [200] * 3
    assert api.tokens == ["lab"] * 2
    assert await status("/metrics", "lab") == await status("/shadow", "lab") == 403
    monkeypatch.setattr(tokens, "is_loopback", lambda _: False)
    assert await status(token="lab", **{"X-Forwarded-Proto": "https"}) == 403
    assert await status(token="admin") == 200


async def test_port_forward_needs_none_but_a_sidecar_or_a_web_site_does(status):
    assert await status(host="127.0.0.1", source="127.0.0.1") == 200
    assert await status(host="127.0.0.1", source="127.0.0.1", Host="site.example") == 401
    assert await status(host=OWN, source="127.0.0.1", Host="localhost") == 401
    assert await status(host="127.0.0.1", source=OTHER) == 401


@pytest.mark.parametrize("limits", [{"_MOST_REMEMBERED": 2}])
async def test_only_rights_that_were_granted_are_cached_and_only_so_many(status, api):
    for token in "admin-a", "x", "y", "x", "admin-a", "admin-b", "admin-c", "admin-a":
        await status("/shadow", token)
    assert api.tokens == ["admin-a", "x", "y", "x", "admin-b", "admin-c", "admin-a"]


@pytest.mark.parametrize("limits", [{"_REMEMBERED_FOR": 0}])
async def test_a_cached_right_expires(status, api):
    assert await status("/metrics", "admin-a") == 200
    api.is_down = True
    assert await status("/metrics", "admin-a") == 503


async def test_a_flood_of_tokens_makes_few_reviews_at_once(api, monkeypatch):
    monkeypatch.setattr(reviews, "_PATIENCE", 0)
    api.answering.clear()
    reviewer = Reviewer(api)
    asked = (reviewer.verdict(f"made-up-{number}", Right.LIST_PODS) for number in range(100))
    outcomes = await asyncio.gather(*asked, return_exceptions=True)
    assert all(isinstance(each, Unreachable) for each in outcomes) and len(api.tokens) == 4
