"""Why no node takes a pod, from the checks of the filters that refused it."""

from collections.abc import Iterator

import numpy as np

from gpuyard.engine.cache.snapshot.node_index import passing_all
from gpuyard.engine.cache.snapshot.node_table import NodeTable
from gpuyard.engine.framework.cycle import Cycle
from gpuyard.engine.framework.hooks import Reads
from gpuyard.engine.framework.statement import Statement
from gpuyard.model.arrays import Mask
from gpuyard.model.pods import Pod
from gpuyard.model.reasons import NoRoom, Refusal, Shortage
from gpuyard.model.reports import FitReport
from gpuyard.model.resources import CARD, GPU, Request


def fit_error(statement: Statement, pod: Pod) -> NoRoom:
    """Account for every node that exists by the first check that it fails.

    The nodes of the statement's trial placements are counted apart, since they are not full yet.
    """
    table, request = statement.cache.node_table, pod.requirements.request
    left = table.index.present & ~table.index.in_flight
    refusals: list[Refusal | Shortage] = []
    for cause, passing in statement.all_checks(pod):
        if refused := int(np.count_nonzero(left & ~passing)):
            refusals.append(Refusal(refused, cause))
            left = left & passing
    is_tried = np.zeros_like(left)
    is_tried[[table.rows[each.node] for each in statement.placed]] = True
    if tried := int(np.count_nonzero(left & is_tried)):
        refusals.insert(0, Refusal(tried, "that those would take"))
        left = left & ~is_tried
    # Nodes that lack only resources are the nearest misses, so they are told of first.
    for nodes, resolved in reversed(table.index.resolutions(request)) if request.varies else ():
        refusals[:0] = _shortages(table, resolved, left & nodes)
        left = left & ~nodes
    refusals[:0] = _shortages(table, request, left)
    return NoRoom(request, tuple(refusals), pinned=not _new_node_could_help(statement, pod))


def fit_report(cycle: Cycle, pod: Pod) -> FitReport:
    statement, table = Statement(cycle), cycle.cache.node_table

    def names(nodes: Mask) -> list[str]:
        return list(map(table.name, np.flatnonzero(nodes & table.index.present).tolist()))

    refusals: dict[str, str] = {}
    for cause, passing in statement.all_checks(pod):
        refusals = dict.fromkeys(names(~passing), cause) | refusals
    return FitReport(
        eligible=names(statement.eligible(pod)),
        with_resources=frozenset(names(table.fits(pod.requirements.request))),
        feasible=names(statement.feasible(pod)),
        refusals=refusals,
        summary=fit_error(statement, pod),
    )


def _new_node_could_help(statement: Statement, pod: Pod) -> bool:
    """Return whether another node autoscaler should add a node for a pod."""
    request = pod.requirements.request
    # No autoscaler sees that a share of a card needs a GPU at all.
    if request.fraction or request.gpu_memory or pod.constraints.names_nodes:
        return False
    if any(each.names_nodes for each in statement.cache.volume_index.node_affinity_of(pod)):
        return False
    if not (limits := statement.checks(pod, Reads.QUEUE_LIMIT)):
        return True
    eligible = statement.eligible(pod)
    return bool(not eligible.any() or passing_all(eligible, limits).any())


def _shortages(table: NodeTable, request: Request, left: Mask) -> Iterator[Shortage]:
    for resource, amount, free in table.needs(request):
        is_short = left & (free < amount)
        if len(short := np.maximum(free[is_short], 0)):
            unit = CARD if resource == GPU and not request.fraction else 1
            yield Shortage(
                len(short), resource, unit * int(short.max()), unit * sum(short.tolist())
            )
            left = left & ~is_short
