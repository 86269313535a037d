"""The limits on input: the manual lists them, and input beyond them is refused quickly."""

import gzip
import io
import re
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from gpuyard import files, limits, yaml_loader
from gpuyard.documents import objects_in, parse_documents
from gpuyard.errors import InputError
from gpuyard.importing.conversion import convert
from gpuyard.kube.api.keys import a_duration, some_kinds
from gpuyard.kube.client.label_selector import parse_selector
from gpuyard.limits import DEEPEST_QUEUE, DEEPEST_YAML, LARGEST_FILE
from gpuyard.model.queue_tree import QueueTree
from gpuyard.model.queues import Queue
from gpuyard.replay.inputs.parsing import Notation
from gpuyard.replay.inputs.readers import read_jobs
from gpuyard.replay.inputs.slurm.values import hosts_in

FILE = Path("file")
UNITS = {"KiB": limits.KIB, "MiB": limits.MIB, "GiB": limits.GIB}
STATED_AS = {
    "A file": "LARGEST_FILE",
    "A YAML file": "LARGEST_YAML",
    "YAML nesting": "DEEPEST_YAML",
    "YAML aliases and merge keys": "MOST_VALUES_A_CHARACTER",
    "A gang": "MOST_PODS_A_GANG",
    "A scaler's `schedules`": "MOST_SCHEDULES",
    "A schedule's `duration`": "LONGEST_WINDOW_DAYS",
    "Queue depth": "DEEPEST_QUEUE",
    "The `nodes` listed in a scenario": "MOST_NODES_A_SCENARIO",
    "The jobs of a replay": "MOST_PODS_A_REPLAY",
    "Those that wait or run at one moment": "MOST_PODS_AT_ONCE",
    "The values of `replay --vary`": "MOST_VALUES_VARIED",
    "Spread constraints, or pod affinity terms": "MOST_POD_TERMS",
    "Selector expressions": "MOST_EXPRESSIONS",
    "Selector values": "MOST_SELECTOR_VALUES",
    "Tolerations": "MOST_TOLERATIONS",
    "Host ports": "MOST_HOST_PORTS",
    "Volumes": "MOST_VOLUMES",
    "Containers": "MOST_CONTAINERS",
    "Labels": "MOST_LABELS",
    "Kinds of resource": "MOST_RESOURCES",
    "A pod's claims, or their requests": "MOST_DEVICE_REQUESTS",
    "The devices of one claim": "MOST_DEVICES_A_CLAIM",
    "The pods that share one claim": "MOST_PODS_A_CLAIM",
    "The devices of one pod": "MOST_DEVICES_A_POD",
    "One selector on one device": "LONGEST_SELECTOR_MS",
    "The search on one node": "MOST_STEPS_A_NODE",
    "Running pods' terms that could match one pod": "MOST_TERMS_AGAINST_A_POD",
    "The roles of a PodGroup or an owner": "MOST_ROLES",
    "Sparing a pod whose owner or PodGroup cannot be read": "LONGEST_UNREAD",
    "A scaler's replica": "MOST_PODS_A_REPLICA",
    "The `spec` of a scaler's target": "LARGEST_TARGET",
    "A scrape, or Prometheus's reply": "LARGEST_SCRAPE",
    "The samples read from one scrape": "MOST_SAMPLES",
    "The ports of one Service": "MOST_PORTS_A_SERVICE",
    "The headers of an HTTP/1.1 request": "LARGEST_HEADERS",
    "A request's wait": "LONGEST_HOLD",
    "The ports of all Services": "MOST_ACTIVATOR_PORTS",
    "Their routes, with their selectors": "LARGEST_ROUTE_TABLE",
    "Requests in one activator": "MOST_ACTIVATOR_REQUESTS",
    "Their bytes, while they are held": "MOST_HELD_BYTES",
    "Callers' connections to it": "MOST_ACTIVATOR_CONNECTIONS",
    "Their text": "LARGEST_SAMPLES",
    "One of them": "LONGEST_SAMPLE",
    "The lines of one scrape": "MOST_LINES",
    "A histogram": "MOST_BUCKETS",
    "Scrapes and queries under way": "MOST_SCRAPES",
    "Those of one queue": "MOST_SCRAPES_A_QUEUE",
    "The controller's answer to `jobs`, `status` or `usage`, in gzip": "LARGEST_ANSWER",
    "One round of a scaler's reading": "LONGEST_ROUND",
    "One past day's usage in its GpuLedger": "LARGEST_USAGE_A_DAY",
    "Ended pods that wait for the database": "MOST_UNWRITTEN_RUNS",
    "Those of them that outlive the controller": "MOST_RUNS_IN_LEDGER",
    "Ended workloads in one answer of `jobs --since`": "MOST_ENDED_JOBS",
}


@contextmanager
def quickly():
    began = time.process_time()
    yield
    assert time.process_time() - began < 1


def test_manual_states_every_limit_as_it_is():
    page = (Path(__file__).parents[1] / "docs/reference/limits.md").read_text()
    rows = re.findall(r"^\| (.+?) \| ([\d,]+) (\w+)", page, re.MULTILINE)
    stated = {STATED_AS[it]: int(n.replace(",", "")) * UNITS.get(unit, 1) for it, n, unit in rows}
    assert stated == {name: it for name, it in vars(limits).items() if re.match("[A-Z]+_", name)}


def test_file_that_is_too_large_is_not_read(tmp_path):
    with (path := tmp_path / "sparse").open("wb") as file:
        file.truncate(LARGEST_FILE + 1)
    with quickly(), pytest.raises(InputError, match="holds more than the 2 GiB"):
        files.read_text(path)


def test_pipes_and_gzip_are_held_to_the_same_size(monkeypatch):
    monkeypatch.setattr(files, "LARGEST_FILE", 1000)
    assert files.decoded(gzip.compress(b"a" * 1000), FILE) == "a" * 1000
    with pytest.raises(InputError, match="unpacks to more than"):
        files.decoded(gzip.compress(b"a" * 600) * 2, FILE)
    with pytest.raises(InputError, match="holds more than"):
        files.read_stream(io.BytesIO(b"a" * 1001), FILE)


def test_yaml_that_is_too_large_is_not_parsed(monkeypatch):
    monkeypatch.setattr(yaml_loader, "LARGEST_YAML", 10)
    with pytest.raises(InputError, match="MiB of YAML"):
        parse_documents("name: longer", FILE)


def doubling(form, times=40):
    return "a0: &a0 {k: v}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {form.replace('@', f'*a{n}')}\n" for n in range(times)
    )


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[\n" * 100_000, "more than 100 levels"),
        ("- " * (DEEPEST_YAML + 1), "more than 100 levels"),
        (doubling("[@]", DEEPEST_YAML), "more than 100 levels"),
        (doubling("[@, @]"), "repeat too much"),
        (doubling("{<<: [@, @]}"), "repeat too much"),
        (f"---\n{doubling('[@, @]', 11)}" * 100, "repeat too much"),
        (f"- &a {'x' * 20_000}\n" + "- *a\n" * 5000, "repeat too much"),
        ("&a {<<: *a}", "inside itself"),
    ],
    ids=range(8),
)
def test_yaml_that_stands_for_too_much_is_refused_at_its_line(text, complaint):
    with quickly(), pytest.raises(InputError, match=rf"file:\d+:\d+: .*{complaint}"):
        parse_documents(text, FILE)


def test_yaml_within_the_limits_is_read():
    assert parse_documents("- " * DEEPEST_YAML, FILE)
    (merged,) = parse_documents("a: {b: &b {<<: {k: 1, j: 1}, k: 2}}\nc: {<<: *b}", FILE)
    assert merged.data["c"] == {"k": 2, "j": 1}


def test_queue_that_is_too_deep_stands_at_the_top():
    with quickly():
        tree = QueueTree(Queue(name=str(n), parent=str(n - 1) if n else None) for n in range(3000))
    assert len(tree.lineage(str(DEEPEST_QUEUE - 1))) == DEEPEST_QUEUE
    assert len(tree.lineage(str(DEEPEST_QUEUE))) == 1
    assert tree.faults[str(DEEPEST_QUEUE)] == "It is nested more than 32 queues deep"


def test_queue_that_is_too_deep_is_not_imported():
    queue = "---\napiVersion: scheduling.run.ai/v2\nkind: Queue\n"
    queue += "metadata: {name: q%d}\nspec: {parentQueue: q%d}\n"
    chain = [queue % (n + 1, n) for n in range(DEEPEST_QUEUE + 1)]
    assert convert(objects_in(parse_documents("".join(chain[:-1]), FILE)))
    with pytest.raises(InputError, match="more than 32 queues deep"):
        convert(objects_in(parse_documents("".join(chain), FILE)))


def test_parts_of_a_job_count_toward_its_gang():
    text = "name,submit,duration,gpus,pods,part_of\na,0,1,1,60000,\nb,0,1,1,60000,a\n"
    with pytest.raises(InputError, match=r"file:2:1: .* more than 100,000 pods"):
        read_jobs(FILE, text)


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (a_duration, "111s" * 15 + "111x"),
        (some_kinds, "a" + " " * 50_000 + "b"),
        (parse_selector, "a=" + " " * 50_000 + "!"),
        (Notation(",", []).moment, "2025-01-01" + " " * 50_000 + "a\nb"),
        (hosts_in, "g" + "[1-99999]" * 1000),
    ],
    ids=range(5),
)
def test_value_that_nearly_matches_does_not_take_long(parse, text):
    with quickly(), suppress(ValueError):
        parse(text)
