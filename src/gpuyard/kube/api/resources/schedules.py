"""The `schedules` of an InferenceScaler: windows on the clock of a time zone."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from typing import Annotated, NamedTuple, TypeVar
from zoneinfo import ZoneInfo, available_timezones

from msgspec import Meta

from gpuyard.kube.api.cron import Cron, parse_cron
from gpuyard.kube.api.objects import Fields
from gpuyard.kube.api.specs import Fault
from gpuyard.limits import LONGEST_WINDOW_DAYS, MOST_SCHEDULES
from gpuyard.model.services import Schedule
from gpuyard.model.units import parse_duration

T = TypeVar("T")

# Replay takes times that lie beyond the calendar.
_LAST_TIME = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class ScheduleSpec(Fields):
    """One entry of `schedules`."""

    cron: str
    duration: str
    min_replicas: Annotated[int, Meta(ge=1)]
    time_zone: str = "UTC"


class CronWindows(NamedTuple):
    """A window is open while the zone's clock reads from a match to that match plus the duration.

    So it ends at the same reading on a night when the clocks change.
    """

    cron: Cron
    duration: timedelta
    zone: tzinfo
    origin: float = 0.0
    """The Unix time of second 0 on the engine's clock."""

    def overlap(self, since: float, until: float) -> bool:
        first, last = (
            datetime.fromtimestamp(min(self.origin + each, _LAST_TIME), self.zone)
            for each in (since, until)
        )
        if first.utcoffset() != last.utcoffset():  # The clock jumps, so each side is read alone.
            if until - since <= 1:
                return self.overlap(since, since) or self.overlap(until, until)
            middle = (since + until) / 2
            return self.overlap(since, middle) or self.overlap(middle, until)
        start = self.cron.latest(last.replace(tzinfo=None))
        return start is not None and first.replace(tzinfo=None) - start < self.duration


def to_schedules(
    stated: Sequence[ScheduleSpec], max_replicas: int, faults: list[Fault], origin: float
) -> tuple[Schedule, ...]:
    """Return the model's schedules. One that cannot be used is added to `faults`."""
    if len(stated) > MOST_SCHEDULES:
        faults.append(
            (("schedules",), f"it has {len(stated):,}, and the limit is {MOST_SCHEDULES}")
        )
        return ()

    def parsed(parse: Callable[[str], T], text: str, index: int, field: str) -> T | None:
        try:
            return parse(text)
        except ValueError as error:
            faults.append((("schedules", index, field), str(error)))
            return None

    schedules = []
    for index, each in enumerate(stated):
        cron = parsed(parse_cron, each.cron, index, "cron")
        duration = parsed(_a_duration, each.duration, index, "duration")
        zone = parsed(a_time_zone, each.time_zone, index, "timeZone")
        if each.min_replicas > max_replicas:
            problem = f"it is above maxReplicas, which is {max_replicas}"
            faults.append((("schedules", index, "minReplicas"), problem))
        elif cron and duration and zone:
            windows = CronWindows(cron, duration, zone, origin)
            title = f"'{' '.join(each.cron.split())}' in {each.time_zone}"
            schedules.append(Schedule(title, each.min_replicas, windows))
    return tuple(schedules)


def a_time_zone(name: str) -> tzinfo:
    """Return the zone of an IANA name, or raise ValueError."""
    if name not in _zone_names():
        raise ValueError(f"{name[:80]!r} is not an IANA time zone such as Europe/Berlin")
    return ZoneInfo(name)


@cache
def _zone_names() -> set[str]:
    # `localtime` is whatever the machine is set to, which two replicas need not agree on.
    return available_timezones() - {"localtime"}


def _a_duration(text: str) -> timedelta:
    if not 60 <= (seconds := parse_duration(text)) <= LONGEST_WINDOW_DAYS * 86_400:
        raise ValueError(f"it must be from 1m to {LONGEST_WINDOW_DAYS}d")
    return timedelta(seconds=seconds)
