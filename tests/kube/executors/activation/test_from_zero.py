"""The controller and `gpuyard activator` together, with callers that use the Service's address."""

import asyncio
import time
from collections import Counter

import aiohttp

from gpuyard.kube.api.pauses import set_paused
from gpuyard.kube.api.routes import POD_LABEL, REPORT_PATH
from gpuyard.kube.api.services import DISCOVERY, OUR_SLICES
from gpuyard.kube.executors.activation.steering import SETTLE
from gpuyard.model.pause import Pause
from gpuyard.sandbox.kubelet import START_AFTER, STOP_AFTER
from gpuyard.sandbox.manifests import container, deployment, pod, scaler
from gpuyard.sandbox.model_server import SERVE
from tests.support.command import gpuyard
from tests.support.echo import CONTAINER, GRPC, HTTP, Caller, Echo, Text
from tests.support.live import FAST, eventually, nodes

ASLEEP = {"slo": {"latency": "10s"}, "minReplicas": 0, "maxReplicas": 1, "scaleDownDelay": "1s"}


def replicas(name="chat", count=0, annotations=None, **fields):
    stated = {SERVE: "llama-3.1-8b-h200"} | (annotations or {})
    return deployment(pod(name, annotations=stated, **fields), count)


def sleeper(name="chat", **more):
    return scaler(name, **ASLEEP | {"service": name} | more)


async def slices(live):
    path = f"{DISCOVERY}/namespaces/{live.namespace}/endpointslices"
    return (await live.api.get(path, dict, OUR_SLICES))["items"]


async def conditions(live):
    return [it["conditions"] for each in await slices(live) for it in each["endpoints"]]


async def until_in_path(live, count=1):
    async def listed():
        return sum(each["ready"] for each in await conditions(live))

    await eventually(listed, count)


async def send(url, count=1, apart=0.0):
    """Send each request once, on a connection of its own. Count the statuses and the errors."""

    async def one(turn):
        await asyncio.sleep(turn * apart)
        try:
            async with session.post(f"{url}/v1/completions", json={"max_tokens": 1}) as response:
                await response.read()
                return response.status
        except aiohttp.ClientError as error:
            return repr(error)

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(90)
    ) as session:
        return Counter(await asyncio.gather(*map(one, range(count))))


async def load_of(flag, figure):
    async with aiohttp.request("GET", f"http://{flag.partition('=')[2]}{REPORT_PATH}") as response:
        return sum(each[figure] for each in (await response.json())["routes"].values())


async def test_no_request_is_lost_at_zero_or_as_the_last_replica_leaves_and_warm_ones_go_direct(
    live,
):
    _, flag = await live.start_activator()
    await live.start(*nodes(1), flags=[*FAST, flag])
    url = await live.sandbox.expose("chat", live.namespace)
    service = await live.get(f"{live.path}/services/chat")
    await live.create(replicas(annotations={START_AFTER: "1s", STOP_AFTER: "1s"}), sleeper())
    await until_in_path(live)
    assert await live.pods() == []

    assert await send(url, 1000) == {200: 1000}
    assert "from 0 to 1. It has no replica for the" in (await live.events("ScaledUp"))[0]

    await until_in_path(live, 0)
    arrived = await load_of(flag, "arrived")
    assert await send(url, 100) == {200: 100} and await load_of(flag, "arrived") == arrived

    async def is_leaving():
        return any(each.metadata.deletion_timestamp for each in await live.pods())

    await live.api.patch(f"{live.scalers}/chat", {"spec": {"zeroAfter": "100ms"}})
    await eventually(is_leaving)
    assert await slices(live)
    assert await send(url, 1000, apart=0.002) == {200: 1000}
    assert await live.get(f"{live.path}/services/chat") == service


async def test_no_request_is_lost_while_the_controller_fails_over(live):
    _, flag = await live.start_activator()
    leader = await live.start(*nodes(1), flags=[*FAST, flag])
    url = await live.sandbox.expose("chat", live.namespace)
    await live.create(replicas(), sleeper())
    await until_in_path(live)
    await live.start(flags=[*FAST, flag])

    leader.kill()
    assert await send(url, 1000, apart=0.002) == {200: 1000}
    await until_in_path(live, 0)


async def test_one_request_wakes_it_between_rounds_through_activators_that_are_pods(live):
    started = []

    class Running:
        def __init__(self, _, address, __):
            self.address = address

        async def __aenter__(self):
            started.append((await live.start_activator(self.address))[0])

        async def __aexit__(self, *_):
            pass

    live.sandbox.kubelet.images |= {"activator": Running, "echo": Echo()}
    ours = await live.other_namespace("ours")
    await live.start(*nodes(1), flags=["--scrape-interval=1m", f"--activator={ours.namespace}/a"])
    found_by = {"labels": {POD_LABEL: "a"}, "containers": [container() | {"image": "activator"}]}
    ports = [{"name": "http", "port": HTTP}, {"name": "grpc", "port": GRPC, "targetPort": "grpc"}]
    service = {"metadata": {"name": "chat"}, "spec": {"selector": {"app": "chat"}, "ports": ports}}
    await live.api.post(f"{live.path}/services", service)
    await live.create(replicas(containers=[CONTAINER]), sleeper())
    await ours.create(pod("first", **found_by), pod("second", **found_by))
    await live.create(pod("impostor", 0, labels={POD_LABEL: "a"}))
    await until_in_path(live, 2)

    await ours.delete("first")
    await until_in_path(live, 1)
    (second,) = await ours.pods("second")
    assert (await slices(live))[0]["endpoints"][0]["addresses"] == [second.status.pod_ip]
    host = (await live.get(f"{live.path}/services/chat"))["spec"]["clusterIP"]
    with Caller(host, GRPC) as caller:
        assert await caller.say(Text("hello"), timeout=20) == Text("hello")
        async with caller.talk.open() as call:
            await call.send_request()
            await until_in_path(live, 0)
            until = time.monotonic() + 1.5 * SETTLE  # Without a caller, it goes after SETTLE.
            while time.monotonic() < until:
                assert {"ready": False, "serving": True, "terminating": True} in await conditions(
                    live
                )
                await call.send_message(Text("more"))
                assert await call.recv_message() == Text("MORE")
                await asyncio.sleep(0.2)
            await call.end()
    await eventually(lambda: slices(live), [])


async def test_refused_service_is_woken_and_one_with_no_activator_stays_awake(live):
    activator, flag = await live.start_activator()
    await live.start(*nodes(1), flags=[*FAST, flag])
    for name, spec in ("headless", {"clusterIP": "None"}), ("astray", {"selector": {"app": "b"}}):
        spec = {"selector": {"app": name}, "ports": [{"port": HTTP}]} | spec
        await live.api.post(f"{live.path}/services", {"metadata": {"name": name}, "spec": spec})
    await live.sandbox.expose("chat", live.namespace)
    reasons = {
        "headless": "ServiceHeadless",
        "astray": "ServiceMismatch",
        "missing": "ServiceNotFound",
        "chat": "NetworkPolicyBypassed",
    }
    made = [each for it in reasons for each in (replicas(it), sleeper(it, zeroAfter="100ms"))]
    await live.sandbox.create(*made, namespace=live.namespace)
    await until_in_path(live)

    policies = f"/apis/networking.k8s.io/v1/namespaces/{live.namespace}/networkpolicies"
    await live.api.post(policies, {"metadata": {"name": "deny"}, "spec": {"podSelector": {}}})
    for name, reason in reasons.items():
        await live.until_problem(name, reason, "It keeps one replica.")
        await live.until_running(name)
    await until_in_path(live, 0)

    activator.kill()
    await live.api.delete(policies)
    await live.until_problem("chat", "NoActivator")
    assert await live.running() == 4 and await live.events("ScaledDown") == []


async def test_service_is_restored_by_leave_and_when_its_scaler_lets_go_of_it(live):
    _, flag = await live.start_activator()
    controller = await live.start(*nodes(1), flags=[*FAST, flag])
    names = "chat", "edited", "deleted", "stopped"
    urls = [await live.sandbox.expose(name, live.namespace) for name in names]
    made = [each for name in names for each in (replicas(name, nodeName="n0"), sleeper(name))]
    await live.sandbox.create(*made, namespace=live.namespace)
    await until_in_path(live, 4)
    try:
        await set_paused(live.api, [Pause.SCALING], True)
        await until_in_path(live, 0)
    finally:
        await set_paused(live.api, [Pause.SCALING], False)
    await until_in_path(live, 4)
    await live.api.patch(f"{live.scalers}/stopped", {"spec": {"minReplicas": 1}})
    await eventually(lambda: live.events("ScaledUp"))
    stopped = f"/apis/apps/v1/namespaces/{live.namespace}/deployments/stopped/scale"
    await live.api.patch(stopped, {"spec": {"replicas": 0}})
    await live.until_problem("stopped", "ScaledToZero")
    await live.api.patch(f"{live.scalers}/edited", {"spec": {"service": None}})
    await live.api.delete(f"{live.scalers}/deleted")
    await until_in_path(live, 1)

    controller.kill()
    held = asyncio.create_task(send(urls[0]))
    await eventually(lambda: load_of(flag, "held"), 1)
    leaving = "leave", "-n", live.namespace, f"--kubeconfig={live.sandbox.kubeconfig}"
    left = await asyncio.to_thread(gpuyard, *leaving)
    assert f"Take the activator out of Service {live.namespace}/chat." in left.stdout
    assert await slices(live) == []
    assert await held == {200: 1}


async def test_request_that_comes_just_before_the_last_replica_goes_keeps_it(live):
    _, flag = await live.start_activator()
    await live.start(*nodes(1), flags=[*FAST, flag])
    url = await live.sandbox.expose("chat", live.namespace)
    await live.create(replicas(count=1))
    await live.until_running("chat")
    await live.create(sleeper(zeroAfter="100ms"))
    await until_in_path(live)
    (found,) = await slices(live)
    activator = f"http://{found['endpoints'][0]['addresses'][0]}:{found['ports'][0]['port']}"
    assert await send(activator) == {200: 1}

    await live.api.patch(f"{live.scalers}/chat", {"spec": {"zeroAfter": "1h"}})
    await until_in_path(live, 0)
    assert await live.events("ScaledDown") == await live.events("ScaledUp") == []
    assert await send(url) == {200: 1}
