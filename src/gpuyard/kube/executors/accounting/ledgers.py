"""The GpuLedgers of usage: one for the present day, and one for each month of the year."""

import gzip
import logging
import math
import zlib
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import field

from gpuyard.kube.api.ledger import LEDGERS, ledger_manifest
from gpuyard.kube.api.objects import Fields, Object
from gpuyard.kube.client.rest import Api, ApiError
from gpuyard.limits import KIB, LARGEST_USAGE_A_DAY
from gpuyard.model.usage import DAY, HOUR, Account, Charge, merged

log = logging.getLogger(__name__)

T = TypeVar("T")

TODAY = "gpuyard-usage"
KEPT_FOR = 365 * DAY
LARGEST_PACK = 900 * KIB
"""As base64, it stays under the 1.5 MiB that etcd takes. So do 31 days of the largest size."""

# Even in gzip no charge is smaller, so more are not worth a try.
_LEAST_BYTES = 4
_DIGITS = 3, 3, 3, 3, 6


class _Memory(Fields, omit_defaults=True):
    """It is stored, so a field may be added but never changed."""

    as_of: float | None = None
    packed: bytes = b""
    days: dict[date, bytes] = {}
    history_as_of: float | None = None


class _LedgerObject(Object):
    memory: msgspec.Raw = field(default_factory=msgspec.Raw)


class Saved(NamedTuple):
    """What one GpuLedger holds. Lists are packed, and days go by their start."""

    as_of: float | None
    packed: bytes
    days: dict[int, bytes]
    history_as_of: float | None = None
    """The time up to which the end of every run had been stored, if there is a history."""


async def read_ledger(api: Api, name: str) -> Saved:
    """Return a GpuLedger's content, which is nothing if it is missing or garbled."""
    memory = _Memory()
    try:
        if stored := (await api.get(f"{LEDGERS}/{name}", _LedgerObject)).memory:
            memory = msgspec.json.decode(stored, type=_Memory)
    except ApiError as error:
        if not error.is_missing:
            raise
    except msgspec.DecodeError as error:
        log.warning("The GpuLedger %s is garbled, and is begun anew: %s", name, error)
    days = {(day - date(1970, 1, 1)).days * DAY: packed for day, packed in memory.days.items()}
    return Saved(memory.as_of, memory.packed, days, memory.history_as_of)


async def write_ledger(api: Api, name: str, saved: Saved) -> None:
    days = {datetime.fromtimestamp(day, UTC).date(): packed for day, packed in saved.days.items()}
    memory = _Memory(
        as_of=saved.as_of, packed=saved.packed, days=days, history_as_of=saved.history_as_of
    )
    try:
        replacement = [{"op": "add", "path": "/memory", "value": memory}]
        await api.patch(f"{LEDGERS}/{name}", replacement, "json")
    except ApiError as error:
        if not error.is_missing:
            raise
        await api.post(LEDGERS, ledger_manifest(name, memory))


def pack(items: Sequence[object]) -> bytes:
    return gzip.compress(msgspec.json.encode(items), compresslevel=6, mtime=0)


def unpack(packed: bytes, kind: type[list[T]]) -> list[T]:
    try:
        return msgspec.json.decode(gzip.decompress(packed), type=kind) if packed else []
    except (msgspec.DecodeError, OSError, EOFError, zlib.error) as error:
        log.warning("Part of a GpuLedger is garbled, and is left out: %s", error)
        return []


def pack_charges(charges: list[Charge], largest: int) -> bytes:
    """Return one day's charges in as much detail as fits in so many bytes. The sums stay."""
    fitting = (it for it in _ever_coarser(charges) if len(it) * _LEAST_BYTES <= largest)
    packs = (pack(_rounded(it)) for it in fitting)
    return next(each for each in packs if len(each) <= largest)


def _ever_coarser(charges: list[Charge]) -> Iterator[list[Charge]]:
    yield charges
    for period in HOUR, 6 * HOUR, DAY:
        yield (charges := merged(charges, period))
    for unnamed in {"user": ""}, {"user": "", "namespace": ""}, Account()._asdict():
        named = len(charges)
        while named:
            named = named * 3 // 4
            yield (fewer := _without_names(charges, named, unnamed))
        charges = fewer


def _without_names(charges: list[Charge], named: int, unnamed: dict[str, str]) -> list[Charge]:
    """Merge all but the largest accounts."""
    ranked = sorted(charges, key=lambda each: -each.gpu_seconds)
    rest = merged(ranked[named:], math.inf, lambda account: account._replace(**unnamed))
    return [*ranked[:named], *rest]


def _rounded(charges: list[Charge]) -> list[Charge]:
    """Fewer digits, and like names side by side, make for a smaller pack."""
    return [
        Charge(
            it.account,
            math.floor(it.start * 1000) / 1000,
            math.ceil(it.end * 1000) / 1000,
            *map(round, it.amounts, _DIGITS),
        )
        for it in sorted(charges, key=lambda each: each.account)
    ]


class PastDays:
    """The days of the last year. Each is written once, when it is over, and then never changed."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._months: dict[str, dict[int, bytes]] = {}

    async def between(self, since: float, until: float, now: float) -> dict[int, bytes]:
        """Return the packed charges of the days that a period touches, by their start."""
        first = int(max(since, now - KEPT_FOR) // DAY) * DAY
        days = range(first, math.ceil(min(until, now // DAY * DAY)), DAY)
        return {day: packed for day in days if (packed := (await self._month_of(day)).get(day))}

    async def add(self, day: int, charges: list[Charge]) -> bool:
        """Store a day. Return False if an earlier leader, which saw more of it, has done so."""
        if day in (stored := await self._month_of(day)):
            return False
        days = {start: packed for start, packed in stored.items() if abs(day - start) < 32 * DAY}
        days[day] = pack_charges(charges, LARGEST_USAGE_A_DAY)
        await write_ledger(self._api, _name_of(day), Saved(None, b"", days))
        self._months[_name_of(day)] = days
        return True

    async def _month_of(self, day: int) -> dict[int, bytes]:
        if (name := _name_of(day)) not in self._months:
            self._months.setdefault(name, (await read_ledger(self._api, name)).days)
        return self._months[name]


def _name_of(day: int) -> str:
    """The names come round each year, so that a role can list them all."""
    return f"{TODAY}-{datetime.fromtimestamp(day, UTC):%m}"
