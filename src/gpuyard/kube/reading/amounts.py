"""A pod's requests, added up as the kubelet adds them."""

from collections import Counter

from gpuyard.kube.objects import Container, PodObject, PodSpec, Quantities
from gpuyard.model.resources import CPU, MEMORY, NVIDIA, parse_amount
from gpuyard.model.units import LARGEST_QUANTITY


def read_amounts(quantities: Quantities, faults: list[str]) -> Counter[str]:
    """The API server lets through only well-formed quantities, so one that fails is too large."""
    amounts: Counter[str] = Counter()
    for resource, text in quantities.items():
        try:
            amounts[resource] = parse_amount(resource, text)
        except ValueError as error:
            amounts[resource] = LARGEST_QUANTITY
            faults.append(f"{resource}: {error}")
    return amounts


def pod_amounts(pod: PodObject, faults: list[str]) -> Counter[str]:
    spec = pod.spec
    total: Counter[str] = Counter()
    peak_at_start: Counter[str] = Counter()
    for container in spec.init_containers:
        if container.is_sidecar:
            total += _container_amounts(pod, container, faults)
        else:
            peak_at_start |= total + read_amounts(container.resources.requests, faults)
    for container in spec.containers:
        total += _container_amounts(pod, container, faults)
    total |= peak_at_start
    if spec.resources:
        for resource, amount in read_amounts(spec.resources.requests, faults).items():
            if resource in (CPU, MEMORY) or resource.startswith("hugepages-"):
                total[resource] = amount
    total += read_amounts(spec.overhead, faults)
    return Counter({resource: min(n, _most_of(resource)) for resource, n in total.items()})


def _most_of(resource: str) -> int:
    """More than any node has, and little enough that the sum over all pods can be counted."""
    return 2**24 if resource.startswith(NVIDIA) else 2**47


def _container_amounts(pod: PodObject, container: Container, faults: list[str]) -> Counter[str]:
    """While it is being resized, a container holds the larger of the old and the new."""
    wanted = read_amounts(container.resources.requests, faults)
    for status in (*pod.status.container_statuses, *pod.status.init_container_statuses):
        if status.name == container.name and status.resources:
            held = read_amounts(status.resources.requests, faults)
            held |= read_amounts(status.allocated_resources, faults)
            resize = pod.condition("PodResizePending")
            return held if resize and resize.reason == "Infeasible" else held | wanted
    return wanted


def default_requests(template: PodSpec) -> None:
    """The API server does this to a pod, and not to a template."""
    for container in *template.containers, *template.init_containers:
        container.resources.requests = container.resources.limits | container.resources.requests
