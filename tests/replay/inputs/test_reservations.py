"""GpuReservations in a replay's manifests."""

import pytest

from gpuyard.errors import InputError
from gpuyard.replay.inputs.scenario import load_scenario
from gpuyard.replay.simulation.simulator import replay

MARCH_9 = "2027-03-09T08:00:00Z"


@pytest.fixture
def load(tmp_path):
    def loaded(spec, submit="0", more=""):
        about = "apiVersion: gpuyard.io/v1alpha1\nkind: GpuReservation\nmetadata: {name: r7}"
        (manifest := tmp_path / "r7.yaml").write_text(f"{about}\nspec: {{{spec}}}\n")
        (tmp_path / "jobs.csv").write_text(f"name,submit,duration,gpus\na,{submit},3h,1\n")
        (scenario := tmp_path / "scenario.yaml").write_text(
            f"nodes: [{{gpus: 8}}]\njobs: jobs.csv\n{more}"
        )
        return load_scenario(scenario, None, None, [manifest])

    return loaded


@pytest.mark.parametrize("policy", ["gpuyard", "stack", "fifo", "static"])
@pytest.mark.parametrize(
    ("start", "submit"),
    [("3600", "0"), (MARCH_9, "2027-03-09T07:00:00Z"), (f"'{MARCH_9}'", "2027-03-09T07:00:00Z")],
)
def test_job_is_evicted_for_it_and_goes_on_after_however_long(load, caplog, policy, start, submit):
    scenario = load(f"start: {start}, duration: 2w", submit, "checkpointInterval: 30m")
    (record,) = replay(scenario, policy).records
    first, second = record.runs
    assert (first.end - first.start, second.start - first.start) == (3595, 3600 + 14 * 86_400)
    assert not caplog.text


def test_time_counts_from_the_origin_and_seconds_do_not(load):
    origin = "origin: 2027-03-09T06:00:00Z"
    starts = [load(f"start: {it}, duration: 1h", more=origin) for it in (MARCH_9, 60)]
    assert [each.reservations[0].start for each in starts] == [7200, 60]


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ("duration: 1h", "start: it is required"),
        ("start: tuesday, duration: 1h", "start: 'tuesday' is not a time"),
        ("start: .inf, duration: 1h", "start: 'inf' is not a time"),
        ("start: 0, duration: 0s", "duration: '0s' is less than a second"),
        ("start: 0, duration: 99999999w", "duration: it is too long"),
        ("start: 0, duration: 1h, gpus: 0", "gpus: it must be at least 1"),
        ("start: 0, duration: 1h, nodeSelector: {'a b': c}", "is not the key of a node label"),
    ],
)
def test_bad_value_is_refused_by_its_field(load, spec, said):
    with pytest.raises(InputError, match=f"r7.yaml:4:.*{said}"):
        load(spec)


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        (f"start: {MARCH_9}", "start: it is at 1,804,579,200 s on replay's clock"),
        ("start: 9, gpus: 9", "gpus: it asks for 9 GPUs"),
        ("start: 9, nodeSelector: {rack: r7}", "nodeSelector: it matches no node"),
        ("start: 9, queues: [default, visoin]", "there is no queue or namespace visoin."),
    ],
)
def test_one_that_cannot_do_what_it_says_is_warned_of(load, caplog, spec, said):
    load(f"{spec}, duration: 1h")
    assert said in caplog.text
