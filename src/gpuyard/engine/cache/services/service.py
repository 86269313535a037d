"""One service: its scaler, its target, its pods, and what has been learned of them."""

import math
from collections.abc import Collection
from itertools import count

from msgspec.structs import replace

from gpuyard.engine.autoscaling.capacity_estimator import ReplicaKind
from gpuyard.engine.autoscaling.capacity_model import Capacity
from gpuyard.engine.autoscaling.recommender import Recommender
from gpuyard.engine.autoscaling.replica import Replica, ReplicaState
from gpuyard.engine.cache.services.gpu_mix import GpuMix, Ranking
from gpuyard.engine.cache.services.replicas import by_index, most_needed_first, replicas_of
from gpuyard.engine.cache.snapshot.node_table import NodeTable
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.model.constraints import Peers, Spread
from gpuyard.model.nodes import ZONE
from gpuyard.model.pods import Gang, Phase, Pod, PodRequirements
from gpuyard.model.readings import MetricsSnapshot
from gpuyard.model.services import Scaler, ScaleTarget, Schedule

_LONGEST_START = 2 * 3600.0
_OVERDUE_AFTER = 600.0
_TIME_TO_ACT = 40.0
"""The seconds until the next round of metrics, and for evicted pods to use their usual grace."""


class ScaledService:
    """An InferenceScaler with the replicas of its target, both those that exist and virtual ones.

    A virtual replica is one that the service needs and that has no pods yet. It is scheduled as any
    workload is, and the target is scaled up once it has a nomination.
    """

    def __init__(self, scaler: Scaler, table: NodeTable, is_paused: bool) -> None:
        self.key, self._table, self.is_paused = scaler.key, table, is_paused
        self.recommender = Recommender(scaler)
        self.mix = GpuMix()
        self.target: ScaleTarget | None = None
        self.pods: dict[str, Pod] = {}
        self.virtual: list[Workload] = []
        """Each of these replicas is pending or nominated."""
        self.backlog = 0
        """How many more it lacks. They become virtual replicas as those ahead are nominated."""
        self.schedule: Schedule | None = None
        """The schedule that sets its minimum now."""
        self.desired: int | None = None
        self.needs_more_than_max = False
        self.granted: int | None = None
        """As many of the desired replicas as there is capacity for."""
        self.has_unschedulable = False
        """A replica is Pending and has no nomination."""
        self.scaled_at = self.wake_known_at = -math.inf
        self.is_stale = True
        """Something has changed since it was last scaled or left as it is."""
        self.spares_checked_for: object = None
        """The state of the service and the cluster when its spare capacity was last arranged."""
        self.spares_fitted: tuple[object, int] = None, -1
        """What the fit of its spares last rested on, and the node table's clock at that time."""
        self.displaced: frozenset[str] = frozenset()
        """The uids of its pods that must leave the nodes of an advance reservation."""
        self._ready_at = -math.inf
        """By when a replica that is asked for now would be ready."""
        self._serials = count()
        self._were_ready: set[str] = set()
        self._replicas: list[Replica] | None = None

    @property
    def scaler(self) -> Scaler:
        return self.recommender.scaler

    @property
    def min_replicas(self) -> int:
        """Return `minReplicas`, or that of the schedule in force."""
        return (self.schedule or self.scaler).min_replicas

    @property
    def acts(self) -> bool:
        """Return whether we may scale its target now."""
        target = self.target
        is_ours = target is not None and not (target.conflicting_scaler or target.is_halted)
        return is_ours and not (self.scaler.only_recommends or self.is_paused)

    @property
    def replicas(self) -> list[Replica]:
        """Return them, the most needed first. Any beyond the target's count are going, or surge."""
        if self._replicas is None:
            found = replicas_of(self.pods.values(), self._table, self._were_ready, self.displaced)
            is_ours_to_say = self.target is None or self.target.lets_us_choose
            self._replicas = (
                most_needed_first(found, self._busyness, self.mix.ranking)
                if is_ours_to_say
                else by_index(found)
            )
        return self._replicas

    @property
    def spares_wanted(self) -> int:
        target = self.target
        if not (self.scaler.spare_replicas and self.acts and target and target.template[0].managed):
            return 0
        provided_for = len(self.replicas) + sum(not each.pods for each in self.virtual)
        below_max = self.scaler.max_replicas - max(target.replicas, provided_for)
        return max(0, min(self.scaler.spare_replicas, below_max))

    def in_state(self, state: ReplicaState) -> list[Replica]:
        return [each for each in self.replicas if each.state is state]

    def overdue(self, now: float) -> list[Replica]:
        """Return the replicas that have been starting for far longer than is usual."""
        longest = max(3 * self.recommender.start_time, _OVERDUE_AFTER)
        starting = self.in_state(ReplicaState.STARTING)
        return [each for each in starting if now - (each.leader.started or now) > longest]

    def waiting_pods(self) -> list[Pod]:
        """Return its pods that wait, and then the virtual ones that do."""
        virtual = (pod for workload in self.virtual for pod in workload.pods.values())
        return [*(pod for pod in self.pods.values() if not pod.assignment), *virtual]

    def capacity(self, model: str | None, revision: str | None = None) -> Capacity | None:
        """Return what one replica sustains on a GPU model, or with None, on the best model."""
        estimator = self.recommender.estimator
        if revision is None:
            newest = max(self.pods.values(), key=lambda pod: pod.created, default=None)
            revision = newest.revision if newest else ""
        models = {kind.model for kind in estimator.curves} if model is None else [model]
        found = [it for each in models if (it := estimator.capacity(ReplicaKind(revision, each)))]
        return max(found, default=None)

    def as_replica(self, pod: Pod) -> Pod:
        """Return a pod of its target as serving work, spread over zones unless it says how."""
        assert self.target is not None
        pod = replace(pod, scalers=(*pod.scalers, self.key))
        if (
            self.scaler.only_recommends
            or not pod.managed
            or (pod.service and self.target.conflicting_scaler)
        ):
            return pod
        constraints = pod.constraints
        preferred = (term for _, term in constraints.preferred_pods)
        terms = *constraints.peer_terms, *constraints.preferred_spread, *preferred
        if not (pod.group or any(term.topology == ZONE for term in terms)):
            spread = Spread(Peers(self.target.selector, frozenset([pod.namespace])), ZONE)
            constraints = replace(
                constraints, preferred_spread=(*constraints.preferred_spread, spread)
            )
        return replace(
            pod,
            service=self.key,
            requirements=PodRequirements(pod.requirements.request, constraints),
            disruption=replace(pod.disruption, serving=True),
        )

    def new_virtual_pods(self, now: float) -> list[Pod]:
        """Return the pods of one more replica."""
        assert self.target is not None
        template, key = self.target.template, f"wanted/{self.key}/{next(self._serials)}"
        gang = Gang(key, self.scaler.name, len(template)) if len(template) > 1 else None
        return [
            replace(
                self.as_replica(pod),
                uid=f"{key}/{rank}",
                name=self.scaler.name,
                created=now,
                gang=gang,
                owner=None,
                index=None,
                scalers=(),
                is_virtual=True,
            )
            for rank, pod in enumerate(template)
        ]

    def set(self, scaler: Scaler, target: ScaleTarget | None) -> None:
        is_new_goal = (scaler.slo, scaler.role) != (self.scaler.slo, self.scaler.role)
        role, seasonality = self.scaler.role, self.recommender.demand.seasonality
        self.recommender.scaler, self.target, self.is_stale = scaler, target, True
        if is_new_goal:
            self.reset()
        if is_new_goal and scaler.role is role:
            self.recommender.demand.seasonality = seasonality

    def follow_schedules(self, now: float, wait_for_node: float) -> None:
        """Put in force the highest schedule that is open, or that replicas must start for now."""
        recommender, scaler = self.recommender, self.scaler
        recommender.wait_for_node = wait_for_node
        slowest = max(recommender.starts, default=recommender.start_time)
        # A start that turns out quicker must not call off the replicas that are already coming.
        self._ready_at = max(self._ready_at, now + wait_for_node + slowest + _TIME_TO_ACT)
        higher = (it for it in scaler.schedules if it.min_replicas > scaler.min_replicas)
        due = (it for it in higher if it.windows.overlap(now, self._ready_at))
        self.schedule = max(due, key=lambda each: each.min_replicas, default=None)

    def set_displaced(self, uids: frozenset[str]) -> None:
        self.displaced, self.is_stale, self._replicas = uids, True, None

    def set_ranking(self, ranking: Ranking, now: float) -> None:
        if ranking != self.mix.ranking:
            self.is_stale, self._replicas = True, None
        self.mix.note_review(ranking, now)

    def end_move(self, now: float, moves: int) -> None:
        self.mix.end(now, moves)
        self.is_stale = True

    def doubt_spares(self) -> None:
        """Have the fit of all its spares checked anew."""
        self.spares_checked_for, self.spares_fitted = None, (None, -1)

    def set_paused(self, is_paused: bool) -> None:
        self.is_paused, self.is_stale = is_paused, True

    def reset(self) -> None:
        """Forget all that was learned, but for how long a replica takes to start."""
        starts, self.recommender = self.recommender.starts, Recommender(self.scaler)
        self.recommender.starts = starts

    def set_needed(self, needed: int) -> int:
        """Take in how many replicas its load needs, and return how many are desired."""
        assert self.target is not None
        most = self.scaler.max_replicas
        self.desired = min(needed, most)
        self.needs_more_than_max = needed > max(most, self.target.replicas)
        return self.desired

    def clear_desired(self) -> None:
        self.desired = None

    def set_virtual(self, replicas: list[Workload], backlog: int) -> None:
        self.virtual, self.backlog = replicas, backlog

    def set_granted(self, granted: int | None) -> None:
        self.granted, self.is_stale = granted, False

    def note_unschedulable(self, has_any: bool) -> None:
        self.has_unschedulable = has_any

    def note_spares_arranged(self, basis: object, clock: int, state: object) -> None:
        self.spares_fitted, self.spares_checked_for = (basis, clock), state

    def assume_scaled(self, replicas: int, now: float) -> None:
        assert self.target is not None
        self.set(self.scaler, replace(self.target, replicas=replicas))
        self.scaled_at = now

    def put(self, pod: Pod) -> None:
        if pod.phase is not Phase.ACTIVE:
            self.remove(pod.uid)
            return
        self.pods[pod.uid], self.is_stale, self._replicas = pod, True, None
        if pod.ready_since is not None and pod.uid not in self._were_ready:
            self._were_ready.add(pod.uid)
            took = pod.ready_since - (pod.created if pod.started is None else pod.started)
            if 0 <= took <= _LONGEST_START and not pod.is_worker:
                self.recommender.starts.append(took)

    def remove(self, uid: str) -> None:
        if self.pods.pop(uid, None):
            self._were_ready.discard(uid)
            self.is_stale, self._replicas = True, None

    def observe(self, metrics: MetricsSnapshot, scraped: Collection[str] | None) -> None:
        ready = self.in_state(ReplicaState.READY)
        if scraped is not None:
            ready = [each for each in ready if each.leader.uid in scraped]
        is_growing = self.acts and self.target is not None and self.target.replicas > len(ready)
        is_constrained = (
            not self.acts
            or self.needs_more_than_max
            or self.desired != self.granted
            or self.has_unschedulable
            or bool(self.in_state(ReplicaState.LOST))
        )
        self.recommender.observe(metrics, ready, is_growing, is_constrained)
        if metrics.wake is not None or self.wake_known_at == -math.inf:
            self.wake_known_at = metrics.at
        self.is_stale, self._replicas = True, None

    def _busyness(self, replica: Replica) -> float:
        activity = self.recommender.replica_metrics.activities.get(replica.leader.uid)
        return activity.waiting + activity.running if activity else 0.0
