"""Finding the pod or owner that somebody has named."""

from collections.abc import Iterator
from difflib import get_close_matches

from gpuyard.diagnose import kinds
from gpuyard.diagnose.cluster_index import ClusterIndex, Owner
from gpuyard.errors import InputError
from gpuyard.kube.api.objects import Object

_SHORT = {"po": "pod", "deploy": "deployment", "sts": "statefulset", "rs": "replicaset"}
_SHORT |= {"ds": "daemonset", "cj": "cronjob", "lws": "leaderworkerset"}


class NotFound(InputError):
    """No pod or owner has the name. The Events in `cluster` may still tell of one that had."""

    def __init__(self, message: str, cluster: ClusterIndex, namespace: str | None) -> None:
        super().__init__(message)
        self.cluster, self.namespace = cluster, namespace


def kind_and_name(named: str) -> tuple[str, str]:
    """Split KIND/NAME. The kind is in lower case and without its group, or is empty."""
    prefix, _, name = named.strip().rpartition("/")
    return _SHORT.get(word := prefix.lower().partition(".")[0], word), name


def find_subject(cluster: ClusterIndex, named: str, namespace: str | None) -> Owner:
    """Find what NAME, KIND/NAME or NAMESPACE/NAME names, or raise InputError.

    If `namespace` is None, it is looked for in all namespaces.
    """
    prefix, (word, name) = named.strip().rpartition("/")[0], kind_and_name(named)
    everything = list({each.title: each for each in _subjects(cluster)}.values())
    of_kind = [it for it in everything if word in ("", it.kind.name.lower(), it.kind.plural)]
    if not of_kind and any(it.metadata.namespace == prefix for it in everything):
        of_kind, namespace = everything, prefix
    with_name = [each for each in of_kind if each.metadata.name == name]
    found = [each for each in with_name if namespace in (None, each.metadata.namespace)]
    if len(namespaces := sorted({each.metadata.namespace for each in found})) > 1:
        raise InputError(
            f"there is a {name} in each of {', '.join(namespaces)}. Choose one with -n"
        )
    if found:
        return min(
            found, key=lambda it: (it.kind != kinds.POD, len(cluster.owners_of(it.metadata)))
        )
    raise NotFound(_not_found(cluster, named, name, namespace, everything), cluster, namespace)


def _subjects(cluster: ClusterIndex) -> Iterator[Owner]:
    """Yield all pods and owners. An owner that was not read is known from its pods."""
    references = set()
    for pod in cluster.pods.values():
        yield Owner(kinds.POD, pod.metadata)
        owner = pod.metadata.controller
        if owner and (key := (pod.metadata.namespace, owner.kind, owner.name)) not in references:
            references.add(key)
            yield from cluster.owners_of(pod.metadata)
    for kind in kinds.OWNERS:
        yield from (Owner(kind, it.metadata) for it in cluster.snapshot.all(kind, Object).values())


def _not_found(
    cluster: ClusterIndex, named: str, name: str, namespace: str | None, everything: list[Owner]
) -> str:
    here = [each for each in everything if namespace in (None, each.metadata.namespace)]
    names = sorted({each.metadata.name for each in here})
    close = [
        *get_close_matches(name, names, 3),
        *(it for it in names if name and it.startswith(name)),
    ]
    near = [it for one in dict.fromkeys(close) for it in here if it.metadata.name == one]
    near = [*(it for it in everything if it.metadata.name == name), *near]
    suggestions = list(dict.fromkeys(map(_as_typed, near)))
    message = f"there is no {named}"
    if namespace:
        message += f" in the namespace {namespace}"
    if suggestions:
        return f"{message}. Did you mean {', or '.join(suggestions[:3])}?"
    if unread := cluster.snapshot.unread:
        return f"{message}. Not read: {'; '.join(unread)}"
    return message if everything else f"{message}: no pod or workload was read at all"


def _as_typed(subject: Owner) -> str:
    about = subject.metadata
    return f"{subject.kind.name.lower()}/{about.name} -n {about.namespace}"
