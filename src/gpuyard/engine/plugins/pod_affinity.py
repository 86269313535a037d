"""The filters that depend on other pods: host ports, anti-affinity and affinity."""

from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from gpuyard.engine.cache.events import Event, NodeLabelChanged, Topic
from gpuyard.engine.cache.snapshot.node_index import Check
from gpuyard.engine.cache.snapshot.pod_index import PRESENT_OR_COMING
from gpuyard.engine.framework.hooks import Filter, Reads, no_other_events
from gpuyard.limits import MOST_TERMS_AGAINST_A_POD
from gpuyard.model.constraints import PodTerm, Spread
from gpuyard.model.pods import Pod

_TOO_MANY_TERMS = (
    f"ruled out since its namespace's running pods have over {MOST_TERMS_AGAINST_A_POD:,} "
    "anti-affinity terms that could match it"
)


def term_topics(terms: Sequence[PodTerm | Spread]) -> list[Topic]:
    """Return the changes to nodes and namespaces that bear on these terms."""
    topics: list[Topic] = [NodeLabelChanged(term.topology) for term in terms]
    if any(term.peers.namespace_selector is not None for term in terms):
        topics.append(Event.NAMESPACE_CHANGED)
    return topics


class ExclusiveResources(Filter):
    """Refuses nodes on which a host port or an inline disk of the pod is in use."""

    reads = Reads.CONFLICTING_PODS

    def checks(self, pod: Pod) -> Iterable[Check]:
        if not (wanted := pod.requirements.constraints.exclusive_resources):
            return ()
        conflicts = ((each, self.cache.pod_index.conflicts_with(each)) for each in wanted)
        return [
            (f"with {it.name} in use", users == 0) for it, users in conflicts if users is not None
        ]

    retry_on = no_other_events


class PodAntiAffinity(Filter):
    """Applies the pod's required anti-affinity, and that of the placed pods which select it."""

    reads = Reads.CONFLICTING_PODS

    def checks(self, pod: Pod) -> Iterable[Check]:
        return self._checks(pod) if self._may_apply(pod) else ()

    def signature(self, pod: Pod) -> Hashable:
        """Return the labels that any required term reads, those of affinity and spread too."""
        return self.cache.pod_index.identity(pod)

    def retry_on(self, pod: Pod) -> Iterable[Topic]:
        if not self._may_apply(pod):
            return ()
        others = self.cache.pod_index.anti_affinity_terms_to(pod)
        return term_topics([*pod.constraints.anti_affinity, *others])

    def _may_apply(self, pod: Pod) -> bool:
        own = pod.requirements.constraints.anti_affinity
        return bool(own) or self.cache.pod_index.has_anti_affinities

    def _checks(self, pod: Pod) -> Iterator[Check]:
        pods = self.cache.pod_index
        for term in pod.constraints.anti_affinity:
            nearby = pods.by_domain(term.topology, pods.count(term.peers, phases=PRESENT_OR_COMING))
            yield f"ruled out by its anti-affinity to {term}", nearby == 0
        if pods.has_too_many_anti_affinities_to(pod):
            yield _TOO_MANY_TERMS, np.zeros(len(self.cache.node_table), np.bool_)
        for whom, topology_key, hosts in pods.anti_affinities_to(pod):
            passing = pods.by_domain(topology_key, hosts) == 0
            yield f"ruled out by another pod's anti-affinity to {whom}", passing


class PodAffinity(Filter):
    """Applies required affinity. As under kube-scheduler, a peer must match all of the terms."""

    reads = Reads.WANTED_PODS

    def checks(self, pod: Pod) -> Iterable[Check]:
        return self._checks(pod) if pod.requirements.constraints.affinity else ()

    def retry_on(self, pod: Pod) -> Iterable[Topic]:
        terms = pod.requirements.constraints.affinity
        return [Event.POD_ASSIGNED, *term_topics(terms)] if terms else ()

    def _checks(self, pod: Pod) -> Iterator[Check]:
        pods, terms = self.cache.pod_index, pod.constraints.affinity
        peers = pods.count(*(term.peers for term in terms))
        nearby = [pods.by_domain(term.topology, peers) > 0 for term in terms]
        # Pods that want to be near each other could never start if the first one needed a peer.
        goes_first = not any(map(np.count_nonzero, nearby)) and pods.is_own_peer(pod)
        for term, passing in zip(terms, nearby, strict=True):
            if goes_first:
                labelled = self.cache.node_index.label(term.topology).present
                yield f"without the label {term.topology}", labelled
            else:
                yield f"not meeting its affinity to {term}", passing
