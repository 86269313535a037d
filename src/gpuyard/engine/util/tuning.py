"""The figures behind the engine's rules. Times are seconds."""

HOUR = 3600.0

MIN_RUNTIME = 600.0
"""The `minRuntime` of a queue that states none."""

MAX_GRACE_PERIOD = 600.0
"""The `maxGracePeriod` of a queue that states none."""

STRANDING_RATIO = 2
"""A pod strands GPUs if its part of a node's CPU or memory is over this many times its GPUs'."""

RUNTIME_TIERS = 4 * HOUR, 16 * HOUR, 64 * HOUR
"""Work that has run for less goes first, but only across these, so that equals do not thrash."""

RUNS_REMEMBERED = 10
"""A prediction is a mean in which each new run has one part in this many."""
LONG_RUNTIME = 4 * HOUR
"""Work that is likely to run for this long lets other queues' shorter work go first."""
YIELDS_FOR_RUNTIMES, YIELDS_AT_MOST = 3, 72 * HOUR
"""It does so for this many of its runtimes, and no longer than this."""
LONGEST_BACKLOG = 168 * HOUR
"""After this wait, work no longer goes behind its own queue's other work for being large."""
SHORT_RUNTIME = HOUR
"""Work that is likely to run for less may backfill, since little is lost if it must go."""

OLD_RUNTIME, OLD_RATIO = 32 * HOUR, 6
"""Borrowed work yields to newer work once it has run for this long, and this many times as long."""
JUST_SAVED = 450.0
"""It yields only this soon after a checkpoint. A review comes within every such period."""
VICTIMS_WAIT = 0.1
"""A victim waits behind newer work for this part of the time that it has run, or for an hour."""
CHEAP_FOR_GANG, CHEAP_FOR_POD = 3600.0, 450.0
"""What work that has not opted in may lose for starving work, for each GPU that this needs."""
LOST_ENOUGH = HOUR
"""Such work is left alone once it has lost this much, and is moved only if it would lose less."""
DEAR_RECLAIM = 1000.0
"""A reclaim that would lose more than this for each GPU looks for a cheaper way."""

RECENT_USE_WEIGHT = 0.5
"""With it, a queue that had all GPUs to itself gets a quarter of them when an equal comes back."""

USERS_RECENT_USE_WEIGHT = 1.0
"""The same among a queue's users. Their order evicts nobody, so the past may weigh more."""

FAR_BELOW_SHARE = 0.5
"""A queue that uses less than this part of its fair share is far below it."""
FAIR_SHARE_WAIT = HOUR / 2
"""How long a queue that is far below its fair share waits before it preempts for it."""
FULL_FAIR_SHARE_WAIT = 8 * HOUR
"""How long any other queue below its fair share waits."""

STARVATION_WAIT = HOUR
"""How long large work waits before it counts as starving."""
BACKLOG_STARVATION_WAITS = 8 * HOUR, 24 * HOUR, 72 * HOUR, 216 * HOUR
"""The same by runtime tier, for a single pod whose queue already runs others as large.

Such a pod is mostly in a backlog and not starved, and each one let through delays many small jobs.
"""
SHIELD = 4 * HOUR
"""How long work that had starved is exempt from voluntary preemption once it starts."""
MOST_RESERVED = 0.25
"""The part of the cluster that backfill reservations may take, beyond the first one."""

REVIEW_EVERY = 300.0
"""How often waiting work looks again for preemptions that only the passing of time allows."""
SLOW_REVIEW_EVERY, SLOW_REVIEW_AFTER = 1800.0, 9 * HOUR
"""The same for work that has outwaited the short waits above, while no work has opted in."""
REVIEWS_A_SECOND = 250

SHORTEST_NOTICE, LONGEST_NOTICE = 60.0, 900.0
"""Work is warned a tenth of its time limit before the end, within these bounds."""

RESTART_LOSS = 120.0
"""What an eviction is taken to cost beyond the work lost, and a checkpoint to take to write."""

LONGEST_GRACE = HOUR
"""A victim may take longer than this to stop, but other victims are then sought."""

OVERDUE_AFTER = 15.0
"""How long past its grace period a pod is still expected to go."""

TIME_TO_RECREATE = 400.0
"""A Job waits up to six minutes before it replaces a pod."""

TIME_TO_CREATE = 60.0
"""How long a nomination lasts for a replica that its owner has been asked to create."""

TIME_TO_EVICT = 5.0
"""Work is evicted for an advance reservation this long, and its grace period, before the start."""
LEAST_TIME_TO_MOVE = 900.0
"""Replicas begin to leave reserved nodes at least this long before the start."""
CLOSED_TO_UNKNOWN_LENGTH = 24 * HOUR
"""From this long before the start, reserved nodes take no work that states nothing of its end."""
SHORT_WORK_KEPT_FOR = 72 * HOUR
"""From this long before the start, work that the reserved nodes would not take goes first."""
REPARTITION_TIME = 120.0
"""What a repartition is taken to last, when it is weighed against a preemption."""
REPARTITION_BATCH_WINDOW = 3.0
"""Pods that are created together are seen over a moment, and a layout should suit them all."""
