"""Why CUDA fails as a program starts. One message can have several causes."""

import re
from collections.abc import Iterator
from functools import partial

from gpuyard.diagnose import kinds
from gpuyard.diagnose.case import Case
from gpuyard.diagnose.findings import Cause, quoted
from gpuyard.diagnose.logs import quote_from
from gpuyard.diagnose.objects import Pod
from gpuyard.kube.cards import NO_DEVICES, VISIBLE_DEVICES
from gpuyard.kube.declarations.words import is_gpu_pod
from gpuyard.kube.objects import Object
from gpuyard.model.gpus import compute_capability, cuda_version
from gpuyard.model.resources import NVIDIA

_OLD_DRIVER = (
    "unsatisfied condition: cuda",
    "driver version is insufficient",
    "driver on your system is too old",
    "PTX was compiled with an unsupported toolchain",
    "forward compatibility was attempted",
)
_ARCHITECTURE = "no kernel image is available", "is not compatible with the current PyTorch"
_FABRIC = "system not yet initialized", "Error 802", "CUDA_ERROR_SYSTEM_NOT_READY"
_MISMATCH = (
    "Error 803",
    "unsupported display driver / cuda driver",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
)
_STUB = "CUDA driver is a stub library", "CUDA_ERROR_STUB_LIBRARY"
_NO_HANDLER = ('no runtime for "nvidia" is configured',)
_NO_DRIVER = (
    "Found no NVIDIA driver",
    "NVIDIA Driver was not detected",
    "libcuda.so.1: cannot open",
    "libnvidia-ml.so.1: cannot open",
    "NVML Shared Library Not Found",
    "nvidia-smi: not found",
    "nvidia-smi: command not found",
    '"nvidia-smi": executable file not found',
    "no CUDA-capable device is detected",
    "No CUDA GPUs are available",
)
_NEEDS = re.compile(r"cuda>=(\d{1,3})\.(\d{1,2})|CUDA Version (\d{1,3})\.(\d{1,2})", re.IGNORECASE)
_IN_IMAGE = re.compile(r"cuda[-:/]?(\d\d)\.(\d)|\bcu(1\d)(\d)\b")
_HOST_LIBRARIES = "/usr/local/nvidia/lib64"


def causes_of_cuda_failure(case: Case, pod: Pod) -> Iterator[Cause]:
    text = _all_said(case, pod)
    seen = partial(quote_from, text)
    if not is_gpu_pod(pod):
        if pod.has_failed and (said := seen(*_NO_DRIVER, *_OLD_DRIVER)):
            fix = f"Add {NVIDIA}gpu: 1 to its container's resources.limits."
            yield Cause("RuntimeNotNvidia", "It looks for a GPU, and asks for none.", fix, said)
    elif said := seen(*_FABRIC):
        yield Cause(
            "FabricManagerDown",
            f"CUDA cannot start on {pod.spec.node_name}: Fabric Manager has not set up its "
            "NVSwitches.",
            "Start nvidia-fabricmanager there, in the very version of the driver. With the GPU "
            "Operator it runs in the driver's pod, so read that pod's log.",
            said,
            pod.spec.node_name,
        )
    elif said := seen(*_MISMATCH, *_STUB):
        yield Cause(
            "LibrariesHidden",
            "A libcuda of the image's own is found before the host driver's, and does not match "
            "it.",
            "Take the image's cuda/compat and stubs folders out of LD_LIBRARY_PATH and ld.so.conf.",
            [*said, *_library_path(pod)],
        )
    elif said := seen(*_ARCHITECTURE):
        yield _wrong_architecture(case, pod, said)
    elif (said := seen(*_OLD_DRIVER)) and not _driver_is_new_enough(case, pod, text):
        yield _old_driver(case, pod, text, said)
    elif said := said or seen(*_NO_HANDLER, *_NO_DRIVER):
        yield _no_driver(case, pod, said, bool(seen(*_NO_HANDLER)))


def _all_said(case: Case, pod: Pod) -> str:
    states = (it for each in pod.statuses for it in (each.last_state, each.state))
    messages = [it.message for state in states for it in (state.waiting, state.terminated) if it]
    is_stuck = pod.status.phase != "Running" or not all(
        it.state.running for it in pod.status.container_statuses
    )
    events = case.told_to("Pod", pod.metadata, "Failed", "FailedCreatePodSandBox") * is_stuck
    return "\n".join([*events, *messages, case.log_of(pod)])


def _needed_version(pod: Pod, text: str) -> tuple[int, int] | None:
    images = " ".join(each.image for each in pod.spec.containers)
    if not (match := _NEEDS.search(text) or _IN_IMAGE.search(images)):
        return None
    major, minor = filter(None, match.groups())
    return int(major), int(minor)


def _driver_is_new_enough(case: Case, pod: Pod, text: str) -> bool:
    """CUDA calls a driver insufficient also when it finds none."""
    node, needed = case.nodes.get(pod.spec.node_name), _needed_version(pod, text)
    offered = cuda_version(node.labels) if node else None
    return bool(needed and offered and offered >= needed)


def _old_driver(case: Case, pod: Pod, text: str, said: list[str]) -> Cause:
    node, needed = case.nodes.get(pod.spec.node_name), _needed_version(pod, text)
    offered = cuda_version(node.labels) if node else None
    version = "{}.{}".format(*needed) if needed else ""
    most = ", which supports up to {}.{}".format(*offered) if offered else ""
    keep_off = f' With gpuyard, gpuyard.io/min-cuda: "{version}" keeps it off such nodes.'
    return Cause(
        "DriverTooOld",
        f"Its image's {f'CUDA {version}'.strip()} is too new for the driver of "
        f"{pod.spec.node_name}{most}.",
        f"Upgrade that driver, or use an image built for an older CUDA.{keep_off * bool(needed)}",
        said,
    )


def _wrong_architecture(case: Case, pod: Pod, said: list[str]) -> Cause:
    node = case.nodes.get(pod.spec.node_name)
    capability = compute_capability(node.labels) if node else None
    version = "{}.{}".format(*capability) if capability else "its compute capability"
    return Cause(
        "WrongArchitecture",
        f"Its image has no code for the {(node and node.gpu_model) or 'GPU'} of "
        f"{pod.spec.node_name}.",
        f"Use a build for {version}, as with TORCH_CUDA_ARCH_LIST, or select another GPU model.",
        said,
    )


def _no_driver(case: Case, pod: Pod, said: list[str], has_no_handler: bool) -> Cause:
    name = pod.spec.node_name
    if has_no_handler:
        fix = "Mend the container toolkit there. With CDI, remove runtimeClassName instead."
        message = f"The container runtime of {name} has no nvidia handler."
        return Cause("RuntimeNotNvidia", message, fix, said, name)
    for container in pod.spec.containers:
        for variable in VISIBLE_DEVICES, "CUDA_VISIBLE_DEVICES":
            entry = next((each for each in container.env if each.name == variable), None)
            if (
                entry
                and not entry.value_from
                and entry.value in (*NO_DEVICES, "-1")
                and container.resources.limits.get(f"{NVIDIA}gpu")
            ):
                message = f"Its container {container.name} hides its own GPU by {variable}."
                return Cause("LibrariesHidden", message, "Remove that variable.", said)
    node = case.nodes.get(name)
    is_mounted = node is not None and "cloud.google.com/gke-accelerator" in node.labels
    paths = _library_path(pod)
    has_class = "nvidia" in case.snapshot.all(kinds.RUNTIME_CLASS, Object)
    is_runtime_right = is_mounted or (pod.spec.runtime_class_name or "").startswith("nvidia")
    if is_runtime_right or (paths and _HOST_LIBRARIES not in paths[0] and not has_class):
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
        f"It was given a GPU and sees no driver: {name} ran it without NVIDIA's container runtime.",
        "Set runtimeClassName: nvidia, or make that runtime the node's default, or turn on CDI.",
        [*said, "The RuntimeClass nvidia exists, and it does not name it." * has_class],
    )


def _library_path(pod: Pod) -> list[str]:
    paths = filter(None, (each.variable("LD_LIBRARY_PATH") for each in pod.spec.containers))
    return [f"It sets LD_LIBRARY_PATH to {quoted(path)}." for path in paths]
