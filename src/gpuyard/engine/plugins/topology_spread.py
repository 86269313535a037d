"""A pod's topology spread constraints that must be met."""

from collections.abc import Iterable, Iterator

import numpy as np

from gpuyard.engine.cache.events import Event, Topic
from gpuyard.engine.cache.snapshot.node_index import Check
from gpuyard.engine.cache.snapshot.spread import counted_nodes, peers_by_domain
from gpuyard.engine.framework.hooks import Filter, Reads
from gpuyard.engine.plugins.pod_affinity import term_topics
from gpuyard.model.pods import Pod


class TopologySpread(Filter):
    """Refuses the domains in which one more pod would pass a constraint's `maxSkew`."""

    reads = Reads.WANTED_PODS

    def checks(self, pod: Pod) -> Iterable[Check]:
        return self._checks(pod) if pod.requirements.constraints.spread else ()

    def retry_on(self, pod: Pod) -> Iterable[Topic]:
        spreads = pod.requirements.constraints.spread
        return [Event.POD_ASSIGNED, *term_topics(spreads)] if spreads else ()

    def _checks(self, pod: Pod) -> Iterator[Check]:
        nodes, pods = self.cache.node_index, self.cache.pod_index
        for spread, counted in counted_nodes(nodes, pod.constraints, pod.constraints.spread):
            domains = nodes.label(spread.topology)
            yield f"without the label {spread.topology}", domains.present
            peers = peers_by_domain(pods, spread, counted)
            fewest = 0
            if spread.min_domains < 2 or domains.distinct(counted) >= spread.min_domains:
                fewest = peers[counted].min() if np.count_nonzero(counted) else 0
            with_pod = peers + 1 if pods.includes(spread.peers, pod) else peers
            cause = f"where its spread over {spread.topology} would be too uneven"
            yield cause, with_pod - fewest <= spread.max_skew
