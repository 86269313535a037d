"""Which machines are taken to have lost their node."""

import time

from gpuyard.kube.informers.deleted_nodes import DeletedNodes
from gpuyard.model.pools import Machine


def test_a_machine_has_lost_only_a_node_that_was_here_and_went_after_the_machine_was_made():
    deleted, now = DeletedNodes(), time.time()
    deleted.add("gpu-1", "aws:///a/i-1")

    def name_for(node, created):
        return deleted.name_for(Machine(name="m", node=node, created=created))

    assert name_for("gpu-1", now - 60) == name_for("aws:///a/i-1", None) == "gpu-1"
    assert name_for("gpu-1", now + 60) is None
    assert name_for("of-another-cluster", now - 60) is None
    assert name_for(None, now - 60) is None
