"""What is known of a service on each GPU model, and which model it should run on."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

from gpuyard.engine.autoscaling.activity import Activity

_NEEDS_KEPT = 60
_LEAST_SECONDS, _LEAST_REQUESTS = 60.0, 50.0
_HALF_LIFE = 3600.0
_LARGEST_RATIO = 100.0


class Ranking(NamedTuple):
    """GPU models with the cheapest for each request first. It is empty where there is no choice."""

    owned: tuple[str, ...] = ()
    rented: tuple[str, ...] = ()

    def place_of(self, model: str | None, is_rented: bool) -> int:
        models = self.rented if is_rented else self.owned
        return models.index(model) if model in models else len(models)


class Move(NamedTuple):
    """Replicas that are added on one GPU model, to try it or to take over from dearer ones."""

    model: str
    is_trial: bool
    replicas: int
    """The service keeps at least so many until the move ends."""
    deadline: float
    why: str


@dataclass(slots=True)
class _Tally:
    """Sums over time for the mean replica on one model, while another model served beside it."""

    seconds: float = 0.0
    requests: float = 0.0
    in_flight: float = 0.0

    def add(self, activities: Sequence[Activity]) -> None:
        seconds = activities[0].seconds
        kept, share = 0.5 ** (seconds / _HALF_LIFE), seconds / len(activities)
        self.seconds = kept * self.seconds + seconds
        self.requests = kept * self.requests + share * sum(it.finished or 0 for it in activities)
        self.in_flight = kept * self.in_flight + share * sum(it.in_flight for it in activities)

    @property
    def is_telling(self) -> bool:
        """Return whether it is long enough, and its figures, which a tenant reports, are sound."""
        is_sound = all(1e-9 < each < 1e15 for each in (self.requests, self.in_flight))
        return is_sound and self.seconds >= _LEAST_SECONDS

    @property
    def speed(self) -> float:
        """Return requests over requests in flight, less the part that is owed to crowding.

        So it holds at a light load, and whether a balancer evens out the one or the other.
        """
        in_flight = self.in_flight / self.seconds
        return self.requests / self.seconds * math.sqrt(1 + in_flight) / in_flight


class GpuMix:
    """One service's record of its GPU models, and the move that is under way."""

    def __init__(self) -> None:
        self.ranking = Ranking()
        self.move: Move | None = None
        self.needs: deque[float] = deque(maxlen=_NEEDS_KEPT)
        """The work a second that it needed at each of the last reviews."""
        self.reviewed_at = self.moved_at = -math.inf
        self.moves = 0
        """How many moves have come close together."""
        self.is_move_due = False
        self._tallies: dict[tuple[str, str], _Tally] = defaultdict(_Tally)
        self._tallied_at = -math.inf

    def observe(self, at: float, by_model: Mapping[str, Sequence[Activity]]) -> None:
        """Compare the models that served side by side. A backlog would hide how fast one is."""
        if at <= self._tallied_at:
            return
        self._tallied_at = at
        calm = [it for it, own in by_model.items() if all(a.waiting <= a.running + 1 for a in own)]
        for model, other in permutations(calm, 2):
            self._tallies[model, other].add(by_model[model])

    def speed_ratio(self, model: str, other: str) -> float | None:
        """Return how many times as fast one model is as another, if that has been measured."""
        own, theirs = self._tallies.get((model, other)), self._tallies.get((other, model))
        if not (own and theirs and own.is_telling and theirs.is_telling):
            return None
        if own.requests + theirs.requests < _LEAST_REQUESTS:
            return None
        return min(max(own.speed / theirs.speed, 1 / _LARGEST_RATIO), _LARGEST_RATIO)

    def note_review(self, ranking: Ranking, now: float) -> None:
        self.ranking, self.reviewed_at, self.is_move_due = ranking, now, any(ranking)

    def note_considered(self) -> None:
        self.is_move_due = False

    def begin(self, move: Move) -> None:
        self.move = move

    def end(self, now: float, moves: int) -> None:
        self.move, self.moved_at, self.moves, self.reviewed_at = None, now, moves, -math.inf
