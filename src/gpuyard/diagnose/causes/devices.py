"""Causes that lie in the devices of Dynamic Resource Allocation."""

import shlex
from collections.abc import Iterator

from msgspec.structs import replace

from gpuyard.diagnose.findings import Cause
from gpuyard.diagnose.simulator import Simulator, asking
from gpuyard.kube.translate.node_faults import devices_out_of_service
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod


def _without_claims(pod: Pod) -> Pod:
    request = pod.requirements.request
    gpus = request.gpus - request.claimed_gpus
    bare = replace(request, claims=(), gpus=gpus, claimed_gpus=0, partition_gpu=0)
    return replace(asking(pod, bare), claim_keys=(), resolved=None)


def lack_of_devices(simulator: Simulator, pods: list[Pod]) -> Cause | None:
    """Return the request, selector or constraint that fails, if the pods would fit but for it."""
    claimants = [
        pod for pod in pods if any(not it.is_for_resource for it in pod.requirements.request.claims)
    ]
    if not (claimants and simulator.assignments(list(map(_without_claims, pods)))):
        return None
    kinds = {pod.requirements: pod for pod in claimants}.values()
    reports = [(pod, simulator.status.fit(pod)) for pod in kinds]
    for pod, report in reports:
        if not report.eligible:
            message = f"No node has the devices that {pod.name} claims. {report.summary.account}"
            look = "see what the drivers publish: kubectl get resourceslices"
            return Cause("NoMatchingDevices", message, "Correct the claim.", admin_fix=look)
    fix, look = "Wait, or ask for less.", "see who has the devices: kubectl get resourceclaims -A"
    for pod, report in reports:
        if not report.feasible:
            message = f"The devices that {pod.name} claims are not free. {report.summary.account}"
            return Cause("DevicesInUse", message, fix, admin_fix=look)
    fitting = len(pods) - len(simulator.engine.simulate_each(pods, simulator.cluster.now))
    names = ", ".join(each.spec.name for each in claimants[0].requirements.request.claims)
    message = (
        f"Its gang needs {len(pods):,} pods placed together, and there are free devices for the "
        f"claims ({names}) of {min(fitting, len(pods) - 1):,}."
    )
    return Cause("DevicesInUse", message, fix, admin_fix=look)


def problems_of_devices(node: Node) -> Iterator[Cause]:
    if problem := devices_out_of_service(node):
        chosen = shlex.quote(f"spec.nodeName={node.name}")
        fix = f"Read the driver's log, and: kubectl get resourceslices --field-selector {chosen}"
        yield Cause("DevicesOutOfService", f"On {node.name}, {problem}.", fix, (), node.name)
