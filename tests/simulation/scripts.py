"""Faults that seeds have found, each cut down to a script that no change of timing can miss."""

import asyncio

from gpuyard.kube.api.resources.gpu_pool import POOLS
from gpuyard.kube.api.well_known import CORDONED
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.manifests import pod
from tests.simulation.api_server import is_deleted


async def a_lagging_watch_shows_a_slice_that_is_gone(world):
    """The last replica left, although the controller had itself deleted the activator's slice."""
    await world.start()
    await asyncio.sleep(3)
    assert world.service.leads_to_activator
    world.replicas.leader.lag(["endpointslices"], 40)
    await asyncio.sleep(35)
    assert world.truth.exercised["delete slice"] and world.truth.exercised["scale to zero"]


async def a_service_stays_at_zero(world):
    """Its status said for how long it had been idle, and so was rewritten for ever."""
    await world.start()
    await asyncio.sleep(5)
    await world.settle()
    assert world.truth.exercised["scale to zero"]


async def a_database_outage_outlasts_two_leaders(world):
    """Pods that went after the first were said to have run until the second's last save."""
    await world.start()
    await asyncio.sleep(5)
    world.replicas.history.down_until = 100
    world.replicas.leader.kill(with_machine=True)
    world.tenants.resize("sweep", 0)
    await asyncio.sleep(85)
    world.replicas.leader.kill()
    await world.settle()


async def a_deposed_leader_wakes_with_unwritten_runs(world):
    """It wrote them over its successor's, so a pod that ran had no node in the history."""
    await world.start()
    await asyncio.sleep(5)
    world.replicas.history.down_until = 15
    world.tenants.resize("sweep", 20)
    await asyncio.sleep(5)
    world.replicas.leader.freeze(30)
    await world.sandbox.add_nodes(SimulatedNode("another"))
    await world.settle()


async def a_reservation_starts_in_a_full_cluster(world):
    """No seed has found a fault here, but a few seeds evict for one only by chance."""
    await world.start()
    world.tenants.resize("sweep", 20)
    await asyncio.sleep(5)
    world.tenants.maintenance()
    await world.settle()
    assert world.truth.exercised["Event NodeReserved"]


async def _reclaim(world, purpose, fault):
    """Have a gang reclaim GPUs, and return once the fault has struck a write for its victims."""
    await asyncio.sleep(1)
    world.tenants.resize("sweep", 0)
    for _ in range(2):
        if purpose == "suspend":
            world.tenants.add_torch_job()
        else:
            world.tenants.submit("sweeps", 3, 2)
    await asyncio.sleep(10)
    world.saboteur.arm(purpose, fault)
    world.tenants.submit("vision", 6, 2)
    await _until(lambda: world.saboteur.struck)


async def _reclaim_with_a_late_write(world, purpose):
    """The write lands after its sender has looked for it, and the victims are then not needed."""
    await world.start()
    world.saboteur.lands_within = 4, 4
    await _reclaim(world, purpose, "late write")
    world.server.answer("DELETE", "/apis/batch/v1/namespaces/vision/jobs")
    await world.settle()


async def a_suspension_lands_late(world):
    """The owner stayed suspended until the next leader."""
    await _reclaim_with_a_late_write(world, "suspend")


async def a_jobs_pod_is_untracked_late(world):
    """The pod stayed without its finalizer until the next leader."""
    await _reclaim_with_a_late_write(world, "untrack")


async def _until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


async def a_pool_is_deleted_while_its_machines_stop(world):
    """Their nodes were uncordoned, and got work that then went down with them."""
    await world.start()
    world.tenants.burst()
    await _until(lambda: any(map(is_deleted, world.server["machines"])))
    world.server.answer("DELETE", POOLS)
    world.tenants.burst()
    await asyncio.sleep(10)
    world.tenants.add_pool()
    await world.settle()


async def a_deleted_pools_provider_never_answers(world):
    """Every node that we had cordoned, and that no pool named, then stayed cordoned for good."""
    await world.start()
    world.tenants.resize("sweep", 0)
    world.tenants.burst()
    await _until(lambda: world.server["machines"].objects)
    world.saboteur.forbidden = "/machinedeployments"
    world.server.answer("DELETE", POOLS)
    nodes = world.server["nodes"]
    closed = {"metadata": {"annotations": {CORDONED: "true"}}, "spec": {"unschedulable": True}}
    world.server.patch(nodes, nodes.objects["", "n1"], closed)
    await asyncio.sleep(65)
    assert nodes.objects["", "n1"]["spec"]["unschedulable"]
    await world.sandbox.add_nodes(SimulatedNode("new"))
    world.tenants.submit("vision", 1, 8)
    await asyncio.sleep(15)
    assert world.truth.pods_on("new")
    await asyncio.sleep(900)
    assert not nodes.objects["", "n1"]["spec"].get("unschedulable")


async def a_machine_joins_just_after_its_order_is_called_off(world):
    """Its pool was gone, so its node looked like any other, and got work."""
    await world.start()
    world.tenants.burst()
    await _until(lambda: world.server["machines"].objects)
    world.server.answer("DELETE", POOLS)
    await _until(lambda: any(map(is_deleted, world.server["machines"])))
    await asyncio.sleep(2)
    await _join_all(world)
    await asyncio.sleep(60)
    assert not any(it.bound for it in world.truth.runs.values() if it.namespace == "burst")


async def a_machine_joins_while_its_provider_fails(world):
    """A failed look passed for an answer, so it got work although its order was called off."""
    await world.start()
    pools = world.server["gpupools"]
    (pool,) = pools
    impatient = [pool["spec"]["groups"][0] | {"joinTimeout": "3s"}]
    world.server.patch(pools, pool, {"spec": {"groups": impatient}})
    world.tenants.burst()
    await _until(lambda: world.truth.exercised["Event GaveBack"] == 2)
    world.saboteur.forbidden = "/machinedeployments"
    await asyncio.sleep(3)
    names = await _join_all(world)
    world.tenants.submit("burst", 2, 8, tolerations=[{"operator": "Exists"}])
    await asyncio.sleep(5)
    assert names and not any(map(world.truth.pods_on, names))


async def _join_all(world):
    machines = world.server["machines"]
    names = [each["metadata"]["name"] for each in machines]
    for name in names:
        await world.sandbox.add_nodes(SimulatedNode(name))
        joined = {"status": {"nodeRef": {"name": name}}}
        world.server.patch(machines, machines.objects["burst", name], joined)
    return names


async def _join_unseen(world):
    """Return once the pool's machines have nodes, which the leader sees only a second later."""
    await world.start()
    world.tenants.burst()
    await _until(lambda: world.server["machines"].objects)
    world.replicas.leader.lag(["nodes"], 9.5)
    await _until(lambda: all("nodeRef" in each["status"] for each in world.server["machines"]))


async def a_pool_is_stated_again_while_its_machines_stop(world):
    """Their nodes got work before its provider had first been asked."""
    await _join_unseen(world)
    world.server.answer("DELETE", POOLS)
    await asyncio.sleep(2)
    world.tenants.add_pool()
    await asyncio.sleep(30)
    assert world.truth.exercised["Event GaveBack"] >= 2


async def a_lagging_watch_hides_that_a_pool_is_back(world):
    """Nobody then asked its provider, so the nodes of its leaving machines got work."""
    await _join_unseen(world)
    world.server.answer("DELETE", POOLS)
    await _until(lambda: world.truth.exercised["Event GaveBack"] == 2)
    world.replicas.leader.lag(["gpupools"], 10)
    world.tenants.add_pool()
    await asyncio.sleep(30)


async def a_deleted_pools_provider_fails_for_a_moment(world):
    """A failed look passed for an answer, so the nodes of its leaving machines got work."""
    await _join_unseen(world)
    world.server.answer("DELETE", POOLS)
    await _until(lambda: world.truth.exercised["Event GaveBack"] == 2)
    world.saboteur.forbidden = "/machinedeployments"
    await asyncio.sleep(30)


async def a_lagging_watch_shows_nodes_whose_machines_are_gone(world):
    """No provider had them any more, so they looked like any others, and a gang was bound there."""
    await world.start()
    world.tenants.burst()
    await _until(lambda: world.server["machines"].objects)
    world.replicas.leader.lag(["nodes"], 60, delay=10)
    await _until(lambda: all("nodeRef" in each["status"] for each in world.server["machines"]))
    world.server.answer("DELETE", POOLS)
    await asyncio.sleep(30)
    assert world.truth.exercised["Event GaveBack"] == 2


async def a_deleted_pools_removal_lands_late(world):
    """The next look showed the machine as staying, so its node got work."""
    await _join_unseen(world)
    world.saboteur.lands_within = 4, 4
    world.saboteur.arm("resize group", "late write")
    world.server.answer("DELETE", POOLS)
    await asyncio.sleep(2)
    world.tenants.add_pool()
    world.tenants.submit("burst", 1, 8, tolerations=[{"operator": "Exists"}])
    await asyncio.sleep(30)
    assert world.saboteur.struck and world.truth.exercised["resize group"] > 1


async def another_scheduler_uses_a_node_that_the_watch_has_not_shown(world):
    """Its machine was taken for an order, and was deleted with the pool."""
    await _join_unseen(world)
    for _, name in world.server["machines"].objects:
        world.server.create(world.server["pods"], "burst", pod(name, 8, nodeName=name))
    world.server.answer("DELETE", POOLS)
    await asyncio.sleep(30)
    assert world.truth.exercised["Event NodesLeft"] and len(world.server["machines"].objects) == 2


async def a_removal_lands_late(world):
    """Its node had been uncordoned by then, and had work."""
    await world.start()
    world.saboteur.lands_within = 4, 4
    world.tenants.burst()
    await _until(lambda: world.server["machines"].objects)
    world.saboteur.arm("resize group", "late write")
    await _until(lambda: world.saboteur.struck)
    pools = world.server["gpupools"]
    (pool,) = pools
    needed = [pool["spec"]["groups"][0] | {"minNodes": 2}]
    world.server.patch(pools, pool, {"spec": {"groups": needed}})
    world.tenants.submit("burst", 2, 8, tolerations=[{"operator": "Exists"}])
    await asyncio.sleep(60)
    assert sum(it.namespace == "burst" and bool(it.bound) for it in world.truth.runs.values()) == 4


async def an_order_lands_after_its_pool_is_deleted(world):
    """The group had been struck from the ledger by then, so nobody called the order off."""
    await world.start()
    world.saboteur.lands_within = 4, 4
    world.saboteur.arm("resize group", "late write")
    world.tenants.burst()
    await _until(lambda: world.saboteur.struck)
    world.server.answer("DELETE", POOLS)
    await asyncio.sleep(60)
    assert world.truth.exercised["resize group"] > 1 and not world.server["machines"].objects


async def a_moment_of_errors_while_a_gang_is_untracked(world):
    """Each pod's error counted as a try, so the gang was at once evicted as it was, and failed."""
    await world.start()
    world.saboteur.repeats = [8]
    await _reclaim(world, "untrack", "500")
    await asyncio.sleep(30)
    assert world.truth.exercised["evict"]


SCRIPTS = (
    a_moment_of_errors_while_a_gang_is_untracked,
    a_pool_is_deleted_while_its_machines_stop,
    a_deleted_pools_provider_never_answers,
    a_machine_joins_just_after_its_order_is_called_off,
    a_machine_joins_while_its_provider_fails,
    a_pool_is_stated_again_while_its_machines_stop,
    a_lagging_watch_hides_that_a_pool_is_back,
    a_deleted_pools_provider_fails_for_a_moment,
    a_lagging_watch_shows_nodes_whose_machines_are_gone,
    a_deleted_pools_removal_lands_late,
    another_scheduler_uses_a_node_that_the_watch_has_not_shown,
    a_removal_lands_late,
    an_order_lands_after_its_pool_is_deleted,
    a_suspension_lands_late,
    a_jobs_pod_is_untracked_late,
    a_deposed_leader_wakes_with_unwritten_runs,
    a_lagging_watch_shows_a_slice_that_is_gone,
    a_service_stays_at_zero,
    a_reservation_starts_in_a_full_cluster,
    a_database_outage_outlasts_two_leaders,
)
