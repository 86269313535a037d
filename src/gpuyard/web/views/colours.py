"""The order in which queues get their colours, so that every tab gives a queue the same one."""

from gpuyard.model.queues import own_queue
from gpuyard.web.loop import Loop
from gpuyard.web.viewer import Viewer

_MOST_QUEUES = 5000


class Colours:
    """Numbers each queue when it is first seen, and never gives that number to another."""

    def __init__(self, loop: Loop) -> None:
        self._status = loop.informers.engine.status
        self._numbers: dict[str, int] = {}

    async def numbers(self, viewer: Viewer) -> dict[str, int]:
        """Return the number of each queue that holds GPUs. Declared queues get the first ones."""
        holding = self._status.billable_gpu().keys()
        new = holding - self._numbers.keys()
        for name in sorted(new, key=lambda it: (it.startswith(own_queue("")), it)):
            if len(self._numbers) < _MOST_QUEUES:
                self._numbers[name] = len(self._numbers)
        known = holding & self._numbers.keys()
        return {viewer.queue(name): self._numbers[name] for name in sorted(known)}
