"""The child process that answers one `Question`."""

import asyncio
import gc
import os
import sys
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import msgspec

from gpuyard.diagnose import collect, diagnosis, kinds
from gpuyard.diagnose.findings import Report
from gpuyard.diagnose.subjects import find_subject
from gpuyard.errors import GpuyardError
from gpuyard.kube.api.scope import Scope
from gpuyard.kube.client.credentials import load_credentials
from gpuyard.kube.client.rest import Api, ApiError, Params
from gpuyard.web.views.why import Answer, Question

T = TypeVar("T")

_UNREAD_KINDS = (
    *(kinds.QUOTA, kinds.LIMIT_RANGE, kinds.WEBHOOK, kinds.POLICY_BINDING),
    *(kinds.NODE_POOL, kinds.SCALED_OBJECT, kinds.POD_METRICS),
)
_REFUSAL = HTTPStatus.FORBIDDEN, "Forbidden", "it is read only with the caller's own token"


class _ControllersApi(Api):
    """Leaves out what the chart's controller may not read, whatever these credentials allow.

    To reach the page is no right to read a pod's log.
    """

    async def read(self, path: str, params: Params | None = None) -> bytes:
        raise ApiError(*_REFUSAL)

    async def get(self, path: str, into: type[T], params: Params | None = None) -> T:
        if any(it.group in path and path.endswith(f"/{it.plural}") for it in _UNREAD_KINDS):
            raise ApiError(*_REFUSAL)
        return await super().get(path, into, params)


async def _diagnose(question: Question) -> Report:
    cluster, namespace = question.cluster, question.namespace
    kubeconfig = Path(cluster.kubeconfig) if cluster.kubeconfig else None
    credentials = load_credentials(kubeconfig, cluster.context)
    if question.token:
        credentials = credentials.of_bearer(question.token)
    async with (Api if question.token else _ControllersApi)(credentials, logs_outages=False) as api:
        index, subject = await collect.from_cluster(
            api, None, namespace, lambda index: find_subject(index, question.subject, namespace)
        )
    assert subject is not None
    return diagnosis.why(index, subject, Scope(scheduler_names=cluster.scheduler_names))


def _answer(question: Question) -> Answer:
    try:
        return Answer(asyncio.run(_diagnose(question)))
    except GpuyardError as error:
        return Answer(error=str(error))


if __name__ == "__main__":
    os.nice(10)  # The scheduler goes first.
    gc.disable()
    asked = msgspec.json.decode(sys.stdin.buffer.read(), type=Question)
    sys.stdout.buffer.write(msgspec.json.encode(_answer(asked)))
