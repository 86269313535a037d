"""The warnings that are logged during a replay, which its results repeat."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.messages:
            self.messages.append(message)


@contextmanager
def collected() -> Iterator[list[str]]:
    """Yield a list that gathers the block's distinct warnings, in place of their being shown."""
    ours, collector = logging.getLogger("gpuyard"), _Collector()
    handlers, propagates = ours.handlers, ours.propagate
    ours.handlers, ours.propagate = [collector], False
    try:
        yield collector.messages
    finally:
        ours.handlers, ours.propagate = handlers, propagates


class Warnings(list[str]):
    """The warnings of one command. Each is shown once, when it is added."""

    def add(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self:
                self.append(message)
                log.warning("%s", message)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Add the block's warnings, even if it fails, since they may tell why it did."""
        messages: list[str] = []
        try:
            with collected() as messages:
                yield
        finally:
            self.add(messages)
