"""The scenarios that `--vary` stands for. Each is read as the user's own files would be."""

import copy
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from gpuyard.documents import Manifest, parse_documents
from gpuyard.errors import InputError
from gpuyard.kube.api.resources.gpu_pool import PoolSpec
from gpuyard.kube.api.resources.gpu_queue import QueueSpec
from gpuyard.kube.api.resources.manifests import Resource, read_resources
from gpuyard.limits import MOST_NODES_A_SCENARIO, MOST_VALUES_VARIED
from gpuyard.replay.inputs.fields import near
from gpuyard.replay.inputs.scenario import SCENARIO_FILE, ScenarioFile, load_scenario
from gpuyard.replay.inputs.service_spec import ServiceSpec
from gpuyard.replay.logged import Warnings, collected
from gpuyard.replay.model.trace import Scenario
from gpuyard.replay.sources import Sources
from gpuyard.replay.vary.fields import field_names, set_field, split_name
from gpuyard.replay.vary.nodes import resized
from gpuyard.suggestions import nearest

_FILES = "version", "jobs", "actual", "changes", "leftOut", "manifests"
"""The scenario's fields that are not settings."""
_PARTS: dict[str, type] = {"queues": QueueSpec, "services": ServiceSpec, "pools": PoolSpec}
_POSITION = re.compile(r"^.*?:\d+:\d+: ")


class Variation(NamedTuple):
    """A field, and the values to give it."""

    field: str
    values: list[str]

    @classmethod
    def parse(cls, text: str) -> "Variation":
        field, _, listed = (part.strip() for part in text.partition("="))
        values = list(dict.fromkeys(value.strip() for value in listed.split(",")))
        if not field or "" in values:
            raise InputError("--vary takes a field and its values, as in nodes=60,70,80")
        if len(values) > MOST_VALUES_VARIED:
            raise InputError(f"--vary: {len(values):,} values are more than {MOST_VALUES_VARIED}")
        return cls(field, values)


class Variant(NamedTuple):
    """The scenario for one value, with the warnings that reading it gave."""

    value: str
    scenario: Scenario
    warnings: list[str]
    queue: str | None
    """The queue whose field is varied, if one is."""


def variants_of(sources: Sources, variation: Variation, shown: Warnings) -> list[Variant]:
    """Read the scenario for every value, or raise InputError for the first that will not do.

    The warnings that hold for every value are added to `shown`.
    """
    if pipe := next((it for it in sources.paths if it.is_fifo() or it.is_char_device()), None):
        raise InputError(f"--vary reads its input once for each value, so save {pipe} to a file")
    with collected():
        original = _Draft(sources, base := sources.load())
    earlier = [*shown, *original.warnings]
    variants = []
    for value in variation.values:
        draft = original.copy()
        try:
            draft.set(variation.field, value)
        except ValueError as error:
            raise InputError(f"--vary {variation.field}: {error}") from None
        try:
            with collected() as warnings:
                scenario = draft.load()
        except InputError as error:
            # The input was read without it, so the fault is the value's and not that line's.
            problem = _POSITION.sub("", str(error))
            raise InputError(f"--vary {variation.field}={value}: {problem}") from None
        if (scenario.jobs, scenario.actual) == (base.jobs, base.actual):
            scenario = replace(scenario, jobs=base.jobs, actual=base.actual)  # To save memory.
        variants.append(Variant(value, scenario, [*earlier, *warnings], draft.queue))
    shown.add(it for it in variants[0].warnings if all(it in each.warnings for each in variants))
    return variants


class _Draft:
    """The input's YAML as plain data, to be changed and then read."""

    def __init__(self, sources: Sources, base: Scenario) -> None:
        self._sources, self._base = sources, base
        path, own = sources.scenario, sources.stated.manifests
        self._document = sources.document or parse_documents("{}", path or Path(SCENARIO_FILE))[0]
        named = (near(self._document, it) for it in ([own] if isinstance(own, str) else own))
        with collected() as self.warnings:
            resources = read_resources([*named, *sources.manifests])
        self._manifests = [_essentials(each) for kind in resources for each in kind]
        self._resize: Callable[[Scenario], Scenario] = lambda scenario: scenario
        self.queue: str | None = None

    def copy(self) -> "_Draft":
        draft = copy.copy(self)
        draft._document = copy.copy(self._document)
        # By way of JSON, so that what a YAML alias shares is changed in only one place.
        data = msgspec.json.decode(msgspec.json.encode([self._document.data, self._manifests]))
        draft._document.data, draft._manifests = data
        return draft

    def set(self, field: str, value: str) -> None:
        part, _, rest = field.partition(".")
        if part == "nodes":
            self._set_nodes(rest, value)
        elif part == "queues":
            self._set_queue(rest, value)
        elif part == "services":
            self._set_service(rest, value)
        elif part == "pools":
            specs = self._specs("GpuPool")
            name, rest = split_name(rest, list(specs), "pool")
            set_field(specs[name], PoolSpec, rest, value)
        else:
            _check_setting(field)
            set_field(self._document.data, ScenarioFile, field, value)

    def load(self) -> Scenario:
        self._document.data["manifests"] = []
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "manifests.json")
            file.write_bytes(msgspec.json.encode({"kind": "List", "items": self._manifests}))
            manifests = [file] if self._manifests else []
            given = self._sources.nodes, self._sources.jobs, manifests
            return load_scenario(self._document, *given, self._resize)

    def _specs(self, kind: str) -> dict[str, Any]:
        of_kind = (each for each in reversed(self._manifests) if each["kind"] == kind)
        return {each["metadata"]["name"]: each["spec"] for each in of_kind}

    def _set_nodes(self, model: str, value: str) -> None:
        if not self._base.nodes:
            raise ValueError("there are no nodes to copy. Try pools.NAME.groups.NAME.maxNodes")
        if model:
            models = sorted({node.gpu_model for node in self._base.nodes if node.gpu_model})
            model, rest = split_name(model, models, "GPU model")
            if rest:
                raise ValueError(f"only the number of nodes can be varied, as nodes.{model}")
        others = sum(node.gpu_model != model for node in self._base.nodes) if model else 0
        least, most = int(not (others or self._base.pools)), MOST_NODES_A_SCENARIO - others
        if not (re.fullmatch("[0-9]{1,9}", value) and least <= int(value) <= most):
            raise ValueError(f"{value!r} is not a number of nodes from {least} to {most:,}")
        self._resize = partial(resized, total=int(value), model=model or None)
        kept = {node.name for node in self._resize(self._base).nodes}
        data = self._document.data
        data["failures"] = [it for it in data.get("failures", ()) if str(it["node"]) in kept]

    def _set_queue(self, path: str, value: str) -> None:
        specs, base = self._specs("GpuQueue"), self._base
        used = {each.queue for each in base.jobs} | {each.queue for each in base.services}
        self.queue, rest = split_name(path, sorted(used | specs.keys()), "queue")
        if self.queue not in specs:
            specs[self.queue] = spec = dict[str, Any]()
            about = {"name": self.queue}
            self._manifests.append({"kind": "GpuQueue", "metadata": about, "spec": spec})
        set_field(specs[self.queue], QueueSpec, rest, value)

    def _set_service(self, path: str, value: str) -> None:
        services = {each["name"]: each for each in self._document.data.get("services", ())}
        name, rest = split_name(path, list(services), "service")
        # A field of the scenario replaces its scaler's whole, as an `slo` does with all targets.
        field, scaler = rest.partition(".")[0], self._specs("InferenceScaler").get(name, {})
        if field in scaler and field in field_names(ServiceSpec):
            services[name].setdefault(field, copy.deepcopy(scaler[field]))
        set_field(services[name], ServiceSpec, rest, value)


def _essentials(resource: Resource) -> Manifest:
    given, about = resource.document.data, resource.metadata
    metadata = {"name": about.name, "namespace": about.namespace}
    return {"kind": given["kind"], "metadata": metadata, "spec": given["spec"]}


def _check_setting(field: str) -> None:
    """Raise ValueError, with the likely spelling, unless the scenario has such a setting."""
    settings = [it for it in field_names(ScenarioFile) if it not in (*_FILES, *_PARTS)]
    first, _, rest = field.partition(".")
    if first in settings:
        return
    if first in _FILES:
        raise ValueError("it is not a setting. Run a replay for each input")
    spellings = {it: f"{it}.{rest or 'NAME.FIELD'}" for it in _PARTS} | {it: it for it in settings}
    if meant := nearest(first, spellings):
        raise ValueError(f"there is no such field. Did you mean {spellings[meant]}?")
    for part, kind in _PARTS.items():
        if (last := field.rpartition(".")[2]) in field_names(kind):
            raise ValueError(f"there is no such field. Did you mean {part}.NAME.{last}?")
    choices = ", ".join([*settings, *(f"{part}.NAME.FIELD" for part in _PARTS)])
    raise ValueError(f"there is no such field. Choose from {choices}")
