"""Usage and the history, through restarts and outages."""

import asyncio
import json
import random
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from gpuyard.history.database import Database
from gpuyard.history.settings import HistorySettings, HistoryUnavailable
from gpuyard.kube.api.events import timestamp
from gpuyard.kube.api.job_rows import JobList
from gpuyard.kube.api.queries import ask
from gpuyard.kube.api.resources.roles import roles
from gpuyard.kube.api.usage_rows import UsageReport
from gpuyard.kube.executors.accounting import history_writer, ledgers
from gpuyard.kube.executors.accounting.history_writer import UNWRITTEN, HistoryWriter
from gpuyard.kube.executors.accounting.ledgers import PastDays, Saved
from gpuyard.limits import LARGEST_USAGE_A_DAY
from gpuyard.model.nodes import PRICE
from gpuyard.model.pod_runs import PodRun
from gpuyard.model.usage import DAY, HOUR, Account, Charge
from gpuyard.sandbox.manifests import job, pod
from tests.support import account, yard
from tests.support.command import gpuyard
from tests.support.live import eventually, nodes
from tests.support.postgres import PASSWORD


def busy_day(users, day=0):
    """Each user has work in a third of the day's hours."""
    chance = random.Random(users)
    accounts = [
        Account(f"queue-{n % 10}", f"team-{n % 20}", f"{chance.getrandbits(40):x}@example.com", "H")
        for n in range(users)
    ]
    return [
        Charge(each, start, start + HOUR, *(9999 * chance.random() for _ in range(5)))
        for each in accounts
        for start in range(day, day + DAY, 3 * HOUR)
    ]


@pytest.mark.parametrize(("users", "are_all_named"), [(5, True), (500, True), (2000, False)])
def test_day_of_any_size_fits_and_keeps_each_queues_total(users, are_all_named):
    packed = ledgers.pack_charges(charges := busy_day(users), LARGEST_USAGE_A_DAY)
    kept, totals = ledgers.unpack(packed, list[Charge]), Counter()
    for sign, each in *((1, it) for it in charges), *((-1, it) for it in kept):
        totals[each.account.queue] += sign * each.gpu_seconds
    assert len(packed) <= LARGEST_USAGE_A_DAY and max(map(abs, totals.values())) < 0.1
    assert all(each.account.user for each in kept) == are_all_named


def test_stored_charge_keeps_opening():
    stored = ledgers.pack([[["vision", "team", "ada", "H100"], 10, 20, 1, 2, 3, 4, 5]])
    (it,) = ledgers.unpack(stored, list[Charge])
    assert (it.account.user, it.start, it.end) == ("ada", 10, 20)
    assert (it.guaranteed, it.borrowed, it.lost, it.unpriced, it.cost) == (1, 2, 3, 4, 5)
    assert ledgers.unpack(stored[:-9], list[Charge]) == []


async def test_fullest_month_fits_one_object_and_gives_way_a_year_later(live):
    full = {day * DAY: random.randbytes(LARGEST_USAGE_A_DAY) for day in range(31)}
    await ledgers.write_ledger(live.api, "gpuyard-usage-01", Saved(None, b"", full))
    assert not await (days := PastDays(live.api)).add(DAY, [])
    assert await days.add(366 * DAY, busy_day(1, 366 * DAY))
    assert list(await PastDays(live.api).between(0, 400 * DAY, 400 * DAY)) == [366 * DAY]
    assert len((await ledgers.read_ledger(live.api, "gpuyard-usage-01")).days) == 1


async def test_outage_drops_only_the_oldest_ended_runs_beyond_the_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(history_writer, "MOST_UNWRITTEN_RUNS", 3)
    (file := tmp_path / "history.db").write_text("This is no database, though it is long enough.")
    cluster, settings = yard.Yard(yard.nodes(1)), HistorySettings(f"sqlite:///{file}", DAY)
    leading = SimpleNamespace(check_may_write=lambda: None)
    (writer := HistoryWriter(leading, cluster.engine, SimpleNamespace(), settings)).begin()
    cluster.started(yard.pod(name="running"))
    cluster.delete(cluster.started([yard.pod(name=f"p{number}") for number in range(5)]))
    with pytest.raises(HistoryUnavailable, match="not a database"):
        await writer.read(Database.usage_days)
    file.write_text("")
    kept = await writer.read(lambda database: database.pods_between(0, 9))
    assert {it.pod for it in kept} == {"running", "p2", "p3", "p4"}
    assert (writer.lost, writer.unwritten) == (2, 0)


async def command(kubeconfig, *arguments):
    done = await asyncio.to_thread(gpuyard, *arguments, f"--kubeconfig={kubeconfig}", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


async def has_run(live, name, started, ended, gpus, user):
    """Leave a pod as one that ran while no controller did."""
    await live.create(pod(name, gpus, {"user": user}, nodeName="n0"))
    await live.until_running(name)
    bound = {"type": "PodScheduled", "status": "True", "lastTransitionTime": timestamp(started)}
    status = {"conditions": [bound]}
    if ended:
        state = {"terminated": {"exitCode": 0, "finishedAt": timestamp(ended)}}
        main = {"name": "main", "image": "i", "imageID": "", "ready": False, "restartCount": 0}
        status |= {"phase": "Succeeded", "containerStatuses": [main | {"state": state}]}
    await live.api.patch(f"{live.path}/pods/{name}/status", {"status": status})


async def test_usage_fills_a_gap_counts_nothing_twice_and_names_no_other_team(live, tmp_path):
    other, now = await live.other_namespace("other"), int(time.time())
    await live.sandbox.add_nodes(*nodes(1))
    await live.api.patch("/api/v1/nodes/n0", {"metadata": {"labels": {PRICE: "16"}}})
    await live.add_queue("vision", namespaces=[f"{live.namespace}*"], guarantee={"gpu": 2})
    await has_run(live, "done", now - 72 * HOUR, now - 48 * HOUR, 4, "ada")
    await has_run(other, "going", now - 25 * HOUR, None, 1, "bo")
    await ledgers.write_ledger(live.api, ledgers.TODAY, Saved(now - 60 * HOUR, b"", {}))

    async def by_user():
        period = {"since": "0", "until": str(now)}
        report = await ask(live.api, None, "usage", UsageReport, by="user", **period)
        return {it.user: (it.gpu_hours, it.guaranteed_gpu_hours, it.cost) for it in report.usage}

    expected = {"ada": (48, 24, 96), "bo": (25, 25, 50)}
    expected = {user: pytest.approx(figures, abs=0.01) for user, figures in expected.items()}
    first = await live.start()
    assert await by_user() == expected
    first.kill()
    await live.delete("done")
    await live.start(flags=[f"--history={(url := f'sqlite:///{tmp_path}/history.db')}"])
    assert await by_user() == expected
    await eventually(lambda: len(Database(url).usage_days()) >= 2)
    assert await by_user() == expected

    rules = next(it for it in roles() if it["metadata"]["name"] == "gpuyard-tenant")["rules"]
    about = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "asks"}}
    subjects = [{"kind": "ServiceAccount", "name": "default", "namespace": live.namespace}]
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "asks"}
    binding = about | {"kind": "RoleBinding", "subjects": subjects, "roleRef": role}
    await live.sandbox.create(
        about | {"kind": "Role", "rules": rules}, binding, namespace=live.namespace
    )
    tenant = await account.kubeconfig_of(live.sandbox, live.namespace, "default")
    chosen = "config", "set-context", "--current", f"--namespace={live.namespace}"
    await live.sandbox.kubectl(f"--kubeconfig={tenant}", *chosen)
    report = await command(tenant, "usage", "--since=7d")
    assert [(it["queue"], it["user"]) for it in report["usage"]] == [("vision", "ada")]
    assert [(it["user"], round(it["gpuHours"])) for it in report["restOfQueues"]] == [(None, 25)]
    assert '"bo"' not in json.dumps(report) and other.namespace not in json.dumps(report)


async def test_outage_of_postgresql_stops_no_pod_and_loses_none_across_a_kill(live, postgres):
    flags = [f"--history={postgres.new_database()}"]
    first = await live.start(*nodes(1), flags=flags)
    failing = pod("broken", annotations={"sandbox.gpuyard.io/run-for": "0s"})
    failing["metadata"]["annotations"]["sandbox.gpuyard.io/exit-code"] = "3"
    await live.create(pod("unseen"))
    await live.until_running("unseen")

    async def states():
        found = await ask(live.api, live.namespace, "jobs", JobList, since="0")
        return {each.name: each.state for each in found.jobs}

    async def spilled():
        saved = await ledgers.read_ledger(live.api, UNWRITTEN)
        return [each.name for each in ledgers.unpack(saved.packed, list[PodRun])]

    assert await states() == {"unseen": "Running"}
    postgres.stop()
    try:
        await live.create(job(failing, backoffLimit=0))
        await eventually(spilled, ["broken"])
        report = await ask(live.api, None, "usage", UsageReport, since="0")
        assert report.usage[0].gpu_hours > 0 and "cannot be used" in report.notes[0]
        first.kill()
        await live.sandbox.kubectl("delete", "-n", live.namespace, "job/broken", "pod/unseen")
        await eventually(live.pods, [])
    finally:
        postgres.start()
    await live.start(flags=flags)
    await eventually(states, {"unseen": "Unknown", "broken": "Failed"})
    report = await command(live.sandbox.kubeconfig, "why", "job/broken", "-n", live.namespace)
    (finding,) = report["findings"]
    assert finding["code"] == "Ended" and "exited with 3" in finding["evidence"][-1]
    assert "scheduling goes on" in first.log.read_text() and PASSWORD not in first.log.read_text()
