"""A guarantee comes back whatever a borrower has written, or its status names what holds it up."""

import pytest
from msgspec.structs import replace

from gpuyard.engine.util.tuning import (
    LONGEST_BACKLOG,
    MAX_GRACE_PERIOD,
    OVERDUE_AFTER,
    STARVATION_WAIT,
)
from gpuyard.model.actions import Alert
from gpuyard.model.constraints import Constraints, Peers, PodTerm
from gpuyard.model.disruption import Pdb
from gpuyard.model.health import HEALTH
from gpuyard.model.nodes import Effect, Taint
from gpuyard.model.pause import Pause
from gpuyard.model.pods import Phase, PodRequirements
from gpuyard.model.reasons import EvictionRefused
from gpuyard.model.selectors import HOSTNAME, AnyOf, Selector
from gpuyard.model.updates import (
    SetPaused,
    SetPdb,
    SetQueues,
)
from tests.support.yard import Yard, as_gang, gang, node, nodes, pod, pods, queue

HOUR, MONTH = 3600, 30 * 86_400
WEB = {"app": "web"}
REPELS_ALL = Constraints(
    anti_affinity=(PodTerm(Peers(Selector(), frozenset(), Selector()), "zone"),)
)


def lending(machines=1, **borrower):
    return Yard(nodes(machines), queues=[queue("owner", 8), queue("borrower", **borrower)])


def blockers(yard, name="owner"):
    return {each.reason: each.message for each in yard.queue_status(name).blockers}


@pytest.mark.parametrize(
    "fault",
    [
        {"cordoned": True},
        {"is_ready": False, "taints": (Taint("node.kubernetes.io/not-ready"),)},
        {"taints": (Taint("node.kubernetes.io/unreachable", effect=Effect.NO_EXECUTE),)},
        {"labels": {HEALTH: "bad"}},
    ],
)
def test_guarantees_shrink_to_the_nodes_that_are_in_service(fault):
    queues = [queue(name, gpus) for name, gpus in zip("abcd", [24, 16, 16, 8], strict=True)]
    yard = Yard(nodes(4), nodes(4, "out", **fault), queues=queues).settle()
    yard.started(pods(24, queue="a") + pods(8, queue="b"))
    last = yard.submit(pod(queue="d"))
    assert yard.stop_victims().bound(last) == 1
    assert yard.queue_status("d").guarantee == {"gpu": 4000}
    yard.add(nodes(4, "out"))
    assert yard.run(60).queue_status("d").guarantee == {"gpu": 8000}


@pytest.mark.parametrize(
    ("stated", "grace"), [({}, MAX_GRACE_PERIOD), ({"max_grace_period": 5}, 5)]
)
def test_a_borrowers_grace_period_is_capped_and_charged(stated, grace):
    yard = lending(**stated)
    borrower = yard.started(pod(8, queue="borrower", grace=MONTH))
    yard.submit(pod(queue="owner"))
    assert [each.grace for each in yard.settle().evictions] == [grace]
    assert yard.current(borrower)[0].leaves_by == grace
    assert (
        yard.queue_status("borrower").used["gpu"] == yard.queue_status("borrower").borrowed == 8000
    )


def test_a_queue_gives_its_own_pods_all_of_their_grace():
    yard = lending()
    yard.started(pod(8, queue="borrower", grace=HOUR))
    yard.submit(pod(queue="borrower", priority=1))
    assert [each.grace for each in yard.settle().evictions] == [None]


@pytest.mark.parametrize("since", [60, 5 * HOUR])
def test_a_borrower_that_deleted_its_own_pod_with_a_long_grace_has_that_cut_short(since):
    yard = lending()
    borrower = yard.started(pod(8, queue="borrower", grace=MONTH))
    yard.change(borrower, phase=Phase.TERMINATING, leaves_by=MONTH)
    assert yard.wait(since).evictions == []
    yard.submit(pod(queue="owner"))
    assert [each.code for each in yard.settle().evictions] == ["GracePeriodShortened"]
    assert yard.current(borrower)[0].leaves_by == max(since, MAX_GRACE_PERIOD)


def test_a_borrowers_nomination_behind_a_slow_victim_comes_back_too():
    yard = lending()
    slow = yard.started(pod(8, queue="borrower", grace=MONTH))
    yard.submit(pod(8, queue="borrower", priority=1))
    owner = yard.settle().submit(pod(8, queue="owner"))
    assert yard.wait(MAX_GRACE_PERIOD + OVERDUE_AFTER).current(slow)[0].leaves_by <= yard.now
    yard.delete(slow)
    assert yard.settle().bound(owner) == 1


def test_a_pod_that_is_stuck_on_a_dead_node_holds_the_limit_until_its_grace_is_over():
    yard = Yard(nodes(2), queues=[queue("a", limit=8)])
    stuck = yard.started(pod(8, queue="a"))
    yard.add(node("n0", is_ready=False, taints=(Taint("node.kubernetes.io/unreachable"),)))
    yard.change(stuck, phase=Phase.TERMINATING, leaves_by=30)
    replacement = yard.submit(pod(8, queue="a"))
    assert yard.wait(29).bound(replacement) == 0
    assert yard.wait(1).bound(replacement) == 1 and yard.queue_status("a").beyond_limit == {}


def test_a_pod_that_is_resized_past_the_limit_is_reported():
    yard = Yard(nodes(1), queues=[queue("a", limit={"cpu": 4})])
    small = yard.started(pod(cpu=1, queue="a"))
    yard.change(small, requirements=PodRequirements(replace(small.request, cpu=90_000)))
    assert yard.settle().queue_status("a").beyond_limit == {"cpu": 90_000}


def test_a_protected_pod_that_is_resized_past_its_cap_loses_its_protection():
    yard = Yard(nodes(1), queues=[queue("owner", 7), queue("borrower", 1)])
    hog = yard.started(pod(cpu=1, queue="borrower", preemptible=False))
    yard.change(hog, requirements=PodRequirements(replace(hog.request, cpu=96_000)))
    owner = yard.settle().submit(pod(4, cpu=8, queue="owner"))
    assert yard.stop_victims().bound(owner) == 1


def test_any_extended_resource_can_be_limited():
    amd = "amd.com/gpu"
    limited = replace(queue("a"), limit={amd: 2})
    yard = Yard(node("n", gpus=0, other={amd: 8}), queues=[limited])
    work = yard.submit(pods(8, gpus=0, other={amd: 1}, queue="a"))
    assert yard.settle().bound(work) == 2 and f"its limit is 2 {amd}" in yard.told(work[-1])
    urgent = yard.submit(pod(0, other={amd: 1}, queue="a", priority=1))
    assert (yard.stop_victims().bound(urgent), yard.bound(work)) == (1, 1)


def guard(yard, name="web", **fields):
    fields = {"namespace": "team", "selector": Selector.of(WEB), "allowed": 0} | fields
    yard.apply(SetPdb("team", name, Pdb(name=name, **fields)))


@pytest.mark.parametrize(
    ("state", "guards_unready", "budgets", "is_evicted"),
    [
        ({"is_ready": False, "is_pending": True}, True, 1, True),
        ({"is_ready": False, "is_pending": True}, True, 2, True),
        ({"is_ready": False}, False, 1, True),
        ({"is_ready": False}, False, 2, False),
        ({"is_ready": False}, True, 1, False),
        ({}, False, 1, False),
    ],
)
def test_a_budget_guards_no_pod_that_the_api_server_would_evict(
    state, guards_unready, budgets, is_evicted
):
    yard = lending()
    borrower = yard.started(pod(8, queue="borrower", labels=WEB))
    for number in range(budgets):
        guard(yard, f"web-{number}", guards_unready=guards_unready)
    owner = yard.submit(pod(queue="owner"))
    yard.settle().change(borrower, **state)
    assert yard.stop_victims().bound(owner) == is_evicted


def alerts(yard):
    return {
        it.code: [each.name for each in it.pods] for it in yard.actions if isinstance(it, Alert)
    }


@pytest.mark.parametrize(("stated", "wait"), [({}, HOUR), ({"max_budget_wait": 90}, 90)])
def test_a_budget_delays_a_guarantee_by_the_borrowers_wait_and_both_sides_are_told(stated, wait):
    yard = lending(**stated)
    borrower = yard.started(pod(8, queue="borrower", labels=WEB))
    guard(yard)
    owner = yard.submit(pod(queue="owner"))
    told = {"BlockedByBudget": [owner.name], "BudgetWillBeOverridden": [borrower.name]}
    assert alerts(yard.settle()) == told and "team/web" in blockers(yard)["BlockedByBudget"]
    assert yard.wait(wait - 1).evictions == []
    yard.now += 1
    assert alerts(yard.settle()) == {"BudgetOverridden": [owner.name]}
    assert [each.overrides_pdbs for each in yard.evictions] == [True]


def test_the_budget_with_the_shortest_wait_goes_though_its_pod_loses_more():
    queues = [queue("owner", 8), queue("patient"), queue("quick", max_budget_wait=60)]
    yard = Yard(nodes(2), queues=queues)
    quick = yard.started(pod(8, queue="quick", labels=WEB))
    yard.wait(9 * HOUR).started(pod(8, queue="patient", labels=WEB))
    guard(yard)
    yard.submit(pod(queue="owner"))
    assert yard.wait(60).evicted() == [quick.name]


def test_a_budget_that_allows_an_eviction_until_it_is_tried_is_overridden_as_soon():
    yard = lending()
    borrower = yard.started(pod(8, queue="borrower", labels=WEB))
    yard.submit(pod(queue="owner"))
    while not any(each.overrides_pdbs for each in yard.evictions):
        assert yard.now <= HOUR
        yard.change(borrower, phase=Phase.ACTIVE, leaves_by=None, obstacle=EvictionRefused("no"))
        yard.wait(600 * bool(yard.evictions)).change(borrower, obstacle=None)
        guard(yard, allowed=1)
        yard.settle()
    assert yard.now == HOUR


def test_the_wait_for_a_budget_goes_on_across_a_restart():
    old, new = lending(), lending()
    borrower, owner = pod(8, queue="borrower", labels=WEB, on="n0"), pod(queue="owner")
    for yard in old, new:
        guard(yard)
        yard.submit([borrower, owner])
    new.now = HOUR / 2
    new.restore(old.wait(new.now).checkpoint())
    assert new.wait(HOUR / 2).evicted() == [borrower.name]


@pytest.mark.parametrize(
    "hog",
    [
        {"cpu": 96},
        {"memory": 1024},
        {"other": {"ephemeral-storage": 100}},
        {"constraints": REPELS_ALL},
    ],
)
def test_work_that_blocks_more_gpus_than_its_guarantee_covers_is_reclaimed(hog):
    machines = nodes(2, labels={"zone": "a"}, other={"ephemeral-storage": 100})
    yard = Yard(machines, queues=[queue("owner", 8), queue("hog", 8)])
    yard.submit([pod(queue="hog", retries=0, on=name, **hog) for name in ("n0", "n1")])
    owner = yard.submit(pod(4, cpu=8, memory=8, other={"ephemeral-storage": 1}, queue="owner"))
    assert yard.run(9 * HOUR).bound(owner) == 1 and yard.evictions[-1].code == "Reclaimed"
    assert yard.current(owner)[0].started == 0


def test_a_greedy_pod_on_a_node_that_its_guarantee_covers_stays():
    yard = Yard(nodes(2), queues=[queue("owner", 8), queue("hog", 8)])
    yard.submit([pod(cpu=96, queue="hog", on="n0"), pod(8, managed=False, on="n1")])
    yard.submit(pod(cpu=1, queue="owner"))
    assert yard.run(9 * HOUR).evictions == []


def test_borrowers_that_repel_the_owner_from_whole_zones_leave_one_of_them():
    zones = [node(f"{zone}{it}", labels={"zone": zone}) for zone in "ab" for it in range(3)]
    yard = Yard(zones, queues=[queue("owner", 8), queue("borrower")])
    yard.submit([pod(0, queue="borrower", constraints=REPELS_ALL, on=each.name) for each in zones])
    owner = yard.submit(pod(queue="owner"))
    assert (yard.stop_victims().bound(owner), len(yard.evicted())) == (1, 3)


def pinned(name, **fields):
    return pod(constraints=Constraints(nodes=(AnyOf.labelled(HOSTNAME, name),)), **fields)


def test_guaranteed_work_that_is_pinned_over_all_nodes_is_named_and_then_gives_one_up():
    yard = Yard(nodes(2), queues=[queue("owner", 8), queue("thin", 8)])
    thin = yard.started([pinned(name, queue="thin") for name in ("n0", "n1")])
    owner = yard.submit(pod(8, queue="owner"))
    assert thin[0].name in blockers(yard.run(STARVATION_WAIT - 1))["GuaranteedWork"]
    assert (yard.run(24 * HOUR).bound(owner), len(yard.evicted())) == (1, 1)


def test_a_preemptor_that_picks_its_node_takes_nothing_from_inside_a_guarantee():
    yard = Yard(nodes(2), queues=[queue("picky", 8), queue("thin", 8)])
    yard.submit([pod(queue="thin", retries=0, on=name) for name in ("n0", "n1")])
    yard.submit(pinned("n0", gpus=8, queue="picky"))
    assert yard.run(24 * HOUR).evictions == []


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"preemptible": False}, "ProtectedWork"), ({"managed": False}, "OtherScheduler")],
)
@pytest.mark.parametrize("size", [{"gpus": 8}, {"gpus": 0, "cpu": 96}, {"constraints": REPELS_ALL}])
def test_the_status_names_the_work_that_cannot_be_reclaimed(fields, reason, size):
    yard = Yard(node("n0", labels={"zone": "a"}), queues=[queue("owner", 8)])
    yard.submit(pod(name="squatter", queue="borrower", on="n0", **fields, **size))
    yard.submit(pod(cpu=1, queue="owner"))
    assert "team/squatter" in blockers(yard.settle())[reason]


def test_the_status_names_a_pause_and_blames_nobody_for_a_pod_that_fits_nowhere():
    yard = lending()
    yard.started(pod(8, queue="borrower"))
    yard.apply(SetPaused([Pause.EVICTIONS]))
    yard.submit(pod(cpu=1000, queue="owner"))
    assert blockers(yard.settle()) == {}
    yard.submit(pod(queue="owner"))
    assert list(blockers(yard.settle())) == ["Paused"]


def test_a_start_that_makes_a_queue_a_borrower_is_acted_on_at_once():
    machines = [node("big", gpus=4, labels={"size": "big"}), node("small", gpus=4)]
    yard = Yard(machines, queues=[queue("owner", 4), queue("other", 4)])
    big = Constraints(nodes=(AnyOf.labelled("size", "big"),))
    yard.started(pod(4, queue="other", constraints=big))
    owner = yard.submit(pod(4, queue="owner", constraints=big))
    yard.settle().submit(pod(4, queue="other"))
    assert yard.stop_victims().bound(owner) == 1


@pytest.mark.parametrize("cpu", [14, 20, 30])
@pytest.mark.parametrize("other", [0, 8])
def test_honest_teams_with_much_cpu_to_a_gpu_do_not_evict_each_other_in_turn(cpu, other):
    yard = Yard(nodes(2), queues=[queue("heavy", 8), queue("light", other)])
    yard.submit(pods(8, cpu=cpu, queue="heavy", checkpoint_interval=600))
    yard.run(5 * HOUR).submit(pods(12, cpu=12, queue="light"))
    settled = len(yard.run(HOUR).evictions)
    assert len(yard.run(3 * HOUR).evictions) == settled and (cpu > 24 or settled == 0)


def test_a_guarantee_starts_one_greedy_pod_and_the_next_is_told_why_it_does_not():
    yard = Yard(nodes(2), queues=[queue("owner", 2), queue("borrower")])
    yard.started(pods(16, cpu=12, queue="borrower"))
    greedy = yard.submit(pods(2, cpu=32, queue="owner"))
    assert yard.run(60).bound(greedy) == 1 and "adds cpu and memory" in yard.told(greedy[1])
    yard.apply(SetQueues([queue("owner", {"gpu": 2, "cpu": 64}), queue("borrower")]))
    assert yard.run(60).bound(greedy) == 2


def test_scattered_work_gives_a_node_up_under_a_common_parent_too():
    family = [queue("lab"), queue("owner", 8, parent="lab"), queue("thin", 8, parent="lab")]
    yard = Yard(nodes(2), queues=family)
    yard.started([pinned(name, queue="thin") for name in ("n0", "n1")])
    owner = yard.submit(pod(8, queue="owner"))
    assert yard.run(2 * STARVATION_WAIT).bound(owner) == 1


def test_a_borrowing_gang_is_reclaimed_though_capacity_is_nominated_for_one_of_its_pods():
    yard = lending()
    yard.add(node("plain", gpus=0, cpu=8))
    yard.submit(pod(0, cpu=8, queue="borrower", grace=MONTH, on="plain"))
    worker, helper = as_gang([pod(8, cpu=96, queue="borrower"), pod(0, cpu=8, queue="borrower")], 1)
    yard.started(worker)
    yard.submit(replace(helper, priority=1))
    owner = yard.settle().submit(pod(8, queue="owner"))
    assert yard.cache.nominations.nominated and worker.name in yard.settle().evicted()
    yard.delete(worker)
    assert yard.settle().bound(owner) == 1


@pytest.mark.parametrize(
    ("young", "reason"),
    [
        ({}, "Moved"),
        *[(it, "Reclaimed") for it in ({"grace": 300}, {"retries": 3}, {"started": 0})],
    ],
    ids=["plain", "slower to stop", "spends a retry", "not young"],
)
def test_a_reclaim_moves_young_work_if_that_is_as_quick_and_spares_an_old_borrower(young, reason):
    yard = Yard(nodes(3), queues=[queue("owner", 8), queue("small", 2), queue("borrower")])
    yard.submit(pod(gpus=8, queue="borrower", on="n0"))
    yard.now = 36_000
    for name in "n1", "n2":
        yard.submit(pod(queue="small", on=name, **{"started": yard.now} | young))
    owner = yard.submit(pod(gpus=8, queue="owner"))
    assert yard.stop_victims().bound(owner) == 1
    assert [each.code for each in yard.evictions] == [reason]


def test_a_reclaim_spares_a_gang_that_would_have_to_gather_its_nodes_again():
    yard = Yard(nodes(3), queues=[queue("owner", 1), queue("borrower")])
    single = yard.started(pod(gpus=8, queue="borrower"))
    yard.wait(1800).started(gang(2, gpus=8, queue="borrower"))
    yard.submit(pod(queue="owner"))
    assert yard.stop_victims().evicted() == [single.name]


def saving_for_a_gang(borrowed_for):
    """Return a cluster where n2 is idle, and saved for the owner's gang."""
    yard = Yard(nodes(3), queues=[queue("owner", 8), queue("borrower")])
    yard.submit(pod(gpus=8, queue="borrower", on="n0", expected_runtime=MONTH))
    yard.submit(pod(gpus=8, queue="borrower", on="n1", expected_runtime=MONTH))
    large = yard.submit(gang(2, gpus=8, queue="owner"))
    yard.now = borrowed_for
    assert "It has a backfill reservation" in yard.settle().told(large)
    return yard


def test_a_queue_uses_the_gpus_that_are_saved_for_it_before_it_costs_others_their_long_runs():
    yard = saving_for_a_gang(10 * HOUR)
    owner = yard.submit(pod(gpus=8, queue="owner"))
    assert yard.stop_victims().bound(owner) == 1
    assert yard.evicted() == []


@pytest.mark.parametrize(
    ("waited", "policy"),
    [
        (LONGEST_BACKLOG, {}),
        *[(10 * HOUR, it) for it in ({"endless": True}, {"preemptible": False}, {"priority": -1})],
    ],
    ids=["after a week", "endless", "protected", "lower priority"],
)
def test_small_work_that_could_starve_its_queues_gang_reclaims_instead(waited, policy):
    yard = saving_for_a_gang(waited)
    owner = yard.submit(pod(gpus=8, queue="owner", **policy))
    assert yard.stop_victims().bound(owner) == 1
    assert [each.code for each in yard.evictions] == ["Reclaimed"]
