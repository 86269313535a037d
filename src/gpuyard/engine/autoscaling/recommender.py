"""From rounds of readings to the capacity that a service needs."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import median

from gpuyard.engine.autoscaling.activity import FRESH_FOR, Activity, ReplicaMetrics
from gpuyard.engine.autoscaling.capacity_estimator import CapacityEstimator, ReplicaKind
from gpuyard.engine.autoscaling.demand import Demand, Round
from gpuyard.engine.autoscaling.headroom import FIRST_HEADROOM, Headroom
from gpuyard.engine.autoscaling.need import Need, backlog_allowance, gauge_needs, is_queue_steady
from gpuyard.engine.autoscaling.replica import Replica
from gpuyard.engine.autoscaling.scale_up_guard import ScaleUpGuard, Strain
from gpuyard.engine.autoscaling.token_load import TokenLoad
from gpuyard.model.readings import Measure, MetricsSnapshot, Problem, Totals
from gpuyard.model.services import Role, Scaler, Slo

USUAL_START = 60.0
_TIME_TO_NOTICE, _TIME_TO_RELEASE = 10.0, 12.0
_LIGHT_IN_FLIGHT = 1.0
_OVERLOADED_AT = 1.5
_DECODE_TTFT_FACTOR = 2.0
_SHORTEST_DELAY, _LONGEST_DELAY = 60.0, 900.0


class Recommender:
    """Turns one service's metrics into the capacity that it needs now, and when to shrink."""

    def __init__(self, scaler: Scaler) -> None:
        self.scaler, self._slo = scaler, _own_targets(scaler)
        # A request must meet both halves of a split service, so they share the error budget.
        budget = self._slo.budget if scaler.role is Role.UNIFIED else self._slo.budget / 2
        self.replica_metrics, self.demand = ReplicaMetrics(), Demand(budget)
        self.forecast = self.demand.forecast
        self.work, self.estimator = TokenLoad(scaler.role), CapacityEstimator(self._slo)
        self.wait_for_node = 0.0
        """The seconds until a new node comes, where a replica may need one."""
        self.starts: deque[float] = deque(maxlen=9)
        self.headroom = Headroom(budget)
        self._is_recovering = False
        self.latest: MetricsSnapshot | None = None
        self.problems: Sequence[Problem] = ()
        self.waiting: float | None = None
        self.running, self.is_unmeasured = 0.0, False
        self.need, self.scale_up_guard = Need(), ScaleUpGuard()
        self.idle_since: float | None = None
        self._needs: deque[tuple[float, Need]] = deque()
        self._calm_since: float | None = None
        """Since when all metrics have been known and within the target."""
        self._known_until = self._held_at = -math.inf
        self._for_backlog, self._standing_rounds = 0.0, 0
        self._worth_keeping = 0.0
        """The work a second that it keeps capacity for, even if it would not grow for that."""

    @property
    def start_time(self) -> float:
        """Return the median seconds that recent replicas took to become ready."""
        return median(self.starts) if self.starts else USUAL_START

    @property
    def horizon(self) -> float:
        """Return the seconds from a change in load until a new replica is ready for it."""
        return self.start_time + _TIME_TO_NOTICE

    @property
    def scale_down_delay(self) -> float:
        """Return the seconds to wait before shrinking: by default, about a replica's start."""
        stated = self.scaler.scale_down_delay
        return (
            min(max(self.start_time, _SHORTEST_DELAY), _LONGEST_DELAY) if stated is None else stated
        )

    @property
    def _misses_target(self) -> bool:
        return any(map(self.estimator.misses_target, self.estimator.slo_results))

    def is_fresh(self, now: float) -> bool:
        return self.latest is not None and now - self.latest.at <= FRESH_FOR

    def lasting_need(self, now: float) -> Need | None:
        """Return the most that was needed during the delay, or None if shrinking is unsafe."""
        since = self._calm_since
        if since is None or not self.is_fresh(now):
            return None
        if self._known_until - since < self.scale_down_delay:
            return None
        needs = [need for _, need in self._needs]
        return Need(max(it.work for it in needs), max(it.replicas for it in needs))

    def observe(
        self, seen: MetricsSnapshot, ready: list[Replica], is_growing: bool, is_constrained: bool
    ) -> None:
        """Take in one round of metrics, and update `need`."""
        by_replica, before = self._activities(seen, ready), self.latest
        known, self.latest = list(by_replica.values()), seen
        if any(each.reason == "CounterReset" for each in self.problems):
            self.demand.note_counter_reset()
        self._known_until = min((each.at for each in known), default=self._known_until)
        at = max((each.at for each in known), default=-math.inf)
        # Requests that were held for a first replica reach it all at once, and show no rate.
        if at > max(self.demand.sampled_at, self._held_at + _TIME_TO_RELEASE):
            self._learn(by_replica, seen.totals, is_constrained)
            is_overdue = at - self.demand.sampled_at > _SHORTEST_DELAY / 2
            if is_overdue or not self.replica_metrics.newcomers:
                self._sample(at, known, len(ready), _totals_growth(before, seen))
        if ready:
            self.need = self._need(seen, known, ready, is_growing)
        else:
            self._observe_without_replicas(seen, is_growing)
        self.waiting = self.waiting if ready else None
        self._note_state(seen, known, len(ready), is_queued=bool(before and before.totals.waiting))
        kept = max(self.need.work, self._worth_keeping)
        self._needs.append((seen.at, self.need._replace(work=kept)))
        oldest = max(self._known_until, seen.at - FRESH_FOR) - self.scale_down_delay
        while self._needs[0][0] < oldest:
            self._needs.popleft()

    def _observe_without_replicas(self, seen: MetricsSnapshot, is_growing: bool) -> None:
        """An idle service has no load. Else, as when a zone is lost, its load stays as it was."""
        since = seen.at - self.demand.sampled_at
        if seen.wake or seen.totals.waiting:
            self._held_at = seen.at
        if seen.wake == 0 and not is_growing and since > 0:
            self._add_to_demand(seen.at, min(since, _SHORTEST_DELAY), 0.0)
            self.need, self._worth_keeping = Need(self._for_season), 0.0

    def _note_state(
        self, seen: MetricsSnapshot, known: list[Activity], ready: int, is_queued: bool
    ) -> None:
        """Update when it became calm or idle. `is_queued` is of the gateway's last round."""
        estimator, served = self.estimator, sum(map(self.work.served, known))
        misses_target = self._misses_target
        self.running = sum(each.running for each in known)
        # Some servers count a request only when it ends, so work in flight may show no flow.
        self.is_unmeasured = self.running > 0 and not (self.forecast.level or served)
        is_whole = 0 < ready == len(known) and not self.problems
        is_strained = (misses_target and self.waiting) or (is_queued and seen.totals.waiting)
        is_strained = is_strained or (misses_target and seen.totals.latency is not None)
        if self.problems or not ready or self.is_unmeasured or is_strained:
            self._calm_since = None
        elif self._calm_since is None and is_whole:
            self._calm_since = seen.at
        if is_whole:
            ease = min((each.ease for each in estimator.slo_results.values()), default=1.0)
            # Behind a gateway's timeout, any overload shows the same latency and no queue.
            is_blind = bool(served) and not all(each.shows_queue for each in known)
            is_pressed = (misses_target and not is_blind) or self.need.replicas > ready
            self.scale_up_guard.observe(Strain.of(known, served, ease) if is_pressed else None)
        is_busy = seen.wake or served or self.waiting or self.running or seen.totals.request_rate
        if is_busy or self.problems or (ready and self.need.replicas > 1):
            self.idle_since = None
        elif self.idle_since is None:
            self.idle_since = seen.at

    def _activities(self, seen: MetricsSnapshot, ready: list[Replica]) -> dict[Replica, Activity]:
        if seen.readings is not None:
            names = {each.leader.uid: each.leader.name for each in ready}
            self.problems = [*seen.problems, *self.replica_metrics.record(seen, names)]
            found = self.replica_metrics.activities
            return {each: found[each.leader.uid] for each in ready if each.leader.uid in found}
        # With only totals to go by, each replica is taken to do an equal part.
        self.problems, totals = seen.problems, seen.totals
        if seen.problems or not (ready and self.latest and seen.at > self.latest.at):
            return {}
        part = Activity(
            seen.at,
            seen.at - self.latest.at,
            finished=(totals.request_rate or 0.0) / len(ready),
            is_queued=bool(totals.waiting and self.latest.totals.waiting),
            shows_queue=totals.waiting is not None,
        )
        return dict.fromkeys(ready, part)

    def _learn(self, known: dict[Replica, Activity], totals: Totals, is_constrained: bool) -> None:
        self.work.learn_sizes(list(known.values()))
        by_kind: dict[ReplicaKind, list[Activity]] = defaultdict(list)
        for replica, activity in known.items():
            by_kind[ReplicaKind(replica.leader.revision, replica.model or "")].append(activity)
        missed = 0.0
        for kind, activities in by_kind.items():
            load = sum(map(self.work.served, activities)) / len(activities)
            missed += self.estimator.observe(kind, activities, load, totals.latency)
        self.estimator.keep_only(by_kind)
        self._spend_budget(list(known.values()), missed, is_constrained)
        if not self._misses_target:
            self.work.learn_answer_time(list(known.values()))

    def _spend_budget(self, known: list[Activity], missed: float, is_constrained: bool) -> None:
        served, seconds = sum(map(self.work.served, known)), self._new_seconds(known)
        missed *= seconds / max(each.seconds for each in known)
        is_overloaded = sum(map(self.work.arriving, known)) > _OVERLOADED_AT * served
        self._is_recovering = self._misses_target and (
            self._is_recovering or is_overloaded or is_constrained or not self.estimator.is_sure
        )
        could_help = self.estimator.is_sure and not (self._is_recovering or is_constrained)
        request = self.work.per_request or 0.0
        self.headroom.add(seconds, served * seconds, missed, request, could_help)

    def _sample(self, at: float, known: list[Activity], ready: int, totals: Totals) -> None:
        size = self.work.per_request or 0.0
        arriving = max(0.0, sum(map(self.work.arriving, known))) * ready / len(known)
        arriving += (totals.waiting or 0.0) * size
        arriving = max(arriving, (totals.request_rate or 0.0) * size)
        self._add_to_demand(at, self._new_seconds(known), arriving)

    def _new_seconds(self, known: list[Activity]) -> float:
        """Return the time that a round adds. Prometheus renews only some readings in each."""
        latest = max(known, key=lambda each: each.at)
        return min(latest.seconds, latest.at - self.demand.sampled_at)

    def _add_to_demand(self, at: float, seconds: float, load: float) -> None:
        seen = Round(at, seconds, load, self.work.per_request or 0.0, self.work.answer_time)
        # A stated delay is the owner's word on how long capacity stays after a burst.
        self.demand.peaks.bursts.is_patient = self.scaler.scale_down_delay is None
        self.demand.add(seen, self.horizon, self.horizon + self.wait_for_node)

    def _need(
        self, seen: MetricsSnapshot, known: list[Activity], ready: list[Replica], is_growing: bool
    ) -> Need:
        gpus = [seen.gpus[each.leader.uid] for each in ready if each.leader.uid in seen.gpus]
        gauges = [Need(), *gauge_needs(self.scaler, known, gpus)]
        if not known:
            self.waiting = seen.totals.waiting
            return max(gauges)
        waiting = self.waiting = sum(each.waiting for each in known) + (seen.totals.waiting or 0.0)
        is_whole = not is_growing and len(known) == len(ready)
        is_standing = is_whole and self._has_standing_queue(known, waiting)
        self._standing_rounds = self._standing_rounds + 1 if is_standing else 0
        is_unlearned = not (self.estimator.curves or is_growing)
        if self._misses_target and seen.totals.latency and is_unlearned:
            gauges.append(Need(0, len(ready) + 1, "the latency query is above the target"))
        if self._standing_rounds > 1:
            running = max(sum(each.running for each in known), len(known))
            count = math.ceil(len(ready) * min(1 + waiting / running, 2))
            gauges.append(Need(0, count, "every replica has a queue that does not clear"))
        if not is_growing:  # The replicas on their way were sized with the backlog included.
            served = sum(map(self.work.served, known)) * len(ready) / len(known)
            backlog = waiting * (self.work.per_request or 0.0)
            self._for_backlog = backlog_allowance(
                self._slo, backlog, self.forecast.level, served, self.horizon
            )
        work, self._worth_keeping = self._work_to_have(known)
        return max(gauges)._replace(work=work)

    def _work_to_have(self, known: list[Activity]) -> tuple[float, float]:
        """Return the work a second to grow for, and that to keep capacity for."""
        present = self.forecast.level * (1 + self.headroom.share)
        if self.estimator.knows_a_limit:
            work = max(present + self._for_backlog, self._for_peaks, self._for_season)
            work *= 1 + self.headroom.for_scattered_misses
            return work, work
        # Capacity is then only a guess from the load itself, and a poor reason to grow.
        is_light = sum(each.in_flight for each in known) <= _LIGHT_IN_FLIGHT * len(known)
        ahead = 0.0 if is_light else self.forecast.ahead(self.horizon) * (1 + self.headroom.share)
        work = max(ahead + self._for_backlog, self._for_season)
        return work, max(work, present + self.forecast.noise, self._for_peaks)

    @property
    def _for_peaks(self) -> float:
        """Return the work a second that the service's bursts call for.

        A peak has its margin in it, so it gets only what experience has changed of the headroom.
        """
        peak, change = self.demand.peak, self.headroom.share - FIRST_HEADROOM
        # Time without misses says little about bursts that are rare.
        return peak + change * (peak if change > 0 else min(peak, self.demand.peaks.mean))

    @property
    def _for_season(self) -> float:
        return self.demand.seasonality.expected * (1 + self.headroom.share)

    def _has_standing_queue(self, known: list[Activity], waiting: float) -> bool:
        """Return whether every replica has a queue that stays, and misses the target.

        Callers that wait for each answer send no more than is served, which hides the demand.
        """
        misses_target = all(map(self.estimator.misses_target, self.estimator.slo_results))
        if not (misses_target and all(each.is_queued for each in known)):
            return False
        return self.work.per_request is None or is_queue_steady(known, waiting)


def _own_targets(scaler: Scaler) -> Slo:
    """Return the targets to size for.

    Time to the first token is prefill's matter, unless requests queue for decode far beyond it.
    """
    slo, ttft = scaler.slo.for_role(scaler.role), scaler.slo.targets.get(Measure.TTFT)
    if scaler.role is Role.DECODE and ttft:
        return Slo({**slo.targets, Measure.TTFT: _DECODE_TTFT_FACTOR * ttft}, slo.percentile)
    return slo


def _totals_growth(before: MetricsSnapshot | None, seen: MetricsSnapshot) -> Totals:
    """Return the gateway's request rate, and how fast its queue grows."""
    then, now = before.totals.waiting if before else None, seen.totals.waiting
    if before is None or then is None or now is None or seen.at <= before.at:
        return Totals(seen.totals.request_rate)
    return Totals(seen.totals.request_rate, (now - then) / (seen.at - before.at))
