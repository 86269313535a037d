"""The read-only control loop: it plans, changes nothing, and reports where it would differ."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NoReturn

from msgspec.structs import replace

from gpuyard.engine import OBSERVER, Engine, ServiceStatus
from gpuyard.kube.api.events import Events, PriorityGate, moment_in_words, timestamp
from gpuyard.kube.api.resources.overrides import Overrides
from gpuyard.kube.api.scope import Scope
from gpuyard.kube.client.rest import Api
from gpuyard.kube.client.tasks import in_background, wait_at_most
from gpuyard.kube.executors.audit.audit import Audit
from gpuyard.kube.executors.scaling.reconciler import Dependencies
from gpuyard.kube.executors.scaling.scalers import Scalers
from gpuyard.kube.informers.freshness import Freshness
from gpuyard.kube.informers.informers import Informers
from gpuyard.kube.translate.endpoints import SignalSettings
from gpuyard.model.pods import Pod
from gpuyard.model.settings import Settings
from gpuyard.model.shadow_diff import DiffKind, ShadowDiff
from gpuyard.model.statuses import PendingStatus
from gpuyard.signals.collector import Collector

log = logging.getLogger(__name__)

# Time for an owner to make the rest of a gang, and for the other scheduler to have its turn.
_HEAD_START = 2.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0
_DIFFS_KEPT, _DIFFS_SHOWN = 1000, 200


class Shadow:
    """Compares another scheduler's decisions with those that gpuyard would have made."""

    leads = another_leads = False

    def __init__(
        self,
        api: Api,
        scope: Scope,
        settings: Settings,
        collector: Collector,
        signal_settings: SignalSettings,
        overrides: Overrides,
    ) -> None:
        self._api, self._tasks = api, asyncio.TaskGroup()
        unsent = Events(api, PriorityGate())
        self.engine = Engine(settings, OBSERVER)
        self.informers = Informers(api, self._tasks, unsent, scope, self.engine, overrides)
        self._freshness = Freshness(api, self.informers, self._tasks)
        self.as_of = self._freshness.as_of
        self.audit = Audit(self.engine.status)
        self.activity = None
        self.after_cycle: Callable[[float], None] = lambda _seconds: None
        dependencies = Dependencies(
            api, self.informers, unsent, self.audit, collector, signal_settings, _no_statuses
        )
        self.scalers = Scalers(dependencies, self._tasks)
        self._unjudged: dict[str, float] = {}
        """When each pod was first seen, until its bind has been compared with ours."""
        self._judged: set[str] = set()
        self._open_diffs: set[tuple[DiffKind, str, str]] = set()
        self._since, self._binds, self._alike = timestamp(), 0, 0
        self._counts = Counter(dict.fromkeys(DiffKind, 0))
        self._latest: deque[dict[str, str]] = deque(maxlen=_DIFFS_KEPT)

    @property
    def is_ready(self) -> bool:
        return self.informers.has_synced and self.engine.status.has_planned

    @property
    def is_known(self) -> bool:
        return self.engine.status.has_planned

    def decisions(self) -> Sequence[object]:
        """Return the latest differences, the newest first."""
        return list(islice(reversed(self._latest), _DIFFS_SHOWN))

    def report(self) -> dict[str, Any]:
        """Return what `/shadow` serves."""
        return {
            "since": self._since,
            "binds": self._binds,
            "bindsAlike": self._alike,
            "counts": dict(self._counts),
            "differences": list(self._latest),
            "services": self.scalers.advice(),
        }

    async def run(self, stop: asyncio.Event) -> None:
        async with in_background(self._tasks):
            self.informers.start()
            self._tasks.create_task(self._compare_forever())
            await stop.wait()
        counts = ", ".join(f"{kind} {count:,}" for kind, count in (+self._counts).items())
        alike = f"Of {self._binds:,} binds, {self._alike:,} were as gpuyard's would have been."
        log.info("%s Differences: %s.", alike, counts or "none")

    async def _compare_forever(self) -> NoReturn:
        informers, changed = self.informers, self.informers.listen()
        await informers.until(lambda: informers.has_synced)
        await self.scalers.wait_for_first_reads()
        informers.catch_up()
        self._freshness.note_synced()
        self._judged = {uid for uid, pod in self.engine.status.pods.items() if pod.assignment}
        log.info("Ready: shadowing the cluster at %s, and changing nothing", self._api.server)
        while True:
            began = time.monotonic()
            changed.clear()
            self.scalers.catch_up()
            informers.catch_up()
            is_settled = not informers.has_synced or self._compare(time.time())
            self.after_cycle(time.monotonic() - began)
            # Copying the engine is expensive, so it may take a fifth of our time at most.
            await asyncio.sleep(max(_SHORTEST_PAUSE, 4 * (time.monotonic() - began)))
            await wait_at_most(_LONGEST_PAUSE if is_settled else 0, changed)

    def _compare(self, now: float) -> bool:
        """Record the new differences. Return False while some pods are too new to judge."""
        status = self.engine.status
        self.engine.schedule(now)
        too_new = self._note_arrivals(now)
        just_bound = {
            uid: self._as_unbound(uid) for uid in self._unjudged if status.pods[uid].is_running
        }
        found = self.engine.compare(now, just_bound, moment_in_words)
        found = [each for each in found if too_new.isdisjoint(each.pods)]
        judged = just_bound.keys() - too_new
        self._judged |= judged
        self._binds += len(judged)
        self._alike += len(judged.difference(*(each.pods for each in found)))
        reported, self._open_diffs = self._open_diffs, set()
        for diff in found:
            self._open_diffs.add(key := (diff.kind, diff.subject, diff.occasion))
            if key not in reported:
                self._record(diff)
        return not too_new

    def _note_arrivals(self, now: float) -> set[str]:
        """Return the uids of all the pods of the workloads that are still arriving."""
        status = self.engine.status
        self._judged &= status.pods.keys()
        self._unjudged = {
            uid: self._unjudged.get(uid, now)
            for uid, pod in status.pods.items()
            if pod.managed and uid not in self._judged
            if pod.is_waiting or (pod.is_running and self._is_on_our_nodes(pod.node))
        }
        new = (uid for uid, seen in self._unjudged.items() if now - seen < _HEAD_START)
        arriving: set[str] = set()
        for uid in new:
            if uid not in arriving:
                arriving.update(status.workload_pods(uid))
        return arriving

    def _as_unbound(self, uid: str) -> Pod:
        given = self.informers.pods[uid]
        unbound = replace(given, spec=replace(given.spec, node_name=""))
        return replace(self.informers.reader.read(unbound), nominated=None)

    def _is_on_our_nodes(self, name: str) -> bool:
        node = self.engine.status.nodes.get(name)
        return node is not None and node.managed

    def _record(self, diff: ShadowDiff) -> None:
        kind, subject, message = diff.kind, diff.subject, diff.message
        self._counts[kind] += 1
        self._latest.append(
            {"time": timestamp(), "kind": kind, "object": subject, "message": message}
        )
        log.info("%s: %s", subject, message)


async def _no_statuses(_: ServiceStatus) -> dict[str, PendingStatus]:
    """Another scheduler places the replicas, so only it knows why one waits."""
    return {}
