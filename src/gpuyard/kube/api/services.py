"""The fields that we read of Services, EndpointSlices and NetworkPolicies."""

from msgspec import field

from gpuyard.kube.api.objects import Fields, LabelSelector, Object

DISCOVERY = "/apis/discovery.k8s.io/v1"
SERVICE_NAME = "kubernetes.io/service-name"
MANAGED_BY, US = "endpointslice.kubernetes.io/managed-by", "activator.gpuyard.io"
OUR_SLICES = {"labelSelector": f"{MANAGED_BY}={US}"}


class ServicePort(Fields):
    """An entry of a Service's `ports`."""

    port: int
    name: str = ""
    protocol: str = "TCP"
    app_protocol: str | None = None
    target_port: int | str = 0

    @property
    def target(self) -> int | str:
        return self.target_port or self.port


class ServiceSpec(Fields):
    """A Service's spec."""

    type: str = "ClusterIP"
    selector: dict[str, str] = {}
    cluster_ip: str = field(default="", name="clusterIP")
    ip_families: list[str] = []
    ports: list[ServicePort] = []
    publish_not_ready_addresses: bool = False
    internal_traffic_policy: str = ""
    external_traffic_policy: str = ""


class ServiceObject(Object):
    """A Service as the API server has it."""

    spec: ServiceSpec


class EndpointConditions(Fields):
    """An endpoint's `conditions`. One that does not say counts as ready."""

    ready: bool = True
    serving: bool = True
    terminating: bool = False


class SliceEndpoint(Fields):
    """An entry of an EndpointSlice's `endpoints`."""

    addresses: list[str]
    conditions: EndpointConditions = field(default_factory=EndpointConditions)


class SlicePort(Fields, omit_defaults=True):
    """An entry of an EndpointSlice's `ports`. Its name is that of a port of the Service."""

    name: str = ""
    port: int | None = None
    app_protocol: str | None = None


class SliceObject(Object, kw_only=True):
    """An EndpointSlice as the API server has it."""

    address_type: str
    endpoints: list[SliceEndpoint] | None = None
    ports: list[SlicePort] | None = None

    @property
    def path(self) -> str:
        about = self.metadata
        return f"{DISCOVERY}/namespaces/{about.namespace}/endpointslices/{about.name}"

    @property
    def addresses(self) -> list[str]:
        return [each.addresses[0] for each in self.endpoints or ()]

    @property
    def ready_addresses(self) -> list[str]:
        return [each.addresses[0] for each in self.endpoints or () if each.conditions.ready]


class PolicyPort(Fields):
    """An entry of a NetworkPolicy rule's `ports`. With no `port` it stands for all."""

    protocol: str = "TCP"
    port: int | str | None = None
    end_port: int | None = None


class IngressRule(Fields):
    """An entry of a NetworkPolicy's `ingress`. An empty list allows every source, or port."""

    sources: list[Fields] = field(default=[], name="from")
    ports: list[PolicyPort] = []


class PolicySpec(Fields):
    """A NetworkPolicy's spec."""

    pod_selector: LabelSelector = field(default_factory=LabelSelector)
    policy_types: list[str] = []
    ingress: list[IngressRule] = []


class PolicyObject(Object):
    """A NetworkPolicy as the API server has it."""

    spec: PolicySpec
