"""Why a pod that has a node was refused there, cannot start, or died."""

import re
import shlex
from collections.abc import Iterator

from gpuyard.diagnose.case import Case
from gpuyard.diagnose.causes import cuda, nodes
from gpuyard.diagnose.findings import Cause, quoted, some
from gpuyard.diagnose.logs import last_line_with
from gpuyard.diagnose.objects import Container, ContainerStatus, Ending, Pod
from gpuyard.kube.declarations.words import is_gpu_pod
from gpuyard.model.units import counted, format_duration
from gpuyard.signals import dcgm

_STOPPED_BY_SIGNAL = 137, 143
_UNDER_WAY = "", "ContainerCreating", "PodInitializing", "CrashLoopBackOff"
_OUT_OF_GPU_MEMORY = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "cudaErrorMemoryAllocation",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "OOM when allocating tensor",
    "RESOURCE_EXHAUSTED: Out of memory",
    "No available memory for the cache blocks",
    "Free memory on device",
)
_GPU_GONE = (
    "GPU is lost",
    "fallen off the bus",
    "uncorrectable ECC error",
    "unspecified launch failure",
)
# PyTorch's account of an allocation that failed.
_AMOUNT = r"([\d.]{1,12}) (GiB|MiB|KiB|bytes)"
_CAPACITY = re.compile(rf"total capa\w+ of {_AMOUNT}|{_AMOUNT} total capacity")
_OWN = re.compile(
    rf"this process has {_AMOUNT}|{_AMOUNT} (?:is allocated by PyTorch|already allocated)"
)
_ERROR_LINE = re.compile(
    r"\b\w*(Error|Exception)\b.*:|^panic:|\bFATAL\b|command not found|No such file"
)
_LINES_OF_AN_ENDING = 20


def causes_of_failure(case: Case, pod: Pod) -> Iterator[Cause]:
    if pod.status.phase == "Succeeded":
        return
    if refusal := _refusal(case, pod):
        yield refusal
        return
    node = case.nodes.get(pod.spec.node_name)
    if node and pod.holds_room and (unready := nodes.unreadiness_of(case, node)):
        yield unready
    yield from _lost_gpu(case, pod)
    yield from cuda.causes_of_cuda_failure(case, pod)
    containers = {each.name: each for each in pod.containers}
    for status in (each for each in pod.statuses if each.name in containers):
        if ending := status.failure:
            yield from _out_of_ram(containers[status.name], ending)
            yield from _impatient_probe(case, pod, containers[status.name], status)
    yield from _out_of_gpu_memory(case, pod)


def plain_failures(case: Case, pod: Pod) -> Iterator[Cause]:
    """What the kubelet or the program itself says, for when nothing deeper was found."""
    disruption = pod.condition("DisruptionTarget")
    if pod.status.reason == "Evicted" or (disruption and disruption.status == "True"):
        said = pod.status.message or (disruption.message if disruption else "")
        fix = "Let its owner replace it, and have it resume from checkpoints."
        yield Cause("Disrupted", f"It was stopped from outside: {quoted(said)}", fix)
        return
    for status in pod.statuses:
        waiting, ending = status.state.waiting, status.failure
        if waiting and waiting.reason not in _UNDER_WAY:
            message = f"Its container {status.name} cannot start: {waiting.reason}."
            yield Cause(
                "CannotStart", message, "Mend what the kubelet names.", [quoted(waiting.message)]
            )
        elif ending and ending.exit_code:
            last = f"{case.log_of(pod, status.name)}\n{ending.message}".strip().split("\n")
            if error := next(
                filter(_ERROR_LINE.search, (it[:500] for it in last[::-1][:_LINES_OF_AN_ENDING])),
                None,
            ):
                message = (
                    f"Its container {status.name} exited {ending.exit_code} on an error of its "
                    f"own: {quoted(error)}"
                )
                where = shlex.join(
                    ["-n", pod.metadata.namespace, pod.metadata.name, "-c", status.name]
                )
                previous = " --previous" * (status.state.terminated is None)
                yield Cause(
                    "ApplicationFailed", message, f"Read the rest: kubectl logs {where}{previous}"
                )
    reasons = "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"
    if pod.status.phase == "Pending" and (told := case.told_to("Pod", pod.metadata, *reasons)):
        yield Cause(
            "CannotStart", "The kubelet cannot set it up.", "Mend what it names.", [quoted(told[0])]
        )


def _refusal(case: Case, pod: Pod) -> Cause | None:
    reason, said, name = pod.status.reason, pod.status.message, pod.spec.node_name
    is_refused = reason.endswith(("AdmissionError", "AffinityError")) or reason.startswith("OutOf")
    if not (is_refused and pod.has_ended):
        return None
    node, evidence = case.nodes.get(name), [f"{reason}: {quoted(said)}"]
    outage = nodes.outage_of(case, node) if node else None
    refused, anew = f"The kubelet of {name} refused it", "Delete it, so that it is made anew."
    if reason == "TopologyAffinityError":
        return Cause(
            "RefusedByNuma",
            f"{refused}: its CPUs and GPUs would not lie on one NUMA node, as the node's policy "
            "demands.",
            "Ask for no more than one NUMA node has, or set the kubelet's topologyManagerPolicy "
            "to best-effort.",
            evidence,
        )
    is_unregistered = re.search("no healthy devices|unregistered device", said, re.IGNORECASE)
    is_lost = outage and outage.code == "DevicesUnhealthy"
    if is_lost or re.search("is lost|devices unavailable|nvml", said, re.IGNORECASE):
        fix = outage.fix if outage else f"Check the GPUs of {name} with nvidia-smi. {anew}"
        seen = [outage.message, *outage.evidence] if outage else []
        return Cause(
            "RefusedLostGpu", f"{refused}: it has lost a GPU.", fix, [*evidence, *seen], name
        )
    if is_unregistered:
        about = case.node_objects[name].metadata if node else None
        rebooted = case.told_to("Node", about, "Rebooted")[:1] if about else []
        return Cause(
            "RefusedAfterReboot",
            f"{refused}: the device plugin had not registered its GPUs yet, as after a reboot.",
            outage.fix if outage else f"{anew} Drain a node before it reboots.",
            [*evidence, *map(quoted, rebooted), outage.message if outage else ""],
            name,
        )
    if "maximum request size" in said:
        message = f"{refused}: its GPUs are shared, and a container may ask for only one."
        return Cause(
            "RefusedByKubelet", message, "Ask for 1, or select a node with whole GPUs.", evidence
        )
    raced = " Two schedulers on one node can race for its room." * reason.startswith("OutOf")
    return Cause("RefusedByKubelet", f"{refused}.{raced}", anew, evidence, name)


def _lost_gpu(case: Case, pod: Pod) -> Iterator[Cause]:
    """A fault of its node is its own only if its log, or DCGM, ties the two together."""
    if not (pod.has_failed and is_gpu_pod(pod) and (node := case.nodes.get(pod.spec.node_name))):
        return
    told = last_line_with(case.log_of(pod), *_GPU_GONE)
    outage = nodes.outage_of(case, node)
    fault = (
        outage
        if outage and outage.code == "DevicesUnhealthy"
        else next(nodes.faults_of(case, node), None)
    )
    if fault and (told or any(each.values.get(dcgm.LAST_XID) for each in case.gpus_of(pod))):
        yield Cause(
            fault.code,
            fault.message,
            fault.fix,
            [quoted(told or "") * bool(told), *fault.evidence],
            node.name,
        )


def _out_of_ram(container: Container, ending: Ending) -> Iterator[Cause]:
    if ending.reason == "OOMKilled":
        limit = container.resources.limits.get("memory")
        passed = (
            f"passed its memory limit of {limit}"
            if limit
            else "was killed when its node ran out of memory"
        )
        yield Cause(
            "OutOfRam",
            f"Its container {container.name} {passed}. That is RAM, and not the GPU's memory.",
            f"{'Raise resources.limits.memory' if limit else 'Set resources.requests.memory'}. "
            "Data "
            "loader workers, and what is in /dev/shm, count toward it.",
            [f"It ended as OOMKilled, with exit code {ending.exit_code}."],
        )


def _impatient_probe(
    case: Case, pod: Pod, container: Container, status: ContainerStatus
) -> Iterator[Cause]:
    """One that is killed long after its start did serve, and then hung."""
    probe, ending = container.startup_probe or container.liveness_probe, status.failure
    if not (probe and ending) or ending.reason == "OOMKilled":
        return
    name = "startup" if container.startup_probe else "liveness"
    events = case.told_to("Pod", pod.metadata, "Unhealthy", "Killing")
    told = next((each for each in events if f"{name} probe" in each.lower()), None)
    ran = (
        (ending.finished_at - ending.started_at).total_seconds()
        if ending.started_at and ending.finished_at
        else None
    )
    latest = probe.patience + probe.period_seconds + pod.spec.termination_grace_period_seconds + 10
    is_timely = ran is not None and probe.patience - 2 * probe.period_seconds <= ran <= latest
    if (told and ran is None) or (is_timely and (told or ending.exit_code in _STOPPED_BY_SIGNAL)):
        yield Cause(
            "LivenessTooShort",
            f"Its {name} probe gives {container.name} {format_duration(probe.patience)} to start, "
            "and kills it before it has loaded.",
            "Give it a startupProbe on the same path, with periodSeconds: 10 and failureThreshold: "
            f"{max(90, probe.patience // 2)}.",
            [
                f"It has had {counted(status.restart_count, 'restart')}.",
                f"Its last run took {format_duration(ran)}." if ran else "",
                quoted(told) if told else "",
            ],
        )


def _out_of_gpu_memory(case: Case, pod: Pod) -> Iterator[Cause]:
    """A program that lives on has caught it, as one that searches for a batch size does."""
    log = case.log_of(pod)
    if not pod.has_failed:
        log = "\n".join(log.strip().split("\n")[-2:])
    endings = "\n".join(each.failure.message for each in pod.statuses if each.failure)
    if not (line := last_line_with(f"{log}\n{endings}", *_OUT_OF_GPU_MEMORY)):
        return
    neighbours, is_certain = case.neighbours_of(pod)
    own, capacity = _mebibytes(_OWN, line), _mebibytes(_CAPACITY, line)
    if neighbours and not (own and capacity and own > 0.75 * capacity):
        used = {
            key: it.get(dcgm.MEMORY_USED, 0)
            for gpu in case.gpus_on(pod.spec.node_name)
            for key, it in gpu.holders.items()
        }
        neighbours.sort(key=lambda each: -used.get(each.metadata.key, 0))
        names = some(each.metadata.key for each in neighbours)
        yield Cause(
            "NeighbourTookMemory",
            "It ran out of GPU memory on a card that it shares with "
            f"{'' if is_certain else 'some of '}{names}. "
            "Sharing a card does not divide its memory.",
            "Cap each sharer's memory in its framework, or give this pod a MIG slice or a whole "
            "GPU.",
            [
                quoted(line),
                f"It held {own:,.0f} of {capacity:,.0f} MiB itself." if own and capacity else "",
            ],
            pod.spec.node_name,
        )
        return
    yield Cause(
        "OutOfGpuMemory",
        "It ran out of the GPU's own memory. The container's memory limit has no bearing on that.",
        "Lower the batch size or the context length, use a smaller precision, or ask for a larger "
        "GPU.",
        [quoted(line)],
    )


def _mebibytes(pattern: re.Pattern[str], line: str) -> float | None:
    if not (match := pattern.search(line)):
        return None
    figure, unit = filter(None, match.groups())
    is_number = figure.replace(".", "", 1).isdecimal()
    return float(figure) * {"GiB": 1024, "MiB": 1}.get(unit, 0) if is_number else None
