"""Pods as they come and go, gathered into the workloads that outlive them."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import count
from typing import NamedTuple

from gpuyard.model.pods import Phase, Pod
from gpuyard.recording.constraints import peers_of
from gpuyard.recording.workloads import PodLife, Settings, Slot, Workload
from gpuyard.replay.model.runs import Outcome

# A Job waits up to six minutes before it tries again. A pod that comes long after a mere deletion
# is more likely a scaling up than a replacement.
_REPLACED_WITHIN = {Outcome.EVICTED: 600.0, Outcome.FAILED: 600.0, Outcome.CANCELLED: 60.0}
_STAMP_ERROR = 3.0
"""Seconds by which a timestamp may be off: it is rounded, and from another machine's clock."""
_UNSAFE_IN_NAME = re.compile(r"[\x00-\x1f\x7f-\x9f#\ufeff]")


class _Member(NamedTuple):
    workload: Workload
    slot: Slot
    life: PodLife
    role: Hashable
    """What a pod must have in common with this one to replace it."""


class JobHistory:
    """Groups pods into workloads, and matches each replacement to the pod that it replaces."""

    def __init__(self, began: float) -> None:
        self._began = began
        self.open: dict[int, Workload] = {}
        """The workloads that have a pod or may yet get another, by serial number."""
        self._members: dict[str, _Member] = {}
        self._vacancies: dict[Hashable, list[_Member]] = {}
        self._gangs: dict[Hashable, Workload] = {}
        self._names: Counter[str] = Counter()
        self._serials = count()
        self.namespaces: set[str] = set()
        self.label_keys: set[str] = set()
        """The keys of the labels by which pods select each other."""

    def note(
        self,
        pod: Pod,
        now: float,
        is_evicted: bool = False,
        is_held: bool = False,
        placement: str | None = None,
    ) -> Workload:
        """Record a pod's state and return its workload. Note new pods in order of creation."""
        is_new = pod.uid not in self._members
        member = self._members.get(pod.uid) or self._admit(pod, now)
        workload, slot, life, _ = member
        if life is slot.lives[-1] and (is_new or pod.phase is Phase.ACTIVE):
            slot.pod = pod if pod.phase is Phase.ACTIVE else slot.pod
            slot.placement = slot.placement if placement is None else placement
            settings, history = Settings.of(pod, is_held), workload.settings
            if slot is workload.slots[0] and not (history and history[-1][1] == settings):
                history.append((life.arrived if is_new else now, settings))
        if pod.phase is Phase.TERMINATING and life.told_at is None and now > self._began:
            life.told_at = now
        if life.end is not None:
            return workload
        if pod.assignment and life.start is None and not pod.was_refused:
            life.node, life.start = pod.node, max(life.arrived, self._event_time(pod.started, now))
        if pod.phase is Phase.SUCCEEDED and life.lost_at is None:
            life.outcome = Outcome.FINISHED
        elif pod.phase is not Phase.ACTIVE:
            how = Outcome.CANCELLED if pod.leaves_by else Outcome.FAILED
            self._lose(member, Outcome.EVICTED if is_evicted else how, self._lost_at(pod, now))
        if pod.phase in (Phase.SUCCEEDED, Phase.FAILED):
            self._end(life, self._event_time(pod.ended, now))
        return workload

    def remove(self, uid: str, now: float) -> None:
        if (member := self._members.pop(uid, None)) and member.life.end is None:
            self._lose(member, Outcome.CANCELLED, now)
            self._end(member.life, now)

    def close(self, now: float) -> Iterable[Workload]:
        """Remove and return the workloads whose pods can no longer be replaced."""
        before = now - max(_REPLACED_WITHIN.values())
        closed = {it.serial: it for it in self.open.values() if it.emptied_at < before}
        self.open = {serial: it for serial, it in self.open.items() if serial not in closed}
        self._gangs = {key: it for key, it in self._gangs.items() if it.serial not in closed}
        self._vacancies = {
            role: kept
            for role, vacancies in self._vacancies.items()
            if (kept := [it for it in vacancies if it.workload.serial not in closed])
        }
        return closed.values()

    def _admit(self, pod: Pod, now: float) -> _Member:
        life = PodLife(self._event_time(pod.created, now))
        self.namespaces.add(pod.namespace)
        for peers in peers_of(pod.constraints):
            self.label_keys.update(each.key for each in peers.selector.requirements)
        family = (pod.namespace, pod.gang.key) if pod.gang else pod.owner or pod.uid
        request = pod.requirements.request
        role = family, pod.index, request.cpu, request.memory, request.milli_gpu, request.other
        if vacancy := self._take_vacancy(role, life.arrived):
            workload, slot = vacancy.workload, vacancy.slot
        else:
            workload, slot = self._workload_for(pod, family, life.arrived), Slot(pod)
            workload.slots.append(slot)
        slot.lives.append(life)
        member = self._members[pod.uid] = _Member(workload, slot, life, role)
        return member

    def _take_vacancy(self, role: Hashable, arrived: float) -> _Member | None:
        vacancies = self._vacancies.get(role, [])
        for index, (_, _, life, _) in enumerate(vacancies):
            assert life.lost_at is not None
            latest = (life.end or arrived) + _REPLACED_WITHIN[life.outcome]
            if life.lost_at - _STAMP_ERROR <= arrived <= latest:
                return vacancies.pop(index)
        return None

    def _workload_for(self, pod: Pod, family: Hashable, arrived: float) -> Workload:
        """Return the pod's gang. A pod beyond the gang's size is elastic, and stands alone."""
        if not pod.gang:
            return self._begin(pod, pod.name, 1)
        gang = self._gangs.get(family)
        if gang and gang.has_pods_at(arrived):
            return self._begin(pod, pod.name, 1) if gang.is_complete else gang
        gang = self._gangs[family] = self._begin(pod, pod.gang.name, pod.gang.size)
        return gang

    def _begin(self, pod: Pod, name: str, size: int) -> Workload:
        name = f"{pod.namespace}/{_UNSAFE_IN_NAME.sub('_', name).strip()}"
        self._names[name] += 1
        if (uses := self._names[name]) > 1:
            name = f"{name}#{uses}"
        serial = next(self._serials)
        self.open[serial] = Workload(serial, name, size)
        return self.open[serial]

    def _lose(self, member: _Member, outcome: Outcome, moment: float) -> None:
        life = member.life
        if life.lost_at is None:
            life.lost_at, life.outcome = moment, outcome
            self._vacancies.setdefault(member.role, []).append(member)
        elif outcome is Outcome.EVICTED:
            life.outcome = outcome

    def _lost_at(self, pod: Pod, now: float) -> float:
        """Return when a pod was told to stop, since its owner replaces it from then on."""
        told = pod.leaves_by - pod.disruption.grace if pod.leaves_by else now
        return min(now, told, pod.ended or now)

    @staticmethod
    def _end(life: PodLife, moment: float) -> None:
        life.end = max(moment, life.start or life.arrived)

    def _event_time(self, stamp: float | None, now: float) -> float:
        """Return our clock for an event seen as it happens, since stamps are whole seconds."""
        if stamp is None or (now > self._began and abs(now - stamp) < _STAMP_ERROR):
            return now
        return min(stamp, now)
