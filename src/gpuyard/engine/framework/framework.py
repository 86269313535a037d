"""One engine's cache and plugins, and the running of each hook over them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, TypeVar, cast

from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.equivalence_class import EquivalenceClass
from gpuyard.engine.cache.events import FREES_CAPACITY, Event, Topic
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.framework.hooks import (
    Costs,
    Filter,
    NodeFilter,
    Plugin,
    Plugins,
    Reads,
    Score,
    no_other_events,
)
from gpuyard.model.arrays import Mask, Rows
from gpuyard.model.pods import Assignment, Pod
from gpuyard.model.reasons import Reason
from gpuyard.model.resources import Request
from gpuyard.model.settings import Settings

Kind = TypeVar("Kind", bound=Plugin)

_TIE = 1e-6
_ALWAYS = frozenset([Event.NODE_CHANGED, Event.QUEUES_CHANGED])


class Framework:
    """Makes a cache and a profile's plugins, and runs the plugins of a hook in their order."""

    def __init__(self, settings: Settings, plugins: Plugins) -> None:
        self._node_filters = [kind() for kind in plugins.node_filters]
        self.cache = Cache(settings, [each.checks for each in self._node_filters], self.signature)
        self._instances: dict[type[Plugin], Any] = {}
        self._filters = self._make(plugins.filters)
        self._scores = [_summed(self._make(tier)) for tier in plugins.scores]
        self._reserves = self._make(plugins.reserves)
        self.admits = self._make(plugins.admits)
        self.eviction_guards = self._make(plugins.eviction_guards)
        self.filters_reading = cache(self._filters_reading)
        filters: list[NodeFilter | Filter] = [*self._node_filters, *self._filters]
        self._retry_ons = [
            it.retry_on for it in filters if type(it).retry_on is not no_other_events
        ]
        self._signatures = [
            each.signature for each in self._filters if type(each).signature is not Filter.signature
        ]

    def signature(self, pod: Pod) -> Hashable:
        """Return a value that is equal for pods of one workload that no filter tells apart."""
        signature: tuple[Hashable, ...] = pod.requirements, pod.volume_claims
        for read in self._signatures:
            signature += (read(pod),)
        return signature

    def instance(self, kind: type[Kind]) -> Kind:
        """Return this engine's one instance of a plugin."""
        if kind not in self._instances:
            self._instances[kind] = kind(self.cache)
        return cast(Kind, self._instances[kind])

    def best_row(self, pod: Pod, feasible: Mask) -> int | None:
        """Return the node that the tiers of scores choose. The first by name breaks a tie."""
        if len(rows := feasible.nonzero()[0]) < 2:
            return rows.item() if len(rows) else None
        for costs_of in self._scores:
            if (costs := costs_of(pod, rows)) is not None:
                rows = rows[(costs <= costs.item(costs.argmin()) + _TIE).nonzero()]
                if len(rows) == 1:
                    return rows.item()
        return rows.item(self.cache.node_index.name_order.take(rows).argmin())

    def reserve(self, pod: Pod, resolved: Request, row: int) -> Assignment:
        """Return all that a pod gets on a node that is feasible for it."""
        asks_for_memory = pod.requirements.request.gpu_memory
        partition = resolved.partitions[0][0] if asks_for_memory and resolved.partitions else None
        assignment = Assignment(self.cache.node_table.name(row), partition=partition)
        for plugin in self._reserves:
            assignment = plugin.reserve(pod, resolved, row, assignment)
        return assignment

    def refusal(
        self, workload: Workload, pods: Sequence[Pod], placed: Sequence[Pod] = ()
    ) -> Reason | None:
        """Return why a workload's queue may not start these pods, whatever capacity there is."""
        for plugin in self.admits:
            if reason := plugin.refusal(workload, pods, placed):
                return reason
        return None

    def is_refused_despite_preemption(self, unit: SchedulingUnit) -> bool:
        lasting = (each for each in self.admits if not each.preemption_can_help)
        return any(each.refusal(unit.workload, unit.minimum, ()) for each in lasting)

    def retry_on(self, eq_class: EquivalenceClass) -> set[Topic]:
        """Return the events that could let a class fit and be admitted, as its plugins say."""
        unit = eq_class.head
        topics = self.filter_topics(unit.pods[:1] if eq_class.is_uniform else unit.pods)
        topics |= _ALWAYS
        for admit in self.admits:
            topics.update(admit.retry_on(unit.workload))
        return topics

    def filter_topics(self, pods: Sequence[Pod]) -> set[Topic]:
        """Return the events that could make a node feasible for any of these pods."""
        topics: set[Topic] = set()
        distinct = {self.signature(pod): pod for pod in pods}.values() if len(pods) > 1 else pods
        for pod in distinct:
            # A pod that no node could take even if it were empty gains nothing when others end.
            if self.cache.node_table.fit_if_empty(pod.requirements)[1]:
                topics |= FREES_CAPACITY
            for retry_on in self._retry_ons:
                if more := retry_on(pod):
                    topics.update(more)
        return topics

    def _filters_reading(self, reads: Reads) -> list[Filter]:
        return [each for each in self._filters if each.reads in reads]

    def _make(self, kinds: Iterable[type[Kind]]) -> list[Kind]:
        return list(map(self.instance, kinds))


def _summed(tier: Sequence[Score]) -> Callable[[Pod, Rows], Costs | None]:
    """Return a function that adds up the costs of one tier's plugins."""

    def costs(pod: Pod, rows: Rows) -> Costs | None:
        total = None
        for plugin in tier:
            if (own := plugin.costs(pod, rows)) is not None:
                total = own if total is None else total + own
        return total

    return tier[0].costs if len(tier) == 1 else costs
