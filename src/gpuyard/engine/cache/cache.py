"""All that the engine knows: the stores, and how a change in one reaches the others."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gpuyard.engine.cache.advance_reservations import AdvanceReservationStore
from gpuyard.engine.cache.claims import ClaimStore
from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.cache.events import Event, Events
from gpuyard.engine.cache.hardware.health import HealthStore
from gpuyard.engine.cache.hardware.idle_gpus import IdleGpuStore
from gpuyard.engine.cache.hardware.partitions import PartitionStore
from gpuyard.engine.cache.node_groups.store import NodeGroupStore
from gpuyard.engine.cache.nodes import NodeStore
from gpuyard.engine.cache.nominations import NominationStore
from gpuyard.engine.cache.pdbs import PdbStore
from gpuyard.engine.cache.pending import PendingStore, Signature
from gpuyard.engine.cache.pods import PodStore
from gpuyard.engine.cache.rate_limits import RateLimiter
from gpuyard.engine.cache.running_pods import RunningPodTable
from gpuyard.engine.cache.services.store import ServiceStore
from gpuyard.engine.cache.snapshot.node_index import NodeChecks
from gpuyard.engine.cache.snapshot.snapshot import Snapshot
from gpuyard.engine.cache.time_limits import TimeLimitStore
from gpuyard.engine.cache.workloads.runtimes import RuntimeStore
from gpuyard.engine.cache.workloads.store import WorkloadStore
from gpuyard.model.advance_reservations import AdvanceReservation
from gpuyard.model.devices import DevicePool
from gpuyard.model.layouts import Stage
from gpuyard.model.nodes import Autoscaler
from gpuyard.model.pause import Pause
from gpuyard.model.pods import Pod
from gpuyard.model.queue_tree import QueueTree
from gpuyard.model.queues import Queue
from gpuyard.model.selectors import Labels
from gpuyard.model.settings import Settings
from gpuyard.model.volumes import VolumeClaim


class Cache:
    """The engine's whole state. It makes no decision, and each part is changed by its own methods.

    A change reaches the snapshot at once. What it means for each workload is worked out by `sync`.
    """

    def __init__(
        self, settings: Settings, node_filters: Sequence[NodeChecks], signature: Signature
    ) -> None:
        self.settings = settings
        self.events = events = Events()
        self.has_planned = False
        self.synced_at = 0.0
        self.attempts = 0
        """It counts the tries to schedule, so that a long plan does not look stuck."""

        self.snapshot = snapshot = Snapshot(node_filters)
        self.node_table, self.node_index = snapshot.node_table, snapshot.node_table.index
        self.pod_index, self.gang_index = snapshot.pod_index, snapshot.gang_index
        self.volume_index, self.shared_cards = snapshot.volume_index, snapshot.shared_cards
        self.quota = snapshot.quota

        self.pdbs = PdbStore(events)
        self.health = HealthStore(self.node_table)
        self.partitions = PartitionStore(events)
        self.idle_gpus = IdleGpuStore(events)
        self.rate_limiter = RateLimiter(settings.rate_limits, events)
        self.node_groups = NodeGroupStore(self.node_index, self.rate_limiter, events)
        self.nodes = NodeStore(snapshot, self.partitions, self.health, self.node_groups, events)
        self.running = RunningPodTable()
        self.claims = ClaimStore(snapshot, events)
        self.pods = PodStore(snapshot, self.nodes, self.running, self.claims, events)
        self.workloads = WorkloadStore()
        self.time_limits = TimeLimitStore()
        self.advance_reservations = AdvanceReservationStore(snapshot, events)
        self.runtimes = RuntimeStore()
        self.pending = PendingStore(signature, self.runtimes)
        self.nominations = NominationStore(snapshot, self.workloads, events)
        self.services = ServiceStore(self.node_table, self.pods, self.workloads, self.nominations)

        self.nodes.subscribers.append(self.services.on_node)
        self.pods.subscribers += [
            self.services.on_pod,
            self.partitions.on_pod,
            self.health.on_pod,
            self.rate_limiter.on_pod,
            self.pdbs.on_pod,
            self._on_pod,
            self.workloads.on_pod,
            self.claims.on_pod,
        ]

    @property
    def revision(self) -> int:
        """Return a number that rises with every event, and every change to a workload."""
        return self.events.count + self.workloads.changes

    @property
    def node_autoscaler(self) -> Autoscaler | None:
        """Return the other node autoscaler. Beside our own pools, labels alone do not show one."""
        stated = self.settings.node_autoscaler
        if stated is None and not self.node_groups.by_key:
            return self.node_index.autoscaler
        return None if stated is Autoscaler.NONE else stated

    def set_queues(self, queues: Iterable[Queue]) -> None:
        self.snapshot.set_queues(QueueTree(queues))
        self.nominations.forget_lowest_priority()
        self.workloads.review_all()
        self.pending.review_all()
        self.events.emit(Event.QUEUES_CHANGED)

    def set_advance_reservations(self, specs: Sequence[AdvanceReservation], now: float) -> None:
        store = self.advance_reservations
        if store.specs == {each.name: each for each in specs}:
            return
        store.set(specs, now)
        self.node_groups.wake()
        if not store:
            self.services.set_displaced(set())
        # Waiting pods that were equivalent may differ in whether they would end in time.
        for workload in self.workloads.waiting.values():
            self.workloads.touch(workload)

    def set_namespace(self, name: str, labels: Labels | None) -> None:
        if self.pod_index.namespaces.get(name) != labels:
            self.snapshot.set_namespace(name, labels)
            self.events.emit(Event.NAMESPACE_CHANGED)

    def set_volume_claim(self, name: str, claim: VolumeClaim | None) -> None:
        if self.volume_index.claims.get(name) != claim:
            self.snapshot.set_volume_claim(name, claim)
            self.events.emit(Event.VOLUME_CHANGED)

    def set_network_pool(self, name: str, pool: DevicePool | None) -> None:
        if self.node_table.devices.network_pools.get(name) != pool:
            self.snapshot.set_network_pool(name, pool)
            self.events.emit(Event.NODE_CHANGED)

    def set_paused(self, paused: Iterable[Pause]) -> None:
        self.rate_limiter.set_paused(paused)
        self.services.set_paused(Pause.SCALING in self.rate_limiter.paused)
        self.nodes.revisit_notices()

    def cancel_repartition(self, name: str, now: float) -> None:
        """End the repartition of a node whose labels have not been changed."""
        self.nominations.release_on(name)
        record = replace(self.partitions.latest[name], stage=Stage.DONE, since=now)
        self.nodes.set_repartition(name, record, now)

    def sync(self, now: float) -> list[EquivalenceClass]:
        """Work out what the changes so far mean for each workload. Return the classes joined."""
        self.synced_at = now
        self.snapshot.back_guarantees()
        self.pods.resolve_for_new_hardware(now)
        joined, nominations = [], self.nominations
        for workload in self.workloads.refresh(now):
            key = workload.key
            nominations.review(workload)
            self.time_limits.note(workload)
            self.runtimes.learn(workload)
            self.pending.remove(workload)
            is_nominated = key in nominations.nominated
            if workload.waiting and not is_nominated:
                joined += self.pending.add(workload, key in nominations.reservations)
            if workload.running or key in self.running:
                self.running.set_running(workload, self.quota, self.node_table.rows, is_nominated)
        return joined

    def _on_pod(self, old: Pod | None, pod: Pod | None, now: float) -> None:
        # A new term may tell apart waiting pods that were equivalent.
        if pod and self.pod_index.learn_keys(pod):
            for workload in self.workloads.waiting.values():
                self.workloads.touch(workload)
