"""What is done for the victims' owners around an eviction, so that they survive it."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple, NoReturn

from gpuyard.kube.api.keys import Source
from gpuyard.kube.api.objects import PodObject
from gpuyard.kube.api.suspension import suspendable
from gpuyard.kube.client.rest import Api, RequestFailed
from gpuyard.kube.executors.scheduling.job_tracker import JobTracker
from gpuyard.kube.executors.scheduling.suspender import Suspender
from gpuyard.kube.informers.informers import Informers

log = logging.getLogger(__name__)

# It is less than a preemptor waits beyond its victims' grace periods.
_TIME_TO_NOTICE = 10.0
_GIVES_UP_AFTER, _BETWEEN_TRIES = 15.0, 1.0
_LOOK_EVERY = 30.0


class Suspension(NamedTuple):
    """An owner that is to be suspended for some victims."""

    owner: Source
    victims: list[PodObject]
    others: list[PodObject]
    """Its other running pods, which it will delete too."""


class OwnerGuard:
    """Untracks the pods of Jobs and suspends other owners, and undoes both."""

    def __init__(self, api: Api, informers: Informers, tasks: asyncio.TaskGroup) -> None:
        self._informers, self._reader, self._tasks = informers, informers.reader, tasks
        self._tracker, self._suspender = (
            JobTracker(api, informers, tasks),
            Suspender(api, informers, tasks),
        )
        self._failures: dict[tuple[str, str], tuple[float, float]] = {}
        """For each namespace and kind, the seconds spent on tries in vain, and up to when."""

    def has_work_for(self, pod: PodObject) -> bool:
        survival = self._reader.survival_of(pod)
        return not pod.metadata.deletion_timestamp and bool(survival.untracks or survival.suspends)

    def owners_to_suspend(self, victims: Sequence[PodObject]) -> list[Suspension]:
        """Return the owners that lose all of their running pods, or cannot lose only some."""
        found: dict[str, list[PodObject]] = defaultdict(list)
        for pod in victims:
            if (owner := self._reader.survival_of(pod).suspends) and self.has_work_for(pod):
                found[owner.metadata.uid].append(pod)
        return [it for pods in found.values() if (it := self._suspension_for(pods))]

    async def prepare(
        self, victims: Sequence[PodObject], suspensions: Sequence[Suspension], heeds_pdbs: bool
    ) -> bool:
        """Return whether the evictions may go ahead. If not, they must be decided anew.

        All victims are prepared before any is evicted, since one rank's end soon fails the others.
        """
        reader, status = self._reader, self._informers.engine.status
        for owner, _, others in suspensions if heeds_pdbs else ():
            if not status.pdbs_allow(pod.metadata.uid for pod in others):
                why = "a PodDisruptionBudget guards other pods that its suspension would stop"
                self._give_up(owner.metadata.namespace, owner.kind, why)
                return False
        in_jobs = [pod for pod in victims if reader.survival_of(pod).untracks]
        untracking = (
            self._attempt(pod.metadata.namespace, "Pod", self._tracker.untrack(pod))
            for pod in in_jobs
        )
        if not all(await asyncio.gather(*untracking)):
            return False
        return all(await asyncio.gather(*map(self._suspend, suspensions)))

    def undo(self, spared: Sequence[PodObject]) -> None:
        """Call it with the victims that were prepared, and then not evicted."""
        for pod in spared:
            maker = pod.metadata.controller
            if maker and maker.kind == "Job" and not pod.metadata.deletion_timestamp:
                self._tracker.track_again(pod)

    async def take_over(self) -> None:
        """Finish what an earlier leader has left half done. The informers must have synced."""
        await self._undo_leftovers()
        self._tasks.create_task(self._undo_leftovers_forever())

    async def _undo_leftovers_forever(self) -> NoReturn:
        """A write with no answer, ours or an earlier leader's, can land after we have looked."""
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            await self._undo_leftovers()

    async def _undo_leftovers(self) -> None:
        self._tracker.track_all_again()
        await self._suspender.resume_all()

    def _suspension_for(self, victims: list[PodObject]) -> Suspension | None:
        survivals = [self._reader.survival_of(pod) for pod in victims]
        owner, going = survivals[0].suspends, self._informers.assumed.evictions
        assert owner is not None
        makers = {it.uid for pod in victims if (it := pod.metadata.controller)}
        others = [
            pod
            for pod in self._informers.pods.values()
            if (maker := pod.metadata.controller)
            and (maker.uid in makers or maker.uid == owner.metadata.uid)
            and pod.metadata.namespace == owner.metadata.namespace
            and pod.spec.node_name
            and not (pod.has_ended or pod.metadata.deletion_timestamp or pod.metadata.uid in going)
        ]
        stays_in_part = any(map(self._informers.scope.covers, others))
        if stays_in_part and not any(each.goes_whole for each in survivals):
            return None
        return Suspension(owner, victims, others)

    async def _suspend(self, suspension: Suspension) -> bool:
        owner, pods = suspension.owner, self._informers.pods
        kind = suspendable(owner.api_version, owner.kind)
        assert kind is not None

        def has_noticed() -> bool:
            now = (pods.get(pod.metadata.uid) for pod in suspension.victims)
            return any(pod is None or pod.metadata.deletion_timestamp for pod in now)

        async def suspend() -> None:
            if await self._suspender.suspend(kind, owner.metadata):
                # An operator that saw a pod go before it saw the suspension would fail the job.
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TIME_TO_NOTICE):
                        await self._informers.until(has_noticed)

        return await self._attempt(owner.metadata.namespace, owner.kind, suspend())

    async def _attempt(self, namespace: str, kind: str, patching: Awaitable[None]) -> bool:
        began = time.monotonic()
        try:
            await patching
        except RequestFailed as error:
            if not error.is_missing:
                await self._note_failure(namespace, kind, error, began)
                return False
        self._failures.pop((namespace, kind), None)
        return True

    async def _note_failure(
        self, namespace: str, kind: str, error: RequestFailed, began: float
    ) -> None:
        """Give up on a refusal, or on errors that last, as while the kind's webhook is down."""
        spent, counted_until = self._failures.get((namespace, kind), (0.0, began))
        if error.status not in (None, HTTPStatus.TOO_MANY_REQUESTS):
            ends = time.monotonic() + _BETWEEN_TRIES
            spent += ends - max(began, counted_until)  # A gang's pods are tried side by side.
            self._failures[namespace, kind] = spent, ends
        if (error.may_pass or error.is_conflict) and spent < _GIVES_UP_AFTER:
            await asyncio.sleep(_BETWEEN_TRIES)  # The next plan will ask for the same at once.
        else:
            self._give_up(namespace, kind, error)

    def _give_up(self, namespace: str, kind: str, why: object) -> None:
        log.warning(
            "A %s in %s cannot be patched, so an eviction may fail its job: %s",
            kind,
            namespace,
            why,
        )
        self._failures.pop((namespace, kind), None)
        self._reader.note_unpatchable(namespace, kind)
