"""What outlives a pod: a gang, or one place among an owner's pods."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from gpuyard.engine.cache.workloads import subgroups
from gpuyard.engine.cache.workloads.history import History
from gpuyard.engine.cache.workloads.timeline import Timeline
from gpuyard.model.checkpoints import WorkloadCheckpoint
from gpuyard.model.disruption import DisruptionPolicy, most_cautious
from gpuyard.model.pods import Gang, Phase, Pod
from gpuyard.model.reasons import NotPrepared, OwnerUnknown

_STOPPED_FOR = 60.0
_OWNERS_KEPT = 64
_NO_PODS = frozenset[str]()
_milli_gpu, _priority, _size = attrgetter("milli_gpu"), attrgetter("priority"), attrgetter("size")
_gang, _disruption = attrgetter("gang"), attrgetter("disruption")


class EndedRun(NamedTuple):
    """A run that gpuyard did not cut short, with one of its pods."""

    seconds: float
    milli_gpu: int
    pod: Pod


@dataclass(slots=True, eq=False, kw_only=True, repr=False)
class Workload(Timeline):
    """A gang or a single pod, with what follows from its pods. `refresh` derives the fields."""

    key: str
    serial: int
    """Its place in the order of arrival, for workloads that were created in one second."""
    history: History = field(default_factory=History)
    owner: str | None
    _owners: tuple[str | None, ...]
    """That one, and the others whose pods have been in its gang."""
    pods: dict[str, Pod] = field(default_factory=dict)
    """Those that wait, run or are terminating."""

    gang: Gang | None = None
    name: str
    queue: str
    user: str
    priority: int = 0
    topped_at: float = 0.0
    disruption: DisruptionPolicy

    running: list[Pod] = field(default_factory=list)
    waiting: list[Pod] = field(default_factory=list)
    """The oldest comes first."""
    ready: list[Pod] = field(default_factory=list)
    """The waiting pods that could start if they fitted."""
    missing: int = 0
    """How many more pods must start together. Any beyond these are elastic."""
    surplus: int = 0
    """How many of its running pods it can do without."""
    required: frozenset[str] = _NO_PODS
    """The uids of the pods that make up their roles' minima, for which no other will do."""
    conflicting_sizes: tuple[int, ...] = ()
    """The gang sizes that its waiting pods state, if they disagree."""
    milli_gpu: int = 0
    """What its running pods take."""
    is_unevictable: bool = False

    _ended_run: EndedRun | None = None
    _minimum_gpu: int = 0
    """The milli-GPU that this run needed to start. A gang has less by the time that it ends."""
    _succeeded: dict[str, Pod] = field(default_factory=dict)
    _ended_well: bool = False
    _emptied_at: float = math.inf

    whole_with: int | None = None
    """How many pods ran when it last lacked none."""
    whole_gpu: int | None = None
    """The milli-GPU of those."""
    incomplete_since: float | None = None
    """Since when it has been running with pods missing."""
    lost: dict[str, Pod] = field(default_factory=dict)
    """The pods that it has lost since it last ran whole."""
    last_loss: float | None = None
    lost_pod_gone_at: float = -math.inf
    """When the last of those had terminated. Some owners replace none before that."""
    failures: int = 0
    """How many of its pods have failed in this run. A Job backs off for longer after each."""

    @classmethod
    def new(cls, key: str, serial: int, first: Pod) -> "Workload":
        """Return a workload that is yet to be given its first pod."""
        return cls(
            key=key,
            serial=serial,
            owner=first.owner,
            _owners=(first.owner,),
            name=first.name,
            queue=first.leaf_queue,
            user=first.user,
            disruption=first.disruption,
            submitted=first.created,
            waiting_since=first.created,
        )

    @classmethod
    def of(cls, key: str, pods: Sequence[Pod], now: float) -> "Workload":
        """Return a workload of these pods that no store knows of."""
        workload = cls.new(key, 0, pods[0])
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

    def take_ended_run(self) -> EndedRun | None:
        """Return the run that has ended since the last call, if one has."""
        ended, self._ended_run = self._ended_run, None
        return ended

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

    def restore(self, saved: WorkloadCheckpoint) -> None:
        self.restore_times(saved)
        self.whole_with = self.whole_with or saved.whole_with
        self.history.restore(saved)

    def copy_losses(self, other: "Workload") -> None:
        """Take over when an incomplete gang lost its pods, which no checkpoint has."""
        self.incomplete_since, self.last_loss = other.incomplete_since, other.last_loss
        self.whole_with = other.whole_with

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
            # It was resized in place, so its cap is checked anew.
            self.history.set_protection(None)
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
        was_running, active, obstacles = self.running, [], []
        for pod in self.pods.values():
            if pod.phase is Phase.ACTIVE:
                active.append(pod)
        if len(active) > 1:
            active.sort(key=lambda pod: (pod.created, len(pod.name), pod.name, pod.uid))
        self.running, self.waiting, self.ready = [], [], []
        self.milli_gpu, self.is_unevictable = 0, False
        for pod in active:
            if pod.assignment:
                self.running.append(pod)
                self.milli_gpu += pod.milli_gpu
                self.is_unevictable |= pod.obstacle is not None
            else:
                self.waiting.append(pod)
                if pod.obstacle is not None:
                    obstacles.append(type(pod.obstacle))
        self._emptied_at = math.inf if self.pods else min(self._emptied_at, now)
        if was_running and not self.running:
            self._note_end(was_running[0], now)
        self.missing, self.surplus, self.required, self.conflicting_sizes = 0, 0, _NO_PODS, ()
        if active:
            self._read_what_is_stated(active)
            self._count_pods(active)
        # Protection lasts for the run though its source, such as a queue, is deleted.
        if (protected_gpu := self.history.protected_gpu) is not None and (
            self.disruption.preemptible or self.milli_gpu > protected_gpu or not self.running
        ):
            self.history.set_protection(None)
        self._keep_run_times(now)
        self.note_obstacles(obstacles, now)
        if obstacles or self.is_unevictable:
            # An owner that is yet to be read may state another limit, or that it serves.
            active = [pod for pod in active if not isinstance(pod.obstacle, OwnerUnknown)]
        if active:
            self.allowance.refresh(active, bool(self.running) or self.ran_before >= 1)
        if self.ready and self.is_out_of_time:
            self.ready = []
        self._keep_losses(now)

    def _read_what_is_stated(self, active: list[Pod]) -> None:
        first = (self.running or active)[0]
        self.queue, self.user, self.topped_at = first.leaf_queue, first.user, first.topped_at
        self.gang, self.priority, self.disruption = first.gang, first.priority, first.disruption
        if len(active) > 1:
            self.gang = max(filter(None, map(_gang, active)), key=_size, default=None)
            self.priority = max(map(_priority, active))
            self.disruption = most_cautious(set(map(_disruption, active)))
        self.name = self.gang.name if self.gang else active[0].name

    def _count_pods(self, active: list[Pod]) -> None:
        """Work out which of its pods could start, and how many it lacks or can do without."""
        for pod in self.waiting:
            if pod.obstacle is None and pod.leaf_queue == self.queue:
                self.ready.append(pod)
        lacking = self._count_lacking(self.gang, active) if self.gang else 1 - len(self.running)
        if lacking > 0:
            self.missing = lacking
        elif not self.disruption.goes_whole:
            self.surplus = -lacking
        if self.gang:
            self._apply_subgroups(self.gang)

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

    def _count_lacking(self, gang: Gang, active: list[Pod]) -> int:
        """Return how many pods it lacks of its minimum, or if negative, how many it has over."""
        size, left = gang.size, gang.left
        if left is not None and not self.running:
            return max(min(size, left), min(size, len(active)))
        owners = {pod.owner for pod in active} - {None} if self._succeeded else ()
        # A rank that finished is not lost. One from an earlier gang of the same name is no rank.
        finished = sum(
            gang.is_unique or pod.owner in owners or (pod.ended or 0) > active[0].created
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
            self.note_running(self.running, now)
            needed = sum(map(_milli_gpu, self.running_minimum)) if self.surplus else self.milli_gpu
            self._minimum_gpu = max(self._minimum_gpu, needed)
        elif self.running_since is not None:
            if now > self.running_since:
                self.history.note_requeued()
            self.note_stopped(self.running_since, now)
            self._minimum_gpu = self.failures = 0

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
        self.owner, self._owners, self._ended_well = pod.owner, (pod.owner,), False
        self.reset_times(pod.created)
        self.history.note_new_work()


def _has_grown(old: Pod, new: Pod) -> bool:
    return new.request.cpu > old.request.cpu or new.request.memory > old.request.memory
