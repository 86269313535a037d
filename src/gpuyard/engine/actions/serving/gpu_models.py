"""Choosing each service's GPU model by its cost for each request, and moving replicas to it."""

import math
from collections import defaultdict

from msgspec.structs import replace

from gpuyard.engine.actions import commit
from gpuyard.engine.actions.node_groups import node_claims
from gpuyard.engine.autoscaling.activity import Activity
from gpuyard.engine.autoscaling.replica import ReplicaState
from gpuyard.engine.cache.cache import Cache
from gpuyard.engine.cache.scheduling_unit import SchedulingUnit
from gpuyard.engine.cache.services.gpu_mix import Move, Ranking
from gpuyard.engine.cache.services.service import ScaledService
from gpuyard.engine.cache.workloads.workload import Workload
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.profile import Action
from gpuyard.engine.plugins.advance_reservations import most_surge, surging_service
from gpuyard.engine.solvers.allocation import find_placement
from gpuyard.engine.solvers.gpu_costs import Comparison, has_prices, owned_offers, rented_offers
from gpuyard.engine.solvers.provisioning import find_scale_up, groups_open_to
from gpuyard.engine.util import tuning
from gpuyard.model.gpus import GPU_MODEL
from gpuyard.model.pods import Pod, PodRequirements
from gpuyard.model.selectors import AnyOf

_REVIEW_EVERY = 30.0
_LEAST_SAVING = 0.06
_PAYS_BACK_IN = 6 * tuning.HOUR
_LONGEST_TRIAL = 600.0
_FIRST_PAUSE, _LONGEST_PAUSE = 300.0, 24 * tuning.HOUR
_MOST_AT_ONCE = 32


class RankGpuModels(Action):
    """Ranks the models for each service, which decides where replicas go and which go first."""

    def run(self, cycle: Cycle) -> bool:
        cache, now = cycle.cache, cycle.now
        is_priced = bool(cache.services.by_key) and has_prices(cache)
        for service in cache.services.by_key.values():
            mix = service.mix
            if not (is_priced or any(mix.ranking) or mix.move):
                continue
            if service.is_stale:
                _compare_speeds(service)
            if mix.move and _is_over(cycle, service, mix.move):
                _end_move(service, mix.move, now)
            may_start = service.is_stale and not service.pods
            if service.target and (may_start or now >= mix.reviewed_at + _REVIEW_EVERY):
                _review(cache, service, now)
        return False


class MoveToCheaperGpus(Action):
    """Adds replicas on a model that is untried or cheaper, in capacity that nothing waits for.

    It removes none. Once they serve, the service has too many, and gives up its dearest.
    """

    def run(self, cycle: Cycle) -> bool:
        changed = False
        for service in cycle.cache.services.by_key.values():
            if service.mix.is_move_due:
                service.mix.note_considered()
                changed |= _may_move(cycle, service) and _move(cycle, service)
        return changed


def _compare_speeds(service: ScaledService) -> None:
    recommender, by_model = service.recommender, defaultdict[str, list[Activity]](list)
    ready = service.in_state(ReplicaState.READY)
    for replica in ready:
        if activity := recommender.replica_metrics.activities.get(replica.leader.uid):
            by_model[replica.model or ""].append(activity)
    if recommender.latest and len({each.leader.revision for each in ready}) == 1:
        service.mix.observe(recommender.latest.at, by_model)


def _comparisons(cache: Cache, service: ScaledService) -> tuple[Comparison, Comparison]:
    assert service.target is not None
    template = service.target.template
    return (
        Comparison(service, owned_offers(cache, template), is_rented=False),
        Comparison(service, rented_offers(cache, template), is_rented=True),
    )


def _need(service: ScaledService, now: float) -> float:
    """Return the work a second to compare models by. A light load counts as no need to grow."""
    recommender = service.recommender
    is_known = service.pods and recommender.is_fresh(now)
    return max(recommender.need.work, recommender.forecast.level) if is_known else 0.0


def _review(cache: Cache, service: ScaledService, now: float) -> None:
    if need := _need(service, now):
        service.mix.needs.append(need)
    owned, rented = _comparisons(cache, service)
    service.set_ranking(Ranking(owned.ranking, rented.ranking), now)


def _is_over(cycle: Cycle, service: ScaledService, move: Move) -> bool:
    if cycle.now >= move.deadline or not service.acts:
        return True
    ready = service.in_state(ReplicaState.READY)
    is_coming = service.virtual or len(ready) < len(service.replicas)
    if is_coming or len(ready) < min(move.replicas, service.scaler.max_replicas):
        return False
    since = [each.leader.ready_since or 0.0 for each in ready if each.model == move.model]
    if not (move.is_trial and since) or cycle.now >= min(since) + _LONGEST_TRIAL:
        return True
    return any(service.mix.speed_ratio(move.model, each.model or "") for each in ready)


def _end_move(service: ScaledService, move: Move, now: float) -> None:
    """A trial that has told something is no reason to put off the move that follows from it."""
    mix = service.mix
    has_told = any(mix.speed_ratio(move.model, each.model or "") for each in service.replicas)
    earlier = 0 if now > mix.moved_at + 2 * _LONGEST_PAUSE else mix.moves
    service.end_move(now, earlier if move.is_trial and has_told else earlier + 1)


def _may_move(cycle: Cycle, service: ScaledService) -> bool:
    mix, target, recommender = service.mix, service.target, service.recommender
    if mix.move or not (target and surging_service(cycle.cache, service.key)):
        return False
    pause = min(_FIRST_PAUSE * 2 ** min(mix.moves - 1, 10), _LONGEST_PAUSE) if mix.moves else 0
    is_disturbed = (
        target.is_rolling
        or recommender.problems
        or (recommender.waiting or 0) > recommender.running + len(service.replicas)
        or service.has_unschedulable
        or service.backlog
        or len(service.replicas) > target.replicas
        or any(each.pods for each in service.virtual)
        or any(each.is_displaced or each.state is ReplicaState.LOST for each in service.replicas)
    )
    is_known = _need(service, cycle.now) and mix.needs
    is_ours = target.template[0].managed and service.desired == target.replicas
    return bool(is_known and is_ours and not is_disturbed and cycle.now >= mix.moved_at + pause)


def _move(cycle: Cycle, service: ScaledService) -> bool:
    owned, rented = _comparisons(cycle.cache, service)
    may_buy = bool(rented.replicas or service.in_state(ReplicaState.PENDING))
    compared = rented if may_buy else owned
    if not (compared.costs and compared.replicas and any(compared.capacities.values())):
        return False
    best = compared.ranking[0]
    for model in compared.ranking:
        if model not in compared.costs and compared.hoped_saving(model) > _LEAST_SAVING:
            why = f"One replica is added to try {model}."
            if _add(cycle, service, model, 1, may_buy, why, is_trial=True):
                return True
    if len(service.in_state(ReplicaState.READY)) < len(service.replicas) or service.virtual:
        return False
    if not compared.capacities.get(best) or not (saving := _saving(service, compared, best)):
        return False
    why = f"Replicas move to {best}, where a request costs {saving:.0%} less."
    count = compared.replicas_needed(best) - compared.counts[best]
    # Fewer than would replace one replica would only add to the cost.
    smallest = min(compared.capacities.get(it or "", 0.0) for it in compared.counts if it != best)
    fewest = min(count, max(round(min(smallest / compared.capacities[best], count)), 1))
    return count > 0 and _add(cycle, service, best, count, may_buy, why, fewest=fewest)


def _saving(service: ScaledService, compared: Comparison, best: str) -> float:
    """Return the share of its cost that a request would save on `best`, or 0 if too little."""
    offers, cost = compared.offers, compared.costs[best]
    others = [it for it in compared.costs if it != best and compared.counts[it]]
    if not others or cost == math.inf or not set(compared.counts) <= offers.keys():
        return 0.0
    zones, needed = {each.zone for each in compared.replicas}, compared.replicas_needed(best)
    if None not in offers[best].zones and len(offers[best].zones) < min(len(zones), needed):
        return 0.0
    present = sum(offers[model or ""].cost(count) for model, count in compared.counts.items())
    dearest, recommender = max(compared.costs[it] for it in others), service.recommender
    if dearest < math.inf and offers[best].cost(needed) >= present:
        return 0.0
    paid_twice = offers[best].switch_time + recommender.start_time + recommender.scale_down_delay
    saving = 1 - cost / dearest if dearest else 0.0
    return saving if saving > max(_LEAST_SAVING, paid_twice / _PAYS_BACK_IN) else 0.0


def _add(
    cycle: Cycle,
    service: ScaledService,
    model: str,
    count: int,
    may_buy: bool,
    why: str,
    *,
    fewest: int = 1,
    is_trial: bool = False,
) -> bool:
    """Nominate up to `count` more replicas on a model, if at least `fewest` could be had."""
    assert service.target is not None
    cache, now = cycle.cache, cycle.now
    count = min(count, most_surge(cache, service), _MOST_AT_ONCE)
    groups = groups_open_to(cache, service.target.template[0].leaf_queue) if may_buy else []
    deadline = now + max((it.spec.order_timeout for it in groups), default=0.0)
    deadline += tuning.TIME_TO_CREATE
    added: list[Workload] = []
    while fewest <= count and len(added) < count:
        pods = [_only_on(model, pod) for pod in service.new_virtual_pods(now)]
        for pod in pods:
            cache.pods.put(pod, now)
        cycle.sync()
        workload = cache.workloads.of_pod[pods[0].uid]
        unit = SchedulingUnit.of(workload, list(workload.pods.values()), len(pods))
        placed = find_placement(cycle, unit) if workload.ready else []
        is_to_buy = may_buy and workload.ready and not placed
        if is_to_buy and (option := find_scale_up(cycle, unit, count - len(added))):
            node_claims.order(cycle, option.nodes, f"{service.key} needs capacity on {model}")
            placed = option.placed
        if not placed:
            cache.services.remove_virtual(workload, now)
            cycle.sync()
            break
        commit.nominate(cycle, workload, placed, deadline, [])
        added.append(workload)
    if added:
        service.set_virtual([*service.virtual, *added], service.backlog)
        deadline += 2 * service.recommender.start_time + _LONGEST_TRIAL
        replicas = service.target.replicas + len(added)
        service.mix.begin(Move(model, is_trial, replicas, deadline, why))
    return bool(added)


def _only_on(model: str, pod: Pod) -> Pod:
    on_model = AnyOf.labelled(GPU_MODEL, model)
    constraints = replace(pod.constraints, nodes=(*pod.constraints.nodes, on_model))
    return replace(pod, requirements=PodRequirements(pod.requirements.request, constraints))
