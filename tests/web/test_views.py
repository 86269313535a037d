"""The data of the dashboard's views, on a made-up cluster."""

import json
import time
from urllib.parse import urlencode

import pytest
from msgspec.structs import replace

from gpuyard.model import updates
from gpuyard.model.actions import Scale
from gpuyard.model.jobs import TimeLimit, TopOwner
from gpuyard.model.pod_runs import Ending, PodRun
from gpuyard.model.pods import Phase
from gpuyard.model.reasons import NodeOrdered
from gpuyard.model.statuses import PendingStatus
from gpuyard.model.usage import DAY, HOUR, Account, Charge
from gpuyard.web.views import runs, shared, starts
from gpuyard.web.views.series import Period, Series
from gpuyard.web.views.shares import Usage
from tests.support.live import eventually
from tests.support.made_up import StillLoop, namespace_as_token
from tests.support.pages import fetch
from tests.support.yard import gang, node, pod, queue


@pytest.fixture(autouse=True)
def _never_reused(monkeypatch):
    monkeypatch.setattr(shared, "_FRESH_FOR", 0)
    monkeypatch.setattr(shared, "_REST", 0)


async def ask(url, path, token="all", status=200, **query):
    answered, text = await fetch(f"{url}/api/{path}?{urlencode(query)}", token)
    assert answered == status, text
    return json.loads(text) if status == 200 else text


async def names(url, **query):
    return [each["name"] for each in (await ask(url, "workloads", **query))["workloads"]]


def job(name, /, user="ana", gpus=8, created=None, **fields):
    owner = TopOwner("batch/v1", "Job", name, f"uid-{name}")
    created = created or time.time()
    return pod(gpus, top_owner=owner, stamped_user=user, created=created, **fields)


async def test_the_table_is_searched_sorted_and_paged():
    now, teams = time.time(), [queue("org"), queue("lab", parent="org"), queue("other")]
    loop = StillLoop(node("n0"), queues=teams)
    loop.put(job("runs", "cy", queue="other", on="n0", started=now, preemptible=False))
    loop.put(*(job(f"s-{it:03}", created=now - 900 + it, queue="lab") for it in range(120)))
    loop.put(job("late", "bo", queue="lab")).plan()
    async with loop.served() as url:
        last = await ask(url, "workloads", page=99)
        assert (last["matching"], last["page"], len(last["workloads"])) == (122, 3, 22)
        pages = [await ask(url, "workloads", page=it) for it in (1, 2, 3)]
        listed = [(it["name"], it["position"]) for page in pages for it in page["workloads"]]
        assert sorted(listed) == sorted((it.name, it.position) for it in loop.engine.jobs(now))
        assert [position for _, position in listed] == [*range(1, 122), None]

        assert await names(url, q="S-11 ANA lab waiting") == [f"s-11{it}" for it in range(10)]
        assert await names(url, user="bo") == await names(url, q="bo") == ["late"]
        assert await names(url, state="Running") == await names(url, queue="other") == ["runs"]
        assert (await ask(url, "workloads", queue="org"))["matching"] == 121
        assert (await names(url, sort="name"))[:3] == ["late", "runs", "s-000"]
        assert (await names(url, sort="user", descending="true"))[:2] == ["runs", "late"]
        for wrong in {"sort": "size"}, {"page": 0}, {"q": "x" * 301}:
            assert "not valid" in await ask(url, "workloads", status=400, **wrong)


def test_a_listing_in_parts_bears_with_pods_that_go_and_start_meanwhile():
    loop = StillLoop().put(*(pods := [job(f"j{it}") for it in range(500)])).plan()
    listed = []
    for number, part in enumerate(loop.engine.jobs_in_parts(time.time())):
        listed += (each.name for each in part)
        gone = (updates.RemovePod(it.uid) for it in pods[100:][number::20])
        loop.apply(*gone, updates.PutNode(node(f"n{number}"))).plan()
    assert len(listed) == len(set(listed)) < 500
    assert {each.name for each in loop.engine.jobs(time.time())} <= set(listed)


async def test_a_start_is_expected_only_behind_work_that_ends(monkeypatch):
    now, loop = time.time(), StillLoop(node("n0"))
    loop.put(job("first", on="n0", started=now, time_limit=TimeLimit(HOUR), preemptible=False))
    loop.put(job("second", created=now - 2, preemptible=False), job("third")).plan()
    monkeypatch.setattr(starts, "_MOST_PODS", 2)
    async with loop.served() as url:

        async def expected():
            found = await ask(url, "workloads", state="Waiting")
            return [each["estimatedStart"] is not None for each in found["workloads"]]

        assert await expected() == [False, False]
        assert loop.forecaster.made_at is None
        monkeypatch.setattr(starts, "_MOST_PODS", 3)
        await eventually(expected, [True, False])


async def test_a_tenant_reads_why_its_own_pod_waits_as_it_was_written():
    loop = StillLoop().put(waits := job("train", namespace="lab")).plan()
    loop.latest_statuses[waits.uid] = PendingStatus(NodeOrdered("burst/h100", 1, 60))
    async with loop.served(middlewares=[namespace_as_token]) as url:
        (row,) = (await ask(url, "workloads", "lab"))["workloads"]
    assert "1 new node of burst/h100" in row["message"]


async def preempted():
    """Return a cluster in which lab/train has been evicted for secret/urgent, and waits again."""
    now = time.time()
    loop = StillLoop(node("n0"), queues=[queue("borrower"), queue("owner", 8)])
    await loop.views.recorder.catch_up()
    ours = {"namespace": "lab", "queue": "borrower"}
    victim = job("train", created=now - 900, on="n0", started=now - 600, **ours)
    loop.put(victim, job("urgent", "spy", namespace="secret", queue="owner", name="urgent-0"))
    (eviction,) = loop.engine.schedule(now).actions
    message = eviction.message.replace("work of", "secret/urgent of")
    loop.audit.evicted(victim, eviction.code, message)
    loop.apply(updates.RemovePod(victim.uid))
    return loop.put(job("train", name="train-again", created=time.time() + 0.01, **ours)).plan()


async def test_a_workloads_page_tells_its_waits_runs_and_preemptions():
    loop = await preempted()
    async with loop.served() as url:
        found = await ask(url, "workload", namespace="lab", name="train-again")
        told = [
            (it["what"], it["afterSeconds"] and round(it["afterSeconds"], -2))
            for it in found["events"]
        ]
        assert told == [("Created", None), ("Started", 300), ("Evicted", 600), ("Created", None)]
        eviction = found["events"][2]
        assert (eviction["reason"], eviction["preemptor"]) == ("Reclaimed", ["secret", "urgent"])
        assert (found["subject"], found["row"]["state"]) == ("job/train", "Waiting")
        assert [(it["name"], it["pods"]) for it in found["nodes"]] == [("n0", 0)]
        assert found["charts"][0]["marks"] == "Preemption"

        again = next(it for it in loop.status.pods.values() if it.name == "train-again")
        loop.put(replace(again, phase=Phase.FAILED, ended=time.time()))
        found = await ask(url, "workload", namespace="lab", name="train", kind="Job")
        assert (found["row"]["state"], found["ending"]["code"]) == ("Failed", "Ended")
        assert await names(url, state="Ended") == ["train"]


async def test_a_gangs_pods_are_one_event():
    loop = StillLoop(node("n0"))
    loop.put(*gang(20, name="wide", created=time.time())).plan()
    async with loop.served() as url:
        (event,) = (await ask(url, "workload", namespace="team", name="wide"))["events"]
    assert (event["podCount"], len(event["pods"])) == (20, 8)


async def test_a_tenant_is_told_no_name_of_another_namespace_even_after_somebody_who_is(
    monkeypatch,
):
    monkeypatch.setattr(shared, "_FRESH_FOR", 3600)
    loop, now = await preempted(), time.time()
    loop.apply(updates.PutNode(node("n1")), updates.SetNamespace("secret", {}))
    loop.put(pod(namespace="secret", name="plain", on="n1")).plan()
    loop.add_service("secret/chat")
    loop.add_service("lab/chat")
    loop.audit.scaled(Scale("lab/chat", 1, 2, (), ""), None, "ScaledUp", "Beside secret/chat.")
    for account in Account("borrower", "lab", "ana"), Account("borrower", "secret", "spy"):
        loop.bookkeeper.charges.append(Charge(account, now - 2 * HOUR, now - HOUR, HOUR))
    asked = [
        ("workloads", {}),
        ("workload", {"namespace": "lab", "name": "train"}),
        ("queue", {"name": "borrower"}),
        ("service", {"namespace": "lab", "name": "chat"}),
        ("colours", {}),
    ]
    async with loop.served(middlewares=[namespace_as_token]) as url:
        for path, query in asked:
            assert "secret" in str(await ask(url, path, **query)), path
            seen = str(await ask(url, path, "lab", **query))
            assert not any(word in seen for word in ("secret", "urgent", "spy", "plain")), path

        tables = [await ask(url, "workloads", "lab", q=it) for it in ("urgent", "nothing")]
        assert [(it["matching"], it["others"]["owner"]) for it in tables] == [(0, 1)] * 2
        for path, there, absent in [
            ("workload", {"namespace": "secret", "name": "urgent"}, {"namespace": "nowhere"}),
            ("service", {"namespace": "secret", "name": "chat"}, {"namespace": "nowhere"}),
            ("why", {"namespace": "secret", "subject": "job/urgent"}, {"namespace": "nowhere"}),
            ("queue", {"name": "namespace/secret"}, {"name": "namespace/nowhere"}),
        ]:
            await ask(url, path, **there)
            refusal = await ask(url, path, "lab", 404, **there)
            assert refusal == await ask(url, path, "lab", 404, **there | absent)


async def test_a_parents_page_sums_its_children_by_user_and_says_what_was_not_recorded():
    loop = StillLoop(node("n0"), queues=[queue("org", 4), queue("lab", parent="org"), queue("x")])
    now = loop.bookkeeper.counted_until
    for name, user, days_ago in ("lab", "ana", 0), ("lab", "bo", 3), ("x", "cy", 0):
        end = now - days_ago * DAY
        charge = Charge(Account(name, "team", user), end - HOUR, end, 2 * HOUR, HOUR, cost=7.5)
        loop.bookkeeper.charges.append(charge)
    async with loop.served() as url:
        day = await ask(url, "queue", name="org")
        await loop.views.recorder.sample_queues(time.time())
        month = await ask(url, "queue", name="org", period="month")
    rows = [(it["user"], it["gpuHours"], it["cost"]) for it in day["usage"]["users"]]
    assert rows == [("ana", 3, 7.5)]
    assert (month["usage"]["total"]["borrowedGpuHours"], month["usage"]["total"]["cost"]) == (2, 15)
    assert [it["highest"] for it in day["charts"][0]["lines"]] == [pytest.approx(3), None, None]
    assert month["charts"][0]["lines"][1]["highest"] == 4


async def test_use_is_zero_where_others_were_counted_and_unknown_where_nobody_was():
    usage = Usage(Period(400, 100), until=400)
    usage.add(Charge(Account("ours"), 50, 100, 100))
    usage.add(Charge(Account("theirs"), 300, 400, 100))
    assert await usage.mean_gpus({"ours"}) == [(50, 100, 2), (300, 400, 0)]


@pytest.mark.parametrize(("keeps_highest", "value"), [(True, 3), (False, 2)])
def test_a_series_keeps_gaps_and_forgets_what_is_too_old(keeps_highest, value):
    series = Series({"short": Period(100, 10)}, 1, keeps_highest)
    for at, sample in (0, 9), (110, 1), (115, 3), (120, 5), (130, None), (150, 0):
        series.add(at, [sample])
    expected = [(110, 120, value), (120, 120, 5), (150, 150, 0)]
    assert series.spans("short", 0, since=0, lasts=5) == expected


def test_one_namespaces_flood_of_pods_does_not_push_out_anothers(monkeypatch):
    monkeypatch.setattr(runs, "MOST_ENDED", 100)
    kept = runs.Runs()
    for number, namespace in enumerate(["quiet", *["flood"] * 1000]):
        own = dict.fromkeys(["uid", "pod", "job", "kind", "name", "queue", "user"], str(number))
        kept.put(PodRun(**own, namespace=namespace, created=0, ended=1, ending=Ending.COMPLETED))
    left = [row.namespace for row, _ in kept.ended()]
    assert left[0] == "quiet" and 50 <= len(left) <= 100


async def test_nothing_is_listed_before_the_cluster_is_known():
    loop = StillLoop()
    loop.is_known = False
    async with loop.served() as url:
        for path in "workloads", "workload", "queue", "service", "attention":
            assert (await ask(url, path)).keys() == {"known", "now"}
