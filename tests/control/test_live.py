"""A tenant's day, with no right but `edit` in one namespace, on a real API server."""

import json
from contextlib import suppress

import pytest

from gpuyard.kube.api.people import GRANTED, TIME_LIMIT, TOP, USER
from gpuyard.kube.api.scope import OPT_IN
from gpuyard.kube.client.rest import ApiError
from gpuyard.kube.controller.admission.policy import policy
from gpuyard.kube.controller.admission.registration import CONFIGURATIONS
from gpuyard.sandbox.manifests import deployment, job, pod
from gpuyard.sandbox.processes import free_ports
from tests.support.live import eventually, gang, nodes
from tests.support.people import Person

DRY_RUN = {"dryRun": "All"}
SLEEP = "--image=app", "--", "sleep", "infinity"


@pytest.fixture
async def ann(live, tmp_path):
    return await Person(live, "ann", tmp_path).bind("edit")


@pytest.fixture
async def bob(live, tmp_path):
    return await Person(live, "bob", tmp_path).bind("edit")


@pytest.fixture
async def guarded(live, ann):
    """Return a function that starts gpuyard with its webhook, once the policy is in force."""
    await live.api.patch(live.path, {"metadata": {"labels": {OPT_IN: "true"}}})
    await live.api.post(CONFIGURATIONS, {"metadata": {"name": "gpuyard"}})
    await live.sandbox.create(*policy(["gpuyard"]))

    async def stamp():
        async with ann.api() as api:
            with suppress(ApiError):
                made = await api.post(f"{live.path}/pods", pod("p", keys={"user": "x"}), DRY_RUN)
                return json.loads(made)["metadata"]["annotations"][USER]

    async def start(*machines, kubeconfig=None):
        await eventually(stamp, None)
        flags = [f"--webhook=127.0.0.1:{free_ports(1)[0]}"]
        await live.start(*machines, flags=flags, kubeconfig=kubeconfig)
        await eventually(stamp, "ann")

    yield start
    live.kill_processes()  # Or a controller would try to register its webhook again.
    await live.api.delete(f"{CONFIGURATIONS}/gpuyard")
    await live.sandbox.kubectl("delete", "-f", "-", given="".join(map(json.dumps, policy([]))))


def jobs_of(live):
    return f"/apis/batch/v1/namespaces/{live.namespace}/jobs"


def annotating(key, value):
    return {"metadata": {"annotations": {key: value}}}


async def conditions_of(live, name):
    status = (await live.get(f"{jobs_of(live)}/{name}"))["status"]
    return {each["type"]: each.get("reason") for each in status.get("conditions", ())}


async def test_tenants_submit_see_the_line_reorder_hold_and_cancel(live, guarded, ann, bob, proxy):
    other = await live.other_namespace("other")
    await live.add_queue("team", userLimit={"gpu": 4})
    await other.add_queue("others", guarantee={"gpu": 2})
    await guarded(*nodes(1, gpus=2), kubeconfig=proxy.kubeconfig)
    await other.create(pod("secret", gpus=2, keys={"user": "spy", "expected-runtime": "1h"}))
    await other.until_running("secret")
    await ann.says("submit", "first", "--gpus=2", "--time-limit=2h", *SLEEP)
    await live.until_waiting("first")
    await ann.says("submit", "second", "--nodes=2", *SLEEP)
    await live.until_waiting("second")
    await bob.says("submit", "newcomer", "--gpus=2", *SLEEP)
    await live.until_waiting("newcomer")

    rows = await ann.jobs()
    assert [(name, it["user"], it["position"], it["gpus"]) for name, it in rows.items()] == [
        ("first", "ann", 1, 2),
        ("newcomer", "bob", 2, 2),
        ("second", "ann", 3, 2),
    ]
    assert [bool(it["estimatedStart"]) for it in rows.values()] == [True, True, False]
    told = [await ann.says(*it) for it in (["jobs"], ["status"], ["why", "second"])]
    assert "unknown" in told[0] and "team" in told[1] and "number 3 in the line" in told[2]
    told.append(json.dumps(await live.get(f"{live.path}/events")))
    assert not any(word in each for each in told for word in ("secret", "spy"))
    assert "Name one with -n" in (await ann.run("jobs", "-A")).output
    assert (await ann.run("jobs", "-n", other.namespace)).code == 1

    before = len(proxy.calls)
    assert "top reorders only your own" in (await bob.run("top", "second")).output
    await ann.says("top", "job/second")
    assert list(await bob.jobs()) == ["second", "newcomer", "first"]
    assert not [it for it in proxy.calls[before:] if it.is_change and "/pods/" in it.path]

    await ann.says("hold", "second")
    await live.until_waiting("second", "Held")
    await other.delete("secret")
    await live.until_running("first")
    assert (await ann.run("cancel", "first", "frist")).code == 2
    assert await live.running("first") == 1
    await ann.says("cancel", "first", "newcomer")
    await ann.says("release", "second")
    await live.until_running("second", 2)
    await live.create(*gang("loose", 2))
    assert "is a part of gang/loose" in (await ann.run("cancel", "loose-0")).output
    await ann.says("cancel", "loose")
    assert await live.pods("loose") == []


async def test_user_cannot_be_forged_or_changed_also_while_the_webhook_is_down(
    live, guarded, ann, bob
):
    async def user_after(made):
        return json.loads(await made)["metadata"].get("annotations", {}).get(USER)

    forged = job(pod("train", keys={"user": "bob"}), 1)
    forged["metadata"]["annotations"] = {USER: "bob"}
    path = f"{jobs_of(live)}/train"
    await guarded(*nodes(1))
    async with ann.api() as as_ann, bob.api() as as_bob:
        assert await user_after(as_ann.post(jobs_of(live), forged)) == "ann"
        assert await user_after(as_ann.patch(path, annotating(USER, None))) == "ann"
        await as_ann.post(
            f"/apis/apps/v1/namespaces/{live.namespace}/deployments", deployment(pod("d"), 1)
        )
        await live.until_running("", 2)
        assert {each["user"] for each in (await ann.jobs()).values()} == {"ann"}

        live.controllers[0].kill()
        forged["metadata"]["name"] = "again"
        for call, *arguments in [
            (as_ann.post, jobs_of(live), forged),
            (as_ann.post, f"{live.path}/pods", pod("p", keys={"user": "bob"})),
            (as_bob.patch, path, annotating(USER, "bob")),
            (as_ann.patch, path, annotating(USER, None)),
            (as_ann.patch, path, annotating(GRANTED, "9h")),
            (as_bob.patch, path, annotating(TOP, "2030-01-01T00:00:00Z")),
        ]:
            with pytest.raises(ApiError, match="gpuyard-no-bypass"):
                await call(*arguments)

        async def as_a_submitter():
            with suppress(ApiError):
                return await user_after(as_ann.post(jobs_of(live), forged, DRY_RUN))

        await ann.bind("gpuyard-submitter")
        await eventually(as_a_submitter, "bob")


async def test_time_limit_ends_each_kind_of_owner_unless_an_administrator_raises_it(
    live, guarded, ann
):
    await live.add_queue("team", maxTimeLimit="6s")
    await guarded(*nodes(1))
    serving = pod("serving", keys={"serving": "true"})
    owners = job(pod("raised"), 1), job(pod("granted"), 1), deployment(pod("notebook"), 1)
    await live.create(*owners, pod("bare"), serving, pod("greedy", keys={"time-limit": "1h"}))
    await live.until_bound("granted")
    await live.api.patch(f"{jobs_of(live)}/granted", annotating(TIME_LIMIT, "1h"))
    await live.until_bound("raised")
    async with ann.api() as api:
        await api.patch(f"{jobs_of(live)}/raised", annotating(TIME_LIMIT, "1h"))

    async def left():
        return sorted(each.metadata.name.split("-")[0] for each in await live.pods())

    await eventually(left, ["granted", "greedy", "serving"])
    ended = dict.fromkeys(["FailureTarget", "Failed"], "TimeLimitExceeded")
    await eventually(lambda: conditions_of(live, "raised"), ended)
    assert await live.events("TimeLimitNear", "raised", "Job")
    assert await live.events("TimeLimitExceeded", "notebook", "Deployment")
    await live.until_waiting("greedy", "InvalidPod", "above its queue's maxTimeLimit of 6 s")
    assert "TimeLimitExceeded" in await ann.says("why", "raised")
    assert 3500 < (await ann.jobs())["granted"]["timeLeftSeconds"] < 3600
