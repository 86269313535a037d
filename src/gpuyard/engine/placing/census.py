"""Where the pods are that other pods' rules speak of, and whose rules speak of a new pod."""

from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from gpuyard.engine.arrays import ByRow, Ints, column_of, tally, tally_row
from gpuyard.engine.placing.fleet import Fleet
from gpuyard.engine.placing.tallies import Tallies
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.rules import Lock, Peers, PodTerm
from gpuyard.model.selectors import Labels

# A placement is tested against every count whose selector lists no values, so fewer of those are.
_COUNTS_KEPT, _UNLISTED_KEPT = 1024, 32

# kube-scheduler's pull toward a pod that requires to be near the one being placed.
_REQUIRED_AFFINITY_WEIGHT = 1

Phases = frozenset[Phase]
Query = tuple[tuple[Peers, ...], Phases]

STAYING = frozenset([Phase.ACTIVE])
STAYING_OR_COMING = frozenset([Phase.ACTIVE, Phase.HELD, Phase.RESERVED])
PRESENT = frozenset([Phase.ACTIVE, Phase.TERMINATING])
# Room that is kept for a pod keeps others away from it, but cannot draw them.
PRESENT_OR_COMING = frozenset(Phase)


class Census:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.namespaces: dict[str, Labels] = {}
        self._pods: dict[str, tuple[Pod, int]] = {}
        self._by_label: dict[str, dict[str, set[str]]] = {}
        self._forget_counts()
        self._repelling = Tallies[PodTerm]()
        self._leaning = Tallies[tuple[int, PodTerm]]()
        self.locks: dict[Lock, ByRow] = {}
        self.telling_keys: tuple[str, ...] | None = None
        """The label keys that pods' hard rules have looked at. None until one has such rules."""

    def set_namespace(self, name: str, labels: Labels | None) -> None:
        if labels is None:
            self.namespaces.pop(name, None)
        else:
            self.namespaces[name] = labels
        self._forget_counts()

    def learn_keys(self, pod: Pod) -> bool:
        """Note what a pod's rules look at. True if that tells apart pods that were alike."""
        if not (terms := pod.shape.rules.peer_terms):
            return False
        known = self.telling_keys
        keys = {each.key for term in terms for each in term.peers.selector.requirements}
        self.telling_keys = tuple(sorted(keys.union(known or ())))
        return self.telling_keys != known

    def likeness(self, pod: Pod) -> Hashable:
        """Equal for pods that fit in just the same places, and rule out the same for others."""
        if self.telling_keys is None:
            return pod.shape, pod.claims
        return pod.shape, pod.claims, pod.namespace, *map(pod.labels.get, self.telling_keys)

    def record(self, pod: Pod, row: int, sign: int) -> None:
        """Count a pod in (1) or out (-1)."""
        if sign > 0:
            self._pods[pod.uid] = pod, row
        else:
            del self._pods[pod.uid]
        for key in self._by_label:
            self._index(key, pod, sign)
        for query, counts in self._counts.about(pod.labels) if self._counts else ():
            if self._answers(query, pod):
                tally(counts, row, sign)
        rules = pod.shape.rules
        for term in rules.anti_affinity:
            self._repelling.add(term, term.peers, row, sign)
        for term in rules.affinity:
            self._leaning.add((_REQUIRED_AFFINITY_WEIGHT, term), term.peers, row, sign)
        for weight, term in rules.preferred_pods:
            self._leaning.add((weight, term), term.peers, row, sign)
        for lock in rules.locks:
            tally_row(self.locks, lock, row, sign)

    def includes(self, peers: Peers, pod: Pod) -> bool:
        if pod.namespace not in peers.namespaces:
            selector = peers.namespace_selector
            if selector is None or not selector.matches(self.namespaces.get(pod.namespace, {})):
                return False
        return peers.selector.matches(pod.labels)

    def count(self, *groups: Peers, phases: Phases = PRESENT) -> Ints:
        """How many pods on each node belong to all of these groups."""
        query, is_listed = (groups, phases), groups[0].selector.first_listing is not None
        latest = self._latest[is_listed]
        counts = latest.pop(query, None)
        if counts is None:
            counts = {}
            for pod, row in self._candidates(groups[0]):
                if self._answers(query, pod):
                    tally(counts, row, 1)
            self._counts.put(query, groups[0], counts)
            if len(latest) >= (_COUNTS_KEPT if is_listed else _UNLISTED_KEPT):
                del latest[oldest := next(iter(latest))]
                self._counts.remove(oldest, oldest[0][0])
        latest[query] = counts
        return self.column(counts)

    def near(self, topology: str, counts: Ints) -> Ints:
        """For each node, the sum of `counts` over its domain."""
        return self._fleet.directory.label(topology).totals(counts)

    def column(self, counts: ByRow) -> Ints:
        return column_of(counts, len(self._fleet))

    def terms_against(self, pod: Pod) -> Iterator[tuple[PodTerm, Ints]]:
        """Placed pods' anti-affinities that this pod falls under, and where those pods are."""
        for term, counts in self._repelling.about(pod.labels):
            if self.includes(term.peers, pod):
                yield term, self.column(counts)

    def leanings_toward(self, pod: Pod) -> Iterator[tuple[int, PodTerm, Ints]]:
        """Placed pods' weighted terms that this pod falls under, and where those pods are."""
        for (weight, term), counts in self._leaning.about(pod.labels):
            if self.includes(term.peers, pod):
                yield weight, term, self.column(counts)

    def holders(self, wanted: Lock) -> Ints:
        counts = np.zeros(len(self._fleet), np.int64)
        for lock, by_row in self.locks.items():
            if lock.conflicts(wanted):
                counts += self.column(by_row)
        return counts

    def _forget_counts(self) -> None:
        self._counts = Tallies[Query]()
        self._latest: dict[bool, dict[Query, ByRow]] = {False: {}, True: {}}
        """The same in their order of use, by whether their selector lists values."""

    def _answers(self, query: Query, pod: Pod) -> bool:
        groups, phases = query
        return pod.phase in phases and all(self.includes(peers, pod) for peers in groups)

    def _candidates(self, peers: Peers) -> Iterable[tuple[Pod, int]]:
        if listed := peers.selector.first_listing:
            index = self._index_of(listed.key)
            uids = {uid for value in listed.values for uid in index.get(value, ())}
            return [self._pods[uid] for uid in uids]
        return self._pods.values()

    def _index_of(self, key: str) -> dict[str, set[str]]:
        if key not in self._by_label:
            self._by_label[key] = {}
            for pod, _ in self._pods.values():
                self._index(key, pod, 1)
        return self._by_label[key]

    def _index(self, key: str, pod: Pod, sign: int) -> None:
        if (value := pod.labels.get(key)) is None:
            return
        uids = self._by_label[key].setdefault(value, set())
        if sign > 0:
            uids.add(pod.uid)
            return
        uids.remove(pod.uid)
        if not uids:
            del self._by_label[key][value]
