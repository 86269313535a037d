"""A gang is never left half running, whatever becomes of its binds."""

import asyncio
import signal

import pytest

from gpuyard.sandbox.manifests import pod
from tests.support.live import eventually, gang, nodes
from tests.support.proxy import LOSE_REPLY, refusal


def binds(proxy, name=None):
    return [call for call in proxy.calls if call.is_bind and name in (None, call.pod)]


def delay_bind(proxy, name):
    """Delay a pod's bind, and return the event that lets it through."""
    released = asyncio.Event()

    async def intercept(call):
        if call.is_bind and call.pod == name:
            await released.wait()

    proxy.intercept = intercept
    return released


@pytest.mark.parametrize("status", [409, 429, 500, "reply lost"])
async def test_third_bind_that_fails_is_tried_again(live, proxy, status):
    async def intercept(call):
        if call.is_bind and call.pod == "train-2" and len(binds(proxy, "train-2")) < 3:
            return LOSE_REPLY if status == "reply lost" else refusal(status)
        return None

    proxy.intercept = intercept
    await live.start(*nodes(4), kubeconfig=proxy.kubeconfig)
    await live.create(*gang("train", 4, gpus=8))
    assert await live.until_bound("train", 4) == ["n0", "n1", "n2", "n3"]


async def test_errors_of_a_busy_server_do_not_make_one_refusal_final(live, proxy):
    answers = [429, 500, 409]

    async def intercept(call):
        is_third = call.is_bind and call.pod == "train-2"
        return refusal(answers.pop(0)) if is_third and answers else None

    proxy.intercept = intercept
    await live.start(*nodes(4), kubeconfig=proxy.kubeconfig)
    await live.create(*gang("train", 4, gpus=8))
    assert await live.until_bound("train", 4) == ["n0", "n1", "n2", "n3"]
    assert not await live.events("BindRefused") and not answers


async def test_gang_is_rolled_back_when_a_bind_is_refused_and_restarts_once_it_is_not(live, proxy):
    async def intercept(call):
        is_third = call.is_bind and call.pod.startswith("train-2")
        return refusal(403, "a policy forbids it") if is_third else None

    proxy.intercept = intercept
    await live.start(*nodes(4), kubeconfig=proxy.kubeconfig)
    train = gang("train", 4, gpus=8)
    await live.create(*train)
    await live.until_waiting("train-2", "BindRefused", saying="a policy forbids it")
    await eventually(lambda: _count(live.pods()), 1)
    await eventually(lambda: _count(live.events("GangRolledBack")), 3)
    await live.create(train[0], train[1], train[3])

    def tries_of(wanted):
        return sum(call.pod.startswith("train-2") == wanted for call in binds(proxy))

    await eventually(lambda: tries_of(True) >= 6)
    assert tries_of(False) == 3, "the others are not started again only to be stopped"
    proxy.intercept = None
    await live.until_bound("train", 4)


async def die_at_third_bind(live, proxy):
    delay_bind(proxy, "train-2")
    controller = await live.start(*nodes(3), kubeconfig=proxy.kubeconfig)
    await live.create(*gang("train", 3, gpus=8))
    taken = await live.until_bound("train", 2)
    controller.kill()
    return ({"n0", "n1", "n2"} - set(taken)).pop()


async def test_successor_completes_a_gang_whose_controller_died(live, proxy):
    await die_at_third_bind(live, proxy)
    await live.create(pod("other", gpus=8))
    await live.start()
    await live.until_bound("train", 3)
    await live.until_waiting("other")


async def test_successor_rolls_back_a_gang_that_no_longer_fits(live, proxy):
    free = await die_at_third_bind(live, proxy)
    await live.create(pod("squatter", schedulerName="other", nodeName=free))
    await live.start()
    await live.until_bound("train", 0)
    assert await live.bound("squatter") == 1


async def test_sigterm_lets_the_binds_in_flight_finish(live, proxy):
    released = delay_bind(proxy, "train-2")
    controller = await live.start(*nodes(3), kubeconfig=proxy.kubeconfig)
    await live.create(*gang("train", 3, gpus=8))
    await live.until_bound("train", 2)
    controller.handle.send_signal(signal.SIGTERM)
    await eventually(lambda: "Stopping" in controller.log.read_text())
    released.set()
    assert await controller.ended() == 0
    assert await live.bound("train") == 3


async def test_capacity_of_an_assumed_pod_is_not_given_away(live, proxy):
    released = delay_bind(proxy, "first")
    await live.start(*nodes(2), kubeconfig=proxy.kubeconfig)
    await live.create(pod("first", gpus=8))
    await eventually(lambda: binds(proxy, "first"))
    await live.api.patch(f"{live.path}/pods/first", {"metadata": {"labels": {"touched": "yes"}}})
    await live.create(pod("second", gpus=8))
    assert await live.until_bound("second") == ["n1"]
    released.set()
    assert await live.until_bound("first") == ["n0"]


async def test_conditions_and_events_do_not_go_ahead_of_binds(live, proxy):
    await live.create(*(pod(f"p-{number}") for number in range(40)))
    await live.start(*nodes(4), kubeconfig=proxy.kubeconfig)
    await live.until_bound("p-", 32)
    await live.until_waiting("p-")
    writes = [call.is_bind for call in proxy.calls if call.is_change]
    assert writes[:32] == [True] * 32


async def _count(found):
    return len(await found)
