"""The summary's list of what waits."""

import heapq
import time
from collections.abc import Hashable
from typing import Any

import msgspec

from gpuyard.kube.client.tasks import in_turns
from gpuyard.kube.informers.informers import Informers
from gpuyard.kube.informers.overview import pending_workload_of
from gpuyard.model.pods import Pod
from gpuyard.web.viewer import Viewer

_LISTED = 100


async def waiting_list(informers: Informers, viewer: Viewer) -> dict[str, Any]:
    """Return the entries that a viewer may see, the longest wait first, and how many are left out.

    An entry is a gang, a pod with no owner, or all the single pods of one owner.
    """
    status = informers.engine.status
    firsts: dict[Hashable, Pod] = {}
    counts: dict[Hashable, int] = {}
    async for pods in in_turns(status.waiting_pods()):
        if pods and not (pod := pods[0]).is_virtual:
            key = pod.top_owner.uid if pod.top_owner and not pod.gang else pod.uid
            counts[key] = counts.get(key, 0) + 1
            if viewer.sees(pod.namespace) and pod.created <= firsts.get(key, pod).created:
                firsts[key] = pod
    chosen, now = await _by_turns_of_users(firsts), time.time()
    entries = [
        msgspec.to_builtins(pending_workload_of(informers, workload, now))
        | {"moreLikeIt": counts[key] - 1}
        async for key in in_turns(chosen)
        if (workload := status.workload_of(firsts[key].uid)) and workload.waiting
    ]
    entries.sort(key=lambda entry: -entry["waitedSeconds"])
    return {"waiting": entries, "waitingOmitted": len(counts) - len(chosen)}


async def _by_turns_of_users(firsts: dict[Hashable, Pod]) -> list[Hashable]:
    """Choose each user's oldest, then each one's second, so that no sweep hides the others."""
    oldest: dict[tuple[str, str], list[tuple[float, int]]] = {}
    keys = list(firsts)
    async for number in in_turns(range(len(keys))):
        pod = firsts[keys[number]]
        heapq.heappush(
            own := oldest.setdefault((pod.namespace, pod.user), []), (-pod.created, -number)
        )
        if len(own) > _LISTED:
            heapq.heappop(own)
    best: list[tuple[int, float, int]] = []
    async for own in in_turns(oldest.values()):
        for turn, entry in enumerate(sorted(own, reverse=True)):
            (heapq.heappush if len(best) < _LISTED else heapq.heappushpop)(best, (-turn, *entry))
    return [keys[-number] for *_, number in sorted(best, key=lambda it: it[1:], reverse=True)]
