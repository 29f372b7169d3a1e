"""Keeping a kernel's result in the order of axes that the kernel gave it.

Most operations between two kernels do not mind that order. Run on the array as it is, they spare a
model with the channels first a transposition before and after each layer.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from oarlock.backend.patterns.activations import activation
from oarlock.backend.patterns.graph import Node
from oarlock.backend.patterns.match import Operand
from oarlock.backend.patterns.views import long_axes, rearrangement

_ELEMENTWISE = {
    *("abs", "add", "add_any", "and", "clamp", "convert_element_type", "div", "eq", "erf", "erfc"),
    *("exp", "expm1", "ge", "gt", "integer_pow", "is_finite", "le", "log", "log1p", "logistic"),
    *("lt", "max", "min", "mul", "ne", "neg", "not", "or", "pow", "rsqrt", "select_n", "sign"),
    *("sqrt", "square", "stop_gradient", "sub", "tanh"),
}
_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min"}
# Their settings that have an entry for each axis.
_BY_AXIS = {"pad": ["padding_config"], "slice": ["start_indices", "limit_indices", "strides"]}


class Laid(NamedTuple):
    """A value of `shape`, whose long axes lie in `array` in this `order`."""

    array: Any
    shape: tuple[int, ...]
    order: Sequence[int]

    @staticmethod
    def plainly(array: Any, shape: tuple[int, ...]) -> "Laid":
        return Laid(array, shape, long_axes(shape))

    @property
    def is_transposed(self) -> bool:
        return list(self.order) != sorted(self.order)

    def as_axes(self, axes: Sequence[int | None]) -> Any:
        """With these of its axes, which include the long ones. None gives an axis of length 1."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        moves = [self.order.index(axis) for axis in axes if axis in self.order]
        if moves != sorted(moves):
            stored = lax.reshape(self.array, [self.shape[axis] for axis in self.order])
            return lax.reshape(lax.transpose(stored, moves), shape)
        return _in_shape(self.array, shape)

    def plain(self) -> Any:
        return self.as_axes(range(len(self.shape)))

    def as_operand(self, operand: Operand) -> Any:
        """For an operand whose view is of this value."""
        view, axes = operand.view, [axis for group in operand.kept for axis in group]
        array = self.as_axes([view.axes[axis] for axis in axes])
        if view.repeated:
            array = jnp.broadcast_to(array, [view.shape[axis] for axis in axes])
        return _in_shape(array, tuple(operand.lengths))


def _in_shape(array: Any, shape: tuple[int, ...]) -> Any:
    return array if getattr(array, "shape", ()) == shape else lax.reshape(array, shape)


def in_layout(node: Node, inputs: Sequence[Laid]) -> Laid | None:
    """A node's result in the order of its largest transposed input, if it can be computed so."""
    if not (transposed := [each for each in inputs if each.is_transposed]):
        return None
    leader = max(transposed, key=lambda each: math.prod(each.shape))
    shape, params = node.outputs[0].shape, dict(node.params)
    if found := rearrangement(node):
        (moved, order), places = inputs[node.inputs.index(found[0])][::2], found[1]
        by_input = {axis: place for place, axis in places.items()}
        is_repeated = len(places) < len(long_axes(shape))
        return None if is_repeated else Laid(moved, shape, [by_input[axis] for axis in order])

    axes = [*(at for at in range(len(leader.shape)) if at not in leader.order), *leader.order]
    result_axes, function = axes, activation(node.equation)
    if node.name == "concatenate":
        params["dimension"] = axes.index(params["dimension"])
    elif node.name in _BY_AXIS:
        for name in filter(params.get, _BY_AXIS[node.name]):
            params[name] = tuple(params[name][axis] for axis in axes)
    elif node.name in _REDUCTIONS:
        kept = [axis for axis in range(len(axes)) if axis not in params["axes"]]
        result_axes = [kept.index(axis) for axis in axes if axis in kept]
        params["axes"] = tuple(sorted(axes.index(axis) for axis in params["axes"]))
    elif not (node.name in _ELEMENTWISE or function) or leader.shape != shape:
        return None
    arrays = [each.as_axes(axes) if each.shape else each.plain() for each in inputs]
    array = function(*arrays) if function else node.equation.primitive.bind(*arrays, **params)
    return Laid(array, shape, [axis for axis in result_axes if shape[axis] != 1])
