"""The typed events that the stores emit, by which pending work knows when to be tried again."""

from enum import IntEnum, auto
from typing import NamedTuple


class Event(IntEnum):
    """A kind of change that could let something start which did not."""

    ANY = auto()
    """It is emitted along with every event but the last two, which only take capacity."""
    ANY_BUT_STOPPING = auto()
    """It is emitted with every event that `ANY` is, except `POD_STOPPING`."""
    NODE_CHANGED = auto()
    """A node came or went, or changed in more than its labels."""
    POD_RELEASED = auto()
    """A pod left its node, or changed in its size, labels, queue or policy, or runs again."""
    POD_STOPPING = auto()
    """A pod began to terminate. Its capacity can be waited for, and is not free yet."""
    NOMINATION_RELEASED = auto()
    """A nomination or a backfill reservation ended or moved."""
    QUEUES_CHANGED = auto()
    NAMESPACE_CHANGED = auto()
    VOLUME_CHANGED = auto()
    PDB_CHANGED = auto()
    """A PodDisruptionBudget changed, or no longer guards a pod."""
    LIMITS_CHANGED = auto()
    """A pause began or ended, or a rate limit allows more."""
    NODE_GROUP_CHANGED = auto()
    REPARTITION_POSSIBLE = auto()
    """A node's cooldown ended, or the device plugin offers other configurations."""
    GPUS_IDLE = auto()
    """More pods may be preempted for leaving their GPUs idle."""
    POD_ASSIGNED = auto()
    GPUS_BORROWED = auto()
    """A pod was assigned, and its queue is now above its guarantee."""


class NodeLabelChanged(NamedTuple):
    """The event that some node's value of this label changed."""

    key: str


Topic = Event | NodeLabelChanged
Topics = frozenset[Topic]

ANY_CHANGE: Topics = frozenset([Event.ANY])
FREES_CAPACITY: Topics = frozenset(
    [Event.POD_RELEASED, Event.POD_STOPPING, Event.NOMINATION_RELEASED]
)
_ONLY_TAKING = frozenset([Event.POD_ASSIGNED, Event.GPUS_BORROWED])


class _Latest(dict[Topics, int]):
    def __init__(self, by_topic: dict[Topic, int]) -> None:
        self._by_topic = by_topic

    def __missing__(self, topics: Topics) -> int:
        latest = self[topics] = max((self._by_topic.get(each, 0) for each in topics), default=0)
        return latest


class Events:
    """Numbers the events in their order, and keeps the latest number of each topic."""

    def __init__(self) -> None:
        self.count = 0
        """The number of the latest event."""
        self._by_topic: dict[Topic, int] = {}
        self.latest = _Latest(self._by_topic)
        """For any set of topics, the number of the latest event among them, or 0."""

    @property
    def generation(self) -> int:
        """Return a number that stays the same until something happens that could help a pod."""
        return self._by_topic.get(Event.ANY, 0)

    def emit(self, topic: Topic) -> None:
        self.count += 1
        self._by_topic[topic] = self.count
        if topic not in _ONLY_TAKING:
            self._by_topic[Event.ANY] = self.count
            if topic is not Event.POD_STOPPING:
                self._by_topic[Event.ANY_BUT_STOPPING] = self.count
        self.latest.clear()
