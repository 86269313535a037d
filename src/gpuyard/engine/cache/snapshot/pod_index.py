"""Where the pods are that other pods' terms select, and whose terms select a new pod."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache

import numpy as np

from gpuyard.engine.cache.snapshot.label_index import NAMESPACE, LabelIndex
from gpuyard.engine.cache.snapshot.node_table import NodeTable
from gpuyard.engine.cache.snapshot.term_index import NodeCounts, TermIndex
from gpuyard.model.arrays import Ints, Mask
from gpuyard.model.constraints import ExclusiveResource, Peers, PodTerm
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.selectors import Labels, Selector

_SELECTORS_CACHED = 1024
# A reason names each term that keeps a pod away, unless there are more than this.
_TERMS_NAMED = 8

# kube-scheduler's `hardPodAffinityWeight`.
_REQUIRED_AFFINITY_WEIGHT = 1

Phases = tuple[Phase, ...]

STAYING = (Phase.ACTIVE,)
STAYING_OR_COMING = (Phase.ACTIVE, Phase.NOMINATED, Phase.RESERVED)
PRESENT = (Phase.ACTIVE, Phase.TERMINATING)
# A nominated pod keeps others away by anti-affinity, but does not satisfy their affinity.
PRESENT_OR_COMING = tuple(Phase)


class PodIndex:
    """Counts the placed pods on each node by selector, and indexes their own affinity terms."""

    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self.namespaces: dict[str, Labels] = {}
        self._labels: LabelIndex | None = None
        """It is built when a term first needs pods counted."""
        self._inhabited: set[str] = set()
        """Every namespace that has had a placed pod, since the namespaces' watch may lag."""
        self._selected = lru_cache(_SELECTORS_CACHED)(self._namespaces_matching)
        self._anti_affinities = TermIndex[PodTerm]()
        self._preferences = TermIndex[tuple[int, PodTerm]]()
        self._exclusive_resources: dict[str, dict[ExclusiveResource, NodeCounts]] = {}
        self._selected_keys: set[str] | None = None
        """The label keys that any pod's required terms select by, or None until one has a term."""

    def set_namespace(self, name: str, labels: Labels | None) -> None:
        if labels is None:
            self.namespaces.pop(name, None)
        else:
            self.namespaces[name] = labels
        self._selected.cache_clear()

    def learn_keys(self, pod: Pod) -> bool:
        """Note the keys that a pod's terms select by. Return whether `identity` has changed."""
        if not (terms := pod.requirements.constraints.peer_terms):
            return False
        keys = {each.key for term in terms for each in term.peers.selector.requirements}
        if self._selected_keys is None:
            self._selected_keys = keys
            return True
        is_news = not keys <= self._selected_keys
        self._selected_keys |= keys
        return is_news

    def identity(self, pod: Pod) -> Hashable:
        """Return a value that is equal for pods which no required term tells apart."""
        if (keys := self._selected_keys) is None:
            return None
        return pod.namespace, *sorted([label for label in pod.labels.items() if label[0] in keys])

    def record(self, pod: Pod, row: int, sign: int) -> None:
        """Count a pod in (1) or out (-1)."""
        if sign > 0:
            if self._labels:
                self._labels.add(pod, row)
            if pod.namespace not in self._inhabited:
                self._inhabited.add(pod.namespace)
                self._selected.cache_clear()
        elif self._labels:
            self._labels.remove(pod.uid)
        constraints, author = pod.requirements.constraints, pod.namespace
        for term in constraints.anti_affinity:
            self._anti_affinities.add(term, term.peers, author, row, sign)
        for term in constraints.affinity:
            self._preferences.add((_REQUIRED_AFFINITY_WEIGHT, term), term.peers, author, row, sign)
        for weight, term in constraints.preferred_pods:
            self._preferences.add((weight, term), term.peers, author, row, sign)
        for resource in constraints.exclusive_resources:
            self._record_exclusive(resource, row, sign)

    def includes(self, peers: Peers, pod: Pod) -> bool:
        if pod.namespace not in peers.namespaces:
            selector = peers.namespace_selector
            if selector is None or not selector.matches(self.namespaces.get(pod.namespace, {})):
                return False
        return peers.selector.matches(pod.labels)

    def repels(self, pod: Pod, other: Pod) -> bool:
        """Return whether a pod's anti-affinity selects another pod."""
        return any(self.includes(term.peers, other) for term in pod.constraints.anti_affinity)

    def is_own_peer(self, pod: Pod) -> bool:
        """Return whether a pod meets all of its own affinity terms."""
        return all(self.includes(term.peers, pod) for term in pod.constraints.affinity)

    def count(self, *groups: Peers, phases: Phases = PRESENT) -> Ints:
        """Return how many pods on each node belong to all of these groups."""
        index = self._label_index()
        if (few := index.few_listed_by(groups[0].selector)) is not None:
            for peers in groups:
                few = [each for each in few if self.includes(peers, each[0])]
            rows = np.array([row for pod, row in few if pod.phase in phases], np.intp)
            return np.bincount(rows, minlength=len(self._table))
        pods = index.in_phases(phases)
        for peers in groups:
            if (namespaces := self._in_namespaces_of(peers)) is not None:
                pods &= namespaces
            for requirement in peers.selector.requirements:
                pods &= index.meeting(requirement)
        return index.by_node(pods, len(self._table))

    def by_domain(self, topology_key: str, counts: Ints) -> Ints:
        """Return, for each node, the sum of `counts` over its domain."""
        return self._table.index.label(topology_key).totals(counts)

    def anti_affinities_to(self, pod: Pod) -> Iterator[tuple[str, str, Ints]]:
        """Yield placed pods' anti-affinities to a pod: in words, their topology key, and where."""
        found = self._terms_against(pod)
        if len(found) <= _TERMS_NAMED:
            for term, hosts in found:
                hosts.add_to(column := self._blank())
                yield str(term), term.topology, column
            return
        for topology_key, column in self._by_topology((1, *each) for each in found):
            yield f"it by {topology_key}", topology_key, column

    def anti_affinity_terms_to(self, pod: Pod) -> list[PodTerm]:
        return [term for term, _ in self._terms_against(pod)]

    @property
    def has_anti_affinities(self) -> bool:
        return bool(self._anti_affinities)

    def has_too_many_anti_affinities_to(self, pod: Pod) -> bool:
        """Return whether the pod's own namespace has more anti-affinities than are tested."""
        return self._anti_affinities.has_too_many_for(pod)

    def preferences_about(self, pod: Pod) -> Iterable[tuple[str, Ints]]:
        """Return each topology key with the weight, by node, of placed pods' terms about a pod."""
        if not self._preferences:
            return ()
        return self._by_topology(
            (weight, term, hosts)
            for (weight, term), hosts in self._preferences.about(pod)
            if self.includes(term.peers, pod)
        )

    def conflicts_with(self, wanted: ExclusiveResource) -> Ints | None:
        """Return how many pods on each node conflict over a resource, or None if no pod has it."""
        if wanted.name not in self._exclusive_resources:
            return None
        counts = self._blank()
        for resource, hosts in self._exclusive_resources[wanted.name].items():
            if resource.conflicts(wanted):
                hosts.add_to(counts)
        return counts

    def hosts_of_peers(self, pod: Pod) -> Mask:
        """Return the nodes with a pod on them that bears on where this one may go."""
        constraints = pod.constraints
        counts = [self.count(it.peers, phases=PRESENT_OR_COMING) for it in constraints.peer_terms]
        counts += [hosts for *_, hosts in self.anti_affinities_to(pod)]
        conflicts = map(self.conflicts_with, constraints.exclusive_resources)
        counts += [each for each in conflicts if each is not None]
        hosts: Mask = np.any([self._blank(), *counts], axis=0)
        return hosts

    def _terms_against(self, pod: Pod) -> list[tuple[PodTerm, NodeCounts]]:
        terms = self._anti_affinities.about(pod) if self._anti_affinities else ()
        return [(term, hosts) for term, hosts in terms if self.includes(term.peers, pod)]

    def _blank(self) -> Ints:
        return np.zeros(len(self._table), np.int64)

    def _record_exclusive(self, resource: ExclusiveResource, row: int, sign: int) -> None:
        alike = self._exclusive_resources.setdefault(resource.name, {})
        hosts = alike.setdefault(resource, NodeCounts())
        hosts.change(row, sign)
        if not hosts:
            del alike[resource]
        if not alike:
            del self._exclusive_resources[resource.name]

    def _by_topology(
        self, terms: Iterable[tuple[int, PodTerm, NodeCounts]]
    ) -> Iterable[tuple[str, Ints]]:
        sums: dict[str, Ints] = defaultdict(self._blank)
        for weight, term, hosts in terms:
            if term.topology in sums or self._table.index.label(term.topology).is_used:
                hosts.add_to(sums[term.topology], weight)
        return sums.items()

    def _label_index(self) -> LabelIndex:
        if self._labels is None:
            self._labels = LabelIndex()
            for row, pods in enumerate(self._table.pods):
                for pod in pods.values():
                    self._labels.add(pod, row)
        return self._labels

    def _in_namespaces_of(self, peers: Peers) -> Mask | None:
        """Return the pods in a group's namespaces, or None if it has every namespace."""
        selector, names = peers.namespace_selector, peers.namespaces
        if selector is not None:
            if not selector.requirements:
                return None
            names |= self._selected(selector)
        return self._label_index().having(NAMESPACE, names)

    def _namespaces_matching(self, selector: Selector) -> frozenset[str]:
        labelled = ((name, self.namespaces.get(name, {})) for name in self._inhabited)
        return frozenset(name for name, labels in labelled if selector.matches(labels))
