import asyncio
import signal

import pytest

from gpuyard.kube.client.api import Api, NotLeading
from gpuyard.kube.client.credentials import load_credentials
from gpuyard.kube.leading import election
from gpuyard.kube.leading.election import Deposed, Election
from gpuyard.sandbox.manifests import pod
from tests.support.live import eventually, nodes
from tests.support.proxy import LOSE_REPLY, refusal


@pytest.fixture
def quick(monkeypatch):
    for name, seconds in {"LASTS": 2, "_WRITES_FOR": 1.0, "_RENEW_EVERY": 0.1}.items():
        monkeypatch.setattr(election, name, seconds)


@pytest.fixture
async def cut_off(live, proxy):
    """A candidate that reaches the API server through the proxy."""
    proxy.user = None  # The chart has no right to this lease.
    api = Api(load_credentials(proxy.kubeconfig))
    async with api, Election(api, f"{live.namespace}/lease", is_required=True) as candidate:
        yield candidate


def answering(verdict):
    async def intercept(call):
        return verdict(call)

    return intercept


async def test_a_leader_that_is_cut_off_stops_writing_before_another_starts(
    live, proxy, quick, cut_off
):
    await cut_off.win()
    holding = asyncio.create_task(cut_off.hold(lambda: None))
    proxy.intercept = answering(lambda call: refusal(500))
    async with Election(live.api, f"{live.namespace}/lease", is_required=True) as second:
        await second.win()
        assert second.leads() and not cut_off.leads()
        async with Api(load_credentials(live.sandbox.kubeconfig), may_write=cut_off.leads) as api:
            with pytest.raises(NotLeading):
                await api.post(f"{live.path}/pods", pod("late"))
        proxy.intercept = None
        with pytest.raises(Deposed):
            await holding


async def test_a_lease_outlasts_lost_replies_its_deletion_and_an_outage(
    live, proxy, quick, cut_off
):
    path, returns = f"/apis/coordination.k8s.io/v1/namespaces/{live.namespace}/leases", []
    await cut_off.win()
    holding = asyncio.create_task(cut_off.hold(lambda: returns.append(True)))
    proxy.intercept = answering(lambda call: LOSE_REPLY if call.method == "PUT" else None)
    await eventually(cut_off.leads, False)
    await live.api.delete(path)
    proxy.intercept = None
    await eventually(lambda: returns and cut_off.leads())
    holding.cancel()
    assert (await live.get(f"{path}/lease"))["spec"]["holderIdentity"] == cut_off.identity


async def test_without_the_right_it_leads_alone_unless_a_lease_was_asked_for(proxy, cut_off):
    proxy.intercept = answering(lambda call: refusal(403))
    asking = asyncio.create_task(cut_off.win())
    await eventually(lambda: len(proxy.calls) > 1)
    asking.cancel()
    async with Api(load_credentials(proxy.kubeconfig)) as api:
        await (alone := Election(api, "a/b", is_required=False)).win()
    assert alone.leads() and not cut_off.leads()


async def test_a_standby_does_not_take_a_passing_refusal_for_leave_to_lead(live, proxy, cut_off):
    await cut_off.win()
    async with Api(load_credentials(proxy.kubeconfig)) as api:
        standby = Election(api, f"{live.namespace}/lease", is_required=False)
        waiting = asyncio.create_task(standby.win())
        await eventually(lambda: standby.leader)
        proxy.intercept, proxy.calls = answering(lambda call: refusal(403)), []
        await eventually(lambda: len(proxy.calls) > 1)
        waiting.cancel()
    assert not standby.leads()


async def test_a_standby_writes_nothing_and_takes_over_from_a_stop_and_from_a_kill(live, proxy):
    first = await live.start(*nodes(1))
    second = await live.start(kubeconfig=proxy.kubeconfig)
    await live.create(pod("a", gpus=4), pod("wide", gpus=8))
    await live.until_waiting("wide")
    assert {call.method for call in proxy.calls} == {"GET"}

    first.handle.send_signal(signal.SIGTERM)
    assert await first.ended() == 0
    await live.create(pod("b", gpus=2))
    await live.until_bound("b")
    await live.start()
    second.kill()
    await live.create(pod("c", gpus=2))
    await live.until_bound("c")
    assert await live.bound("wide") == 0


async def test_a_leader_that_was_paused_past_its_lease_ends_without_a_write(live, proxy):
    first = await live.start(*nodes(1), kubeconfig=proxy.kubeconfig)
    await live.start()
    first.handle.send_signal(signal.SIGSTOP)
    await live.create(pod("a"))
    await live.until_bound("a")
    await live.create(pod("never", gpus=64))
    proxy.calls.clear()
    first.handle.send_signal(signal.SIGCONT)
    assert await first.ended() == 1
    assert "another process has taken the lease" in first.log.read_text()
    assert not any(call.is_change for call in proxy.calls)


async def test_a_standby_that_is_refused_for_a_moment_does_not_lead_as_well(live, proxy):
    name, proxy.user = f"{live.namespace}/lease", None  # The chart has no right to this lease.
    async with (
        Election(live.api, name, True) as first,
        Api(load_credentials(proxy.kubeconfig)) as api,
    ):
        await first.win()
        second = Election(api, name, is_required=False)
        asking = asyncio.create_task(second.win())
        await eventually(lambda: second.leader, first.identity)
        proxy.intercept = answering(lambda call: refusal(403))
        await eventually(lambda: asking.done() or len(proxy.calls) > 3)
        asking.cancel()
        assert not second.leads()
