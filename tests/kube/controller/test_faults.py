"""Teams, a service and a pool, under a seeded run of faults. GPUYARD_FAULTS says how many."""

import asyncio
import os
import random
import signal
from collections import Counter, deque
from contextlib import suppress

import pytest

from gpuyard.kube.api.resources.gpu_pool import POOLS
from gpuyard.sandbox.control_plane import answers
from gpuyard.sandbox.load_generator import generate_load
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import (
    claim_spec,
    claim_template,
    claiming,
    deployment,
    job,
    pod,
    pool,
    scaler,
)
from gpuyard.sandbox.model_server import SERVE
from tests.support import account, clouds
from tests.support.live import FAST, eventually, gang, nodes
from tests.support.proxy import LOSE_REPLY, open_proxy, refusal

FAULTS = int(os.environ.get("GPUYARD_FAULTS", 26))
SEED = int(os.environ.get("GPUYARD_SEED", 1))
KINDS = ["drop", 409, 410, 429, 500, "lose"] * 3 + ["lose", "restart"] + ["kill"] * 4 + ["lag"] * 2
TO_SETTLE = 240
GANGS_AT_ONCE, RANKS = 2, 3
BY_DRA = GANGS_AT_ONCE * RANKS
"""Every gang may happen to ask by DRA, and all of them must then fit on that one node."""
FLAGS = *FAST, "--max-evictions-per-hour=unlimited", "--max-node-removals-per-hour=unlimited"


def has_led(controller):
    return "Ready: managing" in controller.log.read_text()


class Saboteur:
    """A fault that needs a call lies in wait for one that changes something."""

    def __init__(self, live, proxy, spare_proxy, chance):
        self._live, self._chance, self._armed = live, chance, deque()
        self._proxy, self._spare_proxy = proxy, spare_proxy
        """The leader's, and the one for the next standby."""
        self.struck, self._has_struck = Counter(), asyncio.Event()
        proxy.intercept = spare_proxy.intercept = self._intercept

    def start_controller(self, proxy=None):
        kubeconfig = (proxy or self._proxy).kubeconfig
        launched, address = self._live.sandbox.launch_controller(*FLAGS, kubeconfig=kubeconfig)
        self._live.controllers.append(launched)
        return launched, address

    async def _hand_over_to_a_lagging_standby(self, provoke):
        """It misses a bind of the leader's, and its watches still lag when it first plans."""
        leader, leaders_calls = self._live.controllers[-1], self._proxy.calls
        await eventually(lambda: has_led(leader))
        standby, address = self.start_controller(self._spare_proxy)
        await standby.until(lambda: answers(f"{address}/readyz"))
        with self._spare_proxy.lagging(*self._chance.choice([["pods"], ["pods", "jobs"], []])):
            before = len(leaders_calls)
            while not any(call.is_bind for call in leaders_calls[before:]):
                await provoke()
                await asyncio.sleep(0.5)
            leader.handle.send_signal(self._chance.choice([signal.SIGTERM, signal.SIGKILL]))
            await leader.ended()
            await provoke()
            await eventually(lambda: has_led(standby))
        self._proxy, self._spare_proxy = self._spare_proxy, self._proxy
        self._note("lag")

    async def strike(self, kind, provoke):
        if kind == "lag":
            return await self._hand_over_to_a_lagging_standby(provoke)
        self._has_struck.clear()
        if kind == "restart":
            plane = self._live.sandbox.control_plane
            plane.running["kube-apiserver"].kill()
            await plane.start_api_server()
        if kind in ("drop", "restart"):
            self._note(kind)
        else:
            self._armed.append(kind)
        while True:
            if kind in ("drop", 410):
                self._proxy.drop_watches()
            await provoke()
            with suppress(TimeoutError):
                async with asyncio.timeout(2):
                    return await self._has_struck.wait()

    async def _intercept(self, call):
        is_report = call.path.endswith(("/events", "/status")) and "claims/" not in call.path
        is_deed = call.is_change and not is_report
        if not (self._armed and ("watch" in call.query if self._armed[0] == 410 else is_deed)):
            return None
        self._note(kind := self._armed.popleft())
        if kind == "kill":
            self._live.controllers[-1].kill()
            self.start_controller()
        return LOSE_REPLY if kind in ("lose", "kill") else refusal(kind)

    def _note(self, kind):
        self.struck[kind] += 1
        self._has_struck.set()


class Tenants:
    """Gangs that reclaim from sweeps, some by DRA, a load that swings, and bursts for the pool."""

    def __init__(self, live, cloud, callers, chance):
        self._live, self._cloud, self._callers, self._chance = live, cloud, callers, chance
        self._jobs = f"/apis/batch/v1/namespaces/{live.namespace}/jobs"
        self.gangs, self.bursts, self._made, self._burst = deque(), 0, 0, []

    async def go_on(self):
        self._callers.rate = self._chance.choice([2, 40])
        if len(self.gangs) == GANGS_AT_ONCE:
            path = f"{self._jobs}/{self.gangs.popleft()}"
            await self._live.api.delete(path, {"propagationPolicy": "Background"})
        else:
            self._made += 1
            self.gangs.append(name := f"gang{self._made}x")
            keys = {"queue": "vision", "gang-size": str(RANKS)}
            sizes = [pod(name, gpus=it, keys=keys) for it in (1, 2)]
            member = self._chance.choice([*sizes, claiming(name, "one", keys=keys)])
            await self._live.api.post(self._jobs, job(member, RANKS))
        if not await self.end_burst() and not self._burst and not await self._cloud.machines():
            self.bursts += 1
            self._burst = gang(f"burst{self.bursts}", 2, gpus=8, keys={"queue": "burst"})
            await self._live.create(*self._burst)

    async def end_burst(self):
        """End the burst if it has started whole, and return whether it had."""
        if not self._burst or await self._live.running("burst") < 2:
            return False
        await self._live.delete(*(each["metadata"]["name"] for each in self._burst))
        self._burst = []
        return True

    async def unsettled(self):
        await self.end_burst()
        live = self._live
        status = (await live.get(f"{POOLS}/burst"))["status"]
        not_whole = [name for name in self.gangs if await live.running(name) != RANKS]
        bound = [it for it in await live.pods() if it.spec.node_name and not it.has_ended]
        used = sum(
            int(it.spec.containers[0].resources.limits.get("nvidia.com/gpu", 1)) for it in bound
        )
        on_dra = [it for it in bound if it.spec.node_name == "dra"]
        allocated = [it for it in await live.claims() if it["status"].get("allocation")]
        found = {
            "gangs within their guarantee, not whole": not_whole,
            "a burst that has not run": self._burst,
            "machines": await self._cloud.machines() or status["nodes"] or status["arriving"],
            "GPUs that the sweep could use": 18 + BY_DRA - used,
            "claims that no pod uses": len(allocated) - len(on_dra),
            "replicas not back at one": await live.running("chat") != 1,
        }
        return {problem: what for problem, what in found.items() if what}

    async def describe(self):
        """Print the pods and their owners, and the gangs' claims and Events, to show the cause."""
        live, of_gangs = self._live, (*self.gangs, "burst")
        listed = [await live.get(path) for path in (self._jobs, f"{live.path}/pods")]
        for each in [*listed[0]["items"], *listed[1]["items"], *await live.claims()]:
            if (name := each["metadata"]["name"]).startswith("gang"):
                print(name, each["spec"].get("nodeName"), each["status"])
        for each in await live.pods():
            why = None if each.spec.node_name else each.condition("PodScheduled")
            print(each.metadata.name, each.spec.node_name or "waits:", why and why.message)
        for each in (await live.get(f"/apis/apps/v1/namespaces/{live.namespace}/replicasets"))[
            "items"
        ]:
            print(each["metadata"]["name"], each["spec"]["replicas"], each["status"])
        for each in (await live.get(f"{live.path}/events"))["items"]:
            if (name := each["involvedObject"]["name"]).startswith(of_gangs):
                print(each["lastTimestamp"], name, each["reason"], each["message"])


@pytest.fixture
async def spare_proxy(sandbox, tmp_path):
    async with open_proxy(sandbox.control_plane, tmp_path / "spare", account.USER) as opened:
        yield opened


async def test_faults_cost_no_work_and_no_money_and_it_settles(live, proxy, spare_proxy):
    chance, cloud = random.Random(SEED), clouds.ClusterApiCloud(live)
    saboteur = Saboteur(live, proxy, spare_proxy, chance)
    await live.sandbox.add_nodes(*nodes(3, gpus=6), SimulatedNode("dra", gpus=BY_DRA, dra=True))
    for name, gpus in {"vision": 12, "speech": 5, "burst": 0}.items():
        await live.add_queue(name, guarantee={"gpu": gpus})
    speech = {"queue": "speech"}
    group = {"name": "a", "maxNodes": 8, "node": clouds.NODE} | cloud.spec
    async with clouds.running(cloud):
        await live.create(
            pod("protected", gpus=2, keys=speech | {"preemptible": "false"}),
            deployment(pod("chat", keys=speech, annotations={SERVE: "triton-50ms"}), 1),
            scaler("chat", slo={"latency": "250ms"}, maxReplicas=3, scaleDownDelay="1s"),
            pool("burst", group, consolidateAfter="0", queues=["burst"]),
        )
        saboteur.start_controller()
        await live.until_running("", 2)
        (protected,) = await live.pods("protected")
        yielding = speech | {"preemptible": "true"}
        await live.create(
            claim_template("one", claim_spec()),
            deployment(pod("sweep", keys=yielding), 16),
            deployment(claiming("search", "one", keys=yielding), BY_DRA),
        )
        url = await live.sandbox.expose("chat", live.namespace)
        async with generate_load(f"{url}/v2/models/chat/infer", 2) as callers:
            tenants = Tenants(live, cloud, callers, chance)
            rounds = (chance.sample(KINDS, len(KINDS)) for _ in range(FAULTS // len(KINDS) + 1))
            for kind in [kind for each in rounds for kind in each][:FAULTS]:
                async with asyncio.timeout(TO_SETTLE):
                    await saboteur.strike(kind, tenants.go_on)
            callers.rate = 0.5
            try:
                await eventually(tenants.unsettled, {}, patience=TO_SETTLE)
            except pytest.fail.Exception:
                await tenants.describe()
                raise

    calls = proxy.calls + spare_proxy.calls
    print(f"{saboteur.struck}, {tenants.bursts} bursts, {len(calls):,} calls")
    assert saboteur.struck.total() == FAULTS
    assert live.sandbox.kubelet.refusals == []
    assert len(cloud.launched) == 2 * tenants.bursts > 0
    evicted = {call.pod for call in calls if call.path.endswith("/eviction")}
    (still,) = await live.pods("protected")
    assert evicted and "protected" not in evicted and still.metadata.uid == protected.metadata.uid
