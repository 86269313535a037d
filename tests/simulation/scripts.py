"""Faults that seeds have found, each cut down to a script that no change of timing can miss."""

import asyncio

from gpuyard.sandbox.machines import SimulatedNode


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


async def _reclaim_with_a_late_write(world, purpose):
    """The write lands after its sender has looked for it, and the victims are then not needed."""
    await world.start()
    await asyncio.sleep(1)
    world.tenants.resize("sweep", 0)
    for _ in range(2):
        if purpose == "suspend":
            world.tenants.add_torch_job()
        else:
            world.tenants.submit("sweeps", 3, 2)
    await asyncio.sleep(10)
    world.saboteur.lands_within = 4, 4
    world.saboteur.arm(purpose, "late write")
    world.tenants.submit("vision", 6, 2)
    while not world.saboteur.struck:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    world.server.answer("DELETE", "/apis/batch/v1/namespaces/vision/jobs")
    await world.settle()


async def a_suspension_lands_late(world):
    """The owner stayed suspended until the next leader."""
    await _reclaim_with_a_late_write(world, "suspend")


async def a_jobs_pod_is_untracked_late(world):
    """The pod stayed without its finalizer until the next leader."""
    await _reclaim_with_a_late_write(world, "untrack")


SCRIPTS = (
    a_suspension_lands_late,
    a_jobs_pod_is_untracked_late,
    a_deposed_leader_wakes_with_unwritten_runs,
    a_lagging_watch_shows_a_slice_that_is_gone,
    a_service_stays_at_zero,
    a_database_outage_outlasts_two_leaders,
)
