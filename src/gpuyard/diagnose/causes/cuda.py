"""Why CUDA fails as a program starts. One message can have several causes."""

import re
from collections.abc import Iterator
from functools import partial

from gpuyard.diagnose import kinds
from gpuyard.diagnose.cluster_index import ClusterIndex, gpu_containers
from gpuyard.diagnose.findings import Cause, quoted
from gpuyard.diagnose.logs import quote_from
from gpuyard.diagnose.objects import Pod
from gpuyard.kube.api.foreign_keys import is_gpu_pod
from gpuyard.kube.api.objects import Object
from gpuyard.kube.translate.cards import NO_DEVICES, VISIBLE_DEVICES
from gpuyard.model.gpus import compute_capability, cuda_version
from gpuyard.model.resources import NVIDIA

_OLD_DRIVER = (
    "unsatisfied condition: cuda",
    "driver on your system is too old",
    "PTX was compiled with an unsupported toolchain",
    "forward compatibility was attempted",
)
# CUDA says this also when it finds no driver at all.
_INSUFFICIENT = "driver version is insufficient"
_ARCHITECTURE = "no kernel image is available", "is not compatible with the current PyTorch"
_FABRIC = "system not yet initialized", "CUDA_ERROR_SYSTEM_NOT_READY"
_MISMATCH = (
    "Error 803: system",
    "unsupported display driver / cuda driver",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
)
_STUB = "CUDA driver is a stub library", "CUDA_ERROR_STUB_LIBRARY"
_NO_HANDLER = ('no runtime for "nvidia" is configured',)
_NVML_MISMATCH = "driver/library version mismatch"
_DEVICE_TAKEN = "Failed to initialize NVML: Unknown Error"
# NVIDIA's images print this as they start, whether or not the program needs a GPU.
_BANNER = "NVIDIA Driver was not detected"
_NO_DRIVER = (
    "Found no NVIDIA driver",
    "libcuda.so.1: cannot open",
    "libnvidia-ml.so.1: cannot open",
    "NVML Shared Library Not Found",
    "nvidia-smi: not found",
    "nvidia-smi: command not found",
    '"nvidia-smi": executable file not found',
    "Failed to infer device type",
)
_NO_DEVICE = "no CUDA-capable device is detected", "No CUDA GPUs are available"
_NEEDS = re.compile(r"cuda>=(\d{1,3})\.(\d{1,2})|CUDA Version (\d{1,3})\.(\d{1,2})", re.IGNORECASE)
_IN_IMAGE = re.compile(r"cuda[-:/]?(\d\d)\.(\d)|\bcu(1\d)(\d)\b")
_HOST_LIBRARIES = "/usr/local/nvidia/lib64"


def causes_of_cuda_failure(cluster: ClusterIndex, pod: Pod) -> Iterator[Cause]:
    if not is_gpu_pod(pod):
        signs = *_NO_DRIVER, *_NO_DEVICE, _INSUFFICIENT
        if pod.has_failed and (said := quote_from(cluster.last_lines_of(pod), *signs)):
            fix = f"Add {NVIDIA}gpu: 1 to its container's resources.limits."
            yield Cause("RuntimeNotNvidia", "It looks for a GPU, and asks for none.", fix, said)
    elif (pod.has_failed or not _uses_its_gpus(cluster, pod)) and (
        cause := _first_cause(cluster, pod)
    ):
        yield cause


def _first_cause(cluster: ClusterIndex, pod: Pod) -> Cause | None:
    text, node = _messages_and_logs(cluster, pod), pod.spec.node_name
    seen = partial(quote_from, text)
    if said := seen(*_FABRIC):
        message = f"CUDA cannot start on {node}: Fabric Manager has not set up its NVSwitches."
        fix = (
            "Start nvidia-fabricmanager there, in the very version of the driver. With the GPU "
            "Operator it runs in the driver's pod, so read that pod's log."
        )
        return Cause("FabricManagerDown", message, fix, said, node)
    if said := seen(_NVML_MISMATCH):
        message = f"The driver's libraries do not match the kernel module that {node} has loaded."
        fix = (
            "If its driver was upgraded, drain and reboot it. If other images work there, take "
            "libnvidia-ml out of this one."
        )
        return Cause("DriverMismatch", message, fix, said, node)
    if said := seen(*_MISMATCH, *_STUB):
        message = (
            "The image's own libcuda is found before the host driver's, and does not match it."
        )
        fix = (
            "Take the image's cuda/compat and stubs folders out of LD_LIBRARY_PATH and ld.so.conf."
        )
        return Cause("LibrariesHidden", message, fix, [*said, *_library_path(pod)])
    if said := seen(*_ARCHITECTURE):
        return _wrong_architecture(cluster, pod, said)
    is_new_enough = _driver_is_new_enough(cluster, pod, text)
    if said := seen(*_OLD_DRIVER) or ([] if is_new_enough else seen(_INSUFFICIENT)):
        return _old_driver(
            cluster, pod, None if is_new_enough else _needed_version(pod, text), said
        )
    if said := seen(*_NO_HANDLER):
        message = f"The container runtime of {node} has no nvidia handler."
        fix = "With CDI, remove runtimeClassName."
        toolkit = "fix the container toolkit there."
        return Cause("RuntimeNotNvidia", message, fix, said, node, admin_fix=toolkit)
    if said := seen(_INSUFFICIENT, _BANNER, *_NO_DRIVER):
        return _hidden_by_variable(pod, said) or _no_driver(cluster, pod, said)
    if said := seen(*_NO_DEVICE, _DEVICE_TAKEN):
        has_driver = bool(seen(_DEVICE_TAKEN)) or _is_given_the_driver(cluster, pod)
        usual = _no_device(pod, said) if has_driver else _no_driver(cluster, pod, said)
        return _hidden_by_variable(pod, said) or usual
    return None


def _uses_its_gpus(cluster: ClusterIndex, pod: Pod) -> bool:
    return not cluster.shares_a_card(pod) and any(each.activity for each in cluster.gpus_of(pod))


def _messages_and_logs(cluster: ClusterIndex, pod: Pod) -> str:
    """Join the pod's messages and its GPU containers' logs. Others are right to find no GPU."""
    states = (it for each in pod.statuses for it in (each.last_state, each.state))
    messages = [it.message for state in states for it in (state.waiting, state.terminated) if it]
    is_running = all(each.state.running for each in pod.status.container_statuses)
    if pod.status.phase != "Running" or not is_running:
        messages[:0] = cluster.event_messages(
            "Pod", pod.metadata, "Failed", "FailedCreatePodSandBox"
        )
    logs = [cluster.log_of(pod, each.name) for each in gpu_containers(pod)] or [cluster.log_of(pod)]
    return "\n".join([*messages, *logs])


def _needed_version(pod: Pod, text: str) -> tuple[int, int] | None:
    images = " ".join(each.image for each in pod.spec.containers)
    if not (match := _NEEDS.search(text) or _IN_IMAGE.search(images)):
        return None
    major, minor = filter(None, match.groups())
    return int(major), int(minor)


def _driver_is_new_enough(cluster: ClusterIndex, pod: Pod, text: str) -> bool:
    node, needed = cluster.nodes.get(pod.spec.node_name), _needed_version(pod, text)
    offered = cuda_version(node.labels) if node else None
    return bool(needed and offered and offered >= needed)


def _old_driver(
    cluster: ClusterIndex, pod: Pod, needed: tuple[int, int] | None, said: list[str]
) -> Cause:
    node = cluster.nodes.get(pod.spec.node_name)
    offered = cuda_version(node.labels) if node else None
    version = "{}.{}".format(*needed) if needed else ""
    most = ", which supports up to {}.{}".format(*offered) if offered else ""
    keep_off = (
        f' With gpuyard, gpuyard.io/min-cuda: "{version}" keeps it off such nodes.'
        if needed
        else ""
    )
    return Cause(
        "DriverTooOld",
        f"Its image's {f'CUDA {version}'.strip()} is too new for the driver of "
        f"{pod.spec.node_name}{most}.",
        f"Use an image built for an older CUDA.{keep_off}",
        said,
        admin_fix="upgrade that driver.",
    )


def _wrong_architecture(cluster: ClusterIndex, pod: Pod, said: list[str]) -> Cause:
    node = cluster.nodes.get(pod.spec.node_name)
    capability = compute_capability(node.labels) if node else None
    version = "{}.{}".format(*capability) if capability else "its compute capability"
    return Cause(
        "WrongArchitecture",
        f"Its image has no code for the {(node and node.gpu_model) or 'GPU'} of "
        f"{pod.spec.node_name}.",
        f"Use a build for {version}, as with TORCH_CUDA_ARCH_LIST, or select another GPU model.",
        said,
    )


def _hidden_by_variable(pod: Pod, said: list[str]) -> Cause | None:
    for container in gpu_containers(pod):
        for each in container.env:
            is_a_list_of_gpus = each.name in (VISIBLE_DEVICES, "CUDA_VISIBLE_DEVICES")
            if is_a_list_of_gpus and not each.value_from and each.value in (*NO_DEVICES, "-1"):
                message = f"Its container {container.name} hides its own GPU by {each.name}."
                return Cause("LibrariesHidden", message, "Remove that variable.", said)
    return None


def _is_given_the_driver(cluster: ClusterIndex, pod: Pod) -> bool:
    """Return whether it has the driver: on GKE, or if a pod of its runtime uses a GPU there."""
    node, runtime = cluster.nodes.get(pod.spec.node_name), pod.spec.runtime_class_name or ""
    if runtime.startswith("nvidia") or (node and "cloud.google.com/gke-accelerator" in node.labels):
        return True
    others = (each for each in cluster.residents[pod.spec.node_name] if each is not pod)
    alike = (each for each in others if (each.spec.runtime_class_name or "") == runtime)
    return any(_uses_its_gpus(cluster, each) for each in alike)


def _no_device(pod: Pod, said: list[str]) -> Cause:
    return Cause(
        "GpuNotVisible",
        f"It has the driver of {pod.spec.node_name}, and cannot open the GPU that it was given.",
        "Delete the pod: a container can lose its devices when systemd reloads, which CDI "
        "prevents. If a new one fails too, check its CUDA_VISIBLE_DEVICES.",
        said,
        admin_fix="check the node's nvidia-smi.",
    )


def _no_driver(cluster: ClusterIndex, pod: Pod, said: list[str]) -> Cause:
    paths = _library_path(pod)
    has_class = "nvidia" in cluster.snapshot.all(kinds.RUNTIME_CLASS, Object)
    is_path_wrong = paths and _HOST_LIBRARIES not in paths[0] and not has_class
    if is_path_wrong or _is_given_the_driver(cluster, pod):
        return Cause(
            "LibrariesHidden",
            "The driver's libraries are given to it, but its image or its env keeps it from "
            "finding them.",
            f"Put {_HOST_LIBRARIES} on LD_LIBRARY_PATH, and compute,utility in "
            "NVIDIA_DRIVER_CAPABILITIES.",
            [*said, *paths],
        )
    return Cause(
        "RuntimeNotNvidia",
        f"It was given a GPU and cannot find it, as when {pod.spec.node_name} runs it without "
        "NVIDIA's container runtime.",
        "Set runtimeClassName: nvidia.",
        [*said, "The RuntimeClass nvidia exists, and it does not name it." if has_class else ""],
        admin_fix="make that runtime the node's default, or turn on CDI.",
    )


def _library_path(pod: Pod) -> list[str]:
    paths = filter(None, (each.variable("LD_LIBRARY_PATH") for each in pod.spec.containers))
    return [f"It sets LD_LIBRARY_PATH to {quoted(path)}." for path in paths]
