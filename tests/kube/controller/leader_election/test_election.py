import asyncio
import signal

import pytest

from gpuyard.kube.client.credentials import load_credentials
from gpuyard.kube.client.rest import Api, NotLeading
from gpuyard.kube.controller.leader_election import election
from gpuyard.kube.controller.leader_election.election import Election, LeaseLost
from gpuyard.sandbox.manifests import pod
from tests.support.live import PATIENCE, eventually, nodes
from tests.support.pages import fetch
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
    async with api, Election(api, f"{live.namespace}/lease") as candidate:
        yield candidate


def answering(verdict):
    async def intercept(call):
        return verdict(call)

    return intercept


async def test_a_leader_that_is_cut_off_stops_writing_before_another_starts(
    live, proxy, quick, cut_off
):
    await cut_off.acquire()
    renewing = asyncio.create_task(cut_off.renew_forever(lambda: None))
    proxy.intercept = answering(lambda call: refusal(500))
    async with Election(live.api, f"{live.namespace}/lease") as second:
        await second.acquire()
        assert second.leads() and not cut_off.leads()
        async with Api(load_credentials(live.sandbox.kubeconfig), may_write=cut_off.leads) as api:
            with pytest.raises(NotLeading):
                await api.post(f"{live.path}/pods", pod("late"))
        proxy.intercept = None
        with pytest.raises(LeaseLost):
            await renewing


async def test_another_is_said_to_lead_only_once_it_is_seen_to_renew(live, cut_off):
    await cut_off.acquire()
    async with Election(live.api, f"{live.namespace}/lease") as second:
        assert not await second.try_to_acquire() and not second.another_leads()
        await cut_off.acquire()
        assert not await second.try_to_acquire() and second.another_leads()
    assert not cut_off.another_leads()


async def test_a_lease_outlasts_its_deletion_lost_replies_and_an_outage(
    live, proxy, quick, cut_off
):
    path, returns = f"/apis/coordination.k8s.io/v1/namespaces/{live.namespace}/leases", []
    await cut_off.acquire()
    renewing = asyncio.create_task(cut_off.renew_forever(lambda: returns.append(True)))
    await live.api.delete(path)

    async def holders():
        return [each["spec"]["holderIdentity"] for each in (await live.get(path))["items"]]

    await eventually(holders, [cut_off.identity])
    proxy.intercept = answering(lambda call: LOSE_REPLY if call.method == "PUT" else None)
    await eventually(cut_off.leads, False)
    proxy.intercept, term = None, cut_off.term
    await eventually(lambda: returns and cut_off.leads())
    renewing.cancel()
    assert cut_off.term > term and await holders() == [cut_off.identity]


async def test_a_lease_that_ran_out_and_was_deleted_is_not_taken_up_again(
    live, proxy, quick, cut_off
):
    await cut_off.acquire()
    renewing = asyncio.create_task(cut_off.renew_forever(lambda: None))
    proxy.intercept = answering(lambda call: refusal(500))
    await eventually(cut_off.leads, False)
    await live.api.delete(f"/apis/coordination.k8s.io/v1/namespaces/{live.namespace}/leases")
    proxy.intercept = None
    with pytest.raises(LeaseLost, match="another process may have led"):
        await asyncio.wait_for(renewing, PATIENCE)


async def test_a_write_is_not_sent_if_the_lease_runs_out_while_it_connects(live):
    answers = iter([True, False])
    credentials = load_credentials(live.sandbox.kubeconfig)
    async with Api(credentials, may_write=lambda: next(answers)) as api:
        with pytest.raises(NotLeading):
            await api.post(f"{live.path}/pods", pod("late"))
    assert await live.pods() == []


async def test_without_the_right_to_the_lease_it_says_so_and_does_not_act(live, proxy):
    proxy.intercept = answering(lambda call: refusal(403) if "/leases" in call.path else None)
    await live.sandbox.add_nodes(*nodes(1))
    await live.create(pod("a"))
    process, address = live.sandbox.launch_controller(kubeconfig=proxy.kubeconfig)
    live.controllers.append(process)

    def has_acted_or_asked_often():
        asked = sum("/leases" in call.path for call in proxy.calls)
        return asked > 4 or any(call.is_change for call in proxy.calls)

    await eventually(has_acted_or_asked_often)
    assert not any(call.is_change for call in proxy.calls)
    assert (await fetch(f"{address}/readyz"))[0] == 503
    log = process.log.read_text()
    assert log.count("get, create and update leases") == 1 and "--no-leader-election" in log
    proxy.intercept = None
    await live.until_bound("a")


async def test_with_no_election_it_needs_no_lease(live, proxy):
    await live.start(*nodes(1), flags=["--no-leader-election"], kubeconfig=proxy.kubeconfig)
    await live.create(pod("a"))
    await live.until_bound("a")
    assert not any("/leases" in call.path for call in proxy.calls)


async def test_a_standby_does_not_take_a_passing_refusal_for_leave_to_lead(live, proxy, cut_off):
    await cut_off.acquire()
    async with Api(load_credentials(proxy.kubeconfig)) as api:
        standby = Election(api, f"{live.namespace}/lease")
        waiting = asyncio.create_task(standby.acquire())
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
        Election(live.api, name) as first,
        Api(load_credentials(proxy.kubeconfig)) as api,
    ):
        await first.acquire()
        second = Election(api, name)
        asking = asyncio.create_task(second.acquire())
        await eventually(lambda: second.leader, first.identity)
        proxy.intercept = answering(lambda call: refusal(403))
        await eventually(lambda: asking.done() or len(proxy.calls) > 3)
        asking.cancel()
        assert not second.leads()
