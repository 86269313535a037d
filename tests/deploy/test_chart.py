"""The chart as Helm renders it, with no cluster."""

import json
import tomllib
from itertools import product

import pytest
import typer.main
import yaml

from gpuyard.cli.run import run
from gpuyard.kube.api.resources.crds import definitions
from gpuyard.kube.api.resources.roles import roles
from gpuyard.kube.api.routes import POD_LABEL, PORTS
from gpuyard.kube.controller.admission.policy import policy
from gpuyard.kube.translate.integrations.owner_kinds import KINDS
from tests.support.chart import CHART, CHECKOUT, HelmFailed, of_kind

STALE = "run `make chart`"
READING = {"get", "list", "watch"}
EVERYTHING = yaml.safe_load("""
image: {repository: example.com/gpuyard, pullSecrets: [pull]}
scheduling:
  nodeSelector: pool in (a, b)
  schedulerNames: [volcano, kai-scheduler]
  usageHalfLife: 12h
  overrideBudgetsAfter: 1h
brakes: {maxEvictionsPerHour: 1000000, maxNodeRemovalsPerHour: 0, maxHourlyCost: 99.5}
webhook: {standInForKueue: true, tolerateGpuTaint: true, keepGpuNodesClear: true}
history: {urlSecret: database, retention: 90d}
serving: {scrapeInterval: 10s}
prometheus: {url: "http://prometheus.example:9090", tokenSecret: prometheus}
pools: {clusterAPI: {enabled: true, namespaces: [infra]}, karpenter: {enabled: true}}
nodeAutoscaler: {name: karpenter, placeholders: true}
hardware:
  dcgmNamespace: operator
  quarantineBudget: 10%
  migConfig: operator/layouts
  migConfigDelay: 2m
  sharingConfig: operator/sharings
  reshapeTimeout: 5m
fractions: {reservationImage: example.com/shell}
serviceMonitor: {enabled: true, labels: {release: monitoring}}
prometheusRule: {enabled: true}
tlsSecret: dashboard-tls
verbose: true
""")
NOTHING = {
    **{it: {"enabled": False} for it in ("webhook", "serving", "fractions", "crds")},
    "nodeAutoscaler": {"name": "none"},
    "scheduling": {"patchOwners": False, "allocateClaims": False},
    "tenants": {"roles": False},
    "requireToken": False,
}


@pytest.fixture(scope="module")
def everything(helm):
    return helm.render(EVERYTHING)


@pytest.fixture(scope="module")
def shadow(helm):
    return helm.render(EVERYTHING | {"shadow": {"enabled": True, "drafts": "kind: GpuQueue"}})


@pytest.fixture(scope="module")
def on_volume(helm):
    return helm.render(EVERYTHING | {"history": {"volumeClaim": "disk"}, "replicas": 1})


def pod_of(manifests, name="gpuyard"):
    (found,) = (it for it in of_kind(manifests, "Deployment") if it["metadata"]["name"] == name)
    return found["spec"]["template"]["spec"]


def arguments_in(manifests):
    return pod_of(manifests)["containers"][0]["args"]


def rights_in(manifests):
    """Each as its verb, group, resource, name and namespace. Without the last two it is for all."""
    return {
        (*right, role["metadata"].get("namespace"))
        for role in of_kind(manifests, "Role", "ClusterRole")
        for rule in role["rules"]
        for right in product(
            rule["verbs"],
            rule.get("apiGroups", [""]),
            rule.get("resources") or rule["nonResourceURLs"],
            rule.get("resourceNames", [None]),
        )
    }


def test_it_passes_lint_and_has_the_packages_version(helm):
    helm.run("lint", "--strict", CHART, values=EVERYTHING)
    version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_every_object_has_the_standard_labels(everything, shadow):
    standard = {f"app.kubernetes.io/{it}" for it in ("name", "instance", "version", "managed-by")}
    assert all(standard < each["metadata"]["labels"].keys() for each in everything + shadow)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replicaCount": 2}, "replicaCount"),
        ({"pools": {"clusterAPI": {"enable": True}}}, "enable"),
        ({"brakes": {"maxEvictionsPerHour": -1}}, "maxEvictionsPerHour"),
        ({"hardware": {"migConfig": "layouts"}}, "migConfig"),
        ({"scheduling": {"extraOwners": [{"apiGroup": "*", "resource": "*"}]}}, "extraOwners"),
    ],
)
def test_schema_refuses_and_names_a_bad_value(helm, values, named):
    with pytest.raises(HelmFailed, match=rf"(?s)schema.*{named}"):
        helm.render(values)


def test_history_comes_from_a_secret_or_lies_on_one_replicas_volume(
    helm, everything, shadow, on_volume
):
    from_secret = {"secretKeyRef": {"name": "database", "key": "url"}}
    assert pod_of(everything)["containers"][0]["env"] == [
        {"name": "GPUYARD_HISTORY", "valueFrom": from_secret}
    ]
    assert "env" not in pod_of(shadow)["containers"][0]
    with pytest.raises(HelmFailed, match="needs replicas: 1"):
        helm.render({"history": {"volumeClaim": "disk"}})
    assert "--history=sqlite:////var/lib/gpuyard/history.db" in arguments_in(on_volume)
    assert pod_of(on_volume)["volumes"][-1]["persistentVolumeClaim"] == {"claimName": "disk"}


def test_its_copies_are_current(everything):
    def specs(manifests):
        return {(it["kind"], it["metadata"]["name"]): it["spec"] for it in manifests}

    crds = of_kind(everything, "CustomResourceDefinition")
    assert specs(crds) == specs(yaml.safe_load_all(definitions())), STALE
    policies = of_kind(everything, "ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding")
    policies = [each for each in policies if "-only-" not in each["metadata"]["name"]]
    assert specs(policies) == specs(policy(["gpuyard", "volcano", "kai-scheduler"])), STALE
    shipped = {it["metadata"]["name"]: it["rules"] for it in of_kind(everything, "ClusterRole")}
    assert all(shipped[each["metadata"]["name"]] == each["rules"] for each in roles()), STALE
    alerts = yaml.safe_load((CHECKOUT / "deploy/monitoring/alerts.yaml").read_text())
    assert [each["spec"] for each in of_kind(everything, "PrometheusRule")] == [alerts], STALE


def test_every_flag_has_a_value_and_every_argument_is_a_flag(everything, shadow, on_volume):
    (app := typer.Typer(add_completion=False)).command()(run)
    flags = {each.opts[0] for each in typer.main.get_command(app).params}
    arguments = arguments_in(everything) + arguments_in(shadow) + arguments_in(on_volume)
    given = {it.partition("=")[0] for it in arguments}
    assert given - flags == {"run"}
    needless = {"--kubeconfig", "--context", "--audit-log", "--leader-election"}
    assert flags - given == needless | {"--admission-policy"}  # The chart installs that itself.


def test_the_admission_policy_is_installed_unless_it_is_turned_off(helm):
    kinds = "ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"

    def names(values):
        return sorted(each["metadata"]["name"] for each in of_kind(helm.render(values), *kinds))

    on_pods, on_us = ["gpuyard-no-bypass"] * 2, ["gpuyard-only-suspends"] * 2
    on_slices = ["gpuyard-only-own-endpoints"] * 2
    assert names({}) == on_pods + on_slices + on_us
    assert names({"admissionPolicy": {"enabled": False}}) == on_slices + on_us
    assert names({"scheduling": {"patchOwners": False}, "serving": {"enabled": False}}) == on_pods


def test_the_activator_has_pods_of_its_own_and_an_account_that_changes_nothing(helm, everything):
    own = [each for each in everything if each["metadata"]["name"] == "gpuyard-activator"]
    assert pod_of(own, "gpuyard-activator")["serviceAccountName"] == "gpuyard-activator"
    assert {(verb, kind, name) for verb, _, kind, name, _ in rights_in(own)} == {
        (verb, *what)
        for verb in ("list", "watch")
        for what in (("pods", None), ("gpuledgers", "gpuyard-activator"))
    }
    (deployment,), (service,) = of_kind(own, "Deployment"), of_kind(everything, "Service")
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert not service["spec"]["selector"].items() <= labels.items()
    found_by = f"--activator={deployment['metadata']['namespace']}/{labels[POD_LABEL]}"
    assert found_by in arguments_in(everything)
    opened = of_kind(own, "NetworkPolicy")[0]["spec"]["ingress"][0]["ports"]
    assert opened == [{"port": PORTS[0], "endPort": PORTS[-1]}]

    without = helm.render({"activator": {"enabled": False}})
    assert found_by not in arguments_in(without) and len(of_kind(without, "Deployment")) == 1


def test_limits_are_passed_as_they_were_written(everything):
    limits = {"evictions-per-hour=1000000", "node-removals-per-hour=0", "hourly-cost=99.5"}
    assert {f"--max-{each}" for each in limits} <= set(arguments_in(everything))


def test_what_is_turned_off_is_said_since_the_command_would_turn_it_on(helm):
    unlimited = {"maxEvictionsPerHour": "", "maxNodeRemovalsPerHour": ""}
    given = set(arguments_in(helm.render({"brakes": unlimited, "requireToken": False})))
    assert {f"--max-{it}-per-hour=unlimited" for it in ("evictions", "node-removals")} <= given
    assert "--no-require-token" in given and "--require-token" not in given


def test_no_right_is_a_wildcard_or_to_secrets(everything):
    rights = rights_in(everything)
    assert "*" not in json.dumps(list(rights))
    assert not [each for each in rights if each[2] == "secrets"]
    assert all(name and scope for _, _, kind, name, scope in rights if kind == "configmaps")


def test_with_every_feature_off_it_may_change_only_this(helm):
    writes = {
        " ".join(filter(None, (verb, *rest)))
        for verb, _, *rest in rights_in(helm.render(NOTHING))
        if verb not in READING
    }
    assert writes == {
        *(f"create {it}" for it in ("pods/binding", "pods/eviction", "events", "gpuledgers")),
        *(f"patch {it}/status" for it in ("pods", "gpuqueues", "gpupools", "gpureservations")),
        *(f"patch {it}" for it in ("nodes", "persistentvolumes", "persistentvolumeclaims")),
        "delete pods",
        "create gpuclusterqueries",
        *(f"delete gpu{it}queries" for it in ("", "cluster")),
        *(f"patch gpu{it}queries/status" for it in ("", "cluster")),
        "patch gpuledgers gpuyard",
        "patch gpuledgers gpuyard-pools",
        *(f"patch gpuledgers gpuyard-{it}" for it in ("history", "usage")),
        *(f"patch gpuledgers gpuyard-usage-{month:02}" for month in range(1, 13)),
        "create leases kube-system",
        "update leases gpuyard kube-system",
    }


def test_by_default_it_makes_no_pod_outside_its_reservations(helm):
    rights = rights_in(helm.render({"crds": {"enabled": False}}))
    scopes = {it[4] for it in rights if it[0] == "create" and it[2] == "pods"}
    assert scopes == {"gpuyard-reservations"}


def test_it_may_read_every_kind_of_owner_that_it_knows(everything):
    owners = {
        (verb, group, f"{it.lower()}s", None, None) for group, it in KINDS for verb in READING
    }
    assert owners - rights_in(everything) == set()


def test_shadow_installs_nothing_that_acts_and_has_the_rights_of_the_example(shadow):
    assert {each["kind"] for each in shadow} == {
        *("Deployment", "Service", "ConfigMap", "ServiceAccount", "ClusterRole"),
        *("ClusterRoleBinding", "ServiceMonitor", "PrometheusRule", "Secret"),
    }
    example = rights_in(yaml.safe_load_all((CHECKOUT / "examples/shadow/role.yaml").read_text()))
    assert example <= rights_in(shadow)
    more = {each[2] for each in rights_in(shadow) - example}
    assert more == {"tokenreviews", "subjectaccessreviews", "/metrics"}
