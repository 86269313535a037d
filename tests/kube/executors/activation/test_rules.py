"""Which Services are refused, which ports they get, and what the controller may write for them."""

import asyncio

import msgspec
import pytest
from msgspec.structs import replace

from gpuyard.kube.api.objects import Metadata
from gpuyard.kube.api.resources.inference_scaler import ScalerSpec, hold_limits_of
from gpuyard.kube.api.routes import PORTS, HoldLimits, Route, RoutePort, RouteTable
from gpuyard.kube.api.services import DISCOVERY, SERVICE_NAME, PolicyObject, ServiceObject
from gpuyard.kube.client.credentials import load_credentials
from gpuyard.kube.client.rest import Api, ApiError
from gpuyard.kube.executors.activation.endpoint_slices import (
    EndpointSlices,
    lists_a_replica,
    slices_for,
)
from gpuyard.kube.executors.activation.refusals import judge_service
from gpuyard.kube.executors.activation.route_table import table_with
from gpuyard.kube.translate.targets import TargetObject
from gpuyard.limits import MIB, MOST_ACTIVATOR_PORTS
from gpuyard.model.selectors import Selector
from gpuyard.sandbox.manifests import deployment, pod, scaler
from tests.support.echo import CONTAINER, GRPC
from tests.support.live import eventually

LIMITS = HoldLimits(1, 1, 1)
TEAM = [{"podSelector": {"matchLabels": {"team": "nlp"}}}]


def service(**spec):
    usual = {"selector": {"app": "chat"}, "ports": [{"port": 80, "targetPort": "grpc"}]}
    stored = {"metadata": {"name": "chat", "namespace": "nlp"}, "spec": usual | spec}
    return msgspec.convert(stored, ServiceObject)


def judged(*policies, pods=(), **spec):
    target = deployment(pod("chat", labels={"tier": "llm"}, containers=[CONTAINER]), 0)
    stored = [
        {"metadata": {"name": "p"}, "spec": {"policyTypes": ["Ingress"]} | it} for it in policies
    ]
    given = msgspec.convert(target, TargetObject), pods, msgspec.convert(stored, list[PolicyObject])
    return judge_service(service(**spec), *given, LIMITS, "/metrics")


def route(namespace="nlp", ports=("a",), name="chat"):
    return Route(namespace, name, Selector(), [RoutePort(it, 80) for it in ports], LIMITS, "/")


@pytest.mark.parametrize(
    ("policies", "is_refused"),
    [
        ([{}], True),
        ([{"ingress": [{"from": TEAM}]}], True),
        ([{"ingress": [{"from": [{"namespaceSelector": {}}]}]}], True),
        ([{"ingress": [{"ports": [{"port": 9090}]}, {"from": TEAM}]}], True),
        ([{"ingress": [{"ports": [{"port": GRPC, "protocol": "UDP"}]}]}], True),
        ([{"podSelector": {"matchLabels": {"added": "later"}}}], True),
        ([{"podSelector": {"matchLabels": {"app": "database"}}}], False),
        ([{"policyTypes": ["Egress"]}], False),
        ([{}, {"ingress": [{}]}], False),
        ([{}, {"ingress": [{"ports": [{"port": GRPC}]}]}], False),
        ([{"ingress": [{"ports": [{"port": "grpc"}]}]}], False),
        ([{"ingress": [{"ports": [{"port": 8000, "endPort": 8010}]}]}], False),
    ],
)
def test_network_policy_is_bypassed_unless_one_opens_the_port_to_all(policies, is_refused):
    verdict = judged(*policies, pods=[{"app": "chat", "added": "later"}])
    assert getattr(verdict, "reason", None) == ("NetworkPolicyBypassed" if is_refused else None)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"selector": {}}, "ServiceMismatch"),
        ({"selector": {"app": "chat", "pod-template-hash": "abc"}}, "ServiceMismatch"),
        ({"type": "ExternalName"}, "ServiceMismatch"),
        ({"ports": [{"port": 53, "protocol": "UDP"}, {"port": 443, "name": "https"}]}, None),
        ({"ports": [{"port": number} for number in range(1, 10)]}, None),
        ({"internalTrafficPolicy": "Local"}, None),
        ({"publishNotReadyAddresses": True}, None),
    ],
)
def test_service_that_the_activator_cannot_serve_is_refused(spec, reason):
    assert judged(**spec).reason == (reason or "ServiceUnsupported")


def test_route_leads_only_to_pods_of_both_the_service_and_the_target():
    pods = judged(selector={"tier": "llm"}).route.pods
    assert pods.matches({"tier": "llm", "app": "chat"})
    assert not (pods.matches({"tier": "llm", "app": "other"}) or pods.matches({"app": "chat"}))


def test_routes_keep_their_ports_and_a_freed_port_is_not_the_next_to_be_given():
    first = table_with(RouteTable({}, PORTS[-2]), {"a": route(), "b": route("speech")})
    assert [it.listens_on for it in first.routes.values()] == [[PORTS[-1]], [PORTS[0]]]
    second = table_with(first, {"a": route(ports="ab")})
    assert second.routes["a"].listens_on == [PORTS[-1], PORTS[1]]
    third = table_with(second, {"a": route(name="other")})
    assert third.routes["a"].listens_on == [PORTS[2]]


def test_namespace_gets_only_its_share_of_the_ports_and_of_the_table():
    greedy = {str(number): route("greedy") for number in range(MOST_ACTIVATOR_PORTS)}
    table = table_with(RouteTable(), greedy)
    assert len(table.routes) == MOST_ACTIVATOR_PORTS // 2
    huge = replace(route("wordy"), metrics_path="/" * (MIB // 2))
    later = table_with(table, {"huge": huge} | greedy | {"modest": route()})
    assert later.routes.keys() == table.routes.keys() | {"modest"}


@pytest.mark.parametrize(
    ("stated", "field"),
    [
        ({"hold": {"timeout": "2h"}}, ("hold", "timeout")),
        ({"hold": {"timeout": "0"}}, ("hold", "timeout")),
        ({"hold": {"maxBytes": "lots"}}, ("hold", "maxBytes")),
        ({"hold": {"maxBytes": "1Gi"}}, ("hold", "maxBytes")),
        ({"hold": {"maxBytes": -1}}, ("hold", "maxBytes")),
        ({"hold": {}, "service": None}, ("hold",)),
    ],
)
def test_bad_limit_is_named_and_the_default_holds(stated, field):
    spec = scaler("chat", maxReplicas=1, **{"service": "chat"} | stated)["spec"]
    limits = hold_limits_of(msgspec.convert(spec, ScalerSpec), faults := [])
    assert [each[0] for each in faults] == [field] and limits == HoldLimits(2000, 64 * MIB, 600)


async def test_slices_of_a_real_cluster_are_accepted_and_the_controller_may_touch_no_others(live):
    """Nothing connects to these addresses. They are those kept for documentation."""
    await live.create(scaler("chat", maxReplicas=1, slo={"latency": "1s"}))
    owner = msgspec.convert((await live.get(f"{live.scalers}/chat"))["metadata"], Metadata)
    stored = replace(route(), ports=[RoutePort("", 80, PORTS[0])])
    both = service(ipFamilies=["IPv4", "IPv6"]), stored, ["192.0.2.1", "2001:db8::1", "192.0.2.2"]
    wanted = {each.metadata.key: each for each in slices_for(owner, *both)}
    assert len(slices_for(owner, service(ipFamilies=["IPv4"]), *both[1:])) == 1

    async with Api(load_credentials(live.sandbox.controller_kubeconfig)) as api:
        slices = EndpointSlices(api)
        following = asyncio.create_task(slices.follow_forever())
        try:
            await eventually(lambda: slices.has_synced)
            slices.make(wanted)
            await eventually(lambda: all(map(slices.is_present, wanted.values())))
        finally:
            following.cancel()
            await asyncio.wait([following])
        ours, path = slices.of(owner)[0], f"{DISCOVERY}/namespaces/{live.namespace}/endpointslices"
        assert ours.address_type == "IPv4" and not await lists_a_replica(api, ours)

        about = {"name": "theirs", "labels": {SERVICE_NAME: "chat"}}
        listed = {"addressType": "IPv4", "endpoints": [{"addresses": ["192.0.2.3"]}]}
        await live.api.post(path, {"metadata": about} | listed)
        assert await lists_a_replica(api, ours)
        relabelled = {"metadata": {"labels": ours.metadata.labels}}
        for call in api.patch(f"{path}/theirs", relabelled), api.delete(f"{path}/theirs"):
            with pytest.raises(ApiError, match="only the EndpointSlices of its activator"):
                await call
