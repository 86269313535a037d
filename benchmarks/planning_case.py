"""Run one case of whichever `benchmarks.planning` is on the path, and print its figures as JSON.

That may be another checkout's, so this uses only what every release's benchmark has.
"""

import json
import sys
from collections import Counter
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks import planning
from gpuyard.cli.run import collect_seldom


def full_plan(name: str, nodes: int) -> dict[str, object]:
    settling, explaining, peak = planning.full_plan(planning.CASES[name], nodes)
    return _figures(*settling) | {"explaining": explaining, "peak": peak}


def next_plans(waited: float, nodes: int) -> dict[str, object]:
    """Return the figures for each kind of event. It gives only times, so its plans are watched."""
    settle, decided = planning.settle, []

    def watched(*arguments: Any) -> planning.Settling:
        decided.append((settling := settle(*arguments)).pods)
        return settling

    with patch.object(planning, "settle", watched):
        by_event = planning.next_plans(nodes, waited)
    after_events = iter(decided[-sum(map(len, by_event.values())) :])
    return {
        event: _figures(
            median(times), max(times), sum((next(after_events) for _ in times), Counter())
        )
        for event, times in by_event.items()
    }


def reclaim() -> dict[str, object]:
    return _figures(*planning.reclaim())


def _figures(seconds: float, longest: float, pods: Counter[type]) -> dict[str, object]:
    by_name = {kind.__name__: count for kind, count in pods.items()}
    return {"seconds": seconds, "longest": longest, "pods": by_name}


if __name__ == "__main__":
    collect_seldom()
    kind, *arguments = json.loads(sys.argv[1])
    run: Any = {"full_plan": full_plan, "next_plans": next_plans, "reclaim": reclaim}[kind]
    print(json.dumps(run(*arguments)))
