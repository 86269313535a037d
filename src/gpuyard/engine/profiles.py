"""The whole scheduling policy in its order, and the baselines as other profiles."""

from collections.abc import Mapping

from gpuyard.engine.actions import baselines, housekeeping
from gpuyard.engine.actions.advance_reservations import ChooseReservedNodes, ClearReservedNodes
from gpuyard.engine.actions.allocate_nominated import AllocateNominated
from gpuyard.engine.actions.gang_deadlock import BreakGangDeadlocks
from gpuyard.engine.actions.idle_reclaim import WarnIdleWork
from gpuyard.engine.actions.lost_ranks import ReserveForLostRanks
from gpuyard.engine.actions.node_groups.node_lifecycle import ReconcileNodeGroups
from gpuyard.engine.actions.node_groups.scale_down import ScaleDown
from gpuyard.engine.actions.pending.allocate import Allocate, Backfill
from gpuyard.engine.actions.pending.preempt import Preempt, PreemptIdle, PreemptVoluntary
from gpuyard.engine.actions.pending.provision import FindScaleUp, Provision
from gpuyard.engine.actions.pending.repartition import Repartition
from gpuyard.engine.actions.pending.reserve import ReserveForStarving
from gpuyard.engine.actions.pending.schedule import SchedulePending
from gpuyard.engine.actions.quarantine import QuarantineNodes
from gpuyard.engine.actions.repartition import ReconcileRepartitions
from gpuyard.engine.actions.returning_victims import NominateReturningVictims
from gpuyard.engine.actions.serving.gpu_models import MoveToCheaperGpus, RankGpuModels
from gpuyard.engine.actions.serving.scaling import ScaleTargets, SizeServices
from gpuyard.engine.actions.serving.spare_replicas import ReserveSpares
from gpuyard.engine.actions.stale_gang_eviction import EvictStaleGangs
from gpuyard.engine.actions.time_limits import EnforceTimeLimits
from gpuyard.engine.framework.hooks import Plugins
from gpuyard.engine.framework.profile import Profile
from gpuyard.engine.plugins import dynamic_resources as dra
from gpuyard.engine.plugins import node_filters, node_state, pod_affinity, preferences, scoring
from gpuyard.engine.plugins.advance_reservations import ReservedFirst, ReservedGpus, ReservedNodes
from gpuyard.engine.plugins.card_isolation import CardIsolation
from gpuyard.engine.plugins.eviction_guards import DisruptionBudgets, EvictionRateLimit
from gpuyard.engine.plugins.fair_tree import FairTreeOrder
from gpuyard.engine.plugins.gang_topology import FollowersFit, GangTopology
from gpuyard.engine.plugins.gpu_kind import GpuKinds
from gpuyard.engine.plugins.non_preemptible_quota import NonPreemptibleQuota
from gpuyard.engine.plugins.packing.bin_packing import BinPacking
from gpuyard.engine.plugins.preemption import moves, obstruction, priority, voluntary
from gpuyard.engine.plugins.preemption.end_backfill import EndBackfill
from gpuyard.engine.plugins.preemption.reclaim import Reclaim
from gpuyard.engine.plugins.queue_limit import QueueLimit, QueueLimitByNode, UserLimit
from gpuyard.engine.plugins.queue_order import FairShareOrder, ShortWorkFirst
from gpuyard.engine.plugins.topology_spread import TopologySpread
from gpuyard.engine.plugins.volume_binding import VolumeBinding

# The layout is kept by hand, so that the policy fits on one screen.
# fmt: off
_PLUGINS = Plugins(
    node_filters=(
        node_filters.ManagedNodes, node_filters.NodeUnschedulable, node_filters.NodeAffinity,
        node_filters.TaintToleration, node_filters.NodeDeclaredFeatures, node_filters.GpuFloor,
    ),
    filters=(
        node_state.NodePools, node_state.InFlightNodes, node_state.QuarantinedNodes,
        node_state.RepartitioningNodes, GpuKinds, dra.DeviceOffers, QueueLimitByNode,
        dra.QueueLimitByDevices, CardIsolation, GangTopology, VolumeBinding, dra.DynamicResources,
        pod_affinity.ExclusiveResources, pod_affinity.PodAntiAffinity, pod_affinity.PodAffinity,
        TopologySpread, ReservedNodes, ReservedGpus,
    ),
    scores=(
        [scoring.HealthyNodes], [FollowersFit],
        [preferences.SoftTaints, preferences.PreferredNodes, preferences.PreferredPods,
         preferences.PreferredSpread],
        [GangTopology], [ReservedFirst], [scoring.CheapestForRequests], [scoring.OwnedNodes],
        [dra.DynamicResources], [BinPacking], [scoring.SmallestGpu], [scoring.FullestDomain],
    ),
    reserves=(BinPacking, CardIsolation, VolumeBinding, dra.DynamicResources),
    admits=(NonPreemptibleQuota, UserLimit, QueueLimit),
    eviction_guards=(DisruptionBudgets, EvictionRateLimit),
)
_ORDER = ShortWorkFirst()
_RESERVING = ChooseReservedNodes(), ClearReservedNodes()
_AT_ONCE = Reclaim, priority.Priority, priority.Serving, priority.ExcessServing
_VOLUNTARY = (
    EndBackfill, voluntary.LeastAttainedService, voluntary.OldBorrowers, voluntary.FairShare,
    priority.ExcessServingAfterWait, obstruction.FairShareObstructed, voluntary.Starvation,
)

DEFAULT = Profile(
    _PLUGINS, _ORDER,
    on_open=(
        housekeeping.decay_usage, housekeeping.refill_rate_limits, housekeeping.mark_overdue_pods,
        housekeeping.grant_protection,
    ),
    actions=(
        # 1. Follow what has become of the machines, and of the work that runs.
        ReconcileNodeGroups(), ReconcileRepartitions(), QuarantineNodes(), WarnIdleWork(),
        EnforceTimeLimits(), *_RESERVING,
        # 2. Make pending the replicas that services lack.
        RankGpuModels(), SizeServices(),
        # 3. Keep the promises that were made.
        AllocateNominated(), ReserveForLostRanks(), ReserveSpares(),
        # 4. Take what is pending in order, and try the cheapest step first.
        SchedulePending(
            _ORDER, Allocate(), Backfill(), PreemptIdle(), Repartition(instead=Preempt(_AT_ONCE)),
            FindScaleUp(), Preempt(_AT_ONCE), Provision(),
            PreemptVoluntary([moves.Defragment], _VOLUNTARY, last_resort=voluntary.CheapRestarts),
            ReserveForStarving(will_preempt=[voluntary.Starvation, EndBackfill]),
        ),
        # 5. Undo what would be in vain.
        NominateReturningVictims(_AT_ONCE), EvictStaleGangs(), BreakGangDeadlocks(),
        # 6. Scale the services to what they were given, and the pools to what is left.
        ScaleTargets(), MoveToCheaperGpus(), ScaleDown(),
    ),
    on_close=[housekeeping.decay_usage],
    timers=[housekeeping.housekeeping_times],
)
# fmt: on

OBSERVER = Profile(
    _PLUGINS, _ORDER, [ChooseReservedNodes(), SizeServices()], on_close=[housekeeping.decay_usage]
)
"""It decides nothing, and keeps the queues' usage and the services' sizes up to date."""

GANG_SCHEDULER = Profile(
    _PLUGINS,
    FairShareOrder(),
    [
        EnforceTimeLimits(),
        *_RESERVING,
        AllocateNominated(),
        baselines.AllocateOrPreempt(FairShareOrder(), [Reclaim, priority.Priority]),
    ],
)
"""A model of KAI, Volcano and Kueue, which evict only for a guarantee or a priority."""

SLURM = Profile(
    _PLUGINS,
    FairTreeOrder(),
    [
        EnforceTimeLimits(),
        *_RESERVING,
        AllocateNominated(),
        baselines.EasyBackfill(FairTreeOrder(), [Reclaim, priority.Priority]),
    ],
    on_open=[housekeeping.decay_usage],
    on_close=[housekeeping.decay_usage],
)
"""A model of Slurm's fair share with EASY backfill, and a QOS that preempts for each guarantee."""

FIFO = Profile(
    _PLUGINS, _ORDER, [EnforceTimeLimits(), *_RESERVING, baselines.FirstComeFirstServed()]
)
"""All work starts in the order of its submission."""


def fixed_pools(milli_gpu: Mapping[str, int]) -> Profile:
    """Return a profile that is as `FIFO` within a fixed number of GPUs for each queue."""
    return Profile(
        _PLUGINS, _ORDER, [EnforceTimeLimits(), *_RESERVING, baselines.FixedPools(milli_gpu)]
    )
