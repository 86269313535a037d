"""The cluster's nodes and queues, and the people who use them."""

import asyncio
from itertools import count

from gpuyard.sandbox import cluster_api, manifests
from gpuyard.sandbox.cluster import Sandbox
from gpuyard.sandbox.kubelet import RUN_FOR, START_AFTER, STOP_AFTER, Kubelet
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import claiming, deployment, pod
from tests.simulation.api_server import stamp
from tests.simulation.store import key_of
from tests.support import operators, reconcilers
from tests.support.live import Live

RACK = {"example.com/rack": "r7"}
GPUS_A_NODE, MOST_MACHINES = 4, 4
GUARANTEES = {"steady": 2, "chat": 2, "vision": 12, "sweeps": 0, "torch": 0, "burst": 0}
"""Each queue has a namespace of its name. Two gangs of `vision` always fit in its guarantee."""
_RENTED = {"key": "rented", "value": "yes", "effect": "NoSchedule"}
"""Only bursts tolerate it, so nothing else can keep a machine of the pool."""
_PREEMPTIBLE = {"preemptible": "true"}


class MemorySandbox(Sandbox):
    """The sandbox's simulated machines, on the in-memory server."""

    def __init__(self, api):
        self.api, self.kubelet = api, Kubelet(api)
        self._addresses = (f"127.64.{it // 256}.{it % 256}" for it in count(1))

    async def define(self, *definitions):
        """The server has every kind from the start."""


class Tenants:
    """Gangs that reclaim, work that borrows, bursts for a pool, callers, and maintenance."""

    def __init__(self, server, sandbox, service, chance, tasks):
        self._server, self._sandbox, self._service = server, sandbox, service
        self._chance, self._tasks, self._serials, self._operators = chance, tasks, count(1), {}
        self._deeds = {
            self._guaranteed_gang: 8,
            self._borrowing_gang: 2,
            self._torch_job: 3,
            self._resize_sweeps: 3,
            self.burst: 2,
            self._callers: 1,
            self.maintenance: 1,
            self._replace_pool: 0.5,
        }

    async def set_up(self):
        for name, gpus in GUARANTEES.items():
            self._create({"kind": "Namespace", "metadata": {"name": name}})
            spec = {"namespaces": [name], "guarantee": {"gpu": gpus}, "minRuntime": "0"}
            self._create(manifests.queue(name, **spec))
        plain = [
            SimulatedNode(f"n{it}", GPUS_A_NODE, labels=RACK if it > 2 else {}) for it in range(5)
        ]
        await self._sandbox.add_nodes(*plain, SimulatedNode("dra", 6, dra=True))
        cluster_api._POLL_INTERVAL = 1.0
        rented = SimulatedNode("", taints=[_RENTED])
        cloud = cluster_api.MachineDeployment(self._sandbox, "burst", "a", rented, 8, 3)
        await cloud.create()
        self._tasks.create_task(cloud.run())
        self.add_pool()
        on_first = {"nodeSelector": {"kubernetes.io/hostname": "n0"}}
        self._create(pod("steady", 2, {"preemptible": "false"}, **on_first), "steady")
        self._create(deployment(pod("chat", annotations={START_AFTER: "3s"}), 1), "chat")
        spec = {"selector": {"app": "chat"}, "ports": [{"port": 80, "targetPort": 8000}]}
        spec |= {"clusterIP": "127.96.0.1", "ipFamilies": ["IPv4"]}
        self._create({"kind": "Service", "metadata": {"name": "chat"}, "spec": spec}, "chat")
        sleeps = {"minReplicas": 0, "zeroAfter": "10s", "service": "chat"}
        sizing = {"maxReplicas": 2, "scaleDownDelay": "5s", "slo": {"latency": "1s"}}
        sizing["metrics"] = {"source": "None", "queries": {"requestRate": "requests"}}
        self._create(manifests.scaler("chat", **sleeps, **sizing), "chat")
        for namespace in "vision", "sweeps":
            self._create(manifests.claim_template("one", manifests.claim_spec()), namespace)
        self._create(deployment(pod("sweep", keys=_PREEMPTIBLE), 4), "sweeps")
        self._create(deployment(claiming("search", "one", keys=_PREEMPTIBLE), 4), "sweeps")

    async def act_forever(self):
        """Do each deed once, so that no storm lacks a feature, and then go on at random."""
        first = self._chance.sample(list(self._deeds), len(self._deeds))
        while True:
            await asyncio.sleep(self._chance.expovariate(1 / 2))
            deeds = first or self._chance.choices(list(self._deeds), list(self._deeds.values()))
            deeds.pop()()

    def resize(self, name, replicas):
        deployments, patch = self._server["deployments"], {"spec": {"replicas": replicas}}
        self._server.patch(deployments, deployments.objects["sweeps", name], patch)

    def _create(self, manifest, namespace=""):
        kind = next(it for it in self._server.kinds.values() if it.name == manifest["kind"])
        return self._server.create(kind, namespace, manifest)

    def _delete_one(self, plural, namespace, most):
        """Delete an object if there are that many, and now and then if there are fewer."""
        there = [each for each in self._server[plural] if key_of(each)[0] == namespace]
        if len(there) > self._chance.choice([most - 1, 0]):
            return self._server.delete(self._server[plural], self._chance.choice(there))
        return None

    def submit(self, namespace, ranks, gpus, run_for=None, keys=None, **spec):
        """Submit a Job that one counted eviction would fail. With no GPUs it has claims."""
        name, stop_after = f"gang{next(self._serials)}x", self._chance.choice(["500ms", "4s"])
        fields = spec | {
            "keys": {"gang-size": str(ranks)} | (keys or {}),
            "annotations": {STOP_AFTER: stop_after} | ({RUN_FOR: run_for} if run_for else {}),
        }
        member = pod(name, gpus, **fields) if gpus else claiming(name, "one", **fields)
        self._create(manifests.job(member, ranks, podFailurePolicy=None, backoffLimit=0), namespace)

    def _guaranteed_gang(self):
        if not self._delete_one("jobs", "vision", most=2):
            self.submit("vision", 3, self._chance.choice([0, 1, 2, 2]))

    def _borrowing_gang(self):
        if not self._delete_one("jobs", "sweeps", most=2):
            run_for = self._chance.choice([None, "20s"])
            self.submit("sweeps", 2, self._chance.choice([0, 1, 2]), run_for, _PREEMPTIBLE)

    def burst(self):
        """Submit a gang that fits only on the pool's nodes, unless the last has yet to finish."""
        jobs = self._server["jobs"]
        for job in (each for each in jobs if key_of(each)[0] == "burst"):
            if not job["status"].get("conditions") and self._chance.random() < 0.8:
                return
            self._server.delete(jobs, job)
        self.submit("burst", 2, 8, "10s", tolerations=[_RENTED])

    def _torch_job(self):
        if deleted := self._delete_one("pytorchjobs", "torch", most=3):
            self._operators.pop(deleted["metadata"]["name"]).cancel()
        else:
            self.add_torch_job()

    def add_torch_job(self):
        name, member = (
            f"torch{next(self._serials)}x",
            pod("", 2, _PREEMPTIBLE, restartPolicy="Never"),
        )
        del member["metadata"]["name"]
        role = {
            "restartPolicy": "Never",
            "template": {it: member[it] for it in ("metadata", "spec")},
        }
        roles = {"Master": role | {"replicas": 1}, "Worker": role | {"replicas": 2}}
        job = operators.resource(
            "kubeflow.org/v1", "PyTorchJob", name, {"pytorchReplicaSpecs": roles}
        )
        live = Live(self._sandbox, "torch")
        path = operators.path_of(live, self._create(job, "torch"))
        self._operators[name] = self._tasks.create_task(
            reconcilers.reconcile_forever(live, path, 1)
        )

    def _resize_sweeps(self):
        self.resize(self._chance.choice(["sweep", "search"]), self._chance.randrange(8))

    def _callers(self):
        self._service.has_callers = not self._service.has_callers

    def maintenance(self):
        if not self._delete_one("gpureservations", "", most=1):
            spec = {"start": stamp(self._chance.uniform(10, 50)), "duration": "24h"}
            spec |= {"gpus": GPUS_A_NODE, "nodeSelector": RACK}
            name = f"rack{next(self._serials)}"
            self._create(operators.resource("gpuyard.io/v1alpha1", "GpuReservation", name, spec))

    def _replace_pool(self):
        """Delete the pool, perhaps with orders under way, and state it again a while later."""
        if self._delete_one("gpupools", "", most=1):
            asyncio.get_running_loop().call_later(self._chance.uniform(1, 20), self.add_pool)

    def add_pool(self):
        allocatable = {"cpu": "96", "memory": "1Ti", "nvidia.com/gpu": "8"}
        group = {
            "name": "a",
            "maxNodes": MOST_MACHINES,
            "node": {"allocatable": allocatable, "taints": [_RENTED]},
            "clusterAPI": {"namespace": "burst", "machineDeployment": "a"},
        }
        self._create(manifests.pool("burst", group, consolidateAfter="5s", queues=["burst"]))
