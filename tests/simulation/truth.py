"""What really happened, and the rules that must hold after every write. It uses none of gpuyard."""

import time
from collections import Counter
from dataclasses import dataclass

from tests.simulation.api_server import has_ended, is_deleted, parse_path
from tests.simulation.controller_manager import owner_of
from tests.simulation.store import key_of
from tests.simulation.writes import purpose_of

GPU = "nvidia.com/gpu"
FEATURES = (
    *("gang started", "evict", "untrack", "suspend", "resume", "allocate", "release"),
    *("Event Ordered", "Event GaveBack", "Event NodesLeft", "Event NodeReserved"),
    *("add slice", "delete slice", "scale to zero", "wake from zero"),
    *("usage", "close day", "unwritten runs", "run in the history", "usage in the history"),
)
"""What a run must have exercised, by the writes that the server accepted."""


class Violation(Exception):
    """A rule has been broken."""


@dataclass
class Run:
    """One pod. It is placed when a controller first sends its bind or a claim's allocation."""

    namespace: str
    name: str
    gpus: int
    placed: float | None = None
    node: str | None = None
    bound: float | None = None
    ended: float | None = None
    ended_in: int | None = None
    """The resource version of its end."""


def plain_gpus(pod):
    limits = (each["resources"].get("limits", {}) for each in pod["spec"]["containers"])
    return sum(int(each.get(GPU, 0)) for each in limits)


def holds_node(pod):
    return "nodeName" in pod["spec"] and not has_ended(pod)


def devices_of(claim):
    results = claim["status"].get("allocation", {}).get("devices", {}).get("results", ())
    return [(each["pool"], each["device"]) for each in results]


def has_failed(owner):
    return any(it["type"] == "Failed" for it in owner.get("status", {}).get("conditions", ()))


class Truth:
    """Follows the store and the controllers' calls, and ends the run when a rule is broken."""

    def __init__(self, server, service, fail):
        self._server, self._service, self._fail = server, service, fail
        self.runs, self.exercised = {}, Counter()
        self._pod_of = {}
        """The uid of the pod of each claim that there has been."""
        self.checked_at = []
        """The time up to which the usage was stored, at each calm."""
        self.writes = []
        """The time and purpose of each write that a controller has sent."""
        server.observers.append(self._observe)

    def pods_on(self, node):
        return [
            it for it in self._server["pods"] if holds_node(it) and it["spec"]["nodeName"] == node
        ]

    def claims_of(self, pod):
        names = (
            each["resourceClaimName"] for each in pod["status"].get("resourceClaimStatuses", ())
        )
        return [self._server["resourceclaims"].objects.get((key_of(pod)[0], it)) for it in names]

    def note_sent(self, call, holder):
        if (purpose := purpose_of(call)) in ("read", "lease"):
            return
        self.writes.append((now := time.time(), purpose))
        self._require(call.link.identity == holder, f"{call.link.name} writes without the Lease")
        if purpose in ("bind", "allocate") and "dryRun" not in call.params:
            _, namespace, _, name, _ = parse_path(call.path)
            uid = (
                call.body["metadata"]["uid"] if purpose == "bind" else self._pod_of[namespace, name]
            )
            # A process that was frozen may have planned this before.
            pauses = (since for since, until in call.link.pauses if since < now < until + 0.1)
            self.runs[uid].placed = min([self.runs[uid].placed or now, *pauses])

    def note_written(self, call, is_refused):
        is_dry = "dryRun" in call.params or "'dryRun': ['All']" in str(call.body)
        if not (is_refused or is_dry):
            purpose = purpose_of(call)
            self.exercised[f"Event {call.body['reason']}" if purpose == "event" else purpose] += 1

    def _require(self, holds, otherwise):
        if not holds:
            self._fail(Violation(otherwise))

    def _observe(self, kind, change):
        old, new = change.old, change.new
        name = (new or old)["metadata"]["name"]
        if kind.name == "Pod":
            self._follow(new or old, change)
        elif kind.name == "ResourceClaim":
            uid = self._pod_of[key_of(new or old)] = owner_of(new or old)["uid"]
            is_in_use = self.runs[uid].bound and not self.runs[uid].ended
            self._require(not is_in_use or (new and devices_of(new)), f"{name} is freed in use")
        elif kind.name == "Node" and not new:
            at_work = [it["metadata"]["name"] for it in self.pods_on(name) if not is_deleted(it)]
            self._require(not at_work, f"the machine {name} is deleted under {at_work}")
        elif kind.name in ("Job", "PyTorchJob") and new:
            self._require(not has_failed(new), f"an eviction has failed the {kind.name} {name}")
        elif kind.name == "Deployment" and name == "chat" and old:
            before, after = old["spec"]["replicas"], new["spec"]["replicas"]
            if before and not after:
                self.exercised["scale to zero"] += 1
                is_held = self._service.leads_to_activator
                self._require(is_held, "the last replica leaves, with no way to the activator")
            self.exercised["wake from zero"] += bool(after and not before)

    def _follow(self, pod, change):
        gpus = plain_gpus(pod) + len(pod["spec"].get("resourceClaims", ()))
        run = self.runs.setdefault(pod["metadata"]["uid"], Run(*key_of(pod), gpus))
        if run.node is None and "nodeName" in pod["spec"]:
            run.node, run.bound = pod["spec"]["nodeName"], change.at
            self._check_bind(pod, run.node)
            self.exercised["gang started"] += run.name.startswith("gang") and "-0-" in run.name
        if run.ended is None and (change.new is None or has_ended(pod)):
            run.ended, run.ended_in = change.at, change.version
        is_going = run.name == "steady" and is_deleted(pod)
        self._require(not is_going, "the protected pod is evicted")

    def _check_bind(self, pod, node):
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        if not (stored := self._server["nodes"].objects.get(("", node))):
            return self._require(False, f"{name} is bound to {node}, which is gone")
        residents = self.pods_on(node)
        used, offered = (
            sum(map(plain_gpus, residents)),
            int(stored["status"]["allocatable"].get(GPU, 0)),
        )
        self._require(
            used <= offered, f"a device is given twice: {used} of {node}'s {offered} GPUs"
        )
        for claim in self.claims_of(pod):
            reserved = [each["uid"] for each in claim["status"].get("reservedFor", ())]
            is_its = uid in reserved and {pool for pool, _ in devices_of(claim)} == {node}
            self._require(is_its, f"{name} is bound without its claim's devices")
        held = [
            it for each in residents for claim in self.claims_of(each) for it in devices_of(claim)
        ]
        return self._require(
            len(held) == len(set(held)), f"a device is given twice: {sorted(held)}"
        )
