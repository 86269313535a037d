"""One cycle of decisions."""

import math

from gpuyard.engine import gangs, protection, remedies, stalemates
from gpuyard.engine.cluster import Cluster
from gpuyard.engine.cycle import Cycle
from gpuyard.engine.hardware import forfeits, quarantine, reshapes
from gpuyard.engine.hopes import Hopes
from gpuyard.engine.order import Turns
from gpuyard.engine.pools import upkeep
from gpuyard.engine.serving import scaling, spares
from gpuyard.engine.starting import claimants, redeem
from gpuyard.engine.workloads import Workload
from gpuyard.model.actions import Plan


def plan(cluster: Cluster, now: float) -> Plan:
    """Decide what to do now. The cluster is left as it will be once that is done."""
    cycle, accounts = Cycle(cluster, now), cluster.room.accounts
    cluster.now = now
    accounts.pass_time(now, cluster.settings.usage_half_life)
    if cluster.brakes.pass_time(now):
        cluster.loosen_brakes()
    cluster.catch_up()
    protection.grant_where_due(cluster)
    steps = (
        upkeep.follow_orders,
        reshapes.follow_reshapes,
        quarantine.examine_nodes,
        forfeits.review_idle_work,
        scaling.want_replicas,
        redeem_holds,
        spares.keep_spares,
        _serve_lines,
        _release_short_gangs,
        stalemates.break_stalemates,
        scaling.set_replicas,
        upkeep.release_nodes,
    )
    while any(step(cycle) for step in steps):  # A step that changes anything starts them anew.
        cluster.catch_up()
    accounts.pass_time(now, cluster.settings.usage_half_life)
    cluster.has_planned = True
    return Plan(cycle.actions, _next_wake(cluster, now))


def redeem_holds(cycle: Cycle) -> bool:
    """A hold ends when its workload starts, is gone, or has waited for the room in vain."""
    cluster, ended = cycle.cluster, False
    for hold in list(cluster.holds.values()):
        pods = claimants(hold)
        is_worth_trying = pods and hold.tried_at != cluster.reliefs
        if pods and is_worth_trying and (seated := redeem(cluster, hold, pods, cycle.now)):
            cycle.start(hold.workload, seated)
        elif (
            hold.deadline <= cycle.now
            or not (pods or hold.awaits_pods)
            or any(uid in cluster.pods and cluster.pods[uid].is_running for uid in hold.awaited)
        ):
            cluster.release_room(hold.workload)
        else:
            hold.tried_at = cluster.reliefs if pods else None
            continue
        ended = True
    return ended


def _serve_lines(cycle: Cycle) -> bool:
    """One pass over all that waits, in order. What cannot be met is passed over."""
    cluster, changed = cycle.cluster, False
    hopes = Hopes(cluster, cycle.now)
    turns = Turns(cluster, cluster.lines, is_worth_one=hopes)
    for line in turns:
        was_met = remedies.meet(cycle, line)
        joined = cluster.catch_up()
        changed |= was_met or bool(joined)
        hopes.renew()
        if was_met:
            turns.add(dict.fromkeys([line, *joined]))
    return changed


def _release_short_gangs(cycle: Cycle) -> bool:
    cluster = cycle.cluster
    has_released = False
    for gang in list(cluster.short.values()):
        if _release_time(cluster, gang) <= cycle.now and cluster.brakes.may_evict(
            len(gang.running)
        ):
            cycle.evict(gangs.release(gang))
            has_released = True
    return has_released


def _release_time(cluster: Cluster, gang: Workload) -> float:
    """To evict only some of its pods would leave it worse off."""
    cannot_go = gang.is_unevictable or cluster.budgets.broken_by(gang.running)
    return math.inf if cannot_go or gang.key in cluster.holds else gangs.release_time(gang)


def _next_wake(cluster: Cluster, now: float) -> float | None:
    directory = cluster.room.fleet.directory
    can_time_help = cluster.tenancies.slots or cluster.reservations or directory.has_reshapable
    times = [line.review_at for line in cluster.lines] if can_time_help else []
    times += [cluster.market.wake_at, cluster.workshop.wake_at, cluster.charts.wake_at]
    times += [cluster.brakes.wake_at]
    times += [hold.deadline for hold in cluster.holds.values()]
    times += [_release_time(cluster, gang) for gang in cluster.short.values()]
    return min((time for time in times if now < time < math.inf), default=None)
