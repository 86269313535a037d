"""One seed's run: storms of faults, each followed by a calm in which all must settle."""

import asyncio
import logging
import random
import time
from functools import partial
from hashlib import sha256

from tests.simulation import accounts, at_rest
from tests.simulation.api_server import ApiServer
from tests.simulation.controller_manager import ControllerManager
from tests.simulation.network import Link, MemoryApi, Network
from tests.simulation.replicas import History, Replicas
from tests.simulation.saboteur import Saboteur
from tests.simulation.service import Service
from tests.simulation.tenants import MemorySandbox, Tenants
from tests.simulation.truth import Truth, Violation

FAULTS_A_STORM = 50
_MIDNIGHT = 1_803_859_200
"""The first of a month. Each run passes it, so that a day's usage is closed under faults."""
_QUIET_FOR, _TO_SETTLE, _LOOK_EVERY = 65, 600, 5


class Trace(logging.Handler):
    """Every write, fault and log line with its time. Two runs of a seed have the same digest."""

    def __init__(self, clock, is_shown):
        super().__init__()
        self._clock, self._is_shown, self.digest = clock, is_shown, sha256()

    def note(self, *parts):
        line = " ".join(map(str, (f"{self._clock.now:.5f}", *parts)))
        self.digest.update(line.encode())
        if self._is_shown:
            print(line)

    def note_change(self, kind, change):
        if kind.name not in ("Event", "Lease"):
            about = (change.new or change.old)["metadata"]
            verb = "deleted" if not change.new else "changed" if change.old else "created"
            self.note("store", change.version, verb, kind.name, about["name"], about["uid"])

    def emit(self, record):
        self.note(asyncio.get_running_loop().process.name, "logs", record.getMessage())
        if record.levelno >= logging.ERROR:
            self._clock.fail(Violation(f"it logs an error: {self.format(record)}"))


class World:
    """The cluster, its tenants, the two replicas and the saboteur."""

    def __init__(self, clock, seed, folder, shows_trace=False):
        self._clock, self._chance, self._folder = clock, random.Random(seed), folder
        random.seed(seed)
        clock.origin = _MIDNIGHT - self._chance.uniform(20, 100)
        self.trace = Trace(clock, shows_trace)
        logging.getLogger("gpuyard").addHandler(self.trace)
        logging.getLogger("gpuyard").setLevel(logging.INFO)

    async def run(self, faults, aim=None):
        await self.start()
        self.tenants.add_torch_job()
        for done in range(0, faults, FAULTS_A_STORM):
            acting = self.create_task(self.tenants.act_forever())
            await self.saboteur.strike(min(FAULTS_A_STORM, faults - done), aim)
            acting.cancel()
            await self.settle()

    async def start(self):
        clock, chance = self._clock, self._chance
        self.server = server = ApiServer(chance)
        self.service = Service(server)
        server.observers.append(self.trace.note_change)
        self.truth = Truth(server, self.service, clock.fail)
        self.saboteur = saboteur = Saboteur(server, chance, self.trace, self.truth)
        self._history = History(clock, self._folder / "history.db")
        self.replicas = Replicas(clock, saboteur, self.service, self._history)
        saboteur.replicas, saboteur.service = self.replicas, self.service
        ControllerManager(server, chance)
        self.sandbox = MemorySandbox(MemoryApi(Link(Network(server, chance), "machines")))
        self.tenants = Tenants(server, self.sandbox, self.service, chance, self)
        self.create_task(self.sandbox.kubelet.run())
        self.create_task(self.service.call_forever())
        await self.tenants.set_up()
        self.replicas.start()
        self.replicas.start()

    def create_task(self, work):
        """Run something in the background. If it fails, the run does."""

        def check(task):
            if not task.cancelled() and task.exception():
                self._clock.fail(task.exception())

        task = asyncio.create_task(work)
        task.add_done_callback(check)
        return task

    async def settle(self):
        """Wait until all is as it should be and nothing is written, and then check the accounts."""
        self.trace.note("CALM")
        await self._until_none(self._problems)
        self.service.has_callers = False  # A scaler goes on learning from them, and says so.
        await self._until_none(partial(self._problems_or_writes, time.time()))
        found = accounts.problems(self.server, self.truth, self.replicas.all, self._history.path)
        if problems := [*self.sandbox.kubelet.refusals, *found]:
            raise Violation("; ".join(problems[:5]))

    async def _until_none(self, find_problems):
        deadline = time.time() + _TO_SETTLE
        while problems := find_problems():
            if time.time() > deadline:
                raise Violation("; ".join(problems))
            await asyncio.sleep(_LOOK_EVERY)

    def _problems(self):
        return list(at_rest.problems(self.server, self.truth, self.service))

    def _problems_or_writes(self, began):
        since = time.time() - _QUIET_FOR
        lately = [purpose for at, purpose in self.truth.writes[-200:] if at > since]
        # Usage is saved once a minute while GPUs are held.
        if since < began or lately not in (["usage"], ["usage"] * 2):
            return [
                f"it does not settle, and lately wrote {sorted(set(lately))}",
                *self._problems(),
            ]
        return self._problems()
