"""Our EndpointSlices, which add the activator to a Service's endpoints.

kube-proxy merges all the slices of a Service, so the Service itself is never changed.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from ipaddress import ip_address
from typing import NoReturn

import msgspec

from gpuyard.kube.api.objects import Metadata, OwnerReference
from gpuyard.kube.api.routes import Route
from gpuyard.kube.api.services import (
    DISCOVERY,
    MANAGED_BY,
    OUR_SLICES,
    SERVICE_NAME,
    US,
    EndpointConditions,
    ServiceObject,
    SliceEndpoint,
    SliceObject,
    SlicePort,
)
from gpuyard.kube.api.specs import API_VERSION
from gpuyard.kube.api.store import Store
from gpuyard.kube.client.listing import list_objects
from gpuyard.kube.client.rest import Api, Params, RequestFailed
from gpuyard.kube.client.watch import list_and_watch

_APPLY = {"fieldManager": "gpuyard", "force": "true"}
# The first is for the watch to show a write.
_AFTER_SUCCESS, _AFTER_FAILURE = 0.25, 2.0
# An endpoint of the type IPv4 cannot be a loopback address, as the sandbox's are.
_ON_LOOPBACK = "FQDN"


def slices_for(
    scaler: Metadata,
    service: ServiceObject,
    route: Route,
    ready: Sequence[str],
    terminating: Sequence[str] = (),
) -> list[SliceObject]:
    """Return a slice for each of the Service's IP families in which an activator has an address.

    A terminating endpoint keeps its connections. Cilium breaks those of one that is not listed.
    """
    by_type: dict[str, list[SliceEndpoint]] = {}
    for given in *ready, *terminating:
        address, is_ready = ip_address(given), given in ready
        conditions = EndpointConditions(ready=is_ready, terminating=not is_ready)
        if (family := f"IPv{address.version}") in service.spec.ip_families:
            kind = _ON_LOOPBACK if address.is_loopback else family
            by_type.setdefault(kind, []).append(SliceEndpoint([str(address)], conditions))
    speaks = {each.name: each.app_protocol for each in service.spec.ports}
    ports = [SlicePort(each.name, each.listen, speaks.get(each.name)) for each in route.ports]
    return [
        SliceObject(
            metadata=Metadata(
                name=f"{_prefix(scaler)}{kind.lower()}",
                namespace=scaler.namespace,
                labels={SERVICE_NAME: route.service, MANAGED_BY: US},
                owner_references=[
                    OwnerReference(API_VERSION, "InferenceScaler", scaler.name, scaler.uid)
                ],
            ),
            address_type=kind,
            endpoints=endpoints,
            ports=ports,
        )
        for kind, endpoints in by_type.items()
    ]


async def lists_a_replica(api: Api, ours: SliceObject) -> bool:
    """Return whether Kubernetes has given the Service a ready endpoint besides ours."""
    if ours.address_type == _ON_LOOPBACK:  # It cannot list the sandbox's pods.
        return True
    chosen = f"{SERVICE_NAME}={ours.metadata.labels.get(SERVICE_NAME)},{MANAGED_BY}!={US}"
    path = f"{DISCOVERY}/namespaces/{ours.metadata.namespace}/endpointslices"
    others = await list_objects(api, path, SliceObject, {"labelSelector": chosen})
    return any(each.ready_addresses for each in others)


def _prefix(scaler: Metadata) -> str:
    return f"gpuyard-{scaler.uid}-"


def _gist(it: SliceObject | None) -> object:
    return it and (it.metadata.labels.get(SERVICE_NAME), it.endpoints, it.ports)


class EndpointSlices:
    """Makes our slices what they should be. Each is written alone, and delays no other."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._present, self._tasks = Store[SliceObject](), asyncio.TaskGroup()
        self._written_until: dict[str, float] = {}
        self._last_written: dict[str, object] = {}
        """What we last made of each slice, which a lagging watch does not show. None if unsure."""
        self.has_synced = False
        self.refused: dict[str, RequestFailed] = {}
        """The error of each slice that the API server has refused, by its key."""

    def of(self, scaler: Metadata) -> list[SliceObject]:
        kinds = "ipv4", "ipv6", _ON_LOOPBACK.lower()
        found = (self._present.get(f"{scaler.namespace}/{_prefix(scaler)}{it}") for it in kinds)
        return [each for each in found if each]

    def is_present(self, wanted: SliceObject) -> bool:
        """Return whether the watch shows this slice, and we have written no other since."""
        key, gist = wanted.metadata.key, _gist(wanted)
        return _gist(self._present.get(key)) == gist == self._last_written.get(key, gist)

    async def follow_forever(self) -> NoReturn:
        def note_synced(is_synced: bool) -> None:
            self.has_synced = is_synced

        async with self._tasks:
            path = f"{DISCOVERY}/endpointslices"
            note = self._present.apply
            await list_and_watch(self._api, path, SliceObject, note, note_synced, OUR_SLICES)

    def make(self, wanted: Mapping[str, SliceObject]) -> None:
        """Begin the writes that make these, by their keys, the only slices of ours."""
        now = time.monotonic()
        self._written_until = {key: it for key, it in self._written_until.items() if it > now}
        keys = wanted.keys() | self._present.keys()
        self._last_written = {key: it for key, it in self._last_written.items() if key in keys}
        for key in keys - self._written_until.keys():
            old, new = self._present.get(key), wanted.get(key)
            if not self.is_present(new) if new else old and not old.metadata.deletion_timestamp:
                self._written_until[key], self._last_written[key] = float("inf"), None
                self._tasks.create_task(self._write(key, old, new))

    async def try_again(self, wanted: SliceObject) -> None:
        """Repeat a refused write as a dry run, since a service that is awake wants no slice."""
        await self._apply(wanted, {"dryRun": "All"})

    async def _write(self, key: str, old: SliceObject | None, new: SliceObject | None) -> None:
        is_done = await self._apply(new) if new else old is not None and await self._delete(old)
        self._last_written[key] = _gist(new) if is_done else None
        pause = _AFTER_SUCCESS if is_done else _AFTER_FAILURE
        self._written_until[key] = time.monotonic() + pause

    async def _delete(self, present: SliceObject) -> bool:
        try:
            await self._api.delete(present.path)
        except RequestFailed as error:
            return error.is_missing
        return True

    async def _apply(self, wanted: SliceObject, params: Params | None = None) -> bool:
        manifest = msgspec.to_builtins(wanted)
        stated = "name", "namespace", "labels", "ownerReferences"
        manifest["metadata"] = {key: manifest["metadata"][key] for key in stated}
        manifest |= {"apiVersion": DISCOVERY.removeprefix("/apis/"), "kind": "EndpointSlice"}
        try:
            await self._api.patch(wanted.path, manifest, "apply", {**_APPLY, **(params or {})})
        except RequestFailed as error:
            if not error.may_pass:
                self.refused[wanted.metadata.key] = error
            return False
        self.refused.pop(wanted.metadata.key, None)
        return True
