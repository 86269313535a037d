"""Pods as the history keeps them, in few words."""

from itertools import count

from gpuyard.model.pod_runs import Ending, PodRun

_serial = count()


def run(name, created, started=None, ended=None, ending=Ending.COMPLETED, gpus=1, **fields):
    """Return a pod of the Job with this name."""
    number, namespace = next(_serial), fields.get("namespace", "team")
    usual = {"uid": f"u{number}", "namespace": namespace, "pod": f"{name}-{number}", "kind": "Job"}
    usual |= {"job": f"{namespace}/{name}", "owner": name, "queue": "vision", "user": "ada"}
    usual |= {"node": None if started is None else "n0", "milli_gpu": round(1000 * gpus)}
    times = {"created": created, "started": started, "ended": ended}
    return PodRun(name=name, ending=None if ended is None else ending, **times, **usual | fields)


AT_ONCE = {"grace_period": 0.0, "recreate_time": 0.0, "failure_backoff": 0.0}
"""The settings of a scenario whose pods stop, and are made anew, in no time."""
