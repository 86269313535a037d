"""What outlives a pod: a gang, or one place among an owner's pods."""

import math
from collections.abc import Container, Sequence
from copy import copy
from operator import attrgetter
from typing import NamedTuple

from gpuyard.engine.cache.workloads import subgroups
from gpuyard.engine.cache.workloads.allowance import Allowance
from gpuyard.engine.cache.workloads.history import History
from gpuyard.model.checkpoints import WorkloadCheckpoint
from gpuyard.model.disruption import DisruptionPolicy
from gpuyard.model.pods import Gang, Phase, Pod
from gpuyard.model.reasons import Held, NotPrepared, OwnerUnknown

# Times are added and taken away, so none left may not come to exactly zero.
_NO_TIME = 0.001
_STOPPED_FOR = 60.0
_OWNERS_KEPT = 64
_milli_gpu, _obstacle = attrgetter("milli_gpu"), attrgetter("obstacle")


class EndedRun(NamedTuple):
    """A run that gpuyard did not cut short, with one of its pods."""

    seconds: float
    milli_gpu: int
    pod: Pod


class Workload:
    """A gang or a single pod, with what follows from its pods. `refresh` derives the fields."""

    def __init__(self, key: str, serial: int, first: Pod) -> None:
        self.key = key
        self.serial = serial
        """Its place in the order of arrival, for workloads that were created in one second."""
        self.history = History()
        self.owner = first.owner
        self._owners: tuple[str | None, ...] = (first.owner,)
        """That one, and the others whose pods have been in its gang."""
        self.pods: dict[str, Pod] = {}
        """Those that wait, run or are terminating."""
        self.gang: Gang | None = None
        self.name = first.name
        self.queue = first.leaf_queue
        self.user = first.user
        self.priority = 0
        self.topped_at = 0.0
        self.allowance = Allowance()
        self.disruption = first.disruption
        self.running: list[Pod] = []
        self.waiting: list[Pod] = []
        """The oldest comes first."""
        self.ready: list[Pod] = []
        """The waiting pods that could start if they fitted."""
        self.missing = 0
        """How many more pods must start together. Any beyond these are elastic."""
        self.surplus = 0
        """How many of its running pods it can do without."""
        self.required: frozenset[str] = frozenset()
        """The uids of the pods that make up their roles' minima, for which no other will do."""
        self.conflicting_sizes: tuple[int, ...] = ()
        """The gang sizes that its waiting pods state, if they disagree."""
        self.milli_gpu = 0
        """What its running pods take."""
        self.is_unevictable = False

        self.submitted = self.waiting_since = first.created
        self.held_since: float | None = None
        self.held_for = 0.0
        """The seconds of its holds that have ended, which do not count as waiting."""
        self._is_new = True
        self.running_since: float | None = None
        self.ran_before = 0.0
        """The seconds of its runs that have ended."""
        self._last_run: tuple[float, float] | None = None
        """When that began, and how long it lasted."""
        self._ended_run: EndedRun | None = None
        self._minimum_gpu = 0
        """The milli-GPU that this run needed to start. A gang has less by the time that it ends."""
        self._succeeded: dict[str, Pod] = {}
        self._ended_well = False
        self._emptied_at = math.inf

        self.whole_with: int | None = None
        """How many pods ran when it last lacked none."""
        self.whole_gpu: int | None = None
        """The milli-GPU of those."""
        self.incomplete_since: float | None = None
        """Since when it has been running with pods missing."""
        self.lost: dict[str, Pod] = {}
        """The pods that it has lost since it last ran whole."""
        self.last_loss: float | None = None
        self.lost_pod_gone_at = -math.inf
        """When the last of those had terminated. Some owners replace none before that."""
        self.failures = 0
        """How many of its pods have failed in this run. A Job backs off for longer after each."""

    @classmethod
    def of(cls, key: str, pods: Sequence[Pod], now: float) -> "Workload":
        """Return a workload of these pods that no store knows of."""
        workload = cls(key, 0, pods[0])
        for pod in pods:
            workload.put(pod, now)
        workload.refresh(now)
        return workload

    @property
    def is_protected(self) -> bool:
        return self.history.protected_gpu is not None

    @property
    def has_work_left(self) -> bool:
        return bool(self.pods) or not self._ended_well

    @property
    def can_start(self) -> bool:
        """Return whether capacity is all that it lacks."""
        return 0 < self.missing <= len(self.ready)

    @property
    def running_minimum(self) -> list[Pod]:
        """Return the running pods that it cannot do without."""
        return self.running[: len(self.running) - self.surplus]

    @property
    def is_held(self) -> bool:
        return self.held_since is not None

    @property
    def is_out_of_time(self) -> bool:
        return self.allowance.seconds - self.ran_before < _NO_TIME

    @property
    def deadline(self) -> float:
        """Return when its present run reaches its time limit."""
        return (self.running_since or 0.0) + self.allowance.seconds - self.ran_before

    @property
    def may_have_checkpoint(self) -> bool:
        """Return False, quickly, for most work, which has simply run since it came."""
        history = self.history
        return bool(
            self.ran_before
            or history.was_evicted
            or history.shielded_until
            or history.backfills
            or self.is_protected
            or history.was_denied_protection
            or history.blocked_since is not None
            or history.may_preempt_from > 0
            or (self.whole_with and self.missing)
            or self.allowance.saved() is not None
            or self.held_for
            or self.is_held
        )

    def ran(self, now: float) -> float:
        """Return the seconds of all its runs, the present one included."""
        return self.ran_before + (0 if self.running_since is None else now - self.running_since)

    def take_ended_run(self) -> EndedRun | None:
        """Return the run that has ended since the last call, if one has."""
        ended, self._ended_run = self._ended_run, None
        return ended

    def time_left(self, now: float) -> float:
        return self.allowance.seconds - self.ran(now)

    def waited(self, now: float) -> float:
        """Return the seconds of its latest wait, less those for which it was held."""
        ends = (it for it in (self.running_since, self.held_since) if it is not None)
        return max(min(ends, default=now) - self.waiting_since, 0)

    def may_preempt(self, now: float) -> bool:
        return self.disruption.may_evict and self.history.may_preempt_from <= now

    def named_to(self, namespace: str) -> str:
        """Return how a message in a namespace names it. Other namespaces learn only its queue."""
        if all(pod.namespace == namespace for pod in self.pods.values()) and self.pods:
            return f"{namespace}/{self.name} of queue {self.queue}"
        return f"work of queue {self.queue}"

    def going_with(self, uids: Container[str]) -> list[Pod]:
        """Return these of its running pods, or all of them if it cannot do without these."""
        lost = [pod for pod in self.running if pod.uid in uids]
        is_surplus = len(lost) <= self.surplus and not any(it.uid in self.required for it in lost)
        return lost if is_surplus else self.running

    def checkpoint(self, now: float) -> WorkloadCheckpoint | None:
        """Return what a new process could not tell from its pods, if there is anything."""
        history = self.history
        saved = WorkloadCheckpoint(
            submitted=self.submitted,
            ran_before=round(self.ran_before),
            was_evicted=history.was_evicted,
            shielded_until=history.shielded_until,
            backfills=tuple(sorted(history.backfills)),
            protected_gpu=None if self.disruption.protected else history.protected_gpu,
            was_denied_protection=history.was_denied_protection,
            blocked_since=history.blocked_since,
            may_claim_from=history.may_preempt_from if history.may_preempt_from > now else None,
            whole_with=self.whole_with if self.missing else None,
            time_limit=self.allowance.saved(),
            held_for=round(self.held_for),
            held_since=self.held_since,
        )
        return saved if self.has_work_left and saved != WorkloadCheckpoint(self.submitted) else None

    def restore(self, saved: WorkloadCheckpoint) -> None:
        self.submitted, self.ran_before = min(self.submitted, saved.submitted), saved.ran_before
        if self.running_since is not None and saved.time_limit:
            # It has the present run too, if it was saved for an eviction that was never made.
            self.ran_before = min(self.ran_before, max(self.running_since - self.submitted, 0))
        self.whole_with = self.whole_with or saved.whole_with
        self.history.restore(saved)
        if not saved.ran_before:
            self.waiting_since += saved.held_for - self.held_for
        self.held_for = saved.held_for
        if saved.held_since is not None:
            self.held_since = saved.held_since

    def copy_losses(self, other: "Workload") -> None:
        """Take over when an incomplete gang lost its pods, which no checkpoint has."""
        self.incomplete_since, self.last_loss = other.incomplete_since, other.last_loss
        self.whole_with = other.whole_with

    def copy_time_limit(self, other: "Workload") -> None:
        """Take over the limit of the workload that a running pod has left, and the time used."""
        if other.allowance.is_fixed and self.allowance.fixed is None:
            self.allowance, self.ran_before = copy(other.allowance), other.ran_before

    def put(self, pod: Pod, now: float) -> None:
        old = self.pods.pop(pod.uid, None)
        if pod.phase in (Phase.ACTIVE, Phase.TERMINATING):
            if old is None and pod.phase is Phase.ACTIVE:
                if self._is_other_work(pod, now):
                    self._begin_again(pod)
                if pod.owner not in self._owners:
                    self._owners = *self._owners[-_OWNERS_KEPT:], pod.owner
            self.pods[pod.uid] = pod
            self.submitted = min(self.submitted, pod.created)
        elif old and old.uid in self.lost:
            self.lost_pod_gone_at = now
        if pod.phase is Phase.SUCCEEDED:
            self._remember_success(pod)
        elif pod.assignment and pod.phase is not Phase.ACTIVE and (old is None or old.is_running):
            self._note_loss(old or pod, pod.ended or now)
            if pod.phase is Phase.FAILED:
                self.failures += 1
        if old and old.is_running and pod.disruption.protected and _has_grown(old, pod):
            self.history.set_protection(
                None
            )  # It was resized in place, so its cap is checked anew.
        if isinstance(pod.obstacle, NotPrepared) and not (old and old.obstacle):
            self.history.note_failed_start(now)
        if old is not None:
            self._ended_well = pod.phase is Phase.SUCCEEDED

    def remove(self, uid: str, now: float) -> None:
        if (old := self.pods.pop(uid, None)) and old.is_running:
            self._note_loss(old, now)
        elif old and uid in self.lost:
            self.lost_pod_gone_at = now

    def refresh(self, now: float) -> None:
        """Bring the derived fields up to date: once, after any number of changes."""
        active = [pod for pod in self.pods.values() if pod.phase is Phase.ACTIVE]
        if len(active) > 1:
            active.sort(key=lambda pod: (pod.created, len(pod.name), pod.name, pod.uid))
        self._emptied_at = math.inf if self.pods else min(self._emptied_at, now)
        was_running, self.running, self.waiting = self.running, [], []
        for pod in active:
            (self.running if pod.assignment else self.waiting).append(pod)
        if was_running and not self.running:
            self._note_end(was_running[0], now)
        if active:
            self._read_what_is_stated(active)
        self.ready = [p for p in self.waiting if p.obstacle is None and p.leaf_queue == self.queue]
        lacking = self._count_lacking(active) if active else 0
        self.missing, self.surplus = max(lacking, 0), max(-lacking, 0)
        if self.disruption.goes_whole:
            self.surplus = 0
        self.required, self.conflicting_sizes = frozenset(), ()
        if self.gang:
            self._apply_subgroups(self.gang)
        self.milli_gpu = sum(map(_milli_gpu, self.running))
        # Protection lasts for the run though its source, such as a queue, is deleted.
        if (protected_gpu := self.history.protected_gpu) is not None and (
            self.disruption.preemptible or self.milli_gpu > protected_gpu or not self.running
        ):
            self.history.set_protection(None)
        self.is_unevictable = any(map(_obstacle, self.running))
        self._keep_run_times(now)
        self._keep_holds(now)
        # An owner that is yet to be read may state another limit, or that it serves.
        if known := [pod for pod in active if not isinstance(pod.obstacle, OwnerUnknown)]:
            self.allowance.refresh(known, has_started=bool(self.running) or self.ran_before >= 1)
        if self.is_out_of_time:
            self.ready = []
        self._keep_losses(now)

    def _read_what_is_stated(self, active: list[Pod]) -> None:
        first = (self.running or active)[0]
        self.queue, self.user, self.topped_at = first.leaf_queue, first.user, first.topped_at
        self.gang, self.priority, self.disruption = first.gang, first.priority, first.disruption
        if len(active) > 1:
            gangs = (pod.gang for pod in active if pod.gang)
            self.gang = max(gangs, key=lambda gang: gang.size, default=None)
            self.priority = max(pod.priority for pod in active)
            self.disruption = _most_cautious({pod.disruption for pod in active})
        self.name = self.gang.name if self.gang else active[0].name

    def _apply_subgroups(self, gang: Gang) -> None:
        self.conflicting_sizes = subgroups.conflicting_sizes(self.waiting)
        self.required, is_complete = subgroups.required_pods(
            gang, [*self._succeeded.values(), *self.running, *self.ready]
        )
        if self.required:
            for pods in self.running, self.ready:
                pods.sort(key=lambda pod: pod.uid not in self.required)
            awaited = sum(pod.uid in self.required for pod in self.ready)
            self.missing = max(self.missing, awaited)
            self.surplus = 0 if self.missing else self.surplus
        if self.conflicting_sizes or not (is_complete or (self.running and not self.missing)):
            self.ready = []

    def _count_lacking(self, active: list[Pod]) -> int:
        """Return how many pods it lacks of its minimum, or if negative, how many it has over."""
        if self.gang is None:
            return 1 - len(self.running)
        size, left = self.gang.size, self.gang.left
        if left is not None and not self.running:
            return max(min(size, left), min(size, len(active)))
        owners = {pod.owner for pod in active} - {None}
        # A rank that finished is not lost. One from an earlier gang of the same name is no rank.
        finished = sum(
            self.gang.is_unique or pod.owner in owners or (pod.ended or 0) > active[0].created
            for pod in self._succeeded.values()
            if left is None or (pod.ended or 0) >= (self.running_since or active[0].created)
        )
        if self.running:
            return max(min(size - finished, left or size), 1) - len(self.running)
        return max(size - finished, min(size, len(active)))

    def _note_end(self, pod: Pod, now: float) -> None:
        if self.running_since is not None and self.history.evicted_at < self.running_since:
            resumed_from = self.ran_before if self.disruption.checkpoint_interval else 0.0
            seconds = resumed_from + max(now - self.running_since, 0)
            self._ended_run = EndedRun(seconds, self._minimum_gpu, pod)

    def _keep_run_times(self, now: float) -> None:
        if self.running:
            starts = [now if pod.started is None else pod.started for pod in self.running]
            if self.running_since is not None:
                starts.append(self.running_since)
            elif self._last_run and self._last_run[0] == min(starts):  # Its eviction was refused.
                self.ran_before -= self._last_run[1]
            self.running_since = min(starts)
            self._minimum_gpu = max(self._minimum_gpu, sum(map(_milli_gpu, self.running_minimum)))
        elif self.running_since is not None:
            if (ran := now - self.running_since) > 0:
                self.waiting_since = now
                self.history.note_requeued()
            self._last_run, self._minimum_gpu = (self.running_since, ran), 0
            self.ran_before, self.running_since, self.failures = self.ran(now), None, 0

    def _keep_holds(self, now: float) -> None:
        obstacles = set(map(type, map(_obstacle, self.waiting)))
        is_held = Held in obstacles
        if is_held and self.held_since is None:
            self.held_since = self.waiting_since if self._is_new else now
        elif self.held_since is not None and not is_held:
            self.held_for += now - self.held_since
            self.waiting_since += now - max(self.held_since, self.waiting_since)
            self.held_since = None
        # Work that is held from the start may be seen before its owner's keys are.
        self._is_new = self._is_new and OwnerUnknown in obstacles

    def _keep_losses(self, now: float) -> None:
        if not (self.running and self.missing):
            self.whole_with = len(self.running) or None
            self.whole_gpu = self.milli_gpu if self.running else None
            self.incomplete_since = self.last_loss = None
            self.lost.clear()
        elif self.incomplete_since is None:
            self.incomplete_since = now

    def _note_loss(self, pod: Pod, when: float) -> None:
        if pod.gang:
            self.lost[pod.uid] = pod
        self.last_loss = when if self.last_loss is None else max(self.last_loss, when)

    def _remember_success(self, pod: Pod) -> None:
        self._succeeded[pod.uid] = pod
        if len(self._succeeded) > (pod.gang.size if pod.gang else 0):
            earliest = min(self._succeeded.values(), key=lambda each: each.ended or 0)
            del self._succeeded[earliest.uid]

    def _is_other_work(self, pod: Pod, now: float) -> bool:
        """Return whether a new pod has this key, and yet no right to this history or time."""
        is_limited = pod.time_limit is not None or self.allowance.seconds < math.inf
        stopping = (each.phase is Phase.TERMINATING for each in reversed(self.pods.values()))
        if self.pods and not (is_limited and all(stopping)):
            return False
        # A gang's name can be used again. A pod with no owner is only ever made by its user.
        is_others = pod.owner not in self._owners or (is_limited and pod.owner is None)
        if is_others and not (pod.gang and pod.gang.is_unique):
            return True
        # An owner that had not been stopped would have made this pod at once, so its user has.
        was_stopped = self.is_out_of_time or (is_limited and pod.disruption.endless)
        is_restarted = was_stopped and now >= self._emptied_at + _STOPPED_FOR
        return not self.pods and (self._ended_well or is_restarted)

    def _begin_again(self, pod: Pod) -> None:
        self.owner, self._owners, self.submitted = pod.owner, (pod.owner,), pod.created
        self.ran_before, self.running_since, self.waiting_since = 0.0, None, pod.created
        self._last_run, self.allowance, self.held_for = None, Allowance(), 0.0
        self._ended_well = False
        self.history.note_new_work()


def _has_grown(old: Pod, new: Pod) -> bool:
    return new.request.cpu > old.request.cpu or new.request.memory > old.request.memory


def _most_cautious(stated: set[DisruptionPolicy]) -> DisruptionPolicy:
    """Merge a gang's policies. It is evicted as one, so it may be only if all of its pods may."""
    if len(stated) == 1:
        return next(iter(stated))

    def longest(times: list[float | None]) -> float | None:
        return None if None in times else max(filter(None, times), default=None)

    preemptible = None
    if any(each.protected for each in stated):
        preemptible = False
    elif all(each.opts_in for each in stated):
        preemptible = True
    retries = [each.retries for each in stated if each.retries is not None]
    return DisruptionPolicy(
        preemptible=preemptible,
        serving=any(each.serving for each in stated),
        expected_runtime=longest([each.expected_runtime for each in stated]),
        checkpoint_interval=longest([each.checkpoint_interval for each in stated]),
        may_evict=all(each.may_evict for each in stated),
        endless=any(each.endless for each in stated),
        retries=min(retries, default=None),
        goes_whole=any(each.goes_whole for each in stated),
        grace=max(each.grace for each in stated),
    )
