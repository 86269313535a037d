"""A scaler beside others who set its target's replicas, and its schedules, in a live cluster."""

from datetime import datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

from gpuyard.kube.executors.scaling.other_writers import OtherWriters
from gpuyard.sandbox.manifests import deployment, pod, scaler
from gpuyard.sandbox.model_server import SERVE
from tests.support.live import FAST, eventually, nodes

SLO = {"slo": {"latency": "250ms"}, "maxReplicas": 8, "scaleDownDelay": "1s"}


def server(name, replicas=1, **fields):
    return deployment(pod(name, annotations={SERVE: "triton-50ms"}, **fields), replicas)


def path(live, name):
    return f"/apis/apps/v1/namespaces/{live.namespace}/deployments/{name}"


async def replicas(live, name):
    return (await live.get(path(live, name)))["spec"]["replicas"]


async def set_replicas(live, name, count, manager="kubectl"):
    patch = {"spec": {"replicas": count}}
    await live.api.patch(path(live, name), patch, params={"fieldManager": manager})


async def test_only_a_zero_that_somebody_else_set_stays_also_through_a_restart(live):
    first = await live.start(*nodes(2), flags=FAST)
    opened = datetime.now(ZoneInfo("Asia/Kolkata")) - timedelta(hours=1)
    cron = f"{opened.minute} {opened.hour} * * *"
    window = {"cron": cron, "duration": "2h", "timeZone": "Asia/Kolkata", "minReplicas": 2}
    sleepy = SLO | {"minReplicas": 0, "zeroAfter": "1s"}
    await live.sandbox.create(
        *(server(name) for name in ("stopped", "meanwhile", "asleep")),
        *(server(name, 0) for name in ("new", "timed")),
        *(scaler(name, **SLO, minReplicas=2) for name in ("stopped", "meanwhile", "new")),
        scaler("asleep", **sleepy, schedules=[window | {"timeZone": "UTC", "duration": "1m"}]),
        scaler("timed", **sleepy, schedules=[window]),
        scaler("wrong", **SLO, schedules=[window | {"timeZone": "Kolkata"}]),
        namespace=live.namespace,
    )
    await live.until_problem("wrong", "BadField", "schedules.0.timeZone: 'Kolkata' is not an IANA")
    for name in "stopped", "meanwhile", "new", "timed":
        await live.until_scaler(name, "readyReplicas", 2)
    await live.until_scaler("asleep", "currentReplicas", 0)
    await set_replicas(live, "stopped", 0)
    await live.until_problem("stopped", "ScaledToZero", "scaled Deployment stopped to zero")

    first.kill()
    await set_replicas(live, "meanwhile", 0)
    await set_replicas(live, "timed", 0)
    await live.api.patch(f"{live.scalers}/asleep", {"spec": {"minReplicas": 1}})
    await live.start(flags=FAST)
    await live.until_problem("meanwhile", "ScaledToZero")
    await eventually(lambda: replicas(live, "timed"), 2)
    await live.until_scaler("asleep", "readyReplicas", 1)
    assert [await replicas(live, name) for name in ("stopped", "meanwhile")] == [0, 0]

    await set_replicas(live, "stopped", 1)
    await live.until_scaler("stopped", "readyReplicas", 2)
    await live.until_problem("stopped", None)


async def test_a_writer_that_keeps_putting_the_replicas_back_is_named_and_not_fought(live):
    await live.start(*nodes(1), flags=FAST)
    await live.create(server("chat"), scaler("chat", **SLO, minReplicas=3))
    await live.create(server("huge", gpus=9), scaler("huge", **SLO))
    for _ in range(2):
        await eventually(lambda: replicas(live, "chat"), 3)
        await set_replicas(live, "chat", 1, "argocd-controller")
    await live.until_problem("chat", "ReplicasOverwritten", "argocd-controller keeps setting")
    status = await live.until_scaler("chat", "readyReplicas", 1)
    assert (await replicas(live, "chat"), status["desiredReplicas"]) == (1, 3)

    await live.until_problem("huge", "NotServing")
    table = await live.sandbox.kubectl("get", "isc", "huge", "-n", live.namespace)
    assert table.splitlines()[1].split()[-3:-1] == ["False", "NotServing"]

    await live.api.patch(f"{live.scalers}/chat", {"spec": {"minReplicas": 2}})
    await live.until_scaler("chat", "readyReplicas", 2)


def target(count, uid="a"):
    return SimpleNamespace(metadata=SimpleNamespace(uid=uid), spec=SimpleNamespace(replicas=count))


def test_the_wait_doubles_to_a_quarter_of_an_hour_whichever_way_the_writer_sets_it():
    others, now, waits = OtherWriters({}), 0, []
    others.note_read(target(1), False, now)
    for theirs in 1, 9, 1, 9, 1, 9, 1:
        others.note_written(4)
        assert others.note_read(target(theirs), False, now)
        waits.append(next(wait for wait in range(9999) if not others.halts(now + wait)))
        now += waits[-1]
    assert waits == [0, 60, 120, 240, 480, 900, 900]
    assert others.problem("it", now + 59) and not others.problem("it", now + 60)

    others.note_written(4)
    assert others.note_read(target(1), False, now + 3600) and not others.halts(now + 3600)


def test_a_target_that_is_made_anew_with_no_replicas_is_not_stopped():
    others = OtherWriters({"observedTarget": {"uid": "a", "replicas": 0, "stopped": True}})
    others.note_read(target(0), False, 0)
    assert others.halts(0)
    others.note_read(target(0, uid="b"), False, 0)
    assert not others.halts(0)
