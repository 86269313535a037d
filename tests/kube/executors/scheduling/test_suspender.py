"""Looking for suspended owners, which a leader does all the time."""

from unittest.mock import AsyncMock, Mock

import pytest

from gpuyard.kube.api.objects import Metadata
from gpuyard.kube.api.suspension import SUSPENDABLE
from gpuyard.kube.client.rest import ApiError
from gpuyard.kube.executors.scheduling.suspender import Suspender


async def test_a_kind_that_is_not_installed_is_listed_again_only_once_an_owner_has_it():
    api, tasks = AsyncMock(), Mock(create_task=lambda work: work.close() or Mock())
    suspender, kind = Suspender(api, Mock(), tasks), SUSPENDABLE["ray.io/v1", "RayJob"]

    async def listed_when_answered(status):
        api.get = AsyncMock(side_effect=ApiError(status, "", ""))
        await suspender.resume_all()
        return [call.args[0] for call in api.get.call_args_list]

    assert len(await listed_when_answered(500)) == len(SUSPENDABLE)
    assert len(await listed_when_answered(404)) == len(SUSPENDABLE)
    assert await listed_when_answered(500) == []
    with pytest.raises(ApiError):
        await suspender.suspend(kind, Metadata(name="tune", namespace="vision"))
    assert await listed_when_answered(500) == [kind.path()]
