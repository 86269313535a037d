"""What the views read of a controller that a shadow does not have."""

from collections.abc import Mapping
from typing import Protocol

from gpuyard.kube.executors.accounting.bookkeeper import Bookkeeper
from gpuyard.kube.executors.accounting.history_writer import HistoryWriter
from gpuyard.kube.executors.queries.forecaster import Forecaster
from gpuyard.model.statuses import PendingStatus


class Leader(Protocol):
    """The sources from which a `Controller` answers `gpuyard jobs` and `gpuyard usage`."""

    forecaster: Forecaster
    bookkeeper: Bookkeeper
    history: HistoryWriter | None

    @property
    def latest_statuses(self) -> Mapping[str, PendingStatus]: ...
