"""A queue's `limit` and `userLimit`."""

from collections.abc import Iterable, Iterator, Sequence

from gpuyard.engine.cache.events import Topic
from gpuyard.engine.cache.snapshot.limits import Limited
from gpuyard.engine.cache.snapshot.node_index import Check
from gpuyard.engine.cache.snapshot.queue_usage import total_request
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.framework.hooks import Admit, Filter, Reads, no_other_events
from gpuyard.model.arrays import Mask
from gpuyard.model.nodes import CARD_MODEL
from gpuyard.model.pods import Pod
from gpuyard.model.queues import GPUS, Quota, model_key
from gpuyard.model.reasons import OverLimit
from gpuyard.model.resources import Request


class QueueLimit(Admit):
    """Refuses pods that would take a queue, or one of its ancestors, past its limit."""

    preemption_can_help = True

    def refusal(
        self, workload: Workload, pods: Sequence[Pod], placed: Sequence[Pod]
    ) -> OverLimit | None:
        queue = self.cache.quota.leaf(workload.queue)
        return queue.over_limit(total_request(pods)) if queue.limited else None

    def retry_on(self, workload: Workload) -> Iterable[Topic]:
        return ()


class UserLimit(Admit):
    """Refuses pods that would take their user past a `userLimit`. Nothing is evicted for them."""

    def refusal(
        self, workload: Workload, pods: Sequence[Pod], placed: Sequence[Pod]
    ) -> OverLimit | None:
        if not self.cache.quota.limits_users:
            return None
        # Each pod is charged to its own user, and a gang's need not be the same.
        for user in dict.fromkeys(pod.user for pod in pods):
            if (limits := self.cache.quota.user(workload.queue, user)).limited:
                over = limits.over_limit(total_request([it for it in pods if it.user == user]))
                if over and over.user:
                    return over
        return None

    def retry_on(self, workload: Workload) -> Iterable[Topic]:
        return ()


class QueueLimitByNode(Filter):
    """Applies the limits that depend on the node, by its GPU model or its partitions' size."""

    reads = Reads.QUEUE_LIMIT

    def checks(self, pod: Pod) -> Iterable[Check]:
        quota, request = self.cache.quota, pod.requirements.request
        if not (quota.limits_models or request.varies):
            return ()
        if request.claims and not request.varies:
            request = pod.request  # Another pod may be charged for a claim that they share.
        limits = quota.limits_of(pod)
        return self._checks(limits, request) if limits.limited else ()

    retry_on = no_other_events

    def _checks(self, limits: Limited, request: Request) -> Iterator[Check]:
        index = self.cache.node_index
        resolutions = index.resolutions(request) if request.varies else [(index.present, request)]
        for nodes, resolved in resolutions:
            for amounts, model in self._amounts(request, resolved):
                if over := limits.over_limit(amounts):
                    barred = self._barred(nodes, model, request, resolved)
                    yield f"beyond {over.which}", ~barred

    def _amounts(self, request: Request, resolved: Request) -> Iterator[tuple[Quota, str | None]]:
        """Yield what a pod would add to its queue's usage: on any model, and on each by name."""
        if request.varies:
            yield {**dict(resolved.partitions), GPUS: resolved.milli_gpu}, None
        for model in self.cache.node_index.label(CARD_MODEL).values:
            yield {model_key(model): resolved.milli_gpu}, model

    def _barred(self, nodes: Mask, model: str | None, request: Request, resolved: Request) -> Mask:
        if model:
            nodes = nodes & self.cache.node_index.label(CARD_MODEL).among([model])
        if request.gpu_memory:
            nodes = nodes & self.cache.node_table.resolves_to(request, resolved)
        return nodes
