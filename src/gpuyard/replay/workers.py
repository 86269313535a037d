"""Replays side by side on the machine's cores. One that fails or is killed spares the others."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from gpuyard.errors import GpuyardError
from gpuyard.replay.logged import collected

T = TypeVar("T")

Step = Callable[[], object]
"""What a task calls for each step of its progress."""
Watcher = Callable[[dict[str, float], float], object]
"""Is told how far each task that runs has got, and how far all have, from 0 to 1."""

# A forked worker shares the scenario with its parent, so that is neither copied nor read again.
_CONTEXT = multiprocessing.get_context("fork")
_POLL_SECONDS = 0.2
_STEPS_BETWEEN_REPORTS = 16


class Task(NamedTuple, Generic[T]):
    """One replay, with the number of steps that it expects to take."""

    name: str
    steps: int
    run: Callable[[Step], T]


class Result(NamedTuple, Generic[T]):
    """What a task returned, or why it did not, and the warnings that it logged."""

    value: T | GpuyardError
    warnings: list[str]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run_all(tasks: Sequence[Task[T]], workers: int, watch: Watcher) -> list[Result[T]]:
    """Return the tasks' results in their order. With one worker, they run in this process."""
    batch = _Batch(tasks, watch)
    if min(workers, len(tasks)) > 1:
        batch.run_in_processes(workers)
    else:
        batch.run_here()
    return [batch.results[number] for number in range(len(tasks))]


class _Batch(Generic[T]):
    def __init__(self, tasks: Sequence[Task[T]], watch: Watcher) -> None:
        self._tasks, self._watch = tasks, watch
        self._steps = _CONTEXT.RawArray("q", len(tasks))
        self._running: dict[Connection, tuple[int, BaseProcess]] = {}
        self.results: dict[int, Result[T]] = {}

    def run_here(self) -> None:
        def step(number: int) -> None:
            self._step(number)
            if self._steps[number] % _STEPS_BETWEEN_REPORTS == 0:
                self._report([number])

        for number, task in enumerate(self._tasks):
            self._report([number])
            self.results[number] = _attempt(task, partial(step, number))
            gc.collect()  # A simulation has cycles, and would stay beside the next one.

    def run_in_processes(self, workers: int) -> None:
        waiting = deque(range(len(self._tasks)))
        try:
            while waiting or self._running:
                while waiting and len(self._running) < workers:
                    self._start(waiting.popleft())
                self._report([number for number, _ in self._running.values()])
                ready = wait(list(self._running), _POLL_SECONDS)
                for pipe in [each for each in self._running if each in ready]:
                    self._collect(pipe)
        finally:
            for _, process in self._running.values():
                process.kill()
                process.join()

    def _start(self, number: int) -> None:
        receiver, sender = _CONTEXT.Pipe(duplex=False)
        step = partial(self._step, number)
        process = _CONTEXT.Process(target=_work, args=(self._tasks[number], step, sender))
        # The worker inherits this mask, so that Ctrl-C reaches only its parent, which ends it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            process.start()
            self._running[receiver] = number, process
        finally:
            sender.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _collect(self, pipe: Connection) -> None:
        number, process = self._running[pipe]
        try:
            self.results[number] = pipe.recv()
        except (EOFError, OSError):
            process.join()
            self.results[number] = Result(GpuyardError(_how_it_died(process.exitcode or 0)), [])
        process.join()
        self._running.pop(pipe)
        pipe.close()

    def _step(self, number: int) -> None:
        self._steps[number] += 1

    def _report(self, running: list[int]) -> None:
        shares = {it: min(self._steps[it] / (self._tasks[it].steps or 1), 1.0) for it in running}
        whole = (len(self.results) + sum(shares.values())) / len(self._tasks)
        self._watch({self._tasks[number].name: share for number, share in shares.items()}, whole)


def _work(task: Task[T], step: Step, sender: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sender.send(_attempt(task, step))


def _end_with_parent() -> None:
    """A parent that is killed cannot end its workers."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _attempt(task: Task[T], step: Step) -> Result[T]:
    with collected() as warnings:
        try:
            return Result(task.run(step), warnings)
        except GpuyardError as error:
            return Result(error, warnings)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(frame.filename).name}:{frame.lineno}"
            return Result(GpuyardError(f"{error!r} at {where}, a fault in gpuyard"), warnings)


def _how_it_died(code: int) -> str:
    if code == -signal.SIGKILL:
        return "its process was killed. If memory ran out, try fewer --workers"
    return f"its process ended with {signal.strsignal(-code) if code < 0 else f'status {code}'}"
