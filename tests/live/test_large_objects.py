"""Objects of absurd size that the real API server accepts."""

import pytest

from gpuyard.engine.sharing.queues import QueueTree
from gpuyard.kube.client.api import RequestFailed
from gpuyard.kube.declarations.context import Context
from gpuyard.kube.resources.inference_scaler import TargetReference
from gpuyard.kube.scaling.targets import next_replica, read_target
from gpuyard.sandbox.manifests import deployment, pod
from tests.kube.test_large_objects import repelling, spreads, tolerations
from tests.support.live import eventually, nodes
from tests.support.operators import define


async def test_pod_with_thousands_of_terms_waits_alone_and_a_bound_one_is_disregarded(live):
    await live.start(*nodes(1))
    await live.create(
        pod("spread", **spreads(3000)),
        pod("bound", nodeName="n0", schedulerName="another", **repelling(3000)),
        pod("plain"),
    )
    await live.until_bound("plain")
    await live.until_waiting("spread", "InvalidPod", "3,000 topology spread constraints")
    (told,) = await eventually(lambda: live.events("NotHonoured", "bound"))
    assert "3,000 pod affinity and anti-affinity terms, and the limit is 100" in told


async def test_scalers_target_is_held_to_the_limits(live):
    async def replica_of(kind, name):
        reference = TargetReference(kind=kind, name=name)
        target = await read_target(live.api, reference, live.namespace, None)
        return await next_replica(live.api, target, [], QueueTree(), Context())

    await live.create(deployment(pod("spread", **spreads(101)), 0))
    (refused,) = await replica_of("Deployment", "spread")
    assert "101 topology spread constraints" in str(refused.obstacle)

    await live.create(deployment(pod("long", **tolerations(10_000)), 0))
    with pytest.raises(RequestFailed, match="the limit is 256 KiB") as refusal:
        await replica_of("Deployment", "long")
    assert not refusal.value.may_pass

    kind = {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet"}
    await define(live, *kind.values())
    group = {"size": 2**31 - 1, "workerTemplate": {"spec": pod("wide")["spec"]}}
    await live.create(
        kind | {"metadata": {"name": "wide"}, "spec": {"leaderWorkerTemplate": group}}
    )
    leader, worker = await replica_of("LeaderWorkerSet", "wide")
    assert leader.obstacle == worker.obstacle and "limit is 1,024" in str(leader.obstacle)
