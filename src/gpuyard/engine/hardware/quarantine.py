"""Setting faulty nodes aside, moving their work, and taking them back."""

import math
from collections.abc import Iterator, Sequence

from gpuyard.engine.cluster import Cluster
from gpuyard.engine.cycle import Cycle
from gpuyard.engine.hardware.charts import Chart
from gpuyard.model.actions import Alert, Evict, SetQuarantine
from gpuyard.model.health import HEALTH, Fault, Harm, Quarantine
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.resources import GPU
from gpuyard.model.units import counted

_FIRST_PROBATION, _LONGEST_PROBATION = 5.0, 3600.0
_RELAPSE_WITHIN = 6 * 3600.0
_LONGEST_WHY = 300


def examine_nodes(cycle: Cycle) -> bool:
    cluster, charts, before = cycle.cluster, cycle.cluster.charts, len(cycle.actions)
    times = [math.inf]
    # Those that are set aside go first, since one that returns makes room in the budget.
    for name in sorted(charts.to_examine, key=lambda it: (not charts[it].quarantine, it)):
        times += _examine(cycle, cluster.market.nodes[name], charts[name])
    charts.wake_at = min(time for time in times if time > cycle.now)
    for uid in sorted(charts.stranded):
        message = "The pod that held its share of a GPU is gone, so it starts again."
        _restart(cycle, [cluster.pods[uid]] if uid in charts.stranded else [], "GpuLost", message)
    return len(cycle.actions) > before


def budget(cluster: Cluster) -> int:
    share, nodes = cluster.settings.quarantine_budget, cluster.market.nodes.values()
    with_gpus = sum(node.managed and bool(node.cards or node.gpu_model) for node in nodes)
    return max(int(share * with_gpus + 1e-9), share > 0)


def _examine(cycle: Cycle, node: Node, chart: Chart) -> Iterator[float]:
    """Yields the moments at which to look again."""
    cluster, now = cycle.cluster, cycle.now
    # The GPU Operator takes the devices away while it reshapes them.
    is_ours = node.managed and node.name not in cluster.workshop.under_way
    faults, refuses = chart.faults(node) if is_ours else [], is_ours and now < chart.refuses_until
    if not (faults or refuses):
        yield from _recover(cycle, node, chart)
        return
    chart.faulty_since, chart.sound_since = _first(chart.faulty_since, now), None
    is_exempt = refuses or node.labels.get(HEALTH) == "bad"
    if chart.quarantine or is_exempt or _is_within_budget(cycle, node, chart, faults[0]):
        refusal = f"its kubelet refused {counted(len(chart.refusals), 'GPU pod')}"
        _set_aside(cycle, node, chart, faults[0].message if faults else refusal)
        due = [it for it in faults if now >= chart.faulty_since + it.patience]
        if due and due[0].harm >= Harm.UNSAFE:
            _evacuate(cycle, node, chart, due)
    yield from (chart.refuses_until, *(chart.faulty_since + it.patience for it in faults))


def _first(moment: float | None, now: float) -> float:
    return now if moment is None else moment


def _is_within_budget(cycle: Cycle, node: Node, chart: Chart, fault: Fault) -> bool:
    """Many faults at once are more likely to be one fault of whatever reports them."""
    cluster, charts = cycle.cluster, cycle.cluster.charts
    held = (cluster.market.nodes[name] for name in charts.to_examine if charts[name].quarantine)
    spent = sum(it.labels.get(HEALTH) != "bad" and bool(charts[it.name].faults(it)) for it in held)
    if spent < (most := budget(cluster)):
        return True
    if not chart.is_over_budget:
        chart.is_over_budget = True
        cluster.refresh_node(node.name)
        message = (
            f"{node.name} stays in service though {fault.message}: the budget of "
            f"{counted(most, 'node')} is spent. Label it {HEALTH}=bad to set it aside."
        )
        cycle.actions.append(Alert("QuarantineBudgetSpent", message, node.name))
    return False


def _set_aside(cycle: Cycle, node: Node, chart: Chart, why: str) -> None:
    cluster, old = cycle.cluster, chart.quarantine
    since, xids = old.since if old else cycle.now, dict(chart.xids)
    new = Quarantine(since=since, why=why[:_LONGEST_WHY], xids=xids, boot_id=node.boot_id)
    if new == old:
        return
    chart.quarantine, chart.is_over_budget = new, False
    cluster.refresh_node(node.name)
    cycle.actions.append(SetQuarantine(node.name, new, is_news=old is None))
    if old is None:
        has_relapsed = cycle.now < chart.returned_at + _RELAPSE_WITHIN
        chart.relapses = chart.relapses + 1 if has_relapsed else 0
        for kept in cluster.kept_on(node.name):
            cluster.release_room(kept.workload)


def _recover(cycle: Cycle, node: Node, chart: Chart) -> Iterator[float]:
    """A node that keeps failing must stay sound for ever longer."""
    chart.faulty_since, chart.sound_since = None, _first(chart.sound_since, cycle.now)
    probation = min(_FIRST_PROBATION * 8 ** min(chart.relapses, 4), _LONGEST_PROBATION)
    is_vouched_for = node.labels.get(HEALTH) == "ok" or chart.refuses_until >= cycle.now - 1
    if chart.quarantine and not is_vouched_for and cycle.now < chart.sound_since + probation:
        yield chart.sound_since + probation
        return
    if chart.quarantine:
        chart.quarantine, chart.returned_at = None, cycle.now
        cycle.actions += [SetQuarantine(node.name, None, is_news=True)] * node.managed
    chart.is_over_budget = False
    cycle.cluster.charts.to_examine.discard(node.name)
    cycle.cluster.refresh_node(node.name)


def _evacuate(cycle: Cycle, node: Node, chart: Chart, faults: Sequence[Fault]) -> None:
    cluster = cycle.cluster
    tenants = [it for it in cluster.tenants_of(node.name) if it.is_running and it.managed]
    lost = [fault for fault in faults if fault.harm is Harm.LOST]
    holders = {uid for fault in lost for uid in chart.holders.get(fault.device or "", ())}
    cards = max(node.capacity.get(GPU, 0), node.cards, 1)

    def must_go(pod: Pod) -> bool:
        has_lost_its_own = pod.uid in holders or bool(lost and pod.request.gpus >= cards)
        return has_lost_its_own or not cluster.workloads.of_pod[pod.uid].is_protected

    message = f"Node {node.name} is faulty: {faults[0].message}. It starts again elsewhere."
    _restart(cycle, [it for it in tenants if it.milli_gpu and must_go(it)], "NodeFaulty", message)


def _restart(cycle: Cycle, pods: Sequence[Pod], code: str, message: str) -> None:
    cluster = cycle.cluster
    cluster.catch_up()
    for workload in dict.fromkeys(cluster.workloads.of_pod[pod.uid] for pod in pods):
        going = workload.going_with({pod.uid for pod in pods})
        if not (workload.is_unevictable or cluster.budgets.broken_by(going)):
            cycle.evict(Evict(tuple(going), code, message))
