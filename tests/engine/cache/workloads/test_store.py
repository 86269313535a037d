import pytest
from msgspec.structs import replace

from gpuyard.engine.cache.workloads.store import REMEMBERED_FOR
from gpuyard.model.checkpoints import WorkloadCheckpoint
from gpuyard.model.pods import Gang
from tests.support.yard import Yard, gang, nodes, pod, pods, queue

RECREATED = {
    "by its index": lambda: [pod(owner="job", index="3")],
    "by its owner alone": lambda: [pod(owner="replicas")],
    "by its gang": lambda: gang(pods=1, name="train"),
}


@pytest.mark.parametrize("make", RECREATED.values(), ids=RECREATED)
def test_recreated_pod_keeps_its_place_in_the_queue_and_its_time_run(make):
    yard = Yard(nodes(1, gpus=1))
    first = yard.submit(make())
    yard.wait(100)
    later = yard.submit(pod())
    yard.wait(50).delete(first)
    second = yard.submit(make())
    assert (yard.wait(25).bound(second), yard.bound(later)) == (1, 0)
    assert yard.cache.workloads.of_pod[second[0].uid].ran(yard.now) == 175


@pytest.mark.parametrize("make", RECREATED.values(), ids=RECREATED)
def test_pod_that_follows_a_finished_one_is_new_work(make):
    yard = Yard(nodes(1, gpus=1))
    first = yard.submit(make())
    yard.wait(100)
    earlier = yard.submit(pod())
    yard.wait(50).finish(first)
    second = yard.submit(make())
    assert (yard.settle().bound(second), yard.bound(earlier)) == (0, 1)


def test_workloads_are_forgotten_some_time_after_their_last_pod():
    yard = Yard(nodes(1))
    gone = yard.submit([each for make in RECREATED.values() for each in make()])
    yard.settle().delete(gone)
    workloads = yard.wait(REMEMBERED_FOR + 1).cache.workloads
    assert not any(each for each in vars(workloads).values() if isinstance(each, dict))


def test_only_so_many_gone_workloads_are_remembered_and_none_that_can_have_no_heir(monkeypatch):
    monkeypatch.setattr("gpuyard.engine.cache.workloads.store.MOST_REMEMBERED", 3)
    yard = Yard(nodes(1))
    yard.delete(yard.started(pods(8)))
    yard.finish(done := yard.started(pods(8, queue="team")))
    yard.delete(done)
    assert yard.settle().cache.workloads.by_key == {}
    yard.delete(yard.started(pods(8, queue="team")))
    assert len(yard.settle().cache.workloads.by_key) == 3


def test_ledger_that_knows_a_ray_job_by_its_cluster_still_gives_it_its_history():
    yard, together = Yard(nodes(1)), Gang("ray-job", "ray", 2, is_unique=True)
    yard.submit([replace(each, gang=together) for each in pods(2, owner="cluster")])
    saved = {"gang/team/cluster": WorkloadCheckpoint(submitted=-50.0, ran_before=900)}
    yard.restore(replace(yard.checkpoint(), workloads=saved))
    assert yard.checkpoint().workloads == {"gang/team/ray-job": saved["gang/team/cluster"]}


def test_gang_whose_owner_cannot_lose_a_pod_goes_whole_though_it_is_above_its_minimum():
    yard = Yard(nodes(1, gpus=3))
    yard.started(gang(3, size=2, goes_whole=True))
    yard.submit(pod(priority=1))
    assert len(yard.settle().evicted()) == 3


def test_running_pods_that_are_found_to_be_a_gang_can_all_be_reclaimed():
    """A pod can be seen before its owner, which alone says that it is in a gang."""
    yard = Yard(nodes(1, gpus=3), queues=[queue("owner", gpus=3), queue("borrower")])
    borrowed = yard.started(pods(3, queue="borrower"))
    yard.change(borrowed, gang=gang(3)[0].gang)
    claim = yard.submit(pod(gpus=3, queue="owner"))
    assert yard.run(3600).bound(claim) == 1
