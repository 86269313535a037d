"""Cron expressions of five fields, read as a CronJob and KEDA read them."""

import re
from bisect import bisect_right
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from typing import NamedTuple

_TERM = re.compile(r"(?:[*?]|(\w+)(?:-(\w+))?)(?:/(\d+))?", re.ASCII)
_LONGEST = 256
_DAYS_BETWEEN_LEAP_DAYS = 8 * 366
_MONTHS = "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"
_WEEKDAYS = "sun", "mon", "tue", "wed", "thu", "fri", "sat"


class _Field(NamedTuple):
    title: str
    least: int
    most: int
    names: tuple[str, ...] = ()

    def values(self, text: str) -> frozenset[int]:
        return frozenset(value for term in text.split(",") for value in self._term(term))

    def _term(self, term: str) -> range:
        if not (found := _TERM.fullmatch(term)):
            raise ValueError(f"{term!r} is not a {self.title}, a range or a step")
        first, last, step = found.groups()
        low = self._number(first) if first else self.least
        high = self._number(last) if last else low if first and not step else self.most
        if low > high:
            raise ValueError(f"the range {term} runs backwards")
        if step and not int(step):
            raise ValueError(f"the step of {term} is zero")
        return range(low, high + 1, int(step or 1))

    def _number(self, text: str) -> int:
        if text.lower() in self.names:
            return self.least + self.names.index(text.lower())
        if not (text.isdecimal() and self.least <= int(text) <= self.most):
            hint = ", where 0 is Sunday" if self.names is _WEEKDAYS else ""
            span = f"from {self.least} to {self.most}{hint}"
            raise ValueError(f"{text!r} is not a {self.title} {span}")
        return int(text)


_FIELDS = (
    _Field("minute", 0, 59),
    _Field("clock hour", 0, 23),
    _Field("day of the month", 1, 31),
    _Field("month", 1, 12, _MONTHS),
    _Field("day of the week", 0, 6, _WEEKDAYS),
)


class _Dates(NamedTuple):
    days: frozenset[int]
    months: frozenset[int]
    weekdays: frozenset[int]
    needs_both: bool
    """If neither the day of the month nor that of the week is a star, either one is enough."""

    def has(self, day: date) -> bool:
        matches = day.day in self.days, day.isoweekday() % 7 in self.weekdays
        return day.month in self.months and (all(matches) if self.needs_both else any(matches))


class Cron(NamedTuple):
    """The readings of a clock that an expression matches. It knows no time zone."""

    minutes: tuple[int, ...]
    """The minutes since midnight, in order."""
    dates: _Dates

    @property
    def is_weekly(self) -> bool:
        """Return whether every week is alike."""
        return len(self.dates.days) == 31 and len(self.dates.months) == 12

    def latest(self, reading: datetime) -> datetime | None:
        """Return the last match that is not after a naive time, or None if eight years had none."""
        today = reading.date()
        passed = bisect_right(self.minutes, 60 * reading.hour + reading.minute)
        if not (day := _latest_day(self.dates, today if passed else today - timedelta(days=1))):
            return None
        minute = self.minutes[passed - 1 if day == today else -1]
        return datetime.combine(day, time(*divmod(minute, 60)))


@lru_cache(maxsize=4096)
def parse_cron(text: str) -> Cron:
    """Parse an expression, or raise ValueError with what is wrong with it."""
    if len(text) > _LONGEST:
        raise ValueError(f"it is longer than {_LONGEST} characters")
    if len(parts := text.split()) != len(_FIELDS):
        raise ValueError(f"{text!r} is not five fields, as in '0 8 * * 1-5'")
    minutes, hours, days, months, weekdays = map(_Field.values, _FIELDS, parts)
    terms = f"{parts[2]},{parts[4]}".split(",")
    dates = _Dates(days, months, weekdays, not {"*", "?", "*/1", "?/1"}.isdisjoint(terms))
    if not _latest_day(dates, date(2028, 12, 31)):
        raise ValueError(f"{text!r} names a date that no year has")
    return Cron(tuple(sorted(60 * hour + minute for hour in hours for minute in minutes)), dates)


@lru_cache(maxsize=16_384)
def _latest_day(dates: _Dates, day: date) -> date | None:
    earlier = range(day.toordinal(), day.toordinal() - _DAYS_BETWEEN_LEAP_DAYS, -1)
    return next(filter(dates.has, map(date.fromordinal, earlier)), None)
