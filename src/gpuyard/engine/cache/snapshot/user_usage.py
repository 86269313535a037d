"""What each user takes of a queue, now and of late."""

from collections.abc import Iterator, Mapping
from heapq import nlargest

from gpuyard.engine.cache.snapshot.limits import Limited
from gpuyard.engine.cache.snapshot.queue_usage import QueueUsage
from gpuyard.engine.util import tuning
from gpuyard.model.queues import GPUS, Quota, own_queue

# Even with the longest names, they leave the checkpoint inside the size of one Kubernetes object.
_USERS_KEPT = 2000


class UserUsage(Limited):
    """One user's pods in one queue, its children's included."""

    def __init__(self, queue: str, user: str, limit: Quota) -> None:
        super().__init__(name=queue, limit=limit, user=user)
        self.path: list[UserUsage] = [self]
        """Itself, and the same user in each queue above that has a `userLimit`."""
        self.pods = 0
        self.recent = 0.0
        """The milli-GPU that the user has taken, as a decaying mean."""
        self.last_used = 0

    @property
    def load(self) -> float:
        """Return what orders a queue's users. The lowest goes first."""
        return self.used[GPUS] + tuning.USERS_RECENT_USE_WEIGHT * self.recent


class Users:
    """The usage of every user that has pods in a queue, or has had of late."""

    def __init__(self) -> None:
        self._of_leaf: dict[QueueUsage, dict[str, UserUsage]] = {}
        self._above: dict[tuple[QueueUsage, str], UserUsage] = {}

    def __iter__(self) -> Iterator[UserUsage]:
        return (each for users in self._of_leaf.values() for each in users.values())

    def of(self, leaf: QueueUsage, user: str) -> UserUsage:
        if (users := self._of_leaf.get(leaf)) is None:
            users = self._of_leaf[leaf] = {}
        if user not in users:
            own = users[user] = UserUsage(leaf.name, user, leaf.spec.user_limit)
            for queue in (each for each in leaf.path[1:] if each.spec.user_limit):
                new = UserUsage(queue.name, user, queue.spec.user_limit)
                own.path.append(self._above.setdefault((queue, user), new))
            own.limited = [*(each for each in own.path if each.limit), *leaf.limited]
        return users[user]

    def in_queue(self, leaf: QueueUsage) -> Mapping[str, UserUsage]:
        return self._of_leaf.get(leaf, {})

    def note_use(self, leaf: QueueUsage) -> None:
        """Take what a queue's users use now to be their use until the next call."""
        for each in self.in_queue(leaf).values():
            each.last_used = each.used[GPUS]

    def decay(self, kept: float) -> None:
        """Keep this part of the recent use, and forget the users who have gone."""
        gone = []
        for leaf, users in self._of_leaf.items():
            for name, each in users.items():
                each.recent = kept * each.recent + (1 - kept) * each.last_used
                if not each.pods and each.recent < 1:
                    gone.append((leaf, name))
        for leaf, name in gone:
            del self._of_leaf[leaf][name]
            if not self._of_leaf[leaf]:
                del self._of_leaf[leaf]
        if gone and self._above:
            needed = {above for each in self for above in each.path}
            self._above = {key: it for key, it in self._above.items() if it in needed}

    def that_matter(self) -> Iterator[UserUsage]:
        """Yield all but a namespace that has a queue to itself, and so is ordered against none."""
        for users in self._of_leaf.values():
            if len(users) > 1 or not next(iter(users)).startswith(own_queue("")):
                yield from users.values()

    def recent_use(self) -> dict[str, dict[str, float]]:
        """Return it by queue and user, for those who have taken the most."""
        found: dict[str, dict[str, float]] = {}
        for each in nlargest(_USERS_KEPT, self.that_matter(), key=lambda it: it.recent):
            if each.recent >= 1:
                found.setdefault(each.name, {})[each.user or ""] = round(each.recent, 1)
        return found
