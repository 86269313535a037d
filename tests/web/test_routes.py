import asyncio
import time
from collections import Counter

import aiohttp
import msgspec
import pytest
from msgspec.structs import replace

from gpuyard.kube.client import tasks
from gpuyard.kube.executors.hardware.gpu_monitor import Activity
from gpuyard.model import updates
from gpuyard.model.health import HEALTH
from gpuyard.model.pods import Assignment, Phase
from gpuyard.model.resources import CARD, GPU, MIG
from gpuyard.model.selectors import HOSTNAME
from gpuyard.web import response_cache
from gpuyard.web.cards import cards_of
from gpuyard.web.gpu_map import gpu_map
from gpuyard.web.summary import summary
from tests.support.devices import MIG_CLASS, DraYard, ask, gpus, partitionable, spec, tainted, where
from tests.support.hardware import gpu_node
from tests.support.made_up import StillLoop, busy_cluster
from tests.support.pages import get_json
from tests.support.yard import node, nodes, pod


def drawn(machine, *pods):
    return text_of(cards_of(machine, StillLoop(machine).put(*pods).status.pods_on(machine.name)))


def text_of(cards):
    """Return each card as the names of its parts' pods, with a dot for a free part."""
    parts = (
        ("x" if it.mode == "lost" else part.pod.name if part.pod else "." for part in it.parts)
        for it in cards
    )
    return " ".join(map("".join, parts))


async def map_of(loop):
    return msgspec.to_builtins(await gpu_map(loop))


async def status_of(url, **headers):
    async with aiohttp.request("GET", url, headers=headers) as response:
        return response.status


def test_whole_cards_fractions_and_a_lost_device():
    sharers = [replace(pod(0.25, name=it), assignment=Assignment("n", card=0)) for it in "bc"]
    machine = node("n", gpus=4, capacity={GPU: 5})
    assert drawn(machine, pod(2, name="a", on="n"), pod(0, on="n"), *sharers) == "a a bc. . x"


def test_a_pod_still_shows_on_a_device_that_is_no_longer_allocatable():
    assert drawn(node("n", gpus=1, capacity={GPU: 2}), pod(2, name="a", on="n")) == "a a"


def test_a_nominated_pod_shows_only_where_its_victim_has_left():
    victim = pod(1, name="v", on="n", phase=Phase.TERMINATING)
    nominated = pod(2, name="k", on="n", phase=Phase.NOMINATED)
    cards = cards_of(node("n", gpus=2), [nominated, victim])
    assert [card.parts[0].pod for card in cards] == [victim, nominated]


def test_pods_with_claims_are_drawn_on_the_devices_that_they_have():
    first, second, third = gpus(3)
    yard = DraYard().host("whole", [first, tainted(second), third]).host("cut", partitionable(1))
    small = ask(of=MIG_CLASS, selectors=where("profile", "1g.5gb"))
    card = yard.claimant(spec(ask()), nodeSelector={HOSTNAME: "whole"})
    yard.submit([replace(card, name="a"), replace(yard.claimant(spec(small)), name="b")])
    status = yard.settle().status
    whole, cut = (cards_of(status.nodes[it], status.pods_on(it)) for it in ("whole", "cut"))
    assert (text_of(whole), text_of(cut)) == ("a x .", "b.")


def test_mig_partitions_are_dealt_to_the_cards_as_their_layout_has_them():
    large, small = (pod(0, name=it[0], other={MIG + it: 1}, on="n") for it in ("3g.20gb", "1g.5gb"))
    assert drawn(gpu_node("n", 2, layout="all-balanced"), large, small) == "3.1. ...."


def test_a_node_that_reports_endless_gpus_is_drawn_in_part():
    assert len(cards_of(node("n", gpus=2**40), [])) == 1024


async def test_the_map_has_every_card_and_all_that_each_queue_holds():
    loop, drawn_for, held_by = busy_cluster(40), Counter(), Counter()
    found = await map_of(loop)
    for *_, places in found["nodes"]:
        assert len(places) == 8
        for part in (it for place in places for it in found["cards"][place]["parts"]):
            if part["phase"] in ("running", "stopping"):
                drawn_for[part["queue"]] += round(part["share"] * CARD)
    for each in loop.status.pods.values():
        if each.occupies_node:
            held_by[each.leaf_queue] += each.milli_gpu
    assert drawn_for == held_by


async def test_only_our_gpu_nodes_are_on_the_map_each_with_its_state():
    loop = StillLoop(
        *nodes(5),
        node("bad", labels={HEALTH: "bad"}),
        node("cordoned", cordoned=True),
        node("down", is_ready=False),
        node("cpu", gpus=0),
        node("theirs", managed=False),
    ).plan()
    states = {name: state for name, _, state, _ in (await map_of(loop))["nodes"]}
    unhealthy = {"bad": "quarantined", "cordoned": "cordoned", "down": "notReady"}
    assert states == {f"n{it}": "healthy" for it in range(5)} | unhealthy


@pytest.mark.parametrize(("age", "use", "shown"), [(0, 0.0, 0), (0, 0.3, 50), (900, 0.3, None)])
async def test_use_is_rounded_up_to_a_quarter_and_is_unknown_once_it_is_old(age, use, shown):
    loop = StillLoop(node("n", gpus=1)).put(one := pod(on="n"))
    loop.activity = {"n": Activity(time.time() - age, {one.uid: use})}
    assert (await map_of(loop))["cards"][0]["parts"][0]["use"] == shown


async def test_the_cluster_may_change_while_the_map_is_made(monkeypatch):
    monkeypatch.setattr(tasks, "_TURN", -1)
    loop = busy_cluster(20)
    making = asyncio.gather(gpu_map(loop), summary(loop))
    for name in sorted(loop.status.nodes, reverse=True):
        await asyncio.sleep(0)
        loop.apply(updates.RemoveNode(name))
        for uid in list(loop.informers.pods)[-1:]:
            loop.apply(updates.RemovePod(loop.informers.pods.pop(uid).metadata.name))
        loop.engine.sync(time.time())
    assert 0 < len((await making)[0]["nodes"]) < 20


async def test_pending_workloads_that_were_told_the_same_are_each_listed():
    found = await summary(busy_cluster(20))
    listed = [(each["name"], each["moreLikeIt"]) for each in found["waiting"]]
    assert listed == [("pretrain-70b", 0), *((f"sweep-{it}", 0) for it in range(5))]
    assert found["waitingPods"] == 7


async def test_a_response_is_made_once_for_all_and_not_sent_again(monkeypatch):
    monkeypatch.setattr(response_cache, "_FRESH_FOR", 3600)
    async with (loop := StillLoop(node("n0"))).served() as url:
        async with aiohttp.request("GET", f"{url}/api/map") as first:
            assert first.headers["Content-Encoding"] == "gzip"
        loop.apply(updates.PutNode(node("n1")))
        assert len((await get_json(f"{url}/api/map"))["nodes"]) == 1
        assert await status_of(f"{url}/api/map", **{"If-None-Match": first.headers["ETag"]}) == 304
        assert await status_of(f"{url}/api/nodes/n1") == 200
        assert await status_of(f"{url}/api/nodes/n2") == 404


async def test_on_loopback_only_loopback_names_are_answered():
    async with StillLoop().served() as url:
        for host in "localhost:9000", "127.0.0.1", "[::1]:8420":
            assert await status_of(url, Host=host) == 200
        for host in "site.example", "localhost.example", "127.0.0.1.example:80", "[", "":
            for path in "/", "/api/map", "/metrics", "/shadow":
                assert await status_of(url + path, Host=host) in (400, 403)
        assert await status_of(f"{url}/readyz", Host="site.example") == 200
    async with StillLoop().served(as_if_on="0.0.0.0") as url:
        assert await status_of(url, Host="gpuyard.example") == 200


async def test_nothing_can_be_changed_and_every_answer_bears_the_policy():
    async with StillLoop().served() as url:
        for method, path, status in (
            ("GET", "/", 200),
            ("POST", "/api/map", 405),
            ("GET", "/x", 404),
        ):
            async with aiohttp.request(method, url + path) as response:
                policy = response.headers["Content-Security-Policy"]
                assert response.status == status
                assert "default-src 'none'" in policy and "unsafe" not in policy
