"""The actions of one plan, each applied to the cluster as it is decided."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from msgspec.structs import replace

from gpuyard.engine import tuning
from gpuyard.engine.cluster import Cluster
from gpuyard.engine.demands.holds import Hold, stand_ins
from gpuyard.engine.demands.workloads import Workload
from gpuyard.engine.evicting.takeovers import Takeover
from gpuyard.engine.evicting.tenancies import overdue_at
from gpuyard.engine.placing.topology import in_rank_order
from gpuyard.engine.sharing.accounts import ask_of
from gpuyard.engine.sharing.shares import Shares, fair_shares
from gpuyard.model.actions import Action, Evict, GiveBack, Resize, Start
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.queues import GPUS

_LONGEST_WHY = 400


class Cycle:
    def __init__(self, cluster: Cluster, now: float, most_pods: float = math.inf) -> None:
        self.cluster, self.now = cluster, now
        self.pods_left = most_pods
        """How many more it may find room for."""
        self.actions: list[Action] = []
        self._started: set[str] = set()

    @cached_property
    def shares(self) -> Shares:
        return fair_shares(self.cluster)

    def start(self, workload: Workload, seated: list[Pod], backfills: Iterable[str] = ()) -> None:
        if seated[0].is_foreseen:
            self.hold(workload, seated, self.now, [])
            return
        if not workload.running:
            workload.backfills = frozenset()
            if workload.has_starved:
                workload.shielded_until = self.now + tuning.SHIELD
        if workload.terms.protected and (workload.is_protected or not workload.running):
            workload.protected_gpu = workload.milli_gpu + ask_of(seated)[GPUS]
        workload.backfills, workload.blockage = workload.backfills.union(backfills), None
        self.cluster.release_room(workload)
        seated = in_rank_order(self.cluster.room, seated)
        for pod in seated:
            self.cluster.put_pod(pod, self.now)
        self.pods_left -= len(seated)
        self._started.update(pod.uid for pod in seated)
        self.actions.append(Start(tuple(seated)))

    def evict(self, eviction: Evict) -> None:
        """A pod that this very plan started is simply not started."""
        unstarted = {pod.uid for pod in eviction.pods} & self._started
        self.cluster.workloads.of_pod[eviction.pods[0].uid].note_eviction(self.now)
        for pod in eviction.pods:
            if pod.uid in unstarted:
                self.cluster.put_pod(replace(pod, seat=None, started=None), self.now)
                continue
            self.cluster.workloads.of_pod[pod.uid].was_evicted = True
            self.cluster.budgets.spend(pod)
            self.cluster.brakes.evictions.spend([self.now])
            leaving = replace(pod, phase=Phase.TERMINATING, leaves_by=self.now + pod.terms.grace)
            self.cluster.put_pod(leaving, self.now)
        self.actions.append(eviction)
        if unstarted:
            self._started -= unstarted
            self.actions = [it for each in self.actions if (it := _without(each, unstarted))]

    def resize(self, change: Resize) -> None:
        """Orders that one plan places with one group go as one."""
        for index, other in reversed(list(enumerate(self.actions))):
            if isinstance(other, Resize | GiveBack) and other.group == change.group:
                if isinstance(other, Resize) and min(other.change, change.change) > 0:
                    why = other.why if change.why in other.why else f"{other.why}, and {change.why}"
                    self.actions[index] = Resize(
                        change.group, change.nodes, other.change + change.change, why[:_LONGEST_WHY]
                    )
                    return
                break
        self.actions.append(change)

    def take_over(
        self, workload: Workload, takeover: Takeover, overrides_budgets: bool = False
    ) -> None:
        cluster = self.cluster
        claimant = f"{takeover.seated[0].namespace}/{workload.name} of queue {workload.queue}"
        for pods, ground, _ in takeover.victims:
            if ground:
                message = f"Its room goes to {claimant}, {ground.words}."
                self.evict(
                    Evict(tuple(pods), ground.code, message, workload.key, overrides_budgets)
                )
                if pause := ground.pause_for(pods[0]):
                    cluster.workloads.of_pod[pods[0].uid].may_claim_from = self.now + pause
        leaving = [cluster.pods[pod.uid] for each in takeover.victims for pod in each.pods]
        leaving = [pod for pod in leaving if pod.holds_room]
        awaited = [pod.uid for pod in leaving]
        deadline = max(map(overdue_at, leaving), default=self.now + tuning.OVERDUE_AFTER)
        if not cluster.workshop.under_way.isdisjoint(pod.node for pod in takeover.seated):
            deadline += cluster.settings.reshape_timeout
        self.hold(workload, takeover.seated, deadline, awaited)
        workload.claimed_at = self.now

        moved: dict[Workload, list[Pod]] = defaultdict(list)
        for pod in takeover.moved:
            moved[cluster.workloads.of_pod[pod.uid]].append(pod)
        for mover, pods in moved.items():
            until = deadline + tuning.TIME_TO_RECREATE
            cluster.keep_room(
                Hold(mover, stand_ins(pods, Phase.HELD), until, awaited, awaits_pods=True)
            )

    def hold(
        self, workload: Workload, seated: list[Pod], deadline: float, awaited: list[str]
    ) -> None:
        hold = Hold(workload, stand_ins(seated, Phase.HELD), deadline, awaited)
        self.pods_left -= len(seated)
        if seated[0].is_foreseen:
            self.cluster.dismiss(workload)
            hold.awaits_pods = True
            hold.deadline = max(deadline, self.now + tuning.TIME_TO_CREATE)
        self.cluster.keep_room(hold)


def _without(action: Action, uids: set[str]) -> Action | None:
    if not isinstance(action, Start | Evict):
        return action
    pods = tuple(pod for pod in action.pods if pod.uid not in uids)
    return replace(action, pods=pods) if pods else None
