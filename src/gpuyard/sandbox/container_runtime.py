"""What a node's container runtime makes of a container that names its GPU in its environment."""

from gpuyard.kube.api.objects import Object, PodObject
from gpuyard.kube.client.rest import Api, RequestFailed
from gpuyard.kube.translate import cards

_CDI_CLASS = "/apis/node.k8s.io/v1/runtimeclasses/nvidia-cdi"
_DEFAULT_KIND, PLUGINS_KIND = "management.nvidia.com/gpu", "k8s.device-plugin.nvidia.com/gpu"


async def inject_shared_card(api: Api, pod: PodObject) -> None:
    """Raise OSError if a container that shares a card would not get it.

    The GPU Operator uses CDI while the class `nvidia-cdi` exists. Otherwise NVIDIA's runtime is the
    default, and takes a UUID.
    """
    device = pod.metadata.annotations.get(cards.GPU_UUID)
    if not (device and cards.wired_container(pod)):
        return
    runtime, uses_cdi = pod.spec.runtime_class_name, await _uses_cdi(api)
    if uses_cdi and not runtime:
        raise OSError("Found no NVIDIA driver on your system")
    if uses_cdi and runtime != "nvidia-legacy":
        name = device if "=" in device else f"{_DEFAULT_KIND}={device}"
        if not name.startswith(f"{PLUGINS_KIND}="):
            raise OSError(f"failed to inject CDI devices: unresolvable CDI devices {name}")
    elif "=" in device:
        raise OSError(f"device error: {device}: unknown device")


async def _uses_cdi(api: Api) -> bool:
    try:
        await api.get(_CDI_CLASS, Object)
    except RequestFailed:
        return False
    return True
