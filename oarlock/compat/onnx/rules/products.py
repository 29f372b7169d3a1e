"""Matrix products, convolutions and pools."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from oarlock.compat.onnx.builder import BOOL, INT32, Dims, Refusal, Tensor, held_as, is_static
from oarlock.compat.onnx.lowering import Lowering, lowers
from oarlock.compat.onnx.rules.shapes import pad, reverse


@lowers("dot_general", overflows=True)
def _dot(b: Lowering, x: Tensor, y: Tensor, dimension_numbers: Any, **_: Any) -> Tensor:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    dtype = held_as(b.results[0].dtype)
    x, y = (b.cast(each, INT32 if dtype == BOOL else dtype) for each in (x, y))
    x_kept = [axis for axis in range(len(x.shape)) if axis not in (*x_summed, *x_batch)]
    y_kept = [axis for axis in range(len(y.shape)) if axis not in (*y_summed, *y_batch)]
    batch, rows = [x.shape[axis] for axis in x_batch], [x.shape[axis] for axis in x_kept]
    inner = math.prod(x.shape[axis] for axis in x_summed)
    columns = math.prod(y.shape[axis] for axis in y_kept)
    # With no batch axes, MatMul takes any number of axes for the rows.
    rows = rows if rows and not batch else [math.prod(rows)]
    x = b.reshape(b.transpose(x, [*x_batch, *x_kept, *x_summed]), [*batch, *rows, inner])
    y = b.reshape(b.transpose(y, [*y_batch, *y_summed, *y_kept]), [*batch, inner, columns])
    shape = [*batch, *rows, columns]
    if len(shape) > 2 or dtype.kind != "f":
        return b.reshape(b.op("MatMul", x, y, shape=shape), b.shape)
    is_turned = bool(y.node and y.node.type == "Transpose")
    y = b.transpose(y, [1, 0]) if is_turned else y
    return b.reshape(b.op("Gemm", x, y, transB=int(is_turned), shape=shape), b.shape)


def _flat(padding: Sequence[Dims]) -> list[int]:
    return [int(each) for side in zip(*padding, strict=True) for each in side]


def _padded(b: Lowering, x: Tensor, fill: float, padding: Sequence[Dims], gaps: Dims) -> Tensor:
    """Images, dilated and then padded."""
    config = [(*edges, gap - 1) for edges, gap in zip(padding, gaps, strict=True)]
    return pad(b, x, b.constant(fill, x.dtype), [(0, 0, 0), (0, 0, 0), *config])


def _fits(padding: Sequence[Dims], bounds: Sequence[float]) -> bool:
    """Whether an operator's own `pads` can hold it."""
    pairs = zip(padding, bounds, strict=True)
    return all(is_static(each) and 0 <= each < bound for edges, bound in pairs for each in edges)


@lowers("conv_general_dilated")
def _convolution(b: Lowering, x: Tensor, w: Tensor, **settings: Any) -> Tensor:
    image_axes, filter_axes, result_axes = settings["dimension_numbers"]
    x, w = b.transpose(x, image_axes), b.transpose(w, filter_axes)
    shape, window = [b.shape[axis] for axis in result_axes], w.shape[2:]
    padding, strides, gaps = (settings[k] for k in ("padding", "window_strides", "lhs_dilation"))
    dilations, groups = settings["rhs_dilation"], settings["feature_group_count"]
    if x.dtype.kind != "f":
        raise Refusal("on integers")
    if settings["batch_group_count"] != 1 or not is_static(groups, *window):
        raise Refusal("with filters whose shape depends on the batch")
    if not window:
        x, w = b.reshape(x, [*x.shape, 1]), b.reshape(w, [*w.shape, 1])
        return b.transpose(b.reshape(b.op("Conv", x, w, group=groups), shape), result_axes)
    convolve = partial(b.op, kernel_shape=window, dilations=dilations, group=groups, shape=shape)
    spans = [(size - 1) * step + 1 for size, step in zip(window, dilations, strict=True)]
    if max(gaps) > 1 and max(strides) == 1 and _fits(padding, spans):
        by_group = b.reshape(w, [groups, w.shape[0] // groups, *w.shape[1:]])
        w = b.transpose(by_group, [0, 2, 1, *range(3, len(by_group.shape))])
        w = reverse(b, b.reshape(w, [x.shape[1], *w.shape[2:]]), range(2, len(x.shape)))
        cuts = [[n - 1 - each for each in edges] for n, edges in zip(spans, padding, strict=True)]
        y = convolve("ConvTranspose", x, w, strides=gaps, pads=_flat(cuts))
    elif max(gaps) == 1 and _fits(padding, [math.inf] * len(window)):
        y = convolve("Conv", x, w, strides=strides, pads=_flat(padding))
    else:
        y = convolve("Conv", _padded(b, x, 0, padding, gaps), w, strides=strides)
    return b.transpose(y, np.argsort(result_axes))


def _pool(kind: str, b: Lowering, x: Tensor, **settings: Any) -> Tensor:
    names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    by_axis = list(zip(*(settings[name] for name in names), strict=True))
    moving = [axis for axis, each in enumerate(by_axis) if each != (1, 1, (0, 0), 1, 1)]
    if not moving:
        return x
    if x.dtype.kind != "f" or len(moving) > 3 or not is_static(*settings["window_dimensions"]):
        raise Refusal("on integers, over more than three axes, or with a window of free length")
    # Images keep their layout even if the window lies along one of their axes alone.
    if len(x.shape) <= 5 and min(moving) >= 2:
        moving = list(range(2, len(x.shape)))
    window, strides, padding, gaps, dilations = zip(*(by_axis[at] for at in moving), strict=True)
    order = [*(axis for axis in range(len(x.shape)) if axis not in moving), *moving]
    x, result = b.transpose(x, order), [b.shape[axis] for axis in order]
    others = x.shape[: -len(moving)]
    leading = [math.prod(others[:1]), math.prod(others[1:])]
    x, shape = b.reshape(x, [*leading, *x.shape[len(others) :]]), leading + result[len(others) :]
    x = b.op("Neg", x, shape=x.shape) if kind == "min" else x
    if max(gaps) > 1 or not _fits(padding, window):
        x = _padded(b, x, 0 if kind == "sum" else -math.inf, padding, gaps)
        padding = ((0, 0),) * len(moving)
    pool = partial(b.op, kernel_shape=window, strides=strides, pads=_flat(padding), shape=shape)
    if kind != "sum":
        y = pool("MaxPool", x, **({"dilations": dilations} if max(dilations) > 1 else {}))
    elif max(dilations) == 1:
        y = b.op("Mul", pool("AveragePool", x, count_include_pad=1), math.prod(window), shape=shape)
    elif is_static(channels := leading[1]):
        ones = b.expand(b.constant(1, x.dtype), [channels, 1, *window])
        y = pool("Conv", x, ones, dilations=dilations, group=channels)
    else:
        raise Refusal("with a dilated window, across an axis of free length")
    y = b.op("Neg", y, shape=shape) if kind == "min" else y
    return b.transpose(b.reshape(y, result), np.argsort(order))


for _kind in ("max", "min", "sum"):
    lowers(f"reduce_window_{_kind}")(partial(_pool, _kind))
