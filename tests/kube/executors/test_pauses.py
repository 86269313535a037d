"""What was decided before a pause or the end of the lease, and has not been sent yet."""

import asyncio
import time
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from gpuyard.kube.api.objects import Metadata
from gpuyard.kube.client.rest import NotLeading
from gpuyard.kube.executors.hardware.node_configurator import HardwareSettings, NodeConfigurator
from gpuyard.kube.executors.node_groups.reconciler import NodeGroupReconciler
from gpuyard.kube.executors.providers.aws import AutoScalingGroup
from gpuyard.kube.executors.providers.aws_client import AwsClient
from gpuyard.kube.informers.deleted_nodes import DeletedNodes
from gpuyard.model import updates
from gpuyard.model.actions import DeleteNode, Repartition, Resize
from gpuyard.model.pause import Pause
from gpuyard.model.pools import Machine, NodeGroupStatus
from tests.support.hardware import HardwareYard, gpu_node, partitions
from tests.support.pools import PoolYard


def reconciler_and_provider(yard):
    informers = Mock(engine=yard.engine, nodes=Mock(name_of=lambda it: it, deleted=DeletedNodes()))
    provider = AsyncMock()
    provider.get_status.return_value = NodeGroupStatus(
        wanted=1, machines=(Machine(name="late", created=1.0),)
    )
    return NodeGroupReconciler(
        Mock(), informers, Mock(), Mock(), Metadata(name="burst"), "a", provider
    ), provider


async def test_a_pause_voids_the_orders_and_releases_that_wait_their_turn():
    reconciler, provider = reconciler_and_provider(yard := PoolYard())
    provider.remove.side_effect = lambda _: yard.apply(updates.SetPaused([Pause.NODES]))
    for machine in "first", "second":
        reconciler.ask(DeleteNode("burst/a", machine, None, ""))
    reconciler.ask(Resize("burst/a", 1, 1, ""))
    reconciling = asyncio.create_task(reconciler.reconcile_forever())
    await reconciler.first_read.wait()
    reconciling.cancel()
    assert provider.remove.call_count == 1 and not provider.resize.called


async def test_a_pool_that_is_deleted_during_a_pause_keeps_its_orders():
    reconciler, provider = reconciler_and_provider(yard := PoolYard())
    yard.apply(updates.SetPaused([Pause.NODES]))
    await reconciler.call_off_orders(await reconciler.fetch_status(), since=0.0)
    assert not (provider.remove.called or provider.resize.called)


async def test_a_pause_cancels_a_repartition_that_waits_for_its_layout_to_be_mounted(monkeypatch):
    yard = HardwareYard(gpu_node("n0", 1, opted_in=True))
    monkeypatch.setattr(time, "time", lambda: yard.now)
    small = yard.submit(partitions(7))
    yard.now = yard.settle().wake_at
    (asked,) = (it for it in yard.engine.schedule(yard.now).actions if isinstance(it, Repartition))
    api, informers = AsyncMock(), SimpleNamespace(engine=yard.engine, nodes={"n0": Mock()})
    informers.notify_listeners = Mock()
    configurator = NodeConfigurator(
        api, informers, Mock(), Mock(), HardwareSettings("", None, None, 0.0)
    )
    yard.apply(updates.SetPaused([Pause.REPARTITION]))
    await configurator.execute(asked)
    assert not api.patch.called and not yard.status.repartitions["n0"].is_under_way
    yard.apply(updates.SetPaused([]))
    assert yard.wait(600).bound(small) == 7


async def test_aws_is_not_written_to_once_the_lease_has_run_out_during_a_read(monkeypatch):
    found = {
        "DesiredCapacity": 1,
        "Instances": [{"InstanceId": "i", "LifecycleState": "InService"}],
    }
    calls = Mock(return_value={"AutoScalingGroups": [found]})
    monkeypatch.setattr(AwsClient, "_call_and_wait", calls)
    api = Mock(check_may_write=Mock(side_effect=NotLeading("late")))
    with pytest.raises(NotLeading):
        await AutoScalingGroup(api, "gpus", None).remove("i")
    assert calls.call_count == 1
