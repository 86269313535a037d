"""Running a reconciler for each InferenceScaler."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NoReturn

from msgspec.structs import replace

from gpuyard.kube.executors.scaling.reconciler import Dependencies, ScalerReconciler
from gpuyard.kube.informers.overview import service_in_brief
from gpuyard.model.actions import Scale
from gpuyard.model.services import ServiceReport


class Scalers:
    """Starts and stops scaler reconcilers as InferenceScalers change, and executes scaling."""

    def __init__(self, dependencies: Dependencies, tasks: asyncio.TaskGroup) -> None:
        self._dependencies, self._tasks = dependencies, tasks
        self._reconcilers: dict[str, tuple[ScalerReconciler, asyncio.Task[NoReturn]]] = {}

    def catch_up(self) -> None:
        informers = self._dependencies.informers
        for key in informers.scalers.pop_changed():
            given = informers.scalers.get(key)
            reconciler, task = self._reconcilers.get(key, (None, None))
            if reconciler and given and reconciler.given.metadata.uid == given.metadata.uid:
                if given.metadata.generation != reconciler.given.metadata.generation:
                    reconciler.note_edited()
                reconciler.given = given
                continue
            if task:
                task.cancel()
                del self._reconcilers[key]
                informers.remove_service(key)
            if given:
                reconciler = ScalerReconciler(self._dependencies, given)
                task = self._tasks.create_task(reconciler.reconcile_forever())
                self._reconcilers[key] = reconciler, task

    async def wait_for_first_reads(self) -> None:
        """Wait for each scaler's first read, before which a replica looks like batch work."""
        self.catch_up()
        for reconciler, _ in list(self._reconcilers.values()):
            await reconciler.first_read.wait()

    @property
    def are_reading(self) -> bool:
        """Return whether pods wait for a target to be read, and an answer can be expected."""
        return any(reconciler.is_reading for reconciler, _ in self._reconcilers.values())

    def has_read_target(self, key: str, since: float) -> bool:
        """Return whether a scaler has looked for its present target since this monotonic time."""
        reconciler, _ = self._reconcilers.get(key, (None, None))
        return reconciler is not None and reconciler.has_read_target(
            self._dependencies.informers.scalers[key], since
        )

    def is_taking_over(self, key: str) -> bool:
        """Return whether a scaler that is older than our first plan has yet to read its target."""
        return key in self._reconcilers and self._reconcilers[key][0].is_taking_over

    def ask_for_target(self, key: str) -> None:
        """Have a scaler read its target soon, and the pods of its namespace be read after that."""
        if key in self._reconcilers:
            self._reconcilers[key][0].hurry()

    def scale(self, change: Scale) -> Coroutine[object, object, None]:
        """Return the work that executes a change. The reconciler expects it from now on."""
        reconciler, _ = self._reconcilers[change.service]
        reconciler.expect_change()
        return reconciler.scale(change)

    def advice(self) -> list[dict[str, Any]]:
        """Return each scaler's row, with the figures of its latest report."""
        reconcilers = (self._reconcilers[key][0] for key in sorted(self._reconcilers))
        return [service_in_brief(replace(each.given, status=each.latest)) for each in reconcilers]

    def reports(self) -> dict[str, ServiceReport]:
        """Return each service's latest report, by its scaler's key."""
        return {key: it.report for key, (it, _) in self._reconcilers.items() if it.report}

    def stop(self) -> None:
        for _, task in self._reconcilers.values():
            task.cancel()
