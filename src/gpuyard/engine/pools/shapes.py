"""What a group's next node will offer."""

import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from gpuyard.engine.directory import Directory
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod, Shape
from gpuyard.model.resources import CARD, GPU, PODS, describe

# One node's rack or address is no promise about the next one's.
_OWN_LABEL = re.compile(r"host|rack|block|clique|topo(?!logy\.kubernetes\.io/)|leaf|spine|name$")
_PASSING_TAINT = re.compile(r"node\.(cloudprovider\.)?kubernetes\.io/|.*(startup|not-ready|uninit)")
_USUAL_PODS = 110
_SYSTEM_SHARE = 0.15


def learned_from(nodes: Sequence[Node], stated: Node | None, before: Node | None) -> Node:
    """What all of them have. A GPU that has failed on one does not lower the count."""
    keys = stated.labels if stated else {}
    labels = {
        key: value
        for key, value in nodes[0].labels.items()
        if (key in keys or not _OWN_LABEL.search(key))
        and all(each.labels.get(key) == value for each in nodes)
    }
    allocatable: dict[str, int] = {}
    for node in *nodes, *filter(None, [before]):
        allocatable |= {key: max(n, allocatable.get(key, 0)) for key, n in node.allocatable.items()}
    taints = [it for it in nodes[0].taints if all(it in each.taints for each in nodes)]
    if before:  # A taint that was put on later says nothing of a new node.
        taints = [each for each in taints if each in before.taints]
    lasting = tuple(each for each in taints if not _PASSING_TAINT.match(each.key))
    return Node(name="", allocatable=allocatable, labels=labels, taints=lasting)


def differences(stated: Node, real: Node) -> Iterator[str]:
    for key, value in stated.labels.items():
        if (found := real.labels.get(key)) != value:
            yield f"{key} is {found or 'missing'} and not {value}"
    for resource, amount in stated.allocatable.items():
        found_amount = real.allocatable.get(resource, 0)
        if found_amount < amount * (1 if "/" in resource else 1 - _SYSTEM_SHARE):
            real_one, stated_one = describe(resource, found_amount), describe(resource, amount)
            yield f"they have {real_one} and not {stated_one}"
    yield from (f"they have the taint {it}" for it in real.taints if it not in stated.taints)


def what_is_lacking(node: Node, shape: Node | None) -> str | None:
    """Why a node that has joined is of no use yet. GPUs appear minutes after it is Ready."""
    if not node.is_ready:
        return "it is not Ready"
    if passing := next((it for it in node.taints if _PASSING_TAINT.match(it.key)), None):
        return None if node.cordoned else f"it has the taint {passing}"
    devices = (
        (key for key, amount in shape.allocatable.items() if amount and "/" in key) if shape else ()
    )
    return next((f"it offers no {it}" for it in devices if not node.allocatable.get(it)), None)


def less_daemons(node: Node, daemons: Iterable[Shape]) -> Node:
    left = {PODS: _USUAL_PODS, **node.allocatable}
    directory = Directory([node])
    for daemon in daemons:
        if directory.eligible(daemon.rules)[0]:
            for resource, amount in daemon.request.amounts:
                left[resource] = max(0, left.get(resource, 0) - amount)
    return replace(node, allocatable=left)


def copies_on(node: Node, pod: Pod) -> int:
    """How many such pods the empty node could hold, with no regard to rules about other pods."""
    request = pod.shape.request
    counts = [node.allocatable.get(resource, 0) // amount for resource, amount in request.amounts]
    if request.fraction:
        counts.append(node.allocatable.get(GPU, 0) * (CARD // request.fraction))
    return min(counts) if min(counts) and Directory([node]).eligible(pod.shape.rules)[0] else 0
