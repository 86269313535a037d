"""What `gpuyard why` finds, from a child process, since it reads and indexes the whole cluster."""

import asyncio
import hashlib
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import msgspec
from aiohttp import web
from cachetools import TTLCache
from msgspec import Meta, Struct

from gpuyard.diagnose.findings import Report
from gpuyard.web.viewer import Viewer
from gpuyard.web.views.workloads import Words

_CHILD = "gpuyard.web.views.why_process"
_PATIENCE, _MOST_WAITING = 60.0, 4
_FRESH_FOR, _MOST_KEPT = 15.0, 64


class Cluster(Struct, frozen=True):
    """How the controller itself was told to find its cluster, and its scheduler's names."""

    kubeconfig: str | None
    context: str | None
    scheduler_names: frozenset[str]

    @classmethod
    def of(cls, kubeconfig: Path | None, context: str | None, names: frozenset[str]) -> "Cluster":
        return cls(None if kubeconfig is None else str(kubeconfig), context, names)


class Subject(Struct, frozen=True):
    """What `gpuyard why` is given: a namespace, and KIND/NAME."""

    namespace: Annotated[str, Meta(pattern=r"^[a-z0-9-]{1,63}\Z")]
    subject: Words


class Question(Struct, frozen=True):
    """What the child reads from its standard input. With a token, it acts as the bearer."""

    cluster: Cluster
    namespace: str
    subject: str
    token: str | None


class Answer(Struct, frozen=True):
    """What the child prints."""

    report: Report | None = None
    error: str | None = None


class Diagnoser:
    """Runs one diagnosis at a time, with the caller's own rights if the caller has a token."""

    def __init__(self, cluster: Cluster | None) -> None:
        self._cluster, self._running, self._waiting = cluster, asyncio.Lock(), 0
        self._kept: TTLCache[bytes, tuple[float, Answer]] = TTLCache(_MOST_KEPT, _FRESH_FOR)

    async def findings(self, viewer: Viewer, token: str | None, asked: Subject) -> dict[str, Any]:
        if not viewer.sees(asked.namespace):
            raise web.HTTPNotFound(text="you may not list the pods of that namespace\n")
        as_of, answer = time.time(), Answer(error="this process cannot run it for you")
        if self._cluster and (token or viewer.sees_all):
            question = Question(self._cluster, asked.namespace, asked.subject, token)
            as_of, answer = await self._answer(msgspec.json.encode(question))
        return {"asOf": as_of, "report": answer.report, "error": answer.error}

    async def _answer(self, question: bytes) -> tuple[float, Answer]:
        key = hashlib.sha256(question).digest()  # The question has the token, and so the caller.
        if kept := self._kept.get(key):
            return kept
        if self._waiting >= _MOST_WAITING:
            raise web.HTTPServiceUnavailable(text="too many diagnoses are under way\n")
        self._waiting += 1
        try:
            async with self._running:
                kept = self._kept.get(key) or (time.time(), await _ask_child(question))
                return self._kept.setdefault(key, kept)
        finally:
            self._waiting -= 1


async def _ask_child(question: bytes) -> Answer:
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", _CHILD, stdin=pipe, stdout=pipe, start_new_session=True
    )
    try:
        printed, _ = await asyncio.wait_for(child.communicate(question), _PATIENCE)
        return msgspec.json.decode(printed, type=Answer)
    except TimeoutError:
        return Answer(error=f"it did not finish in {_PATIENCE:g} s")
    except msgspec.DecodeError:
        return Answer(error="it has failed. The controller's log says why")
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()
