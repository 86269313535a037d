"""Every node's resources, as NumPy columns with one row for each node."""

from collections.abc import Callable, Sequence

import numpy as np

from gpuyard.engine.cache.snapshot.claim_routes import routes
from gpuyard.engine.cache.snapshot.device_fits import MOST_COPIES, DeviceFits
from gpuyard.engine.cache.snapshot.device_index import DeviceIndex, GpuBalance, Hold, holds_of
from gpuyard.engine.cache.snapshot.node_index import NodeChecks, NodeIndex
from gpuyard.engine.util.arrays import add_count
from gpuyard.engine.util.change_log import ChangeLog
from gpuyard.model.arrays import Ints, Mask, Rows
from gpuyard.model.gpus import Hardware
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod, PodRequirements
from gpuyard.model.resources import CARD, GPU, Request

# Fair share asks about every kind of pod that waits, and a smaller cache would miss each time.
_REQUIREMENTS_CACHED = 100_000
_NO_BALANCE = GpuBalance()


class _Columns(dict[str, Ints]):
    """Columns by resource. Reading about a resource that no node has stores nothing."""

    def __init__(self, blank: Callable[[], Ints]) -> None:
        self._blank = blank

    def __missing__(self, resource: str) -> Ints:
        return self._blank()

    def to_change(self, resource: str) -> Ints:
        if resource not in self:
            self[resource] = self._blank()
        return self[resource]


class NodeTable:
    """What each node has and has free. A row lasts while its node exists or has pods.

    Whole GPUs are only counted, since the kubelet picks the devices. A card that fractions share
    counts as one GPU in use, and its load is in `shared`.
    """

    def __init__(self, node_filters: Sequence[NodeChecks]) -> None:
        self.nodes: list[Node | None] = []
        self.pods: list[dict[str, Pod]] = []
        """The pods on each row by uid, nominated ones included."""
        self.rows: dict[str, int] = {}
        self.index = NodeIndex(self.nodes, node_filters)
        self.capacity = _Columns(self._blank_column)
        self.free = _Columns(self._blank_column)
        self.shared: Ints = np.zeros((0, 1), np.int64)
        """The milli-GPU in use, by row and card. It is zero where no card is shared."""
        self._shared_gpu = 0
        self.largest_remainder = self._blank_column()
        """The most milli-GPU that are free on any one shared card."""
        self.cards = self._blank_column()
        """The physical cards, however they are partitioned."""
        self.free_partition_gpu = self._blank_column()
        """The milli-GPU of the free partitions."""
        self.allocated_gpu = self._blank_column()
        """The milli-GPU that pods take."""
        self.free_gpu = 0
        """The free milli-GPU of the whole cluster. An overcommitted node counts as zero."""
        self.hardware: dict[Hardware, int] = {}
        """How many nodes have each kind of hardware."""
        self.has_partitions = False
        self.devices = DeviceIndex()
        self.device_fits = DeviceFits(self.devices, self.nodes, self.index)
        self.device_nodes = 0
        """How many nodes have devices of DRA."""
        self.held_by_claims = self._blank_column()
        """The milli-GPU of the devices that are allocated, to a pod or not."""
        self.allocated_to_claims = self._blank_column()
        """The part of `allocated_gpu` that pods take through claims."""
        self.tainted_gpu = 0
        """The milli-GPU of idle devices with taints, which `free_gpu` leaves out."""
        self._balances: dict[int, GpuBalance] = {}
        self.changes = ChangeLog()
        """The rows that have changed, for caches to catch up with."""
        self.fit_if_empty = self.index.cached(self._fit_if_empty, _REQUIREMENTS_CACHED)
        self._shared_mask = self.index.cached(_mask_from)
        self._free_gpu_by_row: dict[int, int] = {}
        self._vacant_rows: list[int] = []

    def __len__(self) -> int:
        return len(self.nodes)

    def node(self, name: str) -> Node | None:
        return self.nodes[self.rows[name]] if name in self.rows else None

    def name(self, row: int) -> str:
        node = self.nodes[row]
        assert node is not None, "only the row of a present node is ever chosen"
        return node.name

    def pods_on(self, name: str) -> list[Pod]:
        return list(self.pods[self.rows[name]].values()) if name in self.rows else []

    def gpu_model_under(self, pod: Pod) -> str | None:
        node = self.node(pod.node)
        return node.gpu_model if node else None

    def set_node(self, name: str, node: Node | None) -> None:
        row = self._row(name)
        old, allocatable = self.nodes[row], node.offered if node else {}
        for resource in {*self.capacity, *allocatable}:
            change = allocatable.get(resource, 0) - self.capacity[resource][row]
            self.capacity.to_change(resource)[row] += change
            self.free.to_change(resource)[row] += change
        for version, sign in (old, -1), (node, 1):
            if version:
                add_count(self.hardware, version.hardware, sign)
                self.device_nodes += sign if version.device_pools else 0
        self.nodes[row], self.cards[row] = node, node.cards if node else 0
        self.has_partitions = any(hardware.partitions for hardware in self.hardware)
        self.free_partition_gpu[row] = 0
        self.index.update(row, old, node)
        if not (old and node and _offer_of(old) == _offer_of(node)):
            self.index.invalidate()  # What is cached with it may rest on the capacities too.
            self.device_fits.touch(row, is_offer=True)
            self._rebalance(name, row)
        self._touch(row)
        self._release_if_unused(name)

    def add(self, pod: Pod) -> int:
        """Charge a pod to its node, and return that node's row."""
        assert pod.assignment is not None
        row = self._row(pod.node)
        self.pods[row][pod.uid] = pod
        if pod.assignment.claims:
            self._record_claims(pod, row, 1)
        self._charge(row, pod.request, pod.assignment.card, 1)
        return row

    def remove(self, pod: Pod) -> int:
        """Give a pod's resources back to its node, and return that node's row."""
        assert pod.assignment is not None
        row = self.rows[pod.assignment.node]
        del self.pods[row][pod.uid]
        if pod.assignment.claims:
            self._record_claims(pod, row, -1)
        self._charge(row, pod.request, pod.assignment.card, -1)
        self._release_if_unused(pod.assignment.node)
        return row

    def replace(self, old: Pod, new: Pod) -> int:
        """Swap a pod for a version that takes the same of the same node, and return that row."""
        if old.has_claims:  # The devices are held under the names of its claims.
            self.remove(old)
            return self.add(new)
        self.pods[row := self.rows[new.node]][new.uid] = new
        self.changes.note(row)
        return row

    def record_hold(self, hold: Hold, sign: int) -> None:
        self.devices.record(hold, True, sign)
        if (row := self.rows.get(hold.node)) is not None:
            self._rebalance(hold.node, row)
            self._touch(row)

    def fits(self, request: Request) -> Mask:
        """Return the nodes with enough free. A deficit bars only those who ask for the resource."""
        if request.varies:
            return self._over_resolutions(request, self._fits) > 0
        return self._fits(request)

    def fits_on(self, request: Request, row: int) -> bool:
        """Return the same for one node."""
        if request.varies or request.fraction:
            return bool(self.fits(request)[row])
        return not self.lacking_on(request, row)

    def lacking_on(self, request: Request, row: int) -> list[str]:
        """Return those of a request's `amounts` of which a node has too little free."""
        return [name for name, amount in request.amounts if self.free[name].item(row) < amount]

    def needs(self, request: Request) -> list[tuple[str, int, Ints]]:
        """Return each resource of a resolved request, its amount, and what each node has free.

        It is the whole test of `fits`. A fraction comes first, as `GPU` in milli-GPU.
        """
        needs = [(resource, amount, self.free[resource]) for resource, amount in request.amounts]
        if request.fraction:
            needs.insert(0, (GPU, request.fraction, self.largest_fraction()))
        return needs

    def resolved_at(self, request: Request, row: int) -> Request:
        """Return the best resolution of a request that fits on a node. One must."""
        resolutions = self.index.resolutions(request)
        return next(each for nodes, each in resolutions if nodes[row] and self._fits(each)[row])

    def resolves_to(self, request: Request, wanted: Request) -> Mask:
        """Return the nodes on which `wanted` is the best resolution of a request that fits."""
        chosen, settled = np.zeros((2, len(self)), np.bool_)
        for nodes, resolved in self.index.resolutions(request):
            fits = nodes & self._fits(resolved) & ~settled
            if resolved == wanted:
                chosen |= fits
            settled |= fits
        return chosen

    def copies(self, request: Request) -> Ints:
        """Return how many such pods fit on each node."""
        if not request.varies:
            return self._within_devices(self._copies(request), request)
        common = Request(cpu=request.cpu, memory=request.memory)
        copies = np.minimum(self._over_resolutions(request, self._copies), self._copies(common))
        return self._within_devices(copies, request)

    def claimed_if_empty(self, request: Request) -> Ints:
        """Return the milli-GPU that a request's claims would take on each node, were it empty."""
        specs = tuple(each.spec for each in request.claims if not each.is_for_resource)
        return (
            self.device_fits.of(specs, if_empty=True).milli_gpu if specs else self._blank_column()
        )

    def overfills_card(self, pod: Pod) -> bool:
        card = pod.assignment.card if pod.assignment else None
        return card is not None and bool(self.shared[self.rows[pod.node], card] > CARD)

    def free_milli_gpu(self) -> Ints:
        """Return what is free on cards of all kinds. Nominations can make it negative."""
        free = self.free[GPU] * CARD
        if self.has_partitions or self.device_nodes:
            free += self.free_partition_gpu
        return free + self.remainders(slice(None)).sum(axis=1) if self._shared_gpu else free

    def largest_fraction(self) -> Ints:
        """Return the milli-GPU of the largest fraction that each node could take."""
        idle = self.free[GPU]
        return np.where(idle == 0, self.largest_remainder, (idle > 0) * CARD)

    def remainders(self, rows: Rows | slice | int) -> Ints:
        """Return the free milli-GPU on each shared card of these rows, and 0 for other cards."""
        loads = self.shared[rows]
        return np.where(loads > 0, CARD - loads, 0)

    def _over_resolutions(self, request: Request, count: Callable[[Request], Mask | Ints]) -> Ints:
        counts = (np.where(nodes, count(it), 0) for nodes, it in self.index.resolutions(request))
        return sum(counts, self._blank_column())

    def _fits(self, request: Request) -> Mask:
        (_, amount, free), *others = self.needs(request)
        mask = free >= amount
        for _, amount, free in others:
            mask &= free >= amount
        return mask

    def _copies(self, request: Request) -> Ints:
        counts = [self.free[resource] // amount for resource, amount in request.amounts]
        if request.fraction:
            idle = self.free[GPU]
            on_shared = (self.remainders(slice(None)) // request.fraction).sum(axis=1)
            counts.append(np.where(idle < 0, 0, on_shared + idle * (CARD // request.fraction)))
        copies: Ints = np.maximum(np.minimum.reduce(counts), 0)
        return copies

    def _fit_if_empty(self, requirements: PodRequirements) -> tuple[Mask, int]:
        """Return the nodes that could take such a pod if they were empty, and how many in all."""
        request = requirements.request
        if request.varies or self.has_partitions:
            copies = self._over_resolutions(request, self._copies_if_empty)
        else:
            copies = self._copies_if_empty(request)
        copies = self._within_devices(copies, request, if_empty=True)
        copies *= self.index.eligible(requirements.constraints)
        return self._shared_mask((copies > 0).tobytes()), int(copies.sum(dtype=np.float64))

    def _copies_if_empty(self, request: Request) -> Ints:
        counts = [self.capacity[resource] // amount for resource, amount in request.amounts]
        if request.fraction:
            counts.append(self.capacity[GPU] * (CARD // request.fraction))
        copies: Ints = np.minimum.reduce(counts)
        return copies

    def _within_devices(self, copies: Ints, request: Request, if_empty: bool = False) -> Ints:
        """Lower a count to what the devices allow. A shared claim sets no bound."""
        if not (request.claims or self.device_nodes):
            return copies
        bounded = self._blank_column()
        for nodes, claims in routes(self.index, request):
            most = copies
            if specs := tuple(each.spec for each in claims if not each.shared_as):
                allowed = self.device_fits.of(specs, if_empty).copies()
                most = np.where(allowed < MOST_COPIES, np.minimum(copies, allowed), copies)
            bounded += most * nodes
        return bounded

    def _record_claims(self, pod: Pod, row: int, sign: int) -> None:
        claimed = 0
        for hold in holds_of(pod):
            self.devices.record(hold, pod.occupies_node, sign)
            claimed += hold.allocation.milli_gpu
        if claimed:
            self.allocated_to_claims[row] += sign * pod.milli_gpu
        self._rebalance(pod.node, row)

    def _rebalance(self, name: str, row: int) -> None:
        old = self._balances.pop(row, _NO_BALANCE)
        if (new := self.devices.balance(name, self.nodes[row])) != _NO_BALANCE:
            self._balances[row] = new
        if new.cards != old.cards:
            self.free.to_change(GPU)[row] += new.cards - old.cards
        self.held_by_claims[row] = new.held
        self.tainted_gpu += new.tainted - old.tainted
        self.device_fits.touch(row)

    def _charge(self, row: int, request: Request, card: int | None, sign: int) -> None:
        for resource, amount in request.amounts:
            is_offered = resource in self.capacity
            column = self.free[resource] if is_offered else self.free.to_change(resource)
            column[row] = column.item(row) - sign * amount
            if not is_offered and not column.any():
                del self.free[resource]
        self.allocated_gpu[row] = self.allocated_gpu.item(row) + sign * request.milli_gpu
        if request.fraction and card is not None:
            self._charge_card(row, card, sign * request.fraction)
        self._touch(row)

    def _charge_card(self, row: int, card: int, milli_gpu: int) -> None:
        if (missing := card + 1 - self.shared.shape[1]) > 0:
            self.shared = np.pad(self.shared, ((0, 0), (0, missing)))
        self._shared_gpu += milli_gpu
        before = int(self.shared[row, card])
        self.shared[row, card] = after = before + milli_gpu
        if not before:
            self.free.to_change(GPU)[row] -= 1
        if not after:
            self.free.to_change(GPU)[row] += 1
        self.largest_remainder[row] = self.remainders(row).max()

    def _touch(self, row: int) -> None:
        self.changes.note(row)
        free = max(0, self.free[GPU].item(row)) * CARD
        if self.largest_remainder.item(row):
            free += int(self.remainders(row).clip(0).sum())
        if self.device_nodes and (node := self.nodes[row]) and node.has_device_gpus:
            self.free_partition_gpu[row] = parts = self._balances.get(row, _NO_BALANCE).free_parts
            free += parts
        elif self.has_partitions and (node := self.nodes[row]):
            left = ((it, self.free[it.resource].item(row)) for it in node.hardware.partitions)
            partition_gpu = sum(it.milli_gpu * max(count, 0) for it, count in left)
            self.free_partition_gpu[row] = partition_gpu
            free += partition_gpu
        self.free_gpu += free - self._free_gpu_by_row.get(row, 0)
        self._free_gpu_by_row[row] = free

    def _row(self, name: str) -> int:
        if name not in self.rows:
            if not self._vacant_rows:
                self._grow()
            self.rows[name] = self._vacant_rows.pop()
        return self.rows[name]

    def _release_if_unused(self, name: str) -> None:
        # Watches deliver a node and its pods in any order.
        row = self.rows[name]
        if self.nodes[row] is None and not self.pods[row]:
            self._vacant_rows.append(self.rows.pop(name))

    def _grow(self) -> None:
        # By an eighth rather than doubling, since every scan pays for the vacant rows.
        more = 8 + len(self) // 8
        self._vacant_rows += reversed(range(len(self), len(self) + more))
        self.nodes += [None] * more
        self.pods += [{} for _ in range(more)]
        for columns in self.capacity, self.free:
            for resource, column in columns.items():
                columns[resource] = np.pad(column, (0, more))
        self.shared = np.pad(self.shared, ((0, more), (0, 0)))
        self.largest_remainder = np.pad(self.largest_remainder, (0, more))
        self.cards = np.pad(self.cards, (0, more))
        self.allocated_gpu = np.pad(self.allocated_gpu, (0, more))
        self.free_partition_gpu = np.pad(self.free_partition_gpu, (0, more))
        self.held_by_claims = np.pad(self.held_by_claims, (0, more))
        self.allocated_to_claims = np.pad(self.allocated_to_claims, (0, more))
        self.index.columns.clear()
        self.index.invalidate()

    def _blank_column(self) -> Ints:
        return np.zeros(len(self), np.int64)


def _offer_of(node: Node) -> object:
    return node.offered, node.cards, node.usable_pools


def _mask_from(entries: bytes) -> Mask:
    return np.frombuffer(entries, np.bool_)
