"""Reading the engine's meter, and keeping its charges in the cluster."""

import asyncio
import logging
import time
from collections.abc import Callable, Container, Iterator
from typing import NoReturn

from gpuyard.engine import Meter
from gpuyard.errors import GpuyardError
from gpuyard.kube.api.events import PriorityGate
from gpuyard.kube.client.rest import Api, Backoff, RequestFailed
from gpuyard.kube.executors.accounting import ledgers
from gpuyard.kube.executors.accounting.ledgers import PastDays, Saved
from gpuyard.kube.informers.informers import Informers
from gpuyard.limits import KIB
from gpuyard.model.usage import DAY, HOUR, Account, Charge, merged

log = logging.getLogger(__name__)

_READ_EVERY, _SAVE_EVERY = 2.0, 60.0
_BYTES_A_SECOND = 10 * KIB
_FIRST_LOOKS_BACK = 31 * DAY
_MOST_IN_DETAIL = 2000


class _Day:
    """One day's charges. They are exact while they are few, and otherwise go by the hour."""

    def __init__(self) -> None:
        self.charges: list[Charge] = []
        self._latest: dict[Account, int] = {}
        self._merged_to = 0

    def add(self, charge: Charge) -> None:
        at = self._latest.get(charge.account)
        if at is not None and self.charges[at].is_continued_by(charge):
            self.charges[at] = self.charges[at].plus(charge)
            return
        self._latest[charge.account] = len(self.charges)
        self.charges.append(charge)
        if len(self.charges) > self._merged_to + _MOST_IN_DETAIL:
            self.charges = merged(self.charges, HOUR)
            self._latest, self._merged_to = {}, len(self.charges)


class Bookkeeper:
    """Saves the day's charges together with the time that they reach, in one write.

    The next leader goes on from that time, so nothing is counted twice whenever this one is killed.
    """

    def __init__(
        self,
        api: Api,
        informers: Informers,
        priority_gate: PriorityGate,
        may_act: Callable[[], bool],
    ) -> None:
        self._api, self._informers = api, informers
        self._priority_gate, self._may_act = priority_gate, may_act
        self.past_days = PastDays(api)
        self.on_day_closed: Callable[[int, list[Charge]], object] = lambda *_: None
        self.history_as_of: float | None = None
        """The time up to which the end of every run has been stored. It is saved with the usage."""
        self.has_history = False
        self._meter: Meter | None = None
        self._days: dict[int, _Day] = {}
        """Today, and any earlier day that has yet to be stored, by their start."""
        self._lock = asyncio.Lock()
        self._has_unsaved, self._releases_saved = False, 0
        self._saved_at, self._may_save_at = time.monotonic(), 0.0
        self.problem: str | None = None
        """Why the ledger was last refused, unless it has been read or written since."""

    async def keep_forever(self, has_restored: asyncio.Event) -> NoReturn:
        saved = await self._load()
        await has_restored.wait()
        now = time.time()
        if self.has_history:
            is_older = saved.history_as_of is None  # An earlier release saved it, or nobody.
            self.history_as_of = (saved.as_of or 0.0) if is_older else saved.history_as_of
        for charge in ledgers.unpack(saved.packed, list[Charge]):
            self._add(charge)
        as_of = max(saved.as_of or now - _FIRST_LOOKS_BACK, now - ledgers.KEPT_FOR)
        self._meter = self._informers.engine.start_meter(as_of, now)
        while True:
            await asyncio.sleep(_READ_EVERY)
            await self._priority_gate.wait_until_clear()
            await self._update()

    async def finish(self) -> None:
        self._may_save_at = 0.0
        await self._update(saves_all=True)

    async def catch_up(self) -> float:
        """Count up to now, and return that time. It saves, so that what is shown stays."""
        if self._meter is None:
            raise GpuyardError(f"usage is not being counted: {self.problem or 'try again'}")
        await self._update(saves_all=True)
        return self._meter.as_of

    @property
    def counted_until(self) -> float | None:
        return self._meter.as_of if self._meter else None

    async def sums(self, since: float, until: float, without: Container[int]) -> list[Charge]:
        """Return each account's sum in a period, leaving out the days with these starts."""
        sums: list[Charge] = []
        async for charges in self._priority_gate.in_turns(await self.days(since, until, without)):
            sums = merged([*sums, *filter(None, (each.within(since, until) for each in charges))])
        return sums

    async def days(
        self, since: float, until: float, without: Container[int] = ()
    ) -> Iterator[list[Charge]]:
        """Return the charges of the days that a period touches, each unpacked as it is reached."""
        unstored = {start: list(day.charges) for start, day in self._days.items()}
        stored = await self.past_days.between(since, until, time.time())
        return (
            ledgers.unpack(stored[day], list[Charge]) if day in stored else unstored[day]
            for day in sorted(stored.keys() | unstored.keys())
            if day not in without
        )

    async def _load(self) -> Saved:
        # To begin without it would count its time again, or write over it.
        backoff = Backoff(longest=_SAVE_EVERY)
        while True:
            try:
                saved = await ledgers.read_ledger(self._api, ledgers.TODAY)
            except RequestFailed as error:
                self._note_failure(error)
                await backoff.wait()
            else:
                self.problem = None
                return saved

    async def _update(self, saves_all: bool = False) -> None:
        async with self._lock:
            self._informers.catch_up()
            if not ((meter := self._meter) and self._informers.has_synced and self._may_act()):
                return
            async for charges in self._priority_gate.in_turns(meter.read(time.time())):
                self._has_unsaved |= bool(charges)
                for charge in charges:
                    self._add(charge)
            # A pod that still runs will tell the next leader of itself, but one that stops may not.
            is_urgent = saves_all or meter.releases != self._releases_saved
            is_due = is_urgent or time.monotonic() >= self._saved_at + _SAVE_EVERY
            has_past_day = any(day + DAY <= meter.as_of for day in self._days)
            is_needed = (self._has_unsaved and is_due) or has_past_day
            if is_needed and time.monotonic() >= self._may_save_at:
                try:
                    await self._save(meter)
                except RequestFailed as error:
                    self._note_failure(error)
                    self._may_save_at = 0.0 if error.may_pass else time.monotonic() + _SAVE_EVERY

    async def _save(self, meter: Meter) -> None:
        today = int(meter.as_of // DAY) * DAY
        for day in sorted(start for start in self._days if start < today):
            if await self.past_days.add(day, self._days[day].charges):
                self.on_day_closed(day, self._days[day].charges)
            del self._days[day]
        charges = self._days[today].charges if today in self._days else []
        packed = await asyncio.to_thread(ledgers.pack_charges, charges, ledgers.LARGEST_PACK)
        saved = Saved(meter.as_of, packed, {}, self.history_as_of)
        await ledgers.write_ledger(self._api, ledgers.TODAY, saved)
        self._has_unsaved, self._releases_saved, self.problem = False, meter.releases, None
        self._saved_at = time.monotonic()
        self._may_save_at = self._saved_at + min(len(packed) / _BYTES_A_SECOND, _SAVE_EVERY)

    def _add(self, charge: Charge) -> None:
        self._days.setdefault(int(charge.start // DAY) * DAY, _Day()).add(charge)

    def _note_failure(self, error: RequestFailed) -> None:
        if not (self.problem or error.may_pass):
            log.warning("Usage cannot be kept in its GpuLedger: %s", error)
        self.problem = self.problem if error.may_pass else str(error)
