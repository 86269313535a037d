"""Keeping a tender at work for each InferenceScaler."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NoReturn

from msgspec.structs import replace

from gpuyard.kube.overview import service_in_brief
from gpuyard.kube.scaling.tender import Means, Tender
from gpuyard.model.actions import Scale
from gpuyard.model.services import ServiceReport


class Scalers:
    def __init__(self, means: Means, tasks: asyncio.TaskGroup) -> None:
        self._means, self._tasks = means, tasks
        self._tenders: dict[str, tuple[Tender, asyncio.Task[NoReturn]]] = {}

    def catch_up(self) -> None:
        view = self._means.view
        for key in view.changed_scalers():
            given, (tender, task) = view.scalers.get(key), self._tenders.get(key, (None, None))
            if tender and given and tender.given.metadata.uid == given.metadata.uid:
                if given.metadata.generation != tender.given.metadata.generation:
                    tender.due.set()
                tender.given = given
                continue
            if task:
                task.cancel()
                del self._tenders[key]
                view.remove_service(key)
            if given:
                tender = Tender(self._means, given)
                self._tenders[key] = tender, self._tasks.create_task(tender.tend_forever())

    async def until_all_have_looked(self) -> None:
        """Before that, a replica would be taken for batch work."""
        self.catch_up()
        for tender, _ in list(self._tenders.values()):
            await tender.has_looked.wait()

    @property
    def are_reading(self) -> bool:
        """Whether pods wait for a target to be read, and an answer can be expected."""
        return any(tender.is_reading for tender, _ in self._tenders.values())

    def has_read_target(self, key: str, since: float) -> bool:
        """Return whether a scaler has looked for its present target since this monotonic time."""
        tender, _ = self._tenders.get(key, (None, None))
        return tender is not None and tender.has_read_target(self._means.view.scalers[key], since)

    def is_taking_over(self, key: str) -> bool:
        """Return whether a scaler that is older than our first plan has yet to read its target."""
        return key in self._tenders and self._tenders[key][0].is_taking_over

    def ask_for_target(self, key: str) -> None:
        """Have a scaler read its target soon, and the pods of its namespace be read after that."""
        if key in self._tenders:
            self._tenders[key][0].hurry()

    def scale(self, change: Scale) -> Coroutine[object, object, None]:
        tender, _ = self._tenders[change.service]
        tender.expect_change()
        return tender.scale(change)

    def advice(self) -> list[dict[str, Any]]:
        """Each scaler as `gpuyard status` would show it, had its status been written."""
        tenders = (self._tenders[key][0] for key in sorted(self._tenders))
        return [service_in_brief(replace(each.given, status=each.status)) for each in tenders]

    def reports(self) -> dict[str, ServiceReport]:
        return {key: it.report for key, (it, _) in self._tenders.items() if it.report}

    def stop(self) -> None:
        for _, task in self._tenders.values():
            task.cancel()
