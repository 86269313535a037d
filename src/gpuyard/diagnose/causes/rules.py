"""The rules that a pod could do without: of volumes, taints, nodes and other pods."""

import json
import shlex
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from gpuyard.diagnose.bench import Bench, Change, Seated, nodes_of, ruled
from gpuyard.diagnose.causes.nodes import is_being_removed, unreadiness_of
from gpuyard.diagnose.findings import Cause
from gpuyard.model.nodes import CORDON, Effect, Taint
from gpuyard.model.pods import Pod
from gpuyard.model.rules import Toleration
from gpuyard.model.selectors import AnyOf, Selector
from gpuyard.model.units import counted, some

_TAINTS_TRIED = 24
OF_KUBERNETES = "node.kubernetes.io/"


def without_volumes(bench: Bench, pod: Pod) -> Iterator[Change]:
    def explain(seated: Seated) -> Cause:
        claims, bound_to = some(pod.claims), bench.cluster.room.storage.bound_to(pod)
        reach = f" is tied to {some(str(it.selectors[0]) for it in bound_to if it.selectors)}"
        return Cause(
            "VolumeElsewhere",
            f"Its volume ({claims}){reach if bound_to else ' cannot be had everywhere'}, and the "
            f"room is on {nodes_of(seated)}.",
            "Add a GPU node where the volume is, or copy the data to a new claim whose class has "
            "volumeBindingMode: WaitForFirstConsumer.",
            likeness=claims,
        )

    if pod.claims:
        yield Change(explain, lambda each: replace(each, claims=()))


def more_tolerations(bench: Bench, pod: Pod) -> Iterator[Change]:
    def tolerate(taint: Taint, each: Pod) -> Pod:
        tolerations = (*each.shape.rules.tolerations, Toleration(taint.key))
        return ruled(each, tolerations=tolerations)

    fits = bench.cluster.room.fleet.fits(pod.shape.request)
    rows = bench.cluster.room.fleet.rows
    roomy_first = sorted(bench.nodes.values(), key=lambda node: not fits[rows[node.name]])
    taints = (it for node in roomy_first for it in (*node.taints, *[CORDON] * node.cordoned))
    barring = (it for it in taints if it.effect is not Effect.PREFER_NO_SCHEDULE)
    by_key = {it.key: it for it in barring if not pod.shape.rules.tolerates(it)}
    for taint in list(by_key.values())[:_TAINTS_TRIED]:
        yield Change(partial(_tainted, bench, taint), partial(tolerate, taint))


def _tainted(bench: Bench, taint: Taint, seated: Seated) -> Cause:
    """A taint that tells of a node's state is not one to tolerate."""
    nodes = [bench.nodes[each.node] for each in seated]
    node = next((it for it in nodes if any(each.key == taint.key for each in it.taints)), nodes[0])
    where, name = nodes_of(seated), shlex.quote(node.name)
    if taint.key == CORDON.key:
        fix = f"If its maintenance is over: kubectl uncordon {name}"
        return Cause(
            "Cordoned", f"There is room on {where}, which is cordoned.", fix, (), taint.key
        )
    if is_being_removed(node):
        message = f"There is room on {node.name}, which its autoscaler is removing."
        return Cause("Cordoned", message, "Wait for a new node, or add one.", (), taint.key)
    if unready := unreadiness_of(bench.case, node):
        return unready
    taint = next((each for each in node.taints if each.key == taint.key), taint)
    message = f"There is room on {where}, but it does not tolerate the taint {taint}."
    is_a_state = taint.key.startswith(OF_KUBERNETES)
    look = f"Kubernetes has marked the node so: kubectl describe node {name}"
    return Cause("Tainted", message, look if is_a_state else way_to_tolerate(taint), (), taint.key)


def way_to_tolerate(taint: Taint) -> str:
    toleration = {"key": taint.key, "operator": "Exists", "effect": taint.effect}
    return f"If it may use those nodes, add to its tolerations: {json.dumps(toleration)}"


def other_nodes(bench: Bench, pod: Pod) -> Iterator[Change]:
    clauses = pod.shape.rules.nodes
    keys = {it.key for clause in clauses for one in clause.selectors for it in one.requirements}

    def unselect(key: str, each: Pod) -> Pod:
        def rest(selector: Selector) -> Selector:
            return Selector(tuple(it for it in selector.requirements if it.key != key))

        loosened = (AnyOf(tuple(map(rest, it.selectors))) for it in each.shape.rules.nodes)
        return ruled(each, nodes=tuple(loosened))

    def explain(key: str, seated: Seated) -> Cause:
        wishes = [it for each in clauses for one in each.selectors for it in one.requirements]
        wished = " and ".join(dict.fromkeys(str(it) for it in wishes if it.key == key))
        matching = int(bench.cluster.room.fleet.directory.matching(clauses).sum())
        others = some(bench.nodes[it.node].label(key) or "no such label" for it in seated)
        is_queues = any(
            key in it.node_selector for it in bench.cluster.room.accounts.tree.lineage(pod.queue)
        )
        whose = (
            f"the nodeSelector of its queue {pod.queue}"
            if is_queues
            else "its nodeSelector or node affinity"
        )
        fix = f"Change {key} in {whose}. {nodes_of(seated)} has room, and has {others}."
        if matching:
            message = (
                f"It asks for {wished}, and of the {counted(matching, 'such node')} none has room."
            )
            return Cause("SelectedNodesFull", message, f"Wait, or: {fix}", (), wished)
        return Cause(
            "NoMatchingNode", f"It asks for {wished}, and no node matches.", fix, (), wished
        )

    for key in sorted(keys):
        yield Change(partial(explain, key), partial(unselect, key))

    def explain_pool(seated: Seated) -> Cause:
        node = next((it for each in seated if (it := bench.nodes[each.node]).group), pooled[0])
        pool = (node.group or "").partition("/")[0]
        if node.is_spot and not node.reserved_for:
            message = f"There is room on {node.name} of pool {pool}, which is spot."
            fix = 'If it can bear being stopped, give it gpuyard.io/preemptible: "true".'
        else:
            message = (
                f"There is room on {node.name}, but pool {pool} is for {some(node.reserved_for)}."
            )
            fix = f"Add its queue to `queues`: kubectl edit gpupool {shlex.quote(pool)}"
        return Cause("PoolReserved", message, fix, (), pool)

    if pooled := [each for each in bench.nodes.values() if each.reserved_for or each.is_spot]:
        yield Change(
            explain_pool, nodes=[replace(it, reserved_for=(), is_spot=False) for it in pooled]
        )


def looser_company(pod: Pod) -> Iterator[Change]:
    rules = pod.shape.rules

    def blame(code: str, what: str, fix: str) -> Callable[[Seated], Cause]:
        return lambda seated: Cause(code, f"There is room on {nodes_of(seated)}, but {what}.", fix)

    soften = "Make that rule a preferred one, or make room where it holds."
    for name, words in {
        "affinity": f"it must be near {some(map(str, rules.affinity))}",
        "anti_affinity": f"it must keep away from {some(map(str, rules.anti_affinity))}",
        "spread": f"it must be spread evenly over {some(it.topology for it in rules.spread)}",
    }.items():
        if getattr(rules, name):
            yield Change(blame("PeerRules", words, soften), partial(ruled, **{name: ()}))
    if rules.locks:
        in_use = f"{some(each.name for each in rules.locks)} is in use there"
        yield Change(
            blame("PeerRules", in_use, "Do without it, or choose another."),
            partial(ruled, locks=()),
        )
    if pod.gang and (key := rules.together.required):
        fix = "Use gpuyard.io/topology-preferred, or a wider label."
        apart = replace(rules.together, required=None)
        yield Change(
            blame("DomainTooSmall", f"its gang must share one {key}", fix),
            partial(ruled, together=apart),
        )
    if pod.gang and not rules.together.mixes_models:
        fix = 'If its ranks may differ, give it gpuyard.io/mixed-gpu-models: "true".'

        def mix(each: Pod) -> Pod:
            return ruled(each, together=replace(each.shape.rules.together, mixes_models=True))

        yield Change(blame("DomainTooSmall", "its gang must have one GPU model", fix), mix)
