"""The scenario file, and the flags that override its parts."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuyard.documents import Document, read_documents
from gpuyard.errors import InputError
from gpuyard.files import read_text
from gpuyard.kube.api.resources.gpu_reservation import a_time
from gpuyard.limits import MOST_NODES_A_SCENARIO
from gpuyard.model.nodes import Node
from gpuyard.model.queue_tree import QueueTree
from gpuyard.model.queues import own_queue
from gpuyard.model.settings import Settings
from gpuyard.replay.inputs.changes import warn_of_left_out, with_changes
from gpuyard.replay.inputs.clocks import on_one_clock
from gpuyard.replay.inputs.fields import NOTATION, beside, value
from gpuyard.replay.inputs.gpu_spec import (
    MOST_TIME_SLICES,
    FailureSpec,
    equipped,
    read_failures,
    time_sliced,
)
from gpuyard.replay.inputs.manifests import read_manifests
from gpuyard.replay.inputs.observed import read_runs, with_known_work
from gpuyard.replay.inputs.pool_spec import SupplySpec, read_supplies
from gpuyard.replay.inputs.readers import read_jobs_and_origin, read_nodes
from gpuyard.replay.inputs.reservations import with_reservations
from gpuyard.replay.inputs.service_spec import ServiceSpec, read_services, read_traffic
from gpuyard.replay.inputs.slurm.export import read_export
from gpuyard.replay.inputs.slurm.translate import with_export
from gpuyard.replay.model.trace import MOST_GPUS_A_NODE, NodeLifetime, Scenario, machine

log = logging.getLogger(__name__)

SCENARIO_FILE = "scenario.yaml"
SCENARIO_VERSION = 1

_TimeSlices = Annotated[int, Meta(ge=1, le=MOST_TIME_SLICES)]


class _NodeGroup(Struct, forbid_unknown_fields=True, rename="camel"):
    gpus: Annotated[int, Meta(ge=0, le=MOST_GPUS_A_NODE)]
    count: Annotated[int, Meta(ge=0, le=MOST_NODES_A_SCENARIO)] = 1
    model: str | int | None = None
    cpu: str | int | float | None = None
    memory: str | int | float | None = None
    labels: dict[str, str | int | bool] = {}
    mig: str | None = None
    time_slices: _TimeSlices | None = None


class ScenarioFile(Struct, forbid_unknown_fields=True, rename="camel"):
    """The fields of a scenario, as they are written."""

    version: int = SCENARIO_VERSION
    nodes: str | list[_NodeGroup] | None = None
    jobs: str | None = None
    actual: str | None = None
    actual_until: str | int | float | None = None
    changes: str | None = None
    left_out: dict[str, Annotated[int, Meta(ge=0)]] = {}
    services: list[ServiceSpec] = []
    manifests: list[str] | str = []
    origin: str | int | float | None = None
    node_start_time: str | int | float | None = None
    supply: list[SupplySpec] = []
    failures: list[FailureSpec] = []
    reshape_time: str | int | float = "2m"
    mixed_layouts: bool = False
    time_slicing: list[_TimeSlices] = []
    checkpoint_interval: str | int | float | None = None
    restart_cost: str | int | float | None = None
    grace_period: str | int | float | None = None
    stop_time: str | int | float | None = None
    recreate_time: str | int | float | None = None
    failure_backoff: str | int | float | None = None
    usage_half_life: str | int | float | None = None


def load_scenario(
    source: Path | Document | None,
    nodes: Path | None,
    jobs: Path | None,
    manifests: Sequence[Path] = (),
    resize: Callable[[Scenario], Scenario] = lambda scenario: scenario,
) -> Scenario:
    """Read a scenario. `nodes` and `jobs` replace its own, and `manifests` add to its own.

    `resize` may change the nodes, before anything that depends on them is read.
    """
    document = only_document(source) if isinstance(source, Path) else source
    stated = document.parse(ScenarioFile) if document else ScenarioFile()
    has_own_nodes, has_own_jobs = nodes is None, jobs is None
    if document and isinstance(stated.nodes, str):
        nodes = nodes or beside(document, stated.nodes, "nodes")
    runs = None
    if document and stated.jobs and not jobs:
        jobs = beside(document, stated.jobs, "jobs")
        runs = beside(document, stated.actual, "actual") if stated.actual else None

    text = read_text(jobs) if jobs else ""
    export = read_export(jobs, text) if jobs else None
    own_jobs, origin = (
        read_jobs_and_origin(jobs, text, is_recorded=bool(runs))
        if jobs and not export
        else ([], None)
    )
    listed = read_nodes(nodes) if nodes else []
    machines = [node for node, _ in listed]
    if document and not nodes and isinstance(stated.nodes, list):
        machines = _machines(document, stated.nodes)
    if document:
        names = [stated.manifests] if isinstance(stated.manifests, str) else stated.manifests
        manifests = [*(beside(document, name, "manifests") for name in names), *manifests]
    queues, scalers, pools, reservations = read_manifests(manifests)
    if not (machines or pools or export) or not (jobs or stated.services):
        what = "jobs" if machines or pools else "nodes"
        raise InputError(f"there are no {what} to replay. Give --{what}, or `{what}` in a scenario")
    scenario = Scenario(
        nodes=machines,
        jobs=own_jobs,
        lifetimes={node.name: lifetime for node, lifetime in listed if lifetime != NodeLifetime()},
        actual=read_runs(runs) if runs else None,
        queues=queues,
        pools=pools,
        origin=origin,
        supplies=read_supplies(document, stated.supply, stated.node_start_time, pools),
    )
    if export:
        scenario = with_export(scenario, export)
    elif document and runs:
        until = value(document, NOTATION.seconds, stated.actual_until, "actualUntil")
        scenario = replace(scenario, until=until)
    scenario = resize(with_known_work(scenario))
    if document:
        origin = value(document, a_time, stated.origin, "origin")
        scenario, traffic = on_one_clock(scenario, origin, read_traffic(document, stated.services))
        services = read_services(document, stated.services, scalers, scenario, traffic)
        failures = read_failures(document, stated.failures, scenario.nodes)
        sharings = list(map(time_sliced, stated.time_slicing))
        scenario = replace(scenario, services=services, failures=failures, sharings=sharings)
    scenario = _with_namespaces_queues(scenario)
    if document and stated.changes:
        path = beside(document, stated.changes, "changes")
        scenario = with_changes(scenario, path, has_own_nodes, has_own_jobs)
    warn_of_left_out(stated.left_out if has_own_jobs else {})
    _warn_of_undeclared_queues(scenario)
    scenario = with_reservations(scenario, reservations)
    return _with_times(scenario, document, stated) if document else scenario


def _with_times(scenario: Scenario, document: Document, stated: ScenarioFile) -> Scenario:
    def seconds(given: object, field: str) -> float | None:
        return value(document, NOTATION.seconds, None if given == "never" else given, field)

    def or_usual(given: object, field: str, usual: float) -> float:
        return usual if given is None else seconds(given, field) or 0.0

    half_life = seconds(stated.usage_half_life, "usageHalfLife")
    if half_life == 0:
        raise document.error("it must be above zero", "usageHalfLife")
    usual, reshape_time = Settings(), seconds(stated.reshape_time, "reshapeTime") or 0.0
    return replace(
        scenario,
        reshape_time=reshape_time,
        checkpoint_interval=seconds(stated.checkpoint_interval, "checkpointInterval") or None,
        restart_cost=or_usual(stated.restart_cost, "restartCost", scenario.restart_cost),
        grace_period=or_usual(stated.grace_period, "gracePeriod", scenario.grace_period),
        stop_time=seconds(stated.stop_time, "stopTime"),
        recreate_time=or_usual(stated.recreate_time, "recreateTime", scenario.recreate_time),
        failure_backoff=or_usual(
            stated.failure_backoff, "failureBackoff", scenario.failure_backoff
        ),
        settings=Settings(
            usage_half_life=half_life or usual.usage_half_life,
            repartition_timeout=max(usual.repartition_timeout, 2 * reshape_time),
            mixes_layouts=stated.mixed_layouts,
        ),
    )


def _with_namespaces_queues(scenario: Scenario) -> Scenario:
    """Move jobs that were recorded in no queue to the one that lists their namespace."""
    tree, prefix = QueueTree(scenario.queues), own_queue("")
    own = {job.queue for job in scenario.jobs if job.queue.startswith(prefix)}
    chosen = ((name, *tree.queue_of(name.removeprefix(prefix), None)) for name in own)
    queue_by_name = {name: queue for name, queue, doubt in chosen if queue and not doubt}
    jobs = (
        replace(it, queue=queue_by_name[it.queue]) if it.queue in queue_by_name else it
        for it in scenario.jobs
    )
    return replace(scenario, jobs=list(jobs))


def _warn_of_undeclared_queues(scenario: Scenario) -> None:
    declared = {queue.name for queue in scenario.queues}
    used = {each.queue for each in scenario.jobs} | {each.queue for each in scenario.services}
    others = sorted(name for name in used - declared if not name.startswith(own_queue("")))
    if declared and others:
        listed = ", ".join(map(repr, others[:10]))
        log.warning("No GpuQueue is named %s. Each gets weight 1 and no guarantee.", listed)


def only_document(path: Path) -> Document:
    documents = read_documents(path := path / SCENARIO_FILE if path.is_dir() else path)
    if len(documents) != 1 or not isinstance(documents[0].data, dict):
        raise InputError(
            f"{path}:1:1: a scenario is one YAML mapping with `nodes` and `jobs`. "
            "A CSV file goes after --nodes or --jobs"
        )
    version = documents[0].data.get("version")
    if isinstance(version, int) and version > SCENARIO_VERSION:
        raise documents[0].error("a later gpuyard wrote this. Upgrade to read it", "version")
    return documents[0]


def _machines(document: Document, groups: list[_NodeGroup]) -> list[Node]:
    if (total := sum(group.count for group in groups)) > MOST_NODES_A_SCENARIO:
        raise document.error(f"{total:,} nodes are more than {MOST_NODES_A_SCENARIO:,}", "nodes")
    width = len(str(total))
    machines: list[Node] = []
    for index, group in enumerate(groups):
        cpu = value(document, NOTATION.cpu, group.cpu, "nodes", index, "cpu")
        memory = value(document, NOTATION.memory, group.memory, "nodes", index, "memory")
        model = None if group.model is None else str(group.model)
        labels = {
            key: str(it).lower() if it is True or it is False else str(it)
            for key, it in group.labels.items()
        }
        for _ in range(group.count):
            name = f"node-{len(machines) + 1:0{width}}"
            bare = machine(name, group.gpus, model, cpu, memory, labels)
            try:
                machines.append(equipped(bare, group.mig, group.time_slices))
            except ValueError as error:
                raise document.error(str(error), "nodes", index, "mig") from None
    return machines
