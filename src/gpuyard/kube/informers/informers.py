"""The informers: a watch for each kind, whose changes are passed to the engine."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from gpuyard.engine import Engine, ServiceStatus
from gpuyard.kube.api import pauses
from gpuyard.kube.api.events import Events
from gpuyard.kube.api.objects import NodeObject, Object, PodObject
from gpuyard.kube.api.resources.gpu_pool import POOLS, PoolObject
from gpuyard.kube.api.resources.gpu_queue import QUEUES, QueueObject, to_queue
from gpuyard.kube.api.resources.gpu_reservation import RESERVATIONS, ReservationObject
from gpuyard.kube.api.resources.inference_scaler import SCALERS, ScalerObject
from gpuyard.kube.api.resources.overrides import Overrides
from gpuyard.kube.api.scope import SCHEDULER_NAME, Scope
from gpuyard.kube.api.store import Store
from gpuyard.kube.api.well_known import PLACEHOLDER
from gpuyard.kube.client.rest import Api
from gpuyard.kube.client.watch import list_and_watch
from gpuyard.kube.informers.assume_cache import AssumeCache
from gpuyard.kube.informers.devices import DeviceInformer
from gpuyard.kube.informers.nodes import NodeStore
from gpuyard.kube.informers.pod_reader import PodReader
from gpuyard.kube.informers.scaler_store import ScalerStore, target_set_by
from gpuyard.kube.informers.shared_cards import ReservationPodStore, as_kai_shares
from gpuyard.kube.translate import volumes
from gpuyard.kube.translate.cards import (
    CARD_TAG,
    as_bound,
    has_disowned_card,
    is_reservation_pod,
    place_of,
)
from gpuyard.kube.translate.daemon_sets import DAEMON_SETS, DaemonSetObject
from gpuyard.kube.translate.pdbs import PdbObject
from gpuyard.kube.translate.runtime_classes import RUNTIME_CLASSES, runtime_fault
from gpuyard.kube.translate.targets import TargetObject
from gpuyard.kube.translate.volumes import Volumes
from gpuyard.model import updates
from gpuyard.model.pods import Phase, Pod, PodRequirements
from gpuyard.model.reasons import ClaimsReleasing, Reason
from gpuyard.model.resources import Request
from gpuyard.model.services import Scaler, ScaleTarget

T = TypeVar("T", bound=Object)

_STORAGE = "/apis/storage.k8s.io/v1"


class Informers:
    """Holds the cluster's objects, and keeps the engine in step with them.

    Changes to nodes, namespaces and PDBs reach the engine at once. The rest wait for `catch_up`, so
    that a pod that changes often is translated once.
    """

    def __init__(
        self,
        api: Api,
        tasks: asyncio.TaskGroup,
        events: Events,
        scope: Scope,
        engine: Engine,
        overrides: Overrides | None = None,
    ) -> None:
        self._overrides = overrides or Overrides()
        self._api, self._tasks, self._events = api, tasks, events
        self.scope, self.engine = scope, engine
        self.pods: dict[str, PodObject] = {}
        self.volumes = Volumes()
        self.reservation_pods = ReservationPodStore()
        self._sharing_nodes: set[str] = set()
        """The nodes where a shared card has gained or lost a pod."""
        self.runtime_classes = Store[Object]()
        self.assumed = AssumeCache(self.mark_stale)
        self.queues = Store[QueueObject]()
        self._queues_changed = False
        self.pdbs = Store[PdbObject]()
        self.reservations = Store[ReservationObject]()
        self._reservations_changed = False
        self.scalers = ScalerStore()
        self.gate: Callable[[Pod, PodObject], Reason | None] = lambda *_: None
        """A hook that may put an obstacle on a pod of ours that is no service's replica."""
        self._targets: dict[str, dict[str, TargetObject]] = defaultdict(dict)
        """The scalers' targets, by namespace and then by their scaler's key."""
        self.pools = Store[PoolObject]()
        self._pools_changed = False
        self._daemon_sets = Store[DaemonSetObject]()
        self._watches_daemon_sets = False
        self.placeholders = Store[PodObject]()
        self.devices = DeviceInformer(self._watch, engine.status)
        self.nodes = NodeStore(events, scope, engine, self.devices.catalog, self.notify_listeners)
        self.releasing: set[str] = set()
        """The uids of the waiting pods whose claims are still reserved for a bind that failed."""
        self.has_releasing = asyncio.Event()
        self.reader = PodReader(
            api,
            tasks,
            events,
            scope,
            engine.status,
            self.pods,
            self.devices.catalog,
            self.mark_stale,
        )
        self._stale: dict[str, None] = {}
        self._unsynced: set[str] = set()
        self._has_ever_synced = False
        self._listeners: set[asyncio.Event] = set()

    def start(self) -> None:
        """Start the watches, in the task group that was given."""
        self._watch("/api/v1/pods", PodObject, self._pod_changed)
        self._watch("/api/v1/namespaces", Object, self._namespace_changed)
        self._watch_into("/api/v1/nodes", NodeObject, self.nodes, self.nodes.note)
        self._watch_into(
            f"{_STORAGE}/csinodes", volumes.CsiNodeObject, self.nodes.csi_nodes, self.nodes.note
        )
        self._watch("/apis/policy/v1/poddisruptionbudgets", PdbObject, self._pdb_changed)
        self._watch(QUEUES, QueueObject, self._queue_changed, True, self.scope.is_read_only)
        for queue in self._overrides.queues.values():
            self._queue_changed(None, queue)
        for scaler in self._overrides.scalers.values():
            self._scaler_changed(None, scaler)
        # An installation with no scalers or pools need not have been given the right to read them.
        self._watch(SCALERS, ScalerObject, self._scaler_changed, optional=True, if_allowed=True)
        self._watch(POOLS, PoolObject, self._pool_changed, optional=True, if_allowed=True)
        self._watch(
            RESERVATIONS, ReservationObject, self._reservation_changed, True, if_allowed=True
        )
        for reservation in self._overrides.reservations.values():
            self._reservation_changed(None, reservation)
        if not self.scope.is_read_only:
            self._watch(RUNTIME_CLASSES, Object, self._runtime_class_changed, if_allowed=True)
        self.devices.start()
        kept, note = self.volumes, self.volumes.note
        self._watch_into(
            "/api/v1/persistentvolumeclaims", volumes.VolumeClaimObject, kept.claims, note
        )
        self._watch_into("/api/v1/persistentvolumes", volumes.VolumeObject, kept.volumes, note)
        self._watch_into(
            f"{_STORAGE}/storageclasses", volumes.StorageClassObject, kept.classes, note
        )
        self._watch_into(f"{_STORAGE}/csidrivers", volumes.DriverObject, kept.drivers, note)
        self._watch_into(
            f"{_STORAGE}/csistoragecapacities", volumes.CapacityObject, kept.capacities, note
        )

    @property
    def has_synced(self) -> bool:
        """Return whether every watch is current, and every pod has once been read in full.

        At the start, a running pod whose owner is unread could belong to any gang.
        """
        if not (self._unsynced or self._stale or self.reader.is_waiting):
            self._has_ever_synced = True
        return self._has_ever_synced and not self._unsynced

    def catch_up(self) -> None:
        """Pass the changes so far on to the engine."""
        for key, claim in self.volumes.changes():
            self._send(updates.SetVolumeClaim(key, claim))
        self._catch_up_on_devices()
        if self._queues_changed:
            self._queues_changed = False
            queues = [to_queue(name, it.spec, []) for name, it in self.queues.items()]
            self._send(updates.SetQueues(queues))
            self._stale |= dict.fromkeys(self.pods)
        if self._reservations_changed:
            self._reservations_changed = False
            valid = filter(None, (each.to_model([]) for each in self.reservations.values()))
            self._send(updates.SetReservations(list(valid)))
        self._stale |= dict.fromkeys(self.reader.outdated_by_nodes())
        stale, self._stale, now = self._stale, {}, time.time()
        for uid in stale:
            self._apply(uid, now)
        for node in list(self._sharing_nodes):
            residents = self.engine.status.pods_on(node)
            sharers = (pod.uid for pod in residents if place_of(pod) and pod.uid in self.pods)
            for uid in (*self.reservation_pods.retire_unused(node, residents), *sharers):
                self._apply(uid, now)
        self._sharing_nodes.clear()
        if self.devices.catalog.selections.has_work:
            self.notify_listeners()

    def review_reservation_pods(self) -> None:
        """Decide anew which GPU reservation pods are unused, on becoming the leader.

        A standby sees a reservation pod before its sharer is bound, and takes it for an unused one.
        """
        self._sharing_nodes |= self.reservation_pods.reinstate()

    def listen(self) -> asyncio.Event:
        """Return an event that is set at every change, for its one listener to clear."""
        self._listeners.add(listener := asyncio.Event())
        return listener

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait until `condition()` is true, catching up before each check."""
        changed = self.listen()
        try:
            self.catch_up()
            while not condition():
                await changed.wait()
                changed.clear()
                self.catch_up()
        finally:
            self._listeners.remove(changed)

    def pools_have_changed(self) -> bool:
        """Return whether the spec of any GpuPool has changed since the last call."""
        have, self._pools_changed = self._pools_changed, False
        return have

    def target_of(self, scaler: str) -> TargetObject | None:
        """Return the target of the scaler with this key, as it was last read."""
        return self._targets[scaler.partition("/")[0]].get(scaler)

    def service(self, key: str) -> ServiceStatus:
        """Return the service of a scaler that has been passed to the engine."""
        service = self.engine.status.service(key)
        assert service is not None
        return service

    def set_service(
        self, scaler: Scaler, target: ScaleTarget | None, found: TargetObject | None
    ) -> ServiceStatus:
        """Pass a scaler and its target to the engine, and read again the pods that it may own."""
        before = self.engine.status.service(scaler.key)
        old = self._targets[scaler.namespace].pop(scaler.key, None)
        if found:
            self._targets[scaler.namespace][scaler.key] = found
        is_same = before is not None and before.scaler.only_recommends == scaler.only_recommends
        if not (is_same and (old and old.identity) == (found and found.identity)):
            self.mark_namespace_stale(scaler.namespace)
        self._send(updates.SetService(scaler, target))
        return self.service(scaler.key)

    def remove_service(self, key: str) -> None:
        namespace = self.service(key).scaler.namespace
        self._send(updates.RemoveService(key))
        self._targets[namespace].pop(key, None)
        self.reader.forget(key)
        self.mark_namespace_stale(namespace)

    def _catch_up_on_devices(self) -> None:
        devices, catalog = self.devices, self.devices.catalog
        for update in devices.changes():
            self._send(update)
        while catalog.stale_nodes:
            self.nodes.read_again(catalog.stale_nodes.pop())
        if catalog.stale_askers:
            # An assumed pod keeps the devices that it was given, and is read again if that ends.
            stale = (it for it in catalog.stale_askers if it not in self.assumed.binds)
            self._stale |= {uid: None for uid in stale if uid in self.pods}
            catalog.stale_askers.clear()
        if devices.have_classes_changed:
            devices.have_classes_changed = False
            self._stale |= {uid: None for uid, pod in self.pods.items() if not pod.spec.node_name}

    def _send(self, update: updates.Update) -> None:
        self.engine.apply(update, time.time())

    def _apply(self, uid: str, now: float) -> None:
        if (known := self.engine.status.pods.get(uid)) and place_of(known):
            self._sharing_nodes.add(known.node)
        if (given := self.pods.get(uid)) is None:
            self.reader.forget(uid)
            self.releasing.discard(uid)
            self.engine.apply(updates.RemovePod(uid), now)
            return
        if given.spec.resource_claims:
            self.devices.follow_claims()
        pod = self.assumed.apply_to(self.reader.read(given))
        self.releasing.discard(uid)
        if pod.managed and isinstance(pod.obstacle, ClaimsReleasing):
            self.releasing.add(uid)
            self.has_releasing.set()
        for key, target in self._targets.get(pod.namespace, {}).items():
            if target.owns(given.metadata):
                pod = self.service(key).as_replica(target.as_replica(pod, given))
        is_free = pod.managed and not (uid in self.assumed.binds or pod.service or pod.obstacle)
        if is_free and (obstacle := self.gate(pod, given)):
            pod = replace(pod, obstacle=obstacle)
        self.engine.apply(updates.PutPod(self._with_shared_card(pod, given, now)), now)

    def _with_shared_card(self, pod: Pod, given: PodObject, now: float) -> Pod:
        """Count a shared card once: for its sharers, or without any, for its reservation pod."""
        if is_reservation_pod(given) and not given.has_ended:
            if self.reservation_pods.is_in_use(given):
                return replace(
                    pod,
                    requirements=PodRequirements(Request(memory=pod.request.memory)),
                    is_daemon=True,
                )
            leaves_by = pod.leaves_by or now
            return replace(pod, is_daemon=True, phase=Phase.TERMINATING, leaves_by=leaves_by)
        if self.scope.is_read_only and CARD_TAG not in given.metadata.annotations:
            return as_kai_shares(pod, self.engine.status)
        wants_share = pod.requirements.request.fraction or pod.requirements.request.gpu_memory
        if wants_share and pod.managed and not (pod.assignment or pod.obstacle):
            return replace(pod, obstacle=runtime_fault(given, self.runtime_classes))
        if place_of(pod):
            self._sharing_nodes.add(pod.node)
            return replace(pod, has_lost_card=self.reservation_pods.has_lost_card(pod, given))
        return replace(pod, has_lost_card=True) if has_disowned_card(pod, given) else pod

    def _pod_changed(self, old: PodObject | None, new: PodObject | None) -> None:
        pod = new or old
        assert pod is not None
        uid = pod.metadata.uid
        if uid not in self.pods and _is_placeholder(pod):
            self.placeholders.apply(old, new)
            return
        if old and _is_placeholder(old):
            self.placeholders.pop(old.metadata.key, None)
        self.reader.owners.note_pod(old, new)
        if is_reservation_pod(pod):
            self.reservation_pods.note(pod, exists=new is not None)
            self._sharing_nodes.add(pod.spec.node_name)
        if self.assumed.confirm(uid, old, new):
            self.pods[uid] = pod
            return
        if new is None:
            self._apply(uid, time.time())  # Whether it finished may not have been passed on yet.
            del self.pods[uid]
        else:
            self.pods[uid] = as_bound(self.pods[uid], new) if uid in self.pods else new
        self.mark_stale(uid)

    def _queue_changed(self, old: QueueObject | None, new: QueueObject | None) -> None:
        if _is_overridden(old, new, self._overrides.queues):
            return
        self.queues.apply(old, new)
        self._queues_changed |= (old and old.spec) != (new and new.spec)

    def _reservation_changed(
        self, old: ReservationObject | None, new: ReservationObject | None
    ) -> None:
        if not _is_overridden(old, new, self._overrides.reservations):
            self.reservations.apply(old, new)
            self._reservations_changed = True

    def _scaler_changed(self, old: ScalerObject | None, new: ScalerObject | None) -> None:
        if _is_overridden(old, new, self._overrides.scalers):
            return
        self.scalers.apply(old, new)
        # A scaler that comes or goes has its pods read again through its service.
        if old and new and target_set_by(old) != target_set_by(new):
            self.mark_namespace_stale(new.metadata.namespace)

    def _pool_changed(self, old: PoolObject | None, new: PoolObject | None) -> None:
        self.pools.apply(old, new)
        self._pools_changed |= (old and old.spec) != (new and new.spec)
        if not self._watches_daemon_sets:
            self._watches_daemon_sets = True
            self._watch(DAEMON_SETS, DaemonSetObject, self._daemon_set_changed, if_allowed=True)

    def _daemon_set_changed(self, old: DaemonSetObject | None, new: DaemonSetObject | None) -> None:
        self._daemon_sets.apply(old, new)
        if not (old and new and old.metadata.generation == new.metadata.generation):
            self._send(updates.SetDaemons([it.to_template() for it in self._daemon_sets.values()]))

    def _runtime_class_changed(self, old: Object | None, new: Object | None) -> None:
        self.runtime_classes.apply(old, new)
        if not (old and new):
            self._stale |= {uid: None for uid, pod in self.pods.items() if not pod.spec.node_name}

    def _pdb_changed(self, old: PdbObject | None, new: PdbObject | None) -> None:
        self.pdbs.apply(old, new)
        if changed := new or old:
            about = changed.metadata
            self._send(updates.SetPdb(about.namespace, about.name, new.to_pdb() if new else None))

    def _namespace_changed(self, old: Object | None, new: Object | None) -> None:
        if new:
            self._send(updates.SetNamespace(new.metadata.name, new.metadata.labels))
            if new.metadata.name == pauses.NAMESPACE and not self.scope.is_read_only:
                self._send(updates.SetPaused(pauses.paused_in(new.metadata)))
        elif old:
            self._send(updates.SetNamespace(old.metadata.name, None))

    def _watch_into(
        self, path: str, kind: type[T], store: Store[T], then: Callable[[Object], object]
    ) -> None:
        def on_change(old: T | None, new: T | None) -> None:
            store.apply(old, new)
            for version in filter(None, (old, new)):
                then(version)

        self._watch(path, kind, on_change)

    def _watch(
        self,
        path: str,
        kind: type[T],
        handle: Callable[[T | None, T | None], object],
        optional: bool = False,
        if_allowed: bool = False,
    ) -> None:
        def on_change(old: T | None, new: T | None) -> None:
            handle(old, new)
            self.notify_listeners()

        def on_synced(synced: bool) -> None:
            if synced:
                self._unsynced.discard(path)
            else:
                self._unsynced.add(path)
            self.notify_listeners()

        self._unsynced.add(path)
        self._tasks.create_task(
            list_and_watch(self._api, path, kind, on_change, on_synced, None, optional, if_allowed)
        )

    def mark_namespace_stale(self, name: str) -> None:
        """Have every pod of a namespace translated again at the next `catch_up`."""
        self._stale |= {
            uid: None for uid, pod in self.pods.items() if pod.metadata.namespace == name
        }
        self.notify_listeners()

    def mark_stale(self, uid: str) -> None:
        """Have a pod translated again at the next `catch_up`."""
        self._stale[uid] = None
        self.notify_listeners()

    def notify_listeners(self) -> None:
        for listener in self._listeners:
            listener.set()


def _is_overridden(old: T | None, new: T | None, overrides: Mapping[str, T]) -> bool:
    """Return whether an override takes the place of the object that has changed."""
    changed = new or old
    return changed is not None and overrides.get(changed.metadata.key, changed) is not changed


def _is_placeholder(pod: PodObject) -> bool:
    is_ours = pod.spec.scheduler_name == SCHEDULER_NAME
    return PLACEHOLDER in pod.metadata.labels and is_ours and not pod.spec.node_name
