"""The stored usage and history, read without gpuyard and held against what really ran."""

import gzip
import json
import math
import sqlite3
import time
from base64 import b64decode
from collections import Counter, defaultdict
from contextlib import closing
from datetime import UTC, datetime
from itertools import pairwise

# The API server cuts its times to whole seconds, and the ledger rounds to milliseconds.
_STAMP, _ROUNDING = 1.1, 0.003
_SAVED_EVERY = 60 + _STAMP


def problems(server, truth, processes, database):
    """Yield all that is wrong in the ledgers and in the history, once the cluster has settled."""
    with closing(sqlite3.connect(database)) as connection:
        connection.row_factory = sqlite3.Row
        rows = {it["uid"]: it for it in connection.execute("SELECT * FROM gpuyard_pods")}
        usage = connection.execute("SELECT * FROM gpuyard_usage").fetchall()
    spans = {uid: _longest_span(run, processes) for uid, run in truth.runs.items() if run.placed}
    as_of, today, past = _ledgers(server)
    truth.checked_at.append(as_of)
    kept = {uid: _last_check_during(run, truth.checked_at) for uid, run in truth.runs.items()}
    yield from _usage(truth.runs, spans, kept, as_of, [*past, *today])
    yield from _past_days(past, usage)
    yield from _runs(truth.runs, spans, kept, rows)
    truth.exercised["run in the history"] = sum(bool(it["ended"]) for it in rows.values())
    truth.exercised["usage in the history"] = len(usage)


def _last_check_during(run, checks):
    """Return the last calm in which a pod ran. All that it had done by then was stored."""
    during = (at for at in checks if run.bound and run.bound < at < (run.ended or math.inf))
    return max(during, default=None)


def _longest_span(run, processes):
    """Return when a pod was placed, and when every process of that time had heard of its end."""
    if run.ended is None:
        return run.placed - _STAMP, time.time()
    heard = [
        next(
            (at for version, at in it.pods_seen if version >= run.ended_in), it.ended or time.time()
        )
        for it in processes
        if it.began < run.ended < (it.ended or time.time())
    ]
    return run.placed - _STAMP, max([run.ended, *heard]) + _STAMP


def _unpacked(packed):
    """Return a ledger's charges, each as its account, start, end and GPU-seconds."""
    charges = json.loads(gzip.decompress(b64decode(packed))) if packed else []
    return [(tuple(it[0]), it[1], it[2], it[3] + it[4]) for it in charges]


def _ledgers(server):
    memories = {it["metadata"]["name"]: it["memory"] for it in server["gpuledgers"]}
    days = (it for memory in memories.values() for it in memory.get("days", {}).values())
    today = memories["gpuyard-usage"]
    return (
        today["asOf"],
        _unpacked(today.get("packed")),
        [it for day in days for it in _unpacked(day)],
    )


def _usage(runs, spans, kept, as_of, charges):
    charged, periods, most, least = Counter(), defaultdict(list), Counter(), Counter()
    for account, start, end, gpu_seconds in charges:
        charged[account[1]] += gpu_seconds
        periods[account].append((start, end))
    for account, own in periods.items():
        for (_, end), (start, _) in pairwise(sorted(own)):
            if start < end - _ROUNDING:
                since = datetime.fromtimestamp(start, UTC)
                yield f"usage is counted twice: {account} has two charges for {since:%T}"
    for uid, (start, end) in spans.items():
        run = runs[uid]
        most[run.namespace] += run.gpus * max(min(end, as_of) - start, 0)
        # A pod that is deleted while nobody leads is charged only up to the last save.
        if kept[uid]:
            least[run.namespace] += run.gpus * (kept[uid] - run.bound - _STAMP)
    for namespace in sorted(charged | least):
        figures = f"{namespace} is charged {charged[namespace]:.1f} GPU-seconds"
        if charged[namespace] > most[namespace]:
            yield f"usage is counted twice: {figures}, and had at most {most[namespace]:.1f}"
        if charged[namespace] < least[namespace]:
            yield f"usage is lost: {figures}, and had at least {least[namespace]:.1f}"


def _past_days(charges, rows):
    in_ledger = sum(each[3] for each in charges)
    in_history = sum(each["guaranteed"] + each["borrowed"] for each in rows)
    if abs(in_ledger - in_history) > _ROUNDING * len(charges):
        yield f"past days have {in_ledger:.1f} GPU-seconds, and {in_history:.1f} in the history"


def _runs(runs, spans, kept, rows):
    for uid, run in runs.items():
        if (row := rows.get(uid)) is None:
            # Another may have come and gone while nothing could be stored.
            if kept[uid] or not run.ended:
                yield f"the history lacks {run.name}"
        elif bool(row["ended"]) != bool(run.ended):
            yield f"the history has {run.name} end at {row['ended']}, and not at {run.ended}"
        elif not run.ended and row["node"] != run.node:
            yield f"the history has {run.name} on {row['node']}, and not on {run.node}"
        elif kept[uid] and (row["ended"] or math.inf) < kept[uid] - _SAVED_EVERY:
            yield f"the history has {run.name} end at {row['ended']}, and it ran at {kept[uid]}"
        elif row["started"]:
            start, end = spans.get(uid, (0, 0))
            if not start <= row["started"] <= (row["ended"] or end) <= end:
                yield (
                    f"the history has {run.name} run from {row['started']} to {row['ended']} "
                    f"({row['ending']}), which is not within {start} and {end}"
                )
