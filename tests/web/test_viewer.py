"""What somebody who may list only some namespaces is shown."""

import msgspec
import pytest

from gpuyard.web.gpu_map import gpu_map, node_in_full
from gpuyard.web.summary import summary
from gpuyard.web.viewer import SEES_ALL, Viewer
from tests.support.made_up import StillLoop
from tests.support.yard import node, pod, queue

LAB = Viewer(frozenset({"lab"}))


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("For lab/train, not ops/a.b-1.", "For lab/train, not (hidden)."),
        ("84 requests/s on 1/2 of nvidia.com/gpu for Job/x", None),
        ("Queue namespace/lab holds it.", None),
    ],
)
def test_a_message_loses_the_names_of_other_namespaces(message, shown):
    assert (LAB.text(message), SEES_ALL.text(message)) == (shown or message, message)


@pytest.mark.parametrize("namespace", ["ops", "42"])
@pytest.mark.parametrize("gang", ["Llama-70B", "7-big", "run of queue Acme", "a\nb", "模型"])
def test_a_preemptor_is_hidden_whatever_its_gang_is_called(namespace, gang):
    message = "Its capacity goes to {} of queue owner, which has a higher priority.".format
    named = message(f"{namespace}/{gang}")
    assert (LAB.text(named), LAB.preemptor_in(named)) == (message("(hidden)"), None)
    assert Viewer(frozenset({namespace})).preemptor_in(named) == (namespace, gang)


def test_the_queues_of_hidden_namespaces_stay_apart():
    first, second = LAB.queue("namespace/ops"), LAB.queue("namespace/dev")
    assert first != second and "ops" not in first and LAB.text("namespace/ops") == first


async def test_nothing_names_another_namespace_or_its_pods_users_or_services():
    loop = StillLoop(node("n0"), queues=[queue("owed", 8)])
    theirs = {"namespace": "secret", "stamped_user": "secret-user"}
    runs = pod(6, name="secret-runs", on="n0", managed=False, **theirs)
    own = pod(8, name="mine", namespace="lab", queue="owed")
    loop.put(runs, pod(9, name="secret-waits", **theirs), own).plan()
    loop.add_service("secret/secret-chat")
    loop.audit.evicted(runs, "Preempted", "It is preempted for secret-waits.")
    group = loop.add_pool("burst", "a", 1, 5.0)
    loop.audit.ordered(group.key, group, 1, "Ordered", "secret/secret-waits needs it")

    async def shown_to(viewer):
        found = await summary(loop, viewer), await gpu_map(loop, viewer)
        return [msgspec.json.encode(it) for it in (*found, node_in_full(loop, "n0", viewer))]

    assert all(b"secret" in each for each in await shown_to(SEES_ALL))
    texts = await shown_to(LAB)
    assert b"mine" in texts[0] and not any(b"secret" in each for each in texts)
