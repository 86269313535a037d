"""Adding decisions to the plan, and assuming in the cache that they will be carried out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gpuyard.engine.cache.nominations import Nomination, as_nominated
from gpuyard.engine.cache.running_columns import awaited_until
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.preemption import (
    Victim,
    counted_evictions,
    eviction_account,
    overrides_pdbs,
)
from gpuyard.engine.solvers.preemption import PreemptionScenario
from gpuyard.engine.solvers.topology import in_rank_order
from gpuyard.engine.util import tuning
from gpuyard.model.actions import Action, End, Evict, Start
from gpuyard.model.layouts import RepartitionRecord, Stage
from gpuyard.model.pause import Pause
from gpuyard.model.pods import Phase, Pod

_REPARTITION_STREAK_ENDS_AFTER = tuning.HOUR


def start(
    cycle: Cycle, workload: Workload, placed: list[Pod], backfills: Iterable[str] = ()
) -> None:
    """Bind pods to their nodes. Virtual pods are nominated to them instead."""
    if placed[0].is_virtual:
        nominate(cycle, workload, placed, cycle.now, [])
        return
    cache, history = cycle.cache, workload.history
    if not workload.running:
        history.note_first_start(cycle.now)
    if workload.disruption.protected and (workload.is_protected or not workload.running):
        history.set_protection(workload.milli_gpu + sum(pod.milli_gpu for pod in placed))
    history.note_start(backfills)
    cache.nominations.release(workload)
    bind(cycle, in_rank_order(cycle.framework, placed))


def bind(cycle: Cycle, placed: list[Pod]) -> None:
    for pod in placed:
        cycle.cache.pods.put(pod, cycle.now)
    cycle.note_bound(placed)
    cycle.plan.append(Start(tuple(placed)))


def nominate(
    cycle: Cycle, workload: Workload, placed: list[Pod], deadline: float, awaited: list[str]
) -> None:
    """Keep nodes for a workload until the pods `awaited` have gone, or until a deadline."""
    is_virtual = placed[0].is_virtual
    if is_virtual:
        cycle.cache.services.remove_virtual(workload, cycle.now)
        deadline = max(deadline, cycle.now + tuning.TIME_TO_CREATE)
    cycle.pods_left -= len(placed)
    pods = as_nominated(placed)
    cycle.cache.nominations.add(Nomination(workload, pods, deadline, awaited, is_virtual))


def nominate_replacements(
    cycle: Cycle,
    workload: Workload,
    placed: list[Pod],
    gone_by: float,
    awaited: list[str],
    is_partial: bool = False,
) -> None:
    """Keep nodes for the pods that an owner will create in place of evicted ones."""
    deadline, pods = gone_by + tuning.TIME_TO_RECREATE, as_nominated(placed)
    cycle.cache.nominations.add(
        Nomination(workload, pods, deadline, awaited, awaits_creation=True, is_partial=is_partial)
    )


def evict(cycle: Cycle, eviction: Evict) -> None:
    """Evict pods of one workload on their own queue's behalf."""
    uids = [pod.uid for pod in _evict(cycle, eviction)]
    cycle.cache.rate_limiter.charge_evictions(eviction.pods[0].leaf_queue, uids, cycle.now)


def end(cycle: Cycle, ending: End) -> None:
    for pod in (each for each in ending.pods if each.assignment):
        cycle.cache.pods.put(_terminating(pod, None, cycle.now), cycle.now)
    cycle.plan.append(ending)


def preempt(cycle: Cycle, scenario: PreemptionScenario) -> None:
    """Evict a scenario's victims, begin its repartitions, and nominate those who get nodes."""
    cache, workload = cycle.cache, scenario.unit.workload
    _begin_repartitions(cycle, scenario)
    evict_victims(cycle, scenario, scenario.victims)
    victims = (cache.pods.by_uid[pod.uid] for each in scenario.victims for pod in each.pods)
    terminating = [pod for pod in victims if pod.occupies_node]
    awaited, deadline = [pod.uid for pod in terminating], _deadline(cycle, scenario, terminating)
    nominate(cycle, workload, scenario.placed, deadline, awaited)
    workload.history.note_preemption(cycle.now)

    moved: dict[Workload, list[Pod]] = defaultdict(list)
    for pod in scenario.moved:
        moved[cache.workloads.of_pod[pod.uid]].append(pod)
    for mover, pods in moved.items():
        nominate_replacements(cycle, mover, pods, deadline, awaited)


def evict_victims(
    cycle: Cycle, scenario: PreemptionScenario, victims: Sequence[Victim], message: str = ""
) -> None:
    """Evict some of a scenario's victims, and cap the grace periods that are too long."""
    cache, preemptor, evicted = cycle.cache, scenario.unit.workload, list[Pod]()
    placed = tuple(pod for pod in scenario.placed if not pod.is_virtual)
    name = f"{scenario.placed[0].namespace}/{preemptor.name}"
    may_hurry = Pause.EVICTIONS not in cache.rate_limiter.paused
    for victim in victims:
        pods, grace = tuple(victim.pods), _capped_grace(cycle, victim, preemptor)
        whom = preemptor.named_to(pods[0].namespace)
        if policy := victim.policy:
            overrides = overrides_pdbs(cache, victim, scenario.blocked_for)
            overrides = overrides and any(map(cache.pdbs.covers, pods))
            words = message or f"Its capacity goes to {whom}, {policy.explanation}."
            eviction = Evict(
                pods, policy.code, words, preemptor.key, overrides, grace, placed, name
            )
            evicted += _evict(cycle, eviction)
            if backoff := policy.backoff_for(pods[0]):
                cache.workloads.of_pod[pods[0].uid].history.back_off_until(cycle.now + backoff)
        elif grace is not None and pods[0].managed and may_hurry:
            words = f"It is stopping already, and its capacity goes to {whom}."
            cache.pods.put(_terminating(pods[0], grace, cycle.now), cycle.now)
            cycle.plan.append(
                Evict(
                    pods, "GracePeriodShortened", words, preemptor.key, False, grace, placed, name
                )
            )
    if evicted:
        preemptor.history.note_victims_evicted(cycle.now, cache.workloads.seen)
        cycle.victims += evicted
    uids = [pod.uid for pod in counted_evictions(scenario.unit, evicted)]
    cache.rate_limiter.charge_evictions(eviction_account(scenario.unit, victims), uids, cycle.now)


def _evict(cycle: Cycle, eviction: Evict) -> list[Pod]:
    """Return the pods that are told to stop. One that this plan would bind is just not bound."""
    cache, now = cycle.cache, cycle.now
    unbound = {pod.uid for pod in eviction.pods} & cycle.started
    running = [pod for pod in eviction.pods if pod.uid not in unbound]
    cache.workloads.of_pod[eviction.pods[0].uid].history.note_eviction(now, bool(running))
    for pod in eviction.pods:
        if pod.uid in unbound:
            cache.pods.put(replace(pod, assignment=None, started=None), now)
        else:
            cache.pdbs.assume_evicted(pod)
            cache.pods.put(_terminating(pod, eviction.grace, now), now)
    cycle.plan.append(eviction)
    if unbound:
        cycle.started -= unbound
        cycle.plan = [it for each in cycle.plan if (it := _without(each, unbound))]
    return running


def _begin_repartitions(cycle: Cycle, scenario: PreemptionScenario) -> None:
    for name, layout in scenario.layouts.items():
        record = RepartitionRecord(layout=layout, stage=Stage.DRAINING, since=cycle.now)
        if last := cycle.cache.partitions.latest.get(name):
            is_streak = cycle.now < last.since + _REPARTITION_STREAK_ENDS_AFTER
            record = replace(
                record, streak=last.streak + 1 if is_streak else 0, failures=last.failures
            )
        cycle.cache.nodes.set_repartition(name, record, cycle.now)


def _deadline(cycle: Cycle, scenario: PreemptionScenario, terminating: list[Pod]) -> float:
    """Return when a preemptor gives its nomination up."""
    cache = cycle.cache
    deadline = max(map(awaited_until, terminating), default=cycle.now + tuning.OVERDUE_AFTER)
    if terminating and cache.quota.has_queues:
        # Nominated capacity cannot be reclaimed, so it comes up for other queues now and then.
        longest = max(cache.quota.leaf(pod.leaf_queue).max_grace for pod in terminating)
        deadline = min(deadline, cycle.now + longest + tuning.OVERDUE_AFTER)
    if not cache.partitions.under_way.isdisjoint(pod.node for pod in scenario.placed):
        deadline += cache.settings.repartition_timeout
    return deadline


def _capped_grace(cycle: Cycle, victim: Victim, preemptor: Workload) -> float | None:
    """Return the grace period of a victim that would have another queue wait for too long."""
    quota, queue = cycle.cache.quota, victim.pods[0].leaf_queue
    most = quota.leaf(queue).max_grace
    is_capped = quota.has_queues and queue != preemptor.queue
    return most if is_capped and any(pod.disruption.grace > most for pod in victim.pods) else None


def _terminating(pod: Pod, most_grace: float | None, now: float) -> Pod:
    """Return a pod that is told to stop. A grace period counts from when it was first told."""
    grace = pod.disruption.grace if most_grace is None else min(most_grace, pod.disruption.grace)
    told_at = now if pod.leaves_by is None else pod.leaves_by - pod.disruption.grace
    disruption, leaves_by = replace(pod.disruption, grace=grace), max(now, told_at + grace)
    return replace(pod, phase=Phase.TERMINATING, disruption=disruption, leaves_by=leaves_by)


def _without(action: Action, uids: set[str]) -> Action | None:
    if not isinstance(action, Start | Evict):
        return action
    pods = tuple(pod for pod in action.pods if pod.uid not in uids)
    return replace(action, pods=pods) if pods else None
