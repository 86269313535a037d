"""Writes the pages of `docs/reference` that come from the code: `python -m docs.generate`.

A page is data until it is rendered, so that a test can look for entries with no description.
"""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast, get_args, get_type_hints

import typer.main
import yaml
from prometheus_client import Metric
from typer.core import TyperArgument, TyperGroup, TyperOption

from gpuyard.cli import app
from gpuyard.diagnose.findings import FAMILIES
from gpuyard.engine import Engine
from gpuyard.kube.api import keys
from gpuyard.kube.api.resources.crds import definitions
from gpuyard.kube.api.scope import Scope
from gpuyard.kube.executors.audit.log_file import AuditLog
from gpuyard.model import reasons
from gpuyard.web.loop import Loop
from gpuyard.web.metrics import Metrics

CHECKOUT = Path(__file__).parents[1]
REFERENCE = CHECKOUT / "docs/reference"

Schema = Mapping[str, Any]


class Entry(NamedTuple):
    """One row of a table: a name, the cells in between, and its description."""

    name: str
    details: Sequence[str]
    meaning: str


class Section(NamedTuple):
    """A heading, an optional paragraph, and one table."""

    title: str
    header: Sequence[str]
    entries: Sequence[Entry]
    lead: str = ""


class Page(NamedTuple):
    """One generated page of the reference."""

    title: str
    source: str
    """Where its descriptions are written."""
    lead: str
    sections: Sequence[Section]


def commands() -> Page:
    lead = """
        Bad input exits 2, with one message that names the file, line or field. The package also
        installs the command as `kubectl gpuyard`. Each command that talks to a cluster also takes
        the flags of the first table.
    """
    sections, header = [], ("Argument", "Meaning")
    shared: dict[str | None, Entry] = {}
    for name, command in cast(TyperGroup, typer.main.get_command(app)).commands.items():
        hints = get_type_hints(command.callback)
        given = [it for it in command.params if isinstance(it, TyperArgument | TyperOption)]
        entries = {each.name: _parameter(each, hints[each.name or ""]) for each in given}
        shared |= {it: entries.pop(it) for it in ("kubeconfig", "context") if it in entries}
        sections.append(Section(f"gpuyard {name}", header, [*entries.values()], command.help or ""))
    first = Section("Choosing the cluster", header, [*shared.values()])
    return Page("Commands", "src/gpuyard/cli", lead, [first, *sections])


def _parameter(given: TyperArgument | TyperOption, hint: object) -> Entry:
    name = given.metavar or _placeholder(hint)
    notes = ["Required."] if given.required else []
    if isinstance(given, TyperOption):
        flags = ", ".join([*given.opts, *given.secondary_opts])
        name = flags if given.is_flag else f"{flags} {name}"
        if given.multiple and given.name != "vary":  # That is a list only to refuse a second.
            notes.append("It may be repeated.")
    if given.default:
        notes.append("On by default." if given.default is True else f"Default `{given.default}`.")
    return Entry(name, [], " ".join([given.help, *notes]) if given.help else "")


def _placeholder(hint: object) -> str:
    kind = next(iter(get_args(hint)), hint)
    if isinstance(kind, type) and issubclass(kind, Enum):
        return "|".join(each.value for each in kind)
    return "FILE" if kind is Path else "N" if kind is int else "NAME"


def resources() -> Page:
    lead = """
        All are of `gpuyard.io/v1alpha1`. `gpuyard crds` prints them, and `kubectl explain` shows
        the same descriptions. Each condition has `type`, `status`, `reason`, `message` and
        `lastTransitionTime`, and is true when all is well. Their reasons are under
        [queues](fairness.md#conditions), [advance reservations](reservations.md#conditions),
        [scalers](serving.md#conditions) and [pools](pools.md#conditions).
    """
    sections = []
    for definition in yaml.safe_load_all(definitions()):
        spec = definition["spec"]
        schema = spec["versions"][-1]["schema"]["openAPIV3Schema"]
        scope = "namespaced" if spec["scope"] == "Namespaced" else "cluster-scoped"
        short = "".join(f", and `{it}` for short" for it in spec["names"].get("shortNames", []))
        about = f"{schema['description']} It is {scope}{short}."
        header = "Field", "Type", "Meaning"
        sections.append(Section(spec["names"]["kind"], header, list(_fields(schema)), about))
    return Page("Resources", "src/gpuyard/kube/api/resources/crds.yaml", lead, sections)


def _fields(schema: Schema, path: str = "") -> Iterator[Entry]:
    for name, field in schema.get("properties", {}).items():
        kind = _type_of(field)
        if name in schema.get("required", ()):
            kind += ", required"
        yield Entry(path + name, [kind], field.get("description", ""))
        if name == "conditions":  # All kinds have the same, which the page's lead describes.
            continue
        if "items" in field:
            yield from _fields(field["items"], f"{path}{name}[].")
        else:
            yield from _fields(field, f"{path}{name}.")


def _type_of(field: Schema) -> str:
    if "enum" in field:
        return " or ".join(f"`{value}`" for value in field["enum"])
    if "items" in field:
        return f"list of {_type_of(field['items'])}s"
    if "additionalProperties" in field:
        return "map"
    kind: str = field.get("type", "integer or string")
    if "maximum" in field and field.get("format") != "int32":
        return f"{kind}, {field['minimum']:,} to {field['maximum']:,}"
    return kind


def labels_and_annotations() -> Page:
    def placed(described: Mapping[str, keys.OtherKey]) -> list[Entry]:
        return [Entry(name, [it.place], it.meaning) for name, it in described.items()]

    of_pods = [Entry(name, [], it.meaning) for name, it in keys.POD_KEYS.items()]
    order = """
        A key is read from the first of these that states it: the pod's annotations, its labels, its
        owners from the nearest up, [other schedulers' keys](peers.md#their-keys), and its queue's
        `podDefaults`. So a key on a Job applies to the Job's pods, and can be corrected there while
        they wait.

        An unknown key is ignored. The webhook warns of it with the likely spelling, a waiting pod
        gets an `UnknownKey` Event, and `gpuyard why` reports it.
    """
    header = "Key", "Where", "Meaning"
    sections = [
        Section("Pods", ("Key", "Meaning"), of_pods, order),
        Section("Nodes and namespaces", header, placed(keys.ADMINISTRATORS_KEYS)),
        Section("Written by gpuyard", header, placed(keys.WRITTEN_KEYS)),
    ]
    lead = f"Each has the prefix `{keys.PREFIX}`."
    return Page("Keys", "src/gpuyard/kube/api/keys.py", lead, sections)


def metrics() -> Page:
    lead = """
        `gpuyard run` serves these at `/metrics`, with the usual `process_` ones.
        [Operate](../operate.md#monitoring) says how to use them.
    """
    scope = """
        GPUs are physical cards. A MIG partition or a fraction counts as its share of a card. A
        parent queue's figures include its children's, except where they are said to be its own.
        Figures about the cluster appear once all of it has been seen. A standby reports none.

        No label names a pod or a node. A `service` is `NAMESPACE/NAME`, and a namespace in no queue
        is the `queue` `namespace/NAME`. `queue`, `service` and `pool` each have at most 200 values,
        or 500 for GpuQueues. Any further ones are added up as `(other)`, which has no latency. A
        name stops counting toward that limit an hour after it has gone.
    """
    served = sorted(_metric(it) for it in _families() if it.name.startswith("gpuyard_"))
    ours, of_dcgm = yaml.safe_load(_read("deploy/monitoring/alerts.yaml"))["groups"]
    xids = """
        These need only the DCGM exporter's default metrics. Its XID gauge keeps the last code until
        the exporter restarts. So an alert for an [XID](health.md#faults) ends after 30 min, whether
        or not the GPU was repaired. A repeat of the same code is not seen. Nor is a code that
        appears in a GPU's first 30 min in Prometheus.
    """
    header = "Alert", "Severity", "Fires when"
    sections = [
        Section("Metrics", ("Name", "Type", "Labels", "Meaning"), served, scope),
        Section("Alerts", header, _alerts(ours["rules"])),
        Section("Alerts on GPUs", header, _alerts(of_dcgm["rules"]), xids),
    ]
    return Page("Metrics and alerts", "src/gpuyard/web and deploy/monitoring", lead, sections)


def _families() -> Iterable[Metric]:
    """Return the metrics as a controller serves them once it has seen an empty cluster."""
    (engine := Engine()).schedule(0.0)
    informers = SimpleNamespace(engine=engine, scope=Scope())
    scalers = SimpleNamespace(reports=dict)
    loop = SimpleNamespace(informers=informers, scalers=scalers, is_ready=True, leads=True)
    return Metrics(cast(Loop, loop), AuditLog(None)).registry.collect()


def _metric(family: Metric) -> Entry:
    # Only a private attribute names the labels of a family that has no samples yet.
    labels = getattr(family, "_labelnames", None) or family.samples[-1].labels
    name = f"{family.name}_total" if family.type == "counter" else family.name
    details = family.type, ", ".join(f"`{label}`" for label in labels)
    return Entry(name, details, family.documentation)


def _alerts(rules: Iterable[Schema]) -> list[Entry]:
    return [
        Entry(it["alert"], [it["labels"]["severity"]], it["annotations"].get("description", ""))
        for it in rules
        if "alert" in it
    ]


def findings() -> Page:
    lead = """
        The codes of [`why` and `doctor`](../diagnose.md). A code keeps its meaning in later
        releases. Each finding comes with its own evidence and fix.
    """
    sections = [
        Section(
            family,
            ("Code", "Severity", "Cause"),
            [Entry(code, [it.severity], it.cause) for code, it in codes.items()],
        )
        for family, codes in FAMILIES.items()
    ]
    return Page("Findings", "src/gpuyard/diagnose/findings.py", lead, sections)


def waits() -> Page:
    lead = """
        A waiting pod has the condition `PodScheduled=False`, with the cause in its message. It gets
        a `FailedScheduling` Event when the cause changes. When only the figures change, the message
        is rewritten at most every 2 s, and more slowly when many pods wait.

        The condition's reason is `Unschedulable` when the pod fits on no node and a new node could
        help. Karpenter and Cluster Autoscaler add nodes for that reason alone. Otherwise the reason
        is one of these.
    """
    causes = defaultdict(list)
    for reason in (it for it in vars(reasons).values() if hasattr(it, "code")):
        causes[reason.code].append(reason.__doc__ or "")
    entries = [Entry(code, [], _any_of(it) if all(it) else "") for code, it in causes.items()]
    section = Section("Reasons", ("Reason", "Cause"), entries)
    return Page("Why a pod waits", "src/gpuyard/model/reasons.py", lead, [section])


def _any_of(sentences: Sequence[str]) -> str:
    """Return the sentences as alternatives: each after the first begins with "Or"."""
    first, *others = sentences
    return " ".join([first, *(f"Or {it[0].lower()}{it[1:]}" for it in others)])


def chart() -> Page:
    lead = """
        The values of the [Helm chart](../install.md). An unknown key is an error. An empty value
        leaves its [flag](commands.md#gpuyard-run) out.
    """
    text = _read(source := "deploy/helm/gpuyard/values.yaml")
    root = cast(yaml.Node, yaml.compose(text))
    entries = list(_values(root, yaml.safe_load(text), text.splitlines()))
    section = Section("Values", ("Value", "Default", "Meaning"), entries)
    return Page("Chart", source, lead, [section])


def _values(node: yaml.Node, values: Schema, lines: list[str], path: str = "") -> Iterator[Entry]:
    """A value is described by the comment above it. A mapping that has none is a group of them."""
    for key, child in node.value:
        above = (line.strip() for line in reversed(lines[: key.start_mark.line]))
        comment = [line[1:] for line in takewhile(lambda line: line.startswith("#"), above)]
        name, value = path + key.value, values[key.value]
        if isinstance(value, dict) and value and not comment:
            yield from _values(child, value, lines, f"{name}.")
        else:
            default = "" if value in ("", [], {}) else f"`{json.dumps(value)}`"
            yield Entry(name, [default], " ".join(reversed(comment)))


PAGES: dict[str, Callable[[], Page]] = {
    "commands.md": commands,
    "resources.md": resources,
    "keys.md": labels_and_annotations,
    "waits.md": waits,
    "findings.md": findings,
    "metrics.md": metrics,
    "chart.md": chart,
}


def render(page: Page) -> str:
    notice = f"<!-- Written by `make reference`. Make changes in {page.source}. -->"
    parts = [notice, f"# {page.title}", inspect.cleandoc(page.lead)]
    for section in page.sections:
        parts += [f"## {section.title}", inspect.cleandoc(section.lead), _table(section)]
    return "\n\n".join(filter(None, map(str.strip, parts))) + "\n"


def _table(section: Section) -> str:
    rows = [_row([f"`{it.name}`", *it.details, it.meaning]) for it in section.entries]
    rule = "|---" * len(section.header) + "|"
    return "\n".join([_row(section.header), rule, *rows]) if rows else ""


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_escaped, cells))} |"


def _escaped(text: str) -> str:
    """A bar would end the cell, and outside code `<name>` would be taken for a tag."""
    line = " ".join(text.split()).replace("|", r"\|")
    return re.sub(r"(`[^`]*`)|[<*]", lambda found: found[1] or f"\\{found[0]}", line)


def _read(path: str) -> str:
    return (CHECKOUT / path).read_text("utf-8")


def main() -> None:
    for name, make in PAGES.items():
        (REFERENCE / name).write_text(render(make()), "utf-8")


if __name__ == "__main__":
    main()
