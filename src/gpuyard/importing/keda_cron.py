"""KEDA's cron triggers, which have a start and an end, as schedules, which have a duration."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import islice

from gpuyard.importing.resources import duration
from gpuyard.importing.scalers import Draft
from gpuyard.importing.sources import Field
from gpuyard.kube.api.cron import Cron, parse_cron
from gpuyard.kube.api.resources.schedules import a_time_zone
from gpuyard.limits import LONGEST_WINDOW_DAYS, MOST_SCHEDULES

_MINUTE = timedelta(minutes=1)
# Weekdays and leap years repeat after 28 years, so any such period shows every kind of window.
_LAST_READING, _PERIOD = datetime(2057, 1, 1), timedelta(days=28 * 366)
_MOST_STARTS = 11_000
_LONGEST_WINDOW = timedelta(days=LONGEST_WINDOW_DAYS)


def import_cron_trigger(trigger: Field, scaler: Draft) -> None:
    metadata = trigger["metadata"]
    start, end = _cron_in(metadata["start"]), _cron_in(metadata["end"])
    if start == end:
        raise metadata["end"].error("it is the same as the start")
    try:
        a_time_zone(zone := metadata["timezone"].text())
    except ValueError as error:
        trigger.leave_out(f"{error}.")
        return
    replicas = metadata["desiredReplicas"].count(least=1)
    if replicas > scaler.max_replicas:
        metadata["desiredReplicas"].approximate(f"maxReplicas is {scaler.max_replicas:,}.")
    if not (room := MOST_SCHEDULES - len(scaler.schedules)):
        trigger.leave_out(f"A scaler has at most {MOST_SCHEDULES} schedules.")
        return
    windows = dict(islice(_windows(start, end), _MOST_STARTS))
    longest, text = max(windows.values()), " ".join(metadata["start"].text().split())
    if not timedelta() < longest <= _LONGEST_WINDOW:
        trigger.leave_out(f"A schedule's window lasts from 1m to {LONGEST_WINDOW_DAYS}d.")
        return
    lengths = {text: longest}
    if len(set(windows.values())) > 1:
        apart = _by_time_of_week(windows) if start.is_weekly and end.is_weekly else {}
        if 0 < len(apart) <= room:
            lengths = apart
        else:
            metadata["end"].approximate("Its windows differ in length, and each gets the longest.")
    trigger["type"].text()
    trigger["metricType"].matches("AverageValue")
    scaler.schedules += [
        {
            "cron": cron,
            "duration": duration(length.total_seconds()),
            "timeZone": zone,
            "minReplicas": min(replicas, scaler.max_replicas),
        }
        for cron, length in lengths.items()
    ]


def _cron_in(field: Field) -> Cron:
    try:
        return parse_cron(field.text())
    except ValueError as error:
        raise field.error(str(error)) from None


def _windows(start: Cron, end: Cron) -> Iterator[tuple[datetime, timedelta]]:
    """Yield each start with the length of its window, the latest first.

    KEDA is active while the next end comes no later than the next start. So a window runs to the
    last end before the following start, and a start with no such end opens none.
    """
    period = timedelta(weeks=2) if start.is_weekly and end.is_weekly else _PERIOD
    following = start.latest(_LAST_READING)
    while following and following > _LAST_READING - period:
        opens, closes = start.latest(following - _MINUTE), end.latest(following)
        if opens and closes:
            yield opens, max(closes - opens, timedelta())
        following = opens


def _by_time_of_week(windows: dict[datetime, timedelta]) -> dict[str, timedelta]:
    """Return one expression for each time of day and length, with the weekdays that have those."""
    weekdays = defaultdict[tuple[int, int, timedelta], set[int]](set)
    for opens, length in windows.items():
        if length:
            weekdays[opens.hour, opens.minute, length].add(opens.isoweekday() % 7)
    return {
        f"{minute} {hour} * * {','.join(map(str, sorted(days)))}": length
        for (hour, minute, length), days in sorted(weekdays.items())
    }
