"""The input that a command names."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from gpuyard.documents import Document
from gpuyard.errors import InputError
from gpuyard.replay.inputs.fields import near
from gpuyard.replay.inputs.scenario import ScenarioFile, load_scenario, only_document
from gpuyard.replay.logged import collected
from gpuyard.replay.model.trace import Scenario


class Sources(Struct, frozen=True, dict=True):
    """A scenario file, and the files that take the place of its parts or add to them."""

    scenario: Path | None = None
    nodes: Path | None = None
    jobs: Path | None = None
    manifests: Sequence[Path] = ()

    @property
    def paths(self) -> list[Path]:
        return list(filter(None, (self.scenario, self.nodes, self.jobs, *self.manifests)))

    @property
    def names(self) -> list[str]:
        """Return the names without their folders, which mean nothing to a report's reader."""
        return [path.absolute().name for path in self.paths]

    @cached_property
    def document(self) -> Document | None:
        return only_document(self.scenario) if self.scenario else None

    @cached_property
    def stated(self) -> ScenarioFile:
        return self.document.parse(ScenarioFile) if self.document else ScenarioFile()

    @property
    def actual(self) -> Path | None:
        """Return the file of what really happened, which may be an earlier replay's result."""
        name = self.stated.actual
        return near(self.document, name) if self.document and name else None

    def load(self) -> Scenario:
        return load_scenario(self.document, self.nodes, self.jobs, self.manifests)

    def as_recorded(self) -> Scenario | None:
        """Return the scenario on its own nodes, if --nodes replaces those and they can be read."""
        if self.nodes and self.stated.nodes:
            with collected(), suppress(InputError):
                return load_scenario(self.document, None, self.jobs, self.manifests)
        return None
