"""Binding the pods of a start. The API binds one pod a call, so any of a gang's can fail alone."""

import asyncio
import logging
import time
from collections.abc import Sequence

from gpuyard.kube.api.events import Events, PriorityGate
from gpuyard.kube.api.objects import PodObject
from gpuyard.kube.client.rest import Api, ApiError, Backoff, NotLeading, RequestFailed
from gpuyard.kube.executors.audit.audit import Audit
from gpuyard.kube.executors.scheduling.pre_bind import BindState, PreBindStep
from gpuyard.kube.executors.scheduling.refusals import TRIES_WHEN_FAILING, Refusals, binding_of
from gpuyard.kube.informers.informers import Informers
from gpuyard.model.pods import Pod
from gpuyard.model.reasons import BindRefused, NotPrepared, Reason

log = logging.getLogger(__name__)

_TRIES_WHEN_REFUSED = 3


class Binder:
    """Runs the PreBind steps for each start, and then binds its pods."""

    def __init__(
        self,
        api: Api,
        informers: Informers,
        events: Events,
        audit: Audit,
        priority_gate: PriorityGate,
        pre_bind_steps: Sequence[PreBindStep],
    ) -> None:
        self._pre_bind_steps, self._audit = pre_bind_steps, audit
        self._api, self._informers = api, informers
        self._events, self._priority_gate = events, priority_gate
        self._refusals = Refusals(api, informers)
        self._latest: dict[tuple[str, str], asyncio.Future[bool]] = {}
        self.pending: dict[str, Reason] = {}
        """What each assumed pod is waiting for in a PreBind step, by uid."""

    async def start(self, pods: Sequence[Pod]) -> None:
        """Bind assumed pods that start together. Those that stay unbound are no longer assumed."""
        key = pods[0].namespace, pods[0].gang.key if pods[0].gang else pods[0].uid
        earlier = self._latest.get(key)
        outcome = self._latest[key] = asyncio.get_running_loop().create_future()
        # A gang's elastic pods are no use unless those before them have started.
        if earlier is None or await asyncio.shield(earlier):
            outcome.set_result(await self._start(pods))
        else:
            outcome.set_result(False)
            for pod in pods:
                self._informers.assumed.forget_bind(pod.uid)
        if self._latest[key] is outcome:
            del self._latest[key]

    async def _start(self, pods: Sequence[Pod]) -> bool:
        state = await self._pre_bind(pods)
        refusals = state.failures
        obstacle = NotPrepared if refusals else BindRefused
        self._informers.catch_up()
        # A pod that was refused before goes alone, lest its gang be started and stopped again.
        suspects = [pod for pod in pods if pod.uid in self._refusals.counts]
        others = [pod for pod in pods if pod.uid not in self._refusals.counts]
        unbound = list(pods)
        for batch in filter(None, [suspects, others]):
            if refusals or not self._can_go_on(unbound):
                break
            binds = [self._bind(it, state.annotations.get(it.uid, {})) for it in batch]
            outcomes = [await binds[0]] if len(binds) == 1 else await asyncio.gather(*binds)
            refusals = {pod.uid: why for pod, why in zip(batch, outcomes, strict=True) if why}
            bound = {pod.uid for pod in batch}.difference(refusals)
            unbound = [pod for pod in unbound if pod.uid not in bound]
        for pod in unbound:
            self._informers.assumed.forget_bind(pod.uid)
            if pod.uid in refusals:
                self._refusals.back_off(pod, refusals[pod.uid], obstacle)
        return not unbound

    async def _pre_bind(self, pods: Sequence[Pod]) -> BindState:
        state = BindState(self.pending)
        for step in self._pre_bind_steps:
            await step.pre_bind(pods, state)
            if state.failures:
                break
        return state

    def _can_go_on(self, pods: Sequence[Pod]) -> bool:
        """Return whether the pods are still assumed and still fit, since time may have passed."""
        engine, now = self._informers.engine, time.time()
        return all(
            pod.uid in self._informers.assumed.binds
            and pod.uid not in self._informers.assumed.evictions
            and engine.can_bind(pod, now)
            for pod in pods
        )

    async def _bind(self, pod: Pod, annotations: dict[str, str]) -> str | None:
        """Bind one pod, and return why that failed, if it did.

        A call with no answer may have worked, so it is repeated without limit.
        """
        assert pod.assignment is not None
        binding = binding_of(pod, annotations)
        backoff, was_in_vain = Backoff(first=0.05, longest=5.0), False
        # Apart, so that a busy server's errors do not make one refusal final.
        tries_left = {True: TRIES_WHEN_FAILING, False: _TRIES_WHEN_REFUSED}
        while pod.uid in self._informers.assumed.binds:
            given = self._informers.pods[pod.uid]
            try:
                if was_in_vain:  # The node may have changed since, as while the lease had run out.
                    self._api.check_may_write()
                    if not self._can_go_on([pod]):
                        return f"{pod.assignment.node} no longer suits it"
                async with self._priority_gate.urgent():
                    await self._api.post(f"{given.path}/binding", binding)
            except ApiError as error:
                if await self._needs_no_bind(pod, given):
                    return None
                tries_left[error.may_pass] -= 1
                was_in_vain = True
                if not tries_left[error.may_pass]:
                    return error.message
                await backoff.wait(error.retry_after)
            except RequestFailed as error:
                was_in_vain = isinstance(error, NotLeading)
                await backoff.wait()
            else:
                self._refusals.counts.pop(pod.uid, None)
                self._events.note(
                    "Pod", given.metadata, "Scheduled", f"Bound to {pod.assignment.node}."
                )
                log.debug("Bound %s to %s", given.metadata.key, pod.assignment.node)
                self._audit.bound(pod)
                return None
        self._note_if_bound(pod, self._informers.pods.get(pod.uid))
        return None

    def _note_if_bound(self, pod: Pod, seen: PodObject | None) -> None:
        """Audit the bind if the pod is on its node, since a call with no answer may work."""
        if seen and (seen.metadata.uid, seen.spec.node_name) == (pod.uid, pod.node):
            self._audit.bound(pod)

    async def _needs_no_bind(self, pod: Pod, given: PodObject) -> bool:
        """Return whether the pod is bound already, or on its way out. The watch will say which."""
        try:
            fresh = await self._api.get(given.path, PodObject)
        except RequestFailed as error:
            return error.is_missing
        self._note_if_bound(pod, fresh)
        is_gone = fresh.metadata.uid != given.metadata.uid or fresh.metadata.deletion_timestamp
        return bool(is_gone or fresh.spec.node_name)
