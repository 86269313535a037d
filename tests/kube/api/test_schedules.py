"""A scaler's schedules on the clock of a time zone."""

from datetime import datetime

import pytest

from gpuyard.kube.api.cron import parse_cron
from gpuyard.kube.api.resources.schedules import ScheduleSpec, to_schedules
from gpuyard.kube.api.specs import in_words


def at(text):
    return datetime.fromisoformat(text).timestamp()


def open_spans(cron, duration, zone, since, hours):
    """Return the hours after `since` at which the schedule opens and closes."""
    (schedule,) = to_schedules([ScheduleSpec(cron, duration, 1, zone)], 1, [], at(since))
    is_open = [False, *(schedule.windows.overlap(900 * n, 900 * n) for n in range(4 * hours))]
    return [n / 4 for n in range(4 * hours) if is_open[n] != is_open[n + 1]]


@pytest.mark.parametrize(
    ("cron", "duration", "zone", "since", "edges"),
    [
        # Berlin's clocks go forward at 01:00Z on 28 March 2027, and back on 31 October.
        ("0 8 * * *", "10h", "Europe/Berlin", "2027-03-27T00:00Z", [7, 17, 30, 40]),
        ("0 8 * * *", "10h", "Europe/Berlin", "2027-10-30T00:00Z", [6, 16, 31, 41]),
        ("0 22 * * sat", "10h", "Europe/Berlin", "2027-03-27T00:00Z", [21, 30]),
        ("0 22 * * sat", "10h", "Europe/Berlin", "2027-10-30T00:00Z", [20, 31]),
        ("30 2 * * 0", "2h", "Europe/Berlin", "2027-03-27T00:00Z", [25, 26.5]),
        ("30 2 * * 0", "15m", "Europe/Berlin", "2027-10-30T00:00Z", [24.5, 24.75, 25.5, 25.75]),
        ("0 0 * * *", "24h", "Europe/Berlin", "2027-10-30T00:00Z", [0]),
        ("0 8 * * 1-5", "1h", "Asia/Kathmandu", "2027-03-07T00:00Z", [26.25, 27.25]),
        ("0 0 1 11 *", "61d", "UTC", "2027-12-31T00:00Z", [0, 24]),
        ("0 0 29 feb *", "1d", "UTC", "2028-02-28T12:00Z", [12, 36]),
    ],
)
def test_windows_follow_the_zones_clock(cron, duration, zone, since, edges):
    assert open_spans(cron, duration, zone, since, 48) == edges


def test_looking_ahead_across_a_change_of_the_clocks_counts_real_seconds():
    def is_due(cron, now):
        (it,) = to_schedules([ScheduleSpec(cron, "5m", 1, "Europe/Berlin")], 1, [], 0)
        return it.windows.overlap(at(now), at(now) + 600)

    assert is_due("0 3 * * *", "2027-03-28T00:51Z") and not is_due("0 3 * * *", "2027-03-28T00:49Z")
    assert is_due("0 3 * * *", "2027-10-31T01:51Z") and not is_due("0 3 * * *", "2027-10-31T00:55Z")
    assert is_due("0 2 * * *", "2027-10-31T00:55Z")


@pytest.mark.parametrize(
    ("cron", "latest"),
    [
        ("*/20 9-17/4 * * *", "2027-03-10T09:40"),
        ("5/30 12 ? MAR Wed", "2027-03-10T12:05"),
        ("0 0 1 * 1", "2027-03-08T00:00"),
        ("0 0 9 * 1", "2027-03-09T00:00"),
        ("0 0 */2 * 1", "2027-03-09T00:00"),
        ("0 13,14 * * 1/2", "2027-03-08T14:00"),
        ("59 23 31 * *", "2027-01-31T23:59"),
    ],
)
def test_expressions_are_read_as_a_cron_jobs(cron, latest):
    assert parse_cron(cron).latest(datetime(2027, 3, 10, 12, 30)) == datetime.fromisoformat(latest)


@pytest.mark.parametrize(
    ("field", "given", "said"),
    [
        ("cron", "@daily", "is not five fields"),
        ("cron", "0 0 8 * * 1-5", "is not five fields"),
        ("cron", "0 24 * * *", "'24' is not a clock hour from 0 to 23"),
        ("cron", "0 8 * * 7", "where 0 is Sunday"),
        ("cron", "0 22-6 * * *", "runs backwards"),
        ("cron", "*/0 * * * *", "is zero"),
        ("cron", "0 8 * * 1,", "'' is not a day of the week"),
        ("cron", "0 8 30 2 *", "no year has"),
        ("cron", "0," * 10**6, "longer than 256"),
        ("duration", "10", "is not a duration"),
        ("duration", "0", "from 1m to 366d"),
        ("duration", "9" * 40 + "w", "from 1m to 366d"),
        ("time_zone", "Berlin", "IANA time zone"),
        ("time_zone", "Europe", "IANA time zone"),
        ("time_zone", "localtime", "IANA time zone"),
        ("min_replicas", 9, "minReplicas: it is above maxReplicas, which is 8"),
    ],
    ids=lambda it: str(it)[:20],
)
def test_a_bad_schedule_is_named_and_the_others_are_kept(field, given, said):
    good, faults = {"cron": "0 8 * * *", "duration": "1h", "min_replicas": 2}, []
    stated = [ScheduleSpec(**good), ScheduleSpec(**good | {field: given})]
    assert len(to_schedules(stated, 8, faults, 0)) == 1
    assert in_words(faults).startswith("schedules.1.") and said in in_words(faults)


def test_too_many_schedules_are_refused():
    faults = []
    assert to_schedules([ScheduleSpec("0 8 * * *", "1h", 2)] * 33, 8, faults, 0) == ()
    assert in_words(faults) == "schedules: it has 33, and the limit is 32."
