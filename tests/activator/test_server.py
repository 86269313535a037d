"""The activator between real clients and servers, with routes and pods on the real API server."""

import asyncio
import hashlib
import logging
import random
from contextlib import asynccontextmanager, suppress

import aiohttp
import pytest
from grpclib.const import Status
from grpclib.exceptions import GRPCError
from hyperframe.frame import GoAwayFrame
from yarl import URL

from gpuyard.activator import listener, server
from gpuyard.activator.holding import Capacity
from gpuyard.activator.http2_streams import Peer
from gpuyard.activator.replicas import address_of
from gpuyard.kube.api.ledger import LEDGERS, ledger_manifest
from gpuyard.kube.api.objects import Container, Metadata, PodObject, PodSpec, PodStatus, Port
from gpuyard.kube.api.routes import LEDGER, HoldLimits, Route, RoutePort, RouteTable
from gpuyard.limits import KIB, MIB
from gpuyard.model.selectors import Selector
from gpuyard.sandbox.manifests import pod
from gpuyard.shares import Shared
from tests.support.echo import CONTAINER, GRPC, HTTP, Caller, Echo, Text
from tests.support.live import eventually, nodes
from tests.support.real_servers import loopback_address


class Rig:
    """An activator with one route for the pods `app=chat` of each namespace that it is given."""

    def __init__(self, live, session):
        self.live, self.session, self.host, self.echo = live, session, loopback_address(), Echo()
        self.stop = asyncio.Event()
        live.sandbox.kubelet.images["echo"] = self.echo

    @asynccontextmanager
    async def running(self, *others, capacity=None, requests=100, size=16 * MIB, seconds=30):
        routes, limits = {}, HoldLimits(requests, size, seconds)
        for index, each in enumerate((self.live, *others)):
            ports = [RoutePort("a", HTTP, 10_000 + index), RoutePort("b", "grpc", 11_000 + index)]
            chosen = Selector.of({"app": "chat"})
            routes[str(index)] = Route(each.namespace, "chat", chosen, ports, limits, "/metrics")
        await self.live.api.post(LEDGERS, ledger_manifest(LEDGER, RouteTable(routes)))
        self.activator = server.Activator(self.live.api, self.host, capacity)
        self.task = asyncio.create_task(self.activator.run(self.stop))
        await eventually(lambda: len(self.activator.loads()), len(routes))
        yield
        await eventually(lambda: any(map(self.under_way, range(len(routes)))), False)
        self.stop.set()
        await self.task

    def under_way(self, route=0):
        load = self.activator.loads().get(str(route))
        return load.held + load.forwarding if load else 0

    async def add_replica(self, live=None, name="chat", app="chat"):
        replica = pod(name, containers=[CONTAINER], labels={"app": app}, nodeName="n0")
        await (live or self.live).create(replica)

    def ask(self, path="/", route=0, **more):
        async def answer():
            url = URL(f"http://{self.host}:{10_000 + route}{path}", encoded=True)
            async with self.session.post(url, **more) as response:
                await response.read()
                return response

        return asyncio.create_task(answer())

    def caller(self):
        return Caller(self.host, 11_000)


@pytest.fixture
async def rig(live, monkeypatch, caplog):
    monkeypatch.setattr(server, "_TIME_TO_LEAVE", 0.05)
    monkeypatch.setattr(listener, "_REVIEW_EVERY", 0.02)
    await live.sandbox.add_nodes(*nodes(1))
    async with aiohttp.ClientSession() as session:
        yield Rig(live, session)
    assert [it for it in caplog.get_records("call") if it.levelno >= logging.ERROR] == []


async def test_requests_are_held_and_reach_only_the_pods_of_their_own_port(rig, live):
    other, body = await live.other_namespace("other"), random.randbytes(900 * KIB)
    await rig.add_replica(other)
    await rig.add_replica(name="database", app="database")

    async def in_parts():
        yield body[:5]
        yield body[5:]

    async with rig.running(other):
        named = {"Host": f"chat.{other.namespace}", "Authorization": "Bearer x"}
        asked = [
            rig.ask("//a%2Fb/../c?q=%20+", data=body, headers=named),
            rig.ask(data=in_parts()),
            rig.ask(data=body, expect100=True),
        ]
        assert (await (await rig.ask(route=1)).json())["pod"] == f"{other.namespace}/chat"
        await eventually(rig.under_way, 3)
        await rig.add_replica()
        answers = await asyncio.gather(*asked, rig.ask(data=body))

    seen = [await each.json() for each in answers]
    assert {each["pod"] for each in seen} == {f"{live.namespace}/chat"}
    assert {each["digest"] for each in seen} == {hashlib.sha256(body).hexdigest()}
    assert seen[0]["path"] == "//a%2Fb/../c?q=%20+" and named.items() <= seen[0]["headers"].items()
    assert {each.headers["Connection"] for each in answers} == {"close"}


async def test_events_come_one_by_one_and_a_break_at_either_end_reaches_the_other(rig):
    url, events = f"http://{rig.host}:10000/events", rig.echo.next_event
    async with rig.running():
        waiting = asyncio.ensure_future(rig.session.get(url))
        await eventually(rig.under_way, 1)
        await rig.add_replica()
        async with await waiting as response:
            for word in "one", "two":
                events.put_nowait(word)
                assert await response.content.readuntil(b"\n\n") == f"data: {word}\n\n".encode()
            events.put_nowait(None)
            assert await response.read() == b""

        async with rig.session.get(url) as response:
            events.put_nowait(OSError())
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()

        (await rig.session.get(url)).close()
        await eventually(lambda: rig.echo.abandoned, 1)


async def test_grpc_calls_are_held_and_stream_both_ways_and_then_their_connection_is_closed(rig):
    long = "x" * (3 * MIB)
    async with rig.running():
        with rig.caller() as caller:
            said = [asyncio.create_task(caller.say(Text(it))) for it in ("hello", long, "")]
            async with caller.talk.open(metadata={"name": "ada"}) as stream:
                await stream.send_message(Text("one"))
                await eventually(rig.under_way, 4)
                await rig.add_replica()
                assert await stream.recv_message() == Text("ONE")
                await stream.send_message(Text(long), end=True)
                assert await stream.recv_message() == Text(long.upper())
            assert stream.trailing_metadata["caller"] == "ada"
            hello, longer, error = await asyncio.gather(*said, return_exceptions=True)
            assert (hello.text, longer.text) == ("hello", long)
            assert (error.status, error.message) == (Status.INVALID_ARGUMENT, "Say something.")

            async with caller.talk.open() as stream:
                await stream.send_message(Text("two"))
                await stream.recv_message()
                await stream.cancel()
            await eventually(lambda: rig.echo.abandoned, 1)
            await eventually(lambda: caller.channel._connected, False)


async def test_busy_connection_is_asked_to_leave_with_its_call_intact_and_a_silent_one_is_closed(
    rig, monkeypatch
):
    monkeypatch.setattr(listener, "_BUSY_FOR", 0.1)
    monkeypatch.setattr(listener, "_IDLE_IF_NEW", 0.5)
    call = {":method": "POST", ":scheme": "http", ":authority": "chat", ":path": "/test.Echo/Talk"}
    call |= {"content-type": "application/grpc", "te": "trailers"}
    go_away, received = GoAwayFrame(last_stream_id=2**31 - 1).serialize(), bytearray()

    def framed(text):
        return len(message := bytes(Text(text))).to_bytes(5) + message

    await rig.add_replica()
    async with rig.running():
        silent, unused = await asyncio.open_connection(rig.host, 10_000)
        # grpclib drops its calls at a GOAWAY, so the activator's own client is the caller here.
        reader, writer = await asyncio.open_connection(rig.host, 11_000)
        peer, feed = Peer(reader, writer), reader.feed_data
        reader.feed_data = lambda data: (received.extend(data), feed(data))
        reading = asyncio.create_task(peer.read_until_closed())
        (stream := peer.open_stream()).send_headers(list(call.items()), is_last=False)
        await eventually(lambda: go_away in received)
        await stream.send(framed("still here"))
        stream.end()
        assert b"".join([part async for part in stream.parts()]) == framed("STILL HERE")
        assert dict(stream.trailers)[b"grpc-status"] == b"0"
        assert await silent.read() == b""
        writer.close()
        unused.close()
        await reading


async def test_past_the_limit_in_number_bytes_or_time_a_request_is_told_to_retry(rig):
    async def refusal(asked):
        response = await asked
        assert (response.status, response.headers["Retry-After"]) == (503, "5")
        return await response.text()

    async def grpc_refusal(text):
        with rig.caller() as caller, pytest.raises(GRPCError) as raised:
            async with caller.say.open() as stream:
                await stream.send_message(Text(text), end=True)
                await stream.recv_message()
        assert raised.value.status is Status.UNAVAILABLE
        assert stream.trailing_metadata["retry-after"] == "5"
        return raised.value.message

    async with rig.running(requests=2, size=100 * KIB, seconds=1.5):
        assert "too large" in await refusal(rig.ask(data=bytes(900 * KIB)))
        assert "too large" in await grpc_refusal("x" * 101 * KIB)
        held = refusal(rig.ask(data=bytes(40 * KIB))), grpc_refusal("x" * 40 * KIB)
        held = asyncio.gather(*held)
        await eventually(rig.under_way, 2)
        assert "Too many" in await refusal(rig.ask()) and "Too many" in await grpc_refusal("x")
        assert all("No replica was ready" in each for each in await held)


async def test_caller_that_hangs_up_is_forgotten_and_scrapes_and_garbage_count_for_nothing(rig):
    async with rig.running():
        assert (await rig.ask("/metrics")).status == 503
        for garbage in b"\x16\x03\x01 no HTTP\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nnothing of it":
            reader, writer = await asyncio.open_connection(rig.host, 10_000)
            writer.write(garbage)
            assert b"200 OK" not in await reader.read()
            writer.close()
        assert rig.activator.loads()["0"].arrived == 0

        impatient = rig.ask("/impatient", data=bytes(500 * KIB))
        await eventually(rig.under_way, 1)
        impatient.cancel()
        await eventually(rig.under_way, 0)
        await rig.add_replica()
        assert (await rig.ask("/patient")).ok and rig.echo.seen == ["/patient"]


async def test_port_on_which_no_replica_listens_holds_up_no_other(rig, live):
    async with rig.running():
        with rig.caller() as caller:
            stuck = [asyncio.create_task(caller.say(Text("hello"))) for _ in range(10)]
            await eventually(rig.under_way, 10)
            without_grpc = CONTAINER | {"ports": []}
            await live.create(
                pod("chat", containers=[without_grpc], labels={"app": "chat"}, nodeName="n0")
            )
            assert (await rig.ask()).ok and not any(each.done() for each in stuck)
            for each in stuck:
                each.cancel()
            await asyncio.gather(*stuck, return_exceptions=True)


async def test_long_header_passes_and_what_is_no_body_is_not_read_without_end(rig):
    fields = b"".join(b"X-%d: %b\r\n" % (number, b"x" * 8000) for number in range(100))
    head = b"POST / HTTP/1.1\r\nHost: chat\r\n"
    chunked = head + b"Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n"
    async with rig.running():
        for unfinished in head + fields, chunked + fields:
            reader, writer = await asyncio.open_connection(rig.host, 10_000)
            writer.write(unfinished)
            with suppress(ConnectionError):
                assert await asyncio.wait_for(reader.read(), 20) == b""
            writer.close()

        await eventually(rig.under_way, 0)
        held = rig.ask(headers={"Authorization": "x" * 30 * KIB})
        await eventually(lambda: held.done() or rig.under_way(), True)
        assert not held.done()
        held.cancel()


async def test_one_namespace_cannot_use_up_what_another_needs(rig, live):
    other = await live.other_namespace("other")
    async with rig.running(other, capacity=Capacity(requests=Shared(8), bytes=Shared(MIB))):
        assert "no memory left" in await (await rig.ask(data=bytes(600 * KIB))).text()
        greedy = [rig.ask() for _ in range(20)]
        await eventually(lambda: sum(each.done() for each in greedy), 16)
        modest = rig.ask(route=1, data=bytes(200 * KIB))
        await eventually(lambda: rig.under_way(1), 1)
        await asyncio.gather(rig.add_replica(), rig.add_replica(other))
        assert (await modest).ok and sum(each.ok for each in await asyncio.gather(*greedy)) == 4


async def test_it_answers_what_it_holds_before_it_stops_and_after_its_route_has_gone(rig, live):
    async with rig.running():
        held = rig.ask()
        await eventually(rig.under_way, 1)
        await live.api.delete(f"{LEDGERS}/{LEDGER}")
        await eventually(rig.activator.loads, {})
        with pytest.raises(aiohttp.ClientConnectorError):
            await rig.ask()
        rig.stop.set()
        await rig.add_replica()
        assert (await held).ok


@pytest.mark.parametrize(
    ("address", "is_on_host", "port", "found"),
    [
        ("127.128.0.9", False, 9000, 9000),
        ("127.128.0.9", True, "grpc", GRPC),
        ("127.128.0.9", True, 10250, None),
        ("127.128.0.9", False, "other", None),
        ("169.254.0.9", False, GRPC, None),
        ("", False, GRPC, None),
    ],
)
def test_only_a_port_and_an_address_of_the_pod_itself_will_do(address, is_on_host, port, found):
    spec = PodSpec([Container("main", ports=[Port("grpc", GRPC)])], host_network=is_on_host)
    given = PodObject(metadata=Metadata(), spec=spec, status=PodStatus(pod_ip=address))
    assert address_of(given, port) == (found and (address, found))
