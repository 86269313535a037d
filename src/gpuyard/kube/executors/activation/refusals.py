"""Whether the activator can stand before a Service, and with which route."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuyard.kube.api.objects import PodSpec
from gpuyard.kube.api.routes import HoldLimits, Route, RoutePort
from gpuyard.kube.api.services import IngressRule, PolicyObject, ServiceObject, ServicePort
from gpuyard.kube.translate.constraints import selector_of
from gpuyard.kube.translate.integrations.owner_kinds import LWS
from gpuyard.kube.translate.targets import TargetObject
from gpuyard.limits import MOST_PORTS_A_SERVICE
from gpuyard.model.readings import Problem
from gpuyard.model.selectors import Labels, Selector
from gpuyard.model.units import some

_WITH_TLS = {"https", "tls", "grpcs", "kubernetes.io/wss"}


class Accepted(NamedTuple):
    """A Service that the activator can serve, and its route, which has no ports of ours yet."""

    service: ServiceObject
    route: Route


def judge_service(
    service: ServiceObject,
    target: TargetObject,
    pods: Iterable[Labels],
    policies: Sequence[PolicyObject],
    limits: HoldLimits,
    metrics_path: str,
) -> Accepted | Problem:
    """Accept or refuse the Service. `pods` are the labels of the target's present pods."""
    about, spec, leader = service.metadata, service.spec, _leaders_labels(target)
    named, selector = f"Service {about.name}", Selector.of(spec.selector)
    if spec.cluster_ip == "None":
        message = f"{named} is headless, so its callers look for pods, and not for an address."
        return Problem("ServiceHeadless", f"{message} Name a Service that has a cluster IP.")
    if spec.type == "ExternalName" or not (spec.selector and selector.matches(leader)):
        message = f"{named} does not select the pods of {target.kind} {target.metadata.name}."
        return Problem("ServiceMismatch", f"{message} Their template's labels must match it.")
    ports = [each for each in spec.ports if _is_plain_tcp(each)]
    if unsupported := _why_unsupported(service, ports):
        return Problem("ServiceUnsupported", f"{named} {unsupported}.")
    names = [_names_of(each.target, target.templates[0].spec) for each in ports]
    distinct = {frozenset(it.items()): it for it in (leader, *pods) if selector.matches(it)}
    for labels in distinct.values():
        if bypassed := _bypassed(policies, labels, names):
            message = (
                f"NetworkPolicy {some(bypassed)} limits who may call the pods of {named}, "
                "and any caller could reach them through the activator."
            )
            return Problem("NetworkPolicyBypassed", message)
    both = Selector(tuple(dict.fromkeys((*selector.requirements, *target.selector.requirements))))
    routed = [RoutePort(each.name, each.target) for each in ports]
    return Accepted(service, Route(about.namespace, about.name, both, routed, limits, metrics_path))


def _leaders_labels(target: TargetObject) -> Labels:
    """Return the labels that the first pod of every replica has."""
    labels = target.templates[0].metadata.labels
    if target.kind != "LeaderWorkerSet":
        return labels
    return labels | {f"{LWS}name": target.metadata.name, f"{LWS}worker-index": "0"}


def _is_plain_tcp(port: ServicePort) -> bool:
    speaks = port.app_protocol or port.name.partition("-")[0]
    return port.protocol == "TCP" and speaks.lower() not in _WITH_TLS


def _why_unsupported(service: ServiceObject, ports: Sequence[ServicePort]) -> str | None:
    spec = service.spec
    if not ports:
        return "has no TCP port without TLS"
    if len(ports) > MOST_PORTS_A_SERVICE:
        return f"has {len(ports):,} ports, and the limit is {MOST_PORTS_A_SERVICE}"
    if "Local" in (spec.internal_traffic_policy, spec.external_traffic_policy):
        return "has the traffic policy Local, and the activator does not run on every node"
    if spec.publish_not_ready_addresses:
        return "has publishNotReadyAddresses, and so sends requests to replicas that are loading"
    return None


def _names_of(port: int | str, pod: PodSpec) -> set[int | str]:
    """Return a `targetPort` by its number and by its name, since a policy may use either."""
    declared = (each for container in pod.containers for each in container.ports)
    pairs = ((each.name, each.container_port) for each in declared)
    return {port, *next((pair for pair in pairs if port in pair), ())}


def _bypassed(
    policies: Sequence[PolicyObject], labels: Labels, ports: Sequence[set[int | str]]
) -> list[str]:
    """Return the policies that isolate a pod, unless together they open these ports to all."""
    isolating = [
        each
        for each in policies
        if "Ingress" in each.spec.policy_types
        and selector_of(each.spec.pod_selector).matches(labels)
    ]
    for_all = [rule for each in isolating for rule in each.spec.ingress if not rule.sources]
    is_open = all(any(_allows(rule, port) for rule in for_all) for port in ports)
    return [] if is_open else [each.metadata.name for each in isolating]


def _allows(rule: IngressRule, port: set[int | str]) -> bool:
    number = next((each for each in port if isinstance(each, int)), 0)
    return not rule.ports or any(
        it.port is None
        or it.port in port
        or (isinstance(it.port, int) and it.port <= number <= (it.end_port or 0))
        for it in rule.ports
        if it.protocol == "TCP"
    )
