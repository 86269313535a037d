"""What a gang needs of its pods' roles, beyond their number."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import attrgetter

from gpuyard.model.pods import Gang, Pod


def required_pods(gang: Gang, pods: Iterable[Pod]) -> tuple[frozenset[str], bool]:
    """Return the first pods of each role up to its minimum, and whether every one is reached."""
    if not gang.minima:
        return frozenset(), True
    lacking, required = Counter(dict(gang.minima)), set()
    for pod in pods:
        if pod.gang and lacking[pod.gang.role] > 0:
            lacking[pod.gang.role] -= 1
            required.add(pod.uid)
    return frozenset(required), not any(count > 0 for count in lacking.values())


def conflicting_sizes(waiting: Iterable[Pod]) -> tuple[int, ...]:
    """Return the gang sizes that waiting pods of one role state, if they are not all the same."""
    stated: dict[str, set[int]] = defaultdict(set)
    for gang in filter(None, dict.fromkeys(map(attrgetter("gang"), waiting))):
        stated[gang.role].add(gang.size)
    return next((tuple(sorted(sizes)) for sizes in stated.values() if len(sizes) > 1), ())
