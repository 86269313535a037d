"""Child processes that cannot outlive us, however we end."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from gpuyard.errors import GpuyardError
from gpuyard.history.settings import VARIABLE

# It leads the children's process group. Its input closes when we end, even by SIGKILL.
_WATCHDOG = 'read _; rm -rf "$0"; kill -KILL 0'
_TIME_TO_START = 90.0


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


class Process:
    """A child process, and the file that its output goes to."""

    def __init__(self, name: str, handle: subprocess.Popen[bytes], log: Path) -> None:
        self.name, self.handle, self.log = name, handle, log

    def kill(self) -> None:
        self.handle.kill()
        self.handle.wait()

    async def ended(self) -> int:
        while (code := self.handle.poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return code

    async def until(
        self, is_ready: Callable[[], Awaitable[bool]], seconds: float = _TIME_TO_START
    ) -> None:
        deadline = asyncio.get_running_loop().time() + seconds
        while not await is_ready():
            if self.handle.poll() is not None or asyncio.get_running_loop().time() > deadline:
                raise self.failure("did not start")
            await asyncio.sleep(0.05)

    def failure(self, what: str) -> GpuyardError:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-12:])
        return GpuyardError(f"{self.name} {what}. Its log ends:\n{tail}")


class Processes:
    """A private folder and the processes that work in it. Both go on exit."""

    def __enter__(self) -> Self:
        self.directory = Path(tempfile.mkdtemp(prefix="gpuyard-sandbox-"))
        self.started: list[Process] = []
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, self.directory], stdin=subprocess.PIPE, process_group=0
        )
        self.group = self._watchdog.pid
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self.started):
            process.kill()
        self._watchdog.communicate()
        shutil.rmtree(self.directory, ignore_errors=True)

    def start(self, name: str, *command: str | Path) -> Process:
        earlier = sum(each.name == name for each in self.started)
        log = self.directory / (f"{name}-{earlier + 1}.log" if earlier else f"{name}.log")
        self.started.append(process := Process(name, self.spawn(command, log), log))
        return process

    def spawn(self, command: Sequence[str | Path], log: Path) -> subprocess.Popen[bytes]:
        with log.open("wb") as output:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=self.environment,
                process_group=self.group,
            )

    @property
    def environment(self) -> dict[str, str]:
        """Return our environment, without what could lead to another cluster, history or proxy."""
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("KUBE", "ETCD", VARIABLE))
            and not name.upper().endswith("_PROXY")
        }
        return kept | {
            "KUBECONFIG": str(self.directory / "kubeconfig"),
            "KUBECACHEDIR": str(self.directory / "cache"),
            "KUBERC": "off",
        }
