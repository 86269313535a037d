"""One measure of work for requests of any length."""

from collections.abc import Sequence

from gpuyard.engine.autoscaling.activity import Activity
from gpuyard.model.services import Role

# The weights of a prompt token and an output token.
# Generating a token costs a GPU about three times as much as reading one.
_WEIGHTS = {Role.UNIFIED: (1.0, 3.0), Role.PREFILL: (1.0, 0.0), Role.DECODE: (0.0, 3.0)}
_HALF_LIFE = 60.0


class TokenLoad:
    """Measures work in weighted tokens, or else in requests answered, or else in those running."""

    def __init__(self, role: Role) -> None:
        self._prompt_weight, self._output_weight = _WEIGHTS[role]
        self._counts_tokens = self._counts_requests = False
        self._in_service = self._finished = 0.0
        self._prompts = self._admitted = self._outputs = self._answered = 0.0

    def served(self, activity: Activity) -> float:
        """Return the work a second that a replica did."""
        if activity.prompt_tokens is None and activity.output_tokens is None:
            return activity.running if activity.finished is None else activity.finished
        prompts, outputs = activity.prompt_tokens or 0.0, activity.output_tokens or 0.0
        return self._prompt_weight * prompts + self._output_weight * outputs

    def arriving(self, activity: Activity) -> float:
        """Return the work a second that arrived: served, piled up or turned away."""
        unserved = (activity.waiting_growth + activity.abandoned) * (self.per_request or 0.0)
        half_done = activity.running_growth * self._output_per_request / 2
        return self.served(activity) + unserved + half_done

    @property
    def per_request(self) -> float | None:
        """Return the work in a mean request, or None while that is unknown."""
        if not self._counts_tokens:
            return 1.0 if self._counts_requests else None
        if self._admitted <= 0:
            return None
        prompt = self._prompt_weight * self._prompts / self._admitted
        return (prompt + self._output_per_request) or None

    @property
    def answer_time(self) -> float:
        """Return the seconds for which a request usually runs, by Little's law."""
        return self._in_service / self._finished if self._finished else 0.0

    def learn_answer_time(self, activities: Sequence[Activity]) -> None:
        kept = 0.5 ** (activities[0].seconds / _HALF_LIFE)
        self._in_service = kept * self._in_service + sum(each.running for each in activities)
        self._finished = kept * self._finished + sum(each.finished or 0.0 for each in activities)

    def learn_sizes(self, activities: Sequence[Activity]) -> None:
        kept = 0.5 ** (activities[0].seconds / _HALF_LIFE)
        counted = [each for each in activities if each.finished is not None]
        self._counts_requests |= bool(counted)
        self._counts_tokens |= any(each.output_tokens is not None for each in activities)
        if not any(each.finished or each.running_growth > 0 for each in counted):
            return
        finished = sum(each.finished or 0.0 for each in counted)
        begun = sum(each.running_growth for each in counted)
        self._prompts = kept * self._prompts + sum(each.prompt_tokens or 0.0 for each in counted)
        self._outputs = kept * self._outputs + sum(each.output_tokens or 0.0 for each in counted)
        self._admitted = kept * self._admitted + max(finished + begun, finished / 2)
        self._answered = kept * self._answered + max(finished + begun / 2, finished / 2)

    @property
    def _output_per_request(self) -> float:
        return self._output_weight * self._outputs / self._answered if self._answered > 0 else 0.0
