"""Which nodes have devices for a pod's ResourceClaims, and which devices it gets there."""

from collections.abc import Iterable, Iterator

import numpy as np
from msgspec.structs import replace

from gpuyard.engine.cache.events import FREES_CAPACITY, Event, Topic
from gpuyard.engine.cache.snapshot.claim_routes import Claims, claims_on, routes
from gpuyard.engine.cache.snapshot.device_fits import DeviceFit, Specs
from gpuyard.engine.cache.snapshot.device_index import Hold
from gpuyard.engine.cache.snapshot.node_index import Check
from gpuyard.engine.framework.hooks import Filter, Plugin, Reads, Reserve, Score, no_other_events
from gpuyard.engine.plugins.node_filters import label_topics
from gpuyard.limits import MOST_PODS_A_CLAIM
from gpuyard.model.arrays import Ints, Mask, Rows
from gpuyard.model.claims import Allocation, PodClaim
from gpuyard.model.nodes import CARD_MODEL, Node
from gpuyard.model.pods import Assignment, Pod
from gpuyard.model.queues import GPUS, model_key
from gpuyard.model.resources import GPU, Request
from gpuyard.model.selectors import NODE_NAME

# A later choice of `firstAvailable` outweighs any number of cards opened.
_FALLBACK_COST = 1000


class _ClaimsPlugin(Plugin):
    """What the plugins of this file share."""

    def _hold_of(self, claim: PodClaim) -> Hold | None:
        """Return the allocation that a shared claim has already."""
        return self.cache.node_table.devices.firm_hold(claim.shared_as)

    def _unallocated(self, claims: Claims) -> Specs:
        return tuple(each.spec for each in claims if not self._hold_of(each))

    def _fits(self, request: Request, if_empty: bool = False) -> Iterator[tuple[Mask, DeviceFit]]:
        """Yield the nodes on which devices must be found, in parts, each with what is found."""
        for nodes, claims in routes(self.cache.node_index, request):
            if specs := self._unallocated(claims):
                yield nodes, self.cache.node_table.device_fits.of(specs, if_empty)

    def _fit_checks(self, request: Request, if_empty: bool) -> Iterator[Check]:
        for nodes, fit in self._fits(request, if_empty):
            is_all = nodes is self.cache.node_index.present
            yield from ((words, it if is_all else it | ~nodes) for words, it in fit.checks())


class DeviceOffers(Filter, _ClaimsPlugin):
    """Refuses the nodes whose devices would not meet a pod's claims even if all were free."""

    reads = Reads.GPU_KIND

    def checks(self, pod: Pod) -> Iterable[Check]:
        request = pod.requirements.request
        has_dra = request.claims or self.cache.node_table.device_nodes
        return self._checks(request) if has_dra else ()

    def retry_on(self, pod: Pod) -> Iterable[Topic]:
        if not (claims := pod.requirements.request.claims):
            return ()
        devices = self.cache.node_table.devices
        pools = devices.network_pools.values()
        clauses = {it for pool in pools for device in pool.devices for it in device.nodes or ()}
        shared = [each.shared_as for each in claims if each.shared_as]
        clauses.update(it for key in shared for it in devices.reach.get(key, ()))
        of_sharers = [Event.POD_ASSIGNED, *FREES_CAPACITY]
        return [*label_topics(clauses), *(of_sharers if shared else ())]

    def _checks(self, request: Request) -> Iterator[Check]:
        index, devices = self.cache.node_index, self.cache.node_table.devices
        if request.needs_device_plugin:
            served = np.logical_or.reduce([nodes for nodes, _ in routes(index, request)])
            yield f"that offer their GPUs only to DRA claims, and not as {GPU}", served
        for claim in (each for each in request.claims if each.shared_as):
            name = claim.spec.name
            if hold := self._hold_of(claim):
                yield f"away from the devices that claim {name} has", self._reaching(hold)
            elif devices.is_held(claim.shared_as):
                words = f"ruled out until the pod that is next to use claim {name} has started"
                yield words, np.zeros_like(index.present)
        yield from self._fit_checks(request, if_empty=True)

    def _reaching(self, hold: Hold) -> Mask:
        index, devices = self.cache.node_index, self.cache.node_table.devices
        if hold.allocation.is_on_one_node:
            return index.label(NODE_NAME).among([hold.node])
        clauses = set(devices.reach.get(hold.claim, ()))
        for pool in devices.network_pools.values():
            held = filter(None, (pool.by_id.get(use.device) for use in hold.allocation.uses))
            clauses.update(clause for each in held for clause in each.nodes or ())
        return index.matching(clauses)


class DynamicResources(Filter, Score, Reserve, _ClaimsPlugin):
    """Finds free devices for a pod's claims. It prefers first choices, and then opened cards."""

    retry_on = no_other_events

    def checks(self, pod: Pod) -> Iterable[Check]:
        request = pod.requirements.request
        has_dra = request.claims or self.cache.node_table.device_nodes
        return self._checks(request) if has_dra else ()

    def costs(self, pod: Pod, rows: Rows) -> Ints | None:
        request = pod.requirements.request
        if not request.claims:
            return None
        costs = np.zeros(len(rows), np.int64)
        for nodes, fit in self._fits(request):
            costs += nodes[rows] * (_FALLBACK_COST * fit.fallbacks[rows] + fit.cards_opened[rows])
        return costs

    def reserve(self, pod: Pod, resolved: Request, row: int, so_far: Assignment) -> Assignment:
        request, table = pod.requirements.request, self.cache.node_table
        node = table.nodes[row]
        if not (request.claims and node and (needed := claims_on(node, request))):
            return so_far
        specs = self._unallocated(needed)
        found = iter(table.device_fits.of(specs).solution(row).allocations if specs else ())

        def allocation_of(claim: PodClaim) -> Allocation | None:
            if claim not in needed:
                return None
            return hold.allocation if (hold := self._hold_of(claim)) else next(found)

        return replace(so_far, claims=tuple(map(allocation_of, request.claims)))

    def _checks(self, request: Request) -> Iterator[Check]:
        yield from self._fit_checks(request, if_empty=False)
        yield from self._checks_to_join(request)
        if (both := self.cache.node_index.columns.mask(_offers_both_ways)).any():
            yield from ((words, it | ~both) for words, it in self._one_way_checks(request))

    def _checks_to_join(self, request: Request) -> Iterator[Check]:
        """Yield those that keep a pod from a shared claim that has its devices."""
        table = self.cache.node_table
        for claim in request.claims:
            if hold := self._hold_of(claim):
                subject, nowhere = f"claim {claim.spec.name}", np.zeros_like(table.index.present)
                if table.devices.holders(hold) >= MOST_PODS_A_CLAIM:
                    yield f"ruled out while {MOST_PODS_A_CLAIM} pods share {subject}", nowhere
                # A victim's replacement would otherwise keep the devices from the preemptor.
                if table.devices.is_promised_to_another(hold, table.node(hold.node)):
                    yield f"ruled out while the devices of {subject} go to other work", nowhere

    def _one_way_checks(self, request: Request) -> Iterator[Check]:
        """The kubelet picks the device plugin's GPUs, and could pick one that a claim has."""
        table = self.cache.node_table
        takes_none = np.ones_like(table.index.present)
        for nodes, fit in self._fits(request):
            takes_none &= ~nodes | (fit.milli_gpu == 0)
        if request.needs_device_plugin:
            yield "whose GPUs are in use through DRA", table.held_by_claims == 0
            yield "where it would get GPUs both by a claim and from the device plugin", takes_none
        else:
            is_unused = table.allocated_gpu == table.allocated_to_claims
            yield "whose GPUs are in use through the device plugin", is_unused | takes_none


class QueueLimitByDevices(Filter, _ClaimsPlugin):
    """Applies a queue's limits to the GPUs that a pod's claims would add to it on each node."""

    reads = Reads.QUEUE_LIMIT
    retry_on = no_other_events

    def checks(self, pod: Pod) -> Iterable[Check]:
        if not pod.requirements.request.claims:
            return ()
        return self._checks(pod) if self.cache.quota.limits_of(pod).limited else ()

    def _checks(self, pod: Pod) -> Iterator[Check]:
        limits, request = self.cache.quota.limits_of(pod), pod.requirements.request
        models = self.cache.node_index.label(CARD_MODEL)
        sizes = np.full(len(self.cache.node_table), self._joined_gpu(pod))
        for nodes, fit in self._fits(request):
            sizes += nodes * fit.milli_gpu
        for size in np.unique(sizes[sizes > 0]).tolist():
            for model in None, *models.values:
                if over := limits.over_limit({model_key(model) if model else GPUS: size}):
                    barred = (sizes == size) & models.among([model]) if model else sizes == size
                    yield f"beyond {over.which}", ~barred

    def _joined_gpu(self, pod: Pod) -> int:
        """Return the milli-GPU of the allocated claims whose charge could pass to it."""
        milli_gpu = 0
        for hold in filter(None, map(self._hold_of, pod.requirements.request.claims)):
            if uid := self.cache.claims.payer(hold.claim):
                payer = self.cache.pods.by_uid[uid]
                if not payer.managed or (payer.leaf_queue, payer.user) != (
                    pod.leaf_queue,
                    pod.user,
                ):
                    milli_gpu += hold.allocation.milli_gpu
        return milli_gpu


def _offers_both_ways(node: Node) -> bool:
    return node.has_device_gpus and node.has_plugin_gpus
