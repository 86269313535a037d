"""Every decision, with no I/O, clock or randomness. Other packages import only these names."""

from gpuyard.engine.accounting.meter import Meter
from gpuyard.engine.accounting.run_log import RunLog
from gpuyard.engine.engine import Engine
from gpuyard.engine.framework.profile import Profile
from gpuyard.engine.profiles import DEFAULT, FIFO, GANG_SCHEDULER, OBSERVER, SLURM, fixed_pools
from gpuyard.engine.status.cluster import ClusterStatus
from gpuyard.engine.status.services import ServiceStatus

__all__ = [
    "DEFAULT",
    "FIFO",
    "GANG_SCHEDULER",
    "OBSERVER",
    "SLURM",
    "ClusterStatus",
    "Engine",
    "Meter",
    "Profile",
    "RunLog",
    "ServiceStatus",
    "fixed_pools",
]
