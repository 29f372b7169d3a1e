"""Moving values about, by shapes alone."""

from collections.abc import Sequence
from typing import Any

from oarlock.compat.onnx.builder import BOOL, INT32, INT64, Dim, Dims, Tensor, is_static
from oarlock.compat.onnx.lowering import Lowering, lowers

_BEFORE_THE_START = -(2**63)


@lowers("reshape", "squeeze")
def _reshape(b: Lowering, x: Tensor, **settings: Any) -> Tensor:
    if "new_sizes" in settings and settings["dimensions"]:
        x = b.transpose(x, settings["dimensions"])
    return b.reshape(x, b.shape)


@lowers("transpose")
def _transpose(b: Lowering, x: Tensor, permutation: Sequence[int]) -> Tensor:
    return b.transpose(x, permutation)


@lowers("broadcast_in_dim", broadcasts=True)
def _broadcast(b: Lowering, x: Tensor, broadcast_dimensions: Sequence[int], **_: Any) -> Tensor:
    if not x.shape:
        return x
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = b.transpose(x, sorted(range(len(x.shape)), key=broadcast_dimensions.__getitem__))
    return b.reshape(x, [lengths.get(axis, 1) for axis in range(len(b.shape))])


@lowers("iota", overflows=True)
def _iota(b: Lowering, dimension: int, **_: Any) -> Tensor:
    return b.iota(b.shape, dimension)


@lowers("concatenate")
def _concatenate(b: Lowering, *parts: Tensor, dimension: int) -> Tensor:
    filled = [each for each in parts if each.shape[dimension] != 0] or parts
    return b.op("Concat", *filled, axis=dimension) if len(filled) > 1 else filled[0]


@lowers("stack")
def _stack(b: Lowering, *parts: Tensor, axis: int) -> Tensor:
    return b.op("Concat", *(b.op("Unsqueeze", each, [axis]) for each in parts), axis=axis)


@lowers("split")
def _split(b: Lowering, x: Tensor, sizes: Dims, axis: int) -> list[Tensor]:
    return b.node("Split", [x, b.vector(sizes)], [x.dtype] * len(sizes), {"axis": int(axis)})


@lowers("unstack")
def _unstack(b: Lowering, x: Tensor, axis: int) -> list[Tensor]:
    return [b.op("Gather", x, b.scalar(at), axis=axis) for at in range(x.shape[axis])]


@lowers("tile")
def _tile(b: Lowering, x: Tensor, reps: Dims) -> Tensor:
    return b.op("Tile", x, reps)


@lowers("slice")
def _slice(
    b: Lowering, x: Tensor, start_indices: Dims, limit_indices: Dims, strides: Any
) -> Tensor:
    if x.shape == b.shape:
        return x
    return b.op("Slice", x, start_indices, limit_indices, None, strides)


@lowers("rev")
def reverse(b: Lowering, x: Tensor, dimensions: Sequence[int]) -> Tensor:
    """`x`, backwards along these axes."""
    back, ends = [-1] * len(dimensions), [_BEFORE_THE_START] * len(dimensions)
    return b.op("Slice", x, back, ends, list(dimensions), back, shape=x.shape) if back else x


@lowers("pad")
def pad(b: Lowering, x: Tensor, fill: Tensor, padding_config: Sequence[Dims]) -> Tensor:
    """`x` with `fill` before, after and between the values of each axis. A negative count cuts."""
    if x.dtype == BOOL:
        return b.cast(pad(b, b.cast(x, INT32), b.cast(fill, INT32), padding_config), BOOL)
    edges = []
    for axis, (before, after, between) in enumerate(padding_config):
        if between != 0 and x.shape[axis] != 0:
            head, tail = x.shape[: axis + 1], x.shape[axis + 1 :]
            gaps = [(0, between * (at == axis + 1)) for at in range(len(x.shape) + 1)]
            x = _edged(b, b.reshape(x, [*head, 1, *tail]), fill, gaps)
            x, after = b.reshape(x, [*head[:-1], head[-1] * (between + 1), *tail]), after - between
        edges.append((before, after))
    return _edged(b, x, fill, edges)


def _edged(b: Lowering, x: Tensor, fill: Tensor, edges: Sequence[tuple[Dim, Dim]]) -> Tensor:
    widths = [each for side in zip(*edges, strict=True) for each in side]
    shape = [length + sum(each) for length, each in zip(x.shape, edges, strict=True)]
    if all(each == 0 for each in widths):
        return x
    if is_static(*widths) and min(widths) >= 0:
        return b.op("Pad", x, widths, fill, shape=shape)
    # Runtimes disagree on negative pads.
    padded = b.op("Pad", x, b.op("Max", b.cast(b.vector(widths), INT64), 0), fill)
    starts = b.op("Max", b.vector([-before for before, _ in edges]), 0)
    return b.op("Slice", padded, starts, b.op("Add", starts, shape), shape=shape)
