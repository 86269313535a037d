"""What is asked of every scheduler: to start, to have teams, and to take work in its own terms."""

import asyncio
import signal
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, NamedTuple

from benchmarks.plane import PODS
from gpuyard.documents import Manifest
from gpuyard.kube.client.rest import ApiError
from gpuyard.sandbox.cluster import Sandbox
from gpuyard.sandbox.processes import Process
from tests.support.peers import Peers

NO_RATE_LIMIT = 100_000
# With less, a scheduler takes a whole core from its own binder and the API server.
_SHORTEST_PERIOD = 0.02


class Team(NamedTuple):
    """A queue that may borrow. Amounts are GPUs."""

    name: str
    guarantee: int
    limit: int | None = None


class Setup(NamedTuple):
    """What an operator would set for one cluster."""

    teams: Sequence[Team]
    unowned: int = 0
    """The GPUs that are nobody's guarantee."""
    period: float = 1.0
    """The seconds between two cycles of a scheduler that runs by the clock."""
    speed: float = 1.0
    """Every timer runs this many times as fast, `period` too."""
    may_fill_up: bool = True
    """If not, a scheduler that admits by quota need not look at nodes."""
    uses_option: bool = False
    """Whether a peer runs with its `option`."""

    @property
    def real_period(self) -> str:
        return f"{max(self.period / self.speed, _SHORTEST_PERIOD):f}s"


class Work(NamedTuple):
    """Pods that name no scheduler yet. With a `minimum` they are a gang."""

    name: str
    team: str
    pods: Sequence[Manifest]
    minimum: int | None = None
    checkpoint_interval: float | None = None
    is_recreated: bool = False
    """Whether an owner makes its pods anew after an eviction."""


class Scheduler(ABC):
    """A scheduler's processes on one control plane. All work is in the namespace `default`."""

    name: ClassVar[str]
    """In small letters, also its folder among the peers."""
    programs: ClassVar[tuple[str, ...]] = ()
    """The binaries in that folder."""
    option: ClassVar[str] = ""
    """A setting that changes whom it evicts, and that operators differ on."""
    scheduler_name: ClassVar[str]
    groups: ClassVar[str | None] = None
    """The path of the objects that stand for its gangs."""

    def __init__(self, sandbox: Sandbox, peers: Path, setup: Setup) -> None:
        self.sandbox, self.setup, self._peers = sandbox, setup, peers
        self.processes: list[Process] = []
        """The one that decides comes first."""

    @classmethod
    def lacking(cls, peers: Path) -> Path | None:
        files = (peers / cls.name.lower() / each for each in (*cls.programs, "VERSION"))
        return next((each for each in files if not each.is_file()), None)

    @classmethod
    def version(cls, peers: Path) -> str:
        return (peers / cls.name.lower() / "VERSION").read_text().strip()

    @abstractmethod
    async def start(self) -> None:
        """Start its processes, and make the teams' queues."""

    @abstractmethod
    def metadata(self, work: Work) -> Manifest:
        """Return the labels and annotations that put a pod in its queue and its gang."""

    def group(self, work: Work) -> Manifest | None:
        """Return the object that a gang's owner must make before its pods."""
        return None

    def adopt(self, work: Work, pod: Manifest) -> Manifest:
        """Return one of the work's pods as this scheduler's users would write it."""
        own = pod["metadata"]
        added = {part: own.get(part, {}) | keys for part, keys in self.metadata(work).items()}
        spec = pod["spec"] | {"schedulerName": self.scheduler_name}
        return pod | {"metadata": own | added, "spec": spec}

    async def submit(self, work: Work) -> list[bytes]:
        """Create the work, and return its pods as they were stored."""
        if work.minimum and self.groups and (group := self.group(work)):
            await self.sandbox.api.post(self.groups, group)
        return await self.add_pods(work)

    async def add_pods(self, work: Work) -> list[bytes]:
        """Create only the pods, as an owner does in place of those that were evicted."""
        posts = (self.sandbox.api.post(PODS, self.adopt(work, each)) for each in work.pods)
        return await asyncio.gather(*posts)

    async def remove(self, work: Work) -> None:
        """Delete the work at once, with whatever the garbage collector would delete later."""
        await self.remove_pods(work)
        if work.minimum and self.groups:
            await self._delete(f"{self.groups}/{work.name}")

    async def remove_pods(self, work: Work) -> None:
        paths = [f"{PODS}/{each['metadata']['name']}" for each in work.pods]
        await asyncio.gather(*map(self._delete, paths))

    async def hold(self) -> None:
        """Keep it from deciding. Its other processes go on, and so may prepare new pods."""
        self.processes[0].handle.send_signal(signal.SIGSTOP)

    async def release(self) -> None:
        self.processes[0].handle.send_signal(signal.SIGCONT)

    async def _delete(self, path: str) -> None:
        with suppress(ApiError):  # It has gone already.
            await self.sandbox.api.delete(path, {"gracePeriodSeconds": 0})

    async def _define(self) -> None:
        found = Peers(self._peers, self.sandbox).documents(self.name.lower(), "ResourceDefinition")
        await self.sandbox.define(*found)

    def _run(self, program: str, flags: Mapping[str, object]) -> None:
        binary = self._peers / self.name.lower() / program
        given = (f"--{flag}={value}" for flag, value in flags.items())
        self.processes.append(self.sandbox._processes.start(program, binary, *given))
