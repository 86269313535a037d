"""Naming what a write of the controller's is for, so that faults can be aimed and counted."""

from tests.simulation.api_server import parse_path

_BY_RESOURCE = {
    ("pods", "binding"): "bind",
    ("pods", "eviction"): "evict",
    ("pods", "status"): "pod status",
    ("nodes", ""): "cordon",
    ("machines", ""): "mark machine",
    ("machinedeployments", ""): "resize group",
    ("deployments", "scale"): "scale",
    ("gpureservations", "status"): "reservation status",
    ("gpupools", "status"): "pool status",
    ("gpuqueues", "status"): "queue status",
    ("inferencescalers", "status"): "scaler status",
    ("leases", ""): "lease",
    ("events", ""): "event",
}
_BY_LEDGER = {
    "gpuyard": "checkpoint",
    "gpuyard-usage": "usage",
    "gpuyard-history": "unwritten runs",
    "gpuyard-pools": "pool ledger",
    "gpuyard-activator": "routes",
}
_BY_BODY = "allocate", "release", "suspend", "resume", "untrack", "add slice", "delete slice"

PURPOSES = *_BY_RESOURCE.values(), *_BY_LEDGER.values(), *_BY_BODY, "close day", "other", "read"


def purpose_of(call):
    _, _, plural, name, part = parse_path(call.path)
    if call.method == "GET":
        return "read"
    if plural == "gpuledgers":
        return _BY_LEDGER.get(name or call.body["metadata"]["name"], "close day")
    if plural == "resourceclaims":
        return "release" if call.body.get("status", {}).get("reservedFor") == [] else "allocate"
    if plural == "pytorchjobs":
        return "suspend" if any(call.body["metadata"]["labels"].values()) else "resume"
    if plural == "endpointslices":
        return "delete slice" if call.method == "DELETE" else "add slice"
    if (plural, part) == ("pods", "") and "finalizers" in str(call.body):
        return "untrack"
    return _BY_RESOURCE.get((plural, part), "other")
