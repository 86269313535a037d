"""The engine's one face. A live cluster, replay, shadow mode and `why` all use it alike."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain

from msgspec.structs import replace

from gpuyard.engine import profiles
from gpuyard.engine.accounting.meter import Meter
from gpuyard.engine.accounting.run_log import RunLog
from gpuyard.engine.accounting.stops import Stops
from gpuyard.engine.cache import checkpoint
from gpuyard.engine.cache.updates import apply_update
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.framework import Framework
from gpuyard.engine.framework.profile import Profile
from gpuyard.engine.framework.statement import Statement
from gpuyard.engine.solvers import forecast, placement
from gpuyard.engine.status import pending, shadow_diff
from gpuyard.engine.status.cluster import ClusterStatus
from gpuyard.engine.status.jobs import job_reports, job_reports_in_parts
from gpuyard.model import updates
from gpuyard.model.actions import Plan
from gpuyard.model.checkpoints import Checkpoint
from gpuyard.model.jobs import JobReport
from gpuyard.model.nodes import Node
from gpuyard.model.pods import Pod
from gpuyard.model.settings import Settings
from gpuyard.model.shadow_diff import ShadowDiff
from gpuyard.model.statuses import PendingStatus

_UPDATES_A_PART = 500


class Engine:
    """Takes in changes to a cluster, and decides what to do about them under one profile.

    Times are seconds on the caller's clock. The same calls always give the same results.
    """

    def __init__(self, settings: Settings | None = None, profile: Profile | None = None) -> None:
        self._profile = profile or profiles.DEFAULT
        self._framework = Framework(settings or Settings(), self._profile.plugins)
        self._cache = self._framework.cache
        self.status = ClusterStatus(self._framework)
        self._stops: Stops | None = None

    def apply(self, update: updates.Update, now: float) -> None:
        """Take in one change. It decides nothing."""
        apply_update(self._cache, update, now)

    def sync(self, now: float) -> None:
        """Bring `status` up to date with the changes so far. `schedule` does that too."""
        self._cache.sync(now)

    def schedule(
        self, now: float, max_pods: float = math.inf, enough_binds: float = math.inf
    ) -> Plan:
        """Return what to do now, and assume from then on that it will be done.

        Once it has placed `max_pods`, it leaves the rest to the next plan, and asks for it now.
        It does so after `enough_binds` already, unless it preempts or many kinds of pod wait.
        """
        cycle, profile = Cycle(self._framework, now, max_pods, enough_binds), self._profile
        for hook in profile.on_open:
            hook(cycle)
        cycle.sync()
        while cycle.pods_left > 0 and any(action.run(cycle) for action in profile.actions):
            cycle.sync()
        for hook in profile.on_close:
            hook(cycle)
        self._cache.has_planned = True
        if self._stops:
            self._stops.note_plan(cycle.plan)
        return Plan(cycle.plan, self._next_wake(cycle) if cycle.pods_left > 0 else now)

    def explain(self, now: float) -> dict[str, PendingStatus]:
        """Return why each pod waits that the latest plan left waiting, by its uid."""
        return {uid: status for part in self.explain_in_parts(now) for uid, status in part.items()}

    def explain_in_parts(self, now: float) -> Iterator[dict[str, PendingStatus]]:
        """Yield the same in parts that are each quick. The engine may be used between two."""
        cycle = Cycle(self._framework, now)
        for part in pending.pending_statuses(cycle, self._profile.queue_order):
            for action in self._profile.actions:
                part = action.explain(cycle, part)
            yield part

    def jobs(self, now: float, namespace: str | None = None) -> list[JobReport]:
        """Return the workloads of one namespace or of all, each with its place in line."""
        return job_reports(Cycle(self._framework, now), self._profile.queue_order, namespace)

    def jobs_in_parts(self, now: float) -> Iterator[list[JobReport]]:
        """Yield all of them in no order, in quick parts. The engine may be used between two."""
        return job_reports_in_parts(Cycle(self._framework, now), self._profile.queue_order, None)

    def forecast_in_parts(self, now: float) -> Iterator[dict[str, float]]:
        """Yield when waiting pods should start, by uid. The engine may be used between two parts.

        The earliest come first, so a caller that stops early lacks only the latest.
        """
        copy = Engine(self._cache.settings)
        for _ in self._fill(copy, now, {}):
            yield {}
        copy.sync(now)
        yield from forecast.start_times(copy._cache, copy.schedule, now)

    def simulate(
        self,
        pods: Sequence[Pod],
        now: float,
        nodes: Iterable[Node] = (),
        without: Iterable[str] = (),
    ) -> list[Pod]:
        """Return pods on the nodes where they would all start, or nothing if they would not.

        These `nodes` are taken to be added or changed, and the pods with the uids `without` gone.
        """
        store = self._cache.pods
        gone = [store.by_uid[uid] for uid in dict.fromkeys(without)]
        with Statement(Cycle(self._framework, now), gone) as statement:
            for node in nodes:
                statement.set_node(node)
            fits = placement.place(statement, list(map(store.resolved, pods)))
            return statement.placed if fits else []

    def simulate_each(self, pods: Iterable[Pod], now: float) -> list[Pod]:
        """Place pods one after another whatever their gangs, and return those that do not fit."""
        with Statement(Cycle(self._framework, now)) as statement:
            return placement.place_each(statement, pods)

    def can_bind(self, pod: Pod, now: float) -> bool:
        """Return whether a pod that a plan has started still suits its node."""
        return placement.still_fits(Statement(Cycle(self._framework, now)), pod)

    def checkpoint(self, now: float) -> Checkpoint:
        """Return what a new process could not learn from the cluster's objects."""
        return checkpoint.save(self._cache, now)

    def restore(self, saved: Checkpoint, now: float) -> None:
        """Take that in, once the cluster's pods are known and before the first plan."""
        checkpoint.restore(self._cache, saved, now)

    def start_meter(self, as_of: float, now: float) -> Meter:
        """Return a meter of GPU time from `as_of` on, once the cluster's pods are known."""
        meter = Meter(self._cache, self._follow_stops(), as_of, now)
        self._cache.pods.subscribers.insert(0, meter.on_pod)
        self._cache.nodes.subscribers.append(meter.on_node)
        return meter

    def start_run_log(self, now: float) -> RunLog:
        """Return a log of the pods that there are and will be, once the cluster's are known."""
        run_log = RunLog(self._cache, self._follow_stops(), now)
        self._cache.pods.subscribers.insert(0, run_log.on_pod)
        return run_log

    def fork(self, now: float, pods: Mapping[str, Pod]) -> "Engine":
        """Return a copy under the default profile, with these pods in place of those of their uids.

        It has no services or node groups. Their replicas and nodes are there as any others.
        """
        deque(self._fill(copy := Engine(self._cache.settings), now, pods), maxlen=0)
        copy._cache.workloads.copy_losses(self._cache.workloads)
        return copy

    def compare(
        self, now: float, just_bound: Mapping[str, Pod], clock: Callable[[float], str]
    ) -> list[ShadowDiff]:
        """Return what the default profile would have done otherwise than the cluster's scheduler.

        `just_bound` has the pods to decide anew, as they were before. `clock` words a time.
        """
        ours = self.fork(now, just_bound)
        found = shadow_diff.of_plan(self._cache, ours._cache, ours.schedule(now))
        if waiting := [uid for uid in just_bound if ours.status.pods[uid].is_waiting]:
            found += shadow_diff.of_waits(self._cache, waiting, ours.explain(now), clock)
        return found + shadow_diff.of_services(self._cache)

    def _fill(self, copy: "Engine", now: float, pods: Mapping[str, Pod]) -> Iterator[None]:
        """Give an empty engine what this one has at the first step, and pause now and then."""
        cache, saved = self._cache, self.checkpoint(now)
        anew = {key for each in pods.values() for key in each.claim_keys}
        contents = chain(
            [updates.SetQueues(list(cache.quota.tree.queues.values()))],
            (updates.SetNamespace(*each) for each in cache.pod_index.namespaces.items()),
            [updates.SetReservations(cache.advance_reservations.as_chosen())],
            map(updates.PutNode, cache.nodes.observed.values()),
            (updates.SetVolumeClaim(*each) for each in cache.volume_index.claims.items()),
            (updates.SetNetworkPool(*it) for it in cache.node_table.devices.network_pools.items()),
            (
                updates.SetAllocation(*it)
                for it in cache.claims.observed.items()
                if it[0] not in anew
            ),
            (updates.SetPdb(each.namespace, each.name, each) for each in cache.pdbs),
        )
        all_pods = (updates.PutPod(_unscaled(it, pods)) for it in list(cache.pods.by_uid.values()))
        for number, update in enumerate(chain(list(contents), all_pods), start=1):
            copy.apply(update, now)
            if number % _UPDATES_A_PART == 0:
                copy.sync(now)
                yield
        copy.restore(saved, now)

    def _follow_stops(self) -> Stops:
        if self._stops is None:
            self._stops = Stops()
            self._cache.pods.subscribers.append(self._stops.on_pod)
        return self._stops

    def _next_wake(self, cycle: Cycle) -> float | None:
        sources = *self._profile.timers, *(each.wake_times for each in self._profile.actions)
        times = chain.from_iterable(source(cycle) for source in sources)
        now = cycle.now
        return min((time for time in times if now < time < math.inf), default=None)


def _unscaled(pod: Pod, replacements: Mapping[str, Pod]) -> Pod:
    """Return a pod or its replacement, and if it is a replica, as serving work of no service."""
    new = replacements.get(pod.uid, pod)
    if not pod.scalers:
        return new
    return replace(new, scalers=(), disruption=replace(new.disruption, serving=True))
