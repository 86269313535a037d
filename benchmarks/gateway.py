"""A gateway in front of one live service: it sends a load, and times each answer as a caller."""

import asyncio
import math
from contextlib import suppress
from typing import NamedTuple, NoReturn

import aiohttp

from gpuyard.kube.api.objects import PodObject
from gpuyard.kube.client.rest import Api
from gpuyard.kube.client.watch import list_and_watch
from gpuyard.kube.translate.pod_status import ready_since
from gpuyard.model.readings import Measure
from gpuyard.replay.model.trace import ServiceTrace


class Answer(NamedTuple):
    """How one request fared. Times are seconds."""

    due: float
    late_by: float
    """How long after it was due it was sent, which shows how busy the processor was."""
    is_met: bool


class Gateway:
    """Gives each request to the ready replica that has the fewest, as replay's balancer does."""

    def __init__(self, name: str, service: ServiceTrace) -> None:
        self.name, self._service = name, service
        self._clock = asyncio.get_running_loop().time
        self.ready: dict[str, int] = {}
        """The requests in flight at each ready replica's address."""
        self.held: dict[str, list[float]] = {}
        """When each replica took its GPUs and when it gave them back, by the loop's clock."""
        self.arrived, self.answers = 0, list[Answer]()

    async def follow_replicas(self, api: Api, path: str) -> NoReturn:
        chosen = {"labelSelector": f"app={self.name}"}
        await list_and_watch(api, path, PodObject, self._changed, lambda _: None, chosen)

    def _changed(self, old: PodObject | None, new: PodObject | None) -> None:
        if not (pod := new or old) or not pod.spec.node_name:
            return
        span = self.held.setdefault(pod.metadata.uid, [self._clock(), math.inf])
        if not new or new.has_ended:
            span[1] = min(span[1], self._clock())
        if new and ready_since(new) is not None and not new.metadata.deletion_timestamp:
            self.ready.setdefault(pod.status.pod_ip, 0)
        else:
            self.ready.pop(pod.status.pod_ip, None)

    async def send_load(self, begin: float) -> None:
        """Send the service's traffic, whose time zero is `begin`, and wait for the answers."""
        times, prompts, outputs = self._service.traffic.stream()(math.inf)
        unlimited = aiohttp.TCPConnector(limit=0)
        async with (
            aiohttp.ClientSession(connector=unlimited) as session,
            asyncio.TaskGroup() as calls,
        ):
            for due, prompt, output in zip(times, prompts.tolist(), outputs.tolist(), strict=True):
                await asyncio.sleep(begin + due - self._clock())
                self.arrived += 1
                calls.create_task(self._call(session, begin, due, prompt, output))

    async def _call(
        self, session: aiohttp.ClientSession, begin: float, due: float, prompt: int, output: int
    ) -> None:
        targets, late_by, is_met = (
            self._service.scaler.slo.targets,
            self._clock() - begin - due,
            False,
        )
        asked = {"prompt": "a " * prompt, "max_tokens": output, "stream": True}
        address = min(self.ready, key=self.ready.__getitem__)
        self.ready[address] = self.ready.pop(address) + 1  # To the end, so that ties take turns.
        with suppress(aiohttp.ClientError, TimeoutError):
            async with (
                asyncio.timeout(self._service.timeout) as patience,
                session.post(f"http://{address}:8000/v1/completions", json=asked) as response,
            ):
                await response.content.readline()
                first_token = self._clock()
                patience.reschedule(None)
                is_met = b"[DONE]" in await response.content.read()
                is_met &= first_token - begin - due <= targets[Measure.TTFT]
                is_met &= (self._clock() - first_token) / (output - 1) <= targets[Measure.ITL]
        if address in self.ready:
            self.ready[address] -= 1
        self.answers.append(Answer(due, late_by, is_met))
