"""How a plan made on a copy of the cluster differs from what another scheduler really did."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.services.sizing_reasons import explain_size
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.model.actions import Action, Evict, Plan, Repartition, SetQuarantine, Start
from gpuyard.model.pods import Pod
from gpuyard.model.shadow_diff import DiffKind, ShadowDiff
from gpuyard.model.statuses import PendingStatus
from gpuyard.model.units import counted, some


def of_plan(real: Cache, copy: Cache, plan: Plan) -> list[ShadowDiff]:
    """Return what the copy's plan does that was not really done."""
    return [diff for action in plan.actions if (diff := _of_action(real, copy, action))]


def of_waits(
    real: Cache,
    uids: Iterable[str],
    statuses: Mapping[str, PendingStatus],
    clock: Callable[[float], str],
) -> list[ShadowDiff]:
    """Return a difference for each workload of these pods, which run but wait in the copy."""
    by_workload: dict[Workload, list[Pod]] = defaultdict(list)
    for uid in (each for each in uids if each in statuses):
        by_workload[real.workloads.of_pod[uid]].append(real.pods.by_uid[uid])
    found = []
    for pods in by_workload.values():
        why = statuses[pods[0].uid].describe(clock)
        found.append(
            _about(real, DiffKind.WAIT, pods, f"not have started {_count(pods)} yet. {why}")
        )
    return found


def of_services(real: Cache) -> list[ShadowDiff]:
    found = []
    for key, service in real.services.by_key.items():
        if (target := service.target) and service.desired not in (None, target.replicas):
            sizes = f"{counted(service.desired or 0, 'replica')}, and not {target.replicas:,}"
            message = f"It would run {sizes}. {explain_size(service)}"
            found.append(ShadowDiff(DiffKind.SCALE, key, message, sizes))
    return found


def _of_action(real: Cache, copy: Cache, action: Action) -> ShadowDiff | None:
    match action:
        case Start(pods=pods):
            really, where = [real.pods.by_uid[pod.uid] for pod in pods], _nodes(pods)
            if any(pod.is_waiting for pod in really):
                return _about(
                    real, DiffKind.START, pods, f"have started {_count(pods)} on {where}."
                )
            if not _is_as_good(real, really, copy, pods):
                words = f"have put {_count(pods)} on {where}, and not on {_nodes(really)}."
                return _about(real, DiffKind.PLACE, pods, words)
        case Evict(pods=pods):
            return _about(
                real, DiffKind.EVICT, pods, f"have evicted {_count(pods)}. {action.message}"
            )
        case Repartition(node=node, repartition=record):
            message = f"It would have changed the GPUs to {record.layout}."
            return ShadowDiff(DiffKind.REPARTITION, node, message, str(record.layout))
        case SetQuarantine(node=node, quarantine=quarantine) if quarantine:
            message = f"It would have quarantined the node: {quarantine.why}."
            return ShadowDiff(DiffKind.QUARANTINE, node, message)
    return None


def _is_as_good(real: Cache, really: Sequence[Pod], copy: Cache, ours: Sequence[Pod]) -> bool:
    """Nodes that are alike, and end up as full, differ only in their names."""

    def outcome(cache: Cache, pods: Sequence[Pod]) -> object:
        table, nodes = cache.node_table, [cache.nodes.observed[pod.node] for pod in pods]
        domains = [len({it.label(level[0]) for it in nodes}) for level in table.index.levels]
        loads = ((it.gpu_model, it.cards, table.allocated_gpu[table.rows[it.name]]) for it in nodes)
        return Counter(loads), domains

    is_same = sorted(pod.node for pod in ours) == sorted(pod.node for pod in really)
    return is_same or outcome(real, really) == outcome(copy, ours)


def _about(real: Cache, kind: DiffKind, pods: Collection[Pod], words: str) -> ShadowDiff:
    first, uids = next(iter(pods)), tuple(pod.uid for pod in pods)
    subject = f"{first.namespace}/{real.workloads.of_pod[first.uid].name}"
    return ShadowDiff(kind, subject, f"It would {words}", min(uids), uids)


def _count(pods: Collection[Pod]) -> str:
    return counted(len(pods), "pod")


def _nodes(pods: Collection[Pod]) -> str:
    return some(sorted({pod.node for pod in pods}))
