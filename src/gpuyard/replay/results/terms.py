"""What the report's policies and terms mean, for a reader who has not seen the manual."""

from collections.abc import Iterable

from gpuyard.replay.results.summary import PolicySummary
from gpuyard.replay.results.verdict import LEAST_SECONDS, LEAST_SHARE

POLICIES = {
    "gpuyard": "gpuyard's own scheduler, which also scales the replicas and the nodes.",
    "stack": "A gang scheduler, with the HPA for replicas and Karpenter for nodes, each alone.",
    "backfill": "Slurm's way: fair share, with short jobs run in the gaps.",
    "hpa": "gpuyard's scheduler, with Kubernetes' Horizontal Pod Autoscaler for replicas.",
    "keda": "gpuyard's scheduler, with the KEDA autoscaler for replicas.",
    "fixed": "gpuyard's scheduler, with a fixed number of replicas.",
    "fifo": "Jobs start strictly in the order in which they were submitted.",
    "static": "Each queue has a fixed number of GPUs, and starts its jobs in order.",
    "actual": "What really happened, as it was recorded.",
}
_GENERAL = {
    "Policy": "One way of deciding which work gets GPUs, and when.",
    "GPU-hours": "The GPUs held, times the hours for which they were held.",
    "Median, p95, p99": "The value that half, 95% or 99% of the jobs or requests stay within.",
}
_OF_JOBS = {
    "Queue": "A team's or a project's line of work, with its own share of the GPUs.",
    "Delay": "A job's end, less its arrival and the work that it did: its waits, and the work lost "
    "to evictions. Jobs that a policy leaves waiting count as if they ran one after another from "
    "its last event.",
    "About the same": f"Two mean delays within {LEAST_SHARE:.0%} or {LEAST_SECONDS:g} s of each "
    "other.",
    "Weighted": "The mean delay, with each job weighted by its GPUs times its duration.",
    "Eviction": "A running job or replica is stopped to free its GPUs, and starts again later.",
    "GPU time lost": "The share of the GPU time held that went on work which was undone, and on "
    "restarting. Tables call it Lost.",
    "GPU use": "The share of the cluster's GPU time that was held and not lost.",
    "Still running, left waiting": "A job's state when nothing more could happen.",
    "Dropped job": "One that was cancelled, ended by its time limit, or given up as not fitting.",
}
_OF_SERVICES = {
    "Service, replica": "A model that answers requests, and one running copy of it.",
    "Within the target": "The share of all requests that were answered as fast as was asked.",
    "Warm-up": "A first period, in which an autoscaler still learns. See the assumptions.",
    "Dropped request": "One that got no answer.",
    "ttft, itl, latency": "The time to an answer's first token, between tokens, and to its end.",
}
_OF_PAIRS = {"a+b": "A prefill service a and its decode service b, measured from end to end."}
_OF_POOLS = {
    "Pool": "Nodes that are rented as needed. Its cost is in the currency of its prices.",
    "Node-hours": "The hours for which a pool's nodes were paid for, added up.",
}


def terms_for(policies: Iterable[PolicySummary]) -> dict[str, str]:
    """Return the terms that a report of these figures uses, with their meanings."""
    terms = dict(_GENERAL)
    for each in policies:
        terms |= _OF_JOBS if each.jobs else {}
        terms |= _OF_SERVICES if each.services else {}
        terms |= _OF_PAIRS if each.pairs else {}
        terms |= _OF_POOLS if each.pools else {}
    return terms
