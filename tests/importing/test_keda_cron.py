"""Importing KEDA's cron triggers."""

import pytest

from gpuyard.errors import InputError
from tests.support.imports import Imported, scaled_object


def cron(start="0 8 * * 1-5", end="0 18 * * 1-5", **metadata):
    usual = {"start": start, "end": end, "timezone": "Europe/Berlin", "desiredReplicas": "4"}
    return {"type": "cron", "metadata": usual | metadata}


def imported(*triggers, **spec):
    stated = {"scaleTargetRef": {"name": "chat"}, "maxReplicaCount": 8, "cooldownPeriod": 60}
    return Imported(scaled_object("x/s", triggers=list(triggers), **stated | spec))


def test_office_hours_come_over_whole_and_go_to_zero_with_no_query():
    found = imported(cron())
    spec = found.specs["s"]
    assert spec["schedules"] == [
        {"cron": "0 8 * * 1-5", "duration": "10h", "timeZone": "Europe/Berlin", "minReplicas": 4}
    ]
    assert (spec["minReplicas"], spec["zeroAfter"], spec.get("wakeQuery")) == (0, "1m", None)
    assert found.fields("left out") == found.fields("approximate") == []


@pytest.mark.parametrize(
    ("start", "end", "windows", "is_exact"),
    [
        ("30 22 * * *", "0 6 * * *", {"30 22 * * *": "450m"}, True),
        ("0 8 * * MON", "0 18 * * FRI", {"0 8 * * MON": "106h"}, True),
        ("30 * * * *", "45 * * * *", {"30 * * * *": "15m"}, True),
        ("0 0 1 11 *", "0 0 2 1 *", {"0 0 1 11 *": "1488h"}, True),
        ("0 8,14 * * 1", "0 12,17 * * 1", {"0 8 * * 1": "4h", "0 14 * * 1": "3h"}, True),
        # KEDA is active whenever an end comes next, and inactive whenever a start does.
        ("0 8 * * 1-5", "0 18 * * *", {"0 8 * * 1,2,3,4": "10h", "0 8 * * 5": "58h"}, True),
        ("0 8 * * *", "0 18 * * 1-5", {"0 8 * * 1,2,3,4,5": "10h"}, True),
        ("0 0 25 * *", "0 0 1 * *", {"0 0 25 * *": "168h"}, False),
    ],
)
def test_an_end_becomes_a_duration(start, end, windows, is_exact):
    found = imported(cron(start, end))
    assert {it["cron"]: it["duration"] for it in found.specs["s"]["schedules"]} == windows
    assert found.fields("approximate") == ([] if is_exact else ["spec.triggers[0].metadata.end"])


def test_other_triggers_still_decide_about_zero():
    query = {"type": "prometheus", "metadata": {"query": "a"}}
    assert imported(cron(), query).specs["s"]["wakeQuery"] == "(sum((a) > bool 0) or vector(0))"
    spec = imported(cron(desiredReplicas="9"), {"type": "kafka"}).specs["s"]
    assert (spec["minReplicas"], spec["schedules"][0]["minReplicas"]) == (1, 8)


@pytest.mark.parametrize(
    ("triggers", "spec", "kept"),
    [
        ([cron(timezone="Local")], {}, 0),
        ([cron("0 0 29 2 *", "0 0 28 2 *")], {}, 0),
        ([cron()], {"advanced": {"scalingModifiers": {"formula": "a * 2"}}}, 0),
        ([cron(f"{minute} 8 * * 1-5") for minute in range(33)], {}, 32),
    ],
)
def test_a_trigger_that_cannot_come_over_is_left_out_and_one_replica_stays(triggers, spec, kept):
    found = imported(*triggers, **spec)
    assert (len(found.specs["s"].get("schedules", [])), found.specs["s"]["minReplicas"]) == (
        kept,
        1,
    )
    assert f"spec.triggers[{kept}]" in found.fields("left out")


@pytest.mark.parametrize(
    ("metadata", "said"),
    [
        ({"start": "8am"}, "is not five fields"),
        ({"end": "0 8 * * mon-fri"}, "the same as the start"),
        ({"desiredReplicas": "0"}, "at least 1"),
        ({"timezone": ""}, "it is missing"),
    ],
)
def test_what_keda_would_refuse_is_an_error(metadata, said):
    with pytest.raises(InputError, match=said):
        imported(cron(**metadata))
