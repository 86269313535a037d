"""An amount that namespaces share, and that none of them can use up."""

from collections import Counter


class Shared:
    """Lets a namespace take no more than it leaves free: one alone gets half of the total."""

    def __init__(self, total: int) -> None:
        self._free, self._used = total, Counter[str]()

    def take(self, namespace: str, amount: int = 1) -> bool:
        """Take the amount if the namespace may have it, and return whether it may."""
        if self._used[namespace] + amount > self._free - amount:
            return False
        self.add(namespace, amount)
        return True

    def add(self, namespace: str, amount: int) -> None:
        """Count an amount as used, whatever the limit."""
        self._used[namespace] += amount
        self._free -= amount
        if not self._used[namespace]:
            del self._used[namespace]

    def release(self, namespace: str, amount: int = 1) -> None:
        self.add(namespace, -amount)
