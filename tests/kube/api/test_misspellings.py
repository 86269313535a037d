"""Keys that are meant for gpuyard, and that it does not know."""

import pytest

from gpuyard.kube.api.keys import ADMINISTRATORS_KEYS, POD_KEYS, PREFIX, WRITTEN_KEYS
from gpuyard.kube.api.misspellings import misspellings, misspellings_in


@pytest.mark.parametrize(
    "key",
    [
        "gpuyard.io/gangsize",
        "gpuyard.io/gangSize",
        "gpuyard.io/gang_size",
        "gpuyard.io/gang-szie",
        "gpuyrad.io/gang-size",
        "gpuyard.com/gang-size",
        "gpuyard/gang-size",
    ],
)
def test_a_misspelt_key_gets_the_likely_spelling(key):
    (told,) = misspellings({key: "4"})
    assert told.startswith(key) and told.endswith("Did you mean gpuyard.io/gang-size?")


def test_known_keys_and_other_projects_keys_pass():
    known = [PREFIX + name for name in (*POD_KEYS, *ADMINISTRATORS_KEYS, *WRITTEN_KEYS)]
    foreign = "sandbox.gpuyard.io/serve", "kai.scheduler/queue", "gpu.io/queue", "queue"
    assert misspellings(dict.fromkeys([*known, *foreign], "")) == []


def test_a_manifests_templates_are_searched_and_a_flood_is_cut_short():
    template = {"metadata": {"labels": {"gpuyard.io/zzz": ""}}}
    nested = {"spec": {"replicatedJobs": [{"template": {"spec": {"template": template}}}]}}
    assert misspellings_in(nested) == [
        "gpuyard.io/zzz is not a key that gpuyard knows, so it is ignored."
    ]
    flood = {f"{PREFIX}x{n}": "" for n in range(10_000)}
    assert len(misspellings_in({"metadata": {"annotations": flood, "labels": None}})) == 5
