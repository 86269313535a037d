"""What must be true once the cluster has settled. It is read without gpuyard."""

from collections import defaultdict

from tests.simulation.api_server import has_ended, is_deleted, stamp
from tests.simulation.controller_manager import is_tracked, owner_of
from tests.simulation.store import key_of
from tests.simulation.tenants import GPUS_A_NODE, RACK
from tests.simulation.truth import GPU, devices_of, holds_node, plain_gpus


def problems(server, truth, service):
    """Yield all that is not as it should be."""
    yield from _gangs(server)
    yield from _owners(server)
    yield from _machines(server)
    yield from _devices(server, truth)
    yield from _service(server, service)


def _name(stored):
    return stored["metadata"]["name"]


def _gangs(server):
    members = defaultdict(list)
    for pod in server["pods"]:
        if is_deleted(pod):
            yield f"{_name(pod)} is still stopping"
        elif not has_ended(pod):
            members[owner_of(pod).get("uid")].append(pod)
    for owner in *server["jobs"], *server["pytorchjobs"]:
        size = owner["spec"].get("completions", 3) - owner.get("status", {}).get("succeeded", 0)
        running = sum(map(holds_node, members[owner["metadata"]["uid"]]))
        if 0 < running < size:
            yield f"a gang is left in part: {_name(owner)} runs {running} of {size} pods"
        elif size and key_of(owner)[0] == "burst":
            yield f"{_name(owner)} has not run on the pool"
        elif not running and key_of(owner)[0] == "vision":
            yield f"{_name(owner)} waits within its guarantee"


def _owners(server):
    for job in server["pytorchjobs"]:
        if job["spec"].get("runPolicy", {}).get("suspend") or job["metadata"].get("labels"):
            yield f"a suspended owner is forgotten: {_name(job)}"
    for pod in server["pods"]:
        if owner_of(pod).get("kind") == "Job" and not (is_tracked(pod) or has_ended(pod)):
            yield f"its Job would never count {_name(pod)}"


def _machines(server):
    if not server["gpupools"].objects:
        yield "the pool has yet to be stated again"
    (group,) = server["machinedeployments"]
    if (machines := list(map(_name, server["machines"]))) or group["spec"]["replicas"]:
        yield f"a machine is forgotten: {group['spec']['replicas']} are wanted, and {machines} run"
    for node in server["nodes"]:
        if node["spec"].get("unschedulable"):
            yield f"{_name(node)} is left cordoned"


def _devices(server, truth):
    claims = server["resourceclaims"]
    if (allocated := sum(map(bool, map(devices_of, claims)))) != len(truth.pods_on("dra")):
        yield f"{allocated} claims are allocated for {len(truth.pods_on('dra'))} pods"
    free = {
        _name(node): int(node["status"]["allocatable"].get(GPU, 0))
        - sum(map(plain_gpus, truth.pods_on(_name(node))))
        for node in server["nodes"]
    }
    for reservation in server["gpureservations"]:
        chosen = [each["name"] for each in reservation.get("status", {}).get("nodes", ())]
        labels = (server["nodes"].objects["", it]["metadata"]["labels"] for it in chosen)
        is_in_rack = all(RACK.items() <= each.items() for each in labels)
        if stamp() < reservation["spec"]["start"]:
            yield f"{_name(reservation)} has yet to start"
        elif not is_in_rack or sum(free.pop(each) for each in chosen) < GPUS_A_NODE:
            yield f"{_name(reservation)} does not have its GPUs, on {chosen}"
    (gpus,) = (it["spec"]["devices"] for it in server["resourceslices"] if "-gpu." in _name(it))
    for by_claim, idle in (False, [*free.values()]), (True, [len(gpus) - allocated]):
        unbound = (each for each in server["pods"] if "nodeName" not in each["spec"])
        waiting = [each for each in unbound if by_claim == ("resourceClaims" in each["spec"])]
        # A gang that does not fit may have a backfill reservation of those GPUs.
        if waiting and all(_fits(each, waiting, idle) for each in waiting):
            yield f"{_name(waiting[0])} waits beside {sum(idle)} idle GPUs"


def _fits(pod, waiting, idle):
    """Return whether the pod's gang fits in the GPUs that are idle on each node."""
    owner = owner_of(pod)
    pods = 1 if owner["kind"] == "ReplicaSet" else sum(owner_of(it) == owner for it in waiting)
    return sum(gpus // (plain_gpus(pod) or 1) for gpus in idle) >= pods


def _service(server, service):
    replicas = server["deployments"].objects["chat", "chat"]["spec"]["replicas"]
    if service.held or (service.has_callers and not service.has_replica):
        yield "the service's callers get no answer"
    elif service.has_callers and server["endpointslices"].objects:
        yield "the activator stays in the path of a service that is awake"
    elif not service.has_callers and replicas:
        yield "the service does not go to zero"
    elif not service.has_callers and not service.leads_to_activator:
        yield "the service is at zero, with no way to the activator"
