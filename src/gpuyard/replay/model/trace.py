"""What a replay is given: nodes, jobs and services, with a future hidden from the engine."""

import math
from collections.abc import Iterable

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from gpuyard.model.advance_reservations import AdvanceReservation
from gpuyard.model.constraints import Constraints
from gpuyard.model.disruption import DisruptionPolicy
from gpuyard.model.gpus import GPU_MODEL, base_model
from gpuyard.model.layouts import Sharing
from gpuyard.model.nodes import CARD_MODEL, Node
from gpuyard.model.pods import PodRequirements
from gpuyard.model.pools import Pool
from gpuyard.model.queues import Queue
from gpuyard.model.resolved_requests import least_resolved
from gpuyard.model.resources import CARD, CPU, GPU, MEMORY, MIG, PODS, Request
from gpuyard.model.selectors import HOSTNAME, AnyOf, Labels
from gpuyard.model.services import Scaler
from gpuyard.model.settings import Settings
from gpuyard.model.units import LARGEST_QUANTITY
from gpuyard.replay.model.baselines import FixedSettings, KedaSettings
from gpuyard.replay.model.changes import Change
from gpuyard.replay.model.runs import Run
from gpuyard.replay.model.traffic import TICK, Traffic
from gpuyard.simulation.profiles import Profile

DEFAULT_QUEUE = "default"

# Beyond any real machine, so a value above it is a column in the wrong place.
MOST_GPUS_A_NODE = 1024


class Job(Struct, frozen=True, kw_only=True):
    """A job to replay: one pod or a gang. Times are seconds on the replay's clock."""

    name: str
    pod_name: str | None = None
    """What the engine knows its pod or gang as. None is `name`."""
    submit: float
    duration: float | None
    """The seconds of work that it needs. With None it never ends."""
    requirements: PodRequirements
    pods: int = 1
    namespace: str | None = None
    labels: tuple[tuple[str, str], ...] = ()
    queue: str = DEFAULT_QUEUE
    priority: int = 0
    preemptible: bool | None = None
    may_preempt: bool = True
    is_endless: bool = False
    """True for a server, which loses no work to an eviction."""
    retries: int | None = None
    """How many evictions the engine takes its owner to survive. None is any number."""
    is_held: bool = False
    topped_at: float = 0.0
    """When its user last put it first among their own work."""
    expected: float | None = None
    user: str | None = None
    time_limit: float | None = None
    renews_time_limit: bool = False
    """True if each run has the whole limit, as under Slurm."""
    grace_period: float | None = None
    stop_time: float | None = None
    """Either takes the place of the scenario's."""
    keys: tuple[tuple[str, str], ...] = ()
    """The pod keys that have no field here."""
    cancelled: float | None = None
    """The time at which its owner deletes it, unless it has finished."""
    unfinished_work: float | None = None
    """If it never really finished, the seconds of work that it had kept when its history ended.

    `duration` is then the furthest that it had come, which is more if an eviction undid some.
    """
    parts: tuple["Job", ...] = ()
    """The rest of a gang of unlike pods. Only their pods, requirements, labels and keys count."""

    @property
    def pod_namespace(self) -> str:
        return self.namespace or self.queue

    @property
    def all_parts(self) -> tuple["Job", ...]:
        return self, *self.parts

    @property
    def milli_gpu(self) -> int:
        request = self.requirements.request
        own = self.pods * (least_resolved(request) if request.varies else request).milli_gpu
        return own + sum(part.milli_gpu for part in self.parts)


class KvTransfer(Struct, frozen=True):
    """The link of each replica of a pair, and the seconds that each transfer takes besides."""

    bytes_per_second: float
    delay: float


class ServiceTrace(Struct, frozen=True, kw_only=True):
    """An inference service to replay: its scaler, traffic and model server."""

    scaler: Scaler
    traffic: Traffic
    profile: Profile
    requirements: PodRequirements
    queue: str = DEFAULT_QUEUE
    priority: int = 0
    replicas: int | None = None
    """The replicas that are ready at the first request. None is `minReplicas`, or one."""
    start_time: float = 60.0
    grace: float = 120.0
    timeout: float = 60.0
    is_balanced_at_random: bool = False
    hpa_target: float | None = None
    keda: KedaSettings | None = None
    fixed: FixedSettings | None = None
    """The settings of two baselines. None is whatever proves best on this traffic."""
    warm_up: float = 600.0
    """The first seconds of traffic, which the second figure of attainment leaves out."""
    prefill: str | None = None
    """The name of the service that reads its prompts. `traffic` is then that service's."""
    kv_transfer: KvTransfer | None = None

    @property
    def first_size(self) -> int:
        return max(self.scaler.min_replicas, 1) if self.replicas is None else self.replicas

    @property
    def ticks(self) -> int:
        return max(math.ceil((self.traffic.end - self.traffic.begin) / TICK), 1)

    @property
    def after_warm_up(self) -> NDArray[np.bool_]:
        """Return which ticks lie after the warm-up: all, if the traffic is no longer than that."""
        is_after = TICK * np.arange(self.ticks) >= self.warm_up
        return is_after if is_after.any() else ~is_after


def as_one_service(prefill: ServiceTrace, decode: ServiceTrace) -> ServiceTrace:
    """Return a pair as its callers see it. A target that both state is the decode service's."""
    targets = {**prefill.scaler.slo.targets, **decode.scaler.slo.targets}
    name, slo = f"{prefill.scaler.name}+{decode.scaler.name}", decode.scaler.slo
    scaler = replace(decode.scaler, name=name, slo=replace(slo, targets=targets))
    return replace(decode, scaler=scaler)


class StockOut(Struct, frozen=True):
    """A period in which the cloud cannot supply a node group in full."""

    since: float
    until: float
    nodes: int = 0
    """The most nodes that the group can grow to meanwhile. Those that it has already stay."""


class Supply(Struct, frozen=True):
    """How the cloud supplies a node group: the seconds to start a node, and its stock-outs."""

    start_time: float = 300.0
    stock_outs: tuple[StockOut, ...] = ()


class Failure(Struct, frozen=True):
    """A period in which one GPU of a node is broken."""

    node: str
    gpu: int
    since: float
    until: float


class NodeLifetime(Struct, frozen=True):
    """The period in which a node is in the cluster."""

    joins: float = -math.inf
    leaves: float = math.inf

    def share_of(self, start: float, end: float) -> float:
        """Return the share of a period, from 0 to 1, in which the node is there."""
        if start == end:
            return 1.0 if self.joins <= start < self.leaves else 0.0
        return max(0.0, min(end, self.leaves) - max(start, self.joins)) / (end - start)


class Scenario(Struct, frozen=True, kw_only=True):
    """Everything that one replay runs on. Times are in seconds."""

    nodes: list[Node]
    jobs: list[Job]
    lifetimes: dict[str, NodeLifetime] = {}
    """The lifetimes of the nodes that join or leave, by name."""
    actual: dict[str, list[Run]] | None = None
    """The runs that each job really had, where the input tells."""
    until: float | None = None
    """When those runs were last observed."""
    services: list[ServiceTrace] = []
    queues: list[Queue] = []
    pools: list[Pool] = []
    reservations: list[AdvanceReservation] = []
    origin: float | None = None
    """The Unix time of second 0, where the input tells."""
    supplies: dict[str, Supply] = {}
    """The supply of each node group, by its key."""
    failures: list[Failure] = []
    changes: list[Change] = []
    """In order of time."""
    sharings: list[Sharing] = []
    reshape_time: float = 120.0
    checkpoint_interval: float | None = None
    """That of the jobs that state none. With None they lose a whole run to an eviction."""
    restart_cost: float = 60.0
    """How long a job that starts again holds its GPUs before its work goes on."""
    grace_period: float = DisruptionPolicy().grace
    stop_time: float | None = None
    """How long a pod that is told to stop takes. None is its whole grace period."""
    recreate_time: float = 1.0
    """From when a job's pods have stopped until it has new ones: the Job controller's batching."""
    failure_backoff: float = 10.0
    """The same after a job's first failure. The Job controller doubles it for each further one."""
    settings: Settings = Settings()

    @property
    def most_gpus(self) -> int:
        """Return the GPUs that the cluster would have with every pool at its largest."""
        groups = (group for pool in self.pools for group in pool.groups)
        return self.gpus + sum(it.max_nodes * it.template.cards for it in groups if it.template)

    @property
    def gpus(self) -> int:
        return sum(node.cards for node in self.nodes)

    def mean_gpus(self, start: float, end: float) -> float:
        lifetimes = ((node, self.lifetimes.get(node.name, NodeLifetime())) for node in self.nodes)
        return sum(node.cards * lifetime.share_of(start, end) for node, lifetime in lifetimes)


def unbounded(node: Node) -> Node:
    """Return the node with no limit on the CPU, memory or pods that it does not state."""
    unstated = dict.fromkeys([CPU, MEMORY, PODS], LARGEST_QUANTITY) | {GPU: 0}
    return replace(node, allocatable={**unstated, **node.allocatable})


def machine(
    name: str,
    gpus: int,
    model: str | None = None,
    cpu: int | None = None,
    memory: int | None = None,
    labels: Labels | None = None,
) -> Node:
    """Return a node with this many whole GPUs. CPU is in millicores, and memory in bytes."""
    stated = {key: n for key, n in {GPU: gpus, CPU: cpu, MEMORY: memory}.items() if n is not None}
    labels = {HOSTNAME: name, **({GPU_MODEL: model} if model else {}), **(labels or {})}
    return unbounded(Node(name=name, allocatable=stated, labels=labels))


def requirements_of(
    milli_gpu: int,
    cpu: int = 0,
    memory: int = 0,
    models: Iterable[str] = (),
    mig: str | None = None,
) -> PodRequirements:
    """Return one pod's requirements. With a MIG profile, its GPUs are partitions of that."""
    gpus, fraction = divmod(milli_gpu, CARD)
    request = Request.of({CPU: cpu, MEMORY: memory, MIG + mig if mig else GPU: gpus}, fraction)
    if models := sorted(set(map(base_model, models))):
        return PodRequirements(request, Constraints(nodes=(AnyOf.labelled(CARD_MODEL, *models),)))
    return PodRequirements(request)
