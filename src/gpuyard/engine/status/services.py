"""A service's figures, and its problems in words."""

from collections.abc import Callable, Mapping

from gpuyard.engine.autoscaling.checkpoint import save_recommender
from gpuyard.engine.autoscaling.headroom import MOST_HEADROOM
from gpuyard.engine.autoscaling.replica import ReplicaState
from gpuyard.engine.cache.services.service import ScaledService
from gpuyard.engine.cache.services.sizing_reasons import (
    explain_size,
    sustained_rates,
    worst_latencies,
)
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.framework import Framework
from gpuyard.engine.status import grants
from gpuyard.engine.util import tuning
from gpuyard.model.checkpoints import ServiceCheckpoint
from gpuyard.model.pods import Pod
from gpuyard.model.readings import Problem
from gpuyard.model.reasons import RoomHeld
from gpuyard.model.services import Scaler, ScaleTarget, ServiceReport
from gpuyard.model.statuses import PendingStatus
from gpuyard.model.units import counted, format_duration, format_figure

Clock = Callable[[float], str]


class ServiceStatus:
    """A read-only view of one service, which stays current until its scaler is removed."""

    def __init__(self, framework: Framework, service: ScaledService) -> None:
        self._framework, self._service = framework, service
        self.key = service.key
        self.pods: Mapping[str, Pod] = service.pods

    @property
    def scaler(self) -> Scaler:
        return self._service.scaler

    @property
    def target(self) -> ScaleTarget | None:
        return self._service.target

    def ready_pods(self) -> list[Pod]:
        """Return the pod that takes the requests of each ready replica."""
        return [each.leader for each in self._service.in_state(ReplicaState.READY)]

    def waiting_pods(self) -> list[Pod]:
        """Return its pods that wait, and then the virtual ones that do."""
        return self._service.waiting_pods()

    def as_replica(self, pod: Pod) -> Pod:
        """Return a pod of its target as the engine must be given it."""
        return self._service.as_replica(pod)

    def checkpoint(self) -> ServiceCheckpoint:
        return save_recommender(self._service.recommender)

    def report(
        self, statuses: Mapping[str, PendingStatus], now: float, clock: Clock
    ) -> ServiceReport:
        """Return how it stands. `statuses` explains its waiting pods, and `clock` words a time."""
        service, cycle = self._service, Cycle(self._framework, now)
        recommender, target = service.recommender, service.target
        current = target.replicas if target else 0
        size = recommender.work.per_request if recommender.waiting is not None else None
        held_back = _why_held_back(cycle, service, target, statuses, clock) if target else None
        return ServiceReport(
            current=current,
            ready=len(service.in_state(ReplicaState.READY)),
            desired=current if service.desired is None else service.desired,
            spare=cycle.cache.services.spare_replicas(service),
            why=explain_size(service) if target else "",
            server=recommender.latest.server if recommender.latest else None,
            request_rate=recommender.forecast.level / size if size else None,
            waiting=recommender.waiting,
            latencies=worst_latencies(service),
            capacities=sustained_rates(service),
            start_time=recommender.start_time if recommender.starts else None,
            unable=_why_unable(service, held_back),
            unknown=_why_load_is_unknown(service, now),
            held_back=held_back,
            unreachable=_why_unreachable(service, held_back),
        )


def _why_unable(service: ScaledService, held_back: Problem | None) -> Problem | None:
    scaler, target = service.scaler, service.target
    if target and target.conflicting_scaler and not scaler.only_recommends:
        message = f"{target.conflicting_scaler} also scales the target, so this does not."
        return Problem("Conflict", f"{message} Delete one of them, or set mode: Recommend.")
    if service.is_paused and not scaler.only_recommends:
        return Problem("Paused", "Scaling is paused. `gpuyard resume scaling` starts it again.")
    wanted = service.desired if service.acts else target and target.replicas
    if wanted and not service.in_state(ReplicaState.READY):
        cause = f" RoomAvailable says why: {held_back.reason}." if held_back else ""
        return Problem(
            "NotServing", f"It wants {counted(wanted, 'replica')}, and none is ready.{cause}"
        )
    if not (scaler.min_replicas or scaler.may_sleep):
        message = "Nothing could wake it from zero, so it keeps one replica."
        return Problem("ZeroRefused", f"{message} Give it a service, or a wakeQuery.")
    return None


def _why_load_is_unknown(service: ScaledService, now: float) -> Problem | None:
    recommender = service.recommender
    if not recommender.is_fresh(now):
        return Problem("NoMetrics", "Nothing has been read lately. It will not shrink.")
    if recommender.problems:
        first = recommender.problems[0]
        return Problem(first.reason, f"{first.message} It will not shrink.")
    if recommender.is_unmeasured:
        return Problem("NoFlow", "Requests run, and no counter has moved. It will not shrink.")
    if service.replicas and not service.in_state(ReplicaState.READY):
        return Problem("NoReadyReplicas", "No replica is ready to be read.")
    return None


def _why_held_back(
    cycle: Cycle,
    service: ScaledService,
    target: ScaleTarget,
    statuses: Mapping[str, PendingStatus],
    clock: Clock,
) -> Problem | None:
    now, known = cycle.now, filter(None, (statuses.get(it.uid) for it in service.waiting_pods()))
    if stuck := next((each for each in known if not isinstance(each.reason, RoomHeld)), None):
        pending = service.in_state(ReplicaState.PENDING)
        count = len(pending) + sum(bool(each.pods) for each in service.virtual) + service.backlog
        which = " of the rollout" if target.is_rolling and pending else ""
        message = f"{counted(count, 'replica')}{which} cannot start. {stuck.describe(clock)}"
        return Problem(stuck.reason.code, message)
    if service.acts and (service.desired or 0) > (service.granted or 0):
        message = "Its queue's limit, or a replica that its own scheduler has not placed, stops it."
        return Problem("NoRoom", message)
    if len(service.replicas) < target.replicas and now - service.scaled_at > tuning.TIME_TO_CREATE:
        message = f"Only {len(service.replicas):,} of its {target.replicas:,} replicas have pods."
        return Problem("PodsMissing", f"{message} The target's own Events should say why.")
    if overdue := service.overdue(now):
        pod = overdue[0].leader
        waited = format_duration(now - (pod.started or now))
        return Problem("NotStarting", f"{pod.name} is still not ready after {waited}.")
    if service.needs_more_than_max:
        most = service.scaler.max_replicas
        return Problem("MaxReplicas", f"It needs more than its maxReplicas of {most:,}.")
    if (spare := cycle.cache.services.spare_replicas(service)) < service.spares_wanted:
        message = f"There is capacity for {spare:,} of {service.spares_wanted:,} spares."
        advice = grants.for_spares(cycle, target.template[0].leaf_queue)
        return Problem("NoSpareRoom", f"{message} {advice}" if advice else message)
    return None


def _why_unreachable(service: ScaledService, held_back: Problem | None) -> Problem | None:
    recommender, guard = service.recommender, service.recommender.scale_up_guard
    for kind, curve in recommender.estimator.curves.items():
        if curve.best_ease:
            where = f" on {kind.model}" if kind.model else ""
            message = (
                f"Even an idle replica{where} takes {format_figure(1 / curve.best_ease)} times the "
                "target, so no number of them can meet it. It is sized to stay within twice that."
            )
            return Problem("TargetUnreachable", message)
    if guard.is_sure and guard.since:
        message = (
            f"Growing from {counted(guard.since.replicas, 'replica')} has not helped, so "
            "no more are added. Do they wait for something else, or get uneven shares of requests?"
        )
        return Problem("TargetUnreachable", message)
    if recommender.headroom.share >= MOST_HEADROOM:
        message = f"Too many requests miss the target with {MOST_HEADROOM:.0%} of headroom."
        return Problem("TargetUnreachable", f"{message} No more is added.")
    if recommender.headroom.keeps_missing:
        missed = f"{recommender.headroom.missed:.1%} of the recent work missed the target."
        cause = (
            f"Load rose faster than replicas start, which takes "
            f"{format_duration(recommender.start_time)}. It is now sized for the peaks that it has "
            "seen. A higher minReplicas, a schedule or a quicker start would meet higher ones."
        )
        return Problem(
            "TargetMissed", f"{missed} {'RoomAvailable says why.' if held_back else cause}"
        )
    return None
