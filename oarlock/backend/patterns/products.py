"""Matrix products, with their bias."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from oarlock.backend.cpu import half_weights
from oarlock.backend.cpu.loops import is_small_step
from oarlock.backend.kernels.product import Product
from oarlock.backend.patterns.activations import moves_axes
from oarlock.backend.patterns.graph import Node, origin
from oarlock.backend.patterns.match import Match, Operand, before_cast, is_float32
from oarlock.backend.patterns.views import View, source
from oarlock.backend.rewrite import equations

# Smaller or thinner products do not repay the packing of their factors.
_FEWEST_MULTIPLICATIONS, _THINNEST = 1 << 22, 8
_FEWEST_SMALL, _MOST_SMALL = 1 << 14, 1 << 20
_HALF_PRODUCT = f"half_product at {half_weights.__file__}"
_TYPES = (jnp.float32, jnp.bfloat16)


class Factor(NamedTuple):
    """One side of a `dot_general`, in its own axes, and where its free axes are in the result."""

    view: View
    summed: Sequence[int]
    batch: Sequence[int]
    free: Sequence[int]
    first_place: int

    @property
    def places(self) -> range:
        return range(self.first_place, self.first_place + len(self.free))

    def length(self, axes: Sequence[int]) -> int:
        return math.prod(self.view.shape[axis] for axis in axes)

    def is_stored_summed_first(self) -> bool:
        summed, free = (
            [self.view.axes[at] or 0 for at in axes if at in self.view.varying]
            for axes in (self.summed, self.free)
        )
        return min(summed, default=0) < min(free, default=0)


def product_node(view: View, name: str) -> tuple[View, Node] | None:
    """The product or convolution that it is. Rounding its result to bfloat16 is left out."""
    if is_float32(view):
        view = before_cast(view, jnp.bfloat16)
    if not (node := _unwrapped(view.value.node)) or node.name != name or view.repeated:
        return None
    precision = node.params["precision"] or ()
    is_plain = isinstance(precision, tuple) and all(type(it) is lax.Precision for it in precision)
    has_types = all(each.dtype in _TYPES for each in (*node.inputs, *node.outputs))
    return (view, node) if is_plain and has_types else None


def _unwrapped(node: Node | None) -> Node | None:
    """The kernel widens half-precision weights as it reads them, and needs no `half_product`."""
    if not node or node.name != "custom_vjp_call" or moves_axes(node.equation):
        return node
    if not origin(node.equation).startswith(_HALF_PRODUCT):
        return node
    (dot,) = (
        it for it in equations(node.params["call_jaxpr"]) if it.primitive.name == "dot_general"
    )
    inner = [each.aval.shape for each in (*dot.invars, *dot.outvars)]
    is_alike = inner == [each.shape for each in (*node.inputs, *node.outputs)]
    return replace(node, equation=dot) if is_alike else node


def sides(node: Node, unrounded: bool) -> tuple[Factor, Factor]:
    """Of a `dot_general`. With `unrounded`, as they were before any rounding to bfloat16."""
    found, place = [], len(node.params["dimension_numbers"][1][0])
    for value, summed, batch in zip(node.inputs, *node.params["dimension_numbers"], strict=True):
        view = before_cast(source(value), jnp.float32) if unrounded else source(value)
        free = [axis for axis in range(len(value.shape)) if axis not in (*summed, *batch)]
        found.append(Factor(view, summed, batch, free, place))
        place += len(free)
    return found[0], found[1]


def with_bias(view: View, name: str) -> tuple[View, Node, View | None] | None:
    """As `product_node`, and anything that is added to it."""
    if found := product_node(view, name):
        return *found, None
    for inner, bias in view.either_way("add") if is_float32(view) else ():
        if bias.repeated and not inner.is_shared and (found := product_node(inner, name)):
            return *found, bias
    return None


def product(view: View) -> Match | None:
    if not (found := with_bias(view, "dot_general")):
        return None
    result, node, bias = found
    rounded = all(each.dtype == jnp.bfloat16 for each in node.inputs)
    a, b = sides(node, unrounded=rounded)
    sizes = a.length(a.free), a.length(a.summed), b.length(b.free)
    rows, columns = result.places(a.places), result.places(b.places)
    is_small = math.prod(sizes) < _FEWEST_MULTIPLICATIONS
    if a.batch or not (_suits_small_kernel(node, *sizes) if is_small else min(sizes) >= _THINNEST):
        return None
    if bias and not bias.varying <= set(columns):
        return None
    kernel = Product(a.is_stored_summed_first(), not b.is_stored_summed_first(), rounded, is_small)
    operands = [
        Operand(a.view, [a.summed, a.free] if kernel.a_transposed else [a.free, a.summed]),
        Operand(b.view, [b.free, b.summed] if kernel.b_transposed else [b.summed, b.free]),
        bias and Operand(bias, [columns]),
    ]
    return Match(kernel, operands, rows + columns)


def _suits_small_kernel(node: Node, rows: int, depth: int, columns: int) -> bool:
    """XLA would wake its threads for it, which takes longer than the product."""
    if min(rows, depth, columns) < 2 or any(it.dtype != jnp.float32 for it in node.inputs):
        return False
    if min(rows, depth, columns) >= _THINNEST and is_small_step():
        return True
    # A narrow result takes as long as one that fills a vector, and a gradient may have any width.
    padded = rows * max(depth, 16) * max(columns, 16)
    return rows * depth * columns >= _FEWEST_SMALL and padded <= _MOST_SMALL


def widened(array: Any) -> Any:
    return array.astype(jnp.float32)
