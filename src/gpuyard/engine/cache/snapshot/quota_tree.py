"""The usage of all queues, and the division of the cluster among their guarantees."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from gpuyard.engine.cache.snapshot.limits import Limited
from gpuyard.engine.cache.snapshot.queue_usage import NodeSizes, QueueUsage
from gpuyard.engine.cache.snapshot.user_usage import Users, UserUsage
from gpuyard.model.arrays import Mask
from gpuyard.model.pods import Phase, Pod
from gpuyard.model.queue_tree import QueueTree
from gpuyard.model.queues import GPUS, Queue, Quota, is_gpu_key, model_key, model_of, own_queue
from gpuyard.model.resources import CPU, MEMORY

Reserved = tuple[Sequence[str], Quota]
"""The queues of an advance reservation that is on, and what it keeps for them."""
_Backed = dict[QueueUsage, Counter[str]]


class QuotaTree:
    """The only writer of each queue's usage. A namespace in no queue gets a queue of its own."""

    def __init__(self) -> None:
        self.usage_as_of: float | None = None
        """The time up to which recent use has been decayed."""
        self._start(QueueTree())

    def _start(self, tree: QueueTree) -> None:
        self.tree, self.has_queues = tree, bool(tree)
        self.top: list[QueueUsage] = []
        self.declared: dict[str, QueueUsage] = {}
        self.leaves: dict[str, QueueUsage] = {}
        self.capacity: Quota = {}
        self.largest_node = 0
        """The milli-GPU of the largest node."""
        self.usable: Quota = {}
        """As much of the capacity as is on nodes in service."""
        limited = {key for each in tree.queues.values() for key in {*each.limit, *each.user_limit}}
        self._limited_resources = {key for key in limited if not is_gpu_key(key)}
        self.limits_users = any(each.user_limit for each in tree.queues.values())
        self.limits_models = any(map(model_of, limited))
        self.users = Users()
        self._all: list[QueueUsage] = []
        self._vacant_numbers: list[int] = []
        self._charges: dict[str, tuple[Pod, str, int, QueueUsage]] = {}
        self._borrowers: Mask = np.zeros(1, np.bool_)
        self._changed: set[QueueUsage] = set()
        """The leaves whose use or guarantee `_borrowers` has yet to follow."""
        self._changed_since_decay: set[QueueUsage] = set()
        for lineage in sorted(map(tree.lineage, tree.queues), key=len):
            parent = self.declared[lineage[1].name] if len(lineage) > 1 else None
            self.declared[lineage[0].name] = self._open(lineage[0], parent)
        for name, queue in self.declared.items():
            queue.is_declared = True
            self.leaves[name] = self._open(Queue(name=name), queue) if queue.children else queue

    def __iter__(self) -> Iterator[QueueUsage]:
        """Yield each queue before its children."""
        unvisited = self.top[::-1]
        while unvisited:
            yield (queue := unvisited.pop())
            unvisited += reversed(queue.children)

    def set_queues(self, tree: QueueTree) -> None:
        """Keep only the recent use. All pods must then be charged again."""
        recent, borrowed = self.recent_use(), {it.name: it.last_borrowed for it in self.named()}
        users = list(self.users)
        self._start(tree)
        self.restore(recent, self.usage_as_of, borrowed)
        for old in users:
            new = self.user(old.name, old.user or "")
            new.recent, new.last_used = old.recent, old.last_used
        self._changed.update(self.leaves.values())

    def leaf(self, name: str) -> QueueUsage:
        """Return the usage to which the pods of a queue are charged."""
        if name not in self.leaves:
            self.leaves[name] = self._open(Queue(name=name), None)
        return self.leaves[name]

    def user(self, queue: str, name: str) -> UserUsage:
        """Return a user's part of a queue. Its limits include the queue's own."""
        return self.users.of(self.leaf(queue), name)

    def limits_of(self, pod: Pod) -> Limited:
        return self.user(pod.leaf_queue, pod.user)

    def named(self) -> Iterable[QueueUsage]:
        """Return one usage for each name: a parent's, and not the leaf for its own pods."""
        return (self.leaves | self.declared).values()

    def names_of(self, queue: str) -> tuple[str, ...]:
        """Return the names by which a pool may list a queue: its own and its ancestors'."""
        ancestors = (each.name for each in self.tree.lineage(queue))
        return queue.removeprefix(own_queue("")), *ancestors

    def charge(self, pod: Pod, model: str | None, stranded: int) -> None:
        charge = self._charges[pod.uid] = pod, model_key(model), stranded, self.leaf(pod.leaf_queue)
        self._book(*charge, 1)

    def refund(self, pod: Pod) -> None:
        self._book(*self._charges.pop(pod.uid), -1)

    def charge_unshared(self, name: str, idle: int, unit: int) -> None:
        """Charge a queue for the idle milli-GPU of its shared cards, unless others may share them.

        `unit` is the size of a card, or of a time-sliced node. Less than one of those is excused.
        """
        leaf = self.leaf(name)
        if name not in self.declared or any(each.spec.share_cards_with for each in leaf.path):
            return
        excused = max(0, min(idle, unit - 1))
        change, leaf.next_card_cost = max(0, idle - excused) - leaf.unshared, unit + excused
        self._changed.add(leaf)
        for queue in leaf.path:
            queue.unshared += change
            queue.most_unused = None

    def borrowers(self) -> Mask:
        """Return whether each leaf `may_be_borrowing`, by its number."""
        self._follow_changes()
        return self._borrowers

    def back_guarantees(
        self, capacity: Quota, usable: Quota, nodes: NodeSizes, reserved: Sequence[Reserved]
    ) -> None:
        own, self.capacity, self.largest_node = self._backed_by(reserved), capacity, nodes.most_gpu
        self.usable = _with_own(usable, own, self.top)
        for queue, guarantee in _divide(self.usable, self.top, own):
            queue.set_guarantee(guarantee, nodes)
        self._changed.update(self.leaves.values())

    def spans_nodes(self, milli_gpu: float) -> bool:
        """Return whether so many GPUs are more than any one node has."""
        return bool(milli_gpu > self.largest_node)

    def guarantees_with(self, usable: Quota, reserved: Sequence[Reserved]) -> dict[str, Quota]:
        """Return what `back_guarantees` would give each declared queue."""
        own = self._backed_by(reserved)
        divided = _divide(_with_own(usable, own, self.top), self.top, own)
        return {queue.name: guarantee for queue, guarantee in divided if queue.is_declared}

    def _backed_by(self, reserved: Sequence[Reserved]) -> _Backed:
        """Let each advance reservation back its own queues' guarantees, in the order listed."""
        own: _Backed = defaultdict(Counter)
        for names, amounts in reserved:
            left = Counter(amounts)
            for queue in (self.declared[name] for name in names if name in self.declared):
                part = left
                for each in queue.path:
                    part = part & (Counter(each.promised()) - own[each])
                left = left - part
                for each in queue.path:
                    own[each] += part
        return own

    def decay(self, now: float, half_life: float) -> None:
        """Bring recent use up to now. Use is taken to have been constant since the last call."""
        elapsed = 0.0 if self.usage_as_of is None else max(0.0, now - self.usage_as_of)
        kept, self.usage_as_of = 0.5 ** (elapsed / half_life), now
        if elapsed:
            for queue in self._all:
                queue.recent = kept * queue.recent + (1 - kept) * queue.last_borrowed
            self.users.decay(kept)
        self._follow_changes()
        while self._changed_since_decay:
            self.users.note_use(leaf := self._changed_since_decay.pop())
            for queue in leaf.path:
                queue.last_borrowed = queue.borrowed_or_blocked
        if elapsed and len(self.leaves) > len(self.declared):
            self._close_idle()

    def recent_use(self) -> dict[str, float]:
        return {each.name: each.recent for each in self.named() if each.recent >= 1}

    def restore(self, recent: Mapping[str, float], as_of: float | None, borrowing: Quota) -> None:
        """Set recent use as of some time. `borrowing` is what each queue has borrowed since."""
        self.usage_as_of = as_of
        for name in dict.fromkeys([*recent, *borrowing]):
            queue = self.declared.get(name) or self.leaf(name)
            queue.recent, queue.last_borrowed = recent.get(name, 0.0), borrowing.get(name, 0)
        self._changed.update(self.leaves.values())

    def restore_users(self, recent: Mapping[str, Mapping[str, float]]) -> None:
        """Set the users' recent use. Each is taken to have used what it does now ever since."""
        for queue, users in recent.items():
            for name, milli_gpu in users.items():
                self.user(queue, name).recent = milli_gpu
        for each in self.users:
            each.last_used = each.used[GPUS]

    def _follow_changes(self) -> None:
        while self._changed:
            self._changed_since_decay.add(leaf := self._changed.pop())
            if leaf.number >= len(self._borrowers):
                self._borrowers = np.pad(self._borrowers, (0, leaf.number + 1))
            self._borrowers[leaf.number] = leaf.may_be_borrowing()

    def _close_idle(self) -> None:
        # Namespaces come and go, and so must their own queues.
        for queue in list(self.top):
            if not (queue.is_declared or queue.recent >= 1 or self.users.in_queue(queue)):
                self.top.remove(self.leaves.pop(queue.name))
                self._all.remove(queue)
                self._vacant_numbers.append(queue.number)

    def _open(self, spec: Queue, parent: QueueUsage | None) -> QueueUsage:
        number = self._vacant_numbers.pop() if self._vacant_numbers else len(self._all)
        queue = QueueUsage.of(number, spec, parent)
        (parent.children if parent else self.top).append(queue)
        self._all.append(queue)
        return queue

    def _book(self, pod: Pod, key: str, stranded: int, leaf: QueueUsage, sign: int) -> None:
        request = pod.request
        gpus, cpu, memory = sign * request.milli_gpu, sign * request.cpu, sign * request.memory
        self._changed.add(leaf)
        accounts = leaf.accounts[kind := _kind_of_use(pod)]
        is_in_use = kind in ("running", "nominated")
        charged = 0 if kind in ("overdue", "reserved") else gpus
        for queue in leaf.path:
            queue.pods += sign
            queue.charged += charged
            queue.stranded += sign * stranded
            queue.most_unused = None
        for user in self.users.of(leaf, pod.user).path:
            user.pods += sign
            if user.limit and not pod.is_overdue:
                accounts = (*accounts, user.used if is_in_use else user.occupied)
            elif is_in_use:
                user.used[GPUS] += gpus
        for totals in accounts:
            totals[GPUS] += gpus
            totals[key] += gpus
            totals[CPU] += cpu
            totals[MEMORY] += memory
        for resource, amount in request.other:
            for totals in accounts if resource in self._limited_resources else ():
                totals[resource] += sign * amount


def _kind_of_use(pod: Pod) -> str:
    if pod.phase is Phase.ACTIVE:
        return "running"
    if pod.phase is Phase.TERMINATING:
        return "overdue" if pod.is_overdue else "terminating"
    if pod.phase is Phase.NOMINATED:
        return "nominated"
    return "spare" if pod.is_virtual else "reserved"


def _with_own(usable: Quota, own: _Backed, top: list[QueueUsage]) -> Quota:
    return {key: n + sum(own[it][key] for it in top if it in own) for key, n in usable.items()}


def _divide(
    backing: Quota, siblings: list[QueueUsage], own: _Backed
) -> Iterator[tuple[QueueUsage, Quota]]:
    """Yield the guarantees. Any that add up to more than what backs them shrink in proportion.

    What a queue has in `own` is part of the backing, and does not shrink.
    """
    promises = [queue.promised() for queue in siblings]
    if own:
        backing = {
            key: max(0, n - sum(own[it][key] for it in siblings)) for key, n in backing.items()
        }
        pairs = zip(siblings, promises, strict=True)
        promises = [{key: n - own[it][key] for key, n in each.items()} for it, each in pairs]
    totals: dict[str, int] = defaultdict(int)
    for promise in promises:
        for key, amount in promise.items():
            totals[key] += amount
    for queue, promise in zip(siblings, promises, strict=True):
        backed = {
            key: min(amount, amount * backing.get(key, 0) // (totals[key] or 1))
            for key, amount in promise.items()
        }
        # GPUs promised of a model that is lacking do not turn into a promise of other models.
        if lacking := sum(promise[key] - backed[key] for key in promise if model_of(key)):
            backed[GPUS] = min(backed[GPUS], promise[GPUS] - lacking)
        if own:
            backed = {key: max(0, amount) + own[queue][key] for key, amount in backed.items()}
        yield queue, backed
        yield from _divide(backed, queue.children, own)
