"""Changes to the room that are made to see what comes of them, and then kept or undone."""

from typing import Self

from msgspec.structs import replace

from gpuyard.engine.room import Room
from gpuyard.model.pods import Pod, Seat


class Trial:
    """As a context manager, it undoes on exit whatever was not kept."""

    def __init__(self, room: Room, now: float) -> None:
        self.room = room
        self._now = now
        self._seated: list[Pod] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __len__(self) -> int:
        return len(self._seated)

    def seat(self, pod: Pod, row: int) -> None:
        """Put a pod on a node that is feasible for it."""
        room = self.room
        card = room.packer.card(pod.shape, row) if pod.shape.request.fraction else None
        volumes = room.storage.choose(pod, row) if pod.claims else None
        seat = Seat(room.fleet.name(row), card, volumes or ())
        seated = replace(pod, seat=seat, started=self._now)
        room.occupy(seated)
        self._seated.append(seated)

    def undo(self, back_to: int = 0) -> None:
        """Return to the moment when the trial had this length."""
        while len(self._seated) > back_to:
            self.room.vacate(self._seated.pop())

    def keep(self) -> tuple[Pod, ...]:
        seated, self._seated = self._seated, []
        return tuple(seated)
