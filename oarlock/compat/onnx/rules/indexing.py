"""Reading and writing at computed places. Out of range, these clamp, fill or drop as JAX does."""

import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from jax.lax import GatherScatterMode

from oarlock.compat.onnx.builder import BOOL, INT32, INT64, Dims, Refusal, Tensor
from oarlock.compat.onnx.lowering import Lowering, lowers
from oarlock.compat.onnx.rules.reductions import ranking
from oarlock.compat.onnx.rules.shapes import pad


class _Places(NamedTuple):
    """Where some windows lie in an array.

    Attributes:
        axes: Those that a window takes only a part of.
        others: Those that it takes whole.
        flat: [*batch, *the window's lengths on `axes`]: the positions in `axes`, taken as one.
        inside: Whether a window was in the array before it was clamped. It broadcasts to `flat`.
    """

    axes: list[int]
    others: list[int]
    flat: Tensor
    inside: Tensor | None


def _places(
    b: Lowering,
    shape: Dims,
    window: Dims,
    indices: Tensor,
    indexed: Sequence[int],
    batched: Mapping[int, int],
) -> _Places:
    """`indices` has a start on each axis of `indexed`. `batched` pairs other axes with its own."""
    axes = [
        axis
        for axis, (length, size) in enumerate(zip(shape, window, strict=True))
        if size != length or axis in batched or (size == 1 and axis in indexed)
    ]
    batch, indices = indices.shape[:-1], b.cast(indices, INT64)
    whole, spread = [*batch, *(window[axis] for axis in axes)], [*batch, *[1] * len(axes)]
    starts, tests = {axis: b.iota(whole, at) for axis, at in batched.items()}, []
    for at, axis in enumerate(indexed):
        start = b.op("Gather", indices, b.scalar(at), axis=-1) if len(indexed) > 1 else indices
        start = b.reshape(start, spread)
        starts[axis] = b.op("Min", b.op("Max", start, 0), shape[axis] - window[axis])
        tests.append(b.op("Equal", start, starts[axis]))
    flat = None
    for at, axis in enumerate(axes, len(batch)):
        terms = [b.op("Mul", flat, shape[axis])] if flat else []
        terms += [starts[axis]] if axis in starts else []
        terms += [b.iota(whole, at)] if window[axis] != 1 or not terms else []
        flat = reduce(partial(b.op, "Add"), terms)
    flat = b.op("Expand", flat or b.scalar(0), whole, shape=whole)
    inside = reduce(partial(b.op, "And"), tests) if tests else None
    return _Places(axes, [axis for axis in range(len(shape)) if axis not in axes], flat, inside)


def _as_rows(b: Lowering, x: Tensor, places: _Places) -> Tensor:
    lengths = ([x.shape[axis] for axis in axes] for axes in (places.axes, places.others))
    return b.reshape(b.transpose(x, places.axes + places.others), list(map(math.prod, lengths)))


def _layout(rank: int, windows: Sequence[int], kept: Sequence[int], places: _Places) -> list[int]:
    """The axes of a gather's result or a scatter's updates, as batch, `axes` and `others`.

    Its axes `windows` are the operand's axes `kept`.
    """
    of = dict(zip(kept, windows, strict=True))
    batch = [axis for axis in range(rank) if axis not in windows]
    return batch + [of[axis] for axis in places.axes + places.others if axis in of]


@lowers("gather")
def _gather(b: Lowering, x: Tensor, indices: Tensor, **settings: Any) -> Tensor:
    numbers = settings["dimension_numbers"]
    batched = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    places = _places(b, x.shape, settings["slice_sizes"], indices, numbers.start_index_map, batched)
    kept = [e for e in range(len(x.shape)) if e not in (*numbers.collapsed_slice_dims, *batched)]
    order = _layout(len(b.shape), numbers.offset_dims, kept, places)
    rows, at = _as_rows(b, x, places), places.flat
    if settings["mode"] != GatherScatterMode.FILL_OR_DROP or not places.inside:
        y = b.op("Gather", rows, at)
    elif x.is_fixed:
        fill = b.constant(settings["fill_value"], x.dtype)
        y = b.where(b.op("Unsqueeze", places.inside, [-1]), b.op("Gather", rows, at), fill)
    else:
        # A spare row is quicker than choosing each value, but would copy a table of weights.
        at = b.where(places.inside, at, rows.shape[0])
        rows = pad(b, rows, b.constant(settings["fill_value"], x.dtype), [(0, 1, 0), (0, 0, 0)])
        y = b.op("Gather", rows, at)
    return b.transpose(b.reshape(y, [b.shape[axis] for axis in order]), np.argsort(order))


def _scatter(
    how: str, b: Lowering, x: Tensor, indices: Tensor, new: Tensor, **settings: Any
) -> Tensor:
    numbers = settings["dimension_numbers"]
    batched = dict(
        zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    )
    kept = [e for e in range(len(x.shape)) if e not in (*numbers.inserted_window_dims, *batched)]
    sizes = {axis: new.shape[at] for axis, at in zip(kept, numbers.update_window_dims, strict=True)}
    window = [sizes.get(axis, 1) for axis in range(len(x.shape))]
    places = _places(b, x.shape, window, indices, numbers.scatter_dims_to_operand_dims, batched)
    if settings["mode"] == GatherScatterMode.CLIP:
        places = places._replace(inside=None)
    new = b.transpose(new, _layout(len(new.shape), numbers.update_window_dims, kept, places))
    return _written(b, how, x, places, new)


def _written(b: Lowering, how: str, x: Tensor, places: _Places, new: Tensor) -> Tensor:
    """What is to be dropped goes to a spare row."""
    if x.dtype == BOOL:
        return b.cast(_written(b, how, b.cast(x, INT32), places, b.cast(new, INT32)), BOOL)
    rows, count = _as_rows(b, x, places), math.prod(places.flat.shape)
    height, width = rows.shape
    at = b.where(places.inside, places.flat, height) if places.inside else places.flat
    at, new = b.reshape(at, [count, 1]), b.reshape(new, [count, width])
    rows = b.op("Pad", rows, [0, 0, 1, 0])
    if how == "set":
        y = b.op("ScatterND", rows, at, new)
    elif how in ("max", "min"):
        # Opset 17 has neither. So each column is sorted, and the last value for a place is kept.
        order = ranking(b, new, count, 0, largest=how == "min")
        at = b.op("GatherElements", b.expand(at, new.shape), order)
        by_place = ranking(b, at, count, 0)
        at = b.op("GatherElements", at, by_place)
        new = b.op("GatherElements", new, b.op("GatherElements", order, by_place))
        following = b.op("Slice", b.op("Pad", at, [0, 0, 1, 0], -1), [1], [count + 1])
        at = b.where(b.op("Equal", at, following), height, at)
        y = b.op(how.title(), rows, b.op("ScatterElements", rows, at, new))
    else:
        # ONNX Runtime's ScatterND shares its rows among threads, which race where places repeat.
        new, how = (b.op("Neg", new), "add") if how == "sub" else (new, how)
        y = b.op("ScatterElements", rows, b.expand(at, [count, width]), new, reduction=how)
    order_of_axes = places.axes + places.others
    y = b.reshape(b.op("Slice", y, [0], [height]), [x.shape[axis] for axis in order_of_axes])
    return b.transpose(y, np.argsort(order_of_axes))


@lowers("scatter")
def _set(b: Lowering, *operands: Tensor, **settings: Any) -> Tensor:
    if settings["update_jaxpr"] is not None and settings["update_jaxpr"].eqns:
        raise Refusal("with a function to apply")
    return _scatter("set", b, *operands, **settings)


for _how in ("add", "sub", "mul", "max", "min"):
    lowers(f"scatter-{_how}", f"scatter_{_how}", overflows=True)(partial(_scatter, _how))


def _starts(b: Lowering, starts: Sequence[Tensor]) -> Tensor:
    parts = [b.reshape(b.cast(each, INT64), [1]) for each in starts]
    return b.op("Concat", *parts, axis=0, shape=[len(parts)])


@lowers("dynamic_slice")
def _dynamic_slice(b: Lowering, x: Tensor, *starts: Tensor, slice_sizes: Dims) -> Tensor:
    if not (axes := [at for at, size in enumerate(slice_sizes) if size != x.shape[at]]):
        return x
    last = [x.shape[axis] - slice_sizes[axis] for axis in axes]
    first = b.op("Min", b.op("Max", _starts(b, [starts[axis] for axis in axes]), 0), last)
    return b.op("Slice", x, first, b.op("Add", first, [slice_sizes[at] for at in axes]), axes)


@lowers("dynamic_update_slice")
def _dynamic_update(b: Lowering, x: Tensor, new: Tensor, *starts: Tensor) -> Tensor:
    if x.shape == new.shape:
        return new
    places = _places(b, x.shape, new.shape, _starts(b, starts), range(len(starts)), {})
    new = b.transpose(new, places.axes + places.others)
    return _written(b, "set", x, places._replace(inside=None), new)
