"""Reading nodes, jobs, scenarios and queues, as people save them."""

import gzip
from pathlib import Path

import pytest

from gpuyard.errors import InputError
from gpuyard.model.gpus import GPU_MODEL
from gpuyard.model.resources import CPU, GPU, MEMORY
from gpuyard.replay.inputs.manifests import read_manifests
from gpuyard.replay.inputs.readers import read_jobs, read_nodes
from gpuyard.replay.inputs.scenario import load_scenario
from gpuyard.replay.model.trace import Job, requirements_of

CLEAN = "name,submit,duration,gpus,memory\nré,0,5400,0.5,1.5Gi\nb,90,,2,\n"
ROWS = CLEAN.splitlines(keepends=True)[1:]
HEADER = "name,submit,duration,gpus\n"


@pytest.fixture
def file(tmp_path):
    def write(content, name="file.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def test_every_column_of_our_jobs_file(file):
    text = "name,submit,duration,gpus,pods,cpu,memory,queue,models,priority\n"
    (job,) = read_jobs(file(text + "a,1m,2h,8,4,500m,1Gi,nlp,H100|A100,-5\n"))
    requirements = requirements_of(8000, 500, 2**30, ["A100", "H100"])
    assert job == Job(
        name="a",
        submit=60,
        duration=7200,
        requirements=requirements,
        pods=4,
        queue="nlp",
        priority=-5,
    )


def test_column_with_a_slash_is_a_node_label(file):
    ((node, _),) = read_nodes(
        file("name,gpus,model,cpu,memory,example.com/Rack\nn,8,A100,64,1Ti,r1\n")
    )
    assert [node.allocatable[each] for each in (GPU, CPU, MEMORY)] == [8, 64_000, 2**40]
    assert (node.labels[GPU_MODEL], node.labels["example.com/Rack"]) == ("A100", "r1")


def test_alibabas_layout_with_and_without_times(file):
    ((node, _),) = read_nodes(file("sn,cpu_milli,memory_mib,gpu,model\nm1,32000,1024,2,T4\n"))
    assert (node.name, node.allocatable[MEMORY], node.labels[GPU_MODEL]) == ("m1", 2**30, "T4")

    short = "name,cpu_milli,memory_mib,num_gpu,gpu_milli"
    full = f"{short},gpu_spec,qos,pod_phase,creation_time,deletion_time,scheduled_time\n"
    ran, never_ran = read_jobs(
        file(full + "p,10,1,1,250,T4,LS,Running,5,30,20\nq,0,0,0,0,,BE,Pending,7,9,\n")
    )
    assert ran == Job(
        name="p", submit=5, duration=10, requirements=requirements_of(250, 10, 2**20, ["T4"])
    )
    assert (never_ran.submit, never_ran.duration) == (7, 2)
    (timeless,) = read_jobs(file(f"{short}\np,0,0,4,1000\n"))
    assert timeless == Job(name="p", submit=0, duration=None, requirements=requirements_of(4000))


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        b"".join((CLEAN.split("\n")[0] + "\n" + row).encode("utf-8-sig") for row in ROWS),
        CLEAN.encode("cp1252"),
        gzip.compress(CLEAN.encode("utf-16"), mtime=0),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n,,,\n\n"),
        CLEAN.replace("name,submit", '" Name",SUBMIT'),
        CLEAN.replace("5400", '"5,400"'),
        CLEAN.replace("5400", "1:30:00").replace("1.5Gi", "1.5 GiB"),
        CLEAN.replace("5400", "1 hour 30 min").replace(",2,", ",2.0,N/A"),
        CLEAN.replace(",0,", ",2025-03-01T12:00:00+01:00,").replace(
            ",90,", ",2025-03-01 11:01:30,"
        ),
        CLEAN.replace(",0,", ",3/13/2025 11:59 AM,").replace(",90,", ",3/13/2025 12:00:30 PM,"),
        CLEAN.replace(",0,", ",01.03.2025,").replace(",90,", ",01.03.2025 0:01:30,"),
        CLEAN.replace(",0,", ",1 Mar 2025,").replace(",90,", ',"March 1, 2025 00:01:30",'),
        CLEAN + "Total,,5400,2.5,\n",
        "Jobs of March\n# exported by hand\n\n" + CLEAN + "# the end",
    ],
)
def test_file_as_people_save_it_reads_like_the_clean_one(file, saved):
    assert read_jobs(file(saved)) == read_jobs(file(CLEAN))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", ":1:1: a jobs file needs a header with: name, submit, duration, gpus"),
        ("name,submit,gpus\na,0,1\n", ":1:1: a jobs file needs a header with: duration"),
        (HEADER, ": there are no jobs"),
        (HEADER + "a,0,-1,1\n", ":2:3: column duration: '-1' is below zero"),
        (HEADER + "a,0,inf,1\n", ":2:3: column duration"),
        (HEADER + "a,0,1,1.5\n", ":2:4: column gpus: '1.5' is neither whole GPUs nor a fraction"),
        (f"```csv\n{CLEAN}```\n", ":5:2: column submit: it is empty"),
        (HEADER + "a,0,1\n", ":2:4: column gpus: it is empty"),
        (HEADER + "a,0,1,0,5\n", ":2:5: more values than the header has columns"),
        (HEADER + "a,0,1,1\n\na,0,1,1\n", ":4:1: column name: 'a' is on line 2 too"),
        (HEADER + 'a,0,1,1\n"b,0,1,1\nc,0,1,1\n', ":3:1: a double quote is never closed"),
        (HEADER + "a,0,1,1\nb,2025-01-01,1,1\n", ":3:2: column submit: the column mixes"),
        (HEADER + "a,01/02/2025,1,1\n", "may have its day or its month first"),
        ("name;submit;duration;gpus\na;0;1.234;1\n", "'1.234' can be read two ways"),
        ("name,submit,duration,gpus,GPUs\n", ":1:5: a second column gpus"),
        (b"PK\x03\x04\x14\x00", ": this is not a text file"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], ": this gzip file is damaged or cut short"),
        (HEADER[:-1] + ",gpu-kind\na,0,1,1,x\n", ":2:5: column gpu-kind: 'x' is not whole"),
    ],
)
def test_fault_is_given_with_its_place(file, text, complaint):
    with pytest.raises(InputError) as raised:
        read_jobs(file(text))
    assert "file.csv" in str(raised.value) and complaint in str(raised.value)


def test_misspelt_column_is_pointed_out(file, caplog):
    read_jobs(file("name,submit,duration,gpus,prioirty\na,0,1,1,5\n"))
    assert "the column prioirty is not used. Did you mean priority?" in caplog.text


def test_headers_case_and_gaps_do_not_count_but_in_the_name_of_a_label(file, caplog):
    clean = read_nodes(file("name,gpus,time_slices,example.com/rack\nn,8,2,r1\n"))
    assert read_nodes(file("Name,GPUs,TimeSlices,EXAMPLE.COM/RACK\nn,8,2,r1\n")) == clean
    assert "EXAMPLE.COM/RACK is read as the label example.com/rack" in caplog.text


def test_dates_that_a_spreadsheet_turned_into_numbers_are_refused(file, caplog):
    with pytest.raises(InputError, match=r":2:2: column submit: .* a spreadsheet's day numbers"):
        read_jobs(file(HEADER + "a,45730.375,1,1\nb,45731,1,1\n"))
    assert read_jobs(file(HEADER + "a,45730.375s,1,1\nb,45731,1,1\n"))[0].submit == 45730.375
    assert not caplog.text
    assert read_jobs(file(HEADER + "a,43200,1,1\n"))[0].submit == 43200
    assert "look like a spreadsheet's day numbers" in caplog.text


@pytest.mark.parametrize(
    ("job_at", "origin", "start", "expected", "warning"),
    [
        ("2025-03-01 00:00", "", "", (0, 43_200), ""),
        ("2025-03-01 13:00", "", "", (3600, 0), ""),
        ("2025-03-01 01:00", "origin: 2025-03-01T00:00:00Z", "", (3600, 43_200), ""),
        ("2025-03-01 01:00", "origin: 2027-01-01T00:00:00Z", "", (0, 39_600), "are moved on"),
        ("60", "", "", (60, 0), ""),
        ("2025-02-01 12:00", "", "", (0, 28 * 86_400), "they never meet"),
        ("2025-02-01 12:00", "", ", start: 1m", (0, 60), ""),
    ],
)
def test_timestamps_of_all_files_are_on_one_clock(
    file, caplog, job_at, origin, start, expected, warning
):
    file(f"{HEADER}a,{job_at},2h,1\n", "jobs.csv")
    file("time,requests_per_second\n2025-03-01 12:00,1\n2025-03-01 13:00,1\n", "rates.csv")
    service = f"{{name: s, rates: rates.csv, profile: triton-20ms, slo: {{latency: 1s}}{start}}}"
    path = file(f"nodes: [{{gpus: 8}}]\njobs: jobs.csv\nservices: [{service}]\n{origin}", "s.yaml")
    scenario = load_scenario(path, None, None)
    assert (scenario.jobs[0].submit, scenario.services[0].traffic.begin) == expected
    assert warning in caplog.text if warning else not caplog.text


def test_jobs_with_too_many_pods_are_refused(file):
    gangs = "".join(f"g{number},0,1,1,100000\n" for number in range(200))
    with pytest.raises(InputError, match="more than 3,000,000 pods"):
        read_jobs(file(f"name,submit,duration,gpus,pods\n{gangs}"))


def test_scenario_finds_files_beside_it_and_flags_take_their_place(file):
    file(CLEAN, "jobs.csv")
    path = file("nodes: [{count: 2, gpus: 8, model: A100, cpu: 64}]\njobs: jobs.csv\n", "s.yaml")
    scenario = load_scenario(path, None, None)
    assert ([node.name for node in scenario.nodes], len(scenario.jobs)) == (["node-1", "node-2"], 2)
    assert load_scenario(path, file("name,gpus\nn,3\n"), None).gpus == 3


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("nodes:\n  - count: 2\n    gpus: eight\n", ":3:5: nodes[0].gpus: Expected int"),
        ("nodes: [{gpus: 8, cpu: lots}]\n", ":1:19: nodes[0].cpu: 'lots' is not a quantity"),
        ("nodes: []\njob: x.csv\n", ":2:1: job: there is no such field. Did you mean jobs?"),
        ("nodes: [{gpu: 8}]\n", ":1:10: nodes[0].gpu: there is no such field. Did you mean gpus?"),
        ("RESTART_COST: 1s\n", "Did you mean restartCost?"),
        ("failures: [{why: x}]\n", "there is no such field. Choose from node, at, gpu, for"),
        ("nodes: [{gpus: 8}]\nfailures: [{node: node-1, at: 1:30}]\njobs: j", "'1:30' is not a"),
        ('jobs: "~\\0"\n', r":1:1: jobs: '\x00' is not a character"),
        ("nodes: [{gpus: 8}]\njobs: j\nrestartCost: ' '\n", ":3:1: restartCost: '' is not a"),
        ("nodes: !!bool maybe\n", ":1:8: this is no usable bool"),
        ("nodes: []\nnodes: []\n", ":2:1: a second nodes"),
        ("nodes: [\n", ":2:1: "),
        ("jobs: absent.csv\n", ":1:1: jobs: there is no file"),
        (CLEAN, "A CSV file goes after --nodes or --jobs"),
    ],
)
def test_fault_in_a_scenario_is_given_with_its_place(file, text, complaint):
    file(CLEAN, "j")
    with pytest.raises(InputError) as raised:
        load_scenario(file(text, "s.yaml"), None, None)
    assert "s.yaml" in str(raised.value) and complaint in str(raised.value)


def test_phillys_layout_is_unsorted_and_splits_large_jobs_into_gangs(file):
    rows = "2017-10-01 00:01:00,66.0,12,792.0,t1\n2017-10-01 00:00:00,5.0,3,15.0,t2\n\n"
    large, small = read_jobs(file("timestamp,duration,num_gpus,gpu_time,cluster\n" + rows))
    assert (large.submit, large.duration, large.pods, large.requirements) == (
        60,
        66,
        3,
        requirements_of(4000),
    )
    assert (small.submit, small.pods, small.requirements, small.queue) == (
        0,
        1,
        requirements_of(3000),
        "t2",
    )


def test_queues_are_read_from_a_folder_that_holds_other_kinds_too():
    (research, vision, speech), *_ = read_manifests([Path(__file__).parents[3] / "examples"])
    assert (research.guarantee, vision.limit) == ({"gpu": 24_000}, {"gpu": 48_000})
    assert (speech.parent, speech.pod_defaults) == ("research", {"preemptible": "false"})


QUEUE = "kind: GpuQueue\nmetadata: {name: q}\nspec:\n"


def test_queues_are_read_from_what_kubectl_prints(file):
    item = "{kind: GpuQueue, metadata: {name: q, uid: x}, spec: {limit: {gpu: 0.3}}, status: {}}"
    (queue,), *_ = read_manifests([file(f"kind: List\nitems: [{item}]\n", "q.yaml")])
    assert queue.limit == {"gpu": 300}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (QUEUE + "  guarantees: {gpu: 8}\n", ":4:3: spec.guarantees: there is no such field"),
        (QUEUE + "  podDefaults: {preemptable: true}\n", "Did you mean preemptible?"),
        (QUEUE.replace("q}", "q, lables: {}}"), "metadata.lables: there is no such field. Did"),
        ("apiVersion: gpuyard.io/v1alpha1\nkind: GpuQeue\n", "Did you mean GpuQueue?"),
        (QUEUE.replace("GpuQueue", "InferenceScaler") + "  maxReplica: 2", "mean maxReplicas?"),
        (QUEUE + "  limit:\n    gpus: 8\n", ":5:5: spec.limit.gpus: the keys are gpu,"),
        (QUEUE + "  weight: -1\n", ":4:3: spec.weight: Expected float >= 0"),
        (QUEUE + "  podDefaults: {serving: maybe}\n", "'maybe' is neither true nor false"),
        (QUEUE + "---\n" + QUEUE, ":6:12: metadata.name: a second queue named q"),
        ("name: q\n", ":1:1: a manifest needs a `kind`"),
    ],
)
def test_fault_in_a_queue_is_given_with_its_place(file, text, complaint):
    with pytest.raises(InputError) as raised:
        read_manifests([file(text, "q.yaml")])
    assert "q.yaml" in str(raised.value) and complaint in str(raised.value)
