"""How far a long run has got: bars on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.markup import escape
from rich.progress import Progress, TaskID

from gpuyard.cli.console import errors, printable
from gpuyard.model.units import format_duration, some
from gpuyard.replay.workers import Watcher

_FIRST_LINE_AFTER, _LINE_EVERY = 5.0, 20.0
_REDRAW_EVERY = 0.1
_MOST_BARS = 8


class Lines:
    """Prints a line on stderr now and then. A short run prints none."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._began = clock, clock()
        self._next_at = self._began + _FIRST_LINE_AFTER

    def __call__(self, running: dict[str, float], whole: float) -> None:
        if (now := self._clock()) >= self._next_at:
            self._next_at = now + _LINE_EVERY
            tasks = some(f"{share:.0%} of {name}" for name, share in running.items())
            spent = format_duration(now - self._began)
            errors.print(printable(f"gpuyard: {whole:.0%} done after {spent}. Running: {tasks}"))


class _Bars:
    """Draws a bar for the whole run, and one for each task that is running."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._whole = progress, progress.add_task("In all", total=1)
        self._bars: dict[str, TaskID] = {}
        self._next_at = 0.0

    def __call__(self, running: dict[str, float], whole: float) -> None:
        if (now := time.monotonic()) < self._next_at:
            return
        self._next_at = now + _REDRAW_EVERY
        for name in self._bars.keys() - running.keys():
            self._progress.remove_task(self._bars.pop(name))
        for name, share in list(running.items())[:_MOST_BARS]:
            if name not in self._bars:
                self._bars[name] = self._progress.add_task(escape(printable(name)), total=1)
            self._progress.update(self._bars[name], completed=share)
        self._progress.update(self._whole, completed=whole, refresh=True)


@contextmanager
def showing_progress() -> Iterator[Watcher]:
    if not errors.is_terminal:
        yield Lines()
        return
    # With no thread of its own to redraw it, since workers are forked meanwhile.
    with Progress(console=errors, transient=True, auto_refresh=False) as progress:
        yield _Bars(progress)
