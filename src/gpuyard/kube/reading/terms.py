"""A pod's queue, and the terms on which it runs there. Replay's jobs get theirs the same way."""

from msgspec.structs import replace

from gpuyard.engine.sharing.queues import QueueTree
from gpuyard.kube.keys import Keys, a_duration, a_name, a_truth
from gpuyard.model.reasons import NoQueue
from gpuyard.model.rules import Rules
from gpuyard.model.terms import Terms


def choose_queue(tree: QueueTree, namespace: str, keys: Keys) -> tuple[str | None, NoQueue | None]:
    return tree.queue_of(namespace, keys.get("queue", a_name))


def stated_terms(keys: Keys) -> Terms:
    preemptible = keys.get("preemptible", a_truth)
    # Protection that was misspelt is better kept than lost.
    if preemptible is None and "preemptible" in keys:
        preemptible = False
    return Terms(
        preemptible=preemptible,
        serving=bool(keys.get("serving", a_truth)),
        expected_runtime=keys.get("expected-runtime", a_duration),
        checkpoint_interval=keys.get("checkpoint-interval", a_duration),
    )


def within_queue(rules: Rules, tree: QueueTree, queue: str | None) -> Rules:
    pinned = tree.node_rules(queue)
    return replace(rules, nodes=(*rules.nodes, *pinned)) if pinned else rules
