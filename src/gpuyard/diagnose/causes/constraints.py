"""Changes that relax a pod's constraints: its volumes, tolerations, node and pod affinity."""

import json
import shlex
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from gpuyard.diagnose.causes.nodes import is_being_removed, unreadiness_of
from gpuyard.diagnose.findings import Cause
from gpuyard.diagnose.simulator import Change, Placed, Simulator, nodes_of, ruled
from gpuyard.model.constraints import Toleration
from gpuyard.model.nodes import CORDON, Effect, Taint
from gpuyard.model.pods import Pod
from gpuyard.model.selectors import AnyOf, Selector
from gpuyard.model.units import counted, some

_TAINTS_TRIED = 24
KUBERNETES_TAINT = "node.kubernetes.io/"


def without_volumes(simulator: Simulator, pod: Pod) -> Iterator[Change]:
    """Yield the change that drops the pod's volume claims, if it has any."""

    def explain(placed: Placed) -> Cause:
        claim_names, bound_to = some(pod.volume_claims), simulator.status.volume_node_affinity(pod)
        reach = f" is tied to {some(str(it.selectors[0]) for it in bound_to if it.selectors)}"
        if not bound_to:
            reach = " cannot be had everywhere"
        return Cause(
            "VolumeElsewhere",
            f"Its volume ({claim_names}){reach}, and the free capacity is on {nodes_of(placed)}.",
            "Copy the data to a new volume claim whose class has volumeBindingMode: "
            "WaitForFirstConsumer.",
            merge_key=claim_names,
            admin_fix="add a GPU node where the volume is.",
        )

    if pod.volume_claims:
        yield Change(explain, lambda each: replace(each, volume_claims=()))


def more_tolerations(simulator: Simulator, pod: Pod) -> Iterator[Change]:
    """Yield a change for each taint that the pod does not tolerate."""

    def tolerate(taint: Taint, each: Pod) -> Pod:
        tolerations = (*each.requirements.constraints.tolerations, Toleration(taint.key))
        return ruled(each, tolerations=tolerations)

    fitting = simulator.status.fit(pod).with_resources
    fitting_first = sorted(simulator.nodes.values(), key=lambda node: node.name not in fitting)
    taints = (
        it for node in fitting_first for it in (*node.taints, *([CORDON] if node.cordoned else []))
    )
    barring = (it for it in taints if it.effect is not Effect.PREFER_NO_SCHEDULE)
    by_key = {it.key: it for it in barring if not pod.requirements.constraints.tolerates(it)}
    for taint in list(by_key.values())[:_TAINTS_TRIED]:
        yield Change(partial(_tainted, simulator, taint), partial(tolerate, taint))


def _tainted(simulator: Simulator, taint: Taint, placed: Placed) -> Cause:
    """Explain a taint. One that reports a node's state is not to be tolerated."""
    nodes = [simulator.nodes[each.node] for each in placed]
    node = next((it for it in nodes if any(each.key == taint.key for each in it.taints)), nodes[0])
    where, name = nodes_of(placed), shlex.quote(node.name)
    if taint.key == CORDON.key:
        fix = f"If its maintenance is over: kubectl uncordon {name}"
        return Cause(
            "Cordoned", f"There is capacity on {where}, which is cordoned.", fix, (), taint.key
        )
    if is_being_removed(node):
        message = f"There is capacity on {node.name}, which its autoscaler is removing."
        return Cause(
            "Cordoned", message, "Wait for a new node.", (), taint.key, admin_fix="add one."
        )
    if unready := unreadiness_of(simulator.cluster, node):
        return unready
    taint = next((each for each in node.taints if each.key == taint.key), taint)
    message = f"There is capacity on {where}, but it does not tolerate the taint {taint}."
    if taint.key.startswith(KUBERNETES_TAINT):
        look = f"see why Kubernetes has marked the node so: kubectl describe node {name}"
        return Cause("Tainted", message, "", (), taint.key, admin_fix=look)
    return Cause("Tainted", message, way_to_tolerate(taint), (), taint.key)


def way_to_tolerate(taint: Taint) -> str:
    toleration = {"key": taint.key, "operator": "Exists", "effect": taint.effect}
    return f"If it may use those nodes, add to its tolerations: {json.dumps(toleration)}"


def other_nodes(simulator: Simulator, pod: Pod) -> Iterator[Change]:
    """Yield a change for each key of the pod's node affinity, and one that opens the pools."""
    clauses = pod.requirements.constraints.nodes
    keys = {it.key for clause in clauses for one in clause.selectors for it in one.requirements}

    def unselect(key: str, each: Pod) -> Pod:
        def rest(selector: Selector) -> Selector:
            return Selector(tuple(it for it in selector.requirements if it.key != key))

        loosened = (
            AnyOf(tuple(map(rest, it.selectors))) for it in each.requirements.constraints.nodes
        )
        return ruled(each, nodes=tuple(loosened))

    def explain(key: str, placed: Placed) -> Cause:
        requirements = [it for each in clauses for one in each.selectors for it in one.requirements]
        required = " and ".join(dict.fromkeys(str(it) for it in requirements if it.key == key))
        matching = len(simulator.status.nodes_matching(clauses))
        others = some(simulator.nodes[it.node].label(key) or "no such label" for it in placed)
        is_from_queue = any(
            key in it.node_selector for it in simulator.status.queue_tree.lineage(pod.queue)
        )
        whose = (
            f"the nodeSelector of its queue {pod.queue}"
            if is_from_queue
            else "its nodeSelector or node affinity"
        )
        change = f"{key} in {whose}. {nodes_of(placed)} has capacity, and has {others}."
        fix, admin_fix = ("", f"change {change}") if is_from_queue else (f"Change {change}", "")
        if matching:
            message = (
                f"It asks for {required}, and does not fit on the {counted(matching, 'such node')}."
            )
            fix = f"Wait, or: {fix}" if fix else "Wait."
            return Cause("SelectedNodesFull", message, fix, (), required, admin_fix=admin_fix)
        message = f"It asks for {required}, and no node matches."
        return Cause("NoMatchingNode", message, fix, (), required, admin_fix=admin_fix)

    for key in sorted(keys):
        yield Change(partial(explain, key), partial(unselect, key))

    def explain_pool(placed: Placed) -> Cause:
        node = next((it for each in placed if (it := simulator.nodes[each.node]).group), pooled[0])
        pool = (node.group or "").partition("/")[0]
        if node.is_spot and not node.reserved_for:
            message = f"There is capacity on {node.name} of pool {pool}, which is spot."
            fix = 'If it can bear being stopped, give it gpuyard.io/preemptible: "true".'
            return Cause("PoolReserved", message, fix, (), pool)
        message = f"It would fit on {node.name}, but pool {pool} is for {some(node.reserved_for)}."
        add = f"add its queue to `queues`: kubectl edit gpupool {shlex.quote(pool)}"
        return Cause("PoolReserved", message, "", (), pool, admin_fix=add)

    if pooled := [each for each in simulator.nodes.values() if each.reserved_for or each.is_spot]:
        yield Change(
            explain_pool, nodes=[replace(it, reserved_for=(), is_spot=False) for it in pooled]
        )


def relaxed_peer_constraints(pod: Pod) -> Iterator[Change]:
    """Yield a change for each constraint that relates the pod to other pods."""
    constraints = pod.requirements.constraints

    def blame(code: str, what: str, fix: str) -> Callable[[Placed], Cause]:
        return lambda placed: Cause(
            code, f"There is capacity on {nodes_of(placed)}, but {what}.", fix
        )

    soften = "Make that constraint a preferred one, or free capacity where it is met."
    for name, words in {
        "affinity": f"it must be near {some(map(str, constraints.affinity))}",
        "anti_affinity": f"it must keep away from {some(map(str, constraints.anti_affinity))}",
        "spread": f"it must be spread evenly over {some(it.topology for it in constraints.spread)}",
    }.items():
        if getattr(constraints, name):
            yield Change(blame("PeerRules", words, soften), partial(ruled, **{name: ()}))
    if constraints.exclusive_resources:
        in_use = f"{some(each.name for each in constraints.exclusive_resources)} is in use there"
        yield Change(
            blame("PeerRules", in_use, "Do without it, or choose another."),
            partial(ruled, exclusive_resources=()),
        )
    if pod.gang and (key := constraints.together.required):
        fix = "Use gpuyard.io/topology-preferred, or a wider label."
        apart = replace(constraints.together, required=None)
        yield Change(
            blame("DomainTooSmall", f"its gang must share one {key}", fix),
            partial(ruled, together=apart),
        )
    if pod.gang and not constraints.together.mixes_models:
        fix = 'If its ranks may differ, give it gpuyard.io/mixed-gpu-models: "true".'

        def mix(each: Pod) -> Pod:
            return ruled(
                each, together=replace(each.requirements.constraints.together, mixes_models=True)
            )

        yield Change(blame("DomainTooSmall", "its gang must have one GPU model", fix), mix)
