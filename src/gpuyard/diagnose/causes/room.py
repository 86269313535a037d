"""Why there is no room for a pod: the smallest change after which the engine would place it."""

import json
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from gpuyard.diagnose.bench import Bench, Change
from gpuyard.diagnose.causes import nodes as node_causes
from gpuyard.diagnose.causes.use import is_idle
from gpuyard.diagnose.findings import Cause, some
from gpuyard.model.nodes import CORDON, Effect, Node, Taint
from gpuyard.model.pods import Pod, Shape
from gpuyard.model.resources import CPU, GPU, MEMORY, PODS, Kind, Request, describe, is_slice
from gpuyard.model.rules import GpuFloor, Toleration
from gpuyard.model.selectors import AnyOf, Selector
from gpuyard.model.units import counted

Seated = Sequence[Pod]

_CAUSES_GIVEN = 3
_TAINTS_TRIED = 24


def smallest_changes(bench: Bench, pods: Sequence[Pod]) -> list[Cause]:
    """Each change that would do alone, or else a set from which none can be left out."""
    changes = list(_changes(bench, pods))
    if not (seated := bench.seats(pods, changes)):
        alone = ((each, bench.seats(pods, [each])) for each in changes if each.nodes)
        return [change.cause(seats) for change, seats in alone if seats][:_CAUSES_GIVEN]
    if found := [it.cause(seats) for it in changes if (seats := bench.seats(pods, [it]))]:
        return found[:_CAUSES_GIVEN]
    for change in changes[::-1]:
        if fewer := bench.seats(pods, rest := [each for each in changes if each is not change]):
            changes, seated = rest, fewer
    together = f"It starts only if all {len(changes)} of these findings are mended."
    causes = (change.cause(seated) for change in changes)
    return [replace(cause, evidence=[*cause.evidence, together]) for cause in causes]


def _changes(bench: Bench, pods: Sequence[Pod]) -> Iterator[Change]:
    """Those that mend a fault come before those that give up a wish."""
    lead = max(pods, key=lambda pod: (pod.shape.request.wants_gpu, pod.milli_gpu))
    if lead.shape.request.wants_gpu:
        yield from _repairs(bench, lead)
    yield from _lesser_requests(bench, lead)
    yield from _volumes(bench, lead)
    yield from _tolerations(bench, lead)
    yield from _other_nodes(bench, lead)
    yield from _other_gpus(bench, lead)
    yield from _looser_company(lead)
    yield from _idlers(bench, lead)


def _repairs(bench: Bench, pod: Pod) -> Iterator[Change]:
    case, request = bench.case, pod.shape.request
    asked = dict(request.slices) or {GPU: max(request.gpus, 1)}
    ailing: dict[tuple[str, str | None], dict[str, tuple[Cause, Node]]] = defaultdict(dict)
    for node in bench.nodes.values():
        cause = node_causes.outage_of(case, node)
        cause = cause or (next(node_causes.faults_of(case, node)) if node.quarantine else None)
        if cause:
            devices = {name: n for name, n in node_causes.expected_devices(node).items() if n}
            if not devices or cause.code.startswith("Layout"):  # What it would offer is unknown.
                devices = {name: max(n, devices.get(name, 8)) for name, n in asked.items()}
            sound = replace(node, allocatable={**node.allocatable, **devices}, faults=())
            sound = replace(sound, quarantine=None, reshaping=None)
            ailing[cause.code, None][node.name] = cause, sound

    def explain(found: dict[str, tuple[Cause, Node]], seated: Seated) -> Cause:
        cause, _ = found[next((it.node for it in seated if it.node in found), min(found))]
        others = f"The same holds for {counted(len(found) - 1, 'other node')}." * (len(found) > 1)
        return replace(cause, evidence=[*cause.evidence, others, _then(seated)])

    for found in ailing.values():
        yield Change(partial(explain, found), nodes=[node for _, node in found.values()])


def _lesser_requests(bench: Bench, pod: Pod) -> Iterator[Change]:
    """Not where the GPUs are all taken too, since then it would not help."""
    request, fleet = pod.shape.request, bench.cluster.room.fleet

    def without(resource: str, each: Pod) -> Pod:
        asked = each.shape.request
        if resource in (CPU, MEMORY):
            return _asking(each, replace(asked, **{resource: 0}))
        return _asking(
            each, replace(asked, other=tuple(it for it in asked.other if it[0] != resource))
        )

    def explain(resource: str, amount: int, seated: Seated) -> Cause:
        gpus = _asking(pod, replace(request, cpu=0, memory=0, other=request.slices))
        open_to = bench.cluster.room.feasible(gpus)
        rows = np.flatnonzero(open_to).tolist() or [fleet.rows[seated[0].node]]
        row = max(rows, key=lambda it: fleet.free[resource][it])
        free, node = max(0, int(fleet.free[resource][row])), fleet.name(int(row))
        if resource not in fleet.capacity or not fleet.capacity[resource].any():
            return _absent_resource(bench, resource)
        hogs = sorted(
            bench.cluster.residents_of(node),
            key=lambda it: -dict(it.request.amounts).get(resource, 0),
        )
        where = "The nodes with GPUs free" if request.wants_gpu else "The nodes"
        return Cause(
            "OtherResourceShort",
            f"{where} lack {resource}: it asks for {describe(resource, amount)}, and the most that "
            f"any has free is {describe(resource, free)}, on {node}.",
            f"Lower its request to {describe(resource, free)}, or move other pods off {node}.",
            [f"There it is held by {some(map(_key, hogs))}." * bool(hogs)],
            resource,
        )

    for resource, amount in request.amounts:
        if resource not in (GPU, PODS) and not is_slice(resource):
            yield Change(partial(explain, resource, amount), partial(without, resource))
    if crowded := [it for it in bench.nodes.values() if fleet.free[PODS][fleet.rows[it.name]] < 1]:
        roomier = (replace(it, allocatable={**it.allocatable, PODS: 2**20}) for it in crowded)
        yield Change(_no_pod_slot, nodes=list(roomier))


def _no_pod_slot(seated: Seated) -> Cause:
    message = f"{_where(seated)} would hold it, but runs as many pods as its kubelet allows."
    return Cause("OtherResourceShort", message, "Move pods off it, or raise maxPods.", (), PODS)


def _absent_resource(bench: Bench, resource: str) -> Cause:
    stem = resource.partition("/")[0].removesuffix("s")[:4]
    offered = {name for node in bench.nodes.values() for name, n in node.allocatable.items() if n}
    near = sorted(name for name in offered if "/" in name and (stem in name or "gpu" in resource))
    fix = f"Ask for {some(near)} instead." if near else "Remove it, or install its device plugin."
    return Cause(
        "WrongResourceName", f"It asks for {resource}, which no node offers.", fix, (), resource
    )


def _volumes(bench: Bench, pod: Pod) -> Iterator[Change]:
    def explain(seated: Seated) -> Cause:
        claims, bound_to = some(pod.claims), bench.cluster.room.storage.bound_to(pod)
        reach = f" is tied to {some(str(it.selectors[0]) for it in bound_to if it.selectors)}"
        return Cause(
            "VolumeElsewhere",
            f"Its volume ({claims}){reach if bound_to else ' cannot be had everywhere'}, and the "
            f"room is on {_where(seated)}.",
            "Add a GPU node where the volume is, or copy the data to a new claim whose class has "
            "volumeBindingMode: WaitForFirstConsumer.",
            likeness=claims,
        )

    if pod.claims:
        yield Change(explain, lambda each: replace(each, claims=()))


def _tolerations(bench: Bench, pod: Pod) -> Iterator[Change]:
    def tolerate(taint: Taint, each: Pod) -> Pod:
        tolerations = (*each.shape.rules.tolerations, Toleration(taint.key))
        return _ruled(each, tolerations=tolerations)

    def explain(key: str, seated: Seated) -> Cause:
        where, nodes = _where(seated), [bench.nodes[each.node] for each in seated]
        if key == CORDON.key:
            fix = f"If its maintenance is over: kubectl uncordon {shlex.quote(nodes[0].name)}"
            return Cause("Cordoned", f"There is room on {where}, which is cordoned.", fix, (), key)
        taint = next(
            it for node in (*nodes, *bench.nodes.values()) for it in node.taints if it.key == key
        )
        toleration = {"key": key, "operator": "Exists", "effect": taint.effect}
        fix = f"If it may use those nodes, add to its tolerations: {json.dumps(toleration)}"
        if key.startswith("node.kubernetes.io/"):
            fix = (
                "Kubernetes has marked the node so: kubectl describe node "
                f"{shlex.quote(nodes[0].name)}"
            )
        message = f"There is room on {where}, but it does not tolerate the taint {taint}."
        return Cause("Tainted", message, fix, (), key)

    fits = bench.cluster.room.fleet.fits(pod.shape.request)
    rows = bench.cluster.room.fleet.rows
    roomy_first = sorted(bench.nodes.values(), key=lambda node: not fits[rows[node.name]])
    taints = (it for node in roomy_first for it in (*node.taints, *[CORDON] * node.cordoned))
    barring = (it for it in taints if it.effect is not Effect.PREFER_NO_SCHEDULE)
    by_key = {it.key: it for it in barring if not pod.shape.rules.tolerates(it)}
    for key, taint in list(by_key.items())[:_TAINTS_TRIED]:
        yield Change(partial(explain, key), partial(tolerate, taint))


def _other_nodes(bench: Bench, pod: Pod) -> Iterator[Change]:
    clauses = pod.shape.rules.nodes
    keys = {it.key for clause in clauses for one in clause.selectors for it in one.requirements}

    def unselect(key: str, each: Pod) -> Pod:
        def rest(selector: Selector) -> Selector:
            return Selector(tuple(it for it in selector.requirements if it.key != key))

        loosened = (AnyOf(tuple(map(rest, it.selectors))) for it in each.shape.rules.nodes)
        return _ruled(each, nodes=tuple(loosened))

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
        fix = f"Change {key} in {whose}. {_where(seated)} has room, and has {others}."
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


def _other_gpus(bench: Bench, pod: Pod) -> Iterator[Change]:
    request, room = pod.shape.request, bench.cluster.room

    def too_old(seated: Seated) -> Cause:
        row = room.fleet.rows[seated[0].node]
        lacks = (cause for cause, passing in room.checks(pod) if not passing[row])
        message = f"There is room on {_where(seated)}, but that is a node {next(lacks, 'too old')}."
        return Cause(
            "GpuTooOld", message, "Lower its gpuyard.io/min- keys, or upgrade those nodes."
        )

    def other_kind(seated: Seated) -> Cause:
        has = some(map(str, bench.nodes[seated[0].node].hardware.slices)) or "whole"
        message = (
            f"It asks for {' or '.join(request.kinds)} GPUs, and those free on {_where(seated)} "
            f"are {has}."
        )
        return Cause("WrongGpuKind", message, "If that will do, give it gpuyard.io/gpu-kind: any.")

    def renamed(name: str, seated: Seated) -> Cause:
        is_offered = any(node.allocatable.get(asked) for node in bench.nodes.values())
        lack = "of which none is free" if is_offered else "which no node offers"
        return Cause(
            "WrongResourceName",
            f"It asks for {asked}, {lack}. The GPUs of {_where(seated)} are called {name}.",
            f"Ask for {name} in its resources, or give those nodes another layout.",
            likeness=asked,
        )

    def rename(name: str, each: Pod) -> Pod:
        own = each.shape.request
        amounts = {key: n for key, n in (*own.amounts, (GPU, own.gpus)) if key != PODS}
        amounts[name] = amounts.pop(asked, 0)
        return _asking(
            each, replace(Request.of(amounts), kinds=tuple(Kind) if name == GPU else (Kind.WHOLE,))
        )

    if pod.shape.rules.floor != GpuFloor():
        yield Change(too_old, partial(_ruled, floor=GpuFloor()))
    if request.gpus and len(request.kinds) < len(Kind) and room.fleet.has_slices:
        anything = partial(replace, kinds=tuple(Kind), profiles=())
        yield Change(other_kind, lambda each: _asking(each, anything(each.shape.request)))
    asked = GPU if request.gpus else next((name for name, _ in request.slices), "")
    offered = {name for node in bench.nodes.values() for name in node_causes.devices_of(node)}
    if asked and asked not in offered:
        for name in sorted(offered):
            yield Change(partial(renamed, name), partial(rename, name))


def _looser_company(pod: Pod) -> Iterator[Change]:
    rules = pod.shape.rules

    def blame(code: str, what: str, fix: str) -> Callable[[Seated], Cause]:
        return lambda seated: Cause(code, f"There is room on {_where(seated)}, but {what}.", fix)

    soften = "Make that rule a preferred one, or make room where it holds."
    for name, words in {
        "affinity": f"it must be near {some(map(str, rules.affinity))}",
        "anti_affinity": f"it must keep away from {some(map(str, rules.anti_affinity))}",
        "spread": f"it must be spread evenly over {some(it.topology for it in rules.spread)}",
    }.items():
        if getattr(rules, name):
            yield Change(blame("PeerRules", words, soften), partial(_ruled, **{name: ()}))
    if rules.locks:
        in_use = f"{some(each.name for each in rules.locks)} is in use there"
        yield Change(
            blame("PeerRules", in_use, "Do without it, or choose another."),
            partial(_ruled, locks=()),
        )
    if pod.gang and (key := rules.together.required):
        fix = "Use gpuyard.io/topology-preferred, or a wider label."
        apart = replace(rules.together, required=None)
        yield Change(
            blame("DomainTooSmall", f"its gang must share one {key}", fix),
            partial(_ruled, together=apart),
        )
    if pod.gang and not rules.together.mixes_models:
        fix = 'If its ranks may differ, give it gpuyard.io/mixed-gpu-models: "true".'

        def mix(each: Pod) -> Pod:
            return _ruled(each, together=replace(each.shape.rules.together, mixes_models=True))

        yield Change(blame("DomainTooSmall", "its gang must have one GPU model", fix), mix)


def _idlers(bench: Bench, pod: Pod) -> Iterator[Change]:
    case = bench.case
    holders = (case.pods[key] for gpu in case.gpus for key in gpu.holders if key in case.pods)
    idle = {
        it.metadata.uid: it
        for it in holders
        if it.metadata.uid in bench.cluster.pods and is_idle(case, it)
    }

    def explain(seated: Seated) -> Cause:
        nodes = {each.node for each in seated}
        there = [each for each in idle.values() if each.spec.node_name in nodes] or [*idle.values()]
        first = case.top_of(there[0])
        return Cause(
            "GpusHeldIdle",
            f"The GPUs that look idle are held by {some(it.metadata.key for it in there)}, "
            "which do no work on them. A scheduler counts requests, and not use.",
            f"Ask their owners to stop them, as with: kubectl delete {first.for_kubectl}",
            [f"DCGM shows them idle over {case.snapshot.sampled_over}.", _then(seated)],
            "",
        )

    if idle and pod.shape.request.wants_gpu:
        yield Change(explain, without=list(idle))


def _ruled(pod: Pod, /, **rules: object) -> Pod:
    return replace(pod, shape=Shape(pod.shape.request, replace(pod.shape.rules, **rules)))


def _asking(pod: Pod, request: Request) -> Pod:
    return replace(pod, shape=Shape(request, pod.shape.rules))


def _key(pod: Pod) -> str:
    return f"{pod.namespace}/{pod.name}"


def _where(seated: Seated) -> str:
    return some(sorted(each.node for each in seated))


def _then(seated: Seated) -> str:
    return f"With that mended, it would start on {_where(seated)}."
