"""The chart's own service account, under which the live tests run gpuyard."""

import json

from gpuyard.kube.api.resources.roles import roles
from gpuyard.kube.translate import cards
from gpuyard.sandbox.gpu_operator import MIG_LAYOUTS, SHARINGS
from tests.support.chart import of_kind
from tests.support.live import eventually
from tests.support.proxy import PROXY_USER

NAMESPACE, NAME = "kube-system", "tested-gpuyard"
USER = f"system:serviceaccount:{NAMESPACE}:{NAME}"
ACTIVATOR = f"{NAME}-activator"
EVERY_RIGHT = {
    "scheduling": {
        "schedulerNames": ["volcano"],
        "extraOwners": [
            {"apiGroup": "example.com", "resource": "workflows"},
            {"apiGroup": "example.org", "resource": "trainers"},
        ],
    },
    "pools": {
        it: {"enabled": True} for it in ("clusterAPI", "karpenter", "aws", "provisioningRequest")
    },
    "nodeAutoscaler": {"placeholders": True},
    "hardware": {"migConfig": MIG_LAYOUTS, "sharingConfig": SHARINGS},
}
_ROLES = "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"


async def create(sandbox, helm):
    """Create the account with the chart's rights, and return its kubeconfig."""
    await sandbox.add_operator_configs()
    rendered = helm.render(EVERY_RIGHT | {"crds": {"enabled": False}}, NAME, NAMESPACE)
    items = of_kind(rendered, "Namespace", "ServiceAccount", *_ROLES)
    items += (it for it in rendered if it["metadata"]["name"].startswith(f"{NAME}-only-"))
    for each in items:  # So that a real release can take the reservations' namespace over.
        del each["metadata"]["labels"]["app.kubernetes.io/instance"]
    await sandbox.kubectl("create", "-f", "-", given="".join(map(json.dumps, items)))
    await sandbox.until_usable(cards.NAMESPACE)
    return await kubeconfig_of(sandbox, NAMESPACE, NAME)


async def restore_tenant_roles(sandbox):
    """A real release takes them over, and so deletes them from under the tests that follow."""
    await sandbox.kubectl("apply", "-f", "-", given="".join(map(json.dumps, roles())))

    async def is_aggregated():
        edit = await sandbox.api.read("/apis/rbac.authorization.k8s.io/v1/clusterroles/edit")
        return b"gpuqueries" in edit

    await eventually(is_aggregated)


async def token_of(sandbox, namespace, name):
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
    made = await sandbox.api.post(path, {"spec": {"expirationSeconds": 86400}})
    return json.loads(made)["status"]["token"]


async def kubeconfig_of(sandbox, namespace, name):
    user = {"token": await token_of(sandbox, namespace, name)}
    return sandbox.control_plane.write_kubeconfig(sandbox.directory / f"{name}.config", user=user)


class Denials:
    """Finds the calls that the API server has forbidden gpuyard, which ignores many silently."""

    def __init__(self, folder):
        rules = [{"level": "Metadata", "users": [USER, f"{USER}-activator", PROXY_USER]}]
        policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}
        (folder / "policy").write_text(json.dumps(policy | {"omitStages": ["RequestReceived"]}))
        self._log, self._taken = folder / "log", 0
        self.api_flags = {
            "audit-policy-file": folder / "policy",
            "audit-log-path": self._log,
            "audit-log-maxsize": 10_000,
        }

    async def take(self, api):
        """Return the calls forbidden since the last time, and that still are.

        A server that has just started forbids everything for a moment.
        """
        with self._log.open("rb") as log:
            log.seek(self._taken)
            lines = [line for line in log if line.endswith(b"\n")]
        self._taken += sum(map(len, lines))
        denied = (json.loads(it) for it in lines if b'/decision":"forbid"' in it)
        calls = {f"{it['verb']} {it['requestURI'].partition('?')[0]}": it for it in denied}
        return {call for call, event in calls.items() if not await _is_allowed(api, event)}


async def _is_allowed(api, event):
    user, about = event.get("impersonatedUser") or event["user"], event.get("objectRef")
    spec = {"user": user["username"], "groups": user["groups"]}
    if about:
        named = {key: about.get(key) for key in ("namespace", "resource", "subresource", "name")}
        spec["resourceAttributes"] = named | {"verb": event["verb"], "group": about.get("apiGroup")}
    else:
        spec["nonResourceAttributes"] = {"verb": event["verb"], "path": event["requestURI"]}
    review = await api.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
    return json.loads(review)["status"]["allowed"]
