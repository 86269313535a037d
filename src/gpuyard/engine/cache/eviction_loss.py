"""How much work an eviction would lose."""

import numpy as np

from gpuyard.engine.util import tuning
from gpuyard.engine.util.table import Table
from gpuyard.model.arrays import Floats
from gpuyard.model.resources import CARD

# Each is far above any loss of work, so such a victim is chosen only after all others.
_SERVING_COST, LAST_CHOICE_COST = 1e13, 1e11
_RETRY_SECONDS = 600.0
# Work that spans nodes must wait until all of them are free at once, and they idle meanwhile.
_GATHER_SECONDS = 3600.0
_LEAST_SIZE = CARD / 20


def unsaved_seconds(running: Table, now: float) -> Floats:
    """Checkpoints are taken to come at each interval from the start, and to take a while."""
    worked = np.maximum(now - running["since"] - tuning.RESTART_LOSS, 0)
    interval = running["checkpoint_interval"]
    # It is the remainder of the division, which `fmod` is far slower to find.
    unsaved: Floats = worked - np.floor(worked / interval) * np.minimum(interval, worked)
    return unsaved


def losses_of(table: Table, now: float) -> Floats:
    """Return the GPU-seconds lost by evicting each pod and all that goes with it."""
    seconds = unsaved_seconds(table, now) + table["grace"] + tuning.RESTART_LOSS
    seconds += _RETRY_SECONDS * table["spends_retry"] + _GATHER_SECONDS * table["spans_nodes"]
    seconds -= 1e-4 * table["position"]  # An elastic gang keeps its first pods.
    gpu = np.maximum(
        np.where(table["goes_alone"], table["gpu"], table["workload_gpu"]), _LEAST_SIZE
    )
    penalties = _SERVING_COST * table["is_serving"] + LAST_CHOICE_COST * table["is_last_choice"]
    losses: Floats = (seconds * gpu / CARD + penalties) * table["is_running"]
    return losses
