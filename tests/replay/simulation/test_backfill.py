"""The baseline that models Slurm's fair share with EASY backfill."""

from gpuyard.replay.model.trace import Scenario, machine
from gpuyard.replay.simulation.simulator import replay
from tests.replay.simulation.test_simulator import job, starts
from tests.support.yard import queue


def under_backfill(*jobs, nodes=1, queues=()):
    machines = [machine(f"n{number}", 4) for number in range(nodes)]
    return replay(Scenario(nodes=machines, jobs=list(jobs), queues=list(queues)), "backfill")


def test_only_work_that_ends_in_time_passes_the_first_in_line():
    history = under_backfill(
        job("first", 0, 1000, 3, time_limit=1000),
        job("large", 1, 10, 4),
        job("unstated", 2, 10, 1),
        job("too-long", 3, 10, 1, time_limit=5000),
        job("in-time", 4, 10, 1, time_limit=500),
    )
    expected = {"first": 0, "in-time": 4, "large": 1000, "unstated": 1010, "too-long": 1010}
    assert starts(history) == expected


def test_any_work_may_use_the_nodes_that_are_not_reserved():
    running = job("short", 0, 100, 3, expected=100), job("long", 0, 900, 3, expected=900)
    history = under_backfill(*running, job("large", 1, 10, 4), job("small", 2, 5000, 1), nodes=2)
    assert starts(history) == {"short": 0, "long": 0, "small": 2, "large": 100}


def test_queue_that_has_used_less_of_its_shares_goes_first_and_takes_the_reservation():
    history = under_backfill(
        job("a1", 0, 3600, 4, queue="a"),
        job("a2", 10, 100, 4, queue="a"),
        job("b1", 20, 100, 4, queue="b"),
    )
    assert starts(history) == {"a1": 0, "b1": 3600, "a2": 3700}


def test_guarantee_is_reclaimed_as_under_the_other_policies():
    jobs = job("borrower", 0, 9000, 4, queue="a"), job("owner", 100, 10, 2, queue="b")
    history = under_backfill(*jobs, queues=[queue("a"), queue("b", 2)])
    assert starts(history)["owner"] == 130
    assert [record.state for record in history.records] == ["finished"] * 2
