"""Second looks at a reclaim that would cost borrowers their long runs."""

from gpuyard.engine.actions.pending.attempt import Attempt
from gpuyard.engine.framework.preemption import PreemptionPolicy
from gpuyard.engine.plugins import backfill
from gpuyard.engine.plugins.preemption.moves import MoveCheaperWork
from gpuyard.engine.solvers.preemption import PreemptionScenario, find_preemption
from gpuyard.engine.util import tuning
from gpuyard.model.pods import Pod
from gpuyard.model.resources import CARD


def cheapest(
    attempt: Attempt, found: PreemptionScenario, policies: list[PreemptionPolicy]
) -> PreemptionScenario:
    """Return the scenario that was found, or another that is as quick and loses far less."""
    cycle, unit, ignorable = attempt.cycle, attempt.unit, attempt.ignorable
    if not (policies[0].reclaims and _is_dear(found)):
        return found
    # A queue must not keep GPUs idle for its large work, and reclaim others for the rest.
    if saved := backfill.saved_for_own_queue(cycle, unit):
        both = {pod.uid: pod for pod in (*ignorable, *saved)}
        found = _or_cheaper(attempt, found, policies, list(both.values()))
    if _is_dear(found) and unit.milli_gpu > CARD and len(policies) == 1:
        move = MoveCheaperWork(cycle, unit, found.longest_grace)
        if len(move.slots):
            found = _or_cheaper(attempt, found, [*policies, move], ignorable)
    return found


def _is_dear(scenario: PreemptionScenario) -> bool:
    return scenario.loss > tuning.DEAR_RECLAIM * scenario.unit.milli_gpu / CARD


def _or_cheaper(
    attempt: Attempt,
    found: PreemptionScenario,
    policies: list[PreemptionPolicy],
    without: list[Pod],
) -> PreemptionScenario:
    other = find_preemption(attempt.cycle, attempt.unit, policies, without)
    is_as_quick = other is not None and other.longest_grace <= found.longest_grace
    return other if other and is_as_quick and 2 * other.loss < found.loss else found
