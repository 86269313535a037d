"""Being the only process that writes, by holding a Lease.

No two clocks are compared. The leader writes for `_WRITES_FOR` from when it sent its last good
renewal, and a standby waits for the longer `LASTS` from when it first saw that renewal.
"""

import asyncio
import logging
import math
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from typing import NoReturn, Self

import msgspec

from gpuyard.errors import GpuyardError
from gpuyard.kube.api.objects import Fields, Object
from gpuyard.kube.client.rest import TIME_TO_LAND, Api, ApiError, RequestFailed
from gpuyard.kube.controller.leader_election import liveness_lock

log = logging.getLogger(__name__)

USUAL_LEASE = "kube-system/gpuyard"
LASTS = 15
CALL_TIMEOUT = 3.0
_WRITES_FOR = LASTS - TIME_TO_LAND
_RENEW_EVERY, _LOOK_EVERY = 2.0, 0.5


class LeaseLost(GpuyardError):
    """Another process leads, so this one must exit without acting on its plans."""


class _LeaseSpec(Fields):
    holder_identity: str | None = None
    lease_duration_seconds: int | None = None
    acquire_time: str | None = None
    renew_time: str | None = None
    lease_transitions: int | None = None


class _Lease(Object):
    spec: _LeaseSpec = msgspec.field(default_factory=_LeaseSpec)


class Election:
    """One process's part in the leader election. Leaving its block releases the Lease."""

    def __init__(
        self, api: Api, lease: str | None, is_stuck: Callable[[], bool] = lambda: False
    ) -> None:
        """Take part for the Lease `NAMESPACE/NAME`. With None, this process always leads.

        While `is_stuck()`, the Lease is neither acquired nor renewed.
        """
        self._api, self._name, self._is_stuck = api, lease, is_stuck
        namespace, _, self._own_name = (lease or "").partition("/")
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self.identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:12]}"
        self.leader: str | None = None
        """The last other process that was seen to lead."""
        self.term = 0
        """It goes up each time that this process acquires the Lease, or gets it back."""
        self._seen: _Lease | None = None
        self._seen_since, self._seen_renewed_at = 0.0, -math.inf
        self._renewed_at = -math.inf, -math.inf
        self._failure: RequestFailed | None = None
        self._liveness = ExitStack()

    async def __aenter__(self) -> Self:
        self._liveness.enter_context(liveness_lock.locked(self.identity))
        return self

    async def __aexit__(self, *_: object) -> None:
        with self._liveness:
            await self._release()

    def leads(self) -> bool:
        """Return whether the last renewal is recent enough to write under.

        Both clocks are checked, since the monotonic one stands still while a machine is suspended.
        """
        ages = (now - then for now, then in zip(_clocks(), self._renewed_at, strict=True))
        return self._name is None or max(ages) < _WRITES_FOR

    def another_leads(self) -> bool:
        """Return whether another process was lately seen to renew the Lease. A dead one's stays."""
        return not self.term and time.monotonic() - self._seen_renewed_at < _WRITES_FOR

    async def acquire(self) -> None:
        """Wait until this process holds the Lease."""
        while not await self.try_to_acquire():  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_EVERY)

    async def try_to_acquire(self) -> bool:
        """Try once to acquire the Lease, and return whether this process now leads."""
        try:
            return self._name is None or (not self._is_stuck() and await self._acquire_if_free())
        except RequestFailed as error:
            self._complain(error)
            return False

    async def renew_forever(self, on_return: Callable[[], object]) -> NoReturn:
        """Renew the Lease until cancelled, or raise Deposed.

        If it ran out while nobody took it, it is acquired again and `on_return` is called.
        """
        while True:
            await asyncio.sleep(_LOOK_EVERY if self._failure else _RENEW_EVERY)
            if self._name is None or self._is_stuck():
                continue
            term = self.term
            try:
                await self._renew()
            except RequestFailed as error:
                self._complain(error)
            if self.term != term:
                log.warning("The lease had run out, and nothing was written meanwhile")
                on_return()

    async def _release(self) -> None:
        """Release the Lease, so that a standby need not wait for it to run out."""
        self._renewed_at = -math.inf, -math.inf
        if self._name and self._seen and self._seen.spec.holder_identity == self.identity:
            with suppress(RequestFailed):
                if (lease := await self._read()) and lease.spec.holder_identity == self.identity:
                    await self._write(
                        lease, _LeaseSpec(lease_transitions=lease.spec.lease_transitions)
                    )

    async def _acquire_if_free(self) -> bool:
        before, lease = self._seen, await self._read()
        now = time.monotonic()
        if lease != before or not self._seen_since:
            self._seen_since = now
        # Whoever held a lease that has been deleted does not know that yet.
        holder = lease.spec.holder_identity if lease else self.leader
        lasts = (lease and lease.spec.lease_duration_seconds) or LASTS
        has_died = holder and liveness_lock.has_died_here(holder)
        if holder and holder != self.identity and not has_died and now < self._seen_since + lasts:
            if holder != self.leader:
                log.info("Standing by: %s leads", holder)
            if before and lease and lease != before:
                self._seen_renewed_at = now
            self.leader = holder
            return False
        transitions = (lease.spec.lease_transitions or 0) + 1 if lease else 0
        await self._write_as_holder(lease, _now(), transitions)
        if holder and has_died:
            liveness_lock.remove(holder)
        return True

    async def _renew(self) -> None:
        assert self._seen is not None
        ours = self._seen.spec
        try:
            await self._write_as_holder(self._seen, ours.acquire_time, ours.lease_transitions)
        except ApiError as error:
            if not (error.is_conflict or error.is_missing):
                raise
            held, lease = self._seen, await self._read()
            if lease and lease.spec.holder_identity != self.identity:
                self._renewed_at = -math.inf, -math.inf
                raise LeaseLost(f"another process has taken the lease {self._name}") from None
            if lease is None and not self.leads():
                gone = f"the lease {self._name} ran out and was deleted"
                raise LeaseLost(f"{gone}, so another process may have led") from None
            self._seen = lease or held  # A reply was lost, or somebody deleted it.
            await self._write_as_holder(lease, ours.acquire_time, ours.lease_transitions)

    async def _write_as_holder(
        self, lease: _Lease | None, since: str | None, number: int | None
    ) -> None:
        sent_at = _clocks()
        spec = _LeaseSpec(
            holder_identity=self.identity,
            lease_duration_seconds=LASTS,
            acquire_time=since,
            renew_time=_now(),
            lease_transitions=number,
        )
        await self._write(lease, spec)
        if not self.leads():
            self.term += 1
        self._renewed_at, self._failure = sent_at, None

    async def _read(self) -> _Lease | None:
        try:
            self._seen = await self._api.get(f"{self._leases}/{self._own_name}", _Lease)
        except ApiError as error:
            if not error.is_missing:
                raise
            self._seen = None
        return self._seen

    async def _write(self, lease: _Lease | None, spec: _LeaseSpec) -> None:
        """Create or update the Lease. That fails unless it is still as it was read."""
        about = {"name": self._own_name}
        if lease:
            about["resourceVersion"] = lease.metadata.resource_version
            about["uid"] = lease.metadata.uid
            call = self._api.put(
                f"{self._leases}/{self._own_name}", {"metadata": about, "spec": spec}
            )
        else:
            call = self._api.post(self._leases, {"metadata": about, "spec": spec})
        self._seen = msgspec.json.decode(await call, type=_Lease)

    def _complain(self, error: RequestFailed) -> None:
        """Log a new failure. An outage is logged elsewhere, and a conflict is only a lost race."""
        is_news = error.status != (self._failure and self._failure.status)
        self._failure = error
        if is_news and error.is_forbidden:
            log.error(
                "gpuyard decides nothing without the Lease %s, and will keep asking for it. "
                "It needs the rights to get, create and update leases.coordination.k8s.io in that "
                "namespace. Grant them, name another Lease with --lease, or run a single process "
                "with --no-leader-election. The API server said: %s",
                self._name,
                error,
            )
        elif is_news and error.status and not error.is_conflict:
            log.warning("Cannot have the lease %s, and will keep trying: %s", self._name, error)


def _clocks() -> tuple[float, float]:
    return time.monotonic(), time.time()


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
