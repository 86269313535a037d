"""The nodes and the pods that occupy them, with every index over the two kept in step."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gpuyard.engine.cache.snapshot.device_index import Hold
from gpuyard.engine.cache.snapshot.gang_index import GangIndex
from gpuyard.engine.cache.snapshot.node_index import NodeChecks
from gpuyard.engine.cache.snapshot.node_table import NodeTable
from gpuyard.engine.cache.snapshot.pod_index import PodIndex
from gpuyard.engine.cache.snapshot.queue_usage import NodeSizes
from gpuyard.engine.cache.snapshot.quota_tree import QuotaTree, Reserved
from gpuyard.engine.cache.snapshot.shared_cards import SharedCards
from gpuyard.engine.cache.snapshot.stranding import stranded_gpu
from gpuyard.engine.cache.snapshot.volume_index import VolumeIndex
from gpuyard.engine.util.arrays import ByRow, add_count
from gpuyard.model.arrays import Mask
from gpuyard.model.devices import DevicePool
from gpuyard.model.nodes import CARD_MODEL, Node
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.queue_tree import QueueTree
from gpuyard.model.queues import GPUS, Quota, model_key
from gpuyard.model.resources import CARD, CPU, GPU, MEMORY
from gpuyard.model.selectors import AnyOf, Labels
from gpuyard.model.volumes import VolumeClaim

ReservedCards = tuple[Sequence[str], Mapping[str, int]]
"""The queues of an advance reservation, and the cards that it keeps on each node."""


class Snapshot:
    """The only writer of the node table and its indexes.

    The stores change it for good. A `Statement` changes it too, and undoes that.
    """

    def __init__(self, node_filters: Sequence[NodeChecks]) -> None:
        self.node_table = table = NodeTable(node_filters)
        self.pod_index = PodIndex(table)
        self.gang_index = GangIndex(table)
        self.volume_index = VolumeIndex(table)
        self.shared_cards = SharedCards(table)
        self.quota = QuotaTree()
        self._backed_at_version: int | None = None
        self._backing: object = None
        self._reserved: Sequence[ReservedCards] = ()
        self._reserved_gpu = 0
        self._reserved_cards: ByRow = {}
        self._reserved_in_use: ByRow = {}
        """How many of those cards have yet to come free, as of this reading of the clock."""
        self._reserved_in_use_at = 0

    def add_pod(self, pod: Pod) -> None:
        self._record(pod, row := self.node_table.add(pod), 1)
        self._charge(pod, row)

    def remove_pod(self, pod: Pod) -> None:
        self._record(pod, self.node_table.remove(pod), -1)
        self.quota.refund(pod)

    def replace_pod(self, old: Pod, new: Pod) -> None:
        """Put in a pod's place a version that takes the same of the same node, for one user."""
        row = self.node_table.replace(old, new)
        self._record(old, row, -1)
        self._record(new, row, 1)
        if old.phase is not new.phase or old.is_overdue != new.is_overdue:
            self.quota.refund(old)
            self._charge(new, row)

    def set_node(self, name: str, node: Node | None) -> None:
        self.node_table.set_node(name, node)
        # What a pod strands, its GPU model and the kind of its partitions depend on its node.
        for pod in self.node_table.pods_on(name) if node else ():
            self.quota.refund(pod)
            self._charge(pod, row := self.node_table.rows[name])
            for sign in -1, 1:
                self._record_on_shared_card(pod, row, sign)

    def set_namespace(self, name: str, labels: Labels | None) -> None:
        self.pod_index.set_namespace(name, labels)

    def set_volume_claim(self, name: str, claim: VolumeClaim | None) -> None:
        self.volume_index.set_claim(name, claim)

    def set_network_pool(self, name: str, pool: DevicePool | None) -> None:
        self.node_table.devices.set_network_pool(name, pool)
        self.node_table.index.invalidate()

    def set_claim_reach(self, claim: str, nodes: tuple[AnyOf, ...]) -> None:
        self.node_table.devices.set_reach(claim, nodes)

    def record_hold(self, hold: Hold, sign: int) -> None:
        """Count in (1) or out (-1) an allocation that no pod in the snapshot has."""
        self.node_table.record_hold(hold, sign)

    def set_queues(self, tree: QueueTree) -> None:
        self.quota.set_queues(tree)
        self._backed_at_version = self._backing = None
        for row, pods in enumerate(self.node_table.pods):
            for pod in pods.values():
                self._charge(pod, row)
        for queue in self.shared_cards.queues if tree else ():
            self.quota.charge_unshared(queue, *self.shared_cards.idle_gpu_of(queue))

    def set_reserved(self, reserved: Sequence[ReservedCards]) -> None:
        """Take in the advance reservations that are on. Call it whenever any has changed."""
        self._reserved = reserved
        self.node_table.index.invalidate()

    def guarantees_with(self, reserved: Sequence[ReservedCards]) -> dict[str, Quota]:
        """Return each declared queue's guarantee while just these advance reservations are on."""
        return self.quota.guarantees_with(*self._apart_from(reserved))

    def back_guarantees(self) -> None:
        """Work out the guarantees anew if the queues, or the nodes behind them, have changed."""
        index = self.node_table.index
        if self._backed_at_version == index.version:
            return
        capacity = self._quota_of(index.managed & ~index.in_flight)
        usable, reserved = self._apart_from(self._reserved)
        backing = capacity, usable, self._node_sizes(), reserved
        if backing != self._backing:
            self.quota.back_guarantees(*backing)
        self._backed_at_version, self._backing = index.version, backing

    def free_gpu_bound(self) -> int:
        """Return a bound on the milli-GPU that are free, those of reservations included."""
        table = self.node_table
        bound = table.free_gpu + table.tainted_gpu + self._reserved_gpu
        if not self._reserved_cards:
            return bound
        in_use, free = self._reserved_in_use, table.free[GPU]
        for row in table.changes.rows_since(self._reserved_in_use_at):
            cards = min(max(-free.item(row), 0), self._reserved_cards.get(row, 0))
            add_count(in_use, row, cards - in_use.get(row, 0))
        self._reserved_in_use_at = table.changes.clock
        return bound - CARD * sum(in_use.values())

    def free_gpu_bound_beside(self, reserved: Sequence[Pod]) -> int:
        """Return the same bound with no reservation included but that of these pods."""
        table = self.node_table
        if (cards := self._whole_cards_of(reserved)) is None or (reserved and table.device_nodes):
            return self.free_gpu_bound()
        free = table.free[GPU]
        own = (min(max(free.item(row) + count, 0), count) for row, count in cards.items())
        return table.free_gpu + table.tainted_gpu + CARD * sum(own)

    def gpu_still_in_use(self, nominated: Iterable[Pod]) -> int:
        """Return at least how many of these nominated pods' milli-GPU have yet to come free."""
        free, lacking = self.node_table.free[GPU], 0
        for row, count in (self._whole_cards_of(nominated) or {}).items():
            deficit = -free.item(row) - self._reserved_cards.get(row, 0)
            lacking += min(max(deficit, 0), count)
        return CARD * lacking

    def _whole_cards_of(self, placed: Iterable[Pod]) -> ByRow | None:
        """Return the cards that pods take on each row, or None if any takes part of one."""
        cards: ByRow = {}
        for pod in placed:
            request, row = pod.request, self.node_table.rows[pod.node]
            if pod.requirements.request.varies or request.fraction or request.partition_gpu:
                return None
            cards[row] = cards.get(row, 0) + request.gpus
        return cards

    def _apart_from(self, reserved: Sequence[ReservedCards]) -> tuple[Quota, list[Reserved]]:
        """Return what is in service and not reserved, and what each reservation has of the rest."""
        table, parts = self.node_table, list[Reserved]()
        usable, taken = self._quota_of(table.index.in_service), Counter[str]()
        for queues, cards_by_node in reserved:
            part = Counter[str]()
            for name, wanted in cards_by_node.items():
                node = table.node(name)
                if not (node and node.cards and table.index.in_service[table.rows[name]]):
                    continue
                cards = min(wanted, node.cards - taken[name])
                taken[name] += cards
                part.update(dict.fromkeys([GPUS, model_key(node.gpu_model)], CARD * cards))
                for key in CPU, MEMORY:
                    part[key] += node.allocatable.get(key, 0) * cards // node.cards
            usable = {key: max(0, amount - part[key]) for key, amount in usable.items()}
            parts.append((queues, dict(part)))
        return usable, parts

    def _node_sizes(self) -> NodeSizes:
        table = self.node_table
        rows = np.flatnonzero(table.cards * table.index.managed)
        per_gpu = {
            key: int((table.capacity[key][rows] // table.cards[rows]).max(initial=0))
            for key in (CPU, MEMORY)
        }
        return NodeSizes(CARD * int(table.cards[rows].max(initial=0)), per_gpu)

    def _quota_of(self, nodes: Mask) -> Quota:
        """Return what these nodes have together, by quota key."""
        table, models = self.node_table, self.node_table.index.label(CARD_MODEL)
        quota = {key: sum(table.capacity[key][nodes].tolist()) for key in (CPU, MEMORY)}
        quota[GPUS] = CARD * sum(table.cards[nodes].tolist())
        for model in models.values:
            cards = table.cards[nodes & models.among([model])]
            quota[model_key(model)] = CARD * sum(cards.tolist())
        return quota

    def _charge(self, pod: Pod, row: int) -> None:
        node, stranded = self.node_table.nodes[row], 0
        if node and self.quota.has_queues and (pod.is_virtual or pod.phase is not Phase.RESERVED):
            stranded = stranded_gpu(pod, node)
        self.quota.charge(pod, node.gpu_model if node else None, stranded)

    def _record_on_shared_card(self, pod: Pod, row: int, sign: int) -> None:
        if self.shared_cards.record(pod, row, sign) and self.quota.has_queues:
            queue = pod.leaf_queue
            self.quota.charge_unshared(queue, *self.shared_cards.idle_gpu_of(queue))

    def _record(self, pod: Pod, row: int, sign: int) -> None:
        self.pod_index.record(pod, row, sign)
        if pod.gang:
            self.gang_index.record(pod, row, sign)
        if pod.volume_claims:
            self.volume_index.record(pod, row, sign)
        if (request := pod.request).fraction or request.partition_gpu:
            self._record_on_shared_card(pod, row, sign)
        if pod.phase is Phase.RESERVED:
            self._reserved_gpu += sign * max(request.milli_gpu, CARD)
            add_count(self._reserved_cards, row, sign * request.whole_cards)
