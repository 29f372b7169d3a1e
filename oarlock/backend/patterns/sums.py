"""Sums in a step that is already differentiated, where most are those of gradients."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from jax import lax

from oarlock.backend.kernels.product import ColumnSums
from oarlock.backend.native.primitive import Arrays, with_addend
from oarlock.backend.patterns.graph import Graph, Node, Value
from oarlock.backend.patterns.match import Match, Operand, as_it_is, is_float32
from oarlock.backend.patterns.views import long_axes, whole

_FEWEST_VALUES, _FEWEST_COLUMNS = 1 << 16, 16


def sums(graph: Graph) -> dict[Node, Match]:
    """The matches. Each is for a node that gives one array."""
    matches = {}
    for node in graph.nodes:
        if node.name in ("add", "add_any", "reduce_sum") and _is_large(node.inputs[0]):
            match = _over_first_axes(node) if node.name == "reduce_sum" else _in_a_kernel(node)
            if match:
                matches[node] = match
    return matches


def _is_large(value: Value) -> bool:
    return is_float32(view := whole(value)) and view.size >= _FEWEST_VALUES


def _over_first_axes(node: Node) -> Match | None:
    """That is the gradient of whatever was broadcast along those."""
    view, summed, (result,) = whole(node.inputs[0]), sorted(node.params["axes"]), node.outputs
    if summed != list(range(len(summed))) or math.prod(result.shape) < _FEWEST_COLUMNS:
        return None
    matrix = Operand(view, [summed, range(len(summed), len(view.shape))])
    return Match(ColumnSums(), [matrix], long_axes(result.shape))


def _in_a_kernel(node: Node) -> Match | None:
    """The kernel that makes the later term adds the other, as at a shortcut."""
    other, term = sorted(node.inputs, key=lambda it: getattr(_unshaped(it).node, "place", -1))
    made = _unshaped(term)
    if not (maker := made.node) or made.is_shared or made is not maker.outputs[0]:
        return None
    if other.shape != term.shape or not (function := with_addend(maker.equation)):
        return None
    return Match(
        partial(_added, function, made.shape),
        list(map(as_it_is, [*maker.inputs, other])),
        long_axes(term.shape),
        [[each] for each in maker.outputs[1:]],
    )


def _unshaped(value: Value) -> Value:
    """From before any reshapes that nothing else reads."""
    while (node := value.node) and node.name == "reshape" and not value.is_shared:
        if node.params["dimensions"]:
            break
        value = node.inputs[0]
    return value


def _added(function: Callable[..., Arrays], shape: tuple[int, ...], *arrays: Any) -> Arrays:
    return function(*arrays[:-1], lax.reshape(arrays[-1], shape))
