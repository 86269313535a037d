"""Reading each pod together with its owners and the objects that it names."""

import asyncio
import math
from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from gpuyard.engine import ClusterStatus
from gpuyard.kube.api.events import Events
from gpuyard.kube.api.keys import Source
from gpuyard.kube.api.misspellings import misspellings
from gpuyard.kube.api.objects import OwnerReference, PodObject
from gpuyard.kube.api.scope import Scope
from gpuyard.kube.client.rest import Api
from gpuyard.kube.informers.lazy_informer import LazyInformer
from gpuyard.kube.informers.owners import Owners
from gpuyard.kube.translate.devices.catalog import DeviceCatalog
from gpuyard.kube.translate.integrations.context import Context
from gpuyard.kube.translate.integrations.survival import Survival, survival_of
from gpuyard.kube.translate.pods import to_pod
from gpuyard.kube.translate.sizes import excess_in_constraints
from gpuyard.limits import LONGEST_UNREAD
from gpuyard.model.pods import Pod
from gpuyard.model.reasons import Gated, OwnerUnknown
from gpuyard.model.topology import network_tiers

_PROTECTED_EVERY = 3600.0
_UNPATCHED_FOR = 600.0


class PodReader:
    """Translates pods, and tracks what each translation depended on."""

    def __init__(
        self,
        api: Api,
        tasks: asyncio.TaskGroup,
        events: Events,
        scope: Scope,
        status: ClusterStatus,
        pods: Mapping[str, PodObject],
        devices: DeviceCatalog,
        on_change: Callable[[str], object],
    ) -> None:
        """`on_change` is given the uid of each pod that would now read differently."""
        self._events, self._scope, self._status = events, scope, status
        self.owners = Owners(api, tasks, pods, on_change)
        self._lazy_informer = LazyInformer(api, tasks, on_change)
        self._pods, self._devices, self._on_change = pods, devices, on_change
        self._unpatchable: set[tuple[str, str]] = set()
        self._known_owners: dict[str, set[str]] = {}
        """The uids of each pod's owners, as of the last time that all of them could be read."""
        self._protected_until: dict[str, float] = {}
        self._warned: set[str] = set()
        self._tiers: tuple[str, ...] = ()
        self._within_tiers: set[str] = set()

    @property
    def is_waiting(self) -> bool:
        """Return whether the first lookup of an owner or a named kind is still under way."""
        return bool(self.owners.awaited or self._lazy_informer.awaited)

    def read(self, given: PodObject) -> Pod:
        """Return the model's pod. It has an obstacle while something that it names is unread."""
        metadata, tree = given.metadata, self._status.queue_tree
        if given.spec.node_name and given.spec.affinity:
            self._warn_of_excess(given)
        if not self._scope.covers(given):
            offered, uid = self._status.offered_resources, metadata.uid
            context = Context(self._scope, offered=offered, devices=self._devices, asker=uid)
            return to_pod(given, [], tree, context)
        owners, unknown = self.owners.of(metadata)
        context = self.context_for(metadata.uid)
        pod = to_pod(given, owners, tree, context)
        awaited = (
            (unknown.kind, unknown.name) if unknown else self._lazy_informer.awaited_by(pod.uid)
        )
        if not awaited:
            self._known_owners[pod.uid] = {each.metadata.uid for each in owners}
        elif (
            self._is_protected(pod, unknown)
            if pod.assignment
            else not isinstance(pod.obstacle, Gated)
        ):
            return replace(pod, obstacle=OwnerUnknown(*awaited))
        if pod.is_waiting and pod.uid not in self._warned:
            lineage = metadata, *(each.metadata for each in owners)
            unknown_keys = misspellings(*(it for m in lineage for it in (m.annotations, m.labels)))
            for reason, message in *context.warnings, *(("UnknownKey", it) for it in unknown_keys):
                self._warned.add(pod.uid)
                self._events.warn("Pod", metadata, reason, message)
        return pod

    def context_for(self, uid: str) -> Context:
        """Return a fresh context, whose lookups are tracked for the pod or scaler `uid`."""
        self._lazy_informer.forget(uid)
        self._devices.forget(uid)
        look_up = partial(self._lazy_informer.find, uid)
        return Context(
            self._scope,
            look_up,
            partial(self._tiers_for, uid),
            self._status.offered_resources,
            self._unpatchable,
            self._devices,
            uid,
        )

    def survival_of(self, given: PodObject) -> Survival:
        return survival_of(given, self.owners.of(given.metadata)[0], self._unpatchable)

    def top_owner(self, given: PodObject) -> Source | None:
        """Return the topmost owner that could be read, other than a pod."""
        readable = [each for each in self.owners.of(given.metadata)[0] if each.api_version]
        return readable[-1] if readable else None

    def note_unpatchable(self, namespace: str, kind: str) -> None:
        """Price a namespace's evictions as plain ones for a while, since a patch was refused."""

        def change(apply: Callable[[tuple[str, str]], None]) -> None:
            apply((namespace, kind))
            for uid, pod in self._pods.items():
                if pod.metadata.namespace == namespace:
                    self._on_change(uid)

        if (namespace, kind) not in self._unpatchable:
            change(self._unpatchable.add)
            asyncio.get_running_loop().call_later(_UNPATCHED_FOR, change, self._unpatchable.discard)

    def forget(self, uid: str) -> None:
        self.owners.forget(uid)
        self._lazy_informer.forget(uid)
        self._devices.forget(uid)
        self._known_owners.pop(uid, None)
        self._protected_until.pop(uid, None)
        self._warned.discard(uid)
        self._within_tiers.discard(uid)

    def outdated_by_nodes(self) -> set[str]:
        """Return the uids of the pods that were read when the network had other tiers."""
        if self._within_tiers and self._tiers != self._current_tiers():
            self._tiers = self._current_tiers()
            return self._within_tiers
        return set()

    def _is_protected(self, pod: Pod, unknown: OwnerReference | None) -> bool:
        """Return whether a running pod is safe from eviction, as what is unread may protect it.

        Its author can name something that can never be read. So an owner that is named later
        earns it nothing, and anything else earns it a few minutes an hour.
        """
        if unknown and unknown.uid not in self._known_owners.get(pod.uid, [unknown.uid]):
            return False
        loop = asyncio.get_running_loop()
        if loop.time() > self._protected_until.get(pod.uid, -math.inf) + _PROTECTED_EVERY:
            self._protected_until[pod.uid] = loop.time() + LONGEST_UNREAD
            # A timer may fire a little early.
            loop.call_later(LONGEST_UNREAD + 0.1, self._on_change, pod.uid)
        return loop.time() < self._protected_until[pod.uid]

    def _warn_of_excess(self, given: PodObject) -> None:
        if given.metadata.uid not in self._warned and (excess := excess_in_constraints(given.spec)):
            self._warned.add(given.metadata.uid)
            message = f"It has {excess}, so its constraints are ignored in placing other pods."
            self._events.warn("Pod", given.metadata, "NotHonoured", message)

    def _tiers_for(self, uid: str) -> tuple[str, ...]:
        self._tiers = self._tiers if self._within_tiers else self._current_tiers()
        self._within_tiers.add(uid)
        return self._current_tiers()

    def _current_tiers(self) -> tuple[str, ...]:
        return network_tiers(self._status.topology_levels)
