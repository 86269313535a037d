"""Why a pod that has a node was refused there, cannot start, or died."""

import re
from collections.abc import Iterator

from gpuyard.diagnose.causes import cuda, memory, nodes
from gpuyard.diagnose.cluster_index import ClusterIndex
from gpuyard.diagnose.findings import Cause, quoted
from gpuyard.diagnose.logs import last_line_with
from gpuyard.diagnose.objects import Container, ContainerStatus, Pod
from gpuyard.kube.api.foreign_keys import is_gpu_pod
from gpuyard.model.units import counted, format_duration
from gpuyard.signals import dcgm

# The exit codes of a container that is stopped. A server that handles SIGTERM exits 0.
_STOP_EXIT_CODES = 0, 137, 143
_GPU_GONE = (
    "GPU is lost",
    "fallen off the bus",
    "uncorrectable ECC error",
    "unspecified launch failure",
)


def causes_of_failure(cluster: ClusterIndex, pod: Pod) -> Iterator[Cause]:
    if pod.status.phase == "Succeeded":
        return
    if refusal := _refusal(cluster, pod):
        yield refusal
        return
    node = cluster.nodes.get(pod.spec.node_name)
    if node and pod.occupies_node and (unready := nodes.unreadiness_of(cluster, node)):
        yield unready
    yield from _lost_gpu(cluster, pod)
    yield from cuda.causes_of_cuda_failure(cluster, pod)
    containers = {each.name: each for each in pod.containers}
    for status in (each for each in pod.statuses if each.name in containers):
        if ending := status.failure:
            yield from memory.out_of_ram(containers[status.name], ending)
            yield from _impatient_probe(cluster, pod, containers[status.name], status)
    yield from memory.out_of_gpu_memory(cluster, pod)


def _refusal(cluster: ClusterIndex, pod: Pod) -> Cause | None:
    reason, said, name = pod.status.reason, pod.status.message, pod.spec.node_name
    is_refused = reason.endswith(("AdmissionError", "AffinityError")) or reason.startswith("OutOf")
    if not (is_refused and pod.has_ended):
        return None
    node, evidence = cluster.nodes.get(name), [f"{reason}: {quoted(said)}"]
    outage = nodes.outage_of(cluster, node) if node else None
    refused, anew = f"The kubelet of {name} refused it", "Delete it, so that it is made anew."
    if reason == "TopologyAffinityError":
        return Cause(
            "RefusedByNuma",
            f"{refused}: its CPUs and GPUs would not lie on one NUMA node, as the node's policy "
            "demands.",
            "Ask for no more than one NUMA node has.",
            evidence,
            admin_fix="set the kubelet's topologyManagerPolicy to best-effort.",
        )
    is_unregistered = re.search("no healthy devices|unregistered device", said, re.IGNORECASE)
    is_lost = outage and outage.code == "DevicesUnhealthy"
    if is_lost or re.search("is lost|nvml", said, re.IGNORECASE):
        fix = outage.fix if outage else f"Check the GPUs of {name} with nvidia-smi. {anew}"
        seen = [outage.message, *outage.evidence] if outage else []
        return Cause(
            "RefusedLostGpu", f"{refused}: it has lost a GPU.", fix, [*evidence, *seen], name
        )
    if is_unregistered:
        about = cluster.node_objects[name].metadata if node else None
        rebooted = cluster.event_messages("Node", about, "Rebooted")[:1] if about else []
        return Cause(
            "RefusedAfterReboot",
            f"{refused}: the device plugin had not registered its GPUs yet, as after a reboot.",
            anew,
            [*evidence, *map(quoted, rebooted), outage.message if outage else ""],
            name,
            admin_fix=f"mend the node. {outage.fix}" if outage else "",
        )
    if "maximum request size" in said:
        message = f"{refused}: its GPUs are shared, and a container may ask for only one."
        return Cause(
            "RefusedByKubelet", message, "Ask for 1, or select a node with whole GPUs.", evidence
        )
    is_short = reason.startswith("OutOf") or "devices unavailable" in said
    raced = " Two schedulers on one node can race for its resources." if is_short else ""
    if is_short and not reason.startswith("OutOf"):
        raced += " Or a device was unhealthy at the time."
    return Cause("RefusedByKubelet", f"{refused}.{raced}", anew, evidence, name)


def _lost_gpu(cluster: ClusterIndex, pod: Pod) -> Iterator[Cause]:
    """Yield a fault of the pod's node, but only if its log or DCGM ties the two together."""
    if not (pod.has_failed and is_gpu_pod(pod) and (node := cluster.nodes.get(pod.spec.node_name))):
        return
    told = last_line_with(cluster.log_of(pod), *_GPU_GONE)
    outage = nodes.outage_of(cluster, node)
    fault = (
        outage
        if outage and outage.code == "DevicesUnhealthy"
        else next(nodes.faults_of(cluster, node), None)
    )
    if fault and (told or any(each.values.get(dcgm.LAST_XID) for each in cluster.gpus_of(pod))):
        evidence = [quoted(told) if told else "", *fault.evidence]
        yield Cause(fault.code, fault.message, fault.fix, evidence, node.name)


def _impatient_probe(
    cluster: ClusterIndex, pod: Pod, container: Container, status: ContainerStatus
) -> Iterator[Cause]:
    """Yield a probe that kills a container while it loads. A later kill means that it hung."""
    probe, ending = container.startup_probe or container.liveness_probe, status.failure
    if not (probe and ending) or ending.reason == "OOMKilled":
        return
    name = "startup" if container.startup_probe else "liveness"
    events = cluster.event_messages("Pod", pod.metadata, "Unhealthy", "Killing")
    told = next((each for each in events if f"{name} probe" in each.lower()), None)
    ran = ending.seconds_run
    # The first probe is sent at once, so the last fails a period early.
    earliest = probe.seconds_allowed - probe.period_seconds - 2
    latest = (
        probe.seconds_allowed
        + probe.period_seconds
        + pod.spec.termination_grace_period_seconds
        + 10
    )
    is_timely = ran is not None and earliest <= ran <= latest
    if (told and ran is None) or (is_timely and (told or ending.exit_code in _STOP_EXIT_CODES)):
        allowed = format_duration(probe.seconds_allowed)
        yield Cause(
            "LivenessTooShort",
            f"Its {name} probe gives {container.name} {allowed} to start, "
            "and kills it before it has loaded.",
            "Give it a startupProbe on the same path, with periodSeconds: 10 and failureThreshold: "
            f"{max(90, probe.seconds_allowed // 2)}.",
            [
                f"It has had {counted(status.restart_count, 'restart')}.",
                f"Its last run took {format_duration(ran)}." if ran else "",
                quoted(told) if told else "",
            ],
        )
