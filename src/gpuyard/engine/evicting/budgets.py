"""How many more pods each disruption budget lets go."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gpuyard.model.pods import Pod
from gpuyard.model.terms import Budget


class Budgets:
    def __init__(self) -> None:
        self._by_namespace: dict[str, dict[str, Budget]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_namespace)

    def __iter__(self) -> Iterator[Budget]:
        return (each for budgets in self._by_namespace.values() for each in budgets.values())

    def set(self, namespace: str, name: str, budget: Budget | None) -> None:
        budgets = self._by_namespace.setdefault(namespace, {})
        budgets.pop(name, None)
        if budget:
            budgets[name] = budget
        elif not budgets:
            del self._by_namespace[namespace]

    def broken_by(self, pods: Iterable[Pod]) -> list[str]:
        """The budgets that would refuse the eviction of all of these pods."""
        spent: Counter[Budget] = Counter()
        for pod in pods:
            covering = self._covering(pod)
            for budget in covering:
                # The API server will not evict a pod that more than one budget covers.
                spent[budget] += 1 if len(covering) == 1 else budget.allowed + 1
        return [f"{it.namespace}/{it.name}" for it, count in spent.items() if count > it.allowed]

    def spend(self, pod: Pod) -> None:
        """Until the budget's own status tells of the eviction."""
        for budget in self._covering(pod):
            less = replace(budget, allowed=max(0, budget.allowed - 1))
            self._by_namespace[budget.namespace][budget.name] = less

    def _covering(self, pod: Pod) -> list[Budget]:
        budgets = self._by_namespace.get(pod.namespace, {}).values()
        return [budget for budget in budgets if budget.selector.matches(pod.labels)]
