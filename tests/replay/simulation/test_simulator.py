"""The replay of jobs in virtual time, under each policy."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from gpuyard.errors import InputError
from gpuyard.model.queues import Queue
from gpuyard.replay.model.trace import Failure, Job, Scenario, machine, requirements_of
from gpuyard.replay.results import timelines
from gpuyard.replay.simulation.devices import Devices, Overcommitted
from gpuyard.replay.simulation.simulator import replay
from tests.support.runs import AT_ONCE
from tests.support.seeds import for_seeds
from tests.support.yard import pod


def job(name, submit, duration, gpus, **fields):
    requirements = requirements_of(round(gpus * 1000))
    return Job(name=name, submit=submit, duration=duration, requirements=requirements, **fields)


def on_one_node(*jobs, policy="gpuyard", **options):
    return replay(Scenario(nodes=[machine("n", 4)], jobs=list(jobs)), policy, **options)


def starts(history):
    return {record.job.name: record.runs[0].start for record in history.records if record.runs}


BLOCKED_HEAD = job("first", 0, 100, 3), job("large", 1, 10, 4), job("small", 2, 10, 1)


def test_small_job_passes_one_that_does_not_fit_but_not_under_fifo():
    assert starts(on_one_node(*BLOCKED_HEAD)) == {"first": 0, "large": 100, "small": 2}
    in_line = on_one_node(*BLOCKED_HEAD, policy="fifo")
    assert starts(in_line) == {"first": 0, "large": 100, "small": 110}


@pytest.mark.parametrize("policy", ["gpuyard", "backfill", "fifo"])
def test_job_that_can_never_fit_stops_nobody_and_says_why(policy):
    history = on_one_node(job("huge", 0, 1, 4, pods=2), job("small", 1, 1, 1), policy=policy)
    assert starts(history) == {"small": 1}
    assert (
        "needs 2 pods placed together, and there is capacity for 1"
        in history.records[0].why_waiting
    )


def test_leaving_jobs_waiting_gives_no_less_delay_than_running_them_last():
    jobs = [job("small", 0, 100, 4), job("a", 1, 50, 4, pods=2), job("b", 2, 50, 4, pods=2)]
    ran = replay(Scenario(nodes=[machine("n", 8)], jobs=jobs), "fifo")
    for history in ran, on_one_node(*jobs), on_one_node(*jobs, drop_unplaced=True):
        assert [record.delay for record in history.records] == [0, 99, 148]


def test_job_that_does_not_fit_on_arrival_can_be_dropped():
    history = on_one_node(*BLOCKED_HEAD, drop_unplaced=True)
    assert [record.state for record in history.records] == ["finished", "dropped", "finished"]


def test_capacity_freed_at_an_instant_serves_a_job_that_arrives_then():
    jobs = job("a", 0, 10, 4), job("b", 10, 0, 4), job("c", 11, 5, 4)
    assert starts(on_one_node(*jobs, drop_unplaced=True)) == {"a": 0, "b": 10, "c": 11}


def test_jobs_submitted_together_go_in_the_order_of_the_file():
    assert starts(on_one_node(job("z", 0, 5, 4), job("a", 0, 5, 4))) == {"z": 0, "a": 5}


def test_timelines_are_means_over_each_interval():
    records, edges = on_one_node(*BLOCKED_HEAD).records, np.array([0.0, 100.0, 120.0])
    assert timelines.means([timelines.gpus_held(records)], edges).tolist() == [3.1, 2.0]
    assert timelines.means([timelines.jobs_waiting(records)], edges).tolist() == [0.99, 0.0]


def test_simulated_kubelet_refuses_what_does_not_fit():
    devices = Devices([machine("n", 4)])
    assert devices.allocate(pod(gpus=3, on="n")) == (0, 1, 2)
    with pytest.raises(Overcommitted):
        devices.allocate(pod(gpus=2, on="n"))


@for_seeds(30)
def test_every_job_ends_and_the_future_has_no_say_in_the_past(seed):
    rng = random.Random(seed)
    sizes = [0, 0.3, 0.5, 1, 2, 4]
    jobs = [
        job(
            str(n),
            rng.randrange(200),
            rng.randrange(60),
            rng.choice(sizes),
            pods=rng.randint(1, 2),
        )
        for n in range(40)
    ]
    nodes = [machine(name, 4) for name in "abc"]
    whole = replay(Scenario(nodes=nodes, jobs=jobs), "gpuyard")
    assert {record.state for record in whole.records} == {"finished"}

    ended = {record.job.name for record in whole.records if record.runs[-1].end <= 100}
    unended = [each if each.name in ended else replace(each, duration=None) for each in jobs]
    cut = replay(Scenario(nodes=nodes, jobs=[j for j in unended if j.submit <= 100]), "gpuyard")

    def past(history):
        runs = [(record.job.name, run) for record in history.records for run in record.runs]
        return [(name, run.start, run.assignments) for name, run in runs if run.start <= 100]

    assert past(cut) == past(whole)


def team(name, gpus, **fields):
    return Queue(name=name, guarantee={"gpu": gpus * 1000}, **fields)


def shared(*jobs, policy="gpuyard", queues=None, **fields):
    queues = queues or [team("a", 2), team("b", 2)]
    return replay(
        Scenario(nodes=[machine("n", 4)], jobs=list(jobs), queues=queues, **fields), policy
    )


RECLAIMED = job("long", 0, 5000, 4, queue="a"), job("owner", 2000, 100, 2, queue="b")


@pytest.mark.parametrize(("interval", "end", "lost"), [(1800, 5360, 260), (None, 7160, 2060)])
def test_evicted_job_resumes_from_its_checkpoint_after_the_restart_cost(interval, end, lost):
    record = shared(*RECLAIMED, checkpoint_interval=interval, **AT_ONCE).records[0]
    runs = [(run.start, run.end, run.outcome) for run in record.runs]
    assert runs == [(0, 2000, "evicted"), (2100, end, "finished")]
    assert (record.lost, record.delay) == (lost, lost + 100)


def runs_of(record):
    return [(run.start, run.end, run.outcome) for run in record.runs]


def test_plain_job_keeps_its_gpus_through_its_grace_period_and_then_begins_again():
    long, owner = shared(*RECLAIMED).records
    assert runs_of(owner) == [(2030, 2130, "finished")]
    assert runs_of(long) == [(0, 2030, "evicted"), (2130, 7190, "finished")]
    assert long.lost == 2030 + 60


@pytest.mark.parametrize(
    ("stated", "gone_at"),
    [({"grace_period": 100}, 2100), ({"grace_period": 900}, 2600), ({"stop_time": 2}, 2002)],
)
def test_victim_stops_in_its_own_time_and_within_its_queues_most(stated, gone_at):
    long, owner = shared(replace(RECLAIMED[0], **stated), RECLAIMED[1]).records
    assert long.runs[0].end == owner.runs[0].start == gone_at


def test_grace_period_of_a_cancelled_job_is_cut_short_for_another_queue():
    slow = replace(RECLAIMED[0], grace_period=3000, cancelled=1900)
    long, owner = shared(slow, RECLAIMED[1]).records
    assert (runs_of(long), owner.runs[0].start) == ([(0, 2500, "cancelled")], 2500)


@pytest.mark.parametrize("cancelled", [2010, 2100])
def test_victim_that_is_cancelled_before_it_has_new_pods_gets_none(cancelled):
    jobs = replace(RECLAIMED[0], cancelled=cancelled), RECLAIMED[1]
    long = shared(*jobs, recreate_time=500).records[0]
    assert (long.state, runs_of(long)) == ("dropped", [(0, 2030, "evicted")])


def test_owner_takes_time_to_make_pods_anew_and_backs_off_after_failures():
    assert shared(*RECLAIMED, recreate_time=500).records[0].runs[1].start == 2530
    failures = [Failure("n", 0, 100, 101), Failure("n", 0, 200, 201)]
    record = shared(job("unlucky", 0, 500, 2, queue="a"), policy="fifo", failures=failures).records[
        0
    ]
    assert [run.start for run in record.runs] == [0, 110, 220]


def test_queues_pod_defaults_protect_its_jobs_unless_they_say_otherwise():
    queues = [team("a", 2, pod_defaults={"preemptible": "false"}), team("b", 0, max_priority=1)]
    urgent = job("urgent", 10, 10, 4, queue="b", priority=1)
    usual = job("usual", 0, 100, 3, queue="a")
    assert starts(shared(usual, urgent, queues=queues))["urgent"] == 100
    opted_in = replace(usual, preemptible=True)
    assert starts(shared(opted_in, urgent, queues=queues, **AT_ONCE))["urgent"] == 10


def test_static_pools_lend_nothing_and_run_an_oversized_job_alone():
    jobs = [job(name, 0, 10, gpus, queue="a") for name, gpus in (("x", 2), ("y", 1), ("huge", 3))]
    assert starts(shared(*jobs, job("z", 1, 1, 1, queue="b"), policy="static")) == {
        "x": 0,
        "z": 1,
        "y": 10,
        "huge": 20,
    }


def test_replay_ends_though_jobs_that_never_end_would_take_turns_for_ever():
    jobs = [job(str(number), 0, None, 1, queue="a") for number in range(6)]
    history = shared(*jobs, job("stuck", 0, 1, 5, queue="a"))
    assert history.records[-1].state == "waiting"


@pytest.mark.parametrize("policy", ["gpuyard", "stack", "backfill", "fifo"])
def test_time_limit_ends_a_job_but_not_one_that_finishes_just_then(policy):
    jobs = job("over", 0, 500, 4, time_limit=100.0), job("just", 0, 50, 4, time_limit=50.0)
    over, just = on_one_node(*jobs, policy=policy).records
    assert [(run.end, run.outcome) for run in over.runs] == [(130, "timeout")]
    assert (over.state, just.state, just.runs[0].start) == ("dropped", "finished", 130)


@pytest.mark.parametrize(("limit", "start"), [(None, 3e9), (1e9, 1e9 + 30)])
def test_century_of_waiting_takes_few_plans_and_passes_over_no_time_limit(limit, start):
    plans = []
    jobs = job("long", 0, 3e9, 4, time_limit=limit, preemptible=False), job("next", 1, 1, 4)
    history = on_one_node(*jobs, on_decided=lambda _, now: plans.append(now))
    assert starts(history)["next"] == start and len(plans) < 3000


def test_too_many_pods_at_once_are_refused():
    with pytest.raises(InputError, match="at 5 s more than 300,000 pods would wait or run"):
        on_one_node(*(job(name, 5, 1, 1, pods=100_000) for name in "abcd"))


def test_users_take_turns():
    backlog = (job(f"sweep-{it}", 0, 100, 4, user="ann") for it in range(3))
    assert on_one_node(*backlog, job("new", 1, 100, 4, user="bob")).records[3].runs[0].start == 100
