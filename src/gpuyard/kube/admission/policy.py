"""The ValidatingAdmissionPolicy that refuses GPU pods which would get past gpuyard."""

import json
from collections.abc import Iterable
from typing import Any

from gpuyard.kube.admission.registration import OPTED_IN
from gpuyard.kube.declarations.words import NETWORK_CARDS, VGPU
from gpuyard.kube.hardware import cards
from gpuyard.model.resources import NVIDIA

_NAME = "gpuyard-no-bypass"
_API_VERSION = "admissionregistration.k8s.io/v1"

_CONTAINERS = "object.spec.containers + object.spec.?initContainers.orValue([])"
_ASKS = f"""
variables.containers.exists(c, c.?resources.?limits.orValue({{}}).exists(name,
    (name.startsWith('{NVIDIA}') || name.startsWith('{VGPU}'))
    && !(name in {json.dumps(NETWORK_CARDS)}) && string(c.resources.limits[name]) != '0'))
"""
_HIDES = f"""
variables.containers.all(c, c.?env.orValue([]).all(e,
    e.name != '{cards.VISIBLE_DEVICES}' || (has(e.valueFrom)
        ? variables.isOurs && e.valueFrom.?fieldRef.?fieldPath.orValue('') == "{cards.UUID_FIELD}"
        : e.?value.orValue('') in {json.dumps(cards.NO_DEVICES)})))
"""


def policy(scheduler_names: Iterable[str]) -> list[dict[str, Any]]:
    """With its binding. The API server holds it by itself, so it holds while gpuyard is down."""
    names = json.dumps(sorted(scheduler_names))
    variables = {
        "containers": _CONTAINERS,
        "isOurs": f"object.spec.schedulerName in {names} && !has(object.spec.nodeName)",
        "asksForGpus": _ASKS,
    }
    validations = {
        "!variables.asksForGpus || variables.isOurs": (
            "GPU pods in this namespace are placed by gpuyard: set schedulerName: gpuyard, and no "
            "nodeName. Its webhook does that while it is up, except for a DaemonSet."
        ),
        f"variables.asksForGpus || {_HIDES}": (
            f"A pod that asks for no GPU may not set {cards.VISIBLE_DEVICES} in this namespace."
        ),
        "!has(object.spec.resourceClaims)": (
            "A DRA claim could take a GPU past gpuyard, which places this namespace's GPU pods."
        ),
    }
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
    spec = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [pods | {"operations": ["CREATE"]}]},
        "variables": [{"name": name, "expression": _flat(it)} for name, it in variables.items()],
        "validations": [
            {"expression": _flat(it), "message": why} for it, why in validations.items()
        ],
    }
    binding = {
        "policyName": _NAME,
        "validationActions": ["Deny"],
        "matchResources": {"namespaceSelector": OPTED_IN},
    }
    return [
        {"apiVersion": _API_VERSION, "kind": kind, "metadata": {"name": _NAME}, "spec": each}
        for kind, each in [
            ("ValidatingAdmissionPolicy", spec),
            ("ValidatingAdmissionPolicyBinding", binding),
        ]
    ]


def _flat(expression: str) -> str:
    return " ".join(expression.split())
