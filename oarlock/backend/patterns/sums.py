"""Sums over the first axes, which are the gradient of whatever was broadcast along those."""

import math

from oarlock.backend.kernels.product import ColumnSums
from oarlock.backend.patterns.graph import Graph, Node
from oarlock.backend.patterns.match import Match, Operand, is_float32
from oarlock.backend.patterns.views import long_axes, whole

_FEWEST_VALUES, _FEWEST_COLUMNS = 1 << 16, 16


def column_sums(graph: Graph) -> dict[Node, Match]:
    """The matches for a step that is already differentiated."""
    matches = {}
    for node in (each for each in graph.nodes if each.name == "reduce_sum"):
        view, summed, (result,) = whole(node.inputs[0]), sorted(node.params["axes"]), node.outputs
        is_large = view.size >= _FEWEST_VALUES and math.prod(result.shape) >= _FEWEST_COLUMNS
        if is_large and is_float32(view) and summed == list(range(len(summed))):
            matrix = Operand(view, [summed, range(len(summed), len(view.shape))])
            matches[node] = Match(ColumnSums(), [matrix], long_axes(result.shape))
    return matches
