"""The margin on a service's capacity, which follows how much of its error budget is spent."""

import math

FIRST_HEADROOM, MOST_HEADROOM = 0.08, 0.6
_BUDGET_TO_SPEND = 0.6
_CHANGE_AN_HOUR, _MOST_RISE_AT_ONCE = 0.01, 0.04
"""Misses come in lumps, and a stronger answer to each would only add cost."""
_FIRST_FALL_AN_HOUR = 0.03
"""It falls faster until it has once gone too low."""
_A_FEW, _SCATTERED_GAIN, _MOST_FOR_SCATTERED = 3, 0.5, 0.25
_HALF_LIFE = 1200.0
_FAR_OVER_BUDGET, _CALM_BETWEEN_EPISODES, _MORE_THAN_ONCE = 10, 60.0, 1.2


class Headroom:
    """A share to add to the work, which settles where misses use most of the error budget."""

    def __init__(self, budget: float) -> None:
        self._budget = budget
        self.share = FIRST_HEADROOM
        self._seconds = self._work = self._missed = self._risen = self._episodes = 0.0
        self._judged = self._scattered = self._a_few = 0.0
        self._calm_for, self._fall_an_hour = math.inf, _FIRST_FALL_AN_HOUR

    @property
    def missed(self) -> float:
        """Return the share of the recent work that missed the target."""
        return min(self._missed / self._work, 1.0) if self._work else 0.0

    @property
    def for_scattered_misses(self) -> float:
        """Return a further share for misses that come a few at a time, as from long prompts.

        They fall only slowly with more replicas, so `share` would take hours to answer them.
        """
        allowed = _BUDGET_TO_SPEND * self._budget * self._judged
        excess = (self._scattered - allowed) / (allowed + self._a_few) if allowed else 0.0
        return min(max(_SCATTERED_GAIN * excess, 0.0), _MOST_FOR_SCATTERED)

    @property
    def keeps_missing(self) -> bool:
        """Return whether the budget is overspent, and not by a single surprise."""
        return self._episodes > _MORE_THAN_ONCE and self.missed > 2 * self._budget

    def add(
        self, seconds: float, work: float, missed: float, request: float, could_help: bool
    ) -> None:
        """Take in a round's work and the part of it that missed. `request` is one's work.

        Misses that no headroom would have spared must not raise it, which `could_help` says.
        """
        kept = math.pow(0.5, seconds / _HALF_LIFE)
        self._seconds = kept * self._seconds + seconds
        self._work, self._missed = kept * self._work + work, kept * self._missed + missed
        self._risen, self._episodes = kept * self._risen, math.sqrt(kept) * self._episodes
        if missed > _FAR_OVER_BUDGET * self._budget * work:
            self._note_episode()
        else:
            self._calm_for += seconds
        self._judged, self._scattered = kept * self._judged, kept * self._scattered
        if could_help and self._work:
            self._a_few = _A_FEW * request
            self._judged += work
            self._scattered += min(missed, self._a_few)
            excess = missed / (_BUDGET_TO_SPEND * self._budget) - work
            self._adjust(excess / self._work * self._seconds / 3600)

    def _note_episode(self) -> None:
        if self._calm_for >= _CALM_BETWEEN_EPISODES:
            self._episodes += 1
        if self.share < FIRST_HEADROOM / 2:
            self._fall_an_hour = _CHANGE_AN_HOUR
        self._calm_for = 0.0

    def _adjust(self, hours: float) -> None:
        """Follow an excess of misses, given as the hours for which it uses up their allowance."""
        if hours > 0:
            change = min(_CHANGE_AN_HOUR * hours, _MOST_RISE_AT_ONCE - self._risen)
            self._risen += change
        else:
            change = self._fall_an_hour * hours
        self.share = min(max(self.share + change, 0.0), MOST_HEADROOM)
