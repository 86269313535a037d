"""Passing runs and past days' usage to the database, which may be slow or down."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NoReturn, TypeVar

from gpuyard.engine import Engine, RunLog
from gpuyard.history.settings import HistorySettings, HistoryUnavailable
from gpuyard.kube.client.rest import Api, Backoff, NotLeading, RequestFailed
from gpuyard.kube.executors.accounting import ledgers
from gpuyard.kube.executors.accounting.bookkeeper import Bookkeeper
from gpuyard.kube.executors.accounting.ledgers import Saved
from gpuyard.limits import MOST_RUNS_IN_LEDGER, MOST_UNWRITTEN_RUNS
from gpuyard.model.pod_runs import NodeRun, PodRun
from gpuyard.model.usage import DAY, HOUR, Charge

if TYPE_CHECKING:
    from gpuyard.history.database import Database

log = logging.getLogger(__name__)

T = TypeVar("T")

UNWRITTEN = "gpuyard-history"

_PAUSE, _SPILL_EVERY, _LONGEST_PAUSE = 1.0, 2.0, 30.0
_AT_ONCE = 1000
_MOST_READS = 4
_TIME_TO_FLUSH, _TIME_TO_READ = 3.0, 12.0
_DAYS_IN_MEMORY = 7


class HistoryWriter:
    """Holds what the database has yet to take. Only threads that nothing waits for call that."""

    def __init__(
        self, api: Api, engine: Engine, bookkeeper: Bookkeeper, settings: HistorySettings
    ) -> None:
        from gpuyard.history.database import Database  # It takes a third of a second.

        self._api, self._engine, self._bookkeeper = api, engine, bookkeeper
        self._database, self._retention = Database(settings.url), settings.retention
        self._run_log: RunLog | None = None
        self._pods: dict[str, PodRun] = {}
        self._nodes: dict[str, NodeRun] = {}
        self._days: dict[int, list[Charge]] = {}
        """The latest days in full detail. For earlier ones, the ledger's will do."""
        bookkeeper.on_day_closed, bookkeeper.has_history = self._keep_day, True
        self._spilled: list[PodRun] | None = None
        """What the GpuLedger holds of the unwritten runs, once that has been read."""
        self._writing, self._reads = asyncio.Lock(), threading.Semaphore(_MOST_READS)
        self._has_migrated = self._has_closed_missing = False
        self._tidy_at = 0.0
        self.lost = 0
        """How many runs were dropped because too many were unwritten."""

    @property
    def unwritten(self) -> int:
        return len(self._pods)

    def begin(self) -> None:
        """Call it once the cluster's pods are known, and before the first plan."""
        self._run_log = self._engine.start_run_log(time.time())

    async def write_forever(self) -> NoReturn:
        backoff, problem = Backoff(_PAUSE), None
        while True:
            try:
                await self._flush()
                await self._tidy()
            except (HistoryUnavailable, RequestFailed) as error:
                if problem != (problem := str(error)):
                    log.warning("The history waits, and scheduling goes on: %s", error)
                await backoff.wait()
                continue
            if problem:
                log.info("The history is written again")
            backoff.reset()
            problem = None
            await asyncio.sleep(_PAUSE)

    async def spill_forever(self) -> NoReturn:
        """Keep in a GpuLedger the runs that the database is not taking, for the next leader."""
        earlier, earlier_at = set[str](), 0.0
        while True:
            with suppress(RequestFailed):
                self._collect()
                await self._spill(lambda run: run.uid in earlier)  # noqa: B023
                self._note_stored(earlier_at)
            self._collect()
            earlier = {uid for uid, run in self._pods.items() if run.ending}
            earlier_at = time.time()
            # A long list is a large write.
            await asyncio.sleep(min(_SPILL_EVERY + len(earlier) / 100, _LONGEST_PAUSE))

    async def finish(self) -> None:
        with suppress(HistoryUnavailable, TimeoutError):
            async with asyncio.timeout(_TIME_TO_FLUSH):
                await self._flush()
        with suppress(RequestFailed):
            await self._spill(lambda run: run.ending is not None)

    async def read(self, query: "Callable[[Database], T]") -> T:
        """Return a query's result, with all that has happened so far written first."""

        def counted() -> T:
            if not self._reads.acquire(blocking=False):
                raise HistoryUnavailable("the history's database is still busy with other queries")
            try:
                return query(self._database)
            finally:
                self._reads.release()

        try:
            await asyncio.wait_for(self._flush(), _TIME_TO_FLUSH)
            return await asyncio.wait_for(_in_thread(counted), _TIME_TO_READ)
        except TimeoutError:
            raise HistoryUnavailable("the history's database has not answered in time") from None

    def _collect(self) -> None:
        if self._run_log is None:
            return
        self._pods |= {run.uid: run for run in self._run_log.take_pods()}
        self._nodes |= {run.name: run for run in self._run_log.take_nodes(time.time())}
        # The pods that still exist are bounded by the cluster, and must keep their place.
        if len(self._pods) > MOST_UNWRITTEN_RUNS:
            excess = [uid for uid, run in self._pods.items() if run.ending][:-MOST_UNWRITTEN_RUNS]
            if excess and not self.lost:
                log.warning("The history has waited for too long, and drops its oldest runs")
            self.lost += len(excess)
            for uid in excess:
                del self._pods[uid]

    async def _flush(self) -> None:
        async with self._writing:
            self._collect()
            collected_at = time.time()
            if not self._has_migrated:
                await _in_thread(self._database.migrate)
                self._has_migrated = True
            await _drain(self._pods, partial(self._as_leader, self._database.put_pods))
            await _drain(self._nodes, partial(self._as_leader, self._database.put_nodes))
            self._note_stored(collected_at)

    def _as_leader(self, write: Callable[..., None], *arguments: object) -> None:
        """Write to the database, unless another process may have stored something newer."""
        try:
            self._api.check_may_write()
        except NotLeading as error:
            raise HistoryUnavailable(str(error)) from None
        write(*arguments)

    def _note_stored(self, until: float) -> None:
        """A later leader takes this for the end of each run that it finds open and gone."""
        if self._has_closed_missing:
            self._bookkeeper.history_as_of = max(self._bookkeeper.history_as_of or 0.0, until)

    async def _tidy(self) -> None:
        database, now = self._database, time.time()
        has_read_ledger = self._bookkeeper.counted_until is not None or self._bookkeeper.problem
        if self._run_log and has_read_ledger and not self._has_closed_missing:
            async with self._writing:
                uids, nodes = set(self._engine.status.pods), set(self._engine.status.nodes)
                last_seen = self._bookkeeper.history_as_of or 0.0
                closing = database.close_missing, uids, nodes, last_seen
                await _in_thread(partial(self._as_leader, *closing))
            self._has_closed_missing = True
        if now < self._tidy_at and not self._days:
            return
        oldest, stored = max(now - self._retention, 0), await _in_thread(database.usage_days)
        for day, packed in (await self._bookkeeper.past_days.between(oldest, now, now)).items():
            if day not in stored:
                charges = self._days.get(day) or ledgers.unpack(packed, list[Charge])
                await _in_thread(partial(database.put_usage, day, charges))
            self._days.pop(day, None)
        self._days = {day: kept for day, kept in self._days.items() if day + DAY > oldest}
        has_more = await _in_thread(lambda: database.prune(oldest))
        self._tidy_at = now if has_more else now + HOUR

    def _keep_day(self, day: int, charges: list[Charge]) -> None:
        self._days = dict(sorted((self._days | {day: charges}).items())[-_DAYS_IN_MEMORY:])

    async def _spill(self, is_stuck: Callable[[PodRun], bool]) -> None:
        if self._spilled is None:
            saved = await ledgers.read_ledger(self._api, UNWRITTEN)
            self._spilled = ledgers.unpack(saved.packed, list[PodRun])
            self._pods |= {run.uid: run for run in self._spilled}  # They know why they ended.
        inherited = {run.uid for run in self._spilled}
        stuck = [it for it in self._pods.values() if it.uid in inherited or is_stuck(it)]
        if (stuck := stuck[-MOST_RUNS_IN_LEDGER:]) != self._spilled:
            packed = await asyncio.to_thread(_pack_latest, stuck)
            await ledgers.write_ledger(self._api, UNWRITTEN, Saved(None, packed, {}))
            self._spilled = stuck


def _pack_latest(runs: list[PodRun]) -> bytes:
    while len(packed := ledgers.pack(runs)) > ledgers.LARGEST_PACK:
        runs = runs[len(runs) // 4 + 1 :]
    return packed


async def _drain(unwritten: dict[str, T], put: Callable[[list[T]], None]) -> None:
    """Write what there is now in batches. One that changes meanwhile stays, to be written again."""
    keys = iter(list(unwritten))
    while some := list(islice(keys, _AT_ONCE)):
        batch = {key: unwritten[key] for key in some if key in unwritten}
        await _in_thread(partial(put, list(batch.values())))
        for key, written in batch.items():
            if unwritten.get(key) is written:
                del unwritten[key]


async def _in_thread(call: Callable[[], T]) -> T:
    """Unlike with `asyncio.to_thread`, a call that hangs cannot keep the process from exiting."""
    future = Future[T]()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except HistoryUnavailable as error:
                future.set_exception(error)
            except Exception as error:  # No fault of a driver may stop the scheduler.
                future.set_exception(HistoryUnavailable(f"the history has failed: {error!r}"))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
