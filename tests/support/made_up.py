"""A made-up cluster of any size behind the real pages, with no API server."""

import asyncio
import random
import time
from collections import defaultdict
from contextlib import asynccontextmanager
from types import SimpleNamespace

import msgspec
from aiohttp import web
from msgspec.structs import replace
from prometheus_client import generate_latest

from gpuyard.engine import Engine
from gpuyard.http_server import listening
from gpuyard.kube.api.events import PriorityGate, moment_in_words
from gpuyard.kube.api.objects import PodObject
from gpuyard.kube.api.resources.gpu_pool import PoolObject
from gpuyard.kube.api.scope import Scope
from gpuyard.kube.executors.audit.audit import REGION, Audit, DecisionKind
from gpuyard.kube.executors.audit.log_file import AuditLog
from gpuyard.kube.executors.hardware.gpu_monitor import Activity
from gpuyard.kube.executors.queries.forecaster import Forecaster
from gpuyard.kube.informers.informers import Informers
from gpuyard.model import updates
from gpuyard.model.actions import Scale
from gpuyard.model.health import HEALTH
from gpuyard.model.layouts import Sharing
from gpuyard.model.nodes import ZONE
from gpuyard.model.pods import Assignment
from gpuyard.model.pools import NodeGroup, Pool, group_key
from gpuyard.model.readings import Measure
from gpuyard.model.resources import GPU, MIG
from gpuyard.model.services import Scaler, ServiceReport, Slo
from gpuyard.sandbox.processes import free_ports
from gpuyard.web.metrics import Metrics
from gpuyard.web.server import application
from gpuyard.web.viewer import VIEWER, Viewer
from gpuyard.web.views.routes import Views
from tests.support.hardware import A100, H100, gpu_node, keyed
from tests.support.yard import gang, pod, queue

_TEAMS = {"vision": 0.25, "language": 0.25, "speech": 0.1, "chat": 0.15, "robotics": 0.05}


@web.middleware
async def namespace_as_token(request, handler):
    """Stand in for the API server's reviews: the token `all` sees all, and `lab` that namespace."""
    viewers = {"Bearer all": Viewer(), "Bearer lab": Viewer(frozenset(["lab"]))}
    if request.path.startswith("/api/"):
        if (viewer := viewers.get(request.headers.get("Authorization"))) is None:
            raise web.HTTPUnauthorized
        request[VIEWER] = viewer
    return await handler(request)


class Books:
    """A fake bookkeeper, which holds the charges that a test gives it."""

    def __init__(self):
        self.charges, self.counted_until = [], time.time()

    async def days(self, since, until):
        return [self.charges]


class StillLoop:
    """A fake control loop, whose cluster changes only when a test changes it."""

    def __init__(self, *machines, queues=(), is_shadow=False):
        self.engine = Engine()
        self.informers = Informers(None, None, None, Scope(is_read_only=is_shadow), self.engine)
        self.status, self.audit = self.engine.status, Audit(self.engine.status)
        self.is_ready, self.activity, self._briefs, self._reports = True, None, [], {}
        self.leads, self.another_leads, self.is_known = not is_shadow, False, True
        self.hung_since = None
        self.scalers = SimpleNamespace(
            advice=lambda: list(map(dict, self._briefs)), reports=lambda: self._reports
        )
        self.decisions = self.audit.latest
        self.metrics = Metrics(self, AuditLog(None))
        self.forecaster, self.latest_statuses = Forecaster(self.engine, PriorityGate(), asyncio), {}
        self.bookkeeper, self.history = Books(), None
        self.views = Views(self, self)
        self.audit.readers += self.metrics.count, self.views.recorder.note_decision
        self.apply(updates.SetQueues(queues), *map(updates.PutNode, machines))

    async def as_of(self):
        return self.hung_since or time.time()

    def apply(self, *changes):
        for change in changes:
            self.engine.apply(change, time.time())
        return self

    def put(self, *pods):
        return self.apply(*map(updates.PutPod, pods))

    def plan(self):
        """Plan, and tell each pending pod why it waits, as the controller would."""
        self.engine.schedule(time.time())
        self.latest_statuses = self.engine.explain(time.time())
        for uid, status in self.latest_statuses.items():
            self.tell(uid, status.reason.code, status.describe(moment_in_words))
        return self

    def tell(self, uid, reason, message):
        said = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
        given = {
            "metadata": {"name": uid},
            "spec": {"containers": []},
            "status": {"conditions": [said]},
        }
        self.informers.pods[uid] = msgspec.convert(given, PodObject)

    def add_service(self, key, replicas=2, rate=10.0, ttft=0.3, why=""):
        namespace, name = key.split("/")
        slo = Slo({Measure.TTFT: 0.5})
        scaler = Scaler(namespace=namespace, name=name, slo=slo, max_replicas=4 * replicas)
        self.apply(updates.SetService(scaler, None))
        blank = dict.fromkeys(ServiceReport.__struct_fields__)
        counts = dict.fromkeys(["current", "ready", "desired"], replicas)
        figures = {"request_rate": rate, "latencies": {Measure.TTFT: ttft}}
        self._reports[key] = ServiceReport(**blank | counts | figures)
        brief = {"namespace": namespace, "name": name, "mode": "Scale", "message": why}
        brief |= {f"{state}Replicas": count for state, count in counts.items()}
        self._briefs.append(brief | {"requestsPerSecond": rate, "problems": []})

    def add_pool(self, name, group, nodes, price):
        spec = {"groups": [{"name": group, "maxNodes": 2 * nodes}]}
        figures = {
            "nodes": nodes,
            "arriving": 0,
            "leaving": 0,
            "hourlyCost": f"{nodes * price:.2f}",
        }
        status = figures | {"groups": [figures | {"name": group}]}
        given = {"metadata": {"name": name}, "spec": spec, "status": status}
        self.informers.pools[name] = msgspec.convert(given, PoolObject)
        self.apply(
            updates.SetNodeGroup(Pool(name=name), NodeGroup(name=group, max_nodes=2 * nodes))
        )
        return self.status.node_group(group_key(name, group))

    def exposition(self):
        return generate_latest(self.metrics.registry).decode()

    @asynccontextmanager
    async def served(self, as_if_on="127.0.0.1", middlewares=()):
        (port,) = free_ports(1)
        app = application(self, self.metrics, as_if_on, views=self.views)
        app.middlewares.extend(middlewares)
        async with listening(app, "", "127.0.0.1", port):
            yield f"http://127.0.0.1:{port}"


def busy_cluster(size):
    """Return five teams on so many nodes of 8 GPUs, with something of every kind to show."""
    dice, now = random.Random(4), time.time()
    loop = StillLoop(
        queues=[
            queue(name, round(share * size) * 8, limit=round(share * size) * 12, min_runtime=1e9)
            for name, share in _TEAMS.items()
        ]
    )
    uses = defaultdict(dict)
    for number in range(size):
        machine, pods = _machine(number, dice)
        loop.apply(updates.PutNode(machine))
        for each in pods:
            loop.put(replace(each, created=now - 4, started=now))
            uses[machine.name][each.uid] = dice.choices([0, 0.2, 0.45, 0.7, 0.95], [1, 1, 2, 4, 9])[
                0
            ]
    loop.activity = {node: Activity(now, by_uid) for node, by_uid in uses.items()}
    late = {"queue": "language", "namespace": "language", "created": now - 1500, "gpus": 8}
    loop.put(*gang(max(2, size // 20), name="pretrain-70b", **late))
    sweep = {"queue": "robotics", "namespace": "robotics", "created": now - 240, "gpus": 8}
    loop.put(*(pod(name=f"sweep-{it}", **sweep) for it in range(size // 4)))
    _add_history(loop.plan(), size)
    return loop


def _machine(number, dice):
    name, turn = f"gpu-{number + 1}", number % 20
    labels = {REGION: "eu-west-1", ZONE: f"eu-west-1{'abc'[number % 3]}"}

    def of(team, job, gpus=0, make=pod, **fields):
        named = f"{job}-{dice.randrange(16**4):04x}"
        return make(gpus=gpus, name=named, queue=team, namespace=team, on=name, **fields)

    if turn == 16:
        profiles = (
            [("1g.5gb", "speech")] * 11 + [("2g.10gb", "robotics")] * 4 + [("3g.20gb", "chat")] * 6
        )
        pods = [of(team, "notebook", other={MIG + profile: 1}) for profile, team in profiles]
        return gpu_node(name, layout="all-balanced", labels=labels), pods
    if turn == 17:
        pods = [
            of("speech", "lab", 1, lambda **it: keyed({"gpu-kind": "shared"}, **it))
            for _ in range(19)
        ]
        return gpu_node(name, sharing=Sharing("four-ways", 4), labels=labels), pods
    if turn == 18:
        shares = [of(team, "embed", 0.4) for team in ("chat", "vision") * 3]
        pods = [
            replace(it, assignment=Assignment(name, card // 2)) for card, it in enumerate(shares)
        ]
        return gpu_node(name, labels=labels), [*pods, of("vision", "eval", 4)]
    model = A100 if turn == 19 else H100
    if number % 97 == 10:
        machine = gpu_node(name, 7, model, labels=labels | {HEALTH: "bad"})
        return replace(machine, capacity={GPU: 8}), []
    sizes = dice.choice([[8], [8], [8], [4, 4], [4, 2, 1], [2, 2, 1, 1], [4, 2, 2]])
    teams = dice.choices(list(_TEAMS), list(_TEAMS.values()), k=len(sizes))
    pods = [of(team, "train", gpus) for team, gpus in zip(teams, sizes, strict=True)]
    return gpu_node(name, model=model, labels=labels), pods


def _add_history(loop, size):
    audit, running = loop.audit, [it for it in loop.status.pods.values() if it.is_running]
    why = "84 requests/s arrive. A replica sustains 8."
    loop.add_service("chat/assistant", 12, 84.0, 0.31, why)
    loop.add_service("chat/reranker", 2, 310.5, 0.62)
    group = loop.add_pool("burst", "h100-a", max(1, size // 10), 55.04)
    audit.ordered(
        group.key, group, 2, "Ordered", "Ordered 2 nodes of group h100-a: vision/train needs it"
    )
    audit.changed_node(
        DecisionKind.REPARTITION, "gpu-17", "Reshaped", "gpu-17 now has all-balanced."
    )
    audit.evicted(running[1], "Reclaimed", "It is preempted for chat/assistant of queue chat.")
    scale = Scale("chat/assistant", 10, 12, (), why)
    audit.scaled(scale, "chat", "ScaledUp", f"Scaled Deployment assistant from 10 to 12. {why}")
    audit.bound(running[0])
