"""Convolution and pooling along one or two axes, in any layout."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from oarlock.backend.kernels.convolution import Convolution, TransposedConvolution
from oarlock.backend.kernels.pooling import Pooling
from oarlock.backend.kernels.product import Product
from oarlock.backend.native.primitive import Arrays
from oarlock.backend.patterns.graph import Node, Value
from oarlock.backend.patterns.match import Match, Operand, is_float32
from oarlock.backend.patterns.products import widened, with_bias
from oarlock.backend.patterns.views import View, source

# The library's limit for a stride, a dilation or a padding.
_LARGEST_SETTING = 1 << 16
_STEEP_AT_ZERO = {"ceil", "floor", "log", "rsqrt", "sign", "sqrt"}
# What may lie between a convolution and such a use of its result.
_ON_THE_WAY = {
    *("add", "broadcast_in_dim", "clamp", "convert_element_type", "copy", "max", "min", "mul"),
    *("reshape", "select_n", "slice", "squeeze", "stop_gradient", "sub", "transpose"),
}


def _two(values: Sequence[Any], missing: Any) -> Any:
    """A setting for each of two axes. One axis alone is the width."""
    return (*[missing] * (2 - len(values)), *values)


def _groups(first: int, spatial: Sequence[int], last: int) -> list[list[int]]:
    return [[first], *_two([[axis] for axis in spatial], []), [last]]


def convolution(view: View) -> Match | None:
    if not (found := with_bias(view, "conv_general_dilated")):
        return None
    result, node, bias = found
    params, (images, filters, output) = node.params, node.params["dimension_numbers"]
    channels = result.places([output[1]])
    if len(images) not in (3, 4) or params["batch_group_count"] != 1:
        return None
    if bias and not bias.varying <= set(channels):
        return None
    stride, spread, dilation = (
        _two([*map(int, params[name])], 1)
        for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    padding = _two([(int(low), int(high)) for low, high in params["padding"]], (0, 0))
    is_highest = lax.Precision.HIGHEST in (params["precision"] or ())
    kernel = Convolution(stride, padding, dilation, is_highest or _needs_zeros(node.outputs[0]))
    compute = partial(_convolve, kernel)
    if spread != (1, 1):
        # It is the gradient of the convolution that has `spread` for a stride.
        window = _two([node.inputs[1].shape[axis] for axis in filters[2:]], 1)
        axes = zip(window, dilation, padding, strict=True)
        undone = [tuple((k - 1) * d - each for each in pads) for k, d, pads in axes]
        kernel = replace(kernel, stride=spread, padding=_two(undone, None))
        extent = _two([result.value.shape[axis] for axis in output[2:]], 1)
        compute = partial(_spread_out, kernel, extent, params["feature_group_count"])
    settings = [*kernel.stride, *kernel.dilation, *kernel.padding[0], *kernel.padding[1]]
    if min(settings) < 0 or max(settings) > _LARGEST_SETTING or (1, 1) not in (stride, spread):
        return None
    x, w = map(source, node.inputs)
    operands = [
        Operand(x, _groups(images[0], images[2:], images[1])),
        Operand(w, [*_groups(0, filters[2:], 0)[1:3], [filters[1]], [filters[0]]]),
        bias and Operand(bias, [channels]),
    ]
    return Match(compute, operands, result.places([output[0], *output[2:], output[1]]))


def _needs_zeros(value: Value, depth: int = 4) -> bool:
    """Whether a 0 in it must be 0 and not merely near it, as in the sums of a mask or of squares.

    An activation may test its input too, but then also passes it on, and has no jump.
    """
    if not depth or not value.readers:
        return False
    return all(node and _is_a_test(node) for node in value.readers) or any(
        _is_steep_at_zero(node, value)
        or (node.name in _ON_THE_WAY and _needs_zeros(node.outputs[0], depth - 1))
        for node in filter(None, value.readers)
    )


def _is_a_test(node: Node) -> bool:
    return [each.dtype for each in node.outputs] == [bool]


def _is_steep_at_zero(node: Node, operand: Value) -> bool:
    if node.name == "div":
        return node.inputs[1] is operand
    if node.name in ("eq", "ne"):
        return any(each.number is not None for each in node.inputs)
    if node.name in ("pow", "integer_pow"):
        exponent = node.params.get("y", node.inputs[-1].number)
        return exponent is None or exponent < 1 or bool(exponent % 1)
    return node.name in _STEEP_AT_ZERO


def _convolve(kernel: Convolution, x: Any, w: Any, bias: Any) -> Arrays:
    x, w = widened(x), widened(w)
    is_pointwise = (kernel.stride, kernel.padding) == ((1, 1), ((0, 0), (0, 0)))
    if is_pointwise and w.shape[:3] == (1, 1, x.shape[3]):
        return Product()(x.reshape(-1, x.shape[3]), w.reshape(w.shape[2:]), bias)
    return kernel(x, w, bias)


def _spread_out(
    kernel: Convolution, extent: Sequence[int], groups: int, x: Any, w: Any, bias: Any
) -> Arrays:
    height, width, group_channels, filters = w.shape
    by_group = jnp.flip(widened(w), (0, 1)).reshape(height, width, group_channels, groups, -1)
    w = by_group.transpose(0, 1, 4, 3, 2).reshape(height, width, filters // groups, -1)
    (y,) = TransposedConvolution(kernel, (len(x), *extent, filters))(widened(x), w)
    return [y if bias is None else y + bias[None, None, None]]


def pooling(view: View) -> Match | None:
    node = view.value.node
    if not (node and node.name in ("reduce_window_max", "reduce_window_sum") and is_float32(view)):
        return None
    names = "window_dimensions", "window_strides", "padding"
    settings = [
        (int(k), int(s), (int(pads[0]), int(pads[1])))
        for k, s, pads in zip(*(node.params[name] for name in names), strict=True)
    ]
    pooled = [axis for axis, each in enumerate(settings) if each != (1, 1, (0, 0))]
    others = [axis for axis in range(len(settings)) if axis not in pooled]
    if not (1 <= len(pooled) <= 2 and others) or {*node.params["base_dilation"]} != {1}:
        return None
    # The channels come after the pooled axes, or just before them. Too few would waste the vectors.
    if view.shape[others[-1]] < 4 or {*node.params["window_dilation"]} != {1}:
        return None
    if any(not 0 <= min(p) <= max(p) < k or max(k, s) > _LARGEST_SETTING for k, s, p in settings):
        return None
    window, stride, padding = zip(
        *_two([settings[at] for at in pooled], (1, 1, (0, 0))), strict=True
    )
    kernel = Pooling(node.name == "reduce_window_max", window, stride, padding)
    groups = [others[:-1], *_groups(0, pooled, others[-1])[1:]]
    order = view.places([*others[:-1], *pooled, others[-1]])
    return Match(kernel, [Operand(source(node.inputs[0]), groups)], order)
