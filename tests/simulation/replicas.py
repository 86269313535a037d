"""The replicas of `gpuyard run`: its real parts, put together as the command does."""

import asyncio
from contextlib import contextmanager, nullcontext

import sqlalchemy

from gpuyard.history.database import Database
from gpuyard.history.settings import DEFAULT_RETENTION, HistorySettings, HistoryUnavailable
from gpuyard.kube.api.scope import Scope
from gpuyard.kube.client.side_thread import SideThread
from gpuyard.kube.controller.leader_election import election, liveness_lock
from gpuyard.kube.controller.leader_election.failover import Failover
from gpuyard.kube.controller.loop import Controller
from gpuyard.kube.executors.hardware.node_configurator import HardwareSettings
from gpuyard.kube.translate.endpoints import SignalSettings
from gpuyard.model.settings import Settings
from gpuyard.model.units import parse_duration
from tests.simulation.clock import Loop
from tests.simulation.determinism import VirtualDatetime
from tests.simulation.network import Link, MemoryApi
from tests.simulation.service import ACTIVATOR


class Process(Link):
    """One run of the command, with a loop for each of its two threads."""

    def __init__(self, replicas, name, predecessor):
        super().__init__(replicas.network, name)
        self._replicas, self._clock, self.predecessor = replicas, replicas.clock, predecessor
        """The identity of the killed process whose lock file is on its machine, if any."""
        self._main, self._side = Loop(self._clock, self), Loop(self._clock, self)
        self.stop, self.identity = asyncio.Event(), None
        self.began, self.ended, self.pauses = self._clock.wall(), None, []
        self.has_closed_its_sockets = False
        self._main.create_task(self._run()).add_done_callback(self._exit)

    def freeze(self, seconds, only_main_thread=False):
        self.pauses.append((self._clock.wall(), self._clock.wall() + seconds))
        for loop in [self._main] if only_main_thread else [self._main, self._side]:
            loop.frozen_until = max(loop.frozen_until, self._clock.now + seconds)

    def kill(self, with_machine=False):
        """End it between two callbacks. None of its code runs again."""
        if self.ended is None:
            self._main.is_dead = self._side.is_dead = True
            self.ended, self.has_closed_its_sockets = self._clock.wall(), not with_machine
            self.break_watches()
            self._replicas.replace(None if with_machine else self.identity)

    async def _run(self):
        side, lease_api = SideThread(), MemoryApi(self, election.CALL_TIMEOUT)
        side._loop = self._side
        failover = Failover(election.Election(lease_api, election.USUAL_LEASE), side)
        self.identity = failover.election.identity
        async with side.entered(failover.election):
            await Controller(
                MemoryApi(self, may_write=failover.may_act),
                Scope(),
                Settings(),
                self._replicas.collector,
                SignalSettings(),
                HardwareSettings("unused", None, None, 0),
                failover,
                self._replicas.history.settings,
                ACTIVATOR,
            ).run(self.stop)

    def _exit(self, task):
        if (error := task.exception()) and not isinstance(error, election.LeaseLost):
            self._clock.fail(error)
        self.kill()


class History:
    """The database that all replicas share. It is a real SQLite file, and can be down."""

    def __init__(self, clock, path):
        self.path = path
        self.settings = HistorySettings(f"sqlite:///{path}", parse_duration(DEFAULT_RETENTION))
        self.down_until, self.commits_while_down = 0.0, False
        transaction = Database._transaction

        @contextmanager
        def failing(database):
            is_down = clock.now < self.down_until
            if not is_down or self.commits_while_down:
                with transaction(database) as connection:
                    yield connection
            if is_down:
                raise HistoryUnavailable("the connection to the database was lost")

        def without_syncing(connection, _):
            connection.execute("PRAGMA synchronous=OFF")

        Database._transaction = failing
        sqlalchemy.event.listen(sqlalchemy.Engine, "connect", without_syncing)


class Replicas:
    """Keeps two processes running, as their Deployment would."""

    def __init__(self, clock, network, collector, history):
        self.clock, self.network, self.collector, self.history = clock, network, collector, history
        self.all = []
        election.datetime = VirtualDatetime
        liveness_lock.locked, liveness_lock.remove = nullcontext, lambda _: None
        liveness_lock.has_died_here = lambda it: (
            it == asyncio.get_running_loop().process.predecessor
        )

    def start(self, predecessor=None):
        self.all.append(Process(self, f"gpuyard-{len(self.all)}", predecessor))

    def replace(self, predecessor):
        self.network.loop.call_later(self.network.chance.uniform(1, 6), self.start, predecessor)

    @property
    def running(self):
        return [each for each in self.all if each.ended is None]

    @property
    def holder(self):
        """Return the identity in the Lease, or None."""
        lease = self.network.server["leases"].objects.get(("kube-system", "gpuyard"))
        return lease and lease["spec"].get("holderIdentity")

    @property
    def leader(self):
        return next((it for it in self.running if it.identity == (self.holder or "")), None)
