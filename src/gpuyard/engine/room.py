"""The nodes and all that occupies them, and the question of where one more pod could go."""

from collections.abc import Iterator

from gpuyard.engine import neighbours
from gpuyard.engine.arrays import Mask
from gpuyard.engine.census import Census
from gpuyard.engine.directory import Check
from gpuyard.engine.fleet import Fleet
from gpuyard.engine.packing import Packer
from gpuyard.engine.storage import Storage
from gpuyard.model.pods import Pod


class Room:
    def __init__(self) -> None:
        self.fleet = Fleet()
        self.census = Census(self.fleet)
        self.storage = Storage(self.fleet)
        self.packer = Packer(self.fleet)

    def occupy(self, pod: Pod) -> None:
        self._record(pod, self.fleet.add(pod), 1)

    def vacate(self, pod: Pod) -> None:
        self._record(pod, self.fleet.remove(pod), -1)

    def feasible(self, pod: Pod) -> Mask:
        """The nodes where the pod could start now."""
        return self.permitted(pod) & self.fleet.fits(pod.shape.request)

    def permitted(self, pod: Pod) -> Mask:
        """The nodes where the pod could start now, if they had the resources."""
        mask = self.open_to(pod)
        for _, passing in self._peer_checks(pod):
            mask = mask & passing
        return mask

    def open_to(self, pod: Pod) -> Mask:
        """Like `permitted`, less the rules that placing further pods could come to satisfy."""
        mask = self.fleet.directory.eligible(pod.shape.rules)
        for _, passing in self._exclusions(pod):
            mask = mask & passing
        return mask

    def checks(self, pod: Pod) -> Iterator[Check]:
        """The tests behind `permitted`, in the order in which a person would rule nodes out."""
        yield from self.fleet.directory.checks(pod.shape.rules)
        yield from self._exclusions(pod)
        yield from self._peer_checks(pod)

    def _exclusions(self, pod: Pod) -> Iterator[Check]:
        if pod.claims:
            yield from self.storage.checks(pod)
        yield from neighbours.exclusions(self.census, pod)

    def _peer_checks(self, pod: Pod) -> Iterator[Check]:
        if pod.shape.rules.needs_peers:
            yield from neighbours.affinities(self.census, self.fleet.directory, pod)
            yield from neighbours.spreads(self.census, self.fleet.directory, pod)

    def _record(self, pod: Pod, row: int, sign: int) -> None:
        self.census.record(pod, row, sign)
        self.storage.record(pod, row, sign)
