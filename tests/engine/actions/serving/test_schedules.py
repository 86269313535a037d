"""Schedules in the plan, and a service that has no replica to serve."""

from typing import NamedTuple

import pytest

from gpuyard.model.services import Schedule
from tests.support.serving import Deployed
from tests.support.yard import Yard, nodes, pods


class Once(NamedTuple):
    opens: float
    closes: float

    def overlap(self, since, until):
        return self.opens <= until and since < self.closes


def window(yard, opens, closes, replicas):
    return Schedule("'0 8 * * *' in UTC", replicas, Once(yard.now + opens, yard.now + closes))


@pytest.mark.parametrize("start", [15, 300])
def test_replicas_are_ready_when_the_window_opens_and_go_after_it(start):
    yard = Yard(nodes(1))
    chat = Deployed(yard, load=10, start=start, schedules=(window(yard, 600, 1200, 4),))
    assert chat.run(550 - start).replicas == 1
    assert len(chat.run(50 + start).ready) == 4
    assert chat.changes[0].why.endswith("The schedule '0 8 * * *' in UTC sets minReplicas to 4.")
    assert chat.run(595).sizes == [4] and chat.run(600).replicas == 1


def test_the_highest_open_window_holds_and_load_adds_to_it():
    yard = Yard(nodes(2))
    schedules = window(yard, -60, 900, 2), window(yard, -60, 200, 3), window(yard, 9000, 9999, 9)
    chat = Deployed(yard, load=10, schedules=schedules)
    assert chat.run(190).sizes == [3] and chat.run(200).replicas == 2
    chat.load = 500
    assert chat.run(120).replicas > 5


@pytest.mark.parametrize("can_wake", [True, False])
def test_a_window_wakes_a_service_at_zero_and_keeps_it_up_without_traffic(can_wake):
    yard = Yard(nodes(1))
    stated = {"min_replicas": 0, "can_wake": can_wake, "zero_after": 60}
    chat = Deployed(yard, schedules=(window(yard, 600, 1200, 3),), **stated)
    chat.wake = 0 if can_wake else None
    assert chat.run(400).replicas == 0 and chat.status.unable is None
    assert len(chat.run(200).ready) == 3
    assert chat.run(595).sizes == [0, 3] and chat.run(120).replicas == 0


def test_a_service_with_no_replica_placed_is_not_ready():
    yard = Yard(nodes(1))
    training = yard.started(pods(8, preemptible=False))
    chat = Deployed(yard, replicas=2, min_replicas=2).run(10)
    assert chat.status.unable.reason == "NotServing"
    assert chat.status.unable.message.endswith("none is ready. RoomAvailable says why: NoRoom.")

    yard.delete(training)
    assert chat.run(30).status.unable.reason == "NotServing"
    assert chat.run(60).status.unable is None
